// The keys are cut into splits, and the splits are dealt into partitions. Workers of all groups take the same
// partitions, so together they read whole rows of a cache whose heads lie side by side.
//
// Balanced: each sequence is one tile of queries. Their tiles of keys are laid end to end, and the whole is
// cut evenly. Every warp works out the cuts for itself, from the lengths in memory.
// Fixed: a partition is one split of one tile of queries, cut by that tile's own length alone.
// Joined: the same, but a block's workers hold all the splits of one tile, and merge them in shared memory.
#pragma once

#include "decode/row.cuh"
#include "masks/selection.hpp"
#include "work/search.cuh"

namespace foveal::decode {

struct Work {
  Sequence sequence;
  int batch;
  Range queries, keys;
  int first_partition, splits;
};

// The list of all the rows that `group` has of a tile.
template <Variant V>
FOVEAL_INLINE KeyList list_of(const Params& params, const Work& work, int group) {
  const Packing& packing = params.packing;
  const int head = packing.parts.quotient(group) * params.problem.group.value + packing.first_head(group);
  return list_of<V.lengths()>(params.problem, work.sequence, work.batch, head, work.queries.begin);
}

// KeyList::ranks by a whole warp, whose lanes look at 32 places at a time.
FOVEAL_INLINE Range ranks_by_warp(const KeyList& list, Range keys) {
  if (keys.empty()) return {0, 0};
  const int ends[] = {keys.begin, keys.end};
  int places[] = {0, 0};
  for (int step = list.places + 1; step > 1;) {
    step = ceil_div(step, 32);
    FOVEAL_UNROLL
    for (int n = 0; n < 2; ++n) {
      const int last = lesser(places[n] + (lane_index() + 1) * step - 1, list.places);
      places[n] += step * ptx::count_bits(ptx::ballot(list.blocks[last] < list.block_of(ends[n])));
    }
  }
  return {list.rank(ends[0], places[0]), list.rank(ends[1], places[1])};
}

// The slot of the split that `partition` holds, where the first split is in `first_partition`.
FOVEAL_INLINE int slot_number(const Splitting& splitting, const Packing& packing, int partition,
                              int first_partition, int group) {
  return (partition * splitting.slots + (partition == first_partition ? splitting.slots - 1 : 0)) *
             packing.groups.value +
         group;
}

template <Config C>
FOVEAL_INLINE int count_tiles(Range keys) {
  return keys.empty() ? 0 : ceil_div(keys.end - keys.begin, C.keys);
}

template <Config C>
FOVEAL_INLINE Range tiles_of(Range keys, int first, int end) {
  return {keys.begin + first * C.keys, lesser(keys.begin + end * C.keys, keys.end)};
}

template <Config C, Variant V>
class BalancedPartition {
 public:
  FOVEAL_INLINE BalancedPartition(const Params& params, int partition) : params_(params) {
    const int batch = params.problem.batch;
    const int first_cost = cost(V.ragged ? lane_index() : 0);
    int partitions = params.splitting.partitions;
    int total = first_cost * (V.ragged ? 1 : batch);
    if constexpr (V.ragged) {
      for (int n = 32; n < batch; n += 32) total += cost(n + lane_index());
      total = ptx::shuffle(running_sum(total), 31);
      // Where all multiprocessors count, only sequences that turn out equal give some up to be cut alike.
      if (C.warpgroups != 0 && total == batch * ptx::shuffle(first_cost, 0))
        partitions = even_partitions(partitions, batch);
    }
    size_ = greater(ceil_div(total, partitions), params.splitting.least_tiles);
    own_ = {partition * size_, lesser((partition + 1) * size_, total)};
    if (own_.empty()) {
      at_ = total;
    } else if constexpr (V.ragged) {
      const Found found = seek(own_.begin, batch, first_cost, [&](int n) FOVEAL_LAMBDA { return cost(n); });
      batch_ = found.number;
      at_ = found.start;
    } else {
      batch_ = own_.begin / first_cost;
      at_ = batch_ * first_cost;
    }
  }

