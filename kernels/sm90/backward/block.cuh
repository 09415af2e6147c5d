// The buffers of the backward kernel, and the producer warpgroup that fills and drains them.
//
// Warp 0 finds the work and starts every load. Warp 1 stores dS where it is a bias's gradient. Warps 2 and
// 3 draw dropout's bits, which travel with Q. Those that are spare look after dQ's sums.
#pragma once

#include "formula/gradient.cuh"
#include "sm90/backward/dq_turns.cuh"

namespace foveal::sm90 {

template <BackwardConfig C, Variant V>
struct BackwardBlock : BlockFrame<BackwardParams> {
  static constexpr int kTileQ = C.tile_q;
  static constexpr int kTileKv = C.tile_kv();
  static constexpr BackwardLayout kLayout{C, V};
  static constexpr bool kSharesDs = C.shares_ds(V);
  static constexpr bool kStoresDs = V.streamed_gradient() >= 0;
  static constexpr int kStatBytes = stat_planes(V) * kTileQ * 4;
  static constexpr int kDropoutWarps = V.dropout ? 2 : 0;
  static constexpr int kZeroingWarps = C.dq_zeroing != kNoZeroing ? 1 : 0;
  using QueryWalk = Choose<C.dq_in_turns != 0, FallingWalk, Walk<V.mapped>>;
  static_assert(C.dq_in_turns == 0 || !(V.mapped || V.dropout));

  // The query tiles of one head that see a tile of keys. The heads of a group follow each other.
  struct alignas(16) Work {
    QueryWalk walk;
    int first_key;
    int batch, head;
    int index;  // in the schedule
    bool live, opens_group, closes_group;
    i64 first_tile;  // in QueryTiles
    Words2 stream;
    Sequence sequence;
  };

  const SharedTile<kTileKv, C.dim> k_tiles{base + kLayout.k};
  const SharedTile<kTileKv, C.dim_v> v_tiles{base + kLayout.v};
  const SharedTile<kTileQ, C.dim> q_tiles{base + kLayout.q};
  const SharedTile<kTileQ, C.dim_v> dout_tiles{base + kLayout.dout};
  const SharedTile<kTileQ, kTileKv * V.bias_words()> bias_tiles{base + kLayout.bias};
  const SharedTile<kTileQ, kTileKv> ds_tiles{base + kLayout.ds};
  WorkQueue<Work> works{base + kLayout.control};
  Pipeline<C.kv_stages> kv{base + kLayout.control, 1};
  Pipeline<C.q_stages> q{base + kLayout.control, 2};
  Pipeline<C.dout_stages> dout{base + kLayout.control, 3};
  Pipeline<C.ds_replaces_bias != 0 ? C.ds_stages : C.bias_stages> bias{base + kLayout.control, 4};
  Pipeline<C.ds_stages> ds{base + kLayout.control, 5};
  DqTurns dq_turns{base + kLayout.control, 6};

  FOVEAL_INLINE void initialise() const {
    constexpr int kWarps = 4 * C.warpgroups.consumers;
    constexpr int kDqWarps = C.dq_route == kNoDq ? 0 : lesser(4 * C.dq_blocks(), kWarps);
    works.initialise(1, kWarps + kDropoutWarps + int{kStoresDs} + kZeroingWarps + 2 * C.dq_in_turns);
    kv.initialise(1 + kZeroingWarps, kWarps);
    q.initialise(1 + kDropoutWarps, kWarps);
    dout.initialise(1, kWarps);
    bias.initialise(1, kWarps);
    if constexpr (kSharesDs) ds.initialise(kWarps, kDqWarps + int{kStoresDs});
    if constexpr (C.dq_in_turns != 0) dq_turns.initialise(2, kDqWarps);
  }

  FOVEAL_INLINE u32 stats() const { return base + kLayout.stats + q.stage() * kStatBytes; }
  // 16 bits for each query, in the order of the statistics, for the 16 keys from `key`.
  FOVEAL_INLINE u32 keep_bits(int key) const {
    return base + kLayout.keep + (q.stage() * kTileKv + key) * (kTileQ / 8);
  }

