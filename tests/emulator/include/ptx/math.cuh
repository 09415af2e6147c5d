// The host version of kernels/ptx/math.cuh.
#pragma once

#include "emulator/instructions.hpp"

namespace foveal::ptx {

inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }
inline float infinity() { return __builtin_inff(); }

inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fma_down(float a, float b, float c) {
  const float nearest = fma(a, b, c);
  return nearest > double{a} * b + c ? __builtin_nextafterf(nearest, -__builtin_inff()) : nearest;
}
inline float multiply(float a, float b) { return a * b; }
inline float multiply_toward_zero(float a, float b) {
  const float nearest = a * b;
  return __builtin_fabs(nearest) > __builtin_fabs(double{a} * b) ? as_float(as_bits(nearest) - 1) : nearest;
}
inline Words2 multiply_wide(u32 a, u32 b) { return {a * b, static_cast<u32>(static_cast<u64>(a) * b >> 32)}; }
inline float max(float a, float b) { return a > b || __builtin_isnan(b) ? a : b; }
inline float abs(float value) { return __builtin_fabsf(value); }

inline float flush_subnormal(float x) { return abs(x) < 0x1p-126F ? __builtin_copysignf(0, x) : x; }
inline float exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }
inline float log2(float x) { return __builtin_log2f(flush_subnormal(x)); }
inline float reciprocal(float x) { return flush_subnormal(1 / flush_subnormal(x)); }
inline float tanh(float x) { return __builtin_tanhf(x); }

inline int lowest_bit(u32 bits) { return bits != 0 ? __builtin_ctz(bits) : -1; }
inline int count_bits(u32 bits) { return __builtin_popcount(bits); }
inline u32 funnel_shift(u32 low, u32 high, int shift) {
  return static_cast<u32>((u64{high} << 32 | low) >> (shift & 31));
}

inline u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int n = 0; n < 4; ++n, selector >>= 4) {
    const u32 byte = (u64{high} << 32 | low) >> 8 * (selector & 7) & 0xFF;
    result |= ((selector & 8) != 0 ? (byte >> 7) * 0xFF : byte) << 8 * n;
  }
  return result;
}

template <class T>
u32 pack(float low, float high) {
  return emulator::round_to_16_bits(low, kSame<T, f16>) | emulator::round_to_16_bits(high, kSame<T, f16>)
                                                              << 16;
}

inline u32 pack_positive_f16(float low, float high) {
  const auto half = [](float x) { return __builtin_isnan(x) ? 0x7FFFU : x > 0 ? pack<f16>(x, 0) : 0; };
  return half(low) | half(high) << 16;
}

inline u32 pack_finite_bf16(float low, float high) {
  constexpr float kLargest = 0x1.FEp127F;
  const auto finite = [](float x) { return abs(x) > kLargest ? __builtin_copysignf(kLargest, x) : x; };
  return pack<bf16>(finite(low), finite(high));
}

template <class T>
Floats2 unpack(u32 word) {
  if constexpr (kSame<T, f16>) return {emulator::widen_f16(word & 0xFFFF), emulator::widen_f16(word >> 16)};
  return {as_float(word << 16), as_float(word & 0xFFFF0000U)};
}

}  // namespace foveal::ptx
