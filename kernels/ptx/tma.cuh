// The copy engine (sm_90). Loads complete on an mbarrier; stores complete in the thread's bulk groups.
#pragma once

#include "core/types.hpp"

namespace foveal::ptx {

// Every tensor map has four axes.
struct Coordinates {
  int column, row, head, batch;
};

// What L2 should give up first.
enum class Eviction : u64 {
  kNormal = 0x1000000000000000,
  kFirst = 0x12F0000000000000,
  kLast = 0x14F0000000000000
};

FOVEAL_INLINE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

FOVEAL_INLINE void load_box(u32 destination, const TensorMap& map, Coordinates at, u32 barrier,
                            Eviction eviction = Eviction::kNormal) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(destination),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(barrier),
      "l"(static_cast<u64>(eviction))
      : "memory");
}

// Brings a box into L2 only.
FOVEAL_INLINE void prefetch_box(const TensorMap& map, Coordinates at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch)
               : "memory");
}

FOVEAL_INLINE void store_box(const TensorMap& map, Coordinates at, u32 source,
                             Eviction eviction = Eviction::kNormal) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%1, %2, %3, %4}], [%5], %6;" ::"l"(&map),
      "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(source), "l"(static_cast<u64>(eviction))
      : "memory");
}

// Runs of bytes: addresses and sizes are multiples of 16.
FOVEAL_INLINE void load_bytes(u32 destination, const void* source, int bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          destination),
      "l"(source), "r"(bytes), "r"(barrier)
      : "memory");
}
FOVEAL_INLINE void store_bytes(void* destination, u32 source, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(destination), "r"(source),
               "r"(bytes)
               : "memory");
}

FOVEAL_INLINE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// All but the newest `Pending` groups have read their shared memory.
template <int Pending>
FOVEAL_INLINE void wait_stores_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// Makes this thread's writes to shared memory visible to the copy engine and the tensor cores.
FOVEAL_INLINE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace foveal::ptx
