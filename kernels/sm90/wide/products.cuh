// The second kernel of a strip: dV = P·dO, dK = dS·Q and dQ += dS·K, as plain matrix products.
//
// Blocks are persistent. An item is a tile of keys or queries by one slice of a gradient's columns, and each
// of two consumer warpgroups keeps 64 of its rows in registers. One producer warp walks the item's visible
// tiles, half a tile to a stage. Every sum has one owner and one order, so results repeat bit for bit.
#pragma once

#include "sm90/wide/strip.cuh"

namespace foveal::sm90 {

enum class StripProduct : u8 { kDv, kDk, kDq };

template <StripProductsConfig C, Variant V>
struct StripProductsBlock : BlockFrame<StripParams> {
  using T = ElementOf<V.element>;
  static constexpr StripProductsLayout kLayout{C};
  template <StripProduct P>
  static constexpr int kColumns = P == StripProduct::kDv ? C.dim_v : C.dim;

  // An item is one of these for each of its tiles, and one that closes it.
  struct alignas(16) Work {
    bool live, closes;
    StripProduct product;
    bool resumes, finishes;  // false if earlier, or later, strips add to the same rows
    Range valid;             // rows of the slice's tile
    int batch, head;
    int masked_key;     // the tile's first, or -1 if the mask hides none of its keys
    int rows, columns;  // that the gradient has from `out` on
    T* out;
    float* sums;
  };

  WorkQueue<Work> works{base + kLayout.control};
  QuarterRing<C.stages, kLayout.stage_bytes> operands{base, {base + kLayout.control, 1}};  // with dO, Q or K

  FOVEAL_INLINE void initialise() const {
    works.initialise(1, 4 * C.warpgroups.consumers);
    operands.stages.initialise(1, 4 * C.warpgroups.consumers);
  }

  // A section's items go from the longest to the shortest, if a diagonal makes them differ: first the leading
  // keys, and then the other keys evenly among the queries. Slices of one tile run side by side, and share
  // L2.
  FOVEAL_INLINE void produce(int warp) {
    if (warp != 0) return;
    const Strip& strip = params.strip;
    const Gradients& gradients = params.gradients;
    if (ptx::block_index() == 0) ptx::store(params.other_counter, 0);
    const int dv_slices = gradients.v ? slices_of(C.dim_v) : 0;
    const int key_slices = dv_slices + (gradients.k ? slices_of(C.dim) : 0);
    const Range query_slots = StripPlace<V>::query_slots(params);
    const int span = gradients.q ? greater(query_slots.end - query_slots.begin, 0) : 0;
    const int group = problem.group.value;
    const int unit_items = strip.slots() * key_slices + group * span * slices_of(C.dim);
    take_items(works, common.schedule, strip.units * unit_items, [&](int place) FOVEAL_LAMBDA {
      const auto [first_unit, units, index] = StripSection::of(strip, unit_items, place);
      const int leading = strip.leading_slots * key_slices;
      int keys_before = index;
      if (const int later = index - units * leading; later >= 0) {
        const int keys = strip.slots() * key_slices - leading;
        const i64 share = i64{later} * keys;
        const auto mixed = static_cast<int>(share / (unit_items - leading));
        keys_before = units * leading + mixed;
        if (share + keys < i64{mixed + 1} * (unit_items - leading)) {
          const int row = (later - mixed) / slices_of(C.dim);
          produce_queries(first_unit * group + row % (units * group),
                          query_slots.end - 1 - row / (units * group), (later - mixed) % slices_of(C.dim));
          return;
        }
      }
      const int unit = first_unit + keys_before / key_slices % units;
      const int slot = strip.key_slots.begin + keys_before / key_slices / units;
      const int part = keys_before % key_slices;
      if (part < dv_slices) {
        produce_keys<StripProduct::kDv>(unit, slot, part);
      } else {
        produce_keys<StripProduct::kDk>(unit, slot, part - dv_slices);
      }
    });
  }

