// The kernels before and after a call with a Selection: one sorts the lists, and one reports bad ones.
#pragma once

#include "core/audit.cuh"
#include "masks/selection.hpp"
#include "work/search.cuh"

namespace foveal {

// A warp or a block has one list. It sets a bit in shared memory for each number, and writes the set bits out
// in order, which also drops repeats. If the bits are too many, it takes a window of them at a time.
template <int Threads>
FOVEAL_INLINE void sort_lists(const ListParams& params) {
  constexpr int kInFlight = Threads == 32 ? 2 : 8;
  const auto sync = []() FOVEAL_LAMBDA { Threads == 32 ? ptx::sync_warp() : ptx::sync_block(); };
  const auto any = [&](bool predicate) FOVEAL_LAMBDA {
    if constexpr (Threads == 32) sync();
    return Threads == 32 ? ptx::any(predicate) : ptx::any_in_block(predicate);
  };
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const Selection& selection = params.problem.selection;
  const int in_block = ptx::thread_index() / Threads;
  const int number = ptx::block_index() * (kSortingThreads / Threads) + in_block;
  if (number >= selection.lists()) return;
  const int thread = ptx::thread_index() % Threads;
  const int places = selection.places;
  const int reach = blocks_in_reach(params.problem);
  const int window = 32 * Threads * params.words;
  const GivenList given = GivenList::at(params.lists, selection, number);
  int* const sorted = selection.sorted + i64{number} * (places + 1);
  const u32 totals = ptx::shared_base() + in_block * params.bytes_of_list(Threads);  // of each warp
  const u32 bits = totals + 4 * (Threads / 32);
  const u32 own = bits + 4 * thread * params.words;
  const u32 staged = bits + 4 * Threads * params.words;

  int written = 0;
  bool bad = false;
  for (int base = 0, more = 1; more != 0; base += window) {
    for (int n = 0; n < params.words; ++n) ptx::store_shared<u32>(own + 4 * n, 0);
    sync();
    bool later = false;
    for (int first = thread; first < places; first += kInFlight * Threads) {
      i64 blocks[kInFlight];
      FOVEAL_UNROLL
      for (int n = 0; n < kInFlight; ++n)
        blocks[n] = first + n * Threads < places ? given[first + n * Threads] : -1;
      FOVEAL_UNROLL
      for (const i64 block : blocks) {
        bad |= !given.may_hold(block);
        if (block < base || block >= reach) continue;
        const int bit = static_cast<int>(block) - base;
        later |= bit >= window;
        if (bit < window) ptx::set_shared_bits(bits + bit / 32 * 4, 1U << bit % 32);
      }
    }
    more = int{any(later)};

    int count = 0;
    for (int n = 0; n < params.words; ++n) count += ptx::count_bits(ptx::load_shared<u32>(own + 4 * n));
    const int in_warp = running_sum(count);
    if (lane_index() == 31) ptx::store_shared(totals + 4 * (thread / 32), in_warp);
    sync();
    int place = written + in_warp - count;
    FOVEAL_UNROLL
    for (int warp = 0; warp < Threads / 32; ++warp) {
      const int total = ptx::load_shared<int>(totals + 4 * warp);
      place += warp < thread / 32 ? total : 0;
      written += total;
    }
    for (int n = 0; n < params.words; ++n) {
      for (u32 word = ptx::load_shared<u32>(own + 4 * n); word != 0; word &= word - 1, ++place) {
        const int block = base + 32 * (thread * params.words + n) + ptx::lowest_bit(word);
        place < params.staged ? ptx::store_shared(staged + 4 * place, block)
                              : ptx::store(sorted + place, block);
      }
    }
  }
  const int last = any(bad) ? kBadList : kNoBlock;
  for (int place = thread; place < lesser(written, params.staged); place += Threads)
    ptx::store(sorted + place, ptx::load_shared<int>(staged + 4 * place));
  for (int place = written + thread; place <= places; place += Threads)
    ptx::store(sorted + place, place == places ? last : kNoBlock);
}

// A thread has a run of queries and of heads, and makes the results NaN of those whose list is at fault.
FOVEAL_INLINE void check_lists(const ListParams& params) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const Problem& problem = params.problem;
  const int runs = problem.heads / params.head_step;
  const int head = ptx::block_index() % runs * params.head_step;
  const i64 slot = i64{ptx::block_index() / runs} * kListCheckThreads + ptx::thread_index();
  const int slots = ceil_div(problem.seq_q, params.query_step);
  const PackedTile at = problem.packed()
                            ? packed_tile(problem, false, params.query_step, static_cast<int>(slot))
                            : PackedTile{static_cast<int>(slot / slots), static_cast<int>(slot % slots)};
  const Sequence sequence = sequence_of(problem, real_batch(problem, at.batch));
  const bool exists = at.batch >= 0 && at.batch < problem.batch;
  const HeadLists lists = HeadLists::of(problem, sequence, real_batch(problem, at.batch), head);
  const int end = exists ? lesser((at.tile + 1) * params.query_step, sequence.q_len) : 0;
  Fault first_fault;
  FOVEAL_NO_UNROLL
  for (int i = at.tile * params.query_step, next = 0; i < end; i = next) {
    next = lesser(lists.queries_from(i).end, end);
    const Fault fault = fault_in_list(problem, params.lists, sequence, at.batch, head, i);
    if (!fault) continue;
    if (!first_fault) first_fault = fault;
    FOVEAL_NO_UNROLL
    for (int n = 0; n < 2; ++n) {
      View view = n == 0 ? params.rows_at_fault : params.lse_at_fault;
      if (!view) continue;
      view.data = static_cast<u8*>(view.data) +
                  view.offset(problem.batch_shape.split(at.batch), head) * size_of(view.type);
      fill_with_nan(view, params.head_step, {sequence.q_first + i, sequence.q_first + next},
                    n == 0 ? params.columns : 1);
    }
  }
  report_from_warp(problem.faults, first_fault);
}

}  // namespace foveal
