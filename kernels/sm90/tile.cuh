// Tiles of 16-bit values in shared memory, in the swizzled form that the copy engine and wgmma share.
#pragma once

#include "core/fragment.cuh"
#include "core/key_mask.hpp"
#include "core/sequence.hpp"
#include "ptx/tma.cuh"
#include "sm90/params.hpp"
#include "sm90/pipeline.cuh"

namespace foveal::sm90 {

// Where a tile starts in a tensor.
struct Corner {
  const TensorMap& map;
  ptx::Coordinates at;
};

FOVEAL_INLINE Corner corner(const TensorMap& map, const MapSteps& steps, const BatchIndex& batch, int head,
                            int row, int column = 0) {
  int flat = 0;
  FOVEAL_UNROLL
  for (int axis = 0; axis < kMaxBatchAxes; ++axis) flat += batch.at[axis] * steps.batch[axis];
  return {map, {column, row, head * steps.head, flat}};
}
FOVEAL_INLINE Corner corner(const CommonParams& common, Input input, const BatchIndex& batch, int head,
                            int row, int column = 0) {
  return corner(common.maps[input], common.steps[input], batch, head, row, column);
}

FOVEAL_INLINE ptx::Eviction bias_eviction(const CommonParams& common) {
  return common.bias_is_read_once ? ptx::Eviction::kFirst : ptx::Eviction::kNormal;
}

// A matrix as wgmma reads it. `DepthDown`: the product sums along the tile's rows, not its columns.
template <class Tile, bool DepthDown>
struct Operand {
  static constexpr bool kTransposed = DepthDown;
  u32 low;  // the descriptor's address and slab distance

  FOVEAL_INLINE u64 at_depth(int depth) const {
    constexpr u32 kSwizzle = Tile::kSlab == 64 ? 1 : 2;
    constexpr u32 kHigh = (8 * Tile::kRowBytes / 16) | kSwizzle << 30;
    const u32 offset = DepthDown ? Tile::offset(depth, 0) : Tile::offset(0, depth);
    return static_cast<u64>(kHigh) << 32 | (low + offset / 16);
  }
};

// With a larger `Pitch`, it is the first rows of a tile that has so many.
template <int Rows, int Columns, int Pitch = Rows>
struct SharedTile {
  static constexpr int kSlab = slab_columns(Columns);
  static constexpr int kSlabs = ceil_div(Columns, kSlab);
  static constexpr int kRowBytes = 2 * kSlab;
  static constexpr int kSlabBytes = Pitch * kRowBytes;
  static constexpr int kBytes = kSlabs * kSlabBytes;
  static_assert(kBytes == tile_bytes(Pitch, Columns) && kSlabBytes % 1024 == 0);

  u32 base;

  // Buffer `number` of a ring that starts here.
  FOVEAL_INLINE SharedTile operator[](int number) const { return {base + number * kBytes}; }
  // The part from `row`, a multiple of 8, and from `column`, a multiple of the slab.
  FOVEAL_INLINE SharedTile from(int row, int column = 0) const {
    return {base + row * kRowBytes + column / kSlab * kSlabBytes};
  }

  // Before the swizzle.
  static FOVEAL_INLINE constexpr u32 offset(u32 row, u32 column) {
    return column / kSlab * kSlabBytes + row * kRowBytes + column % kSlab * 2;
  }
  FOVEAL_INLINE u32 address(u32 row, u32 column) const {
    const u32 swizzle = kSlab == 64 ? row % 8 : row % 8 / 2;
    return base + column / kSlab * kSlabBytes + row * kRowBytes + ((column % kSlab * 2) ^ (swizzle * 16));
  }

  FOVEAL_INLINE Operand<SharedTile, false> depth_across() const { return {base >> 4 | 1U << 16}; }
  FOVEAL_INLINE Operand<SharedTile, true> depth_down() const { return {base >> 4 | kSlabBytes / 16 << 16}; }

