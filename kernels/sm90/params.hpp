// The parameters of the Hopper kernels, as the planner fills them.
#pragma once

#include "core/dropout.hpp"
#include "core/functions.hpp"
#include "core/query_tiles.hpp"
#include "core/sharing.hpp"
#include "core/tile_map.hpp"
#include "core/variant.hpp"

namespace foveal::sm90 {

// A tensor map has one batch axis. Each of the problem's is a multiple of it, and a broadcast one is 0.
struct MapSteps {
  int batch[kMaxBatchAxes];
  int head;
};

struct CommonParams {
  Problem problem;
  Factors factors;
  KeepThreshold threshold;
  Schedule schedule;
  TileMap tile_map;
  MapSteps q_steps, k_steps, v_steps, out_steps, bias_steps;  // in the backward pass, `out` is its gradient
  bool bias_is_read_once;                                     // then it should not push K and V out of L2
  FunctionArguments arguments;
};

struct ForwardParams {
  TensorMap q, k, v, out, bias;
  CommonParams common;
};

struct BackwardParams {
  TensorMap q, k, v, dout, bias, dbias;
  CommonParams common;
  Gradients gradients;
  MapSteps dbias_steps;
  QueryTiles tiles;
};

struct BiasSumParams {
  TensorMap q, k, v, dout, bias;
  CommonParams common;
  View gradient;
  Sharing sharing;
  QueryTiles tiles;
};

}  // namespace foveal::sm90
