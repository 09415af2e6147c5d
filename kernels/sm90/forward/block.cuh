// The buffers and the producer of the kernels that keep a tile of queries and walk its keys: the forward
// kernel, and those of backward/gradient_walker.cuh.
//
// Warp 0 finds the work and starts the copies: Q once for a work item, then K, bias and V for each tile. With
// pages the other warps help with K and V. Warp 1 brings a bias that all queries share.
#pragma once

#include "core/access.cuh"
#include "formula/row_stats.cuh"
#include "sm90/forward/rows.cuh"
#include "sm90/gathered_keys.cuh"
#include "sm90/key_bias.cuh"
#include "work/search.cuh"

namespace foveal::sm90 {

template <ForwardConfig C, Variant V, class Params>
struct ForwardBlock : BlockFrame<Params> {
  using Work = QueryWork<V>;
  static constexpr int kTileQ = C.tile_q();
  static constexpr int kQueries = C.tile_queries();
  static constexpr int kTileKv = C.tile_kv;
  static constexpr ForwardLayout kLayout{C, V};
  static constexpr int kMaps = C.gathers != 0 ? 1 : C.eight_bit != 0 ? 2 : 3 + C.holds_dout;
  static constexpr bool kStreamsBias = V.streams_bias() && C.keeps_bias == 0;
  static constexpr bool kAudits = V.ragged && C.holds_dout == 0;
  static constexpr int kWalkers = greater(C.loaders, V.stages_bias() ? 2 : 1);  // of the producer's warps

  using Frame = BlockFrame<Params>;
  using Frame::base, Frame::common, Frame::params, Frame::problem;
  const SharedTile<kTileQ, C.qk_columns()> q_tiles{base + kLayout.q};
  const SharedTile<kTileQ, C.dim_v> dout_tiles{base + kLayout.dout};
  const SharedTile<kTileKv, C.qk_columns()> k_tiles{base + kLayout.k};
  const SharedTile<C.v_rows(), C.v_columns()> v_tiles{base + kLayout.v};
  const SharedTile<kTileQ, kTileKv * V.bias_words()> bias_tiles{base + kLayout.bias};
  const SharedTile<16, C.dim_v> out_tiles{base + kLayout.out};  // one for each warp
  WorkQueue<Work> works{base + kLayout.control};
  Pipeline<C.q_stages> q{base + kLayout.control, 1};
  Pipeline<C.k_stages> k{base + kLayout.control, 2};
  Pipeline<C.v_stages> v{base + kLayout.control, 3};
  Pipeline<C.keeps_bias != 0 ? 1 : C.bias_stages> bias{base + kLayout.control, 4};
  KeyBias<V, kTileKv> key_bias{{base + kLayout.control, 5}, base + kLayout.key_bias};

  FOVEAL_INLINE void initialise() const {
    constexpr int kReaders = 4 * C.warpgroups.consumers;
    works.initialise(1, kReaders + kWalkers - 1);
    if constexpr (V.stages_bias()) key_bias.initialise(1, kReaders);
    q.initialise(1, kReaders);
    k.initialise(C.loaders, kReaders);
    v.initialise(C.loaders, kReaders);
    bias.initialise(1, kReaders);
  }

  FOVEAL_INLINE bool has_work() const {
    if constexpr (C.settles != 0) return any_tile_needs_settling<C.warpgroups.threads()>(params.tiles);
    return true;
  }

  FOVEAL_INLINE void produce(int warp) {
    if (warp == 0) {
      find_work();
    } else if (kWalkers > 1 && warp < kWalkers) {
      works.for_each([&](const Work& work) FOVEAL_LAMBDA { walk_keys<false>(work, works.slot(), warp); });
    }
  }

 private:
  FOVEAL_INLINE void find_work() {
    const Schedule& schedule = common.schedule;
    ptx::Coordinates kept{0, -1};  // the bias in shared memory
    // In a packed call with a cache, short sequences are left to the decoding kernel.
    int long_tiles = -1;
    if constexpr (V.cached) long_tiles = problem.packed() ? ptx::uniform(long_sequences().count()) : -1;
    const auto take = [&](int index) FOVEAL_LAMBDA {
      WorkItem item{};
      if (!schedule.template find < V.ragged && !V.cached > (index, problem, kQueries, item)) return;
      // Boundaries that fall can make more tiles than the schedule has.
      do {
        produce_item(item, long_tiles, kept);
      } while (V.cached && C.splits == 0 && (item.slot += schedule.tiles) < long_tiles);
    };
    if constexpr (C.keeps_bias != 0) {
      // A block has the same tile of queries, of a run of units that mostly share their bias.
      const i64 runs = ptx::block_count() / schedule.tiles;
      const int run = ptx::block_index() / schedule.tiles;
      const auto end = static_cast<int>((run + 1) * i64{schedule.units} / runs);
      for (auto unit = static_cast<int>(run * i64{schedule.units} / runs); unit < end; ++unit)
        take(unit * schedule.tiles + ptx::block_index() % schedule.tiles);
      works.publish({});
    } else if constexpr (V.cached) {
      const int tiles = long_tiles < 0 ? schedule.tiles : lesser(long_tiles, schedule.tiles);
      if (C.splits != 0 && long_tiles >= 0) close_slots(tiles);
      take_prompts(tiles, take);
    } else if (takes_marked_items()) {
      if constexpr (C.settles != 0) take_marked_items(take);
    } else {
      take_items(works, schedule, schedule.items, take);
    }
  }

