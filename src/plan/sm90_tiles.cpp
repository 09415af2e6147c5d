#include "plan/sm90_tiles.hpp"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <utility>

#include "foveal/errors.hpp"

namespace foveal::plan {
namespace {

using sm90::BackwardConfig;
using sm90::ForwardConfig;
using sm90::kGroupRows;
using sm90::Team;

void apply_overrides(const char* pass, Team& team, Members members) {
  override_members(pass, members);
  override_members(pass, {{"consumers", &team.consumers},
                          {"blocks_per_sm", &team.blocks_per_sm},
                          {"producer_registers", &team.producer_registers},
                          {"take_turns", &team.take_turns}});
}

void apply_overrides(ForwardConfig& c) {
  apply_overrides(c.holds_dout != 0 ? "backward.dq_" : "forward.", c.team,
                  {{"tile_kv", &c.tile_kv},
                   {"q_stages", &c.q_stages},
                   {"k_stages", &c.k_stages},
                   {"v_stages", &c.v_stages},
                   {"bias_stages", &c.bias_stages},
                   {"guesses", &c.guesses},
                   {"draws_ahead", &c.draws_ahead},
                   {"stages_out", &c.stages_out}});
}

void apply_overrides(BackwardConfig& c) {
  apply_overrides("backward.", c.team,
                  {{"tile_q", &c.tile_q},
                   {"key_blocks", &c.key_blocks},
                   {"kv_stages", &c.kv_stages},
                   {"q_stages", &c.q_stages},
                   {"dout_stages", &c.dout_stages},
                   {"bias_stages", &c.bias_stages},
                   {"ds_stages", &c.ds_stages},
                   {"early_stats", &c.early_stats},
                   {"upkeep", &c.dq_upkeep},
                   {"dq_transposed", &c.dq_transposed},
                   {"dq_splits", &c.dq_splits}});
}

void apply_overrides(sm90::BiasSumConfig& c) {
  apply_overrides("backward.sum_", c.team, {{"tile_kv", &c.tile_kv}, {"stages", &c.stages}});
}

template <class Layout, class Config>
bool fits(const Config& config, const Variant& variant, const DeviceFacts& device) {
  return has_room(device, Layout(config, variant).bytes, config.team.blocks_per_sm);
}

// Makes each change in turn, if shared memory has room for it.
template <class Layout, class Config>
void spend_shared_memory(Config& config, const Variant& variant, const DeviceFacts& device,
                         std::initializer_list<std::pair<int*, int>> wishes) {
  for (const auto& [member, value] : wishes) {
    const int before = std::exchange(*member, value);
    if (!fits<Layout>(config, variant, device)) *member = before;
  }
  apply_overrides(config);
  if (!fits<Layout>(config, variant, device)) throw Unsupported("These tiles do not fit in shared memory.");
}

Team team_of(int consumers) {
  return {.consumers = consumers,
          .blocks_per_sm = consumers == 1 ? 2 : 1,
          .producer_registers = consumers >= 3 ? 32 : 40};
}

struct ForwardRow {
  int dim;  // up to
  int consumers, tile_kv;
  double speed;  // of a busy multiprocessor, against the best row for that head size
};

// Registers hold tile_kv * 3 / 4 + dim / 2 values, of 232 with two consumers, 160 with three, 112 with four.
// Up to 96 columns a warp's own latencies are the limit, and more consumers hide them.
constexpr ForwardRow kForwardTable[] = {
    {64, 4, 64, 1.0},   {64, 3, 128, 0.97}, {64, 2, 128, 0.83}, {64, 1, 128, 0.55},  //
    {80, 3, 112, 1.0},  {80, 2, 128, 0.85}, {80, 1, 64, 0.5},                        //
    {96, 3, 96, 1.0},   {96, 2, 128, 0.92}, {96, 1, 64, 0.5},                        //
    {128, 2, 128, 1.0}, {128, 1, 64, 0.55},                                          //
    {192, 2, 96, 1.0},  // shared memory is the limit
    {256, 2, 80, 1.0},  // likewise
};

// The row that finishes first, counting the multiprocessors and the rows of tiles that it leaves idle.
ForwardRow forward_row(const TileQuery& query, const Variant& variant, const DeviceFacts& device) {
  const int widest = std::max(query.dim, query.dim_v);
  // A streamed bias needs the shared memory that more consumers would take.
  const int most_consumers = is_heavy(query, variant) || (variant.streams_bias() && widest > 32) ? 2
                             : variant.streams_bias() || variant.mapped || variant.out_residual  ? 3
                                                                                                 : 4;
  const ForwardRow* best = nullptr;
  double least = 0;
  for (const ForwardRow& row : kForwardTable) {
    if (row.dim < widest || row.consumers > most_consumers || (best && row.dim != best->dim)) continue;
    const int rows = row.consumers * kGroupRows;
    const auto lines = static_cast<double>(query.units * ceil_div(query.seq_q, rows));
    const double share = lines / device.multiprocessors;
    // Lines of all lengths even out, but the longest is twice the mean.
    const double rounds = query.triangular && query.seq_q > rows ? std::max(share, 2.0) : std::ceil(share);
    const double time = rounds * rows / row.speed;
    if (best && time >= least) continue;
    best = &row;
    least = time;
  }
  return *best;
}

// Keeps a line of the bias in shared memory, if it fits and a block would use it for many lines.
void keep_shared_bias(ForwardConfig& c, const TileQuery& query, const Variant& variant,
                      const DeviceFacts& device) {
  constexpr int kLeastUses = 4;
  const int lines = ceil_div(query.seq_q, c.tile_q());
  const int blocks = device.multiprocessors * c.team.blocks_per_sm;
  ForwardConfig kept = c;
  kept.bias_stages = ceil_div(query.seq_kv, c.tile_kv);
  // Each block has the same line throughout, so lines must be alike and divide the blocks well.
  kept.keeps_bias = int{variant.streams_bias() && query.bias_sharers >= 2 * kLeastUses &&
                        (!query.triangular || lines == 1) &&
                        query.units * lines >= i64{kLeastUses} * blocks && 16 * (blocks % lines) <= blocks};
  override_members("forward.", {{"keeps_bias", &kept.keeps_bias}});
  if (kept.keeps_bias != 0 && kept.bias_stages <= 8 && fits<sm90::ForwardLayout>(kept, variant, device))
    c = kept;
}

}  // namespace

ForwardConfig forward_config(const TileQuery& query, const Variant& variant, const DeviceFacts& device) {
  const ForwardRow row = forward_row(query, variant, device);
  ForwardConfig c{team_of(row.consumers), query.dim, query.dim_v};
  // Keep words and bias slabs are 32 keys wide.
  const int step = variant.dropout || variant.streams_bias() ? 32 : 16;
  // Three consumers hold a bias beside their scores only in smaller tiles.
  const bool narrow_bias = variant.streams_bias() && row.consumers == 3;
  c.tile_kv = fitted_tile(query.seq_kv, (narrow_bias ? 96 : row.tile_kv) / step * step, step);
  c.q_stages = c.bias_stages = 1;
  c.stages_out = 0;
  // ALiBi's maxima grow with every tile.
  c.guesses = int{query.seq_kv > c.tile_kv && !variant.alibi && !is_heavy(query, variant) && row.dim <= 192 &&
                  !(variant.dropout && row.consumers < 3) && (!variant.streams_bias() || narrow_bias)};
  // Where consumers' lines differ in length, or are short, a rotation only makes them wait.
  const bool uneven = query.triangular && query.seq_kv <= 2048 && row.consumers > 2;
  c.team.take_turns = int{!uneven && !narrow_bias && query.seq_kv > c.tile_kv};
  apply_overrides(c);
  while (c.tile_kv > 32 && !fits<sm90::ForwardLayout>(c, variant, device))
    c.tile_kv = (c.tile_kv - 1) / 32 * 32;
  keep_shared_bias(c, query, variant, device);
  const auto bias_stages = [&c](int stages) { return c.keeps_bias != 0 ? c.bias_stages : stages; };
  // The copy engine must not overtake the parked sums of a precise call.
  spend_shared_memory<sm90::ForwardLayout>(c, variant, device,
                                           {{&c.bias_stages, bias_stages(2)},
                                            {&c.k_stages, 2 + c.guesses},
                                            {&c.q_stages, 2},
                                            {&c.stages_out, int{!variant.out_residual}},
                                            {&c.k_stages, 3},
                                            {&c.v_stages, 3},
                                            {&c.bias_stages, bias_stages(3)},
                                            {&c.q_stages, 3},
                                            {&c.k_stages, 4},
                                            {&c.v_stages, 4}});
  return c;
}

namespace {

sm90::DqRoute dq_route(const BackwardConfig& c, const TileQuery& query, const Variant& variant,
                       const DeviceFacts& device) {
  // The first tile of keys must visit every query.
  if (query.seq_kv == 0 || query.seq_kv > 2 * c.tile_kv() || query.packed || variant.mapped)
    return sm90::kDqSummed;
  if (query.seq_kv <= c.tile_kv()) return sm90::kDqDirect;
  // Pairs are half as many to spread over the GPU, and the passes that they save take a quarter of the time.
  const auto rounds = [&](i64 lines) {
    return ceil_div<i64>(lines * query.units / query.group, device.multiprocessors);
  };
  int paired = int{8 * rounds(1) <= 5 * rounds(2)};
  override_members("backward.", {{"paired", &paired}});
  return paired != 0 ? sm90::kDqPaired : sm90::kDqSummed;
}

// Chooses how dQ is cut into pieces, and then the stages.
void complete(BackwardConfig& c, const TileQuery& query, const Variant& variant, const DeviceFacts& device) {
  if (c.dq_route != sm90::kNoDq) c.dq_route = dq_route(c, query, variant, device);
  c.dq_transposed = int{c.dq_route != sm90::kNoDq &&
                        ((c.tile_q % kGroupRows != 0 && c.tile_q < query.seq_q) ||
                         (c.sums_dq() && c.tile_q % kGroupRows != 0) || (c.dim > 96 && c.dim % 128 != 0))};
  c.dq_splits = 1;
  if (c.dq_pieces() == 1 && c.team.consumers == 2 && c.dq_transposed == 0 && c.dim % 128 == 0)
    c.dq_splits = 2;
  if (c.dq_pieces() > c.team.consumers && c.dq_pieces() % c.team.consumers != 0) c.dq_splits = 2;
  // The first and last rounds of lines gain nothing.
  const Range spare = sm90::spare_warps(variant);
  const i64 lines = query.units / query.group * ceil_div(query.seq_kv, c.tile_kv());
  if (c.sums_dq() && !spare.empty() && lines >= 5LL * device.multiprocessors)
    c.dq_upkeep = spare.end - spare.begin > 1 ? sm90::kZeroesAndFinishes : sm90::kZeroes;
  apply_overrides(c);
  const int kv_stages = query.seq_q <= 1024 ? 2 : 1;
  spend_shared_memory<sm90::BackwardLayout>(c, variant, device,
                                            {{&c.dout_stages, 2},
                                             {&c.ds_stages, 2},
                                             {&c.bias_stages, 2},
                                             {&c.kv_stages, kv_stages},
                                             {&c.q_stages, 3},
                                             {&c.dout_stages, 3}});
  c.stages_results = int{c.kv_stages == 2 && c.uses_ds != 0};
  override_members("backward.", {{"stages_results", &c.stages_results}});
}

}  // namespace

BackwardConfigs backward_configs(const TileQuery& query, Wanted wanted, const Variant& variant,
                                 const DeviceFacts& device) {
  // Of a consumer's 232 registers, these are left for sums and scores.
  const int budget = is_heavy(query, variant) ? 176 : 192;
  const int score_copies = 2 + int{variant.softcap} + int{query.has_score_function};
  const auto most_queries = [&](int columns) { return (2 * budget - columns) / score_copies / 16 * 16; };

  BackwardConfigs configs;
  BackwardConfig& c = configs.main;
  const int widest = std::max(query.dim, query.dim_v);
  c = {team_of(query.seq_kv <= kGroupRows && widest <= 64 ? 1 : 2), query.dim, query.dim_v};
  c.uses_ds = int{wanted.ds};
  c.makes_dk = int{wanted.dk};
  c.makes_dv = int{wanted.dv};
  c.dq_route = wanted.dq ? sm90::kDqSummed : sm90::kNoDq;
  c.dout_stages = c.bias_stages = c.ds_stages = 1;
  if (!variant.dropout) c.team.producer_registers = 24;

  int columns = query.dim + query.dim_v;
  int apart = int{most_queries(columns) < 48};
  override_members("backward.", {{"separate_dv", &apart}});
  if (apart != 0) {
    configs.separate_dv = wanted.dv && wanted.ds;
    if (configs.separate_dv) c.makes_dv = 0;
    columns = widest;
  } else if (query.seq_kv > 128 && query.seq_kv <= 256 && most_queries(2 * columns) >= 64) {
    c.key_blocks = 2;  // then one block holds all keys
    columns *= 2;
  } else if (query.seq_kv > 256 && query.seq_kv <= 384 && columns <= 64 && budget == 192 &&
             score_copies == 2) {
    c.team = team_of(3);  // likewise
    c.key_blocks = 2;
  } else if (columns <= 96 && !query.triangular && !variant.exact_scores && query.seq_kv >= 1024 &&
             query.units * query.seq_kv >= 256LL * device.multiprocessors) {
    c.key_blocks = 2;  // halves the traffic of Q, dO and dQ, which is the limit with narrow heads
    columns *= 2;
  }
  c.tile_q = std::clamp(most_queries(columns), 16, c.team.consumers == 2 && c.key_blocks == 1 ? 128 : 64);
  if (c.tile_q > 64 && c.tile_q < 128) c.tile_q = 64;
  // Dropout and atomics for a bias's gradient together leave no registers for more.
  const bool crowded =
      variant.dropout && std::any_of(variant.bias, variant.bias + kMaxBiases, [](const BiasKind& bias) {
        return bias.gradient == BiasGradient::kSummedPairs;
      });
  if (query.dim > 64 || crowded) c.tile_q = std::min(c.tile_q, 64);
  if (query.seq_q < c.tile_q) c.tile_q = round_up(query.seq_q, 16);
  apply_overrides(c);
  while (c.tile_q > 16 && !fits<sm90::BackwardLayout>(c, variant, device)) c.tile_q -= 16;

  c.team.take_turns = int{c.key_blocks == 1 && query.seq_q > 1024 && c.makes_dv != 0};
  const bool has_spare_registers = (!variant.exact_scores || (crowded && columns <= 128)) &&
                                   !variant.mapped && (c.tile_q <= 64 || !variant.dropout) &&
                                   c.team.consumers < 3;
  c.early_stats = has_spare_registers ? std::min(c.tile_q / 16, 4) : 0;

  if (configs.separate_dv) {
    configs.dv = c;
    configs.dv.uses_ds = configs.dv.makes_dk = 0;
    configs.dv.makes_dv = 1;
    configs.dv.dq_route = sm90::kNoDq;
    complete(configs.dv, query, variant, device);
  }
  complete(c, query, variant, device);
  return configs;
}

DqConfig dq_config(const TileQuery& query, const Variant& variant, const DeviceFacts& device) {
  const bool light =
      !is_heavy(query, variant) && !variant.softcap && !variant.streams_bias() && !variant.mapped;
  ForwardConfig c{team_of(light && query.dim <= 64 && query.seq_q > 2 * kGroupRows ? 3 : 2), query.dim,
                  query.dim_v};
  // Registers hold dQ, and for every four keys: two each of S and dP, and one of the rounded dS.
  const int budget = (c.team.consumers == 3 ? 112 : is_heavy(query, variant) ? 176 : 192) - query.dim / 2;
  const int each =
      5 + 2 * int{variant.softcap} + 2 * int{query.has_score_function} + int{variant.streams_bias()};
  const int step = variant.dropout || variant.streams_bias() ? 32 : 16;
  c.tile_kv = fitted_tile(query.seq_kv, std::clamp(4 * budget / each / step * step, 32, 128), step);
  c.holds_dout = c.q_stages = c.v_stages = c.bias_stages = 1;
  c.stages_out = 0;
  apply_overrides(c);
  while (c.tile_kv > 32 && !fits<sm90::ForwardLayout>(c, variant, device))
    c.tile_kv = (c.tile_kv - 1) / 32 * 32;
  spend_shared_memory<sm90::ForwardLayout>(c, variant, device,
                                           {{&c.k_stages, 3},
                                            {&c.v_stages, 2},
                                            {&c.bias_stages, 2},
                                            {&c.q_stages, 2},
                                            {&c.k_stages, 4},
                                            {&c.v_stages, 3}});
  return {c};
}

sm90::BiasSumConfig bias_sum_config(const TileQuery& query, int stat_tile, const Variant& variant,
                                    const DeviceFacts& device) {
  sm90::BiasSumConfig c{team_of(query.seq_q <= kGroupRows && query.dim + query.dim_v <= 128 ? 1 : 2),
                        query.dim, query.dim_v};
  const bool roomy =
      c.team.consumers == 2 && query.dim + query.dim_v <= 128 && !is_heavy(query, variant) && !variant.mapped;
  c.tile_kv = fitted_tile(query.seq_kv, roomy ? 128 : 64, 32);
  c.stat_tile = stat_tile;
  apply_overrides(c);
  spend_shared_memory<sm90::BiasSumLayout>(
      c, variant, device, {{&c.stages, 2}, {&c.stages, 3}, {&c.bias_stages, 2}, {&c.stages, 4}});
  return c;
}

}  // namespace foveal::plan
