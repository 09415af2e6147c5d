// The tiles of the Hopper kernels that keep a tile of keys, and the way that dQ takes.
#include <algorithm>
#include <cmath>

#include "plan/sm90_fit.hpp"

namespace foveal::plan {
namespace {

using sm90::BackwardConfig;
using sm90::kGroupRows;

class BackwardChoice {
 public:
  BackwardChoice(const TileQuery& query, const Variant& variant, const DeviceFacts& device)
      : query_(query), variant_(variant), device_(device) {}

  BackwardConfigs configs(Wanted wanted) const {
    BackwardConfigs configs = configs_with_dq(wanted);
    if (!configs.main.sums_dq() || query_.seq_kv == 0 || !makes_dq_apart()) return configs;
    configs = configs_with_dq({false, wanted.dk, wanted.dv, wanted.dk || wanted.hooks, wanted.hooks});
    configs.separate_dq = true;
    return configs;
  }

 private:
  int overridden(const char* name, int value) const {
    device_.overrides.apply("backward.", {{name, &value}});
    return value;
  }

  bool has_short_items() const {
    return query_.seq_q <= 1024 || ((query_.has_documents || query_.has_window()) && query_.seen <= 512);
  }

  bool has_narrow_blocks() const {
    return query_.seq_kv > 128 && takes_one_consumer(query_, query_.blocks.keys);
  }

  // Two more products cost less than the float32 sums where a query sees few keys, and the softmax is cheap.
  bool makes_dq_apart() const {
    const int seen = query_.seen + (query_.seen == query_.band && query_.has_window() ? 128 : 0);
    // Under a diagonal, the items of a group's heads soon stop sharing the sums in L2.
    const bool drifts = query_.group > 1 && query_.tapers() && !query_.has_window() && query_.dim > 64;
    // Where dV is made apart, heads of up to 192 then have registers for taller tiles.
    const bool leaves_room = most_queries(query_.dim + query_.dim_v) < 48 &&
                             most_queries(std::max(query_.dim, query_.dim_v)) >= 96;
    const bool plain =
        !variant_.exact_scores && !variant_.dropout && (!variant_.mapped || query_.has_documents);
    const int most_seen = variant_.mapped ? (drifts ? 11 : 4) : (drifts ? 8 : 5);  // for each column
    const bool joins_dv = most_queries(query_.dim + query_.dim_v) == 32;
    const bool pays = joins_dv || (plain && query_.dim >= 64 &&
                                   (seen <= most_seen * std::min(query_.dim, 128) || leaves_room));
    // One consumer has no registers for a whole tile of dQ, and would add to the sums twice as often.
    return (query_.deterministic && !can_take_turns()) ||
           overridden("separate_dq", int{pays || has_narrow_blocks()}) != 0;
  }

  // A tile of keys must know which others come before it, whatever the lengths on the GPU say. And it must
  // not reach a group's next head sooner than they do, or it would wait for most of its time. So it would
  // under a short diagonal.
  bool can_take_turns() const {
    return !variant_.dropout && !variant_.mapped && !query_.packed && query_.band > 0 &&
           ((query_.group == 1 && query_.seen > 512) || !query_.tapers() || query_.band < query_.seq_kv / 4);
  }

  BackwardConfigs configs_with_dq(Wanted wanted) const {
    BackwardConfigs configs;
    const bool dv_apart =
        overridden("separate_dv", int{most_queries(query_.dim + query_.dim_v) < (wanted.dq ? 48 : 32)}) != 0;
    BackwardConfig& c = configs.main = tiles(dv_apart, wanted.dq);
    configs.separate_dv = dv_apart && wanted.dv && wanted.ds;
    c.uses_ds = int{wanted.ds};
    c.makes_dk = int{wanted.dk};
    c.makes_dv = int{wanted.dv && !configs.separate_dv};
    c.dq_route = wanted.dq ? dq_route(c.tile_kv()) : sm90::kNoDq;
    c.dq_in_turns = int{query_.deterministic && c.sums_dq() && can_take_turns()};
    while (c.tile_q > 16 && !fits(c, variant_, device_)) c.tile_q -= 16;
    const bool has_labels = variant_.mapped && query_.has_documents;
    const bool is_long =
        (!has_short_items() && !(has_labels && c.dim == 64)) || (c.dim <= 48 && query_.seen >= 1024);
    c.warpgroups.take_turns =
        int{c.key_blocks == 1 && is_long && c.makes_dv != 0 && (wanted.dq || c.dim > 64)};
    c.early_stats =
        has_spare_registers(c) && !(c.writes_dq() && c.dim <= 64) ? std::min(c.tile_q / 16, 4) : 0;
    const bool ends_within_a_tile = variant_.ragged || query_.seq_kv % c.tile_kv() != 0;
    c.masks_by_warp = int{is_plain() && !query_.packed && query_.seq_kv <= 1024 && ends_within_a_tile &&
                          (c.key_blocks == 1 || c.tile_q < 64)};
    if (!query_.deterministic && query_.seq_kv > 0) cut_items(configs);

    if (configs.separate_dv) {
      configs.dv = c;
      configs.dv.uses_ds = configs.dv.makes_dk = 0;
      configs.dv.makes_dv = 1;
      configs.dv.dq_route = sm90::kNoDq;
      configs.dv.dq_in_turns = 0;
      configs.dv.warpgroups.take_turns = int{c.dim > 192};
      complete(configs.dv, configs);
    }
    complete(c, configs);
    return configs;
  }

