// A warp's 16 rows of a tile, in registers, as the tensor cores lay them out.
//
// Lane l holds rows l / 4 and l / 4 + 8, and of every 8 columns 2 * (l % 4) and the next.
#pragma once

#include "core/types.hpp"
#include "ptx/math.cuh"
#include "ptx/memory.cuh"
#include "ptx/thread.cuh"

namespace foveal {

FOVEAL_INLINE int lane_index() { return ptx::thread_index() % 32; }
FOVEAL_INLINE int lane_row() { return lane_index() / 4; }
FOVEAL_INLINE int lane_column() { return lane_index() % 4 * 2; }

// Which of the lane's two rows element `e` is in, and its column past the lane's first.
FOVEAL_INLINE constexpr int half_of(int e) { return e / 2 % 2; }
FOVEAL_INLINE constexpr int column_of(int e) { return e / 4 * 8 + e % 2; }

template <class T, class Four>
FOVEAL_INLINE void spread(T* to, Four four) {
  to[0] = four.x;
  to[1] = four.y;
  to[2] = four.z;
  to[3] = four.w;
}

template <int Columns>
struct Fragment {
  static constexpr int kSize = Columns / 2;
  float at[kSize];

  FOVEAL_INLINE float& operator[](int e) { return at[e]; }
  FOVEAL_INLINE float operator[](int e) const { return at[e]; }

  // Elements `e` to `e` + 3, which one instruction moves.
  FOVEAL_INLINE Floats4 four(int e) const { return {at[e], at[e + 1], at[e + 2], at[e + 3]}; }
  FOVEAL_INLINE void set_four(int e, Floats4 values) { spread(at + e, values); }

  FOVEAL_INLINE void clear() {
    FOVEAL_UNROLL
    for (int e = 0; e < kSize; ++e) at[e] = 0;
  }
  // Whether the warp's values, times `factor`, may all be so small that atomic additions would flush what
  // matters of them. One large value is enough to say no, so a few are looked at.
  FOVEAL_INLINE bool may_be_tiny(float factor) const {
    const float largest = ptx::max(ptx::max(ptx::abs(at[0]), ptx::abs(at[3])),
                                   ptx::max(ptx::abs(at[kSize / 2 + 1]), ptx::abs(at[kSize / 2 + 2])));
    return !ptx::any(largest * ptx::abs(factor) > 0x1p-100F);
  }
  FOVEAL_INLINE void scale_rows(float upper, float lower) {
    FOVEAL_UNROLL
    for (int e = 0; e < kSize; ++e) at[e] *= half_of(e) == 0 ? upper : lower;
  }
};

// Which of a lane's scores are visible, for each of its rows. Bit 0 of a word is the lane's first column in a
// run of 32.
template <int Columns>
struct VisibleBits {
  static constexpr int kWords = ceil_div(Columns, 32);
  u32 at[2 * kWords];  // [run, row]

  // By the whole warp.
  FOVEAL_INLINE bool hides_any() const {
    constexpr u32 kOwn = 0x03030303;
    u32 all = kOwn;
    FOVEAL_UNROLL
    for (int w = 0; w < kWords; ++w) all &= (at[2 * w] & at[2 * w + 1]) | ~bits_below(Columns - 32 * w);
    return ptx::any(all != kOwn);
  }
  FOVEAL_INLINE void hide_others(Fragment<Columns>& scores) const {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      FOVEAL_UNROLL
      for (int e = 0; e < Columns / 2; ++e) {
        if (half_of(e) == half && (at[e / 16 * 2 + half] >> column_of(e) % 32 & 1) == 0)
          scores[e] = -ptx::infinity();
      }
    }
  }
};

// Sets each s[e] to `step(e, s[e], other[e])`. Unless Unroll is 0 that is a real loop, of Unroll elements a
// turn. Only local memory can be indexed at run time, so the fragments then pass through it.
template <int Unroll, class Values, class Step>
FOVEAL_INLINE void transform(Values& s, const Values& other, Step step) {
  constexpr int kSize = Values::kSize;
  if constexpr (Unroll == 0 || kSize == 1) {
    FOVEAL_UNROLL
    for (int e = 0; e < kSize; ++e) s[e] = step(e, s[e], other[e]);
  } else {
    float values[kSize];
    float others[kSize];
    FOVEAL_UNROLL
    for (int e = 0; e < kSize; ++e) {
      values[e] = s[e];
      others[e] = other[e];
    }
    FOVEAL_NO_UNROLL
    for (int turn = 0; turn < kSize / Unroll; ++turn) {
      FOVEAL_UNROLL
      for (int n = 0; n < Unroll; ++n) {
        const int e = turn * Unroll + n;
        values[e] = step(e, values[e], others[e]);
      }
    }
    FOVEAL_UNROLL
    for (int e = 0; e < kSize; ++e) s[e] = values[e];
  }
}
template <int Unroll, class Values, class Step>
FOVEAL_INLINE void transform(Values& s, Step step) {
  transform<Unroll>(s, s, [&](int e, auto value, auto /*same*/) FOVEAL_LAMBDA { return step(e, value); });
}

