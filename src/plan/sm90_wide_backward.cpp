// The Hopper backward pass in strips, for wide heads. kernels/sm90/wide/params.hpp explains strips.
#include <utility>

#include "plan/families.hpp"
#include "plan/sm90_strips.hpp"

namespace foveal::plan {
namespace {

using sm90::kStripTile;
using sm90::StripParams;

constexpr int kLeastKeptRow = 8;  // tiles, on average, for which it pays to keep their queries

// Each packed sequence that a strip touches has at least one of its slots.
int query_span(const Problem& problem, int query_slots, int key_slots) {
  return problem.packed() ? std::min(query_slots, problem.seq_q / kStripTile + key_slots) : query_slots;
}

struct StripSize {
  int units, slots;   // heads of K and V, and tiles of their keys
  i64 head_tiles;     // the most in a band
  bool is_efficient;  // it fits its room, and keeps the GPU busy
};

// In tiles.
int column_length(const sm90::Band& band, int rows, int column) {
  return std::min(column - band.reach.begin + 1, rows) - std::max(column - band.reach.end + 1, 0);
}

// A strip is as long as its room allows, since dQ's sums cost less the longer it is; but one of too few slots
// would leave multiprocessors without a slice of dK or dV.
StripSize strip_size_within(i64 bytes, const Problem& problem, const DeviceFacts& device) {
  const Schedule keys =
      even_schedule(problem, {problem.kv_heads, std::max(problem.seq_kv, 1), kStripTile, 0});
  const int query_slots = tiles_along(problem, problem.seq_q, kStripTile);
  int megabytes = static_cast<int>(std::min<i64>(bytes >> 20, 1024));
  int least = ceil_div(device.multiprocessors, 4);  // a slot has four slices at head size 512
  device.overrides.apply("backward.", {{"strip_megabytes", &megabytes}, {"strip_slots", &least}});
  const int group = problem.group.value;
  const i64 room = (i64{megabytes} << 20) / (2 * sm90::kStripTileBytes) / group;
  const auto head_tiles = [&](int slots) {
    const int rows = query_span(problem, query_slots, slots);
    i64 most = 1;
    for (int slot = 0; slot < keys.tiles; slot += slots)
      most = std::max(
          most, band_of(problem, {0, rows}, {slot, std::min(slot + slots, keys.tiles)}).tiles_before(rows));
    return most;
  };
  const int slots = longest_run(keys.tiles, least, room, head_tiles);
  const i64 tiles = head_tiles(slots);
  const int units = evenly(keys.units, room / tiles);

  const Range reach = band_of(problem, {0, query_slots}, {0, keys.tiles}).reach;
  const int width = reach.end - reach.begin;
  const i64 row = std::min(width, slots);
  const i64 column = i64{group} * std::min(width, query_slots);
  const i64 longest = row > column ? 2 * row : column;  // long products of queries may start late
  const double share = 3.0 * units * group * static_cast<double>(tiles) / device.multiprocessors;
  // The usual kernels are slower at 256 than at 192, so more idling pays there.
  const bool is_even = static_cast<double>(longest) <= share * (problem.dim + problem.dim_v < 448 ? 1 : 1.4);
  const bool repays_launches = share >= 9 || keys.units <= 4 * units;
  const i64 sums = slots < keys.tiles ? 2 * i64{query_slots} : 0;  // dQ's, as so many tiles
  return {units, slots, tiles, units * (tiles + sums) <= room && is_even && repays_launches};
}

// Heads that the usual kernels take too get what those need for dQ's sums, or an eighth more if that is too
// little.
StripSize strip_size(const Problem& problem, const DeviceFacts& device) {
  if (is_wide(problem)) return strip_size_within(128 << 20, problem, device);
  const i64 sum_bytes = 4 * matrices_of(problem) * problem.heads * problem.seq_q * problem.dim;
  const StripSize size = strip_size_within(sum_bytes, problem, device);
  return size.is_efficient ? size : strip_size_within(sum_bytes * 9 / 8, problem, device);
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
    size_ = strip_size(problem_, device_);
    choose_configs(wanted);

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
  void choose_configs(Wanted wanted) {
    sm90::StripScoresConfig& c = scores_;
    c = {{.producer_registers = 40}, padded(problem_.dim), padded(problem_.dim_v), wanted.ds};
    c.query_halves = problem_.seq_q <= sm90::kGroupRows ? 1 : 2;
    c.keeps_queries = int{size_.head_tiles >= i64{kLeastKeptRow} * ceil_div(problem_.seq_q, kStripTile)};
    device_.overrides.apply("backward.", {{"keeps_queries", &c.keeps_queries}});
    if (c.slabs() > 2 * sm90::kMaxStages || variant_.ragged || variant_.mapped) c.keeps_queries = 0;
    c.warpgroups.take_turns = c.keeps_queries;
    c.stages = 2 * sm90::kMaxStages;
    while (!has_room(device_, shared_bytes(c, variant_), 1)) --c.stages;
    products_ = {.warpgroups = {.producer_registers = 40},
                 .dim = c.dim,
                 .dim_v = c.dim_v,
                 .query_halves = c.query_halves};
    device_.overrides.apply("backward.",
                            {{"score_stages", &c.stages}, {"product_stages", &products_.stages}});
  }

  void add_statistics() {
    const QueryPassParams params = query_pass_params(sm90::kGroupRows, 0);
    const sm90::BackwardConfig config{
        .dim = scores_.dim, .dim_v = scores_.dim_v, .tile_q = sm90::kGroupRows, .dq_route = sm90::kNoDq};
    add_query_pass("prepare_backward", "sm90/backward/query_passes.cuh", literal_of(config), params,
                   prepare_shared_bytes(sm90::kGroupRows));
    counters_ = params.counters;
  }

  void add_settling() {
    const sm90::WideSettlingConfig config{products_.warpgroups, scores_.dim, scores_.dim_v};
    sm90::GradientWalkerParams params{common_params(), gradients_.out, gradients_.lse, {}, tiles_};
    params.common.schedule = key_walker_schedule({.warpgroups = config.warpgroups}, counters_ + 2);
    params.common.tile_map = tile_map(kStripTile, kStripTile, false);
    add_wide({"backward_settle_delta", "sm90/wide/settle_delta.cuh"}, config, without_gradients(variant_),
             params, kStripTile, kStripTile);
  }

  void add_strips(StripParams& params, Wanted wanted) {
    const Schedule keys =
        even_schedule(problem_, {problem_.kv_heads, std::max(problem_.seq_kv, 1), kStripTile, 0});
    sm90::Strip& strip = params.strip;
    strip.query_slots = {0, tiles_along(problem_, problem_.seq_q, kStripTile)};
    const int units = size_.units;
    const int slots = size_.slots;
    strip.query_span = query_span(problem_, strip.query_slots.end, slots);

    const i64 heads = static_cast<i64>(units) * problem_.group.value;
    const i64 bytes = heads * size_.head_tiles * sm90::kStripTileBytes;
    if (wanted.dv) strip.weights = plan_.workspace.take<u8>(bytes);
    if (wanted.dq || wanted.dk) strip.gradients = plan_.workspace.take<u8>(bytes);
    const int dq_columns = sm90::slices_of(products_.dim) * sm90::slice_width(products_.dim);
    if (wanted.dq && slots < keys.tiles)
      strip.dq_sums = plan_.workspace.take<float>(heads * strip.query_span * kStripTile * dq_columns);
    const bool has_products = wanted.dq || wanted.dk || wanted.dv;

    for (strip.first_unit = 0; strip.first_unit < keys.units; strip.first_unit += units) {
      strip.units = std::min(units, keys.units - strip.first_unit);
      for (int slot = 0; slot < keys.tiles; slot += slots) {
        strip.key_slots = {slot, std::min(slot + slots, keys.tiles)};
        strip.band = band_of(problem_, {0, strip.query_span}, strip.key_slots);
        strip.head_tiles = strip.band.start_of(strip.query_span);
        add_scores(params, has_products && (variant_.ragged || variant_.mapped));
        if (has_products) add_products(params);
      }
    }
  }

  void add_scores(StripParams& params, bool balances) {
    params.common.schedule.counter = balances ? counters_ : nullptr;
    params.other_counter = counters_ + 1;
    // Longer runs would spread the blocks over more keys than L2 holds.
    sm90::Strip& strip = params.strip;
    const int run = std::clamp(strip.band.longest_row() / 2, 1, 8);
    const int tiles = std::max(strip.units * problem_.group.value * strip.head_tiles, 1);
    strip.runs = round_up(ceil_div(tiles, run), device_.multiprocessors);
    add_wide({"backward_scores", "sm90/wide/scores.cuh"}, scores_, variant_, params, kStripTile,
             scores_.keeps_queries != 0 ? sm90::kGroupRows : kStripTile);
  }

  void add_products(StripParams& params) {
    params.common.schedule.counter = counters_ + 1;
    params.other_counter = counters_;
    order_products(params.strip);

    // With only what the kernel depends on, so that many variants share it.
    const auto* const functions = std::exchange(call_.functions, nullptr);
    add_wide({"backward_products", "sm90/wide/products.cuh"}, products_,
             {.element = variant_.element,
              .batch_axes = variant_.batch_axes,
              .ragged = variant_.ragged,
              .mapped = variant_.mapped,
              .mask_tensor = variant_.masks_keys()},
             params, sm90::kGroupRows, sm90::kGroupRows);
    call_.functions = functions;
  }

  void order_products(sm90::Strip& strip) const {
    const int group = problem_.group.value;
    int longest = strip.band.longest_row();
    strip.leading_slots = 0;
    for (int column = 0; column < strip.slots(); ++column) {
      const int length = group * column_length(strip.band, strip.query_span, column);
      if (length >= strip.band.longest_row()) strip.leading_slots = column + 1;
      longest = std::max(longest, length);
    }
    const int slices = 2 * sm90::slices_of(products_.dim) + sm90::slices_of(products_.dim_v);
    strip.section_units = section_units(strip, i64{slices} * group * strip.head_tiles, longest, device_);
  }

  // The kernels read their operands in boxes of so many rows, and 64 columns.
  template <class Config, class Params>
  void add_wide(Kernel kernel, const Config& config, const Variant& variant, Params& params, int queries,
                int keys) {
    map_inputs(params.common, variant, queries, keys, sm90::kGroupRows);
    add_launch(kernel, config, variant, params, device_.multiprocessors);
  }

  StripSize size_{};
  int* counters_ = nullptr;
  sm90::StripScoresConfig scores_;
  sm90::StripProductsConfig products_;
};

}  // namespace

// The usual kernels then make the scores twice.
bool suits_strips(const Call& call, const DeviceFacts& device) {
  const Problem& problem = call.problem;
  const bool has_scores = problem.batch > 0 && problem.heads > 0 && problem.seq_q > 0 && problem.seq_kv > 0;
  const bool is_plain = !problem.ragged() && !needs_tile_map(call) && problem.biases == 0;
  int suits = int{has_scores && is_plain && problem.dim + problem.dim_v >= 384 &&
                  strip_size(problem, device).is_efficient};
  device.overrides.apply("backward.", {{"in_strips", &suits}});
  return suits != 0;
}

void plan_sm90_wide_backward(Plan& plan, const Call& call, const DeviceFacts& device) {
  StripPass(plan, call, device).add_launches();
}

}  // namespace foveal::plan
