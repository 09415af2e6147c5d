// The output and its tangent, in six products. With ' for a tangent, and P taken before its rows are divided
// by their sums:
//
//   S' = Q'·Kᵀ + Q·K'ᵀ      W = P * (S' - c)      r = sum(W) / sum(P)
//   LSE' = c + r            O' = (W·V + P·V') / sum(P) - r * O
//
// Any centre c will do. One near LSE' keeps W small, and so keeps its rounding out of the result.
#pragma once

#include "formula/softmax.cuh"
#include "sm90/extras/walker.cuh"

namespace foveal::sm90::extras {

template <Config C, Variant V, class Functions>
class ForwardConsumer : Walker<C, V, Functions> {
  using Base = Walker<C, V, Functions>;
  using Base::common, Base::kTile, Base::problem;

 public:
  using Base::Base;

  FOVEAL_INLINE void run() {
    this->each_item([&]() FOVEAL_LAMBDA {
      softmax_.reset();
      tangent_sums_[0] = tangent_sums_[1] = centres_[0] = centres_[1] = 0;
      out_.value.clear();
      out_.tangent.clear();
      this->walk(
          [&](auto between) FOVEAL_LAMBDA {
            this->template start_dual<kQ, kK>(scores_, between);
            this->await_scores(scores_.value, scores_.tangent);
          },
          [&]() FOVEAL_LAMBDA { weigh(); }, [&]() FOVEAL_LAMBDA { add_values(); },
          [&](auto later) FOVEAL_LAMBDA { retire<decltype(later)::kValue>(); });
      write_results();
    });
  }

 private:
  FOVEAL_INLINE void weigh() {
    this->early.release();
    this->mask(scores_.value);
    const auto scorer = this->scorer();
    FOVEAL_UNROLL
    for (int e = 0; e < kTile / 2; ++e) {
      typename Base::Formula::Kept unused;
      scores_.set(e, scorer.score(scores_.get(e), e, unused));
      scores_.tangent[e] -= centres_[half_of(e)];
    }
    const float sums[2] = {softmax_.sum[0], softmax_.sum[1]};
    float carry[2];
    softmax_.update(scores_.value, common.float_factors.scale_log2, carry);
    if (ptx::any(carry[0] != 1 || carry[1] != 1)) follow_maximum(sums, carry);
    FOVEAL_UNROLL
    for (int e = 0; e < kTile / 2; ++e) tangent_sums_[half_of(e)] += scores_.tangent[e] *= scores_.value[e];
    weights_.pack(scores_);
    this->drop(weights_.value, weights_.tangent);
    pin(weights_.value, weights_.tangent, out_.value, out_.tangent);
  }

  // A row's reference has moved, so this tile outweighs those before. Its mean of S' becomes the centre.
  FOVEAL_INLINE void follow_maximum(const float (&sums_before)[2], const float (&carry)[2]) {
    float masses[2] = {0, 0};
    float shifts[2] = {0, 0};
    FOVEAL_UNROLL
    for (int e = 0; e < kTile / 2; ++e) {
      masses[half_of(e)] += scores_.value[e];
      shifts[half_of(e)] += scores_.value[e] * scores_.tangent[e];
    }
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float mean = row_sum(shifts[half]) * ptx::reciprocal(row_sum(masses[half]));
      shifts[half] = carry[half] != 1 ? mean : 0;
      centres_[half] += shifts[half];
      tangent_sums_[half] = (tangent_sums_[half] - shifts[half] * sums_before[half]) * carry[half];
    }
    FOVEAL_UNROLL
    for (int e = 0; e < kTile / 2; ++e) scores_.tangent[e] -= shifts[half_of(e)];
    subtract_outputs(shifts);
    out_.value.scale_rows(carry[0], carry[1]);
    out_.tangent.scale_rows(carry[0], carry[1]);
  }

  FOVEAL_INLINE void subtract_outputs(const float (&factors)[2]) {
    FOVEAL_UNROLL
    for (int e = 0; e < C.dim_v / 2; ++e) out_.tangent[e] -= factors[half_of(e)] * out_.value[e];
  }

  FOVEAL_INLINE void add_values() {
    start_product(out_.value, weights_.value, this->template tile<kV>().depth_down(), true);
    this->template start_tangent<kV>(out_.tangent, weights_);
    this->late.advance();
  }
  template <int Later>
  FOVEAL_INLINE void retire() {
    await<Later>(out_.value, out_.tangent, weights_.value, weights_.tangent);
    this->late.release_previous();
  }

  FOVEAL_INLINE void write_results() {
    const Item<V> work = this->item();
    const BatchIndex batch = batch_index<V>(problem, work.batch);
    const Factors& factors = common.float_factors;
    softmax_.spoil_if(work.faulty);
    const RowResults results = finish_rows<V>(softmax_, problem, factors, batch, work.head);
    float rests[2];
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const RowResult& row = half == 0 ? results.upper : results.lower;
      rests[half] = row_sum(tangent_sums_[half]) * row.factor * factors.keep_rate;
      if constexpr (V.sinks) {
        const auto sink = simt::sink_of<Dual<float>>(problem, batch, work.head);
        if (sink != -ptx::infinity())
          rests[half] += ::exp(sink.value - row.lse - row.lse_residual) * (sink.tangent - centres_[half]);
      }
    }
    subtract_outputs(rests);
    this->store(problem.out, out_.value, results.upper.factor, results.lower.factor);
    this->store(tangent_of(problem.out), out_.tangent, results.upper.factor, results.lower.factor);

    const int first = work.sequence.q_first + this->first_row(work);
    const int rows = work.sequence.q_rows - this->first_row(work);
    results.write_statistics<V.max_scores>(problem, batch, work.head, first, rows);
    RowResults{{0, centres_[0] + rests[0]}, {0, centres_[1] + rests[1]}}.write_statistics(
        common.tangents.problem, batch, work.head, first, rows);
  }

  DualFragment<kTile> scores_;
  PackedDual<typename Base::T, kTile> weights_;
  DualFragment<C.dim_v> out_;
  SoftmaxOf<V> softmax_;
  float tangent_sums_[2], centres_[2];
};

template <Config C, Variant V, class Functions>
FOVEAL_INLINE void forward(const Params& params) {
  run_block<C.warpgroups, V, Block<C, V>, ForwardConsumer<C, V, Functions>>(params);
}

}  // namespace foveal::sm90::extras