  // Tells the merge that no tile has the slots from here on.
  FOVEAL_INLINE void close_slots(int tiles) const {
    const Splitting& splitting = params.splitting;
    FOVEAL_NO_UNROLL
    for (int slot = slot_of(tiles * splitting.most_splits, 32 * ptx::block_index() + lane_index());
         slot < slot_of(splitting.partitions, 0); slot += 32 * ptx::block_count())
      ptx::store(&splitting.partials[slot].count, -1);
  }

  // Only the first `tiles` of each unit exist.
  template <class Take>
  FOVEAL_INLINE void take_prompts(int tiles, Take take) {
    const Schedule& schedule = common.schedule;
    const int live = tiles * schedule.section_units.value;  // of a section's items
    const int items = schedule.section_items.quotient(schedule.items) * live;
    take_items(works, schedule, items, [&](int index) FOVEAL_LAMBDA {
      take(ptx::uniform(index / live * schedule.section_items.value + index % live));
    });
  }

  // To ask the counter for an item, and find that it needs no settling, takes as long as a few tiles.
  FOVEAL_INLINE bool takes_marked_items() const {
    if constexpr (C.settles != 0) return few_tiles_need_settling(params.tiles);
    return false;
  }

  // Blocks take items in turn, and each lane looks at one.
  template <class Take>
  FOVEAL_INLINE void take_marked_items(Take take) {
    const int blocks = ptx::block_count();
    for (int first = ptx::block_index(); first < common.schedule.items; first += 32 * blocks) {
      const int index = first + lane_index() * blocks;
      WorkItem item{};
      bool marked = index < common.schedule.items &&
                    common.schedule.template find<V.ragged>(index, problem, kQueries, item);
      if (marked) {
        const Work work = Work::of(problem, item, kQueries);
        marked = work.live && rows_of(work).are_marked(kTileQ);
      }
      for (u32 lanes = ptx::ballot(marked); lanes != 0; lanes &= lanes - 1)
        take(first + ptx::lowest_bit(lanes) * blocks);
    }
    works.publish({});
  }

  FOVEAL_INLINE WarpRows<V> rows_of(const Work& work) const {
    return {problem, params.tiles, work.sequence, work.batch, work.head, work.first_query};
  }

  FOVEAL_INLINE LongSequences long_sequences() const {
    return {problem, params.splitting.least_queries, kQueries};
  }

  // The schedule's head is a split of the keys, of a group of packed heads.
  FOVEAL_INLINE void produce_item(WorkItem item, int long_tiles, ptx::Coordinates& kept) {
    int split = 0;
    int partition = 0;
    if constexpr (C.splits != 0) {
      split = params.packing.groups.quotient(item.head);
      item.head = params.packing.groups.remainder(item.head);
      partition = ((problem.packed() ? 0 : item.batch * common.schedule.tiles) + item.slot) *
                      params.splitting.most_splits +
                  split;
      if (lane_index() == 0) ptx::store(&params.splitting.partials[slot_of(partition, item.head)].count, 0);
    }
    if constexpr (V.cached) {
      if (long_tiles >= 0 && !find_long_sequence(item, long_tiles)) return;
    }
    Work work = Work::of(problem, item, kQueries);
    if (!work.live) return;
    if constexpr (C.settles != 0) {
      if (!rows_of(work).need_settling(kTileQ)) return;
    }
    if constexpr (C.packed_heads > 1) {
      const int first = params.packing.parts.quotient(item.head) * problem.group.value;
      work.head = first + params.packing.first_head(item.head);
      work.last_head = first + problem.group.value - 1;
    }
    work.template find_keys<kAudits>(common, item.slot, kQueries, kTileKv);
    if constexpr (C.splits != 0) {
      if (!take_split(work, split, partition, item.head)) return;
    }
    if constexpr (C.widens != 0) find_scales(work);
    load_tiles(work, kept);
  }

