// Joins the pieces that attend.cuh left. Each piece's warps finish an equal part of its tile's output, so
// the work is as even as the pieces were. A few lanes share four columns of a row, and deal out its pieces.
#pragma once

#include "decode/schedule.cuh"

namespace foveal::decode {

struct Merged {
  float top = -ptx::infinity();
  float total = 0;
  Floats4 sums{0, 0, 0, 0};

  // Moves to a reference at least as large, and returns what to subtract from others.
  FOVEAL_INLINE float raise(float to) {
    const float base = to == -ptx::infinity() ? 0 : to;
    const float factor = ptx::exp2((top - base) * kLog2E);
    each([&](float& sum) FOVEAL_LAMBDA { sum *= factor; });
    top = to;
    return base;
  }
  FOVEAL_INLINE void add(float factor, float its_total, const Floats4& its) {
    total += factor * its_total;
    sums = {sums.x + factor * its.x, sums.y + factor * its.y, sums.z + factor * its.z,
            sums.w + factor * its.w};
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
    change(sums.x);
    change(sums.y);
    change(sums.z);
    change(sums.w);
  }
};

constexpr int kMergedAtOnce = 6;  // pieces whose loads are in flight together

// Pieces `first`, `first + step`, ... of four columns of a row.
FOVEAL_INLINE Merged gather(const MergeParams& params, const Piece& piece, int group, int row, int column,
                            int first, int step) {
  const Split& split = params.split;
  Merged merged;
  FOVEAL_NO_UNROLL
  for (; first < piece.count; first += kMergedAtOnce * step) {
    Floats2 statistics[kMergedAtOnce];
    Floats4 sums[kMergedAtOnce];
    float top = merged.top;
    FOVEAL_UNROLL
    for (int n = 0; n < kMergedAtOnce; ++n) {
      statistics[n] = {-ptx::infinity(), 0};
      sums[n] = {0, 0, 0, 0};
      if (first + n * step >= piece.count) continue;
      const i64 slot =
          slot_number(split, params.packing, piece.first_share + first + n * step, piece.first_share, group);
      const i64 at = slot * params.packing.rows() + row;
      statistics[n] = ptx::load(split.statistics + at);
      sums[n] = ptx::load(reinterpret_cast<const Floats4*>(split.sums + at * params.dim_v + column));
    }
    FOVEAL_UNROLL
    for (int n = 0; n < kMergedAtOnce; ++n) top = ptx::max(top, statistics[n].x);
    const float base = merged.raise(top);
    FOVEAL_UNROLL
    for (int n = 0; n < kMergedAtOnce; ++n) {
      merged.add(ptx::exp2((statistics[n].x - base) * kLog2E), statistics[n].y, sums[n]);
    }
  }
  return merged;
}

template <class T>
FOVEAL_INLINE void merge(const MergeParams& params) {
  const Split& split = params.split;
  const Packing& packing = params.packing;
  const int warp = ptx::block_index() * (kMergeThreads / 32) + ptx::uniform(ptx::thread_index() / 32);
  const int slot = warp / split.merge_warps;
  const int share = packing.groups.quotient(slot) / split.slots;
  const int group = packing.groups.remainder(slot);
  const int first_head = packing.parts.remainder(group) * packing.heads.value;  // within its head of K and V
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (share >= split.shares) return;
  const Piece piece = ptx::load(split.pieces + slot);
  if (piece.count == 0) return;

  const int quads = params.dim_v / 4;
  const int all = piece.queries * packing.heads.value * quads;
  const int each = ceil_div(all, piece.count * split.merge_warps);
  const int begin = ((share - piece.first_share) * split.merge_warps + warp % split.merge_warps) * each;
  const int end = lesser(begin + each, all);
  int sharing = 0;  // the log of the lanes that share a quad
  while (sharing < 5 && kMergedAtOnce << sharing < piece.count) ++sharing;
  const int turn = lane_index() & ((1 << sharing) - 1);
  const BatchIndex index = params.batch_shape.split(piece.batch);

  FOVEAL_NO_UNROLL
  for (int first = begin; first < end; first += 32 >> sharing) {
    const int quad = first + (lane_index() >> sharing);
    const int row = quad / quads;
    const int column = quad % quads * 4;
    const int nth = first_head + packing.heads.remainder(row);
    const bool exists = quad < end && nth < params.group;
    Merged merged = gather(params, piece, group, row, column, exists ? turn : piece.count, 1 << sharing);
    merged.join_lanes(1 << sharing);
    if (!exists || turn != 0) continue;
    const int head = packing.parts.quotient(group) * params.group + nth;
    const int at = piece.first_row + packing.heads.quotient(row);
    const float factor = finish_row(params, index, head, at, merged.top, merged.total, column == 0);
    const Floats4& sums = merged.sums;
    ptx::store(
        reinterpret_cast<Words2*>(params.out.matrix<T>(index, head) + at * params.out.row_stride + column),
        {ptx::pack<T>(sums.x * factor, sums.y * factor), ptx::pack<T>(sums.z * factor, sums.w * factor)});
  }
}

}  // namespace foveal::decode
