// The shapes of the Hopper kernels, and where their buffers lie. The planner and the kernels share this.
#pragma once

#include "work/query_tiles.hpp"

namespace foveal::sm90 {

constexpr int kGroupThreads = 128;  // a warpgroup
constexpr int kGroupRows = 64;      // the height of its products

// A shared tile is cut into slabs as wide as the swizzle. The copy engine's time goes by rows of slabs, so
// they are 64 columns wide unless 32 divide the tile exactly, or are enough.
FOVEAL_INLINE constexpr int slab_columns(int columns) {
  return columns <= 32 || columns % 64 == 32 ? 32 : 64;
}
FOVEAL_INLINE constexpr int tile_bytes(int rows, int columns) {
  return rows * round_up(columns, slab_columns(columns)) * 2;
}

// A box of the copy engine has at most 256 rows.
FOVEAL_INLINE constexpr int box_rows(int rows) { return rows / ceil_div(rows, 256); }

constexpr int kWorkSlots = 4;
constexpr int kWorkBytes = 112;
constexpr int kMaxStages = 4;
constexpr int kPipelineBytes = 2 * kMaxStages * 8;
constexpr int kControlBytes = kWorkSlots * kWorkBytes + 7 * kPipelineBytes;

FOVEAL_INLINE constexpr int key_bias_bytes(const Variant& variant, int tile_kv) {
  return variant.stages_bias() ? kMaxStages * tile_kv * 4 : 0;
}
FOVEAL_INLINE constexpr int bias_tile_bytes(const Variant& variant, int tile_q, int tile_kv) {
  return variant.streams_bias() ? tile_bytes(tile_q, tile_kv * variant.bias_words()) : 0;
}

// A block's warpgroups: one producer, which gives its registers to the consumers.
struct Warpgroups {
  int consumers = 2;
  int blocks_per_sm = 1;
  int producer_registers = 24;
  int take_turns = 1;  // consumers start their products in rotation

  FOVEAL_INLINE constexpr int threads() const { return (consumers + 1) * kGroupThreads; }
  FOVEAL_INLINE constexpr int consumer_registers() const {
    const int at_launch = 65536 / (threads() * blocks_per_sm) / 8 * 8;
    return (at_launch * (consumers + 1) - producer_registers) / consumers / 8 * 8;
  }
};

// What Q·K multiplies in the kernel of sm90/eight_bit. P·V is float8 in either case.
enum EightBit : int { kSixteenBits, kFloat8, kInt8 };
// Its tiles have this many keys, and heads are padded to as many columns.
constexpr int kEightBitTile = 128;
// A tile of V is transposed, and starts with rows of ones, which sum the weights.
constexpr int kOnesRows = 8;

// Every member is an int: the planner uses the bytes as a cache key.
struct ForwardConfig {
  static constexpr auto kName = "sm90::ForwardConfig";
  using Layout = struct ForwardLayout;
  Warpgroups warpgroups;
  int dim = 0, dim_v = 0;
  int tile_kv = 128;
  int q_stages = 1, k_stages = 2, v_stages = 2, bias_stages = 1;
  int speculates = 0;            // that row maxima stay put, which keeps K in use for longer
  int stages_out = 0;            // the output leaves through shared memory and the copy engine
  int keeps_bias = 0;            // its stages hold a whole row of tiles, which serves many sequences or heads
  int holds_dout = 0;            // beside Q, in the kernels that settle delta or make dQ alone
  int settles = 0;               // only the items that need it are walked
  int queries_in_registers = 0;  // Q and dO, which frees their buffer for the next item's
  int packed_heads = 1;          // that share a tile of queries; it divides the consumers' warps
  int page_rows = 0;             // keys that lie together in a paged cache, or 0
  int loaders = 1;               // producer warps that share the copies of K and V
  int gathers = 0;               // they copy the keys themselves, one by one
  int widens = 0;                // from float8
  int splits = 0;                // several blocks may share a tile's keys
  int eight_bit = kSixteenBits;
  int skips_first_tiles = 0;  // that a window hides from a consumer

