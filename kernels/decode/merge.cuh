// Joins the partial results that attend.cuh or the Hopper forward kernel left. Each one's warps finish an
// equal part of its tile's output, so the work is as even as the splits were. A few lanes share some columns
// of a row, and deal out its partial results.
#pragma once

#include "decode/schedule.cuh"

namespace foveal::decode {

// `Runs` runs of four columns of one row.
template <int Runs>
struct Merged {
  float top = -ptx::infinity();
  float total = 0;
  Floats4 sums[Runs] = {};

  // Moves to a reference at least as large, and returns what to subtract from others.
  FOVEAL_INLINE float raise(float to) {
    const float base = to == -ptx::infinity() ? 0 : to;
    const float factor = ptx::exp2((top - base) * kLog2E);
    each([&](float& sum) FOVEAL_LAMBDA { sum *= factor; });
    top = to;
    return base;
  }
  FOVEAL_INLINE void add(float factor, float its_total, const Floats4 (&its)[Runs]) {
    total += factor * its_total;
    FOVEAL_UNROLL
    for (int n = 0; n < Runs; ++n) {
      sums[n] = {sums[n].x + factor * its[n].x, sums[n].y + factor * its[n].y, sums[n].z + factor * its[n].z,
                 sums[n].w + factor * its[n].w};
    }
  }
  FOVEAL_INLINE void join_lanes(int lanes) {
    float joint = top;
    for (int step = 1; step < lanes; step *= 2) joint = ptx::max(joint, ptx::shuffle_xor(joint, step));
    raise(joint);
    for (int step = 1; step < lanes; step *= 2) {
      each([&](float& sum) FOVEAL_LAMBDA { sum += ptx::shuffle_xor(sum, step); });
    }
  }

 private:
  template <class Change>
  FOVEAL_INLINE void each(Change change) {
    change(total);
    FOVEAL_UNROLL
    for (Floats4& run : sums) {
      change(run.x);
      change(run.y);
      change(run.z);
      change(run.w);
    }
  }
};

// Four columns of one row of a split's tile. With several runs, also the four that follow every `width`.
struct Quad {
  int width;
  int row, column;
  int head;
  bool exists;

  FOVEAL_INLINE Quad(const Packing& packing, const Divisor& heads, int columns, int group, int number)
      : width(columns), row(number / (width / 4)), column(number % (width / 4) * 4) {
    const int nth = packing.first_head(group) + packing.heads.remainder(row);
    head = packing.parts.quotient(group) * heads.value + nth;
    exists = nth < heads.value;
  }

  // `Results` is a Problem or a SplitMergeParams.
  template <class T, bool Largest, class Results, int Runs>
  FOVEAL_INLINE void write(const Results& results, const Packing& packing, const BatchIndex& index,
                           int first_row, const Merged<Runs>& merged) const {
    const int at = first_row + packing.heads.quotient(row);
    const float factor = finish_row<Largest>(results, index, head, at, merged.top, merged.total, column == 0);
    const View& out = results.out;
    T* const first = out.matrix<T>(index, head) + at * out.row_stride + column;
    FOVEAL_UNROLL
    for (int n = 0; n < Runs; ++n) {
      const Floats4& sums = merged.sums[n];
      ptx::store(
          reinterpret_cast<Words2*>(first + n * width),
          {ptx::pack<T>(sums.x * factor, sums.y * factor), ptx::pack<T>(sums.z * factor, sums.w * factor)});
    }
  }
};

// Where a worker of a joined block leaves its partial result: in its own ring.
template <Config C>
struct JoinedPartial {
  static_assert(C.can_join());

