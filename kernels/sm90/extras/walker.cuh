// The frame of the Hopper kernels for tangents and statistics.
//
// A block holds 128 queries, or 128 keys, with all their factors, and walks along the other axis. Each of two
// consumers owns 64 of those rows. For each tile it starts the products that make scores, works on those in
// registers, and then adds products of the results to its sums. It keeps its turn from one tile's last
// products to the next tile's first, so its work on scores runs beside the other consumer's products.
#pragma once

#include "formula/gradient.cuh"
#include "formula/head_scores.cuh"
#include "simt/dual.cuh"
#include "sm90/extras/params.hpp"
#include "sm90/scaffold.cuh"

namespace foveal::sm90::extras {

// Those of a sequence's first query.
FOVEAL_INLINE RowNumbers* numbers_of(const Common& common, const Sequence& sequence, int batch, int head) {
  const Problem& problem = common.problem;
  const i64 slot = problem.packed() ? i64{head} * common.slots + sequence.q_first / kHeldRows + batch + 1
                                    : (i64{batch} * problem.heads + head) * common.slots;
  return common.numbers + slot * kHeldRows;
}

// One query head's walk. The heads that share a tile of keys follow each other, and add to the same sums.
template <Variant V>
struct alignas(16) Item {
  bool live, faulty;
  bool opens, closes;  // it is the first, or the last, of those
  int first;           // of the held rows
  int batch, head;
  Walk<V.mapped> walk;
  Words2 stream;
  Sequence sequence;
  i64 first_tile;  // among those of dQ's sums
};

struct Nothing {
  FOVEAL_INLINE void operator()() const {}
};

template <int N>
struct Constant {
  static constexpr int kValue = N;
};

// Calls `use(Constant<F>)` for each factor F in [First, End) that the kernel has, and holds or else walks.
template <Config C, bool Held, int First = 0, int End = kFactors, class Use>
FOVEAL_INLINE void each_factor(Use use) {
  if constexpr (First < End) {
    if constexpr (C.has(First) && C.holds(First) == Held) use(Constant<First>{});
    each_factor<C, Held, First + 1, End>(use);
  }
}

template <Config C, Variant V>
struct Block {
  static constexpr int kMaps = 0;
  static constexpr bool kAudits = V.ragged && (C.job == kForward || C.job == kMaxima || C.job == kRowTotals);
  static constexpr bool kWalksValues = !C.inspects();
  static constexpr int kControl = C.control();

  const Params& params;
  const Common& common = params.common;
  const Problem& problem = common.problem;
  const u32 base = ptx::shared_base();
  WorkQueue<Item<V>> items{base + kControl};
  Pipeline<1> held{base + kControl, 1};
  Pipeline<C.stages> early{base + kControl, 2};  // Q or K, and the queries' numbers
  Pipeline<C.stages> late{base + kControl, 3};   // dO or V
  Pipeline<1> shared_ds{base + kControl, 4};     // from both consumers to the last

  FOVEAL_INLINE void initialise() const {
    constexpr int kReaders = 4 * C.warpgroups.consumers;
    items.initialise(1, kReaders);
    held.initialise(1, kReaders);
    early.initialise(1, kReaders);
    late.initialise(1, kReaders);
    if constexpr (C.sums_dq != 0) shared_ds.initialise(kReaders, 4);
  }

  // The current one, if the factor is walked.
  template <int F>
  FOVEAL_INLINE auto tile() const {
    constexpr bool kStacked = C.stacks_queries() && F < kK;
    constexpr int kOffset = C.offset(kStacked ? kQ : F);
    const SharedTile<C.rows(F), C.columns(F), C.rows(F) * (kStacked ? 2 : 1)> ring{base + kOffset};
    return ring[C.holds(F) ? 0 : F < kV ? early.stage() : late.stage()].from(kStacked ? F * C.tile : 0);
  }
  FOVEAL_INLINE u32 numbers_address() const {
    constexpr int kOffset = C.numbers();
    return base + kOffset + early.stage() * C.numbers_size();
  }

  FOVEAL_INLINE void produce(int warp) {
    if (warp != 0) return;
    take_items(items, common.schedule, common.schedule.items, [&](int index) FOVEAL_LAMBDA {
      WorkItem at{};
      if (common.schedule.template find<V.ragged, C.holds_keys()>(index, problem, kHeldRows, at)) take(at);
    });
  }

