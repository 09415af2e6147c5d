// Global memory is the host's own. Each access must lie within one of the launch's regions.
#include "machine.hpp"

namespace foveal::emulator {

void check_global(const void* pointer, i64 bytes, int alignment, bool write) {
  const char* what = write ? "a store" : "a load";
  if (!self->block->may_touch_global) fail("%s in global memory precedes wait_for_previous_kernel", what);
  const auto address = reinterpret_cast<std::intptr_t>(pointer);
  const Region* nearest = nullptr;
  i64 least_excess = 0;
  for (const Region& region : machine->grid.regions) {
    const i64 offset = address - reinterpret_cast<std::intptr_t>(region.begin);
    const i64 excess = greater<i64>(greater(-offset, offset + bytes - region.bytes), 0);
    if (excess == 0 && (region.writable || !write)) {
      if ((address & (alignment - 1)) == 0) return;
      fail("%s at byte %lld of %s is not aligned to %d bytes", what, offset, region.name.c_str(), alignment);
    }
    if (nearest == nullptr || excess < least_excess) {
      nearest = &region;
      least_excess = excess;
    }
  }
  if (nearest == nullptr || least_excess > 1 << 30) fail("%s at %p is outside every tensor", what, pointer);
  const i64 offset = address - reinterpret_cast<std::intptr_t>(nearest->begin);
  if (least_excess == 0) fail("a store at byte %lld of %s, which is an input", offset, nearest->name.c_str());
  fail("%s of %lld bytes is outside every tensor: it is at byte %lld of %s, which has %lld", what, bytes,
       offset, nearest->name.c_str(), nearest->bytes);
}

const void* read_global(const void* pointer, i64 bytes, int alignment) {
  check_global(pointer, bytes, alignment, false);
  return pointer;
}

void* write_global(void* pointer, i64 bytes, int alignment) {
  check_global(pointer, bytes, alignment, true);
  machine->idle_rounds = 0;
  return pointer;
}

int load_acquire(const int* pointer) {
  check_global(pointer, sizeof(int), alignof(int), false);
  // A loop that polls without pausing would otherwise keep its turn for ever.
  if (self->polled == pointer && ++self->polls > 16) pause();
  self->polled = pointer;
  return *pointer;
}

void wait_for_previous_kernel() { self->block->may_touch_global = machine->has_waited = true; }

}  // namespace foveal::emulator
