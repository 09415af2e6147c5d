// The formula and the masks for a warp's fragment of scores, and the way back to the biases' gradients.
// The forward pass has queries along the rows; the backward pass (Transposed) has keys.
#pragma once

#include "core/element.cuh"
#include "core/fragment.cuh"
#include "core/key_mask.hpp"
#include "core/sequence.hpp"
#include "core/variant.hpp"
#include "formula/diagonals.cuh"
#include "formula/formula.cuh"
#include "formula/functions.hpp"
#include "masks/boxes.hpp"
#include "masks/labels.cuh"
#include "masks/runs.cuh"
#include "masks/selection.hpp"
#include "masks/sums.cuh"

namespace foveal {

template <Variant V>
FOVEAL_INLINE BatchIndex batch_index(const Problem& problem, int batch) {
  return problem.batch_shape.split<V.batch_axes>(V.ragged ? real_batch(problem, batch) : batch);
}

template <Variant V>
FOVEAL_INLINE KeyMask key_mask(const Problem& problem, int batch, int head) {
  return KeyMask::of(problem, batch_index<V>(problem, batch), problem.group.quotient(head));
}

template <Variant V, int Columns>
using StreamedBias =
    Choose<V.bias_words() == 2, Fragment<Columns>,
           PackedFragment<ElementOf<V.streams_bias() ? V.bias[V.streamed_bias].type : V.element>, Columns>>;

// An element of the gradient of sinks, of slopes, or of a bias that all queries share.
template <Variant V>
using SmallSum = Choose<V.exact_sums, ExactSum<float>, float>;

FOVEAL_INLINE void add_small(float* sum, float term) { ptx::add(sum, term); }
FOVEAL_INLINE void add_small(ExactSum<float>* sum, float term) { add_exactly(sum, term); }

template <int Columns>
using ScoreMemory = Intermediates<Fragment<Columns>>;

template <Variant V, class UsersFunctions, int Columns, bool Transposed>
class ScoreHooks {
 public:
  using Functions = UsersFunctions;
  using Math = DeviceMath<float, V.element != Scalar::kF32>;
  using Scores = Fragment<Columns>;
  using Streamed = StreamedBias<V, Columns>;
  using Memory = ScoreMemory<Columns>;
  static constexpr int kSize = Scores::kSize;

  // `row` and `column` are those of the warp's corner, from the start of the sequence.
  template <class Params>
  FOVEAL_INLINE ScoreHooks(const Params& params, const Sequence& sequence, int batch, int head, int row,
                           int column)
      : problem_(params.problem),
        factors_(params.factors),
        arguments_(params.arguments),
        sequence_(sequence),
        batch_(batch),
        head_(head),
        row_(row + lane_row()),
        column_(column + lane_column()) {}

  // From raw products to scores. `streamed` is the bias that came through shared memory, if any, and
  // `staged` the address there of the staged one.
  FOVEAL_INLINE void apply(Scores& s, Memory& memory, const Streamed& streamed = {}, u32 staged = 0) const {
    apply_formula(*this, s, memory,
                  [&](float factor) FOVEAL_LAMBDA { add_biases<0>(s, factor, streamed, staged); });
  }
  // For a pass that needs no gradient of it.
  FOVEAL_INLINE void apply(Scores& s, const Streamed& streamed = {}, u32 staged = 0) const {
    Memory unused;
    apply(s, unused, streamed, staged);
  }

  // Hides what causal, windows and lengths hide.
  FOVEAL_INLINE void mask_bounds(Scores& s) const {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = row_ + 8 * half;
      const Range seen = Transposed ? sequence_.queries_of(row) : sequence_.keys_of(row);
      FOVEAL_UNROLL
      for (int first = 0; first < Columns; first += 32) {
        // As bits, a range with two ends costs one test a score.
        const u32 visible =
            bits_below(seen.end - column_ - first) & ~bits_below(seen.begin - column_ - first);
        FOVEAL_UNROLL
        for (int e = first / 2; e < lesser(first / 2 + 16, kSize); ++e) {
          if (half_of(e) == half && (visible >> (column_of(e) - first) & 1) == 0) s[e] = -ptx::infinity();
        }
      }
    }
  }

  // Hides the keys that no query sees. Where that is all, it is far cheaper than `mask_bounds`.
  FOVEAL_INLINE void mask_absent_keys(Scores& s) const {
    FOVEAL_UNROLL
    for (int e = 0; e < kSize; ++e) {
      if (!sequence_.keys.contains(key(e))) s[e] = -ptx::infinity();
    }
  }

