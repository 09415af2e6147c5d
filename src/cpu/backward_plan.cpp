#include "cpu/backward_plan.hpp"

#include <cmath>

#include "cpu/memory.hpp"
#include "expr/functions.hpp"

namespace foveal::cpu {
namespace {

// Each worker sums captured tensors' gradients in its own copy. Past this many in all, fewer workers run.
constexpr i64 kMostCapturedSums = 1 << 25;

// The slopes and the sinks have no rows or columns.
View as_numbers(View view) {
  view.row_stride = view.column_stride = 0;
  return view;
}

}  // namespace

template <class Real>
BackwardPlan<Real>::BackwardPlan(const Call& call, const Kernels<Real>& kernels)
    : call(call), workload(call), tiles_(call.problem, 1) {
  const Problem& problem = call.problem;
  const Gradients& gradients = *call.gradients;
  for (int n = 0; n < problem.biases; ++n) {
    sums[n] = {problem, kernels, problem.bias[n], gradients.bias[n]};
    wants_bias |= static_cast<bool>(sums[n]);
  }
  sums[kMaxBiases] = {problem, kernels, problem.alibi_slopes, as_numbers(gradients.alibi_slopes)};
  sums[kMaxBiases + 1] = {problem, kernels, problem.sinks, as_numbers(gradients.sinks)};
  captured_elements = call.functions ? call.functions->gradient_elements() : 0;
  wants_scores = gradients.q || gradients.k || wants_bias || slopes() || captured_elements > 0;

  member_groups = member_count(problem);
  head_groups = problem.kv_heads;
  bool copied = captured_elements > 0;
  for (const GradientSum<Real>& sum : sums) {
    if (sum.joins_members()) member_groups = 1;
    if (sum.joins_heads()) head_groups = 1;
    copied |= sum.copied();
  }
  fixed_order = copied && call.deterministic;
  workers = static_cast<int>(
      clamped<i64>(kMostCapturedSums / greater<i64>(captured_elements, 1), 1, workload.threads));
  chunks = best_chunks();
  // With one task for each worker, every phase would last as long as the slowest worker's.
  const int side = ceil_div(lesser(workload.longest_q, workload.longest_kv), kTile);
  if (chunks > 1 && !fixed_order && tasks() < 2 * i64{workers} && side >= 8 * chunks) chunks *= 2;
  const std::size_t slot_bytes = (3 * problem.dim + 2 * problem.dim_v) * kPitch * sizeof(Real);
  block = clamped(workload.most_tiles, 1, tiles_in_cache(slot_bytes, kMostTiles));
  workers = static_cast<int>(clamped<i64>(tasks(), 1, workers));
}

// The number with the shortest estimated time, in tiles of scores.
template <class Real>
int BackwardPlan<Real>::best_chunks() const {
  const Problem& problem = call.problem;
  if (workers == 1 || workload.key_tiles == 0 || tiles_.total() == 0) return 1;
  for (const GradientSum<Real>& sum : sums) {
    if (sum.shorter_than(workload.longest_q, workload.longest_kv)) return 1;
  }
  // Phases keep a whole tile of dQ for every tile of queries, however few of its columns are used.
  const double rows =
      static_cast<double>(problem.packed() ? 1 : problem.batch) * problem.heads * problem.seq_q;
  if (static_cast<double>(tiles_.total()) * kTile > 4 * rows) return 1;

  constexpr double kRereading = 0.5;  // a tile's queries, in each phase
  constexpr double kBarrier = 0.5;
  const double groups = static_cast<double>(member_groups) * head_groups;
  const double mean = workload.total * problem.kv_heads / groups;
  const double largest = member_groups == 1 ? mean : workload.largest * problem.kv_heads / head_groups;
  const int query_tiles = ceil_div(workload.longest_q, kTile);
  int best = 1;
  double least = INFINITY;
  for (int count = 1; count <= lesser(workers, query_tiles); ++count) {
    const double rounds = std::ceil(groups * count / workers);
    const double longest_queue = greater(largest, rounds * mean) + (largest - mean) / 2;
    const double share = static_cast<double>(ceil_div(query_tiles, count)) / query_tiles *
                         (ceil_div(workload.key_tiles, count) + kRereading) / workload.key_tiles;
    const double time = count * (longest_queue * share + kBarrier);
    if (time < 0.95 * least) {
      least = time;
      best = count;
    }
  }
  return best;
}

template <class Real>
void BackwardPlan<Real>::place(Arena& arena) {
  const Problem& problem = call.problem;
  for (GradientSum<Real>& sum : sums) sum.place(arena, workers);
  captured_sums = arena.take<double>(workers * captured_elements);

  const i64 all_keys = i64{problem.packed() ? 1 : problem.batch} * problem.kv_heads * problem.seq_kv;
  const i64 key_rows = chunks > 1 ? all_keys : i64{workers} * workload.longest_kv;
  const auto key_sums = [&](const View& gradient, int dim) {
    const i64 pitch = gradient ? round_up(dim, kMaxLanes) : 0;
    return Buffer<Real>{arena.take<Real>(key_rows * pitch), pitch};
  };
  dk = key_sums(call.gradients->k, problem.dim);
  dv = key_sums(call.gradients->v, problem.dim_v);

  if (chunks == 1) return;
  Arena one;
  const QueryState<Real> measured(one, problem.dim);
  query_state_bytes_ = one.used();
  query_states_ = arena.take<std::byte>(tiles_.total() * query_state_bytes_);
}

template <class Real>
i64 BackwardPlan<Real>::first_key_row(int worker, const Member& member, int kv_head) const {
  const Problem& problem = call.problem;
  if (chunks == 1) return i64{worker} * workload.longest_kv;
  const i64 head = i64{problem.packed() ? 0 : member.batch} * problem.kv_heads + kv_head;
  return head * problem.seq_kv + member.sequence.kv_first;
}

template <class Real>
QueryState<Real> BackwardPlan<Real>::query_state(int member_number, const Member& member, int kv_head,
                                                 int tile) const {
  const i64 number = tiles_.first_of(member_number) + i64{kv_head} * member.tiles() + tile;
  Arena arena(query_states_ + number * query_state_bytes_);
  return {arena, call.problem.dim};
}

template struct BackwardPlan<float>;
template struct BackwardPlan<double>;

}  // namespace foveal::cpu
