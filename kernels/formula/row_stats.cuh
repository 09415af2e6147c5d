// The backward pass's statistics for fragments with queries along their rows, and the settling of delta.
#pragma once

#include "formula/gradient.cuh"
#include "formula/scores.cuh"
#include "formula/settling.hpp"

namespace foveal {

// A warp's 16 queries of one head.
template <Variant V>
struct WarpRows {
  const Problem& problem;
  const QueryTiles& tiles;
  const Sequence& sequence;
  int batch, head;
  int first_query;

  FOVEAL_INLINE int query(int half) const { return first_query + lane_row() + 8 * half; }
  FOVEAL_INLINE i64 tile_of(int query) const {
    return tiles.first(problem, V.ragged && problem.packed(), sequence, batch, head, tiles.size.value) +
           tiles.size.quotient(query);
  }
  // A row past the sequence's end, which is never written, takes the last row's.
  FOVEAL_INLINE float* statistic(int half, int plane) const {
    const int row = lesser(query(half), sequence.q_rows - 1);
    return tiles.stats + (tile_of(row) * stat_planes(V) + plane) * tiles.size.value +
           stat_position(tiles.size.remainder(row));
  }
  template <class T>
  FOVEAL_INLINE T* in(const View& view, int half) const {
    return view.matrix<T>(batch_index<V>(problem, batch), head) +
           (sequence.q_first + query(half)) * view.row_stride;
  }

  // Whether the `count` queries from the first need settling. They all belong to one block.
  FOVEAL_INLINE bool need_settling(int count) const {
    if (tiles.marks == nullptr) return true;
    const i64 last = tile_of(lesser(first_query + count, sequence.q_rows) - 1);
    const i64 own = tile_of(first_query) + lane_index();
    return ptx::any(own <= last && ptx::load(tiles.marks + own) != 0);
  }
  // The same by one lane, where there are marks.
  FOVEAL_INLINE bool are_marked(int count) const {
    const u8* const last = tiles.marks + tile_of(lesser(first_query + count, sequence.q_rows) - 1);
    u32 found = 0;
    for (const u8* mark = tiles.marks + tile_of(first_query); mark <= last; ++mark) found |= ptx::load(mark);
    return found != 0;
  }
};

// By a warp, from a sample that is the same for all.
FOVEAL_INLINE bool few_tiles_need_settling(const QueryTiles& tiles) {
  if (tiles.marks == nullptr) return false;
  const u32 spot = ptx::multiply_wide(lane_index() * 0x9E3779B9U, tiles.count).y;
  return ptx::count_bits(ptx::ballot(ptx::load(tiles.marks + spot) != 0)) < 4;
}

// By a whole block. Most calls have no such tile, and then this is all that their settling kernel does.
template <int Threads>
FOVEAL_INLINE bool any_tile_needs_settling(const QueryTiles& tiles) {
  if (tiles.marks == nullptr) return true;
  const int thread = ptx::thread_index();
  u32 found = thread < tiles.count % 16 ? ptx::load(tiles.marks + tiles.count - 1 - thread) : 0;
  for (int run = thread; run < tiles.count / 16; run += Threads) {
    const Words4 marks = ptx::load(reinterpret_cast<const Words4*>(tiles.marks) + run);
    found |= marks.x | marks.y | marks.z | marks.w;
  }
  return ptx::any_in_block(found != 0);
}

// Of a lane's two rows. They hold dropout's scale: weights come out multiplied by it, and delta is divided.
template <Variant V>
struct RowStats {
  float at[2][3] = {};  // by StatPlane

  FOVEAL_INLINE void read(const WarpRows<V>& rows) {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) read(rows, half);
  }
  FOVEAL_INLINE void read(const WarpRows<V>& rows, int half) {
    FOVEAL_UNROLL
    for (int plane = 0; plane < stat_planes(V); ++plane)
      at[half][plane] = ptx::load(rows.statistic(half, plane));
  }

  // From final scores to P.
  template <int Columns>
  FOVEAL_INLINE void weigh(Fragment<Columns>& scores, const Factors& factors) const {
    FOVEAL_UNROLL
    for (int e = 0; e < Columns / 2; ++e)
      scores[e] = weight_of<V>(scores[e], at[half_of(e)][kLsePlane], at[half_of(e)][kResidualPlane], factors);
  }
  // From dP after dropout to dS.
  template <int Columns>
  FOVEAL_INLINE void differentiate(const Fragment<Columns>& weights, Fragment<Columns>& gradient) const {
    FOVEAL_UNROLL
    for (int e = 0; e < Columns / 2; ++e)
      gradient[e] = softmax_gradient(weights[e], gradient[e], at[half_of(e)][kDeltaPlane]);
  }
};

