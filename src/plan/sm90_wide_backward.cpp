// The Hopper backward pass for head sizes past 256. kernels/sm90/wide/params.hpp explains strips.
#include <utility>

#include "plan/families.hpp"
#include "plan/sm90.hpp"
#include "sm90/wide/params.hpp"

namespace foveal::plan {
namespace {

using sm90::kStripTile;
using sm90::StripParams;

// Each packed sequence that a strip touches has at least one of its slots.
int query_span(const Problem& problem, int query_slots, int key_slots) {
  return problem.packed() ? std::min(query_slots, problem.seq_q / kStripTile + key_slots) : query_slots;
}

// Heads that the usual kernels take too get about what those need for dQ's sums.
i64 room_for_strip(const Problem& problem, const DeviceFacts& device) {
  const i64 sum_bytes = 4 * matrices_of(problem) * problem.heads * problem.seq_q * problem.dim;
  int megabytes = is_wide(problem) ? 128 : static_cast<int>(std::min<i64>(sum_bytes * 9 / 8 >> 20, 1024));
  device.overrides.apply("backward.", {{"strip_megabytes", &megabytes}});
  return i64{megabytes} << 20;
}

struct StripSize {
  int units, slots;  // heads of K and V, and tiles of their keys
};

// A strip is as long as its room allows, since dQ's sums cost less the longer it is; but one of too few slots
// would leave multiprocessors without a slice of dK or dV.
StripSize strip_size(const Problem& problem, const DeviceFacts& device) {
  const Schedule keys =
      even_schedule(problem, {problem.kv_heads, std::max(problem.seq_kv, 1), kStripTile, 0});
  const int query_slots = tiles_along(problem, problem.seq_q, kStripTile);
  int slots = ceil_div(device.multiprocessors, 4);  // a slot has four slices at head size 512
  device.overrides.apply("backward.", {{"strip_slots", &slots}});
  const i64 tiles = room_for_strip(problem, device) / (2 * sm90::kStripTileBytes) / problem.group.value;
  const auto evenly = [](int total, i64 most) {
    return ceil_div(total, ceil_div(total, static_cast<int>(std::clamp<i64>(most, 1, total))));
  };
  while (slots < keys.tiles &&
         static_cast<i64>(slots + 1) * query_span(problem, query_slots, slots + 1) <= tiles)
    ++slots;
  slots = evenly(keys.tiles, slots);
  return {evenly(keys.units, tiles / slots / query_span(problem, query_slots, slots)), slots};
}

class StripPass : Sm90Pass {
 public:
  using Sm90Pass::Sm90Pass;

  void add_launches() {
    settling_ = problem::settling_of(given_, true);
    const Wanted wanted = route_gradients([](int /*bias*/) { return false; });
    for (BiasKind& bias : variant_.bias) {
      if (bias.gradient == BiasGradient::kStreamed) bias.gradient = BiasGradient::kStored;
    }
    plan_.tile_q = plan_.tile_kv = kStripTile;
    scores_ = {{.producer_registers = 40}, padded(problem_.dim), padded(problem_.dim_v), wanted.ds};
    if (variant_.dropout) --scores_.stages;  // for its bits
    products_ = {scores_.warpgroups, scores_.dim, scores_.dim_v};
    device_.overrides.apply("backward.",
                            {{"score_stages", &scores_.stages}, {"product_stages", &products_.stages}});

    add_statistics();
    StripParams params{common_params(captured_sums_), gradients_, tiles_};
    if (settling_ != Settling::kNever) add_settling();
    if (wanted.ds || wanted.dv) {
      if (problem_.seq_kv > 0) params.common.tile_map = tile_map(kStripTile, kStripTile, true);
      add_strips(params, wanted);
    }
    finish_gradients();
  }

 private:
  void add_statistics() {
    const QueryPassParams params = query_pass_params(sm90::kGroupRows, 0);
    const sm90::BackwardConfig config{
        .dim = scores_.dim, .dim_v = scores_.dim_v, .tile_q = sm90::kGroupRows, .dq_route = sm90::kNoDq};
    add_query_pass("prepare_backward", "sm90/backward/query_passes.cuh", literal_of(config), params,
                   prepare_shared_bytes(sm90::kGroupRows));
    counters_ = params.counters;
  }

  void add_settling() {
    const sm90::WideSettlingConfig config{scores_.warpgroups, scores_.dim, scores_.dim_v};
    sm90::GradientWalkerParams params{common_params(), gradients_.out, gradients_.lse, {}, tiles_};
    params.common.schedule = key_walker_schedule({.warpgroups = config.warpgroups}, counters_ + 2);
    params.common.tile_map = tile_map(kStripTile, kStripTile, false);
    add_wide({"backward_settle_delta", "sm90/wide/settle_delta.cuh"}, config, without_gradients(variant_),
             params, kStripTile);
  }