  FOVEAL_INLINE void produce(int warp) {
    constexpr Range kSpare = spare_warps(V, C.dq_in_turns);
    if (warp == 0) {
      load_all();
    } else if (warp < kSpare.begin) {
      if constexpr (kStoresDs) store_ds();
    } else if (warp >= kSpare.end) {
      if constexpr (V.dropout) draw_keep_bits();
      if constexpr (C.dq_in_turns != 0)
        warp == 2 ? await_turns<C>(params, works, dq_turns) : pass_turns<C>(params, works, dq_turns);
    } else if (warp == kSpare.begin) {
      if constexpr (C.dq_zeroing != kNoZeroing) zero_sums();
    } else if constexpr (C.dq_zeroing == kZeroesAndFinishes) {
      finish_summed_tiles<C, V>(params, kSpare.end - 1 - warp, kSpare.end - 1 - kSpare.begin);
    }
  }

 private:
  FOVEAL_INLINE void load_all() {
    const Schedule& schedule = common.schedule;
    take_items<C.dq_in_turns != 0>(works, schedule, schedule.items, [&](int index) FOVEAL_LAMBDA {
      WorkItem item{};
      if (!schedule.find<V.ragged, true>(index, problem, kTileKv, item)) return;
      if constexpr (C.keeps_step != 0) keep_step(params.arrived + schedule.unit_of(index));
      load_item(item, index);
      if constexpr (C.dq_route == kDqPaired) load_item({item.batch, item.head, 1, 1}, index);
    });
  }

  // Not for ever: the others may not be running yet.
  FOVEAL_INLINE void keep_step(int* arrived) const {
    int count = take_ticket(arrived) + 1;
    FOVEAL_NO_UNROLL
    for (int poll = 0; poll < C.keeps_step && count < common.schedule.tiles; ++poll) {
      ptx::pause();
      count = peek(arrived);
    }
  }

  FOVEAL_INLINE void load_item(const WorkItem& item, int index) {
    const Sequence sequence = sequence_of<V.lengths()>(problem, item.batch);
    const int key = item.tile * kTileKv;
    if (V.ragged && key >= sequence.kv_rows) {
      if constexpr (C.dq_zeroing == kZeroesAndFinishes) report_item(params, index);
      return;
    }
    const BatchIndex batch = batch_index<V>(problem, item.batch);
    // With no float32 sum to start from zero, every row of dQ must come from here.
    Range queries =
        C.writes_dq() && key == 0 ? Range{0, sequence.q_rows} : sequence.queries_of_any({key, key + kTileKv});
    int kv_head = item.head;
    Range heads{item.head * problem.group.value, (item.head + 1) * problem.group.value};
    if constexpr (C.cuts_items != 0) {
      const ItemParts& cut = params.parts;
      const int first_head = cut.query_parts.quotient(item.head) * cut.heads;
      const int first_query = cut.query_parts.remainder(item.head) * cut.queries;
      kv_head = cut.parts.quotient(item.head);
      heads = {first_head, first_head + cut.heads};
      queries = {greater(queries.begin, first_query), lesser(queries.end, first_query + cut.queries)};
      if (C.dq_zeroing == kNoZeroing && queries.empty()) return;
    }
    for (int head = heads.begin; head < heads.end; ++head) {
      auto walk = QueryWalk::over(queries, kTileQ, common.tile_map.row(batch, head, item.slot));
      const i64 first_tile =
          params.tiles.first(problem, V.ragged && problem.packed(), sequence, item.batch, head, kTileQ);
      const Words2 stream = V.dropout ? stream_of(problem, item.batch, head) : Words2{};
      works.publish({walk, key, item.batch, head, index, true, head == heads.begin, head + 1 == heads.end,
                     first_tile, stream, sequence});
      if (head == heads.begin) load_keys(batch, kv_head, sequence.kv_first + key);
      for (; !walk.done(); walk.next()) {
        const int query = walk.tile * kTileQ;
        const int row = sequence.q_first + query;
        load_queries(corner(common, kQ, batch, head, row), first_tile + walk.tile);
        load_next(dout, dout_tiles, corner(common, kOut, batch, head, row));
        if constexpr (V.streams_bias())
          load_bias(corner(common, kBias, batch, head, query, key * V.bias_words()));
      }
    }
  }

