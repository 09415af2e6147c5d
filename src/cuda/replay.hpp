// A call's launches, kept for later calls that differ only in where their tensors lie. Those skip the checks
// and the planner, which would otherwise take longer than a small call's kernels.
#pragma once

#include <array>
#include <span>

#include "cuda/device.hpp"

namespace foveal::cuda {

// For one thread at a time.
class Replay {
 public:
  static constexpr std::size_t kMostTensors = 31;
  // A plan may depend on its addresses modulo this, so a tensor may move only by a multiple of it.
  static constexpr std::uintptr_t kAlignment = 256;

  // `call(step)` makes one call of the C++ API, with no TileMapStore, and with tensor n moved on by
  // (n + 1) * step bytes. It is planned and not run. The words of the plan that move are the addresses.
  Replay(std::span<const std::uintptr_t> tensors, const std::function<void(std::uintptr_t step)>& call);
  Replay(const Replay&) = delete;
  Replay& operator=(const Replay&) = delete;

  std::size_t workspace_bytes() const { return planned_.plan.workspace.bytes(); }
  void run(std::span<const std::uintptr_t> tensors, void* workspace, void* stream);

 private:
  struct Site {
    std::byte* word;
    std::size_t tensor;
  };

  void find_sites(void* ours, const void* moved, std::size_t bytes);

  Planned planned_;
  Device* device_ = nullptr;
  std::vector<void*> kernels_;
  std::vector<Site> sites_;
  std::array<std::uintptr_t, kMostTensors + 1> addresses_{};  // as the plan has them; the workspace is last
  bool maps_are_current_ = false;
};

// Changes whenever the same call might get another plan, or go to another device.
std::size_t planning_conditions();

}  // namespace foveal::cuda
