// The Hopper forward kernel. Blocks are persistent, and take one line at a time: a tile of queries with
// all the key tiles that it sees.
//
// One producer warp finds the work and starts every copy: Q once a line, then K, bias and V for each tile.
// Each consumer warpgroup owns 64 queries, and keeps their scores, weights and output in registers. In its
// turn it starts S = Q·K for one tile and O += P·V for the tile before, and while those and the other
// consumers' products run, it turns S into the next P.
#pragma once

#include "core/keep_bits.cuh"
#include "core/parked_sums.cuh"
#include "core/scores.cuh"
#include "core/softmax.cuh"
#include "core/walk.cuh"
#include "sm90/product.cuh"
#include "sm90/tile.cuh"

namespace foveal::sm90 {

// What producer and consumers share.
template <ForwardConfig C, Variant V>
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

  const ForwardParams& params;
  const u32 base = ptx::shared_base();
  const SharedTile<kTileQ, C.dim> q_tiles{base + kLayout.q};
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
    load_next(q, q_tiles, params.q, coordinates(common.q_steps, batch, item.head, sequence.q_first + query));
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
};

template <ForwardConfig C, Variant V, class Functions>
class ForwardConsumer : ForwardBlock<C, V> {
  using Block = ForwardBlock<C, V>;
  using Work = typename Block::Work;
  using T = ElementOf<V.element>;
  using Softmax = OnlineSoftmax<V.exact_scores>;
  using Block::bias, Block::k, Block::kTileKv, Block::params, Block::q, Block::v, Block::works;
  static constexpr int kDepth = round_up(C.dim, 16);
  // Where registers allow, the bias is read before the products crowd shared memory.
  static constexpr bool kEarlyBias = C.dim_v <= 64;

 public:
  FOVEAL_INLINE ForwardConsumer(const Block& block, int warp)
      : Block(block), warp_(warp), consumer_(warp / 4), turns_(consumer_) {}

  FOVEAL_INLINE void run() {
    while (open_line()) {
      if (has_tile()) {
        first_step();
        while (has_tile()) step();
        drain();
      }
      leave_line();
    }
    turns_.close();
    if constexpr (C.stages_out != 0) ptx::wait_stores_read<0>();
  }

 private:
  // One tile's scores, beside the weighted values of the tile before.
  FOVEAL_INLINE void step() {
    if constexpr (kEarlyBias) take_bias();
    k.wait_full();
    if constexpr (V.ragged) await_values_tile();
    turns_.wait();
    start_scores();
    if constexpr (!V.ragged) await_values_tile();
    start_values();
    turns_.pass();
    const bool moved = weigh<false>();
    finish_values();
    if (moved && ptx::any(carry_[0] != 1 || carry_[1] != 1)) {
      out_.scale_rows(carry_[0], carry_[1]);
      if constexpr (V.out_residual) parked_.scale_rows(carry_[0], carry_[1]);
    }
    round_weights();
    out_started_ = !V.out_residual || !parked_.is_due_after(kTileKv);
    if (!out_started_) parked_.park(out_, parking_place());
  }

  FOVEAL_INLINE void first_step() {
    if constexpr (kEarlyBias) take_bias();
    q.wait_full();
    k.wait_full();
    turns_.wait();
    start_scores();
    turns_.pass();
    softmax_.reset();
    parked_.reset();
    guessed_wrong_ = false;
    weigh<true>();
    round_weights();
    out_started_ = false;
  }

  FOVEAL_INLINE void drain() {
    q.release();
    await_values_tile();
    start_values();
    finish_values();
    if constexpr (V.out_residual) parked_.add_to(out_, parking_place());
    write_output();
  }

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

  FOVEAL_INLINE void await_values_tile() {
    v.wait_full();
    if constexpr (V.ragged) this->v_tiles[v.stage()].zero_outside(valid_values_, 0, consumer_);
  }
  FOVEAL_INLINE void start_values() {
    start_product(out_, weights_, this->v_tiles[v.stage()].depth_down(), out_started_);
  }
  FOVEAL_INLINE void finish_values() {
    await<0>(out_, weights_);
    v.release();
  }

  // From the running product Q·K to weights, in `scores_`. True if `carry_` is to be applied.
  template <bool First>
  FOVEAL_INLINE bool weigh() {
    constexpr bool kMayGuess = C.guesses != 0 && !First;
    const CommonParams& common = params.common;
    const int key = walk_.tile * kTileKv;
    if constexpr (V.dropout) {
      const Work work = works.read();
      keep_.template draw<V.dropout_straddles>(work.stream, common.threshold, common.problem.offsets,
                                               work.first_query + 16 * warp_, key);
      pin(keep_);  // drawn while the product runs
    }
    await<First ? 0 : 1>(scores_);
    if constexpr (!kMayGuess) k.release();

    if constexpr (!kEarlyBias) take_bias();
    modify_scores(key);
    if constexpr (V.streams_bias()) bias.release_after_loads();
    const bool guessed = kMayGuess && guessing_ && guess(key);
    if (!guessed) {
      softmax_.update(scores_, common.factors.scale_log2, carry_);
      if constexpr (C.guesses != 0) guessing_ = !guessed_wrong_ && softmax_.has_references();
    }
    pin(scores_);
    if constexpr (kMayGuess) {
      k.release();
    } else if constexpr (!First) {
      v.fence_schedule();  // or the wait for P·V would rise above the exponentials
    }
    if constexpr (V.ragged) {
      const Range keys = works.read().sequence.keys;
      valid_values_ = uniform({keys.begin - key, keys.end - key});
    }
    walk_.next();
    return !guessed;
  }

