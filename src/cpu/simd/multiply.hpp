// Matrix products. A block of the result stays in registers for the whole depth: each step loads a few
// vectors of b, and broadcasts one number of a for each row. So a needs no packing, and may be transposed.
#pragma once

#include "cpu/simd/vector.hpp"

namespace foveal::cpu::FOVEAL_ISA {

// The sums take 12 of 16 registers, or 24 of 32.
constexpr int kBlockRows = 6;
constexpr int kBlockVectors = FOVEAL_VECTOR_REGISTERS / 8;

template <class Real, int Rows, int Vectors>
[[gnu::noinline]] void multiply_block(const Product<Real>& product, int first_row, int first_column) {
  const i64 row_stride = product.a.row_stride;
  const i64 depth_stride = product.a.depth_stride;
  const i64 b_pitch = product.b.pitch;
  const Real* a = product.a.data + first_row * row_stride;
  const Real* b = product.b.data + first_column;

  Vector<Real> sums[Rows][Vectors];
  FOVEAL_UNROLL
  for (int row = 0; row < Rows; ++row) {
    FOVEAL_UNROLL
    for (int n = 0; n < Vectors; ++n) sums[row][n] = Vector<Real>{};
  }
#if FOVEAL_X86 == 256
  FOVEAL_PRAGMA(GCC unroll 4)  // a step is so short that counting it shows
#endif
  for (int step = product.depth; step > 0; --step, a += depth_stride, b += b_pitch) {
    Vector<Real> right[Vectors];
    FOVEAL_UNROLL
    for (int n = 0; n < Vectors; ++n) right[n] = load(b + n * kLanes<Real>);
    FOVEAL_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Vector<Real> left = splat(a[row * row_stride]);
      FOVEAL_UNROLL
      for (int n = 0; n < Vectors; ++n) sums[row][n] = fma(left, right[n], sums[row][n]);
    }
  }

  const i64 c_pitch = product.c.pitch;
  Real* c = product.c.row(first_row) + first_column;
  if (product.update != Update::kAssign) {
    FOVEAL_UNROLL
    for (int n = 0; n < Vectors; ++n) {
      const int column = n * kLanes<Real>;
      const Vector<Real> factor =
          product.update == Update::kAdd ? splat<Real>(1) : load(product.factors + first_column + column);
      FOVEAL_UNROLL
      for (int row = 0; row < Rows; ++row)
        sums[row][n] = fma(load(c + row * c_pitch + column), factor, sums[row][n]);
    }
  } else if (product.scale != 1) {
    const Vector<Real> factor = splat(product.scale);
    FOVEAL_UNROLL
    for (int row = 0; row < Rows; ++row) {
      FOVEAL_UNROLL
      for (int n = 0; n < Vectors; ++n) sums[row][n] *= factor;
    }
  }
  FOVEAL_UNROLL
  for (int row = 0; row < Rows; ++row) {
    FOVEAL_UNROLL
    for (int n = 0; n < Vectors; ++n) store(c + row * c_pitch + n * kLanes<Real>, sums[row][n]);
  }
}

// Spreads a product's upcoming rows over its blocks.
struct Prefetcher {
  FOVEAL_SIMD void step() {
    const int from_first = lesser(rows_at_once, upcoming[0].rows);
    prefetch(upcoming[0], from_first);
    prefetch(upcoming[1], rows_at_once - from_first);
  }

  std::array<Upcoming, 2> upcoming;
  int rows_at_once;
};

// All rows of `Vectors` vectors of columns, whose part of b stays in the first-level cache.
template <class Real, int Vectors>
void multiply_panel(const Product<Real>& product, int column, Prefetcher& prefetcher) {
  int row = 0;
  // Two blocks of four are faster than one of six and one of two.
  for (; product.rows - row >= kBlockRows && product.rows - row != 8; row += kBlockRows) {
    prefetcher.step();
    multiply_block<Real, kBlockRows, Vectors>(product, row, column);
  }
  for (; product.rows - row >= 4; row += 4) {
    prefetcher.step();
    multiply_block<Real, 4, Vectors>(product, row, column);
  }
  for (; product.rows - row >= 2; row += 2) multiply_block<Real, 2, Vectors>(product, row, column);
  if (row < product.rows) multiply_block<Real, 1, Vectors>(product, row, column);
}

