// The first kernel of a strip: P and dS, into the workspace. Blocks are persistent, and take a tile at a
// time.
//
// One producer warp streams K and Q, then V and dO, in slabs of 64 columns. Each of two consumer warpgroups
// owns 64 keys. It sums S and dP, transposed, over the slabs, and then takes 64 queries at a time through the
// variant's hooks. Each warp sends its own rows off by the copy engine. Two spare warps draw dropout's bits.
//
// With heads up to 256, a tile's products are short beside the rest of its work. So where rows of tiles are
// long, Q and dO stay in shared memory along them. That halves the loads, and as the consumers share no other
// operand, they can take turns: one multiplies while the other makes P and dS.
#pragma once

#include "formula/gradient.cuh"
#include "sm90/wide/strip.cuh"

namespace foveal::sm90 {

template <StripScoresConfig C, Variant V>
struct StripScoresBlock : BlockFrame<StripParams> {
  static constexpr StripScoresLayout kLayout{C, V};
  static constexpr int kStatBytes = stat_planes(V) * kGroupRows * 4;  // of half a tile
  static constexpr bool kKeeps = C.keeps_queries != 0;
  static constexpr int kKeySlabs = ceil_div(C.dim, kGroupRows);
  static constexpr int kDropoutWarps = V.dropout ? 2 : 0;

  struct alignas(16) Work {
    int first_query, first_key;
    int batch, head;
    bool live, needs_custom_mask, frees_queries;
    i64 offset;  // in the workspace
    Words2 stream;
    Sequence sequence;
  };

  const SharedTile<16, kGroupRows> out_tiles{base + kLayout.out};  // each warp's P, then its dS
  WorkQueue<Work> works{base + kLayout.control};
  Pipeline<C.stat_stages()> stats{base + kLayout.control, 1};
  SlabRing<C.stages> operands{{base}, {base + kLayout.control, 2}};  // keys, then queries
  // If queries are kept, these take the place of the ring's slabs.
  const SharedTile<kStripTile, kGroupRows> query_slabs{base};
  const SharedTile<kGroupRows, kGroupRows> key_slabs{query_slabs[C.slabs()].base};
  Pipeline<kKeeps ? C.slabs() : 1> queries{base + kLayout.control, 4};
  bool holds_queries = false;

  FOVEAL_INLINE void initialise() const {
    constexpr int kReaders = 4 * C.warpgroups.consumers;
    works.initialise(1, kReaders + kDropoutWarps);
    stats.initialise(1 + kDropoutWarps, kReaders);
    operands.stages.initialise(1, kKeeps ? 4 : kReaders);
    if constexpr (kKeeps) queries.initialise(1, kReaders);
  }

  // Of one half of the tile's queries. The bits are for the 16 keys from `key`.
  FOVEAL_INLINE u32 statistics(int half) const {
    return base + kLayout.stats + (2 * stats.stage() + half) * kStatBytes;
  }
  FOVEAL_INLINE u32 keep_bits(int half, int key) const {
    return base + kLayout.keep + ((2 * stats.stage() + half) * kStripTile + key) * (kGroupRows / 8);
  }

  FOVEAL_INLINE void produce(int warp) {
    if (warp == 0) {
      take_tiles<V, kKeeps>(works, params,
                            [&](int unit, int query_slot, int key_slot, bool goes_on)
                                FOVEAL_LAMBDA { produce_tile(unit, query_slot, key_slot, goes_on); });
    }
    if constexpr (V.dropout) {
      if (warp >= 2) draw_keep_bits();
    }
  }

 private:
  FOVEAL_INLINE void draw_keep_bits() {
    works.for_each([&](const Work& work) FOVEAL_LAMBDA {
      stats.wait_empty();
      FOVEAL_NO_UNROLL
      for (int half = 0; half < 2; ++half) {
        draw_tile_bits<V, kGroupRows, kStripTile, 64>(keep_bits(half, 0), work.stream, common.threshold,
                                                      problem.offsets, work.first_query + half * kGroupRows,
                                                      work.first_key);
      }
      stats.fill();
      stats.advance();
    });
  }

