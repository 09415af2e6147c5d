// The launches of Hopper's 8-bit forward pass: means, operands, and attention.
#include "plan/selection.hpp"
#include "plan/sm90.hpp"
#include "plan/sm90_fit.hpp"
#include "plan/split.hpp"
#include "problem/boxed_call.hpp"

namespace foveal::plan {
namespace {

using sm90::kEightBitTile;

// The copy engine moves float8 as 16-bit words, and the kernel's variant is that of the output.
Call in_words(Call call) {
  Problem& problem = call.problem;
  problem.q.columns = problem.k.columns = problem.dim;
  problem.v.columns = problem.dim_v;
  if (problem.q.type != Scalar::kF8) return call;
  for (View* view : {&problem.q, &problem.k, &problem.v}) {
    view->type = problem.out.type;
    view->columns /= 2;
    view->row_stride /= 2;
    view->head_stride /= 2;
    for (i64& stride : view->batch_stride) stride /= 2;
  }
  return call;
}

class EightBitPass : Sm90Pass {
 public:
  EightBitPass(Plan& plan, const Call& call, const DeviceFacts& device, bool quantizes)
      : Sm90Pass(plan, call, device), quantizes_(quantizes) {}

  void add_launches() {
    stage_outputs();
    const sm90::ForwardConfig config = choose_config();
    plan_.tile_q = config.tile_q();
    plan_.tile_kv = config.tile_kv;
    const sm90::PackParams packed = add_packing();

    sm90::ForwardParams params{.common = common_params(), .eight_bit = packed.operands};
    sm90::CommonParams& common = params.common;
    TiledAxis axis = query_axis(config.tile_q());
    axis.unit_bytes /= 2;
    common.schedule = persistent_schedule(axis, config.warpgroups, true, packed.counter);
    common.tile_map = tile_map(config.tile_q(), config.tile_kv, false);
    const auto map = [&](sm90::Input input, const View& view, Matrix size, int rows) {
      size.columns = view.columns;
      common.steps[input] =
          add_map(input * sizeof(TensorMap), view, extents_of(view, size), rows, config.qk_columns());
    };
    map(sm90::kQ, packed.q, q_size(), config.tile_q());
    map(sm90::kK, packed.k, k_size(), config.tile_kv);
    if (config.stages_out != 0) map_input(common, sm90::kOut, 16);
    add_launch(
        {quantizes_ ? "forward_int8" : "forward_float8", "sm90/eight_bit/forward.cuh", "forward_eight_bit"},
        config, variant_, params, common.schedule.items);
    writebacks_.add_to(plan_);
  }

 private:
  sm90::ForwardConfig choose_config() const {
    const int block = MaskBlocks::of(call_).rows;
    const bool takes_two =
        overreach(3 * sm90::kGroupRows, block) > 1.25 * overreach(2 * sm90::kGroupRows, block);
    sm90::ForwardConfig c{warpgroups_of(takes_two ? 2 : 3), padded(problem_.dim), padded(problem_.dim_v)};
    c.eight_bit = quantizes_ ? sm90::kInt8 : sm90::kFloat8;
    c.warpgroups.take_turns = 0;
    c.tile_kv = kEightBitTile;
    c.q_stages = 2;
    c.k_stages = c.v_stages = 3;

    spend_shared_memory(c, variant_, device_, {{&c.stages_out, 1}, {&c.k_stages, 4}, {&c.v_stages, 4}});
    return c;
  }

  View take_int8(Matrix size) {
    Extents extents = extents_of(problem_.out, {size.heads, size.rows, kEightBitTile / 2});
    extents.heads = size.heads;
    return take_view(plan_, extents, problem_.q.type, extents.columns, false);
  }

  sm90::PackParams add_packing() {
    sm90::PackParams params{.problem = problem_, .q = problem_.q, .k = problem_.k};
    params.counter = plan_.workspace.take<int>(1);
    sm90::EightBitOperands& operands = params.operands;
    const i64 heads = matrices_of(problem_) * problem_.heads;
    operands.tiles = tiles_along(problem_, problem_.seq_kv, kEightBitTile);
    params.key_blocks = grid_of(matrices_of(problem_) * problem_.kv_heads * operands.tiles);
    operands.values = plan_.workspace.take<u8>(i64{params.key_blocks} * sm90::kValueTileBytes);
    i64 blocks = params.key_blocks;
    if (quantizes_) {
      params.q = take_int8(q_size());
      params.k = take_int8(k_size());
      params.query_tiles = tiles_along(problem_, problem_.seq_q, kEightBitTile);
      operands.tile_units = plan_.workspace.take<Floats2>(params.key_blocks);
      operands.query_rows = plan_.workspace.take<Floats2>(heads * problem_.seq_q);
      const i64 kv_heads = i64{problem_.batch} * problem_.kv_heads;
      operands.means = plan_.workspace.take<float>(kv_heads * 2 * kEightBitTile);
      add_pass("find_means", "", {kv_heads, sm90::kPackThreads, 128 * sm90::kPackThreads}, params);
      blocks += params.key_blocks + heads * params.query_tiles;
    } else {
      params.q_scale = call_.q_scale;
      params.k_scale = call_.k_scale;
      params.v_scale = call_.v_scale;
      operands.head_scales = plan_.workspace.take<Floats2>(i64{problem_.batch} * problem_.heads);
      blocks += ceil_div<i64>(i64{problem_.batch} * problem_.heads, sm90::kPackThreads);
    }
    add_pass("pack_operands", quantizes_ ? ", true" : ", false",
             {blocks, sm90::kPackThreads, sm90::kPackThreads / 8}, params);
    return params;
  }

