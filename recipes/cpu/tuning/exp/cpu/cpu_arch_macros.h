// Gives AVX2 the vector exp() that vLLM's attention and experts use wherever it is defined.
//
// This header is found before vLLM's own of the same name.
#pragma once

#include_next "cpu/cpu_arch_macros.h"

#include "forge/exp.h"

#ifndef DEFINE_FAST_EXP
#define DEFINE_FAST_EXP                                                       \
  auto fast_exp = [](const vec_op::FP32Vec16& x) {                            \
    return vec_op::FP32Vec16(forge::exp(x.reg_low), forge::exp(x.reg_high));  \
  };                                                                          \
  [[maybe_unused]] auto fast_exp_f16 = fast_exp;
#endif
