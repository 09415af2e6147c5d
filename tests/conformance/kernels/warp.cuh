// Instructions that one thread or one warp executes. Each thread reads and writes its own run of words.
enum Case { kSpecial, kBits, kConvert, kExchange, kLoadMatrices, kStoreMatrices, kMma, kCopyAsync, kAtomics };

FOVEAL_INLINE void atomics(const Params& params, int thread) {
  auto* sums = reinterpret_cast<float*>(params.output);
  if (thread < 12) params.write(thread, 0U);
  ptx::sync_block();
  const auto value = static_cast<float>(thread);
  ptx::add(reinterpret_cast<Floats4*>(sums), {value, 1, 2, 3});
  ptx::add(reinterpret_cast<Floats2*>(sums + 4), {4, value});
  ptx::add(sums + 6, 5.0F);
  ptx::add(sums + 7, static_cast<float>(ptx::atomic_add(params.output + 9, 1U)));
}

FOVEAL_KERNEL(conformance_warp, Params, 128, 1) {
  const int thread = ptx::thread_index();
  const u32 shared = ptx::shared_base();
  const int first = 8 * thread;
  u32 in[8];
  for (int n = 0; n < 8; ++n) in[n] = params.read(first + n);
  const float x = ptx::as_float(in[0]);
  const float y = ptx::as_float(in[1]);
  int next = first;
  const auto put = [&](auto... values) { (params.write(next++, values), ...); };
  // Rows in an order of their own, so that a lane's address matters.
  const u32 row = shared + 16 * (thread / 32 * 32 + thread * 5 % 32);

  if (params.which == kSpecial) {
    put(ptx::exp2(x), ptx::log2(x), ptx::reciprocal(x), ptx::tanh(x), ptx::max(x, y), ptx::abs(x),
        ptx::fma(x, y, 1), ptx::multiply(x, y));
  } else if (params.which == kBits) {
    put(u32(ptx::lowest_bit(in[0])), ptx::funnel_shift(in[0], in[1], thread),
        ptx::permute_bytes(in[0], in[1], in[2]), ptx::multiply_toward_zero(x, 1.5F),
        ptx::pack_finite_bf16(x, y), ptx::pack_positive_f16(x, y), ptx::fma_down(x, y, 1));
  } else if (params.which == kConvert) {
    const u32 half = ptx::pack<f16>(x, y);
    const u32 brain = ptx::pack<bf16>(x, y);
    put(ptx::unpack<f16>(half).x, ptx::unpack<f16>(half).y, ptx::unpack<bf16>(brain).x,
        ptx::unpack<bf16>(brain).y, ptx::unpack<f16>(in[2]).x, ptx::unpack<bf16>(in[2]).y);
    put(ptx::widen_e4m3(in[3]).x, ptx::widen_e4m3(in[3]).y);
  } else if (params.which == kExchange) {
    put(ptx::shuffle(in[0], thread * 3 + 1));
    put(ptx::shuffle_xor(in[0], 5));
    put(ptx::ballot((in[0] & 1) != 0));
    put(u32{ptx::any(thread == 40)});
    put(u32(ptx::uniform(thread / 32)));
    put(u32{ptx::elect_one()});
  } else if (params.which == kLoadMatrices) {
    input_to_shared(params, 512);
    const Words4 plain = ptx::load_matrices<false>(row);
    const Words4 turned = ptx::load_matrices<true>(row);
    put(plain.x, plain.y, plain.z, plain.w, turned.x, turned.y, turned.z, turned.w);
  } else if (params.which == kStoreMatrices) {
    ptx::store_matrices<false>(row, {in[0], in[1], in[2], in[3]});
    ptx::store_matrices<true>(row + 2048, {in[4], in[5], in[6], in[7]});
    shared_to_output(params, 1024);
  } else if (params.which == kMma) {
    float d[4] = {1, 1, 1, 1};
    if (params.number(0) == 0) ptx::mma<f16>(d, in, in + 4);
    if (params.number(0) == 1) ptx::mma<bf16>(d, in, in + 4);
    if (params.number(0) == 2) {
      for (int n = 0; n < 6; ++n) in[n] |= 0x1FFF;  // bits that the instruction must ignore
      ptx::mma_tf32(d, in, in + 4);
    }
    put(d[0], d[1], d[2], d[3]);
  } else if (params.which == kCopyAsync) {
    ptx::copy_async<16>(shared + 4 * first, params.input + first, thread % 5 * 4);
    ptx::commit_copies();
    ptx::copy_async<8>(shared + 4 * first + 16, params.input + first + 4);
    ptx::copy_async<4>(shared + 4 * first + 24, params.input + first + 6);
    ptx::copy_async<4>(shared + 4 * first + 28, params.input + first + 7, 0);
    ptx::commit_copies();
    ptx::wait_copies<1>();
    for (int n = 0; n < 4; ++n) put(ptx::load_shared<u32>(shared + 4 * (first + n)));
    ptx::wait_copies<0>();
    for (int n = 4; n < 8; ++n) put(ptx::load_shared<u32>(shared + 4 * (first + n)));
  } else {
    atomics(params, thread);
  }
}
