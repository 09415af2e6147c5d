// Products whose operands are too deep for one buffer, and come through a ring in parts.
#pragma once

#include "sm90/scaffold.cuh"
#include "sm90/wide/params.hpp"

namespace foveal::sm90 {

// A consumer's side of a ring of operands. It starts each stage's product before it waits for the one before.
template <int Stages>
class OperandReader {
 public:
  FOVEAL_INLINE explicit OperandReader(const Pipeline<Stages>& ring) : ring_(ring) {}

  // Returns the stage.
  FOVEAL_INLINE int wait_full() const {
    ring_.wait_full();
    return ring_.stage();
  }
  FOVEAL_INLINE void product_started() {
    ptx::wgmma_wait<1>();
    if (busy_) ring_.release_previous();
    ring_.advance();
    busy_ = true;
  }
  // Passes over stages that another consumer reads.
  FOVEAL_INLINE void skip(int stages) {
    for (int n = 0; n < stages; ++n) ring_.advance();
  }
  template <class... Fragments>
  FOVEAL_INLINE void finish(Fragments&... fragments) {
    await<0>(fragments...);
    ring_.release_previous();
    busy_ = false;
  }

 private:
  Pipeline<Stages> ring_;
  bool busy_ = false;
};

// The ring for products of a tile of 128 rows by another. A stage holds 64 columns of each.
template <int Stages>
struct SlabRing {
  SharedTile<kStripTile, kGroupRows> slabs;
  Pipeline<Stages> stages;

  // By the producer warp.
  template <int Depth>
  FOVEAL_INLINE void load(Corner left, Corner right) {
    FOVEAL_NO_UNROLL
    for (int column = 0; column < Depth; column += kGroupRows) {
      left.at.column = right.at.column = column;
      stages.load(2 * slabs.kBytes, [&](int stage, u32 barrier) FOVEAL_LAMBDA {
        slabs[2 * stage].load(left, barrier);
        slabs[2 * stage + 1].load(right, barrier);
      });
    }
  }

  // Starts the product of a consumer's 64 rows on the left. Rows that are not valid count as zeros.
  template <Variant V, int Depth>
  FOVEAL_INLINE void multiply(Fragment<kStripTile>& sums, OperandReader<Stages>& reader, int consumer,
                              Range valid_left, Range valid_right) const {
    FOVEAL_NO_UNROLL
    for (int column = 0; column < Depth; column += kGroupRows) {
      const int stage = reader.wait_full();
      const auto left = slabs[2 * stage];
      const auto right = slabs[2 * stage + 1];
      if constexpr (V.ragged) {
        left.zero_outside(valid_left, 0, consumer);
        right.zero_outside(valid_right, 0, consumer);
      }
      start_product<ElementOf<V.element>, kGroupRows>(sums, left.from(consumer * kGroupRows).depth_across(),
                                                      right.depth_across(), column > 0);
      reader.product_started();
    }
  }
};

// The columns of one half of such a product.
FOVEAL_INLINE Fragment<kGroupRows> half_of_tile(const Fragment<kStripTile>& tile, int half) {
  Fragment<kGroupRows> part;
  FOVEAL_UNROLL
  for (int e = 0; e < part.kSize; ++e) part[e] = tile[half * part.kSize + e];
  return part;
}

}  // namespace foveal::sm90
