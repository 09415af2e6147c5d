// The launches of the Hopper backward pass: statistics, the main kernel, and the rounding of float32 sums.
#include "plan/sharing.hpp"
#include "plan/sm90.hpp"

namespace foveal::plan {
namespace {

using sm90::BackwardConfig;
using sm90::BackwardParams;

class BackwardPass : Sm90Pass {
 public:
  using Sm90Pass::Sm90Pass;

  void add_launches() {
    settling_ = problem::settling_of(given_, true);
    const Wanted wanted = route_gradients([this](int n) {
      const bool own = sums_on_chip(gradients_.bias[n]);
      if (own) summed_on_chip_.push_back(n);
      return own;
    });
    TileQuery query = tile_query();
    query.bias_is_read_once = bias_is_read_once();
    const BackwardConfigs configs = backward_configs(query, wanted, variant_, device_);
    const BackwardConfig& config = configs.main;
    plan_.tile_q = config.tile_q;
    plan_.tile_kv = config.tile_kv();

    QueryPassParams query_params =
        query_pass_params(config.tile_q, config.sums_dq() ? config.dq_tile_floats() : 0);
    int* const counters = take_counters(query_params, config, problem_.group.value / configs.head_parts);

    const bool has_main = problem_.seq_kv > 0 && (config.uses_ds != 0 || wanted.dv);
    if (has_main && config.cuts_items != 0) cut_items(configs, query_params);
    add_query_pass("prepare_backward", config, query_params, prepare_shared_bytes(config.tile_q));
    if (has_main) tile_map_ = tile_map(config.tile_q, config.tile_kv(), true);
    if (settling_ != Settling::kNever)
      add_key_walker({"backward_settle_delta", "sm90/backward/settle_delta.cuh"}, settling_config,
                     counters + 3 + kMaxBiases, {});
    std::vector<Part> parts;
    if (has_main && configs.separate_dv)
      parts.emplace_back([&](Place place) { add_main(configs.dv, counters + 1, place); });
    if (has_main) parts.emplace_back([&](Place place) { add_main(config, counters, place); });
    if (configs.separate_dq) {
      parts.emplace_back([&](Place place) {
        add_key_walker({"backward_dq", "sm90/backward/dq.cuh"}, dq_config, counters + 2 + kMaxBiases, place);
      });
    }
    add_side_by_side(parts);
    for (const int n : summed_on_chip_) add_bias_sum(gradients_.bias[n], config.tile_q, counters + 2 + n);
    if (config.sums_dq()) add_query_pass("finish_dq", config, query_params, 0);
    finish_gradients();
  }

 private:
  // Of a kernel, among those that make the gradients.
  struct Place {
    std::optional<Overlap> overlap;  // unless it is the only one
    bool is_last = true;

    void apply_to(Schedule& schedule) const {
      schedule.overlap = overlap.value_or(schedule.overlap);
      schedule.lets_next_start = !is_last;
    }
  };
  using Part = std::function<void(Place)>;

  // These kernels need nothing from each other, so each takes the multiprocessors that the one before leaves.
  // Only the last then has to end evenly. What it needs is launched before them all.
  void add_side_by_side(const std::vector<Part>& parts) {
    if (parts.size() <= 1) {
      for (const Part& add : parts) add({});
      return;
    }
    parts.back()({Overlap::kWhole});
    Launch last = std::move(plan_.launches.back());
    plan_.launches.pop_back();
    parts[0]({has_order_ ? Overlap::kFirstItem : Overlap::kNone, false});
    for (std::size_t n = 1; n + 1 < parts.size(); ++n) parts[n]({Overlap::kWhole, false});
    plan_.launches.push_back(std::move(last));
  }

  // Those of the schedules, and behind them those of `progress_`.
  int* take_counters(QueryPassParams& params, const BackwardConfig& config, int unit_heads) {
    const bool zeroes_sums = config.dq_zeroing != sm90::kNoZeroing;
    const int units = params.schedule.units / unit_heads;
    if (zeroes_sums) params.counter_count += 2 + 2LL * units + params.schedule.items;
    const i64 first_turn = params.counter_count;
    if (config.dq_in_turns != 0) params.counter_count += params.schedule.items;
    if (config.keeps_step != 0) params.counter_count += units;
    params.counters = plan_.workspace.take<int>(params.counter_count);
    if (config.dq_in_turns != 0) dq_turns_ = params.counters + first_turn;
    if (config.keeps_step != 0) arrived_ = params.counters + params.counter_count - units;
    if (zeroes_sums) {
      progress_ = {.tickets = params.counters + kBackwardCounters,
                   .unit_tiles = Divisor::of(unit_heads * tiles_.per_unit),
                   .head_tiles = Divisor::of(tiles_.per_unit),
                   .unit_heads = unit_heads};
      progress_.ending = progress_.tickets + 1;
      progress_.zeroed = progress_.ending + 1;
      progress_.summed = progress_.zeroed + units;
      params.finished = progress_.finished = progress_.summed + units;
    }
    return params.counters;
  }

