// What the decoding kernels share: a warp's rows, their softmax, and where their results go.
//
// The query heads that share a head of K and V are rows of one tile, so the cache is read once. A worker
// walks the splits of its partition. A split that is a whole sequence is written out; any other is left in a
// slot for merge.cuh.
#pragma once

#include "cache/claims.cuh"
#include "core/audit.cuh"
#include "decode/merge.cuh"
#include "decode/tiles.cuh"
#include "formula/softmax.cuh"

namespace foveal::decode {

// If finding the work reads no memory, it overlaps the kernel before. The worker then waits at its first
// load.
FOVEAL_INLINE constexpr bool waits_late(const Config& c, const Variant& v) {
  return c.cutting == kJoined && !v.ragged && !v.alibi && c.selects == 0 && c.paged == 0;
}

// `Math` says which columns of the output a lane holds, and how its rows are written.
template <Config C, Variant V, class Functions, class Math>
class Worker {
 public:
  FOVEAL_INLINE Worker(const Params& params, const Work& work, int group)
      : params_(params),
        problem_(params.problem),
        work_(work),
        batch_(real_batch(problem_, work.batch)),
        index_(problem_.batch_shape.split<V.batch_axes>(batch_)),
        kv_head_(params.packing.parts.quotient(group)),
        list_(C.selects != 0 ? list_of<V>(params, work, group) : KeyList{}),
        places_{place(row_number(0), group), place(row_number(1), group)},
        rows_{row_at(places_[0]), row_at(places_[1])} {}

  // The call's first bad length comes first: the other faults may only follow from it.
  FOVEAL_INLINE void report_fault() const {
    if constexpr (V.ragged) audit_lengths<V.lengths(), false>(problem_, 0, 1);
    Fault fault = fault_in_scales();
    FOVEAL_NO_UNROLL
    for (int key = work_.keys.begin + lane_index(); C.paged != 0 && key < work_.keys.end; key += 32)
      check_page(fault, params_.problem.cache, batch_, key_at(key));
    report_from_warp(problem_.faults, fault);
  }

  FOVEAL_INLINE void write_results() const {
    const View& out = problem_.out;
    typename Math::template Rows<T> rows;
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Place& at = places_[half];
      const float total = row_sum(softmax_.sum[half]);
      if (!at.exists) continue;
      const int row = work_.sequence.q_first + at.i;
      const float factor = unit(params_.problem.cache.v_scale) *
                           finish_row<V.max_scores>(problem_, index_, at.head, row, softmax_.top(half), total,
                                                    writes_statistics());
      rows.starts[half] = out.matrix<T>(index_, at.head) + row * out.row_stride;
      each_pair(half, factor, [&](int column, Floats2 pair) FOVEAL_LAMBDA {
        rows.put(half, column, ptx::pack<T>(pair.x, pair.y));
      });
    }
    rows.send();
  }

