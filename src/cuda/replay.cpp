#include "cuda/replay.hpp"

#include <algorithm>
#include <cstdlib>
#include <string_view>

namespace foveal::cuda {
namespace {

std::uintptr_t word_at(const void* place) {
  std::uintptr_t word = 0;
  std::memcpy(&word, place, sizeof(word));
  return word;
}

void plan_moved(Planned& planned, std::uintptr_t step, const std::function<void(std::uintptr_t)>& call) {
  const std::uintptr_t workspace = Replay::kAlignment + (Replay::kMostTensors + 1) * step;
  planned.workspace = reinterpret_cast<void*>(workspace);  // NOLINT(performance-no-int-to-ptr)
  struct Stop {
    ~Stop() { plan_into(nullptr); }
  } const stop;
  plan_into(&planned);
  call(step);
}

}  // namespace

Replay::Replay(std::span<const std::uintptr_t> tensors, const std::function<void(std::uintptr_t)>& call) {
  Planned moved;
  plan_moved(planned_, 0, call);
  plan_moved(moved, kAlignment, call);
  std::ranges::copy(tensors, addresses_.begin());
  addresses_.back() = reinterpret_cast<std::uintptr_t>(planned_.workspace);

  plan::Plan& plan = planned_.plan;
  sites_.reserve(64);
  for (std::size_t n = 0; n < plan.launches.size(); ++n) {
    plan::Launch& launch = plan.launches[n];
    const plan::Launch& other = moved.plan.launches.at(n);
    find_sites(launch.parameters.data(), other.parameters.data(), launch.parameters.size());
    for (std::size_t map = 0; map < launch.maps.size(); ++map) {
      find_sites(&launch.maps[map].data, &other.maps.at(map).data, sizeof(void*));
    }
  }
  for (std::size_t n = 0; n < plan.clears.size(); ++n) {
    find_sites(&plan.clears[n].data, &moved.plan.clears.at(n).data, sizeof(void*));
  }
  device_ = &device_for(planned_.call);
  if (is_emulated()) {  // only Device::expect reads these
    find_sites(&plan.workspace, &moved.plan.workspace, sizeof(plan.workspace));
    find_sites(&planned_.call.problem, &moved.call.problem, sizeof(Problem));
    find_sites(&planned_.gradients, &moved.gradients, sizeof(Gradients));
  }
  kernels_ = load_kernels(*device_, plan);
}

// Padding may hold a stale address, and pass for a site. That is harmless: such a word differs in its second
// byte, so a member can lie only in its first, which a move by a multiple of 256 leaves alone.
void Replay::find_sites(void* ours, const void* moved, std::size_t bytes) {
  for (std::size_t at = 0; at + sizeof(void*) <= bytes; at += sizeof(void*)) {
    std::byte* const word = static_cast<std::byte*>(ours) + at;
    const std::uintptr_t distance = word_at(static_cast<const std::byte*>(moved) + at) - word_at(word);
    const std::size_t tensor = distance / kAlignment - 1;
    if (distance % kAlignment == 0 && tensor < addresses_.size()) sites_.push_back({word, tensor});
  }
}

void Replay::run(std::span<const std::uintptr_t> tensors, void* workspace, void* stream) {
  auto now = addresses_;
  std::ranges::copy(tensors, now.begin());
  if (workspace != nullptr) now.back() = reinterpret_cast<std::uintptr_t>(workspace);
  if (now != addresses_) {
    for (const Site& site : sites_) {
      const std::uintptr_t address = word_at(site.word) + (now[site.tensor] - addresses_[site.tensor]);
      std::memcpy(site.word, &address, sizeof(address));
    }
    addresses_ = now;
    maps_are_current_ = false;
  }
  device_->expect(planned_.call, planned_.plan);
  const Entered entered(*device_);
  if (!maps_are_current_) encode_maps(*device_, planned_.plan);
  maps_are_current_ = true;
  start_work(*device_, planned_.plan, kernels_, stream);
}

std::size_t planning_conditions() {
  const char* family = std::getenv("FOVEAL_KERNELS");  // NOLINT(concurrency-mt-unsafe): foveal sets none
  return settings_changes() + (family != nullptr ? std::hash<std::string_view>{}(family) : 0);
}

}  // namespace foveal::cuda