  void cut_items(const BackwardConfigs& configs, QueryPassParams& before) {
    parts_ = {Divisor::of(configs.head_parts * configs.query_parts), Divisor::of(configs.query_parts),
              problem_.group.value / configs.head_parts,
              round_up(ceil_div(problem_.seq_q, configs.query_parts), configs.main.tile_q)};
    const std::size_t clears = plan_.clears.size();
    for (const auto& [view, size] : {std::pair{&gradients_.k, k_size()}, {&gradients_.v, v_size()}})
      writebacks_.redirect(plan_, *view, extents_of(*view, size), Scalar::kF32, padded(size.columns), true);
    constexpr i64 kMostForABlock = 64 << 10;  // bytes
    if (plan_.clears.size() != clears + 1) return;
    const auto bytes = static_cast<i64>(plan_.clears.back().bytes);
    if (bytes > std::min<i64>(kMostForABlock * before.schedule.items, kUnbounded)) return;
    before.zeroed = static_cast<Floats4*>(plan_.clears.back().data);
    before.zeroed_count = static_cast<int>(bytes / i64{sizeof(Floats4)});
    plan_.clears.pop_back();
  }

  // A kernel that walks the keys as the forward one does.
  void add_key_walker(Kernel kernel, decltype(dq_config) config_of, int* counter, Place place) {
    const Variant variant = with_staged_bias(without_gradients(variant_));
    const auto config = config_of(key_walker_query(), variant, device_);
    sm90::GradientWalkerParams params{common_params(), gradients_.out, gradients_.lse, gradients_.q, tiles_};
    params.common.schedule = key_walker_schedule(config, counter);
    // To ask the counter for a short item, and find that it needs no settling, takes as long as to walk it.
    if (config.settles != 0 && tiles_.marks != nullptr && problem_.seq_kv <= 512)
      params.common.schedule.counter = nullptr;
    params.common.tile_map = tile_map(config.tile_q(), config.tile_kv, false);
    if (config.settles == 0) order_items(params.common, {config.tile_q(), config.tile_kv}, config.warpgroups);
    has_order_ = params.common.schedule.order != nullptr;
    place.apply_to(params.common.schedule);
    map_inputs(params.common, variant, config.tile_q(), config.tile_kv);
    add_launch(kernel, config, variant, params, key_walker_items(config, params.common.schedule));
  }

  // Whether a kernel of its own sums this gradient. With few members, atomics from the main one cost less.
  bool sums_on_chip(const View& gradient) const {
    const int least_members = call_.deterministic ? 2 : 4;
    // Drawing dropout's bits again also costs more than atomics, as long as the sums stay in L2.
    const i64 sum_bytes =
        4 * Extents::of_scores(problem_, gradient).matrices() * problem_.seq_q * problem_.seq_kv;
    if (variant_.dropout && !call_.deterministic && sum_bytes < device_.l2_bytes / 3) return false;
    return gradient.row_stride != 0 && gradient.column_stride != 0 && !problem_.packed() &&
           !has_score_function(call_) && sharing_of(problem_, gradient).members.count >= least_members;
  }

  void add_bias_sum(View gradient, int stat_tile, int* counter) {
    Variant variant = with_staged_bias(without_gradients(variant_));
    // The kernel loads a streamed tile once for all the members.
    if (variant.streams_bias() && !is_shared_alike(problem_, problem_.bias[variant.streamed_bias], gradient))
      variant.streamed_bias = kMaxBiases;
    sm90::BiasSumConfig config = bias_sum_config(tile_query(), stat_tile, variant, device_);
    sm90::BiasSumParams params{
        .common = common_params(), .sharing = sharing_of(problem_, gradient), .tiles = tiles_};
    // As for one block, the members are not split, and nothing is added in a varying order.
    const int blocks = call_.deterministic ? 1 : device_.multiprocessors * config.warpgroups.blocks_per_sm;
    const i64 items = cut_into_items(params.sharing, ceil_div(problem_.seq_q, config.tile_q()),
                                     ceil_div(problem_.seq_kv, config.tile_kv), blocks);
    params.common.schedule = {.items = static_cast<int>(items), .counter = counter};

    const Extents extents = Extents::of_scores(problem_, gradient);
    const bool whole = params.sharing.splits.value == 1 && gradient.type == variant.element;
    if (whole && extents.columns % 8 == 0 && is_aligned(gradient, extents)) {
      config.exit = sm90::kStoreRows;
    } else {
      writebacks_.redirect(plan_, gradient, extents, Scalar::kF32, round_up(extents.columns, 8), true);
    }
    params.gradient = gradient;
    map_inputs(params.common, variant, config.tile_q(), config.tile_kv);
    add_launch({"backward_bias_sum", "sm90/backward/bias_sum.cuh"}, config, variant, params,
               params.common.schedule.items);
  }

