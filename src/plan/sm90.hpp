// Plans for the Hopper kernels.
#pragma once

#include "plan/sm90_tiles.hpp"
#include "plan/tiled_pass.hpp"
#include "sm90/params.hpp"
#include "work/order.hpp"

namespace foveal::plan {

// Such heads have plans of their own, and leave no shared memory for a bias.
inline bool is_wide(const Problem& problem) { return std::max(problem.dim, problem.dim_v) > 256; }
// So has float32, which is split into 16-bit limbs.
inline bool is_float32(const Problem& problem) { return problem.q.type == Scalar::kF32; }

// Adds the forward kernel for a cache's sequences of at least `least_queries`, after the append. False if the
// decoding kernels would be quicker, or alone can read this cache. With `zeroed_counter`, it runs beside the
// kernel that zeroes that, which the caller must put just before it.
bool add_sm90_prompts(Plan& plan, const Call& call, const DeviceFacts& device, int least_queries,
                      const Claims& claims, int* zeroed_counter);

// What the two passes have in common: tensor maps, and the launch.
class Sm90Pass : protected TiledPass {
 public:
  Sm90Pass(Plan& plan, const Call& call, const DeviceFacts& device)
      : TiledPass(plan, call, device, "sm90", is_wide(call.problem) || is_float32(call.problem) ? 0 : 4) {}

 protected:
  // Asks for the tensor map at `offset` in the parameters. It fills shared tiles of that size.
  sm90::MapSteps add_map(std::size_t offset, const View& view, const Extents& extents, int tile_rows,
                         int tile_columns);
  // The same for an input. With no `columns`, a tile has whole rows.
  void map_input(sm90::CommonParams& common, sm90::Input input, int rows, int columns = 0);
  // For a backward kernel: Q, K, V, dO and any streamed bias.
  void map_inputs(sm90::CommonParams& common, const Variant& variant, int tile_q, int tile_kv,
                  int columns = 0);
  bool bias_is_read_once() const;
  sm90::CommonParams common_params(void* captured_sums = nullptr) const;
  // For a kernel whose rows are queries.
  Variant with_staged_bias(Variant variant) const;
  // Whether blocks should take even equal items from a counter. If they take them in turn, and another stream
  // holds a few multiprocessors, those blocks run after all the others, and the time doubles.
  bool counts_equal_items() const;
  // Blocks take items in turn, or from a counter: zeroed already, or null.
  Schedule persistent_schedule(const TiledAxis& axis, const sm90::Warpgroups& warpgroups, bool of_queries,
                               int* counter);
  // Where it pays, adds the launch that reorders the schedule's last items, or else one that zeroes its
  // counter. The tile map must be made.
  void order_items(Schedule& schedule, const TileMap& map, const ItemShape& shape,
                   const sm90::Warpgroups& warpgroups);
  void order_items(sm90::CommonParams& common, const ItemShape& shape, const sm90::Warpgroups& warpgroups) {
    order_items(common.schedule, common.tile_map, shape, warpgroups);
  }

  // For the kernels that keep a tile of queries and walk its keys.
  TileQuery key_walker_query() const;
  Schedule key_walker_schedule(const sm90::ForwardConfig& config, int* counter);
  // A block that keeps its bias takes a run of the schedule's items as one.
  int key_walker_items(const sm90::ForwardConfig& config, const Schedule& schedule) const;

  // Persistent blocks for `items`. It gets the tensor maps that were asked for since the last launch.
  template <class Config, class Params>
  void add_launch(Kernel kernel, const Config& config, const Variant& variant, const Params& params,
                  int items) {
    static_assert(offsetof(Params, common) == 0);
    const sm90::Warpgroups& warpgroups = config.warpgroups;
    const int most = has_block_per_item_ ? items : device_.multiprocessors * warpgroups.blocks_per_sm;
    const Grid grid{std::min(items, most), warpgroups.threads(), shared_bytes(config, variant)};
    Launch& launch = add_kernel(kernel, grid, config, variant, params, warpgroups.blocks_per_sm);
    launch.maps = std::exchange(maps_, {});
    launch.runs_beside_previous = params.common.schedule.overlap != Overlap::kNone;
  }

  std::vector<MapRequest> maps_;

 private:
  // How many units in a row share the streamed bias, if the schedule advances along heads first, or along the
  // innermost batch axis. `sharing_of` counts all members, in a row or not.
  struct Runs {
    int heads = 1, sequences = 1;
  };
  Runs runs_of_members() const;

  bool has_block_per_item_ = false;  // as the last schedule asks
};

}  // namespace foveal::plan
