// The parameters of the kernels that make tile maps and tables of relative biases.
#pragma once

#include "formula/functions.hpp"
#include "work/tile_map.hpp"

namespace foveal {

// Blocks are numbered [batch, head, band, spread]. A band is one row of the map, or kRowsPerBlock of them;
// `spread` blocks share its tiles.
struct TileMapParams {
  Problem problem;
  FunctionArguments arguments;
  TileMap map;
  int heads;  // 1 if the mask ignores the head
  int bands, spread;
  int row_tile, step_tile;  // positions in a row, and in each tile along it
  int warps_per_tile;       // of the refining kernel; in a block, of the one for selections
  bool rows_are_keys;
  // For the classifying kernel.
  bool runs_beside = false;  // it needs nothing from the kernel before
  int* counter = nullptr;    // of a later kernel's schedule, to be zeroed
};

constexpr int kRowsPerBlock = 32;
constexpr int kClassifyThreads = 32 * kRowsPerBlock;
// The refining kernel writes a byte of each bit mask at a time.
constexpr int kTilesPerByte = 8;
constexpr int kMostWarpsPerTile = 4;

// Blocks are numbered [batch, head, block of a row].
struct RelativeBiasParams {
  FunctionArguments arguments;
  Offsets offsets;
  float* table;  // [batch, head, row_blocks * kRelativeBiasThreads]
  int heads, row_blocks;
  int centre;  // the column of j - i = 0
  int seq_q, seq_kv;
};

constexpr int kRelativeBiasThreads = 128;

}  // namespace foveal
