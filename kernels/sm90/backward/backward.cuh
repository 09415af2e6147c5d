// The Hopper backward kernel. Blocks are persistent. Each keeps a tile of K and V, and walks the query
// tiles that see it.
//
// A consumer warpgroup owns 64 keys (or twice that), with their dK and dV in registers. It computes S and
// dP transposed, so that P and dS are register operands of dV += P·dO and dK += dS·Q. dQ = dS·K needs all
// consumers' dS, through shared memory; it runs one tile late, so that no consumer waits for another.
#pragma once

#include "sm90/backward/block.cuh"
#include "sm90/backward/dq_block.cuh"

namespace foveal::sm90 {

template <BackwardConfig C, Variant V, class Functions>
class BackwardConsumer : BackwardBlock<C, V> {
  using Block = BackwardBlock<C, V>;
  using Work = typename Block::Work;
  using T = ElementOf<V.element>;
  using Dq = DqBlock<C, T>;
  using Block::bias, Block::dout, Block::ds, Block::kTileQ, Block::kv, Block::params, Block::q, Block::works;
  using Block::common, Block::problem;
  static constexpr int kProducts = C.makes_dk + C.makes_dv;

 public:
  FOVEAL_INLINE BackwardConsumer(const Block& block, int warp)
      : Block(block),
        consumer_(warp / 4),
        warp_(warp % 4),
        turns_(consumer_),
        ds_reader_(block.ds),
        dq_block_(consumer_) {}

  FOVEAL_INLINE void run() {
    works.for_each([&](const Work& work) FOVEAL_LAMBDA {
      if (ptx::any(work.opens_group)) open_keys(work);
      const int first = work.first_key + own_key(0);
      // Queries past the end are zeros with an LSE of infinity: only a hook could give them weight.
      Sequence sequence = work.sequence;
      if constexpr (!V.exact_scores) sequence.q_len = kUnbounded;
      survey_keys(sequence, first);
      late_tile_ = -1;
      for (walk_ = work.walk.uniform(); !walk_.done();) step();
      beside_late_dq<0>([] {}, [] {});
      release_sent_keys();
      if (ptx::any(works.read().closes_group)) close_keys();
    });
    turns_.close();
    release_sent_keys();
  }

 private:
  // Which masks some keys will need: the consumer's, or the warp's in one block.
  struct Survey {
    Range clear_queries;  // that see them all, but for those that are absent
    int has_absent_keys;
  };

  // The consumer's keys start at `first`.
  FOVEAL_INLINE void survey_keys(const Sequence& sequence, int first) {
    if constexpr (C.masks_by_warp == 0) {
      surveys_[0] = {uniform(sequence.queries_of_all({first, first + C.key_blocks * kGroupRows})), 0};
    } else {
      FOVEAL_UNROLL
      for (int block = 0; block < C.key_blocks; ++block) {
        const int own = first + block * kGroupRows + 16 * warp_;
        const Range present{greater(own, sequence.keys.begin), lesser(own + 16, sequence.keys.end)};
        surveys_[block] = {uniform(present.empty() ? Range{0, kUnbounded} : sequence.queries_of_all(present)),
                           ptx::uniform(int{!present.covers({own, own + 16})})};
      }
    }
  }

  FOVEAL_INLINE void step() {
    q.wait_full();
    dout.wait_full();
    if constexpr (V.ragged) {
      const Range valid{0, ptx::uniform(works.read().sequence.q_len)};
      this->q_tiles[q.stage()].zero_outside(valid, walk_.tile * kTileQ, consumer_,
                                            this->dout_tiles[dout.stage()]);
    }
    const int tile = walk_.tile;
    step_block<0>();
    if constexpr (C.key_blocks == 2) step_block<1>();
    late_tile_ = tile;
    release_sent_keys();
    if constexpr (!V.mapped) walk_.next();
  }

