// Warpgroup matrix products (sm_90a): D[64 x N] (+)= A[64 x 16] * B[16 x N], asynchronous.
#pragma once

#include "core/types.hpp"

namespace foveal::ptx {

// Before the first product that uses registers which other instructions have touched.
FOVEAL_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FOVEAL_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// All but the newest `Pending` groups are complete.
template <int Pending>
FOVEAL_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// No instruction: keeps the compiler from moving uses of a register across a fence or a wait.
FOVEAL_INLINE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
FOVEAL_INLINE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// Before 12.9, ptxas serialises every product if one may read an accumulator that nothing has written.
constexpr bool kNeedsDefinedAccumulators = 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ < 1209;
// That of 12.1 serialises them if two branches each hold products and end the kernel. It is cured by 12.4.
constexpr bool kNeedsLoopAroundRoles = 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ < 1204;

// from_shared takes A by descriptor and from_registers as four words. `d` is N / 2 registers. An operand
// is "transposed" if its M or N axis, not its K axis, is contiguous in shared memory.
template <int N>
struct Wgmma;

// Inline assembly needs its operands spelled out, so each width extends the lists of the one before.
// clang-format off
#define FOVEAL_FOUR(n) "+f"(d[n]), "+f"(d[(n) + 1]), "+f"(d[(n) + 2]), "+f"(d[(n) + 3])
#define FOVEAL_TEXT_8 "%0, %1, %2, %3"
#define FOVEAL_TEXT_16 FOVEAL_TEXT_8 ", %4, %5, %6, %7"
#define FOVEAL_TEXT_24 FOVEAL_TEXT_16 ", %8, %9, %10, %11"
#define FOVEAL_TEXT_32 FOVEAL_TEXT_24 ", %12, %13, %14, %15"
#define FOVEAL_TEXT_40 FOVEAL_TEXT_32 ", %16, %17, %18, %19"
#define FOVEAL_TEXT_48 FOVEAL_TEXT_40 ", %20, %21, %22, %23"
#define FOVEAL_TEXT_56 FOVEAL_TEXT_48 ", %24, %25, %26, %27"
#define FOVEAL_TEXT_64 FOVEAL_TEXT_56 ", %28, %29, %30, %31"
#define FOVEAL_TEXT_72 FOVEAL_TEXT_64 ", %32, %33, %34, %35"
#define FOVEAL_TEXT_80 FOVEAL_TEXT_72 ", %36, %37, %38, %39"
#define FOVEAL_TEXT_88 FOVEAL_TEXT_80 ", %40, %41, %42, %43"
#define FOVEAL_TEXT_96 FOVEAL_TEXT_88 ", %44, %45, %46, %47"
#define FOVEAL_TEXT_104 FOVEAL_TEXT_96 ", %48, %49, %50, %51"
#define FOVEAL_TEXT_112 FOVEAL_TEXT_104 ", %52, %53, %54, %55"
#define FOVEAL_TEXT_120 FOVEAL_TEXT_112 ", %56, %57, %58, %59"
#define FOVEAL_TEXT_128 FOVEAL_TEXT_120 ", %60, %61, %62, %63"
#define FOVEAL_TEXT_136 FOVEAL_TEXT_128 ", %64, %65, %66, %67"
#define FOVEAL_TEXT_144 FOVEAL_TEXT_136 ", %68, %69, %70, %71"
#define FOVEAL_TEXT_152 FOVEAL_TEXT_144 ", %72, %73, %74, %75"
#define FOVEAL_TEXT_160 FOVEAL_TEXT_152 ", %76, %77, %78, %79"
#define FOVEAL_TEXT_168 FOVEAL_TEXT_160 ", %80, %81, %82, %83"
#define FOVEAL_TEXT_176 FOVEAL_TEXT_168 ", %84, %85, %86, %87"
#define FOVEAL_TEXT_184 FOVEAL_TEXT_176 ", %88, %89, %90, %91"
#define FOVEAL_TEXT_192 FOVEAL_TEXT_184 ", %92, %93, %94, %95"
#define FOVEAL_TEXT_200 FOVEAL_TEXT_192 ", %96, %97, %98, %99"
#define FOVEAL_TEXT_208 FOVEAL_TEXT_200 ", %100, %101, %102, %103"
#define FOVEAL_TEXT_216 FOVEAL_TEXT_208 ", %104, %105, %106, %107"
#define FOVEAL_TEXT_224 FOVEAL_TEXT_216 ", %108, %109, %110, %111"
#define FOVEAL_TEXT_232 FOVEAL_TEXT_224 ", %112, %113, %114, %115"
#define FOVEAL_TEXT_240 FOVEAL_TEXT_232 ", %116, %117, %118, %119"
#define FOVEAL_TEXT_248 FOVEAL_TEXT_240 ", %120, %121, %122, %123"
#define FOVEAL_TEXT_256 FOVEAL_TEXT_248 ", %124, %125, %126, %127"
#define FOVEAL_REGS_8 FOVEAL_FOUR(0)
#define FOVEAL_REGS_16 FOVEAL_REGS_8, FOVEAL_FOUR(4)
#define FOVEAL_REGS_24 FOVEAL_REGS_16, FOVEAL_FOUR(8)
#define FOVEAL_REGS_32 FOVEAL_REGS_24, FOVEAL_FOUR(12)
#define FOVEAL_REGS_40 FOVEAL_REGS_32, FOVEAL_FOUR(16)
#define FOVEAL_REGS_48 FOVEAL_REGS_40, FOVEAL_FOUR(20)
#define FOVEAL_REGS_56 FOVEAL_REGS_48, FOVEAL_FOUR(24)
#define FOVEAL_REGS_64 FOVEAL_REGS_56, FOVEAL_FOUR(28)
#define FOVEAL_REGS_72 FOVEAL_REGS_64, FOVEAL_FOUR(32)
#define FOVEAL_REGS_80 FOVEAL_REGS_72, FOVEAL_FOUR(36)
#define FOVEAL_REGS_88 FOVEAL_REGS_80, FOVEAL_FOUR(40)
#define FOVEAL_REGS_96 FOVEAL_REGS_88, FOVEAL_FOUR(44)
#define FOVEAL_REGS_104 FOVEAL_REGS_96, FOVEAL_FOUR(48)
#define FOVEAL_REGS_112 FOVEAL_REGS_104, FOVEAL_FOUR(52)
#define FOVEAL_REGS_120 FOVEAL_REGS_112, FOVEAL_FOUR(56)
#define FOVEAL_REGS_128 FOVEAL_REGS_120, FOVEAL_FOUR(60)
#define FOVEAL_REGS_136 FOVEAL_REGS_128, FOVEAL_FOUR(64)
#define FOVEAL_REGS_144 FOVEAL_REGS_136, FOVEAL_FOUR(68)
#define FOVEAL_REGS_152 FOVEAL_REGS_144, FOVEAL_FOUR(72)
#define FOVEAL_REGS_160 FOVEAL_REGS_152, FOVEAL_FOUR(76)
#define FOVEAL_REGS_168 FOVEAL_REGS_160, FOVEAL_FOUR(80)
#define FOVEAL_REGS_176 FOVEAL_REGS_168, FOVEAL_FOUR(84)
#define FOVEAL_REGS_184 FOVEAL_REGS_176, FOVEAL_FOUR(88)
#define FOVEAL_REGS_192 FOVEAL_REGS_184, FOVEAL_FOUR(92)
#define FOVEAL_REGS_200 FOVEAL_REGS_192, FOVEAL_FOUR(96)
#define FOVEAL_REGS_208 FOVEAL_REGS_200, FOVEAL_FOUR(100)
#define FOVEAL_REGS_216 FOVEAL_REGS_208, FOVEAL_FOUR(104)
#define FOVEAL_REGS_224 FOVEAL_REGS_216, FOVEAL_FOUR(108)
#define FOVEAL_REGS_232 FOVEAL_REGS_224, FOVEAL_FOUR(112)
#define FOVEAL_REGS_240 FOVEAL_REGS_232, FOVEAL_FOUR(116)
#define FOVEAL_REGS_248 FOVEAL_REGS_240, FOVEAL_FOUR(120)
#define FOVEAL_REGS_256 FOVEAL_REGS_248, FOVEAL_FOUR(124)

#define FOVEAL_FROM_SHARED(N, type, o0, o1, o2, o3, o4)                                             \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #o2 ", 0;\n"                                       \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type                      \
               " {" FOVEAL_TEXT_##N "}, %" #o0 ", %" #o1 ", p, 1, 1, %" #o3 ", %" #o4 ";}"          \
               : FOVEAL_REGS_##N                                                                    \
               : "l"(a), "l"(b), "r"(int{accumulate}), "n"(int{TransposedA}), "n"(int{TransposedB}))

