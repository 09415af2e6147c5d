// The second kernel of a forward strip: O = P·V, and the LSE.
//
// Blocks are persistent. An item is a tile of queries by one slice of the output's columns, and each of two
// consumer warpgroups keeps 64 of its rows in registers. Each tile's weights have a reference of their own.
// To spare them a second rounding, it is the sums that are rescaled, to that reference.
#pragma once

#include "formula/softmax.cuh"
#include "sm90/wide/strip.cuh"

namespace foveal::sm90 {

template <StripValuesConfig C, Variant V>
struct StripValuesBlock : BlockFrame<ForwardStripParams, 3> {
  static constexpr StripValuesLayout kLayout{C};
  static constexpr bool kAudits = V.ragged;

  struct alignas(16) Work {
    bool live, faulty;
    int first_query, first_column;
    int batch, head;
    Range keys;
    Walk<V.mapped> walk;
  };

  WorkQueue<Work> works{base + kLayout.control};
  Pipeline<kMaxStages> sums{base + kLayout.control, 1};
  QuarterRing<C.stages, kLayout.stage_bytes> operands{base, {base + kLayout.control, 2}};

  FOVEAL_INLINE void initialise() const {
    works.initialise(1, 4 * C.warpgroups.consumers);
    sums.initialise(1, 4 * C.warpgroups.consumers);
    operands.stages.initialise(1, 4 * C.warpgroups.consumers);
  }

  FOVEAL_INLINE u32 tile_sums(int stage) const { return base + kLayout.sums + stage * kTileSumsBytes; }

  // The last queries come first, as they see the most keys. Slices of one tile run side by side, and share
  // L2.
  FOVEAL_INLINE void produce(int warp) {
    if (warp != 0) return;
    constexpr int kSlices = slices_of(C.dim_v);
    const Strip& strip = params.strip;
    if (ptx::block_index() == 0) ptx::store(params.other_counter, 0);
    const int group = problem.group.value;
    const int unit_items = group * (strip.query_slots.end - strip.query_slots.begin) * kSlices;
    take_items(works, common.schedule, strip.units * unit_items, [&](int place) FOVEAL_LAMBDA {
      const auto [first_unit, units, index] = StripSection::of(strip, unit_items, place);
      const int row = index / kSlices;
      produce_item(first_unit * group + row % (units * group),
                   strip.query_slots.end - 1 - row / (units * group), index % kSlices * slice_width(C.dim_v));
    });
  }

 private:
  FOVEAL_INLINE void produce_item(int unit, int query_slot, int column) {
    const auto place = StripPlace<V>::of_queries(params, unit, query_slot);
    const Sequence& sequence = place.sequence;
    const BatchIndex batch = batch_index<V>(problem, place.batch);
    const int query = query_slot * kStripTile;
    auto walk = Walk<V.mapped>::over(sequence.keys_of_any({query, query + kStripTile}), kStripTile,
                                     common.tile_map.row(batch, place.head, query_slot));
    const bool faulty = V.ragged && fault_of<V.lengths()>(problem, place.batch, sequence);
    works.publish({true, faulty, query, column, place.batch, place.head, sequence.keys, walk});
    const i64 first = params.strip.tile(unit, query_slot, 0);
    for (; !walk.done(); walk.next()) {
      const i64 tile = first + walk.tile;
      sums.load(kTileSumsBytes, [&](int stage, u32 barrier) FOVEAL_LAMBDA {
        ptx::load_bytes(tile_sums(stage), params.sums + tile * kTileSumsBytes, kTileSumsBytes, barrier);
      });
      operands.template load<C.dim_v, false>(
          params.strip.weights + tile * kStripTileBytes,
          corner(common, kV, batch, problem.group.quotient(place.head), walk.tile * kStripTile, column));
    }
  }
};

template <StripValuesConfig C, Variant V>
class StripValuesConsumer : StripValuesBlock<C, V> {
  using Block = StripValuesBlock<C, V>;
  using Work = typename Block::Work;
  using T = ElementOf<V.element>;
  using Block::common, Block::problem, Block::sums, Block::works;
  static constexpr int kWidth = slice_width(C.dim_v);
  // How far the sums' reference may lie below the row's maximum, lest they overflow. Weights of a tile that
  // lies still lower are scaled themselves, and are too small for their rounding to matter.
  static constexpr float kDeepest = V.exact_scores ? 15 * kLn2 : 15;
  static_assert(C.warpgroups.consumers == 2);

 public:
  FOVEAL_INLINE StripValuesConsumer(const Block& block, int warp)
      : Block(block), warp_(warp), consumer_(warp / 4), reader_(block.operands.stages) {}

  FOVEAL_INLINE void run() {
    works.for_each([&](const Work& work) FOVEAL_LAMBDA {
      softmax_.reset();
      softmax_.spoil_if(V.ragged && work.faulty);
      reference_[0] = reference_[1] = -ptx::infinity();
      out_.clear();
      const Range keys = uniform(work.keys);
      for (auto walk = work.walk.uniform(); !walk.done(); walk.next())
        add_tile(walk.tile * kStripTile, keys, walk.needs_custom_mask());
      write_output();
    });
  }

