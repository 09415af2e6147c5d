#include "plan/sm90.hpp"

#include <numeric>

namespace foveal::plan {

sm90::MapSteps Sm90Pass::add_map(std::size_t offset, const View& view, const Extents& extents, int tile_rows,
                                 int tile_columns) {
  i64 batch_stride = 0;
  for (const i64 stride : view.batch_stride) batch_stride = std::gcd(batch_stride, stride);
  sm90::MapSteps steps{{}, view.head_stride != 0 ? 1 : 0};
  i64 batches = 1;
  for (int n = 0; n < kMaxBatchAxes && batch_stride != 0; ++n) {
    steps.batch[n] = static_cast<int>(view.batch_stride[n] / batch_stride);
    batches += view.batch_stride[n] / batch_stride * (extents.batch[n] - 1);
  }
  const auto extent = [](i64 size) { return static_cast<u64>(std::max<i64>(size, 1)); };
  // An axis of one element still needs a valid stride.
  const auto bytes = [&](i64 stride) {
    return static_cast<u64>(stride != 0 ? stride : padded(extents.columns)) * 2;
  };
  const int slab = sm90::slab_columns(tile_columns);
  maps_.reserve(8);
  maps_.push_back({offset,
                   view.data,
                   view.type,
                   {extent(extents.columns), extent(extents.rows), extent(extents.heads), extent(batches)},
                   {bytes(view.row_stride), bytes(view.head_stride), bytes(batch_stride)},
                   static_cast<u32>(slab),
                   static_cast<u32>(sm90::box_rows(tile_rows)),
                   2 * slab});
  return steps;
}

void Sm90Pass::map_input(sm90::CommonParams& common, sm90::Input input, int rows, int columns) {
  const View& out = call_.pass() == Pass::kForward ? problem_.out : gradients_.out;
  const View* const views[] = {&problem_.q, &problem_.k, &problem_.v, &out,
                               problem_.bias + variant_.streamed_bias};
  const Matrix sizes[] = {q_size(), k_size(), v_size(), out_size()};
  View view = *views[input];
  Extents extents =
      input == sm90::kBias ? Extents::of_scores(problem_, view) : extents_of(view, sizes[input]);
  if (columns == 0) columns = padded(extents.columns);
  if (input == sm90::kBias) {  // the copy engine moves a float as two 16-bit words
    const int words = variant_.bias_words();
    view.type = variant_.element;
    columns *= words;
    extents.columns *= words;
    view.row_stride *= words;
    view.head_stride *= words;
    for (i64& stride : view.batch_stride) stride *= words;
  } else if (problem_.cache.table && (input == sm90::kK || input == sm90::kV)) {
    extents.batch[0] = problem_.cache.pages;
    extents.rows = problem_.cache.page_size.value;
  }
  common.steps[input] = add_map(input * sizeof(TensorMap), view, extents, rows, columns);
}

void Sm90Pass::map_inputs(sm90::CommonParams& common, const Variant& variant, int tile_q, int tile_kv,
                          int columns) {
  for (const sm90::Input input : {sm90::kQ, sm90::kK, sm90::kV, sm90::kOut})
    map_input(common, input, input == sm90::kK || input == sm90::kV ? tile_kv : tile_q, columns);
  if (variant.streams_bias()) map_input(common, sm90::kBias, tile_q, tile_kv);
}

bool Sm90Pass::bias_is_read_once() const {
  return variant_.streams_bias() &&
         Extents::of_scores(problem_, problem_.bias[variant_.streamed_bias]).matrices() ==
             i64{problem_.batch} * problem_.heads;
}

sm90::CommonParams Sm90Pass::common_params(void* captured_sums) const {
  return {.problem = problem_,
          .factors = factors_of<float>(problem_, problem_.scale),
          .threshold = KeepThreshold::of(problem_.dropout.keep),
          .bias_is_read_once = bias_is_read_once(),
          .arguments = arguments_of(call_, captured_sums)};
}

Variant Sm90Pass::with_staged_bias(Variant variant) const {
  for (int n = 0; n < problem_.biases; ++n) {
    if (problem_.bias[n].row_stride == 0 && problem_.bias[n].column_stride != 0)
      variant.staged_bias = static_cast<u8>(n);
  }
  return variant;
}

}  // namespace foveal::plan
