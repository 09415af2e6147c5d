// What comes before attention: rotating queries, and rotating, scaling and storing new keys and values.
// The GPU and the CPU both run this. `Access` has a type Real, and `load` and `store` for any float View.
#pragma once

#include "decode/cache.hpp"

namespace foveal::decode {

// Columns `first`, `first + step`, ... of a row.
struct Columns {
  int first, step;
};

template <class Access>
FOVEAL_INLINE typename Access::Real scale_of(const Scale& scale, int batch, int kv_head) {
  const View& each = scale.each;
  const auto number = static_cast<typename Access::Real>(scale.number);
  return each ? number * Access::load(each, batch * each.batch_stride[0] + kv_head * each.head_stride)
              : number;
}

// Of row `row` of q or new_k: as `given`, if that is present.
FOVEAL_INLINE i64 position_of(const View& given, int batch, int row, int by_default) {
  return given ? read_integer(given, batch * given.batch_stride[0] + row * given.row_stride) : by_default;
}

template <class Access>
struct SourceRow {
  using Real = typename Access::Real;

  const View& view;
  i64 offset;

  FOVEAL_INLINE SourceRow(const View& from, int batch, int head, int row)
      : view(from), offset(batch * from.batch_stride[0] + head * from.head_stride + row * from.row_stride) {}

  FOVEAL_INLINE Real operator[](int column) const {
    return Access::load(view, offset + column * view.column_stride);
  }
  FOVEAL_INLINE Real rotated(const Cache& cache, i64 position, int column) const {
    const int pairs = cache.cos ? cache.cos.columns : 0;
    if (column >= 2 * pairs) return (*this)[column];
    const bool second = cache.interleaved ? column % 2 != 0 : column >= pairs;
    const int pair = cache.interleaved ? column / 2 : column - (second ? pairs : 0);
    const int apart = cache.interleaved ? 1 : pairs;
    const i64 row = clamped<i64>(position, 0, cache.cos.rows - 1);
    const Real cos = Access::load(cache.cos, row * cache.cos.row_stride + pair * cache.cos.column_stride);
    const Real sin = Access::load(cache.sin, row * cache.sin.row_stride + pair * cache.sin.column_stride);
    return (*this)[column] * cos + (second ? (*this)[column - apart] : -(*this)[column + apart]) * sin;
  }
};

// Query i of a sequence, into the same place of `to`.
template <class Access>
FOVEAL_INLINE void rotate_query(const Problem& problem, const Cache& cache, const View& to,
                                const Sequence& sequence, int batch, int head, int i, Columns columns) {
  const int row = sequence.q_first + i;
  const SourceRow<Access> from(problem.q, batch, head, row);
  const i64 offset = batch * to.batch_stride[0] + head * to.head_stride + row * to.row_stride;
  const i64 position = position_of(cache.q_positions, batch, row, first_position(sequence) + i);
  for (int column = columns.first; column < problem.dim; column += columns.step) {
    Access::store(to, offset + column, from.rotated(cache, position, column));
  }
}

// New key and value n of a sequence.
template <class Access>
FOVEAL_INLINE void append_row(const Problem& problem, const Cache& cache, const Append& append, int batch,
                              int kv_head, int n, Columns columns) {
  const Slot slot = slot_of(problem, cache, batch, append.held + n);
  if (!slot.exists) return;
  const int row = append.rows.begin + n;
  const i64 position = position_of(cache.k_positions, batch, row, append.held + n);
  const SourceRow<Access> key(cache.new_k, batch, kv_head, row);
  const SourceRow<Access> value(cache.new_v, batch, kv_head, row);
  const auto k_scale = scale_of<Access>(cache.k_scale, batch, kv_head);
  const auto v_scale = scale_of<Access>(cache.v_scale, batch, kv_head);
  const View& k = problem.k;
  const View& v = problem.v;
  for (int column = columns.first; column < greater(problem.dim, problem.dim_v); column += columns.step) {
    const auto of_key = column < problem.dim ? key.rotated(cache, position, column) / k_scale : 0;
    const auto of_value = column < problem.dim_v ? value[column] / v_scale : 0;
    if (column < problem.dim)
      Access::store(k, slot.k + kv_head * k.head_stride + column * k.column_stride, of_key);
    if (column < problem.dim_v) {
      Access::store(v, slot.v + kv_head * v.head_stride + column * v.column_stride, of_value);
    }
  }
}

}  // namespace foveal::decode
