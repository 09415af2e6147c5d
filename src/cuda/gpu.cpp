// A real GPU, through the driver.
#include <atomic>
#include <map>
#include <new>
#include <thread>
#include <tuple>

#include "cuda/device.hpp"
#include "cuda/driver.hpp"
#include "foveal/errors.hpp"
#include "jit/jit.hpp"

namespace foveal::cuda {
namespace {

using namespace driver;

constexpr int kMaxDevices = 256;

// The copy engine needs only the size of an integer.
MapType map_type(Scalar type) {
  constexpr MapType kFloats[] = {kMapF16, kMapBF16, kMapF32, kMapF64};
  if (type <= Scalar::kF64) return kFloats[static_cast<int>(type)];
  const int bytes = size_of(type);
  return bytes == 8 ? kMapI64 : bytes == 4 ? kMapI32 : bytes == 2 ? kMapU16 : kMapU8;
}

MapSwizzle map_swizzle(int bytes) {
  return bytes == 128 ? kSwizzle128 : bytes == 64 ? kSwizzle64 : bytes == 32 ? kSwizzle32 : kSwizzleNone;
}

u64 span_bytes(const plan::MapRequest& request) {
  u64 bytes = request.extent[0] * size_of(request.type);
  for (int axis = 1; axis < 4; ++axis) bytes += (request.extent[axis] - 1) * request.stride_bytes[axis - 1];
  return bytes;
}

std::string describe(const plan::MapRequest& request) {
  std::string text = "extents";
  for (const u64 extent : request.extent) text += " " + std::to_string(extent);
  text += ", byte strides";
  for (const u64 stride : request.stride_bytes) text += " " + std::to_string(stride);
  return text + ", a box of " + std::to_string(request.box_rows) + " x " +
         std::to_string(request.box_columns) + ", swizzle " + std::to_string(request.swizzle_bytes) +
         " and address " + std::to_string(reinterpret_cast<std::uintptr_t>(request.data));
}

// A first call can come while a stream is being captured, when the driver forbids some of its own calls.
class RelaxedCapture {
 public:
  RelaxedCapture() { check(table().cuThreadExchangeStreamCaptureMode(&mode_), "relax the capture mode"); }
  ~RelaxedCapture() { table().cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  int mode_ = kCaptureRelaxed;
};

// One context of one GPU. Kernels are loaded into each apart.
class Gpu final : public Device {
 public:
  explicit Gpu(int ordinal) : api_(table()) {
    check(api_.cuDeviceGet(&device_, ordinal), "find the GPU");
    facts.capability = 10 * attribute(kCapabilityMajor) + attribute(kCapabilityMinor);
    facts.multiprocessors = attribute(kMultiprocessors);
    facts.shared_bytes = attribute(kSharedBytesOptIn);
    facts.l2_bytes = attribute(kL2Bytes);
  }

  Gpu(Gpu& primary, Handle context, int multiprocessors)
      : api_(primary.api_), device_(primary.device_), primary_(&primary), context_(context) {
    facts = primary.facts;
    facts.multiprocessors = multiprocessors;
  }

  // A default stream belongs to the current context. If there is none, or it is another GPU's, the primary
  // context serves.
  Gpu& in_context_of(Handle stream) {
    Handle owner = nullptr;
    const Result result = stream ? api_.cuStreamGetCtx(stream, &owner) : api_.cuCtxGetCurrent(&owner);
    return result != 0 || !owner || owner == context() ? *this : in_other_context(owner);
  }

  bool must_compile(const plan::KernelSource& source) override {
    return jit::must_compile(source.name, source.text, facts.capability);
  }

  void compile_ahead(std::span<const plan::KernelSource> sources, std::size_t threads) override {
    std::vector<std::pair<std::string, std::string>> kernels;
    for (const plan::KernelSource& source : sources) kernels.emplace_back(source.name, source.text);
    jit::compile_ahead(kernels, facts.capability, threads);
  }

  std::string compile(const plan::KernelSource& source) override {
    return jit::cubin(source.name, source.text, facts.capability);
  }

