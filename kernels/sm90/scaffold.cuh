// The frame of every Hopper kernel.
//
// A block is persistent. Its first warpgroup is the producer, which finds work items and starts the copies,
// and gives most of its registers to the others, the consumers. They share a `Block`, which holds the buffers
// and their barriers, derives from BlockFrame, and has:
//
//   initialise()    for its barriers, by one thread
//   produce(warp)   by each warp of the producer
#pragma once

#include "core/audit.cuh"
#include "formula/keep_bits.cuh"
#include "formula/scores.cuh"
#include "sm90/product.cuh"
#include "sm90/tile.cuh"
#include "work/walk.cuh"

namespace foveal::sm90 {

template <class Params, int Maps = 4>
struct BlockFrame {
  static constexpr int kMaps = Maps;      // how many of the inputs it reads by the copy engine
  static constexpr bool kAudits = false;  // it checks the lengths, as the kernel that writes the output does

  const Params& params;
  const CommonParams& common = params.common;
  const Problem& problem = common.problem;
  const u32 base = ptx::shared_base();
};

// The first consumer is a `First`, and the rest are `Others`. Each is told its warp, among those of its kind.
template <Warpgroups T, Variant V, class Block, class First, class Others = First, class Params>
FOVEAL_INLINE void run_block(const Params& params) {
  Block block{{params}};
  // All this runs beside the end of the kernel before.
  if (ptx::thread_index() == 0) {
    block.initialise();
    ptx::fence_mbarrier_init();
  }
  FOVEAL_UNROLL
  for (int input = 0; input < Block::kMaps && ptx::thread_index() == 32; ++input)
    ptx::prefetch_map(params.common.maps[input]);
  ptx::sync_block();
  const Schedule& schedule = params.common.schedule;
  if (schedule.overlap == Overlap::kNone) ptx::wait_for_previous_kernel();
  if (schedule.lets_next_start && schedule.overlap != Overlap::kFirstItem) ptx::let_next_kernel_start();
  const int warp = ptx::uniform(ptx::thread_index() / 32);
  if constexpr (requires { block.has_work(); }) {
    if (!block.has_work()) return;
  }
  if (warp < 4) {
    ptx::shrink_registers<T.producer_registers>();
    block.produce(warp);
    // The next kernel waits for this one alone. The other blocks make room for those that have yet to start.
    if (schedule.overlap == Overlap::kWhole && ptx::block_index() + 1 == ptx::block_count())
      ptx::wait_for_previous_kernel();
    return;
  }
  ptx::grow_registers<T.consumer_registers()>();
  // While the first tiles are on their way.
  if (Block::kAudits && warp == 4 * T.consumers)
    audit_lengths<V.lengths(), true, V.max_scores>(params.common.problem);
  if constexpr (ptx::kNeedsLoopAroundRoles && !kSame<First, Others>) {
    FOVEAL_NO_UNROLL
    for (u32 round = 0, rounds = 1; ptx::pin(rounds), round < rounds; ++round)
      warp < 8 ? First(block, warp - 4).run() : Others(block, warp - 8).run();
  } else if (kSame<First, Others> || warp < 8) {
    First(block, warp - 4).run();
  } else {
    Others(block, warp - 8).run();
  }
}

FOVEAL_INLINE int take_ticket(int* counter) {
  int taken = 0;
  if (lane_index() == 0) taken = ptx::atomic_add(counter, 1);
  return ptx::uniform(taken);
}

// The item that this block's producer warp takes after `index`.
FOVEAL_INLINE int next_item(const Schedule& schedule, int index) {
  return ptx::block_count() + (schedule.counter == nullptr ? index : take_ticket(schedule.counter));
}

// By the producer warp: calls `take(index)` for the block's part of `items`, and then says that no work is
// left. `AllCounted`: even its first item comes from the counter. So it does where the block may start late.
template <bool AllCounted = false, class Work, class Take>
FOVEAL_INLINE void take_items(WorkQueue<Work>& works, const Schedule& schedule, int items, Take take) {
  const bool all_counted = AllCounted || (schedule.overlap == Overlap::kWhole && schedule.counter != nullptr);
  for (int place = all_counted ? -1 : ptx::block_index(); place < items;) {
    const int behind = place - schedule.first_ordered;
    if (place >= 0) take(ptx::uniform(behind < 0 ? place : ptx::load(schedule.order + behind)));
    if (schedule.overlap == Overlap::kFirstItem) {
      ptx::wait_for_previous_kernel();
      if (schedule.lets_next_start) ptx::let_next_kernel_start();
    }
    place = next_item(schedule, place) - (all_counted ? ptx::block_count() : 0);
  }
  works.publish({});
}

// The work item of a kernel that keeps a tile of queries and walks the keys.
template <Variant V>
struct alignas(16) QueryWork {
  bool faulty;  // it comes first, so that a source of keys can set it after the work is published
  bool live, renews_bias;
  int first_query;
  int batch, head;
  Walk<V.mapped> walk;  // never empty while `live`
  union {               // a call with a cache has no dropout
    Words2 stream;
    Floats2 scales;  // of K and V in float8
  };
  Sequence sequence;
  int last_head;  // of those that are packed from `head` on
  int slot;       // for a partial result, or -1

  // It is not `live` if the tile lies past the sequence's end.
  static FOVEAL_INLINE QueryWork of(const Problem& problem, const WorkItem& item, int tile_q) {
    QueryWork work{.first_query = item.tile * tile_q,
                   .batch = item.batch,
                   .head = item.head,
                   .sequence = sequence_of<V.lengths()>(problem, item.batch)};
    work.live = work.first_query < work.sequence.q_rows;
    return work;
  }
  template <bool Audits>
  FOVEAL_INLINE void find_keys(const CommonParams& common, int map_row, int tile_q, int tile_kv) {
    const Problem& problem = common.problem;
    walk = walk_of_queries<V.mapped>(sequence, {first_query, first_query + tile_q}, tile_kv,
                                     common.tile_map.row(batch_index<V>(problem, batch), head, map_row));
    if constexpr (V.dropout) stream = stream_of(problem, batch, head);
    faulty = Audits && fault_of<V.lengths()>(problem, batch, sequence);
  }

  // Of a head's queries, and of the keys that they share, from the sequence's start.
  FOVEAL_INLINE Corner queries(const CommonParams& common, Input input, int of_head, int query) const {
    return corner(common, input, batch_index<V>(common.problem, batch), of_head, sequence.q_first + query);
  }
  FOVEAL_INLINE Corner keys(const CommonParams& common, Input input, int key) const {
    return corner(common, input, batch_index<V>(common.problem, batch), common.problem.group.quotient(head),
                  sequence.kv_first + key);
  }
};

}  // namespace foveal::sm90
