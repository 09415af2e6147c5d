// Two ways to fill the GPU with few queries: packing the heads that share keys into one tile, and splitting
// a tile's keys among blocks, whose partial results decode/merge.cuh joins.
#pragma once

#include "core/sequence.hpp"

namespace foveal {

// Which rows a tile holds. In a partial result, row r is query r / heads and head r % heads.
struct Packing {
  Divisor heads;   // of one head of K and V, or of a part of them if there are too many
  Divisor parts;   // of each head of K and V
  Divisor groups;  // kv_heads * parts
  int queries = 1;

  FOVEAL_INLINE constexpr int rows() const { return queries * heads.value; }
  // Among the heads that share a group's K and V. The last part may reach past them.
  FOVEAL_INLINE constexpr int first_head(int group) const { return parts.remainder(group) * heads.value; }
};

// What the merge is told of a partial result in a slot.
struct alignas(16) PartialResult {
  // Of its tile's splits, which follow each other by partition. 0 if the slot is empty, and -1 if all later
  // ones are too.
  int count;
  int first_partition;  // that holds one of them
  int batch;
  int first_row;  // in out
  int queries;
};

struct Splitting {
  int partitions = 0;     // of the work; each is done once for each group
  int least_tiles = 1;    // in a partition
  int most_splits = 1;    // of a tile of queries, in the fixed schedule
  int least_queries = 0;  // shorter sequences belong to another launch
  // A balanced partition has two slots: for the end of one sequence, and the start of another.
  int slots = 0;
  PartialResult* partials = nullptr;  // [partition, slot, group]
  Floats2* statistics = nullptr;      // [partition, slot, group, row]: the softmax's reference and sum
  float* sums = nullptr;              // [partition, slot, group, row, dim_v]
  // If most partitions are likely to have no tile, the merge is launched for so many, and goes round.
  int likely_partitions = 0;
  int merge_warps = 1;  // for each slot

  FOVEAL_INLINE constexpr int splits_of(int tiles) const {
    return clamped(tiles / least_tiles, 1, most_splits);
  }
};

// The part of `tiles` tiles that one of `splits` equal splits has; none past the last.
FOVEAL_INLINE constexpr Range tiles_of_split(int tiles, int split, int splits) {
  const auto start = [&](int n) { return tiles / splits * n + lesser(tiles % splits, n); };
  return {start(split), start(lesser(split + 1, splits))};
}

constexpr int kMergeThreads = 128;

struct SplitMergeParams {
  View out, lse, lse_residual, sinks;
  BatchShape batch_shape;
  Divisor group;
  int dim_v;
  Packing packing;
  Splitting splitting;
  void* max_scores;
};

}  // namespace foveal
