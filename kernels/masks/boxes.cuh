// The kernels that take a call to box order and back.
#pragma once

#include "masks/boxes.hpp"
#include "ptx/memory.cuh"
#include "ptx/thread.cuh"

namespace foveal {

// A thread for each position.
FOVEAL_INLINE void describe_boxes(const BoxOrder& order) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int position = ptx::block_index() * kBoxThreads + ptx::thread_index();
  if (position < order.tables.positions)
    order.describe(position, [](Words2* to, Words2 pair) FOVEAL_LAMBDA { ptx::store(to, pair); });
}

// The block's run of one head's rows, a Unit at a time.
template <bool ToBoxes, class Unit>
FOVEAL_INLINE void move_units(const BoxMoveParams& params, const BoxMoveParams::Part& part, Unit padding) {
  const BoxMove& move = part.move;
  int rest = ptx::block_index() - part.first_block;
  const auto take = [&](const Divisor& count) FOVEAL_LAMBDA {
    const int own = count.remainder(rest);
    rest = count.quotient(rest);
    return own;
  };
  const int head = take(part.heads);
  const int first = take(part.runs) * part.run;
  BatchIndex batch;
  FOVEAL_UNROLL
  for (int axis = 0; axis < kMaxBatchAxes; ++axis) batch.at[axis] = take(part.batches[axis]);

  const int element = size_of(move.tokens.type);
  u8* tokens = static_cast<u8*>(move.tokens.data) + move.tokens.offset(batch, head) * element;
  // The copy's rows follow each other, so the run is one array.
  Unit* run = reinterpret_cast<Unit*>(static_cast<u8*>(move.positions.data) +
                                      move.positions.offset(batch, head) * element) +
              i64{first} * part.units.value;
  // Or the compiler makes these again for each access.
  ptx::pin(tokens);
  ptx::pin(run);
  const i64 token_step = move.tokens.row_stride * element;
  const i64 unit_step = move.tokens.column_stride * static_cast<int>(sizeof(Unit));

  const int count = part.run * part.units.value;
  for (int start = ptx::thread_index(); start < count; start += kBoxRounds * kBoxThreads) {
    Unit *in_rows[kBoxRounds], *in_boxes[kBoxRounds];
    bool is_token[kBoxRounds];
    Unit values[kBoxRounds];
    FOVEAL_UNROLL
    for (int round = 0; round < kBoxRounds; ++round) {
      const int n = lesser(start + round * kBoxThreads, count - 1);
      const int token = ptx::load(params.tables.token(move.side, first + part.units.quotient(n)));
      is_token[round] = token >= 0;
      in_rows[round] = reinterpret_cast<Unit*>(tokens + static_cast<u32>(greater(token, 0)) * token_step +
                                               static_cast<u32>(part.units.remainder(n)) * unit_step);
      in_boxes[round] = run + n;
    }
    FOVEAL_UNROLL
    for (int round = 0; round < kBoxRounds; ++round)
      values[round] = ptx::load(ToBoxes ? in_rows[round] : in_boxes[round]);
    FOVEAL_UNROLL
    for (int round = 0; round < kBoxRounds; ++round) {
      if (ToBoxes && !is_token[round]) values[round] = padding;
      if (start + round * kBoxThreads < count && (ToBoxes || is_token[round]))
        ptx::store(ToBoxes ? in_boxes[round] : in_rows[round], values[round]);
    }
  }
}

// Moves several tensors, all the same way.
template <bool ToBoxes>
FOVEAL_INLINE void move_boxes(const BoxMoveParams& params) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  int number = params.parts - 1;
  while (params.part[number].first_block > ptx::block_index()) --number;
  const BoxMoveParams::Part& part = params.part[number];
  const u64 padding = part.move.padding;
  if (part.unit_bytes == 16) {
    move_units<ToBoxes>(params, part, Words4{});
  } else if (part.unit_bytes == 8) {
    move_units<ToBoxes>(params, part, padding);
  } else if (part.unit_bytes == 4) {
    move_units<ToBoxes>(params, part, static_cast<u32>(padding));
  } else {
    move_units<ToBoxes>(params, part, static_cast<u16>(padding));
  }
}

}  // namespace foveal