#define FOVEAL_FROM_REGISTERS(N, type, o0, o1, o2, o3, o4, o5, o6)                                  \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #o5 ", 0;\n"                                       \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type                      \
               " {" FOVEAL_TEXT_##N "}, {%" #o0 ", %" #o1 ", %" #o2 ", %" #o3 "}, %" #o4            \
               ", p, 1, 1, %" #o6 ";}"                                                              \
               : FOVEAL_REGS_##N                                                                    \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulate}),          \
                 "n"(int{TransposedB}))

// o0 to o6 number the operands that follow the accumulators.
#define FOVEAL_WGMMA(N, o0, o1, o2, o3, o4, o5, o6)                                                 \
  template <>                                                                                       \
  struct Wgmma<N> {                                                                                 \
    template <class T, bool TransposedA, bool TransposedB>                                          \
    static FOVEAL_INLINE void from_shared(float* d, u64 a, u64 b, bool accumulate) {                \
      if constexpr (kSame<T, f16>) FOVEAL_FROM_SHARED(N, "f16", o0, o1, o2, o3, o4);                \
      else FOVEAL_FROM_SHARED(N, "bf16", o0, o1, o2, o3, o4);                                       \
    }                                                                                               \
    template <class T, bool TransposedB>                                                            \
    static FOVEAL_INLINE void from_registers(float* d, const u32* a, u64 b, bool accumulate) {      \
      if constexpr (kSame<T, f16>) FOVEAL_FROM_REGISTERS(N, "f16", o0, o1, o2, o3, o4, o5, o6);     \
      else FOVEAL_FROM_REGISTERS(N, "bf16", o0, o1, o2, o3, o4, o5, o6);                            \
    }                                                                                               \
  };

