// Plans the kernels of kernels/decode.
#pragma once

#include "plan/plan.hpp"

namespace foveal::plan {

// Any call with a cache. If `portable`, it uses no tensor cores.
void plan_with_cache(Plan& plan, const Call& call, const DeviceFacts& device, bool portable);

// Whether a call with no cache has so few queries that it is better off as decoding. With `deterministic`,
// the answer does not depend on the batch.
bool is_decoding(const Call& call, const DeviceFacts& device);
void plan_decoding(Plan& plan, const Call& call, const DeviceFacts& device);

}  // namespace foveal::plan
