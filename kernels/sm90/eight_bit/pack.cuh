// Makes the operands of the 8-bit forward kernel. A block has 128 rows of one head of Q, K or V.
//
// V is always transposed, since 8-bit products cannot do that. From 16 bits there is more to do:
// - K loses its mean, and V large ones, which would else use up the bits. The forward kernel puts them back.
// - Q and K are both turned by a Hadamard matrix. That keeps Q·K, and spreads an outlying channel over all.
// - Q becomes int8 with a unit for each row, and K with one for each tile. V becomes float8, likewise.
#pragma once

#include "cache/float8.hpp"
#include "core/access.cuh"
#include "core/element.cuh"
#include "core/fragment.cuh"
#include "core/key_mask.hpp"
#include "core/report.cuh"
#include "core/scales.hpp"
#include "ptx/float8.cuh"
#include "ptx/mma.cuh"
#include "sm90/eight_bit/params.hpp"

namespace foveal::sm90 {

// One head of one sequence of Q, K or V. Rows that nothing sees may hold anything, and are not read.
template <class T>
struct HeadRows {
  const T* first;
  i64 stride;
  Range valid;
  int columns;
  KeyMask mask = {};

  // `head` is a query head.
  static FOVEAL_INLINE HeadRows of_keys(const Problem& problem, const Sequence& sequence, int batch, int head,
                                        bool of_values) {
    const View& view = of_values ? problem.v : problem.k;
    const BatchIndex index = problem.batch_shape.split(real_batch(problem, batch));
    const int kv_head = problem.group.quotient(head);
    return {view.matrix<const T>(index, kv_head) + sequence.kv_first * view.row_stride, view.row_stride,
            sequence.keys, view.columns, KeyMask::of(problem, index, kv_head)};
  }

  FOVEAL_INLINE bool has(int row) const { return valid.contains(row) && !mask.hides(row); }
  // Eight words.
  FOVEAL_INLINE Words4 read(bool wanted, int row, int column) const {
    return wanted && column < columns
               ? ptx::load(reinterpret_cast<const Words4*>(first + row * stride + column))
               : Words4{};
  }
};

// Any vector would do for a mean, so a sample of the rows is enough. Half of a block takes K, and half V.
template <class T>
FOVEAL_INLINE void find_means(const PackParams& params) {
  constexpr int kSamples = 256;
  constexpr int kInFlight = 8;
  constexpr int kLanes = kEightBitTile / 8;
  constexpr int kRows = kPackThreads / 2 / kLanes;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const Problem& problem = params.problem;
  const int batch = ptx::block_index() / problem.kv_heads;
  const int head = ptx::block_index() % problem.kv_heads * problem.group.value;
  const bool of_values = ptx::thread_index() >= kPackThreads / 2;
  const int thread = ptx::thread_index() % (kPackThreads / 2);
  const auto rows = HeadRows<T>::of_keys(problem, sequence_of(problem, batch), batch, head, of_values);
  const int length = greater(rows.valid.end - rows.valid.begin, 0);
  float sums[8] = {};
  float squares[8] = {};
  float count = 0;
  for (int first = thread / kLanes; first < kSamples; first += kInFlight * kRows) {
    Words4 words[kInFlight];
    FOVEAL_UNROLL
    for (int n = 0; n < kInFlight; ++n) {
      // Steps of the golden ratio fall in with no period of the input.
      const u32 phase = (first + n * kRows + 1) * 0x9E3779B9U;
      const int row = rows.valid.begin + static_cast<int>(u64{phase} * length >> 32);
      const bool wanted = rows.has(row);
      count += wanted ? 1 : 0;
      words[n] = rows.read(wanted, row, thread % kLanes * 8);
    }
    FOVEAL_UNROLL
    for (const Words4& run : words) {
      const RowRun<T> values(run);
      FOVEAL_UNROLL
      for (int n = 0; n < 8; ++n) {
        sums[n] += values.at[n];
        squares[n] = ptx::fma(values.at[n], values.at[n], squares[n]);
      }
    }
  }
  const auto cell = [&](int row, int column) {
    return ptx::shared_base() + 16 * ((int{of_values} * kRows + row) * kEightBitTile + column);
  };
  FOVEAL_UNROLL
  for (int n = 0; n < 8; ++n)
    ptx::store_shared(cell(thread / kLanes, thread % kLanes * 8 + n), Floats4{sums[n], count, squares[n], 0});
  ptx::sync_block();
  Floats4 total{};
  FOVEAL_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const auto part = ptx::load_shared<Floats4>(cell(row, thread));
    total = {total.x + part.x, total.y + part.y, total.z + part.z, 0};
  }
  const float mean = total.x / total.y;
  // Float8 rounds a value by its own size, and the heaviest keys often have values near zero. So a channel of
  // V loses its mean only if that is over four times its spread.
  const bool helps = ptx::abs(mean) < ptx::infinity() && (!of_values || 17 * mean * total.x > 16 * total.z);
  ptx::store(params.operands.mean(problem, batch, head, of_values) + thread, helps ? mean : 0.0F);
}

