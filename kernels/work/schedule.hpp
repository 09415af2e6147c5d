// The order in which persistent blocks take their work: one item at a time. An item is a tile of one head's
// queries with the keys that it sees, or a tile of keys with its queries.
#pragma once

#include "core/sequence.hpp"

namespace foveal {

struct WorkItem {
  int batch, head;
  int tile;  // within the sequence
  int slot;  // the same, or its slot in a packed call

  // Finds the sequence that the slot belongs to.
  FOVEAL_INLINE void unpack(const Problem& problem, bool of_keys, int size) {
    const PackedTile found = packed_tile(problem, of_keys, size, slot);
    batch = found.batch;
    tile = found.tile;
  }
};

// How long a kernel may run beside the one before it.
enum class Overlap : u8 {
  kNone,       // it needs that kernel's results from the start
  kFirstItem,  // that kernel zeroes the counter, or makes an order
  kWhole       // it needs none of them
};

// A unit is one head of one sequence, or of all sequences if they are packed. Units come in sections that
// share L2; within a section the longest items come first, so that the last ones to finish are short.
struct Schedule {
  int items = 0;  // the last section is padded
  int units = 0;
  Divisor section_units, section_items;
  Divisor inner;             // the extent of the axis along which units advance first
  bool batch_first = false;  // that axis is the batch: its members share a bias
  bool last_tile_first = false;
  int tiles = 0;           // of a unit; slots, in a packed call
  int* counter = nullptr;  // zeroed; with none, blocks take items in turn
  // From that place on, blocks take the items that `order` lists. See work/order.cuh.
  int first_ordered = kUnbounded;
  const int* order = nullptr;
  Overlap overlap = Overlap::kNone;
  bool lets_next_start = false;  // as soon as it has no more to wait for

  // False if `index` is padding. A tile has `tile` queries, or as many keys.
  template <bool Ragged, bool OfKeys = false>
  FOVEAL_INLINE bool find(int index, const Problem& problem, int tile, WorkItem& item) const {
    const int unit = unit_of(index);
    const int rank = section_units.quotient(section_items.remainder(index));
    item = item_of(unit, last_tile_first ? tiles - 1 - rank : rank);
    if (Ragged && problem.packed()) item.unpack(problem, OfKeys, tile);
    return unit < units;
  }

  FOVEAL_INLINE int unit_of(int index) const {
    return section_items.quotient(index) * section_units.value +
           section_units.remainder(section_items.remainder(index));
  }
  // Still to be unpacked, in a packed call.
  FOVEAL_INLINE WorkItem item_of(int unit, int slot) const {
    return {batch_first ? inner.remainder(unit) : inner.quotient(unit),
            batch_first ? inner.quotient(unit) : inner.remainder(unit), slot, slot};
  }
};

}  // namespace foveal
