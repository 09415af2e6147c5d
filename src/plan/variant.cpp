#include "plan/variant.hpp"

#include "plan/copy.hpp"

#include <algorithm>
#include <climits>

#include "foveal/errors.hpp"
#include "plan/copy.hpp"
#include "plan/score_function.hpp"
#include "plan/tile_map.hpp"

namespace foveal::plan {
namespace {

Schedule in_sections(const Problem& problem, const TiledAxis& axis, i64 section_units) {
  Schedule schedule;
  schedule.tiles = axis.count > 0 ? axis.count : tiles_along(problem, axis.length, axis.tile);
  const i64 units = matrices_of(problem) * axis.heads;
  const i64 items = round_up(units, section_units) * schedule.tiles;
  if (items > INT_MAX / 2) {
    throw Unsupported("batch * heads * length is past 2^30 tiles, the most for one call; split the batch.");
  }
  schedule.items = static_cast<int>(items);
  schedule.units = static_cast<int>(units);
  schedule.section_units = Divisor::of(static_cast<int>(section_units));
  schedule.section_items = Divisor::of(static_cast<int>(section_units) * std::max(schedule.tiles, 1));
  schedule.inner = Divisor::of(axis.heads);
  return schedule;
}

// Sequences that share a large bias run side by side, so that it is read from memory once.
Schedule sharing_bias(Schedule schedule, const Problem& problem) {
  constexpr i64 kLargeBiasBytes = 8 << 20;  // a smaller one stays in L2 in any order
  for (int n = 0; n < problem.biases && !problem.packed(); ++n) {
    const View& bias = problem.bias[n];
    const i64 bytes = static_cast<i64>(problem.heads) * bias.rows * bias.columns * size_of(bias.type);
    if (bias.row_stride > 0 && bias.head_stride != 0 && bias.batch_stride[0] == 0 &&
        bytes > kLargeBiasBytes) {
      schedule.batch_first = true;
      schedule.inner = Divisor::of(problem.batch);
    }
  }
  return schedule;
}

}  // namespace

Variant variant_of(const Call& call) {
  const Problem& problem = call.problem;
  Variant variant;
  variant.element = problem.q.type;
  variant.batch_axes = static_cast<u8>(std::max(problem.batch_shape.axes, 1));
  variant.ragged = problem.ragged();
  variant.cached = problem.cache.present;
  variant.mapped = needs_tile_map(call);
  variant.mask_tensor = static_cast<bool>(problem.mask);
  variant.mask_by_query = problem.mask.row_stride != 0;
  variant.mask_unit_columns = problem.mask.column_stride == 1;
  variant.mask_in_runs = variant.mask_by_query && problem.mask.columns % 16 == 0 &&
                         is_aligned(problem.mask, Extents::of_scores(problem, problem.mask));
  variant.options = problem.options();
  variant.alibi = static_cast<bool>(problem.alibi_slopes);
  variant.sinks = static_cast<bool>(problem.sinks);
  variant.dropout = problem.dropout.enabled;
  variant.dropout_straddles = variant.dropout && problem.offsets.key % 32 != 0;
  variant.max_scores = problem.max_scores != nullptr;
  variant.biases = static_cast<u8>(problem.biases);
  for (int n = 0; n < problem.biases; ++n) {
    const View& bias = problem.bias[n];
    variant.bias[n] = {bias.type, bias.row_stride != 0, bias.column_stride == 1};
  }
  const bool ordinary_scale = problem.scale > 1e-20 && problem.scale <= 16;
  variant.exact_scores = !ordinary_scale || variant.options.any() ||
                         (variant.alibi && (size_of(variant.element) > 2 || problem.scale < 1e-4)) ||
                         variant.biases > 0 || has_score_function(call);
  return variant;
}

const char* reason_sums_vary(const Call& call, bool sums_shared_bias) {
  const Problem& problem = call.problem;
  const bool scored = has_score_function(call);
  if (scored && call.functions->has_captured_gradients())
    return "deterministic=True, and a tensor that score_mod captures needs a gradient";
  for (const View& bias : call.gradients->bias) {
    if (!bias || bias.row_stride == 0) continue;
    if (bias.column_stride == 0) return "deterministic=True, and a bias that all keys share needs a gradient";
    const bool shared = Extents::of_scores(problem, bias).matrices() < i64{problem.batch} * problem.heads;
    if (shared && (!sums_shared_bias || scored || problem.packed()))
      return "deterministic=True, and a bias that heads or sequences share needs a gradient";
  }
  return nullptr;
}

bool sums_may_vary(const Call& call) {
  const Problem& problem = call.problem;
  const bool scored = has_score_function(call);
  if (scored && call.functions->may_have_captured_gradients()) return true;
  return std::any_of(problem.bias, problem.bias + problem.biases, [&](const View& bias) {
    return bias.rows > 1 && (bias.columns == 1 || scored || problem.packed());
  });
}

bool skips_tiles(const Problem& problem, const Variant& variant) {
  return variant.ragged || variant.mapped || problem.bounds.left < kUnbounded ||
         problem.bounds.right < kUnbounded;
}

Schedule even_schedule(const Problem& problem, const TiledAxis& axis) {
  return sharing_bias(in_sections(problem, axis, 1), problem);
}

Schedule streaming_schedule(const Problem& problem, const TiledAxis& axis) {
  return in_sections(problem, axis, axis.heads);
}

Schedule balanced_schedule(const Problem& problem, const TiledAxis& axis, const DeviceFacts& device,
                           bool last_tile_is_longest) {
  // Each half of L2 keeps its own copy of what all blocks read.
  const i64 fitting =
      std::max<i64>(device.l2_bytes / 3 / std::max<i64>(axis.unit_bytes, 1), axis.least_units);
  const i64 units = matrices_of(problem) * axis.heads;
  // So few items run at the same time in any order.
  const bool few = units * tiles_along(problem, axis.length, axis.tile) <= 2 * device.multiprocessors;
  Schedule schedule = in_sections(problem, axis, few ? units : ceil_div(units, ceil_div(units, fitting)));
  schedule.last_tile_first = last_tile_is_longest;
  return sharing_bias(schedule, problem);
}

}  // namespace foveal::plan
