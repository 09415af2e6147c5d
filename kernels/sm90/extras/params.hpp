// What the planner and the Hopper kernels for tangents and statistics agree on. walker.cuh is their frame.
#pragma once

#include "core/dual.hpp"
#include "formula/settling.hpp"
#include "simt/params.hpp"
#include "sm90/config.hpp"
#include "sm90/params.hpp"

namespace foveal::sm90::extras {

// Each tensor's tangent follows it.
enum Factor : int { kQ, kQTangent, kK, kKTangent, kV, kVTangent, kDout, kDoutTangent, kFactors };

FOVEAL_INLINE constexpr bool is_of_keys(int factor) { return factor >= kK && factor < kDout; }

constexpr int kHeldRows = 2 * kGroupRows;
constexpr int kPrepareThreads = 256;

// What one kernel leaves for the next about a query. The first and the last are in the units of `weight_of`.
struct alignas(16) RowNumbers {
  float lse, lse_tangent;
  Dual<float> delta;
  float residual;
  float excess, tangent_excess;  // the Likeness of the output, and that of its tangent, to the next row's
};

// Where a query's numbers lie. Those that a warp reads at once then take different banks of shared memory.
FOVEAL_INLINE constexpr int number_position(int query) {
  return query / 8 * 8 + query % 2 * 4 + query % 8 / 2;
}

enum Job : int { kForward, kSettle, kQueryGradients, kKeyGradients, kMaxima, kRowTotals, kKeyTotals };

// Every member is an int: the planner uses the bytes as a cache key.
struct Config {
  static constexpr auto kName = "sm90::extras::Config";
  Warpgroups warpgroups;
  int job = kForward;
  int dim = 0, dim_v = 0;
  int factors = 0;  // how many of them it reads, from the first on
  int tile = 64;    // of the axis that it walks
  int stages = 2;
  int sums_dq = 0;  // kKeyGradients also adds to the sums of dQ's tangent

  FOVEAL_INLINE constexpr bool holds_keys() const { return job == kKeyGradients || job == kKeyTotals; }
  FOVEAL_INLINE constexpr bool inspects() const { return job >= kMaxima; }
  FOVEAL_INLINE constexpr bool has(int factor) const {
    return factor < factors && !(inspects() && factor == kQTangent);
  }
  FOVEAL_INLINE constexpr bool holds(int factor) const { return is_of_keys(factor) == holds_keys(); }
  // Q and its tangent then form one tile of twice the height.
  FOVEAL_INLINE constexpr bool stacks_queries() const { return job == kKeyGradients && tile < kGroupRows; }
  FOVEAL_INLINE constexpr int rows(int factor) const { return holds(factor) ? kHeldRows : tile; }
  FOVEAL_INLINE constexpr int columns(int factor) const { return factor < kV ? dim : dim_v; }
  FOVEAL_INLINE constexpr int tile_size(int factor) const {
    return has(factor) ? tile_bytes(rows(factor), columns(factor)) : 0;
  }
  FOVEAL_INLINE constexpr int numbers_size() const {
    return holds_keys() ? tile * int{sizeof(RowNumbers)} : 0;
  }
  // The plain backward kernel that would lay out dQ's sums in the same way.
  FOVEAL_INLINE constexpr BackwardConfig dq_config() const {
    return {.dim = dim, .dim_v = dim, .tile_q = tile, .dq_transposed = int{tile < kGroupRows}};
  }
  // The tiles of queries that the buffers of dS and its tangent hold.
  FOVEAL_INLINE constexpr int ds_tiles() const { return sums_dq != 0 ? dq_config().dq_blocks() : 0; }

  // In shared memory, the factors are followed by dS and its tangent, the queries' numbers, and the barriers.
  FOVEAL_INLINE constexpr int offset(int factor) const {
    int bytes = 0;
    for (int n = 0; n < factor; ++n) bytes += tile_size(n) * (holds(n) ? 1 : stages);
    return bytes;
  }
  FOVEAL_INLINE constexpr int numbers() const {
    return offset(kFactors) + 2 * tile_bytes(ds_tiles() * tile, kHeldRows);
  }
  FOVEAL_INLINE constexpr int control() const { return numbers() + stages * numbers_size(); }
  FOVEAL_INLINE constexpr int bytes() const { return control() + kControlBytes; }
};

// It starts as the portable kernels' parameters do, so that the formula finds tangents in the same way.
struct Common : simt::TangentParams {
  TensorMap maps[kFactors];
  MapSteps steps[kFactors];
  int absent[kFactors];  // added to the batch, so that a tangent which is not given is read as zeros
  Factors float_factors;
  Schedule schedule;
  InspectionViews wanted;
  RowNumbers* numbers;  // in whole tiles of kHeldRows
  int slots;            // those of one head
  Settling settling;
  QueryTiles tiles;  // for dQ's sums
};

struct Params {
  static constexpr auto kName = "sm90::extras::Params";
  Common common;
};

}  // namespace foveal::sm90::extras
