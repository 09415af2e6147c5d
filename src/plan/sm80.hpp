// Plans for the mma.sync kernels.
#pragma once

#include "plan/plan.hpp"

namespace foveal::plan {

constexpr int kSm80MinCapability = 80;
constexpr int kSm80MaxDim = 512;

// False if no tiles fit the GPU's shared memory. `plan` is then of no use.
bool plan_sm80(Plan& plan, const Call& call, const DeviceFacts& device);

}  // namespace foveal::plan
