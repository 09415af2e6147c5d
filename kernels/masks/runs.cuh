// Reads a fragment's part of a mask tensor 16 bytes at a time. A load of one byte for each score touches
// eight lines of L1, and a tile's worth of those takes longer than its products.
#pragma once

#include "core/fragment.cuh"
#include "core/problem.hpp"

namespace foveal {

// A bit for each byte that is not 0.
FOVEAL_INLINE u32 nonzero_bytes(u32 bytes) {
  const u32 tops = (((bytes & 0x7F7F7F7FU) + 0x7F7F7F7FU) | bytes) & 0x80808080U;
  return tops * 0x00204081U >> 28;
}

// `row` is the lane's first, and `corner` the warp's first column, a multiple of 16. The four lanes that
// share two rows each read half of a word's columns in one of them.
template <int Columns>
FOVEAL_INLINE VisibleBits<Columns> read_runs(const View& mask, const u8* matrix, int row, int corner) {
  constexpr int kWords = VisibleBits<Columns>::kWords;
  const bool is_lower = (lane_index() & 2) != 0;
  const int own_row = row + (is_lower ? 8 : 0);
  const int shift = lane_index() % 2 * 16;
  const u8* const first = matrix + own_row * mask.row_stride + corner + shift;
  Words4 runs[kWords] = {};
  FOVEAL_UNROLL
  for (int w = 0; w < kWords; ++w) {
    if (own_row < mask.rows && 32 * w < mask.columns - corner - shift)
      runs[w] = ptx::load(reinterpret_cast<const Words4*>(first + 32 * w));
  }
  VisibleBits<Columns> bits;
  FOVEAL_UNROLL
  for (int w = 0; w < kWords; ++w) {
    const auto [a, b, c, d] = runs[w];
    const u32 half =
        (nonzero_bytes(a) | nonzero_bytes(b) << 4 | nonzero_bytes(c) << 8 | nonzero_bytes(d) << 12) << shift;
    const u32 own = half | ptx::shuffle_xor(half, 1);
    const u32 other = ptx::shuffle_xor(own, 2);
    bits.at[2 * w] = (is_lower ? other : own) >> lane_column();
    bits.at[2 * w + 1] = (is_lower ? own : other) >> lane_column();
  }
  return bits;
}

}  // namespace foveal