  void store(const plan::KernelSource& source) override {
    jit::store(source.name, source.text, facts.capability);
  }

  // Autograd's threads start with no context. As with the CUDA runtime, they keep the primary one.
  void* enter() override {
    Handle own = context();
    Handle current = nullptr;
    check(api_.cuCtxGetCurrent(&current), "find the current context");
    if (current == own) return nullptr;
    check(api_.cuCtxSetCurrent(own), "switch to the tensors' GPU");
    return current ? current : primary_->context();
  }

  void leave(void* previous) noexcept override {
    if (previous) api_.cuCtxSetCurrent(previous);
  }

  void* load(const std::string& image, const std::string& name) override {
    const RelaxedCapture relaxed;
    Handle module = nullptr;
    if (const Result result = api_.cuModuleLoadData(&module, image.data())) {
      const int needed = jit::compiler().major;
      if (api_.version / 1000 >= needed) fail(result, "load " + name);
      throw std::runtime_error(
          "NVRTC " + std::to_string(needed) + " is too new for this driver, which runs CUDA " +
          std::to_string(api_.version / 1000) +
          ". Update the driver, or set FOVEAL_NVRTC to an NVRTC library of that version.");
    }
    Handle function = nullptr;
    check(api_.cuModuleGetFunction(&function, module, name.c_str()), "find a kernel's entry point");
    int fixed = 0;
    check(api_.cuFuncGetAttribute(&fixed, kStaticSharedBytes, function), "inspect a kernel");
    check(api_.cuFuncSetAttribute(function, kMaxDynamicSharedBytes, facts.shared_bytes - fixed),
          "raise a kernel's limit on shared memory");
    return function;
  }

  TensorMap encode(const plan::MapRequest& request) override {
    alignas(128) TensorMap map{};
    const std::uint32_t box[4] = {request.box_columns, request.box_rows, 1, 1};
    const std::uint32_t steps[4] = {1, 1, 1, 1};
    if (const Result result = api_.cuTensorMapEncodeTiled(
            &map, map_type(request.type), 4, request.data, request.extent, request.stride_bytes, box, steps,
            kInterleaveNone, map_swizzle(request.swizzle_bytes), kPromote128Bytes, kFillZeros)) {
      fail(result, "encode a tensor map with " + describe(request));
    }
    // Drivers up to CUDA 13.1 can set this bit for a tensor too small for it. CUTLASS clears it likewise.
    if (api_.version <= 13010 && span_bytes(request) < (128 << 10)) map.opaque[1] &= ~(1ULL << 21);
    return map;
  }

  void clear(void* data, std::size_t bytes, void* stream) override {
    check(api_.cuMemsetD8Async(reinterpret_cast<std::uintptr_t>(data), 0, bytes, stream), "clear memory");
  }

  void launch(void* kernel, const plan::Launch& launch, void* stream) override {
    LaunchAttribute overlap{kProgrammaticStreamSerialization, {1}};
    const bool overlaps = launch.overlaps_previous && facts.capability >= 90;
    const LaunchConfig config{{static_cast<unsigned>(launch.blocks), 1, 1},
                              {static_cast<unsigned>(launch.threads), 1, 1},
                              static_cast<unsigned>(launch.shared_bytes),
                              stream,
                              overlaps ? &overlap : nullptr,
                              overlaps ? 1U : 0U};
    void* parameters[] = {const_cast<std::byte*>(launch.parameters.data())};
    if (const Result result = api_.cuLaunchKernelEx(&config, kernel, parameters, nullptr)) {
      fail(result, "launch " + launch.source().name + " with " + std::to_string(launch.blocks) +
                       " blocks of " + std::to_string(launch.threads) + " threads and " +
                       std::to_string(launch.shared_bytes) + " bytes of shared memory" +
                       (api_.version < 12010 && launch.parameters.size() > 4096
                            ? "; update the driver, since this kernel needs version 530 or later"
                            : ""));
    }
  }

