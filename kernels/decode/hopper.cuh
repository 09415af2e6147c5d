// Attention from a cache for wide heads with many rows, as in latent attention, by Hopper's products.
//
// A block has 64 rows, and two warpgroups that sum half of the output's columns each. The second's half waits
// until the first has started the next scores, so that it runs beside their softmax:
//
//   first warpgroup    S1 = Q·K1    | softmax, P1       | O += P1·V1, left | S2 = Q·K2    | softmax, P2
//   second warpgroup   copy early 2 | O += P0·V0, right | copy late 2      | copy early 3 | O += P1·V1, right
//
// Shared memory holds Q and two tiles, and no more. So the second warpgroup copies a tile in two parts. The
// late part is the right half of V, whose buffer is free last, and the early part is the rest.
#pragma once

#include "decode/worker.cuh"
#include "sm90/product.cuh"
#include "sm90/tile.cuh"

namespace foveal::decode {

// The halves start at whole slabs, so they may overlap.
template <Config C>
struct Halves {
  static constexpr int kWidth = round_up(C.dim_v, 128) / 2;
  static constexpr float kUnit = 1;

  static FOVEAL_INLINE int first_column() { return own_slice<C>() * (round_up(C.dim_v, 64) - kWidth); }
  static FOVEAL_INLINE int pair_column(int pair) { return first_column() + 8 * pair + lane_column(); }
  static FOVEAL_INLINE bool has_column(int column) {
    return C.dim_v == 2 * kWidth || (column >= own_slice<C>() * kWidth && column < C.dim_v);
  }
  static FOVEAL_INLINE Floats2 output_pair(const Fragment<kWidth>& out, int half, int pair) {
    return {out[4 * pair + 2 * half], out[4 * pair + 2 * half + 1]};
  }

  // They leave through the idle buffers and the copy engine. The lanes' own stores would be too narrow.
  template <class Element>
  struct Rows {
    static constexpr int kBytes = sizeof(Element);
    static constexpr int kPitch = (kWidth + 8) * kBytes;  // which spreads eight rows over the banks
    static_assert(C.warps * kWarpRows * kPitch <=
                  C.ring_bytes() + C.rows() * (C.k_row().bytes() + 2 * C.keys));

    Element* starts[2] = {};

    static FOVEAL_INLINE u32 address(int half, int column) {
      const int row = ptx::thread_index() / 32 * kWarpRows + lane_row() + 8 * half;
      return ptx::shared_base() + row * kPitch + (column - first_column()) * kBytes;
    }
    template <class Pair>
    FOVEAL_INLINE void put(int half, int column, Pair pair) const {
      ptx::store_shared(address(half, column), pair);
    }
    FOVEAL_INLINE void send() const {
      const int half = lane_index() % 2;
      Element* const start = half == 0 ? starts[0] : starts[1];
      const int first = own_slice<C>() * kWidth;
      const int columns = lesser(C.dim_v - first, kWidth);
      ptx::fence_async_shared();
      ptx::sync_warp();
      if (lane_column() < 4 && start != nullptr && columns > 0)
        ptx::store_bytes(start + first, address(half, first), columns * kBytes);
      ptx::commit_stores();
      ptx::wait_stores_read<0>();
      ptx::sync_block();
    }
  };
};

// The barriers between the warpgroups, which outlast a split.
template <Config C>
struct Handovers {
  static constexpr int kControl = C.shared_bytes() - sm90::kControlBytes;

  sm90::Pipeline<2> early{ptx::shared_base() + kControl, 0};
  sm90::Pipeline<2> late{ptx::shared_base() + kControl, 1};  // it is empty when `weights` is
  sm90::Pipeline<1> weights{ptx::shared_base() + kControl, 2};

  FOVEAL_INLINE Handovers() {
    if (ptx::thread_index() == 0) {
      early.initialise(4, 4);
      late.initialise(4, 4);
      weights.initialise(4, 4);
      ptx::fence_mbarrier_init();
    }
    ptx::sync_block();
  }
};

template <Config C, Variant V, class Functions>
class WarpgroupWorker : public Worker<C, V, Functions, Halves<C>> {
  using Base = Worker<C, V, Functions, Halves<C>>;
  using T = ElementOf<V.element>;
  using Base::out_, Base::softmax_, Base::work_;
  using KeyTile = sm90::SharedTile<C.keys, 8 * C.k_row().chunks()>;
  using ValueTile = sm90::SharedTile<C.keys, 8 * C.v_row().chunks()>;
  static constexpr int kRows = sm90::kGroupRows;
  static constexpr int kDepth = round_up(C.dim, 16);
  // The columns of the right half.
  static constexpr int kLateEnd = round_up(C.dim_v, 64);
  static constexpr int kLateBegin = kLateEnd - Halves<C>::kWidth;
  static constexpr u32 kLateBits = (1U << kLateEnd / 64) - (1U << kLateBegin / 64);
  static constexpr Slabs kLate{C.v_in_k != 0 ? kLateBits : 0, kLateBits, true};
  static constexpr Slabs kEarly{~kLate.of_k, ~kLate.of_v, false};
  static_assert(C.rows() == kRows && C.slices == 2 && C.stages == 2 && !C.float8());