  // Hides what the selection, the mask tensor and the mask function hide.
  FOVEAL_INLINE void mask_custom(Scores& s) const {
    if constexpr (Functions::kSelects) mask_unselected(s);
    if constexpr (V.mask_in_runs && !Transposed && Columns % 16 == 0) {
      const View& mask = problem_.mask;
      read_runs<Columns>(mask, mask.matrix<const u8>(batch_index(), head_), row_, column_ - lane_column())
          .hide_others(s);
    } else if constexpr (V.mask_tensor) {
      visit<const u8, V.mask_by_query, V.mask_unit_columns>(
          problem_.mask, [&](int e, const u8* at, bool inside) FOVEAL_LAMBDA {
            s[e] = ptx::load_if(inside, at) == 0 ? -ptx::infinity() : s[e];
          });
    }
    if constexpr (Functions::kBoxAxes > 0) {
      mask_far_boxes(s);
      mask_by<Functions::rest_of_mask>(s);
    } else if constexpr (Functions::kLabels) {
      const VisibleBits<Columns> equal = labels().template equal<Columns, Transposed>(row_, column_);
      if (equal.hides_any()) equal.hide_others(s);
      mask_by<Functions::rest_of_mask>(s);
    } else if constexpr (Functions::kMask) {
      mask_by<Functions::mask>(s);
    }
  }

  FOVEAL_INLINE auto labels() const {
    return Labels<Functions>(arguments_, origin_of<V.lengths()>(problem_, sequence_, batch_, head_));
  }

  // Makes Q·K or dO·V what it would be if the keys that a KeyMask hides were zeros.
  FOVEAL_INLINE void clear_masked_keys(Scores& s) const {
    if constexpr (V.masks_keys()) {
      visit<const u8, false, V.mask_unit_columns>(
          problem_.mask, [&](int e, const u8* at, bool inside)
                             FOVEAL_LAMBDA { s[e] = ptx::load_if(inside, at) == 0 ? 0 : s[e]; });
    }
  }

  // Takes the gradient of the final scores back to that of the scaled products, and on the way hands it to
  // the biases, slopes and captured tensors that asked for it.
  template <class Sums = typename Functions::CapturedSums>
  FOVEAL_INLINE void backpropagate(Scores& ds, const Memory& memory, const Gradients& gradients) const {
    Sums sums;
    backpropagate_formula(*this, ds, memory, sums, [&]() FOVEAL_LAMBDA {
      sums.flush();
      write_bias_gradients<0>(ds, gradients);
      if constexpr (V.alibi_gradient) sum_slope_gradient(ds, gradients.alibi_slopes);
    });
  }

  // What the formula asks.
  static FOVEAL_INLINE constexpr bool applies_scale() { return V.exact_scores; }
  static FOVEAL_INLINE constexpr ScoreOptions options() { return V.options; }
  static FOVEAL_INLINE constexpr bool has_alibi() { return V.alibi; }
  static FOVEAL_INLINE constexpr bool has_biases() { return V.biases > 0; }
  FOVEAL_INLINE const Factors& factors() const { return factors_; }
  FOVEAL_INLINE const FunctionArguments& arguments() const { return arguments_; }
  FOVEAL_INLINE float slope() const {
    const View& slopes = problem_.alibi_slopes;
    return load_float(slopes.data, slopes.type, slopes.offset(batch_index(), head_));
  }
  // From the diagonal. One conversion serves the whole fragment.
  FOVEAL_INLINE float distance(int e) const {
    const int step = column_of(e) - 8 * half_of(e);
    return ptx::abs(static_cast<float>(key(0) - query(0) - sequence_.diagonal) +
                    static_cast<float>(Transposed ? -step : step));
  }
  FOVEAL_INLINE Offsets position(int e) const {
    const Offsets origin = origin_of<V.lengths()>(problem_, sequence_, batch_, head_);
    return {origin.batch, origin.head, query(e) + origin.query, key(e) + origin.key};
  }

 private:
  FOVEAL_INLINE void sum_slope_gradient(const Scores& ds, const View& view) const {
    float sum = 0;
    FOVEAL_UNROLL
    for (int e = 0; e < kSize; ++e) sum -= ds[e] * distance(e);
    sum = warp_sum(sum);
    if (lane_index() == 0) add_small(view.template matrix<SmallSum<V>>(batch_index(), head_), sum);
  }

  FOVEAL_INLINE int query(int e) const { return Transposed ? column_ + column_of(e) : row_ + 8 * half_of(e); }
  FOVEAL_INLINE int key(int e) const { return Transposed ? row_ + 8 * half_of(e) : column_ + column_of(e); }
  FOVEAL_INLINE BatchIndex batch_index() const { return foveal::batch_index<V>(problem_, batch_); }

