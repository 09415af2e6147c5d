// The statistics of chosen heads and rows, with one product for each tile. The Jobs are:
//
//   kMaxima      each row's largest score
//   kRowTotals   the same, and its LSE
//   kKeyTotals   each key's total weight, from those LSEs
#pragma once

#include "formula/softmax.cuh"
#include "sm90/extras/walker.cuh"

namespace foveal::sm90::extras {

template <Config C, Variant V, class Functions>
class StatisticsConsumer : Walker<C, V, Functions> {
  using Base = Walker<C, V, Functions>;
  using Softmax = OnlineSoftmax<V.exact_scores>;
  using Base::common, Base::kHoldsKeys, Base::kTile, Base::problem;

 public:
  using Base::Base;

  FOVEAL_INLINE void run() {
    this->each_item([&]() FOVEAL_LAMBDA {
      softmax_.reset();
      largest_[0] = largest_[1] = -ptx::infinity();
      this->walk(
          [&](auto /*between*/) FOVEAL_LAMBDA {
            this->template start_rows<kHoldsKeys ? kK : kQ, kHoldsKeys ? kQ : kK>(scores_);
            this->await_scores(scores_);
          },
          [&]() FOVEAL_LAMBDA { take_scores(); }, Nothing{}, [](auto /*later*/) FOVEAL_LAMBDA {});
      kHoldsKeys ? write_keys() : write_queries();
    });
  }

 private:
  FOVEAL_INLINE void take_scores() {
    if constexpr (!kHoldsKeys) this->early.release();
    this->hooks().apply(scores_);
    this->mask(scores_);
    kHoldsKeys ? add_weights() : follow_rows();
  }

  FOVEAL_INLINE void follow_rows() {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half)
      largest_[half] = ptx::max(largest_[half], Softmax::lane_maximum(scores_, half));
    if constexpr (C.job == kRowTotals) {
      float unused[2];
      softmax_.update(scores_, common.float_factors.scale_log2, unused);
    } else {  // the sums only tell of a NaN
      FOVEAL_UNROLL
      for (int e = 0; e < kTile / 2; ++e) softmax_.sum[half_of(e)] += ptx::abs(scores_[e]);
    }
  }

  FOVEAL_INLINE void add_weights() {
    FOVEAL_UNROLL
    for (int e = 0; e < kTile / 2; ++e) {
      const RowNumbers row = this->numbers_at(e);
      scores_[e] = weight_of<V>(scores_[e], row.lse, row.residual, common.float_factors);
    }
    this->early.release_after_loads();
    this->drop(scores_);
    float parts[2] = {0, 0};
    FOVEAL_UNROLL
    for (int e = 0; e < kTile / 2; ++e) parts[half_of(e)] += scores_[e];
    softmax_.sum[0] += parts[0];
    softmax_.sum[1] += parts[1];
  }

  FOVEAL_INLINE void store(const View& view, const Item<V>& work, int row, float value) const {
    const i64 matrix =
        view.offset(batch_index<V>(problem, work.batch), work.head - common.wanted.heads.begin);
    Access<float>::store(view, matrix + row * view.row_stride, value);
  }

  FOVEAL_INLINE void write_queries() {
    const Item<V> work = this->item();
    const InspectionViews& wanted = common.wanted;
    softmax_.spoil_if(work.faulty);
    const RowResults results = finish_rows<V>(softmax_, problem, common.float_factors,
                                              batch_index<V>(problem, work.batch), work.head);
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int i = this->first_row(work) + lane_row() + 8 * half;
      const bool is_chosen = !wanted.chosen(work.sequence, {i, i + 1}).empty();
      const float sum = row_sum(softmax_.sum[half]);
      const float largest = row_max(largest_[half]) * (V.exact_scores ? 1 : common.float_factors.scale);
      if (lane_column() != 0) continue;
      if (is_chosen && wanted.max_scores)
        store(wanted.max_scores, work, work.sequence.q_first + i - wanted.rows.begin,
              reported_maximum(largest, sum));
      if constexpr (C.job == kRowTotals) {
        const RowResult& row = half == 0 ? results.upper : results.lower;
        RowNumbers numbers{.lse = ptx::infinity(), .delta = 0};
        if (is_chosen && row.lse != -ptx::infinity()) {
          numbers.lse = V.exact_scores ? row.lse : row.lse * kLog2E;
          numbers.residual = row.lse_residual * kLog2E;
        }
        ptx::store(this->own_numbers() + 8 * half, numbers);
      }
    }
  }

  FOVEAL_INLINE void write_keys() const {
    const Item<V> work = this->item();
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int j = this->first_row(work) + lane_row() + 8 * half;
      const float sum = row_sum(softmax_.sum[half]) * common.float_factors.rescale;
      if (lane_column() == 0 && j < work.sequence.kv_rows)
        store(common.wanted.key_weights, work, work.sequence.kv_first + j, sum);
    }
  }

  Fragment<kTile> scores_;
  Softmax softmax_;
  float largest_[2];
};

template <Config C, Variant V, class Functions>
FOVEAL_INLINE void statistics(const Params& params) {
  run_block<C.warpgroups, V, Block<C, V>, StatisticsConsumer<C, V, Functions>>(params);
}

}  // namespace foveal::sm90::extras
