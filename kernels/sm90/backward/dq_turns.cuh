// Makes the tiles of keys add to dQ's float32 sums in rising order, for a deterministic call.
//
// Each tile of queries has a count of the tiles of keys that have added to it. One spare warp lets its
// block's consumers add once the count has reached their tile, and another raises it when they have. Either
// takes most of a step.
//
// An item waits only for earlier items of the schedule. Blocks take even their first from the counter, so
// those are all with blocks that run. Items walk their queries from the last, where under a causal mask they
// all start together.
#pragma once

#include "sm90/backward/dq_sums.cuh"

namespace foveal::sm90 {

// A stage is full when both warps let the consumers add, and empty when those have added.
using DqTurns = Pipeline<2>;

// Calls `use(count, place)` for each step of the block. `place` tiles of keys come before its own.
template <BackwardConfig C, class Works, class Use>
FOVEAL_INLINE void for_each_turn(const BackwardParams& params, Works& works, Use use) {
  works.for_each([&](const auto& opened) FOVEAL_LAMBDA {
    for (auto walk = opened.walk.uniform(); !walk.done(); walk.next()) {
      const auto work = works.read();  // afresh, which keeps it out of the registers
      const Range keys = work.sequence.keys_of_any({walk.tile * C.tile_q, (walk.tile + 1) * C.tile_q});
      use(params.dq_turns + work.first_tile + walk.tile,
          work.first_key / C.tile_kv() - keys.begin / C.tile_kv());
    }
  });
}

template <BackwardConfig C, class Works>
FOVEAL_INLINE void await_turns(const BackwardParams& params, Works& works, DqTurns turns) {
  for_each_turn<C>(params, works, [&](const int* count, int place) FOVEAL_LAMBDA {
    while (ptx::uniform(ptx::load_acquire(count)) < place) ptx::pause();
    turns.wait_empty();
    turns.fill();
    turns.advance();
  });
}

template <BackwardConfig C, class Works>
FOVEAL_INLINE void pass_turns(const BackwardParams& params, Works& works, DqTurns turns) {
  const auto free_stage = [&]() FOVEAL_LAMBDA {
    turns.wait_empty();
    turns.fill();
    turns.advance();
  };
  free_stage();
  free_stage();
  for_each_turn<C>(params, works, [&](int* count, int /*place*/) FOVEAL_LAMBDA {
    free_stage();
    count_one(count);
  });
}

}  // namespace foveal::sm90
