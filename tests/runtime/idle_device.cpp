// A device that runs nothing and has no kernel in its cache. It lists those that it is told to compile ahead.
#include <string>

#include "cuda/device.hpp"

namespace {

using namespace foveal;

class IdleDevice final : public cuda::Device {
 public:
  bool must_compile(const plan::KernelSource& /*source*/) override { return true; }
  void compile_ahead(std::span<const plan::KernelSource> sources, std::size_t /*threads*/) override {
    for (const plan::KernelSource& source : sources) ahead += source.text + '\f';
  }
  std::string compile(const plan::KernelSource& /*source*/) override { return {}; }
  void* load(const std::string& /*image*/, const std::string& /*name*/) override { return this; }
  TensorMap encode(const plan::MapRequest& /*request*/) override { return {}; }
  void clear(void* /*data*/, std::size_t /*bytes*/, void* /*stream*/) override {}
  void launch(void* /*kernel*/, const plan::Launch& /*launch*/, void* /*stream*/) override {}

  std::string ahead;
};

}  // namespace

extern "C" IdleDevice* new_device() { return new IdleDevice; }
extern "C" const char* compiled_ahead(const IdleDevice* device) { return device->ahead.c_str(); }
