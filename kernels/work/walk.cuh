// An item's tiles that are not skipped, in rising order. Every warp that needs them walks its own copy.
#pragma once

#include "core/sequence.hpp"
#include "ptx/math.cuh"
#include "ptx/memory.cuh"
#include "ptx/thread.cuh"
#include "work/tile_map.hpp"

namespace foveal {

FOVEAL_INLINE Range uniform(Range range) { return {ptx::uniform(range.begin), ptx::uniform(range.end)}; }

template <bool Mapped>
struct Walk {
  int tile, end;

  // The tiles of `size` positions that touch `positions`.
  static FOVEAL_INLINE Walk over(Range positions, int size, const TileBits* /*row*/) {
    if (positions.empty()) return {0, 0};
    return {positions.begin / size, ceil_div(positions.end, size)};
  }
  // One tile, whatever the map says of it: by default tile 0, in place of an empty walk.
  static FOVEAL_INLINE Walk single(int only = 0) { return {only, only + 1}; }

  // Its tiles from `own.begin` on, counted from its first.
  FOVEAL_INLINE Walk part(Range own) const { return {tile + own.begin, tile + own.end}; }

  // Loops that the compiler knows to be the same for a whole warp keep their state in uniform registers.
  FOVEAL_INLINE Walk uniform() const { return {ptx::uniform(tile), ptx::uniform(end)}; }

  FOVEAL_INLINE bool done() const { return tile >= end; }
  FOVEAL_INLINE void next() { ++tile; }
  FOVEAL_INLINE bool needs_custom_mask() const { return false; }
};

template <>
struct Walk<true> {
  int tile, end;
  TileBits bits;  // of the word that holds `tile`, which is the first visible one
  const TileBits* row;

  static FOVEAL_INLINE Walk over(Range positions, int size, const TileBits* row) {
    const Walk<false> range = Walk<false>::over(positions, size, row);
    Walk walk{range.tile, range.end, {}, row};
    if (walk.done()) return walk;
    walk.bits = ptx::load(row + (walk.tile >> 5));
    walk.bits.visible &= ~0U << (walk.tile & 31);
    walk.seek();
    return walk;
  }
  static FOVEAL_INLINE Walk single(int only = 0) {
    return {only, only + 1, {1U << only % 32, 1U << only % 32}, nullptr};
  }

  // If the map hides them all it has one, which is masked.
  FOVEAL_INLINE Walk part(Range own) const {
    const Walk walk = over({tile + own.begin, tile + own.end}, 1, row);
    return walk.done() ? single(tile + own.begin) : walk;
  }

  FOVEAL_INLINE Walk uniform() const { return {ptx::uniform(tile), ptx::uniform(end), uniform(bits), row}; }

  FOVEAL_INLINE bool done() const { return tile >= end; }
  FOVEAL_INLINE void next() {
    bits.visible &= bits.visible - 1;
    seek();
  }
  FOVEAL_INLINE bool needs_custom_mask() const { return (bits.partial & first_visible()) != 0; }
  FOVEAL_INLINE bool may_need_custom_mask(int later) const {
    return later >> 5 != tile >> 5 || (bits.partial >> (later & 31) & 1) != 0;
  }

 private:
  static FOVEAL_INLINE TileBits uniform(TileBits word) {
    return {ptx::shuffle(word.visible, 0), ptx::shuffle(word.partial, 0)};
  }
  FOVEAL_INLINE u32 first_visible() const { return bits.visible & -bits.visible; }
  // It lies between a consumer's softmax and its next product, so within a word it takes no branch.
  FOVEAL_INLINE void seek() {
    while (bits.visible == 0) [[unlikely]] {
        tile = (tile | 31) + 1;
        bits = done() ? TileBits{1, 1} : uniform(ptx::load(row + (tile >> 5)));
      }
    tile = (tile & ~31) + ptx::lowest_bit(bits.visible);
  }
};

// The same tiles as Walk<false>, in falling order.
struct FallingWalk {
  int tile, last;

  static FOVEAL_INLINE FallingWalk over(Range positions, int size, const TileBits* row) {
    const auto rising = Walk<false>::over(positions, size, row);
    return {rising.end - 1, rising.tile};
  }
  FOVEAL_INLINE FallingWalk uniform() const { return {ptx::uniform(tile), ptx::uniform(last)}; }
  FOVEAL_INLINE bool done() const { return tile < last; }
  FOVEAL_INLINE void next() { --tile; }
  FOVEAL_INLINE bool needs_custom_mask() const { return false; }
};

// The key tiles that some of `queries` see. If all are hidden it has one, which gives the rows their zeros.
template <bool Mapped>
FOVEAL_INLINE Walk<Mapped> walk_of_queries(const Sequence& sequence, Range queries, int tile_kv,
                                           const TileBits* row) {
  auto walk = Walk<Mapped>::over(sequence.keys_of_any(queries), tile_kv, row);
  if (walk.done()) walk = walk.single();
  return walk;
}

}  // namespace foveal
