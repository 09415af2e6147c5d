// Runs src/cuda/gpu.cpp against a driver that is written to NVIDIA's own header, so that a wrong signature,
// layout or constant in src/cuda/driver.hpp shows without a GPU. The program is its own libcuda.so.1.
#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>
#include <thread>

#include "cuda/device.hpp"
#include "cuda/driver.hpp"
#include "jit/jit.hpp"

#define REQUIRE(condition) require(condition, #condition)

namespace {

void require(bool holds, const char* what) {
  if (holds) return;
  std::printf("failed: %s\n", what);
  std::exit(1);
}

char objects[6];
auto* const kPrimary = reinterpret_cast<CUcontext>(&objects[0]);
auto* const kOther = reinterpret_cast<CUcontext>(&objects[1]);
auto* const kFunction = reinterpret_cast<CUfunction>(&objects[2]);
auto* const kStream = reinterpret_cast<CUstream>(&objects[3]);
auto* const kGreen = reinterpret_cast<CUcontext>(&objects[4]);
auto* const kGreenStream = reinterpret_cast<CUstream>(&objects[5]);

unsigned long long green_id = 7;
CUcontext current = nullptr;
CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
int shared_limit = 48 << 10;
CUtensorMapDataType map_type;
CUtensorMapSwizzle map_swizzle;
bool overlapped = false;
std::size_t cleared = 0;
CUstreamCaptureStatus capture_status = CU_STREAM_CAPTURE_STATUS_NONE;
int waits = 0;
int context_waits = 0;
alignas(4096) unsigned char mapped[4096];

template <class T, class U>
CUresult give(T* out, U value) {
  *out = value;
  return CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return give(version, 13000); }
CUresult cuGetErrorName(CUresult, const char** name) { return give(name, "MOCK_ERROR"); }
CUresult cuGetErrorString(CUresult, const char** text) { return give(text, "refused"); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return give(device, ordinal); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return give(context, kPrimary); }
CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, current); }
CUresult cuCtxSetCurrent(CUcontext context) { return give(&current, context); }
CUresult cuCtxGetDevice(CUdevice* device) { return give(device, current == kOther ? 1 : 0); }
CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  return give(id, context == kGreen ? green_id : 1);
}
CUresult cuCtxSynchronize() {
  REQUIRE(current == kPrimary);
  return give(&context_waits, context_waits + 1);
}
CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return give(context, stream == kGreenStream ? kGreen : kPrimary);
}
CUresult cuCtxGetDevResource(CUcontext context, CUdevResource* resource, CUdevResourceType type) {
  static_assert(sizeof(foveal::cuda::driver::Resource) >= sizeof(CUdevResource));
  REQUIRE(type == CU_DEV_RESOURCE_TYPE_SM);
  *resource = {};
  return give(&resource->sm.smCount, context == kGreen ? 16 : 80);
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  return give(function, kFunction);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return give(value, 12);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return give(value, 1);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return give(value, 48);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return give(value, 101376);
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
      return give(value, 1 << 24);
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  REQUIRE(stream == kStream);
  return give(status, capture_status);
}

CUresult cuStreamSynchronize(CUstream stream) {
  REQUIRE(stream == kStream && capture_status == CU_STREAM_CAPTURE_STATUS_NONE);
  return give(&waits, waits + 1);
}

CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned flags) {
  REQUIRE(current == kPrimary && capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED && bytes <= sizeof(mapped));
  REQUIRE(flags == (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
  std::memset(mapped, 1, sizeof(mapped));
  return give(memory, mapped);
}

CUresult cuModuleLoadData(CUmodule*, const void* image) {
  REQUIRE(current == kPrimary && capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED);
  return std::strcmp(static_cast<const char*>(image), "image") == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
  return give(value, 1024);
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute attribute, int value) {
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  return give(&shared_limit, value);
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream stream) {
  REQUIRE(address == reinterpret_cast<CUdeviceptr>(objects) && value == 0 && stream == kStream);
  return give(&cleared, bytes);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** extra) {
  REQUIRE(config->gridDimX == 70000 && config->gridDimY == 1 && config->gridDimZ == 1);
  REQUIRE(config->blockDimX == 384 && config->blockDimY == 1 && config->blockDimZ == 1);
  REQUIRE(config->hStream == kStream && function == kFunction && !extra);
  REQUIRE(*static_cast<int*>(parameters[0]) == 42);
  overlapped = config->numAttrs == 1 &&
               config->attrs[0].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
               config->attrs[0].value.programmaticStreamSerializationAllowed == 1;
  return static_cast<int>(config->sharedMemBytes) <= shared_limit ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                                const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
  REQUIRE(reinterpret_cast<std::uintptr_t>(map) % alignof(CUtensorMap) == 0 && rank == 4 && data == objects);
  REQUIRE(extents[0] == 64 && extents[3] == 2 && strides[0] == 384 && strides[2] == 38400);
  REQUIRE(box[0] == 64 && box[1] == 128 && box[2] == 1 && box[3] == 1 && steps[0] == 1 && steps[3] == 1);
  REQUIRE(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  REQUIRE(promotion == CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
  std::memset(map, 1, sizeof(*map));
  map_type = type;
  return give(&map_swizzle, swizzle);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace foveal::jit {
const Compiler& compiler() {
  static const Compiler later_than_the_driver{.major = 14};
  return later_than_the_driver;
}
std::string cubin(const std::string&, const std::string&, int) { return {}; }
bool must_compile(const std::string&, const std::string&, int) { return false; }
void compile_ahead(const std::vector<std::pair<std::string, std::string>>&, int, std::size_t) {}
void store(const std::string&, const std::string&, int) {}
}  // namespace foveal::jit

namespace {

using namespace foveal;

void check_contexts(cuda::Device& gpu) {
  for (CUcontext before : {CUcontext{}, kOther, kPrimary}) {
    current = before;
    void* previous = gpu.enter();
    REQUIRE(current == kPrimary);
    gpu.leave(previous);
    REQUIRE(current == (before ? before : kPrimary));
  }
}

void check_other_contexts(cuda::Device& gpu) {
  for (CUcontext context : {CUcontext{}, kOther, kPrimary}) {
    current = context;
    REQUIRE(&cuda::gpu(0, nullptr) == &gpu && &cuda::gpu(0, kStream) == &gpu && current == context);
  }
  cuda::Device& green = cuda::gpu(0, kGreenStream);
  REQUIRE(green.facts.multiprocessors == 16 && green.facts.capability == 121 && current == kPrimary);
  for (CUcontext before : {CUcontext{}, kGreen, kPrimary}) {
    current = before;
    void* previous = green.enter();
    REQUIRE(current == kGreen);
    green.leave(previous);
    REQUIRE(current == (before ? before : kPrimary));
  }
  current = kGreen;
  REQUIRE(&cuda::gpu(0, nullptr) == &green && &cuda::gpu(0, kStream) == &gpu);
  REQUIRE(green.new_fault_record() == gpu.new_fault_record());
  ++green_id;  // it was destroyed, with its kernels, and another has its handle
  REQUIRE(&cuda::gpu(0, nullptr) != &green);
  current = kPrimary;
}

void check_default_streams(cuda::Device& gpu) {
  const auto waits_on_another_thread = [&](void* stream) {
    context_waits = 0;
    std::thread([&] { gpu.order_with_caller(stream); }).join();
    return context_waits > 0;
  };
  cuda::Device& green = cuda::gpu(0, kGreenStream);
  green.order_with_caller(kGreenStream);
  REQUIRE(!waits_on_another_thread(nullptr));
  green.order_with_caller(nullptr);
  gpu.order_with_caller(nullptr);
  REQUIRE(context_waits == 0 && !waits_on_another_thread(kStream) && waits_on_another_thread(nullptr));
}

void check_maps(cuda::Device& gpu) {
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));
  const auto encodes = [&](Scalar type, int swizzle, CUtensorMapDataType as_type,
                           CUtensorMapSwizzle as_swizzle) {
    const TensorMap map =
        gpu.encode({0, objects, type, {64, 100, 3, 2}, {384, 128, 38400}, 64, 128, swizzle});
    return map.opaque[15] == 0x0101010101010101 && map_type == as_type && map_swizzle == as_swizzle;
  };
  REQUIRE(encodes(Scalar::kF16, 128, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, CU_TENSOR_MAP_SWIZZLE_128B));
  REQUIRE(encodes(Scalar::kBF16, 64, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, CU_TENSOR_MAP_SWIZZLE_64B));
  REQUIRE(encodes(Scalar::kF32, 32, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, CU_TENSOR_MAP_SWIZZLE_32B));
  REQUIRE(encodes(Scalar::kF64, 0, CU_TENSOR_MAP_DATA_TYPE_FLOAT64, CU_TENSOR_MAP_SWIZZLE_NONE));
  REQUIRE(encodes(Scalar::kBool, 0, CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_SWIZZLE_NONE));
  REQUIRE(encodes(Scalar::kI32, 0, CU_TENSOR_MAP_DATA_TYPE_INT32, CU_TENSOR_MAP_SWIZZLE_NONE));
  REQUIRE(encodes(Scalar::kI64, 0, CU_TENSOR_MAP_DATA_TYPE_INT64, CU_TENSOR_MAP_SWIZZLE_NONE));
}

void check_reports(cuda::Device& gpu) {
  const FaultRecord* record = gpu.new_fault_record();
  REQUIRE(static_cast<const void*>(record) == mapped &&
          (record->taken | record->claimed | record->written) == 0);
  for (const auto status : {CU_STREAM_CAPTURE_STATUS_NONE, CU_STREAM_CAPTURE_STATUS_ACTIVE}) {
    capture_status = status;
    gpu.wait(kStream);
    REQUIRE(waits == 1 && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
  }
}

void check_launches(cuda::Device& gpu) {
  void* kernel = gpu.load("image", "probe");
  REQUIRE(capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && shared_limit == 101376 - 1024);
  gpu.clear(objects, 5ULL << 30, kStream);
  REQUIRE(cleared == 5ULL << 30);

  plan::Launch launch{"key", [] { return plan::KernelSource{"probe", ""}; }, 70000, 384, 100000};
  launch.set_parameters(42);
  for (const bool overlaps : {true, false}) {
    launch.overlaps_previous = overlaps;
    gpu.launch(kernel, launch, kStream);
    REQUIRE(overlapped == overlaps);
  }
  launch.shared_bytes = 200000;
  try {
    gpu.launch(kernel, launch, kStream);
  } catch (const std::runtime_error& error) {
    std::puts(error.what());
  }
  try {
    gpu.load("of a later format", "probe");
  } catch (const std::runtime_error& error) {
    std::puts(error.what());
  }
}

}  // namespace

int main() {
  cuda::Device& gpu = cuda::gpu(0);
  REQUIRE(gpu.facts.capability == 121 && gpu.facts.multiprocessors == 48 && gpu.facts.l2_bytes == 1 << 24);
  check_contexts(gpu);
  check_other_contexts(gpu);
  check_default_streams(gpu);
  check_maps(gpu);
  check_reports(gpu);
  check_launches(gpu);
}
