// Turns a plan into launches.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <thread>

#include "cuda/faults.hpp"
#include "expr/functions.hpp"
#include "foveal/errors.hpp"
#include "jit/jit.hpp"
#include "jit/system.hpp"
#include "support/merge.hpp"

namespace foveal::cuda {
namespace {

std::atomic<Device*> emulated{nullptr};
thread_local Recording* recording = nullptr;
thread_local const Foresight* foresight = nullptr;
std::atomic<std::size_t> changes{0};
thread_local Planned* only_planned = nullptr;
plan::Overrides::Values tile_overrides;

std::string_view forced_family() {
  const char* value = std::getenv("FOVEAL_KERNELS");  // NOLINT(concurrency-mt-unsafe): foveal sets none
  return value != nullptr ? value : "";
}

plan::Plan plan_of(const Call& call) {
  plan::DeviceFacts facts = recording ? recording->facts : device_for(call).facts;
  const std::string_view family = forced_family();
  if (!family.empty() && family != "sm80" && family != "simt")
    throw InvalidValue("FOVEAL_KERNELS is '" + std::string(family) +
                       "'; it must be 'sm80', 'simt', or unset.");
  facts.overrides = {family, &tile_overrides};
  return plan::make_plan(call, facts);
}

bool recorded(const plan::Plan& plan) {
  if (!recording) return false;
  for (const plan::Launch& launch : plan.launches) {
    recording->launches.emplace_back(launch).source = [source = launch.source()] { return source; };
    // No driver is there to refuse it.
    if (launch.shared_bytes > recording->facts.shared_bytes)
      throw std::logic_error(launch.source().name + " asks for more shared memory than the GPU has.");
  }
  return true;
}

void* find_loaded(Device& device, const std::string& key) {
  const std::lock_guard lock(device.loaded.mutex);
  const auto found = device.loaded.by_key.find(key);
  return found == device.loaded.by_key.end() ? nullptr : found->second;
}

// The kernels that take longest to compile come first. They are those with the most shared memory.
std::vector<const plan::Launch*> by_size(std::span<const plan::Launch> launches) {
  std::vector<const plan::Launch*> distinct;
  for (const plan::Launch& launch : launches) {
    if (std::ranges::find(distinct, launch.key, &plan::Launch::key) == distinct.end())
      distinct.push_back(&launch);
  }
  std::ranges::stable_sort(distinct, std::greater{}, &plan::Launch::shared_bytes);
  return distinct;
}

void compile_foreseen(Device& device, std::size_t busy_cores) {
  const std::size_t cores = std::thread::hardware_concurrency();
  if (foresight == nullptr || cores <= busy_cores) return;
  Recording next{device.facts, {}};
  recording = &next;
  try {
    foresight->next_calls();
    std::vector<plan::KernelSource> sources;
    for (const plan::Launch* launch : by_size(next.launches)) sources.push_back(launch->source());
    device.compile_ahead(sources, cores - busy_cores);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): those calls will say so, if they come
  }
  recording = nullptr;
}

void load_missing(Device& device, const plan::Plan& plan) {
  struct Missing {
    const std::string* key;
    plan::KernelSource source;
    std::string image;
  };
  std::vector<Missing> missing;
  std::size_t uncompiled = 0;
  for (const plan::Launch* launch : by_size(plan.launches)) {
    if (find_loaded(device, launch->key) != nullptr) continue;
    missing.push_back({&launch->key, launch->source(), {}});
    if (device.must_compile(missing.back().source)) ++uncompiled;
  }
  if (missing.empty()) return;

  if (uncompiled > 0) compile_foreseen(device, uncompiled);
  jit::in_parallel(missing.size(), [&](std::size_t n) {
    if (n > 0 && uncompiled > 1) std::this_thread::sleep_for(jit::kHeadStart);
    missing[n].image = device.compile(missing[n].source);
  });
  const Entered entered(device);
  for (const Missing& one : missing) {
    void* kernel = device.load(one.image, one.source.name);
    const std::lock_guard lock(device.loaded.mutex);
    device.loaded.by_key.emplace(*one.key, kernel);
  }
}

void keep_plan(Planned& into, const Call& call) {
  into.plan = plan_of(call);
  into.call.problem = call.problem;
  into.call.q_scale = call.q_scale;
  into.call.k_scale = call.k_scale;
  into.call.v_scale = call.v_scale;
  into.call.resources.device = call.resources.device;
  into.call.resources.stream = call.resources.stream;
  if (call.gradients != nullptr) into.call.gradients = &(into.gradients = *call.gradients);
  if (call.tokens != nullptr) into.call.tokens = &(into.tokens = *call.tokens);
  if (call.functions != nullptr) into.functions = std::make_shared<const expr::Functions>(*call.functions);
  into.call.functions = into.functions.get();
}

}  // namespace

