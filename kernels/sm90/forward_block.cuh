// Walking the keys for a tile of queries: what the forward kernel and the one for dQ alone have in common.
//
// One producer warp finds the work and starts every copy: Q once a line, then K, bias and V for each tile.
#pragma once

#include "core/keep_bits.cuh"
#include "core/scores.cuh"
#include "core/walk.cuh"
#include "sm90/product.cuh"
#include "sm90/tile.cuh"

namespace foveal::sm90 {

// What producer and consumers share.
template <ForwardConfig C, Variant V, class Params>
struct ForwardBlock {
  static constexpr int kTileQ = C.tile_q();
  static constexpr int kTileKv = C.tile_kv;
  static constexpr ForwardLayout kLayout{C, V};

  struct alignas(16) Work {
    Walk<V.mapped> walk;  // never empty, except to say that no work is left
    int first_query;
    int batch, head;
    Words2 stream;
    Sequence sequence;
  };

  const Params& params;
  const u32 base = ptx::shared_base();
  const SharedTile<kTileQ, C.dim> q_tiles{base + kLayout.q};
  const SharedTile<kTileQ, C.dim_v> dout_tiles{base + kLayout.dout};
  const SharedTile<kTileKv, C.dim> k_tiles{base + kLayout.k};
  const SharedTile<kTileKv, C.dim_v> v_tiles{base + kLayout.v};
  const SharedTile<kTileQ, kTileKv> bias_tiles{base + kLayout.bias};
  const SharedTile<16, C.dim_v> out_tiles{base + kLayout.out};  // one for each warp
  WorkQueue<Work> works{base + kLayout.control};
  Pipeline<C.q_stages> q{base + kLayout.control, 1};
  Pipeline<C.k_stages> k{base + kLayout.control, 2};
  Pipeline<C.v_stages> v{base + kLayout.control, 3};
  Pipeline<C.bias_stages> bias{base + kLayout.control, 4};

  FOVEAL_INLINE void initialise() const {
    constexpr int kReaders = 4 * C.team.consumers;
    works.initialise(1, kReaders);
    q.initialise(1, kReaders);
    k.initialise(1, kReaders);
    v.initialise(1, kReaders);
    bias.initialise(1, kReaders);
    ptx::fence_mbarrier_init();
  }

  FOVEAL_INLINE void produce() {
    const Problem& problem = params.common.problem;
    const Schedule& schedule = params.common.schedule;
    for (int index = ptx::block_index(); index < schedule.items; index = next_item(schedule, index)) {
      WorkItem item{};
      if (schedule.find<V.ragged>(index, problem, problem.bounds.cu_seqlens_q, problem.seq_q, kTileQ, item)) {
        produce_line(item);
      }
    }
    works.publish({});
  }

 private:
  FOVEAL_INLINE void produce_line(const WorkItem& item) {
    const CommonParams& common = params.common;
    const Problem& problem = common.problem;
    const Sequence sequence = sequence_of<V.ragged>(problem, item.batch);
    const int query = item.tile * kTileQ;
    if (query >= sequence.q_rows) return;
    const BatchIndex batch = batch_index<V>(problem, item.batch);
    auto walk = Walk<V.mapped>::over(sequence.keys_of_any({query, query + kTileQ}), kTileKv,
                                     common.tile_map.line(batch, item.head, item.line));
    if (walk.done()) walk = walk.single();  // all hidden, and gives the zeros that the rows need
    const Words2 stream = V.dropout ? stream_of(problem, item.batch, item.head) : Words2{};
    works.publish({walk, query, item.batch, item.head, stream, sequence});

    const int kv_head = problem.group.quotient(item.head);
    load_queries(batch, item.head, sequence.q_first + query);
    for (; !walk.done(); walk.next()) {
      const int key = walk.tile * kTileKv;
      load_next(k, k_tiles, params.k, coordinates(common.k_steps, batch, kv_head, sequence.kv_first + key));
      if constexpr (V.streams_bias()) {
        load_next(bias, bias_tiles, params.bias, coordinates(common.bias_steps, batch, item.head, query, key),
                  bias_eviction(common));
      }
      load_next(v, v_tiles, params.v, coordinates(common.v_steps, batch, kv_head, sequence.kv_first + key));
    }
  }

  FOVEAL_INLINE void load_queries(const BatchIndex& batch, int head, int row) {
    q.wait_empty();
    if (ptx::elect_one()) {
      const u32 barrier = q.expect(q_tiles.kBytes + C.holds_dout * dout_tiles.kBytes);
      q_tiles[q.stage()].load(params.q, coordinates(params.common.q_steps, batch, head, row), barrier);
      if constexpr (C.holds_dout != 0)
        dout_tiles[q.stage()].load(params.dout, coordinates(params.common.out_steps, batch, head, row),
                                   barrier);
    }
    q.advance();
  }
};

// A consumer's way along a line, as far as the final scores of its 64 queries.
template <ForwardConfig C, Variant V, class Functions, class Params>
class LineReader : protected ForwardBlock<C, V, Params> {
 public:
  FOVEAL_INLINE LineReader(const ForwardBlock<C, V, Params>& block, int warp)
      : Block(block), warp_(warp), consumer_(warp / 4), turns_(consumer_) {}

