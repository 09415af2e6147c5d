// The Hopper forward pass for head sizes past 256.
#include <cmath>
#include <utility>

#include "plan/sm90_strips.hpp"

namespace foveal::plan {
namespace {

class WideForwardPass : Sm90Pass {
 public:
  using Sm90Pass::Sm90Pass;

  void add_launches() {
    using sm90::ForwardParams, sm90::kGroupRows;
    stage_outputs();
    const sm90::WideForwardConfig config = choose_config();
    plan_.tile_q = kGroupRows;
    plan_.tile_kv = config.tile_kv;

    ForwardParams params{.common = common_params()};
    sm90::CommonParams& common = params.common;
    common.schedule = key_walker_schedule({.warpgroups = {.consumers = 1}}, nullptr);
    common.tile_map = tile_map(kGroupRows, config.tile_kv, false);

    map_input(common, sm90::kQ, kGroupRows, kGroupRows);
    map_input(common, sm90::kK, config.tile_kv, kGroupRows);
    map_input(common, sm90::kV, sm90::kValueRows, kGroupRows);
    add_launch({"forward_wide", "sm90/wide/forward.cuh"}, config, variant_, params, common.schedule.items);
    writebacks_.add_to(plan_);
  }

 private:
  sm90::WideForwardConfig choose_config() const {
    const TileQuery query = tile_query();
    sm90::WideForwardConfig c{{.consumers = 3, .producer_registers = 32}, query.dim, query.dim_v};
    if (is_heavy(query, variant_) || query.seq_kv <= 64) c.tile_kv = 64;
    c.head_start = c.depth() / sm90::kGroupRows / 2;
    device_.overrides.apply("forward.", {{"tile_kv", &c.tile_kv},

                                         {"head_start", &c.head_start}});
    // K and V share what is left, the smaller ring first.
    const auto grow = [&](int& stages) {
      ++stages;
      if (stages <= 2 * sm90::kMaxStages && has_room(device_, shared_bytes(c, variant_), 1)) return true;
      --stages;
      return false;
    };
    for (bool grew = true; grew;) {
      const sm90::WideForwardLayout layout{c};
      grew = (layout.p - layout.v < layout.v - layout.k && grow(c.v_stages)) || grow(c.k_stages) ||
             grow(c.v_stages);
    }
    device_.overrides.apply("forward.", {{"k_stages", &c.k_stages}, {"v_stages", &c.v_stages}});
    return c;
  }
};

constexpr int kForwardRoom = 128;  // MiB

struct ForwardStripSize {
  int units, slots;  // heads of K and V, and tiles of their queries
  i64 head_tiles;    // the most in a band
};

// Unless one head has more, a strip takes all its queries. It has enough to give each multiprocessor a slice.
ForwardStripSize forward_strip_size(const Problem& problem, const DeviceFacts& device) {
  const int query_slots = ceil_div(problem.seq_q, sm90::kStripTile);
  const int key_slots = ceil_div(problem.seq_kv, sm90::kStripTile);
  const int group = problem.group.value;
  int megabytes = kForwardRoom;
  int least = std::max(device.multiprocessors / (group * sm90::slices_of(padded(problem.dim_v))), 1);
  device.overrides.apply("forward.", {{"strip_megabytes", &megabytes}, {"strip_slots", &least}});
  const i64 room = (i64{megabytes} << 20) / sm90::kStripTileBytes / group;
  const auto head_tiles = [&](int slots) {
    i64 most = 1;
    for (int slot = 0; slot < query_slots; slot += slots) {
      const int rows = std::min(slots, query_slots - slot);
      most = std::max(most, band_of(problem, {slot, slot + rows}, {0, key_slots}).tiles_before(rows));
    }
    return most;
  };
  const int slots = longest_run(query_slots, least, room, head_tiles);
  return {evenly(problem.batch * problem.kv_heads, room / head_tiles(slots)), slots, head_tiles(slots)};
}

class ForwardStripPass : Sm90Pass {
 public:
  using Sm90Pass::Sm90Pass;

