// What the planner and the decoding kernels agree on.
//
// A call is up to three steps. cache/prepare.cuh appends and rotates. attend.cuh computes partial results
// on the tensor cores, and merge.cuh joins them; where those cannot serve, plain.cuh does it all.
#pragma once

#include "cache/params.hpp"
#include "core/variant.hpp"
#include "formula/functions.hpp"
#include "sm90/config.hpp"
#include "work/split.hpp"

namespace foveal::decode {

constexpr int kWarpRows = 16;
constexpr int kBoxRows = 16;  // keys

constexpr int kPlainThreads = 256;
constexpr int kPlainColumns = 256;  // of the output, for each block of the plain kernel

// A row of K or V in shared memory, in chunks of 16 bytes. Rows are swizzled, or else padded.
struct RowShape {
  int filled;
  int slab_rows = 0;  // if the tile is cut into slabs of eight chunks, as Hopper's products need

  FOVEAL_INLINE constexpr int chunks() const { return round_up(filled, slab_rows != 0 ? 8 : 2); }
  FOVEAL_INLINE constexpr bool swizzled() const { return chunks() % 8 == 0; }
  FOVEAL_INLINE constexpr int bytes() const { return 16 * (chunks() + (swizzled() ? 0 : 1)); }
  // From a chunk to the one below it, and to the eighth on its right.
  FOVEAL_INLINE constexpr int pitch() const { return slab_rows != 0 ? 128 : bytes(); }
  FOVEAL_INLINE constexpr int slab_pitch() const { return 128 * greater(slab_rows, 1); }
};

enum Stored : int {  // NOLINT(performance-enum-size): a Config is all ints
  kAsQueries,
  kFloat8,        // the GPU converts it
  kFloat8Shifted  // integer instructions do
};

// schedule.cuh describes these.
enum Cutting : int { kFixed, kBalanced, kJoined };  // NOLINT(performance-enum-size)

// A worker is one or more warps that share their tiles of K and V. Each warp has 16 rows: pairs of a query
// and a head.
struct Config {
  static constexpr auto kName = "decode::Config";
  int dim = 0, dim_v = 0;
  int stored = kAsQueries;
  int paged = 0;  // the bytes of a page number, or 0
  int cutting = kFixed;
  int warps = 1;    // in a worker
  int workers = 1;  // in a block; several only if each is one warp
  int keys = 16;    // in a tile
  int stages = 3;
  int blocks_per_sm = 1;
  int slices = 1;      // warps that have the same rows, and divide the columns of a wide head
  int v_in_k = 0;      // so a stage holds K alone
  int warpgroups = 0;  // each slice is one, and uses Hopper's products
  int boxes = 0;       // the copy engine brings what it can
  int selects = 0;     // the rows share a list of keys, and ranks in it take the place of keys

  FOVEAL_INLINE constexpr int rows() const { return warps / slices * kWarpRows; }
  FOVEAL_INLINE constexpr bool float8() const { return stored != kAsQueries; }
  FOVEAL_INLINE constexpr int element_bytes() const { return float8() ? 1 : 2; }
  FOVEAL_INLINE constexpr RowShape row(int columns) const {
    return {columns * element_bytes() / 16, warpgroups * keys};
  }
  FOVEAL_INLINE constexpr RowShape k_row() const { return row(dim); }
  FOVEAL_INLINE constexpr RowShape v_row() const { return row(v_in_k != 0 ? dim : dim_v); }
  FOVEAL_INLINE constexpr int v_offset() const { return v_in_k != 0 ? 0 : keys * k_row().bytes(); }
  FOVEAL_INLINE constexpr int stage_bytes() const { return v_offset() + keys * v_row().bytes(); }
  FOVEAL_INLINE constexpr int ring_bytes() const { return stages * stage_bytes(); }
  // After the ring, warpgroups keep Q, P, 16 bytes for each lane that makes scores, and barriers.
  // Other slices trade scores there.
  FOVEAL_INLINE constexpr int shared_bytes() const {
    if (warpgroups != 0)
      return ring_bytes() + rows() * (k_row().bytes() + 2 * keys + 32) + sm90::kControlBytes;
    return workers * ring_bytes() + (slices > 1 ? warps * kWarpRows * keys * 4 : 0);
  }
  // Whether a worker's sums and statistics fit its ring.
  FOVEAL_INLINE constexpr bool can_join() const {
    return warps == 1 && kWarpRows * (dim_v + 2) * 4 <= ring_bytes();
  }
  // What starting on a sequence costs, in tiles. It also gives one with no keys a place in the schedule.
  FOVEAL_INLINE constexpr int start_cost() const { return warpgroups != 0 ? 5 : 2; }
  FOVEAL_INLINE constexpr int threads() const { return 32 * warps * workers; }
};

// If it costs few partitions, as many that equal sequences are cut alike.
FOVEAL_INLINE constexpr int even_partitions(int most, int batch) {
  return 16 * (most % batch) <= most ? most - most % batch : most;
}

struct Params {
  Packing packing;
  Splitting splitting;
  FactorsOf<double> factors;
  float scale_log2;  // unless the variant has exact scores
  Problem problem;
  Claims claims;
  int* counter = nullptr;  // of the schedule of the launch for long sequences, to be zeroed
  FunctionArguments arguments;
};
static_assert(sizeof(Params) <= 4096, "the most that a kernel can be given before Volta");

struct HopperParams {
  TensorMap keys;  // if the config has boxes
  Params common;
};

}  // namespace foveal::decode
