// The memory-bound passes around the backward kernel, with one block for each tile of queries.
#pragma once

#include "sm90/backward/dq_block.cuh"
#include "work/query_pass.cuh"

namespace foveal::sm90 {

template <BackwardConfig C, Variant V>
FOVEAL_INLINE void prepare_backward(const QueryPassParams& params) {
  prepare_queries<C.tile_q, C.dim_v, V>(params, [&](const auto& tile, int threads) FOVEAL_LAMBDA {
    if (C.sums_dq() && params.finished == nullptr) {
      auto* const sums = reinterpret_cast<Floats4*>(params.tiles.dq_sums + tile.number * C.dq_tile_floats());
      for (int n = ptx::thread_index(); n < C.dq_tile_floats() / 4; n += threads) {
        const int part = n / (4 * C.dq_width());
        if (DqBlock<C, ElementOf<V.element>>::holds_columns(part / 4, part % 4))
          ptx::store(sums + n, Floats4{});
      }
    }
  });
}

// Scales and rounds dQ's sums.
template <BackwardConfig C, Variant V>
FOVEAL_INLINE void finish_dq(const QueryPassParams& params) {
  using Dq = DqBlock<C, ElementOf<V.element>>;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  // Last tile first: it is still in L2.
  const QueryTile<C.tile_q, V> tile(params, ptx::block_count() - 1 - ptx::block_index());
  if (tile.rows <= 0 || (params.finished != nullptr && ptx::load(params.finished + tile.number) != 0)) return;
  for (int part = ptx::thread_index() / 32; part < 4 * C.dq_blocks(); part += kFinishThreads / 32) {
    const int block = part / 4;
    const int warp = part % 4;
    if (!Dq::holds_columns(block, warp)) continue;
    Dq::template finish<Dq::kWidth>(Dq::sums_of(params.tiles, tile.number, block, warp),
                                    Dq::Rows::of(tile, params.gradients.q, params.factors.scale), block,
                                    warp);
  }
}

}  // namespace foveal::sm90
