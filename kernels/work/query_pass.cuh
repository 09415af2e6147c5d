// The memory-bound pass before a backward kernel, with one block for each tile of queries.
#pragma once

#include "core/audit.cuh"
#include "formula/coarse_lse.hpp"
#include "formula/scores.cuh"
#include "formula/settling.hpp"
#include "work/query_tiles.hpp"

namespace foveal {

template <int TileQ, Variant V>
struct QueryTile {
  BatchIndex batch;
  int head;
  int first_query;  // in the sequence
  int first_row;    // in the tensors
  int rows = 0;     // that belong to the sequence
  int valid_rows;   // of those, within its length
  i64 number;       // in QueryTiles

  FOVEAL_INLINE QueryTile(const QueryPassParams& params, int index)
      : QueryTile(params.problem, params.tiles, item_at(params, index)) {}

  FOVEAL_INLINE QueryTile(const Problem& problem, const QueryTiles& tiles, const WorkItem& item) {
    const Sequence sequence = sequence_of<V.lengths()>(problem, item.batch);
    first_query = item.tile * TileQ;
    batch = batch_index<V>(problem, item.batch);
    head = item.head;
    first_row = sequence.q_first + first_query;
    rows = lesser(sequence.q_rows - first_query, TileQ);
    valid_rows = lesser(sequence.q_len - first_query, TileQ);
    number =
        tiles.first(problem, V.ragged && problem.packed(), sequence, item.batch, head, TileQ) + item.tile;
  }

  template <class T>
  FOVEAL_INLINE T* row(const View& view, int n) const {
    return view.matrix<T>(batch, head) + (first_row + n) * view.row_stride;
  }

