// Fits the Hopper kernels' configs to shared memory, and to the sweep tool's overrides.
#pragma once

#include "foveal/errors.hpp"
#include "plan/sm90_tiles.hpp"
#include "sm90/float32/params.hpp"

namespace foveal::plan {

inline void apply_overrides(const DeviceFacts& device, const char* pass, sm90::Warpgroups& warpgroups,
                            Overrides::Members members) {
  device.overrides.apply(pass, members);
  device.overrides.apply(pass, {{"consumers", &warpgroups.consumers},
                                {"blocks_per_sm", &warpgroups.blocks_per_sm},
                                {"producer_registers", &warpgroups.producer_registers},
                                {"take_turns", &warpgroups.take_turns}});
}

inline void apply_overrides(sm90::ForwardConfig& c, const DeviceFacts& device) {
  apply_overrides(device,
                  c.settles != 0      ? "backward.settle_"
                  : c.holds_dout != 0 ? "backward.dq_"
                                      : "forward.",
                  c.warpgroups,
                  {{"tile_kv", &c.tile_kv},
                   {"q_stages", &c.q_stages},
                   {"k_stages", &c.k_stages},
                   {"v_stages", &c.v_stages},
                   {"bias_stages", &c.bias_stages},
                   {"speculates", &c.speculates},
                   {"skips_first_tiles", &c.skips_first_tiles},
                   {"queries_in_registers", &c.queries_in_registers},
                   {"stages_out", &c.stages_out}});
}

inline void apply_overrides(sm90::BackwardConfig& c, const DeviceFacts& device) {
  apply_overrides(device, "backward.", c.warpgroups,
                  {{"tile_q", &c.tile_q},
                   {"key_blocks", &c.key_blocks},
                   {"kv_stages", &c.kv_stages},
                   {"q_stages", &c.q_stages},
                   {"dout_stages", &c.dout_stages},
                   {"bias_stages", &c.bias_stages},
                   {"ds_stages", &c.ds_stages},
                   {"early_stats", &c.early_stats},
                   {"masks_by_warp", &c.masks_by_warp},
                   {"dq_zeroing", &c.dq_zeroing},
                   {"keeps_step", &c.keeps_step},
                   {"zeroes_ahead", &c.zeroes_ahead},
                   {"dq_transposed", &c.dq_transposed},
                   {"dq_column_blocks", &c.dq_column_blocks}});
}

inline void apply_overrides(sm90::BiasSumConfig& c, const DeviceFacts& device) {
  apply_overrides(device, "backward.sum_", c.warpgroups, {{"tile_kv", &c.tile_kv}, {"stages", &c.stages}});
}

inline void apply_overrides(sm90::Float32ForwardConfig& c, const DeviceFacts& device) {
  apply_overrides(device, "forward.", c.warpgroups,
                  {{"k_stages", &c.k_stages},
                   {"v_stages", &c.v_stages},
                   {"held_limbs", &c.held_limbs},
                   {"short_tail", &c.short_tail}});
}

inline void apply_overrides(sm90::Float32BackwardConfig& c, const DeviceFacts& device) {
  apply_overrides(
      device, "backward.", c.warpgroups,
      {{"kv_stages", &c.kv_stages}, {"q_stages", &c.q_stages}, {"held_k", &c.held_k}, {"held_v", &c.held_v}});
}

template <class Config>
bool fits(const Config& config, const Variant& variant, const DeviceFacts& device) {
  return has_room(device, shared_bytes(config, variant), config.warpgroups.blocks_per_sm);
}

// Makes each change in turn, if shared memory has room for it.
template <class Config>
void spend_shared_memory(Config& config, const Variant& variant, const DeviceFacts& device,
                         std::initializer_list<std::pair<int*, int>> wishes) {
  for (const auto& [member, value] : wishes) {
    const int before = std::exchange(*member, value);
    if (!fits(config, variant, device)) *member = before;
  }
  apply_overrides(config, device);
  if (!fits(config, variant, device)) throw Unsupported("These tiles do not fit in shared memory.");
}

// As is_heavy, but a bias for each key is light: it is staged, or is two values for each lane.
inline bool is_heavy_beyond_key_bias(const TileQuery& query, const Variant& variant) {
  int light = int{variant.streams_bias()};
  light += int{std::any_of(variant.bias, variant.bias + variant.biases,
                           [](const BiasKind& bias) { return !bias.by_query; })};
  return query.has_score_function || variant.biases > light;
}

// Whether the backward kernels should keep 64 rows, not 128, for a mask with blocks of that size.
inline bool takes_one_consumer(const TileQuery& query, int block) {
  constexpr double kSpeed = 0.7;
  return std::max(query.dim, query.dim_v) <= 128 &&
         overreach(sm90::kGroupRows, block) < kSpeed * overreach(2 * sm90::kGroupRows, block);
}

inline sm90::Warpgroups warpgroups_of(int consumers) {
  return {.consumers = consumers,
          .blocks_per_sm = consumers == 1 ? 2 : 1,
          .producer_registers = consumers >= 3 ? 32 : 40};
}

}  // namespace foveal::plan
