// A consumer's way through a work item, as far as the final scores of its 64 rows.
#pragma once

#include "sm90/forward/block.cuh"

namespace foveal::sm90 {

template <ForwardConfig C, Variant V, class Functions, class Params>
class KeyWalker : protected ForwardBlock<C, V, Params> {
 public:
  FOVEAL_INLINE KeyWalker(const ForwardBlock<C, V, Params>& block, int warp)
      : Block(block), warp_(warp), consumer_(warp / 4), turns_(consumer_) {}

 protected:
  using Block = ForwardBlock<C, V, Params>;
  using Work = typename Block::Work;
  using T = ElementOf<V.element>;
  using Block::bias, Block::common, Block::k, Block::kTileKv, Block::params, Block::q, Block::v, Block::works;
  static constexpr int kDepth = round_up(C.dim, 16);

  // False if no work is left.
  FOVEAL_INLINE bool open_item() {
    works.wait_full();
    const Work work = works.read();
    const Sequence& sequence = work.sequence;
    if (C.keeps_bias != 0 && ptx::any(work.renews_bias)) {
      if (has_bias_) bias.release_after_loads();
      bias.wait_full();
      has_bias_ = true;
    }
    // Rows past the sequence's end are never written, so they need no mask.
    Range queries = Rows<C, V>::queries_of_consumer(work, consumer_);
    queries.end = lesser(queries.end, sequence.q_rows);
    walk_ = work.walk.uniform();
    next_drawn_ = -1;
    own_end_ = ptx::uniform(greater(ceil_div(sequence.keys_of_any(queries).end, kTileKv), walk_.tile + 1));
    clear_keys_ = uniform(sequence.keys_of_all(queries));
    if (ptx::any(queries.empty())) {
      own_end_ = 0;
      if (!walk_.done()) {
        q.wait_full();
        q.release();
      }
    } else if constexpr (C.skips_first_tiles != 0) {
      const int own_begin = ptx::uniform(lesser(sequence.keys_of_any(queries).begin / kTileKv, own_end_ - 1));
      skip_tiles(lesser(own_begin, walk_.end - 1));
    } else if constexpr (Functions::kLabels && C.tile_queries() > kGroupRows) {
      if (walk_.needs_custom_mask()) skip_other_labels(queries);
    }
    return !walk_.done();
  }

  FOVEAL_INLINE bool has_tile() const { return walk_.tile < lesser(walk_.end, own_end_); }

  FOVEAL_INLINE void leave_item() {
    skip_tiles(walk_.end);
    works.release();
  }

  // Lets the tiles pass that only other consumers see.
  FOVEAL_INLINE void skip_tiles(int end) {
    const auto skip = [](auto& pipeline) FOVEAL_LAMBDA {
      pipeline.wait_full();
      pipeline.release();
    };
    for (; walk_.tile < end; walk_.next()) {
      skip(k);
      turns_.wait();
      turns_.pass();
      if constexpr (Block::kStreamsBias) skip(bias);
      if constexpr (V.stages_bias()) skip(this->key_bias);
      skip(v);
    }
  }

  // A tile of queries may start in an earlier document than this consumer's. The last tile is never skipped,
  // since it gives the rows their zeros.
  FOVEAL_INLINE void skip_other_labels(Range queries) {
    const auto labels = hooks().labels();
    const auto own = labels.span_of(queries);
    while (!labels.template meet<kTileKv>(own, first_key())) {
      auto next = walk_;
      next.next();
      if (next.tile >= lesser(walk_.end, own_end_)) break;
      skip_tiles(walk_.tile + 1);
    }
  }

  // The warp's first.
  FOVEAL_INLINE int query(const Work& work) const { return Rows<C, V>::query(work, warp_); }

  FOVEAL_INLINE void take_bias() {
    if constexpr (V.stages_bias()) this->key_bias.wait_full();
    if constexpr (Block::kStreamsBias) bias.wait_full();
    if constexpr (V.streams_bias())
      this->bias_tiles[C.keeps_bias != 0 ? walk_.tile : bias.stage()].template read<false>(16 * warp_, bias_);
  }
  FOVEAL_INLINE void release_bias() {
    if constexpr (Block::kStreamsBias) bias.release_after_loads();
  }

