// The tiles of the decoding kernels.
#pragma once

#include "decode/params.hpp"
#include "plan/plan.hpp"

namespace foveal::plan {

constexpr int kDecodeMaxDim = 576;
constexpr int kDecodeMaxRows = 4 * decode::kWarpRows;  // of a tile that is bound by memory

// `rows` is what a sequence could fill: its queries times the heads that share its keys.
// `leaves_room`: the kernel is to run on few multiprocessors.
decode::Config decode_config(const Call& call, const Variant& variant, const DeviceFacts& device, i64 rows,
                             decode::Cutting cutting, bool leaves_room);

}  // namespace foveal::plan
