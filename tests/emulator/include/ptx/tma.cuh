// The host version of kernels/ptx/tma.cuh.
#pragma once

#include "emulator/instructions.hpp"

namespace foveal::ptx {

struct Coordinates {
  int column, row, head, batch;
};

enum class Eviction : u64 { kNormal, kFirst, kLast };

inline void prefetch_map(const TensorMap& map) { emulator::check_map(map); }
inline void prefetch_box(const TensorMap& map, Coordinates at) {
  emulator::check_box(map, {at.column, at.row, at.head, at.batch});
}
inline void load_box(u32 destination, const TensorMap& map, Coordinates at, u32 barrier,
                     Eviction /*eviction*/ = Eviction::kNormal) {
  emulator::load_box(destination, map, {at.column, at.row, at.head, at.batch}, barrier);
}
inline void store_box(const TensorMap& map, Coordinates at, u32 source,
                      Eviction /*eviction*/ = Eviction::kNormal) {
  emulator::store_box(map, {at.column, at.row, at.head, at.batch}, source);
}

inline void load_bytes(u32 destination, const void* source, int bytes, u32 barrier) {
  emulator::load_bytes(destination, source, bytes, barrier);
}
inline void store_bytes(void* destination, u32 source, int bytes) {
  emulator::store_bytes(destination, source, bytes);
}

inline void commit_stores() { emulator::commit_stores(); }
template <int Pending>
void wait_stores_read() {
  emulator::wait_stores(Pending);
}

inline void fence_async_shared() { emulator::fence_async_shared(); }

}  // namespace foveal::ptx