  void add_pass(const char* name, const char* options, Grid grid, const sm90::PackParams& params) {
    const Scalar type = variant_.element;
    set_source(
        plan::add_launch(plan_, key_of(name, type) + options, grid, params), [=, quantizes = quantizes_] {
          return EntryPoint{
              .name = std::string("sm90_") + name + "_" + (quantizes ? name_of(type) : "f8"),
              .header = "sm90/eight_bit/pack.cuh",
              .params = "sm90::PackParams",
              .function = std::string("sm90::") + name + "<ElementOf<" + literal(type) + ">" + options + ">",
              .blocks_per_sm = 2};
        });
  }

  bool quantizes_;
};

// The keys that a query sees, on average.
double keys_seen(const Problem& problem, int sequences) {
  const Bounds& bounds = problem.bounds;
  const int hidden = bounds.right < kUnbounded ? std::min(problem.seq_q, problem.seq_kv) / 2 : 0;
  return static_cast<double>(std::min(
      {i64{problem.seq_kv - hidden} / sequences, i64{bounds.left} + bounds.right + 1, most_keys(problem)}));
}

bool pays(const Call& call, const DeviceFacts& device) {
  const Problem& problem = call.problem;
  // Packing a 16-bit row of Q, K or V takes as long as the products save on that many scores. Float8 would
  // else be widened, which takes longer.
  int row_cost = call.is_float8() ? 0 : 1400;
  device.overrides.apply("eight_bit.", {{"row_cost", &row_cost}});
  if (row_cost < 0) return true;
  const int sequences = problem.packed() ? problem.batch : 1;
  // This kernel neither packs heads nor splits keys.
  const i64 tiles = matrices_of(problem) * problem.heads * ceil_div(problem.seq_q, kEightBitTile);
  if (problem.seq_q / sequences < kEightBitTile || (!call.deterministic && tiles < device.multiprocessors))
    return false;
  const double queries = 1.0 * problem.seq_q * problem.group.value;
  return queries * keys_seen(problem, sequences) >= row_cost * (queries + 2.0 * problem.seq_kv);
}

}  // namespace

const char* refusal_of_sm90_eight_bit(const Call& call, const DeviceFacts& device) {
  const Problem& problem = call.problem;
  if (problem.cache.present) return "the call has a cache";
  if (device.capability != 90 || !device.overrides.family.empty()) return "only Hopper's kernels have them";
  if (size_of(problem.out.type) != 2) return "they take 16-bit and float8 inputs only";
  if (problem.batch == 0 || problem.seq_kv == 0) return "there are no keys";
  if (std::max(problem.dim, problem.dim_v) > kEightBitTile) return "they take head sizes up to 128";
  if (std::min(problem.dim, problem.dim_v) <= 96) return "at head sizes up to 96 the softmax sets the pace";
  const Variant variant = variant_of(in_words(call));
  if (variant.exact_scores || variant.alibi || variant.dropout)
    return "this call's score options set the pace";
  if (variant.max_scores) return "the largest scores are to be exact";
  if (!has_whole_chunks(problem.q, problem.dim) || !has_whole_chunks(problem.k, problem.dim) ||
      !has_whole_chunks(problem.v, problem.dim_v))
    return "they need rows that are contiguous, and start and end at multiples of 16 bytes";
  const MaskBlocks blocks = MaskBlocks::of(call);
  if (problem::has_neighbourhood(call) || (problem.selection.present && gathering_pays(call, device)) ||
      overreach(kEightBitTile, blocks.rows) * overreach(kEightBitTile, blocks.keys) > 1)
    return "other tiles fit the mask better";
  if (call.deterministic && problem.packed())
    return "the choice would depend on the batch, with deterministic=True";
  return pays(call, device) ? nullptr : "the call is too small to gain by them";
}

void plan_sm90_eight_bit(Plan& plan, const Call& call, const DeviceFacts& device) {
  const Call words = in_words(call);
  EightBitPass(plan, words, device, call.problem.q.type != Scalar::kF8).add_launches();
}

}  // namespace foveal::plan