  // Those of a sequence whose keys are not read may be anything.
  FOVEAL_INLINE void find_scales(Work& work) const {
    work.scales = {1, 1};
    if (work.sequence.keys_of_any({work.first_query, work.first_query + kQueries}).empty()) return;
    Fault fault;
    const int head = problem.group.quotient(work.head);
    work.scales = {checked_scale<Access<float>>(fault, problem.cache, false, work.batch, head),
                   checked_scale<Access<float>>(fault, problem.cache, true, work.batch, head)};
    work.faulty |= report_from_warp(problem.faults, fault);
  }

  FOVEAL_INLINE bool find_long_sequence(WorkItem& item, int long_tiles) const {
    if (item.slot >= long_tiles) return false;
    const PackedTile found = long_sequences()[item.slot];
    item = {found.batch, item.head, found.tile, 0};
    if constexpr (V.mapped) {  // which is numbered by slots
      const Range rows = packed_rows(problem.bounds.cu_seqlens_q, found.batch, problem.batch, problem.seq_q);
      item.slot = rows.begin / kQueries + found.batch + 1 + found.tile;
    }
    return true;
  }

  FOVEAL_INLINE int slot_of(int partition, int group) const {
    return partition * params.packing.groups.value + group;
  }

  // Narrows the walk to one split. False if the keys are too few to have it.
  FOVEAL_INLINE bool take_split(Work& work, int split, int partition, int group) const {
    const int tiles = work.walk.end - work.walk.tile;
    const int splits = params.splitting.splits_of(tiles);
    work.slot = -1;
    if (split >= splits || splits == 1) return split == 0;
    work.walk = work.walk.part(tiles_of_split(tiles, split, splits));
    work.slot = slot_of(partition, group);
    if (lane_index() == 0) {
      ptx::store(params.splitting.partials + work.slot,
                 {splits, partition - split, work.batch, work.sequence.q_first + work.first_query,
                  lesser(work.sequence.q_rows - work.first_query, kQueries)});
    }
    return true;
  }

  FOVEAL_INLINE Corner bias_at(const Work& work, int tile) const {
    return corner(common, kBias, batch_index<V>(problem, work.batch), work.head, work.first_query,
                  tile * kTileKv * V.bias_words());
  }

  FOVEAL_INLINE void load_tiles(Work& work, ptx::Coordinates& kept) {
    const u32 published = works.slot();
    const ptx::Coordinates at = bias_at(work, 0).at;
    work.renews_bias =
        C.keeps_bias != 0 && (at.row != kept.row || at.head != kept.head || at.batch != kept.batch);
    works.publish(work);
    if (work.renews_bias) {
      kept = at;
      bias.load(C.bias_stages * bias_tiles.kBytes, [&](int /*stage*/, u32 barrier) FOVEAL_LAMBDA {
        FOVEAL_NO_UNROLL
        for (int tile = 0; tile < C.bias_stages; ++tile) bias_tiles[tile].load(bias_at(work, tile), barrier);
      });
    }
    q.load(q_tiles.kBytes + C.holds_dout * dout_tiles.kBytes, [&](int stage, u32 barrier) FOVEAL_LAMBDA {
      Rows<C, V>::load(q_tiles[stage], common, kQ, work, barrier);
      if constexpr (C.holds_dout != 0) Rows<C, V>::load(dout_tiles[stage], common, kOut, work, barrier);
    });
    walk_keys<true>(work, published, 0);
  }

  FOVEAL_INLINE auto source_of(const Work& work, u32 published, int warp) const {
    if constexpr (C.gathers != 0) {
      return GatheredKeys<C, V>({params, work, published, warp});
    } else if constexpr (C.page_rows != 0) {
      return PagedKeys<C, V>{params, work, published, warp};
    } else if constexpr (C.eight_bit != 0) {
      return EightBitKeys<V>{{common, work}, params.eight_bit};
    } else {
      return ContiguousKeys<V>{common, work};
    }
  }

  // `Leads`: by warp 0.
  template <bool Leads>
  FOVEAL_INLINE void walk_keys(const Work& work, u32 published, int warp) {
    const bool loads = Leads || C.loaders > 1;
    auto source = source_of(work, published, warp);
    for (auto walk = Leads ? work.walk : work.walk.uniform(); !walk.done(); walk.next()) {
      if (loads) source.seek(walk.tile * kTileKv);
      if (loads) source.load(k, k_tiles, kK);
      if constexpr (Leads && kStreamsBias)
        load_next(bias, bias_tiles, bias_at(work, walk.tile), bias_eviction(common));
      if (V.stages_bias() && !Leads && warp == 1)
        key_bias.bring(problem, work.batch, work.head, walk.tile * kTileKv);
      if (loads) source.load(v, v_tiles, kV);
    }
    if constexpr (C.gathers != 0) source.finish(*this);
  }
};

}  // namespace foveal::sm90
