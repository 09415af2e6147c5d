// The launches that find which tiles a call's masks leave visible.
#pragma once

#include "plan/plan.hpp"
#include "work/tile_map.hpp"

namespace foveal::plan {

// How the kernel that classifies a function's tiles fits among a pass's others.
struct MapChores {
  bool runs_beside = false;  // its inputs were ready before the last launch started
  int* counter = nullptr;    // of the next kernel's schedule, which it zeroes
};

// Whether the call has a mask tensor, a mask function or a selection.
bool needs_tile_map(const Call& call);
// Of a call that does: whether one map, of any height, serves all heads.
bool shares_tile_map(const Call& call);
// Whether its mask function looks something up for the query and for the key, as one for documents does.
bool compares_labels(const Call& call);

// Appends at most three launches; none if a foveal.Mask has kept the map. The kernel that reads the map may
// overlap them, if it waits before it reads.
// Tiles start at multiples of their size, a multiple of 16 up to 256, from each sequence's first row. A tile
// that crosses a sequence's end is judged by the part inside. Bits of tiles, and rows, that lie wholly
// outside a sequence may hold anything. In a packed call a row's number is its slot at the row's tile size.
TileMap add_tile_map(Plan& plan, const Call& call, const DeviceFacts& device, int tile_q, int tile_kv,
                     bool rows_are_keys, MapChores* chores = nullptr);

}  // namespace foveal::plan
