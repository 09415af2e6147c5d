// float32 matrices as three bfloat16 pieces, and a warpgroup's products of them.
//
// Tensor cores truncate their sums. So the small terms of a product come first, while the sum is small too,
// and no sum runs over more than one tile.
#pragma once

#include "sm90/product.cuh"
#include "sm90/split_params.hpp"
#include "sm90/tile.cuh"

namespace foveal::sm90 {

// The pieces of two numbers, largest first. An infinity ends up in the last alone, which meets only the other
// operand's first: in a product with the rest it would give NaN.
struct SplitPair {
  u32 at[kPieces];

  FOVEAL_INLINE SplitPair(float x, float y) {
    FOVEAL_UNROLL
    for (int piece = 0; piece < kPieces - 1; ++piece) {
      at[piece] = ptx::pack_finite_bf16(x, y);
      const Floats2 taken = ptx::unpack<bf16>(at[piece]);
      x -= taken.x;
      y -= taken.y;
    }
    at[kPieces - 1] = ptx::pack<bf16>(x, y);
  }
};

// The first `Count` pieces of a warp's 16 rows, in registers.
template <int Columns, int Count = kPieces>
struct SplitFragment {
  PackedFragment<bf16, Columns> pieces[greater(Count, 1)];

  FOVEAL_INLINE void split(const Fragment<Columns>& from) {
    FOVEAL_UNROLL
    for (int w = 0; w < Columns / 4; ++w) {
      const SplitPair pair(from[2 * w], from[2 * w + 1]);
      FOVEAL_UNROLL
      for (int piece = 0; piece < Count; ++piece) pieces[piece].at[w] = pair.at[piece];
    }
  }
  FOVEAL_INLINE void pin() {
    FOVEAL_UNROLL
    for (int piece = 0; piece < Count; ++piece) sm90::pin(pieces[piece]);
  }
};

// 64 rows in shared memory, as a tile for each piece.
template <int Columns>
struct SplitTile {
  using Piece = SharedTile<kSplitTile, round_up(Columns, kSplitTile)>;
  static constexpr int kColumns = Columns;
  static constexpr int kDepth = round_up(Columns, 16);
  static constexpr int kSlabs = Piece::kSlabs;

  u32 base;

  // Buffer `number` of a ring that starts here.
  FOVEAL_INLINE SplitTile operator[](int number) const { return {base + number * split_bytes(Columns)}; }
  FOVEAL_INLINE Piece piece(int number) const { return Piece{base}[number]; }

  // The warp's 16 rows.
  template <int Count>
  FOVEAL_INLINE void read(int warp, SplitFragment<kDepth, Count>& fragment) const {
    FOVEAL_UNROLL
    for (int n = 0; n < Count; ++n) piece(n).template read<false>(16 * warp, fragment.pieces[n]);
  }
  template <int Width>
  FOVEAL_INLINE void write(int warp, const SplitFragment<Width>& fragment) const {
    FOVEAL_UNROLL
    for (int n = 0; n < kPieces; ++n) piece(n).template write<false>(16 * warp, fragment.pieces[n]);
  }
};

// A split tile as wgmma reads it.
template <int Columns, bool DepthDown>
struct SplitOperand {
  using Piece = typename SplitTile<Columns>::Piece;
  u32 low;

