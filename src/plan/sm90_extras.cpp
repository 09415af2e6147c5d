// The launches of the Hopper kernels for tangents and statistics.
#include <cstddef>
#include <utility>

#include "expr/program.hpp"
#include "plan/sm90.hpp"
#include "sm90/extras/params.hpp"

namespace foveal::plan {
namespace {

namespace extras = sm90::extras;

class ExtrasPass : Sm90Pass {
 public:
  ExtrasPass(Plan& plan, const Call& call, const DeviceFacts& device) : Sm90Pass(plan, call, device) {
    variant_.streamed_bias = kMaxBiases;
    if (call.tangents == nullptr) return;
    variant_.exact_scores = variant_.exact_scores || variant_.alibi;  // only those go through the formula
    tangents_ = *call.tangents;
    if (tangents_.q) stage_input(tangents_.q, q_size(), "q's tangent");
    if (tangents_.k) stage_input(tangents_.k, k_size(), "k's tangent");
    if (tangents_.v) stage_input(tangents_.v, v_size(), "v's tangent");
  }

  void add_forward() {
    stage_outputs();
    stage_result(tangents_.out, out_size(), "the output's tangent");
    add_walk({"forward_tangent", "sm90/extras/forward.cuh", "extras::forward"}, extras::kForward);
    writebacks_.add_to(plan_);
  }

  void add_backward() {
    const Wanted wanted = route_gradients([](int /*bias*/) { return true; });
    stage_input(tangents_.out, out_size(), "the output's tangent");
    if (tangents_.out_gradient) stage_input(tangents_.out_gradient, out_size(), "a tangent");
    bool walks_keys = wanted.hooks || gradients_.sinks;
    for (int n = 0; n < problem_.biases; ++n) {
      View& gradient = gradients_.bias[n];
      if (!gradient) continue;
      const Extents extents = Extents::of_scores(problem_, gradient);
      writebacks_.redirect(plan_, gradient, extents, Scalar::kF32, extents.columns, true);
      variant_.bias[n].gradient = BiasGradient::kSummed;
      walks_keys = true;
    }
    const bool walks_queries = wanted.dk || wanted.dv;
    // Making the scores once saves five products.
    sums_dq_ = wanted.dq && walks_queries && !walks_keys && !call_.deterministic;
    settling_ = problem::settling_of(given_, true);
    take_numbers();

    add_prepare();
    const auto add = [&](const char* name, extras::Job job) {
      add_walk({name, "sm90/extras/backward.cuh", "extras::backward"}, job);
    };
    if (settling_ != Settling::kNever) add("backward_settle_tangent", extras::kSettle);
    if (sums_dq_) {
      const sm90::BackwardConfig config = config_of(extras::kKeyGradients).dq_config();
      const QueryPassParams params = query_pass_params(config.tile_q, config.dq_tile_floats());
      plan_.clears.push_back({tiles_.dq_sums, sizeof(float) * tiles_.count * config.dq_tile_floats()});
      add("backward_tangent", extras::kKeyGradients);
      add_query_pass("finish_dq", "sm90/backward/query_passes.cuh", literal_of(config), params, 0);
    } else {
      if (walks_keys || wanted.dq) add("backward_queries_tangent", extras::kQueryGradients);
      if (walks_queries) add("backward_keys_tangent", extras::kKeyGradients);
    }
    finish_gradients();
  }

  void add_statistics() {
    const auto add = [&](const char* name, extras::Job job) {
      add_walk({name, "sm90/extras/statistics.cuh", "extras::statistics"}, job);
    };
    if (!call_.inspection->key_weights) return add("max_scores", extras::kMaxima);
    take_numbers();
    add("row_totals", extras::kRowTotals);
    add("key_totals", extras::kKeyTotals);
  }

 private:
  Schedule query_schedule() const {
    return streaming_schedule(problem_, {problem_.heads, problem_.seq_q, extras::kHeldRows, 0});
  }
  void take_numbers() {
    numbers_ = plan_.workspace.take<extras::RowNumbers>(i64{query_schedule().items} * extras::kHeldRows);
  }

  // The widest tile whose fragments fit the registers beside the sums, and then as many stages as fit.
  extras::Config config_of(extras::Job job) const {
    extras::Config config{.warpgroups = {.producer_registers = 40},
                          .job = job,
                          .dim = padded(problem_.dim),
                          .dim_v = padded(problem_.dim_v)};
    const bool narrow = std::max(config.dim, config.dim_v) <= 64;
    const bool plain = !variant_.exact_scores;
    if (config.inspects()) {
      config.factors = extras::kK + 1;
      config.tile = plain ? 128 : 64;
    } else if (job == extras::kForward) {
      config.factors = extras::kDout;
      config.tile = (narrow ? 128 : 64) / (plain ? 1 : 2);
    } else {
      config.factors = tangents_.out_gradient ? extras::kFactors : extras::kDoutTangent;
      config.tile = plain && (narrow || job != extras::kKeyGradients) ? 64 : 32;
      config.sums_dq = int{sums_dq_ && job == extras::kKeyGradients};
      // The consumers already wait for each other's dS, and at this width turns only delay them.
      if (plain && !variant_.dropout && config.ds_tiles() > 1) config.warpgroups.take_turns = 0;
    }
    if (config.bytes() > device_.shared_bytes) config.tile /= 2;
    for (config.stages = sm90::kMaxStages; config.bytes() > device_.shared_bytes;) --config.stages;
    return config;
  }

