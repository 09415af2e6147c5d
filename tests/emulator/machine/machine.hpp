// The emulated GPU. Each thread is a fiber that runs until it must wait. An asynchronous operation
// completes only when no thread can run, so whatever a kernel forgets to wait for has not happened yet.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "emulator/instructions.hpp"
#include "fiber.hpp"
#include "shared_memory.hpp"

namespace foveal::emulator {

constexpr int kLanes = 32;
constexpr int kWarpgroupThreads = 128;

struct Block;
struct Warp;
struct BulkStore;

// Operations gathered into numbered groups by commit instructions.
struct Groups {
  int issued = 0;
  std::vector<int> ends;

  void commit() { ends.push_back(issued); }
  // How many operations precede the newest `pending` groups.
  int before(int pending) const { return std::ssize(ends) > pending ? ends[ends.size() - 1 - pending] : 0; }
};

struct Copy {
  u32 destination;
  const void* source;
  int bytes, source_bytes;
};

// What a suspended thread waits for, in the words of a deadlock report.
struct Wait {
  const char* what = "";
  std::string (*details)(const Block& block, u32 subject) = nullptr;
  u32 subject = 0;
};

struct Thread {
  Fiber fiber;
  Block* block = nullptr;
  Warp* warp = nullptr;
  int index = 0;
  Wait wait;
  Groups products, stores, copies;
  std::vector<std::shared_ptr<BulkStore>> bulk_stores;
  int stores_read = 0;
  std::vector<Copy> async_copies;  // the newest of `copies`, which are not complete
  const int* polled = nullptr;
  int polls = 0;

  int lane() const { return index % kLanes; }
};

using Waiters = std::vector<Thread*>;

// What one lane brings to a warp-wide instruction.
struct Offer {
  u32 words[6];
  void* registers;  // that the instruction reads or writes in place
};
using Offers = std::array<Offer, kLanes>;

struct Warp {
  Thread* lanes = nullptr;
  u32 live = 0, ready = 0, gathered = 0;  // a bit for each lane
  bool queued = false;
  const char* instruction = "";  // that the gathered lanes are at
  void (*finish)(const Offers&) = nullptr;
  Offers offers[2];  // a lane can be one instruction ahead of another
  int turn = 0;
  int barrier_phase = 0;  // in which it last came to a named barrier
  int registers = 0;
  u64 fenced_at = 0;
};

struct Product {
  ProductShape shape;
  bool a_in_registers = false;
  int threads = 0;  // that have issued it
  u32 warps = 0;
  float* d[kWarpgroupThreads];
  u32 a[kWarpgroupThreads][4];
  u32 a_stamps[kWarpgroupThreads];  // of its chunks, if A is in shared memory
};

struct Warpgroup {
  std::deque<Product> products;  // in flight
  int complete = 0, wanted = 0;
  Waiters waiters;
};

struct NamedBarrier {
  int expected = 0, arrived = 0;  // in threads
  int phase = 0;
  Waiters waiters;
};

struct Mbarrier {
  u32 address;
  int arrivals, pending;
  int bytes = 0;
  u32 phase = 0;
  Waiters waiters;
};

struct Block {
  Block(int index, int threads, int shared_bytes)
      : index(index),
        threads(threads),
        warps(ceil_div(threads, kLanes)),
        warpgroups(threads / kWarpgroupThreads),
        shared(*this, shared_bytes) {}

  int index;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<Warpgroup> warpgroups;
  SharedMemory shared;
  int live_warps = 0;
  bool vote = false;  // of any_in_block
  std::array<NamedBarrier, 16> barriers;
  std::deque<Mbarrier> mbarriers;
  int spare_registers = 0;  // for each lane of one warp
  Waiters register_waiters;
  int transfers = 0;  // of the copy engine, that still need this block's shared memory
  bool may_touch_global = false;
};

// Global memory that a kernel may touch.
struct Region {
  std::string name;
  const char* begin;
  i64 bytes;
  bool writable;
};

// A seed makes one of these slow: its operations complete only when nothing else that is awaited can.
enum class Unit : u8 { kNone, kLoads, kStores, kOddWarpgroups, kCount };

struct Operation {
  std::function<bool()> awaited;
  std::function<void()> complete;
  Unit unit = Unit::kNone;
};

struct Grid {
  Entry entry;
  int blocks, threads, shared_bytes;
  bool overlaps_previous, runs_beside_previous;
  const void* parameters;
  std::vector<Region> regions;
  int multiprocessors;
  u64 seed;
  bool strict;  // a race on wgmma's A is a fault, even in rows that the kernel discards
};

struct Machine {
  Grid grid;
  std::mt19937_64 random;
  std::vector<std::unique_ptr<Block>> resident;
  int next_block = 0;
  std::vector<Warp*> ready;
  std::vector<Operation> operations;
  Waiters pollers;
  int idle_rounds = 0;      // of polling, since global memory last changed
  u64 clock = 1;            // counts proxy fences
  bool has_waited = false;  // some thread, for the kernel before
  std::string failure;
};

extern Machine* machine;
extern Thread* self;  // the running thread; null while an operation completes

// scheduler.cpp
void run_grid(const Grid& grid);  // throws std::runtime_error with the report of a fault
void suspend(Wait wait);
void suspend_on(Waiters& waiters, Wait wait);
void wake(Waiters& waiters);
void wake(Warp& warp, u32 lanes);
void maybe_yield();
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

// warp.cpp
// Waits for all of the warp's lanes. The last to come runs `finish`, before any other goes on.
const Offers& gather(const char* instruction, const Offer& offer = {},
                     void (*finish)(const Offers&) = nullptr);
void leave_warp();

// mbarrier.cpp
Mbarrier& find_mbarrier(u32 address);
void deliver_bytes(Mbarrier& barrier, int bytes);

// global_memory.cpp
void check_global(const void* pointer, i64 bytes, int alignment, bool write);

// report.cpp
std::string text(const char* format, ...) __attribute__((format(printf, 1, 2)));
std::string describe_place(const std::vector<void*>& trace);
std::string describe_deadlock();

// Swizzling permutes the 16-byte chunks of each 128 bytes by higher bits of the address. `span` is 0 for
// none.
inline u32 swizzled(u32 address, int span) {
  return span == 0 ? address : address ^ (address >> 7 & (span / 16 - 1)) << 4;
}

}  // namespace foveal::emulator
