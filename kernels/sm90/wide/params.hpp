// The Hopper kernels for head sizes past 256. The planner and the kernels share this.
//
// A block's registers cannot hold dK and dV of such heads, and a pass for each gradient would make the
// scores three times. So the backward pass goes a strip at a time: a run of keys, with all their queries. One
// kernel leaves the strip's P and dS in the workspace, and another multiplies them into the gradients.
// A forward pass may go in strips too, which are then runs of queries with all their keys.
#pragma once

#include "sm90/config.hpp"
#include "sm90/params.hpp"

namespace foveal::sm90 {

constexpr int kWidestProduct = 256;

// Wider rows are made in equal slices of columns, which start at whole sectors of L2.
FOVEAL_INLINE constexpr int slices_of(int columns, int widest = kWidestProduct) {
  return ceil_div(columns, widest);
}
FOVEAL_INLINE constexpr int slice_width(int columns, int widest = kWidestProduct) {
  const int slices = slices_of(columns, widest);
  return round_up(ceil_div(columns, slices), slices > 1 ? 16 : 8);
}

struct WideForwardConfig {
  static constexpr auto kName = "sm90::WideForwardConfig";
  using Layout = struct WideForwardLayout;
  Warpgroups warpgroups;  // of three consumers
  int dim = 0, dim_v = 0;
  int tile_kv = 128;
  int k_stages = 2, v_stages = 2;
  int head_start = 0;  // slabs of Q·K that start before the P·V of the tile before

  FOVEAL_INLINE constexpr int depth() const { return round_up(dim, kGroupRows); }
  FOVEAL_INLINE constexpr int half_width() const { return round_up(dim_v / 2, 8); }
};

constexpr int kValueRows = 16;  // keys in a stage of V, and the depth of one product
constexpr int kRowFactorBytes = 2 * kGroupRows * 4;

struct WideForwardLayout : LayoutOf<WideForwardConfig> {
  using LayoutOf::LayoutOf;
  int q = 0;
  int k = q + tile_bytes(kGroupRows, c.depth());
  int v = k + c.k_stages * tile_bytes(c.tile_kv, kGroupRows);
  int p = v + c.v_stages * 2 * tile_bytes(kValueRows, round_up(c.half_width(), kGroupRows));
  int factors = p + tile_bytes(kGroupRows, c.tile_kv);
  int control = factors + kRowFactorBytes;
  int bytes = control + kControlBytes;
};

// A tile of scores is two consumers' keys by as many queries. In the workspace it is four quarters,
// [key half][query half], each the image of a shared tile with keys along its rows. In a forward pass keys
// and queries change places.
constexpr int kStripTile = 2 * kGroupRows;
constexpr int kQuarterBytes = tile_bytes(kGroupRows, kGroupRows);
constexpr int kStripTileBytes = 4 * kQuarterBytes;

// The tiles of one head that a strip has room for, row after row. A row is a tile of queries, and a column
// one of keys. What a diagonal or a window hides takes no room.
struct Band {
  int columns;
  Range reach;    // the columns of row 0 before they are clipped; each further row moves them by one
  bool is_whole;  // no tile is hidden, which spares the producers some arithmetic

  FOVEAL_INLINE Range of_row(int row) const {
    return {clamped(row + reach.begin, 0, columns), clamped(row + reach.end, 0, columns)};
  }
  FOVEAL_INLINE int longest_row() const { return lesser(columns, reach.end - reach.begin); }
  FOVEAL_INLINE i64 tiles_before(int row) const {
    return area(row + reach.end) - area(reach.end) - area(row + reach.begin) + area(reach.begin);
  }
  // The same, in a band that has been given room.
  FOVEAL_INLINE int start_of(int row) const {
    return is_whole ? row * columns : static_cast<int>(tiles_before(row));
  }

 private:
  // The sum of all numbers below `end`, each clipped to the columns.
  FOVEAL_INLINE i64 area(int end) const {
    const int rising = clamped(end, 0, columns);
    return (i64{rising} * (rising - 1) >> 1) + i64{columns} * greater(end - columns, 0);
  }
};

// A slot numbers a tile of one head's queries or keys, and a unit is a head of a sequence, as in a Schedule.
struct Strip {
  int first_unit, units;  // of key heads
  Range query_slots, key_slots;
  int query_span;  // the most slots of queries that one strip touches; they are the band's rows
  Band band;
  int head_tiles;     // in the band
  int runs;           // of tiles, in the first kernel, if blocks do not take them one by one
  int section_units;  // whose products are sorted by length together
  int leading_slots;  // of keys, up to the last whose products are as long as those of any queries
  u8* weights;        // P after dropout; null in a backward pass unless dV is wanted
  u8* gradients;      // dS; null unless dQ or dK is
  float* dq_sums;     // of queries whose keys lie in several strips

