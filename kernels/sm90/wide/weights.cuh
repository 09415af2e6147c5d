// The first kernel of a forward strip: P, into the workspace. Blocks are persistent, and take a tile at a
// time.
//
// One producer warp streams Q and K in slabs of 64 columns, and each of two consumer warpgroups owns 64
// queries. A row's weights are taken against its largest score in that tile, so no tile waits for another.
#pragma once

#include "formula/softmax.cuh"
#include "sm90/wide/strip.cuh"

namespace foveal::sm90 {

template <StripWeightsConfig C, Variant V>
struct StripWeightsBlock : BlockFrame<ForwardStripParams, 2> {
  static constexpr StripWeightsLayout kLayout{C};

  struct alignas(16) Work {
    int first_query, first_key;
    int batch, head;
    bool live, needs_custom_mask;
    i64 tile;  // in the workspace
    Words2 stream;
    Sequence sequence;
  };

  const SharedTile<16, kStripTile> out_tiles{base + kLayout.out};  // one for each warp
  WorkQueue<Work> works{base + kLayout.control};
  SlabRing<C.stages> operands{{base}, {base + kLayout.control, 1}};  // queries, then keys

  FOVEAL_INLINE void initialise() const {
    works.initialise(1, 4 * C.warpgroups.consumers);
    operands.stages.initialise(1, 4 * C.warpgroups.consumers);
  }

  FOVEAL_INLINE void produce(int warp) {
    if (warp != 0) return;
    take_tiles<V>(works, params, [&](int unit, int query_slot, int key_slot, bool /*goes_on*/) FOVEAL_LAMBDA {
      const auto place = StripPlace<V>::of_queries(params, unit, query_slot);
      const auto [visible, needs_custom_mask] = place.template against<false>(common, key_slot);
      if (!visible) return;
      const int query = query_slot * kStripTile;
      const int key = key_slot * kStripTile;
      const Words2 stream = V.dropout ? stream_of(problem, place.batch, place.head) : Words2{};
      works.publish({query, key, place.batch, place.head, true, needs_custom_mask,
                     params.strip.tile(unit, query_slot, key_slot), stream, place.sequence});
      const BatchIndex batch = batch_index<V>(problem, place.batch);
      operands.template load<C.dim>(corner(common, kQ, batch, place.head, query),
                                    corner(common, kK, batch, problem.group.quotient(place.head), key));
    });
  }
};

template <StripWeightsConfig C, Variant V, class Functions>
class StripWeightsConsumer : StripWeightsBlock<C, V> {
  using Block = StripWeightsBlock<C, V>;
  using Work = typename Block::Work;
  using T = ElementOf<V.element>;
  using Block::common, Block::params, Block::problem, Block::works;
  static_assert(!V.streams_bias() && C.warpgroups.consumers == 2);

 public:
  FOVEAL_INLINE StripWeightsConsumer(const Block& block, int warp)
      : Block(block), warp_(warp), consumer_(warp / 4), reader_(block.operands.stages) {}

  FOVEAL_INLINE void run() {
    works.for_each([&](const Work& /*work*/) FOVEAL_LAMBDA {
      Fragment<kStripTile> scores;
      define(scores);
      // Rows outside the lengths need no zeros, since their scores are masked.
      this->operands.template multiply<Variant{.element = V.element}, C.dim>(scores, reader_, consumer_, {},
                                                                             {});
      reader_.finish(scores);
      weigh(scores);
    });
    ptx::wait_stores_read<0>();
  }

 private:
  FOVEAL_INLINE void weigh(Fragment<kStripTile>& scores) const {
    const Work work = works.read();
    const int query = work.first_query + 16 * warp_;
    const int key = work.first_key;
    const ScoreHooks<V, Functions, kStripTile, false> hooks(common, work.sequence, work.batch, work.head,
                                                            query, key);
    hooks.apply(scores);
    if (V.mapped && ptx::any(work.needs_custom_mask)) hooks.mask_custom(scores);
    if (ptx::any(!work.sequence.sees_all({query, query + 16}, {key, key + kStripTile})))
      hooks.mask_bounds(scores);

    OnlineSoftmax<V.exact_scores, true> softmax;
    softmax.reset();
    float carry[2];
    softmax.update(scores, common.factors.scale_log2, carry);
    const TileSums sums{{softmax.largest[0], softmax.largest[1]},
                        {row_sum(softmax.sum[0]), row_sum(softmax.sum[1])}};
    PackedFragment<T, kStripTile> weights;
    weights.pack(scores);
    if constexpr (V.dropout) {
      KeepBits<kStripTile> keep;
      keep.template draw<V.dropout_straddles>(work.stream, common.threshold, problem.offsets, query, key);
      keep.drop(weights);
    }
    write(weights, sums, work.tile);
  }

  FOVEAL_INLINE void write(const PackedFragment<T, kStripTile>& weights, const TileSums& sums,
                           i64 tile) const {
    const auto staged = this->out_tiles[warp_];
    ptx::wait_stores_read<0>();
    ptx::sync_warp();
    staged.template write<false>(0, weights);
    ptx::fence_async_shared();
    ptx::sync_warp();
    if (ptx::elect_one()) {
      u8* const rows = params.strip.weights + tile * kStripTileBytes + warp_ % 4 * staged.kSlabBytes;
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        ptx::store_bytes(rows + (2 * consumer_ + half) * kQuarterBytes,
                         staged.from(0, half * kGroupRows).base, staged.kSlabBytes);
      }
      ptx::commit_stores();
    }
    if (lane_column() == 0)
      ptx::store(reinterpret_cast<TileSums*>(params.sums + tile * kTileSumsBytes) + 8 * warp_ + lane_row(),
                 sums);
    ptx::sync_warp();
  }

  const int warp_, consumer_;  // counted among the consumers
  OperandReader<C.stages> reader_;
};

template <StripWeightsConfig C, Variant V, class Functions>
FOVEAL_INLINE void forward_weights(const ForwardStripParams& params) {
  run_block<C.warpgroups, V, StripWeightsBlock<C, V>, StripWeightsConsumer<C, V, Functions>>(params);
}

}  // namespace foveal::sm90
