// What the backward kernels keep in the workspace for each tile of queries.
#pragma once

#include "core/variant.hpp"
#include "work/schedule.hpp"

namespace foveal {

// What the backward pass knows of each query, as planes of one tile each.
enum StatPlane : int { kLsePlane, kDeltaPlane, kResidualPlane };
FOVEAL_INLINE constexpr int stat_planes(const Variant& variant) { return variant.exact_scores ? 3 : 2; }

// Where a query lies in a plane: the four that a lane needs of every 16 are one load.
FOVEAL_INLINE constexpr int stat_position(int query) {
  return query / 16 * 16 + query % 8 / 2 * 4 + query % 16 / 8 * 2 + query % 2;
}

// Per-query data of the backward pass, in whole tiles: [unit][slot][...].
struct QueryTiles {
  float* stats;
  float* dq_sums;
  int per_unit;
  int count;
  Divisor size;
  u8* marks;  // for each tile, whether its delta needs settling; null if that does not depend on the outputs
  bool leaves_delta;  // as 0, since every row is settled: that spares a pass over the output and its gradient

  // The number of a sequence's first tile.
  FOVEAL_INLINE i64 first(const Problem& problem, bool packed, const Sequence& sequence, int batch, int head,
                          int tile_q) const {
    if (packed) return static_cast<i64>(head) * per_unit + sequence.q_first / tile_q + batch + 1;
    return (static_cast<i64>(batch) * problem.heads + head) * per_unit;
  }
};

constexpr int kBackwardCounters = 4 + kMaxBiases;  // one for the schedule of each kernel
constexpr int kFinishThreads = 256;

// How the pass before divides a tile whose rows have `runs` of 16 bytes. Each pair of rows gets few lanes,
// with several runs each: else instructions, and not the memory, would set the pace.
struct PrepareShape {
  int lanes, in_flight, threads;

  FOVEAL_INLINE constexpr PrepareShape(int tile_q, int runs)
      : lanes(runs > 12 && tile_q <= 64 ? 8 : 4),
        in_flight(ceil_div(runs, lanes * ceil_div(runs, 4 * lanes))),
        threads(tile_q / 2 * lanes) {}
};
// For each row's dO·O, and each pair's likeness.
FOVEAL_INLINE constexpr int prepare_shared_bytes(int tile_q) { return 8 * tile_q; }

// For the passes over query tiles before and after the main backward kernel.
struct QueryPassParams {
  Problem problem;
  Gradients gradients;
  Factors factors;
  Schedule schedule;
  QueryTiles tiles;
  int* counters;  // of the later kernels, to be zeroed; there are far fewer than threads
  i64 counter_count = kBackwardCounters;
  // If the main kernel zeroes dQ's sums itself: for each tile, whether it has rounded them too.
  const int* finished = nullptr;
  // Other sums that the pass before zeroes. A memset would keep it from starting beside the forward kernel.
  Floats4* zeroed = nullptr;
  int zeroed_count = 0;
};

}  // namespace foveal
