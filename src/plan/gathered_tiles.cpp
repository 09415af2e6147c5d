#include "plan/gathered_tiles.hpp"

#include <bit>
#include <climits>
#include <cmath>

#include "plan/selection.hpp"
#include "plan/sm90.hpp"

namespace foveal::plan {
namespace {

using gathered::kWarpRows;

// Fitted to an H200, in picoseconds. Other GPUs are slower in about the same proportions.
constexpr double kReadByte = 0.11, kWrittenByte = 0.4, kAddedByte = 0.28;  // in L2, to memory, and by atomics
constexpr double kWarpOperation = 1 / 250.0, kWarpgroupOperation = 1 / 400.0, kFusedOperation = 1 / 320.0;
constexpr double kSum = 5;  // to zero one, and round it in the end
constexpr double kEmptyBlock = 2e3, kLaunch = 3e6;

// A strip's terms take about the first, or up to the second if they would else leave multiprocessors idle.
constexpr i64 kStripBytes = 256 << 20, kMostStripBytes = 1 << 30;

constexpr int kMostWarps = 8;  // on a multiprocessor, where each takes all 255 registers

bool fits_dq(const gathered::Config& c, const DeviceFacts& device) {
  return has_room(device, gathered::dq_shared_bytes(c), c.blocks_per_sm);
}

std::optional<gathered::Config> warpgroups_for_dq(gathered::Config c, const DeviceFacts& device) {
  c.warpgroups = 1;
  c.warps = 12;
  c.slices = 3;
  c.stages = 2;
  c.keys = 64;
  if (c.dim > 384 || !fits_dq(c, device)) c.keys = 32;
  return fits_dq(c, device) ? std::optional{c} : std::nullopt;
}

std::optional<gathered::Config> warps_for_dq(gathered::Config c, int row_blocks, const DeviceFacts& device) {
  constexpr int kMostWords = 144;  // of a lane's Q, dO and dQ
  while ((3 * c.dim + (c.v_in_k != 0 ? c.dim : c.dim_v)) / 4 > kMostWords * c.slices) c.slices *= 2;
  int row_warps =
      std::min({static_cast<int>(std::bit_ceil(static_cast<u32>(row_blocks))), 4, kMostWarps / c.slices});
  for (; row_warps > 0; row_warps /= 2) {
    c.warps = row_warps * c.slices;
    c.keys = std::max(16, 4 * c.warps);
    c.stages = 2;
    c.blocks_per_sm = kMostWarps / c.warps;
    while (c.blocks_per_sm > 1 && !fits_dq(c, device)) --c.blocks_per_sm;
    if (!fits_dq(c, device)) continue;
    for (gathered::Config deeper = c; ++deeper.stages <= 4 && fits_dq(deeper, device);) c = deeper;
    return c;
  }
  return {};
}

// Each of the three ways fills in a copy of `common_`. Times are at first for one key of one list.
class GatheringPlanner {
 public:
  GatheringPlanner(const Call& call, const DeviceFacts& device, bool v_in_k)
      : call_(call),
        problem_(call.problem),
        device_(device),
        sequences_(problem_.packed() ? problem_.batch : 1),
        dims_{.dim = padded(problem_.dim),
              .dim_v = padded(problem_.dim_v),
              .v_in_k = int{v_in_k},
              .selects = 1} {}

  std::optional<Gathering> choose(bool repeats) {
    if (!choose_lists()) return {};
    int forced = -1;
    device_.overrides.apply("gathered.", {{"way", &forced}});
    std::optional<Gathering> best;
    for (const auto& way :
         {repeats ? std::nullopt : scatter(), collect(repeats), repeats ? std::nullopt : fuse()}) {
      if (way && (forced < 0 || way->way == forced) && (!best || way->picoseconds < best->picoseconds))
        best = way;
    }
    return best;
  }

 private:
  bool choose_lists() {
    const RowsOfList most = RowsOfList::of(problem_);
    const int queries = std::min(most.queries, problem_.seq_q);
    // Kernels name a row of the sums by an int.
    const i64 most_sums = std::max(i64{problem_.seq_q} * problem_.heads, i64{problem_.seq_kv}) * columns();
    if (i64{queries} * most.heads > 1 << 16 || most_sums > i64{INT_MAX} * 8) return false;
    const int row_blocks = ceil_div(queries * most.heads, kWarpRows);
    common_.lists = {.per_unit = Divisor::of(tiles_along(problem_, problem_.seq_q, queries)),
                     .head_sets = Divisor::of(problem_.heads / most.heads),
                     .heads = Divisor::of(most.heads),
                     .queries = queries,
                     .rows = Divisor::of(queries * most.heads),
                     .row_blocks = Divisor::of(row_blocks)};

    int warpgroups = int{device_.capability == 90 && row_blocks > 2 && dims_.dim >= 192 && dims_.dim <= 576};
    device_.overrides.apply("gathered.", {{"warpgroups", &warpgroups}});
    std::optional<gathered::Config> dq = warpgroups != 0 ? warpgroups_for_dq(dims_, device_) : std::nullopt;
    if (!dq) dq = warps_for_dq(dims_, row_blocks, device_);
    if (!dq) return false;
    common_.dq = *dq;

    const Selection& selection = problem_.selection;
    const i64 band = i64{problem_.bounds.left} + problem_.bounds.right + queries;
    ranks_ = static_cast<int>(std::max<i64>(
        std::min<i64>({i64{selection.places} * selection.keys.value, problem_.seq_kv, band}), 1));
    common_.capacity = round_up(ranks_, dq->keys);
    return true;
  }

