// Corrects delta for float32 with much dropout, in a walk of its own before the backward kernel.
//
// Where one key has all of a row's weight, dS should be 0, and is what rounding left between dP and delta,
// times dropout's scale. But the row's sum of dS is known in advance, so its error gives delta's.
#pragma once

#include "sm80/gradient_line.cuh"

namespace foveal::sm80 {

template <QueryConfig C, Variant V, class Functions>
class SettleDelta : GradientLine<C, V, Functions> {
  using Line = GradientLine<C, V, Functions>;
  using Line::params_, Line::problem_;

 public:
  FOVEAL_INLINE explicit SettleDelta(const Params& params) : Line(params) {}

  FOVEAL_INLINE void run() {
    if (!this->open() || this->walk_.done()) return;
    float sums[C.row_blocks][2] = {};
    this->walk_keys([&](int stage) FOVEAL_LAMBDA {
      typename Line::Scores ds[C.row_blocks];
      ScoreMemory<C.tile_kv> unused[C.row_blocks];
      this->make_ds(ds, unused, stage);
      FOVEAL_UNROLL
      for (int block = 0; block < C.row_blocks; ++block) {
        float own[2] = {};  // apart from the total, which then takes far fewer roundings
        FOVEAL_UNROLL
        for (int e = 0; e < C.tile_kv / 2; ++e) own[half_of(e)] += ds[block][e];
        sums[block][0] += own[0];
        sums[block][1] += own[1];
      }
    });
    FOVEAL_UNROLL
    for (int n = 0; n < 2 * C.row_blocks; ++n) settle(n / 2, n % 2, row_sum(sums[n / 2][n % 2]));
  }

 private:
  // The statistics hold dropout's scale: weights come out multiplied by it, and delta is divided.
  FOVEAL_INLINE void settle(int block, int half, float ds_sum) const {
    const float* const stats = this->stats_[block][half];
    const float mass = row_sum(this->masses_[block][half]);
    const int query = this->query(block) + lane_row() + 8 * half;
    if (lane_column() != 0 || query >= this->sequence_.q_len) return;
    float of_sink = 0;
    if constexpr (V.sinks) {
      const View& sinks = problem_.sinks;
      const float sink = load_float(sinks.data, sinks.type, sinks.offset(this->batch_, this->item_.head));
      of_sink = weight_of<V>(sink, stats[kLsePlane], stats[kResidualPlane], params_.factors);
    }
    // A call on some of a row's keys knows no such sum, and is left as it is.
    const float keep_rate = params_.factors.keep_rate;
    if (!(ptx::abs((mass + of_sink) * keep_rate - 1) < 0x1p-19F)) return;
    const View& dlse = params_.gradients.lse;
    const float due =
        (dlse ? ptx::load(this->template row_of<float>(dlse, query)) : 0.0F) + stats[kDeltaPlane] * of_sink;
    ptx::store(this->stats_of(query) + kDeltaPlane * C.stat_tile,
               stats[kDeltaPlane] + (ds_sum - due) * keep_rate);
  }
};

template <QueryConfig C, Variant V, class Functions>
FOVEAL_INLINE void backward_settle_delta(const Params& params) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  SettleDelta<C, V, Functions>(params).run();
}

}  // namespace foveal::sm80
