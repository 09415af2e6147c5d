// The gradient of a tensor that tiles add to: a bias, the ALiBi slopes or the sinks. There are no atomics.
// Where the tensor is broadcast, either each worker has a copy, or the schedule keeps workers apart.
#pragma once

#include "cpu/tiling.hpp"
#include "cpu/workspace.hpp"

namespace foveal::cpu {

template <class Real>
class GradientSum {
 public:
  GradientSum() = default;
  // `gradient` may be absent.
  GradientSum(const Problem& problem, const Kernels<Real>& kernels, const View& input, const View& gradient);

  explicit operator bool() const { return elements_ > 0; }
  // Whether one task must take all members, or all heads.
  bool joins_members() const { return *this && shared_by_members_ && !copied_; }
  bool joins_heads() const { return *this && shared_by_heads_ && !copied_; }
  bool copied() const { return copied_; }
  // Whether a packed sequence this long would run past the tensor, so that different tiles meet in its last
  // row.
  bool shorter_than(int seq_q, int seq_kv) const;

  void place(Arena& arena, int workers);
  // All workers call both, before the first addition and after the last. Each does its share.
  void clear(int worker, int workers) const;
  void finish(int worker, int workers) const;

  // `values` is [query][key], and stays as it is.
  void add(int worker, const Member& member, int head, Range queries, Range keys, Buffer<Real> values) const;
  void add_number(int worker, const Member& member, int head, Real value) const;

  View sums_of(int worker) const;

 private:
  i64 row_count() const { return elements_ / columns_; }
  Matrix row_of(const View& view, i64 row) const;

  const Problem* problem_ = nullptr;
  const Kernels<Real>* kernels_ = nullptr;
  View target_;
  View sums_;  // the target itself if in_place_, else dense, in Real
  int batch_sizes_[kMaxBatchAxes] = {};
  int heads_ = 1, rows_ = 1, columns_ = 1;
  i64 elements_ = 0;
  i64 copy_stride_ = 0;
  int copies_ = 1;
  bool shared_by_members_ = false, shared_by_heads_ = false;
  bool copied_ = false, in_place_ = false;
};

extern template class GradientSum<float>;
extern template class GradientSum<double>;

}  // namespace foveal::cpu
