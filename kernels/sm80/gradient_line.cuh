// dS with queries along its rows, for the kernels that make a gradient in one order.
#pragma once

#include "core/gradient.cuh"
#include "sm80/query_line.cuh"

namespace foveal::sm80 {

template <QueryConfig C, Variant V, class Functions>
class GradientLine : protected QueryLine<C, V, Functions> {
 protected:
  using Line = QueryLine<C, V, Functions>;
  using Line::params_, Line::problem_;

  FOVEAL_INLINE explicit GradientLine(const Params& params) : Line(params) {}

  FOVEAL_INLINE void load_first_tile() {
    this->load_queries(this->q_, problem_.q);
    this->load_queries(dout_, params_.gradients.out);
    load(this->walk_.tile, 0);
    FOVEAL_UNROLL
    for (int block = 0; block < C.row_blocks; ++block) read_stats(block);
  }
  FOVEAL_INLINE void load(int tile, int stage) const {
    this->load_keys(tile, stage);
    this->load_values(tile, stage);
  }

  // Calls `use(stage)` for each tile that the warp sees.
  template <class Use>
  FOVEAL_INLINE void walk_keys(Use use) {
    auto& walk = this->walk_;
    if (!walk.done()) load_first_tile();
    for (int stage = 0; !walk.done(); stage ^= C.stages - 1) {
      auto next = walk;
      next.next();
      this->await_loads();
      if (C.stages == 2 && !next.done()) load(next.tile, stage ^ 1);
      if (this->warp_sees_tile()) use(stage);
      if (C.stages == 1 && !next.done()) {
        ptx::sync_block();
        load(next.tile, 0);
      }
      walk = next;
    }
  }

  // The gradient of the warp's final scores for the walk's tile.
  FOVEAL_INLINE void make_ds(typename Line::Scores (&ds)[C.row_blocks],
                             ScoreMemory<C.tile_kv> (&memory)[C.row_blocks], int stage) {
    typename Line::Scores scores[C.row_blocks];
    this->make_scores(scores, memory, stage);
    Line::Multiply::template across<C.dim_v, false>(ds, dout_.from(this->own_row_), this->v_[stage]);
    FOVEAL_UNROLL
    for (int block = 0; block < C.row_blocks; ++block) {
      this->drop(ds[block], block);
      FOVEAL_UNROLL
      for (int e = 0; e < C.tile_kv / 2; ++e) {
        const float* const stats = stats_[block][half_of(e)];
        const float weight =
            weight_of<V>(scores[block][e], stats[kLsePlane], stats[kResidualPlane], params_.factors);
        ds[block][e] = weight * (ds[block][e] - stats[kDeltaPlane]);
        masses_[block][half_of(e)] += weight;
      }
    }
  }

  FOVEAL_INLINE float* stats_of(int query) const {
    const i64 first = params_.tiles.first(problem_, V.ragged && problem_.packed(), this->sequence_,
                                          this->item_.batch, this->item_.head, C.stat_tile);
    return params_.tiles.stats + (first + query / C.stat_tile) * (stat_planes(V) * C.stat_tile) +
           stat_position(query % C.stat_tile);
  }

  float stats_[C.row_blocks][2][3] = {};
  float masses_[C.row_blocks][2] = {};  // the lane's sums of weights so far

 private:
  FOVEAL_INLINE void read_stats(int block) {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int query = this->query(block) + lane_row() + 8 * half;
      FOVEAL_UNROLL
      for (int plane = 0; plane < stat_planes(V); ++plane) {
        stats_[block][half][plane] =
            query < this->sequence_.q_rows ? ptx::load(stats_of(query) + plane * C.stat_tile) : 0.0F;
      }
    }
  }

  const Tile<typename Line::T, C.tile_q(), C.dim_v> dout_{this->base_ + Line::kLayout.dout};
};

}  // namespace foveal::sm80