  FOVEAL_INLINE void leave_in_slot(int slot) const {
    const Splitting& splitting = params_.splitting;
    if (ptx::thread_index() % (32 * C.warps) == 0) {
      ptx::store(splitting.partials + slot,
                 {work_.splits, work_.first_partition, work_.batch,
                  work_.sequence.q_first + work_.queries.begin, work_.queries.end - work_.queries.begin});
    }
    typename Math::template Rows<float> rows;
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float total = row_sum(softmax_.sum[half]);
      if (!places_[half].exists) continue;
      const i64 row = static_cast<i64>(slot) * params_.packing.rows() + row_number(half);
      if (writes_statistics()) ptx::store(splitting.statistics + row, {softmax_.top(half), total});
      rows.starts[half] = splitting.sums + row * C.dim_v;
      each_pair(half, unit(params_.problem.cache.v_scale),
                [&](int column, Floats2 pair) FOVEAL_LAMBDA { rows.put(half, column, pair); });
    }
    rows.send();
  }

  FOVEAL_INLINE void leave_in_ring(int worker) const {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Floats2 statistics{softmax_.reference[half], row_sum(softmax_.sum[half])};
      if (!places_[half].exists) continue;
      if (writes_statistics())
        ptx::store_shared(JoinedPartial<C>::statistics(worker, row_number(half)), statistics);
      each_pair(half, unit(params_.problem.cache.v_scale), [&](int column, Floats2 pair) FOVEAL_LAMBDA {
        ptx::store_shared(JoinedPartial<C>::sums(worker, row_number(half), column), pair);
      });
    }
  }

 protected:
  using T = ElementOf<V.element>;

  FOVEAL_INLINE Loader<C, V> loader_of(Range keys) const {
    return {params_,
            first_row(problem_.k),
            first_row(problem_.v),
            batch_,
            keys,
            KeyMask::of(problem_, index_, kv_head_),
            list_};
  }

  FOVEAL_INLINE void start(Range keys) {
    softmax_.reset();
    softmax_.spoil_if(is_faulty(keys));
    out_.clear();
  }

  // From the products of the keys from `first` to weights. `carry` is for the output so far.
  FOVEAL_INLINE void weigh(Fragment<C.keys>& s, int first, float (&carry)[2]) {
    const int key = first + lane_column();
    // Four a turn, so that `rows_` is indexed by constants.
    transform<Functions::kMaskUnroll + Functions::kScoreUnroll == 0 ? 0 : 4>(
        s, [&](int e, float product) FOVEAL_LAMBDA {
          const Row& row = rows_[half_of(e)];
          if constexpr (!V.exact_scores)
            return row.head.shows(row.i, key_at(key + column_of(e))) ? product : -ptx::infinity();
          return row.head.masked_score(C.slices == 1 ? product * row.unit : product, row.i,
                                       key_at(key + column_of(e)));
        });
    const Range tile{first, first + C.keys};
    if (ptx::any(!rows_[0].keys.covers(tile) || !rows_[1].keys.covers(tile))) {
      FOVEAL_UNROLL
      for (int e = 0; e < s.kSize; ++e) {
        if (!rows_[half_of(e)].keys.contains(key + column_of(e))) s[e] = -ptx::infinity();
      }
    }
    softmax_.update(s, params_.scale_log2, carry);
  }

  FOVEAL_INLINE void rescale(const float (&carry)[2]) {
    if (ptx::any(carry[0] != 1 || carry[1] != 1)) out_.scale_rows(carry[0], carry[1]);
  }

  // `spare` is shared memory that is idle. True if the results are NaN, perhaps for a fault that
  // `report_fault` would find.
  FOVEAL_INLINE bool is_spoiled(const Loader<C, V>& loader, u32 spare) {
    if constexpr (C.paged != 0) softmax_.spoil_if(any_in_worker<C>(ptx::any(loader.is_lost()), spare));
    return (V.ragged || C.paged != 0 || C.float8()) && ptx::any(!(softmax_.sum[0] >= 0));
  }

  // One query of one head.
  struct Row {
    HeadScores<V, true, Functions, DeviceMath<float, true>> head;
    int i;
    Range keys;      // that it may see
    float unit = 1;  // of its products
  };

  // A row that does not exist repeats one that does, and is not written.
  struct Place {
    int i, head;
    bool exists;
  };

  static FOVEAL_INLINE int row_number(int half) { return own_rows<C>() + lane_row() + 8 * half; }
  static FOVEAL_INLINE bool writes_statistics() { return own_slice<C>() == 0 && lane_column() == 0; }
  FOVEAL_INLINE Place place(int row, int group) const {
    const Packing& packing = params_.packing;
    const int i = work_.queries.begin + packing.heads.quotient(row);
    const int nth = packing.first_head(group) + packing.heads.remainder(row);
    const int heads = problem_.group.value;
    return {lesser(i, work_.queries.end - 1), kv_head_ * heads + lesser(nth, heads - 1),
            i < work_.queries.end && nth < heads};
  }
  FOVEAL_INLINE const T* query_at(const Place& at) const {
    const View& q = problem_.q;
    return q.matrix<T>(index_, at.head) + (work_.sequence.q_first + at.i) * q.row_stride;
  }
  FOVEAL_INLINE Row row_at(const Place& at) const {
    Range keys = work_.sequence.keys_of(at.i);
    if constexpr (C.selects != 0) keys = params_.packing.queries == 1 ? work_.keys : list_.ranks(keys);
    return {{params_, work_.sequence, batch_, at.head}, at.i, keys};
  }
  // It costs nothing unless an option looks at keys' positions.
  FOVEAL_INLINE int key_at(int walked) const {
    return C.selects != 0 ? list_.key_at(lesser(walked, work_.keys.end - 1)) : walked;
  }
  FOVEAL_INLINE const u8* first_row(const View& view) const {
    return static_cast<const u8*>(view.data) + (view.offset(C.paged != 0 ? BatchIndex{} : index_, kv_head_) +
                                                work_.sequence.kv_first * view.row_stride) *
                                                   C.element_bytes();
  }
  // What an element of K or V, as the tensor cores see it, must be multiplied by.
  FOVEAL_INLINE float unit(const StoredScale& scale) const {
    if (!C.float8() || work_.keys.empty()) return 1;
    return Math::kUnit * scale_of<Access<float>>(scale, batch_, kv_head_);
  }

  FOVEAL_INLINE Fault fault_in_scales() const {
    Fault fault;
    if (C.float8() && !work_.keys.empty()) {
      checked_scale<Access<float>>(fault, params_.problem.cache, false, batch_, kv_head_);
      checked_scale<Access<float>>(fault, params_.problem.cache, true, batch_, kv_head_);
    }
    return fault;
  }
  // It looks while the first tiles are on their way.
  FOVEAL_INLINE bool is_faulty(Range keys) const {
    if constexpr (C.selects != 0) keys = work_.sequence.keys_of_any(work_.queries);
    const bool clashes = C.paged != 0 && reads_a_clash(params_.problem, params_.claims, batch_, keys);
    return clashes || fault_in_scales() ||
           (V.ragged && fault_of<V.lengths()>(problem_, work_.batch, work_.sequence));
  }

  template <class Use>
  FOVEAL_INLINE void each_pair(int half, float factor, Use use) const {
    FOVEAL_UNROLL
    for (int pair = 0; pair < Math::kWidth / 8; ++pair) {
      const int column = Math::pair_column(pair);
      const Floats2 sums = Math::output_pair(out_, half, pair);
      if (Math::has_column(column)) use(column, Floats2{sums.x * factor, sums.y * factor});
    }
  }

  const Params& params_;
  const Problem& problem_;
  const Work& work_;
  const int batch_;
  const BatchIndex index_;
  const int kv_head_;
  const KeyList list_;
  const Place places_[2];
  Row rows_[2];
  OnlineSoftmax<V.exact_scores, false, V.max_scores ? 0 : kUsualSlack>
      softmax_;  // with none, the reference is the largest
  Fragment<Math::kWidth> out_;
};