  FOVEAL_INLINE float* on_diagonal(const View& table) const {
    return table.matrix<float>(batch_index(), head_) + (key(0) - query(0));
  }

  // Each lane searches few lists, and the others get its words by shuffles.
  FOVEAL_INLINE void mask_unselected(Scores& s) const {
    const HeadLists lists = HeadLists::of<V.lengths()>(problem_, sequence_, batch_, head_);
    const int corner = column_ - lane_column();
    if constexpr (Transposed) {
      FOVEAL_UNROLL
      for (int first = 0; first < Columns; first += 32) {
        const u32 word = lists[corner + first + lane_index()].word(row_ - lane_row());
        FOVEAL_UNROLL
        for (int e = first / 2; e < lesser(first / 2 + 16, kSize); ++e) {
          if (half_of(e) != 0) continue;
          const u32 keys = ptx::shuffle(word, lane_column() + column_of(e) - first) >> lane_row();
          if ((keys & 1) == 0) s[e] = -ptx::infinity();
          if ((keys & 1 << 8) == 0) s[e + 2] = -ptx::infinity();
        }
      }
    } else {
      // The four lanes of two rows take a word each, of 64 keys.
      const KeyList list = lists[row_ + lane_index() % 2 * 8];
      FOVEAL_UNROLL
      for (int first = 0; first < Columns; first += 64) {
        const u32 word = list.word(corner + first + lane_index() % 4 / 2 * 32);
        FOVEAL_UNROLL
        for (int part = 0; part < 4; ++part) {
          const int start = first + part / 2 * 32;
          const u32 keys = ptx::shuffle(word, lane_row() * 4 + part) >> lane_column();
          FOVEAL_UNROLL
          for (int e = start / 2; e < lesser(start / 2 + 16, kSize); ++e) {
            if (half_of(e) == part % 2 && (keys >> (column_of(e) - start) & 1) == 0) s[e] = -ptx::infinity();
          }
        }
      }
    }
  }

  template <auto Mask>
  FOVEAL_INLINE void mask_by(Scores& s) const {
    transform<Functions::kMaskUnroll>(s, [&](int e, float score) FOVEAL_LAMBDA {
      const Offsets p = position(e);
      return Mask(arguments_, p.batch, p.head, p.query, p.key) ? score : -ptx::infinity();
    });
  }

