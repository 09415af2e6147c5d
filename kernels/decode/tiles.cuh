// Tiles of K and V on their way from the cache to a ring in shared memory.
#pragma once

#include "core/fragment.cuh"
#include "core/key_mask.hpp"
#include "decode/params.hpp"
#include "masks/selection.hpp"
#include "ptx/mma.cuh"

namespace foveal::decode {

// Of a chunk of a tile. Only `row` and `chunk`, which is below 8, may differ between lanes.
template <RowShape Shape>
FOVEAL_INLINE u32 tile_offset(int row, int chunk, int more_chunks) {
  if constexpr (!Shape.swizzled()) return row * Shape.pitch() + 16 * (chunk + more_chunks);
  return row * Shape.pitch() + (16 * (chunk ^ (row & 7)) ^ 16 * (more_chunks % 8)) +
         Shape.slab_pitch() * (more_chunks / 8);
}

// Which slice of the columns this warp has, and which 16 rows.
template <Config C>
FOVEAL_INLINE int own_slice() {
  return C.slices == 1 ? 0 : ptx::thread_index() / (2 * C.rows());
}
template <Config C>
FOVEAL_INLINE int own_rows() {
  return ptx::thread_index() / 32 % (C.warps / C.slices) * kWarpRows;
}

template <Config C>
FOVEAL_INLINE void sync_worker() {
  C.warps == 1 ? ptx::sync_warp() : ptx::sync_block();
}

// While the worker's ring is idle.
template <Config C>
FOVEAL_INLINE bool any_in_worker(bool of_warp, u32 ring) {
  if constexpr (C.warps == 1) return of_warp;
  if (lane_index() == 0) ptx::store_shared<int>(ring + 4 * (ptx::thread_index() / 32), of_warp ? 1 : 0);
  ptx::sync_block();
  const bool found = ptx::any(ptx::load_shared<int>(ring + 4 * (lane_index() % C.warps)) != 0);
  ptx::sync_block();
  return found;
}

template <int Bytes>
struct PageNumber {
  using Type = int;
};
template <>
struct PageNumber<sizeof(i64)> {
  using Type = i64;
};

// Some of a tile's slabs of eight chunks, with a bit for each.
struct Slabs {
  u32 of_k = ~0U, of_v = ~0U;
  bool are_last = true;  // of their tile
};

// Eight lanes copy a row. With pages or a list, each lane first finds one of its warp's rows, so a page or a
// block may have any size. Rows past the end, and those that a KeyMask hides, are not read, and become zeros:
// they may hold NaN.
template <Config C, Variant V>
class Loader {
 public:
  // `k` and `v` are the bytes of the sequence's first row; with pages, of the first page's.
  FOVEAL_INLINE Loader(const Params& params, const u8* k, const u8* v, int batch, Range keys,
                       const KeyMask& mask, const KeyList& list)
      : params_(params),
        k_(k + 16 * chunk()),
        v_(v + 16 * chunk()),
        batch_(batch),
        left_(keys),
        mask_(mask),
        list_(list) {
    if (C.selects != 0 && !left_.empty()) block_ = list_.block_at(own_place(0));
    look_up();
  }

  // Starts the next tile's copies, if there is one, as one group. Where all the warp's rows are read and lie
  // in one page, `load_box(its first row, page, row in the page)` may take them over.
  template <Slabs Part = Slabs{}, class LoadBox = int>
  FOVEAL_INLINE void load(u32 stage, LoadBox load_box = {}) {
    if (!left_.empty()) {
      if constexpr (V.masks_keys()) hidden_ = ptx::ballot(mask_.hides(own_key())) >> lane_index() / 8;
      if constexpr (C.boxes != 0) {
        static_assert(kRows == kBoxRows && C.selects == 0 && C.v_in_k != 0 && C.paged != 0 &&
                      !V.masks_keys());
        const int key = left_.begin + first_row();
        if (ptx::any(key % kRows == 0 && kRows <= left_.end - key)) {
          load_box(first_row(), own_page(), params_.problem.cache.page_size.remainder(key));
        } else {
          copy_tile<C.k_row(), Part.of_k>(stage, k_, params_.problem.k);
        }
      } else {
        copy_tile<C.k_row(), Part.of_k>(stage, k_, params_.problem.k);
      }
      if constexpr (C.v_in_k == 0)
        copy_tile<C.v_row(), Part.of_v>(stage + C.v_offset(), v_, params_.problem.v);
      if constexpr (C.paged != 0) lost_ |= page_ < 0 || page_ >= params_.problem.cache.pages;
      if constexpr (Part.are_last) {
        left_.begin += C.keys;
        look_up();
      }
    }
    ptx::commit_copies();
  }

