// A warp's two products, by mma.sync. Float8 is widened to float16 in registers. Its lanes then hold other
// columns than the tensor cores expect, which the queries and the output make up for: see `pair_column`.
//
// The slices of a wide head take runs of two chunks in turn, of K and of V. They add up their scores in
// shared memory, so each has the same weights.
#pragma once

#include "cache/float8.hpp"
#include "decode/tiles.cuh"
#include "ptx/float8.cuh"

namespace foveal::decode {

template <Config C, class Operand>
struct Products {
  static constexpr int kRun = 32 / C.element_bytes();  // columns
  static constexpr int kDepth = ceil_div(C.dim, kRun* C.slices) * kRun;
  static constexpr int kWidth = ceil_div(C.dim_v, kRun* C.slices) * kRun;
  // What widened elements must be multiplied by.
  static constexpr float kUnit = C.stored == kFloat8Shifted ? 256 : 1;

  using Queries = PackedFragment<Operand, kDepth>;
  using Weights = PackedFragment<Operand, C.keys>;

  template <class Element>
  struct Rows {
    Element* starts[2];

    template <class Pair>
    FOVEAL_INLINE void put(int half, int column, Pair pair) const {
      ptx::store(reinterpret_cast<Pair*>(starts[half] + column), pair);
    }
    FOVEAL_INLINE void send() const {}
  };

  // Of every 16 columns of q or of the output, a lane has two pairs.
  static FOVEAL_INLINE int pair_column(int pair) {
    const int sixteens = pair / 2 * 16;
    return (sixteens / kRun * C.slices + own_slice<C>()) * kRun + sixteens % kRun +
           (C.float8() ? 2 * lane_column() + pair % 2 * 2 : lane_column() + pair % 2 * 8);
  }
  static FOVEAL_INLINE bool has_column(int column) {
    return C.dim_v == kWidth * C.slices || column < C.dim_v;
  }
  static FOVEAL_INLINE Floats2 output_pair(const Fragment<kWidth>& out, int half, int pair) {
    const int e = pair / 2 * 8 + 2 * half + pair % 2 * (C.float8() ? 1 : 4);
    return {out[e], out[e + (C.float8() ? 4 : 1)]};
  }

  static FOVEAL_INLINE void scores(Fragment<C.keys>& s, const Queries& q, u32 stage) {
    const int row = lane_index() % 8 + lane_index() / 16 * 8;
    s.clear();
    FOVEAL_UNROLL
    for (int chunk = 0; chunk < kDepth / kRun * 2; chunk += 2) {
      if (lies_past(chunk, C.dim)) continue;
      const u32 first =
          stage + tile_offset<C.k_row()>(row, 2 * own_slice<C>() + lane_index() / 8 % 2, chunk * C.slices);
      FOVEAL_UNROLL
      for (int key = 0; key < C.keys; key += 16) {
        const Words4 k = ptx::load_matrices<false>(first + key * C.k_row().pitch());
        float* const to = s.at + key / 2;
        if constexpr (C.float8()) {
          multiply(to, q.at + 4 * chunk, widen<false>(k.x));
          multiply(to + 4, q.at + 4 * chunk, widen<false>(k.z));
          multiply(to, q.at + 4 * chunk + 4, widen<false>(k.y));
          multiply(to + 4, q.at + 4 * chunk + 4, widen<false>(k.w));
        } else {
          multiply(to, q.at + 2 * chunk, {k.x, k.y});
          multiply(to + 4, q.at + 2 * chunk, {k.z, k.w});
        }
      }
    }
  }

  static FOVEAL_INLINE void add_slices(Fragment<C.keys>& s) {
    const auto place = [](int slice, int e) FOVEAL_LAMBDA {
      return ptx::shared_base() + C.ring_bytes() + 4 * C.keys * (slice * C.rows() + own_rows<C>()) + 128 * e +
             16 * lane_index();
    };
    FOVEAL_UNROLL
    for (int e = 0; e < s.kSize; e += 4)
      ptx::store_shared(place(own_slice<C>(), e), Floats4{s[e], s[e + 1], s[e + 2], s[e + 3]});
    ptx::sync_block();
    s.clear();
    FOVEAL_UNROLL
    for (int slice = 0; slice < C.slices; ++slice) {
      FOVEAL_UNROLL
      for (int e = 0; e < s.kSize; e += 4) {
        const Floats4 part = ptx::load_shared<Floats4>(place(slice, e));
        s[e] += part.x;
        s[e + 1] += part.y;
        s[e + 2] += part.z;
        s[e + 3] += part.w;
      }
    }
  }

  static FOVEAL_INLINE void add_values(Fragment<kWidth>& out, const Weights& p, u32 stage) {
    const u32 tile = stage + C.v_offset();
    FOVEAL_UNROLL
    for (int key = 0; key < C.keys; key += 16) {
      const u32* const weights = p.at + key / 4;
      FOVEAL_UNROLL
      for (int chunk = 0; chunk < kWidth / kRun * 2; chunk += 2) {
        if (lies_past(chunk, C.dim_v)) continue;
        const Words4 v = ptx::load_matrices<true>(
            tile +
            tile_offset<C.v_row()>(lane_index() % 16, 2 * own_slice<C>() + lane_index() / 16,
                                   chunk * C.slices) +
            key * C.v_row().pitch());
        if constexpr (C.float8()) {
          add_even_and_odd(out.at + 8 * chunk, weights, v.x, v.y);
          add_even_and_odd(out.at + 8 * chunk + 8, weights, v.z, v.w);
        } else {
          multiply(out.at + 4 * chunk, weights, {v.x, v.y});
          multiply(out.at + 4 * chunk + 4, weights, {v.z, v.w});
        }
      }
    }
  }

 private:
  // Whether the warp's run that starts at its `chunk` is past the row's end.
  static FOVEAL_INLINE bool lies_past(int chunk, int columns) {
    const int first = chunk / 2 * C.slices * kRun;
    return first + (C.slices - 1) * kRun >= columns && ptx::any(first + own_slice<C>() * kRun >= columns);
  }

  static FOVEAL_INLINE void multiply(float* sums, const u32* left, Words2 right) {
    const u32 words[2] = {right.x, right.y};
    ptx::mma<Operand>(sums, left, words);
  }

  // Bytes (0, 1) and (2, 3) as pairs of float16; or, if Crossed, (0, 2) and (1, 3).
  template <bool Crossed>
  static FOVEAL_INLINE Words2 widen(u32 bytes) {
    if constexpr (C.stored == kFloat8) {
      return ptx::widen_e4m3(Crossed ? ptx::permute_bytes(bytes, 0, 0x3120) : bytes);
    } else {
      const u32 crossed = Crossed ? bytes : ptx::permute_bytes(bytes, 0, 0x3120);
      return {shift_to_f16(crossed << 8), shift_to_f16(crossed)};
    }
  }

  // Each word holds two columns of two keys.
  static FOVEAL_INLINE void add_even_and_odd(float* sums, const u32* weights, u32 early, u32 late) {
    const Words2 first = widen<true>(early);
    const Words2 second = widen<true>(late);
    multiply(sums, weights, {first.x, second.x});
    multiply(sums + 4, weights, {first.y, second.y});
  }
};

}  // namespace foveal::decode
