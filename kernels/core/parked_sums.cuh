// Keeps the long sums of a precise call out of the tensor cores.
//
// Those truncate each addition, so an accumulator drifts toward zero by an ulp for every 32 keys or so, and
// dO·O would carry that into dQ. So a warp moves its sums aside every kParkedKeys keys. The float32 values
// wait where the lane will later write its results: one of each pair in the output, one in its residual.
#pragma once

#include "core/fragment.cuh"
#include "core/problem.hpp"

namespace foveal {

constexpr int kParkedKeys = 1024;

// A warp's first row in the output and in its residual, as 32-bit words.
struct ParkingPlace {
  float *even, *odd;
  i64 even_stride, odd_stride;
  int rows;
  int columns = kUnbounded;

  static FOVEAL_INLINE ParkingPlace of(const Problem& problem, const BatchIndex& batch, int head,
                                       int first_row, int rows) {
    const auto row = [&](const View& view) {
      return reinterpret_cast<float*>(view.matrix<u16>(batch, head) + first_row * view.row_stride);
    };
    return {row(problem.out), row(problem.out_residual), problem.out.row_stride / 2,
            problem.out_residual.row_stride / 2, rows};
  }
  // For the `count` columns from `first`, both multiples of 8.
  FOVEAL_INLINE ParkingPlace slice(int first, int count) const {
    return {even + first / 2, odd + first / 2, even_stride, odd_stride, rows, count};
  }
};

template <int Columns>
class ParkedSums {
 public:
  FOVEAL_INLINE void reset() {
    keys_ = 0;
    holds_sums_ = false;
  }
  FOVEAL_INLINE void scale_rows(float upper, float lower) {
    factor_[0] *= upper;
    factor_[1] *= lower;
  }
  // Counts the keys of one more product.
  FOVEAL_INLINE bool is_due_after(int keys) { return (keys_ += keys) >= kParkedKeys; }

  // The caller then starts `sums` afresh.
  FOVEAL_INLINE void park(Fragment<Columns>& sums, const ParkingPlace& place) {
    add_to(sums, place);
    visit(place, [&](int e, float* at) FOVEAL_LAMBDA { ptx::store(at, sums[e]); });
    keys_ = 0;
    holds_sums_ = true;
    factor_[0] = factor_[1] = 1;
  }

  FOVEAL_INLINE void add_to(Fragment<Columns>& sums, const ParkingPlace& place) const {
    if (!holds_sums_) return;
    visit(place, [&](int e, float* at)
                     FOVEAL_LAMBDA { sums[e] = ptx::fma(ptx::load(at), factor_[half_of(e)], sums[e]); });
    ptx::sync_warp();  // other lanes will write results there
  }

 private:
  template <class Use>
  static FOVEAL_INLINE void visit(const ParkingPlace& place, Use use) {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row() + 8 * half;
      if (row >= place.rows) continue;
      float* const even = place.even + row * place.even_stride + lane_column() / 2;
      float* const odd = place.odd + row * place.odd_stride + lane_column() / 2;
      FOVEAL_UNROLL
      for (int e = 2 * half; e < Columns / 2 && column_of(e) < place.columns; e += 4) {
        use(e, even + column_of(e) / 2);
        use(e + 1, odd + column_of(e) / 2);
      }
    }
  }

  int keys_;  // since the last time
  bool holds_sums_;
  float factor_[2];
};

}  // namespace foveal
