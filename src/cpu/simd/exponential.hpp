// exp and tanh on vectors. Both pass NaN on.
#pragma once

#include "cpu/simd/vector.hpp"

namespace foveal::cpu::FOVEAL_ISA {

// Below this exp gives exactly 0, which keeps slow subnormal numbers out of the products that follow.
template <class Real>
constexpr Real kLeastExponent = kSame<Real, float> ? -69 : -600;

// exp(x) = power * 2^fraction, with |fraction| <= 1/2.
template <class Real>
struct Reduced {
  Vector<Real> power, fraction;
};

template <class Real>
FOVEAL_SIMD Reduced<Real> reduce(Vector<Real> x) {
  constexpr int kMantissaBits = std::numeric_limits<Real>::digits - 1;
  // Adding this rounds to an integer, and leaves it in the lowest bits with the exponent's bias.
  constexpr Real kRounder = (3ULL << (kMantissaBits - 1)) + std::numeric_limits<Real>::max_exponent - 1;
  const Vector<Real> log2e = splat<Real>(1.4426950408889634);
  const Vector<Real> rounded = fma(x, log2e, splat(kRounder));
  return {reinterpret<Vector<Real>>(reinterpret<Words<Real>>(rounded) << kMantissaBits),
          fma(x, log2e, kRounder - rounded)};
}

// (2^x - 1) / x by its Taylor series, to the last bit.
template <class Real, int Term = 1>
FOVEAL_SIMD Vector<Real> exp2_series(Vector<Real> x, double coefficient = 0.6931471805599453) {
  if constexpr (Term == (kSame<Real, float> ? 7 : 13)) {
    return splat<Real>(coefficient);
  } else {
    return fma(exp2_series<Real, Term + 1>(x, coefficient * 0.6931471805599453 / (Term + 1)), x,
               splat<Real>(coefficient));
  }
}

#if FOVEAL_X86 == 512
// AVX-512 takes a fraction, and scales by a power of two, in one instruction each.
FOVEAL_SIMD Vector<float> exponential(Vector<float> x) {
  // A minimax fit on [0, 1], with a relative error of 1e-7.
  constexpr float kFit[] = {1.86713121e-03F, 9.01702791e-03F, 5.57999164e-02F,
                            2.40164444e-01F, 6.93151295e-01F, 1};
  const Vector<float> exponent = x * 1.44269504F;
  const Vector<float> fraction =
      _mm512_maskz_reduce_ps(0xFFFF, exponent, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  Vector<float> series = splat(kFit[0]);
  FOVEAL_UNROLL
  for (int term = 1; term < 6; ++term) series = fma(series, fraction, splat(kFit[term]));
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(kLeastExponent<float>), _CMP_NLT_UQ), series,
                                exponent);
}
#endif

// In place, for x < 88. exp(0) is exactly 1. One result is a chain of a dozen dependent instructions, so
// several are computed in step.
template <class Real, int Count>
FOVEAL_SIMD void exponentials(Vector<Real> (&x)[Count]) {
#if FOVEAL_X86 == 512
  if constexpr (kSame<Real, float>) {
    FOVEAL_UNROLL
    for (int n = 0; n < Count; ++n) x[n] = exponential(x[n]);
    return;
  }
#endif
  Reduced<Real> reduced[Count];
  Vector<Real> series[Count];
  FOVEAL_UNROLL
  for (int n = 0; n < Count; ++n) reduced[n] = reduce<Real>(x[n]);
  if constexpr (kSame<Real, float>) {
    // A minimax fit: two terms fewer than the series, for a relative error of 1e-7.
    constexpr float kFit[] = {1.32647274e-3F, 9.67151297e-3F, 5.55073375e-2F, 2.40222421e-1F, 6.93146978e-1F};
    FOVEAL_UNROLL
    for (int term = 0; term < 5; ++term) {
      FOVEAL_UNROLL
      for (int n = 0; n < Count; ++n) {
        series[n] = term == 0 ? splat(kFit[0]) : fma(series[n], reduced[n].fraction, splat(kFit[term]));
      }
    }
  } else {
    FOVEAL_UNROLL
    for (int n = 0; n < Count; ++n) series[n] = exp2_series<Real>(reduced[n].fraction);
  }
  FOVEAL_UNROLL
  for (int n = 0; n < Count; ++n) series[n] = fma(series[n], reduced[n].fraction, splat<Real>(1));
  FOVEAL_UNROLL
  for (int n = 0; n < Count; ++n)
    x[n] = x[n] < kLeastExponent<Real> ? Vector<Real>{} : series[n] * reduced[n].power;
}

// Through exp(-2|x|) - 1, which stays accurate near zero, where capped scores mostly are.
template <class Real>
FOVEAL_SIMD Vector<Real> hyperbolic_tangent(Vector<Real> x) {
  const Reduced<Real> reduced = reduce<Real>(maximum(splat(kLeastExponent<Real>), -2 * magnitude<Real>(x)));
  const Vector<Real> less_one =
      fma(exp2_series<Real>(reduced.fraction) * reduced.fraction, reduced.power, reduced.power - 1);
  const Vector<Real> size = magnitude<Real>(less_one / (less_one + 2));
  return reinterpret<Vector<Real>>(reinterpret<Words<Real>>(size) |
                                   (reinterpret<Words<Real>>(x) & kSignBit<Real>));
}

}  // namespace foveal::cpu::FOVEAL_ISA