  int rows() const { return kWarpRows * common_.lists.row_blocks.value; }
  int columns() const { return dims_.dim + dims_.dim_v; }
  int dq_parts() const { return ceil_div(rows(), common_.dq.rows()); }
  // The lists whose dQ is made at once.
  int wave() const { return std::max(device_.multiprocessors * common_.dq.blocks_per_sm / dq_parts(), 1); }
  // Of the lists, those that hold a given key.
  double density() const { return std::min(1.0 * ranks_ * sequences_ / problem_.seq_kv, 1.0); }

  // Zero if one list's terms are too large.
  int most_lists_with_terms() const {
    const i64 bytes = i64{4} * rows() * common_.capacity;
    return static_cast<int>(std::min(std::max<i64>(kStripBytes / bytes, wave()), kMostStripBytes / bytes));
  }

  gathered::SumsConfig sums_config(int most_width) const {
    const int widest = std::max(dims_.dim, dims_.dim_v);
    device_.overrides.apply("gathered.", {{"width", &most_width}});
    return {.width = round_up(ceil_div(widest, ceil_div(widest, most_width)), gathered::kPieceColumns),
            .adds_fours = int{device_.capability >= 90}};
  }

  double time_of_dq(const Gathering& way) const {
    const gathered::Config& dq = way.dq;
    const double reading = kReadByte * dq.stage_bytes() / dq.keys;
    const double products =
        (dq.warpgroups != 0 ? kWarpgroupOperation : kWarpOperation) * 2 * dq.rows() * (dq.dim + columns());
    const double idling = std::max(1.0 * wave() / way.strip_lists, 1.0);
    return idling * (dq_parts() * std::max(reading, products) + kWrittenByte * 4 * rows());
  }

  // Sets the lists in all and in a strip, which has whole runs of `step`. False if that cannot be.
  bool cut_strips(Gathering& way, int most, int step) const {
    const i64 all = matrices_of(problem_) * way.lists.head_sets.value * way.lists.per_unit.value;
    if (all * dq_parts() > INT_MAX / 64) return false;
    device_.overrides.apply("gathered.", {{"strip_lists", &most}});
    way.all_lists = static_cast<int>(all);
    way.strip_lists = std::min(most < step ? most : most / step * step, way.all_lists);
    return most > 0;
  }

  // Sets the holders of tiles of `tile` keys, and the strips, which take `most` lists or else one chunk.
  bool cut_chunks(Gathering& way, int tile, int wanted, int most, bool one_chunk) const {
    constexpr i64 kMostBits = 128 << 20, kMostItems = 1 << 22;
    const int size = problem_.selection.keys.value;
    const int parts = ceil_div(std::min(size, problem_.offsets.key + problem_.seq_kv), tile);
    const i64 tiles = (i64{problem_.seq_kv} / size + i64{2} * sequences_) * parts;
    device_.overrides.apply("gathered.", {{"chunk_lists", &wanted}, {"strip_lists", &most}});
    most = static_cast<int>(std::min<i64>(
               {most, kMostBits / tiles, INT_MAX / 2 / std::max(problem_.selection.places, 1)})) /
           32 * 32;
    if (most == 0) return false;
    const int chunks = ceil_div(way.lists.per_unit.value, std::min(round_up(wanted, 32), most));
    const int chunk = round_up(ceil_div(way.lists.per_unit.value, chunks), 32);
    way.lists.per_unit = Divisor::of(chunks * chunk);
    way.holders = {.tiles = Divisor::of(static_cast<int>(tiles)),
                   .tile_keys = Divisor::of(tile),
                   .parts = Divisor::of(parts),
                   .chunk_words = chunk / 32};
    if (!cut_strips(way, most, chunk)) return false;
    way.strip_lists = static_cast<int>(
        std::min<i64>(way.strip_lists, chunk * (one_chunk ? 1 : ceil_div(kMostItems, tiles))));
    return true;
  }