  template <int KeyBlock>
  FOVEAL_INLINE void step_block() {
    constexpr bool kLast = KeyBlock + 1 == C.key_blocks;
    const int key = own_key(KeyBlock);
    const auto queries = this->q_tiles[q.stage()];
    const auto douts = this->dout_tiles[dout.stage()];

    FOVEAL_UNROLL
    for (int block = 0; block < C.early_stats; ++block) early_lse_[block] = lane_stats(kLsePlane, block);
    turns_.wait();
    start_product<T, round_up(C.dim, 16)>(weights_, this->k_tiles[kv.stage()].from(key).depth_across(),
                                          queries.depth_across());
    if constexpr (C.uses_ds != 0) {
      start_product<T, round_up(C.dim_v, 16)>(gradient_, this->v_tiles[kv.stage()].from(key).depth_across(),
                                              douts.depth_across());
    }
    turns_.pass();

    await<C.uses_ds>(weights_);
    recompute_weights(key + 16 * warp_, surveys_[C.masks_by_warp * KeyBlock]);
    if constexpr (C.uses_ds != 0) await<0>(gradient_);
    if constexpr (kLast && C.makes_dv == 0) dout.release();
    differentiate(key + 16 * warp_);

    const auto start_sums = [&]() FOVEAL_LAMBDA {
      if constexpr (C.makes_dv != 0) start_product(dv_[KeyBlock], rounded_weights_, douts.depth_down(), true);
      if constexpr (C.makes_dk != 0)
        start_product(dk_[KeyBlock], rounded_gradient_, queries.depth_down(), true);
      turns_.pass();
    };
    const auto write_gradient = [&]() FOVEAL_LAMBDA {
      if constexpr (KeyBlock == 0 && C.ds_replaces_bias == 0) ds.wait_empty();
      this->ds_tiles[ds.stage()].template write<true>(key + 16 * warp_, rounded_gradient_);
    };
    // Stores queue behind the products, so they go first where a spare buffer allows it.
    constexpr bool kWritesFirst = C.ds_stages > 1 && C.dq_route != kDqDirect;
    if constexpr (Block::kSharesDs && kWritesFirst) write_gradient();
    const auto share_gradient = [&]() FOVEAL_LAMBDA {
      if constexpr (Block::kSharesDs && !kWritesFirst) write_gradient();
      if constexpr (Block::kSharesDs && kLast) {
        ptx::fence_async_shared();
        ds.fill();
        ds.advance();
      }
      // The fence above, if any, also serves the bias.
      if constexpr (V.streams_bias() && kLast && C.ds_replaces_bias == 0)
        Block::kSharesDs ? bias.release() : bias.release_after_loads();
      if constexpr (kLast && C.ds_replaces_bias != 0) bias.advance();
      if constexpr (kLast && V.mapped) walk_.next();  // a map is searched while the products run
    };
    if constexpr (KeyBlock == 0) {
      beside_late_dq<kProducts, true>(start_sums, share_gradient);
    } else {
      turns_.wait();
      start_sums();
      share_gradient();
      ptx::wgmma_wait<0>();
    }
    if constexpr (C.makes_dv != 0) pin(dv_[KeyBlock], rounded_weights_);
    if constexpr (C.makes_dk != 0) pin(dk_[KeyBlock], rounded_gradient_);
    if constexpr (kLast && C.makes_dv != 0) dout.release();
    if constexpr (kLast) q.release();
  }

  // Computes this consumer's blocks of dQ for the tile before, if it has any. `start` starts `Later` more
  // products behind them, and `then` runs once their dS buffer is free. Returns with all products complete.
  template <int Later, bool InTurn = false, class Start, class Then>
  FOVEAL_INLINE void beside_late_dq(Start start, Then then) {
    const bool due = C.dq_route != kNoDq && late_tile_ >= 0;
    if (due && (C.dq_blocks() >= C.warpgroups.consumers || dq_block_ < C.dq_blocks())) {
      ds_reader_.wait_full();
      if constexpr (InTurn) turns_.wait();
      Dq blocks[C.dq_rounds()];
      FOVEAL_UNROLL
      for (int round = 0; round < C.dq_rounds(); ++round) {
        blocks[round].start(dq_block(round), this->ds_tiles[ds_reader_.stage()], this->k_tiles[kv.stage()]);
      }
      start();
      FOVEAL_UNROLL
      for (int round = 0; round < C.dq_rounds(); ++round) await<Later>(blocks[round].values);
      ds_reader_.release();
      then();
      if constexpr (C.dq_in_turns != 0) this->dq_turns.wait_full();
      emit(blocks);
      if constexpr (C.dq_in_turns != 0) this->dq_turns.release();
      ptx::wgmma_wait<0>();
    } else {
      if (due) ds_reader_.advance();
      if (due && C.dq_in_turns != 0) this->dq_turns.advance();
      if constexpr (InTurn) turns_.wait();
      start();
      then();
      ptx::wgmma_wait<0>();
    }
    // Where dQ has fewer blocks than consumers, they take it in turns.
    if (due && C.dq_blocks() < C.warpgroups.consumers)
      dq_block_ = (dq_block_ + C.dq_blocks()) % C.warpgroups.consumers;
  }

