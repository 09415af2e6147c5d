// Corrects delta, in a walk of its own before the backward kernel. formula/settling.hpp says why.
//
// Each consumer warpgroup owns 64 queries. In its turn it starts S = Q·K and dP = dO·V for one tile, and
// while the other consumers' products run it adds the tile's P and dS to its rows' sums.
#pragma once

#include "sm90/backward/gradient_walker.cuh"

namespace foveal::sm90 {

template <ForwardConfig C, Variant V, class Functions>
class SettlingConsumer : GradientWalker<C, V, Functions> {
  using Walker = GradientWalker<C, V, Functions>;
  using T = ElementOf<V.element>;
  using Walker::gradient_, Walker::scores_, Walker::stats_, Walker::turns_;
  using Walker::k, Walker::params, Walker::q, Walker::v;
  static constexpr bool kInRegisters = C.queries_in_registers != 0;

 public:
  FOVEAL_INLINE SettlingConsumer(const typename Walker::Block& block, int warp) : Walker(block, warp) {}

  FOVEAL_INLINE void run() {
    while (this->open_item()) {
      if (this->has_tile()) {
        this->open_queries();
        if constexpr (kInRegisters) take_queries();
        RowSums<V> sums;
        while (this->has_tile()) step(sums);
        if constexpr (!kInRegisters) q.release();
        sums.settle(this->rows(this->works.read()), stats_, params.common.factors, params.dout, params.dlse);
      }
      this->leave_item();
    }
    turns_.close();
  }

 private:
  FOVEAL_INLINE void step(RowSums<V>& sums) {
    this->await_keys();
    turns_.wait();
    if constexpr (kInRegisters) {
      start_product(scores_, queries_, this->k_tiles[k.stage()].depth_across(), false);
      start_product(gradient_, douts_, this->v_tiles[v.stage()].depth_across(), false);
    } else {
      this->start_products();
    }
    turns_.pass();

    this->draw_keep_bits();
    // The warp is held until the last product has started, so little is lost by waiting for both. The sums
    // then fill the gaps between the exponentials.
    await<0>(scores_, gradient_);
    k.release();
    v.release();
    this->drop(gradient_);
    this->recompute_weights();
    sums.add(scores_, gradient_, stats_);
    this->walk_.next();
  }

  FOVEAL_INLINE void take_queries() {
    this->q_tiles[q.stage()].template read<false>(16 * this->warp_, queries_);
    this->dout_tiles[q.stage()].template read<false>(16 * this->warp_, douts_);
    pin(queries_, douts_);
    q.release_after_loads();
  }

  PackedFragment<T, round_up(C.dim, 16)> queries_;
  PackedFragment<T, round_up(C.dim_v, 16)> douts_;
};

template <ForwardConfig C, Variant V, class Functions>
FOVEAL_INLINE void backward_settle_delta(const GradientWalkerParams& params) {
  run_block<C.warpgroups, V, ForwardBlock<C, V, GradientWalkerParams>, SettlingConsumer<C, V, Functions>>(
      params);
}

}  // namespace foveal::sm90
