// What GCC 15's output needs from libstdc++ beyond the one that manylinux_2_28 promises (GCC 8's),
// written with calls that the old one has. The kernels link it statically; the prebuilt oneDNN
// gets it as a shared library. A second libstdc++ in the process would break exceptions instead.
//
// No standard header is included: they would declare these very functions.

extern "C" {
void* __cxa_begin_catch(void*) noexcept;
[[noreturn]] void __cxa_throw_bad_array_new_length();
[[noreturn]] void terminate() noexcept __asm__("_ZSt9terminatev");

// std::exception_ptr's copy constructor and destructor. The object is one pointer.
void copy_pointer(void** to, void* const* from) noexcept
    __asm__("_ZNSt15__exception_ptr13exception_ptrC1ERKS0_");
void destroy_pointer(void** self) noexcept __asm__("_ZNSt15__exception_ptr13exception_ptrD1Ev");

void add_reference(void** self) noexcept
    __asm__("_ZNSt15__exception_ptr13exception_ptr9_M_addrefEv");
void release_reference(void** self) noexcept
    __asm__("_ZNSt15__exception_ptr13exception_ptr10_M_releaseEv");
[[noreturn]] void throw_bad_length() __asm__("_ZSt28__throw_bad_array_new_lengthv");

// A copy that is never destroyed is one more reference.
void add_reference(void** self) noexcept {
  void* copy;
  copy_pointer(&copy, self);
}

void release_reference(void** self) noexcept { destroy_pointer(self); }

void throw_bad_length() { __cxa_throw_bad_array_new_length(); }

// C++20 calls `str() const&` where the old library has only `str() const`. The destructor is never
// called; it makes the result travel by address, as a std::string does.
struct String {
  ~String();
};
#define FORWARD_STR(name, mangled)                                                         \
  String old_##name(const void*)                                                           \
      __asm__("_ZNKSt7__cxx11" mangled "IcSt11char_traitsIcESaIcEE3strEv");                \
  String name(const void*) __asm__("_ZNKRSt7__cxx11" mangled "IcSt11char_traitsIcESaIcEE3strEv"); \
  String name(const void* self) { return old_##name(self); }
FORWARD_STR(buffer_text, "15basic_stringbuf")
FORWARD_STR(stream_text, "18basic_stringstream")
FORWARD_STR(output_text, "19basic_ostringstream")

// std::condition_variable::wait got a new symbol version in GCC 12. The variable is a
// pthread_cond_t, and a std::unique_lock begins with the address of its mutex.
int pthread_cond_wait(void* condition, void* mutex);
void wait_for_signal(void* self, void* const* lock)
    __asm__("_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE");
void wait_for_signal(void* self, void* const* lock) { pthread_cond_wait(self, *lock); }

// Catching first lets the terminate handler print the exception.
[[noreturn]] void __cxa_call_terminate(void* exception) noexcept {
  if (exception) __cxa_begin_catch(exception);
  terminate();
}
}
