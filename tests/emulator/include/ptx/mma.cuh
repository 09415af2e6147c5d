// The host version of kernels/ptx/mma.cuh.
#pragma once

#include "emulator/instructions.hpp"

namespace foveal::ptx {

template <class T>
void mma(float* d, const u32* a, const u32* b) {
  emulator::mma(kSame<T, f16> ? Scalar::kF16 : Scalar::kBF16, d, a, b);
}

inline void mma_tf32(float* d, const u32* a, const u32* b) { emulator::mma(Scalar::kF32, d, a, b); }

template <int Bytes>
void copy_async(u32 destination, const void* source, int source_bytes = Bytes) {
  static_assert(Bytes == 4 || Bytes == 8 || Bytes == 16);
  emulator::copy_async(destination, source, Bytes, source_bytes);
}
inline void commit_copies() { emulator::commit_copies(); }
template <int Pending>
void wait_copies() {
  emulator::wait_copies(Pending);
}

}  // namespace foveal::ptx
