# Included right after upstream's project() call, through CMAKE_PROJECT_INCLUDE.
# Upstream's CMake then defines its targets as usual, and forge_adjust() tunes them at the end.
# A step that relies on a name of upstream's proves that it took effect, or calls forge_fail().
#
#   FORGE_RECIPE      the recipes/cpu folder
#   FORGE_TOOLCHAIN   the compiler's prefix
#   FORGE_LIBRARIES   the prefix of the target's libraries: oneDNN, libnuma and tcmalloc
#   FORGE_LACKS       which of the last two it lacks
#   FORGE_ONEDNN      prebuilt, none, or source with FORGE_ONEDNN_ROOT and FORGE_ACL_ROOT
#   FORGE_CPU_FLAGS   the flags of the CPU to build for
#   FORGE_PAGE_SIZE   the largest page of a system that loads the wheel
#   FORGE_TORCH_ROOT  the `torch` folder of the build environment
#   FORGE_OPERATORS   a folder with shorter copies of torch's lists of operators, if any
#   FORGE_KERNELS     the kernel targets to build, the least demanding first
#   FORGE_EXTENSIONS  the other targets that setup.py builds
#   FORGE_KERNEL_FLAGS   the flags that each must have, for tools/check_flags.py
#   FORGE_ADD_SOURCES, FORGE_ADD_DEFINES   what this release needs on top of upstream's lists
#   FORGE_COMPILE_OPTIONS, FORGE_LINK_OPTIONS   what `develop` adds to both kinds of target
#   FORGE_TUNING_<target>, FORGE_FLAGS_<target>   our additions to a kernel target, and their flags

if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()

function(forge_fail step why)
  message(NOTICE "vllm-forge step ${step} failed: ${why}") # on one line, for the toolkit to read
  message(FATAL_ERROR "The step ${step} did not take effect.")
endfunction()

# A step sets the global property FORGE_DONE_<step> when upstream's CMake reaches it.
function(forge_require step why)
  get_property(done GLOBAL PROPERTY FORGE_DONE_${step})
  if(NOT done)
    forge_fail(${step} "${why}")
  endif()
endfunction()

include_directories(BEFORE "${FORGE_RECIPE}/include")
include_directories(SYSTEM "${FORGE_LIBRARIES}/include")
link_directories("${FORGE_LIBRARIES}/lib")
add_link_options("LINKER:-z,max-page-size=${FORGE_PAGE_SIZE}")

# Upstream reads the build host's /proc/cpuinfo into this variable, and chooses Arm's flags by it.
function(forge_replace_cpuinfo variable access value)
  if(access STREQUAL "MODIFIED_ACCESS")
    set(CPUINFO "${FORGE_CPU_FLAGS}" PARENT_SCOPE)
  elseif(access STREQUAL "READ_ACCESS" AND value STREQUAL FORGE_CPU_FLAGS)
    set_property(GLOBAL PROPERTY FORGE_DONE_cpuinfo ON)
  endif()
endfunction()
variable_watch(CPUINFO forge_replace_cpuinfo)

set(OPEN_MP gomp) # upstream looks for it where a cross compiler does not keep it

# Without this variable upstream would clone Arm Compute Library, and fail before any later proof.
function(forge_replace_acl)
  set(ENV{ACL_ROOT_DIR} "${FORGE_RECIPE}/cmake/acl")
  file(GLOB_RECURSE scripts "${CMAKE_SOURCE_DIR}/cmake/*.cmake")
  foreach(script "${CMAKE_SOURCE_DIR}/CMakeLists.txt" ${scripts})
    file(STRINGS "${script}" readers REGEX "ENV{ACL_ROOT_DIR}")
    if(readers)
      return()
    endif()
  endforeach()
  forge_fail(acl "vLLM's CMake files do not read the environment variable ACL_ROOT_DIR")
endfunction()
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  forge_replace_acl()
endif()

include("${CMAKE_CURRENT_LIST_DIR}/steps.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/paths.cmake")
forge_rename("${CMAKE_SOURCE_DIR}" vllm)
forge_rename("${FORGE_RECIPE}" recipe)
forge_rename("${FORGE_TORCH_ROOT}" torch)

if(FORGE_OPERATORS)
  include_directories(BEFORE "${FORGE_OPERATORS}")
  forge_rename("${FORGE_OPERATORS}" operators)
  add_compile_definitions(AT_PER_OPERATOR_HEADERS) # torch's headers then include what they call
endif()