 private:
  // What turns weights against one reference into weights against another.
  static FOVEAL_INLINE float ratio(float from, float to) {
    return from == to ? 1.0F : ptx::exp2(V.exact_scores ? (from - to) * kLog2E : from - to);
  }

  // Takes in the next tile's sums, and finds the factors of the output so far and of the tile's weights.
  FOVEAL_INLINE void follow_tile(float (&carry)[2], float (&shrink)[2]) {
    sums.wait_full();
    const auto tile = ptx::load_shared<TileSums>(this->tile_sums(sums.stage()) +
                                                 (8 * warp_ + lane_row()) * sizeof(TileSums));
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float largest = tile.largest[half];
      if constexpr (V.max_scores) softmax_.largest[half] = ptx::max(softmax_.largest[half], largest);
      const float own = V.exact_scores ? largest : ptx::multiply(largest, common.factors.scale_log2);
      const float top = ptx::max(softmax_.reference[half], own);
      // Each of a row's four lanes holds a quarter of its sum.
      softmax_.sum[half] =
          softmax_.sum[half] * ratio(softmax_.reference[half], top) + tile.sum[half] / 4 * ratio(own, top);
      softmax_.reference[half] = top;
      const float reference = ptx::max(own, top - kDeepest);
      carry[half] = ratio(reference_[half], reference);
      shrink[half] = own == -ptx::infinity() ? 1.0F : ratio(own, reference);
      reference_[half] = reference;
    }
  }

  FOVEAL_INLINE void add_tile(int key, Range keys, bool masked) {
    float carry[2];
    float shrink[2];
    follow_tile(carry, shrink);
    out_.scale_rows(carry[0], carry[1]);
    pin(out_);
    sums.release_after_loads();
    const bool shrinks = ptx::any(shrink[0] != 1 || shrink[1] != 1);
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int stage = reader_.wait_full();
      const auto weights = this->operands.quarter(stage, consumer_);
      const auto values = this->operands.template slice<C.dim_v>(stage);
      if constexpr (V.ragged) values.zero_outside(keys, key + half * kGroupRows, consumer_);
      if (V.masks_keys() && masked) {
        const Work work = works.read();
        values.zero_hidden(key_mask<V>(problem, work.batch, work.head), key + half * kGroupRows, consumer_);
      }
      if (shrinks) scale_weights(weights, shrink);
      sync_consumer(consumer_);
      start_product<T, kGroupRows>(out_, weights.depth_across(), values.depth_down(), true);
      reader_.product_started();
    }
    reader_.finish(out_);
  }

  FOVEAL_INLINE void scale_weights(SharedTile<kGroupRows, kGroupRows> tile, const float (&factors)[2]) const {
    PackedFragment<T, kGroupRows> weights;
    tile.read<false>(warp_ % 4 * 16, weights);
    FOVEAL_UNROLL
    for (int w = 0; w < weights.kSize; ++w) {
      const Floats2 pair = ptx::unpack<T>(weights.at[w]);
      weights.at[w] = ptx::pack<T>(pair.x * factors[w % 2], pair.y * factors[w % 2]);
    }
    tile.write<false>(warp_ % 4 * 16, weights);
    ptx::fence_async_shared();
  }

  FOVEAL_INLINE void write_output() {
    const Work work = works.read();
    const BatchIndex batch = batch_index<V>(problem, work.batch);
    const int query = work.first_query + 16 * warp_;
    const int rows = problem.seq_q - query;
    const RowResults results = finish_rows<V>(softmax_, problem, common.factors, batch, work.head);
    results.write_statistics<V.max_scores>(problem, batch, work.head, query,
                                           work.first_column == 0 ? rows : 0);
    PackedFragment<T, kWidth> rounded;
    rounded.pack(out_, results.upper.factor * ratio(reference_[0], softmax_.reference[0]),
                 results.lower.factor * ratio(reference_[1], softmax_.reference[1]));
    const View& out = problem.out;
    store_rows(rounded, out.matrix<T>(batch, work.head) + query * out.row_stride + work.first_column,
               out.row_stride, rows, C.dim_v - work.first_column);
  }

  const int warp_, consumer_;  // counted among the consumers
  OperandReader<C.stages> reader_;
  SoftmaxOf<V> softmax_;  // against the row's maximum
  float reference_[2];    // of `out_`
  Fragment<kWidth> out_;
};

template <StripValuesConfig C, Variant V, class Functions>
FOVEAL_INLINE void forward_values(const ForwardStripParams& params) {
  run_block<C.warpgroups, V, StripValuesBlock<C, V>, StripValuesConsumer<C, V>>(params);
}

}  // namespace foveal::sm90
