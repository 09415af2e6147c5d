// The launches around a call with selected keys, and the choice between its two ways: a tile map, or
// gathering.
#pragma once

#include "plan/plan.hpp"

namespace foveal::plan {

// Sorts the lists into the workspace. It comes before every other launch, and completes the call's selection.
void add_sorted_lists(Plan& plan, Call& call, const DeviceFacts& device);
// Reports the lists at fault. It comes last, since it makes their queries' results NaN.
void add_list_check(Plan& plan, const Call& call);

// The most rows that have one list, and one head of K and V. A tile's heads and queries must divide these.
struct RowsOfList {
  int heads, queries;

  static RowsOfList of(const Problem& problem);
  // The fullest tile of at most `rows`.
  RowsOfList within(const Problem& problem, int rows) const;
};

// The mean of what a causal bound or a window leaves of a sequence's keys.
double keys_in_bounds(const Problem& problem, int queries, double keys);
// How many times as long a launch takes if its items are too few for the `resident` blocks.
double idling_of(const Call& call, double items, int resident);
// The time of skipping tiles, in scores of the dense kernel, for one head of K and V of one sequence.
// `keys` are those in bounds.
double scores_with_tile_map(const Call& call, const DeviceFacts& device, int queries, double keys);
// What making its map adds to even a small call.
double picoseconds_of_tile_map(const Call& call);
// Whether the forward pass is quicker if it gathers each list's keys than if it skips tiles.
bool gathering_pays(const Call& call, const DeviceFacts& device);

}  // namespace foveal::plan