  // A lane's scores of one row in one box are a word of bits, so that each costs one test.
  FOVEAL_INLINE void mask_far_boxes(Scores& s) const {
    constexpr GridSide kSide = Transposed ? GridSide::kKeys : GridSide::kQueries;
    const BoxMask boxes(arguments_, Functions::kBoxAxes);
    const BoxTables& tables = boxes.tables();
    const int row = lesser(row_, tables.positions - 9);  // rows past the end are of no use
    const int corner = column_ - lane_column();
    // Columns start at a multiple of their number, or else of 16.
    const int skipped = Columns % kBoxSize == 0 ? 0 : (corner & (kBoxSize - 1)) >> kBoxLaneBits;
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto word = [&](int column) FOVEAL_LAMBDA {
        return boxes.word(column >> kBoxBits, lane_column() / 2, [&](int axis) FOVEAL_LAMBDA {
          return ptx::load(tables.at(tables.ranges(kSide, axis), row) + 8 * half);
        });
      };
      FOVEAL_UNROLL
      for (int first = 0; first < Columns; first += kBoxSize) {
        u64 words = word(corner + first);
        if constexpr (kBoxSize % Columns != 0) words |= u64{word(corner + first + kBoxSize)} << 32;
        const auto visible = static_cast<u32>(words >> skipped);
        FOVEAL_UNROLL
        for (int e = first / 2; e < lesser((first + kBoxSize) / 2, kSize); ++e) {
          const int bit = (e - first / 2) / 4 * 2 + e % 2;
          if (half_of(e) == half && (visible >> bit & 1) == 0) s[e] = -ptx::infinity();
        }
      }
    }
  }

  // Calls `use(e, address, inside)` for each score's element of a [query, key] view. Only an address that
  // is `inside` may be used.
  template <class T, bool ByQuery, bool UnitColumns, class Use>
  FOVEAL_INLINE void visit(const View& view, Use use) const {
    const i64 query_stride = ByQuery ? view.row_stride : 0;
    const i64 key_stride = UnitColumns ? 1 : view.column_stride;
    const int queries = (query_stride == 0 ? kUnbounded : view.rows) - query(0);
    const int keys = (key_stride == 0 ? kUnbounded : view.columns) - key(0);
    T* const corner = view.matrix<T>(batch_index(), head_) + query(0) * query_stride + key(0) * key_stride;
    T* lower = corner + 8 * query_stride;
    // Else each of that row's columns gets a 64-bit sum of its own, in place of a constant offset.
    constexpr bool kByRow = !Transposed && ByQuery && UnitColumns;
    if constexpr (kByRow) ptx::pin(lower);
    FOVEAL_UNROLL
    for (int e = 0; e < kSize; ++e) {
      const int down = Transposed ? column_of(e) : 8 * half_of(e);
      const int across = Transposed ? 8 * half_of(e) : column_of(e);
      use(e, (kByRow && down != 0 ? lower : corner + down * query_stride) + across * key_stride,
          (!ByQuery || down < queries) && across < keys);
    }
  }

  template <int N>
  FOVEAL_INLINE void add_biases(Scores& s, float scale, const Streamed& streamed, u32 staged) const {
    if constexpr (N < V.biases) {
      if constexpr (N == V.streamed_bias) {
        scale_and_add(s, scale, streamed);
      } else if constexpr (N == V.staged_bias) {
        static_assert(!Transposed);
        FOVEAL_UNROLL
        for (int e = 0; e < kSize; e += 4) {
          const Floats2 pair = ptx::load_shared<Floats2>(staged + 4 * (lane_column() + column_of(e)));
          FOVEAL_UNROLL
          for (int n = 0; n < 4; ++n) s[e + n] = ptx::fma(s[e + n], scale, n % 2 == 0 ? pair.x : pair.y);
        }
      } else if constexpr (V.bias[N].diagonal) {
        add_diagonals<Transposed>(s, scale, on_diagonal(problem_.bias[N]));
      } else {
        using T = ElementOf<V.bias[N].type>;
        visit<const T, V.bias[N].by_query, V.bias[N].unit_columns>(
            problem_.bias[N], [&](int e, const T* at, bool inside) FOVEAL_LAMBDA {
              s[e] = ptx::fma(s[e], scale, to_float(ptx::load_if(inside, at)));
            });
      }
      add_biases<N + 1>(s, 1, streamed, staged);
    }
  }

  template <int N>
  FOVEAL_INLINE void write_bias_gradients(const Scores& ds, const Gradients& gradients) const {
    if constexpr (N < V.biases) {
      constexpr BiasKind kKind = V.bias[N];
      const View& view = gradients.bias[N];
      if constexpr (kKind.gradient == BiasGradient::kStored) {
        using T = ElementOf<kKind.type>;
        visit<T, true, false>(view, [&](int e, T* at, bool inside) FOVEAL_LAMBDA {
          if (inside) ptx::store(at, from_float<T>(ds[e]));
        });
      } else if constexpr (kKind.gradient == BiasGradient::kSummedPairs) {
        float* const corner =
            view.matrix<float>(batch_index(), head_) + key(0) * view.column_stride + query(0);
        FOVEAL_UNROLL
        for (int e = 0; e < kSize; e += 2) {
          float* const at = corner + 8 * half_of(e) * view.column_stride + column_of(e);
          const bool inside = key(e) < view.columns && column_of(e) < view.rows - query(0);
          if (inside) ptx::add(reinterpret_cast<Floats2*>(at), {ds[e], ds[e + 1]});
        }
      } else if constexpr (kKind.gradient == BiasGradient::kSummed && kKind.diagonal) {
        sum_diagonals(ds, on_diagonal(view));
      } else if constexpr (kKind.gradient == BiasGradient::kSummed) {
        sum_bias_gradient(ds, view);
      }
      write_bias_gradients<N + 1>(ds, gradients);
    }
  }

  FOVEAL_INLINE void sum_bias_gradient(const Scores& ds, const View& view) const {
    static_assert(Transposed);
    if (view.row_stride != 0) {
      visit<float, true, false>(view, [&](int e, float* at, bool inside) FOVEAL_LAMBDA {
        if (inside) ptx::add(at, ds[e]);
      });
      return;
    }
    // All queries share a key's element, so they are summed in registers first.
    float sums[2] = {0, 0};
    FOVEAL_UNROLL
    for (int e = 0; e < kSize; ++e) sums[half_of(e)] += ds[e];
    visit<SmallSum<V>, false, false>(view, [&](int e, SmallSum<V>* at, bool inside) FOVEAL_LAMBDA {
      if (column_of(e) != 0) return;
      const float sum = row_sum(sums[half_of(e)]);
      if (inside && lane_column() == 0) add_small(at, sum);
    });
  }

  const Problem& problem_;
  const Factors& factors_;
  const FunctionArguments& arguments_;
  const Sequence sequence_;
  int batch_, head_;
  int row_, column_;  // of the lane's first element
};

}  // namespace foveal