  // The queries whose scores fit in a consumer's registers beside that many columns of dK and dV.
  int most_queries(int columns) const {
    const int budget = is_heavy_beyond_key_bias(query_, variant_) ? 176 : 192;  // of 232 or 240
    const int score_copies = 2 + int{variant_.options.any()} + int{query_.has_score_function};
    return (2 * budget - columns) / score_copies / 16 * 16;
  }

  // Dropout and atomics for a bias's gradient together leave few registers.
  bool has_dropout_and_atomics() const {
    return variant_.dropout &&
           std::any_of(variant_.bias, variant_.bias + kMaxBiases,
                       [](const BiasKind& bias) { return bias.gradient == BiasGradient::kSummedPairs; });
  }

  bool has_spare_registers(const BackwardConfig& c) const {
    const int columns = c.key_blocks * (c.dim + c.dim_v);
    return (!variant_.exact_scores || (has_dropout_and_atomics() && columns <= 128)) &&
           query_.blocks.rows == 0 && (c.tile_q <= 64 || !variant_.dropout) && c.warpgroups.consumers < 3;
  }

  bool is_plain() const { return !variant_.exact_scores && !variant_.dropout && !variant_.mapped; }

  // Whether tiles of 128 queries would waste more at the ends of sequences than they gain.
  bool ends_badly() const {
    if (query_.packed) return query_.seq_q <= 400 * i64{query_.sequences};
    return query_.seq_kv > 256 && round_up(query_.seq_q, 128) >= 1.07 * round_up(query_.seq_q, 64);
  }

  struct Keys {
    int consumers, key_blocks;
  };

  // The first row that applies.
  Keys keys(int columns) const {
    const int keys = query_.seq_kv;
    const bool roomy = most_queries(2 * columns) >= 64 && variant_.bias_words() == 1;
    const std::pair<bool, Keys> table[] = {
        // One block holds all keys, or takes them in two turns, so that dQ needs no float32 sums.
        {keys <= 64 && std::max(query_.dim, query_.dim_v) <= 64, {1, 1}},
        {keys <= 128, {2, 1}},
        {has_narrow_blocks(), {1, 1}},
        {keys <= 256 && roomy, {2, 2}},
        {keys > 256 && keys <= 384 && columns <= 64 && most_queries(0) == 192 && roomy, {3, 2}},
        {keys > 384 && keys <= 512 && roomy && !query_.triangular &&
             (variant_.biases > 0 || !variant_.dropout) && dq_route(256) == sm90::kDqPaired,
         {2, 2}},
        {true, {2, 1}}};
    return std::ranges::find(table, true, &std::pair<bool, Keys>::first)->second;
  }

