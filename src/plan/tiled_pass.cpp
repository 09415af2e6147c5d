#include "plan/tiled_pass.hpp"

namespace foveal::plan {

TiledPass::TiledPass(Plan& plan, const Call& call, const DeviceFacts& device, const char* family,
                     int most_streamed_bytes, bool streams_whole_runs)
    : plan_(plan), device_(device), given_(call), call_(call) {
  plan.family = family;
  plan.launches.reserve(4);
  if (call.functions != nullptr && problem_.biases < kMaxBiases)
    relative_bias_ = add_relative_bias(plan, call);
  if (relative_bias_) {
    problem_.bias[problem_.biases++] = relative_bias_->table;
    call_.functions = &other_functions_.emplace(call.functions->without_score());
  }
  stage_input(problem_.q, q_size(), "q");
  if (!problem_.cache.present) {  // a cache is read where it lies, or by other kernels
    stage_input(problem_.k, k_size(), "k");
    stage_input(problem_.v, v_size(), "v");
  }
  variant_ = variant_of(call_);
  if (relative_bias_) variant_.bias[problem_.biases - 1].diagonal = true;
  if (most_streamed_bytes > 0) choose_streamed_bias(most_streamed_bytes, streams_whole_runs);
}

bool TiledPass::needs_stand_in(const View& view, Matrix size, const char* name) {
  if (size.rows == 0 || size.columns == 0) return true;
  const bool whole = size.columns % 8 == 0;
  if (whole && is_aligned(view, extents_of(view, size))) return false;
  plan_.notes.push_back(std::string(name) + " is copied: " +
                        (whole ? "its rows are not contiguous runs that start at multiples of 16 bytes"
                               : "its head size is no multiple of 8"));
  return true;
}

void TiledPass::stage_input(View& view, Matrix size, const char* name) {
  if (!needs_stand_in(view, size, name)) return;
  const Extents extents = extents_of(view, size);
  const int pitch = padded(size.columns);
  const View copy = take_view(plan_, extents, view.type, pitch, pitch != size.columns || size.rows == 0);
  add_copy(plan_, copy, view, extents);
  view = copy;
}

void TiledPass::stage_result(View& view, Matrix size, const char* name) {
  if (!needs_stand_in(view, size, name)) return;
  writebacks_.redirect(plan_, view, extents_of(view, size), problem_.q.type, padded(size.columns), false);
}

void TiledPass::choose_streamed_bias(int most_bytes, bool whole_runs) {
  for (int n = 0; n < given_.problem.biases && problem_.seq_kv > 0; ++n) {
    View& bias = problem_.bias[n];
    if (bias.row_stride == 0 || bias.column_stride == 0) continue;
    const Extents extents = Extents::of_scores(problem_, bias);
    // How it is read decides the tiles, which in a deterministic call must not depend on the batch.
    const bool shared =
        call_.deterministic || extents.matrices() < static_cast<i64>(problem_.batch) * problem_.heads;
    const bool starts_well = is_aligned(bias, extents);
    // The rest of a last run may lie past the caller's allocation. A copy's rows are padded.
    const bool aligned = starts_well && (!whole_runs || i64{extents.columns} * size_of(bias.type) % 16 == 0);
    const char* const ragged_end = "its rows' length is no multiple of 16 bytes";
    const bool fits = size_of(bias.type) <= most_bytes;
    if (variant_.streams_bias() || !fits || !(aligned || shared || bias.column_stride != 1)) {
      plan_.notes.push_back(std::string("a bias is read by element, which is slower: ") +
                            (variant_.streams_bias() ? "only one is streamed"
                             : !fits                 ? "its type is too wide to stream"
                             : starts_well           ? ragged_end
                                                     : "its rows do not start at multiples of 16 bytes"));
      continue;
    }
    if (!aligned) {
      plan_.notes.push_back(std::string("bias is copied: ") +
                            (starts_well
                                 ? ragged_end
                                 : "its rows are not contiguous runs that start at multiples of 16 bytes"));
      const View copy = take_view(plan_, extents, bias.type, padded(extents.columns), false);
      add_copy(plan_, copy, bias, extents);
      bias = copy;
    }
    variant_.streamed_bias = static_cast<u8>(n);
    variant_.bias[n] = {bias.type, true, true};
  }
}

TileQuery TiledPass::tile_query() const {
  // Tiles decide the rounding, so a deterministic call takes those of a large batch, whatever its own.
  constexpr i64 kManyUnits = 1 << 16;
  const i64 units = call_.deterministic ? kManyUnits : matrices_of(problem_) * problem_.heads;
  TileQuery query{
      padded(problem_.dim),
      padded(problem_.dim_v),
      problem_.seq_q,
      problem_.seq_kv,
      units,
      problem_.bounds.left < kUnbounded || problem_.bounds.right < kUnbounded || variant_.mapped,
      has_score_function(call_),
      problem_.packed(),
      call_.deterministic,
      static_cast<int>(std::min<i64>(i64{problem_.bounds.left} + problem_.bounds.right + 1, problem_.seq_kv)),
      std::max(problem_.batch, 1),
      problem_.group.value,
      MaskBlocks::of(call_)};
  // Documents mostly differ much in length, and most tokens are in the longer ones.
  const bool labelled = compares_labels(call_);
  query.has_documents = labelled || (query.packed && query.sequences > 1);
  const auto likely = [&](int total, int means, int share) {
    const i64 sequence = query.packed ? std::min<i64>(total, i64{means} * total / query.sequences) : total;
    return static_cast<int>(labelled ? sequence / share : sequence);
  };
  query.longest_q = likely(query.seq_q, 4, 2);
  query.longest_kv = likely(query.seq_kv, 4, 2);
  const int keys = likely(query.seq_kv, 2, 3);
  query.seen =
      std::min(query.band, keys - (query.triangular ? std::min(keys, likely(query.seq_q, 2, 3)) / 2 : 0));
  // A packed call's lengths are totals, which also decide whether a window can hide anything.
  if (call_.deterministic && problem_.packed() && call_.pass() == Pass::kForward) {
    query.seq_q = query.seq_kv = query.band = query.seen = 1 << 16;
    query.triangular = true;
  }
  return query;
}

TiledAxis TiledPass::query_axis(int tile_q) const {
  const i64 bytes = i64{size_of(variant_.element)} * problem_.seq_kv * (problem_.dim + problem_.dim_v);
  return {problem_.heads, problem_.seq_q, tile_q, bytes / problem_.group.value};
}

void TiledPass::stage_outputs() { stage_result(problem_.out, out_size(), "the output"); }

Wanted TiledPass::route_gradients(const std::function<bool(int)>& has_own_kernel) {
  gradients_ = *given_.gradients;
  stage_input(problem_.out, out_size(), "the output");
  stage_input(gradients_.out, out_size(), "the output's gradient");
  if (gradients_.q) stage_result(gradients_.q, q_size(), "q's gradient");
  if (gradients_.k) stage_result(gradients_.k, k_size(), "k's gradient");
  if (gradients_.v) stage_result(gradients_.v, v_size(), "v's gradient");
  for (View* small : {&gradients_.alibi_slopes, &gradients_.sinks}) {
    route_to_sums(*small, Extents::of(problem_, *small, problem_.heads, 1, 1));
  }
  variant_.alibi_gradient = static_cast<bool>(gradients_.alibi_slopes);
  captured_sums_ = add_captured_sums(plan_, call_);

  bool hooks = variant_.alibi_gradient || captured_sums_ != nullptr;
  for (int n = 0; n < given_.problem.biases; ++n) {
    if (!gradients_.bias[n] || has_own_kernel(n)) continue;
    variant_.bias[n].gradient = route_bias_gradient(gradients_.bias[n]);
    hooks = true;
  }
  if (relative_bias_ && relative_bias_->gradient) {
    gradients_.bias[problem_.biases - 1] = relative_bias_->gradient;
    variant_.bias[problem_.biases - 1].gradient = BiasGradient::kSummed;
    hooks = true;
  }
  return {static_cast<bool>(gradients_.q), static_cast<bool>(gradients_.k), static_cast<bool>(gradients_.v),
          gradients_.q || gradients_.k || hooks, hooks};
}

void TiledPass::route_to_sums(View& gradient, const Extents& extents) {
  if (!gradient) return;
  // In float32, the roundings of thousands of atomics would show. The kernels add the gradient of a bias for
  // each query as floats, and have one type for all these sums.
  const bool by_query = std::ranges::any_of(given_.gradients->bias, [](const View& bias) {
    return bias && bias.row_stride != 0 && bias.column_stride == 0;
  });
  variant_.exact_sums = call_.deterministic || (problem_.q.type == Scalar::kF32 && !by_query);
  if (variant_.exact_sums) {
    writebacks_.sum_exactly(plan_, gradient, extents, false);
  } else {
    writebacks_.redirect(plan_, gradient, extents, Scalar::kF32, extents.columns, true);
  }
}

BiasGradient TiledPass::route_bias_gradient(View& gradient) {
  const Extents extents = Extents::of_scores(problem_, gradient);
  if (gradient.row_stride == 0 || gradient.column_stride == 0) {
    route_to_sums(gradient, extents);
    return BiasGradient::kSummed;
  }
  if (extents.matrices() < static_cast<i64>(problem_.batch) * problem_.heads) {
    // Stored with queries contiguous, as the kernel holds them.
    Extents turned = extents;
    std::swap(turned.rows, turned.columns);
    View sums = take_view(plan_, turned, Scalar::kF32, round_up(extents.rows, 8), true);
    std::swap(sums.rows, sums.columns);
    std::swap(sums.row_stride, sums.column_stride);
    writebacks_.redirect(gradient, sums, extents);
    return BiasGradient::kSummedPairs;
  }
  if (skips_tiles(problem_, variant_)) add_zeros(plan_, gradient, extents);
  // Stores of float32 from registers fill their sectors as they are.
  const bool is_ds =
      gradient.type == variant_.element && size_of(gradient.type) == 2 && !variant_.options.any();
  const bool clips = extents.columns % 8 == 0;  // the copy engine writes whole runs of 16 bytes
  if (is_ds && clips && variant_.streamed_gradient() < 0 && is_aligned(gradient, extents))
    return BiasGradient::kStreamed;
  return BiasGradient::kStored;
}

void TiledPass::finish_gradients() {
  writebacks_.add_to(plan_);
  if (relative_bias_) add_relative_bias_gradients(plan_, given_, *relative_bias_);
  add_captured_gradients(plan_, call_, captured_sums_);
}

Variant TiledPass::without_gradients(Variant variant) {
  variant.alibi_gradient = variant.exact_sums = false;
  for (BiasKind& bias : variant.bias) bias.gradient = BiasGradient::kNone;
  return variant;
}

QueryPassParams TiledPass::query_pass_params(int tile_q, int dq_floats) {
  const Schedule schedule = streaming_schedule(problem_, {problem_.heads, problem_.seq_q, tile_q, 0});
  const i64 count = schedule.items;
  tiles_ = {plan_.workspace.take<float>(count * stat_planes(variant_) * tile_q),
            dq_floats > 0 ? plan_.workspace.take<float>(count * dq_floats) : nullptr,
            schedule.tiles,
            schedule.items,
            Divisor::of(tile_q),
            settling_ == Settling::kWhereNeeded ? plan_.workspace.take<u8>(count) : nullptr,
            settling_ == Settling::kAlways && size_of(variant_.element) == 2 && !gradients_.sinks};
  return {problem_, gradients_, factors_of<float>(problem_, problem_.scale),
          schedule, tiles_,     plan_.workspace.take<int>(kBackwardCounters)};
}

void TiledPass::add_query_pass(const char* pass, const char* header, const std::string& config,
                               const QueryPassParams& params, int shared_bytes) {
  // Only what these passes depend on, so that many variants share them.
  const Variant variant{.element = variant_.element,
                        .batch_axes = variant_.batch_axes,
                        .ragged = variant_.ragged,
                        .exact_scores = variant_.exact_scores,
                        .sinks = variant_.sinks,
                        .dropout = variant_.dropout,
                        .exact_sums = variant_.exact_sums};
  chores_.runs_beside = true;  // this launch lets the next start only when those before it have ended
  const PrepareShape shape(params.tiles.size.value, padded(problem_.dim_v) * size_of(variant.element) / 16);
  const bool prepares = shared_bytes > 0;
  const int threads = prepares ? shape.threads : kFinishThreads;
  // Its loads are all that a block has in flight, so registers go to as many blocks as can hold them.
  const int blocks_per_sm = prepares ? std::min(65536 / (threads * (32 + 16 * shape.in_flight)), 16) : 2;
  Launch& launch = add_launch(plan_, key_of(pass, variant) + config,
                              {params.schedule.items, threads, shared_bytes}, params);
  set_source(launch, [=, family = std::string(plan_.family)] {
    return EntryPoint{.name = family + "_" + pass + "_" + name_of(variant.element),
                      .header = header,
                      .params = "QueryPassParams",
                      .function = family + "::" + pass + "<" + config + ", " + literal(variant) + ">",
                      .blocks_per_sm = blocks_per_sm};
  });
}

}  // namespace foveal::plan
