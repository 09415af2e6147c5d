#include "problem/cache.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <utility>

namespace foveal::problem {
namespace {

using Count = std::int64_t;

bool has_shape(const Tensor& tensor, std::initializer_list<Count> shape) {
  return same(tensor.shape, {shape.begin(), shape.size()});
}

// Each axis may also be 1.
bool spreads_to(const Tensor& tensor, std::initializer_list<Count> shape) {
  return std::ranges::equal(tensor.shape, shape,
                            [](Count own, Count full) { return own == 1 || own == full; });
}

// `axis` counts from the end. One that the tensor lacks, or has with size 1, has stride 0.
Count stride_of(const Tensor& tensor, int axis) {
  return -axis <= rank(tensor) && extent(tensor, axis) != 1 ? tensor.strides[rank(tensor) + axis] : 0;
}

// A View with these axes of the tensor as its batch, head, row and column; 0 for one that it lacks.
View view_by_axes(const std::optional<Tensor>& tensor, int batch, int head, int row, int column) {
  if (!tensor || is_empty(*tensor)) return {};
  const auto stride = [&](int axis) { return axis != 0 ? stride_of(*tensor, axis) : 0; };
  const auto size = [&](int axis) { return axis != 0 ? static_cast<int>(extent(*tensor, axis)) : 1; };
  return {tensor->data,   {stride(batch)}, stride(head), stride(row),
          stride(column), size(row),       size(column), static_cast<Scalar>(tensor->dtype)};
}

// Of a tensor with one axis or two. The first is ignored if there is one.
Count integer_at(const Tensor& tensor, Count outer, Count inner) {
  const Count offset = outer * stride_of(tensor, -2) + inner * stride_of(tensor, -1);
  return tensor.dtype == DType::kInt64 ? static_cast<const std::int64_t*>(tensor.data)[offset]
                                       : static_cast<const std::int32_t*>(tensor.data)[offset];
}

void check_pair(const char* first, bool has_first, const char* second, bool has_second) {
  if (has_first != has_second) {
    refuse(has_first ? first : second, " is given without ", has_first ? second : first, "; pass both.");
  }
}

void refuse_what_a_cache_replaces(const Inputs& in) {
  const Origin& at = in.origin;
  for (const auto& [given, name] :
       {std::pair{in.dropout != 0, "dropout"},
        {in.q_lens.has_value(), "q_lens"},
        {in.kv_lens.has_value(), "kv_lens"},
        {in.cu_seqlens_kv.has_value(), "cu_seqlens_kv"},
        {in.diagonal_shift != 0, "diagonal_shift"},
        {at.batch != 0 || at.head != 0 || at.query != 0 || at.key != 0, "origin"}}) {
    if (given) refuse(name, " is given, but has no meaning with a cache; leave it out.");
  }
  if (in.causal == Causal::kTopLeft) {
    refuse("causal is \"top_left\", but with a cache the last query faces the last key; pass causal=True.");
  }
}

}  // namespace

CachedInputs::CachedInputs(const Inputs& inputs, const Cache& cache)
    : in_(inputs), cache_(cache), plain_(inputs) {
  refuse_what_a_cache_replaces(inputs);
  check_caches();
  make_plain();
  sizes_ = check_inputs(plain_);
  check_lengths_and_pages();
  check_new_rows();
  check_rotary();
  check_scale("k_scale", cache.k_scale);
  check_scale("v_scale", cache.v_scale);
}

void CachedInputs::check_caches() {
  const Tensor &q = in_.q, &k = in_.k, &v = in_.v;
  check_float("q", q);
  if (rank(q) != 4 && !(rank(q) == 3 && in_.cu_seqlens_q)) {
    refuse("q is ", q.shape,
           "; it must be [batch, seq, heads, dim], or [total, heads, dim] with cu_seqlens_q. ",
           "For one token of each sequence, pass q[:, None].");
  }
  for (const auto& [name, given] : {std::pair{"k_cache", &k}, {"v_cache", &v}}) {
    const bool float8 = given->dtype == DType::kFloat8E4M3;
    check_described(name, {given->data, float8 ? DType::kUInt8 : given->dtype, given->shape, given->strides});
    if (given->dtype != k.dtype || (given->dtype != q.dtype && !float8)) {
      refuse<InvalidType>("k_cache is ", k.dtype, ", v_cache is ", v.dtype, " and q is ", q.dtype,
                          "; both caches must have q's dtype, or both be float8_e4m3fn.");
    }
    if (rank(*given) != 4) {
      refuse(name, " is ", given->shape,
             "; it must be [batch, capacity, kv_heads, dim], or [pages, page_size, ",
             "kv_heads, dim] with page_table.");
    }
  }
  if (!same(k.shape.first(3), v.shape.first(3))) {
    refuse("v_cache is ", v.shape, " but k_cache is ", k.shape, "; they may differ in the last axis only.");
  }
  if (extent(k, -1) != extent(q, -1)) {
    refuse("k_cache has the head size ", extent(k, -1), " but q has ", extent(q, -1),
           "; only v_cache's may differ.");
  }
  if (in_.layout == Layout::kBhsd) std::swap(sizes_.head_axis, sizes_.seq_axis);
  capacity_ = std::min<Count>(extent(k, sizes_.seq_axis), kMaxLength);
  if (const std::optional<Tensor>& table = cache_.page_table) {
    check_integer("page_table", *table);
    if (rank(*table) != 2)
      refuse("page_table is ", table->shape, "; it must be [batch, pages of a sequence].");
    if (capacity_ == 0 || k.shape[0] == 0 || k.shape[0] >= kMaxLength ||
        extent(k, sizes_.seq_axis) >= kMaxLength) {
      refuse("k_cache is ", k.shape, "; with page_table, its pages and their size must each be from 1 to ",
             kMaxLength - 1, ".");
    }
    capacity_ *= std::min<Count>(table->shape[1], kMaxLength);
  }
  if (capacity_ >= kMaxLength - std::min<Count>(extent(q, sizes_.seq_axis), kMaxLength)) {
    refuse("k_cache is ", k.shape, " and q is ", q.shape, "; the keys that a sequence has room for, and the ",
           "queries, must together be fewer than ", kMaxLength, ".");
  }
}

void CachedInputs::make_plain() {
  static double never_read = 0;
  const int axes = rank(in_.q);
  const auto stand_in = [&](std::array<Count, 4>& shape, const Tensor& cache) {
    std::ranges::copy(cache.shape, shape.begin());
    shape[0] = in_.q.shape[0];
    shape[4 + sizes_.seq_axis] = capacity_;
    return Tensor{&never_read, in_.q.dtype, Shape(shape).last(axes), Shape(no_strides_).last(axes)};
  };
  plain_.k = stand_in(k_shape_, in_.k);
  plain_.v = stand_in(v_shape_, in_.v);
  plain_.cu_seqlens_kv = in_.cu_seqlens_q;
  plain_.origin.query = capacity_;  // functions are compiled for the positions that they may see
  plain_.tile_maps = nullptr;
}

void CachedInputs::check_lengths_and_pages() const {
  const Count batch = sizes_.batch;
  if (cache_.lens) {
    check_integer("cache_lens", *cache_.lens);
    if (!has_shape(*cache_.lens, {batch})) {
      refuse("cache_lens is ", cache_.lens->shape, "; it must be [", batch,
             "], with one number for each sequence.");
    }
  } else if (cache_.len < 0 || cache_.len > capacity_) {
    refuse("cache_lens is ", cache_.len, "; it must be from 0 to ", capacity_,
           ", the room that a sequence has.");
  }
  if (cache_.page_table && cache_.page_table->shape[0] != batch) {
    refuse("page_table is ", cache_.page_table->shape, "; it must have a row for each of ", batch,
           " sequences.");
  }
  if (!cache_.page_table && in_.k.shape[0] < batch) {
    refuse("k_cache is ", in_.k.shape, "; its first axis must hold ", batch,
           " sequences. If it is a pool of pages, pass page_table.");
  }
}

void CachedInputs::check_new_rows() {
  check_pair("new_k", cache_.new_k.has_value(), "new_v", cache_.new_v.has_value());
  if (cache_.cu_seqlens_new && !(cache_.new_k && sizes_.packed)) {
    refuse("cu_seqlens_new is given without new_k or cu_seqlens_q; pass all three.");
  }
  if (!cache_.new_k || !cache_.new_v) return;
  const int axes = rank(in_.q);
  seq_new_ = rank(*cache_.new_k) == axes ? extent(*cache_.new_k, sizes_.seq_axis) : sizes_.seq_q;
  const auto check_rows = [&](const char* name, const Tensor& rows, std::array<Count, 4> shape,
                              const Tensor& cache) {
    check_float(name, rows);
    if (rows.dtype != in_.q.dtype) {
      refuse<InvalidType>(name, " is ", rows.dtype, " but q is ", in_.q.dtype, "; give them one dtype.");
    }
    shape[4 + sizes_.seq_axis] = std::min<Count>(seq_new_, kMaxLength - 1);
    if (!same(rows.shape, Shape(shape).last(axes))) {
      refuse(name, " is ", rows.shape, "; it must be ", Shape(shape).last(axes),
             ": laid out as q is, with the cache's heads and head size.");
    }
    for (int axis = 0; axis < 4; ++axis) {
      if (cache.shape[axis] > 1 && cache.strides[axis] == 0 && !is_empty(cache)) {
        refuse(name, " cannot go into a cache with the strides ", cache.strides,
               ", whose elements share memory; clone() the cache.");
      }
    }
  };
  check_rows("new_k", *cache_.new_k, k_shape_, in_.k);
  check_rows("new_v", *cache_.new_v, v_shape_, in_.v);
  if (const std::optional<Tensor>& boundaries = cache_.cu_seqlens_new) {
    check_integer("cu_seqlens_new", *boundaries);
    if (!has_shape(*boundaries, {sizes_.batch + 1})) {
      refuse("cu_seqlens_new is ", boundaries->shape, "; it must be [", sizes_.batch + 1,
             "], as cu_seqlens_q is.");
    }
  } else if (sizes_.packed && seq_new_ != sizes_.seq_q) {
    refuse("cu_seqlens_new is needed, because q has ", sizes_.seq_q, " rows and new_k has ", seq_new_, ".");
  }
  if (!cache_.lens && !sizes_.packed && cache_.len + seq_new_ > capacity_) {
    refuse("cache_lens is ", cache_.len, " and new_k adds ", seq_new_, ", but a sequence has room for ",
           capacity_, " keys; make the cache larger.");
  }
}

void CachedInputs::check_rotary() const {
  check_pair("rotary_cos", cache_.rotary_cos.has_value(), "rotary_sin", cache_.rotary_sin.has_value());
  const auto check_positions = [&](const char* name, const std::optional<Tensor>& given, Count rows) {
    if (!given) return;
    if (!cache_.rotary_cos) refuse(name, " is given without rotary_cos; only the rotation reads it.");
    check_integer(name, *given);
    if (sizes_.packed && !spreads_to(*given, {rows}) && !spreads_to(*given, {1, rows})) {
      refuse(name, " is ", given->shape, "; with packed sequences it must be [", rows, "].");
    }
    if (!sizes_.packed && !spreads_to(*given, {sizes_.batch, rows})) {
      refuse(name, " is ", given->shape, "; it must be [", sizes_.batch, ", ", rows,
             "], where either may be 1.");
    }
  };
  if (cache_.k_positions && !cache_.new_k) refuse("k_positions is given without new_k; pass both.");
  check_positions("q_positions", cache_.q_positions, sizes_.seq_q);
  check_positions("k_positions", cache_.k_positions, seq_new_);
  if (!cache_.rotary_cos || !cache_.rotary_sin) return;
  const Tensor& cos = *cache_.rotary_cos;
  check_float("rotary_cos", cos);
  check_float("rotary_sin", *cache_.rotary_sin);
  if (cache_.rotary_sin->dtype != cos.dtype) {
    refuse<InvalidType>("rotary_sin is ", cache_.rotary_sin->dtype, " but rotary_cos is ", cos.dtype,
                        "; give them one dtype.");
  }
  if (rank(cos) != 2 || is_empty(cos) || cos.shape[0] >= kMaxLength || cos.shape[1] > sizes_.dim / 2) {
    refuse("rotary_cos is ", cos.shape,
           "; it must be [positions, pairs], with one column for each rotated pair, ", "so at most ",
           sizes_.dim / 2, ". If each angle comes twice, pass one half.");
  }
  if (!same(cos.shape, cache_.rotary_sin->shape)) {
    refuse("rotary_sin is ", cache_.rotary_sin->shape, "; it must be ", cos.shape, ", as rotary_cos is.");
  }
}

void CachedInputs::check_scale(const char* name, const CacheScale& scale) const {
  if ((scale.each || scale.number != 1) && in_.k.dtype != DType::kFloat8E4M3) {
    refuse(name, " is given, but the cache is ", in_.k.dtype, "; only a float8_e4m3fn cache has scales.");
  }
  if (std::isnan(scale.number) || scale.number < FLT_MIN || scale.number > FLT_MAX) {
    refuse(name, " is ", scale.number, "; it must be positive and finite.");
  }
  if (!scale.each) return;
  const Tensor& each = *scale.each;
  check_float(name, each);
  if (rank(each) != 0 && !spreads_to(each, {sizes_.kv_heads}) &&
      !spreads_to(each, {sizes_.batch, sizes_.kv_heads})) {
    refuse(name, " is ", each.shape, "; it must be one number, [", sizes_.kv_heads, "] or [", sizes_.batch,
           ", ", sizes_.kv_heads, "], with a scale for each head of the cache.");
  }
}

View CachedInputs::rows_view(const Tensor& tensor) const {
  return view_by_axes(tensor, -4, sizes_.head_axis, sizes_.seq_axis, -1);
}

void CachedInputs::build(Problem& problem, decode::Cache& cache) const {
  problem.offsets.query = 0;
  problem.bounds.cu_seqlens_kv = {};
  problem.k = rows_view(in_.k);
  problem.v = rows_view(in_.v);
  problem.k.type = problem.v.type = static_cast<Scalar>(in_.k.dtype);
  cache.len = cache_.lens ? 0 : static_cast<int>(cache_.len);
  cache.lens = view_by_axes(cache_.lens, -1, 0, 0, 0);
  cache.pages = static_cast<int>(std::min<Count>(in_.k.shape[0], kMaxLength));
  if (cache_.page_table) {
    cache.table = view_by_axes(cache_.page_table, -2, 0, 0, -1);
    cache.page_size = Divisor::of(static_cast<int>(extent(in_.k, sizes_.seq_axis)));
    cache.k_page_stride = std::exchange(problem.k.batch_stride[0], 0);
    cache.v_page_stride = std::exchange(problem.v.batch_stride[0], 0);
  }
  cache.k_scale = {cache_.k_scale.number, view_by_axes(cache_.k_scale.each, -2, -1, 0, 0)};
  cache.v_scale = {cache_.v_scale.number, view_by_axes(cache_.v_scale.each, -2, -1, 0, 0)};
  if (cache_.new_k && cache_.new_v) {
    cache.new_k = rows_view(*cache_.new_k);
    cache.new_v = rows_view(*cache_.new_v);
    cache.seq_new = static_cast<int>(seq_new_);
    cache.cu_seqlens_new =
        view_by_axes(cache_.cu_seqlens_new ? cache_.cu_seqlens_new : in_.cu_seqlens_q, 0, 0, 0, -1);
  }
  cache.cos = view_by_axes(cache_.rotary_cos, 0, 0, -2, -1);
  cache.sin = view_by_axes(cache_.rotary_sin, 0, 0, -2, -1);
  cache.interleaved = cache_.rotary_interleaved;
  cache.q_positions = view_by_axes(cache_.q_positions, -2, 0, -1, 0);
  cache.k_positions = view_by_axes(cache_.k_positions, -2, 0, -1, 0);
}

void CachedInputs::check_values() const {
  if (in_.cu_seqlens_q) check_rising("cu_seqlens_q", *in_.cu_seqlens_q, sizes_.seq_q);
  if (cache_.cu_seqlens_new) check_rising("cu_seqlens_new", *cache_.cu_seqlens_new, seq_new_);
  for (Count batch = 0; batch < sizes_.batch; ++batch) check_values_of(batch);
}

void CachedInputs::check_values_of(Count batch) const {
  struct Rows {
    Count first, count;
  };
  const auto rows_of = [&](const std::optional<Tensor>& boundaries, Count all) {
    if (!boundaries || all == 0) return Rows{0, all};
    const Count first = integer_at(*boundaries, 0, batch);
    return Rows{first, integer_at(*boundaries, 0, batch + 1) - first};
  };
  const Rows queries = rows_of(in_.cu_seqlens_q, sizes_.seq_q);
  const Rows added = rows_of(cache_.cu_seqlens_new ? cache_.cu_seqlens_new : in_.cu_seqlens_q, seq_new_);
  const Count held = cache_.lens ? integer_at(*cache_.lens, 0, batch) : cache_.len;
  const Count start = in_.kv_starts ? integer_at(*in_.kv_starts, 0, batch) : 0;
  for (const auto& [name, value] : {std::pair{"cache_lens", held}, {"kv_starts", start}}) {
    if (value < 0 || value > capacity_) {
      refuse(name, "[", batch, "] is ", value, "; it must be from 0 to ", capacity_,
             ", the room that a sequence has.");
    }
  }
  const Count total = held + added.count;
  if (total > capacity_) {
    refuse("cache_lens[", batch, "] is ", held, " and new_k adds ", added.count,
           ", but a sequence has room for ", capacity_, " keys; make the cache larger.");
  }
  for (const Tensor& bias : in_.biases) check_covers("bias", bias, batch, queries.count, total);
  if (in_.mask) check_covers("mask", *in_.mask, batch, queries.count, total);

  if (cache_.page_table) {
    // Pages that no query can see may have been given back.
    const Count first_seen =
        std::max(start, total - queries.count - std::min(in_.window_left.value_or(total), total));
    const Count first = std::min(queries.count > 0 ? first_seen : total, held);
    const Count page_size = extent(in_.k, sizes_.seq_axis);
    for (Count n = first / page_size; first < total && n * page_size < total; ++n) {
      const Count page = integer_at(*cache_.page_table, batch, n);
      if (page < 0 || page >= in_.k.shape[0]) {
        refuse("page_table[", batch, ", ", n, "] is ", page, "; it must be from 0 to ", in_.k.shape[0] - 1,
               ", since that sequence has ", total, " keys.");
      }
    }
  }

  if (!cache_.rotary_cos) return;
  const Count positions = cache_.rotary_cos->shape[0];
  const auto check_positions = [&](const char* what, const std::optional<Tensor>& given, Rows rows,
                                   Count first) {
    for (Count n = 0; n < rows.count; ++n) {
      const Count position = given ? integer_at(*given, batch, rows.first + n) : first + n;
      if (position < 0 || position >= positions) {
        refuse("rotary_cos has ", positions, " rows, but ", what, n, " of sequence ", batch,
               " is at position ", position, "; it must have a row for each position.");
      }
    }
  };
  check_positions("query ", cache_.q_positions, queries, std::max<Count>(total - queries.count, 0));
  check_positions("new key ", cache_.k_positions, added, held);
}

}  // namespace foveal::problem