 private:
  FOVEAL_INLINE void take(const WorkItem& at) {
    Item<V> item{.live = true,
                 .first = at.tile * kHeldRows,
                 .batch = at.batch,
                 .head = at.head,
                 .sequence = sequence_of<V.lengths()>(problem, at.batch)};
    const Sequence& sequence = item.sequence;
    if (item.first >= (C.holds_keys() ? sequence.kv_rows : sequence.q_rows)) return;
    Range own{item.first, item.first + kHeldRows};
    if constexpr (C.inspects()) {
      if constexpr (!C.holds_keys()) own = common.wanted.chosen(sequence, own);
      if (own.empty() || !common.wanted.heads.contains(at.head)) return;
    }
    if (C.job == kSettle && !needs_settling(item)) return;
    Range walked = C.holds_keys() ? sequence.queries_of_any(own) : sequence.keys_of_any(own);
    if constexpr (C.job == kKeyTotals) walked = common.wanted.chosen(sequence, walked);
    item.faulty = kAudits && fault_of<V.lengths()>(problem, at.batch, sequence);

    const int members = C.job == kKeyGradients ? problem.group.value : 1;
    for (int member = 0; member < members; ++member) {
      item.head = at.head * members + member;
      item.opens = member == 0;
      item.closes = member + 1 == members;
      const TileBits* row = common.tile_map.row(batch_index<V>(problem, at.batch), item.head, at.slot);
      item.walk = Walk<V.mapped>::over(walked, C.tile, row);
      if constexpr (V.dropout) item.stream = stream_of(problem, at.batch, item.head);
      if constexpr (C.sums_dq != 0) {
        item.first_tile =
            common.tiles.first(problem, V.ragged && problem.packed(), sequence, at.batch, item.head, C.tile);
      }
      items.publish(item);
      if (item.opens) load<true, kQ, kFactors>(held, item, item.first);
      for (auto walk = item.walk; !walk.done(); walk.next()) {
        load<false, kQ, kV>(early, item, walk.tile * C.tile);
        if constexpr (kWalksValues) load<false, kV, kFactors>(late, item, walk.tile * C.tile);
      }
    }
  }

  FOVEAL_INLINE bool needs_settling(const Item<V>& item) const {
    if (common.settling == Settling::kAlways) return true;
    const RowNumbers* rows = numbers_of(common, item.sequence, item.batch, item.head) + item.first;
    float of_out = 0;
    float of_tangent = 0;
    for (int row = lane_index(); row < kHeldRows; row += 32) {
      of_out += ptx::load(&rows[row].excess);
      of_tangent += ptx::load(&rows[row].tangent_excess);
    }
    of_out = warp_sum(of_out);
    of_tangent = warp_sum(of_tangent);
    return ptx::any(Likeness::needs_settling(of_out) || Likeness::needs_settling(of_tangent));
  }

  template <bool Held, int First, int End, int Stages>
  FOVEAL_INLINE void load(Pipeline<Stages>& pipeline, const Item<V>& item, int row) {
    constexpr int kNumbers = !Held && First == kQ ? C.numbers_size() : 0;
    int bytes = kNumbers;
    each_factor<C, Held, First, End>([&](auto f) FOVEAL_LAMBDA {
      constexpr int kBytes = C.tile_size(decltype(f)::kValue);
      bytes += kBytes;
    });
    pipeline.load(bytes, [&](int /*stage*/, u32 barrier) FOVEAL_LAMBDA {
      const Sequence& sequence = item.sequence;
      each_factor<C, Held, First, End>([&](auto f) FOVEAL_LAMBDA {
        constexpr int kF = decltype(f)::kValue;
        Corner from = corner(common.maps[kF], common.steps[kF], batch_index<V>(problem, item.batch),
                             is_of_keys(kF) ? problem.group.quotient(item.head) : item.head,
                             (is_of_keys(kF) ? sequence.kv_first : sequence.q_first) + row);
        from.at.batch += common.absent[kF];
        tile<kF>().load(from, barrier);
      });
      if constexpr (kNumbers != 0) {
        ptx::load_bytes(numbers_address(), numbers_of(common, sequence, item.batch, item.head) + row,
                        kNumbers, barrier);
      }
    });
  }
};

// A fragment with its tangent.
template <int Columns>
struct DualFragment {
  Fragment<Columns> value, tangent;