  static FOVEAL_INLINE u32 sums(int worker, int row, int column) {
    return ptx::shared_base() + worker * C.ring_bytes() + 4 * (row * C.dim_v + column);
  }
  static FOVEAL_INLINE u32 statistics(int worker, int row) { return sums(worker, kWarpRows, 2 * row); }
};

template <Config C, Variant V>
FOVEAL_INLINE void join_workers(const Params& params, const Work& work, int group) {
  const Problem& problem = params.problem;
  const BatchIndex index = problem.batch_shape.split<V.batch_axes>(work.batch);
  const int quads = (work.queries.end - work.queries.begin) * params.packing.heads.value * (C.dim_v / 4);
  ptx::sync_block();
  FOVEAL_NO_UNROLL
  for (int number = ptx::thread_index(); number < quads; number += C.threads()) {
    const Quad quad(params.packing, problem.group, C.dim_v, group, number);
    if (!quad.exists) continue;
    const auto statistics = [&](int worker) {
      return ptx::load_shared<Floats2>(JoinedPartial<C>::statistics(worker, quad.row));
    };
    Merged<1> merged;
    FOVEAL_UNROLL
    for (int worker = 0; worker < C.workers; ++worker)
      merged.top = ptx::max(merged.top, statistics(worker).x);
    const float base = merged.raise(merged.top);
    FOVEAL_UNROLL
    for (int worker = 0; worker < C.workers; ++worker) {
      merged.add(ptx::exp2((statistics(worker).x - base) * kLog2E), statistics(worker).y,
                 {ptx::load_shared<Floats4>(JoinedPartial<C>::sums(worker, quad.row, quad.column))});
    }
    quad.write<ElementOf<V.element>, V.max_scores>(problem, params.packing, index,
                                                   work.sequence.q_first + work.queries.begin, merged);
  }
}

// Partial results `first`, `first + step`, ... of a quad.
// The loads of `AtOnce` of them are in flight together.
template <int AtOnce, int Runs>
FOVEAL_INLINE Merged<Runs> gather(const SplitMergeParams& params, const PartialResult& partial, int group,
                                  const Quad& quad, int first, int step) {
  const Splitting& splitting = params.splitting;
  Merged<Runs> merged;
  FOVEAL_NO_UNROLL
  for (; first < partial.count; first += AtOnce * step) {
    Floats2 statistics[AtOnce];
    Floats4 sums[AtOnce][Runs] = {};
    float top = merged.top;
    FOVEAL_UNROLL
    for (int n = 0; n < AtOnce; ++n) {
      statistics[n] = {-ptx::infinity(), 0};
      if (first + n * step >= partial.count) continue;
      const i64 slot = slot_number(splitting, params.packing, partial.first_partition + first + n * step,
                                   partial.first_partition, group);
      const i64 at = slot * params.packing.rows() + quad.row;
      statistics[n] = ptx::load(splitting.statistics + at);
      const float* const own = splitting.sums + at * params.dim_v + quad.column;
      FOVEAL_UNROLL
      for (int run = 0; run < Runs; ++run)
        sums[n][run] = ptx::load(reinterpret_cast<const Floats4*>(own + run * quad.width));
    }
    FOVEAL_UNROLL
    for (int n = 0; n < AtOnce; ++n) top = ptx::max(top, statistics[n].x);
    const float base = merged.raise(top);
    FOVEAL_UNROLL
    for (int n = 0; n < AtOnce; ++n) {
      merged.add(ptx::exp2((statistics[n].x - base) * kLog2E), statistics[n].y, sums[n]);
    }
  }
  return merged;
}

// `warp` counts among the slot's own.
template <class T, int AtOnce, int Runs, bool Largest>
FOVEAL_INLINE void merge_slot(const SplitMergeParams& params, const PartialResult& partial, int slot,
                              int warp) {
  const Splitting& splitting = params.splitting;
  const Packing& packing = params.packing;
  const int partition = packing.groups.quotient(slot) / splitting.slots;
  const int group = packing.groups.remainder(slot);
  const int all = partial.queries * packing.heads.value * (params.dim_v / Runs / 4);
  const int each = ceil_div(all, partial.count * splitting.merge_warps);
  const int begin = ((partition - partial.first_partition) * splitting.merge_warps + warp) * each;
  const int end = lesser(begin + each, all);
  int sharing = 0;  // the log of the lanes that share a quad; only those that would else be idle
  while (each << sharing <= 16 && AtOnce << sharing < partial.count) ++sharing;
  const int turn = lane_index() & ((1 << sharing) - 1);
  const BatchIndex index = params.batch_shape.split(partial.batch);

  FOVEAL_NO_UNROLL
  for (int first = begin; first < end; first += 32 >> sharing) {
    const int number = first + (lane_index() >> sharing);
    const Quad quad(packing, params.group, params.dim_v / Runs, group, number);
    const bool exists = number < end && quad.exists;
    Merged<Runs> merged =
        gather<AtOnce, Runs>(params, partial, group, quad, exists ? turn : partial.count, 1 << sharing);
    merged.join_lanes(1 << sharing);
    if (exists && turn == 0) quad.write<T, Largest>(params, packing, index, partial.first_row, merged);
  }
}

// `Largest`: each partial result's reference is its largest score, and `max_scores` is wanted.
template <class T, int AtOnce, int Runs, bool Largest>
FOVEAL_INLINE void merge(const SplitMergeParams& params) {
  const Splitting& splitting = params.splitting;
  const int groups = params.packing.groups.value;
  const int slots = splitting.partitions * splitting.slots * groups;
  const int round = splitting.likely_partitions > 0 ? splitting.likely_partitions * groups : slots;
  const int warp = ptx::block_index() * (kMergeThreads / 32) + ptx::uniform(ptx::thread_index() / 32);
  const int first = warp / splitting.merge_warps;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  FOVEAL_NO_UNROLL
  for (int slot = first; first < round && slot < slots; slot += round) {
    const PartialResult partial = ptx::load(splitting.partials + slot);
    if (partial.count < 0) return;
    if (partial.count > 0)
      merge_slot<T, AtOnce, Runs, Largest>(params, partial, slot, warp % splitting.merge_warps);
  }
}

}  // namespace foveal::decode