  FOVEAL_INLINE int slots() const { return key_slots.end - key_slots.begin; }
  // `unit` counts the strip's query heads.
  FOVEAL_INLINE i64 row(int unit, int query_slot) const {
    return static_cast<i64>(unit) * query_span + query_slot % query_span;
  }
  FOVEAL_INLINE i64 tile(int unit, int query_slot, int key_slot) const {
    const int row = query_slot % query_span;
    return static_cast<i64>(unit) * head_tiles +
           (band.start_of(row) + key_slot - key_slots.begin - band.of_row(row).begin);
  }
  FOVEAL_INLINE i64 offset(int unit, int query_slot, int key_slot) const {
    return tile(unit, query_slot, key_slot) * kStripTileBytes;
  }
};

struct StripParams {
  static constexpr auto kName = "sm90::StripParams";
  CommonParams common;
  Gradients gradients;
  QueryTiles tiles;  // of kGroupRows queries
  Strip strip;
  int* other_counter;  // each of the two kernels zeroes that of the other's schedule
};

struct StripScoresConfig {
  static constexpr auto kName = "sm90::StripScoresConfig";
  using Layout = struct StripScoresLayout;
  Warpgroups warpgroups;
  int dim = 0, dim_v = 0;
  int uses_ds = 1;  // false if dV is all that is wanted
  int stages = 6;
  int keeps_queries = 0;  // and dO, along a row of tiles; a stage then holds only one consumer's keys
  int query_halves = 2;   // of a tile; 1 if the call has no more queries

  FOVEAL_INLINE constexpr int slabs() const {
    return ceil_div(dim, kGroupRows) + (uses_ds != 0 ? ceil_div(dim_v, kGroupRows) : 0);
  }
  FOVEAL_INLINE constexpr int stat_stages() const { return keeps_queries != 0 ? 2 : 1; }
};

struct StripScoresLayout : LayoutOf<StripScoresConfig> {
  using LayoutOf::LayoutOf;
  int out = (c.keeps_queries != 0 ? 2 * c.slabs() + c.stages : 4 * c.stages) * kQuarterBytes;
  int stats = out + 4 * kQuarterBytes;
  int keep = stats + c.stat_stages() * stat_planes(variant) * kStripTile * 4;
  int control = keep + (variant.dropout ? c.stat_stages() * kStripTile * kStripTile / 8 : 0);
  int bytes = control + kControlBytes;
};

struct WideSettlingConfig {
  static constexpr auto kName = "sm90::WideSettlingConfig";
  using Layout = struct WideSettlingLayout;
  Warpgroups warpgroups;
  int dim = 0, dim_v = 0;
  int stages = 7;
};

struct WideSettlingLayout : LayoutOf<WideSettlingConfig> {
  using LayoutOf::LayoutOf;
  int control = c.stages * 2 * tile_bytes(kStripTile, kGroupRows);
  int bytes = control + kControlBytes;
};

struct StripProductsConfig {
  static constexpr auto kName = "sm90::StripProductsConfig";
  using Layout = struct StripProductsLayout;
  Warpgroups warpgroups;
  int dim = 0, dim_v = 0;
  int stages = 4;
  int query_halves = 2;
};

struct StripProductsLayout : LayoutOf<StripProductsConfig> {
  using LayoutOf::LayoutOf;
  int slice_columns = round_up(greater(slice_width(c.dim), slice_width(c.dim_v)), kGroupRows);
  int stage_bytes = 2 * kQuarterBytes + tile_bytes(kGroupRows, slice_columns);
  int control = c.stages * stage_bytes;
  int bytes = control + kControlBytes;
};

// The largest score and the sum of the weights, in one tile, of a lane's two rows.
struct alignas(16) TileSums {
  float largest[2], sum[2];
};
constexpr int kTileSumsBytes = kStripTile / 2 * sizeof(TileSums);

struct ForwardStripParams {
  static constexpr auto kName = "sm90::ForwardStripParams";
  CommonParams common;
  Strip strip;
  u8* sums;  // for each of its tiles
  int* other_counter;
};

struct StripWeightsConfig {
  static constexpr auto kName = "sm90::StripWeightsConfig";
  using Layout = struct StripWeightsLayout;
  Warpgroups warpgroups;
  int dim = 0, dim_v = 0;
  int stages = 6;
};

struct StripWeightsLayout : LayoutOf<StripWeightsConfig> {
  using LayoutOf::LayoutOf;
  int out = c.stages * 2 * tile_bytes(kStripTile, kGroupRows);
  int control = out + kStripTileBytes;
  int bytes = control + kControlBytes;
};

struct StripValuesConfig {
  static constexpr auto kName = "sm90::StripValuesConfig";
  using Layout = struct StripValuesLayout;
  Warpgroups warpgroups;
  int dim = 0, dim_v = 0;
  int stages = 4;
};

struct StripValuesLayout : LayoutOf<StripValuesConfig> {
  using LayoutOf::LayoutOf;
  int stage_bytes = 2 * kQuarterBytes + tile_bytes(kGroupRows, round_up(slice_width(c.dim_v), kGroupRows));
  int sums = c.stages * stage_bytes;
  int control = sums + kMaxStages * kTileSumsBytes;
  int bytes = control + kControlBytes;
};

}  // namespace foveal::sm90
