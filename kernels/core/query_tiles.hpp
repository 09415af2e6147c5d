// What the backward kernels keep in the workspace for each tile of queries.
#pragma once

#include "core/schedule.hpp"
#include "core/variant.hpp"

namespace foveal {

// What the backward pass knows of each query, as planes of one tile each.
enum StatPlane : int { kLsePlane, kDeltaPlane, kResidualPlane };
FOVEAL_INLINE constexpr int stat_planes(const Variant& variant) { return variant.exact_scores ? 3 : 2; }

// Where a query lies in a plane: the four that a lane needs of every 16 are one load.
FOVEAL_INLINE constexpr int stat_position(int query) {
  return query / 16 * 16 + query % 8 / 2 * 4 + query % 16 / 8 * 2 + query % 2;
}

// Per-query data of the backward pass, in whole tiles: [unit][line][...].
struct QueryTiles {
  float* stats;
  float* dq_sums;
  int lines;

  // The number of a sequence's first tile.
  FOVEAL_INLINE i64 first(const Problem& problem, bool packed, const Sequence& sequence, int batch, int head,
                          int tile_q) const {
    if (packed) return static_cast<i64>(head) * lines + sequence.q_first / tile_q + batch + 1;
    return (static_cast<i64>(batch) * problem.heads + head) * lines;
  }
};

constexpr int kBackwardCounters = 3 + kMaxBiases;  // one for the schedule of each kernel
constexpr int kQueryPassThreads = 256;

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
};

}  // namespace foveal
