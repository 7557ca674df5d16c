// Comes before cpu_attn.cpp, and leaves its main loops to attention_part.h. They are nine tenths of
// its compile time.
#pragma once

#include "cpu/cpu_attn_dispatch_generated.h"

namespace cpu_attention {

// Hidden, so that the link fails if no part holds one of them.
template <typename Kernel>
[[gnu::visibility("hidden")]] void forge_main_loop(const AttentionInput* input);

template <typename Kernel>
struct MainLoopElsewhere {
  void operator()(const AttentionInput* input) { forge_main_loop<Kernel>(input); }
};

}  // namespace cpu_attention

#define AttentionMainLoop MainLoopElsewhere
