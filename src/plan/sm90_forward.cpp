// The launches of the Hopper forward pass, for plain calls and for the prompts of a cache.
#include <numeric>

#include "plan/key_copies.hpp"
#include "plan/sm90.hpp"
#include "plan/split.hpp"

namespace foveal::plan {
namespace {

constexpr int kUsualRows = 2 * sm90::kGroupRows;  // of a tile
constexpr int kLeastSplitKeys = 512;

// The queries of a sequence, as far as the host can tell. A server's batch is all alike, or else is bound by
// its prompts. A deterministic call must not depend on the batch.
int likely_queries(const Call& call) {
  const Problem& problem = call.problem;
  if (!problem.packed()) return problem.seq_q;
  if (call.deterministic) return 1 << 16;
  const int batch = std::max(problem.batch, 1);
  const bool alike = !problem.cache.present || problem.seq_q % batch == 0;
  return std::max(alike ? problem.seq_q / batch : problem.seq_q - batch + 1, 1);
}

// Those that the tiles for one head of K and V have, if each holds `heads` heads.
i64 padded_rows(const Call& call, int heads) {
  return i64{round_up(call.problem.group.value, heads)} * round_up(likely_queries(call), kUsualRows / heads);
}

// A bias in shared memory and dropout's stream belong to one head, and so may a tile map.
int heads_to_pack(const Call& call) {
  const Problem& problem = call.problem;
  if ((needs_tile_map(call) && !shares_tile_map(call)) || problem.biases > 0 || problem.dropout.enabled)
    return 1;
  int best = 1;
  for (const int heads : {2, 4, 8}) {
    if (padded_rows(call, heads) <= padded_rows(call, best)) best = heads;
  }
  // Where lengths are known only to the GPU, finer tiles are safer. Else packing must pay for its small
  // boxes.
  const bool pays = 6 * padded_rows(call, best) <= 5 * padded_rows(call, 1);
  if (pays || (problem.cache.present && problem.packed())) return best;
  // The fewer queries a tile has, the less it computes beyond a diagonal or a document's end.
  const bool has_edges = needs_tile_map(call) || problem.packed() || problem.bounds.left < kUnbounded ||
                         problem.bounds.right < kUnbounded;
  const int widest = std::max(problem.dim, problem.dim_v);
  const int most = widest > 64 && widest <= 96 ? 4 : 8;  // those do best with three consumers
  return has_edges && !problem.cache.present ? std::gcd(problem.group.value, most) : 1;
}

// The copy engine cannot widen float8, and is slow with boxes of fewer than 8 keys.
bool needs_gathering(const Problem& problem, const DeviceFacts& device) {
  if (!problem.cache.present) return false;
  int gathers = problem.k.type != problem.q.type || problem.k.row_stride == 0 || problem.v.row_stride == 0 ||
                (problem.cache.table && problem.cache.page_size.value % 8 != 0);
  device.overrides.apply("forward.", {{"gathers", &gathers}});
  return gathers != 0;
}

class ForwardPass : Sm90Pass {
 public:
  ForwardPass(Plan& plan, const Call& call, const DeviceFacts& device, int least_queries = 0)
      : Sm90Pass(plan, call, device), heads_(heads_to_pack(call)), least_queries_(least_queries) {}

  void add_launches(const Claims& claims = {}, int* counter = nullptr) {
    stage_outputs();
    variant_ = with_staged_bias(variant_);
    variant_.ragged = variant_.ragged || variant_.cached;
    const sm90::ForwardConfig config = choose_config();
    plan_.tile_q = config.tile_queries();
    plan_.tile_kv = config.tile_kv;

    sm90::ForwardParams params{.common = common_params(),
                               .packing = packing_of(problem_, heads_, config.tile_queries()),
                               .splitting = {.least_queries = least_queries_},
                               .claims = claims};
    sm90::CommonParams& common = params.common;
    schedule(params, config, counter);
    if (counter != nullptr) {
      common.schedule.overlap = Overlap::kWhole;
      common.schedule.counter = counter;
    }
    // Blocks that are started early land wherever there is room, and other calls then take up to a tenth
    // longer.
    common.schedule.lets_next_start = variant_.cached;
    common.tile_map = tile_map(config.tile_queries(), config.tile_kv, false);

    const int keys = config.page_rows != 0 ? config.page_rows : config.tile_kv;
    map_input(common, sm90::kQ, heads_ > 1 ? 16 : config.tile_q());
    if (config.gathers == 0) {
      map_input(common, sm90::kK, keys);
      map_input(common, sm90::kV, keys);
    } else {
      params.copies = add_key_copies(plan_, problem_, device_, least_queries_);
      if (params.copies.first_rows != nullptr) {
        map_copy(common, sm90::kK, params.copies.k, config.tile_kv);
        map_copy(common, sm90::kV, params.copies.v, config.tile_kv);
      }
    }
    if (config.stages_out != 0) map_input(common, sm90::kOut, 16);
    if (variant_.streams_bias()) map_input(common, sm90::kBias, config.tile_q(), config.tile_kv);
    if (!variant_.cached && config.splits == 0 && config.keeps_bias == 0)
      order_items(common, {config.tile_queries(), config.tile_kv}, config.warpgroups);
    add_launch({"forward", "sm90/forward/forward.cuh"}, config, variant_, params,
               key_walker_items(config, common.schedule));
    add_split_merge(plan_, problem_, device_, params.splitting, params.packing, config.dim_v);
    writebacks_.add_to(plan_);
  }