  FOVEAL_INLINE int dq_block(int round) const { return dq_block_ + round * C.warpgroups.consumers; }

  FOVEAL_INLINE void emit(const Dq (&blocks)[C.dq_rounds()]) const {
    const Work work = works.read();
    FOVEAL_UNROLL
    for (int round = 0; round < C.dq_rounds(); ++round) {
      if (!Dq::holds_columns(dq_block(round), warp_)) continue;
      if constexpr (C.sums_dq()) {
        blocks[round].add(Dq::sums_of(params.tiles, work.first_tile + late_tile_, dq_block(round), warp_));
      } else if constexpr (C.writes_dq()) {
        const View& dq = params.gradients.q;
        const int query = late_tile_ * kTileQ;
        T* const matrix = dq.matrix<T>(batch_index<V>(problem, work.batch), work.head);
        const typename Dq::Rows rows{matrix + query * dq.row_stride, dq.row_stride,
                                     lesser(work.sequence.q_rows - query, kTileQ), common.factors.scale};
        if (C.dq_route == kDqPaired && ptx::any(work.first_key != 0)) {
          blocks[round].template store<true>(rows, dq_block(round), warp_);
        } else {
          blocks[round].template store<false>(rows, dq_block(round), warp_);
        }
      }
    }
  }

  FOVEAL_INLINE int own_key(int block) const { return (consumer_ * C.key_blocks + block) * kGroupRows; }

  FOVEAL_INLINE ScoreHooks<V, Functions, kTileQ, true> hooks(int key) const {
    const Work work = works.read();
    return {common, work.sequence, work.batch, work.head, work.first_key + key, walk_.tile * kTileQ};
  }

  FOVEAL_INLINE LaneStats lane_stats(StatPlane plane, int block) const {
    return LaneStats::read<kTileQ>(this->stats(), plane, block);
  }

  // From K·Q to P, for the warp's 16 keys from `key` in the tile.
  FOVEAL_INLINE void recompute_weights(int key, const Survey& survey) {
    StreamedBias<V, kTileQ> streamed;
    if constexpr (V.streams_bias()) {
      bias.wait_full();
      this->bias_tiles[bias.stage()].template read<true>(key, streamed);
    }
    hooks(key).apply(weights_, memory_, streamed);
    const bool needs_bounds = !survey.clear_queries.covers({walk_.tile * kTileQ, (walk_.tile + 1) * kTileQ});
    const int has_absent_keys = C.masks_by_warp != 0 ? survey.has_absent_keys : 0;
    // A clear tile takes one branch.
    if ((int{walk_.needs_custom_mask()} | int{needs_bounds} | has_absent_keys) != 0) {
      if (walk_.needs_custom_mask()) hooks(key).mask_custom(weights_);
      if (needs_bounds) {
        hooks(key).mask_bounds(weights_);
      } else if (has_absent_keys != 0) {
        hooks(key).mask_absent_keys(weights_);
      }
    }
    weigh_key_rows<V>(weights_, common.factors, [&](StatPlane plane, int block) FOVEAL_LAMBDA {
      return plane == kLsePlane && block < C.early_stats ? early_lse_[block] : lane_stats(plane, block);
    });
    pin(weights_);
    dout.fence_schedule();  // or the wait for dP would rise above the exponentials
  }

  // From P and dP to the rounded operands: P after dropout, and dS = P * (dP - delta).
  FOVEAL_INLINE void differentiate(int key) {
    differentiate_softmax<V, kTileQ, C.uses_ds != 0>(weights_, gradient_, this->stats(),
                                                     this->keep_bits(key));
    if constexpr (C.makes_dv != 0) {
      rounded_weights_.pack(weights_);
      pin(rounded_weights_);
    }
    if constexpr (C.uses_ds != 0) {
      hooks(key).backpropagate(gradient_, memory_, params.gradients);
      rounded_gradient_.pack(gradient_);
      pin(rounded_gradient_);
    }
  }

