// Plans the kernels of kernels/decode.
#include <algorithm>
#include <climits>
#include <functional>

#include "decode/params.hpp"
#include "expr/functions.hpp"
#include "foveal/errors.hpp"
#include "plan/cache.hpp"
#include "plan/copy.hpp"
#include "plan/decode_tiles.hpp"
#include "plan/selection.hpp"
#include "plan/sm90.hpp"
#include "plan/source.hpp"
#include "plan/split.hpp"
#include "plan/tiles.hpp"
#include "plan/variant.hpp"

namespace foveal::plan {
namespace {

int checked_blocks(i64 blocks) {
  if (blocks > INT_MAX / 64) {
    throw Unsupported("batch * heads * queries is past 2^25 tiles, the most for one call; split the batch.");
  }
  return static_cast<int>(blocks);
}

class DecodePass {
 public:
  DecodePass(Plan& plan, const Call& call, const DeviceFacts& device, const Claims& claims = {})
      : plan_(plan),
        call_(call),
        device_(device),
        params_{.factors = factors_of<double>(call.problem, call.problem.scale),
                .scale_log2 = factors_of<float>(call.problem, call.problem.scale).scale_log2,
                .problem = call.problem,
                .claims = claims},
        variant_(variant_of(call)) {
    if (call.functions != nullptr) params_.arguments = call.functions->arguments();

    // These kernels have one form for each of the following.
    variant_.exact_scores = true;
    variant_.mask_unit_columns = variant_.mask_in_runs = false;
    for (BiasKind& bias : variant_.bias) bias = {bias.type};
  }

  void add_plain() {
    plan_.family = "simt";
    plan_.tile_q = 1;
    plan_.tile_kv = 32;
    const Scalar stored = problem_.k.type;
    const i64 blocks = i64{checked_blocks(all_rows(problem_, problem_.seq_q) * problem_.heads)} *
                       std::max(ceil_div(problem_.dim_v, decode::kPlainColumns), 1);
    const int shared_bytes =
        decode::kPlainThreads * (decode::kPlainColumns / 32 + 2) * std::max(size_of(problem_.q.type), 4);
    Launch& launch = add_launch(plan_, key_of("decode plain", stored, variant_),
                                {blocks, decode::kPlainThreads, shared_bytes, false}, params_);
    set_kernel(
        launch, {"plain", "decode/plain.cuh", "decode::Params"}, [stored] { return literal(stored); }, 1);
  }

  // Short sequences are bound by memory and long ones by arithmetic, so a packed call has a launch for each.
  void add_attention() {
    plan_.family = "decode";
    if (problem_.selection.present) return add_selected();
    if (!problem_.packed()) return is_short(problem_.seq_q) ? add_short(problem_.seq_q) : add_long(0);
    const int usual = std::max(problem_.seq_q / std::max(problem_.batch, 1), 1);
    // Drafts are few or alike; else a prompt has raised the mean. Wide heads pay most for a wrong guess.
    const bool alike = usual * problem_.batch == problem_.seq_q;
    const bool drafts = is_wide(problem_) ? alike && usual <= 4 : alike || usual <= 4;
    params_.counter = plan_.workspace.take<int>(1);
    const std::ptrdiff_t first = std::ssize(plan_.launches);
    add_short(!call_.deterministic && drafts && is_short(usual) ? usual : 1);
    const std::ptrdiff_t end = std::ssize(plan_.launches);
    add_long(params_.packing.queries + 1);
    put_around_prompts(first, end);
  }

 private:
  // Moves the short sequences' kernel to just before one that runs beside it, and their merge to the end.
  void put_around_prompts(std::ptrdiff_t first, std::ptrdiff_t end) {
    std::vector<Launch>& all = plan_.launches;
    const auto prompts =
        std::find_if(all.begin() + end, all.end(), std::mem_fn(&Launch::runs_beside_previous));
    if (prompts == all.end()) return;
    const auto attend = all.begin() + first;
    std::rotate(attend + 1, all.begin() + end, all.end());
    std::rotate(attend, attend + 1, prompts - (end - first - 1));
  }

  int most_tiles(const decode::Config& config) const {
    return static_cast<int>(ceil_div<i64>(most_keys(problem_), config.keys));
  }

  decode::Config config_for(i64 rows, decode::Cutting cutting, bool leaves_room = false) const {
    return decode_config(call_, variant_, device_, rows, cutting, leaves_room);
  }

