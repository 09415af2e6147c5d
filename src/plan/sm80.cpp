// Plans for the mma.sync kernels.
#include "plan/sharing.hpp"
#include "plan/sm80_tiles.hpp"
#include "plan/tiled_pass.hpp"

namespace foveal::plan {
namespace {

class Sm80Pass : TiledPass {
 public:
  Sm80Pass(Plan& plan, const Call& call, const DeviceFacts& device)
      : TiledPass(plan, call, device, "sm80", 4, /*streams_whole_runs=*/true),
        uses_limbs_(variant_.element == Scalar::kF32 && !call.allow_tf32) {
    // An LSE in one float would lose more than float32 may.
    variant_.exact_scores = variant_.exact_scores || uses_limbs_;
    if (variant_.element == Scalar::kF32 && !uses_limbs_) {
      plan.notes.emplace_back(
          "products are in TF32, with 10 bits of mantissa, because the matmul setting allows it");
    }
  }

  bool add_forward() {
    stage_outputs();
    const std::optional<sm80::QueryConfig> config = sm80_forward_config(query());
    if (!config) return false;
    // In float32 a backward pass of another family would round the scores otherwise than this LSE has them.
    if (uses_limbs_ && problem_.lse &&
        !(sm80_backward_config(query(), {true, true, true, true, true}, call_.deterministic) &&
          sm80_dq_config(query())))
      return false;
    plan_.tile_q = config->tile_q();
    plan_.tile_kv = config->tile_kv;
    add_key_walker({"forward", "sm80/forward.cuh"}, *config, variant_);
    writebacks_.add_to(plan_);
    return true;
  }

  bool add_backward() {
    std::vector<int> summed_apart;  // biases
    const Wanted wanted = route_gradients([&](int n) {
      const View& bias = gradients_.bias[n];
      if (!call_.deterministic || bias.row_stride == 0 || sharing_of(problem_, bias).members.count == 1)
        return false;
      summed_apart.push_back(n);
      return true;
    });
    const auto config = sm80_backward_config(query(), wanted, call_.deterministic);
    if (!config) return false;
    const bool dq_apart = wanted.dq && config->dq_exit == sm80::kNoDq;
    std::optional<sm80::QueryConfig> apart;
    settling_ = problem::settling_of(given_, !uses_limbs_);
    const bool settles = settling_ != Settling::kNever;
    if (dq_apart || settles || !summed_apart.empty()) {
      apart = sm80_dq_config(query());
      if (!apart) return false;
    }
    plan_.tile_q = config->tile_q;
    plan_.tile_kv = config->tile_kv();

    const QueryPassParams query_params =
        query_pass_params(config->tile_q, config->sums_dq() ? config->dq_tile_floats() : 0);
    add_query_pass("prepare_backward", *config, query_params, prepare_shared_bytes(config->tile_q));
    if (apart && settles) add_settling(*apart);
    if (problem_.seq_kv > 0 && (wanted.dk || wanted.dv || wanted.hooks || config->dq_exit != sm80::kNoDq))
      add_backward_kernel(*config);
    if (apart && dq_apart)
      add_key_walker({"backward_dq", "sm80/backward_dq.cuh"}, *apart, without_gradients(variant_));
    for (const int n : summed_apart) {
      if (apart && problem_.seq_kv > 0) add_bias_sum(gradients_.bias[n], *apart);
    }
    if (config->sums_dq()) add_query_pass("finish_dq", *config, query_params, 0);
    finish_gradients();
    return true;
  }

 private:
  Sm80Query query() const { return {tile_query(), variant_, device_, uses_limbs_}; }

  void add_key_walker(Kernel kernel, const sm80::QueryConfig& config, const Variant& variant) {
    const sm80::Params params =
        params_over(query_axis(config.tile_q()), config.tile_q(), config.tile_kv, false);
    add_launch(kernel, config, variant, params, i64{params.schedule.items} * config.slices, config.tile_kv);
  }

