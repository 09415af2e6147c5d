// The part of DLPack's binary interface (version 1) that the extension uses.
#pragma once

#include <cstdint>

namespace foveal::python::dlpack {

constexpr std::uint32_t kMajorVersion = 1;
constexpr std::int32_t kCpu = 1, kCuda = 2;
constexpr std::uint8_t kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6, kFloat8E4M3 = 10;

struct Tensor {
  void* data;
  std::int32_t device_type, device_id;
  std::int32_t ndim;
  std::uint8_t code, bits;
  std::uint16_t lanes;
  std::int64_t* shape;
  std::int64_t* strides;
  std::uint64_t byte_offset;
};

struct ExchangeTable {
  std::uint32_t major, minor;
  const ExchangeTable* older;
  void* allocate;
  void* export_managed;
  void* import_managed;
  int (*view)(void* object, Tensor* out);  // 0, or -1 and a Python error
  void* current_stream;
};

}  // namespace foveal::python::dlpack
