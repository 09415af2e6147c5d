// Classifies tiles by a Selection's lists.
//
// A block takes 32 tiles of queries by 32 tiles of keys at a time. A thread has one of the first and a run of
// the second, and leaps from one tile that a list touches to the next.
#pragma once

#include "masks/place.cuh"
#include "masks/selection.hpp"
#include "ptx/math.cuh"
#include "ptx/memory.cuh"

namespace foveal {

// A bit for each of up to 32 tiles of keys.
struct alignas(8) SelectedTiles {
  u32 some = 0;   // a list has one of its keys
  u32 lacks = 0;  // a list lacks one

  FOVEAL_INLINE u32 partial() const { return some & lacks; }

  // The tiles have `size` keys each, and together are `keys`. Those that are `left` are still in doubt.
  FOVEAL_INLINE void include(const KeyList& list, Range keys, int size, u32 left) {
    const int last_block = list.block_of(keys.end - 1);
    FOVEAL_NO_UNROLL
    while (left != 0) {
      const int from = keys.begin + ptx::lowest_bit(left) * size;
      const int place = list.place_of(list.block_of(from));
      const int block = list.blocks[place];
      const int tile = block > last_block ? 32 : (greater(list.key_at(0, block), from) - keys.begin) / size;
      lacks |= left & bits_below(tile);
      if (tile == 32) return;
      const int first = keys.begin + tile * size;
      const Range blocks{list.block_of(first), lesser(list.block_of(first + size - 1), last_block) + 1};
      some |= 1U << tile;
      if (list.blocks[lesser(place + blocks.end - blocks.begin - 1, list.places)] != blocks.end - 1)
        lacks |= 1U << tile;
      left &= ~bits_below(tile + 1);
    }
  }
};

// Bit r of lane c becomes bit c of lane r.
FOVEAL_INLINE u32 transposed_bits(u32 word) {
  u32 own = 0;
  FOVEAL_UNROLL
  for (int bit = 0; bit < 32; ++bit) {
    const u32 column = ptx::ballot((word >> bit & 1) != 0);
    if (ptx::thread_index() == bit) own = column;
  }
  return own;
}

// `Narrows`: the map holds what the mask tensor and the mask function leave.
template <bool Narrows>
FOVEAL_INLINE void classify_selected_tiles(const TileMapParams& params) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const Problem& problem = params.problem;
  const MapPlace place = place_of_block(params, kRowsPerBlock);
  if (place.step_length == 0) return;
  const Sequence sequence = sequence_of(problem, place.batch);
  const HeadLists lists = HeadLists::of(problem, sequence, place.batch, place.head);
  const bool turned = params.rows_are_keys;
  const int tile_q = turned ? params.step_tile : params.row_tile;
  const int tile_kv = turned ? params.row_tile : params.step_tile;
  const int thread = ptx::thread_index();
  const int run = 32 / params.warps_per_tile;  // tiles of keys
  const int row = thread * run / 32;
  const int column = thread * run % 32;
  const auto found = [](int of_row)
                         FOVEAL_LAMBDA -> u32 { return ptx::shared_base() + of_row * sizeof(SelectedTiles); };

  const int words = ceil_div(place.step_length, 32 * params.step_tile);
  for (int word = place.share; word < words; word += params.spread) {
    if (thread < 32) ptx::store_shared(found(thread), SelectedTiles{});
    ptx::sync_block();
    const Range queries = tile_range((turned ? 32 * word : place.first_row) + row, tile_q, sequence.q_rows);
    const int first_key = ((turned ? place.first_row : 32 * word) + column) * tile_kv;
    const Range keys{first_key, lesser(first_key + run * tile_kv, sequence.kv_rows)};
    SelectedTiles tiles;
    if (!queries.empty() && !keys.empty()) {
      const u32 all = bits_below(ceil_div(keys.end - keys.begin, tile_kv));
      const int last = lists.group_of(queries.end - 1);
      for (int group = lists.group_of(queries.begin); group <= last && tiles.partial() != all; ++group)
        tiles.include(lists.of_group(group), keys, tile_kv, all & ~tiles.partial());
      ptx::set_shared_bits(found(row), tiles.some << column);
      ptx::set_shared_bits(found(row) + 4, tiles.lacks << column);
    }
    ptx::sync_block();
    if (thread >= 32) continue;

    tiles = ptx::load_shared<SelectedTiles>(found(thread));
    if (turned) tiles = {transposed_bits(tiles.some), transposed_bits(tiles.lacks)};
    if ((place.first_row + thread) * params.row_tile >= place.row_axis_length) continue;
    TileBits* const own = place.words + thread * params.map.words.row_stride + word;
    const TileBits before = Narrows ? ptx::load(own) : TileBits{~0U, 0};
    const u32 visible = before.visible & tiles.some;
    ptx::store(own, {visible, visible & (before.partial | tiles.lacks)});
  }
}

}  // namespace foveal