// As bits, so that a NaN is the largest.
FOVEAL_INLINE u32 size_bits(float value) { return ptx::as_bits(value) & 0x7FFFFFFFU; }

FOVEAL_INLINE u32 largest_in_lanes(u32 size, int lanes) {
  FOVEAL_UNROLL
  for (int step = 1; step < lanes; step *= 2) size = greater(size, ptx::shuffle_xor(size, step));
  return size;
}

FOVEAL_INLINE u32 largest_in_block(u32 size) {
  size = largest_in_lanes(size, 32);
  if (lane_index() == 0) ptx::store_shared(ptx::shared_base() + 4 * (ptx::thread_index() / 32), size);
  ptx::sync_block();
  return largest_in_lanes(
      ptx::load_shared<u32>(ptx::shared_base() + 4 * (lane_index() % (kPackThreads / 32))),
      kPackThreads / 32);
}

// What 1 stands for, if the largest size is to become `most`. It is NaN unless that size is finite.
FOVEAL_INLINE float unit_for(u32 size, float most) {
  return size < 0x7F800000U ? ptx::max(ptx::as_float(size) / most, 0x1p-120F) : ptx::as_float(kNanBits);
}

// A block's tile.
struct PackTile {
  int batch, head, tile;  // `head` is a query head
  Sequence sequence;

  FOVEAL_INLINE PackTile(const Problem& problem, int number, int tiles, bool of_keys) {
    // Heads come first, since they mostly lie side by side.
    const int heads = of_keys ? problem.kv_heads : problem.heads;
    head = number % heads * (of_keys ? problem.group.value : 1);
    tile = number / heads % tiles;
    batch = number / heads / tiles;
    if (problem.packed()) {
      const PackedTile found = packed_tile(problem, of_keys, kEightBitTile, tile);
      batch = found.batch;
      tile = found.tile;
    }
    sequence = sequence_of(problem, batch);
  }
};

// A warp's 16 rows of Q or K, as eight left operands of mma.sync. A lane reads runs of eight columns, which
// puts the columns in another order, but in the same one for Q and K.
template <class T>
using RawRows = PackedFragment<T, kEightBitTile>;

FOVEAL_INLINE int run_column(int run) { return 32 * run + 4 * lane_column(); }

template <class T>
FOVEAL_INLINE void set_run(RawRows<T>& rows, int half, int run, Words4 words) {
  u32* const first = rows.at + 8 * run + half;
  first[0] = words.x;
  first[2] = words.y;
  first[4] = words.z;
  first[6] = words.w;
}

// Adds each 16 columns, times a Hadamard matrix of that size and `sign`.
template <class T>
FOVEAL_INLINE void add_turned(Fragment<kEightBitTile>& sums, const RawRows<T>& rows, float sign) {
  const float even = ptx::count_bits(lane_column() & lane_row()) % 2 == 0 ? sign : -sign;
  const u32 word = ptx::pack<T>(even, lane_row() % 2 == 0 ? even : -even);
  const u32 columns[2][2] = {{word, word}, {word, word ^ 0x80008000U}};
  FOVEAL_UNROLL
  for (int n = 0; n < kEightBitTile / 8; ++n)
    ptx::mma<T>(sums.at + 4 * n, rows.at + n / 2 * 4, columns[n % 2]);
}

// Extends that to a Hadamard matrix of all the columns.
FOVEAL_INLINE void turn_blocks(Fragment<kEightBitTile>& x) {
  FOVEAL_UNROLL
  for (int step = 8; step < x.kSize; step *= 2) {
    FOVEAL_UNROLL
    for (int e = 0; e < x.kSize; ++e) {
      if ((e & step) != 0) continue;
      const float low = x[e];
      x[e] = low + x[e + step];
      x[e + step] = low - x[e + step];
    }
  }
}

// In this lane. The turn has spread any NaN over the whole row.
FOVEAL_INLINE u32 largest_in_row(const Fragment<kEightBitTile>& x, int half) {
  float size = x[2 * half];
  FOVEAL_UNROLL
  for (int e = 0; e < x.kSize; ++e) {
    if (half_of(e) == half) size = ptx::max(ptx::abs(size), ptx::abs(x[e]));
  }
  return size_bits(size);
}

