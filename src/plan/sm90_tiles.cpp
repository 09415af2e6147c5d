// The tiles of the Hopper kernels that keep a tile of queries.
#include "plan/sm90_tiles.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "plan/sm90_fit.hpp"

namespace foveal::plan {
namespace {

using sm90::ForwardConfig;
using sm90::kGroupRows;

struct ForwardRow {
  int dim;  // up to
  int consumers, tile_kv;
  double speed;  // of a busy multiprocessor, against the best row for that head size
};

// Registers hold tile_kv * 3 / 4 + dim / 2 values, of 232 with two consumers, 160 with three, 112 with four.
// Up to 96 columns a warp's own latencies are the limit, and more consumers hide them.
constexpr ForwardRow kForwardTable[] = {
    {64, 4, 64, 1.0},   {64, 3, 128, 0.97}, {64, 2, 128, 0.83}, {64, 1, 128, 0.55},  //
    {80, 3, 112, 1.0},  {80, 2, 128, 0.85}, {80, 1, 64, 0.5},                        //
    {96, 3, 96, 1.0},   {96, 2, 128, 0.92}, {96, 1, 64, 0.5},                        //
    {128, 2, 128, 1.0}, {128, 1, 64, 0.55},                                          //
    {192, 2, 96, 1.0},  // shared memory is the limit
    {256, 2, 80, 1.0},  // likewise
};

// The same for the kernel that settles delta. Its registers hold tile_kv values, and Q and dO where they can.
constexpr ForwardRow kSettlingTable[] = {
    {64, 4, 64, 1.0},  {64, 3, 128, 0.92},  {64, 2, 128, 0.85}, {64, 1, 64, 0.55},  //
    {128, 3, 64, 1.0}, {128, 2, 128, 0.95}, {128, 1, 64, 0.55},                     //
    {192, 2, 64, 1.0},                                                              //
    {256, 2, 48, 1.0},  // shared memory is the limit
};

// Whether scores need more registers or loads than a bias for each key, or for each diagonal, would take.
bool has_costly_score_hooks(const TileQuery& query, const Variant& variant) {
  for (int n = 0; n < variant.biases; ++n) {
    if (n != variant.streamed_bias && variant.bias[n].by_query && !variant.bias[n].diagonal) return true;
  }
  return query.has_score_function || variant.biases > 2;
}

// Those that take registers on their way to the scores.
int held_biases(const Variant& variant) { return variant.biases - int{variant.stages_bias()}; }

int most_consumers(const TileQuery& query, const Variant& variant) {
  const int widest = std::max(query.dim, query.dim_v);
  if (query.gathers || has_costly_score_hooks(query, variant) || (variant.biases > 0 && widest > 64))
    return 2;
  // A third takes shared memory from the bias's stages, which pays only if the bias comes from L2.
  const bool waits_on_softmax = query.bias_members > 1 && !query.deterministic && !variant.dropout;
  if (variant.streams_bias() && widest > 32 && !waits_on_softmax) return 2;
  const bool roomy = held_biases(variant) == 0 && !(variant.stages_bias() && variant.dropout);
  return roomy && !variant.mask_tensor ? 4 : 3;
}

int widest_tile(const ForwardRow& row, const TileQuery& query, const Variant& variant) {
  if (variant.bias_words() == 2) return std::min(row.tile_kv, 64);
  // Their V is narrower than the table's.
  if (row.dim == 192 && query.dim_v <= 128 && !variant.cached && !variant.exact_scores && !variant.dropout)
    return 128;
  if (variant.biases == 0 || row.consumers != 3) return row.tile_kv;
  // Three consumers hold a bias beside their scores only in smaller tiles.
  const bool only_64_divides = query.seq_kv <= 1024 && query.seq_kv % 64 == 0 && query.seq_kv % 96 != 0;
  return held_biases(variant) > 1 || only_64_divides ? 64 : 96;
}

// The row that finishes first, counting the multiprocessors and the rows of tiles that it leaves idle.
ForwardRow quickest_row(std::span<const ForwardRow> table, int most, const TileQuery& query,
                        const DeviceFacts& device) {
  const int widest = std::max(query.dim, query.dim_v);
  const ForwardRow* best = nullptr;
  double least = 0;
  for (const ForwardRow& row : table) {
    if (row.dim < widest || row.consumers > most || (best && row.dim != best->dim)) continue;
    if (4 * row.consumers % query.packed_heads != 0) continue;
    const int rows = row.consumers * kGroupRows;
    const auto tiles = static_cast<double>(query.units * ceil_div(query.seq_q, rows));
    const double share = tiles / device.multiprocessors;
    // Items of all lengths even out, but the longest is twice the mean. One that a long document ends in
    // also evaluates the mask on every tile.
    const double longest = query.has_documents && !query.packed ? 5 : 2;
    const double rounds = query.tapers() && query.seq_q > rows ? std::max(share, longest) : std::ceil(share);
    const double time = rounds * rows / row.speed * overreach(rows, query.blocks.rows);
    if (best && time >= least) continue;
    best = &row;
    least = time;
  }
  return *best;
}

// Two blocks with one consumer each are a tenth slower than one with two. They are still the quicker where
// they leave fewer rows empty, or where documents are so short that an item's start and end count most.
bool wants_lone_consumers(const ForwardRow& row, const TileQuery& query, const Variant& variant) {
  if (row.consumers != 2 || variant.exact_scores || variant.dropout || variant.cached || variant.max_scores ||
      variant.mask_tensor || query.deterministic || query.blocks.rows != 0 || query.dim > 192 ||
      query.dim_v > 128)
    return false;
  if (row.dim == 64) return query.has_documents && query.seen <= 300 && query.packed_heads <= 4;
  if (row.dim < 128 || query.packed_heads > 1) return false;
  if (query.packed) return query.seq_q <= 224 * i64{query.sequences};
  return query.seq_kv <= 512 && query.seq_kv > 128 && query.seq_q > 128 &&
         8 * round_up(query.seq_q, kGroupRows) <= 7 * round_up(query.seq_q, 2 * kGroupRows);
}

// Whether an item's consumers differ so much in their work, that a rotation would only make them wait.
bool has_uneven_consumers(const ForwardConfig& c, const TileQuery& query, const Variant& variant) {
  const bool has_labels = variant.mapped && query.has_documents;
  if (c.warpgroups.consumers > 2) {
    const bool narrow_bias = variant.biases > 0 && c.warpgroups.consumers == 3;
    return query.triangular && !narrow_bias && (query.band <= 2048 || has_labels) &&
           c.tile_queries() > kGroupRows;
  }
  if (c.dim < 128 || variant.cached || variant.exact_scores || query.blocks.rows != 0) return false;
  if (c.dim > 192) return c.tile_kv == 64;
  return !query.packed && query.packed_heads == 1 && query.triangular &&
         (query.seen < 512 || (has_labels && c.dim > 128));
}

// Keep words and bias slabs are 32 keys wide.
int step_of_keys(const Variant& variant) { return variant.dropout || variant.streams_bias() ? 32 : 16; }

int tile_of_keys(const TileQuery& query, const Variant& variant, int most) {
  const int step = step_of_keys(variant);
  return fitted_tile(query.seq_kv, tile_for_blocks(most / step * step, query.blocks.keys), step);
}

// A tile takes as long as 8 keys more than it has. A narrower one wastes less at the edges of what queries
// see.
int tile_for_edges(const TileQuery& query, const Variant& variant, int wide) {
  const auto time = [](int keys, int tile) { return static_cast<double>(keys) * (tile + 8) / tile; };
  if (variant.cached || query.blocks.keys != 0 || query.seq_kv <= wide) return wide;
  if (query.dim > 192) {
    const bool is_uneven = query.has_window() || query.has_documents || variant.ragged;
    return is_uneven && query.seen < 448 ? std::min(wide, 64) : wide;
  }
  if (!query.triangular && !variant.ragged) {
    const bool pays = time(round_up(query.seq_kv, 96), 96) < 0.95 * time(round_up(query.seq_kv, wide), wide);
    return wide == 128 && query.seq_kv > 256 && pays ? 96 : wide;
  }
  const bool starts_anywhere = variant.mapped || (query.has_window() && query.packed_heads > 1);
  const int edges = 1 + int{starts_anywhere};
  const bool is_short = query.seen < edges * (query.dim <= 96 ? 96 : std::min(7 * query.dim / 2, 672));
  return query.triangular && is_short ? std::min(wide, 64) : wide;
}

void narrow_to_fit(ForwardConfig& c, const Variant& variant, const DeviceFacts& device) {
  apply_overrides(c, device);
  while (c.tile_kv > 32 && !fits(c, variant, device)) c.tile_kv = (c.tile_kv - 1) / 32 * 32;
}

// Keeps a row of the bias's tiles in shared memory, if it fits and a block would use it for many items. With
// wider heads L2 does as well.
void keep_shared_bias(ForwardConfig& c, const TileQuery& query, const Variant& variant,
                      const DeviceFacts& device) {
  constexpr int kLeastUses = 4;
  const int tiles = ceil_div(query.seq_q, c.tile_q());
  ForwardConfig kept = c;
  if (c.warpgroups.consumers == 1 && c.tile_kv <= 64 && !variant.dropout && variant.biases == 1)
    kept.warpgroups = {1, 4, 24};  // short items are all latency
  const int blocks = device.multiprocessors * kept.warpgroups.blocks_per_sm;
  kept.bias_stages = ceil_div(query.seq_kv, c.tile_kv);
  // Each block has the same tile of queries throughout, so items must be alike and divide the blocks well.
  kept.keeps_bias =
      int{variant.streams_bias() && !variant.cached && std::max(c.dim, c.dim_v) <= 32 &&
          !query.deterministic && query.bias_members >= 2 * kLeastUses && (!query.triangular || tiles == 1) &&
          query.units * tiles >= i64{kLeastUses} * blocks && 16 * (blocks % tiles) <= blocks};
  device.overrides.apply(c.settles != 0 ? "backward.settle_" : "forward.",
                         {{"keeps_bias", &kept.keeps_bias}});
  if (kept.keeps_bias != 0 && kept.bias_stages <= 8 && fits(kept, variant, device)) c = kept;
}

}  // namespace

ForwardConfig forward_config(const TileQuery& query, const Variant& variant, const DeviceFacts& device) {
  ForwardRow row = quickest_row(kForwardTable, most_consumers(query, variant), query, device);
  if (wants_lone_consumers(row, query, variant)) row = {std::min(row.dim, 128), 1, 64};
  ForwardConfig c{warpgroups_of(row.consumers), query.dim, query.dim_v};
  c.packed_heads = query.packed_heads;
  const bool narrow_bias = variant.biases > 0 && row.consumers == 3;
  c.tile_kv = tile_of_keys(query, variant, tile_for_edges(query, variant, widest_tile(row, query, variant)));
  // ALiBi's maxima grow with every tile.
  c.speculates = int{query.seq_kv > c.tile_kv && !variant.alibi && !has_costly_score_hooks(query, variant) &&
                     row.dim <= 192 && !(variant.dropout && row.consumers < 3) &&
                     (held_biases(variant) == 0 || (narrow_bias && !variant.max_scores))};
  c.skips_first_tiles = int{query.has_window() && !variant.mapped && c.tile_queries() > c.tile_kv};
  c.warpgroups.take_turns = int{!has_uneven_consumers(c, query, variant) && query.seq_kv > c.tile_kv};
  if (query.gathers) {
    const int step = step_of_keys(variant);
    c.k_stages = c.v_stages = 3;
    while (c.tile_kv > 32 && c.tile_kv % step == 0 && !fits(c, variant, device)) c.tile_kv -= step;
    if (!fits(c, variant, device)) c.k_stages = c.v_stages = 2;
  }
  narrow_to_fit(c, variant, device);
  keep_shared_bias(c, query, variant, device);
  // With one tile of keys, wide heads gain more from room for the output than from second buffers.
  if (query.seq_kv <= c.tile_kv && query.dim > 192 && variant.biases == 0 && !variant.cached) {
    ForwardConfig single = c;
    single.k_stages = single.v_stages = single.stages_out = 1;
    if (fits(single, variant, device)) c = single;
  }
  const auto bias_stages = [&c](int stages) { return c.keeps_bias != 0 ? c.bias_stages : stages; };
  spend_shared_memory(c, variant, device,
                      {{&c.bias_stages, bias_stages(2)},
                       {&c.k_stages, std::max(c.k_stages, 2 + c.speculates)},
                       {&c.v_stages, query.paged || query.blocks.keys != 0 ? 3 : c.v_stages},
                       {&c.q_stages, 2},
                       {&c.stages_out, 1},
                       {&c.k_stages, 3},
                       {&c.v_stages, 3},
                       {&c.bias_stages, bias_stages(3)},
                       {&c.q_stages, 3},
                       {&c.k_stages, 4},
                       {&c.v_stages, 4}});
  return c;
}

ForwardConfig dq_config(const TileQuery& query, const Variant& variant, const DeviceFacts& device) {
  const bool light =
      !is_heavy(query, variant) && !variant.options.any() && !variant.streams_bias() && !variant.mapped;
  const bool tall = light && query.dim <= 64 && query.seq_q > 2 * kGroupRows;
  ForwardConfig c{warpgroups_of(tall                                           ? 3
                                : takes_one_consumer(query, query.blocks.rows) ? 1
                                                                               : 2),
                  query.dim, query.dim_v};
  // Registers hold dQ, and for every four keys: two each of S and dP, and one of the rounded dS.
  const int registers = c.warpgroups.consumers == 3 ? 112 : is_heavy(query, variant) ? 176 : 192;
  const int budget = registers - query.dim / 2;
  const int each =
      5 + 2 * int{variant.options.any()} + 2 * int{query.has_score_function} + int{variant.streams_bias()};
  c.tile_kv = tile_of_keys(query, variant, std::clamp(4 * budget / each / 32 * 32, 32, 64));
  c.holds_dout = c.v_stages = 1;
  c.warpgroups.take_turns = int{query.dim <= 192};
  narrow_to_fit(c, variant, device);
  spend_shared_memory(c, variant, device,
                      {{&c.k_stages, 3},
                       {&c.v_stages, 2},
                       {&c.bias_stages, 2},
                       {&c.q_stages, 2},
                       {&c.k_stages, 4},
                       {&c.v_stages, 3}});
  return c;
}

ForwardConfig settling_config(const TileQuery& query, const Variant& variant, const DeviceFacts& device) {
  const bool narrow = std::max(query.dim, query.dim_v) <= 64;
  const bool heavy =
      is_heavy_beyond_key_bias(query, variant) || variant.mask_tensor || variant.bias_words() == 2;
  const bool plain =
      variant.biases == 0 && !variant.dropout && !variant.ragged && !variant.mapped && !variant.alibi;
  const bool roomy = !variant.ragged && !variant.mapped && variant.biases <= 1;
  const int most = heavy ? 2 : !narrow ? 2 + int{plain} : 3 + int{roomy};
  const ForwardRow row = quickest_row(kSettlingTable, most, query, device);
  ForwardConfig c{warpgroups_of(row.consumers), query.dim, query.dim_v};
  c.queries_in_registers = int{!heavy && (row.consumers == 2 || !narrow)};
  const bool crowded = heavy || (!plain && row.consumers == 3) || (variant.streams_bias() && !narrow);
  c.tile_kv = tile_of_keys(query, variant,
                           std::min(row.tile_kv, !crowded             ? 128
                                                 : row.consumers == 3 ? 96
                                                                      : 64));
  c.holds_dout = c.settles = c.v_stages = 1;
  const bool uneven = query.triangular && query.seq_kv <= 2048;
  c.warpgroups.take_turns =
      int{(variant.biases == 0 || (variant.dropout && narrow)) && !uneven && query.seq_kv > c.tile_kv};
  narrow_to_fit(c, variant, device);
  keep_shared_bias(c, query, variant, device);
  const auto bias_stages = [&c](int stages) { return c.keeps_bias != 0 ? c.bias_stages : stages; };
  spend_shared_memory(c, variant, device,
                      {{&c.v_stages, 2},
                       {&c.bias_stages, bias_stages(2)},
                       {&c.q_stages, 2 - c.queries_in_registers},
                       {&c.k_stages, 3},
                       {&c.v_stages, 3},
                       {&c.bias_stages, bias_stages(3)},
                       {&c.q_stages, 2},
                       {&c.k_stages, 4},
                       {&c.v_stages, 4}});
  return c;
}

}  // namespace foveal::plan
