// The part of the CUDA driver's interface that foveal uses, declared here so that it builds with no toolkit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "jit/system.hpp"

namespace foveal::cuda::driver {

using Result = int;
using Handle = void*;  // a context, module, function or stream

enum DeviceAttribute : int {
  kMultiprocessors = 16,
  kL2Bytes = 38,
  kCapabilityMajor = 75,
  kCapabilityMinor = 76,
  kSharedBytesOptIn = 97,
};
enum FunctionAttribute : int { kStaticSharedBytes = 1, kMaxDynamicSharedBytes = 8 };
enum CaptureMode : int { kCaptureRelaxed = 2 };
enum MapType : int {
  kMapU8 = 0,
  kMapU16 = 1,
  kMapI32 = 3,
  kMapI64 = 5,
  kMapF16 = 6,
  kMapF32,
  kMapF64,
  kMapBF16
};
enum MapSwizzle : int { kSwizzleNone, kSwizzle32, kSwizzle64, kSwizzle128 };
constexpr int kNotCapturing = 0;
constexpr unsigned kHostPortable = 1, kHostMapped = 2;
constexpr int kInterleaveNone = 0;
constexpr int kPromote128Bytes = 2;
constexpr int kFillZeros = 0;
constexpr int kProgrammaticStreamSerialization = 6;

constexpr int kResourceMultiprocessors = 1;

struct Resource {
  int type;
  unsigned char internal[92];
  unsigned multiprocessors;
  unsigned char rest[160];  // later drivers have added members
};

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct Table {
  static constexpr auto kRemedy = "update the NVIDIA driver to version 530 or later";
  jit::Library library;

  FOVEAL_IMPORT(Result, cuInit, unsigned flags);
  FOVEAL_IMPORT(Result, cuDriverGetVersion, int* version);
  FOVEAL_IMPORT(Result, cuGetErrorName, Result, const char** name);
  FOVEAL_IMPORT(Result, cuGetErrorString, Result, const char** text);
  FOVEAL_IMPORT(Result, cuDeviceGet, int* device, int ordinal);
  FOVEAL_IMPORT(Result, cuDeviceGetAttribute, int* value, DeviceAttribute, int device);
  FOVEAL_IMPORT(Result, cuDevicePrimaryCtxRetain, Handle* context, int device);
  FOVEAL_IMPORT(Result, cuCtxGetCurrent, Handle* context);
  FOVEAL_IMPORT(Result, cuCtxSetCurrent, Handle context);
  FOVEAL_IMPORT(Result, cuCtxGetDevice, int* device);
  FOVEAL_IMPORT(Result, cuCtxGetId, Handle context, unsigned long long* id);
  FOVEAL_IMPORT(Result, cuCtxSynchronize, void);
  FOVEAL_IMPORT(Result, cuStreamGetCtx, Handle stream, Handle* context);
  FOVEAL_IMPORT(Result, cuThreadExchangeStreamCaptureMode, int* mode);
  FOVEAL_IMPORT(Result, cuStreamIsCapturing, Handle stream, int* status);
  FOVEAL_IMPORT(Result, cuStreamSynchronize, Handle stream);
  FOVEAL_IMPORT(Result, cuMemHostAlloc, void** memory, std::size_t bytes, unsigned flags);
  FOVEAL_IMPORT(Result, cuModuleLoadData, Handle* module, const void* image);
  FOVEAL_IMPORT(Result, cuModuleGetFunction, Handle* function, Handle module, const char* name);
  FOVEAL_IMPORT(Result, cuFuncGetAttribute, int* value, FunctionAttribute, Handle function);
  FOVEAL_IMPORT(Result, cuFuncSetAttribute, Handle function, FunctionAttribute, int value);
  FOVEAL_IMPORT(Result, cuMemsetD8Async, unsigned long long address, unsigned char value, std::size_t bytes,
                Handle stream);
  FOVEAL_IMPORT(Result, cuLaunchKernelEx, const LaunchConfig*, Handle function, void** parameters,
                void** extra);
  FOVEAL_IMPORT(Result, cuTensorMapEncodeTiled, void* map, MapType, std::uint32_t rank, void* data,
                const unsigned long long* extents, const unsigned long long* strides,
                const std::uint32_t* box, const std::uint32_t* element_strides, int interleave, MapSwizzle,
                int l2_promotion, int fill);
  // Null in old drivers.
  Result (*cuCtxGetDevResource)(Handle context, Resource*, int type) =
      reinterpret_cast<decltype(cuCtxGetDevResource)>(library.find("cuCtxGetDevResource"));
  int version = 0;
};

// Opens and initialises the driver at first use.
const Table& table();

[[noreturn]] void fail(Result result, const std::string& action);

inline void check(Result result, const char* action) {
  if (result != 0) fail(result, action);
}

}  // namespace foveal::cuda::driver