  FOVEAL_INLINE void produce_tile(int unit, int query_slot, int key_slot, bool goes_on) {
    const auto place = StripPlace<V>::of_queries(params, unit, query_slot);
    const auto [visible, needs_custom_mask] = place.against(common, key_slot);
    if (!visible) return;
    const Sequence& sequence = place.sequence;
    const int query = place.tile * kStripTile;
    const int key = (key_slot - place.first_key_slot) * kStripTile;
    const Words2 stream = V.dropout ? stream_of(problem, place.batch, place.head) : Words2{};
    const bool keeps = kKeeps && goes_on && place.against(common, key_slot + 1).visible;
    works.publish({query, key, place.batch, place.head, true, needs_custom_mask, !keeps,
                   params.strip.offset(unit, query_slot, key_slot), stream, sequence});

    const BatchIndex batch = batch_index<V>(problem, place.batch);
    const int kv_head = problem.group.quotient(place.head);
    const auto of_keys = [&](Input input) FOVEAL_LAMBDA {
      return corner(common, input, batch, kv_head, sequence.kv_first + key);
    };
    const auto of_queries = [&](Input input) FOVEAL_LAMBDA {
      return corner(common, input, batch, place.head, sequence.q_first + query);
    };
    if constexpr (kKeeps) {
      FOVEAL_NO_UNROLL
      for (int consumer = 0; consumer < 2; ++consumer) {
        load_turn<C.dim>(of_keys(kK), of_queries(kQ), consumer);
        if constexpr (C.uses_ds != 0) load_turn<C.dim_v>(of_keys(kV), of_queries(kOut), consumer);
        if (consumer == 0) load_stats(place);
      }
      holds_queries = keeps;
    } else {
      operands.template load<C.dim>(of_keys(kK), of_queries(kQ));
      if constexpr (C.uses_ds != 0) operands.template load<C.dim_v>(of_keys(kV), of_queries(kOut));
      load_stats(place);
    }
  }

  template <int Depth>
  FOVEAL_INLINE void load_turn(Corner of_keys, Corner of_queries, int consumer) {
    of_keys.at.row += consumer * kGroupRows;
    FOVEAL_NO_UNROLL
    for (int column = 0; column < Depth; column += kGroupRows) {
      of_keys.at.column = of_queries.at.column = column;
      if (consumer == 0 && !holds_queries) load_next(queries, query_slabs, of_queries);
      load_next(operands.stages, key_slabs, of_keys);
    }
  }

  // A half past the sequence's end is masked, and takes the other's statistics in place of garbage.
  FOVEAL_INLINE void load_stats(const StripPlace<V>& place) {
    const i64 tile = params.tiles.first(problem, V.ragged && problem.packed(), place.sequence, place.batch,
                                        place.head, kGroupRows) +
                     2 * place.tile;
    const bool has_second_half = place.tile * kStripTile + kGroupRows < place.sequence.q_rows;
    stats.load(2 * kStatBytes, [&](int /*stage*/, u32 barrier) FOVEAL_LAMBDA {
      const float* const first = params.tiles.stats + tile * (kStatBytes / 4);
      ptx::load_bytes(statistics(0), first, kStatBytes, barrier);
      ptx::load_bytes(statistics(1), first + (has_second_half ? kStatBytes / 4 : 0), kStatBytes, barrier);
    });
  }
};

template <StripScoresConfig C, Variant V, class Functions>
class StripScoresConsumer : StripScoresBlock<C, V> {
  using Block = StripScoresBlock<C, V>;
  using Work = typename Block::Work;
  using T = ElementOf<V.element>;
  using Half = Fragment<kGroupRows>;
  using Block::common, Block::params, Block::stats, Block::works;
  static_assert(!V.streams_bias() && C.warpgroups.consumers == 2);

 public:
  FOVEAL_INLINE StripScoresConsumer(const Block& block, int warp)
      : Block(block), warp_(warp), consumer_(warp / 4), reader_(block.operands.stages) {}

  FOVEAL_INLINE void run() {
    if (Block::kKeeps && consumer_ == 1) reader_.skip(C.slabs());
    works.for_each([&](const Work& work) FOVEAL_LAMBDA {
      Fragment<kStripTile> scores;
      Fragment<kStripTile> products;
      define(scores);
      define(products);
      if constexpr (Block::kKeeps) {
        take_turn(scores, products, ptx::any(work.frees_queries));
      } else {
        multiply<C.dim>(scores, work);
        if constexpr (C.uses_ds != 0) multiply<C.dim_v>(products, work);
        reader_.finish(scores, products);
      }
      if constexpr (C.uses_ds == 0) products.clear();
      stats.wait_full();
      FOVEAL_UNROLL
      for (int half = 0; half < C.query_halves; ++half) {
        Half weights = half_of_tile(scores, half);
        Half gradient = half_of_tile(products, half);
        differentiate(weights, gradient, half);
        write(weights, gradient, half);
      }
      stats.release_after_loads();
    });
    turns_.close();
    ptx::wait_stores_read<0>();
  }

