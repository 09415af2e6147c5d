// Arithmetic, bit and conversion instructions.
#pragma once

#include "core/types.hpp"

namespace foveal::ptx {

FOVEAL_INLINE float as_float(u32 bits) { return __uint_as_float(bits); }
FOVEAL_INLINE u32 as_bits(float value) { return __float_as_uint(value); }
FOVEAL_INLINE float infinity() { return as_float(0x7F800000U); }

FOVEAL_INLINE float fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }
// Rounded toward -inf.
FOVEAL_INLINE float fma_down(float a, float b, float c) { return __fmaf_rd(a, b, c); }
// A product that is never fused into a later sum.
FOVEAL_INLINE float multiply(float a, float b) { return __fmul_rn(a, b); }
FOVEAL_INLINE float multiply_toward_zero(float a, float b) { return __fmul_rz(a, b); }
// Ignores a NaN operand.
FOVEAL_INLINE float max(float a, float b) { return fmaxf(a, b); }
FOVEAL_INLINE float abs(float value) { return fabsf(value); }

// The special-function unit: about 22 good bits, and subnormals are flushed to zero.
FOVEAL_INLINE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
FOVEAL_INLINE float log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
FOVEAL_INLINE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
// About 11 good bits (sm_75).
FOVEAL_INLINE float tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// The low and the high word of the product. In C++ it costs an addition more.
FOVEAL_INLINE Words2 multiply_wide(u32 a, u32 b) {
  Words2 product;
  asm("{.reg .u64 t; mul.wide.u32 t, %2, %3; mov.b64 {%0, %1}, t;}"
      : "=r"(product.x), "=r"(product.y)
      : "r"(a), "r"(b));
  return product;
}

// The position of the lowest set bit of a word that is not zero.
FOVEAL_INLINE int lowest_bit(u32 bits) { return __ffs(static_cast<int>(bits)) - 1; }
FOVEAL_INLINE int count_bits(u32 bits) { return __popc(bits); }
// The low word of (high:low) >> (shift % 32).
FOVEAL_INLINE u32 funnel_shift(u32 low, u32 high, int shift) { return __funnelshift_r(low, high, shift); }

// Nibble n of `selector` picks byte n of the result from (high:low); its top bit spreads that byte's sign.
FOVEAL_INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// A float's bits rounded to nearest, ties to even, for GPUs that have no instruction for it.
FOVEAL_INLINE constexpr u32 round_to_bf16(u32 bits) {
  const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
  return is_nan ? 0x7FFFU : (bits + 0x7FFFU + (bits >> 16 & 1)) >> 16;
}
static_assert(round_to_bf16(0x3F808000U) == 0x3F80 && round_to_bf16(0x3F818000U) == 0x3F82 &&
              round_to_bf16(0xBF808001U) == 0xBF81 && round_to_bf16(0x7F7FFFFFU) == 0x7F80 &&
              round_to_bf16(0xFFFFFFFFU) == 0x7FFF);

// Two floats rounded to nearest as one word of T, f16 or bf16, with `low` in the low half.
template <class T>
FOVEAL_INLINE u32 pack(float low, float high) {
  u32 word;
#if __CUDA_ARCH__ < 800
  if constexpr (kSame<T, f16>) {
    asm("{.reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
        : "=r"(word)
        : "f"(low), "f"(high));
  } else {
    word = round_to_bf16(as_bits(low)) | round_to_bf16(as_bits(high)) << 16;
  }
#else
  if constexpr (kSame<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
#endif
  return word;
}

// As pack<f16>, but a negative number becomes zero, and a NaN 0x7FFF (sm_80).
FOVEAL_INLINE u32 pack_positive_f16(float low, float high) {
  u32 word;
  asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

// As pack<bf16>, but an infinity, given or from rounding, becomes the largest number (sm_80).
FOVEAL_INLINE u32 pack_finite_bf16(float low, float high) {
  u32 word;
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

template <class T>
FOVEAL_INLINE Floats2 unpack(u32 word) {
  if constexpr (kSame<T, f16>) {
    Floats2 pair;
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(word));
    return pair;
  } else {
    return {as_float(word << 16), as_float(word & 0xFFFF0000U)};
  }
}

}  // namespace foveal::ptx