template <class Real>
void multiply(const Product<Real>& product) {
  constexpr int kWidth = kLanes<Real>;
  const int end = round_up(product.columns, kWidth);
  Prefetcher prefetcher{product.upcoming, 0};
  if (const int rows = product.upcoming[0].rows + product.upcoming[1].rows; rows > 0) {
    const int blocks = (product.rows + 2) / kBlockRows * ceil_div(end, kBlockVectors * kWidth);
    prefetcher.rows_at_once = ceil_div(rows, greater(blocks, 1));
  }
  if (product.rows < 4) prefetcher.step();
  int column = 0;
  if (product.rows == 1) {  // a wider block, for enough independent sums
    for (; end - column >= 8 * kWidth; column += 8 * kWidth) multiply_block<Real, 1, 8>(product, 0, column);
  }
  if constexpr (kBlockVectors == 4) {
    for (; end - column >= 4 * kWidth; column += 4 * kWidth)
      multiply_panel<Real, 4>(product, column, prefetcher);
  }
  for (; end - column >= 2 * kWidth; column += 2 * kWidth)
    multiply_panel<Real, 2>(product, column, prefetcher);
  if (column < end) multiply_panel<Real, 1>(product, column, prefetcher);
}

// sums[key * kPitch + column] = scale * (k[key] . q[column])
template <class Real, int Keys, int Columns>
FOVEAL_SIMD void dot_block(Real* sums, Buffer<Real> k, Buffer<Real> q, int dim, Real scale) {
  Vector<Real> lanes[Keys][Columns] = {};
  for (int at = 0; at < dim; at += kLanes<Real>) {
    FOVEAL_UNROLL
    for (int key = 0; key < Keys; ++key) {
      const Vector<Real> left = load(k.row(key) + at);
      FOVEAL_UNROLL
      for (int n = 0; n < Columns; ++n) lanes[key][n] = fma(left, load(q.row(n) + at), lanes[key][n]);
    }
  }
  FOVEAL_UNROLL
  for (int key = 0; key < Keys; ++key) {
    FOVEAL_UNROLL
    for (int n = 0; n < Columns; ++n) sums[key * kPitch + n] = scale * sum_of_lanes<Real>(lanes[key][n]);
  }
}

template <class Real>
void row_dots(Real* dots, Buffer<Real> a, Buffer<Real> b, int rows, int columns) {
  for (int row = 0; row < rows; ++row)
    dot_block<Real, 1, 1>(dots + row, a.from(row), b.from(row), columns, 1);
}

template <class Real>
void dot_rows(Tile<Real> scores, Buffer<Real> k, Buffer<Real> q, int dim, Real scale, Upcoming upcoming) {
  int key = 0;
  for (; key + 4 <= scores.keys; key += 4) {
    prefetch(upcoming, 4);
    Real* sums = scores.data + key * kPitch;
    int column = 0;
    for (; column + 2 <= scores.columns; column += 2)
      dot_block<Real, 4, 2>(sums + column, k.from(key), q.from(column), dim, scale);
    if (column < scores.columns)
      dot_block<Real, 4, 1>(sums + column, k.from(key), q.from(column), dim, scale);
  }
  for (; key < scores.keys; ++key) {
    for (int column = 0; column < scores.columns; ++column)
      dot_block<Real, 1, 1>(scores.data + key * kPitch + column, k.from(key), q.from(column), dim, scale);
  }
}

}  // namespace foveal::cpu::FOVEAL_ISA
