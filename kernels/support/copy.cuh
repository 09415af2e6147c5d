// Copies between any two strided layouts and float types.
#pragma once

#include "core/element.cuh"
#include "ptx/thread.cuh"
#include "support/params.hpp"

namespace foveal {

// Turn: the source is closest packed along axis 1, so the tile is turned in shared memory.
template <class From, class To, bool Turn>
FOVEAL_INLINE void copy(const CopyParams& params) {
  constexpr int kRounds = (1 << kCopyTileBits) / kSupportThreads;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const From* from = static_cast<const From*>(params.from);
  To* to = static_cast<To*>(params.to);
  int left[2];  // elements from the tile's corner to the end
  int rest = ptx::block_index();
  FOVEAL_UNROLL
  for (int n = 0; n < kCopyAxes; ++n) {
    const i64 at = static_cast<i64>(params.blocks[n].remainder(rest)) << (n < 2 ? params.tile_bits[n] : 0);
    rest = params.blocks[n].quotient(rest);
    from += at * params.axis[n].from;
    to += at * params.axis[n].to;
    if (n < 2) left[n] = static_cast<int>(lesser<i64>(params.axis[n].extent - at, 1 << params.tile_bits[n]));
  }

  // Calls `use(round, along axis 0, along axis 1)` for the thread's elements. Threads run along axis `first`.
  const auto for_each = [&](int first, auto use) FOVEAL_LAMBDA {
    FOVEAL_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int element = round * kSupportThreads + ptx::thread_index();
      const int low = element & ((1 << params.tile_bits[first]) - 1);
      const int high = element >> params.tile_bits[first];
      const int column = first == 0 ? low : high;
      const int row = first == 0 ? high : low;
      if (column < left[0] && row < left[1]) use(round, column, row);
    }
  };
  const auto cell = [&](int column, int row) {
    return ptx::shared_base() + 4 * ((row << params.tile_bits[0]) + row + column);
  };
  From values[kRounds] = {};
  for_each(int{Turn}, [&](int round, int column, int row) FOVEAL_LAMBDA {
    if (params.from != nullptr)
      values[round] = ptx::load(from + column * params.axis[0].from + row * params.axis[1].from);
  });
  if constexpr (Turn) {
    for_each(1, [&](int round, int column, int row)
                    FOVEAL_LAMBDA { ptx::store_shared(cell(column, row), to_float(values[round])); });
    ptx::sync_block();
  }
  for_each(0, [&](int round, int column, int row) FOVEAL_LAMBDA {
    const float value = Turn ? ptx::load_shared<float>(cell(column, row)) : to_float(values[round]);
    ptx::store(to + column * params.axis[0].to + row * params.axis[1].to, from_float<To>(value));
  });
}

}  // namespace foveal