FOVEAL_WGMMA(8, 4, 5, 6, 7, 8, 9, 10)
FOVEAL_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
FOVEAL_WGMMA(24, 12, 13, 14, 15, 16, 17, 18)
FOVEAL_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
FOVEAL_WGMMA(40, 20, 21, 22, 23, 24, 25, 26)
FOVEAL_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
FOVEAL_WGMMA(56, 28, 29, 30, 31, 32, 33, 34)
FOVEAL_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
FOVEAL_WGMMA(72, 36, 37, 38, 39, 40, 41, 42)
FOVEAL_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
FOVEAL_WGMMA(88, 44, 45, 46, 47, 48, 49, 50)
FOVEAL_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
FOVEAL_WGMMA(104, 52, 53, 54, 55, 56, 57, 58)
FOVEAL_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
FOVEAL_WGMMA(120, 60, 61, 62, 63, 64, 65, 66)
FOVEAL_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
FOVEAL_WGMMA(136, 68, 69, 70, 71, 72, 73, 74)
FOVEAL_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
FOVEAL_WGMMA(152, 76, 77, 78, 79, 80, 81, 82)
FOVEAL_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
FOVEAL_WGMMA(168, 84, 85, 86, 87, 88, 89, 90)
FOVEAL_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
FOVEAL_WGMMA(184, 92, 93, 94, 95, 96, 97, 98)
FOVEAL_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
FOVEAL_WGMMA(200, 100, 101, 102, 103, 104, 105, 106)
FOVEAL_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
FOVEAL_WGMMA(216, 108, 109, 110, 111, 112, 113, 114)
FOVEAL_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
FOVEAL_WGMMA(232, 116, 117, 118, 119, 120, 121, 122)
FOVEAL_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
FOVEAL_WGMMA(248, 124, 125, 126, 127, 128, 129, 130)
FOVEAL_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

// The same for 8-bit operands, with a depth of 32. Neither can be transposed.
template <int N>
struct Wgmma8;

#define FOVEAL_WGMMA8(N, o0, o1, o2, o3, o4, o5)                                                    \
  template <>                                                                                       \
  struct Wgmma8<N> {                                                                                \
    static FOVEAL_INLINE void e4m3_from_shared(float* d, u64 a, u64 b, bool accumulate) {           \
      asm volatile("{.reg .pred p; setp.ne.b32 p, %" #o2 ", 0;\n"                                   \
                   "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3"                       \
                   " {" FOVEAL_TEXT_##N "}, %" #o0 ", %" #o1 ", p, 1, 1;}"                          \
                   : FOVEAL_REGS_##N : "l"(a), "l"(b), "r"(int{accumulate}));                       \
    }                                                                                               \
    static FOVEAL_INLINE void e4m3_from_registers(float* d, const u32* a, u64 b, bool accumulate) { \
      asm volatile("{.reg .pred p; setp.ne.b32 p, %" #o5 ", 0;\n"                                   \
                   "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3"                       \
                   " {" FOVEAL_TEXT_##N "}, {%" #o0 ", %" #o1 ", %" #o2 ", %" #o3 "}, %" #o4        \
                   ", p, 1, 1;}"                                                                    \
                   : FOVEAL_REGS_##N                                                                \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulate}));     \
    }                                                                                               \
  };

FOVEAL_WGMMA8(128, 64, 65, 66, 67, 68, 69)
FOVEAL_WGMMA8(136, 68, 69, 70, 71, 72, 73)

// For int8, whose sums are exact, with N = 128.
#undef FOVEAL_FOUR
#define FOVEAL_FOUR(n) "+r"(d[n]), "+r"(d[(n) + 1]), "+r"(d[(n) + 2]), "+r"(d[(n) + 3])
FOVEAL_INLINE void wgmma_int8(u32* d, u64 a, u64 b, bool accumulate) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %66, 0;\n"
               "wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" FOVEAL_TEXT_128 "}, %64, %65, p;}"
               : FOVEAL_REGS_128 : "l"(a), "l"(b), "r"(int{accumulate}));
}
// clang-format on

}  // namespace foveal::ptx
