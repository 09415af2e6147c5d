// The vector type: the compiler's own, FOVEAL_VECTOR_BYTES wide. FOVEAL_X86 is 256 or 512 where intrinsics of
// that width may be used, else 0. The including file also names the namespace, FOVEAL_ISA.
#pragma once

#include "cpu/simd/target.hpp"

namespace foveal::cpu::FOVEAL_ISA {

template <class Real>
constexpr int kLanes = FOVEAL_VECTOR_BYTES / sizeof(Real);

template <class T, int Lanes>
struct VectorOf {
  using type [[gnu::vector_size(Lanes * sizeof(T))]] = T;
};
// As many of T as a register holds of Real.
template <class Real, class T = Real>
using Vector = typename VectorOf<T, kLanes<Real>>::type;
template <class Real>
using Word = std::conditional_t<kSame<Real, float>, u32, u64>;
template <class Real>
using Words = Vector<Real, Word<Real>>;

template <class Real>
constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

template <class Real, class T>
FOVEAL_SIMD Vector<Real, T> load_as_many(const T* from) {
  Vector<Real, T> vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}
template <class Real>
FOVEAL_SIMD Vector<Real> load(const Real* from) {
  return load_as_many<Real>(from);
}
template <class T, class V>
FOVEAL_SIMD void store(T* to, V vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}
template <class Real>
FOVEAL_SIMD Vector<Real> splat(Real value) {
  return value - Vector<Real>{};
}
template <class To, class From>
FOVEAL_SIMD To reinterpret(From from) {
  return __builtin_bit_cast(To, from);
}

// Asks for the first `rows` of `upcoming`, and takes them off it.
FOVEAL_SIMD void prefetch(Upcoming& upcoming, int rows) {
  for (; rows > 0 && upcoming.rows > 0; --rows) {
    for (i64 at = 0; at < upcoming.bytes; at += 64) __builtin_prefetch(upcoming.data + at, 0, 2);
    __builtin_prefetch(upcoming.data + upcoming.bytes - 1, 0, 2);
    if (--upcoming.rows > 0) upcoming.data += upcoming.stride;
  }
}

// a * b + c
template <class V>
FOVEAL_SIMD V fma(V a, V b, V c) {
#if FOVEAL_X86 == 512
  if constexpr (sizeof a[0] == 4) return _mm512_fmadd_ps(a, b, c);
#elif FOVEAL_X86 == 256
  if constexpr (sizeof a[0] == 4) return _mm256_fmadd_ps(a, b, c);
#endif
  return a * b + c;
}

// Gives `b` if either is NaN.
template <class V>
FOVEAL_SIMD V maximum(V a, V b) {
#if FOVEAL_X86 == 256
  if constexpr (sizeof a[0] == 4) return _mm256_max_ps(a, b);
#endif
  return a > b ? a : b;
}

template <class Real>
constexpr Word<Real> kSignBit = Word<Real>{1} << (8 * sizeof(Real) - 1);

template <class Real>
FOVEAL_SIMD Vector<Real> magnitude(Vector<Real> x) {
  return reinterpret<Vector<Real>>(reinterpret<Words<Real>>(x) & ~kSignBit<Real>);
}

// Lane n of the result is lane Pattern::of(n) of a followed by b.
template <class Real, class Pattern, int... Lane>
FOVEAL_SIMD Vector<Real> shuffle(Vector<Real> a, Vector<Real> b,
                                 std::integer_sequence<int, Lane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::of(Lane)...);
#else
  constexpr Words<Real> kIndices{Pattern::of(Lane)...};
  return __builtin_shuffle(a, b, kIndices);
#endif
}
template <class Real, class Pattern>
FOVEAL_SIMD Vector<Real> shuffle(Vector<Real> a, Vector<Real> b) {
  return shuffle<Real, Pattern>(a, b, std::make_integer_sequence<int, kLanes<Real>>{});
}

template <int Distance>
struct Neighbour {
  static constexpr int of(int lane) { return lane ^ Distance; }
};

template <class Real, int Distance = kLanes<Real> / 2>
FOVEAL_SIMD Real sum_of_lanes(Vector<Real> x) {
  if constexpr (Distance == 0) {
    return x[0];
  } else {
    return sum_of_lanes<Real, Distance / 2>(x + shuffle<Real, Neighbour<Distance>>(x, x));
  }
}

// One half of a step of a transposition. Within 16 bytes it interleaves; beyond, it swaps whole blocks. Each
// is a single instruction.
template <class Real, int Distance, int Half>
struct Exchange {
  static constexpr int of(int lane) {
    constexpr int kGroup = 16 / sizeof(Real);
    if (Distance >= kGroup)
      return (lane & ~Distance) + Half * Distance + (lane & Distance ? kLanes<Real> : 0);
    return lane / kGroup * kGroup + Half * kGroup / 2 + lane % kGroup / 2 + lane % 2 * kLanes<Real>;
  }
};

template <class Real, int Distance = kLanes<Real> / 2>
FOVEAL_SIMD void transpose_registers(Vector<Real>* rows) {
  if constexpr (Distance > 0) {
    FOVEAL_UNROLL
    for (int row = 0; row < kLanes<Real>; ++row) {
      if (row & Distance) continue;
      const Vector<Real> a = rows[row];
      const Vector<Real> b = rows[row + Distance];
      rows[row] = shuffle<Real, Exchange<Real, Distance, 0>>(a, b);
      rows[row + Distance] = shuffle<Real, Exchange<Real, Distance, 1>>(a, b);
    }
    transpose_registers<Real, Distance / 2>(rows);
  }
}

}  // namespace foveal::cpu::FOVEAL_ISA
