// Zeroing and rounding dQ's float32 sums within the backward kernel, by warps that would be idle.
//
// As passes of their own these take a sixth of the backward pass at 1k tokens. Here they run beside the
// products, on sums that stay in L2. One warp of each block zeroes tiles a little ahead of the schedule, and
// reports the items that its block has added. Others round the tiles of units whose items are all in; when
// the first block ends they stop, and `finish_dq` takes what is left.
//
// A warp only ever waits for a tile that a running warp has taken, so blocks need not all be resident.
#pragma once

#include "sm90/backward/dq_block.cuh"
#include "sm90/scaffold.cuh"
#include "work/query_pass.cuh"

namespace foveal::sm90 {

FOVEAL_INLINE int peek(const int* counter) { return ptx::uniform(ptx::peek(counter)); }

// Makes what the warp has written, or has seen written, visible with the count.
FOVEAL_INLINE void count_one(int* counter) {
  ptx::sync_warp();
  if (lane_index() == 0) ptx::add_release(counter, 1);
  ptx::sync_warp();
}

// The item at `index` in the schedule has added all that it will.
FOVEAL_INLINE void report_item(const BackwardParams& params, int index) {
  count_one(params.progress.summed + params.common.schedule.unit_of(index));
}

// The head and the slot of a tile, counted as in DqProgress. In a packed call it is still to be unpacked.
FOVEAL_INLINE WorkItem query_item(const BackwardParams& params, int tile) {
  const DqProgress& progress = params.progress;
  const int within = progress.unit_tiles.remainder(tile);
  WorkItem item = params.common.schedule.item_of(progress.unit_tiles.quotient(tile),
                                                 progress.head_tiles.remainder(within));
  item.head = item.head * progress.unit_heads + progress.head_tiles.quotient(within);
  return item;
}

template <BackwardConfig C>
class SumZeroer {
 public:
  FOVEAL_INLINE explicit SumZeroer(const BackwardParams& params) : params_(params) {}

  FOVEAL_INLINE void await_unit_of(int index) {
    const DqProgress& progress = params_.progress;
    const int unit = params_.common.schedule.unit_of(index);
    while (ptx::uniform(ptx::load_acquire(progress.zeroed + unit)) < progress.unit_tiles.value) {
      taken_ < (unit + 1) * progress.unit_tiles.value ? zero_next() : ptx::pause();
    }
  }

  // By a section, whose units all start together, and perhaps as far as the block's next item.
  FOVEAL_INLINE void run_ahead_of(int index) {
    const Schedule& schedule = params_.common.schedule;
    const i64 items = i64{index} + C.zeroes_ahead * ptx::block_count() + schedule.section_items.value;
    const i64 ahead = items * params_.progress.item_tiles;
    zero_until(static_cast<int>(lesser<i64>(ahead >> 16, tiles())));
  }

  // Units that have no keys are zeroed too.
  FOVEAL_INLINE void close() {
    zero_until(tiles());
    count_one(params_.progress.ending);
  }

 private:
  FOVEAL_INLINE int tiles() const {
    return params_.common.schedule.units * params_.progress.unit_tiles.value;
  }

  FOVEAL_INLINE void zero_until(int end) {
    while (taken_ < end) zero_next();
  }

  FOVEAL_INLINE void zero_next() {
    const int tile = take_ticket(params_.progress.tickets);
    taken_ = tile + 1;
    if (tile >= tiles()) return;
    const WorkItem item = query_item(params_, tile);
    const i64 number =
        (i64{item.batch} * params_.common.problem.heads + item.head) * params_.tiles.per_unit + item.slot;
    auto* const sums = reinterpret_cast<Floats4*>(params_.tiles.dq_sums + number * C.dq_tile_floats());
    FOVEAL_NO_UNROLL
    for (int n = lane_index(); n < C.dq_tile_floats() / 4; n += 128) {
      FOVEAL_UNROLL
      for (int run = 0; run < 128; run += 32) ptx::store(sums + n + run, Floats4{});
    }
    count_one(params_.progress.zeroed + params_.progress.unit_tiles.quotient(tile));
  }

  const BackwardParams& params_;
  int taken_ = 0;  // at least this many tiles are, by some block
};

// False if the kernel ends first.
FOVEAL_INLINE bool await_sums(const BackwardParams& params, int unit) {
  const DqProgress& progress = params.progress;
  while (peek(progress.summed + unit) < params.common.schedule.tiles) {
    if (peek(progress.ending) != 0) return false;
    ptx::pause();
  }
  ptx::load_acquire(progress.summed + unit);
  return true;
}

// By warp number `warp` of the block's `warps`.
template <BackwardConfig C, Variant V>
FOVEAL_INLINE void finish_summed_tiles(const BackwardParams& params, int warp, int warps) {
  using Dq = DqBlock<C, ElementOf<V.element>>;
  constexpr int kStep = C.warpgroups.producer_registers >= 40 ? 32 : 16;
  const Problem& problem = params.common.problem;
  const DqProgress& progress = params.progress;
  for (int next = warp * ptx::block_count() + ptx::block_index();; next += warps * ptx::block_count()) {
    const int unit = progress.unit_tiles.quotient(next);
    if (unit >= params.common.schedule.units || !await_sums(params, unit)) return;
    // No item has waited for the zeros of a unit that has no keys.
    if (V.ragged && ptx::any(ptx::load_acquire(progress.zeroed + unit) < progress.unit_tiles.value)) continue;
    WorkItem item = query_item(params, next);
    if (V.ragged && problem.packed()) item.unpack(problem, false, C.tile_q);
    const QueryTile<C.tile_q, V> tile(problem, params.tiles, item);
    if (ptx::any(tile.rows <= 0)) continue;
    const auto dq = Dq::Rows::of(tile, params.gradients.q, params.common.factors.scale);
    FOVEAL_NO_UNROLL
    for (int part = 0; part < 4 * C.dq_blocks(); ++part) {
      if (!Dq::holds_columns(part / 4, part % 4)) continue;
      const int ending = ptx::peek(progress.ending);
      Dq::template finish<kStep>(Dq::sums_of(params.tiles, tile.number, part / 4, part % 4), dq, part / 4,
                                 part % 4);
      if (ptx::any(ending != 0)) return;
    }
    if (lane_index() == 0) ptx::store(progress.finished + tile.number, 1);
  }
}

}  // namespace foveal::sm90