  void add_launches() {
    using sm90::kStripTile;
    stage_outputs();
    plan_.tile_q = plan_.tile_kv = kStripTile;
    weights_ = {{.producer_registers = 40}, padded(problem_.dim), padded(problem_.dim_v)};
    values_ = {weights_.warpgroups, weights_.dim, weights_.dim_v};

    const auto [units, slots, head_tiles] = forward_strip_size(problem_, device_);
    const i64 tiles = i64{units} * problem_.group.value * head_tiles;
    sm90::ForwardStripParams params{.common = common_params()};
    sm90::Strip& strip = params.strip;
    strip.weights = plan_.workspace.take<u8>(tiles * sm90::kStripTileBytes);
    params.sums = plan_.workspace.take<u8>(tiles * sm90::kTileSumsBytes);
    counters_ = plan_.workspace.take<int>(2);
    if (variant_.ragged || variant_.mapped) plan_.clears.push_back({counters_, sizeof(int)});
    params.common.tile_map = tile_map(kStripTile, kStripTile, false);

    strip.key_slots = {0, ceil_div(problem_.seq_kv, kStripTile)};
    strip.query_span = slots;
    const int all_units = problem_.batch * problem_.kv_heads;
    const int query_slots = ceil_div(problem_.seq_q, kStripTile);
    for (strip.first_unit = 0; strip.first_unit < all_units; strip.first_unit += units) {
      strip.units = std::min(units, all_units - strip.first_unit);
      for (int slot = 0; slot < query_slots; slot += slots) {
        strip.query_slots = {slot, std::min(slot + slots, query_slots)};
        strip.band = band_of(problem_, strip.query_slots, strip.key_slots);
        strip.head_tiles = strip.band.start_of(strip.query_slots.end - slot);
        add_weights(params);
        add_values(params);
      }
    }
    writebacks_.add_to(plan_);
  }

 private:
  void add_weights(sm90::ForwardStripParams& params) {
    params.common.schedule.counter = variant_.ragged || variant_.mapped ? counters_ : nullptr;
    params.other_counter = counters_ + 1;
    for (const sm90::Input input : {sm90::kQ, sm90::kK})
      map_input(params.common, input, sm90::kStripTile, sm90::kGroupRows);
    add_launch({"forward_weights", "sm90/wide/weights.cuh"}, weights_, variant_, params,
               device_.multiprocessors);
  }

  void add_values(sm90::ForwardStripParams& params) {
    sm90::Strip& strip = params.strip;
    const i64 steps = i64{sm90::slices_of(values_.dim_v)} * problem_.group.value * strip.head_tiles;
    strip.section_units = section_units(strip, steps, strip.band.longest_row(), device_);
    params.common.schedule.counter = counters_ + 1;
    params.other_counter = counters_;
    for (const sm90::Input input : {sm90::kQ, sm90::kK, sm90::kV})
      map_input(params.common, input, sm90::kGroupRows, sm90::kGroupRows);

    // With only what the kernel depends on, so that many variants share it.
    const auto* const functions = std::exchange(call_.functions, nullptr);
    add_launch({"forward_values", "sm90/wide/values.cuh"}, values_,
               {.element = variant_.element,
                .batch_axes = variant_.batch_axes,
                .ragged = variant_.ragged,
                .mapped = variant_.mapped,
                .mask_tensor = variant_.masks_keys(),
                .exact_scores = variant_.exact_scores,
                .sinks = variant_.sinks,
                .dropout = variant_.dropout,
                .max_scores = variant_.max_scores},
               params, device_.multiprocessors);
    call_.functions = functions;
  }

