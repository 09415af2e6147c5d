// The Hopper forward kernel for 8-bit operands. The producer, the walk and the masks are the usual ones.
//
// A tile's weights are taken against the row's largest score in that tile, so they use all of float8's range
// however little the tile counts. Its P·V is added to the output in float32, times what the tile does count:
// the tensor cores keep only some 14 bits of a float8 sum.
//
// That sum takes the registers of the scores, so a consumer does one thing at a time, and others fill its
// waits. Yet little runs beside 8-bit products, so each instruction of the loop adds to its time.
#pragma once

#include "ptx/float8.cuh"
#include "sm90/forward/results.cuh"
#include "sm90/forward/walker.cuh"

namespace foveal::sm90 {

template <ForwardConfig C, Variant V, class Functions>
class EightBitConsumer : KeyWalker<C, V, Functions, ForwardParams> {
  using Walker = KeyWalker<C, V, Functions, ForwardParams>;
  using Walker::consumer_, Walker::scores_, Walker::turns_, Walker::walk_, Walker::warp_;
  using Walker::has_tile, Walker::k, Walker::params, Walker::problem, Walker::q, Walker::v, Walker::works;
  using Softmax = OnlineSoftmax<false>;
  static constexpr bool kQuantized = C.eight_bit == kInt8;
  static constexpr int kHalf = kEightBitTile / 2;
  static constexpr float kTopWeight = 8;  // as a power of two
  static_assert(C.tile_kv == kEightBitTile && C.packed_heads == 1 && C.splits == 0);
  static_assert(!V.exact_scores && !V.alibi && !V.dropout);

 public:
  using Walker::Walker;

  FOVEAL_INLINE void run() {
    while (this->open_item()) {
      if (has_tile()) {
        open_rows();
        do {
          step();
        } while (has_tile());
        close_rows();
      }
      this->leave_item();
    }
    turns_.close();
    if constexpr (C.stages_out != 0) ptx::wait_stores_read<0>();
  }

 private:
  // It then needs no register of the lane's own.
  static FOVEAL_INLINE float uniform(float value) {
    return ptx::as_float(ptx::uniform(static_cast<int>(ptx::as_bits(value))));
  }

  FOVEAL_INLINE void step() {
    const Floats2 units = start_scores();
    float tops[2];
    finish_scores(tops);
    float gains[2];  // what the tile's weights count for
    weigh(tops, units.x, gains);
    walk_.next();
    add_values(gains, kQuantized ? uniform(units.y) : 1);
  }

  FOVEAL_INLINE const Floats2* query_row(int half) const {
    const auto work = works.read();
    const int row = lesser(this->query(work) + lane_row() + 8 * half, work.sequence.q_rows - 1);
    return params.eight_bit.first_query(problem, work.sequence, work.batch, work.head) + row;
  }
  FOVEAL_INLINE Floats2 head_scales() const {
    const auto work = works.read();
    if (V.ragged && work.sequence.keys.empty()) return {1, 1};  // the rows of no sequence too
    return ptx::load(params.eight_bit.head_scales +
                     (i64{real_batch(problem, work.batch)} * problem.heads + work.head));
  }

  FOVEAL_INLINE void open_rows() {
    const float scale = params.common.factors.scale_log2;
    if constexpr (kQuantized) {
      const auto work = works.read();
      first_tile_ = ptx::uniform(
          static_cast<int>(params.eight_bit.first_tile(problem, work.sequence, work.batch, work.head)));
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) unit_[half] = ptx::load(query_row(half)).x * scale;
    } else {
      unit_[0] = unit_[1] = uniform(head_scales().x * scale + kLeastFactor);
    }
    softmax_.reset();
    out_.clear();
    q.wait_full();
  }