 public:
  FOVEAL_INLINE WarpgroupWorker(const Params& params, const Work& work, int group, const TensorMap& map,
                                Handovers<C>& handovers)
      : Base(params, work, group),
        group_(group),
        map_(map),
        early_(handovers.early),
        late_(handovers.late),
        weights_(handovers.weights) {}

  FOVEAL_INLINE bool attend(u32 /*ring*/) {
    const Range keys{ptx::uniform(work_.keys.begin), ptx::uniform(work_.keys.end)};
    Loader<C, V> loader = this->loader_of(keys);
    ptx::any(own_slice<C>() == 0) ? lead(keys) : follow(keys, loader);
    ptx::sync_block();
    if (own_slice<C>() == 0) ptx::store_shared(mailbox_, softmax_);
    ptx::sync_block();
    softmax_ = ptx::load_shared<decltype(this->softmax_)>(mailbox_);
    return this->is_spoiled(loader, p_.base);
  }

 private:
  FOVEAL_INLINE void lead(Range keys) {
    if (!keys.empty()) load_queries();
    this->start(keys);
    if (keys.empty()) return;
    ptx::wait_copies<0>();
    ptx::fence_async_shared();
    sm90::sync_consumer(0);
    FOVEAL_NO_UNROLL
    for (int first = keys.begin; first < keys.end; first += C.keys) {
      Fragment<C.keys> s;
      // Only constant addresses stay in uniform registers here, and these products are too short to wait for
      // others.
      ptx::any(early_.stage() == 0) ? make_scores(s, 0, first > keys.begin)
                                    : make_scores(s, 1, first > keys.begin);
      float carry[2];
      this->weigh(s, first, carry);
      PackedFragment<T, C.keys> weights;
      weights.pack(s);
      weights_.wait_empty();
      p_.template write<false>(own_rows<C>(), weights);
      ptx::store_shared(mailbox_, Floats2{carry[0], carry[1]});
      this->rescale(carry);
      sm90::pin(out_, weights);
      sm90::start_product(out_, weights, values(early_.stage(), 0), true);
      sm90::await<0>(out_, weights);
      ptx::fence_async_shared();  // beside the product, it crashes the ptxas of 12.8 and 12.9
      early_.release();
      late_.advance();
    }
    pass_weights();
  }

  FOVEAL_INLINE void follow(Range keys, Loader<C, V>& loader) {
    int stage = early_.stage();
    FOVEAL_NO_UNROLL
    for (int n = 0; n < C.stages; ++n) {
      bring<kEarly>(loader, early_, late_);
      bring<kLate>(loader, late_, early_);
    }
    this->start(keys);
    FOVEAL_NO_UNROLL
    for (int first = keys.begin; first < keys.end; first += C.keys, stage ^= 1) {
      bring<kEarly>(loader, early_, late_);
      weights_.wait_full();
      const Floats2 carry = ptx::load_shared<Floats2>(mailbox_);
      this->rescale({carry.x, carry.y});
      sm90::pin(out_);
      sm90::start_product<T, C.keys>(out_, p_.depth_across(), values(ptx::uniform(stage), kLateBegin), true);
      sm90::await<0>(out_);
      weights_.release();
      weights_.wait_empty();  // for the other warps' products
      bring<kLate>(loader, late_, early_);
    }
  }

  // Starts the copies of a part of the next tile, if there is one. Then hands over the part before, if the
  // warp's lanes copied that.
  template <Slabs Part>
  FOVEAL_INLINE void bring(Loader<C, V>& loader, sm90::Pipeline<2>& own, const sm90::Pipeline<2>& other) {
    const bool exists = ptx::any(!loader.is_done());
    if (exists && !Part.are_last) own.wait_empty();
    const KeyTile tile{ptx::shared_base() + own.stage() * C.stage_bytes()};
    bool by_lanes = exists;
    loader.template load<Part>(tile.base, [&](int first, int page, int row) FOVEAL_LAMBDA {
      by_lanes = false;
      load_boxes<Part>(tile.from(first), own, page, row);
    });
    if (exists) own.advance();
    if (ptx::any(by_lanes_)) {
      ptx::wait_copies<1>();
      ptx::fence_async_shared();
      other.fill_previous();
    }
    by_lanes_ = by_lanes;
  }

