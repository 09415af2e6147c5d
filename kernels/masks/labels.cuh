// A mask that compares a label of the query with one of the key, as documents and chunks do.
//
// Neighbouring rows mostly have the same label. So a warp compares each of its few labels with 32 columns at
// a time, and does not evaluate the mask on every score.
#pragma once

#include "core/fragment.cuh"
#include "formula/functions.hpp"

namespace foveal {

// Positions count from `origin`.
template <class Functions>
class Labels {
 public:
  FOVEAL_INLINE Labels(const FunctionArguments& arguments, const Offsets& origin)
      : arguments_(arguments), origin_(origin) {}

  // Which scores of a lane's fragment have equal labels. `row` and `column` are those of its first.
  template <int Columns, bool Transposed>
  FOVEAL_INLINE VisibleBits<Columns> equal(int row, int column) const {
    constexpr int kWords = VisibleBits<Columns>::kWords;
    const Label own[] = {at<Transposed>(row), at<Transposed>(row + 8)};
    Label across[kWords];
    FOVEAL_UNROLL
    for (int w = 0; w < kWords; ++w)
      across[w] = at<!Transposed>(column - lane_column() + 32 * w + lane_index());

    VisibleBits<Columns> bits{};
    bool left[] = {true, true};
    u32 lanes = 1;
    do {
      const Label label = ptx::shuffle(left[0] ? own[0] : own[1], ptx::lowest_bit(lanes));
      FOVEAL_UNROLL
      for (int w = 0; w < kWords; ++w) {
        const u32 word = ptx::ballot(across[w] == label) >> lane_column();
        if (own[0] == label) bits.at[2 * w] = word;
        if (own[1] == label) bits.at[2 * w + 1] = word;
      }
      left[0] &= own[0] != label;
      left[1] &= own[1] != label;
      lanes = ptx::ballot(left[0] || left[1]);
    } while (lanes != 0);
    return bits;
  }

  using Label = decltype(Functions::key_label({}, 0, 0, 0));

  // The least and greatest label of some queries.
  struct Span {
    Label low, high;
  };
  // By a warp, for up to 64.
  FOVEAL_INLINE Span span_of(Range queries) const {
    const Label a = at<false>(lesser(queries.begin + lane_index(), queries.end - 1));
    const Label b = at<false>(lesser(queries.begin + lane_index() + 32, queries.end - 1));
    Span span{lesser(a, b), greater(a, b)};
    FOVEAL_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
      span = {lesser(span.low, ptx::shuffle_xor(span.low, distance)),
              greater(span.high, ptx::shuffle_xor(span.high, distance))};
    }
    return span;
  }
  // By a warp: whether any of `Keys` keys from `first` has a label in the span.
  template <int Keys>
  FOVEAL_INLINE bool meet(Span span, int first) const {
    bool found = false;
    FOVEAL_UNROLL
    for (int key = 0; key < Keys; key += 32) {
      const Label label = at<true>(first + lesser(key + lane_index(), Keys - 1));
      found |= span.low <= label && label <= span.high;
    }
    return ptx::any(found);
  }

 private:
  template <bool Key>
  FOVEAL_INLINE Label at(int position) const {
    const Offsets& from = origin_;
    return Key ? Functions::key_label(arguments_, from.batch, from.head, from.key + position)
               : Functions::query_label(arguments_, from.batch, from.head, from.query + position);
  }

  const FunctionArguments& arguments_;
  const Offsets origin_;
};

}  // namespace foveal
