// The Hopper forward kernel for float32. Blocks are persistent, and take one line at a time: a tile of queries
// with all the key tiles that it sees.
//
// The producer splits Q, K and V into pieces. Each consumer owns 64 queries, and does one thing at a time: its
// products are six times as long as in 16 bits, so another consumer's always cover its softmax.
#pragma once

#include "core/keep_bits.cuh"
#include "core/scores.cuh"
#include "core/softmax.cuh"
#include "core/walk.cuh"
#include "sm90/split_producer.cuh"

namespace foveal::sm90 {

// What producer and consumers share.
template <SplitForwardConfig C, Variant V>
struct SplitForwardBlock {
  static constexpr SplitForwardLayout kLayout{C};
  static constexpr int kConsumers = C.team.consumers;

  const CommonParams& common;
  const Problem& problem = common.problem;
  const u32 base = ptx::shared_base();
  const SplitTile<C.dim> q_tiles{base + kLayout.q};
  const SplitTile<C.dim> k_tiles{base + kLayout.k};
  const SplitTile<C.dim_v> v_tiles{base + kLayout.v};
  WorkQueue<SplitLine> lines{base + kLayout.control};
  Pipeline<kConsumers> q{base + kLayout.control, 1};  // a stage for each
  Pipeline<C.k_stages> k{base + kLayout.control, 2};
  Pipeline<C.v_stages> v{base + kLayout.control, 3};

  FOVEAL_INLINE void initialise() const {
    lines.initialise(1, 4 + 4 * kConsumers);
    q.initialise(4, 4);
    k.initialise(4, 4 * kConsumers);
    v.initialise(4, 4 * kConsumers);
    ptx::fence_mbarrier_init();
  }

  FOVEAL_INLINE Walk<V.mapped> walk_of(const SplitLine& line) const {
    const WorkItem& item = line.item;
    const int query = item.tile * C.tile_q();
    return Walk<V.mapped>::over(line.sequence.keys_of_any({query, query + C.tile_q()}), kSplitTile,
                                common.tile_map.line(batch_index<V>(problem, item.batch), item.head, item.line))
        .uniform();
  }

  FOVEAL_INLINE auto queries(Pipeline<kConsumers>& writer, int consumer) const {
    return Delivery{writer, q_tiles, [this, consumer]() FOVEAL_LAMBDA {
                      const SplitLine line = lines.read();
                      return line.queries<V>(problem, problem.q, line.item.head,
                                             line.item.tile * C.tile_q() + consumer * kGroupRows);
                    }};
  }

  FOVEAL_INLINE void produce_line() {
    const auto keys = [&](auto& pipeline, auto ring, const View& view, Walk<V.mapped> at) FOVEAL_LAMBDA {
      return Delivery{pipeline, ring,
                      [this, &view, key = at.tile * kSplitTile]() FOVEAL_LAMBDA {
                        const SplitLine line = lines.read();
                        return line.keys<V>(problem, view, problem.group.quotient(line.item.head), key);
                      },
                      !at.done()};
    };
    auto walk = walk_of(lines.read());
    if (walk.done()) return;
    Conveyor conveyor;
    if constexpr (C.own_queries != 0) {
      conveyor.start(keys(k, k_tiles, problem.k, walk));
    } else {
      static_assert(kConsumers == 2);
      conveyor.start(queries(q, 0));
      conveyor.finish(keys(k, k_tiles, problem.k, walk), queries(q, 0), queries(q, 1));
    }
    while (!walk.done()) {
      auto here = walk;
      walk.next();
      conveyor.finish(keys(k, k_tiles, problem.k, walk), keys(k, k_tiles, problem.k, here),
                      keys(v, v_tiles, problem.v, here));
    }
  }
};

template <SplitForwardConfig C, Variant V, class Functions>
class SplitForwardConsumer : SplitForwardBlock<C, V> {
  using Block = SplitForwardBlock<C, V>;
  using Block::common, Block::k, Block::lines, Block::problem, Block::q, Block::v;

 public:
  FOVEAL_INLINE SplitForwardConsumer(const Block& block, int warp)
      : Block(block), warp_(warp), consumer_(warp / 4) {
    for (int other = 0; other < consumer_; ++other) q.advance();
  }