  FOVEAL_INLINE void open_keys(const Work& work) {
    FOVEAL_UNROLL
    for (int block = 0; block < C.key_blocks; ++block) {
      dk_[block].clear();
      dv_[block].clear();
    }
    kv.wait_full();
    if constexpr (V.ragged) {
      const Range keys = work.sequence.keys;
      const Range valid = uniform({keys.begin - work.first_key, keys.end - work.first_key});
      if constexpr (C.uses_ds != 0) {
        this->k_tiles[kv.stage()].zero_outside(valid, 0, consumer_, this->v_tiles[kv.stage()]);
      } else {
        this->k_tiles[kv.stage()].zero_outside(valid, 0, consumer_);
      }
    }
    if (V.masks_keys() && ptx::any(work.walk.done() || work.walk.needs_custom_mask())) {
      const KeyMask mask = key_mask<V>(problem, work.batch, work.head);
      this->k_tiles[kv.stage()].zero_hidden(mask, work.first_key, consumer_);
      if constexpr (C.uses_ds != 0) this->v_tiles[kv.stage()].zero_hidden(mask, work.first_key, consumer_);
    }
  }

  FOVEAL_INLINE void close_keys() {
    constexpr bool kStaged = C.stages_results != 0;
    if constexpr (!kStaged) kv.release();
    // Other consumers may zero rows of V, and read all of K for dQ.
    constexpr bool kZeroes = V.ragged || V.masks_keys();
    if constexpr (kStaged && kZeroes) sync_consumers(C.warpgroups.consumers);
    if constexpr (C.makes_dv != 0)
      write_sums(dv_, 1, this->v_tiles, params.gradients.v, params.dv, params.dv_steps);
    if constexpr (kStaged && !kZeroes && C.dq_route != kNoDq) sync_consumers(C.warpgroups.consumers);
    if constexpr (C.makes_dk != 0) {
      write_sums(dk_, common.factors.scale, this->k_tiles, params.gradients.k, params.dk, params.dk_steps);
    }
    if constexpr (kStaged) kv.advance();
    sending_ = kStaged;
  }

  template <int Width, class Tiles>
  FOVEAL_INLINE void write_sums(const Fragment<Width> (&sums)[C.key_blocks], float factor, Tiles tiles,
                                const View& view, const TensorMap& map, const MapSteps& steps) const {
    const Work work = works.read();
    const BatchIndex batch = batch_index<V>(problem, work.batch);
    const int head = problem.group.quotient(work.head);
    FOVEAL_UNROLL
    for (int block = 0; block < C.key_blocks; ++block) {
      const int own = own_key(block) + 16 * warp_;
      const int row = work.sequence.kv_first + work.first_key + own;
      const int rows = work.sequence.kv_rows - work.first_key - own;
      if constexpr (C.cuts_items != 0) {
        add_rows(sums[block], factor, view.matrix<float>(batch, head) + row * view.row_stride,
                 view.row_stride, rows);
        continue;
      }
      PackedFragment<T, Width> rounded;
      rounded.pack(sums[block], factor, factor);
      // The copy engine would run on into the next packed sequence.
      if (C.stages_results != 0 && !(V.ragged && ptx::any(rows < 16))) {
        tiles[kv.stage()].send(own, rounded, corner(map, steps, batch, head, row));
      } else {
        store_rows(rounded, view.matrix<T>(batch, head) + row * view.row_stride, view.row_stride, rows);
      }
    }
  }

  // A step after `close_keys`, when the copy engine has long been done with them.
  FOVEAL_INLINE void release_sent_keys() {
    if (C.stages_results == 0 || !sending_) return;
    ptx::wait_stores_read<0>();
    kv.release_previous();
    sending_ = false;
  }

  const int consumer_, warp_;  // the warp counts within the consumer
  const Turns<C.warpgroups> turns_;
  Pipeline<C.ds_stages> ds_reader_;
  int dq_block_;
  bool sending_ = false;

  typename Block::QueryWalk walk_;
  Survey surveys_[C.key_blocks];
  int late_tile_;  // whose dQ is due; -1 if none

  Fragment<kTileQ> weights_, gradient_;
  ScoreMemory<kTileQ> memory_;
  LaneStats early_lse_[kTileQ / 16];
  PackedFragment<T, kTileQ> rounded_weights_, rounded_gradient_;
  Fragment<C.dim> dk_[C.key_blocks];
  Fragment<C.dim_v> dv_[C.key_blocks];
};

template <BackwardConfig C, Variant V, class Functions>
FOVEAL_INLINE void backward(const BackwardParams& params) {
  static_assert(C.dq_route == kNoDq || C.dq_blocks() < C.warpgroups.consumers ||
                C.dq_blocks() % C.warpgroups.consumers == 0);
  run_block<C.warpgroups, V, BackwardBlock<C, V>, BackwardConsumer<C, V, Functions>>(params);
}

}  // namespace foveal::sm90