// A fragment rounded to 16 bits. Every four words are the left operand of one product of depth 16.
template <class T, int Columns>
struct PackedFragment {
  static constexpr int kSize = Columns / 4;
  u32 at[kSize];

  FOVEAL_INLINE void pack(const Fragment<Columns>& from) {
    FOVEAL_UNROLL
    for (int w = 0; w < kSize; ++w) at[w] = ptx::pack<T>(from[2 * w], from[2 * w + 1]);
  }
  FOVEAL_INLINE void pack(const Fragment<Columns>& from, float upper, float lower) {
    FOVEAL_UNROLL
    for (int w = 0; w < kSize; ++w) {
      const float factor = w % 2 == 0 ? upper : lower;
      at[w] = ptx::pack<T>(from[2 * w] * factor, from[2 * w + 1] * factor);
    }
  }
};

// scores = scores * scale + bias
template <class T, int Columns>
FOVEAL_INLINE void scale_and_add(Fragment<Columns>& scores, float scale,
                                 const PackedFragment<T, Columns>& bias) {
  FOVEAL_UNROLL
  for (int w = 0; w < Columns / 4; ++w) {
    const Floats2 pair = ptx::unpack<T>(bias.at[w]);
    scores[2 * w] = ptx::fma(scores[2 * w], scale, pair.x);
    scores[2 * w + 1] = ptx::fma(scores[2 * w + 1], scale, pair.y);
  }
}

template <int Columns>
FOVEAL_INLINE void scale_and_add(Fragment<Columns>& scores, float scale, const Fragment<Columns>& bias) {
  FOVEAL_UNROLL
  for (int e = 0; e < Columns / 2; ++e) scores[e] = ptx::fma(scores[e], scale, bias[e]);
}

// Over the four lanes that share a row.
FOVEAL_INLINE float row_max(float value) {
  value = ptx::max(value, ptx::shuffle_xor(value, 1));
  return ptx::max(value, ptx::shuffle_xor(value, 2));
}
FOVEAL_INLINE float row_sum(float value) {
  value += ptx::shuffle_xor(value, 1);
  return value + ptx::shuffle_xor(value, 2);
}
FOVEAL_INLINE float warp_sum(float value) {
  FOVEAL_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) value += ptx::shuffle_xor(value, distance);
  return value;
}

// Writes the first `rows` rows and `columns` columns, a multiple of 8, straight to global memory, or adds to
// them. Neighbouring lanes first trade words, so that each row of a store fills a whole 32-byte sector.
template <bool Adds = false, class T, int Columns>
FOVEAL_INLINE void store_rows(const PackedFragment<T, Columns>& tile, T* first_row, i64 row_stride, int rows,
                              int columns = Columns) {
  const auto put = [](auto* at, auto words) FOVEAL_LAMBDA {
    if constexpr (Adds) {
      ptx::add_pairs<T>(at, words);
    } else {
      ptx::store(at, words);
    }
  };
  const bool odd = lane_index() % 2 != 0;
  FOVEAL_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int row = lane_row() + 8 * half;
    T* const row_start = first_row + row * row_stride;
    T* const traded = row_start + lane_column() + (odd ? 6 : 0);
    FOVEAL_UNROLL
    for (int block = 0; block < Columns / 16; ++block) {
      const u32 left = tile.at[4 * block + half];
      const u32 right = tile.at[4 * block + 2 + half];
      const u32 other = ptx::shuffle_xor(odd ? left : right, 1);
      const Words2 words{odd ? other : left, odd ? right : other};
      if (row < rows && 16 * block + (odd ? 8 : 0) < columns)
        put(reinterpret_cast<Words2*>(traded + 16 * block), words);
    }
    if (Columns % 16 != 0 && row < rows && columns >= Columns) {
      put(reinterpret_cast<u32*>(row_start + Columns - 8 + lane_column()), tile.at[Columns / 4 - 2 + half]);
    }
  }
}

// Adds the first `rows` rows and `columns` columns, times `factor`, to float32 sums (sm_90).
template <int Columns>
FOVEAL_INLINE void add_rows(const Fragment<Columns>& tile, float factor, float* first_row, i64 row_stride,
                            int rows, int columns = Columns) {
  float* const first = first_row + lane_row() * row_stride + lane_column();
  FOVEAL_UNROLL
  for (int e = 0; e < Columns / 2; e += 2) {
    float* const at = first + 8 * half_of(e) * row_stride + column_of(e);
    if (lane_row() + 8 * half_of(e) >= rows || lane_column() + column_of(e) >= columns) continue;
    ptx::add(reinterpret_cast<Floats2*>(at), {tile[e] * factor, tile[e + 1] * factor});
  }
}

}  // namespace foveal
