// Writes each query's RowNumbers for the second backward pass. A block has one tile of kHeldRows queries, and
// a few lanes share each pair of rows.
#pragma once

#include "formula/coarse_lse.hpp"
#include "sm90/extras/walker.cuh"

namespace foveal::sm90::extras {

template <Config C, Variant V, class Functions>
FOVEAL_INLINE void prepare(const Params& params) {
  using T = ElementOf<V.element>;
  constexpr int kPrepareLanes = C.dim_v <= 32 ? 4 : C.dim_v <= 64 ? 8 : 16;
  const Common& common = params.common;
  const Problem& problem = common.problem;
  const Gradients& gradients = common.gradients;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (V.ragged && ptx::thread_index() < 32) audit_lengths<V.lengths(), false>(problem);
  WorkItem at{};
  if (!common.schedule.template find<V.ragged>(ptx::block_index(), problem, kHeldRows, at)) return;
  const Sequence sequence = sequence_of<V.lengths()>(problem, at.batch);
  if (at.tile * kHeldRows >= sequence.q_rows) return;
  const BatchIndex batch = batch_index<V>(problem, at.batch);
  const int lane = ptx::thread_index() % kPrepareLanes;

  const auto run = [&](const View& view, int i) FOVEAL_LAMBDA {
    if (!view || i >= sequence.q_len || 8 * lane >= C.dim_v) return RowRun<T>({});
    const T* row = view.matrix<T>(batch, at.head) + (sequence.q_first + i) * view.row_stride;
    return RowRun<T>(ptx::load(reinterpret_cast<const Words4*>(row) + lane));
  };
  const auto total = [](float part) FOVEAL_LAMBDA {
    FOVEAL_UNROLL
    for (int step = 1; step < kPrepareLanes; step *= 2) part += ptx::shuffle_xor(part, step);
    return part;
  };
  const auto number = [&](const View& view, int i) FOVEAL_LAMBDA {
    return view ? ptx::load(view.matrix<float>(batch, at.head) + (sequence.q_first + i) * view.row_stride)
                : 0;
  };

  FOVEAL_NO_UNROLL
  for (int pair = ptx::thread_index() / kPrepareLanes; pair < kHeldRows / 2;
       pair += kPrepareThreads / kPrepareLanes) {
    const int first = at.tile * kHeldRows + 2 * pair;
    const int next = first + 1 == sequence.q_len ? first : first + 1;  // a last row is its own neighbour
    const RowRun<T> dout[2] = {run(gradients.out, first), run(gradients.out, next)};
    Dual<float> deltas[2];
    float excesses[2];
    FOVEAL_UNROLL
    for (int n = 0; n < 2; ++n) {
      const View& view = n == 0 ? problem.out : tangent_of(problem.out);
      const RowRun<T> out[2] = {run(view, first), run(view, next)};
      Likeness likeness;
      FOVEAL_UNROLL
      for (int c = 0; c < 8; ++c) likeness.add(out[0].at[c], dout[0].at[c], out[1].at[c], dout[1].at[c]);
      excesses[n] =
          Likeness{total(likeness.size), total(likeness.distance)}.excess(common.float_factors.rescale);
      FOVEAL_UNROLL
      for (int row = 0; row < 2; ++row) {
        const float product = out[row].dot(dout[row]);
        if (n == 1) deltas[row].tangent += product;
        if (n == 0)
          deltas[row] = {product, out[row].dot(run(tangent_of(gradients.out), row == 0 ? first : next))};
      }
    }
    const Dual<float> upper{total(deltas[0].value), total(deltas[0].tangent)};
    const Dual<float> lower{total(deltas[1].value), total(deltas[1].tangent)};
    if (lane >= 2) continue;

    const int i = first + lane;
    RowNumbers numbers{.lse = ptx::infinity(), .delta = 0};  // a row with no weights
    if (const float lse = i < sequence.q_rows ? number(problem.lse, i) : -ptx::infinity();
        lse != -ptx::infinity()) {
      const Fault fault = coarse_lse_fault(problem, gradients, batch, at.head, sequence.q_first + i, lse);
      report(problem.faults, fault);
      const Dual<float> dot = fault                 ? ptx::as_float(kNanBits)
                              : i >= sequence.q_len ? 0
                              : lane == 0           ? upper
                                                    : lower;
      numbers = {V.exact_scores ? lse : lse * kLog2E,
                 number(tangent_of(problem.lse), i),
                 dot - Dual<float>{number(gradients.lse, i), number(tangent_of(gradients.lse), i)},
                 number(problem.lse_residual, i) * kLog2E,
                 excesses[0],
                 excesses[1]};
    }
    ptx::store(numbers_of(common, sequence, at.batch, at.head) + number_position(i), numbers);
  }
}

}  // namespace foveal::sm90::extras
