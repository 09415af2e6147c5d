// Chooses the kernel family, and plans the calls that need none.
#include "plan/plan.hpp"

#include <cstdlib>
#include <string_view>

#include "foveal/errors.hpp"
#include "plan/decode.hpp"
#include "plan/simt.hpp"
#include "plan/sm90.hpp"
#include "plan/source.hpp"
#include "plan/variant.hpp"

namespace foveal::plan {
namespace {

bool is_simt_forced() {
  const char* value =
      std::getenv("FOVEAL_KERNELS");  // NOLINT(concurrency-mt-unsafe): foveal sets no variable
  if (value == nullptr || *value == '\0') return false;
  if (std::string_view(value) == "simt") return true;
  throw InvalidValue(std::string("FOVEAL_KERNELS is '") + value + "'; it must be 'simt', or unset.");
}

// Null if the Hopper kernels take the call.
const char* reason_for_simt(const Call& call, const DeviceFacts& device) {
  const Problem& problem = call.problem;
  if (is_simt_forced()) return "FOVEAL_KERNELS asks for it";
  if (device.capability != 90) return "the fast kernels need compute capability 9.0";
  if (size_of(problem.q.type) != 2) return "the fast kernels take float16 and bfloat16 only";
  if (std::max(problem.dim, problem.dim_v) > kSm90MaxDim) return "the fast kernels take head sizes up to 256";
  if (call.deterministic && call.gradients != nullptr) return reason_sums_vary(call, true);
  return nullptr;
}

void zero_gradients(Plan& plan, const Call& call) {
  const Problem& problem = call.problem;
  const Gradients& gradients = *call.gradients;
  add_zeros(plan, gradients.k,
            Extents::of(problem, gradients.k, problem.kv_heads, problem.seq_kv, problem.dim));
  add_zeros(plan, gradients.v,
            Extents::of(problem, gradients.v, problem.kv_heads, problem.seq_kv, problem.dim_v));
  for (const View& bias : gradients.bias) add_zeros(plan, bias, Extents::of_scores(problem, bias));
  for (const View& small : {gradients.alibi_slopes, gradients.sinks}) {
    add_zeros(plan, small, Extents::of(problem, small, problem.heads, 1, 1));
  }
  if (call.functions != nullptr) add_captured_gradients(plan, call, add_captured_sums(plan, call));
}

}  // namespace

Plan make_plan(const Call& call, const DeviceFacts& device, void* workspace) {
  if (device.capability < kSimtMinCapability) {
    throw Unsupported("foveal needs compute capability 6.0 or later, and this GPU is " +
                      std::to_string(device.capability / 10) + "." + std::to_string(device.capability % 10) +
                      ". Move the tensors to the CPU.");
  }
  const Problem& problem = call.problem;
  Plan plan{Workspace(workspace)};
  const bool has_queries = (problem.batch > 0 || problem.packed()) && problem.heads > 0 && problem.seq_q > 0;
  if (call.cache != nullptr) {
    plan_with_cache(plan, call, device, is_simt_forced());
  } else if (!has_queries) {
    if (call.gradients != nullptr) zero_gradients(plan, call);
  } else if (const char* reason = reason_for_simt(call, device)) {
    plan.notes.push_back(std::string("this is the slow path, with no tensor cores: ") + reason);
    plan_simt(plan, call, device);
  } else if (call.gradients != nullptr) {
    plan_sm90_backward(plan, call, device);
  } else {
    plan_sm90_forward(plan, call, device);
  }
  return plan;
}

Plan make_dropout_mask_plan(const Call& call, bool* keep) {
  const Problem& problem = call.problem;
  const i64 words =
      static_cast<i64>(problem.batch) * problem.heads * problem.seq_q * ceil_div(problem.seq_kv, 32);
  Plan plan;
  Launch& launch = plan.launches.emplace_back();
  launch.key = key_of("dropout_mask");
  launch.source = [] {
    return kernel_source({.name = "foveal_dropout_mask",
                          .header = "support/dropout_mask.cuh",
                          .params = "DropoutMaskParams",
                          .threads = kSupportThreads,
                          .function = "dropout_mask"});
  };
  launch.blocks = static_cast<int>(std::min<i64>(ceil_div<i64>(words, kSupportThreads), 1 << 16));
  launch.threads = kSupportThreads;
  launch.set_parameters(DropoutMaskParams{problem, KeepThreshold::of(problem.dropout.keep), keep});
  return plan;
}

}  // namespace foveal::plan