  BackwardConfig tiles(bool dv_apart, bool makes_dq) const {
    int columns = dv_apart ? std::max(query_.dim, query_.dim_v) : query_.dim + query_.dim_v;
    const Keys row = dv_apart ? Keys{2, 1} : keys(columns);
    BackwardConfig c{warpgroups_of(row.consumers), query_.dim, query_.dim_v};
    if (!variant_.dropout && row.consumers < 3) c.warpgroups.producer_registers = 24;
    c.key_blocks = row.key_blocks;
    columns *= row.key_blocks;
    const bool may_be_tall = row.consumers == 2 && row.key_blocks == 1 && query_.dim <= 64 &&
                             !has_dropout_and_atomics() && variant_.bias_words() == 1 &&
                             !(is_plain() && query_.dim == 64 && ends_badly()) &&
                             overreach(128, query_.blocks.rows) < 1.2 * overreach(64, query_.blocks.rows);
    c.tile_q = may_be_tall && most_queries(columns) >= 128 ? 128 : std::clamp(most_queries(columns), 16, 64);
    if (row.consumers == 3) c.tile_q = 64;
    // Both consumers then have a block of dQ, transposed, in every step.
    if (is_plain() && makes_dq && !query_.triangular && !query_.packed && !query_.deterministic &&
        row.key_blocks == 1 && query_.dim >= 80 && std::max(query_.dim, query_.dim_v) <= 96 &&
        std::min(query_.seq_q, query_.seq_kv) >= 2048)
      c.tile_q = 80;
    if (dv_apart && !makes_dq && !variant_.exact_scores && most_queries(columns) >= 96 &&
        query_.blocks.rows == 0)
      c.tile_q = 96;
    if (row.key_blocks == 2 && columns > 192 &&
        (variant_.streams_bias() || query_.seq_kv > 256 ||
         round_up(query_.seq_q, 48) < round_up(query_.seq_q, 64)))
      c.tile_q = 48;
    if (query_.seq_q < c.tile_q) c.tile_q = round_up(query_.seq_q, 16);
    c.dout_stages = c.bias_stages = c.ds_stages = 1;
    apply_overrides(c, device_);
    return c;
  }

  i64 items(int tile_kv) const { return query_.units / query_.group * ceil_div(query_.seq_kv, tile_kv); }
  i64 rounds(int tile_kv) const { return ceil_div<i64>(items(tile_kv), device_.multiprocessors); }

  sm90::DqRoute dq_route(int tile_kv) const {
    // The first tile of keys must visit every query.
    if (query_.seq_kv == 0 || query_.seq_kv > 2 * tile_kv || query_.packed || variant_.mapped)
      return sm90::kDqSummed;
    if (query_.seq_kv <= tile_kv) return sm90::kDqDirect;
    // Pairs are half as many to spread over the GPU, and the passes that they save take a third of the time.
    return overridden("paired", int{4 * rounds(2 * tile_kv) <= 3 * rounds(tile_kv)}) != 0 ? sm90::kDqPaired
                                                                                          : sm90::kDqSummed;
  }

  // Into the parts that finish first. Times are in steps of 64 queries.
  void cut_items(BackwardConfigs& configs) const {
    BackwardConfig& c = configs.main;
    const int turns = c.dq_route == sm90::kDqPaired ? 2 : 1;
    const double share = static_cast<double>(items(turns * c.tile_kv())) /
                         (device_.multiprocessors * c.warpgroups.blocks_per_sm);
    const int longest = query_.longest_q;
    const int queries = query_.has_window() ? std::min(longest, query_.band + c.tile_kv()) : longest;
    const double steps = query_.group * queries / 64.0;
    const bool tapers = query_.tapers() && queries == longest;
    // What the added launches take. Where the longest item is a guess, the gain must be larger.
    const double fixed = query_.has_documents ? 224 / std::sqrt(c.dim + c.dim_v) : 6;
    const auto time = [&](int parts) {
      const double mean = query_.has_documents ? 0.35 : 0.55;  // of the longest item
      double rounds = tapers ? std::max(mean * share * parts, 1.0) : std::ceil(share * parts);
      // Items of different lengths drift apart from head to head, and then no longer share L2.
      const int heads = std::min(ceil_div(query_.group, parts), 12);
      if (tapers && c.sums_dq() && query_.blocks.rows == 0)
        rounds *= 0.98 + 0.02 * heads + 0.05 * std::max(heads - 4, 0);
      // Adding takes longer than storing, and the sums must be zeroed and rounded.
      return turns * (parts == 1 ? rounds * (steps + 3) : rounds * (steps / parts + 5) + 7 * share) +
             (parts == 1 ? 0 : fixed);
    };
    double least = 0.92 * time(1);
    const auto consider = [&](int head_parts, int query_parts) {
      if (time(head_parts * query_parts) >= least) return;
      least = time(head_parts * query_parts);
      configs.head_parts = head_parts;
      configs.query_parts = query_parts;
      c.cuts_items = 1;
    };
    if (overridden("cuts_items", 1) == 0) return;
    for (int parts = 2; parts <= std::min(query_.group, 64); ++parts) {
      if (query_.group % parts == 0) consider(parts, 1);
    }
    for (int parts = 2; parts <= 32 && queries == query_.seq_q && !query_.packed && share <= 4;
         parts += parts < 8 ? 1 : parts)
      consider(query_.group, parts);
  }

