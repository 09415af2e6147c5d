// Puts the last items of a schedule in falling order of length, so that all blocks end together. It also
// zeroes the schedule's counter.
//
// A schedule keeps together the items that share L2, and so may start a long item just before its end. Only
// as many are reordered as keep the other blocks busy for the time of the longest.
//
// Every block measures all the items, one in each thread. Each of its warps then finds the places of a few.
// The attention kernel starts beside it, on the items that come first in any case.
#pragma once

#include "work/order.hpp"
#include "work/search.cuh"
#include "work/walk.cuh"

namespace foveal {

// What a tile costs, what evaluating a mask on it adds, and what an item's start and end do.
constexpr int kTileCost = 4, kMaskCost = 3, kItemCost = 4;

template <Lengths L, bool Mapped>
FOVEAL_INLINE int length_of_item(const OrderParams& params, int index) {
  const Problem& problem = params.problem;
  const auto [tile_q, tile_kv, of_keys, heads] = params.shape;
  const int own = of_keys ? tile_kv : tile_q;
  WorkItem item{};
  if (!params.schedule.find<false>(index, problem, own, item)) return 0;
  if (L != Lengths::kFixed && problem.packed()) item.unpack(problem, of_keys, own);
  const Sequence sequence = sequence_of<L>(problem, item.batch);
  const Range rows{item.tile * own, (item.tile + 1) * own};
  if (rows.begin >= (of_keys ? sequence.kv_rows : sequence.q_rows)) return 0;
  const auto walk = Walk<false>::over(of_keys ? sequence.queries_of_any(rows) : sequence.keys_of_any(rows),
                                      of_keys ? tile_q : tile_kv, nullptr);
  if constexpr (!Mapped) return kItemCost + kTileCost * (walk.end - walk.tile);
  const TileBits* const row = params.tile_map.row(problem.batch_shape.split(real_batch(problem, item.batch)),
                                                  item.head * heads, item.slot);
  int length = kItemCost;
  for (int first = walk.tile / 32 * 32; first < walk.end; first += 32) {
    const u32 wanted = bits_below(walk.end - first) & ~bits_below(walk.tile - first);
    const TileBits bits = ptx::load(row + first / 32);
    length += kTileCost * ptx::count_bits(bits.visible & wanted) +
              kMaskCost * ptx::count_bits(bits.partial & wanted);
  }
  return length;
}

FOVEAL_INLINE int warp_max(int value) {
  FOVEAL_UNROLL
  for (int distance = 1; distance < 32; distance *= 2)
    value = greater(value, ptx::shuffle_xor(value, distance));
  return value;
}

template <Lengths L, bool Mapped>
FOVEAL_INLINE void order_items(const OrderParams& params) {
  constexpr int kLongest = 1 << 20;  // so that the sums fit
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const Schedule& schedule = params.schedule;
  const int count = schedule.items - schedule.first_ordered;
  const int thread = ptx::thread_index();
  const int warp = thread / 32;
  const int lane = lane_index();
  const u32 keys = ptx::shared_base();
  const u32 sums = keys + 4 * kOrderThreads;
  const u32 maxima = sums + 4 * 32;
  if (thread == 0 && ptx::block_index() == 0) ptx::store(schedule.counter, 0);

  const int length =
      thread < count ? lesser(length_of_item<L, Mapped>(params, schedule.first_ordered + thread), kLongest)
                     : 0;
  const int so_far = running_sum(length);
  const int warp_longest = warp_max(length);
  if (lane == 31) {
    ptx::store_shared(sums + 4 * warp, so_far);
    ptx::store_shared(maxima + 4 * warp, warp_longest);
  }
  ptx::sync_block();
  const int from_warp = running_sum(lane >= warp ? ptx::load_shared<int>(sums + 4 * lane) : 0);
  const int behind = ptx::shuffle(from_warp, 31) - so_far;
  const int longest = warp_max(ptx::load_shared<int>(maxima + 4 * lane));
  const bool stays = behind >= i64{longest} * params.spread;
  ptx::store_shared(keys + 4 * thread, stays ? kLongest + 1 : length);
  ptx::sync_block();

  FOVEAL_NO_UNROLL
  for (int item = 32 * ptx::block_index() + warp; item < count; item += 32 * ptx::block_count()) {
    const int key = ptx::load_shared<int>(keys + 4 * item);
    int ahead = 0;
    for (int other = lane; other < count; other += 32)
      ahead += int{ptx::load_shared<int>(keys + 4 * other) + int{other < item} > key};
    ahead = running_sum(ahead);
    if (lane == 31) ptx::store(params.order + ahead, schedule.first_ordered + item);
  }
}

// For a schedule that keeps its order. Unlike a memset, this too can run beside the attention kernel.
FOVEAL_INLINE void zero_counter(const CounterParams& params) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (ptx::thread_index() == 0) ptx::store(params.counter, 0);
}

}  // namespace foveal