  FOVEAL_INLINE void start_scores() {
    start_product<T, kDepth>(scores_, this->q_tiles[q.stage()].from(consumer_ * kGroupRows).depth_across(),
                             this->k_tiles[k.stage()].depth_across());
  }

  // Rows of a tile.
  FOVEAL_INLINE Range valid_keys(int tile) const {
    const Range keys = works.read().sequence.keys;
    return uniform({keys.begin - tile * kTileKv, keys.end - tile * kTileKv});
  }
  // Whether causal, a window or a length hides some of the current tile.
  FOVEAL_INLINE bool needs_bounds() const {
    return !clear_keys_.covers({first_key(), first_key() + kTileKv});
  }

  // Of a tile of K or V that has arrived.
  template <class Tile>
  FOVEAL_INLINE void zero_masked_keys(Tile tile, int number) const {
    const Work work = works.read();
    tile.zero_hidden(key_mask<V>(common.problem, work.batch, work.head), number * kTileKv, consumer_);
  }

  FOVEAL_INLINE void draw_keep_bits() {
    if constexpr (V.dropout) {
      const Work work = works.read();

      if constexpr (V.dropout_straddles) {
        keep_.draw_along(work.stream, common.threshold, common.problem.offsets, query(work), first_key(),
                         walk_.tile == next_drawn_, shared_word_);
        next_drawn_ = walk_.tile + 1;
      } else {
        keep_.template draw<false>(work.stream, common.threshold, common.problem.offsets, query(work),
                                   first_key());
      }
      pin(keep_);  // drawn while the product runs
    }
  }

  // With a map, these are found while the scores' product runs. Later they would delay the softmax. More than
  // two consumers have no registers for them.
  static constexpr bool kLooksAhead = V.mapped && C.warpgroups.consumers <= 2;
  struct Outlook {
    u32 is_masked;
    Walk<V.mapped> next;
  };
  FOVEAL_INLINE Outlook look_ahead() const {
    Outlook outlook{1, walk_};
    if constexpr (kLooksAhead) {
      outlook.is_masked = u32{walk_.needs_custom_mask()} | u32{needs_bounds()};
      ptx::pin(outlook.is_masked);
      outlook.next.next();
    }
    return outlook;
  }

  // Once the scores are final: a failed speculation makes them again.
  FOVEAL_INLINE void release_key_bias() {
    if constexpr (V.stages_bias()) this->key_bias.release();
  }

  template <class Values>
  FOVEAL_INLINE void drop(Values& values) {
    if constexpr (V.dropout) keep_.drop(values);
  }

  // It reads the work afresh each time, which keeps that out of the registers.
  FOVEAL_INLINE ScoreHooks<V, Functions, kTileKv, false> hooks() const {
    const Work work = works.read();
    return {common, work.sequence, work.batch, Rows<C, V>::head(work, warp_), query(work), first_key()};
  }

  FOVEAL_INLINE void modify_scores(ScoreMemory<kTileKv>& memory, bool may_be_masked = true) {
    hooks().apply(scores_, memory, bias_, this->key_bias.address());
    if (!may_be_masked) return;
    if (walk_.needs_custom_mask()) hooks().mask_custom(scores_);
    if (needs_bounds()) hooks().mask_bounds(scores_);
  }

  const int warp_, consumer_;  // counted among the consumers
  const Turns<C.warpgroups> turns_;
  Walk<V.mapped> walk_;
  Fragment<kTileKv> scores_;

 private:
  FOVEAL_INLINE int first_key() const { return walk_.tile * kTileKv; }

  int own_end_;       // this consumer sees no tile from here on
  Range clear_keys_;  // keys that all its queries see
  bool has_bias_ = false;
  StreamedBias<V, kTileKv> bias_;
  KeepBits<kTileKv> keep_;
  int next_drawn_;  // the tile whose keep bits start in `shared_word_`
  u32 shared_word_;
};

}  // namespace foveal::sm90
