// Which rows a tile of queries holds.
//
// Each warp has 16 consecutive queries of one head, so the formula and the output need not know more. Where
// heads are packed, neighbouring warps have the same queries of different heads, which share K and V.
#pragma once

#include "sm90/scaffold.cuh"

namespace foveal::sm90 {

// `warp` counts among the consumers.
template <ForwardConfig C, Variant V>
struct Rows {
  static constexpr u32 kHeads = C.packed_heads;
  static_assert(4 * C.warpgroups.consumers % kHeads == 0);
  // These have one row for each tile, or one stream.
  static_assert(kHeads == 1 || !(V.streams_bias() || V.stages_bias() || V.dropout));

  static FOVEAL_INLINE int query(const QueryWork<V>& work, u32 warp) {
    return work.first_query + static_cast<int>(16 * (warp / kHeads));
  }
  // A warp that is left over repeats the last head.
  static FOVEAL_INLINE int head(const QueryWork<V>& work, u32 warp) {
    return kHeads == 1 ? work.head : lesser(work.head + static_cast<int>(warp % kHeads), work.last_head);
  }
  static FOVEAL_INLINE Range queries_of_consumer(const QueryWork<V>& work, int consumer) {
    const int first = query(work, 4 * consumer);
    return {first, kHeads == 1 ? first + kGroupRows : query(work, 4 * consumer + 3) + 16};
  }
  // In a partial result, of the warp's row `own`.
  static FOVEAL_INLINE int number(u32 warp, int own) {
    return static_cast<int>((16 * (warp / kHeads) + own) * kHeads + warp % kHeads);
  }

  // By one lane.
  template <class Tile>
  static FOVEAL_INLINE void load(Tile tile, const CommonParams& common, Input input, const QueryWork<V>& work,
                                 u32 barrier) {
    constexpr int kBox = kHeads == 1 ? C.tile_q() : 16;
    FOVEAL_NO_UNROLL
    for (int row = 0; row < C.tile_q(); row += kBox)
      tile.from(row).template load<kBox>(
          work.queries(common, input, head(work, row / 16), query(work, row / 16)), barrier);
  }
};

}  // namespace foveal::sm90