 protected:
  using Block = ForwardBlock<C, V, Params>;
  using Work = typename Block::Work;
  using T = ElementOf<V.element>;
  using Block::bias, Block::k, Block::kTileKv, Block::params, Block::q, Block::v, Block::works;
  static constexpr int kDepth = round_up(C.dim, 16);

  // False if no work is left.
  FOVEAL_INLINE bool open_line() {
    works.wait_full();
    const Work work = works.read();
    const Sequence& sequence = work.sequence;
    // Rows past the sequence's end are never written, so they need no mask.
    const Range queries{own_query(work), lesser(own_query(work) + kGroupRows, sequence.q_rows)};
    walk_ = work.walk.uniform();
    own_end_ = ptx::uniform(greater(ceil_div(sequence.keys_of_any(queries).end, kTileKv), walk_.tile + 1));
    clear_keys_ = uniform(sequence.keys_of_all(queries));
    if (ptx::any(queries.empty())) {
      own_end_ = 0;
      if (!walk_.done()) {
        q.wait_full();
        q.release();
      }
    }
    return !walk_.done();
  }

  FOVEAL_INLINE bool has_tile() const { return walk_.tile < lesser(walk_.end, own_end_); }

  // Lets the tiles pass that only other consumers see.
  FOVEAL_INLINE void leave_line() {
    const auto skip = [](auto& pipeline) FOVEAL_LAMBDA {
      pipeline.wait_full();
      pipeline.release();
    };
    for (; !walk_.done(); walk_.next()) {
      skip(k);
      turns_.wait();
      turns_.pass();
      if constexpr (V.streams_bias()) skip(bias);
      skip(v);
    }
    works.release();
  }

  FOVEAL_INLINE int own_query(const Work& work) const { return work.first_query + consumer_ * kGroupRows; }

  FOVEAL_INLINE void take_bias() {
    if constexpr (V.streams_bias()) {
      bias.wait_full();
      this->bias_tiles[bias.stage()].template read<false>(16 * warp_, bias_);
    }
  }

  FOVEAL_INLINE void start_scores() {
    start_product<T, kDepth>(scores_, this->q_tiles[q.stage()].from(consumer_ * kGroupRows).depth_across(),
                             this->k_tiles[k.stage()].depth_across());
  }

  // Rows of the current tile.
  FOVEAL_INLINE Range valid_keys() const {
    const Range keys = works.read().sequence.keys;
    return uniform({keys.begin - first_key(), keys.end - first_key()});
  }

  FOVEAL_INLINE void draw_keep_bits() {
    if constexpr (V.dropout) {
      const Work work = works.read();
      keep_.template draw<V.dropout_straddles>(work.stream, params.common.threshold,
                                               params.common.problem.offsets, work.first_query + 16 * warp_,
                                               first_key());
      pin(keep_);  // drawn while the product runs
    }
  }

  template <class Use>
  FOVEAL_INLINE void with_hooks(Use use) const {
    const CommonParams& common = params.common;
    const Work work = works.read();
    use(ScoreHooks<V, Functions, kTileKv, false>(common.problem, common.factors, common.arguments,
                                                 work.sequence, work.batch, work.head,
                                                 work.first_query + 16 * warp_, first_key()));
  }

  FOVEAL_INLINE void modify_scores(ScoreMemory<kTileKv>& memory) {
    with_hooks([&](const auto& hooks) FOVEAL_LAMBDA { hooks.apply(scores_, memory, bias_); });
    if (walk_.needs_custom_mask())
      with_hooks([&](const auto& hooks) FOVEAL_LAMBDA { hooks.mask_custom(scores_); });
    if (!clear_keys_.covers({first_key(), first_key() + kTileKv})) {
      with_hooks([&](const auto& hooks) FOVEAL_LAMBDA { hooks.mask_bounds(scores_); });
    }
  }

  const int warp_, consumer_;  // counted among the consumers
  const Turns<C.team> turns_;
  Walk<V.mapped> walk_;
  Fragment<kTileKv> scores_;
  KeepBits<kTileKv> keep_;

 private:
  FOVEAL_INLINE int first_key() const { return walk_.tile * kTileKv; }

  int own_end_;       // this consumer sees no tile from here on
  Range clear_keys_;  // keys that all its queries see
  StreamedBias<V, kTileKv> bias_;
};

template <ForwardConfig C, Variant V, class Consumer, class Params>
FOVEAL_INLINE void run_lines(const Params& params) {
  ForwardBlock<C, V, Params> block{params};
  const int warp = start_block(block, params.q, params.k, params.v);
  if (warp < 4) {
    ptx::shrink_registers<C.team.producer_registers>();
    if (warp == 0) block.produce();
  } else {
    ptx::grow_registers<C.team.consumer_registers()>();
    Consumer(block, warp - 4).run();
  }
}

}  // namespace foveal::sm90
