// The parameters of the Hopper kernels, as the planner fills them.
#pragma once

#include "cache/params.hpp"
#include "core/variant.hpp"
#include "formula/dropout.hpp"
#include "formula/functions.hpp"
#include "sm90/eight_bit/params.hpp"
#include "work/query_tiles.hpp"
#include "work/sharing.hpp"
#include "work/split.hpp"
#include "work/tile_map.hpp"

namespace foveal::sm90 {

// A tensor map has one batch axis. Each of the problem's is a multiple of it, and a broadcast one is 0.
struct MapSteps {
  int batch[kMaxBatchAxes];
  int head;
};

// The tensors that the copy engine reads. In the forward pass it writes kOut; in the backward pass that is
// the output's gradient.
enum Input : u8 { kQ, kK, kV, kOut, kBias, kInputs };

struct CommonParams {
  TensorMap maps[kInputs];
  Problem problem;
  Factors factors;
  KeepThreshold threshold;
  Schedule schedule;
  TileMap tile_map;
  MapSteps steps[kInputs];
  bool bias_is_read_once;  // then it should not push K and V out of L2
  FunctionArguments arguments;
};

struct ForwardParams {
  static constexpr auto kName = "sm90::ForwardParams";
  CommonParams common;
  Packing packing;
  Splitting splitting;
  Claims claims;
  KeyCopies copies;
  EightBitOperands eight_bit;
};

// How far the backward kernel has come with dQ's sums. Tiles are counted in the order of its units.
struct DqProgress {
  int* tickets = nullptr;   // tiles that some block has taken to zero
  int* ending = nullptr;    // blocks that have run out of work
  int* zeroed = nullptr;    // tiles, for each unit
  int* summed = nullptr;    // items, for each unit
  int* finished = nullptr;  // whether it is in dQ, for each tile of QueryTiles
  Divisor unit_tiles, head_tiles;
  int unit_heads = 1;  // of queries
  i64 item_tiles = 0;  // a unit's tiles for each of its items, times 2^16, rounded up
};

// A work item of the backward kernel in parts: by the heads of its group, and then by runs of queries.
struct ItemParts {
  Divisor parts, query_parts;
  int heads, queries;  // of each part
};

// For the kernels that settle delta, or make dQ alone.
struct GradientWalkerParams {
  static constexpr auto kName = "sm90::GradientWalkerParams";
  CommonParams common;
  View dout, dlse, dq;
  QueryTiles tiles;
};

struct BackwardParams {
  static constexpr auto kName = "sm90::BackwardParams";
  CommonParams common;
  TensorMap dbias, dk, dv;
  Gradients gradients;
  MapSteps dbias_steps, dk_steps, dv_steps;
  QueryTiles tiles;
  DqProgress progress;
  int* arrived;   // items, for each unit
  int* dq_turns;  // for each tile of QueryTiles
  ItemParts parts;
};

struct BiasSumParams {
  static constexpr auto kName = "sm90::BiasSumParams";
  CommonParams common;
  View gradient;
  Sharing sharing;
  QueryTiles tiles;
};

}  // namespace foveal::sm90