  void add_strips(StripParams& params, Wanted wanted) {
    const Schedule keys =
        even_schedule(problem_, {problem_.kv_heads, std::max(problem_.seq_kv, 1), kStripTile, 0});
    sm90::Strip& strip = params.strip;
    strip.query_slots = even_schedule(problem_, {problem_.heads, problem_.seq_q, kStripTile, 0}).tiles;
    const auto [units, slots] = strip_size(problem_, device_);
    strip.query_span = query_span(problem_, strip.query_slots, slots);

    const i64 rows = static_cast<i64>(units) * problem_.group.value * strip.query_span;
    const i64 bytes = rows * slots * sm90::kStripTileBytes;
    if (wanted.dv) strip.weights = plan_.workspace.take<u8>(bytes);
    if (wanted.dq || wanted.dk) strip.gradients = plan_.workspace.take<u8>(bytes);
    const int dq_columns = sm90::slices_of(products_.dim) * sm90::slice_width(products_.dim);
    if (wanted.dq && slots < keys.tiles)
      strip.dq_sums = plan_.workspace.take<float>(rows * kStripTile * dq_columns);
    const bool has_products = wanted.dq || wanted.dk || wanted.dv;

    for (strip.first_unit = 0; strip.first_unit < keys.units; strip.first_unit += units) {
      strip.units = std::min(units, keys.units - strip.first_unit);
      for (int slot = 0; slot < keys.tiles; slot += slots) {
        strip.key_slots = {slot, std::min(slot + slots, keys.tiles)};
        add_scores(params, has_products && skips_tiles(problem_, variant_));
        if (has_products) add_products(params);
      }
    }
  }

  void add_scores(StripParams& params, bool balances) {
    params.common.schedule.counter = balances ? counters_ : nullptr;
    params.other_counter = counters_ + 1;
    add_wide({"backward_scores", "sm90/wide/scores.cuh"}, scores_, variant_, params, kStripTile);
  }

  void add_products(StripParams& params) {
    params.common.schedule.counter = counters_ + 1;
    params.other_counter = counters_;

    // With only what the kernel depends on, so that many variants share it.
    const auto* const functions = std::exchange(call_.functions, nullptr);
    add_wide({"backward_products", "sm90/wide/products.cuh"}, products_,
             {.element = variant_.element,
              .batch_axes = variant_.batch_axes,
              .ragged = variant_.ragged,
              .mapped = variant_.mapped,
              .mask_tensor = variant_.masks_keys()},
             params, sm90::kGroupRows);
    call_.functions = functions;
  }

  // The kernels read their operands in boxes of `rows` by 64.
  template <class Config, class Params>
  void add_wide(Kernel kernel, const Config& config, const Variant& variant, Params& params, int rows) {
    map_inputs(params.common, variant, rows, rows, sm90::kGroupRows);
    add_launch(kernel, config, variant, params, device_.multiprocessors);
  }

  int* counters_ = nullptr;
  sm90::StripScoresConfig scores_;
  sm90::StripProductsConfig products_;
};

}  // namespace

// The usual kernels then make the scores twice. But a strip must have enough keys to keep the GPU busy with
// their gradients, and more where a diagonal makes those unequal.
bool suits_strips(const Call& call, const DeviceFacts& device) {
  const Problem& problem = call.problem;
  const bool is_causal = problem.bounds.right < kUnbounded;
  const bool has_scores = problem.batch > 0 && problem.heads > 0 && problem.seq_q > 0 && problem.seq_kv > 0;
  const bool is_dense = !problem.ragged() && !needs_tile_map(call) && problem.bounds.left >= kUnbounded;
  int suits = int{has_scores && is_dense && problem.biases == 0 &&
                  problem.dim + problem.dim_v >= 384 + int{is_causal}};
  if (suits != 0) {
    const auto [units, slots] = strip_size(problem, device);
    const i64 rows = i64{problem.group.value} * ceil_div(problem.seq_q, kStripTile);
    suits = int{units * slots >= device.multiprocessors / (is_causal ? 1 : 4) &&
                rows * units * slots * 2 * sm90::kStripTileBytes <= room_for_strip(problem, device)};
  }
  device.overrides.apply("backward.", {{"in_strips", &suits}});
  return suits != 0;
}

void plan_sm90_wide_backward(Plan& plan, const Call& call, const DeviceFacts& device) {
  StripPass(plan, call, device).add_launches();
}

}  // namespace foveal::plan
