// The memory-bound passes around the backward kernel, with one block for each tile of queries.
#pragma once

#include "core/query_pass.cuh"
#include "sm90/dq_piece.cuh"

namespace foveal::sm90 {

template <BackwardConfig C, Variant V>
FOVEAL_INLINE void prepare_backward(const QueryPassParams& params) {
  prepare_queries<C.tile_q, C.dim_v, V>(params, [&](i64 tile) FOVEAL_LAMBDA {
    if constexpr (C.sums_dq()) {
      auto* const sums = reinterpret_cast<Floats4*>(params.tiles.dq_sums + tile * C.dq_tile_floats());
      for (int n = ptx::thread_index(); n < C.dq_tile_floats() / 4; n += kQueryPassThreads) {
        const int part = n / (4 * C.dq_width());
        if (DqPiece<C, ElementOf<V.element>>::holds_columns(part / 4, part % 4))
          ptx::store(sums + n, Floats4{});
      }
    }
  });
}

// Scales and rounds dQ's sums.
template <BackwardConfig C, Variant V>
FOVEAL_INLINE void finish_dq(const QueryPassParams& params) {
  using T = ElementOf<V.element>;
  using Piece = DqPiece<C, T>;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  // Last tile first: it is still in L2.
  const QueryTile<C.tile_q, V> tile(params, ptx::block_count() - 1 - ptx::block_index());
  if (tile.rows <= 0) return;
  const View& dq = params.gradients.q;
  const SharedTile<C.tile_q, round_up(C.dim, kGroupRows)> turned{ptx::shared_base()};
  for (int part = ptx::thread_index() / 32; part < 4 * C.dq_pieces(); part += kQueryPassThreads / 32) {
    const int number = part / 4;
    const int warp = part % 4;
    if (!Piece::holds_columns(number, warp)) continue;
    Piece piece;
    piece.load(Piece::sums_of(params.tiles, tile.number, number, warp));
    if constexpr (C.dq_transposed == 0) {
      piece.store(tile.template row<T>(dq, 0), dq.row_stride, tile.rows, params.factors.scale, number, warp);
    } else {
      turned.from(Piece::first_column(number))
          .template write<true>(Piece::first_row(number) + 16 * warp, piece.rounded(params.factors.scale));
    }
  }
  if constexpr (C.dq_transposed != 0) {
    ptx::sync_block();
    for (int n = ptx::thread_index(); n < tile.rows * (C.dim / 8); n += kQueryPassThreads) {
      const int row = n / (C.dim / 8);
      const int column = n % (C.dim / 8) * 8;
      ptx::store(reinterpret_cast<Words4*>(tile.template row<T>(dq, row) + column),
                 ptx::load_shared<Words4>(turned.address(row, column)));
    }
  }
}

}  // namespace foveal::sm90