  void wait(void* stream) override {
    int status = kNotCapturing;
    check(api_.cuStreamIsCapturing(stream, &status), "tell whether a stream is being captured");
    if (status != kNotCapturing) return;
    const RelaxedCapture relaxed;  // another thread may be capturing
    check(api_.cuStreamSynchronize(stream), "finish a call's work");
  }

  // Each context has a default stream of its own, and torch takes them all for one. So when a thread works in
  // a green context, nothing orders its work with that of autograd's thread, which stays in the primary one.
  void order_with_caller(void* stream) override {
    if (stream) return;
    const std::thread::id self = std::this_thread::get_id();
    if (primary_ != this) return primary_->green_thread_.store(self);
    const std::thread::id green = green_thread_;
    if (green != std::thread::id{} && green != self)
      check(api_.cuCtxSynchronize(), "wait for the work of green contexts");
  }

  // With unified addressing, which every 64-bit system has, kernels use the host's own pointer. All of a
  // GPU's contexts share the primary one's record, since their own memory would go when they are destroyed.
  FaultRecord* new_fault_record() override {
    if (primary_->record_) return primary_->record_;
    const Entered entered(*primary_);
    const RelaxedCapture relaxed;
    void* page = nullptr;
    check(api_.cuMemHostAlloc(&page, 4096, kHostPortable | kHostMapped),
          "map host memory for kernels' reports");
    std::size_t room = 4096;
    return primary_->record_ =
               new (std::align(alignof(FaultRecord), sizeof(FaultRecord), page, room)) FaultRecord;
  }

 private:
  Handle context() {
    Handle context = context_;
    if (!context) {
      check(api_.cuDevicePrimaryCtxRetain(&context, device_), "open the GPU");
      context_ = context;
    }
    return context;
  }

  // A destroyed context's handle may come again, so the key holds more.
  Gpu& in_other_context(Handle context) {
    unsigned long long id = 0;
    check(api_.cuCtxGetId(context, &id), "identify the stream's context");
    Resource granted{};
    const bool is_known = api_.cuCtxGetDevResource &&
                          api_.cuCtxGetDevResource(context, &granted, kResourceMultiprocessors) == 0;
    const int multiprocessors = is_known ? static_cast<int>(granted.multiprocessors) : facts.multiprocessors;

    const std::lock_guard lock(others_mutex_);
    Gpu*& found = others_[{context, id, multiprocessors}];
    if (found) return *found;
    auto fresh = std::make_unique<Gpu>(*this, context, multiprocessors);
    int device = 0;
    {
      const Entered entered(*fresh);
      check(api_.cuCtxGetDevice(&device), "find a context's GPU");
    }
    found = device == device_ ? fresh.release() : this;
    return *found;
  }

  int attribute(DeviceAttribute which) const {
    int value = 0;
    check(api_.cuDeviceGetAttribute(&value, which, device_), "describe the GPU");
    return value;
  }

  const Table& api_;
  int device_ = 0;
  Gpu* const primary_ = this;
  std::atomic<Handle> context_{nullptr};  // the primary one is made at first need: planning has none
  FaultRecord* record_ = nullptr;
  std::atomic<std::thread::id> green_thread_;  // the last to use another context's default stream
  std::mutex others_mutex_;
  std::map<std::tuple<Handle, unsigned long long, int>, Gpu*> others_;
};

Gpu& primary_gpu(int ordinal) {
  static std::atomic<Gpu*> gpus[kMaxDevices];
  if (ordinal < 0 || ordinal >= kMaxDevices)
    throw InvalidValue("There is no GPU " + std::to_string(ordinal) + ".");
  Gpu* known = gpus[ordinal];
  if (known) return *known;
  Gpu* fresh = new Gpu(ordinal);
  if (gpus[ordinal].compare_exchange_strong(known, fresh)) return *fresh;
  delete fresh;
  return *known;
}

}  // namespace

Device& gpu(int ordinal) { return primary_gpu(ordinal); }
Device& gpu(int ordinal, void* stream) { return primary_gpu(ordinal).in_context_of(stream); }

int driver_version() { return table().version; }

}  // namespace foveal::cuda
