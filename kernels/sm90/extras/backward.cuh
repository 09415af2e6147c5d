// The tangents of the gradients. Each kernel makes S, dP, P and dS with their tangents, as the portable
// backward pass does on dual numbers, and then has one Job:
//
//   kSettle           corrects delta and its tangent, as formula/settling.hpp says
//   kQueryGradients   dQ' = dS'·K + dS·K', and the tangents of the small gradients and of the biases'
//   kKeyGradients     dK' = dS'ᵀ·Q + dSᵀ·Q' and dV' = P'ᵀ·dO + Pᵀ·dO'
//
// A block alone sums its rows, so those repeat bit for bit. With `sums_dq`, kKeyGradients stands in for
// kQueryGradients too: the second consumer takes both consumers' dS and dS' from shared memory, and adds
// their part of dQ' to float32 sums.
#pragma once

#include "sm90/backward/dq_block.cuh"
#include "sm90/extras/walker.cuh"

namespace foveal::sm90::extras {

template <Config C, Variant V, class Functions, bool MakesDq>
class BackwardConsumer : Walker<C, V, Functions> {
  using Base = Walker<C, V, Functions>;
  using Number = Dual<float>;
  using Dq = DqBlock<C.dq_config(), typename Base::T>;
  using Base::common, Base::kHoldsKeys, Base::kTile, Base::problem;
  static constexpr int kDsTiles = C.ds_tiles();

 public:
  // `run_block` counts the warps of each kind of consumer from 0.
  FOVEAL_INLINE BackwardConsumer(const Block<C, V>& block, int warp)
      : Base(block, C.sums_dq != 0 ? (warp & 3) + (MakesDq ? 4 : 0) : warp) {}

  FOVEAL_INLINE void run() {
    clear();
    this->each_item([&]() FOVEAL_LAMBDA {
      if constexpr (!kHoldsKeys) {
        rows_[0] = ptx::load(this->own_numbers());
        rows_[1] = ptx::load(this->own_numbers() + 8);
      }
      this->walk([&](auto between) FOVEAL_LAMBDA { make_scores(between); },
                 [&]() FOVEAL_LAMBDA { differentiate(); }, [&]() FOVEAL_LAMBDA { add_products(); },
                 [&](auto later) FOVEAL_LAMBDA { retire<decltype(later)::kValue>(); },
                 [&]() FOVEAL_LAMBDA {
                   if constexpr (kDsTiles > 1) add_last_dq();
                 });
      if (!ptx::any(this->item().closes)) return;
      write_results();
      clear();
    });
  }

 private:
  FOVEAL_INLINE void clear() {
    sums_.clear();
    dv_.clear();
    masses_[0] = masses_[1] = ds_sums_[0] = ds_sums_[1] = 0;
    slope_sum_ = 0;
  }

  // A narrow product waits for shared memory to give it the held rows. A stacked one reads them once for two.
  template <class Between>
  FOVEAL_INLINE void make_scores(Between between) {
    if constexpr (!C.stacks_queries()) {
      this->template start_dual<kQ, kK>(weights_, between);
      this->template start_dual<kDout, kV>(ds_);
      this->await_scores(weights_.value, weights_.tangent, ds_.value, ds_.tangent);
    } else {
      // Adding 0 makes a copy. ptxas serialises the products if it has to make one itself.
      Fragment<2 * kTile> both;
      this->template start_rows<kK, kQ>(both);
      between();
      this->template start_rows<kV, kDout>(ds_.value);
      await<1>(both);
      FOVEAL_UNROLL
      for (int e = 0; e < kTile / 2; ++e) weights_.tangent[e] = both[kTile / 2 + e] + 0.0F;
      pin(weights_.tangent);
      this->template start_rows<kKTangent, kQ>(weights_.tangent, true);
      this->template start_rows<kVTangent, kDout>(ds_.tangent);
      if constexpr (C.has(kDoutTangent)) this->template start_rows<kV, kDoutTangent>(ds_.tangent, true);
      this->await_scores(both, weights_.tangent, ds_.value, ds_.tangent);
      FOVEAL_UNROLL
      for (int e = 0; e < kTile / 2; ++e) weights_.value[e] = both[e] + 0.0F;
      pin(weights_.value);
    }
  }

  FOVEAL_INLINE Number weight(Number score, const RowNumbers& row) const {
    const float value = weight_of<V>(score.value, row.lse, row.residual, common.float_factors);
    return {value, value * (score.tangent - row.lse_tangent)};
  }

