#include "plan/tile_map.hpp"

#include <algorithm>
#include <bit>
#include <climits>
#include <utility>

#include "expr/functions.hpp"
#include "expr/program.hpp"
#include "foveal/errors.hpp"
#include "masks/params.hpp"
#include "plan/mask_blocks.hpp"
#include "plan/source.hpp"
#include "plan/variant.hpp"

namespace foveal::plan {

namespace {

using expr::Program;

// The positions that the masks change with.
u8 mask_uses(const Problem& problem, const Program* function) {
  u8 uses = function != nullptr ? function->uses() : 0;
  if (const Selection& selection = problem.selection; selection.present) {
    uses |= expr::kUsesI | expr::kUsesJ;
    if (selection.batches > 1) uses |= expr::kUsesB;
    if (selection.heads > 1) uses |= expr::kUsesH;
  }
  const View& mask = problem.mask;
  if (!mask) return uses;
  if (std::ranges::any_of(mask.batch_stride, [](i64 stride) { return stride != 0; })) uses |= expr::kUsesB;
  if (mask.head_stride != 0) uses |= expr::kUsesH;
  if (mask.row_stride != 0) uses |= expr::kUsesI;
  if (mask.column_stride != 0) uses |= expr::kUsesJ;
  return uses;
}

class MapPlanner {
 public:
  MapPlanner(const Call& call, const DeviceFacts& device, int tile_q, int tile_kv, bool rows_are_keys)
      : call_(call), device_(device), params_{.problem = call.problem, .rows_are_keys = rows_are_keys} {
    const Problem& problem = call.problem;
    if (call.functions != nullptr && call.functions->has_mask()) {
      function_ = call.functions->mask();
      params_.arguments = call.functions->arguments();
    }
    uses_ = mask_uses(problem, function_.get());
    batches_ =
        ((uses_ & expr::kUsesB) != 0 || problem.cache.present) && !problem.packed() ? problem.batch : 1;
    params_.heads = (uses_ & expr::kUsesH) != 0 ? problem.heads : 1;
    params_.row_tile = rows_are_keys ? tile_kv : tile_q;
    params_.step_tile = rows_are_keys ? tile_q : tile_kv;
    row_axis_length_ = rows_are_keys ? problem.seq_kv : problem.seq_q;
    steps_ = ceil_div(rows_are_keys ? problem.seq_q : problem.seq_kv, params_.step_tile);
    one_row_ = !problem.packed() && (uses_ & (rows_are_keys ? expr::kUsesJ : expr::kUsesI)) == 0;
  }

  TileMap add_to(Plan& plan, MapChores& chores) {
    const i64 words = lay_out();
    View& view = params_.map.words;
    // Boundaries live on the device and may change unseen, so a packed call's map is never kept.
    TileMapStore* store =
        call_.functions != nullptr && !call_.problem.packed() ? call_.functions->store() : nullptr;
    if (store != nullptr && words > 0) {
      const TileMapStore::Entry entry = store->find(store_key(), words * sizeof(TileBits));
      view.data = entry.data;
      if (entry.filled) return params_.map;
      call_.functions->fill_on_finish(entry.key);
    } else {
      view.data = plan.workspace.take<TileBits>(std::max<i64>(words, 1));
    }
    if (words == 0) return params_.map;

    // Intervals say little about a large part of a table that the query and the key both index.
    const bool evaluate = function_ && (store != nullptr || function_->looks_up(expr::Varies::kByScore));
    if (function_) classify(plan, chores);
    if (call_.problem.mask || evaluate) refine(plan, evaluate);
    if (call_.problem.selection.present) select(plan, function_ || call_.problem.mask);
    return params_.map;
  }

 private:
  int bands(int rows_per_band) const {
    return one_row_ ? 1 : tiles_along(call_.problem, row_axis_length_, rows_per_band * params_.row_tile);
  }

  // Sets the map's strides, and returns its size.
  i64 lay_out() {
    View& view = params_.map.words;
    view.rows = bands(1);
    view.columns = ceil_div(steps_, 32);
    view.column_stride = 1;
    view.row_stride = one_row_ ? 0 : view.columns;
    i64 size = i64{view.rows} * view.columns;
    view.head_stride = params_.heads > 1 ? size : 0;
    size *= params_.heads;
    const BatchShape& shape = call_.problem.batch_shape;
    i64 stride = batches_ > 1 ? size : 0;
    for (int axis = 0; axis < shape.axes; stride *= shape.size[axis++].value)
      view.batch_stride[axis] = stride;
    return size * batches_;
  }

  std::string store_key() const {
    const Problem& problem = call_.problem;
    const Offsets& offsets = problem.offsets;
    const i64 facts[] = {batches_,       params_.heads,         problem.seq_q,
                         problem.seq_kv, params_.row_tile,      params_.step_tile,
                         offsets.batch,  offsets.head,          offsets.query,
                         offsets.key,    params_.rows_are_keys, reinterpret_cast<i64>(call_.resources.stream),
                         problem.batch,  call_.resources.device};
    return {reinterpret_cast<const char*>(facts), sizeof(facts)};
  }