 private:
  static FOVEAL_INLINE WorkItem item_at(const QueryPassParams& params, int index) {
    const Problem& problem = params.problem;
    WorkItem item{};
    params.schedule.find<V.ragged>(index, problem, TileQ, item);
    return item;
  }
};

// Leaves in shared memory each row's dO·O, and behind those the likeness of each pair of rows.
template <int DimV, int TileQ, Variant V>
FOVEAL_INLINE void multiply_rows(const QueryPassParams& params, const QueryTile<TileQ, V>& tile) {
  using T = ElementOf<V.element>;
  constexpr int kRuns = DimV / RowRun<T>::kSize;
  constexpr PrepareShape kShape(TileQ, kRuns);
  constexpr int kStep = kShape.in_flight * kShape.lanes;
  const int row = ptx::thread_index() / kShape.lanes * 2;
  const int lane = ptx::thread_index() % kShape.lanes;
  // A last row takes the one before for its neighbour. An only row is alike, as nothing tells.
  const bool has_next = row + 1 < tile.valid_rows;
  const int neighbour = has_next ? row + 1 : row - int{tile.first_query + row > 0};
  const auto start = [&](const View& view, int n) FOVEAL_LAMBDA {
    return reinterpret_cast<const Words4*>(tile.template row<T>(view, n)) + lane;
  };
  const Words4* const outs[] = {start(params.problem.out, row), start(params.problem.out, neighbour)};
  const Words4* const douts[] = {start(params.gradients.out, row), start(params.gradients.out, row + 1)};
  Floats2 sums{};
  Likeness likeness;
  FOVEAL_NO_UNROLL
  for (int first = 0; first < kRuns && row < tile.valid_rows; first += kStep) {
    Words4 out[kShape.in_flight][2] = {};
    Words4 dout[kShape.in_flight][2] = {};
    FOVEAL_UNROLL
    for (int n = 0; n < kShape.in_flight; ++n) {
      const int run = first + n * kShape.lanes;
      if (kRuns % kStep != 0 && run + lane >= kRuns) continue;
      out[n][0] = ptx::load(outs[0] + run);
      out[n][1] = ptx::load(outs[1] + run);
      dout[n][0] = ptx::load(douts[0] + run);
      if (has_next) dout[n][1] = ptx::load(douts[1] + run);
    }
    FOVEAL_UNROLL
    for (int n = 0; n < kShape.in_flight; ++n) {
      const RowRun<T> o[2] = {RowRun<T>(out[n][0]), RowRun<T>(out[n][1])};
      const RowRun<T> d[2] = {RowRun<T>(dout[n][0]), RowRun<T>(dout[n][1])};
      sums = {sums.x + o[0].dot(d[0]), sums.y + o[1].dot(d[1])};
      FOVEAL_UNROLL
      for (int c = 0; c < RowRun<T>::kSize; ++c) likeness.add(o[0].at[c], d[0].at[c], o[1].at[c], d[1].at[c]);
    }
  }
  const auto total = [](float sum) FOVEAL_LAMBDA {
    FOVEAL_UNROLL
    for (int distance = 1; distance < PrepareShape(TileQ, kRuns).lanes; distance *= 2)
      sum += ptx::shuffle_xor(sum, distance);
    return sum;
  };
  const Floats2 pair{total(sums.x), total(sums.y)};
  const Likeness whole{total(likeness.size), total(likeness.distance)};
  if (lane != 0) return;
  ptx::store_shared(ptx::shared_base() + 4 * row, pair);
  ptx::store_shared(ptx::shared_base() + 4 * (TileQ + row), whole);
}

// By one warp, after `multiply_rows`.
template <int TileQ>
FOVEAL_INLINE bool needs_settling(float rescale) {
  float sum = 0;
  FOVEAL_UNROLL
  for (int first = 0; first < TileQ / 2; first += 32) {
    const int pair = first + lane_index();
    if (pair < TileQ / 2)
      sum += ptx::load_shared<Likeness>(ptx::shared_base() + 4 * TileQ + 8 * pair).excess(rescale);
  }
  return Likeness::needs_settling(warp_sum(sum));
}

// Writes the statistics that the backward kernel streams, marks the tiles whose delta needs settling, zeroes
// dQ's sums by `clear_sums(tile, threads)`, and sums the sinks' gradient.
// Dropout's 1 / (1 - p) goes into the LSE, so that the kernel's weights come out scaled.
template <int TileQ, int DimV, Variant V, class ClearSums>
FOVEAL_INLINE void prepare_queries(const QueryPassParams& params, ClearSums clear_sums) {
  constexpr int kThreads = PrepareShape(TileQ, DimV / RowRun<ElementOf<V.element>>::kSize).threads;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const Problem& problem = params.problem;
  const int thread = ptx::thread_index();
  if (V.ragged && thread < 32) audit_lengths<V.lengths(), false>(problem);
  const i64 counter = i64{ptx::block_index()} * kThreads + thread;
  if (counter < params.counter_count) ptx::store(params.counters + counter, 0);
  FOVEAL_NO_UNROLL
  for (i64 n = counter; n < params.zeroed_count; n += i64{ptx::block_count()} * kThreads)
    ptx::store(params.zeroed + n, Floats4{});
  // Last tile first: the forward pass has just left it in L2, and the next kernel starts at the other end.
  const QueryTile<TileQ, V> tile(params, ptx::block_count() - 1 - ptx::block_index());
  const auto mark = [&](bool is_needed) FOVEAL_LAMBDA {
    if (params.tiles.marks != nullptr && thread == kThreads - 1)
      ptx::store(params.tiles.marks + tile.number, u8{is_needed});
  };
  if (tile.rows <= 0) return mark(false);

  const auto read = [&](const View& view, float absent) {
    return view && thread < tile.rows ? ptx::load(tile.template row<float>(view, thread)) : absent;
  };
  const float lse = read(problem.lse, -ptx::infinity());
  const float residual = read(problem.lse_residual, 0);
  const float dlse = read(params.gradients.lse, 0);
  const bool has_delta = !params.tiles.leaves_delta;
  if (has_delta) multiply_rows<DimV>(params, tile);
  clear_sums(tile, kThreads);
  ptx::sync_block();

  if (thread >= kThreads - 32) mark(needs_settling<TileQ>(V.dropout ? params.factors.rescale : 1));
  const bool weighted = thread < tile.valid_rows && lse != -ptx::infinity();
  const float delta =
      weighted && has_delta ? ptx::load_shared<float>(ptx::shared_base() + 4 * thread) - dlse : 0.0F;
  if (thread < TileQ) {
    float* const stats = params.tiles.stats + tile.number * (stat_planes(V) * TileQ) + stat_position(thread);
    const float rest =
        weighted ? residual * kLog2E - (V.dropout ? ::log2(params.factors.rescale) : 0.0F) : 0.0F;
    float top = weighted ? lse : ptx::infinity();  // makes every weight 0
    if (weighted) {
      const Fault fault =
          coarse_lse_fault(problem, params.gradients, tile.batch, tile.head, tile.first_row + thread, lse);
      report(problem.faults, fault);
      if (fault) top = ptx::as_float(kNanBits);
    }
    ptx::store(stats + kLsePlane * TileQ, V.exact_scores ? top : ptx::fma(top, kLog2E, rest));
    ptx::store(stats + kDeltaPlane * TileQ, V.dropout ? delta * params.factors.keep_rate : delta);
    if constexpr (V.exact_scores) ptx::store(stats + kResidualPlane * TileQ, rest);
  }
  if (V.sinks && params.gradients.sinks) {
    const float sink =
        load_float(problem.sinks.data, problem.sinks.type, problem.sinks.offset(tile.batch, tile.head));
    // A row past the length has the sink alone for its LSE.
    const float upstream = weighted ? -delta : dlse;
    const float sum =
        warp_sum(lse != -ptx::infinity() ? upstream * ptx::exp2((sink - lse - residual) * kLog2E) : 0.0F);
    if (lane_index() == 0) add_small(params.gradients.sinks.matrix<SmallSum<V>>(tile.batch, tile.head), sum);
  }
}

}  // namespace foveal