  // Whether the short sequences should leave multiprocessors to prompts that are likely to run beside them.
  // With functions or biases they need them all.
  bool leaves_room(int queries) const {
    const i64 prompt_tokens = problem_.seq_q - i64{queries} * problem_.batch;
    return device_.capability == 90 && device_.overrides.family.empty() && cache_.present &&
           !is_wide(problem_) && !call_.deterministic && call_.functions == nullptr && variant_.biases == 0 &&
           !variant_.mapped && i64{queries} * problem_.group.value <= decode::kWarpRows &&
           prompt_tokens >= 128;
  }

  // As few as keep the memory busy. Unless they come in eights, some get less of it, and end late.
  int multiprocessors_beside_prompts(const decode::Config& config) const {
    const bool is_lightest =
        config.workers == 8 && config.stage_bytes() >= 512 * config.keys && !variant_.options.any();
    const int count = device_.multiprocessors * (is_lightest ? 4 : 5) / 8;
    return count >= 8 ? count / 8 * 8 : std::max(count, 1);
  }

  // Whether a sequence's queries fit one tile. Wide heads come in such large groups that tiles share them
  // out.
  bool is_short(int queries) const {
    return is_wide(problem_) ? queries <= decode::kWarpRows
                             : queries == 1 || i64{queries} * problem_.group.value <= kDecodeMaxRows;
  }

  void pack_rows(const decode::Config& config, int least_queries) {
    const int rows = config.rows();
    const int parts = ceil_div(problem_.group.value, rows / least_queries);
    const int heads = ceil_div(problem_.group.value, parts);
    params_.packing = packing_of(problem_, heads, std::min(rows / heads, problem_.seq_q));
  }

  // The partitions that so many multiprocessors run at once.
  int resident_partitions(const decode::Config& config, int multiprocessors) const {
    return std::max(multiprocessors * config.blocks_per_sm * config.workers / params_.packing.groups.value,
                    1);
  }

  // Whether a block for each head of each sequence is quicker than a second kernel. Two fifths of the
  // multiprocessors can keep the memory busy, and a merge takes as long as one of them needs for 400 KB.
  bool joins_in_a_block(const decode::Config& config) const {
    const i64 blocks = i64{problem_.batch} * params_.packing.groups.value;
    const i64 kilobytes = i64{most_tiles(config)} * config.stage_bytes() >> 10;
    const double idle = 1 - 2.5 * static_cast<double>(blocks) / device_.multiprocessors;
    // Nothing is balanced, so lengths that may differ must be short.
    int joins = !call_.deterministic && config.can_join() && blocks <= device_.multiprocessors &&
                kilobytes <= (variant_.ragged ? 1024 : 2048) && static_cast<double>(kilobytes) * idle <= 400;
    device_.overrides.apply("decode.", {{"joins", &joins}});
    return joins != 0;
  }

  // Sequences that fit one tile of about `queries` queries.
  void add_short(int queries) {
    const i64 rows = std::min<i64>(i64{queries} * problem_.group.value, kDecodeMaxRows);
    const bool shares = problem_.packed() && leaves_room(queries);
    decode::Config config = config_for(rows, decode::kFixed, shares);
    pack_rows(config, queries);
    const int batch = problem_.batch;
    if (batch == 0) return;
    if (const decode::Config joined = config_for(rows, decode::kJoined); joins_in_a_block(joined)) {
      return add_splits(joined, {.partitions = batch * joined.workers, .most_splits = joined.workers});
    }
    const int tiles = most_tiles(config);
    int resident = resident_partitions(
        config, shares ? multiprocessors_beside_prompts(config) : device_.multiprocessors);
    if (config.warpgroups == 0) resident = decode::even_partitions(resident, batch);
    device_.overrides.apply("decode.", {{"partitions", &resident}});
    Splitting splitting{.least_tiles = 2};
    if (call_.deterministic) {
      // A sequence is cut by its own length alone.
      splitting.least_tiles = 256 / config.keys;
      splitting.most_splits = std::clamp(tiles / splitting.least_tiles, 1, 32);
    } else {
      splitting.most_splits = std::clamp(resident / batch, 1, std::max(tiles / splitting.least_tiles, 1));
      // Equal sequences need no balancing if equal splits fill the GPU, or are as small as they may be.
      const bool even = batch <= resident && (8 * batch * splitting.most_splits >= 7 * resident ||
                                              splitting.most_splits < resident / batch);
      if ((variant_.ragged || !even) && i64{batch} * (tiles + config.start_cost()) < INT_MAX / 2) {
        config.cutting = decode::kBalanced;
      }
      device_.overrides.apply("decode.", {{"cutting", &config.cutting}});
    }
    if (config.cutting == decode::kBalanced) {
      splitting.partitions =
          std::min(resident, ceil_div(batch * (tiles + config.start_cost()), splitting.least_tiles));
      splitting.slots = splitting.partitions > 1 ? 2 : 0;
    } else {
      splitting.partitions = checked_blocks(i64{batch} * splitting.most_splits);
      splitting.slots = splitting.most_splits > 1 ? 1 : 0;
    }
    add_splits(config, splitting);
  }

