// What the plans of both passes share if they go in strips. kernels/sm90/wide/params.hpp explains those.
#pragma once

#include "plan/sm90.hpp"
#include "sm90/wide/params.hpp"

namespace foveal::plan {

// Only the GPU knows where a packed call's diagonals lie, so its band has every tile.
inline sm90::Band band_of(const Problem& problem, Range query_slots, Range key_slots) {
  const int rows = query_slots.end - query_slots.begin;
  const int columns = key_slots.end - key_slots.begin;
  if (problem.packed()) return {columns, {-rows, columns}, true};
  const Sequence sequence = sequence_of<Lengths::kFixed>(problem, 0);
  // Of the key that lies `distance` past the first query.
  const auto column = [&](i64 distance) {
    const i64 key = distance + i64{query_slots.begin - key_slots.begin} * sm90::kStripTile;
    const i64 slot = (key < 0 ? key - (sm90::kStripTile - 1) : key) / sm90::kStripTile;
    return static_cast<int>(std::clamp<i64>(slot, -rows, columns));
  };
  const int begin = column(sequence.low);
  const int end = std::max(begin, column(i64{sequence.high} + 2 * sm90::kStripTile - 1));
  return {columns, {begin, end}, begin + rows <= 1 && end == columns};
}

// The size of the fewest equal parts of `total` that are at most `most`.
inline int evenly(int total, i64 most) {
  return ceil_div(total, ceil_div(total, static_cast<int>(std::clamp<i64>(most, 1, total))));
}

// The longest equal runs of `slots` whose `tiles(run)` fit the room. Runs of up to `least` need not fit.
template <class Tiles>
int longest_run(int slots, int least, i64 room, Tiles tiles) {
  for (int most = slots; least < most;) {
    const int middle = most - (most - least) / 2;
    if (tiles(evenly(slots, middle)) <= room) {
      least = middle;
    } else {
      most = middle - 1;
    }
  }
  return evenly(slots, least);
}

// A small section shares more in L2, but leaves fewer short items to even out its end. A unit's items have
// `steps` tiles in all, and the longest has `longest`.
inline int section_units(const sm90::Strip& strip, i64 steps, int longest, const DeviceFacts& device) {
  int percent = 60;
  device.overrides.apply("schedule.", {{"strip_section", &percent}});
  const i64 wanted = i64{longest} * device.multiprocessors * percent / 100;
  return static_cast<int>(std::clamp<i64>(ceil_div(wanted, std::max<i64>(steps, 1)), 1, strip.units));
}

}  // namespace foveal::plan
