#include "plan/decode_tiles.hpp"

#include <algorithm>

#include "plan/sm90.hpp"
#include "plan/tiles.hpp"

namespace foveal::plan {
namespace {

using decode::Config;
using decode::kWarpRows;

bool fits(const Config& c, const DeviceFacts& device) {
  return has_room(device, c.shared_bytes(), c.blocks_per_sm);
}

// Eight warps fill a multiprocessor's registers.
void fit_blocks(Config& c, const DeviceFacts& device) {
  for (c.blocks_per_sm = 8 / c.warps; c.blocks_per_sm > 1 && !fits(c, device);) c.blocks_per_sm /= 2;
}

// Four warps with large tiles stream long keys a little faster. Eight hide each other's starts, and get the
// most out of one multiprocessor.
void choose_lone_warps(Config& c, bool streams, bool leaves_room, const DeviceFacts& device) {
  const int key_bytes = c.stage_bytes() / c.keys;
  c.keys = key_bytes <= (streams ? 576 : 288) ? 32 : 16;
  c.workers = c.stage_bytes() > 12 << 10 ? 4 : 8;
  if (c.workers == 8 && c.cutting != decode::kJoined && !leaves_room) c.stages = 2;
  while (c.workers > 1 && !fits(c, device)) c.workers /= 2;
}

// Larger heads leave fewer registers for scores.
void choose_rows_of_warps(Config& c, i64 rows, bool heavy, const DeviceFacts& device) {
  c.warps = rows <= 2 * kWarpRows ? 2 : rows <= kDecodeMaxRows ? 4 : 8;
  c.keys = std::max(c.dim, c.dim_v) > 128 || c.warps == 2 ? 32 : c.warps == 4 || heavy ? 64 : 128;
  c.stages = c.keys == 128 ? 2 : 3;
  fit_blocks(c, device);
  if (!fits(c, device)) c.keys /= 2;
}

// One warp's registers hold neither the queries nor the output of a wide head.
void choose_slices(Config& c, i64 rows, const DeviceFacts& device) {
  c.slices = 4;
  c.warps = rows <= kWarpRows ? 4 : 8;
  c.keys = 32;
  c.stages = 2;
  fit_blocks(c, device);
  if (!fits(c, device)) {
    c.warps = 4;
    c.keys = 16;
  }
  for (Config deeper = c; ++deeper.stages <= 4 && fits(deeper, device);) c = deeper;
}

void choose_warpgroups(Config& c, const Problem& problem, const Variant& variant, const DeviceFacts& device) {
  c.warps = 8;
  c.slices = c.stages = 2;

  c.keys = 64;
  if (!fits(c, device)) c.keys = 32;
  const bool has_boxes = c.paged != 0 && problem.cache.page_size.value % decode::kBoxRows == 0 &&
                         problem.cache.pages > 0 && problem.k.row_stride > 0 && problem.k.batch_stride[0] > 0;
  c.boxes = int{has_boxes && c.selects == 0 && c.v_in_k != 0 && c.keys == 4 * decode::kBoxRows &&
                !variant.masks_keys()};
}

}  // namespace

Config decode_config(const Call& call, const Variant& variant, const DeviceFacts& device, i64 rows,
                     decode::Cutting cutting, bool leaves_room) {
  const Problem& problem = call.problem;
  const char* const prefix = rows > kDecodeMaxRows ? "prefill." : "decode.";
  Config c{.dim = problem.dim,
           .dim_v = problem.dim_v,
           .paged = problem.cache.table ? size_of(problem.cache.table.type) : 0,
           .cutting = cutting,
           .v_in_k = int{problem.v_in_k},
           .selects = int{problem.selection.present}};
  if (problem.k.type == Scalar::kF8)
    c.stored = device.capability >= 89 ? decode::kFloat8 : decode::kFloat8Shifted;
  // Loads and users' functions need registers, and other warps to hide their latency.
  const bool heavy = variant.biases > 0 || variant.mapped || call.functions != nullptr;
  if (is_wide(problem)) {
    c.warpgroups = int{device.capability == 90 && device.overrides.family != "sm80" && !c.float8() &&
                       c.dim_v <= 512 && rows > kWarpRows};
    device.overrides.apply(prefix, {{"warpgroups", &c.warpgroups}});
    c.warpgroups != 0 ? choose_warpgroups(c, problem, variant, device) : choose_slices(c, rows, device);
  } else if (rows <= kWarpRows) {
    // With lengths, `seq_kv` is only a bound, which a deterministic result must not depend on.
    const bool is_long =
        problem.seq_kv >= 1024 && (!variant.ragged || (device.capability == 90 && !call.deterministic));
    choose_lone_warps(c, is_long && !heavy && !leaves_room && cutting != decode::kJoined, leaves_room,
                      device);
  } else {
    choose_rows_of_warps(c, rows, heavy, device);
  }
  device.overrides.apply(prefix, {{"warps", &c.warps},
                                  {"workers", &c.workers},
                                  {"keys", &c.keys},
                                  {"stages", &c.stages},
                                  {"boxes", &c.boxes},
                                  {"blocks_per_sm", &c.blocks_per_sm}});
  return c;
}

}  // namespace foveal::plan