  extras::Params params_of(const Schedule& schedule) const {
    extras::Params params{};
    extras::Common& common = params.common;
    common.problem = problem_;
    common.factors = factors_of<double>(problem_, problem_.scale);
    common.float_factors = factors_of<float>(problem_, problem_.scale);
    common.gradients = gradients_;
    common.arguments = arguments_of(call_, captured_sums_);
    common.threshold = KeepThreshold::of(problem_.dropout.keep);
    common.tangents = simt::in_their_places(tangents_);
    common.schedule = schedule;
    if (call_.inspection != nullptr) common.wanted = *call_.inspection;
    common.numbers = numbers_;
    common.slots = query_schedule().tiles;
    common.settling = settling_;
    common.tiles = tiles_;
    return params;
  }

  void add_prepare() {
    const Schedule schedule = query_schedule();
    const extras::Config config{.dim = padded(problem_.dim_v), .dim_v = padded(problem_.dim_v)};
    const Variant variant{.element = variant_.element,
                          .batch_axes = variant_.batch_axes,
                          .ragged = variant_.ragged,
                          .exact_scores = variant_.exact_scores};
    const expr::Functions* const functions = std::exchange(call_.functions, nullptr);
    add_kernel({"prepare_backward_tangent", "sm90/extras/prepare.cuh", "extras::prepare"},
               {schedule.items, extras::kPrepareThreads}, config, variant, params_of(schedule), 2);
    call_.functions = functions;
  }

  void add_walk(Kernel kernel, extras::Job job) {
    const extras::Config config = config_of(job);
    const bool of_keys = config.holds_keys();
    const int length = of_keys ? problem_.seq_kv : problem_.seq_q;
    if (length == 0) return;
    plan_.tile_q = config.rows(extras::kQ);
    plan_.tile_kv = config.rows(extras::kK);
    const i64 walked_bytes = 4LL * (of_keys ? problem_.seq_q : problem_.seq_kv) * (config.dim + config.dim_v);
    const bool joins_heads = job == extras::kKeyGradients;
    const TiledAxis axis{
        joins_heads ? problem_.kv_heads : problem_.heads, length, extras::kHeldRows,
        joins_heads ? walked_bytes * problem_.group.value : walked_bytes / problem_.group.value};
    extras::Params params = params_of(persistent_schedule(axis, config.warpgroups, !of_keys, nullptr));
    extras::Common& common = params.common;
    if (problem_.seq_kv > 0) common.tile_map = tile_map(plan_.tile_q, plan_.tile_kv, of_keys);
    if (job != extras::kSettle && !config.inspects()) {
      order_items(common.schedule, common.tile_map,
                  {plan_.tile_q, plan_.tile_kv, of_keys, joins_heads ? problem_.group.value : 1},
                  config.warpgroups);
    }

    const View views[] = {problem_.q, tangents_.q, problem_.k,     tangents_.k,
                          problem_.v, tangents_.v, gradients_.out, tangents_.out_gradient};
    const Matrix sizes[] = {q_size(), k_size(), v_size(), out_size()};
    for (int n = 0; n < extras::kFactors; ++n) {
      if (!config.has(n)) continue;
      const View& view = views[views[n] ? n : n - 1];
      const auto offset =
          reinterpret_cast<std::byte*>(common.maps + n) - reinterpret_cast<std::byte*>(&params);
      common.steps[n] =
          add_map(offset, view, extents_of(view, sizes[n / 2]), config.rows(n), config.columns(n));
      common.absent[n] = views[n] ? 0 : static_cast<int>(maps_.back().extent[3]);
    }
    const Grid grid{std::min(common.schedule.items, device_.multiprocessors), config.warpgroups.threads(),
                    config.bytes()};
    const Variant variant = job == extras::kQueryGradients ? variant_ : without_gradients(variant_);
    Launch& launch = add_kernel(kernel, grid, config, variant, params, 1);
    launch.maps = std::exchange(maps_, {});
    launch.runs_beside_previous = common.schedule.overlap != Overlap::kNone;
  }

  TangentViews tangents_;
  extras::RowNumbers* numbers_ = nullptr;
  bool sums_dq_ = false;
};

}  // namespace

const char* refusal_of_sm90_extras(const Call& call, const DeviceFacts& device) {
  const Problem& problem = call.problem;
  if (device.capability != 90 || size_of(problem.q.type) != 2 || std::max(problem.dim, problem.dim_v) > 128)
    return "tangents and statistics need 16 bits on Hopper, with head sizes up to 128";
  if (call.inspection != nullptr) return call.inspection->weights ? "it writes the weights" : nullptr;
  // These kernels inline the function for each score of a fragment.
  constexpr int kLongest = 400;
  if (has_score_function(call) &&
      std::ranges::count(call.functions->score()->nodes, true, &expr::Node::live) > kLongest)
    return "score_mod is long";
  if (!call.deterministic || call.pass() == Pass::kForward) return nullptr;
  const Gradients& gradients = *call.gradients;
  const bool uses_atomics = gradients.alibi_slopes || gradients.sinks ||
                            std::ranges::any_of(gradients.bias, [](const View& bias) { return !!bias; }) ||
                            (call.functions != nullptr && call.functions->has_captured_gradients());
  return uses_atomics ? "deterministic=True, and more than q, k and v need a second derivative" : nullptr;
}

void plan_sm90_extras(Plan& plan, const Call& call, const DeviceFacts& device) {
  ExtrasPass pass(plan, call, device);
  if (call.inspection != nullptr) return pass.add_statistics();
  call.pass() == Pass::kBackward ? pass.add_backward() : pass.add_forward();
}

}  // namespace foveal::plan