  FOVEAL_INLINE void load_bias(Corner from) {
    if constexpr (C.ds_replaces_bias != 0) {
      ds.wait_empty();
      ds.advance();
    } else {
      bias.wait_empty();
    }
    if (ptx::elect_one())
      bias_tiles[bias.stage()].load(from, bias.expect(bias_tiles.kBytes), bias_eviction(common));
    bias.advance();
  }

  FOVEAL_INLINE void load_keys(const BatchIndex& batch, int kv_head, int row) {
    const Corner keys = corner(common, kK, batch, kv_head, row);
    const Corner values = corner(common, kV, batch, kv_head, row);
    if (C.kv_stages == 1 && ptx::elect_one()) {
      // The only buffer is in use for some time yet.
      k_tiles.prefetch(keys);
      if constexpr (C.uses_ds != 0) v_tiles.prefetch(values);
    }
    kv.load(k_tiles.kBytes + (C.uses_ds != 0 ? v_tiles.kBytes : 0),
            [&](int stage, u32 barrier) FOVEAL_LAMBDA {
              k_tiles[stage].load(keys, barrier);
              if constexpr (C.uses_ds != 0) v_tiles[stage].load(values, barrier);
            });
  }

  FOVEAL_INLINE void load_queries(Corner from, i64 tile) {
    q.load(q_tiles.kBytes + kStatBytes, [&](int stage, u32 barrier) FOVEAL_LAMBDA {
      q_tiles[stage].load(from, barrier);
      ptx::load_bytes(stats(), params.tiles.stats + tile * (kStatBytes / 4), kStatBytes, barrier);
    });
  }

  // An item's keys count as loaded only once its sums are zero.
  FOVEAL_INLINE void zero_sums() {
    SumZeroer<C> zeroer(params);
    int before = -1;
    works.for_each([&](const Work& work) FOVEAL_LAMBDA {
      if (!ptx::any(work.opens_group)) return;
      const int index = ptx::uniform(work.index);
      zeroer.await_unit_of(index);
      kv.wait_empty();
      kv.fill();
      kv.advance();
      if constexpr (C.dq_zeroing == kZeroesAndFinishes) {
        static_assert(C.kv_stages <= 2);
        if constexpr (C.kv_stages == 2) kv.wait_empty();  // the item before has left its buffer
        if (before >= 0) report_item(params, before);
        before = index;
      }
      zeroer.run_ahead_of(index);
    });
    zeroer.close();
  }

  FOVEAL_INLINE void store_ds() {
    works.for_each([&](Work work) FOVEAL_LAMBDA {
      const BatchIndex batch = batch_index<V>(problem, work.batch);
      for (; !work.walk.done(); work.walk.next()) {
        ds.wait_full();
        if (ptx::elect_one()) {
          ds_tiles[ds.stage()].store(corner(params.dbias, params.dbias_steps, batch, work.head,
                                            work.walk.tile * kTileQ, work.first_key),
                                     ptx::Eviction::kFirst);
          ptx::wait_stores_read<0>();
        }
        ds.release();
      }
    });
  }

  FOVEAL_INLINE void draw_keep_bits() {
    works.for_each([&](Work work) FOVEAL_LAMBDA {
      for (; !work.walk.done(); work.walk.next()) {
        q.wait_empty();
        draw_tile_bits<V, kTileQ, kTileKv, 32 * kDropoutWarps>(keep_bits(0), work.stream, common.threshold,
                                                               problem.offsets, work.walk.tile * kTileQ,
                                                               work.first_key);
        q.fill();
        q.advance();
      }
    });
  }
};

}  // namespace foveal::sm90
