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

  struct Place {
    int column, row;  // along axes 0 and 1
  };
  // Calls `use(round, own, step, inside)` for the thread's elements, each of which lies at own + step.
  // Threads run along axis `first`.
  const auto for_each = [&](int first, auto use) FOVEAL_LAMBDA {
    const auto place = [&](int element) FOVEAL_LAMBDA {
      const int low = element & ((1 << params.tile_bits[first]) - 1);
      const int high = element >> params.tile_bits[first];
      return first == 0 ? Place{low, high} : Place{high, low};
    };
    const Place own = place(ptx::thread_index());
    FOVEAL_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const Place step = place(round * kSupportThreads);
      use(round, own, step, step.column < left[0] - own.column && step.row < left[1] - own.row);
    }
  };
  const auto source = [&](Place at) {
    return at.column * params.axis[0].from + at.row * params.axis[1].from;
  };
  const auto target = [&](Place at) { return at.column * params.axis[0].to + at.row * params.axis[1].to; };
  const auto cell = [&](Place at) { return 4 * ((at.row << params.tile_bits[0]) + at.row + at.column); };

  From values[kRounds] = {};
  for_each(int{Turn}, [&](int round, Place own, Place step, bool inside) FOVEAL_LAMBDA {
    if (inside && params.from != nullptr) values[round] = ptx::load(from + source(own) + source(step));
  });
  if constexpr (Turn) {
    for_each(1, [&](int round, Place own, Place step, bool /*inside*/) FOVEAL_LAMBDA {
      ptx::store_shared(ptx::shared_base() + cell(own) + cell(step), to_float(values[round]));
    });
    ptx::sync_block();
  }
  for_each(0, [&](int round, Place own, Place step, bool inside) FOVEAL_LAMBDA {
    const float value =
        Turn ? ptx::load_shared<float>(ptx::shared_base() + cell(own) + cell(step)) : to_float(values[round]);
    if (inside) ptx::store(to + target(own) + target(step), from_float<To>(value));
  });
}

}  // namespace foveal
