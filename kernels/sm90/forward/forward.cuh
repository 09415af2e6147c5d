// The Hopper forward kernel. Blocks are persistent, and take one work item at a time: a tile of queries with
// all the key tiles that it sees.
//
// Each consumer warpgroup owns 64 queries, and keeps their scores, weights and output in registers. In its
// turn it starts S = Q·K for one tile and O += P·V for the tile before, and while those and the other
// consumers' products run, it turns S into the next P.
#pragma once

#include "sm90/forward/results.cuh"
#include "sm90/forward/walker.cuh"

namespace foveal::sm90 {

template <ForwardConfig C, Variant V, class Functions>
class ForwardConsumer : KeyWalker<C, V, Functions, ForwardParams> {
  using Walker = KeyWalker<C, V, Functions, ForwardParams>;

  using T = ElementOf<V.element>;
  using Softmax = SoftmaxOf<V>;
  using Outlook = typename Walker::Outlook;
  using Walker::consumer_, Walker::scores_, Walker::turns_, Walker::walk_, Walker::warp_;
  using Walker::has_tile, Walker::start_scores, Walker::take_bias;
  using Walker::k, Walker::kTileKv, Walker::params, Walker::q, Walker::v;
  // Where registers allow, the bias is read before the products crowd shared memory.
  static constexpr bool kEarlyBias = C.dim_v <= 64;

 public:
  using Walker::Walker;

  FOVEAL_INLINE void run() {
    define(out_);
    while (this->open_item()) {
      if (has_tile()) {
        first_step();
        while (has_tile()) step();
        drain();
      }
      this->leave_item();
    }
    turns_.close();
    if constexpr (C.stages_out != 0) ptx::wait_stores_read<0>();
  }

 private:
  // One tile's scores, beside the weighted values of the tile before.
  FOVEAL_INLINE void step() {
    if constexpr (kEarlyBias) take_bias();
    k.wait_full();
    zero_hidden_values();
    turns_.wait();
    start_scores();
    const Outlook outlook = this->look_ahead();
    v.wait_full();
    start_values();
    turns_.pass();
    const bool moved = weigh<false>(outlook);
    finish_values();
    if (moved && ptx::any(carry_[0] != 1 || carry_[1] != 1)) out_.scale_rows(carry_[0], carry_[1]);
    round_weights();
    out_started_ = true;
  }

  FOVEAL_INLINE void first_step() {
    if constexpr (kEarlyBias) take_bias();
    q.wait_full();
    k.wait_full();
    turns_.wait();
    start_scores();
    const Outlook outlook = this->look_ahead();
    turns_.pass();
    softmax_.reset();

    misspeculated_ = false;
    weigh<true>(outlook);
    round_weights();
    out_started_ = false;
  }

  FOVEAL_INLINE void drain() {
    q.release();
    zero_hidden_values();
    v.wait_full();
    start_values();
    finish_values();
    if constexpr (C.widens != 0) {
      const float v_scale = this->works.read().scales.y;
      out_.scale_rows(v_scale, v_scale);
    }
    // Else the output's addresses are made once and kept, in the registers that the largest scores need.
    const int warp = V.max_scores ? ptx::uniform(warp_) : warp_;
    write_results<C, V>(*this, warp, softmax_, out_);
  }

  // Before the turn, since it is slow. Other tiles need not have arrived until their product starts.
  FOVEAL_INLINE void zero_hidden_values() {
    if (!(V.ragged || V.masks_keys()) || edge_tile_ < 0) return;
    v.wait_full();
    const auto values = this->v_tiles[v.stage()];
    if constexpr (V.masks_keys()) this->zero_masked_keys(values, edge_tile_);
    if constexpr (V.ragged) values.zero_outside(this->valid_keys(edge_tile_), 0, consumer_);
  }
  FOVEAL_INLINE void start_values() {
    start_product(out_, weights_, this->v_tiles[v.stage()].depth_down(), out_started_);
  }
  FOVEAL_INLINE void finish_values() {
    await<0>(out_, weights_);
    v.release();
  }

  // From the running product Q·K to weights, in `scores_`. True if `carry_` is to be applied.
  template <bool First>
  FOVEAL_INLINE bool weigh(const Outlook& outlook) {
    constexpr bool kMaySpeculate = C.speculates != 0 && !First;

    this->draw_keep_bits();
    await<First ? 0 : 1>(scores_);
    if constexpr (!kMaySpeculate) k.release();

    if constexpr (!kEarlyBias) take_bias();
    modify_scores(outlook);
    this->release_bias();
    const bool speculated = kMaySpeculate && speculating_ && speculate(outlook);
    if (!speculated) {
      // The references tell the same as the flag. With the largest scores, ptxas has no register left for it.
      const bool gave_up = V.max_scores ? kMaySpeculate && softmax_.has_references() : misspeculated_;
      softmax_.update(scores_, scale_log2(), carry_);
      if constexpr (C.speculates != 0) speculating_ = !gave_up && softmax_.has_references();
    }
    pin(scores_);
    this->release_key_bias();
    if constexpr (kMaySpeculate) {
      k.release();
    } else if constexpr (!First) {
      v.fence_schedule();  // or the wait for P·V would rise above the exponentials
    }
    edge_tile_ =
        (V.ragged && this->needs_bounds()) || (V.masks_keys() && walk_.needs_custom_mask()) ? walk_.tile : -1;
    if constexpr (Walker::kLooksAhead) {
      walk_ = outlook.next;
    } else {
      walk_.next();
    }
    return !speculated;
  }

  // Skips the search for the row maxima. Where they have leapt, the warp makes its scores again, and
  // searches for the rest of the item.
  FOVEAL_INLINE bool speculate(const Outlook& outlook) {
    if (softmax_.try_update(scores_, scale_log2())) return true;
    warp_product<T, Walker::kDepth>(scores_, this->q_tiles[q.stage()], 16 * warp_, this->k_tiles[k.stage()]);
    ptx::fence_async_shared();  // as in release_after_loads
    modify_scores(outlook);
    misspeculated_ = true;
    return false;
  }

  // K's scale joins the softmax's own, unless the formula needs true scores. Hidden ones must stay -inf.
  FOVEAL_INLINE float scale_log2() const {
    const float own = params.common.factors.scale_log2;
    return C.widens != 0 && !V.exact_scores ? ptx::max(own * k_scale(), kLeastScale) : own;
  }
  FOVEAL_INLINE float k_scale() const { return this->works.read().scales.x; }

  FOVEAL_INLINE void modify_scores(const Outlook& outlook) {
    if constexpr (C.widens != 0 && V.exact_scores) scores_.scale_rows(k_scale(), k_scale());
    ScoreMemory<kTileKv> unused;
    Walker::modify_scores(unused, outlook.is_masked != 0);
  }

  FOVEAL_INLINE void round_weights() {
    weights_.pack(scores_);
    this->drop(weights_);
    pin(weights_);
  }

  int edge_tile_;  // the one that `weights_` belongs to, or -1 if its rows of V are all valid
  bool out_started_;
  bool speculating_, misspeculated_;

  PackedFragment<T, kTileKv> weights_;
  Fragment<C.dim_v> out_;
  Softmax softmax_;
  float carry_[2];
};

template <ForwardConfig C, Variant V, class Functions>
FOVEAL_INLINE void forward(const ForwardParams& params) {
  run_block<C.warpgroups, V, ForwardBlock<C, V, ForwardParams>, ForwardConsumer<C, V, Functions>>(params);
}

}  // namespace foveal::sm90
