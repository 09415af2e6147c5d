// Attention for few queries, or from a cache, by mma.sync (sm_80).
//
// A worker keeps its queries in registers, and several tiles in flight in a ring of its own. In decoding it
// is mostly one warp, and never waits for another.
#pragma once

#include "decode/products.cuh"
#include "decode/worker.cuh"

namespace foveal::decode {

template <Config C, Variant V>
using OperandOf = ElementOf<C.float8() ? Scalar::kF16 : Scalar{V.element}>;  // the cast is for old NVRTC

template <Config C, Variant V, class Functions, class Math = Products<C, OperandOf<C, V>>>
class WarpWorker : public Worker<C, V, Functions, Math> {
  using Base = Worker<C, V, Functions, Math>;
  using T = ElementOf<V.element>;
  using Base::out_, Base::params_, Base::places_, Base::rows_, Base::work_;

 public:
  using Base::Base;

  FOVEAL_INLINE bool attend(u32 ring) {
    const Range keys{ptx::uniform(work_.keys.begin), ptx::uniform(work_.keys.end)};
    Loader<C, V> loader = this->loader_of(keys);
    typename Math::Queries q;
    const T* rows[] = {this->query_at(places_[0]), this->query_at(places_[1])};
    if constexpr (waits_late(C, V)) {
      // A use that the compiler cannot drop, so that the addresses are made before the wait.
      if (ptx::any(rows[0] == nullptr || rows[1] == nullptr || loader.is_null())) ptx::pause();
      ptx::wait_for_previous_kernel();
    }
    load_queries(q, rows);  // first, or they would queue behind the keys
    FOVEAL_NO_UNROLL
    for (int stage = 0; stage < C.stages - 1; ++stage) loader.load(ring + stage * C.stage_bytes());
    scale_queries(q);
    this->start(keys);
    const bool has_rows = ptx::any(places_[0].exists);

    u32 free = ring + (C.stages - 1) * C.stage_bytes();
    FOVEAL_NO_UNROLL
    for (int first = keys.begin; first < keys.end; first += C.keys) {
      ptx::wait_copies<C.stages - 2>();
      sync_worker<C>();
      loader.load(free);
      free = free == ring + (C.stages - 1) * C.stage_bytes() ? ring : free + C.stage_bytes();
      if (C.warps == 1 || C.slices > 1 || has_rows) step(q, first, free);
    }
    sync_worker<C>();
    return this->is_spoiled(loader, ring);
  }

 private:
  FOVEAL_INLINE void step(const typename Math::Queries& q, int first, u32 stage) {
    Fragment<C.keys> s;
    Math::scores(s, q, stage);
    if constexpr (C.slices > 1) {
      s.scale_rows(rows_[0].unit, rows_[1].unit);  // each slice has its own
      Math::add_slices(s);
    }
    float carry[2];
    this->weigh(s, first, carry);
    this->rescale(carry);
    typename Math::Weights weights;
    weights.pack(s);
    Math::add_values(out_, weights, stage);
  }

  static FOVEAL_INLINE void load_queries(typename Math::Queries& q, const T* (&rows)[2]) {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      FOVEAL_UNROLL
      for (int pair = 0; pair < Math::kDepth / 8; ++pair) {
        const int column = Math::pair_column(pair);
        const bool inside = C.dim == Math::kDepth * C.slices || column < C.dim;
        q.at[2 * pair + half] = inside ? ptx::load(reinterpret_cast<const u32*>(rows[half] + column)) : 0;
      }
    }
  }

  FOVEAL_INLINE void scale_queries(typename Math::Queries& q) {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      rows_[half].unit *= this->unit(params_.problem.cache.k_scale);
      if constexpr (!kSame<T, OperandOf<C, V>>) rows_[half].unit *= to_float16(q, half);
    }
  }

  // A row of bfloat16 fits float16 once its largest element is near 2^14. Returns what undoes that.
  static FOVEAL_INLINE float to_float16(typename Math::Queries& q, int half) {
    float largest = 0x1p-60F;
    FOVEAL_UNROLL
    for (int w = half; w < Math::Queries::kSize; w += 2) {
      const Floats2 pair = ptx::unpack<T>(q.at[w]);
      largest = ptx::max(largest, ptx::max(ptx::abs(pair.x), ptx::abs(pair.y)));
    }
    const u32 exponent = (ptx::as_bits(row_max(largest)) >> 23) - 14;
    const float factor = ptx::as_float((254 - exponent) << 23);
    FOVEAL_UNROLL
    for (int w = half; w < Math::Queries::kSize; w += 2) {
      const Floats2 pair = ptx::unpack<T>(q.at[w]);
      q.at[w] = ptx::pack<f16>(pair.x * factor, pair.y * factor);
    }
    return ptx::as_float(exponent << 23);
  }
};

template <Config C, Variant V, class Functions>
FOVEAL_INLINE void attend(const Params& params) {
  run_workers<C, V, WarpWorker<C, V, Functions>>(params);
}

}  // namespace foveal::decode