  FOVEAL_INLINE Dual<float> get(int e) const { return {value[e], tangent[e]}; }
  FOVEAL_INLINE void set(int e, Dual<float> number) {
    value[e] = number.value;
    tangent[e] = number.tangent;
  }
};

template <class T, int Columns>
struct PackedDual {
  PackedFragment<T, Columns> value, tangent;

  FOVEAL_INLINE void pack(const DualFragment<Columns>& from) {
    value.pack(from.value);
    tangent.pack(from.tangent);
    pin(value, tangent);
  }
};

// Dropout's bits for a fragment with keys along its rows. A lane draws the warp's 16 keys for one query
// in 32.
template <int Columns>
struct TurnedKeepBits {
  u32 at[Columns / 32];

  template <bool Straddles>
  FOVEAL_INLINE void draw(Words2 stream, const KeepThreshold& threshold, const Offsets& offsets, int key,
                          int query) {
    FOVEAL_UNROLL
    for (int n = 0; n < Columns / 32; ++n)
      at[n] = keep_run<Straddles>(stream, threshold, offsets, query + 32 * n + lane_index(), key & ~31) >>
              key % 32;
  }
  FOVEAL_INLINE void drop(Fragment<Columns>& values) const {
    FOVEAL_UNROLL
    for (int e = 0; e < Columns / 2; ++e) {
      const u32 word = ptx::shuffle(at[column_of(e) / 32], lane_column() + column_of(e) % 32);
      if ((word >> (lane_row() + 8 * half_of(e)) & 1) == 0) values[e] = 0;
    }
  }
};

// A consumer's way through its items.
template <Config C, Variant V, class Functions>
class Walker : protected Block<C, V> {
 public:
  FOVEAL_INLINE Walker(const Block<C, V>& block, int warp)
      : Block<C, V>(block), warp_(warp), consumer_(warp >> 2), turns_(consumer_) {}

 protected:
  using Base = Block<C, V>;
  using T = ElementOf<V.element>;
  using Formula = HeadScores<V, true, Functions, DeviceMath<Dual<float>, true>>;
  using Base::common, Base::early, Base::held, Base::items, Base::late, Base::problem;
  static constexpr int kTile = C.tile;
  static constexpr bool kHoldsKeys = C.holds_keys();

  // Calls `use()` for each item, once its held rows have arrived.
  template <class Use>
  FOVEAL_INLINE void each_item(Use use) {
    for (items.wait_full(); ptx::any(item().live); items.wait_full()) {
      if (ptx::any(item().opens)) {
        held.wait_full();
        zero_unseen<true, kQ, kFactors>(item().first, true);
      }
      use();
      items.release();
    }
    turns_.close();
  }

  // For each tile: `score(between)` makes the scores, `weigh()` uses them, `add()` starts the products that
  // follow, and `retire(Constant<N>)` waits for those while N later groups run. `score` calls `between()`
  // after it has started one group, and `await_scores` after the last. `end()` is the last use of the held
  // rows.
  template <class Score, class Weigh, class Add, class Retire, class End = Nothing>
  FOVEAL_INLINE void walk(Score score, Weigh weigh, Add add, Retire retire, End end = {}) {
    // A tile's first product starts before the sums of the tile before end. ptxas would serialise the forward
    // pass's.
    constexpr bool kOverlaps = C.job == kQueryGradients || C.job == kKeyGradients;
    const Item<V> work = item();
    const Range own{work.first + consumer_ * kGroupRows, work.first + (consumer_ + 1) * kGroupRows};
    const Range clear =
        uniform(kHoldsKeys ? work.sequence.queries_of_all(own) : work.sequence.keys_of_all(own));
    const auto take_tile = [&](auto between) FOVEAL_LAMBDA {
      early.wait_full();
      zero_unseen<false, kQ, kV>(first_column(), walk_.needs_custom_mask());
      if constexpr (Base::kWalksValues && C.job != kForward) await_late();
      score(between);
    };
    turns_.wait();
    walk_ = work.walk.uniform();
    if (!walk_.done()) {
      take_tile(Nothing{});
      while (true) {
        needs_bounds_ = !clear.covers({first_column(), first_column() + kTile});
        weigh();
        if constexpr (C.job == kForward) await_late();
        turns_.wait();
        add();
        if constexpr (!kOverlaps) retire(Constant<0>{});
        walk_.next();
        if (walk_.done()) break;
        take_tile([&]() FOVEAL_LAMBDA {
          if constexpr (kOverlaps) retire(Constant<1>{});
        });
      }
      if constexpr (kOverlaps) retire(Constant<0>{});
    }
    turns_.pass();
    end();
    if (ptx::any(item().closes)) held.release();
  }
  template <class... Fragments>
  FOVEAL_INLINE void await_scores(Fragments&... fragments) {
    turns_.pass();
    draw_keep_bits();
    await<0>(fragments...);
  }

