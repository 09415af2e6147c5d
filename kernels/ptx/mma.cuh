// Warp matrix products and per-thread asynchronous copies (sm_80).
#pragma once

#include "core/types.hpp"

namespace foveal::ptx {

// D[16 x 8] += A[16 x 16] * B[16 x 8] for T = f16 or bf16. With g = lane / 4 and t = lane % 4:
//   a[n] holds row g + 8 * (n % 2), depths 2t + 8 * (n / 2) and the next
//   b[n] holds column g, depths 2t + 8n and the next
//   d[n] holds row g + 8 * (n / 2), column 2t + n % 2
template <class T>
FOVEAL_INLINE void mma(float* d, const u32* a, const u32* b) {
  if constexpr (kSame<T, f16>) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
}

// D[16 x 8] += A[16 x 8] * B[8 x 8]. As `mma`, but a[n] holds depth t + 4 * (n / 2) and b[n] depth t + 4n.
// The low 13 bits of each operand are ignored.
FOVEAL_INLINE void mma_tf32(float* d, const u32* a, const u32* b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Writes 4, 8 or 16 aligned bytes of shared memory: `source_bytes` from global memory, then zeros.
template <int Bytes>
FOVEAL_INLINE void copy_async(u32 destination, const void* source, int source_bytes = Bytes) {
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
                 "r"(source_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(destination), "l"(source), "n"(Bytes),
                 "r"(source_bytes)
                 : "memory");
  }
}
FOVEAL_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// All but this thread's newest `Pending` groups are complete.
template <int Pending>
FOVEAL_INLINE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace foveal::ptx