 private:
  template <StripProduct P>
  FOVEAL_INLINE void produce_keys(int unit, int key_slot, int part) {
    constexpr bool kValues = P == StripProduct::kDv;
    const Strip& strip = params.strip;
    const auto place = StripPlace<V>::of_keys(params, unit, key_slot);
    const Sequence& sequence = place.sequence;
    const int key = place.tile * kStripTile;
    if (key >= sequence.kv_rows) return;
    const BatchIndex batch = batch_index<V>(problem, place.batch);
    const int column = part * slice_width(kColumns<P>);
    const int group = problem.group.value;
    for (int member = 0; member < group; ++member) {
      const int head = place.head * group + member;
      auto walk = Walk<V.mapped>::over(sequence.queries_of_any({key, key + kStripTile}), kStripTile,
                                       common.tile_map.row(batch, head, key_slot));
      for (; !walk.done(); walk.next()) {
        const int query = walk.tile * kStripTile;
        works.publish({.live = true, .product = P, .valid = {0, sequence.q_len - query}});
        operands.template load<kColumns<P>, false, C.query_halves>(
            (kValues ? strip.weights : strip.gradients) +
                strip.offset(unit * group + member, place.first_query_slot + walk.tile, key_slot),
            corner(common, kValues ? kOut : kQ, batch, head, sequence.q_first + query, column));
      }
    }
    const View& view = kValues ? params.gradients.v : params.gradients.k;
    works.publish(
        {.live = true,
         .closes = true,
         .product = P,
         .finishes = true,
         .rows = sequence.kv_rows - key,
         .columns = kColumns<P> - column,
         .out = view.matrix<T>(batch, place.head) + (sequence.kv_first + key) * view.row_stride + column});
  }

  FOVEAL_INLINE void produce_queries(int unit, int query_slot, int part) {
    const Strip& strip = params.strip;
    const auto place = StripPlace<V>::of_queries(params, unit, query_slot);
    const Sequence& sequence = place.sequence;
    const int query = place.tile * kStripTile;
    if (query >= sequence.q_rows) return;
    // Queries that see nothing get their zeros from the strip of the sequence's first keys.
    auto seen = Walk<false>::over(sequence.keys_of_any({query, query + kStripTile}), kStripTile, nullptr);
    if (seen.done()) seen = seen.single();
    const Range all{place.first_key_slot + seen.tile, place.first_key_slot + seen.end};
    const Range here{greater(all.begin, strip.key_slots.begin), lesser(all.end, strip.key_slots.end)};
    if (here.empty()) return;

    const BatchIndex batch = batch_index<V>(problem, place.batch);
    const int column = part * slice_width(C.dim);
    const View& view = params.gradients.q;
    Work work{
        .live = true,
        .product = StripProduct::kDq,
        .resumes = all.begin < here.begin,
        .finishes = all.end == here.end,
        .batch = place.batch,
        .head = place.head,
        .rows = sequence.q_rows - query,
        .columns = C.dim - column,
        .out = view.matrix<T>(batch, place.head) + (sequence.q_first + query) * view.row_stride + column,
        .sums = strip.dq_sums +
                (strip.row(unit, query_slot) * slices_of(C.dim) + part) * kStripTile * slice_width(C.dim)};
    const i64 row_offset = strip.offset(unit, query_slot, 0);
    for (int key_slot = here.begin; key_slot < here.end; ++key_slot) {
      const auto [visible, masked] = place.against(common, key_slot);
      if (!visible) continue;
      const int key = (key_slot - place.first_key_slot) * kStripTile;
      work.masked_key = masked ? key : -1;
      work.valid = {sequence.keys.begin - key, sequence.keys.end - key};
      works.publish(work);
      operands.template load<C.dim, true, C.query_halves>(
          strip.gradients + (row_offset + i64{key_slot} * kStripTileBytes),
          corner(common, kK, batch, problem.group.quotient(place.head), sequence.kv_first + key, column));
    }
    work.closes = true;
    works.publish(work);
  }
};

template <StripProductsConfig C, Variant V>
class StripProductsConsumer : StripProductsBlock<C, V> {
  using Block = StripProductsBlock<C, V>;
  using Work = typename Block::Work;
  using T = ElementOf<V.element>;
  using Block::common, Block::problem, Block::params, Block::works;
  static_assert(C.warpgroups.consumers == 2);