  int* counters_ = nullptr;
  sm90::StripWeightsConfig weights_;
  sm90::StripValuesConfig values_;
};

// Strips make the scores once whatever the output's width, and spread few queries over more blocks. But they
// take memory, so they must be clearly quicker. Times are in microseconds, and fitted to an H200.
bool strips_pay(const Call& call, const DeviceFacts& device) {
  using sm90::kStripTile;
  const Problem& problem = call.problem;
  const int rows = ceil_div(problem.seq_q, kStripTile);
  const sm90::Band band = band_of(problem, {0, rows}, {0, ceil_div(problem.seq_kv, kStripTile)});
  const int longest = band.longest_row();
  // The way decides the rounding, so a deterministic call takes that of a large batch, whatever its own.
  const double heads = call.deterministic ? 1 << 16 : static_cast<double>(problem.batch) * problem.heads;
  const double tiles = heads * static_cast<double>(band.tiles_before(rows));
  // A mask may leave few tiles, and strips look at each of the others.
  const double shown = needs_tile_map(call) ? std::min(8.0 / std::max(longest, 1), 1.0) : 1;
  // Of the block that has most to do, if each row's tiles are walked by `walkers` items.
  const auto steps = [&](double walkers) {
    const double rounds = heads * rows * walkers / device.multiprocessors;
    const double even = tiles * walkers / device.multiprocessors;
    const bool tapers = 4 * tiles < 3 * heads * rows * longest;
    return shown * (tapers ? std::max<double>(even, longest) : even * std::ceil(rounds) / rounds);
  };

  const int dim = padded(problem.dim);
  const int dim_v = padded(problem.dim_v);
  const double walkers = static_cast<double>(ceil_div(problem.seq_q, sm90::kGroupRows)) / rows;
  const int launches = sm90::slices_of(dim_v, 2 * sm90::kWidestProduct);
  // A deep tile of queries leaves the rings little room.
  const double column = 0.0031 + 0.0019 * std::max(dim - 512, 0) / 512;
  const double fused = 5 * launches + steps(walkers) * column * (launches * dim + dim_v);

  const double weights = std::ceil(tiles / device.multiprocessors) * (1 + shown * 0.0057 * dim);
  const double values = steps(sm90::slices_of(dim_v)) * 0.0058 * sm90::slice_width(dim_v);
  const double strips = std::ceil(tiles * sm90::kStripTileBytes / (kForwardRoom << 20));
  return 1.1 * (weights + values + 7 * strips) < fused;
}

// Where the sequences of a packed call lie is not known here, so its strips would have room for all pairs.
bool suits_forward_strips(const Call& call, const DeviceFacts& device) {
  const Problem& problem = call.problem;
  if (problem.packed() || problem.batch == 0 || problem.heads == 0 || problem.seq_q == 0 ||
      problem.seq_kv == 0)
    return false;
  // One tile of a group's queries must fit, or be no more than fills the GPU.
  const i64 group = problem.group.value;
  const bool fits = group * sm90::slices_of(padded(problem.dim_v)) <= device.multiprocessors ||
                    group * ceil_div(problem.seq_kv, sm90::kStripTile) * sm90::kStripTileBytes <= kForwardRoom
                                                                                                      << 20;
  int suits = int{fits && strips_pay(call, device)};
  device.overrides.apply("forward.", {{"in_strips", &suits}});
  return suits != 0;
}

}  // namespace

// A launch makes one slice of the output's columns. Slices are equal, so the last may overlap the one before.
void plan_sm90_wide_forward(Plan& plan, const Call& call, const DeviceFacts& device) {
  if (suits_forward_strips(call, device)) return ForwardStripPass(plan, call, device).add_launches();
  const int columns = padded(call.problem.dim_v);
  const int slices = sm90::slices_of(columns, 2 * sm90::kWidestProduct);
  const int width = sm90::slice_width(columns, 2 * sm90::kWidestProduct);
  for (int n = 0; n < slices; ++n) {
    const int first = std::min(n * width, columns - width);
    Call slice = call;
    Problem& problem = slice.problem;
    problem.dim_v = std::min(width, problem.dim_v - first);
    for (View* view : {&problem.v, &problem.out}) {
      if (*view) view->data = static_cast<u16*>(view->data) + first * view->column_stride;
    }
    const std::size_t notes = plan.notes.size();
    WideForwardPass(plan, slice, device).add_launches();
    if (n + 1 < slices) plan.notes.resize(notes);  // the last slice repeats them
  }
}

}  // namespace foveal::plan