  FOVEAL_INLINE constexpr int tile_q() const { return warpgroups.consumers * kGroupRows; }
  FOVEAL_INLINE constexpr int tile_queries() const { return tile_q() / packed_heads; }
  // Of the shared tiles, whose columns are 16-bit words.
  FOVEAL_INLINE constexpr int qk_columns() const { return eight_bit != 0 ? kEightBitTile / 2 : dim; }
  FOVEAL_INLINE constexpr int v_rows() const { return eight_bit != 0 ? kOnesRows + kEightBitTile : tile_kv; }
  FOVEAL_INLINE constexpr int v_columns() const { return eight_bit != 0 ? tile_kv / 2 : dim_v; }
};

struct ForwardLayout : LayoutOf<ForwardConfig> {
  using LayoutOf::LayoutOf;
  int q = 0;
  int dout = q + c.q_stages * tile_bytes(c.tile_q(), c.qk_columns());
  int k = dout + c.holds_dout * c.q_stages * tile_bytes(c.tile_q(), c.dim_v);
  int v = k + c.k_stages * tile_bytes(c.tile_kv, c.qk_columns());
  int bias = v + c.v_stages * tile_bytes(c.v_rows(), c.v_columns());
  int out = bias + c.bias_stages * bias_tile_bytes(variant, c.tile_q(), c.tile_kv);
  int key_bias = out + (c.stages_out != 0 ? tile_bytes(c.tile_q(), c.dim_v) : 0);
  int control = key_bias + key_bias_bytes(variant, c.tile_kv);
  int bytes = control + kControlBytes;
};

// How a tile's share of dQ leaves the block.
enum DqRoute : int {
  kNoDq,
  kDqDirect,  // the block holds all keys, so its share is the result
  kDqPaired,  // it takes both tiles of keys in turn, and adds the second share to the first
  kDqSummed   // added to float32 sums
};

// What the backward kernel's spare warps do for those sums, in place of the passes before and after it.
enum DqZeroing : int { kNoZeroing, kZeroes, kZeroesAndFinishes };

struct BackwardConfig {
  static constexpr auto kName = "sm90::BackwardConfig";
  using Layout = struct BackwardLayout;
  Warpgroups warpgroups;
  int dim = 0, dim_v = 0;
  int tile_q = 64;
  int key_blocks = 1;  // of 64 keys, for each consumer
  int kv_stages = 1, q_stages = 2, dout_stages = 2, bias_stages = 2, ds_stages = 2;
  int ds_replaces_bias = 0;  // in its buffer: both have ds_stages
  int dq_route = kDqSummed;
  int dq_in_turns = 0;  // tiles of keys add to the sums in a fixed order
  int dq_zeroing = kNoZeroing;
  int zeroes_ahead = 0;      // rounds of items
  int keeps_step = 0;        // polls for which a block waits for the others of its head to reach their items
  int dq_transposed = 0;     // dQ^T = K^T dS^T, which frees tile_q from being a multiple of 64
  int dq_column_blocks = 1;  // blocks along the width of that product
  int early_stats = 0;       // blocks of 16 LSEs that are read before the products crowd shared memory
  int stages_results = 0;    // dK and dV leave by the copy engine, from the buffers of K and V
  int cuts_items = 0;        // several blocks share a tile of keys, and add dK and dV to float32 sums
  int masks_by_warp = 0;     // which takes registers, but pays where tiles of keys are often not full
  int makes_dk = 1, makes_dv = 1;
  int uses_ds = 1;  // false if dV is all that is wanted

