// The example's memory and stream, on the CPU or a GPU: what your engine already has.
#pragma once

#include <cstdint>
#include <cstring>
#include <list>
#include <memory>
#include <stdexcept>
#include <vector>

#include "foveal/attention.hpp"

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

class Device {
 public:
  explicit Device(bool gpu) {
    if (gpu) open_gpu();
  }
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  // A dense tensor that holds a copy of `values`, and lasts as long as the device.
  template <class T>
  foveal::Tensor tensor(foveal::DType dtype, const std::vector<std::int64_t>& shape,
                        const std::vector<T>& values) {
    void* data = allocate(values.size() * sizeof(T));
    copy(data, values.data(), values.size() * sizeof(T));
    std::vector<std::int64_t> strides(shape.size(), 1);
    for (std::size_t axis = shape.size(); axis > 1; --axis)
      strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
    return {data, dtype, sizes_.emplace_back(shape), sizes_.emplace_back(strides)};
  }

  // Waits for the stream.
  template <class T>
  std::vector<T> read(const foveal::Tensor& tensor) {
    std::vector<T> values(tensor.shape[0] * tensor.strides[0]);
    copy(values.data(), tensor.data, values.size() * sizeof(T));
    return values;
  }

  foveal::Context context;  // by default the CPU, with the heap and a thread for each core

 private:
  void* allocate(std::size_t bytes) {
    if (context.allocate) return context.allocate(bytes);
    return memory_.emplace_back(::operator new(bytes), [](void* data) { ::operator delete(data); }).get();
  }

#ifdef WITH_CUDA
  static void check(cudaError_t result) {
    if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
  }

  void open_gpu() {
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    context.device = 0;
    context.stream = stream;
    // An engine would use its pool here, or one buffer of `explain(...).workspace_bytes`.
    context.allocate = [this](std::size_t bytes) {
      void* data = nullptr;
      check(cudaMalloc(&data, bytes));
      return memory_.emplace_back(data, cudaFree).get();
    };
  }
#else
  static void open_gpu() { throw std::runtime_error("This program was built with no CUDA toolkit."); }
#endif

  void copy(void* to, const void* from, std::size_t bytes) const {
#ifdef WITH_CUDA
    if (context.device != foveal::Context::kCpu) {
      check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(context.stream)));
      return check(cudaStreamSynchronize(static_cast<cudaStream_t>(context.stream)));
    }
#endif
    std::memcpy(to, from, bytes);
  }

  std::list<std::vector<std::int64_t>> sizes_;
  std::vector<std::shared_ptr<void>> memory_;
};