  FOVEAL_INLINE explicit SplitOperand(SplitTile<Columns> tile, int column = 0) {
    const Piece first = tile.piece(0).from(0, column);
    low = DepthDown ? first.depth_down().low : first.depth_across().low;
    // Unless this is hidden from it, ptxas keeps a wide tile's descriptors from one step of a loop to the next,
    // runs out of uniform registers, and then uses none.
    if constexpr (Columns > kSplitTile) low = ptx::uniform(low + lane_index());
  }
  FOVEAL_INLINE u64 at(int piece, int depth) const {
    return Operand<Piece, DepthDown>{low + piece * (Piece::kBytes / 16)}.at_depth(depth);
  }
};

// Starts one group, with a call of `multiply(left piece, right piece, depth, accumulate)` for each step.
template <int Depth, class Multiply>
FOVEAL_INLINE void start_terms(Multiply multiply) {
  ptx::wgmma_fence();
  FOVEAL_UNROLL
  for (int depth = 0; depth < Depth; depth += 16) {
    multiply(2, 0, depth, depth > 0);
    multiply(1, 0, depth, true);
    multiply(1, 1, depth, true);
    multiply(0, 1, depth, true);
    multiply(0, 2, depth, true);
  }
  FOVEAL_UNROLL
  for (int depth = 0; depth < Depth; depth += 16) multiply(0, 0, depth, true);
  ptx::wgmma_commit();
}

// d = a * b^T, where `held` has the first pieces of `a`. With Swapped, and the two matrices exchanged, it gives
// the transpose bit for bit.
template <bool Swapped, int Width, int Columns, int Depth, int Held>
FOVEAL_INLINE void start_across(Fragment<Width>& d, SplitTile<Columns> a, SplitFragment<Depth, Held>& held,
                                SplitTile<Columns> b) {
  const SplitOperand<Columns, false> left(a);
  const SplitOperand<Columns, false> right(b);
  start_terms<Depth>([&](int first, int second, int depth, bool accumulate) FOVEAL_LAMBDA {
    const int of_a = Swapped ? second : first;
    const u64 from_b = right.at(Swapped ? first : second, depth);
    if (of_a < Held) {
      ptx::Wgmma<Width>::template from_registers<bf16, false>(d.at, held.pieces[of_a].at + depth / 4, from_b,
                                                              accumulate);
    } else {
      ptx::Wgmma<Width>::template from_shared<bf16, false, false>(d.at, left.at(of_a, depth), from_b, accumulate);
    }
  });
}

// d = a * b, for the columns of `b` from `column`.
template <int Width, int Depth, int Columns>
FOVEAL_INLINE void start_down(Fragment<Width>& d, SplitFragment<Depth>& a, SplitTile<Columns> b, int column) {
  const SplitOperand<Columns, true> right(b, column);
  start_terms<Depth>([&](int of_a, int of_b, int depth, bool accumulate) FOVEAL_LAMBDA {
    ptx::Wgmma<Width>::template from_registers<bf16, true>(d.at, a.pieces[of_a].at + depth / 4,
                                                           right.at(of_b, depth), accumulate);
  });
}

// d = a^T * b, likewise.
template <int Width, int Columns>
FOVEAL_INLINE void start_down(Fragment<Width>& d, SplitTile<kSplitTile> a, SplitTile<Columns> b, int column) {
  const SplitOperand<kSplitTile, true> left(a);
  const SplitOperand<Columns, true> right(b, column);
  start_terms<kSplitTile>([&](int of_a, int of_b, int depth, bool accumulate) FOVEAL_LAMBDA {
    ptx::Wgmma<Width>::template from_shared<bf16, true, true>(d.at, left.at(of_a, depth), right.at(of_b, depth),
                                                              accumulate);
  });
}

// Makes a * b a slab at a time, for `use(part, first column)`. It calls `done()` once it has read them both.
template <int First = 0, class A, int Columns, class Done, class Use>
FOVEAL_INLINE void for_slabs(A& a, SplitTile<Columns> b, Done done, Use use) {
  constexpr bool kLast = First + kSplitTile >= Columns;
  Fragment<lesser(Columns - First, kSplitTile)> part;
  start_down(part, a, b, First);
  await<0>(part);
  if constexpr (kLast) done();
  use(part, First);
  if constexpr (!kLast) {
    for_slabs<First + kSplitTile>(a, b, done, use);
  } else if constexpr (requires { a.pin(); }) {
    a.pin();
  }
}

// Scales the first `rows` rows of a warp's fragment, and writes them, or adds them to what is there.
template <bool Adds = false, int Width>
FOVEAL_INLINE void store_floats(const Fragment<Width>& sums, float upper, float lower, float* first_row,
                                i64 row_stride, int rows) {
  FOVEAL_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int row = lane_row() + 8 * half;
    const float factor = half == 0 ? upper : lower;
    if (row >= rows) continue;
    float* const line = first_row + row * row_stride + lane_column();
    FOVEAL_UNROLL
    for (int e = 2 * half; e < Width / 2; e += 4) {
      auto* const at = reinterpret_cast<Floats2*>(line + column_of(e));
      const Floats2 pair{sums[e] * factor, sums[e + 1] * factor};
      Adds ? ptx::add(at, pair) : ptx::store(at, pair);
    }
  }
}

}  // namespace foveal::sm90
