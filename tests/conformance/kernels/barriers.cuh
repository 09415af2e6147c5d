// Three warpgroups, in the roles that they have in attention: one produces and two consume.
enum Case { kPipeline, kTakeTurns, kChainOfBlocks };

constexpr int kRounds = 7;

// Tiles of 256 words pass through two stages, and each consumer folds in its word of each.
FOVEAL_INLINE void produce(const Params& params, u32 full, u32 empty) {
  for (int round = 0; round < kRounds && ptx::thread_index() == 0; ++round) {
    const int stage = round % 2;
    ptx::mbarrier_wait(empty + 8 * stage, (round / 2 & 1) ^ 1);
    ptx::mbarrier_arrive_expecting(full + 8 * stage, 1024);
    ptx::load_bytes(ptx::shared_base() + 1024 * stage, params.input + 256 * round, 1024, full + 8 * stage);
  }
}

FOVEAL_INLINE void consume(const Params& params, int thread, u32 full, u32 empty) {
  u32 folded = 0;
  for (int round = 0; round < kRounds; ++round) {
    const int stage = round % 2;
    ptx::mbarrier_wait(full + 8 * stage, round / 2 & 1);
    folded = 3 * folded + ptx::load_shared<u32>(ptx::shared_base() + 1024 * stage + 4 * thread);
    ptx::mbarrier_arrive(empty + 8 * stage);
  }
  params.write(thread, folded);
}

// Two warpgroups append their numbers to shared words in strict turns.
FOVEAL_INLINE void take_turns(const Params& params, int thread) {
  const int group = thread / 128;
  const u32 word = ptx::shared_base() + 4 * (thread % 128);
  if (group == 1) {
    ptx::store_shared(word, 0U);
    ptx::barrier_arrive(1, 256);
  }
  for (int round = 0; round < kRounds; ++round) {
    ptx::barrier_sync(1 + group, 256);
    ptx::store_shared(word, 4 * ptx::load_shared<u32>(word) + 1 + group);
    if (group == 0 || round + 1 < kRounds) ptx::barrier_arrive(2 - group, 256);
  }
  if (group == 1) params.write(thread % 128, ptx::load_shared<u32>(word));
}

// The last block goes first, so all must be resident. Word 4 is the flag, and starts at -1.
FOVEAL_INLINE void chain_blocks(const Params& params) {
  auto* flag = reinterpret_cast<int*>(params.output + 4);
  auto* values = reinterpret_cast<Floats4*>(params.output);
  const int turn = ptx::block_count() - 1 - ptx::block_index();
  while (ptx::load_acquire(flag) != turn - 1) ptx::pause();
  const float before = turn == 0 ? 0 : ptx::load_coherent(values).x;
  ptx::store(values, {10 * before + static_cast<float>(1 + ptx::block_index()), 0, 0, 0});
  ptx::add_release(flag, 1);
}

FOVEAL_KERNEL(conformance_barriers, Params, 384, 1) {
  const u32 full = ptx::shared_base() + 2048;
  const u32 empty = full + 16;
  ptx::wait_for_previous_kernel();
  for (int stage = 0; stage < 2; ++stage) {
    make_barrier(full + 8 * stage, 1);
    make_barrier(empty + 8 * stage, 256);
  }
  ptx::let_next_kernel_start();
  if (ptx::uniform(ptx::thread_index() / 128) == 0) {
    ptx::shrink_registers<40>();
    if (params.which == kPipeline) produce(params, full, empty);
  } else {
    ptx::grow_registers<232>();
    const int thread = ptx::thread_index() - 128;
    if (params.which == kPipeline) consume(params, thread, full, empty);
    if (params.which == kTakeTurns) take_turns(params, thread);
    if (params.which == kChainOfBlocks && thread == 0) chain_blocks(params);
  }
}