  // It is read afresh each time, which keeps it out of the registers.
  FOVEAL_INLINE Item<V> item() const { return items.read(); }
  // The warp's first row, and the tile's first column, from the sequence's start.
  FOVEAL_INLINE int first_row(const Item<V>& work) const { return work.first + 16 * warp_; }
  FOVEAL_INLINE int first_column() const { return walk_.tile * kTile; }

  // d = A·Bᵀ for a held and a walked factor. A `d` of twice the width also takes what is stacked on B.
  template <int A, int B, int Width>
  FOVEAL_INLINE void start_rows(Fragment<Width>& d, bool accumulate = false) const {
    start_product<T, round_up(C.columns(A), 16)>(
        d, afresh(this->template tile<A>().from(consumer_ * kGroupRows).depth_across()),
        afresh(this->template tile<B>().depth_across()), accumulate);
  }
  // The same with its tangent, for a factor of the queries and one of the keys.
  template <int OfQueries, int OfKeys, class Between = Nothing>
  FOVEAL_INLINE void start_dual(DualFragment<kTile>& d, Between between = {}) const {
    constexpr int kA = kHoldsKeys ? OfKeys : OfQueries;
    constexpr int kB = kHoldsKeys ? OfQueries : OfKeys;
    start_rows<kA, kB>(d.value);
    between();
    if constexpr (C.has(kA + 1)) start_rows<kA + 1, kB>(d.tangent);
    if constexpr (C.has(kB + 1)) start_rows<kA, kB + 1>(d.tangent, C.has(kA + 1));
  }
  // Adds the tangent of a·B, for a walked factor.
  template <int B, int Width>
  FOVEAL_INLINE void start_tangent(Fragment<Width>& sums, PackedDual<T, kTile>& a) const {
    start_product(sums, a.tangent, this->template tile<B>().depth_down(), true);
    if constexpr (C.has(B + 1)) start_product(sums, a.value, this->template tile<B + 1>().depth_down(), true);
  }

  FOVEAL_INLINE ScoreHooks<V, Functions, kTile, kHoldsKeys> hooks() const {
    const Item<V> work = item();
    const struct {
      const Problem& problem;
      const Factors& factors;
      const FunctionArguments& arguments;
    } site{problem, common.float_factors, common.arguments};
    return {site, work.sequence, work.batch, work.head, first_row(work), first_column()};
  }
  FOVEAL_INLINE void mask(Fragment<kTile>& scores) const {
    if (walk_.needs_custom_mask()) hooks().mask_custom(scores);
    if (needs_bounds_) hooks().mask_bounds(scores);
  }
  template <class... Fragments>
  FOVEAL_INLINE void drop(Fragments&... fragments) const {
    if constexpr (V.dropout) (keep_.drop(fragments), ...);
  }

  // The formula with tangents, for one element of the tile at a time.
  struct Scorer {
    Formula formula;
    int row, column;  // of the lane's first element
    float scale;

