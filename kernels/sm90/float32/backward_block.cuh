// What the warpgroups of the float32 backward kernel share: its buffers, and the way through an item. Also
// the pass before that kernel.
#pragma once

#include "formula/gradient.cuh"
#include "work/query_pass.cuh"

#include "sm90/float32/source.cuh"

namespace foveal::sm90 {

template <Float32BackwardConfig C, Variant V>
struct Float32BackwardBlock : BlockFrame<Float32Params, 0> {
  using Layout = Float32BackwardLayout;
  static constexpr Layout kLayout{C};
  static_assert(Layout::kStatBytes == stat_planes(V) * kFloat32Tile * 4);

  // A tile of queries, of one of the heads that share the item's keys.
  struct Step {
    int head;
    Walk<V.mapped> walk;

    FOVEAL_INLINE bool done() const { return walk.done(); }
    FOVEAL_INLINE int first_query() const { return walk.tile * kFloat32Tile; }
  };

  const LimbTile<C.dim, C.limbs> k_tiles{base + kLayout.k};
  const LimbTile<C.dim_v, C.limbs> v_tiles{base + kLayout.v};
  const LimbTile<C.dim, C.limbs> q_tiles{base + kLayout.q};
  const LimbTile<C.dim_v, C.limbs> dout_tiles{base + kLayout.dout};
  const LimbTile<kFloat32Tile, C.limbs> ds_tile{base + kLayout.ds};
  WorkQueue<Float32Work> works{base + kLayout.control};
  Pipeline<C.kv_stages> k{base + kLayout.control, 1};
  Pipeline<C.kv_stages> v{base + kLayout.control, 2};
  Pipeline<C.q_stages> q{base + kLayout.control, 3};
  Pipeline<C.q_stages> dout{base + kLayout.control, 4};
  Pipeline<Layout::kNoteStages> notes{base + kLayout.control, 5};

  FOVEAL_INLINE void initialise() const {
    works.initialise(1, 12);
    k.initialise(4, 8);
    v.initialise(4, 4);
    q.initialise(4, 8);
    dout.initialise(4, 8);
    notes.initialise(V.dropout ? 5 : 1, 8);
  }

  FOVEAL_INLINE u32 stats() const { return base + kLayout.notes + notes.stage() * Layout::kNoteBytes; }
  FOVEAL_INLINE u32 keep_bits() const { return stats() + Layout::kStatBytes; }

  FOVEAL_INLINE Step first_step() const {
    return first_step_from(ptx::uniform(works.read().item.head) * problem.group.value);
  }
  FOVEAL_INLINE Step step_after(Step step) const {
    step.walk.next();
    return step.done() ? first_step_from(step.head + 1) : step;
  }

  FOVEAL_INLINE void produce(int warp) {
    produce_items<V, true>(works, common, kFloat32Tile, warp, [&]() FOVEAL_LAMBDA { produce_item(warp); });
  }

 private:
  FOVEAL_INLINE void produce_item(int warp) {
    const auto keys = [&](auto& writer, auto ring, const View& view) FOVEAL_LAMBDA {
      return Delivery{writer, ring, [&]() FOVEAL_LAMBDA {
                        const Float32Work work = works.read();
                        return work.keys<V>(problem, view, work.item.head, work.item.tile * kFloat32Tile);
                      }};
    };
    Step step = first_step();
    const auto queries = [&](auto& writer, auto ring, const View& view) FOVEAL_LAMBDA {
      return Delivery{writer, ring, [&]() FOVEAL_LAMBDA {
                        return works.read().template queries<V>(problem, view, step.head, step.first_query());
                      }};
    };
    if (step.done()) return;
    deliver(keys(v, v_tiles, problem.v), keys(k, k_tiles, problem.k));
    for (; !step.done(); step = step_after(step)) {
      produce_notes(step, warp);
      deliver(queries(dout, dout_tiles, params.gradients.out), queries(q, q_tiles, problem.q));
    }
  }

  FOVEAL_INLINE Step first_step_from(int head) const {
    const Float32Work work = works.read();
    const WorkItem& item = work.item;
    const int key = item.tile * kFloat32Tile;
    // With no sum to start from zero, every row of dQ must come from here.
    const Range queries = C.dq_route == kDqDirect ? Range{0, work.sequence.q_rows}
                                                  : work.sequence.queries_of_any({key, key + kFloat32Tile});
    for (const int end = (ptx::uniform(item.head) + 1) * problem.group.value; head < end; ++head) {
      const TileBits* const bits = common.tile_map.row(batch_index<V>(problem, item.batch), head, item.slot);
      const Step step{head, Walk<V.mapped>::over(queries, kFloat32Tile, bits).uniform()};
      if (!step.done()) return step;
    }
    return {};
  }

  FOVEAL_INLINE void produce_notes(const Step& step, int warp) {
    const Float32Work work = works.read();
    const Sequence& sequence = work.sequence;
    notes.wait_empty();
    if (warp == 0 && ptx::elect_one()) {
      const i64 tile = step.walk.tile + params.tiles.first(problem, V.ragged && problem.packed(), sequence,
                                                           work.item.batch, step.head, kFloat32Tile);
      ptx::load_bytes(stats(), params.tiles.stats + tile * (Layout::kStatBytes / 4), Layout::kStatBytes,
                      notes.expect(Layout::kStatBytes));
    }
    ptx::sync_warp();
    if constexpr (V.dropout) {
      draw_tile_bits<V, kFloat32Tile, kFloat32Tile, kGroupThreads>(
          keep_bits(), stream_of(problem, work.item.batch, step.head), common.threshold, problem.offsets,
          step.first_query(), work.item.tile * kFloat32Tile);
      notes.fill();
    }
    notes.advance();
  }
};

template <Float32BackwardConfig C, Variant V>
FOVEAL_INLINE void prepare_backward_float32(const QueryPassParams& params) {
  prepare_queries<kFloat32Tile, C.dim_v, V>(params, [&](const auto& tile, int threads) FOVEAL_LAMBDA {
    constexpr int kRuns = C.dim / 4;
    for (int n = ptx::thread_index(); C.dq_route == kDqSummed && n < tile.rows * kRuns; n += threads)
      ptx::store(
          reinterpret_cast<Floats4*>(tile.template row<float>(params.gradients.q, n / kRuns)) + n % kRuns,
          {});
  });
}

}  // namespace foveal::sm90