  // Puts back the means that were taken off K and V.
  FOVEAL_INLINE void close_rows() {
    q.release();
    if constexpr (kQuantized) {
      const auto work = works.read();
      const float* mean = params.eight_bit.mean(problem, work.batch, work.head, true) + lane_column();
      ptx::pin(mean);  // else each load's address is made from scratch
      FOVEAL_UNROLL
      for (int e = 0; e < out_.kSize; e += 2) {
        const Floats2 pair = ptx::load(reinterpret_cast<const Floats2*>(mean + column_of(e)));
        out_[e] = ptx::fma(pair.x, softmax_.sum[half_of(e)], out_[e]);
        out_[e + 1] = ptx::fma(pair.y, softmax_.sum[half_of(e)], out_[e + 1]);
      }
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        if (softmax_.sum[half] != 0)
          softmax_.reference[half] += ptx::load(query_row(half)).y * params.common.factors.scale_log2;
      }
    } else {
      const float v_scale = head_scales().y;
      out_.scale_rows(v_scale, v_scale);
    }
    // Each of a row's four lanes has the whole sum.
    softmax_.sum[0] *= 0.25F;
    softmax_.sum[1] *= 0.25F;
    u32 warp = warp_;
    ptx::pin(warp);  // else the output's addresses are made once, and spilled
    write_results<C, V>(*this, warp, softmax_, out_);
  }

  // Returns the tile's units.
  FOVEAL_INLINE Floats2 start_scores() {
    const Floats2 units =
        kQuantized ? ptx::load(params.eight_bit.tile_units + (first_tile_ + walk_.tile)) : Floats2{1, 1};
    const auto queries = this->q_tiles[q.stage()].from(consumer_ * kGroupRows).depth_across();
    const auto keys = this->k_tiles[k.stage()].depth_across();
    k.wait_full();
    turns_.wait();
    kQuantized ? define(products_) : define(scores_);
    ptx::wgmma_fence();
    FOVEAL_UNROLL
    for (int word = 0; word < kHalf; word += 16) {
      if constexpr (kQuantized) {
        ptx::wgmma_int8(products_.at, queries.at_depth(word), keys.at_depth(word), word > 0);
      } else {
        ptx::Wgmma8<kEightBitTile>::e4m3_from_shared(scores_.at, queries.at_depth(word), keys.at_depth(word),
                                                     word > 0);
      }
    }
    ptx::wgmma_commit();
    turns_.pass();
    return units;
  }

  // From the running product Q·K to `scores_`, and this lane's largest in each row.
  FOVEAL_INLINE void finish_scores(float (&tops)[2]) {
    kQuantized ? await<0>(products_) : await<0>(scores_);
    k.release();
    const auto product = [&](int e) FOVEAL_LAMBDA { return static_cast<int>(products_.at[e]); };
    const auto convert = [&]() FOVEAL_LAMBDA {
      FOVEAL_UNROLL
      for (int e = 0; kQuantized && e < scores_.kSize; ++e) scores_[e] = static_cast<float>(product(e));
    };
    if (kQuantized && !walk_.needs_custom_mask() && !this->needs_bounds()) {
      // One instruction compares three integers, but only two floats.
      int chains[4] = {product(0), product(2), product(4), product(6)};
      FOVEAL_UNROLL
      for (int e = 0; e < scores_.kSize; e += 2)
        chains[e / 2 % 4] = greater(chains[e / 2 % 4], greater(product(e), product(e + 1)));
      tops[0] = static_cast<float>(greater(chains[0], chains[2]));
      tops[1] = static_cast<float>(greater(chains[1], chains[3]));
      convert();
      return;
    }
    convert();
    ScoreMemory<kEightBitTile> unused;
    this->modify_scores(unused);
    tops[0] = Softmax::lane_maximum(scores_, 0);
    tops[1] = Softmax::lane_maximum(scores_, 1);
  }

  // A lane keeps its own keys. The rows of V are in the order that this gives.
  FOVEAL_INLINE void weigh(const float (&tops)[2], float key_unit, float (&gains)[2]) {
    float factor[2];
    float base[2];
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      factor[half] = kQuantized ? unit_[half] * key_unit + kLeastFactor : unit_[half];
      // Rounded up, so that no weight passes the top one.
      base[half] = ptx::max(-ptx::fma_down(row_max(tops[half]), -factor[half], kTopWeight), kLeastBase);
    }
    const auto growth = [&](int half) FOVEAL_LAMBDA { return base[half] - softmax_.reference[half]; };
    if (ptx::any(growth(0) > kSlack || growth(1) > kSlack)) {
      float carry[2];
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        carry[half] = ptx::exp2(-ptx::max(growth(half), 0));
        softmax_.reference[half] = ptx::max(softmax_.reference[half], base[half]);
        softmax_.sum[half] *= carry[half];
      }
      out_.scale_rows(carry[0], carry[1]);
    }
    gains[0] = ptx::exp2(growth(0));
    gains[1] = ptx::exp2(growth(1));
    FOVEAL_UNROLL
    for (int w = 0; w < 16; ++w) {
      const int e = w / 2 * 8 + w % 2 * 2;
      const Floats4 scores{scores_[e], scores_[e + 1], scores_[e + 4], scores_[e + 5]};
      const bool is_linear = (w / 2 + 1) * kLinearEighths / 8 != w / 2 * kLinearEighths / 8;
      weights_.at[w] = is_linear ? linear_weights(scores, factor[w % 2], base[w % 2])
                                 : rounded_weights(scores, factor[w % 2], base[w % 2]);
    }
    pin(weights_);
  }

  static FOVEAL_INLINE u32 rounded_weights(Floats4 scores, float factor, float base) {
    const auto weight = [&](float score) FOVEAL_LAMBDA { return ptx::exp2(ptx::fma(score, factor, -base)); };
    return ptx::pack_e4m3({weight(scores.x), weight(scores.y), weight(scores.z), weight(scores.w)});
  }

  // The byte of 2^x in float8 is close to 8 * (x + 7), so no exponential is needed. A subnormal float16 holds
  // that integer, and its conversion rounds it, stops at zero and keeps a NaN.
  static FOVEAL_INLINE u32 linear_weights(Floats4 scores, float factor, float base) {
    constexpr float kStep = 8 * 0x1p-24F;
    constexpr float kExcess = 0.0573F;  // the mean of log2(1 + f) - f. The top weight still rounds to itself.
    const float offset = ptx::fma_down(base, -kStep, (7 - kExcess) * kStep);
    const auto code = [&](float score) FOVEAL_LAMBDA { return ptx::fma(score, factor * kStep, offset); };
    return ptx::permute_bytes(ptx::pack_positive_f16(code(scores.x), code(scores.y)),
                              ptx::pack_positive_f16(code(scores.z), code(scores.w)), 0x6420);
  }

  FOVEAL_INLINE void add_values(const float (&gains)[2], float value_unit) {
    const auto values = this->v_tiles[v.stage()].depth_across();
    Fragment<kOnesRows + kEightBitTile> sums;
    v.wait_full();
    define(sums);
    ptx::wgmma_fence();
    FOVEAL_UNROLL
    for (int word = 0; word < kHalf; word += 16) {
      ptx::Wgmma8<kOnesRows + kEightBitTile>::e4m3_from_registers(sums.at, weights_.at + word / 4,
                                                                  values.at_depth(word), word > 0);
    }
    ptx::wgmma_commit();
    await<0>(sums, weights_);
    v.release();
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half)
      softmax_.sum[half] = ptx::fma(sums[2 * half], gains[half], softmax_.sum[half]);
    FOVEAL_UNROLL
    for (int e = 0; e < out_.kSize; ++e)
      out_[e] = ptx::fma(sums[kOnesRows / 2 + e], gains[half_of(e)] * value_unit, out_[e]);
    pin(out_);
  }

  // The share of the weights that are linear. Each is off by some 3.1%, where rounding alone makes 2.7%.
  static constexpr int kLinearEighths = kQuantized ? 4 : 6;
  static constexpr float kSlack = 8;  // the totals are float32, so the reference may lag far
  // Hidden scores must stay -inf, even where a row has no others.
  static constexpr float kLeastFactor = 1e-30F, kLeastBase = -1e30F;

  template <int Count>
  struct Words {
    u32 at[Count];
  };
  template <int Count>
  static FOVEAL_INLINE void define(Words<Count>& words) {
    if constexpr (ptx::kNeedsDefinedAccumulators) words = {};
  }
  template <int Width>
  static FOVEAL_INLINE void define(Fragment<Width>& sums) {
    sm90::define(sums);
  }

  Words<kEightBitTile / 2> products_;
  Words<kEightBitTile / 8> weights_;
  Fragment<C.dim_v> out_;
  Softmax softmax_;
  float unit_[2];  // from a product with keys of unit 1 to powers of two

  int first_tile_;
};

template <ForwardConfig C, Variant V, class Functions>
FOVEAL_INLINE void forward_eight_bit(const ForwardParams& params) {
  run_block<C.warpgroups, V, ForwardBlock<C, V, ForwardParams>, EightBitConsumer<C, V, Functions>>(params);
}

}  // namespace foveal::sm90
