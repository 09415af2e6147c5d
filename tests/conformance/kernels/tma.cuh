// Arguments: the bytes moved, their offset in shared memory, and a box's corner.
enum Case { kLoadBox, kStoreBox, kLoadBytes, kStoreBytes };

FOVEAL_KERNEL(conformance_tma, Params, 128, 1) {
  const int bytes = params.number(0);
  const u32 tile = ptx::shared_base() + params.number(1);
  const int words = (params.number(1) + bytes) / 4;
  const ptx::Coordinates corner{params.number(2), params.number(3), params.number(4), params.number(5)};
  const u32 barrier = ptx::shared_base() + 32768;
  const bool leader = ptx::thread_index() == 0;
  if (params.which == kLoadBox || params.which == kLoadBytes) {
    make_barrier(barrier, 1);
    if (leader) ptx::mbarrier_arrive_expecting(barrier, bytes);
    if (leader && params.which == kLoadBox) {
      ptx::prefetch_map(params.map);
      ptx::prefetch_box(params.map, corner);
      ptx::load_box(tile, params.map, corner, barrier, ptx::Eviction::kFirst);
    } else if (leader) {  // two transfers complete one phase
      ptx::load_bytes(tile, params.input, 16, barrier);
      ptx::load_bytes(tile + 16, params.input + 4, bytes - 16, barrier);
    }
    ptx::mbarrier_wait(barrier, 0);
    return shared_to_output(params, words);
  }
  input_to_shared(params, words);
  if (!leader) return;
  if (params.which == kStoreBox) {
    ptx::store_box(params.map, corner, tile, ptx::Eviction::kLast);
  } else {
    ptx::store_bytes(params.output, tile, bytes);
  }
  ptx::commit_stores();
  ptx::wait_stores_read<0>();
  ptx::store_shared(tile, 0U);  // too late to reach the output
}