  // Skips the search for the row maxima. Where they have leapt, the warp makes its scores again, and
  // searches for the rest of the line.
  FOVEAL_INLINE bool guess(int key) {
    if (softmax_.try_update(scores_, params.common.factors.scale_log2)) return true;
    warp_product<T, kDepth>(scores_, this->q_tiles[q.stage()], 16 * warp_, this->k_tiles[k.stage()]);
    ptx::fence_async_shared();  // as in release_after_loads
    modify_scores(key);
    guessed_wrong_ = true;
    return false;
  }

  FOVEAL_INLINE void modify_scores(int key) {
    const CommonParams& common = params.common;
    const auto with_hooks = [&](auto use) FOVEAL_LAMBDA {
      const Work work = works.read();
      use(ScoreHooks<V, Functions, kTileKv, false>(common.problem, common.factors, common.arguments,
                                                   work.sequence, work.batch, work.head,
                                                   work.first_query + 16 * warp_, key));
    };
    with_hooks([&](const auto& hooks) FOVEAL_LAMBDA {
      ScoreMemory<kTileKv> unused;
      hooks.apply(scores_, unused, bias_);
    });
    if (walk_.needs_custom_mask())
      with_hooks([&](const auto& hooks) FOVEAL_LAMBDA { hooks.mask_custom(scores_); });
    if (!clear_keys_.covers({key, key + kTileKv})) {
      with_hooks([&](const auto& hooks) FOVEAL_LAMBDA { hooks.mask_bounds(scores_); });
    }
  }

  FOVEAL_INLINE void round_weights() {
    weights_.pack(scores_);
    if constexpr (V.dropout) keep_.drop(weights_);
    pin(weights_);
  }

  FOVEAL_INLINE ParkingPlace parking_place() const {
    const Work work = works.read();
    const Problem& problem = params.common.problem;
    const int query = work.first_query + 16 * warp_;
    return ParkingPlace::of(problem, batch_index<V>(problem, work.batch), work.head,
                            work.sequence.q_first + query, work.sequence.q_rows - query);
  }

  FOVEAL_INLINE void write_output() {
    const Work work = works.read();
    const CommonParams& common = params.common;
    const Problem& problem = common.problem;
    const BatchIndex batch = batch_index<V>(problem, work.batch);
    const int rows = work.sequence.q_rows - work.first_query - 16 * warp_;
    const int first_row = work.sequence.q_first + work.first_query + 16 * warp_;

    float sink = 0;
    if constexpr (V.sinks) {
      sink = load_float(problem.sinks.data, problem.sinks.type, problem.sinks.offset(batch, work.head));
    }
    const RowResult upper = softmax_.template finish<V.sinks>(0, sink);
    const RowResult lower = softmax_.template finish<V.sinks>(1, sink);
    const float rescale = V.dropout ? common.factors.rescale : 1.0F;
    PackedFragment<T, C.dim_v> rounded;
    rounded.pack(out_, upper.factor * rescale, lower.factor * rescale);

    // The copy engine would run on into the next packed sequence.
    if (C.stages_out != 0 && !(V.ragged && ptx::any(rows < 16))) {
      const auto staged = this->out_tiles[warp_];
      ptx::wait_stores_read<0>();
      ptx::sync_warp();
      staged.template write<false>(0, rounded);
      ptx::fence_async_shared();
      ptx::sync_warp();
      if (ptx::elect_one())
        staged.store(params.out, coordinates(common.out_steps, batch, work.head, first_row));
    } else {
      const View& out = problem.out;
      store_rows(rounded, out.matrix<T>(batch, work.head) + first_row * out.row_stride, out.row_stride, rows);
    }
    if constexpr (V.out_residual) {
      const View& rest = problem.out_residual;
      rounded.keep_residual(out_, upper.factor * rescale, lower.factor * rescale);
      store_rows(rounded, rest.matrix<T>(batch, work.head) + first_row * rest.row_stride, rest.row_stride,
                 rows);
    }

    // Of the four lanes that share two rows, the first two write one each.
    const int row = lane_row() + lane_index() % 2 * 8;
    const auto write = [&](const View& view, float first, float second) FOVEAL_LAMBDA {
      const float value = lane_index() % 2 == 0 ? first : second;
      if (view && lane_column() < 4 && row < rows) {
        ptx::store(view.matrix<float>(batch, work.head) + (first_row + row) * view.row_stride, value);
      }
    };
    write(problem.lse, upper.lse, lower.lse);
    write(problem.lse_residual, upper.lse_residual, lower.lse_residual);
  }

  const int warp_, consumer_;  // counted among the consumers
  const Turns<C.team> turns_;

  Walk<V.mapped> walk_;
  int own_end_;         // this consumer sees no tile from here on
  Range clear_keys_;    // keys that all its queries see
  Range valid_values_;  // rows of the V tile that `weights_` belongs to
  bool out_started_;
  bool guessing_, guessed_wrong_;

  StreamedBias<V, kTileKv> bias_;
  Fragment<kTileKv> scores_;
  PackedFragment<T, kTileKv> weights_;
  Fragment<C.dim_v> out_;
  ParkedSums<C.dim_v> parked_;
  KeepBits<kTileKv> keep_;
  Softmax softmax_;
  float carry_[2];
};

template <ForwardConfig C, Variant V, class Functions>
FOVEAL_INLINE void forward(const ForwardParams& params) {
  ForwardBlock<C, V> block{params};
  const int warp = start_block(block, params.q, params.k, params.v);
  if (warp < 4) {
    ptx::shrink_registers<C.team.producer_registers>();
    if (warp == 0) block.produce();
  } else {
    ptx::grow_registers<C.team.consumer_registers()>();
    ForwardConsumer<C, V, Functions>(block, warp - 4).run();
  }
}

}  // namespace foveal::sm90
