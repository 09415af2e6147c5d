// The instructions of AMX: eight registers, each of 16 rows of 64 bytes, and a product of bfloat16 pairs.
// Unless FOVEAL_AMX is defined they are modelled in software, so that any machine can test what is built on
// them.
#pragma once

#include "cpu/simd/convert.hpp"

namespace foveal::cpu::FOVEAL_ISA {

constexpr int kUnitRows = 16;   // and as many floats, or pairs, in each
constexpr int kUnitDepth = 32;  // of one product

#ifdef FOVEAL_AMX

// In assembly, since GCC's intrinsics do not tell the compiler which memory they touch.
struct UnitRegisters {
  template <int To>
  FOVEAL_SIMD void clear() {
    asm volatile("tilezero %%tmm%c0" ::"i"(To));
  }
  template <int To, class T>
  FOVEAL_SIMD void load(const T* from, i64 pitch) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" ::"i"(To), "r"(from), "r"(pitch * sizeof(T)) : "memory");
  }
  template <int From>
  FOVEAL_SIMD void store(float* to, i64 pitch) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" ::"i"(From), "r"(to), "r"(pitch * sizeof(float))
                 : "memory");
  }
  template <int C, int A, int B>
  FOVEAL_SIMD void add_product() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
  }
};

inline void exchange_shapes(UnitShapes& shapes) {
  const UnitShapes wanted = shapes;
  asm volatile("sttilecfg %0" : "=m"(shapes));
  asm volatile("ldtilecfg %0" ::"m"(wanted));
}

FOVEAL_SIMD void store_rounded(u16* to, Vector<float> first, Vector<float> second) {
  store(to, _mm512_cvtne2ps_pbh(second, first));
}

FOVEAL_SIMD Words<float> rounded_pairs(Vector<float> low, Vector<float> high) {
  constexpr Words<float> kOrder =
      Words<float>{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001U + 0x100000U;
  return reinterpret<Words<float>>(_mm512_permutexvar_epi16(
      reinterpret<__m512i>(kOrder), reinterpret<__m512i>(_mm512_cvtne2ps_pbh(high, low))));
}

#else

class UnitRegisters {
 public:
  template <int To>
  void clear() {
    std::memset(words_[To], 0, sizeof words_[To]);
  }
  template <int To, class T>
  void load(const T* from, i64 pitch) {
    for (int row = 0; row < kUnitRows; ++row) std::memcpy(words_[To][row], from + row * pitch, sizeof(Row));
  }
  template <int From>
  void store(float* to, i64 pitch) {
    for (int row = 0; row < kUnitRows; ++row) std::memcpy(to + row * pitch, words_[From][row], sizeof(Row));
  }
  template <int C, int A, int B>
  void add_product() {
    add_product(words_[C], words_[A], words_[B]);
  }

 private:
  using Row = u32[kUnitRows];

  [[gnu::noinline]] static void add_product(Row* c, const Row* a, const Row* b) {
    for (int row = 0; row < kUnitRows; ++row) {
      for (int column = 0; column < kUnitRows; column += kLanes<float>) {
        auto sum = reinterpret<Vector<float>>(load_as_many<float>(c[row] + column));
        for (int pair = 0; pair < kUnitRows; ++pair) {
          const Words<float> right = load_as_many<float>(b[pair] + column);
          sum += reinterpret<float>(a[row][pair] << 16) * reinterpret<Vector<float>>(right << 16) +
                 reinterpret<float>(a[row][pair] & 0xFFFF0000U) *
                     reinterpret<Vector<float>>(right & 0xFFFF0000U);
        }
        std::memcpy(c[row] + column, &sum, sizeof sum);
      }
    }
  }

  Row words_[8][kUnitRows];
};

inline void exchange_shapes(UnitShapes& /*shapes*/) {}

FOVEAL_SIMD void store_rounded(u16* to, Vector<float> first, Vector<float> second) {
  store(to, Format<float, bf16>::narrow(first));
  store(to + kLanes<float>, Format<float, bf16>::narrow(second));
}

FOVEAL_SIMD Words<float> rounded_pairs(Vector<float> low, Vector<float> high) {
  return zero_extend<float>(Format<float, bf16>::narrow(low)) |
         zero_extend<float>(Format<float, bf16>::narrow(high)) << 16;
}

#endif

}  // namespace foveal::cpu::FOVEAL_ISA