  // Chooses how dQ is cut into blocks, and then the stages.
  void complete(BackwardConfig& c, const BackwardConfigs& parts) const {
    const bool ragged_blocks = c.tile_q % kGroupRows != 0 && (c.sums_dq() || c.tile_q < query_.seq_q);
    c.dq_transposed = int{c.dq_route != sm90::kNoDq && (ragged_blocks || (c.dim > 96 && c.dim % 128 != 0))};
    if (c.dq_blocks() == 1 && c.warpgroups.consumers == 2 && c.dq_transposed == 0 && c.dim % 128 == 0)
      c.dq_column_blocks = 2;
    if (c.dq_blocks() > c.warpgroups.consumers && c.dq_blocks() % c.warpgroups.consumers != 0)
      c.dq_column_blocks = 2;
    // The first and last rounds of items gain nothing.
    const Range spare = sm90::spare_warps(variant_, c.dq_in_turns);
    if (c.sums_dq() && !spare.empty() && parts.query_parts == 1 && !(query_.packed && has_short_items()) &&
        items(c.tile_kv()) * parts.head_parts >= 5LL * device_.multiprocessors)
      c.dq_zeroing = spare.end - spare.begin > 1 ? sm90::kZeroesAndFinishes : sm90::kZeroes;
    // A bias that is read once flushes L2, so the blocks of a head share Q, dO and dQ's sums only while in
    // step.
    if (query_.bias_is_read_once && c.sums_dq() && c.dq_in_turns == 0 && c.cuts_items == 0 &&
        !query_.triangular && !variant_.ragged && items(c.tile_kv()) >= 5LL * device_.multiprocessors)
      c.keeps_step = 30;
    // Zeros made a round early spare wide heads a wait, unless a stream of dS would push them out of L2.
    c.zeroes_ahead = int{c.dq_zeroing != sm90::kNoZeroing && c.dim > 64 && variant_.streamed_gradient() < 0};
    apply_overrides(c, device_);
    // Three shared buffers do the work of two for each.
    BackwardConfig sharing = c;
    sharing.ds_stages = 3;
    sharing.ds_replaces_bias = overridden("ds_replaces_bias", int{c.dim <= 64});
    if (sharing.ds_replaces_bias != 0 && variant_.streams_bias() && variant_.bias_words() == 1 &&
        c.shares_ds(variant_) && fits(sharing, variant_, device_))
      c = sharing;
    spend_shared_memory(c, variant_, device_,
                        {{&c.dout_stages, 2},
                         {&c.ds_stages, std::max(c.ds_stages, 2)},
                         {&c.bias_stages, 2},
                         {&c.kv_stages, has_short_items() ? 2 : 1},
                         {&c.q_stages, 3},
                         {&c.dout_stages, 3},
                         {&c.ds_stages, c.ds_replaces_bias != 0 ? 4 : 2}});
    if (!c.sums_dq()) c.dq_zeroing = sm90::kNoZeroing;  // whatever the overrides say
    // It holds the buffers for a step longer, which an item of one or two cannot hide.
    const bool pays = !c.sums_dq() && query_.seq_q > 2 * c.tile_q &&
                      !(c.dim <= 80 && is_plain() && query_.seq_kv > 128 && query_.seq_kv <= 256);
    c.stages_results = int{c.kv_stages == 2 && c.uses_ds != 0 && c.cuts_items == 0 &&
                           overridden("stages_results", int{pays}) != 0};
  }

  const TileQuery& query_;
  const Variant& variant_;
  const DeviceFacts& device_;
};

}  // namespace

BackwardConfigs backward_configs(const TileQuery& query, Wanted wanted, const Variant& variant,
                                 const DeviceFacts& device) {
  return BackwardChoice(query, variant, device).configs(wanted);
}

sm90::BiasSumConfig bias_sum_config(const TileQuery& query, int stat_tile, const Variant& variant,
                                    const DeviceFacts& device) {
  sm90::BiasSumConfig c{warpgroups_of(query.seq_q <= kGroupRows && query.dim + query.dim_v <= 128 ? 1 : 2),
                        query.dim, query.dim_v};
  const bool roomy = c.warpgroups.consumers == 2 && query.dim + query.dim_v <= 128 &&
                     !is_heavy_beyond_key_bias(query, variant) && !variant.mapped &&
                     variant.bias_words() == 1;
  c.tile_kv = fitted_tile(query.seq_kv, roomy ? 128 : 64, 32);
  c.stat_tile = stat_tile;
  if (!fits(c, variant, device)) c.tile_kv = 32;
  apply_overrides(c, device);
  spend_shared_memory(c, variant, device,
                      {{&c.stages, 2}, {&c.stages, 3}, {&c.bias_stages, 2}, {&c.stages, 4}});
  return c;
}

}  // namespace foveal::plan
