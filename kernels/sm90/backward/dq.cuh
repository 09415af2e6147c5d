// dQ with no atomics. It walks the keys as the forward kernel does, and costs two
// more products than adding dQ up from the backward kernel.
//
// Each consumer warpgroup owns 64 queries and their dQ. In its turn it starts S = Q·K and dP = dO·V for one
// tile and dQ += dS·K for the tile before, and while those run it turns S and dP into the next dS.
#pragma once

#include "sm90/backward/gradient_walker.cuh"

namespace foveal::sm90 {

template <ForwardConfig C, Variant V, class Functions>
class DqConsumer : GradientWalker<C, V, Functions> {
  using Walker = GradientWalker<C, V, Functions>;
  using Work = typename Walker::Work;
  using T = ElementOf<V.element>;
  using Walker::gradient_, Walker::scores_, Walker::turns_, Walker::walk_, Walker::warp_;
  using Walker::k, Walker::kTileKv, Walker::params, Walker::q, Walker::v, Walker::works;

 public:
  FOVEAL_INLINE DqConsumer(const typename Walker::Block& block, int warp)
      : Walker(block, warp), late_k_(block.k) {}

  FOVEAL_INLINE void run() {
    define(dq_);
    while (this->open_item()) {
      if (this->has_tile()) {
        this->open_queries();
        step<true>();
        while (this->has_tile()) step<false>();
        q.release();
        start_sum();
        finish_sum();
        write_dq();
      }
      this->leave_item();
    }
    turns_.close();
  }

 private:
  template <bool First>
  FOVEAL_INLINE void step() {
    this->await_keys();
    turns_.wait();
    this->start_products();
    if constexpr (!First) start_sum();
    turns_.pass();

    this->draw_keep_bits();
    await<First ? 1 : 2>(scores_);
    this->recompute_weights();
    pin(scores_);
    k.fence_schedule();  // or the wait for dP would rise above the exponentials
    await<First ? 0 : 1>(gradient_);
    v.release();
    differentiate();
    if constexpr (!First) finish_sum();
    rounded_.pack(gradient_);
    pin(rounded_);
    started_ = !First;
    late_k_ = k;
    k.advance();
    walk_.next();
  }

  FOVEAL_INLINE void start_sum() {
    start_product(dq_, rounded_, this->k_tiles[late_k_.stage()].depth_down(), started_);
  }
  FOVEAL_INLINE void finish_sum() {
    await<0>(dq_, rounded_);
    late_k_.release();
  }

  FOVEAL_INLINE void differentiate() {
    this->drop(gradient_);
    this->stats_.differentiate(scores_, gradient_);
    this->hooks().template backpropagate<NoSums>(gradient_, this->memory_, {});
    pin(gradient_);
    k.fence_schedule();
  }

  FOVEAL_INLINE void write_dq() const {
    const Work work = works.read();
    const CommonParams& common = params.common;
    const View& dq = params.dq;
    const int query = work.first_query + 16 * warp_;
    PackedFragment<T, C.dim> rounded;
    rounded.pack(dq_, common.factors.scale, common.factors.scale);
    T* const matrix = dq.matrix<T>(batch_index<V>(common.problem, work.batch), work.head);
    store_rows(rounded, matrix + (work.sequence.q_first + query) * dq.row_stride, dq.row_stride,
               work.sequence.q_rows - query);
  }

  Pipeline<C.k_stages> late_k_;  // at the tile that `rounded_` belongs to
  bool started_;
  PackedFragment<T, kTileKv> rounded_;
  Fragment<C.dim> dq_;
};

template <ForwardConfig C, Variant V, class Functions>
FOVEAL_INLINE void backward_dq(const GradientWalkerParams& params) {
  run_block<C.warpgroups, V, ForwardBlock<C, V, GradientWalkerParams>, DqConsumer<C, V, Functions>>(params);
}

}  // namespace foveal::sm90