// A lane's share of its two rows' sums of P and of dS. `Narrow`: as for RowBalance.
template <Variant V, bool Narrow = true>
class RowSums {
 public:
  // `gradient` is dP after dropout.
  template <int Columns>
  FOVEAL_INLINE void add(const Fragment<Columns>& weights, const Fragment<Columns>& gradient,
                         const RowStats<V>& stats) {
    // Apart from the totals, which then take far fewer roundings.
    float mass[2] = {-0.0F, -0.0F};
    float sum[2] = {-0.0F, -0.0F};
    const auto delta = [&](int half) FOVEAL_LAMBDA { return stats.at[half][kDeltaPlane]; };
    FOVEAL_UNROLL
    for (int e = 0; e < Columns / 2; ++e) {
      const int half = half_of(e);
      mass[half] += weights[e];
      // Only float32 would see that delta is subtracted once a tile, which is a tenth quicker.
      sum[half] = add_softmax_gradient(sum[half], weights[e], gradient[e], Narrow ? 0 : delta(half));
    }
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      mass_[half] += mass[half];
      ds_[half] += Narrow ? ptx::fma(-mass[half], delta(half), sum[half]) : sum[half];
    }
  }

  // Corrects delta in the workspace, once the rows have met all their keys.
  FOVEAL_INLINE void settle(const WarpRows<V>& rows, const RowStats<V>& stats, const Factors& factors,
                            const View& dout, const View& dlse) const {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float delta = settled_delta(rows, half, stats, factors, dout, dlse);
      if (has_weights(rows, half, stats) && lane_column() == 0)
        ptx::store(rows.statistic(half, kDeltaPlane), delta);
    }
  }
  // By the whole warp.
  FOVEAL_INLINE float settled_delta(const WarpRows<V>& rows, int half, const RowStats<V>& stats,
                                    const Factors& factors, const View& dout, const View& dlse) const {
    const float keep_rate = V.dropout ? factors.keep_rate : 1;
    const float(&own)[3] = stats.at[half];
    RowBalance<float> row{row_sum(mass_[half]) * keep_rate, row_sum(ds_[half])};
    const bool exists = has_weights(rows, half, stats);
    if constexpr (V.sinks) {
      const View& sinks = rows.problem.sinks;
      const float sink = load_float(sinks.data, sinks.type,
                                    sinks.offset(batch_index<V>(rows.problem, rows.batch), rows.head));
      row.sink_mass =
          keep_rate * weight_of<V>(sink, own[kLsePlane], own[kResidualPlane], {.scale_log2 = kLog2E});
      row.delta = own[kDeltaPlane] / keep_rate;
    }
    if (dlse && exists) row.dlse = ptx::load(rows.template in<float>(dlse, half));
    float error = row.delta_error(Narrow);
    // Where the walk cannot find a delta that was left to it, the output still gives one.
    const bool lacks = rows.tiles.leaves_delta && exists && !(row.is_whole(Narrow) && row.ds_sum * 0 == 0);
    if (ptx::any(lacks)) {
      const float product = row_sum(lacks ? part_of_product(rows, half, dout) : 0);
      if (lacks) error = row.dlse - product;
    }
    return own[kDeltaPlane] - error * keep_rate;
  }

 private:
  static FOVEAL_INLINE bool has_weights(const WarpRows<V>& rows, int half, const RowStats<V>& stats) {
    return rows.query(half) < rows.sequence.q_len && stats.at[half][kLsePlane] != ptx::infinity();
  }

  // A lane's part of a row's dO·O.
  static FOVEAL_INLINE float part_of_product(const WarpRows<V>& rows, int half, const View& dout) {
    using T = ElementOf<V.element>;
    float sum = 0;
    FOVEAL_NO_UNROLL
    for (int run = lane_index() % 4; run * RowRun<T>::kSize < rows.problem.dim_v; run += 4) {
      const auto read = [&](const View& view) FOVEAL_LAMBDA {
        return RowRun<T>(ptx::load(reinterpret_cast<const Words4*>(rows.template in<T>(view, half)) + run));
      };
      sum += read(rows.problem.out).dot(read(dout));
    }
    return sum;
  }

  float mass_[2] = {}, ds_[2] = {};
};

}  // namespace foveal
