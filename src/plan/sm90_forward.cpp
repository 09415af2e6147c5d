// The launches of the Hopper forward pass.
#include "plan/sm90.hpp"
#include "plan/tile_map.hpp"
#include "plan/variant.hpp"

namespace foveal::plan {
namespace {

using sm90::ForwardParams;

class ForwardPass : Sm90Pass {
 public:
  using Sm90Pass::Sm90Pass;

  void add_launches() {
    stage_outputs();
    variant_ = with_staged_bias(variant_);
    TileQuery query = tile_query();
    const Runs runs = runs_of_sharers();
    query.bias_sharers = std::max(runs.heads, runs.sequences);
    const sm90::ForwardConfig config = forward_config(query, variant_, device_);
    plan_.tile_q = config.tile_q();
    plan_.tile_kv = config.tile_kv;

    ForwardParams params{.common = common_params()};
    sm90::CommonParams& common = params.common;
    common.schedule = config.keeps_bias != 0 ? sharers_first(config) : query_line_schedule(config, nullptr);
    if (variant_.mapped) {
      common.tile_map = add_tile_map(plan_, call_, device_, config.tile_q(), config.tile_kv, false);
    }

    Launch launch;
    launch.maps.reserve(5);
    const auto map = [&](std::size_t offset, const View& view, Matrix size, int rows, int columns) {
      return add_map(launch, offset, view, extents_of(view, size), rows, columns);
    };
    common.q_steps = map(offsetof(ForwardParams, q), problem_.q, q_size(), config.tile_q(), config.dim);
    common.k_steps = map(offsetof(ForwardParams, k), problem_.k, k_size(), config.tile_kv, config.dim);
    common.v_steps = map(offsetof(ForwardParams, v), problem_.v, v_size(), config.tile_kv, config.dim_v);
    if (config.stages_out != 0) {
      common.out_steps = map(offsetof(ForwardParams, out), problem_.out, out_size(), 16, config.dim_v);
    }
    if (variant_.streams_bias())
      common.bias_steps =
          add_bias_map(launch, offsetof(ForwardParams, bias), config.tile_q(), config.tile_kv);
    launch.set_parameters(params);
    add_launch(std::move(launch), "forward", config, variant_,
               config.keeps_bias != 0 ? blocks_for_runs(config, common.schedule) : common.schedule.items,
               sm90::ForwardLayout(config, variant_).bytes);
    writebacks_.add_to(plan_);
  }

 private:
  // How many units in a row share the streamed bias, if the schedule advances along heads first, or along the
  // innermost batch axis. `sharing_of` counts all sharers, in a row or not.
  struct Runs {
    int heads = 1, sequences = 1;
  };
  Runs runs_of_sharers() const {
    if (!variant_.streams_bias() || problem_.packed()) return {};
    const View& bias = problem_.bias[variant_.streamed_bias];
    return {bias.head_stride == 0 ? problem_.heads : 1,
            bias.batch_stride[0] == 0 ? problem_.batch_shape.size[0].value : 1};
  }

  Schedule sharers_first(const sm90::ForwardConfig& config) const {
    Schedule schedule = even_schedule(problem_, {problem_.heads, problem_.seq_q, config.tile_q(), 0});
    schedule.batch_first = runs_of_sharers().heads == 1;
    schedule.inner = Divisor::of(schedule.batch_first ? problem_.batch : problem_.heads);
    return schedule;
  }

  int blocks_for_runs(const sm90::ForwardConfig& config, const Schedule& schedule) const {
    const int runs =
        std::min(device_.multiprocessors * config.team.blocks_per_sm / schedule.lines, schedule.units);
    // With as many runs for each head, heads that lie side by side in memory are read at the same time.
    const int spare = runs % problem_.heads;
    return (16 * spare <= runs ? runs - spare : runs) * schedule.lines;
  }
};

}  // namespace

void plan_sm90_forward(Plan& plan, const Call& call, const DeviceFacts& device) {
  ForwardPass(plan, call, device).add_launches();
}

}  // namespace foveal::plan
