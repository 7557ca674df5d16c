// The main loops of attention that belong to part FORGE_PART of FORGE_PARTS.
//
// vLLM's own switch names every kernel, so no head size or instruction set is listed here. All head
// sizes with the same types and instruction set share a part, because they share their tiles.
#pragma once

// cpu_attn.cpp itself already gives this warning, once for each kernel.
#pragma GCC diagnostic ignored "-Wsubobject-linkage"

#include "cpu/cpu_attn_dispatch_generated.h"

namespace cpu_attention {

// vLLM's AMX tiles for any other type only throw. This is `amx-dead-code` in replaced.toml.
template <typename Kernel>
constexpr bool only_throws() {
  return Kernel::ISAType == ISA::AMX && !std::is_same_v<typename Kernel::q_buffer_t, c10::BFloat16>;
}

template <typename Kernel>
[[gnu::used, gnu::visibility("hidden")]] void forge_main_loop(const AttentionInput* input) {
  if constexpr (only_throws<Kernel>()) {
    TORCH_CHECK(false, "AMX attention needs bfloat16.");
  } else {
    AttentionMainLoop<Kernel> main_loop;
    main_loop(input);
  }
}

template <typename Kernel, typename Number>
static void instantiate_if_ours() {
  constexpr int isa = Kernel::ISAType == ISA::VEC ? 0 : Kernel::ISAType == ISA::VEC16 ? 1 : 2;
  constexpr int type = std::is_same_v<Number, c10::BFloat16> ? 0 : sizeof(Number) == 2 ? 1 : 2;
  using Cache = typename Kernel::kv_cache_t;
  constexpr int cache = sizeof(Cache) > 1 ? 0 : std::is_same_v<Cache, c10::Float8_e5m2> ? 1 : 2;
  if constexpr ((3 * isa + (type + cache) % 3) % FORGE_PARTS == FORGE_PART) {
    (void)&forge_main_loop<Kernel>;
  }
}

// Nothing calls this, and it leaves no code of its own.
[[maybe_unused]] static void name_every_kernel(at::ScalarType type, int64_t size, ISA isa,
                                               int64_t cache_type) {
  VLLM_DISPATCH_FLOATING_TYPES(type, "attention", [&] {
    CPU_ATTN_DISPATCH(size, isa, cache_type, [&] { instantiate_if_ours<attn_impl, scalar_t>(); });
  });
}

}  // namespace cpu_attention