  FOVEAL_INLINE void run() {
    lines.for_each([&](const SplitLine& line) FOVEAL_LAMBDA {
      softmax_.reset();
      out_.clear();
      walk_ = this->walk_of(line);
      if (!walk_.done()) walk_line(line);
      write_output();
    });
  }

 private:
  static constexpr bool kHoldsQ = C.held_pieces == kPieces;

  FOVEAL_INLINE int first_query(const SplitLine& line) const { return line.item.tile * C.tile_q() + 16 * warp_; }
  FOVEAL_INLINE int first_key() const { return walk_.tile * kSplitTile; }

  FOVEAL_INLINE void walk_line(const SplitLine& line) {
    const Sequence& sequence = line.sequence;
    const int query = first_query(line);
    const int corner = query - warp_ % 4 * 16;
    seen_keys_ = uniform(sequence.keys_of_any({corner, corner + kGroupRows}));
    // Rows past the sequence's end are never written, so they need no mask.
    clear_keys_ = uniform(sequence.keys_of_all({query, lesser(query + 16, sequence.q_rows)}));
    if constexpr (V.dropout) stream_ = stream_of(problem, line.item.batch, line.item.head);
    if constexpr (C.own_queries != 0) {
      auto writer = q;
      Conveyor::deliver(this->queries(writer, consumer_));
    }
    q.wait_full();
    this->q_tiles[consumer_].read(warp_ % 4, held_q_);
    if constexpr (kHoldsQ) release_queries();
    for (next_ = walk_; !next_.done();) {
      const int keys = keys_of_next();
      advance();
      if (keys == kSplitTile) {
        attend<kSplitTile>();
      } else if (C.short_tail != 0 && keys > 0) {
        attend<16>();
      } else {
        skip();
      }
    }
  }

  // How many of the next tile's keys the consumer multiplies.
  FOVEAL_INLINE int keys_of_next() const {
    const int key = next_.tile * kSplitTile;
    if (next_.done() || greater(key, seen_keys_.begin) >= lesser(key + kSplitTile, seen_keys_.end)) return 0;
    return C.short_tail != 0 && seen_keys_.end <= key + 16 ? 16 : kSplitTile;
  }
  FOVEAL_INLINE void advance() {
    walk_ = next_;
    next_.next();
  }

  FOVEAL_INLINE void release_queries() {
    q.release();
    FOVEAL_UNROLL
    for (int other = 1; other < Block::kConsumers; ++other) q.advance();
  }
  FOVEAL_INLINE void release_keys() {
    k.release();
    if (!kHoldsQ && next_.done()) release_queries();
  }

  // A tile that only other consumers see.
  FOVEAL_INLINE void skip() {
    k.wait_full();
    release_keys();
    v.wait_full();
    v.release();
  }

  // To this tile, and if the consumer overlaps, to the whole ones that follow.
  template <int Keys>
  FOVEAL_INLINE void attend() {
    Fragment<Keys> scores;
    SplitFragment<Keys> weights;
    start_scores(scores);
    weigh<0>(scores, carry_);
    weights.split(scores);
    if constexpr (C.overlaps != 0 && Keys == kSplitTile) {
      while (keys_of_next() == kSplitTile) {
        Fragment<C.dim_v> part;
        float carry[2];
        advance();
        weights.pin();
        start_scores(scores);
        v.wait_full();
        start_down(part, weights, this->v_tiles[v.stage()], 0);
        weigh<1>(scores, carry);
        v.fence_schedule();  // or the wait would rise above the exponentials
        await<0>(part);
        weights.pin();
        v.release();
        add_part(part, 0);
        weights.split(scores);
        carry_[0] = carry[0];
        carry_[1] = carry[1];
      }
    }
    weights.pin();
    v.wait_full();
    for_slabs(
        weights, this->v_tiles[v.stage()], [&]() FOVEAL_LAMBDA { v.release(); },
        [&](const auto& part, int column) FOVEAL_LAMBDA { add_part(part, column); });
  }

