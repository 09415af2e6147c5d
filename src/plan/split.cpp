#include "plan/split.hpp"

#include <algorithm>

#include "plan/source.hpp"
#include "plan/variant.hpp"

namespace foveal::plan {
namespace {

i64 slots_of(const Splitting& splitting, const Packing& packing) {
  return i64{splitting.partitions} * packing.groups.value * splitting.slots;
}

}  // namespace

Packing packing_of(const Problem& problem, int heads, int queries) {
  const int parts = ceil_div(problem.group.value, heads);
  return {Divisor::of(heads), Divisor::of(parts), Divisor::of(parts * problem.kv_heads), queries};
}

i64 most_keys(const Problem& problem) {
  const Bounds& bounds = problem.bounds;
  const KvCache& cache = problem.cache;
  i64 keys = std::min<i64>(cache.present && !bounds.kv_lens ? cache.len + cache.seq_new : kUnbounded,
                           problem.seq_kv);
  if (const Selection& selection = problem.selection; selection.present)
    keys = std::min(keys, i64{selection.places} * selection.keys.value);
  const i64 window =
      i64{bounds.left} + std::min(bounds.right, bounds.top_left ? kUnbounded : problem.seq_q) + problem.seq_q;
  return bounds.diagonal_shift == 0 ? std::min(keys, window) : keys;
}

QueryTileCount::QueryTileCount(const Problem& problem, const Packing& packing, int least_queries)
    : full(ceil_div(problem.seq_q, packing.queries) * matrices_of(problem)), most(full) {
  if (!problem.packed()) return;
  most += (least_queries > 0 ? std::min(problem.batch, problem.seq_q / least_queries) : problem.batch) + 2;
}

int splits_to_fill(const Call& call, const Packing& packing, const QueryTileCount& query_tiles, int resident,
                   int least_keys) {
  constexpr i64 kMostPartialBytes = 64 << 20;
  if (call.deterministic) return 1;
  const i64 groups = packing.groups.value;
  const i64 bytes =
      query_tiles.most * groups * packing.rows() * std::max(call.problem.dim_v, 1) * i64{sizeof(float)};
  return static_cast<int>(
      std::max<i64>(std::min({resident / (query_tiles.full * groups), most_keys(call.problem) / least_keys,
                              kMostPartialBytes / bytes}),
                    1));
}

void take_slots(Plan& plan, Splitting& splitting, const Packing& packing, int dim_v) {
  const i64 slots = slots_of(splitting, packing);
  splitting.partials = plan.workspace.take<PartialResult>(slots);
  splitting.statistics = plan.workspace.take<Floats2>(slots * packing.rows());
  splitting.sums = plan.workspace.take<float>(slots * packing.rows() * dim_v);
}

void add_split_merge(Plan& plan, const Problem& problem, const DeviceFacts& device, Splitting splitting,
                     const Packing& packing, int dim_v) {
  if (splitting.slots == 0) return;
  const Scalar type = problem.q.type;
  const i64 slots = slots_of(splitting, packing);
  splitting.merge_warps = ceil_div(packing.rows() * dim_v, 512);
  int at_once = 6;
  int runs = 1;
  const bool is_large = splitting.slots == 2 && splitting.merge_warps >= 16;
  if (is_large && dim_v % 256 == 0) {
    // Else the work for each row, and not the memory, sets the pace.
    at_once = 3;
    runs = 4;
    splitting.merge_warps /= runs;
  } else if (is_large) {
    // Balanced slots are mostly full, and are merged soonest by one wave of warps, of as many as fit.
    if (splitting.partitions <= 3 * problem.batch / 2) at_once = 2;
    const int resident = device.multiprocessors * (at_once == 2 ? 32 : 20);
    splitting.merge_warps = static_cast<int>(std::clamp<i64>(resident / slots, 1, splitting.merge_warps));
  }
  const i64 launched =
      splitting.likely_partitions > 0 ? i64{splitting.likely_partitions} * packing.groups.value : slots;
  const i64 blocks = ceil_div<i64>(launched * splitting.merge_warps, kMergeThreads / 32);
  const SplitMergeParams params{problem.out,
                                problem.lse,
                                problem.lse_residual,
                                problem.sinks,
                                problem.batch_shape,
                                problem.group,
                                dim_v,
                                packing,
                                splitting,
                                problem.max_scores};
  const bool largest = problem.max_scores != nullptr;
  set_source(
      add_launch(plan, key_of("decode merge", type, at_once, runs, largest), {blocks, kMergeThreads}, params),
      [=] {
        return EntryPoint{std::string("decode_merge_") + name_of(type) + (largest ? "_max" : ""),
                          "decode/merge.cuh", "SplitMergeParams",
                          "decode::merge<ElementOf<" + literal(type) + ">, " + std::to_string(at_once) +
                              ", " + std::to_string(runs) + (largest ? ", true>" : ", false>")};
      });
}

}  // namespace foveal::plan
