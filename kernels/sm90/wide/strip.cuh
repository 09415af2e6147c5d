// What the two kernels of a strip share: where its slots lie, and which of its tiles exist.
#pragma once

#include "sm90/wide/operands.cuh"
#include "sm90/wide/params.hpp"

namespace foveal::sm90 {

// One tile of queries or keys, and its sequence.
template <Variant V>
struct StripPlace {
  int batch, head;
  int tile;  // within the sequence
  Sequence sequence;
  int first_query_slot, first_key_slot;  // of the sequence

  // `unit` counts the strip's query heads.
  template <class Params>
  static FOVEAL_INLINE StripPlace of_queries(const Params& params, int unit, int slot) {
    const Problem& problem = params.common.problem;
    return locate(problem, params.strip.first_unit * problem.group.value + unit, problem.heads,
                  problem.bounds.cu_seqlens_q, problem.seq_q, slot);
  }
  // `unit` counts its key heads.
  template <class Params>
  static FOVEAL_INLINE StripPlace of_keys(const Params& params, int unit, int slot) {
    const Problem& problem = params.common.problem;
    return locate(problem, params.strip.first_unit + unit, problem.kv_heads, problem.bounds.cu_seqlens_kv,
                  problem.seq_kv, slot);
  }

  // The slots of queries whose sequences have keys in the strip.
  template <class Params>
  static FOVEAL_INLINE Range query_slots(const Params& params) {
    const Problem& problem = params.common.problem;
    const Strip& strip = params.strip;
    if (!(V.ragged && problem.packed())) return strip.query_slots;
    const int begin = of_keys(params, 0, strip.key_slots.begin).first_query_slot;
    const StripPlace last = of_keys(params, 0, strip.key_slots.end - 1);
    const int end = first_slot(last.sequence.q_first + last.sequence.q_rows, last.batch + 1);
    return {begin, lesser(end, begin + strip.query_span)};
  }

  struct Visibility {
    bool visible, needs_custom_mask;
  };
  // Of a tile of queries. Only visible tiles are in the workspace.
  template <bool MapsKeys = true>
  FOVEAL_INLINE Visibility against(const CommonParams& common, int key_slot) const {
    const int key_tile = key_slot - first_key_slot;
    if (key_tile < 0 || key_tile > sequence.kv_rows / kStripTile) return {};
    const Range seen = sequence.queries_of_any({key_tile * kStripTile, (key_tile + 1) * kStripTile});
    if (greater(seen.begin, tile * kStripTile) >= lesser(seen.end, (tile + 1) * kStripTile)) return {};
    if constexpr (!V.mapped) return {true, false};
    const int column = MapsKeys ? tile : key_tile;
    const TileBits bits = ptx::load(
        common.tile_map.row(batch_index<V>(common.problem, batch), head, MapsKeys ? key_slot : tile) +
        (column >> 5));
    return {(bits.visible >> (column & 31) & 1) != 0, (bits.partial >> (column & 31) & 1) != 0};
  }

 private:
  // As packed_tile numbers them.
  static FOVEAL_INLINE int first_slot(int first_row, int batch) { return first_row / kStripTile + batch + 1; }

