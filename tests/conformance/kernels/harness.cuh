// Precedes each kernel of this folder. A kernel holds many cases, so that there are few to compile.
#include "ptx/float8.cuh"
#include "ptx/math.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/memory.cuh"
#include "ptx/mma.cuh"
#include "ptx/thread.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

using namespace foveal;

struct Params {
  TensorMap map;
  const u32* input;
  u32* output;
  i64 which;  // the case's place in its kernel's `enum Case`
  i64 argument[13];

  FOVEAL_INLINE int number(int n) const { return static_cast<int>(argument[n]); }
  FOVEAL_INLINE u32 read(int word) const { return ptx::load(input + word); }
  FOVEAL_INLINE void write(int word, u32 value) const { ptx::store(output + word, value); }
  FOVEAL_INLINE void write(int word, float value) const { write(word, ptx::as_bits(value)); }
};

// For a block of 128 threads. Afterwards asynchronous instructions can read the words.
FOVEAL_INLINE void input_to_shared(const Params& params, int words) {
  for (int n = ptx::thread_index(); n < words; n += 128) {
    ptx::store_shared(ptx::shared_base() + 4 * n, params.read(n));
  }
  ptx::fence_async_shared();
  ptx::sync_block();
}

FOVEAL_INLINE void shared_to_output(const Params& params, int words) {
  ptx::sync_block();
  for (int n = ptx::thread_index(); n < words; n += 128) {
    params.write(n, ptx::load_shared<u32>(ptx::shared_base() + 4 * n));
  }
}

FOVEAL_INLINE void make_barrier(u32 barrier, int arrivals) {
  if (ptx::thread_index() == 0) {
    ptx::mbarrier_init(barrier, arrivals);
    ptx::fence_mbarrier_init();
  }
  ptx::sync_block();
}