  FOVEAL_INLINE bool is_null() const { return k_ == nullptr || v_ == nullptr; }
  FOVEAL_INLINE bool is_done() const { return left_.empty(); }
  // Whether one of this lane's pages does not exist.
  FOVEAL_INLINE bool is_lost() const { return lost_; }

 private:
  using Page = typename PageNumber<C.paged>::Type;
  static constexpr bool kLooksUp = C.paged != 0 || C.selects != 0;
  static constexpr int kWarps = C.warpgroups != 0 ? 4 : C.warps;
  static constexpr int kRows = C.keys / kWarps;  // of a warp, which copies four at a time
  static_assert(kRows % 4 == 0 && (kRows <= 32 || (!kLooksUp && !V.masks_keys())));

  static FOVEAL_INLINE int chunk() { return lane_index() % 8; }
  static FOVEAL_INLINE int first_row() { return ptx::thread_index() / 32 % kWarps * kRows; }
  // In the walk, that many tiles on.
  FOVEAL_INLINE int own_place(int tiles) const {
    return lesser(left_.begin + tiles * C.keys + first_row() + lane_index() % kRows, left_.end - 1);
  }
  FOVEAL_INLINE int own_key() const { return C.selects != 0 ? key_ : own_place(0); }

  // The table is read a tile ahead and the list two, so that nothing waits for either.
  FOVEAL_INLINE void look_up() {
    if (!kLooksUp || left_.empty()) return;
    if constexpr (C.selects != 0) {
      key_ = list_.key_at(own_place(0), block_);
      block_ = list_.block_at(own_place(1));
    }
    if constexpr (C.paged == 0) return;
    const View& table = params_.problem.cache.table;
    const i64 offset = batch_ * table.batch_stride[0] +
                       params_.problem.cache.page_size.quotient(own_key()) * table.column_stride;
    page_ = ptx::load(static_cast<const Page*>(table.data) + offset);
  }

  FOVEAL_INLINE int own_page() const {
    return static_cast<int>(clamped<Page>(page_, 0, params_.problem.cache.pages - 1));
  }
  FOVEAL_INLINE i64 own_offset(const View& view) const {
    if constexpr (C.paged == 0) return own_key() * view.row_stride;
    const KvCache& cache = params_.problem.cache;
    return static_cast<u32>(own_page()) * view.batch_stride[0] +
           static_cast<u32>(cache.page_size.remainder(own_key())) * view.row_stride;
  }

  template <RowShape Shape, u32 Wanted>
  FOVEAL_INLINE void copy_tile(u32 tile, const u8* first, const View& view) const {
    const i64 row_stride = view.row_stride;
    const int row = first_row() + lane_index() / 8;
    const i64 elements = kLooksUp ? own_offset(view) : (left_.begin + row) * row_stride;
    FOVEAL_UNROLL
    for (int down = 0; down < kRows; down += 4) {
      const i64 own =
          kLooksUp ? ptx::shuffle(elements, lane_index() / 8 + down) : elements + down * row_stride;
      const bool inside = down < left_.end - left_.begin - row && (hidden_ >> down % 32 & 1) == 0;
      FOVEAL_UNROLL
      for (int more = 0; more < Shape.chunks(); more += 8) {
        if ((Wanted >> more / 8 & 1) == 0) continue;
        if (more + 8 > Shape.chunks() && more + chunk() >= Shape.chunks()) continue;
        const bool filled = more + 8 <= Shape.filled || more + chunk() < Shape.filled;
        ptx::copy_async<16>(
            tile + tile_offset<Shape>(row + down % 8, chunk(), more) + down / 8 * 8 * Shape.pitch(),
            first + own * C.element_bytes() + 16 * more, inside && filled ? 16 : 0);
      }
    }
  }

  const Params& params_;
  const u8 *k_, *v_;
  int batch_;
  Range left_;
  KeyMask mask_;
  KeyList list_;
  int key_ = 0, block_ = 0;
  u32 hidden_ = 0;  // a bit for each of the warp's rows, from this lane's first
  Page page_ = 0;
  bool lost_ = false;
};

}  // namespace foveal::decode
