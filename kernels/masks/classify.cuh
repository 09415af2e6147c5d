// Classifies tiles by a mask function, without evaluating it on any score.
//
// A block takes 32 rows by 32 tiles at a time. First it evaluates all that depends on the query alone or the
// key alone, such as document[i], at every position, and keeps each tile's least and greatest value in shared
// memory. Then each thread bounds the rest of the function over one tile, and each warp votes one word.
#pragma once

#include "masks/generated.cuh"
#include "masks/intervals.hpp"
#include "masks/place.cuh"

namespace foveal {

// Threads that share the positions of one tile.
constexpr int kSideLanes = kClassifyThreads / (2 * 32);

// The least and greatest of some values.
template <class T>
struct Extent {
  using Held = decltype(+T{});  // a bool as an int

  Held low{}, high{};
  bool empty = true;

  // A NaN reaches both ends.
  FOVEAL_INLINE void include(Held value) {
    low = empty ? value : op::min(low, value);
    high = empty ? value : op::max(high, value);
    empty = false;
  }
};

// One tile's intervals in shared memory, which holds [value, tile].
struct Summary {
  static constexpr int kBytesPerValue = 32 * sizeof(Interval);

  u32 address;

  FOVEAL_INLINE Interval operator[](int value) const {
    return ptx::load_shared<Interval>(address + value * kBytesPerValue);
  }
};

// The queries or the keys of one tile, as kSideLanes neighbouring threads walk them.
struct Side {
  int first, last;  // with their offset; a tile past the end repeats the last position
  int tile;
  Summary summary;

  template <class Body>
  FOVEAL_INLINE void each(Body body) const {
    constexpr int kInFlight = 4;
    const int own = first + ptx::thread_index() % kSideLanes;
    for (int done = 0; done < tile; done += kInFlight * kSideLanes) {
      FOVEAL_UNROLL
      for (int n = 0; n < kInFlight; ++n) body(lesser(own + done + n * kSideLanes, last));
    }
  }

  template <class T>
  FOVEAL_INLINE void store(int value, Extent<T> extent) const {
    FOVEAL_UNROLL
    for (int lanes = kSideLanes / 2; lanes > 0; lanes /= 2) {
      extent.low = op::min(extent.low, ptx::shuffle_xor(extent.low, lanes));
      extent.high = op::max(extent.high, ptx::shuffle_xor(extent.high, lanes));
    }
    if (ptx::thread_index() % kSideLanes != 0) return;
    ptx::store_shared(summary.address + value * Summary::kBytesPerValue,
                      interval::between(extent.low, extent.high));
  }
};

template <class Tiles>
FOVEAL_INLINE void classify_tiles(const TileMapParams& params) {
  ptx::let_next_kernel_start();
  if (!params.runs_beside) ptx::wait_for_previous_kernel();
  if (params.counter != nullptr && ptx::block_index() == 0 && ptx::thread_index() == 0)
    ptx::store(params.counter, 0);
  const MapPlace place = place_of_block(params, kRowsPerBlock);
  const Offsets& offsets = place.origin;
  const int b = offsets.batch;
  const int h = offsets.head;
  const int thread = ptx::thread_index();
  const auto summary_of = [&](bool keys, int tile) {
    const u32 first = ptx::shared_base() + (keys ? Tiles::kQueryValues * Summary::kBytesPerValue : 0);
    return Summary{first + tile * static_cast<u32>(sizeof(Interval))};
  };

  // Half of the block summarises the rows, once, and half the tiles of each word.
  const bool on_rows = thread < kClassifyThreads / 2;
  const bool on_keys = on_rows == params.rows_are_keys;
  const int own_tile = thread / kSideLanes % 32;
  const int row = thread / 32;
  const int lane = thread % 32;
  const bool owns_row = (place.first_row + row) * params.row_tile < place.row_axis_length &&
                        (row == 0 || params.map.words.row_stride != 0);

  const int words = ceil_div(place.step_length, 32 * params.step_tile);
  for (int word = place.share; word < words; word += params.spread) {
    if (!on_rows || word == place.share) {
      const int tile = on_rows ? params.row_tile : params.step_tile;
      const Range range = tile_range((on_rows ? place.first_row : 32 * word) + own_tile, tile,
                                     on_rows ? place.row_axis_length : place.step_length);
      const int offset = on_keys ? offsets.key : offsets.query;
      const Side side{range.begin + offset, range.end - 1 + offset, tile, summary_of(on_keys, own_tile)};
      if (on_keys) {
        Tiles::summarise_keys(params.arguments, b, h, side);
      } else {
        Tiles::summarise_queries(params.arguments, b, h, side);
      }
    }
    ptx::sync_block();
    if (owns_row) {
      const Interval result =
          Tiles::bound(params.arguments, b, h, summary_of(false, params.rows_are_keys ? lane : row),
                       summary_of(true, params.rows_are_keys ? row : lane));
      const bool visible = result.high != 0 && (32 * word + lane) * params.step_tile < place.step_length;
      const TileBits bits{ptx::ballot(visible), ptx::ballot(visible && result.low == 0)};
      if (lane == 0) ptx::store(place.words + row * params.map.words.row_stride + word, bits);
    }
    ptx::sync_block();
  }
  // The next kernel waits for this one alone.
  if (params.runs_beside && ptx::block_index() == 0) ptx::wait_for_previous_kernel();
}

}  // namespace foveal
