// Which keys a Selection leaves a query. All back ends share it.
//
// A key's rank is the number of selected keys before it. Lists are sorted, so the keys that causal, a window
// or a length leaves are a range of ranks, which a kernel can walk as it would contiguous keys.
#pragma once

#include "core/sequence.hpp"

namespace foveal {

// A sorted list has no repeats, and these fill the rest of it. The second is the last of a list that held a
// number out of range.
constexpr int kNoBlock = 0x7FFFFFFF, kBadList = kNoBlock - 1;

// Key j counts from the sequence's start, and is never negative.
struct KeyList {
  const int* blocks;
  int places;
  Divisor keys;
  int origin;  // the position of key 0

  FOVEAL_INLINE int block_of(int j) const { return keys.quotient(j + origin); }
  // The first place that holds `block` or a later one. Every list of a call takes the same steps.
  FOVEAL_INLINE int place_of(int block) const {
    int place = 0;
    for (int left = places + 1; left > 1; left -= left / 2) {
      if (blocks[place + left / 2 - 1] < block) place += left / 2;
    }
    return place;
  }
  FOVEAL_INLINE bool has(int j) const { return blocks[place_of(block_of(j))] == block_of(j); }

  // `place` is place_of(block_of(j)).
  FOVEAL_INLINE int rank(int j, int place) const {
    return place * keys.value + (blocks[place] == block_of(j) ? keys.remainder(j + origin) : 0);
  }
  FOVEAL_INLINE int rank(int j) const { return rank(j, place_of(block_of(j))); }
  FOVEAL_INLINE Range ranks(Range range) const {
    return range.empty() ? Range{0, 0} : Range{rank(range.begin), rank(range.end)};
  }
  // For a rank that some key has.
  FOVEAL_INLINE int block_at(int rank) const { return blocks[keys.quotient(rank)]; }
  FOVEAL_INLINE int key_at(int rank, int block) const {
    return block * keys.value + keys.remainder(rank) - origin;
  }
  FOVEAL_INLINE int key_at(int rank) const { return key_at(rank, block_at(rank)); }

  // Bit n stands for key j + n.
  FOVEAL_INLINE u32 word(int j) const {
    const int first = place_of(block_of(j));
    const int past = block_of(j + 31) + 1;
    u32 bits = 0;
    for (int n = 0; n <= keys.quotient(30 + keys.value); ++n) {
      const int begin = lesser(blocks[lesser(first + n, places)], past) * keys.value - origin - j;
      bits |= bits_below(lesser(begin, 32) + keys.value) & ~bits_below(begin);
    }
    return bits;
  }
};

// The lists of one query head of one sequence.
struct HeadLists {
  const Selection& selection;
  int batch, head;  // of the lists
  int first_query, first_key;

  template <Lengths L = Lengths::kAny>
  static FOVEAL_INLINE HeadLists of(const Problem& problem, const Sequence& sequence, int batch, int head) {
    const Selection& selection = problem.selection;
    const Offsets origin = origin_of<L>(problem, sequence, real_batch(problem, batch), head);
    return {selection, selection.batches > 1 ? origin.batch : 0,
            selection.heads > 1 ? selection.sharing.quotient(origin.head) : 0,
            selection.counts == Selection::kPositions ? origin.query
            : selection.counts == Selection::kRows    ? sequence.q_first
                                                      : 0,
            origin.key};
  }

  FOVEAL_INLINE int group_of(int i) const { return selection.rows.quotient(first_query + i); }
  // Query i, and the later ones of its group.
  FOVEAL_INLINE Range queries_from(int i) const {
    return {i, i - selection.rows.remainder(first_query + i) + selection.rows.value};
  }
  // A group past the last repeats it.
  FOVEAL_INLINE KeyList of_group(int group) const {
    const int groups = selection.groups;
    const i64 number = (i64{batch} * selection.heads + head) * groups + lesser(group, groups - 1);
    return {selection.sorted + number * (selection.places + 1), selection.places, selection.keys, first_key};
  }
  FOVEAL_INLINE KeyList operator[](int i) const { return of_group(group_of(i)); }
};

template <Lengths L = Lengths::kAny>
FOVEAL_INLINE KeyList list_of(const Problem& problem, const Sequence& sequence, int batch, int head, int i) {
  return HeadLists::of<L>(problem, sequence, batch, head)[i];
}

// One of the GivenLists.
struct GivenList {
  const GivenLists& all;
  i64 first;

  static FOVEAL_INLINE GivenList at(const GivenLists& all, int batch, int head, int group) {
    return {all, all.indices.offset({{batch}}, head) + group * all.indices.row_stride};
  }
  // `number` counts as in Selection::sorted.
  static FOVEAL_INLINE GivenList at(const GivenLists& all, const Selection& selection, int number) {
    const int heads = number / selection.groups;
    return at(all, heads / selection.heads, heads % selection.heads, number % selection.groups);
  }
  FOVEAL_INLINE i64 operator[](int place) const {
    return read_integer(all.indices, first + place * all.indices.column_stride);
  }
  FOVEAL_INLINE bool may_hold(i64 block) const { return block >= -1 && block < all.blocks; }
};

// The blocks that hold a key of the call. Sorting drops the others.
FOVEAL_INLINE int blocks_in_reach(const Problem& problem) {
  return ceil_div(problem.offsets.key + problem.seq_kv, problem.selection.keys.value);
}

// The first rule that a query's list breaks. Those of padding may hold anything.
FOVEAL_INLINE Fault fault_in_list(const Problem& problem, const GivenLists& all, const Sequence& sequence,
                                  int batch, int head, int i) {
  if (i >= sequence.q_len) return {};
  const Selection& selection = problem.selection;
  const HeadLists lists = HeadLists::of(problem, sequence, batch, head);
  const int group = lists.group_of(i);
  if (group >= selection.groups)
    return {FaultKind::kFewLists, {batch, i, selection.groups, selection.rows.value}, group};
  if (lists.of_group(group).blocks[selection.places] != kBadList) return {};
  const GivenList given = GivenList::at(all, lists.batch, lists.head, group);
  int place = 0;
  while (place + 1 < selection.places && given.may_hold(given[place])) ++place;
  return {FaultKind::kSelectedBlock,
          {selection.counts == Selection::kRows ? -1 : lists.batch, lists.head, group, place, all.blocks},
          given[place]};
}

// For the kernels of masks/lists.cuh.
struct ListParams {
  Problem problem;
  GivenLists lists;
  int words;   // of shared memory for each thread that sorts; odd, so that threads use different banks
  int staged;  // places of a sorted list that pass through shared memory, to be stored in whole lines
  View rows_at_fault, lse_at_fault;  // as in LookupParams
  int columns;
  int head_step;   // query heads in a run that surely share their lists
  int query_step;  // queries that a thread checks

  FOVEAL_INLINE constexpr int bytes_of_list(int threads) const {
    return 4 * (threads / 32 + threads * words + staged);
  }
};

constexpr int kSortingThreads = 256;
constexpr int kListCheckThreads = 128;

}  // namespace foveal
