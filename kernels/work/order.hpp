// What the planner tells the kernel of work/order.cuh.
#pragma once

#include "work/schedule.hpp"
#include "work/tile_map.hpp"

namespace foveal {

constexpr int kOrderThreads = 1024;  // and the most items that it orders
constexpr int kOrderSharedBytes = 4 * (kOrderThreads + 64);

struct ItemShape {
  int tile_q, tile_kv;
  bool of_keys = false;  // an item keeps a tile of keys, and walks the queries
  int heads = 1;         // of queries, for each head of the schedule
};

struct OrderParams {
  Problem problem;
  Schedule schedule;
  TileMap tile_map;
  ItemShape shape;
  int spread;  // the items that are reordered take this many times as long as the longest
  int* order;
};

struct CounterParams {
  int* counter;
};

}  // namespace foveal
