// What running a plan asks of a device. The driver supplies the real one, and the tests an emulated one.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "plan/plan.hpp"
#include "problem/call.hpp"

namespace foveal::cuda {

// Any member may throw. A device lives until the process ends.
class Device {
 public:
  virtual ~Device() = default;

  // Shown each plan that is about to run. An emulator learns here which memory kernels may touch.
  virtual void expect(const Call& /*call*/, const plan::Plan& /*plan*/) {}

  // Returns what `load` takes. Called from several threads at once, outside `enter` and `leave`.
  virtual std::string compile(const plan::KernelSource& source) = 0;
  // Whether `compile` would take long. Called on the caller's thread, ahead of `compile`.
  virtual bool must_compile(const plan::KernelSource& /*source*/) { return false; }
  // Starts on kernels that will soon be wanted, with that many threads, and returns at once.
  virtual void compile_ahead(std::span<const plan::KernelSource> /*sources*/, std::size_t /*threads*/) {}
  // Leaves a kernel on the disk, or throws.
  virtual void store(const plan::KernelSource& /*source*/) {}

  // The calls below come between these two. `leave` is given what `enter` returned.
  virtual void* enter() { return nullptr; }
  virtual void leave(void* /*previous*/) noexcept {}

  // Returns what `launch` takes; never null.
  virtual void* load(const std::string& image, const std::string& name) = 0;
  virtual TensorMap encode(const plan::MapRequest& request) = 0;
  virtual void clear(void* data, std::size_t bytes, void* stream) = 0;
  // The launch's parameters already hold its tensor maps.
  virtual void launch(void* kernel, const plan::Launch& launch, void* stream) = 0;
  // Returns once the stream's work is done, or at once if the stream is being captured.
  virtual void wait(void* /*stream*/) {}
  // Before and after a call's work, for a stream that the caller may take for another.
  virtual void order_with_caller(void* /*stream*/) {}
  // In memory that both the host and the kernels can reach.
  virtual FaultRecord* new_fault_record() { return new FaultRecord; }

  plan::DeviceFacts facts;

  struct Loaded {
    std::mutex mutex;
    std::unordered_map<std::string, void*> by_key;  // Launch::key
  } loaded;

  struct Faults {
    std::atomic<FaultRecord*> record{nullptr};
    int ordinal = -1;
  } faults;
};

// The whole GPU, in its primary context. Opens the driver at first use.
Device& gpu(int ordinal);
// The GPU in the context that `stream` belongs to. A green context has only some of its multiprocessors.
Device& gpu(int ordinal, void* stream);
int driver_version();  // 1000 * major + 10 * minor

// Whether this back end takes the call: its tensors are on a GPU, or one of the two below is in force.
bool takes(const Call& call);

// Whether calls on `device`, which may be the CPU, are launched on a Device.
bool runs_on(int device);
Device& device_for(int ordinal, void* stream);
Device& device_for(const Call& call);

// The steps that run a plan, in order. All that can be refused comes before any work.
std::vector<void*> load_kernels(Device& device, const plan::Plan& plan);
class Entered {
 public:
  explicit Entered(Device& device) : device_(device), previous_(device.enter()) {}
  ~Entered() { device_.leave(previous_); }
  Entered(const Entered&) = delete;
  Entered& operator=(const Entered&) = delete;

 private:
  Device& device_;
  void* previous_;
};
void encode_maps(Device& device, plan::Plan& plan);
// It first raises what an earlier call has reported.
void start_work(Device& device, plan::Plan& plan, std::span<void* const> kernels, void* stream);

// While one is set, `run` on this thread fills it and launches nothing.
struct Planned {
  Call call;  // of its resources, only the device and the stream
  Gradients gradients;
  NewTokens tokens;
  std::shared_ptr<const expr::Functions> functions;
  plan::Plan plan;
};
void plan_into(Planned* planned);
bool only_plans();

// For the sweep tool: fixes members of the configs, by name, for all later plans. Not thread-safe.
void override_tiles(plan::Overrides::Values values);
// Changes whenever the same call might get another plan, or go to another device.
std::size_t planning_conditions();

// For tests: all calls, from any thread, go to `device`. Null ends that.
void emulate_with(Device* device);
bool is_emulated();

// Gives the plan its workspace, and takes those steps.
void run_plan(const Call& call, plan::Plan& plan);

// While one is set, this thread's calls are planned for `facts` and not run.
struct Recording {
  plan::DeviceFacts facts;
  std::vector<plan::Launch> launches;  // in order; their sources outlive the calls
};
void record_into(Recording* recording);

// While one lives, a call on this thread that has to compile also records `next_calls`, and starts compiling
// their kernels on the cores that it leaves idle. If `next_calls` throws, it does without.
class Foresight {
 public:
  explicit Foresight(std::function<void()> next_calls);
  ~Foresight();
  Foresight(const Foresight&) = delete;
  Foresight& operator=(const Foresight&) = delete;

  const std::function<void()> next_calls;
};

}  // namespace foveal::cuda