FOVEAL_INLINE void write_int8(u16* row, const Fragment<kEightBitTile>& x, int half, float unit) {
  const float factor = ptx::reciprocal(unit);
  // Adding 1.5 * 2^23 rounds, and leaves the integer in the lowest byte.
  const auto pair = [&](int e) FOVEAL_LAMBDA {
    return ptx::permute_bytes(ptx::as_bits(ptx::fma(x[e], factor, 0x1.8p23F)),
                              ptx::as_bits(ptx::fma(x[e + 1], factor, 0x1.8p23F)), 0x40);
  };
  const auto word = [&](int e) FOVEAL_LAMBDA { return ptx::permute_bytes(pair(e), pair(e + 4), 0x5410); };
  FOVEAL_UNROLL
  for (int run = 0; run < 2; ++run) {
    const int e = 32 * run + 2 * half;
    ptx::store(reinterpret_cast<Words4*>(row + run_column(run)),
               {word(e), word(e + 8), word(e + 16), word(e + 24)});
  }
}

template <class T, bool OfKeys>
FOVEAL_INLINE void pack_int8(const PackParams& params, int number) {
  const Problem& problem = params.problem;
  const EightBitOperands& operands = params.operands;
  const PackTile at(problem, number, OfKeys ? operands.tiles : params.query_tiles, OfKeys);
  const Sequence& sequence = at.sequence;
  const BatchIndex index = problem.batch_shape.split(real_batch(problem, at.batch));
  const HeadRows<T> rows =
      OfKeys
          ? HeadRows<T>::of_keys(problem, sequence, at.batch, at.head, false)
          : HeadRows<T>{problem.q.matrix<const T>(index, at.head) + sequence.q_first * problem.q.row_stride,
                        problem.q.row_stride,
                        {0, sequence.q_len},
                        problem.q.columns};
  const int first = at.tile * kEightBitTile + ptx::thread_index() / 32 * 16 + lane_row();
  const bool wanted[2] = {rows.has(first), rows.has(first + 8)};
  const float* const means = operands.mean(problem, at.batch, at.head, false);
  RawRows<T> raw;
  RawRows<T> mean;  // in each of K's rows that is wanted
  FOVEAL_UNROLL
  for (int run = 0; run < 4; ++run) {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half)
      set_run(raw, half, run, rows.read(wanted[half], first + 8 * half, run_column(run)));
  }
  FOVEAL_UNROLL
  for (int run = 0; run < 4; ++run) {
    const Floats4 low = ptx::load(reinterpret_cast<const Floats4*>(means + run_column(run)));
    const Floats4 high = ptx::load(reinterpret_cast<const Floats4*>(means + run_column(run) + 4));
    const Words4 words{ptx::pack<T>(low.x, low.y), ptx::pack<T>(low.z, low.w), ptx::pack<T>(high.x, high.y),
                       ptx::pack<T>(high.z, high.w)};
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) set_run(mean, half, run, !OfKeys || wanted[half] ? words : Words4{});
  }

  Fragment<kEightBitTile> turned;
  turned.clear();
  float shifts[4] = {};
  if constexpr (OfKeys) {
    add_turned(turned, mean, -1);
  } else {
    FOVEAL_UNROLL
    for (int w = 0; w < raw.kSize; w += 4) {
      const u32 column[2] = {mean.at[w], mean.at[w + 2]};
      ptx::mma<T>(shifts, raw.at + w, column);
    }
  }
  add_turned(turned, raw, 1);
  turn_blocks(turned);

  const u32 sizes[2] = {largest_in_row(turned, 0), largest_in_row(turned, 1)};
  const float tile_unit = OfKeys ? unit_for(largest_in_block(greater(sizes[0], sizes[1])), 127) : 0;
  if (OfKeys && ptx::thread_index() == 0)
    ptx::store(&operands.tile_units[operands.first_tile(problem, sequence, at.batch, at.head) + at.tile].x,
               tile_unit);
  const View& to = OfKeys ? params.k : params.q;
  u16* const corner = to.matrix<u16>(index, OfKeys ? problem.group.quotient(at.head) : at.head) +
                      (OfKeys ? sequence.kv_first : sequence.q_first) * to.row_stride;
  FOVEAL_UNROLL
  for (int half = 0; half < 2; ++half) {
    const float unit = OfKeys ? tile_unit : unit_for(largest_in_lanes(sizes[half], 4), 127);
    const int row = first + 8 * half;
    if (row >= (OfKeys ? sequence.kv_rows : sequence.q_rows)) continue;
    write_int8(corner + row * to.row_stride, turned, half, unit);
    // Turning both makes a product as many times as large as there are columns.
    if (!OfKeys && lane_column() == 0)
      ptx::store(operands.first_query(problem, sequence, at.batch, at.head) + row,
                 {unit / kEightBitTile, shifts[2 * half]});
  }
}

