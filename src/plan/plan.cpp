// Chooses the kernel family, and plans the calls that need none.
#include "plan/plan.hpp"

#include <algorithm>

#include "foveal/errors.hpp"
#include "plan/boxes.hpp"
#include "plan/cache.hpp"
#include "plan/families.hpp"
#include "plan/lookups.hpp"
#include "plan/selection.hpp"
#include "plan/sm90.hpp"
#include "plan/source.hpp"
#include "plan/variant.hpp"
#include "plan/widen.hpp"
#include "problem/eight_bit.hpp"

namespace foveal::plan {
namespace {

constexpr int kSimtMinCapability = 60;  // Pascal brought atomic additions of doubles
constexpr int kSm80MinCapability = 80;
constexpr int kSm90MaxDim = 1024;

// A refusal is the reason why a family cannot take a call, or null.

const char* refusal_of_tensor_cores(const Call& call, const DeviceFacts& device) {
  const Problem& problem = call.problem;
  if (device.capability < kSm80MinCapability) return "the fast kernels need compute capability 8.0";
  if (problem.q.type == Scalar::kF64) return "the fast kernels do not take float64";
  if (!call.deterministic) return nullptr;
  // Another family would round float32 scores otherwise than the forward pass's LSE has them.
  if (problem.q.type == Scalar::kF32 && !call.allow_tf32 && sums_may_vary(call))
    return "deterministic=True in float32, where a gradient of score_mod's tensors or of a bias could need "
           "it";
  return call.pass() == Pass::kBackward ? reason_sums_vary(call, true) : nullptr;
}

const char* refusal_of_decoding(const Call& call, const DeviceFacts& device) {
  return is_decoding(call, device) ? nullptr : "it has many queries";
}

const char* refusal_of_hopper_float32(const Call& call, const DeviceFacts& device) {
  if (device.capability != 90 || !is_float32(call.problem) || !suits_sm90_float32(call))
    return "it is not float32 on Hopper, in tiles that pay";
  return refusal_of_tensor_cores(call, device);
}

const char* refusal_of_hopper(const Call& call, const DeviceFacts& device) {
  if (device.capability != 90 || size_of(call.problem.q.type) != 2 || is_wide(call.problem))
    return "it is not 16 bits on Hopper, with head sizes up to 256";
  return refusal_of_tensor_cores(call, device);
}

const char* refusal_of_hopper_strips(const Call& call, const DeviceFacts& device) {
  if (const char* reason = refusal_of_hopper(call, device)) return reason;
  return suits_strips(call, device) ? nullptr : "storing P and dS would not pay";
}

const char* refusal_of_hopper_wide(const Call& call, const DeviceFacts& device) {
  const Problem& problem = call.problem;
  if (device.capability != 90 || size_of(problem.q.type) != 2 ||
      std::max(problem.dim, problem.dim_v) > kSm90MaxDim)
    return "it is not 16 bits on Hopper, with head sizes up to 1024";
  // These kernels sum a shared bias's gradient by atomics only.
  if (call.deterministic && call.pass() == Pass::kBackward) return reason_sums_vary(call, false);
  return refusal_of_tensor_cores(call, device);
}

const char* refusal_of_ampere(const Call& call, const DeviceFacts& device) {
  if (const char* reason = refusal_of_tensor_cores(call, device)) return reason;
  if (std::max(call.problem.dim, call.problem.dim_v) <= kSm80MaxDim) return nullptr;
  return "the fast kernels take head sizes up to 512, and in 16 bits on Hopper mostly up to 1024";
}

// False if no tiles fit the GPU's shared memory.
using Planner = bool (*)(Plan&, const Call&, const DeviceFacts&);

template <auto Plans, auto... Options>
bool always_fits(Plan& plan, const Call& call, const DeviceFacts& device) {
  Plans(plan, call, device, Options...);
  return true;
}

struct Family {
  std::string_view name;
  const char* (*refusal)(const Call&, const DeviceFacts&);
  Planner forward, backward, cached = nullptr;
  bool has_extras = false;  // it takes the calls with tangents or an inspection, and no others
};

// A call goes to the first that takes it, or else to the portable kernels.
constexpr Family kFamilies[] = {
    {"decode", refusal_of_decoding, always_fits<plan_decoding>, nullptr},
    {"gathered", refusal_of_gathered, nullptr, plan_gathered},
    {"sm90", refusal_of_hopper_strips, nullptr, always_fits<plan_sm90_wide_backward>},
    {"sm90", refusal_of_hopper, always_fits<plan_sm90_forward>, always_fits<plan_sm90_backward>},
    {"sm90", refusal_of_hopper_wide, always_fits<plan_sm90_wide_forward>,
     always_fits<plan_sm90_wide_backward>},
    {"sm90", refusal_of_hopper_float32, always_fits<plan_sm90_float32>, always_fits<plan_sm90_float32>},
    {"sm80", refusal_of_ampere, plan_sm80, plan_sm80},
    // The decoding kernels use mma.sync, and hand long prompts to Hopper's forward kernel.
    {"sm80", reason_for_plain_decoding, nullptr, nullptr, always_fits<plan_with_cache, false>},
    {"sm90", refusal_of_sm90_extras, always_fits<plan_sm90_extras>, always_fits<plan_sm90_extras>, nullptr,
     true},
};

bool has_queries(const Problem& problem) {
  return (problem.batch > 0 || problem.packed()) && problem.heads > 0 && problem.seq_q > 0;
}

// It continues `start`.
Plan plan_attention(const Plan& start, const Call& call, const DeviceFacts& device) {
  const std::string_view forced = device.overrides.family;
  const char* reason = "FOVEAL_KERNELS asks for it";
  for (const Family& family : kFamilies) {
    const Planner planner = call.problem.cache.present      ? family.cached
                            : call.pass() == Pass::kForward ? family.forward
                                                            : family.backward;
    if (family.has_extras != (call.tangents != nullptr || call.inspection != nullptr)) continue;
    if (planner == nullptr || (!forced.empty() && family.name != forced)) continue;
    reason = family.refusal(call, device);
    if (reason != nullptr) continue;
    if (Plan plan = start; planner(plan, call, device)) return plan;
    reason = "tiles of this head size and dtype do not fit the GPU's shared memory";
  }
  Plan plan = start;
  if (has_queries(call.problem))
    plan.notes.push_back(std::string("this is the slow path, with no tensor cores: ") + reason);
  call.problem.cache.present ? plan_with_cache(plan, call, device, true) : plan_simt(plan, call, device);
  return plan;
}

void plan_in_best_order(Plan& plan, const Call& call, const DeviceFacts& device) {
  if (!plan_in_boxes(plan, call, device, plan_attention)) plan = plan_attention(plan, call, device);
}

// A call with float8 inputs or `quantize`. Without the 8-bit products, it becomes a 16-bit call.
void plan_eight_bit(Plan& plan, const Call& call, const DeviceFacts& device) {
  const char* const reason = refusal_of_sm90_eight_bit(call, device);
  if (reason == nullptr) return plan_sm90_eight_bit(plan, call, device);
  plan.notes.push_back(std::string(problem::kNotEightBit) + reason);
  plan_in_best_order(plan, call.is_float8() ? add_widening(plan, call) : call, device);
}

void note_refused_gathering(Plan& plan, const Call& call, const DeviceFacts& device) {
  if (call.pass() != Pass::kBackward || call.tangents != nullptr || !gathering_pays_backward(call, device))
    return;
  if (const char* reason = refusal_of_gathered(call, device))
    plan.notes.push_back(std::string("the selected keys are not gathered, which would be quicker: ") +
                         reason);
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

Plan plan_call(Plan plan, const Call& call, const DeviceFacts& device) {
  if (call.problem.cache.present || has_queries(call.problem)) {
    (call.is_eight_bit() ? plan_eight_bit : plan_in_best_order)(plan, call, device);
    note_refused_gathering(plan, call, device);
  } else if (call.pass() == Pass::kBackward) {
    zero_gradients(plan, call);
  } else if (call.inspection != nullptr) {
    const auto& [heads, rows, max_scores, of_keys, weights] = *call.inspection;
    add_zeros(plan, of_keys,
              Extents::of(call.problem, of_keys, heads.end - heads.begin, call.problem.seq_kv, 1));
  }
  add_lookup_check(plan, call, device);
  return plan;
}

}  // namespace

void Overrides::apply(const char* prefix, Members members) const {
  if (values == nullptr || values->empty()) return;
  for (const auto& [name, member] : members) {
    if (const auto found = values->find(std::string(prefix) + name); found != values->end())
      *member = found->second;
  }
}

Plan make_plan(const Call& call, const DeviceFacts& device) {
  if (device.capability < kSimtMinCapability) {
    throw Unsupported("foveal needs compute capability 6.0 or later, and this GPU is " +
                      std::to_string(device.capability / 10) + "." + std::to_string(device.capability % 10) +
                      ". Move the tensors to the CPU.");
  }
  if (!call.problem.selection.present) return plan_call({}, call, device);
  Plan plan;
  Call sorted = call;
  add_sorted_lists(plan, sorted, device);
  plan = plan_call(std::move(plan), sorted, device);
  add_list_check(plan, sorted);
  return plan;
}

Plan make_dropout_mask_plan(const Call& call, bool* keep) {
  const Problem& problem = call.problem;
  const i64 words =
      static_cast<i64>(problem.batch) * problem.heads * problem.seq_q * ceil_div(problem.seq_kv, 32);
  Plan plan;
  const i64 blocks = std::min<i64>(ceil_div<i64>(words, kSupportThreads), 1 << 16);
  Launch& launch = add_launch(plan, "dropout_mask", {blocks, kSupportThreads, 0, false},
                              DropoutMaskParams{problem, KeepThreshold::of(problem.dropout.keep), keep});
  set_source(launch, [] {
    return EntryPoint{"dropout_mask", "support/dropout_mask.cuh", "DropoutMaskParams", "dropout_mask"};
  });
  return plan;
}

}  // namespace foveal::plan