  FOVEAL_INLINE constexpr int tile_kv() const { return warpgroups.consumers * key_blocks * kGroupRows; }
  // A tile of dQ is made in blocks of 64 rows by dq_width(), each by one consumer.
  FOVEAL_INLINE constexpr int dq_width() const {
    return (dq_transposed != 0 ? tile_q : dim) / dq_column_blocks;
  }
  FOVEAL_INLINE constexpr int dq_blocks() const {
    return ceil_div(dq_transposed != 0 ? dim : tile_q, kGroupRows) * dq_column_blocks;
  }
  FOVEAL_INLINE constexpr int dq_rounds() const { return ceil_div(dq_blocks(), warpgroups.consumers); }
  FOVEAL_INLINE constexpr int dq_block_floats() const { return kGroupRows * dq_width(); }
  FOVEAL_INLINE constexpr int dq_tile_floats() const { return dq_blocks() * dq_block_floats(); }
  FOVEAL_INLINE constexpr bool writes_dq() const { return dq_route == kDqDirect || dq_route == kDqPaired; }
  FOVEAL_INLINE constexpr bool sums_dq() const { return dq_route == kDqSummed; }
  FOVEAL_INLINE constexpr bool shares_ds(const Variant& variant) const {
    return dq_route != kNoDq || variant.streamed_gradient() >= 0;
  }
};

// The producer's warps: 0 loads, 1 stores dS if that is a bias's gradient, 2 and 3 draw any dropout bits or
// keep dQ's turns.
FOVEAL_INLINE constexpr Range spare_warps(const Variant& variant, int dq_in_turns) {
  return {variant.streamed_gradient() >= 0 ? 2 : 1, variant.dropout || dq_in_turns != 0 ? 2 : 4};
}

struct BackwardLayout : LayoutOf<BackwardConfig> {
  using LayoutOf::LayoutOf;
  int k = 0;
  int v = k + c.kv_stages * tile_bytes(c.tile_kv(), c.dim);
  int q = v + (c.uses_ds != 0 ? c.kv_stages * tile_bytes(c.tile_kv(), c.dim_v) : 0);
  int dout = q + c.q_stages * tile_bytes(c.tile_q, c.dim);
  int bias = dout + c.dout_stages * tile_bytes(c.tile_q, c.dim_v);
  int ds =
      bias + (c.ds_replaces_bias == 0 ? c.bias_stages * bias_tile_bytes(variant, c.tile_q, c.tile_kv()) : 0);
  int stats = ds + (c.shares_ds(variant) ? c.ds_stages * tile_bytes(c.tile_q, c.tile_kv()) : 0);
  int keep = stats + c.q_stages * stat_planes(variant) * c.tile_q * 4;
  int control = keep + (variant.dropout ? c.q_stages * c.tile_q * c.tile_kv() / 8 : 0);
  // A product reads 64 rows of dS, and ignores what those past the tile's end give.
  int bytes = greater(control + kControlBytes, stats + (round_up(c.tile_q, kGroupRows) - c.tile_q) * 128);
};

// How a tile of a shared bias's gradient leaves the block: as the result, or added to float32 sums.
enum BiasSumExit : int { kStoreRows, kAddPairs };

struct BiasSumConfig {
  static constexpr auto kName = "sm90::BiasSumConfig";
  using Layout = struct BiasSumLayout;
  Warpgroups warpgroups;
  int dim = 0, dim_v = 0;
  int tile_kv = 128;
  int stat_tile = 0;  // the backward kernel's tile_q
  int stages = 1, bias_stages = 1;
  int exit = kAddPairs;

  FOVEAL_INLINE constexpr int tile_q() const { return warpgroups.consumers * kGroupRows; }
  // The most tiles of statistics that one of its own touches.
  FOVEAL_INLINE constexpr int stat_tiles() const {
    return tile_q() % stat_tile == 0 ? tile_q() / stat_tile : tile_q() / stat_tile + 2;
  }
};

struct BiasSumLayout : LayoutOf<BiasSumConfig> {
  using LayoutOf::LayoutOf;
  int q = 0;
  int dout = q + c.stages * tile_bytes(c.tile_q(), c.dim);
  int k = dout + c.stages * tile_bytes(c.tile_q(), c.dim_v);
  int v = k + c.stages * tile_bytes(c.tile_kv, c.dim);
  int bias = v + c.stages * tile_bytes(c.tile_kv, c.dim_v);
  int stats = bias + c.bias_stages * bias_tile_bytes(variant, c.tile_q(), c.tile_kv);
  int key_bias = stats + c.stages * c.stat_tiles() * stat_planes(variant) * c.stat_tile * 4;
  int control = key_bias + key_bias_bytes(variant, c.tile_kv);
  int bytes = control + kControlBytes;
};

}  // namespace foveal::sm90