  // Sequences of many tiles of queries; in a packed call, those of at least `least_queries`.
  void add_long(int least_queries) {
    if (cache_.present &&
        add_sm90_prompts(plan_, call_, device_, least_queries, params_.claims, params_.counter))
      return;
    const decode::Config config = config_for(kUnbounded, decode::kFixed);
    pack_rows(config, 1);
    const QueryTileCount query_tiles(problem_, params_.packing, least_queries);
    const int resident = device_.multiprocessors * config.blocks_per_sm * config.workers;
    Splitting splitting{.least_tiles = 256 / config.keys,
                        .most_splits = splits_to_fill(call_, params_.packing, query_tiles, resident, 256),
                        .least_queries = least_queries};
    splitting.slots = splitting.most_splits > 1 ? 1 : 0;
    // A partition that finds no tile still takes its turn, so there are not many more than are likely to find
    // one.
    splitting.partitions = checked_blocks(
        splitting.slots > 0
            ? query_tiles.most * splitting.most_splits
            : std::min(query_tiles.most,
                       query_tiles.full + resident_partitions(config, device_.multiprocessors) / 2));
    add_splits(config, splitting);
  }

  // Each tile holds rows that share a list, and gathers its keys.
  void add_selected() {
    if (cache_.present && !problem_.packed() && !gathering_pays(call_, device_) &&
        add_sm90_prompts(plan_, call_, device_, 0, params_.claims, nullptr))
      return;
    const RowsOfList most = RowsOfList::of(problem_);
    const RowsOfList wanted = most.within(problem_, 2 * kDecodeMaxRows);
    const decode::Config config = config_for(i64{wanted.heads} * wanted.queries, decode::kFixed);
    const RowsOfList tile = most.within(problem_, config.rows());
    params_.packing = packing_of(problem_, tile.heads, tile.queries);
    const QueryTileCount query_tiles(problem_, params_.packing, 0);
    const int resident = device_.multiprocessors * config.blocks_per_sm * config.workers;
    const int least_keys = std::max(2 * config.keys, 2 * config.rows());
    Splitting splitting{
        .least_tiles = least_keys / config.keys,
        .most_splits = splits_to_fill(call_, params_.packing, query_tiles, resident, least_keys)};
    splitting.slots = splitting.most_splits > 1 ? 1 : 0;
    splitting.partitions = checked_blocks(query_tiles.most * splitting.most_splits);
    add_splits(config, splitting);
    plan_.notes.emplace_back("the selected keys are gathered");
  }

  void add_splits(const decode::Config& config, Splitting splitting) {
    const Packing& packing = params_.packing;
    const i64 workers = checked_blocks(i64{splitting.partitions} * packing.groups.value);
    take_slots(plan_, splitting, packing, problem_.dim_v);
    params_.splitting = splitting;
    if (plan_.tile_q == 0) {
      plan_.tile_q = packing.queries;
      plan_.tile_kv = config.keys;
    }
    const Grid grid{ceil_div<i64>(workers, config.workers), config.threads(), config.shared_bytes()};
    // Only Hopper's kernel is bound by its softmax.
    variant_.exact_scores = !has_plain_scores_ || config.warpgroups == 0;
    const std::string key = key_of("decode", config, variant_);
    const auto argument = [config] { return literal_of(config); };
    if (config.warpgroups == 0) {
      set_kernel(add_launch(plan_, key, grid, params_), {"attend", "decode/attend.cuh", "decode::Params"},
                 argument, config.blocks_per_sm);
    } else {
      Launch& launch = add_launch(plan_, key, grid, decode::HopperParams{.common = params_});
      if (config.boxes != 0) launch.maps = {map_of_pages()};
      set_kernel(launch, {"hopper", "decode/hopper.cuh", "decode::HopperParams"}, argument,
                 config.blocks_per_sm);
    }
    add_split_merge(plan_, problem_, device_, splitting, packing, problem_.dim_v);
  }

