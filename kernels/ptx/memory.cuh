// Loads, stores and atomics. Shared memory is named by 32-bit addresses, global memory by pointers.
#pragma once

#include "core/types.hpp"

namespace foveal::ptx {

extern __shared__ __align__(1024) u8 dynamic_shared[];

// The block's shared memory, all dynamic, aligned to 1024 bytes.
FOVEAL_INLINE u32 shared_base() { return static_cast<u32>(__cvta_generic_to_shared(dynamic_shared)); }

// T is any plain type, at its own alignment.
template <class T>
FOVEAL_INLINE T load_shared(u32 address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}
template <class T>
FOVEAL_INLINE void store_shared(u32 address, const T& value) {
  *static_cast<T*>(__cvta_shared_to_generic(address)) = value;
}

FOVEAL_INLINE void set_shared_bits(u32 address, u32 bits) {
  asm volatile("red.shared.or.b32 [%0], %1;" ::"r"(address), "r"(bits) : "memory");
}

template <class T>
FOVEAL_INLINE T load(const T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return *pointer;
}
template <class T>
FOVEAL_INLINE void store(T* pointer, const T& value) {
  __builtin_assume(__isGlobal(pointer));
  *pointer = value;
}

// No instruction: hides from the compiler where a pointer came from.
template <class T>
FOVEAL_INLINE void pin(T*& pointer) {
  asm volatile("" : "+l"(pointer));
}

// An element of 1, 2, 4 or 8 bytes that this kernel never writes, or zeros. With no branch, a run of these
// is in flight together.
template <class T>
FOVEAL_INLINE T load_if(bool wanted, const T* pointer) {
#define FOVEAL_LOAD_IF(type, word, constraint)                                                        \
  asm("{.reg .pred p; setp.ne.b32 p, %2, 0; mov.b" word " %0, 0; @p ld.global.nc." type " %0, [%1];}" \
      : "=&" constraint(bits)                                                                         \
      : "l"(pointer), "r"(int{wanted}))
  T value;
  if constexpr (sizeof(T) == 8) {
    u64 bits;
    FOVEAL_LOAD_IF("u64", "64", "l");
    memcpy(&value, &bits, sizeof(T));
  } else {
    u32 bits;
    if constexpr (sizeof(T) == 1) FOVEAL_LOAD_IF("u8", "32", "r");
    if constexpr (sizeof(T) == 2) FOVEAL_LOAD_IF("u16", "32", "r");
    if constexpr (sizeof(T) == 4) FOVEAL_LOAD_IF("u32", "32", "r");
    memcpy(&value, &bits, sizeof(T));
  }
  return value;
#undef FOVEAL_LOAD_IF
}

// The same for 16 bytes that are read once. It is issued where it stands, however late its use (sm_70).
FOVEAL_INLINE Floats4 load_run_if(bool wanted, const Floats4* pointer) {
  Floats4 v{};
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L1::no_allocate.v4.f32 {%0, %1, %2, %3}, [%4];}"
      : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w)
      : "l"(pointer), "r"(int{wanted}));
  return v;
}

// Brings the 128 bytes around an element into L2.
FOVEAL_INLINE void prefetch(const float* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

// Reads L2, for data that another block wrote during this kernel.
FOVEAL_INLINE Floats4 load_coherent(const Floats4* pointer) {
  Floats4 v;
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "l"(pointer)
               : "memory");
  return v;
}

// Returns the value before. T is int, u32, float or double.
template <class T>
FOVEAL_INLINE T atomic_add(T* pointer, T value) {
  return atomicAdd(pointer, value);
}

// Whoever sees what this thread does next also sees its earlier stores.
FOVEAL_INLINE void fence_global() { __threadfence(); }

// Returns the value before. Whoever sees the new one also sees this thread's earlier stores.
FOVEAL_INLINE int exchange_in_order(int* pointer, int value) {
  __threadfence();
  return atomicExch(pointer, value);
}

// An atomic addition that keeps subnormal numbers, slowly.
FOVEAL_INLINE void add_tiny(float* pointer, float value) {
  auto* const bits = reinterpret_cast<u32*>(pointer);
  for (u32 expected = 0; value != 0;) {
    const u32 found = atomicCAS(bits, expected, __float_as_uint(__uint_as_float(expected) + value));
    if (found == expected) return;
    expected = found;
  }
}

// Atomic additions that return nothing, and flush subnormal numbers. The form for four needs sm_90.
FOVEAL_INLINE void add(float* pointer, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(pointer), "f"(value) : "memory");
}
FOVEAL_INLINE void add(Floats2* pointer, Floats2 v) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(pointer), "f"(v.x), "f"(v.y) : "memory");
#else
  add(&pointer->x, v.x);
  add(&pointer->y, v.y);
#endif
}
FOVEAL_INLINE void add(Floats4* pointer, Floats4 v) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(pointer), "f"(v.x), "f"(v.y), "f"(v.z),
               "f"(v.w)
               : "memory");
}

// To pairs of 16-bit values, rounding each sum.
template <class T>
FOVEAL_INLINE void add_pairs(u32* pointer, u32 pair) {
  if constexpr (kSame<T, f16>)
    asm volatile("red.global.add.noftz.f16x2 [%0], %1;" ::"l"(pointer), "r"(pair) : "memory");
  if constexpr (kSame<T, bf16>)
    asm volatile("red.global.add.noftz.bf16x2 [%0], %1;" ::"l"(pointer), "r"(pair) : "memory");
}
template <class T>
FOVEAL_INLINE void add_pairs(Words2* pointer, Words2 v) {
  if constexpr (kSame<T, f16>)
    asm volatile("red.global.add.noftz.v2.f16x2 [%0], {%1, %2};" ::"l"(pointer), "r"(v.x), "r"(v.y)
                 : "memory");
  if constexpr (kSame<T, bf16>)
    asm volatile("red.global.add.noftz.v2.bf16x2 [%0], {%1, %2};" ::"l"(pointer), "r"(v.x), "r"(v.y)
                 : "memory");
}

// Flags between blocks (sm_70). Acquiring empties L1, so a loop polls with `peek`.
FOVEAL_INLINE int peek(const int* pointer) {
  int value;
  asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(pointer) : "memory");
  return value;
}
FOVEAL_INLINE int load_acquire(const int* pointer) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(pointer) : "memory");
  return value;
}
FOVEAL_INLINE void add_release(int* pointer, int value) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(pointer), "r"(value) : "memory");
}

// Four 8 x 8 matrices of 16-bit values. Lane 8m + r names row r of matrix m, and word m of each lane holds
// (row lane / 4, columns 2 * (lane % 4) and the next) of that matrix, or of its transpose.
template <bool Transpose>
FOVEAL_INLINE Words4 load_matrices(u32 row_address) {
  Words4 m;
  if constexpr (Transpose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(row_address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(row_address)
                 : "memory");
  }
  return m;
}

// Of one such matrix, in registers.
FOVEAL_INLINE u32 transpose_matrix(u32 word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// The reverse of load_matrices (sm_90).
template <bool Transpose>
FOVEAL_INLINE void store_matrices(u32 row_address, Words4 m) {
  if constexpr (Transpose) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
                 "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
                 "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
                 : "memory");
  }
}

}  // namespace foveal::ptx
