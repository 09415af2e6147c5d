// From a call's options to what the kernels of any family are compiled for and given.
#pragma once

#include "core/variant.hpp"
#include "plan/plan.hpp"
#include "work/schedule.hpp"

namespace foveal::plan {

// With every bias read straight from global memory, and no bias gradient.
Variant variant_of(const Call& call);

// Why the tensor-core kernels could not repeat a backward call's gradients bit for bit; null if they can.
// `sums_shared_bias`: the family has a kernel for the gradient of a bias that heads or sequences share.
const char* reason_sums_vary(const Call& call, bool sums_shared_bias);
// Whether some choice of gradients would give such a reason to a family that has that kernel. It does not
// depend on the batch.
bool sums_may_vary(const Call& call);

// Whether some tiles may be skipped, so that work items differ in length.
bool skips_tiles(const Problem& problem, const Variant& variant);

// The batch as the tensors have it: packed sequences are one.
inline i64 matrices_of(const Problem& problem) { return problem.packed() ? 1 : problem.batch; }
// The tiles of a sequence, or the slots of all packed ones.
inline int tiles_along(const Problem& problem, int length, int tile) {
  return problem.packed() ? packed_slots(length, problem.batch, tile) : ceil_div(length, tile);
}

// The queries or the keys, of which each tile makes one work item for each head.
struct TiledAxis {
  int heads;            // that have items of their own
  int length;           // of the axis that is cut into tiles
  int tile;             // and the size of a cut
  i64 unit_bytes;       // what the items of one head all read
  int count = 0;        // of tiles, if fewer than usual can have work
  i64 least_units = 1;  // in a section of a balanced schedule
};

// Items of one head follow each other.
Schedule even_schedule(const Problem& problem, const TiledAxis& axis);
// Heads advance first, which follows memory where heads are stored side by side.
Schedule streaming_schedule(const Problem& problem, const TiledAxis& axis);
// Longest items first, within as many heads as L2 holds.
Schedule balanced_schedule(const Problem& problem, const TiledAxis& axis, const DeviceFacts& device,
                           bool last_tile_is_longest);

}  // namespace foveal::plan