 private:
  template <int Depth>
  FOVEAL_INLINE void multiply(Fragment<kStripTile>& sums, const Work& work) {
    const Range keys = work.sequence.keys;
    const Range valid_keys = uniform({keys.begin - work.first_key, keys.end - work.first_key});
    const Range valid_queries = uniform({0, work.sequence.q_len - work.first_query});
    this->operands.template multiply<V, Depth>(sums, reader_, consumer_, valid_keys, valid_queries);
  }

  FOVEAL_INLINE void take_turn(Fragment<kStripTile>& scores, Fragment<kStripTile>& products, bool frees) {
    static_assert(!V.ragged && C.warpgroups.take_turns != 0);
    auto queries = this->queries;  // it moves on only once they are freed
    turns_.wait();
    FOVEAL_UNROLL
    for (int slab = 0; slab < C.slabs(); ++slab) {
      queries.wait_full();
      const auto keys = this->key_slabs[reader_.wait_full()];
      start_product<T, kGroupRows>(slab < Block::kKeySlabs ? scores : products, keys.depth_across(),
                                   this->query_slabs[slab].depth_across(),
                                   slab != 0 && slab != Block::kKeySlabs);
      if (slab + 1 == C.slabs()) turns_.pass();
      reader_.product_started();
      if (frees && slab > 0) queries.release_previous();
      queries.advance();
    }
    reader_.finish(scores, products);
    reader_.skip(C.slabs());
    if (!frees) return;
    queries.release_previous();
    this->queries = queries;
  }

  // From S and dP to P after dropout and dS.
  FOVEAL_INLINE void differentiate(Half& weights, Half& gradient, int half) const {
    const Work work = works.read();
    const int key = work.first_key + 16 * warp_;
    const int query = work.first_query + half * kGroupRows;
    const ScoreHooks<V, Functions, kGroupRows, true> hooks(common, work.sequence, work.batch, work.head, key,
                                                           query);
    ScoreMemory<kGroupRows> memory;
    if (V.masks_keys() && ptx::any(work.needs_custom_mask)) {
      hooks.clear_masked_keys(weights);
      hooks.clear_masked_keys(gradient);
    }
    hooks.apply(weights, memory);
    if (V.mapped && ptx::any(work.needs_custom_mask)) hooks.mask_custom(weights);
    if (ptx::any(!work.sequence.sees_all({query, query + kGroupRows}, {key, key + 16})))
      hooks.mask_bounds(weights);
    weigh_key_rows<V, kGroupRows>(weights, common.factors, this->statistics(half));
    differentiate_softmax<V, kGroupRows, C.uses_ds != 0>(weights, gradient, this->statistics(half),
                                                         this->keep_bits(half, 16 * warp_));
    if constexpr (C.uses_ds != 0) hooks.backpropagate(gradient, memory, params.gradients);
  }

  FOVEAL_INLINE void write(const Half& weights, const Half& gradient, int half) const {
    const Strip& strip = params.strip;
    const auto staged = this->out_tiles[2 * warp_];
    PackedFragment<T, kGroupRows> rounded[2];
    rounded[0].pack(weights);
    rounded[1].pack(gradient);
    ptx::wait_stores_read<0>();
    ptx::sync_warp();
    staged[0].template write<false>(0, rounded[0]);
    if constexpr (C.uses_ds != 0) staged[1].template write<false>(0, rounded[1]);
    ptx::fence_async_shared();
    ptx::sync_warp();
    if (ptx::elect_one()) {
      const i64 offset =
          works.read().offset + (2 * consumer_ + half) * kQuarterBytes + warp_ % 4 * staged.kBytes;
      if (strip.weights != nullptr) ptx::store_bytes(strip.weights + offset, staged[0].base, staged.kBytes);
      if (strip.gradients != nullptr)
        ptx::store_bytes(strip.gradients + offset, staged[1].base, staged.kBytes);
      ptx::commit_stores();
    }
    ptx::sync_warp();
  }

  const int warp_, consumer_;  // counted among the consumers
  OperandReader<C.stages> reader_;
  const Turns<C.warpgroups> turns_{consumer_};
};

template <StripScoresConfig C, Variant V, class Functions>
FOVEAL_INLINE void backward_scores(const StripParams& params) {
  run_block<C.warpgroups, V, StripScoresBlock<C, V>, StripScoresConsumer<C, V, Functions>>(params);
}

}  // namespace foveal::sm90
