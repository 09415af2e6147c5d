// Matrix products on AMX, from factors rounded to bfloat16. cpu/kernels.hpp describes their layouts.
#pragma once

#include "cpu/simd/amx.hpp"
#include "cpu/simd/multiply.hpp"

namespace foveal::cpu::FOVEAL_ISA {

// The row's vector at `column`, with zeros from `columns` on.
FOVEAL_SIMD Vector<float> load_before(const float* row, int column, int columns) {
  static constexpr int kLaneNumbers[kMaxLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  if (column >= columns) return Vector<float>{};
  return load_as_many<float>(kLaneNumbers) < columns - column ? load(row + column) : Vector<float>{};
}

inline void pack_left(Packed to, Buffer<float> from, int rows, int depth) {
  constexpr int kWidth = kLanes<float>;
  const int whole = depth / kUnitDepth * kUnitDepth;
  for (int row = 0; row < rows; ++row) {
    const float* source = from.row(row);
    int at = 0;
    for (; at < whole; at += 2 * kWidth)
      store_rounded(to.row(row) + at, load(source + at), load(source + at + kWidth));
    for (; at < round_up(depth, kUnitDepth); at += 2 * kWidth)
      store_rounded(to.row(row) + at, load_before(source, at, depth),
                    load_before(source, at + kWidth, depth));
  }
}

FOVEAL_SIMD Vector<float> load_above(Buffer<float> from, int row, int rows, int column) {
  return row < rows ? load(from.row(row) + column) : Vector<float>{};
}

inline void pack_left_transposed(Packed to, Buffer<float> from, int depth, int rows) {
  constexpr int kWidth = kLanes<float>;
  const int end = round_up(depth, kUnitDepth);
  for (int row = 0; row < rows; row += kWidth) {
    for (int at = 0; at < end; at += 2 * kWidth) {
      Vector<float> block[kWidth];
      FOVEAL_UNROLL
      for (int n = 0; n < kWidth; ++n) {
        block[n] = reinterpret<Vector<float>>(rounded_pairs(load_above(from, at + 2 * n, depth, row),
                                                            load_above(from, at + 2 * n + 1, depth, row)));
      }
      transpose_registers<float>(block);
      FOVEAL_UNROLL
      for (int n = 0; n < kWidth; ++n) store(to.row(row + n) + at, block[n]);
    }
    for (int n = 0; n < kWidth; ++n) std::memset(to.row(row + n) + end, 0, kUnitDepth * sizeof(u16));
  }
}

template <bool Measured>
FOVEAL_SIMD void pack_pairs(Packed to, Buffer<float> from, int depth, int columns, float* errors) {
  for (int column = 0; column < columns; column += kLanes<float>) {
    Vector<float> error{};
    int row = 0;
    for (; row < depth; row += 2) {
      const Vector<float> low = load(from.row(row) + column);
      const Vector<float> high = load_above(from, row + 1, depth, column);
      const Words<float> pairs = rounded_pairs(low, high);
      store(to.row(row / 2) + 2 * column, pairs);
      if (!Measured) continue;
      error += (reinterpret<Vector<float>>(pairs << 16) - low) +
               (reinterpret<Vector<float>>(pairs & 0xFFFF0000U) - high);
    }
    for (; row % kUnitDepth != 0; row += 2) store(to.row(row / 2) + 2 * column, Words<float>{});
    if (Measured) store(errors + column, load(errors + column) + error);
  }
}

inline void pack_right(Packed to, Buffer<float> from, int depth, int columns) {
  pack_pairs<false>(to, from, depth, columns, nullptr);
}

// Registers 0 to 3 hold a block of c, of up to two by two; 4 and 5 hold a; 6 and 7 hold b.
template <bool Tall, bool Wide>
void multiply_unit_block(Buffer<float> c, bool add, Packed a, Packed b, int depth) {
  UnitRegisters unit;
  float* const lower = Tall ? c.row(kUnitRows) : nullptr;
  add ? unit.load<0>(c.data, c.pitch) : unit.clear<0>();
  if (Wide) add ? unit.load<1>(c.data + kUnitRows, c.pitch) : unit.clear<1>();
  if (Tall) add ? unit.load<2>(lower, c.pitch) : unit.clear<2>();
  if (Tall && Wide) add ? unit.load<3>(lower + kUnitRows, c.pitch) : unit.clear<3>();
  for (int at = 0; at < depth; at += kUnitDepth) {
    unit.load<4>(a.data + at, a.pitch);
    unit.load<6>(b.row(at / 2), b.pitch);
    unit.add_product<0, 4, 6>();
    if (Wide) unit.load<7>(b.row(at / 2) + 2 * kUnitRows, b.pitch);
    if (Wide) unit.add_product<1, 4, 7>();
    if (Tall) unit.load<5>(a.row(kUnitRows) + at, a.pitch);
    if (Tall) unit.add_product<2, 5, 6>();
    if (Tall && Wide) unit.add_product<3, 5, 7>();
  }
  unit.store<0>(c.data, c.pitch);
  if (Wide) unit.store<1>(c.data + kUnitRows, c.pitch);
  if (Tall) unit.store<2>(lower, c.pitch);
  if (Tall && Wide) unit.store<3>(lower + kUnitRows, c.pitch);
}

// At most 32 columns. The unit takes whole registers of rows, and those after c's last may be another
// thread's.
template <bool Wide>
void multiply_unit_panel(Buffer<float> c, bool add, Packed a, Packed b, int rows, int depth,
                         Prefetcher& prefetcher) {
  constexpr int kWidth = (Wide ? 2 : 1) * kUnitRows;
  int row = 0;
  for (; rows - row >= 2 * kUnitRows; row += 2 * kUnitRows) {
    multiply_unit_block<true, Wide>(c.from(row), add, a.from(row), b, depth);
    prefetcher.step();
  }
  if (row < rows) prefetcher.step();
  if (rows - row >= kUnitRows) {
    multiply_unit_block<false, Wide>(c.from(row), add, a.from(row), b, depth);
    row += kUnitRows;
  }
  if (row == rows) return;
  alignas(64) float last[kUnitRows][kWidth];
  for (int n = 0; add && n < rows - row; ++n) std::memcpy(last[n], c.row(row + n), sizeof last[n]);
  multiply_unit_block<false, Wide>({last[0], kWidth}, add, a.from(row), b, depth);
  for (int n = 0; n < rows - row; ++n) std::memcpy(c.row(row + n), last[n], sizeof last[n]);
}

FOVEAL_SIMD void scale_column(Buffer<float> c, int rows, int column, Vector<float> factor) {
  FOVEAL_PRAGMA(GCC unroll 4)
  for (int row = 0; row < rows; ++row) store(c.row(row) + column, load(c.row(row) + column) * factor);
}

inline void multiply_on_unit(const Product<float>& product) {
  const int rows = product.rows;
  const int columns = product.columns;
  alignas(64) u16 tile[kTile * kTile];
  Packed a = product.packed_a;
  Packed b = product.packed_b;
  if (!a.data) {
    a = {tile, kTile};
    pack_left(a, {const_cast<float*>(product.a.data), product.a.row_stride}, rows, product.depth);
  } else if (!b.data) {
    b = {tile, 2 * kTile};
    product.rounding_errors ? pack_pairs<true>(b, product.b, product.depth, columns, product.rounding_errors)
                            : pack_right(b, product.b, product.depth, columns);
  }
  for (int column = 0; product.update == Update::kRescaleAndAdd && column < columns;
       column += kLanes<float>) {
    const Vector<float> factor = load(product.factors + column);
    if (sum_of_lanes<float>(1 - factor) != 0) scale_column(product.c, rows, column, factor);
  }

  constexpr int kSide = 2 * kUnitRows;
  const int blocks = greater(ceil_div(rows, kSide) * ceil_div(columns, kSide), 1);
  Prefetcher prefetcher{product.upcoming,
                        ceil_div(product.upcoming[0].rows + product.upcoming[1].rows, blocks)};
  for (int column = 0; column < columns; column += kSide) {
    const auto panel = columns - column > kUnitRows ? multiply_unit_panel<true> : multiply_unit_panel<false>;
    panel({product.c.data + column, product.c.pitch}, product.update != Update::kAssign, a,
          {b.data + 2 * column, b.pitch}, rows, product.depth, prefetcher);
  }
  for (int column = 0; product.scale != 1 && column < columns; column += kLanes<float>)
    scale_column(product.c, rows, column, splat(product.scale));
}

constexpr MatrixUnit<float> kUnit{
    .exchange_shapes = exchange_shapes,
    .pack_left = pack_left,
    .pack_left_transposed = pack_left_transposed,
    .pack_right = pack_right,
    .multiply = multiply_on_unit,
};

}  // namespace foveal::cpu::FOVEAL_ISA