  // `units` is the work in one band, which blocks share until there are enough of them to fill the GPU.
  i64 blocks_for(int rows_per_band, int units, int threads) {
    params_.bands = bands(rows_per_band);
    const i64 all_rows = i64{batches_} * params_.heads * params_.bands;
    if (all_rows > INT_MAX) throw Unsupported("mask has more than 2^31 rows of tiles. Split the batch.");
    const i64 wanted = i64{4} * device_.multiprocessors * (2048 / threads);
    params_.spread = static_cast<int>(std::clamp<i64>(wanted / all_rows, 1, units));
    return all_rows * params_.spread;
  }

  void classify(Plan& plan, MapChores& chores) {
    params_.runs_beside = chores.runs_beside;
    params_.counter = std::exchange(chores.counter, nullptr);
    plan.spare_clearing(params_.counter);
    const Grid grid{blocks_for(kRowsPerBlock, ceil_div(steps_, 32), kClassifyThreads), kClassifyThreads,
                    expr::summary_bytes(*function_)};
    set_source(add_launch(plan, "classify " + function_->key, grid, params_), [function = function_] {
      return EntryPoint{"classify_tiles", "masks/classify.cuh", "TileMapParams", "classify_tiles<MaskTiles>",
                        expr::print_mask_tiles(*function)};
    });
    plan.launches.back().runs_beside_previous = chores.runs_beside;
  }

  void refine(Plan& plan, bool evaluate) {
    const bool tensor = static_cast<bool>(call_.problem.mask);
    const bool whole_tiles = (uses_ & expr::kUsesI) != 0 && (uses_ & expr::kUsesJ) != 0;
    params_.warps_per_tile = whole_tiles ? kMostWarpsPerTile : 1;
    const int warps = kTilesPerByte * params_.warps_per_tile;
    const Grid grid{blocks_for(1, ceil_div(steps_, kTilesPerByte), 32 * warps), 32 * warps, 4 * warps};
    const std::string options = std::string(tensor ? "true" : "false") + (evaluate ? ", true" : ", false");
    Launch& launch = add_launch(plan, "refine " + options + (function_ ? function_->key : ""), grid, params_);
    set_source(launch, [function = function_, options] {
      return EntryPoint{.name = "refine_tiles",
                        .header = "masks/refine.cuh",
                        .params = "TileMapParams",
                        .function = "refine_tiles<Functions, " + options + ">",
                        .preamble = expr::print_functions(function.get(), nullptr),
                        .most_threads = 32 * kTilesPerByte * kMostWarpsPerTile};
    });
  }

  void select(Plan& plan, bool narrows) {
    const int tile_q = params_.rows_are_keys ? params_.step_tile : params_.row_tile;
    // The more lists a tile has, the shorter are a thread's runs.
    const auto lists = static_cast<u32>(ceil_div(tile_q, call_.problem.selection.rows.value));
    params_.warps_per_tile = std::min(4 * static_cast<int>(std::bit_ceil(lists)), 32);
    const int threads = 32 * params_.warps_per_tile;
    const Grid grid{blocks_for(kRowsPerBlock, ceil_div(steps_, 32), threads), threads, 32 * sizeof(TileBits)};
    set_source(add_launch(plan, key_of("selected tiles", narrows), grid, params_), [narrows] {
      return EntryPoint{
          .name = "classify_selected_tiles",
          .header = "masks/selected_tiles.cuh",
          .params = "TileMapParams",
          .function = narrows ? "classify_selected_tiles<true>" : "classify_selected_tiles<false>",
          .most_threads = kClassifyThreads};
    });
  }

  const Call& call_;
  const DeviceFacts& device_;
  TileMapParams params_;
  std::shared_ptr<const Program> function_;
  u8 uses_ = 0;
  int batches_ = 1, row_axis_length_ = 0, steps_ = 0;
  bool one_row_ = false;  // all rows are alike
};

}  // namespace

bool needs_tile_map(const Call& call) {
  return call.problem.mask || call.problem.selection.present ||
         (call.functions != nullptr && call.functions->has_mask());
}

bool shares_tile_map(const Call& call) {
  const Problem& problem = call.problem;
  if (problem.mask || problem.selection.present || problem.cache.present || MaskBlocks::of(call).rows != 0)
    return false;
  return (mask_uses(problem, call.functions->mask().get()) & expr::kUsesH) == 0;
}

bool compares_labels(const Call& call) {
  if (call.functions == nullptr || !call.functions->has_mask() || MaskBlocks::of(call).rows != 0)
    return false;
  const Program& mask = *call.functions->mask();
  return mask.looks_up(expr::Varies::kByQuery) && mask.looks_up(expr::Varies::kByKey);
}

TileMap add_tile_map(Plan& plan, const Call& call, const DeviceFacts& device, int tile_q, int tile_kv,
                     bool rows_are_keys, MapChores* chores) {
  MapChores none;
  return MapPlanner(call, device, tile_q, tile_kv, rows_are_keys)
      .add_to(plan, chores != nullptr ? *chores : none);
}

}  // namespace foveal::plan