  FOVEAL_INLINE bool next(Work& work) {
    while (at_ < own_.end && batch_ < params_.problem.batch) {
      work.batch = batch_++;
      work.sequence = sequence_of<V.lengths()>(params_.problem, work.batch);
      const int length = cost(work.sequence);
      if (length == 0) continue;
      work.queries = {0, work.sequence.q_rows};
      const int first = at_ + C.start_cost();
      // A partition that holds no more than the start of a sequence leaves it to the next.
      const int anchor = lesser(first, at_ + length - 1);
      if (anchor >= own_.end) break;
      work.keys = tiles_of<C>(work.sequence.keys_of_any(work.queries), greater(own_.begin - first, 0),
                              lesser(own_.end, at_ + length) - first);
      work.first_partition = anchor / size_;
      at_ += length;
      work.splits = (at_ - 1) / size_ - work.first_partition + 1;
      return true;
    }
    return false;
  }

 private:
  FOVEAL_INLINE int cost(const Sequence& sequence) const {
    if (sequence.q_rows == 0 || sequence.q_rows > params_.packing.queries) return 0;
    return C.start_cost() + count_tiles<C>(sequence.keys_of_any({0, sequence.q_rows}));
  }
  FOVEAL_INLINE int cost(int batch) const {
    return batch < params_.problem.batch ? cost(sequence_of<V.lengths()>(params_.problem, batch)) : 0;
  }

  const Params& params_;
  int size_;  // of each partition
  Range own_;
  int batch_ = 0, at_ = 0;  // the next sequence, and where it starts in the whole
};

template <Config C, Variant V>
class FixedPartition {
 public:
  FOVEAL_INLINE FixedPartition(const Params& params, int partition, int group)
      : params_(params), partition_(partition), group_(group) {}

  FOVEAL_INLINE bool next(Work& work) {
    const Splitting& splitting = params_.splitting;
    const int partition = partition_;
    // How many tiles the long sequences of a packed call have is known only here. Partitions go round again.
    const bool counts_tiles = V.ragged && C.workers == 1 && splitting.least_queries > 0;
    if (partition >= splitting.partitions && !(counts_tiles && splitting.most_splits == 1)) return false;
    partition_ += splitting.partitions;
    const int most_splits = C.cutting == kJoined ? C.workers : splitting.most_splits;
    const int number = partition / most_splits;
    const int split = partition % most_splits;
    const PackedTile tile = counts_tiles ? LongSequences{params_.problem, splitting.least_queries,
                                                         params_.packing.queries}[number]
                                         : even_tile(number);
    if (tile.batch > params_.problem.batch) return false;
    work.batch = tile.batch;
    work.sequence = sequence_of<V.lengths()>(params_.problem, tile.batch);
    const int queries = params_.packing.queries;
    const int rows = work.sequence.q_rows;
    if (!counts_tiles && C.selects == 0 && params_.problem.packed() && rows > queries) return false;
    work.queries = {tile.tile * queries, lesser((tile.tile + 1) * queries, rows)};
    Range keys = work.sequence.keys_of_any(work.queries);
    if constexpr (C.selects != 0) keys = ranks_by_warp(list_of<V>(params_, work, group_), keys);
    const int tiles = count_tiles<C>(keys);
    work.splits = C.cutting == kJoined ? C.workers : splitting.splits_of(tiles);
    work.first_partition = partition - split;
    const Range own = tiles_of_split(tiles, split, work.splits);
    work.keys = tiles_of<C>(keys, own.begin, own.end);
    return split < work.splits && !work.queries.empty();
  }

 private:
  // A sequence's last queries come first: under a causal mask they take longest.
  FOVEAL_INLINE PackedTile even_tile(int number) const {
    if (V.ragged && C.selects != 0 && params_.problem.packed())
      return packed_tile(params_.problem, false, params_.packing.queries, number);
    const int per_sequence =
        params_.problem.packed() ? 1 : ceil_div(params_.problem.seq_q, params_.packing.queries);
    return {number / per_sequence, per_sequence - 1 - number % per_sequence};
  }

  const Params& params_;
  int partition_, group_;
};

template <Config C, Variant V>
FOVEAL_INLINE auto partition_of(const Params& params, int partition, int group) {
  if constexpr (C.cutting == kBalanced) {
    static_assert(C.selects == 0);
    return BalancedPartition<C, V>(params, partition);
  } else {
    return FixedPartition<C, V>(params, partition, group);
  }
}

}  // namespace foveal::decode