 public:
  FOVEAL_INLINE StripProductsConsumer(const Block& block, int warp)
      : Block(block), warp_(warp), consumer_(warp / 4), reader_(block.operands.stages) {}

  FOVEAL_INLINE void run() {
    works.for_each([&](const Work& work) FOVEAL_LAMBDA {
      if (ptx::any(work.product == StripProduct::kDv)) {
        sum<StripProduct::kDv>();
      } else if (ptx::any(work.product == StripProduct::kDk)) {
        sum<StripProduct::kDk>();
      } else {
        sum<StripProduct::kDq>();
      }
    });
  }

 private:
  // Takes an item's work, up to the part that closes it.
  template <StripProduct P>
  FOVEAL_INLINE void sum() {
    constexpr int kWidth = slice_width(Block::template kColumns<P>);
    constexpr bool kQueries = P == StripProduct::kDq;
    Fragment<kWidth> sums;
    sums.clear();
    if (kQueries && ptx::any(works.read().resumes)) resume(sums);
    pin(sums);
    for (; !ptx::any(works.read().closes); works.wait_full()) {
      const Range valid = V.ragged ? uniform(works.read().valid) : Range{};
      FOVEAL_UNROLL
      for (int half = 0; half < (kQueries ? 2 : C.query_halves); ++half) {
        const int stage = reader_.wait_full();
        const auto left = this->operands.quarter(stage, consumer_);
        const auto right = this->operands.template slice<Block::template kColumns<P>>(stage);
        if constexpr (V.ragged) right.zero_outside(valid, half * kGroupRows, consumer_);
        if (kQueries && V.masks_keys() && ptx::any(works.read().masked_key >= 0)) {
          const Work work = works.read();
          right.zero_hidden(key_mask<V>(problem, work.batch, work.head), work.masked_key + half * kGroupRows,
                            consumer_);
        }
        if constexpr (kQueries) {
          start_product<T, kGroupRows>(sums, left.depth_down(), right.depth_down(), true);
        } else {
          start_product<T, kGroupRows>(sums, left.depth_across(), right.depth_down(), true);
        }
        reader_.product_started();
      }
      works.release();
      reader_.finish(sums);  // ptxas serialises products that outlast an iteration
    }

    const Work work = works.read();
    if (kQueries && !ptx::any(work.finishes)) return suspend(sums);
    const Gradients& gradients = params.gradients;
    const i64 row_stride = (kQueries                 ? gradients.q
                            : P == StripProduct::kDk ? gradients.k
                                                     : gradients.v)
                               .row_stride;
    const float factor = P == StripProduct::kDv ? 1.0F : common.factors.scale;
    PackedFragment<T, kWidth> rounded;
    rounded.pack(sums, factor, factor);
    store_rows(rounded, work.out + 16 * warp_ * row_stride, row_stride, work.rows - 16 * warp_, work.columns);
  }

  // Between strips the sums keep the registers' own order, so that a warp's access is one run.
  template <int Width>
  FOVEAL_INLINE Floats4* own_sums() const {
    return reinterpret_cast<Floats4*>(works.read().sums + 16 * warp_ * Width) + lane_index();
  }
  template <int Width>
  FOVEAL_INLINE void suspend(const Fragment<Width>& sums) const {
    Floats4* const first = own_sums<Width>();
    FOVEAL_UNROLL
    for (int e = 0; e < Width / 2; e += 4) ptx::store(first + 8 * e, sums.four(e));
  }
  template <int Width>
  FOVEAL_INLINE void resume(Fragment<Width>& sums) const {
    const Floats4* const first = own_sums<Width>();
    FOVEAL_UNROLL
    for (int e = 0; e < Width / 2; e += 4) sums.set_four(e, ptx::load_coherent(first + 8 * e));
  }

  const int warp_, consumer_;  // counted among the consumers
  OperandReader<C.stages> reader_;
};

template <StripProductsConfig C, Variant V, class Functions>
FOVEAL_INLINE void backward_products(const StripParams& params) {
  run_block<C.warpgroups, V, StripProductsBlock<C, V>, StripProductsConsumer<C, V>>(params);
}

}  // namespace foveal::sm90