// The prompts' kernel runs beside this one, and does not wait. So it may start only when the kernel before
// has ended, and its counter is zero.
FOVEAL_INLINE void let_prompts_start(int* counter) {
  if (ptx::block_index() == 0) {
    if (ptx::thread_index() == 0) {
      ptx::store(counter, 0);
      ptx::fence_global();
    }
    ptx::sync_block();
  }
  ptx::let_next_kernel_start();
}

// `Kind` is a Worker whose `attend(ring)` walks the keys, and ends with `is_spoiled`.
template <Config C, Variant V, class Kind, class... Kept>
FOVEAL_INLINE void run_workers(const Params& params, Kept&... kept) {
  static_assert(C.warps == 1 || C.workers == 1);
  constexpr bool kJoins = C.cutting == kJoined;
  const Splitting& splitting = params.splitting;
  const Divisor& groups = params.packing.groups;
  const int in_block = C.workers == 1 ? 0 : ptx::uniform(ptx::thread_index() / 32);
  const int number = kJoins ? ptx::block_index() : ptx::block_index() * C.workers + in_block;
  const int partition = kJoins ? groups.quotient(number) * C.workers + in_block : groups.quotient(number);
  const int group = groups.remainder(number);
  const bool has_prompts = V.ragged && params.counter != nullptr;
  if (!has_prompts) ptx::let_next_kernel_start();
  if constexpr (!waits_late(C, V)) ptx::wait_for_previous_kernel();
  if (has_prompts) let_prompts_start(params.counter);
  if (partition >= splitting.partitions) return;
  for (int slot = 0; !kJoins && slot < splitting.slots && ptx::thread_index() % (32 * C.warps) == 0; ++slot) {
    ptx::store(&splitting.partials[(partition * splitting.slots + slot) * groups.value + group].count, 0);
  }

  auto splits = partition_of<C, V>(params, partition, group);
  FOVEAL_NO_UNROLL
  for (Work work; ptx::any(splits.next(work));) {
    Kind worker(params, work, group, kept...);
    const bool spoiled = worker.attend(ptx::shared_base() + in_block * C.ring_bytes());
    if constexpr (kJoins) {
      worker.leave_in_ring(in_block);
      join_workers<C, V>(params, work, group);
    } else if (work.splits == 1) {
      worker.write_results();
    } else {
      worker.leave_in_slot(slot_number(splitting, params.packing, partition, work.first_partition, group));
    }
    if (spoiled) worker.report_fault();
    if constexpr (kJoins) return;
  }
}

}  // namespace foveal::decode
