// What the plans of all tensor-core kernels have in common: aligned inputs, the variant, and the ways that
// gradients take.
#pragma once

#include <optional>

#include "plan/copy.hpp"
#include "plan/families.hpp"
#include "plan/score_function.hpp"
#include "plan/source.hpp"
#include "plan/tile_map.hpp"
#include "plan/tiles.hpp"
#include "plan/variant.hpp"
#include "problem/settling.hpp"
#include "work/query_tiles.hpp"

namespace foveal::plan {

// The width of a head as kernels see it.
inline int padded(int columns) { return round_up(std::max(columns, 1), 8); }

// A kernel of a family: `function<config, variant, Functions>(params)` in `header`.
struct Kernel {
  const char* name;
  const char* header;
  const char* function = name;
};

class TiledPass {
 public:
  // `most_streamed_bytes`: of an element of a bias that the kernels take through shared memory; 0 if none.
  // `streams_whole_runs`: they may touch all 16 bytes of a run that a row ends in, where the copy engine
  // clips.
  TiledPass(Plan& plan, const Call& call, const DeviceFacts& device, const char* family,
            int most_streamed_bytes, bool streams_whole_runs = false);
  TiledPass(const TiledPass&) = delete;
  TiledPass& operator=(const TiledPass&) = delete;

 protected:
  // The sizes of q, k, v or out, or of its gradient.
  struct Matrix {
    int heads, rows, columns;
  };
  Matrix q_size() const { return {problem_.heads, problem_.seq_q, problem_.dim}; }
  Matrix k_size() const { return {problem_.kv_heads, problem_.seq_kv, problem_.dim}; }
  Matrix v_size() const { return {problem_.kv_heads, problem_.seq_kv, problem_.dim_v}; }
  Matrix out_size() const { return {problem_.heads, problem_.seq_q, problem_.dim_v}; }
  Extents extents_of(const View& view, Matrix size) const {
    return Extents::of(problem_, view, size.heads, size.rows, size.columns);
  }

  // Replace a view that is not aligned, or whose head size is no multiple of 8, by one in the workspace.
  void stage_input(View& view, Matrix size, const char* name);
  void stage_result(View& view, Matrix size, const char* name);

  TileQuery tile_query() const;
  // For a kernel that keeps a tile of queries, and reads all of K and V.
  TiledAxis query_axis(int tile_q) const;
  // Empty unless the variant is mapped.
  TileMap tile_map(int tile_q, int tile_kv, bool rows_are_keys) {
    return variant_.mapped ? add_tile_map(plan_, call_, device_, tile_q, tile_kv, rows_are_keys, &chores_)
                           : TileMap{};
  }

  // The forward pass's results.
  void stage_outputs();

  // Readies `gradients_` and the variant for the backward kernel. It leaves out the biases whose number
  // `has_own_kernel` accepts.
  Wanted route_gradients(const std::function<bool(int)>& has_own_kernel);
  // The launches that take gradients from their stand-ins to the caller's tensors.
  void finish_gradients();
  static Variant without_gradients(Variant variant);
  // Takes the workspace of the passes over query tiles, with `dq_floats` sums for each.
  QueryPassParams query_pass_params(int tile_q, int dq_floats);
  // Appends one of them: the family's function `pass`, whose first template argument is `config`. Only the
  // pass before the main kernel has shared memory.
  void add_query_pass(const char* pass, const char* header, const std::string& config,
                      const QueryPassParams& params, int shared_bytes);

  template <class Config, class Params>
  Launch& add_kernel(Kernel kernel, Grid grid, const Config& config, const Variant& variant,
                     const Params& params, int blocks_per_sm) {
    Launch& launch =
        plan::add_launch(plan_, key_of(kernel.name, config, variant) + plan_.family, grid, params);
    set_source(launch, call_.functions, [=, family = plan_.family, scored = has_score_function(call_)] {
      const std::string dims =
          std::to_string(config.dim) + (config.dim_v != config.dim ? "x" + std::to_string(config.dim_v) : "");
      return EntryPoint{.name = std::string(family) + "_" + kernel.name + "_" + name_of(variant.element) +
                                "_d" + dims + name_of(variant) + (scored ? "_score_mod" : ""),
                        .header = kernel.header,
                        .params = Params::kName,
                        .function = std::string(family) + "::" + kernel.function + "<" + literal_of(config) +
                                    ", " + literal(variant),
                        .blocks_per_sm = blocks_per_sm};
    });
    return launch;
  }

  Plan& plan_;
  const DeviceFacts& device_;
  const Call& given_;
  Call call_;  // with stand-ins in place
  Problem& problem_ = call_.problem;
  Gradients gradients_;  // likewise
  std::optional<RelativeBias> relative_bias_;
  Variant variant_;
  Writebacks writebacks_;
  MapChores chores_;
  void* captured_sums_ = nullptr;
  QueryTiles tiles_{};                    // once `query_pass_params` has made them
  Settling settling_ = Settling::kNever;  // a family that can settle delta sets it before the query passes

 private:
  bool needs_stand_in(const View& view, Matrix size, const char* name);
  void choose_streamed_bias(int most_bytes, bool whole_runs);
  void route_to_sums(View& gradient, const Extents& extents);
  BiasGradient route_bias_gradient(View& gradient);

  std::optional<expr::Functions> other_functions_;
};

}  // namespace foveal::plan
