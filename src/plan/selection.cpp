#include "plan/selection.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "masks/selection.hpp"
#include "plan/cache.hpp"
#include "plan/decode_tiles.hpp"
#include "plan/sm90.hpp"
#include "plan/source.hpp"
#include "plan/variant.hpp"
#include "problem/selection.hpp"

namespace foveal::plan {

void add_sorted_lists(Plan& plan, Call& call, const DeviceFacts& device) {
  Problem& problem = call.problem;
  constexpr int kMostWords = 8192, kMostStaged = 3072;
  Selection& selection = problem.selection;
  selection.sorted = plan.workspace.take<int>(selection.lists() * (selection.places + 1));
  if (selection.lists() == 0) return;
  const int words = ceil_div(blocks_in_reach(problem), 32);
  // Many lists fill the GPU with a warp each, unless they are long.
  const int work = std::max(selection.places, words);
  const int threads =
      work > (selection.lists() >= 16 * device.multiprocessors ? 512 : 64) ? kSortingThreads : 32;
  const ListParams params{.problem = problem,
                          .lists = call.lists,
                          .words = ceil_div(std::min(words, kMostWords), threads) | 1,
                          .staged = std::min(selection.places, kMostStaged)};
  const int in_block = kSortingThreads / threads;
  const Grid grid{ceil_div<i64>(selection.lists(), in_block), kSortingThreads,
                  in_block * params.bytes_of_list(threads)};
  set_source(add_launch(plan, key_of("sort lists", threads), grid, params), [threads] {
    return EntryPoint{.name = "sort_lists",
                      .header = "masks/lists.cuh",
                      .params = "ListParams",
                      .function = "sort_lists<" + std::to_string(threads) + ">",
                      .blocks_per_sm = 5};
  });
}

void add_list_check(Plan& plan, const Call& call) {
  const Problem& problem = call.problem;
  if (problem.batch == 0 || problem.heads == 0 || problem.seq_q == 0) return;
  ListParams params{.problem = problem,
                    .lists = call.lists,
                    .head_step = problem::heads_with_one_list(problem),
                    .query_step = std::min(problem.selection.rows.value, 32)};
  if (call.pass() == Pass::kBackward) {
    params.rows_at_fault = call.gradients->q;
    params.columns = problem.dim;
  } else if (call.inspection == nullptr) {
    params.rows_at_fault = problem.out;
    params.lse_at_fault = problem.lse;
    params.columns = problem.dim_v;
  }
  const i64 blocks = ceil_div<i64>(
      matrices_of(problem) * tiles_along(problem, problem.seq_q, params.query_step), kListCheckThreads);
  set_source(add_launch(plan, "check lists", {blocks * (problem.heads / params.head_step), kListCheckThreads},
                        params),
             [] {
               return EntryPoint{"check_lists", "masks/lists.cuh", "ListParams", "check_lists"};
             });
}

RowsOfList RowsOfList::of(const Problem& problem) {
  const Selection& selection = problem.selection;
  const int heads = std::gcd(problem::heads_with_one_list(problem), problem.group.value);
  const bool by_position = selection.counts == Selection::kPositions;
  if (by_position && problem.cache.present) return {heads, 1};  // only the GPU knows where groups start
  return {heads, std::gcd(selection.rows.value, by_position ? problem.offsets.query : 0)};
}

RowsOfList RowsOfList::within(const Problem& problem, int rows) const {
  const auto divisor = [](int whole, int most) {
    while (whole % most != 0) --most;
    return most;
  };
  // A last part of a group may be short, and so may the only tile of queries.
  const int own =
      heads == problem.group.value ? ceil_div(heads, ceil_div(heads, rows)) : divisor(heads, rows);
  const int room = rows / own;
  const bool one_list = !problem.packed() && queries >= problem.seq_q;
  return {own, one_list ? std::min(room, problem.seq_q) : divisor(queries, room)};
}

double idling_of(const Call& call, double items, int resident) {
  if (call.deterministic) return 1;  // it must not depend on the batch
  const bool tapers = call.problem.bounds.right == 0 && 2 * i64{call.problem.seq_q} > call.problem.seq_kv;
  return std::max((tapers ? 2 : 1) * resident / std::max(items, 1.0), 1.0);
}

double scores_with_tile_map(const Call& call, const DeviceFacts& device, int queries, double keys) {
  const Problem& problem = call.problem;
  const Selection& selection = problem.selection;
  const bool is_forward = call.pass() == Pass::kForward;
  const double density = std::min(1.0 * selection.places * selection.keys.value / std::max(keys, 1.0), 1.0);
  // In a partial tile each lane searches its rows' lists, which miss L1 if they are many and long.
  const double searching = 0.6 + 2.2 / selection.keys.value +
                           (selection.rows.value < 8 ? std::min(selection.places / 16.0, 2.7) : 0);
  const double masking =
      1 + searching * (is_forward ? 256 : 200) / std::max(problem.dim + problem.dim_v, 128);
  const auto skipping = [&](int tile_q, int tile_kv, double speed) {
    const auto reach = [](int span, int block) {
      return (span + block - std::gcd(span, block)) / (1.0 * block);
    };
    const double lists =
        std::min<double>(reach(tile_q, selection.rows.value), ceil_div(queries, selection.rows.value));
    const double spread = lists * reach(tile_kv, selection.keys.value);
    const double visible = keys * (1 - std::pow(1 - density, spread));
    const i64 items = matrices_of(problem) * problem.heads *
                      (is_forward ? ceil_div(problem.seq_q, tile_q) : ceil_div(problem.seq_kv, tile_kv));
    return 1.0 * problem.group.value * round_up(queries, tile_q) * visible * (spread == 1 ? 1 : masking) /
           speed * idling_of(call, static_cast<double>(items), device.multiprocessors * 128 / tile_q);
  };
  return is_forward ? std::min({skipping(128, 128, 1), skipping(64, 64, 0.78), skipping(64, 32, 0.6)})
                    : std::min(skipping(128, 128, 1), skipping(64, 64, 0.65));
}

// A thread goes through a tile's lists one by one.
double picoseconds_of_tile_map(const Call& call) {
  return call.deterministic ? 0 : 0.55e6 * ceil_div(128, call.problem.selection.rows.value);
}

double keys_in_bounds(const Problem& problem, int queries, double keys) {
  const Bounds& bounds = problem.bounds;
  return std::min(bounds.right == 0 ? keys - std::min<double>(queries, keys) / 2 : keys,
                  128.0 + bounds.left + bounds.right);
}

// Times are for a head of K and V, in scores of the dense kernel. The constants are fitted to an H200.
bool gathering_pays(const Call& call, const DeviceFacts& device) {
  const Problem& problem = call.problem;
  const Selection& selection = problem.selection;
  const int sequences = problem.packed() ? std::max(problem.batch, 1) : 1;
  // A deterministic call must not depend on the batch.
  const auto length = [&](int total) {
    return call.deterministic && problem.packed() ? 1 << 16 : ceil_div(total, sequences);
  };
  const int queries = length(problem.seq_q);
  const double keys = problem.cache.present ? problem.seq_kv : length(problem.seq_kv);
  const double seen = keys_in_bounds(problem, queries, keys);
  const double chosen = std::min(1.0 * selection.places * selection.keys.value, seen);

  // Starting on a list takes as long as 128 keys, and mma.sync is slower than Hopper's products.
  const RowsOfList tile = RowsOfList::of(problem).within(problem, kDecodeMaxRows);
  const double score = device.capability != 90 ? 1.3 : is_wide(problem) ? 1.1 : 2.6;
  const double bytes = keys * (problem.dim + (problem.v_in_k ? 0 : problem.dim_v)) * size_of(problem.k.type);
  const double reading = bytes <= static_cast<double>(device.l2_bytes) ? 64 : 128;
  const double gathering = 1.0 * ceil_div(queries, tile.queries) * ceil_div(problem.group.value, tile.heads) *
                           (chosen + 128) * std::max(score * tile.heads * tile.queries, reading);

  const double picoseconds = std::max(problem.dim + problem.dim_v, 1) / 325.0;  // of a score
  const double mapping =
      picoseconds_of_tile_map(call) / picoseconds / std::max(problem.batch * 1.0 * problem.kv_heads, 1.0);
  int gathers = int{gathering < mapping + scores_with_tile_map(call, device, queries, seen)};
  device.overrides.apply("selection.", {{"gathers", &gathers}});
  return gathers != 0;
}

}  // namespace foveal::plan