  template <int Keys>
  FOVEAL_INLINE void start_scores(Fragment<Keys>& scores) {
    k.wait_full();
    start_across<false>(scores, this->q_tiles[consumer_], held_q_, this->k_tiles[k.stage()]);
  }

  // From the running product to weights. `Later` products have started since.
  template <int Later, int Keys>
  FOVEAL_INLINE void weigh(Fragment<Keys>& scores, float (&carry)[2]) {
    KeepBits<Keys> keep;
    if constexpr (V.dropout) {
      keep.template draw<V.dropout_straddles>(stream_, common.threshold, problem.offsets,
                                              first_query(lines.read()), first_key());
      pin(keep);
    }
    await<Later>(scores);
    release_keys();
    modify_scores(scores);
    softmax_.update(scores, common.factors.scale_log2, carry);
    if constexpr (V.dropout) keep.drop(scores);
    pin(scores);
  }

  template <int Width>
  FOVEAL_INLINE void add_part(const Fragment<Width>& part, int column) {
    FOVEAL_UNROLL
    for (int e = 0; e < Width / 2; ++e) {
      float& sum = out_[column / 2 + e];
      sum = ptx::fma(sum, carry_[half_of(e)], part[e]);
      ptx::pin(sum);
    }
  }

  template <int Keys>
  FOVEAL_INLINE void modify_scores(Fragment<Keys>& scores) const {
    const auto with_hooks = [&](auto use) FOVEAL_LAMBDA {
      const SplitLine line = lines.read();
      use(ScoreHooks<V, Functions, Keys, false>(problem, common.factors, common.arguments, line.sequence,
                                                line.item.batch, line.item.head, first_query(line), first_key()));
    };
    ScoreMemory<Keys> unused;
    with_hooks([&](const auto& hooks) FOVEAL_LAMBDA { hooks.apply(scores, unused, {}); });
    if (walk_.needs_custom_mask()) with_hooks([&](const auto& hooks) FOVEAL_LAMBDA { hooks.mask_custom(scores); });
    if (!clear_keys_.covers({first_key(), first_key() + Keys}))
      with_hooks([&](const auto& hooks) FOVEAL_LAMBDA { hooks.mask_bounds(scores); });
  }

  FOVEAL_INLINE void write_output() const {
    const SplitLine line = lines.read();
    const BatchIndex batch = batch_index<V>(problem, line.item.batch);
    const int head = line.item.head;
    const int rows = line.sequence.q_rows - first_query(line);
    const int first_row = line.sequence.q_first + first_query(line);
    const RowResults results = finish_rows<V>(softmax_, problem, common.factors, batch, head);
    const auto write = [&](const View& view, const Fragment<C.dim_v>& sums) FOVEAL_LAMBDA {
      store_floats(sums, results.upper.factor, results.lower.factor,
                   view.matrix<float>(batch, head) + first_row * view.row_stride, view.row_stride, rows);
    };
    write(problem.out, out_);
    if constexpr (V.out_residual) write(problem.out_residual, {});
    results.write_lse(problem, batch, head, first_row, rows);
  }

  const int warp_, consumer_;  // counted among the consumers
  Walk<V.mapped> walk_, next_;
  Range seen_keys_;   // by some of the consumer's queries
  Range clear_keys_;  // by all of the warp's
  Words2 stream_;
  SplitFragment<round_up(C.dim, 16), C.held_pieces> held_q_;
  OnlineSoftmax<true> softmax_;
  float carry_[2];  // for the output so far, once the latest weights are in it
  Fragment<C.dim_v> out_;
};

template <SplitForwardConfig C, Variant V, class Functions>
FOVEAL_INLINE void split_forward(const SplitParams& params) {
  SplitForwardBlock<C, V> block{params.common};
  const int warp = start_block(block);
  if (warp < 4) {
    ptx::shrink_registers<C.team.producer_registers>();
    produce_lines<V.ragged, false>(block.lines, params.common, C.tile_q(), warp,
                                   [&]() FOVEAL_LAMBDA { block.produce_line(); });
  } else {
    ptx::grow_registers<C.team.consumer_registers()>();
    SplitForwardConsumer<C, V, Functions>(block, warp - 4).run();
  }
}

}  // namespace foveal::sm90