  // From S and dP to P after dropout, and the gradient of scale * q·k.
  FOVEAL_INLINE void differentiate() {
    if constexpr (!kHoldsKeys) this->late.release();
    if constexpr (C.job == kSettle) this->early.release();
    this->mask(weights_.value);
    this->drop(ds_.value, ds_.tangent);
    const auto scorer = this->scorer();
    const float rescale = V.dropout ? common.float_factors.rescale : 1;
    Choose<C.job == kQueryGradients, typename Functions::CapturedSums, NoSums> captured;
    FOVEAL_UNROLL
    for (int e = 0; e < kTile / 2; ++e) {
      const RowNumbers row = kHoldsKeys ? this->numbers_at(e) : rows_[half_of(e)];
      typename Base::Formula::Kept kept;
      const Number p = weight(scorer.score(weights_.get(e), e, kept), row);
      const Number dp{V.dropout ? ptx::multiply(ds_.value[e], rescale) : ds_.value[e],
                      ds_.tangent[e] * rescale};
      Number ds = softmax_gradient(p, dp, row.delta);
      if constexpr (C.job == kSettle) {
        masses_[half_of(e)] += p;
        ds_sums_[half_of(e)] += ds;
      } else if constexpr (V.exact_scores) {
        Number of_bias;
        ds = scorer.formula.backpropagate(ds, scorer.query(e), scorer.key(e), kept, captured, of_bias);
        if constexpr (!kHoldsKeys) hand_out(scorer.formula, scorer.query(e), scorer.key(e), of_bias.tangent);
      }
      weights_.set(e, p);
      ds_.set(e, ds);
    }
    captured.flush();
    if constexpr (C.job != kSettle) packed_ds_.pack(ds_);
    if constexpr (kHoldsKeys) {
      this->drop(weights_.value, weights_.tangent);
      packed_weights_.pack(weights_);
    }
    if constexpr (C.sums_dq != 0) write_ds();
    if constexpr (kHoldsKeys) ptx::fence_async_shared();  // also for the numbers that were read
    if constexpr (C.sums_dq != 0) this->shared_ds.fill();
  }

  // dS, or its tangent, with queries along the rows.
  FOVEAL_INLINE auto ds_tile(int tangent) const {
    constexpr int kOffset = C.offset(kFactors);
    return SharedTile<kDsTiles * kTile, kHeldRows>{this->base + kOffset}[tangent];
  }
  FOVEAL_INLINE void write_ds() {
    this->shared_ds.wait_empty();
    ds_tile(0).from(ds_slot() * kTile).template write<true>(16 * this->warp(), packed_ds_.value);
    ds_tile(1).from(ds_slot() * kTile).template write<true>(16 * this->warp(), packed_ds_.tangent);
  }

  FOVEAL_INLINE void hand_out(const typename Base::Formula& formula, int i, int j, float term) {
    constexpr Variant kVariant = V;
    FOVEAL_UNROLL
    for (int n = 0; n < V.biases; ++n) {
      const View& sums = common.gradients.bias[n];
      if (kVariant.bias[n].gradient != BiasGradient::kNone)
        add_term(static_cast<float*>(sums.data) + formula.offset(sums, i, j), term);
    }
    if constexpr (V.alibi_gradient) slope_sum_ -= term * formula.distance(i, j).value;
  }

  FOVEAL_INLINE void start_key_sums() {
    this->template start_tangent<kQ>(sums_, packed_ds_);
    this->template start_tangent<kDout>(dv_, packed_weights_);
  }

  // Starts dQ', and then `Later` more groups, beside which its atomics run. If dQ' has two blocks, each step
  // makes one, for this tile and the one before: that wider product reads K half as often.
  template <int Later, class Start>
  FOVEAL_INLINE void add_dq(int tile, Start start_others) {
    const int block = ds_slot();
    Fragment<kDsTiles * Dq::kWidth> product;
    this->shared_ds.wait_full();
    Dq::start(product, block, ds_tile(1), this->template tile<kK>());
    Dq::start(product, block, ds_tile(0), this->template tile<kKTangent>(), true);
    start_others();
    await<Later>(product);
    this->shared_ds.release();
    const int warp = this->warp() % 4;
    const i64 first_tile = this->item().first_tile;
    FOVEAL_UNROLL
    for (int slot = 0; slot < kDsTiles; ++slot) {
      const int own = slot == block ? tile : tile_before_;
      if ((kDsTiles > 1 && own < 0) || !Dq::holds_columns(block, warp)) continue;
      Dq part;
      FOVEAL_UNROLL
      for (int e = 0; e < part.values.kSize; ++e) part.values[e] = product[slot * part.values.kSize + e];
      part.add(Dq::sums_of(common.tiles, first_tile + own, block, warp));
    }
    tile_before_ = tile;
  }
  // An item's last tile still lacks one block. It is made in a step of its own, with no new dS.
  FOVEAL_INLINE void add_last_dq() {
    this->shared_ds.wait_empty();
    this->shared_ds.fill();
    if constexpr (MakesDq) {
      add_dq<0>(-1, Nothing{});
    } else {
      this->shared_ds.advance();
    }
  }
  FOVEAL_INLINE int ds_slot() const { return kDsTiles > 1 ? static_cast<int>(this->shared_ds.phase()) : 0; }