// A warp has 16 channels, and a lane the four keys that one word of P holds.
template <class T, bool Quantizes>
FOVEAL_INLINE void pack_values(const PackParams& params, int number) {
  const Problem& problem = params.problem;
  const EightBitOperands& operands = params.operands;
  const PackTile at(problem, number, operands.tiles, true);
  const auto rows = HeadRows<T>::of_keys(problem, at.sequence, at.batch, at.head, true);
  const int channel = ptx::thread_index() / 32 * 16;
  const int first = at.tile * kEightBitTile + lane_index() / 4 * 16 + lane_column();
  Words4 words[4][2];
  bool wanted[4];
  FOVEAL_UNROLL
  for (int n = 0; n < 4; ++n) {
    const int key = first + n % 2 + n / 2 * 8;
    wanted[n] = rows.has(key);
    words[n][0] = rows.read(wanted[n], key, Quantizes ? channel : channel / 2);
    if constexpr (Quantizes) words[n][1] = rows.read(wanted[n], key, channel + 8);
  }
  const i64 tile = operands.first_tile(problem, at.sequence, at.batch, at.head) + at.tile;
  u32* const image = reinterpret_cast<u32*>(operands.values + tile * kValueTileBytes);
  const auto write = [&](int row, u32 word)
                         FOVEAL_LAMBDA { ptx::store(image + 32 * row + (lane_index() ^ row % 8 * 4), word); };
  write(ptx::thread_index() / 32, 0x38383838U);  // ones

  if constexpr (Quantizes) {
    const float* const mean = operands.mean(problem, at.batch, at.head, true) + channel;
    float values[16][4];
    u32 size = 0;
    FOVEAL_UNROLL
    for (int c = 0; c < 16; ++c) {
      const float centre = ptx::load(mean + c);
      FOVEAL_UNROLL
      for (int n = 0; n < 4; ++n) {
        values[c][n] = wanted[n] ? RowRun<T>(words[n][c / 8]).at[c % 8] - centre : 0;
        size = greater(size, size_bits(values[c][n]));
      }
    }
    const float unit = unit_for(largest_in_block(size), kLargestE4m3);
    const float factor = ptx::reciprocal(unit);
    FOVEAL_UNROLL
    for (int c = 0; c < 16; ++c) {
      const float(&x)[4] = values[c];
      write(kOnesRows + channel + c,
            ptx::pack_e4m3({x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor}));
    }
    if (ptx::thread_index() == 0) ptx::store(&operands.tile_units[tile].y, unit);
  } else {
    u32 bytes[4][4];
    FOVEAL_UNROLL
    for (int n = 0; n < 4; ++n) spread(bytes[n], words[n][0]);
    FOVEAL_UNROLL
    for (int c = 0; c < 16; ++c) {
      const auto pair = [&](int n) FOVEAL_LAMBDA {
        return ptx::permute_bytes(bytes[n][c / 4], bytes[n + 1][c / 4], 0x40 + c % 4 * 0x11);
      };
      write(kOnesRows + channel + c, ptx::permute_bytes(pair(0), pair(2), 0x5410));
    }
  }
}

// A thread has one head of one sequence. One with nothing to attend to may have any scales.
FOVEAL_INLINE void find_head_scales(const PackParams& params, int number) {
  const Problem& problem = params.problem;
  const int batch = number / problem.heads;
  const int head = number % problem.heads;
  Fault fault;
  if (batch < problem.batch) {
    const auto read = [&](const StoredScale& scale, Scaled tensor) {
      const int own = tensor == Scaled::kQueries ? head : problem.group.quotient(head);
      return checked_scale<Access<float>>(fault, scale, tensor, problem, batch, own);
    };
    const Sequence sequence = sequence_of(problem, batch);
    Floats2 scales{1, 1};
    if (sequence.q_len > 0 && !sequence.keys.empty()) {
      scales.x = read(params.q_scale, Scaled::kQueries);
      scales.x *= read(params.k_scale, Scaled::kKeys);
      scales.y = read(params.v_scale, Scaled::kValues);
    }
    if (fault) scales.x = scales.y = ptx::as_float(kNanBits);
    ptx::store(params.operands.head_scales + number, scales);
  }
  report_from_warp(problem.faults, fault);
}

// Blocks take V, then K, then Q.
template <class T, bool Quantizes>
FOVEAL_INLINE void pack_operands(const PackParams& params) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const int block = ptx::block_index();
  if (block == 0 && ptx::thread_index() == 0) ptx::store(params.counter, 0);
  if (block < params.key_blocks) {
    pack_values<T, Quantizes>(params, block);
  } else if constexpr (!Quantizes) {
    find_head_scales(params, (block - params.key_blocks) * kPackThreads + ptx::thread_index());
  } else if (block < 2 * params.key_blocks) {
    pack_int8<T, true>(params, block - params.key_blocks);
  } else {
    pack_int8<T, false>(params, block - 2 * params.key_blocks);
  }
}

}  // namespace foveal::sm90