  // `of_entry` is for each list that holds a tile, and `of_item` once if any does.
  double time_by_tiles(const Gathering& way, double of_entry, double of_item, int items,
                       int blocks_per_sm) const {
    const int chunk = 32 * way.holders.chunk_words;
    const double entries = density() * std::min(chunk, ceil_div(common_.lists.per_unit.value, sequences_));
    const double idling = idling_of(call_, 1.0 * way.holders.tiles.value * items * way.strip_lists / chunk,
                                    device_.multiprocessors * blocks_per_sm);
    return idling * (of_entry + of_item / std::max(entries, 1.0)) / keys_of_tile(way) +
           kEmptyBlock * way.holders.tiles.value * items / chunk / ranks_;
  }
  double keys_of_tile(const Gathering& way) const {
    return std::min<double>(1.0 * problem_.selection.keys.value / way.holders.parts.value,
                            way.holders.tile_keys.value);
  }

  Gathering timed(Gathering way, double of_key) const {
    const double lists = 1.0 * way.all_lists / way.lists.per_unit.value * common_.lists.per_unit.value;
    const double seen =
        keys_in_bounds(problem_, ceil_div(problem_.seq_q, sequences_), 1.0 * problem_.seq_kv / sequences_);
    const i64 sums = matrices_of(problem_) *
                     (i64{problem_.kv_heads} * problem_.seq_kv * columns() +
                      (way.way == Gathering::kFuse ? i64{problem_.heads} * problem_.seq_q * dims_.dim : 0));
    way.picoseconds = lists * std::min<double>(ranks_, seen) * of_key + kSum * static_cast<double>(sums) +
                      2 * kLaunch * ceil_div(way.all_lists, way.strip_lists);
    return way;
  }

  std::optional<Gathering> scatter() const {
    constexpr int kMostRowBlocks = 8;
    Gathering way = common_;
    way.way = Gathering::kScatter;
    const int parts = ceil_div(way.lists.row_blocks.value, kMostRowBlocks);
    const int row_blocks = ceil_div(way.lists.row_blocks.value, parts);
    // Each slice reads the terms again, so many rows take wider ones.
    for (const int width : {row_blocks > 4 ? 320 : 192, 192}) {
      way.sums = sums_config(width);
      way.sums.row_blocks = row_blocks;
      way.sums.blocks_per_sm = row_blocks > 4 ? 2 : 3;
      if (has_room(device_, way.sums.scatter_bytes(), way.sums.blocks_per_sm)) break;
    }
    const int most = most_lists_with_terms();
    // The nearest number of whole waves.
    if (!cut_strips(way, most < wave() ? most : most + wave() / 2, wave())) return {};
    return timed(way,
                 time_of_dq(way) + columns() * std::max(kAddedByte * 4 * parts, kWarpOperation * 2 * rows()));
  }

  // `repeats`: a strip is one chunk, so that each launch adds to a sum only once.
  std::optional<Gathering> collect(bool repeats) const {
    constexpr int kWantedEntries = 32, kLeastChunk = 256, kMostChunk = 4096;
    Gathering way = common_;
    way.way = Gathering::kCollect;
    way.sums = sums_config(128);
    way.sums.warps = warps_for_block(4);
    way.sums.row_blocks = 2 * way.sums.warps;
    way.sums.blocks_per_sm = 12 / way.sums.warps;
    const int tile = kWarpRows * way.sums.warps;
    // More entries save atomics, but a block of keys that all queries hold then takes one item too long.
    const double wanted =
        repeats ? kMostChunk : std::clamp<double>(kWantedEntries / density(), kLeastChunk, kMostChunk);
    if (!cut_chunks(way, tile, static_cast<int>(wanted), most_lists_with_terms(), repeats)) return {};
    const double of_entry = 2.0 * rows() * columns() * std::max(kReadByte * 2, kWarpOperation * 2 * tile);
    const double of_item = kAddedByte * 4 * keys_of_tile(way) * columns();
    const int slices = ceil_div(dims_.dim, way.sums.width) + ceil_div(dims_.dim_v, way.sums.width);
    return timed(way,
                 time_of_dq(way) + time_by_tiles(way, of_entry, of_item, slices, way.sums.blocks_per_sm));
  }