  FOVEAL_INLINE void add_products() {
    if constexpr (kHoldsKeys) {
      if constexpr (MakesDq) {
        constexpr int kKeyProducts = C.has(kDoutTangent) ? 4 : 3;
        add_dq<kKeyProducts>(this->tile_index(), [&]() FOVEAL_LAMBDA { start_key_sums(); });
      } else {
        this->shared_ds.advance();
        start_key_sums();
      }
      this->early.advance();
      this->late.advance();
    } else if constexpr (C.job == kQueryGradients) {
      this->template start_tangent<kK>(sums_, packed_ds_);
      this->early.advance();
    }
  }
  template <int Later>
  FOVEAL_INLINE void retire() {
    if constexpr (C.job == kSettle) return;
    await<Later>(sums_, packed_ds_.value, packed_ds_.tangent);
    this->early.release_previous();
    if constexpr (kHoldsKeys) {
      pin(dv_, packed_weights_.value, packed_weights_.tangent);
      this->late.release_previous();
    }
  }

  FOVEAL_INLINE void write_results() {
    const Gradients& gradients = common.gradients;
    const Factors& factors = common.float_factors;
    if constexpr (kHoldsKeys) {
      if (gradients.k) this->store(gradients.k, sums_, factors.scale, factors.scale);
      if (gradients.v) this->store(gradients.v, dv_, factors.rescale, factors.rescale);
      return;
    }
    const Item<V> work = this->item();
    const BatchIndex batch = batch_index<V>(problem, work.batch);
    Number sink_masses[2] = {0, 0};
    if constexpr (V.sinks) {
      Number sink = simt::sink_of<Number>(problem, batch, work.head);
      if constexpr (!V.exact_scores) sink.value /= factors.scale;
      sink_masses[0] = weight(sink, rows_[0]);
      sink_masses[1] = weight(sink, rows_[1]);
    }
    if constexpr (C.job == kSettle) {
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) settle(work, batch, half, sink_masses[half]);
    } else {
      if (gradients.q) this->store(gradients.q, sums_, factors.scale, factors.scale);
      if constexpr (V.alibi_gradient)
        add_warps_terms(gradients.alibi_slopes.matrix<float>(batch, work.head), slope_sum_);
      if (V.sinks && gradients.sinks) {
        const Number term = sink_masses[0] * rows_[0].delta + sink_masses[1] * rows_[1].delta;
        add_warps_terms(gradients.sinks.matrix<float>(batch, work.head),
                        lane_column() == 0 ? -term.tangent : 0);
      }
    }
  }

  FOVEAL_INLINE void settle(const Item<V>& work, const BatchIndex& batch, int half, Number sink_mass) const {
    const auto total = [](Number part) FOVEAL_LAMBDA {
      return Number{row_sum(part.value), row_sum(part.tangent)};
    };
    RowBalance<Number> balance{total(masses_[half]), total(ds_sums_[half]), sink_mass, 0, rows_[half].delta};
    const int i = this->first_row(work) + lane_row() + 8 * half;
    if (lane_column() != 0 || i >= work.sequence.q_len) return;
    const auto number = [&](const View& view) FOVEAL_LAMBDA {
      const i64 row = work.sequence.q_first + i;
      return view ? ptx::load(view.matrix<float>(batch, work.head) + row * view.row_stride) : 0;
    };
    balance.dlse = {number(common.gradients.lse), number(tangent_of(common.gradients.lse))};
    ptx::store(&this->own_numbers()[8 * half].delta, balance.delta - balance.delta_error(true));
  }

  RowNumbers rows_[2];
  DualFragment<kTile> weights_, ds_;
  PackedDual<typename Base::T, kTile> packed_weights_, packed_ds_;
  Fragment<C.dim> sums_;  // of dQ or dK
  Fragment<C.dim_v> dv_;
  Number masses_[2], ds_sums_[2];
  float slope_sum_;
  int tile_before_ = -1;  // in the other slot of dS's buffer, if any
};

template <Config C, Variant V, class Functions>
FOVEAL_INLINE void backward(const Params& params) {
  run_block<C.warpgroups, V, Block<C, V>, BackwardConsumer<C, V, Functions, false>,
            BackwardConsumer<C, V, Functions, C.sums_dq != 0>>(params);
}

}  // namespace foveal::sm90::extras