  void add_settling(sm80::QueryConfig config) {
    config.slices = 1;
    add_key_walker({"backward_settle_delta", "sm80/backward_settle_delta.cuh"}, config,
                   without_gradients(variant_));
  }

  void add_backward_kernel(const sm80::BackwardConfig& config) {
    // Q and dO, and the float32 sums of dQ.
    const i64 row_bytes = size_of(variant_.element) * (problem_.dim + problem_.dim_v) + 4 * problem_.dim;
    const TiledAxis axis{problem_.kv_heads, problem_.seq_kv, config.tile_kv(),
                         row_bytes * problem_.seq_q * problem_.group.value};
    const sm80::Params params = params_over(axis, config.tile_q, config.tile_kv(), true);
    add_launch({"backward", "sm80/backward.cuh"}, config, variant_, params, params.schedule.items,
               config.tile_kv());
  }

  void add_bias_sum(View gradient, sm80::QueryConfig config) {
    config.stages = config.slices = 1;
    Sharing sharing = sharing_of(problem_, gradient);
    // As for one block, so that the members are not split.
    const i64 tiles = cut_into_items(sharing, ceil_div(problem_.seq_q, config.tile_q()),
                                     ceil_div(problem_.seq_kv, config.tile_kv), 1);
    const Extents extents = Extents::of_scores(problem_, gradient);
    writebacks_.redirect(plan_, gradient, extents, Scalar::kF32, padded(extents.columns), false);
    add_launch({"backward_bias_sum", "sm80/backward_bias_sum.cuh"}, config, without_gradients(variant_),
               sm80::BiasSumParams{common_params(), sharing, gradient}, tiles, config.tile_kv);
  }

  sm80::Params common_params() const {
    return {.problem = problem_,
            .factors = factors_of<float>(problem_, problem_.scale),
            .threshold = KeepThreshold::of(problem_.dropout.keep),
            .arguments = arguments_of(call_, captured_sums_),
            .gradients = gradients_,
            .tiles = tiles_};
  }

  // A block for each item. The GPU starts them in order, so the longest come first.
  sm80::Params params_over(const TiledAxis& axis, int tile_q, int tile_kv, bool rows_are_keys) {
    sm80::Params params = common_params();
    params.schedule = skips_tiles(problem_, variant_)
                          ? balanced_schedule(problem_, axis, device_, !rows_are_keys)
                          : even_schedule(problem_, axis);
    params.tile_map = tile_map(tile_q, tile_kv, rows_are_keys);
    return params;
  }

  template <class Config, class Params>
  void add_launch(Kernel kernel, const Config& config, Variant variant, const Params& params, i64 blocks,
                  int tile_kv) {
    variant.dropout_straddles = variant.dropout_straddles || (variant.dropout && tile_kv % 32 != 0);
    add_kernel(kernel, {blocks, config.threads(), shared_bytes(config, variant)}, config, variant, params,
               config.blocks_per_sm);
  }

  void add_query_pass(const char* pass, const sm80::BackwardConfig& main, const QueryPassParams& params,
                      int shared_bytes) {
    // Only what these kernels depend on, so that many variants share them.
    const sm80::BackwardConfig config{.dim = main.dim,
                                      .dim_v = main.dim_v,
                                      .tile_q = main.tile_q,
                                      .dq_exit = main.sums_dq() ? main.dq_exit : sm80::kNoDq};
    TiledPass::add_query_pass(pass, "sm80/dq_sums.cuh", literal_of(config), params, shared_bytes);
  }

  bool uses_limbs_;  // float32 operands, for their full accuracy
};

}  // namespace

bool plan_sm80(Plan& plan, const Call& call, const DeviceFacts& device) {
  Sm80Pass pass(plan, call, device);
  return call.pass() == Pass::kBackward ? pass.add_backward() : pass.add_forward();
}

}  // namespace foveal::plan