  std::optional<Gathering> fuse() const {
    constexpr int kMostColumns = 320;  // of dK and dV, for a warp's registers
    if (columns() > kMostColumns || problem_.dropout.enabled || wants_small_gradients(call_)) return {};
    Gathering way = common_;
    way.way = Gathering::kFuse;
    const std::optional<gathered::Config> settling = warps_for_dq(dims_, way.lists.row_blocks.value, device_);
    const int rows = way.lists.rows.value;
    const int wanted = fused_chunk();
    const std::optional<gathered::FusedConfig> config = fused_config(round_up(wanted, 32));
    if (!settling || !config || !cut_chunks(way, config->keys(), wanted, INT_MAX, false)) return {};
    way.dq = *settling;
    way.fused = *config;
    const double idling = std::sqrt(1.0 * kMostWarps / (config->warps * config->blocks_per_sm));
    const double of_row = idling * (kFusedOperation * 2 * (dims_.dim + 2 * columns()) * config->keys() +
                                    kReadByte * 2 * columns() + kAddedByte * 4 * dims_.dim);
    const double of_item =
        (kAddedByte * 4 + kWrittenByte * 2) * keys_of_tile(way) * columns() + of_row * config->rows / 2;
    const bool settles_all = problem::settling_of(call_, true) == Settling::kAlways;
    return timed(way, time_by_tiles(way, rows * of_row, of_item, 1, config->blocks_per_sm) +
                          (settles_all ? time_of_dq(way) : 0));
  }

  // Each has 16 keys of a tile.
  int warps_for_block(int most) const {
    const int needed = ceil_div(std::min(problem_.selection.keys.value, kWarpRows * most), kWarpRows);
    return static_cast<int>(std::bit_ceil(static_cast<u32>(needed)));
  }

  // In lists. With their sums, the most rows fill a third of L2. A block of keys that all queries hold gives
  // one item all of them, so they must also be few beside a multiprocessor's share of the work.
  int fused_chunk() const {
    constexpr double kLeastRows = 1024, kMostRows = 16384, kMostLists = 8192;
    constexpr double kItemRows = 256;  // on average, to pay for its keys and their sums
    const int rows = common_.lists.rows.value;
    const double work = 1.0 * matrices_of(problem_) * problem_.heads * problem_.seq_q *
                        ceil_div(ranks_, kWarpRows * warps_for_block(4));
    const double share = std::max(work / device_.multiprocessors / 8, kItemRows / density());
    const double wanted = std::clamp(share, kLeastRows, kMostRows);
    return static_cast<int>(std::min(std::ceil(wanted / rows), kMostLists));
  }

  // The largest tiles of those that let a multiprocessor hold the most warps.
  std::optional<gathered::FusedConfig> fused_config(int chunk) const {
    std::optional<gathered::FusedConfig> best;
    const int most_warps = warps_for_block(columns() <= 256 ? 8 : 4);
    for (int warps = most_warps; warps >= std::min(most_warps, 4); warps /= 2) {
      const int most_rows = std::clamp((columns() <= 128 ? 16 : 8) * warps, 16, 64);
      for (int rows = most_rows; rows >= std::max(16, 4 * warps); rows /= 2) {
        gathered::FusedConfig c{dims_.dim, dims_.dim_v,        warps,
                                rows,      kMostWarps / warps, int{device_.capability >= 90}};
        const int bytes = gathered::FusedLayout{c}.entries + 2 * chunk;
        while (c.blocks_per_sm > 0 && !has_room(device_, bytes, c.blocks_per_sm)) --c.blocks_per_sm;
        if (c.warps * c.blocks_per_sm > (best ? best->warps * best->blocks_per_sm : 0)) best = c;
      }
    }
    return best;
  }

  const Call& call_;
  const Problem& problem_;
  const DeviceFacts& device_;
  const int sequences_;  // in a unit
  const gathered::Config dims_;
  int ranks_ = 0;  // the most that a list walks
  Gathering common_{};
};

}  // namespace

bool wants_small_gradients(const Call& call) {
  const Gradients& gradients = *call.gradients;
  return gradients.alibi_slopes || (call.functions != nullptr && call.functions->has_captured_gradients()) ||
         std::ranges::any_of(gradients.bias, [](const View& bias) { return static_cast<bool>(bias); });
}

std::optional<Gathering> gathering_of(const Call& call, const DeviceFacts& device, bool v_in_k,
                                      bool repeats) {
  return GatheringPlanner(call, device, v_in_k).choose(repeats);
}

double picoseconds_of_skipping(const Call& call, const DeviceFacts& device) {
  const Problem& problem = call.problem;
  const bool has_tensor_cores =
      device.capability == 90 || std::max(problem.dim, problem.dim_v) <= kSm80MaxDim;
  const double operation = !has_tensor_cores         ? 1 / 10.0
                           : device.capability != 90 ? 1 / 330.0
                           : is_wide(problem)        ? 1 / 480.0
                                                     : 1 / 550.0;
  const int sequences = problem.packed() ? problem.batch : 1;
  const int queries = ceil_div(problem.seq_q, sequences);
  const double seen = keys_in_bounds(problem, queries, 1.0 * problem.seq_kv / sequences);
  return scores_with_tile_map(call, device, queries, seen) * problem.batch * problem.kv_heads * 2 *
             (3 * problem.dim + 2 * problem.dim_v) * operation +
         2 * (kLaunch + picoseconds_of_tile_map(call));
}

}  // namespace foveal::plan
