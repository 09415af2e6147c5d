// The float32 sums of dQ, and the passes that clear them and round them.
//
// A tile's sums are squares of 16 by 16, each in the order that makes a warp's accesses contiguous.
#pragma once

#include "sm80/tile.cuh"
#include "work/query_pass.cuh"

namespace foveal::sm80 {

template <BackwardConfig C>
struct DqSums {
  static constexpr int kColumnBlocks = ceil_div(C.dim, 16);

  float* tile;

  FOVEAL_INLINE DqSums(const QueryTiles& tiles, i64 number)
      : tile(tiles.dq_sums + number * C.dq_tile_floats()) {}

  template <class T, int Width>
  FOVEAL_INLINE void add(const Fragment<Width>& values, int row_block, int column_block) const {
    float* const first = square(row_block, column_block);
    if (sizeof(T) == 4 && values.may_be_tiny(1)) {
      FOVEAL_UNROLL
      for (int e = 0; e < Width / 2; ++e) ptx::add_tiny(first + 32 * (e / kRun * kRun) + e % kRun, values[e]);
      return;
    }
    FOVEAL_UNROLL
    for (int e = 0; e < Width / 2; e += kRun) {
      if constexpr (kRun == 1) {
        ptx::add(first + 32 * e, values[e]);
      } else {
        ptx::add(reinterpret_cast<Floats4*>(first + 32 * e), values.four(e));
      }
    }
  }

  FOVEAL_INLINE Fragment<16> read(int row_block, int column_block) const {
    const float* const first = square(row_block, column_block);
    if constexpr (kRun == 1) {
      Fragment<16> values;
      FOVEAL_UNROLL
      for (int e = 0; e < 8; ++e) values[e] = ptx::load(first + 32 * e);
      return values;
    } else {
      const Floats4 a = ptx::load(reinterpret_cast<const Floats4*>(first));
      const Floats4 b = ptx::load(reinterpret_cast<const Floats4*>(first) + 32);
      return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }
  }

 private:
  static constexpr int kRun = C.dq_exit == kAddFours ? 4 : 1;

  FOVEAL_INLINE float* square(int row_block, int column_block) const {
    return tile + (row_block * kColumnBlocks + column_block) * 256 + kRun * lane_index();
  }
};

template <BackwardConfig C, Variant V>
FOVEAL_INLINE void prepare_backward(const QueryPassParams& params) {
  prepare_queries<C.tile_q, C.dim_v, V>(params, [&](const auto& tile, int threads) FOVEAL_LAMBDA {
    if constexpr (C.sums_dq()) {
      auto* const sums = reinterpret_cast<Floats4*>(DqSums<C>(params.tiles, tile.number).tile);
      for (int n = ptx::thread_index(); n < C.dq_tile_floats() / 4; n += threads)
        ptx::store(sums + n, Floats4{});
    }
  });
}

// Scales and rounds the sums.
template <BackwardConfig C, Variant V>
FOVEAL_INLINE void finish_dq(const QueryPassParams& params) {
  using Sums = DqSums<C>;
  constexpr int kWarps = kFinishThreads / 32;
  constexpr int kSquares = C.tile_q / 16 * Sums::kColumnBlocks;
  constexpr int kRounds = ceil_div(kSquares, kWarps);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  // Last tile first: it is still in L2.
  const QueryTile<C.tile_q, V> tile(params, ptx::block_count() - 1 - ptx::block_index());
  if (tile.rows <= 0) return;
  const Sums sums(params.tiles, tile.number);
  const View& dq = params.gradients.q;
  const float scale = params.factors.scale;
  const auto for_squares = [](auto use) FOVEAL_LAMBDA {
    FOVEAL_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int square = round * kWarps + ptx::thread_index() / 32;
      if (square < kSquares) use(round, square / Sums::kColumnBlocks, square % Sums::kColumnBlocks);
    }
  };
  Fragment<16> values[kRounds];
  for_squares([&](int round, int row, int column) FOVEAL_LAMBDA { values[round] = sums.read(row, column); });
  for_squares([&](int round, int row, int column) FOVEAL_LAMBDA {
    store_result(values[round], scale, scale,
                 tile.template row<ElementOf<V.element>>(dq, 16 * row) + 16 * column, dq.row_stride,
                 tile.rows - 16 * row, C.dim - 16 * column);
  });
}

}  // namespace foveal::sm80
