// What the planner and the backward kernels for fine selections agree on.
//
// A list's *rows* are the pairs of a query and a head that share it, and one head of K and V. The lists are
// taken one *strip* at a time, in one of three ways. Each adds to float32 sums of dK and dV.
//
//   fuse      holders.cuh finds the lists that hold each tile of keys, and fused.cuh makes all gradients
//   collect   dq.cuh or dq_hopper.cuh gathers each list's keys, makes dQ, and leaves the *terms*, dS and P.
//             collect.cuh multiplies those by Q and dO, for one tile of keys at a time
//   scatter   the same, but scatter.cuh takes one list at a time
#pragma once

#include "decode/params.hpp"
#include "formula/dropout.hpp"
#include "sm80/config.hpp"
#include "work/query_tiles.hpp"

namespace foveal::gathered {

using decode::Config;
using decode::kWarpRows;

constexpr int kStatisticsTile = 64;  // queries
constexpr int kMarkingThreads = 256;

// After the ring, warpgroups keep Q, dO, dS, and dP on its way from the second to the first.
FOVEAL_INLINE constexpr int dq_shared_bytes(const Config& c) {
  if (c.warpgroups == 0) return c.shared_bytes();
  return c.ring_bytes() + c.rows() * (c.k_row().bytes() + c.row(c.dim_v).bytes() + 6 * c.keys);
}

// Lists are numbered by sequence, set of heads and group of queries. The first two make a unit.
struct Lists {
  Divisor per_unit;    // with padding
  Divisor head_sets;   // of a sequence
  Divisor heads;       // in a set
  int queries;         // in a group
  Divisor rows;        // of a list: row r is its query r / heads and its head r % heads
  Divisor row_blocks;  // of 16
};

enum Side : int { kKeySide, kValueSide };  // NOLINT(performance-enum-size): it indexes arrays

struct Strip {
  int first, count;  // lists
  Range* ranks;      // that each list walks
  // dS and P, by Side, as [list][row block][rank - first rank][4]. A block's 16 rows are in the order of
  // stat_position, so each element is what one lane holds of a key. Null if that gradient is not wanted.
  Words2* terms[2];
  int capacity;  // in ranks

  FOVEAL_INLINE constexpr i64 first_term(int list, int row_block, const Lists& lists) const {
    return (i64{list} * lists.row_blocks.value + row_block) * capacity;
  }
};

// Which of the strip's lists hold each tile of keys. A tile is a block, or a part of one.
struct Holders {
  u32* bits;       // [tile][word]; null if the terms are scattered
  u32* next_bits;  // of the next strip, to be zeroed
  int words;
  Divisor tiles;
  Divisor tile_keys, parts;  // of a block
  int chunk_words;           // of a *chunk*: the lists that one item takes, all of one unit
  Divisor chunks;            // in the strip
};

// A warp's results reach their sums through a *piece* of shared memory: 8 rows of this many floats.
constexpr int kPieceColumns = 64;
constexpr int kPiecePitch = 4 * kPieceColumns + 32;
constexpr int kPieceBytes = 8 * kPiecePitch;

FOVEAL_INLINE constexpr int tile_bytes(int rows, int columns) {
  return sm80::tile_bytes(rows, columns, Scalar::kF16);
}

// For scatter.cuh and collect.cuh. Every member is an int: the planner uses the bytes as a cache key.
struct SumsConfig {
  static constexpr auto kName = "gathered::SumsConfig";
  int width = 128;  // columns of an item; a multiple of a piece's
  int warps = 4;
  int row_blocks = 1;  // in shared memory
  int blocks_per_sm = 1;
  int adds_fours = 0;  // the GPU has wide atomics

  FOVEAL_INLINE constexpr int rows_bytes() const { return tile_bytes(kWarpRows * row_blocks, width); }
  FOVEAL_INLINE constexpr int scatter_bytes() const { return rows_bytes() + warps * kPieceBytes; }
  // collect.cuh keeps terms behind the rows, and then its entries. Its pieces take the rows' place.
  FOVEAL_INLINE constexpr int entries_offset() const {
    return rows_bytes() + tile_bytes(kWarpRows * warps, kWarpRows * row_blocks);
  }
};

// For collect.cuh: a list that holds the tile.
struct alignas(8) Entry {
  u16 list;        // counted from the first that does
  u8 begin, end;   // the tile's keys that have terms
  int first_term;  // of the tile's first key, in the list's first row block
};

// What fused.cuh keeps of a row.
struct alignas(16) RowRecord {
  float statistics[3];  // by StatPlane
  int dq_row;           // as add_to_sums takes it; -1 if the row is not read
  struct alignas(16) Place {
    Range keys;  // of the tile, that it may see
    int i, head;
  } place;
  struct alignas(16) Inputs {
    const void *q, *dout;
  } inputs;
};

struct FusedConfig {
  static constexpr auto kName = "gathered::FusedConfig";
  int dim = 0, dim_v = 0;
  int warps = 4;  // each has 16 keys
  int rows = 32;  // of a step
  int blocks_per_sm = 1;
  int adds_fours = 0;

  FOVEAL_INLINE constexpr int keys() const { return kWarpRows * warps; }
  FOVEAL_INLINE constexpr int threads() const { return 32 * warps; }
};

struct FusedLayout : LayoutOf<FusedConfig> {
  using LayoutOf::LayoutOf;
  int k = 0;
  int v = k + tile_bytes(c.keys(), c.dim);
  int q = v + tile_bytes(c.keys(), c.dim_v);
  int dout = q + 2 * tile_bytes(c.rows, c.dim);
  int ds = dout + 2 * tile_bytes(c.rows, c.dim_v);
  int records = ds + tile_bytes(c.keys(), c.rows);
  int pieces = records + 2 * c.threads() * static_cast<int>(sizeof(RowRecord));
  int entries = pieces + c.warps * kPieceBytes;  // a u16 for each list of a chunk
};

struct Params {
  static constexpr auto kName = "gathered::Params";
  decode::Params common;
  Gradients gradients;  // all zeroed float32 sums, but for that of q where it has a kernel of its own
  Factors factors;
  KeepThreshold threshold;
  QueryTiles tiles;
  bool settles;
  Lists lists;
  Strip strip;
  Holders holders;
  Divisor parts;   // of a list's rows, each for a block of this launch; for `mark_holders`, its places
  int key_slices;  // of the columns: items of dK come first, and then those of dV
};

}  // namespace foveal::gathered