  // Copies by lanes are too few at a time to keep up with the products. The late part has little time, so the
  // early one brings it into L2.
  template <Slabs Part>
  FOVEAL_INLINE void load_boxes(KeyTile tile, const sm90::Pipeline<2>& pipeline, int page, int row) const {
    constexpr int kLateSlabs = Halves<C>::kWidth / 64;
    const int head = this->problem_.k.head_stride != 0 ? this->kv_head_ : 0;
    if (ptx::elect_one()) {
      const u32 barrier =
          pipeline.expect((Part.are_last ? kLateSlabs : KeyTile::kSlabs - kLateSlabs) * kBoxRows * 128);
      FOVEAL_UNROLL
      for (int slab = 0; slab < KeyTile::kSlabs; ++slab) {
        if ((Part.of_k >> slab & 1) != 0)
          ptx::load_box(tile.from(0, 64 * slab).base, map_, {64 * slab, row, head, page}, barrier);
      }
      FOVEAL_UNROLL
      for (int column = kLateBegin; !Part.are_last && column < kLateEnd; column += 64)
        ptx::prefetch_box(map_, {column, row, head, page});
    }
    ptx::sync_warp();
  }

  // Eight lanes copy a row.
  FOVEAL_INLINE void load_queries() const {
    const int first = 8 * (lane_index() % 8);
    FOVEAL_NO_UNROLL
    for (int row = ptx::thread_index() / 8; row < kRows; row += sm90::kGroupThreads / 8) {
      const T* const query = this->query_at(this->place(row, group_));
      FOVEAL_UNROLL
      for (int slab = 0; slab < q_.kSlabs; ++slab) {
        const int column = 64 * slab + first;
        ptx::copy_async<16>(q_.address(row, first) + slab * q_.kSlabBytes, query + column,
                            column < C.dim ? 16 : 0);
      }
    }
    ptx::commit_copies();
  }

  // `has_weights`: of the tile before, for the second warpgroup.
  FOVEAL_INLINE void make_scores(Fragment<C.keys>& s, int stage, bool has_weights) {
    constexpr int kFirstLate = C.v_in_k != 0 ? kLateBegin : kDepth;
    constexpr int kEndLate = C.v_in_k != 0 ? kLateEnd : kDepth;
    const auto keys = KeyTile{ptx::shared_base() + stage * C.stage_bytes()}.depth_across();
    bool accumulate = false;
    const auto multiply = [&](bool late) FOVEAL_LAMBDA {
      FOVEAL_UNROLL
      for (int depth = 0; depth < kDepth; depth += 16) {
        if ((depth >= kFirstLate && depth < kEndLate) != late) continue;
        ptx::Wgmma<C.keys>::template from_shared<T, false, false>(s.at, q_.depth_across().at_depth(depth),
                                                                  keys.at_depth(depth), accumulate);
        accumulate = true;
      }
    };
    sm90::define(s);
    early_.wait_full();
    ptx::wgmma_fence();
    multiply(false);
    ptx::wgmma_commit();
    late_.wait_full();
    if (has_weights) pass_weights();
    if constexpr (C.v_in_k != 0) {
      ptx::wgmma_fence();
      multiply(true);
      ptx::wgmma_commit();
    }
    sm90::await<0>(s);
  }

  FOVEAL_INLINE void pass_weights() {
    weights_.fill();
    weights_.advance();
  }

  static FOVEAL_INLINE auto values(int stage, int first_column) {
    return ValueTile{ptx::shared_base() + stage * C.stage_bytes() + C.v_offset()}
        .from(0, first_column)
        .depth_down();
  }

  const int group_;
  const TensorMap& map_;
  sm90::Pipeline<2>& early_;
  sm90::Pipeline<2>& late_;
  sm90::Pipeline<1>& weights_;
  bool by_lanes_ = false;  // the last part was copied so, and is still to be handed over
  const sm90::SharedTile<kRows, 8 * C.k_row().chunks()> q_{ptx::shared_base() + C.ring_bytes()};
  const sm90::SharedTile<kRows, C.keys> p_{q_[1].base};
  // From a lane of the first warpgroup, to the one of the second that has the same rows.
  const u32 mailbox_ = p_[1].base + 16 * (ptx::thread_index() % sm90::kGroupThreads);
};

template <Config C, Variant V, class Functions>
FOVEAL_INLINE void hopper(const HopperParams& params) {
  Handovers<C> handovers;
  run_workers<C, V, WarpgroupWorker<C, V, Functions>>(params.common, params.keys, handovers);
}

}  // namespace foveal::decode
