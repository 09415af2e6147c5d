// What comes before attention: rotating queries, and rotating, scaling and storing new keys and values.
// The GPU and the CPU both run this. `Access` has a type Real, and `load` and `store` for any float View.
// Its `load_row` and `load_angle` may know the type.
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
    return Access::load_row(view, offset + column * view.column_stride);
  }
  FOVEAL_INLINE Real rotated(const Cache& cache, i64 position, int column) const {
    const int pairs = cache.cos ? cache.cos.columns : 0;
    if (column >= 2 * pairs) return (*this)[column];
    const bool second = cache.interleaved ? column % 2 != 0 : column >= pairs;
    const int pair = cache.interleaved ? column / 2 : column - (second ? pairs : 0);
    const int other = column + (cache.interleaved ? 1 : pairs) * (second ? -1 : 1);
    const i64 row = clamped<i64>(position, 0, cache.cos.rows - 1);
    const Real cos =
        Access::load_angle(cache.cos, row * cache.cos.row_stride + pair * cache.cos.column_stride);
    const Real sin =
        Access::load_angle(cache.sin, row * cache.sin.row_stride + pair * cache.sin.column_stride);
    return (*this)[column] * cos + (*this)[other] * (second ? sin : -sin);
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

// New key n, or new value n, of a sequence.
template <class Access>
FOVEAL_INLINE void append_row(const Problem& problem, const Cache& cache, const Append& append, int batch,
                              int kv_head, int n, bool of_values, Columns columns) {
  const int row = append.rows.begin + n;
  const Slot slot = slot_of(problem, cache, batch, append.held + n);
  if (!slot.exists) return;
  const View& to = of_values ? problem.v : problem.k;
  const i64 offset = (of_values ? slot.v : slot.k) + kv_head * to.head_stride;
  const SourceRow<Access> from(of_values ? cache.new_v : cache.new_k, batch, kv_head, row);
  const i64 position = position_of(cache.k_positions, batch, row, append.held + n);
  const auto scale = scale_of<Access>(of_values ? cache.v_scale : cache.k_scale, batch, kv_head);
  for (int column = columns.first; column < (of_values ? problem.dim_v : problem.dim);
       column += columns.step) {
    const auto value = of_values ? from[column] : from.rotated(cache, position, column);
    Access::store(to, offset + column * to.column_stride, value / scale);
  }
}

}  // namespace foveal::decode