  MapRequest map_of_pages() const {
    const View& k = problem_.k;
    const auto size = [](i64 count) { return static_cast<u64>(count); };
    // An axis of one element still needs a valid stride.
    const i64 head_stride = k.head_stride != 0 ? k.head_stride : k.row_stride;
    return {0,
            k.data,
            k.type,
            {size(problem_.dim), size(cache_.page_size.value),
             size(k.head_stride != 0 ? problem_.kv_heads : 1), size(cache_.pages)},
            {size(2 * k.row_stride), size(2 * head_stride), size(2 * k.batch_stride[0])},
            64,
            decode::kBoxRows,
            128};
  }

  // For a kernel that takes `first_argument()`, the variant and the functions.
  void set_kernel(Launch& launch, const EntryPoint& entry, std::function<std::string()> first_argument,
                  int blocks_per_sm) const {
    set_source(launch, call_.functions,
               [=, first = std::move(first_argument), variant = variant_, stored = problem_.k.type,
                paged = static_cast<bool>(cache_.table), selects = problem_.selection.present] {
                 return EntryPoint{
                     .name = "decode_" + entry.name + "_" + name_of(variant.element) +
                             (stored == Scalar::kF8 ? "_f8" : "") + (paged ? "_paged" : "") +
                             (selects ? "_selected" : "") + name_of(variant),
                     .header = entry.header,
                     .params = entry.params,
                     .function = "decode::" + entry.name + "<" + first() + ", " + literal(variant),
                     .blocks_per_sm = blocks_per_sm};
               });
  }

  Plan& plan_;
  const Call& call_;
  const DeviceFacts& device_;
  decode::Params params_;
  const Problem& problem_ = params_.problem;
  const KvCache& cache_ = problem_.cache;
  Variant variant_;
  const bool has_plain_scores_ = !variant_.exact_scores && !variant_.alibi && !variant_.max_scores;
};

}  // namespace

const char* reason_for_plain_decoding(const Call& call, const DeviceFacts& device) {
  const Problem& problem = call.problem;
  if (device.capability < 80) return "the fast kernels need compute capability 8.0";
  if (size_of(problem.q.type) != 2) return "the fast kernels take float16 and bfloat16 queries only";
  if (std::max(problem.dim, problem.dim_v) > kDecodeMaxDim)
    return "the fast kernels take head sizes up to 576";
  if (!has_whole_chunks(problem.k, problem.dim) || !has_whole_chunks(problem.v, problem.dim_v)) {
    return "the fast kernels need rows of the cache that are contiguous, and start and end at multiples of "
           "16 bytes";
  }
  return nullptr;
}

void plan_cached_attention(Plan& plan, const Call& call, const DeviceFacts& device, const Claims& claims,
                           bool portable) {
  DecodePass pass(plan, call, device, claims);
  portable ? pass.add_plain() : pass.add_attention();
}

bool is_decoding(const Call& call, const DeviceFacts& device) {
  constexpr int kMostQueries = 16;
  constexpr int kLeastKeys = 256;  // below this the other kernels' one launch is quicker
  const Problem& problem = call.problem;
  if (call.pass() == Pass::kBackward || problem.dropout.enabled) return false;
  if (problem.batch == 0 || !has_whole_chunks(problem.q, problem.dim) ||
      !has_whole_chunks(problem.out, problem.dim_v) || reason_for_plain_decoding(call, device) != nullptr)
    return false;
  if (problem.selection.present) return problem.seq_kv > 0 && gathering_pays(call, device);
  // The other kernels skip the tiles that a mask hides.
  if (call.functions != nullptr && (call.functions->has_mask() || call.functions->store() != nullptr))
    return false;
  if (problem.packed() && call.deterministic) return false;
  const int sequences = problem.packed() ? problem.batch : 1;
  const i64 queries = ceil_div(problem.seq_q, sequences);
  return queries <= kMostQueries && (queries == 1 || queries * problem.group.value <= kDecodeMaxRows) &&
         problem.seq_kv / sequences >= kLeastKeys;
}

void plan_decoding(Plan& plan, const Call& call, const DeviceFacts& device) {
  DecodePass(plan, call, device).add_attention();
}

}  // namespace foveal::plan