  void add_main(const BackwardConfig& config, int* counter, Place place) {
    const Variant variant = config.uses_ds != 0 ? variant_ : without_gradients(variant_);
    BackwardParams params{.common = common_params(captured_sums_), .gradients = gradients_, .tiles = tiles_};
    sm90::CommonParams& common = params.common;
    common.tile_map = tile_map_;
    // Q and dO, and the float32 sums of dQ.
    const i64 bytes = static_cast<i64>(problem_.seq_q) * (6 * problem_.dim + 2 * problem_.dim_v);
    const int keys = config.tile_kv() * (config.dq_route == sm90::kDqPaired ? 2 : 1);
    TiledAxis axis{problem_.kv_heads * parts_.parts.value, problem_.seq_kv, keys,
                   bytes * problem_.group.value / parts_.parts.value};
    if (config.dq_in_turns != 0) {
      // An item trails the one before it by a few steps, so it should start that much later.
      const TileQuery query = tile_query();
      const int wait = query.tapers() ? 5 : 3;
      const i64 steps = i64{problem_.group.value} *
                        std::max(i64{query.seen} * problem_.seq_q / problem_.seq_kv / config.tile_q, i64{1});
      axis.least_units = ceil_div<i64>(wait * device_.multiprocessors, steps);
    }
    if (skips_tiles(problem_, variant) || config.dq_in_turns != 0) {
      common.schedule = balanced_schedule(problem_, axis, device_, false);
      common.schedule.counter = counter;
      // Under a window, a later tile of keys may be the longer, and would then come before its turn.
      if (place.is_last && parts_.query_parts.value == 1 &&
          (config.dq_in_turns == 0 || problem_.bounds.left >= kUnbounded)) {
        order_items(common, {config.tile_q, keys, true, problem_.group.value / parts_.parts.value},
                    config.warpgroups);
      }
    } else {
      common.schedule = even_schedule(problem_, axis);
      if (config.keeps_step == 0 && counts_equal_items()) common.schedule.counter = counter;
    }
    has_order_ = common.schedule.order != nullptr;
    place.apply_to(common.schedule);
    params.arrived = arrived_;
    params.dq_turns = dq_turns_;
    params.parts = parts_;
    params.progress = progress_;
    params.progress.item_tiles = ceil_div<i64>(i64{progress_.unit_tiles.value} << 16, common.schedule.tiles);

    map_inputs(common, variant, config.tile_q, config.tile_kv());
    if (const int n = variant.streamed_gradient(); n >= 0) {
      const View& dbias = gradients_.bias[n];
      params.dbias_steps = add_map(offsetof(BackwardParams, dbias), dbias,
                                   Extents::of_scores(problem_, dbias), config.tile_q, config.tile_kv());
    }
    const auto map_result = [&](std::size_t offset, const View& view, Matrix size) {
      return add_map(offset, view, extents_of(view, size), 16, padded(size.columns));
    };
    if (config.stages_results != 0 && config.makes_dk != 0)
      params.dk_steps = map_result(offsetof(BackwardParams, dk), gradients_.k, k_size());
    if (config.stages_results != 0 && config.makes_dv != 0)
      params.dv_steps = map_result(offsetof(BackwardParams, dv), gradients_.v, v_size());
    add_launch({config.uses_ds != 0 ? "backward" : "backward_dv", "sm90/backward/backward.cuh", "backward"},
               config, variant, params, common.schedule.items);
  }

  void add_query_pass(const char* pass, const BackwardConfig& main, const QueryPassParams& params,
                      int shared_bytes) {
    // Only what these kernels depend on, so that many variants share them.
    BackwardConfig config{.dim = main.dim, .dim_v = main.dim_v, .tile_q = main.tile_q};
    config.dq_route = main.sums_dq() ? sm90::kDqSummed : sm90::kNoDq;
    config.dq_transposed = main.dq_transposed;
    config.dq_column_blocks = main.dq_column_blocks;
    TiledPass::add_query_pass(pass, "sm90/backward/query_passes.cuh", literal_of(config), params,
                              shared_bytes);
  }

  sm90::DqProgress progress_;
  int* arrived_ = nullptr;
  int* dq_turns_ = nullptr;
  sm90::ItemParts parts_{};
  std::vector<int> summed_on_chip_;  // biases
  TileMap tile_map_;
  bool has_order_ = false;  // the last kernel added
};

}  // namespace

void plan_sm90_backward(Plan& plan, const Call& call, const DeviceFacts& device) {
  BackwardPass(plan, call, device).add_launches();
}

}  // namespace foveal::plan
