// dQ on its own, for deterministic calls. As in the forward pass, a block keeps a tile of queries and walks
// the keys, so each sum has one order. The price is that S and dP are made a second time.
#pragma once

#include "core/gradient.cuh"
#include "sm80/query_line.cuh"

namespace foveal::sm80 {

// The backward kernel has summed the gradients of captured tensors already.
template <class Functions>
struct WithoutSums : Functions {
  struct CapturedSums {
    template <class... Term>
    FOVEAL_INLINE void add(Term... /*term*/) const {}
    template <class... Term>
    FOVEAL_INLINE void hold(Term... /*term*/) const {}
    FOVEAL_INLINE void flush() const {}
  };
};

template <QueryConfig C, Variant V, class Functions>
class BackwardDq : QueryLine<C, V, Functions> {
  using Line = QueryLine<C, V, Functions>;
  using T = typename Line::T;
  using Line::params_, Line::problem_, Line::walk_;

 public:
  FOVEAL_INLINE explicit BackwardDq(const Params& params) : Line(params) {}

  FOVEAL_INLINE void run() {
    if (!this->open()) return;
    if (!walk_.done()) {
      this->load_queries(this->q_, problem_.q);
      this->load_queries(dout_, params_.gradients.out);
      load(walk_.tile, 0);
    }
    FOVEAL_UNROLL
    for (int block = 0; block < C.row_blocks; ++block) {
      read_stats(block);
      dq_[block].clear();
    }
    for (int stage = 0; !walk_.done(); stage ^= C.stages - 1) {
      auto next = walk_;
      next.next();
      this->await_loads();
      if (C.stages == 2 && !next.done()) load(next.tile, stage ^ 1);
      if (this->warp_sees_tile()) add_tile(stage);
      if (C.stages == 1 && !next.done()) {
        ptx::sync_block();
        load(next.tile, 0);
      }
      walk_ = next;
    }
    const View& dq = params_.gradients.q;
    const float scale = params_.factors.scale;
    FOVEAL_UNROLL
    for (int block = 0; block < C.row_blocks; ++block) {
      const int query = this->query(block);
      store_result(dq_[block], scale, scale, this->row_of(dq, query) + this->first_column(), dq.row_stride,
                   this->sequence_.q_rows - query, C.dim - this->first_column());
    }
  }

 private:
  FOVEAL_INLINE void load(int tile, int stage) const {
    this->load_keys(tile, stage);
    this->load_values(tile, stage);
  }

  FOVEAL_INLINE void read_stats(int block) {
    const i64 first = params_.tiles.first(problem_, V.ragged && problem_.packed(), this->sequence_,
                                          this->item_.batch, this->item_.head, C.stat_tile);
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int query = this->query(block) + lane_row() + 8 * half;
      const float* const stats = params_.tiles.stats +
                                 (first + query / C.stat_tile) * (stat_planes(V) * C.stat_tile) +
                                 stat_position(query % C.stat_tile);
      FOVEAL_UNROLL
      for (int plane = 0; plane < stat_planes(V); ++plane) {
        stats_[block][half][plane] =
            query < this->sequence_.q_rows ? ptx::load(stats + plane * C.stat_tile) : 0.0F;
      }
    }
  }

  FOVEAL_INLINE void add_tile(int stage) {
    typename Line::Scores scores[C.row_blocks];
    typename Line::Scores gradient[C.row_blocks];
    ScoreMemory<C.tile_kv> memory[C.row_blocks];
    Operand<T, C.tile_kv> rounded[C.row_blocks];
    this->make_scores(scores, memory, stage);
    Line::Multiply::template across<C.dim_v, false>(gradient, dout_.from(this->own_row_), this->v_[stage]);
    FOVEAL_UNROLL
    for (int block = 0; block < C.row_blocks; ++block) {
      this->drop(gradient[block], block);
      FOVEAL_UNROLL
      for (int e = 0; e < C.tile_kv / 2; ++e) {
        const float* const stats = stats_[block][half_of(e)];
        const float weight =
            weight_of<V>(scores[block][e], stats[kLsePlane], stats[kResidualPlane], params_.factors);
        gradient[block][e] = weight * (gradient[block][e] - stats[kDeltaPlane]);
      }
      this->hooks(block).backpropagate(gradient[block], memory[block], params_.gradients);
      rounded[block].pack(gradient[block]);
    }
    Line::Multiply::add_down(dq_, rounded, this->k_[stage].from(0, this->first_column()));
  }

  const Tile<T, C.tile_q(), C.dim_v> dout_{this->base_ + Line::kLayout.dout};
  float stats_[C.row_blocks][2][3] = {};
  Fragment<C.slice()> dq_[C.row_blocks];
};

template <QueryConfig C, Variant V, class Functions>
FOVEAL_INLINE void backward_dq(const Params& params) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  BackwardDq<C, V, WithoutSums<Functions>>(params).run();
}

}  // namespace foveal::sm80
