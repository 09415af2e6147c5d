// One warpgroup's block of a tile of dQ = dS·K, and its ways to global memory.
//
// The float32 sums hold each warp's registers in order, four at a time, so every access is contiguous.
#pragma once

#include "sm90/product.cuh"
#include "sm90/tile.cuh"

namespace foveal::sm90 {

template <BackwardConfig C, class T>
struct DqBlock {
  static constexpr int kWidth = C.dq_width();

  // A tile's rows in dQ.
  struct Rows {
    T* first;
    i64 stride;
    int rows;
    float scale;

    template <class Tile>
    static FOVEAL_INLINE Rows of(const Tile& tile, const View& dq, float scale) {
      return {tile.template row<T>(dq, 0), dq.row_stride, tile.rows, scale};
    }
  };

  Fragment<kWidth> values;

  static FOVEAL_INLINE int first_row(int block) { return block / C.dq_column_blocks * kGroupRows; }
  static FOVEAL_INLINE int first_column(int block) { return block % C.dq_column_blocks * kWidth; }
  // False for a warp of a transposed block whose rows lie past the head size.
  static FOVEAL_INLINE bool holds_columns(int block, int warp) {
    return C.dq_transposed == 0 || C.dim % kGroupRows == 0 || first_row(block) + 16 * warp < C.dim;
  }
  static FOVEAL_INLINE float* sums_of(const QueryTiles& tiles, i64 tile, int block, int warp) {
    return tiles.dq_sums + tile * C.dq_tile_floats() + (4 * block + warp) * (16 * kWidth);
  }

  template <class DsTile, class KeyTile>
  FOVEAL_INLINE void start(int block, DsTile ds, KeyTile keys) {
    start(values, block, ds, keys);
  }
  // A transposed block may be wider, and then takes the next tiles of `ds` too.
  template <int Width, class DsTile, class KeyTile>
  static FOVEAL_INLINE void start(Fragment<Width>& values, int block, DsTile ds, KeyTile keys,
                                  bool accumulate = false) {
    if constexpr (C.dq_transposed != 0) {
      start_product<T, C.tile_kv()>(values, keys.from(0, first_row(block)).depth_down(),
                                    ds.from(first_column(block)).depth_across(), accumulate);
    } else {
      start_product<T, C.tile_kv()>(values, ds.from(first_row(block)).depth_across(),
                                    keys.from(0, first_column(block)).depth_down(), accumulate);
    }
  }

  FOVEAL_INLINE void add(float* sums) const {
    FOVEAL_UNROLL
    for (int n = 0; n < kWidth / 8; ++n)
      ptx::add(reinterpret_cast<Floats4*>(sums) + 32 * n + lane_index(), values.four(4 * n));
  }

  template <bool Adds>
  FOVEAL_INLINE void store(const Rows& dq, int block, int warp) const {
    put<Adds>(values, dq, first_row(block) + 16 * warp, first_column(block));
  }

  // From a warp's sums to dQ, with `Step` columns in flight at a time.
  template <int Step>
  static FOVEAL_INLINE void finish(const float* sums, const Rows& dq, int block, int warp) {
    const int row = first_row(block) + 16 * warp;
    constexpr int kWhole = kWidth / Step * Step;
    FOVEAL_NO_UNROLL
    for (int column = 0; column < kWhole; column += Step)
      put<false>(load<Step>(sums, column), dq, row, first_column(block) + column);
    if constexpr (kWhole < kWidth)
      put<false>(load<kWidth - kWhole>(sums, kWhole), dq, row, first_column(block) + kWhole);
  }

 private:
  template <int Columns>
  static FOVEAL_INLINE Fragment<Columns> load(const float* sums, int column) {
    const auto* const fours = reinterpret_cast<const Floats4*>(sums);
    Fragment<Columns> run;
    FOVEAL_UNROLL
    for (int n = 0; n < Columns / 8; ++n)
      run.set_four(4 * n, ptx::load_coherent(fours + 4 * column + lane_index() + 32 * n));
    return run;
  }

  // `row` and `column` are those of the product.
  template <bool Adds, int Columns>
  static FOVEAL_INLINE void put(const Fragment<Columns>& run, const Rows& dq, int row, int column) {
    PackedFragment<T, Columns> packed;
    packed.pack(run, dq.scale, dq.scale);
    if constexpr (C.dq_transposed == 0) {
      store_rows<Adds>(packed, dq.first + row * dq.stride + column, dq.stride, dq.rows - row);
    } else {
      FOVEAL_UNROLL
      for (int n = 0; n < Columns; n += 16) {
        const auto turned = [&](int w) FOVEAL_LAMBDA {
          return n / 4 + w < Columns / 4 ? ptx::transpose_matrix(packed.at[n / 4 + w]) : 0;
        };
        const PackedFragment<T, 16> block{{turned(0), turned(2), turned(1), turned(3)}};
        store_rows<Adds>(block, dq.first + (column + n) * dq.stride + row, dq.stride,
                         lesser(dq.rows - column, Columns) - n, C.dim % 16 == 0 ? 16 : C.dim - row);
      }
    }
  }
};

}  // namespace foveal::sm90