add_library(forge_compat STATIC "${FORGE_RECIPE}/src/cxx_compat.cpp")
set_target_properties(forge_compat PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
link_libraries(forge_compat)

# vLLM preloads it from here for its workers. Upstream copies the build host's, if there is one.
if(NOT "tcmalloc" IN_LIST FORGE_LACKS)
  file(REAL_PATH "${FORGE_LIBRARIES}/lib/libtcmalloc_minimal.so.4" tcmalloc)
  install(PROGRAMS "${tcmalloc}" DESTINATION vllm/libs RENAME libtcmalloc_minimal.so.4 COMPONENT tcmalloc)
endif()

if("libnuma" IN_LIST FORGE_LACKS)
  add_library(numa INTERFACE)
  target_compile_definitions(numa INTERFACE VLLM_NUMA_DISABLED)
endif()

# Every configure writes this header again, which would recompile the longest file. The old one is
# set aside here, and returns with its date if the new one says the same.
set(FORGE_GENERATED "${CMAKE_SOURCE_DIR}/csrc/cpu/cpu_attn_dispatch_generated.h")
set(FORGE_GENERATED_BEFORE "${CMAKE_BINARY_DIR}/generated-before.h")
if(EXISTS "${FORGE_GENERATED}")
  file(RENAME "${FORGE_GENERATED}" "${FORGE_GENERATED_BEFORE}")
endif()

function(forge_keep_generated_date)
  if(EXISTS "${FORGE_GENERATED}" AND EXISTS "${FORGE_GENERATED_BEFORE}")
    file(SHA256 "${FORGE_GENERATED}" now)
    file(SHA256 "${FORGE_GENERATED_BEFORE}" before)
    if(now STREQUAL before)
      file(RENAME "${FORGE_GENERATED_BEFORE}" "${FORGE_GENERATED}")
    endif()
  endif()
endfunction()

# Python's headers are compiled from a copy, whose path is the same on every machine. Debian keeps
# pyconfig.h in /usr/include/<multiarch>, outside our sysroot. Only that one folder comes along: the
# rest of /usr/include belongs to the host's glibc.
function(forge_copy_python_headers)
  if(NOT Python_INCLUDE_DIRS)
    forge_fail(python-headers "vLLM's CMake files do not set Python_INCLUDE_DIRS")
  endif()
  set(copy "${CMAKE_BINARY_DIR}/python")
  cmake_path(GET Python_INCLUDE_DIRS PARENT_PATH includes)
  cmake_path(GET Python_INCLUDE_DIRS FILENAME python)
  set(multiarch "${CMAKE_SYSTEM_PROCESSOR}-linux-gnu/${python}")
  forge_copy_headers("${Python_INCLUDE_DIRS}" "${copy}")
  forge_copy_headers("${includes}/${multiarch}" "${copy}/${multiarch}")
  foreach(target Python::Module Python::SABIModule)
    if(TARGET ${target})
      set_target_properties(${target} PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "${copy}")
    endif()
  endforeach()
endfunction()

function(forge_copy_headers from to)
  file(GLOB_RECURSE headers RELATIVE "${from}" "${from}/*.h")
  foreach(header IN LISTS headers)
    configure_file("${from}/${header}" "${to}/${header}" COPYONLY NO_SOURCE_PERMISSIONS)
  endforeach()
endfunction()

function(forge_add_sources target)
  foreach(source IN LISTS FORGE_ADD_SOURCES)
    if(NOT EXISTS "${CMAKE_SOURCE_DIR}/${source}")
      forge_fail(add-sources "the source has no ${source}")
    endif()
    set_property(TARGET ${target} APPEND PROPERTY SOURCES "${source}")
  endforeach()
endfunction()

# By file, so that another oneDNN recompiles only the files that use it.
function(forge_choose_onednn)
  set(users csrc/cpu/dnnl_helper.cpp csrc/cpu/dnnl_kernels.cpp)
  foreach(user IN LISTS users)
    if(NOT FORGE_ONEDNN STREQUAL "prebuilt" AND NOT EXISTS "${CMAKE_SOURCE_DIR}/${user}")
      forge_fail(onednn "the source has no ${user}")
    endif()
  endforeach()
  if(FORGE_ONEDNN STREQUAL "source")
    forge_rename_options(renaming "${FORGE_ONEDNN_ROOT}" onednn)
    set_source_files_properties(${users} PROPERTIES
      INCLUDE_DIRECTORIES "${FORGE_ONEDNN_ROOT}/include"
      COMPILE_OPTIONS "${renaming}")
  elseif(FORGE_ONEDNN STREQUAL "none")
    set_source_files_properties(${users} PROPERTIES HEADER_FILE_ONLY ON)
    set_source_files_properties(csrc/cpu/torch_bindings.cpp PROPERTIES COMPILE_DEFINITIONS FORGE_NO_ONEDNN)
  endif()
endfunction()

# Only one of torch's builds for Arm has OpenBLAS, and the wheel has to load with either.
function(forge_drop_openblas target)
  get_target_property(defines ${target} COMPILE_DEFINITIONS)
  if(defines)
    list(REMOVE_ITEM defines VLLM_HAS_OPENBLAS)
    set_target_properties(${target} PROPERTIES COMPILE_DEFINITIONS "${defines}")
  endif()
endfunction()

# tuning/tuning.toml describes what an addition's folder holds.
function(forge_tune target)
  set(tuning "${FORGE_RECIPE}/tuning")
  target_include_directories(${target} PRIVATE "${tuning}/include")
  target_compile_options(${target} PRIVATE ${FORGE_FLAGS_${target}})
  foreach(name IN LISTS FORGE_TUNING_${target})
    string(MAKE_C_IDENTIFIER "FORGE_${name}" macro)
    string(TOUPPER ${macro} macro)
    target_compile_definitions(${target} PRIVATE ${macro})
    if(EXISTS "${tuning}/${name}/cpu")
      target_include_directories(${target} BEFORE PRIVATE "${tuning}/${name}")
    endif()
    file(STRINGS "${tuning}/operators.cpp" has_operators REGEX "^#ifdef ${macro}$")
    if(has_operators)
      target_sources(${target} PRIVATE "${tuning}/operators.cpp")
    endif()
  endforeach()
endfunction()

# Our shorter copies of torch's headers are made for the kernels, so any other extension gets
# torch's own. It keeps our Python.h, and those of its search paths that lie inside the wheel.
function(forge_adjust_extension target)
  if(NOT TARGET ${target})
    forge_fail(extensions "setup.py builds the target ${target}, which the CMake files do not define")
  endif()
  get_target_property(type ${target} TYPE)
  if(NOT type MATCHES "^(MODULE_LIBRARY|SHARED_LIBRARY|EXECUTABLE)$")
    return()
  endif()
  set(ours "${CMAKE_BINARY_DIR}/python/forge")
  configure_file("${FORGE_RECIPE}/include/Python.h" "${ours}/Python.h" COPYONLY NO_SOURCE_PERMISSIONS)
  get_target_property(folders ${target} INCLUDE_DIRECTORIES)
  list(REMOVE_ITEM folders "${FORGE_RECIPE}/include" "${FORGE_OPERATORS}")
  set_property(TARGET ${target} PROPERTY INCLUDE_DIRECTORIES "${ours}" ${folders})
  forge_drop_openblas(${target})
  target_compile_options(${target} PRIVATE -UAT_PER_OPERATOR_HEADERS ${FORGE_COMPILE_OPTIONS})
  target_link_options(${target} PRIVATE ${FORGE_LINK_OPTIONS})
  get_target_property(paths ${target} INSTALL_RPATH)
  list(FILTER paths INCLUDE REGEX "^[$]ORIGIN")
  list(TRANSFORM paths PREPEND "LINKER:-rpath=")
  target_link_options(${target} PRIVATE ${paths})
endfunction()

function(forge_adjust)
  forge_require(cpuinfo "vLLM's CMake files do not keep the CPU's flags in the variable CPUINFO")
  forge_require(torch "vLLM's CMake files do not call find_package(Torch)")
  forge_require(onednn "vLLM's CMake files do not take oneDNN from FETCHCONTENT_SOURCE_DIR_ONEDNN")
  forge_choose_onednn()
  forge_keep_generated_date()
  forge_copy_python_headers()
  add_custom_command(OUTPUT flags-checked VERBATIM
    COMMAND "${VLLM_PYTHON_EXECUTABLE}" "${FORGE_RECIPE}/tools/check_flags.py"
            "${CMAKE_CXX_COMPILER}" "${CMAKE_BINARY_DIR}/compile_commands.json" "${FORGE_KERNEL_FLAGS}"
    COMMAND "${CMAKE_COMMAND}" -E touch flags-checked
    DEPENDS "${CMAKE_BINARY_DIR}/CMakeCache.txt" "${CMAKE_BINARY_DIR}/compile_commands.json")
  add_custom_target(forge_flags DEPENDS flags-checked)
  foreach(target IN LISTS FORGE_EXTENSIONS)
    forge_adjust_extension(${target})
  endforeach()
  foreach(target IN LISTS FORGE_KERNELS)
    if(NOT TARGET ${target})
      forge_fail(kernel-targets "vLLM's CMake files define no target ${target}")
    endif()
    add_dependencies(${target} forge_flags)
    forge_add_sources(${target})
    forge_drop_openblas(${target})
    forge_tune(${target})
    target_compile_definitions(${target} PRIVATE ${FORGE_ADD_DEFINES})
    target_precompile_headers(${target} PRIVATE <torch/all.h>)
    target_compile_options(${target} PRIVATE ${FORGE_COMPILE_OPTIONS})
    target_link_options(${target} PRIVATE ${FORGE_LINK_OPTIONS})
    forge_arrange_steps(${target})
  endforeach()
endfunction()

cmake_language(DEFER CALL forge_adjust)
