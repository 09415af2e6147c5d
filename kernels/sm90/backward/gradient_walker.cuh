// P and dP with queries along their rows, for the backward kernels that walk the keys as the forward one
// does.
#pragma once

#include "sm90/forward/walker.cuh"

namespace foveal::sm90 {

template <ForwardConfig C, Variant V, class Functions>
class GradientWalker : public KeyWalker<C, V, Functions, GradientWalkerParams> {
 protected:
  using Walker = KeyWalker<C, V, Functions, GradientWalkerParams>;
  using Work = typename Walker::Work;
  using T = ElementOf<V.element>;
  using Walker::consumer_, Walker::scores_;
  using Walker::k, Walker::kTileKv, Walker::params, Walker::q, Walker::v, Walker::works;
  using Walker::Walker;

  FOVEAL_INLINE WarpRows<V> rows(const Work& work) const {
    return {params.common.problem, params.tiles, work.sequence, work.batch, work.head, this->query(work)};
  }

  FOVEAL_INLINE void open_queries() {
    const Work work = works.read();
    stats_.read(rows(work));
    q.wait_full();
    if constexpr (V.ragged) {
      const Range valid{0, ptx::uniform(work.sequence.q_len - work.first_query)};
      this->q_tiles[q.stage()].zero_outside(valid, 0, consumer_, this->dout_tiles[q.stage()]);
    }
  }

  FOVEAL_INLINE void await_keys() {
    k.wait_full();
    v.wait_full();
    if constexpr (V.ragged) {
      const Range valid = this->valid_keys(this->walk_.tile);
      this->k_tiles[k.stage()].zero_outside(valid, 0, consumer_, this->v_tiles[v.stage()]);
    }
    if (V.masks_keys() && this->walk_.needs_custom_mask()) {
      this->zero_masked_keys(this->k_tiles[k.stage()], this->walk_.tile);
      this->zero_masked_keys(this->v_tiles[v.stage()], this->walk_.tile);
    }
  }

  // S and dP.
  FOVEAL_INLINE void start_products() {
    this->start_scores();
    start_product<T, round_up(C.dim_v, 16)>(
        gradient_, this->dout_tiles[q.stage()].from(consumer_ * kGroupRows).depth_across(),
        this->v_tiles[v.stage()].depth_across());
  }

  // From S to P, in `scores_`.
  FOVEAL_INLINE void recompute_weights() {
    this->take_bias();
    this->modify_scores(memory_);
    this->release_bias();
    this->release_key_bias();
    stats_.weigh(scores_, params.common.factors);
  }

  RowStats<V> stats_;
  ScoreMemory<kTileKv> memory_;
  Fragment<kTileKv> gradient_;
};

}  // namespace foveal::sm90