 private:
  void map_copy(sm90::CommonParams& common, sm90::Input input, const View& copy, int tile_kv) {
    common.steps[input] =
        add_map(input * sizeof(TensorMap), copy,
                extents_of(copy, {problem_.kv_heads, copy.rows, copy.columns}), tile_kv, copy.columns);
  }

  // 1 unless they save more than the merge takes, which is about as long as 1,024 keys at the head size 128.
  int splits(int tile_queries, int blocks_per_sm) const {
    const Packing packing = packing_of(problem_, heads_, tile_queries);
    const int count = splits_to_fill(call_, packing, {problem_, packing, least_queries_},
                                     device_.multiprocessors * blocks_per_sm, kLeastSplitKeys);
    const int sequences = problem_.packed() && !variant_.cached ? std::max(problem_.batch, 1) : 1;
    const i64 band = i64{problem_.bounds.left} + problem_.bounds.right + tile_queries;
    const i64 keys = std::min(most_keys(problem_) / sequences, band);
    return (keys - keys / count) * std::max(problem_.dim, 64) >= i64{1024} * 128 ? count : 1;
  }

  sm90::ForwardConfig choose_config() const {
    TileQuery query = key_walker_query();
    const int usual_splits = splits(kUsualRows / heads_, 1);
    if (heads_ > 1) {
      query.packed_heads = heads_;
      query.seq_q = static_cast<int>(std::min<i64>(i64{round_up(query.seq_q, 16)} * heads_, kUnbounded));
      if (!call_.deterministic)
        query.units = query.units / problem_.heads * packing_of(problem_, heads_, 1).groups.value;
    }
    query.units *= usual_splits;
    query.paged = static_cast<bool>(problem_.cache.table);
    query.gathers = needs_gathering(problem_, device_);
    sm90::ForwardConfig config = forward_config(query, variant_, device_);
    if (query.gathers) {
      config.gathers = config.page_rows = 1;
      config.loaders = 4;
      config.widens = int{problem_.k.type == Scalar::kF8};
    } else if (problem_.cache.table) {
      config.page_rows = std::gcd(problem_.cache.page_size.value, config.tile_kv);
      config.loaders = std::min(config.tile_kv / config.page_rows, 4);
      device_.overrides.apply("forward.", {{"loaders", &config.loaders}});
    }
    config.splits = int{usual_splits > 1 && config.keeps_bias == 0 &&
                        splits(config.tile_queries(), config.warpgroups.blocks_per_sm) > 1};
    return config;
  }

  void schedule(sm90::ForwardParams& params, const sm90::ForwardConfig& config, int* counter) {
    Schedule& schedule = params.common.schedule;
    if (heads_ == 1 && config.splits == 0 && !variant_.cached) {
      schedule = key_walker_schedule(config, counter);
      return;
    }
    const Packing& packing = params.packing;
    const QueryTileCount all(problem_, packing, least_queries_);
    const bool counted = variant_.cached && problem_.packed();
    // A cache has room for far more keys than most of its sequences hold.
    const i64 keys = std::min<i64>(problem_.seq_kv, variant_.cached ? problem_.seq_q + 8192 : kUnbounded);
    TiledAxis axis{packing.groups.value, problem_.seq_q, packing.queries,
                   2 * keys * (problem_.dim + problem_.dim_v) / packing.parts.value,
                   counted ? grid_of(all.most) : 0};
    if (config.splits == 0) {
      schedule = persistent_schedule(axis, config.warpgroups, !counted, counter);
      return;
    }
    Splitting& splitting = params.splitting;
    splitting.least_tiles = ceil_div(kLeastSplitKeys, config.tile_kv);
    splitting.most_splits = splits(packing.queries, config.warpgroups.blocks_per_sm);
    splitting.partitions = grid_of(all.most * splitting.most_splits);
    splitting.slots = 1;
    if (counted) splitting.likely_partitions = grid_of((all.full + 1) * splitting.most_splits);
    take_slots(plan_, splitting, packing, config.dim_v);
    // Those that have work come first, and are no more than the blocks.
    axis.heads *= splitting.most_splits;
    axis.unit_bytes = 0;
    if (problem_.packed()) axis.count = grid_of(all.most);
    schedule = balanced_schedule(problem_, axis, device_, !counted);
  }

  int heads_;  // in a tile
  int least_queries_;
};

}  // namespace

void plan_sm90_forward(Plan& plan, const Call& call, const DeviceFacts& device) {
  ForwardPass(plan, call, device).add_launches();
}

bool add_sm90_prompts(Plan& plan, const Call& call, const DeviceFacts& device, int least_queries,
                      const Claims& claims, int* zeroed_counter) {
  const Problem& problem = call.problem;
  const bool has_keys = problem.seq_kv > 0 && problem.batch > 0;
  if (device.capability != 90 || !device.overrides.family.empty() || !has_keys || is_wide(problem))
    return false;
  // The decoding kernel packs its rows exactly, and takes two and a half times as long for each.
  const i64 exact_rows = round_up(i64{likely_queries(call)} * problem.group.value, i64{kUsualRows});
  if (2 * padded_rows(call, heads_to_pack(call)) > 5 * exact_rows) return false;
  ForwardPass(plan, call, device, least_queries).add_launches(claims, zeroed_counter);
  return true;
}

}  // namespace foveal::plan
