// How warps hand buffers to each other, and take turns on the tensor cores.
#pragma once

#include "core/fragment.cuh"

#include "ptx/mbarrier.cuh"
#include "ptx/tma.cuh"
#include "sm90/config.hpp"

namespace foveal::sm90 {

// One warp's place in a ring of buffers, each with a barrier for "full" and one for "empty".
template <int Stages>
class Pipeline {
  static_assert(Stages >= 1 && Stages <= 2 * kMaxStages);

 public:
  // `number` tells a block's pipelines apart. One of more than kMaxStages takes the next number too.
  FOVEAL_INLINE Pipeline(u32 control, int number)
      : barriers_(control + kWorkSlots * kWorkBytes + number * kPipelineBytes) {}

  // How many arrivals fill a stage, and how many empty it.
  FOVEAL_INLINE void initialise(int writers, int readers) const {
    for (int stage = 0; stage < Stages; ++stage) {
      ptx::mbarrier_init(barriers_ + 8 * stage, writers);
      ptx::mbarrier_init(barriers_ + 8 * (Stages + stage), readers);
    }
  }

  FOVEAL_INLINE int stage() const { return static_cast<int>(count_ % Stages); }
  FOVEAL_INLINE int previous_stage() const { return static_cast<int>((count_ + Stages - 1) % Stages); }
  FOVEAL_INLINE void advance() {
    count_ = (Stages & (Stages - 1)) != 0 && count_ == 2 * Stages - 1 ? 0 : count_ + 1;
  }

  // The writer's side.
  FOVEAL_INLINE void wait_empty() const { ptx::mbarrier_wait(empty(), phase() ^ 1); }
  FOVEAL_INLINE u32 expect(int bytes) const {
    ptx::mbarrier_arrive_expecting(full(), bytes);
    return full();
  }
  FOVEAL_INLINE void fill() const { arrive_as_warp(full()); }
  FOVEAL_INLINE void fill_previous() const { arrive_as_warp(barriers_ + 8 * previous_stage()); }
  // Waits for the next buffer. One lane then calls `start(stage, barrier)`, to start copies of `bytes` in
  // all.
  template <class Start>
  FOVEAL_INLINE void load(int bytes, Start start) {
    wait_empty();
    if (ptx::elect_one()) start(stage(), expect(bytes));
    advance();
  }

  // The reader's side.
  FOVEAL_INLINE void wait_full() const { ptx::mbarrier_wait(full(), phase()); }
  // On a stage that is already full. It ends a basic block, and ptxas moves nothing across that.
  FOVEAL_INLINE void fence_schedule() const { wait_full(); }
  FOVEAL_INLINE void release() {
    arrive_as_warp(empty());
    advance();
  }
  // Of a stage that the warp has already advanced from.
  FOVEAL_INLINE void release_previous() const { arrive_as_warp(barriers_ + 8 * (Stages + previous_stage())); }
  // For a buffer that the warp has read itself: an arrival does not wait for loads in flight, and the copy
  // engine would overwrite what they have yet to read.
  FOVEAL_INLINE void release_after_loads() {
    ptx::fence_async_shared();
    release();
  }

  FOVEAL_INLINE u32 full() const { return barriers_ + 8 * stage(); }
  FOVEAL_INLINE u32 phase() const { return count_ / Stages % 2; }

 private:
  FOVEAL_INLINE u32 empty() const { return full() + 8 * Stages; }

  static FOVEAL_INLINE void arrive_as_warp(u32 barrier) {
    ptx::sync_warp();
    if (ptx::elect_one()) ptx::mbarrier_arrive(barrier);
    ptx::sync_warp();  // without it, a loop that ends here looks divergent to ptxas
  }

  u32 barriers_;
  u32 count_ = 0;
};

// The producer describes each work item in shared memory. Consumers read a field when they need it,
// which keeps it out of their registers.
template <class Work>
class WorkQueue : public Pipeline<kWorkSlots> {
  static_assert(sizeof(Work) <= kWorkBytes);

 public:
  FOVEAL_INLINE explicit WorkQueue(u32 control) : Pipeline(control, 0), slots_(control) {}

  FOVEAL_INLINE void publish(const Work& work) {
    wait_empty();
    if (ptx::elect_one()) ptx::store_shared(slot(), work);
    fill();
    advance();
  }
  FOVEAL_INLINE Work read() const { return ptx::load_shared<Work>(slot()); }

  // Calls `use(work)` for each work item, until one comes that is not `live`.
  template <class Use>
  FOVEAL_INLINE void for_each(Use use) {
    for (wait_full(); ptx::any(read().live); wait_full()) {
      use(read());
      release();
    }
  }

  // Of the work that is to be published, or is being read.
  FOVEAL_INLINE u32 slot() const { return slots_ + stage() * kWorkBytes; }

 private:
  u32 slots_;
};

// Consumers start their products in rotation, so that one's softmax runs beside another's products.
template <Warpgroups T>
class Turns {
  static constexpr bool kActive = T.take_turns != 0 && T.consumers > 1;

 public:
  FOVEAL_INLINE explicit Turns(int consumer)
      : own_(1 + consumer), next_(consumer + 1 == T.consumers ? 1 : 2 + consumer) {
    if (next_ == 1) pass();
  }
  FOVEAL_INLINE void wait() const {
    if constexpr (kActive) ptx::barrier_sync(own_, 2 * kGroupThreads);
  }
  FOVEAL_INLINE void pass() const {
    if constexpr (kActive) ptx::barrier_arrive(next_, 2 * kGroupThreads);
  }
  // Takes the last consumer's last pass, which would otherwise outlive the block.
  FOVEAL_INLINE void close() const {
    if (own_ == 1) wait();
  }

 private:
  int own_, next_;
};

FOVEAL_INLINE void sync_consumers(int consumers) { ptx::barrier_sync(7, consumers * kGroupThreads); }
FOVEAL_INLINE void sync_consumer(int consumer) { ptx::barrier_sync(8 + consumer, kGroupThreads); }

}  // namespace foveal::sm90