  // By one lane. A map's box is one slab wide. `Height` rows are loaded, from the tile's first.
  template <int Height = Rows>
  FOVEAL_INLINE void load(Corner from, u32 barrier, ptx::Eviction eviction = ptx::Eviction::kNormal) const {
    ptx::Coordinates& at = from.at;
    FOVEAL_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab, at.column += kSlab) {
      FOVEAL_UNROLL
      for (int row = 0; row < Height; row += box_rows(Height)) {
        ptx::load_box(base + slab * kSlabBytes + row * kRowBytes, from.map,
                      {at.column, at.row + row, at.head, at.batch}, barrier, eviction);
      }
    }
  }
  FOVEAL_INLINE void prefetch(Corner from) const {
    FOVEAL_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab, from.at.column += kSlab) ptx::prefetch_box(from.map, from.at);
  }
  FOVEAL_INLINE void store(Corner to, ptx::Eviction eviction = ptx::Eviction::kNormal) const {
    FOVEAL_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab, to.at.column += kSlab)
      ptx::store_box(to.map, to.at, base + slab * kSlabBytes, eviction);
    ptx::commit_stores();
  }

  // Words 4 * `block` onward of a fragment whose rows start at `first`. If Transposed, the fragment's
  // rows are the tile's columns.
  template <bool Transposed>
  FOVEAL_INLINE Words4 read(int first, int block) const {
    return ptx::load_matrices<Transposed>(matrix_row<Transposed>(first, block, lane_index()));
  }
  template <bool Transposed, class T, int Width>
  FOVEAL_INLINE void write(int first, const PackedFragment<T, Width>& fragment) const {
    const u32* const words = fragment.at;
    FOVEAL_UNROLL
    for (int block = 0; block < ceil_div(Width, 16); ++block) {
      const int w = 4 * block;
      // A last 8 columns are stored twice, to the same place.
      const bool narrow = w + 2 == Width / 4;
      const int spare = narrow ? 0 : 2;
      ptx::store_matrices<Transposed>(matrix_row<Transposed>(first, block, lane_index() % (narrow ? 16 : 32)),
                                      {words[w], words[w + 1], words[w + spare], words[w + spare + 1]});
    }
  }

  template <bool Transposed, class T, int Width>
  FOVEAL_INLINE void read(int first, PackedFragment<T, Width>& fragment) const {
    FOVEAL_UNROLL
    for (int block = 0; block < Width / 16; ++block)
      spread(fragment.at + 4 * block, read<Transposed>(first, block));
  }

  // Of a tile whose words are the halves of floats.
  template <bool Transposed, int Width>
  FOVEAL_INLINE void read(int first, Fragment<Width>& fragment) const {
    FOVEAL_UNROLL
    for (int e = 0; e < Width / 2; e += Transposed ? 1 : 2) {
      const int own = first + lane_row() + 8 * half_of(e);
      if constexpr (Transposed) {
        fragment[e] = ptx::load_shared<float>(address(lane_column() + e % 2, 2 * own) + offset(e / 4 * 8, 0));
      } else {
        const u32 corner = address(own, 2 * lane_column()) - base;
        const Floats2 pair = ptx::load_shared<Floats2>(base + (corner ^ (4 * column_of(e) % kRowBytes)) +
                                                       2 * column_of(e) / kSlab * kSlabBytes);
        fragment[e] = pair.x;
        fragment[e + 1] = pair.y;
      }
    }
  }

  // By a warp: sends its fragment to global memory through the tile's 16 rows from `first`, as one box high.
  template <class T>
  FOVEAL_INLINE void send(int first, const PackedFragment<T, Columns>& fragment, Corner to) const {
    write<false>(first, fragment);
    ptx::fence_async_shared();
    ptx::sync_warp();
    if (ptx::elect_one()) from(first).store(to);
  }

  // By a warpgroup.
  FOVEAL_INLINE void zero_rows(Range rows) const {
    const int own = ptx::thread_index() % kGroupThreads * 16;
    FOVEAL_NO_UNROLL
    for (int at = lesser(rows.begin, Rows) * kRowBytes + own; at < greater(rows.end, 0) * kRowBytes;
         at += kGroupThreads * 16) {
      FOVEAL_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) ptx::store_shared(base + slab * kSlabBytes + at, Words4{});
    }
  }

  // The copy engine clips at a tensor's end, not a sequence's, and 0 * NaN is NaN. So each consumer that
  // is about to read the tile zeroes the rows whose position, from `first`, is not `valid`.
  // It does the same for `others`, which have as many rows.
  template <class... Others>
  FOVEAL_INLINE void zero_outside(Range valid, int first, int consumer, Others... others) const {
    if (valid.covers({first, first + Rows})) return;
    const auto zero = [&](Range rows) FOVEAL_LAMBDA { zero_rows(rows), (others.zero_rows(rows), ...); };
    zero({0, lesser(valid.begin - first, Rows)});
    zero({greater(valid.end - first, 0), Rows});
    ptx::fence_async_shared();
    sync_consumer(consumer);
  }

  // Likewise the rows whose key, from `first`, is hidden.
  FOVEAL_INLINE void zero_hidden(const KeyMask& mask, int first, int consumer) const {
    FOVEAL_NO_UNROLL
    for (int row = ptx::thread_index() % kGroupThreads; row < Rows; row += kGroupThreads) {
      if (!mask.hides(first + row)) continue;
      FOVEAL_NO_UNROLL
      for (int column = 0; column < kSlabs * kSlab; column += 8)
        ptx::store_shared(address(row, column), Words4{});
    }
    ptx::fence_async_shared();
    sync_consumer(consumer);
  }

 private:
  template <bool Transposed>
  FOVEAL_INLINE u32 matrix_row(int first, int block, u32 lane) const {
    if constexpr (Transposed)
      return address(lane % 8 + lane / 16 * 8, first + (lane & 8)) + offset(16 * block, 0);
    // The swizzle is an exclusive or, so blocks of one slab differ by a constant one.
    const u32 corner = address(first + lane % 16, lane / 16 * 8) - base;
    return base + (corner ^ (16 * block % kSlab * 2)) + 16 * block / kSlab * kSlabBytes;
  }
};

// By the producer warp: waits for the ring's next buffer, and starts the copy that fills it.
template <int Stages, class Tile>
FOVEAL_INLINE void load_next(Pipeline<Stages>& pipeline, Tile ring, Corner from,
                             ptx::Eviction eviction = ptx::Eviction::kNormal) {
  pipeline.load(Tile::kBytes,
                [&](int stage, u32 barrier) FOVEAL_LAMBDA { ring[stage].load(from, barrier, eviction); });
}

}  // namespace foveal::sm90