Device& device_for(int ordinal, void* stream) {
  Device* stand_in = emulated;
  return stand_in ? *stand_in : gpu(ordinal, stream);
}

Device& device_for(const Call& call) { return device_for(call.resources.device, call.resources.stream); }

std::vector<void*> load_kernels(Device& device, const plan::Plan& plan) {
  std::vector<void*> kernels(plan.launches.size());
  for (std::size_t n = 0; n < kernels.size(); ++n) {
    kernels[n] = find_loaded(device, plan.launches[n].key);
    if (kernels[n]) continue;
    load_missing(device, plan);
    kernels[n] = find_loaded(device, plan.launches[n].key);
  }
  return kernels;
}

void encode_maps(Device& device, plan::Plan& plan) {
  for (plan::Launch& launch : plan.launches) {
    for (const plan::MapRequest& request : launch.maps) {
      const TensorMap map = device.encode(request);
      std::memcpy(launch.parameters.data() + request.parameter_offset, &map, sizeof(map));
    }
  }
}

void start_work(Device& device, plan::Plan& plan, std::span<void* const> kernels, void* stream) {
  raise_reported(device, false);
  device.order_with_caller(stream);
  for (const plan::Plan::Clear& clear : plan.clears) {
    if (clear.bytes > 0) device.clear(clear.data, clear.bytes, stream);
  }
  // Only a kernel can be overlapped.
  if (!plan.clears.empty() && !plan.launches.empty()) plan.launches[0].overlaps_previous = false;
  for (std::size_t n = 0; n < kernels.size(); ++n) {
    if (plan.launches[n].blocks > 0) device.launch(kernels[n], plan.launches[n], stream);
  }
  device.order_with_caller(stream);
  if (is_checking()) {
    device.wait(stream);
    raise_reported(device, true);
  }
}

bool runs_on(int device) { return (device >= 0 || is_emulated()) && !recording; }
bool is_emulated() { return emulated.load() != nullptr; }
void plan_into(Planned* next) { only_planned = next; }
bool only_plans() { return only_planned != nullptr; }
void override_tiles(plan::Overrides::Values values) {
  tile_overrides = std::move(values);
  ++changes;
}
std::size_t planning_conditions() { return changes + std::hash<std::string_view>{}(forced_family()); }
bool takes(const Call& call) { return call.resources.device >= 0 || recording || emulated.load(); }
void emulate_with(Device* device) {
  emulated = device;
  ++changes;
}
void run_plan(const Call& call, plan::Plan& plan) {
  const std::size_t bytes = plan.workspace.bytes();
  const std::uintptr_t workspace =
      plan::Workspace::address_of(bytes > 0 ? call.resources.allocate(bytes) : nullptr);
  plan::Relocation(plan).apply({&workspace, 1});
  Device& device = device_for(call);
  device.expect(call, plan);
  const std::vector<void*> kernels = load_kernels(device, plan);
  const Entered entered(device);
  encode_maps(device, plan);
  start_work(device, plan, kernels, call.resources.stream);
}

void record_into(Recording* next) { recording = next; }

Foresight::Foresight(std::function<void()> next_calls) : next_calls(std::move(next_calls)) {
  foresight = this;
}
Foresight::~Foresight() { foresight = nullptr; }

void run(Call& call) {
  if (!recording) call.problem.faults = fault_record(call);
  if (only_planned) return keep_plan(*only_planned, call);
  plan::Plan plan = plan_of(call);
  if (!recorded(plan)) run_plan(call, plan);
}

Report explain(const Call& call) {
  const plan::Plan plan = plan_of(call);
  Report report{plan.family,       {}, plan.tile_q, plan.tile_kv, plan.workspace.bytes(), plan.notes,
                plan.tiles_skipped};
  for (const plan::Launch& launch : plan.launches) report.kernels.push_back(launch.source().name);
  return report;
}

void precompile(const Call& call) {
  const plan::Plan plan = plan_of(call);
  if (recorded(plan)) return;
  Device& device = device_for(call);
  load_missing(device, plan);
  for (const plan::Launch& launch : plan.launches) device.store(launch.source());
}

void dropout_mask(const Call& call, bool* keep) {
  plan::Plan plan = plan::make_dropout_mask_plan(call, keep);
  if (!recorded(plan)) run_plan(call, plan);
}

void merge(const Call& call, const Merge& merge) {
  Merge reporting = merge;
  if (!recording) reporting.faults = fault_record(call);
  plan::Plan plan = plan::make_merge_plan(reporting);
  if (!recorded(plan)) run_plan(call, plan);
}

}  // namespace foveal::cuda
