// How each family of kernels plans a call that it takes. plan.cpp has the table that chooses among them.
#pragma once

#include "cache/params.hpp"
#include "plan/plan.hpp"

namespace foveal::plan {

// Whether a call with no cache has so few queries, in all or for each list of keys, that it is better off as
// decoding. With `deterministic`, the answer does not depend on the batch.
bool is_decoding(const Call& call, const DeviceFacts& device);
void plan_decoding(Plan& plan, const Call& call, const DeviceFacts& device);

// Null if the tensor cores can read the keys.
const char* reason_for_plain_decoding(const Call& call, const DeviceFacts& device);
// Adds attention from a cache, after any append. Unless `portable`, q and out must have whole chunks.
void plan_cached_attention(Plan& plan, const Call& call, const DeviceFacts& device, const Claims& claims,
                           bool portable);

void plan_sm90_forward(Plan& plan, const Call& call, const DeviceFacts& device);
void plan_sm90_backward(Plan& plan, const Call& call, const DeviceFacts& device);
void plan_sm90_wide_forward(Plan& plan, const Call& call, const DeviceFacts& device);
// Whether the backward kernels of wide heads are quicker for a call that the usual ones take too.
bool suits_strips(const Call& call, const DeviceFacts& device);
void plan_sm90_wide_backward(Plan& plan, const Call& call, const DeviceFacts& device);
// The same for both passes, so that they round each score alike.
bool suits_sm90_float32(const Call& call);
void plan_sm90_float32(Plan& plan, const Call& call, const DeviceFacts& device);
// For a forward call with float8 inputs or `quantize`. The refusal says why not to use the 8-bit products.
const char* refusal_of_sm90_eight_bit(const Call& call, const DeviceFacts& device);
void plan_sm90_eight_bit(Plan& plan, const Call& call, const DeviceFacts& device);
// For a call with tangents, or an inspection. The refusal is null if these kernels take it.
const char* refusal_of_sm90_extras(const Call& call, const DeviceFacts& device);
void plan_sm90_extras(Plan& plan, const Call& call, const DeviceFacts& device);

// The backward pass of a selection that has few queries for each list. Where gathering pays, a refusal makes
// the call slower.
bool gathering_pays_backward(const Call& call, const DeviceFacts& device);
const char* refusal_of_gathered(const Call& call, const DeviceFacts& device);
bool plan_gathered(Plan& plan, const Call& call, const DeviceFacts& device);

constexpr int kSm80MaxDim = 512;
// False if no tiles fit the GPU's shared memory. `plan` is then of no use.
bool plan_sm80(Plan& plan, const Call& call, const DeviceFacts& device);

// The portable kernels take each pass of every call, on every GPU.
void plan_simt(Plan& plan, const Call& call, const DeviceFacts& device);

}  // namespace foveal::plan