    FOVEAL_INLINE int query(int e) const { return kHoldsKeys ? column + column_of(e) : row + 8 * half_of(e); }
    FOVEAL_INLINE int key(int e) const { return kHoldsKeys ? row + 8 * half_of(e) : column + column_of(e); }
    // From a masked product. Unless the variant has exact scores, the value is left divided by the scale.
    FOVEAL_INLINE Dual<float> score(Dual<float> product, int e, typename Formula::Kept& kept) const {
      if constexpr (!V.exact_scores) return {product.value, product.tangent * scale};
      const bool hidden = product.value == -ptx::infinity();
      const Dual<float> s = formula.score(hidden ? Dual<float>{0} : product, query(e), key(e), kept);
      return hidden || s.value == -ptx::infinity() ? Dual<float>{-ptx::infinity()} : s;
    }
  };
  FOVEAL_INLINE Scorer scorer() const {
    const Item<V> work = item();
    return {Formula(common, work.sequence, work.batch, work.head), first_row(work) + lane_row(),
            first_column() + lane_column(), common.float_factors.scale};
  }

  // Writes the warp's rows of a result that is like Q or K.
  template <int Width>
  FOVEAL_INLINE void store(const View& view, const Fragment<Width>& sums, float upper, float lower) const {
    const Item<V> work = item();
    const Sequence& sequence = work.sequence;
    const int row = first_row(work);
    PackedFragment<T, Width> rounded;
    rounded.pack(sums, upper, lower);
    T* const matrix = view.matrix<T>(batch_index<V>(problem, work.batch),
                                     kHoldsKeys ? problem.group.quotient(work.head) : work.head);
    store_rows(rounded,
               matrix + ((kHoldsKeys ? sequence.kv_first : sequence.q_first) + row) * view.row_stride,
               view.row_stride, (kHoldsKeys ? sequence.kv_rows : sequence.q_rows) - row);
  }

  FOVEAL_INLINE int warp() const { return warp_; }
  FOVEAL_INLINE int tile_index() const { return walk_.tile; }

  // Of the lane's upper row, if the rows are queries. The lower row's follow 8 later.
  FOVEAL_INLINE RowNumbers* own_numbers() const {
    const Item<V> work = item();
    return numbers_of(common, work.sequence, work.batch, work.head) + first_row(work) +
           number_position(lane_row());
  }
  // Of an element's column, if the rows are keys.
  FOVEAL_INLINE RowNumbers numbers_at(int e) const {
    return ptx::load_shared<RowNumbers>(this->numbers_address() +
                                        (lane_column() / 2 + number_position(column_of(e))) *
                                            int{sizeof(RowNumbers)});
  }

 private:
  // Otherwise ptxas keeps each descriptor for its next use, and they outnumber the uniform registers.
  template <class Operand>
  static FOVEAL_INLINE Operand afresh(Operand operand) {
    return {static_cast<u32>(ptx::uniform(static_cast<int>(operand.low)))};
  }

  FOVEAL_INLINE void await_late() {
    late.wait_full();
    zero_unseen<false, kV, kFactors>(first_column(), walk_.needs_custom_mask());
  }

  // Rows outside the sequence's lengths, and keys that a KeyMask hides, may hold anything.
  template <bool Held, int First, int End>
  FOVEAL_INLINE void zero_unseen(int first, bool may_be_masked) const {
    each_factor<C, Held, First, End>([&](auto f) FOVEAL_LAMBDA {
      constexpr int kF = decltype(f)::kValue;
      if constexpr (V.ragged) {
        const Sequence sequence = item().sequence;
        const Range valid = uniform(is_of_keys(kF) ? sequence.keys : Range{0, sequence.q_len});
        this->template tile<kF>().zero_outside(valid, ptx::uniform(first), consumer_);
      }
      if (V.masks_keys() && is_of_keys(kF) && may_be_masked)
        this->template tile<kF>().zero_hidden(key_mask<V>(problem, item().batch, item().head), first,
                                              consumer_);
    });
  }

  FOVEAL_INLINE void draw_keep_bits() {
    if constexpr (V.dropout) {
      const Item<V> work = item();
      keep_.template draw<V.dropout_straddles>(work.stream, common.threshold, problem.offsets,
                                               first_row(work), first_column());
      pin(keep_);  // drawn while the products run
    }
  }

  const int warp_, consumer_;  // counted among the consumers
  const Turns<C.warpgroups> turns_;
  Walk<V.mapped> walk_;
  bool needs_bounds_;
  Choose<kHoldsKeys, TurnedKeepBits<kTile>, KeepBits<kTile>> keep_;
};

}  // namespace foveal::sm90::extras