  static FOVEAL_INLINE StripPlace locate(const Problem& problem, int unit, int heads, const View& boundaries,
                                         int total, int slot) {
    if (V.ragged && problem.packed()) {
      const PackedTile found = packed_tile(boundaries, problem.batch, total, kStripTile, slot);
      const Sequence sequence = sequence_of<V.lengths()>(problem, found.batch);
      return {found.batch,
              unit,
              found.tile,
              sequence,
              first_slot(sequence.q_first, found.batch),
              first_slot(sequence.kv_first, found.batch)};
    }
    return {unit / heads, unit % heads, slot, sequence_of<V.lengths()>(problem, unit / heads), 0, 0};
  }
};

// By the producer warp of a strip's first kernel: calls `take(unit, query_slot, key_slot, goes_on)` for the
// block's part of the band's tiles. `unit` counts query heads. `goes_on`: the next tile is the next in this
// row.
template <Variant V, bool InRuns = false, class Work, class Params, class Take>
FOVEAL_INLINE void take_tiles(WorkQueue<Work>& works, const Params& params, Take take) {
  const Strip& strip = params.strip;
  if (ptx::block_index() == 0) ptx::store(params.other_counter, 0);
  const Range query_slots = StripPlace<V>::query_slots(params);
  const int rows = greater(query_slots.end - query_slots.begin, 0);
  const int head_tiles = strip.band.start_of(rows);
  const int tiles = strip.units * params.common.problem.group.value * head_tiles;
  take_items(works, params.common.schedule, InRuns ? strip.runs : tiles, [&](int item) FOVEAL_LAMBDA {
    const auto first_tile = [&](int run) FOVEAL_LAMBDA {
      return InRuns ? run * (tiles / strip.runs) + lesser(run, tiles % strip.runs) : run;
    };
    for (int index = first_tile(item), end = first_tile(item + 1); index < end;) {
      // Each round of the search looks at 32 rows.
      const int number = index % head_tiles;
      int row = strip.band.is_whole ? number / strip.band.columns : 0;
      for (int step = rows; step > 1 && !strip.band.is_whole;) {
        step = ceil_div(step, 32);
        const bool is_past = strip.band.start_of(lesser(row + (lane_index() + 1) * step, rows)) > number;
        row += ptx::lowest_bit(ptx::ballot(is_past)) * step;
      }
      row = ptx::uniform(row);
      const Range columns = strip.band.of_row(row);
      const int unit = index / head_tiles;
      int column = columns.begin + number - strip.band.start_of(row);
      for (bool goes_on = true; goes_on; ++column) {
        goes_on = ++index < end && column + 1 < columns.end;
        take(unit, query_slots.begin + row, strip.key_slots.begin + column, goes_on);
      }
    }
  });
}

// Where an item of a strip's second kernel lies. Sections go from the last unit to the first: the last tiles
// are still in L2, and the section that ends the launch is a whole one.
struct StripSection {
  int first_unit, units;
  int index;  // within the section

  static FOVEAL_INLINE StripSection of(const Strip& strip, int unit_items, int index) {
    const int from_end = strip.units * unit_items - 1 - index;
    const int first = from_end / (strip.section_units * unit_items) * strip.section_units;
    const int units = lesser(strip.section_units, strip.units - first);
    return {first, units, (first + units) * unit_items - 1 - from_end};
  }
};

// The ring of that kernel. A stage holds a quarter for each consumer, and 64 rows of a slice of a tensor.
template <int Stages, int StageBytes>
struct QuarterRing {
  using Quarter = SharedTile<kGroupRows, kGroupRows>;
  template <int Columns>
  using Slice = SharedTile<kGroupRows, round_up(slice_width(Columns), kGroupRows)>;

  u32 base;
  Pipeline<Stages> stages;

  FOVEAL_INLINE Quarter quarter(int stage, int consumer) const {
    return Quarter{base + stage * StageBytes}[consumer];
  }
  template <int Columns>
  FOVEAL_INLINE Slice<Columns> slice(int stage) const {
    return {quarter(stage, 2).base};
  }

  // By the producer warp, in a stage for each half of the depth. `DepthDown`: the product sums along the
  // tile's rows. Only so many `Halves` of its columns are there.
  template <int Columns, bool DepthDown, int Halves = 2>
  FOVEAL_INLINE void load(const u8* tile, Corner from) {
    constexpr int kQuarters = DepthDown ? Halves : 2;
    FOVEAL_NO_UNROLL
    for (int half = 0; half < (DepthDown ? 2 : Halves); ++half, from.at.row += kGroupRows) {
      stages.load(kQuarters * kQuarterBytes + Slice<Columns>::kBytes,
                  [&](int stage, u32 barrier) FOVEAL_LAMBDA {
                    FOVEAL_UNROLL
                    for (int consumer = 0; consumer < kQuarters; ++consumer) {
                      const int number = DepthDown ? 2 * half + consumer : 2 * consumer + half;
                      ptx::load_bytes(quarter(stage, consumer).base, tile + number * kQuarterBytes,
                                      kQuarterBytes, barrier);
                    }
                    slice<Columns>(stage).load(from, barrier);
                  });
    }
  }
};

}  // namespace foveal::sm90
