// Appends new keys and values, and rotates queries. A block has one head of one row of new_k, new_v or q.
#pragma once

#include "decode/access.cuh"
#include "decode/params.hpp"
#include "decode/prepare.hpp"
#include "ptx/thread.cuh"

namespace foveal::decode {

// The sequence and the row of `line`, among `rows` rows of each sequence, or packed ones in all.
FOVEAL_INLINE PackedTile row_at(const Problem& problem, const View& boundaries, int rows, int line) {
  return boundaries ? packed_tile(boundaries, problem.batch, rows, 1, line)
                    : PackedTile{line / rows, line % rows};
}

// Loads whose type is known are in flight together.
template <Scalar Rows, Scalar Angles>
struct PrepareAccess : Access<RealFor<Rows>> {
  using Any = Access<RealFor<Rows>>;

  static FOVEAL_INLINE auto load_row(const View& view, i64 offset) {
    return Any::load(view.data, Rows, offset);
  }
  static FOVEAL_INLINE auto load_angle(const View& view, i64 offset) {
    return Any::load(view.data, Angles, offset);
  }
};

template <Scalar Rows, Scalar Angles>
FOVEAL_INLINE void prepare(const PrepareParams& params) {
  using Typed = PrepareAccess<Rows, Angles>;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const Problem& problem = params.problem;
  const Cache& cache = params.cache;
  const Columns columns{ptx::thread_index(), kPrepareThreads};
  const int number = ptx::block_index() - params.key_lines * problem.kv_heads * 2;
  if (number < 0) {
    const int line = ptx::block_index() / 2 / problem.kv_heads;
    const auto [batch, n] = row_at(problem, cache.cu_seqlens_new, cache.seq_new, line);
    if (batch < 0 || batch >= problem.batch) return;
    const Append append = append_of(problem, cache, batch);
    if (n >= append.rows.end - append.rows.begin) return;
    append_row<Typed>(problem, cache, append, batch, ptx::block_index() / 2 % problem.kv_heads, n,
                      ptx::block_index() % 2 != 0, columns);
  } else {
    const auto [batch, i] =
        row_at(problem, problem.bounds.cu_seqlens_q, problem.seq_q, number / problem.heads);
    const Sequence sequence = cached_sequence(problem, cache, batch);
    if (i >= sequence.q_len) return;
    rotate_query<Typed>(problem, cache, params.rotated, sequence, batch, number % problem.heads, i, columns);
  }
}

}  // namespace foveal::decode
