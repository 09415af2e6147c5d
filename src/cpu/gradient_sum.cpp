#include "cpu/gradient_sum.hpp"

#include <algorithm>

namespace foveal::cpu {
namespace {

// Up to this many elements, a copy for each worker stays in its cache.
constexpr i64 kMostCopied = 1 << 16;

}  // namespace

template <class Real>
GradientSum<Real>::GradientSum(const Problem& problem, const Kernels<Real>& kernels, const View& input,
                               const View& gradient)
    : problem_(&problem), kernels_(&kernels), target_(gradient) {
  if (!gradient) return;
  target_.rows = input.rows;
  target_.columns = input.columns;
  sums_ = target_;
  sums_.type = kScalarOf<Real>;

  // From the innermost axis out: its extent, and its stride in a dense copy.
  elements_ = 1;
  const auto axis = [&](i64& stride, int extent) {
    if (stride == 0) return 1;
    stride = elements_;
    elements_ *= extent;
    return extent;
  };
  columns_ = axis(sums_.column_stride, problem.packed() ? input.columns : problem.seq_kv);
  rows_ = axis(sums_.row_stride, problem.packed() ? input.rows : problem.seq_q);
  heads_ = axis(sums_.head_stride, problem.heads);
  i64 members = 1;
  for (int n = 0; n < kMaxBatchAxes; ++n) {
    batch_sizes_[n] = axis(sums_.batch_stride[n], problem.batch_shape.size[n].value);
    members *= batch_sizes_[n];
  }

  shared_by_members_ = members < problem.batch;
  shared_by_heads_ = heads_ == 1 && problem.kv_heads > 1;
  const bool one_number = target_.row_stride == 0 && target_.column_stride == 0;
  copied_ = one_number || ((shared_by_members_ || shared_by_heads_) && elements_ <= kMostCopied);
  const bool summed = members < problem.batch || heads_ < problem.heads ||
                      (target_.row_stride == 0 && problem.seq_q > 1) ||
                      (target_.column_stride == 0 && problem.seq_kv > 1);
  in_place_ = !copied_ && (target_.type == kScalarOf<Real> || (!summed && !problem.packed()));
  if (in_place_) sums_ = target_;
}

template <class Real>
bool GradientSum<Real>::shorter_than(int seq_q, int seq_kv) const {
  return *this && !copied_ &&
         ((target_.row_stride != 0 && rows_ < seq_q) || (target_.column_stride != 0 && columns_ < seq_kv));
}

template <class Real>
void GradientSum<Real>::place(Arena& arena, int workers) {
  if (!*this || in_place_) return;
  copies_ = copied_ ? workers : 1;
  copy_stride_ = round_up<i64>(elements_ + kMaxLanes, 2 * i64{kMaxLanes});
  sums_.data = arena.take<Real>(copies_ * copy_stride_);
}

template <class Real>
View GradientSum<Real>::sums_of(int worker) const {
  View view = sums_;
  if (copied_) view.data = static_cast<Real*>(view.data) + worker * copy_stride_;
  return view;
}

template <class Real>
Matrix GradientSum<Real>::row_of(const View& view, i64 row) const {
  i64 offset = row % rows_ * view.row_stride + row / rows_ % heads_ * view.head_stride;
  row = row / rows_ / heads_;
  for (int n = 0; n < kMaxBatchAxes && row > 0; row /= batch_sizes_[n++]) {
    offset += row % batch_sizes_[n] * view.batch_stride[n];
  }
  return {static_cast<char*>(view.data) + offset * size_of(view.type), view.type, 0, view.column_stride};
}

template <class Real>
void GradientSum<Real>::clear(int worker, int workers) const {
  if (!*this) return;
  if (in_place_) {
    for (i64 row = row_count() * worker / workers; row < row_count() * (worker + 1) / workers; ++row) {
      fill<Real>(*kernels_, row_of(target_, row), 1, columns_, 0);
    }
    return;
  }
  const i64 total = copies_ * copy_stride_;
  Real* sums = static_cast<Real*>(sums_.data);
  std::fill(sums + total * worker / workers, sums + total * (worker + 1) / workers, 0);
}

template <class Real>
void GradientSum<Real>::finish(int worker, int workers) const {
  if (!*this || in_place_) return;
  const Real* sums = static_cast<const Real*>(sums_.data);
  Real total[kTile] = {};
  for (i64 row = row_count() * worker / workers; row < row_count() * (worker + 1) / workers; ++row) {
    Matrix target = row_of(target_, row);
    char* const start = static_cast<char*>(target.data);
    for (int first = 0; first < columns_; first += kTile) {
      const int count = lesser(kTile, columns_ - first);
      const Real* part = sums + row * columns_ + first;
      std::copy_n(part, count, total);
      for (int copy = 1; copy < copies_; ++copy) {
        for (int n = 0; n < count; ++n) total[n] += part[copy * copy_stride_ + n];
      }
      target.data = start + first * target.column_stride * size_of(target.type);
      kernels_->write(target, {total, 0}, 1, count, 1, false);
    }
  }
}

template <class Real>
void GradientSum<Real>::add(int worker, const Member& member, int head, Range queries, Range keys,
                            Buffer<Real> values) const {
  const auto add_piece = [&](const Matrix& to, Range rows, Range columns) {
    Buffer<Real> from{values.row(rows.begin) + columns.begin, values.pitch};
    int row_count = size(rows);
    int column_count = size(columns);
    // A broadcast axis is summed here first: that is faster, and rounds less.
    Real over_rows[kPitch] = {};
    Real over_columns[kPitch] = {};
    if (to.row_stride == 0) {
      const Real one = 1;
      kernels_->multiply({{over_rows, 0}, Update::kAssign, {&one, 0, 0}, from, 1, column_count, row_count});
      from = {over_rows, 0};
      row_count = 1;
    }
    if (to.column_stride == 0) {
      for (int row = 0; row < row_count; ++row) {
        for (int column = 0; column < column_count; ++column) over_columns[row] += from.row(row)[column];
      }
      from = {over_columns, 1};
      column_count = 1;
    }
    kernels_->write(to, from, row_count, column_count, 1, true);
  };
  for_each_piece(*problem_, member, sums_of(worker), head, queries, keys, add_piece);
}

template <class Real>
void GradientSum<Real>::add_number(int worker, const Member& member, int head, Real value) const {
  *static_cast<Real*>(member.at(sums_of(worker), head).data) += value;
}

template class GradientSum<float>;
template class GradientSum<double>;

}  // namespace foveal::cpu
