// The order in which the Hopper kernels' blocks take their work.
#include "plan/sm90.hpp"

namespace foveal::plan {

Sm90Pass::Runs Sm90Pass::runs_of_members() const {
  if (!variant_.streams_bias() || problem_.packed()) return {};
  const View& bias = problem_.bias[variant_.streamed_bias];
  return {bias.head_stride == 0 ? problem_.heads : 1,
          bias.batch_stride[0] == 0 ? problem_.batch_shape.size[0].value : 1};
}

TileQuery Sm90Pass::key_walker_query() const {
  TileQuery query = tile_query();
  const Runs runs = runs_of_members();
  query.bias_members = std::max(runs.heads, runs.sequences);
  return query;
}

int Sm90Pass::key_walker_items(const sm90::ForwardConfig& config, const Schedule& schedule) const {
  if (config.keeps_bias == 0) return schedule.items;
  const int runs =
      std::min(device_.multiprocessors * config.warpgroups.blocks_per_sm / schedule.tiles, schedule.units);
  // With as many runs for each head, heads that lie side by side in memory are read at the same time.
  const int spare = runs % problem_.heads;
  return (16 * spare <= runs ? runs - spare : runs) * schedule.tiles;
}

Schedule Sm90Pass::key_walker_schedule(const sm90::ForwardConfig& config, int* counter) {
  const TiledAxis axis = query_axis(config.tile_q());
  if (config.keeps_bias == 0) return persistent_schedule(axis, config.warpgroups, true, counter);
  Schedule members_first = even_schedule(problem_, axis);
  members_first.batch_first = runs_of_members().heads == 1;
  members_first.inner = Divisor::of(members_first.batch_first ? problem_.batch : problem_.heads);
  return members_first;
}

bool Sm90Pass::counts_equal_items() const {
  constexpr int kLeastLength = 1024;  // a shorter item cannot hide the wait for the counter
  const int sequences = problem_.packed() ? std::max(problem_.batch, 1) : 1;
  const double products = static_cast<double>(matrices_of(problem_)) * problem_.heads * problem_.seq_q *
                          problem_.seq_kv / sequences * (problem_.dim + problem_.dim_v);
  // About 400 us, beside which zeroing the counter is lost.
  int counts = int{std::min(problem_.seq_q, problem_.seq_kv) >= kLeastLength &&
                   products >= 1e9 * device_.multiprocessors};
  device_.overrides.apply("schedule.", {{"counts_equal_items", &counts}});
  return counts != 0;
}

Schedule Sm90Pass::persistent_schedule(const TiledAxis& axis, const sm90::Warpgroups& warpgroups,
                                       bool of_queries, int* counter) {
  const Schedule even = even_schedule(problem_, axis);
  const bool uneven =
      skips_tiles(problem_, variant_) && (even.tiles > 1 || variant_.ragged || variant_.mapped);
  const int resident = device_.multiprocessors * warpgroups.blocks_per_sm;
  if (even.items <= resident || !(uneven || counts_equal_items())) return even;
  Schedule balanced = uneven ? balanced_schedule(problem_, axis, device_, of_queries) : even;
  // In so small a call, zeroing a counter takes the host as long as the kernel takes the GPU. With a block
  // for each item, the GPU itself hands the next one to whichever multiprocessor is free.
  int rounds = 2;
  device_.overrides.apply("forward.", {{"rounds_without_counter", &rounds}});
  has_block_per_item_ = uneven && call_.pass() == Pass::kForward && counter == nullptr && !variant_.ragged &&
                        !variant_.mapped && balanced.items <= rounds * resident;
  if (has_block_per_item_) return balanced;
  if (counter == nullptr) {
    counter = chores_.counter = plan_.workspace.take<int>(1);
    plan_.clears.push_back({counter, sizeof(int)});
  }
  balanced.counter = counter;
  return balanced;
}

void Sm90Pass::order_items(Schedule& schedule, const TileMap& map, const ItemShape& shape,
                           const sm90::Warpgroups& warpgroups) {
  const int blocks = device_.multiprocessors * warpgroups.blocks_per_sm;
  if (schedule.counter == nullptr || schedule.items <= blocks) return;
  const TileQuery query = tile_query();
  const int section = schedule.section_units.value;
  const int last_items = ((schedule.units - 1) % section + 1) * schedule.tiles;
  // With fixed lengths a section is in order already, and its items are half as long as the longest.
  const bool may_end_late = variant_.ragged || variant_.mapped ||
                            (query.tapers() && schedule.units > section && last_items < 2 * blocks);
  // A block's first item should last until the order is known.
  const i64 longest =
      i64{shape.heads} * std::min(shape.of_keys ? query.longest_q : query.longest_kv, query.band);
  int orders = int{may_end_late && longest >= (query.has_documents ? 1400 : 1024)};
  device_.overrides.apply("schedule.", {{"orders", &orders}});
  // Attention can start beside a kernel that zeroes its counter, but would have to wait for a memset.
  const bool zeroes = plan_.clears.size() == 1 && plan_.clears[0].data == schedule.counter;
  if (orders == 0 && !zeroes) return;
  schedule.overlap = Overlap::kFirstItem;
  plan_.spare_clearing(schedule.counter);
  if (orders == 0) {
    set_source(plan::add_launch(plan_, "zero_counter", {1, 32}, CounterParams{schedule.counter}), [] {
      return EntryPoint{"zero_counter", "work/order.cuh", "CounterParams", "zero_counter"};
    });
    return;
  }

  // The backward kernel shares more in L2, and so does better with fewer items out of their sections.
  const int spread = blocks * (!shape.of_keys ? 5 : problem_.dim > 128 ? 4 : 3) / 4;
  const int count = std::min(schedule.items - blocks, kOrderThreads);
  int* const order = plan_.workspace.take<int>(count);
  schedule.first_ordered = schedule.items - count;
  schedule.order = order;
  const std::string function = std::string("order_items<Lengths::") +
                               (variant_.ragged ? "kRagged" : "kFixed") +
                               (variant_.mapped ? ", true>" : ", false>");
  Launch& launch = plan::add_launch(plan_, function, {ceil_div(count, 64), kOrderThreads, kOrderSharedBytes},
                                    OrderParams{problem_, schedule, map, shape, spread, order});
  set_source(launch, [function] {
    return EntryPoint{"order_items", "work/order.cuh", "OrderParams", function};
  });
}

}  // namespace foveal::plan
