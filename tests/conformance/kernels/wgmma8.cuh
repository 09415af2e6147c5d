// D = A * B over a depth of 128 bytes. The input is an image of shared memory, and then A as floats, in the
// order of its registers. Arguments: the image's words, and four descriptors each of A and B.
enum Case { kInt8, kFloat8, kRegisters };

template <class Sum, int N, class Step>
FOVEAL_INLINE void product(const Params& params, Step step) {
  const int thread = ptx::thread_index();
  const u64 base = ptx::shared_base() >> 4;
  Sum d[N / 2];
  u32 a[16];
  FOVEAL_UNROLL
  for (int n = 0; n < N / 2; ++n) d[n] = 1000;  // the first step must not add to it
  FOVEAL_UNROLL
  for (int n = 0; n < 16; ++n) {
    const auto value = [&](int k) {
      return ptx::as_float(params.read(params.number(0) + thread * 64 + 4 * n + k));
    };
    a[n] = ptx::pack_e4m3({value(0), value(1), value(2), value(3)});
    ptx::pin(a[n]);
  }
  FOVEAL_UNROLL
  for (int n = 0; n < N / 2; ++n) ptx::pin(d[n]);
  ptx::wgmma_fence();
  FOVEAL_UNROLL
  for (int n = 0; n < 4; ++n)
    step(d, a + 4 * n, params.argument[1 + n] + base, params.argument[5 + n] + base, n > 0);
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  FOVEAL_UNROLL
  for (int n = 0; n < N / 2; ++n) ptx::pin(d[n]);
  FOVEAL_UNROLL
  for (int n = 0; n < N / 2; ++n) params.write(thread * (N / 2) + n, d[n]);
}

template <int N>
FOVEAL_INLINE void from_registers(const Params& params) {
  product<float, N>(params, [](float* d, const u32* registers, u64 /*a*/, u64 b, bool adds) FOVEAL_LAMBDA {
    ptx::Wgmma8<N>::e4m3_from_registers(d, registers, b, adds);
  });
}

FOVEAL_KERNEL(conformance_wgmma8, Params, 128, 1) {
  input_to_shared(params, params.number(0));
  if (params.which == kInt8) {
    product<u32, 128>(params, [](u32* d, const u32* /*registers*/, u64 a, u64 b, bool adds)
                                  FOVEAL_LAMBDA { ptx::wgmma_int8(d, a, b, adds); });
  }
  if (params.which == kFloat8) {
    product<float, 128>(params, [](float* d, const u32* /*registers*/, u64 a, u64 b, bool adds)
                                    FOVEAL_LAMBDA { ptx::Wgmma8<128>::e4m3_from_shared(d, a, b, adds); });
  }
  if (params.which == kRegisters) from_registers<136>(params);
}
