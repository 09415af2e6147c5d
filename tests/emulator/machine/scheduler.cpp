// Runs a grid: which warp goes next, when an operation completes, and how a fault ends the launch.
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <csetjmp>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <stdexcept>

#include "machine.hpp"

namespace foveal::emulator {

Identity identity;
Machine* machine = nullptr;
Thread* self = nullptr;

namespace {

constexpr int kRegistersPerSm = 65536, kThreadsPerSm = 2048, kSharedPerSm = 233472;
// Pollers that have seen nothing change this many times never will.
constexpr int kIdleLimit = 64;

void* scheduler_stack;
sigjmp_buf after_signal;
void* signal_address;
void* signal_instruction;
void* signal_frame;

std::size_t draw(std::size_t count) { return machine->random() % count; }

template <class T>
T take(std::vector<T>& items, std::size_t index) {
  std::swap(items[index], items.back());
  T item = std::move(items.back());
  items.pop_back();
  return item;
}

std::string describe_fault(const char* message, const std::vector<void*>& trace) {
  return text("block %d, thread %d: %s\n", self->block->index, self->index, message) + describe_place(trace);
}

void thread_main() {
  machine->grid.entry.run(machine->grid.parameters);
  leave_warp();
  if (self->block->live_warps == 0 && self->block->transfers > 0) {
    fail("the block ends while %d copy-engine transfers still use its shared memory", self->block->transfers);
  }
  if (self->products.issued > 0 &&
      self->products.issued > self->block->warpgroups[self->index / kWarpgroupThreads].complete) {
    fail("the thread ends with a wgmma in flight");
  }
  suspend({});
}

void start_block() {
  const Grid& grid = machine->grid;
  Block& block = *machine->resident.emplace_back(
      std::make_unique<Block>(machine->next_block++, grid.threads, grid.shared_bytes));
  block.may_touch_global = !grid.overlaps_previous || grid.runs_beside_previous;
  block.live_warps = static_cast<int>(block.warps.size());
  for (int index = 0; index < grid.threads; ++index) {
    Thread& thread = block.threads[index];
    thread.block = &block;
    thread.warp = &block.warps[index / kLanes];
    thread.index = index;
    thread.fiber.prepare(thread_main);
    if (thread.lane() == 0) thread.warp->lanes = &thread;
    thread.warp->live |= 1U << thread.lane();
  }
  // A kernel that uses setmaxnreg starts with all the registers that its launch bounds allow.
  const int share =
      kRegistersPerSm / (round_up(grid.entry.max_threads, kWarpgroupThreads) * grid.entry.blocks_per_sm);
  for (Warp& warp : block.warps) {
    warp.registers = std::min(share / 8 * 8, 256);
    wake(warp, warp.live);
  }
}

// Gives each ready lane one turn, in either order.
void run_lanes(Warp& warp) {
  const bool descending = draw(2) != 0;
  for (u32 lanes = warp.ready; lanes != 0 && machine->failure.empty();) {
    const int lane = descending ? 31 - std::countl_zero(lanes) : std::countr_zero(lanes);
    lanes &= ~(1U << lane);
    warp.ready &= ~(1U << lane);
    self = warp.lanes + lane;
    identity = {self->index, self->block->index, machine->grid.blocks};
    foveal_switch_stack(&scheduler_stack, self->fiber.stack_pointer);
  }
  self = nullptr;
}

// A warp mostly keeps its turn, so that warps drift as far apart as their barriers allow.
void run_some_warp() {
  Warp& warp = *take(machine->ready, draw(machine->ready.size()));
  do {
    run_lanes(warp);
  } while (warp.ready != 0 && draw(16) != 0 && machine->failure.empty());
  warp.queued = false;
  if (warp.ready != 0) wake(warp, 0);
  const Block* block = warp.lanes->block;
  if (block->live_warps > 0 || !machine->failure.empty()) return;
  std::erase_if(machine->resident, [&](const auto& resident) { return resident.get() == block; });
  if (machine->next_block < machine->grid.blocks) start_block();
}

enum class Urgency : u8 { kAwaited, kAwaitedButSlow, kAny };

bool complete_an_operation(Urgency urgency) {
  auto& operations = machine->operations;
  if (operations.empty()) return false;
  const auto slow = static_cast<Unit>(machine->grid.seed % static_cast<u64>(Unit::kCount));
  const std::size_t first = draw(operations.size());
  for (std::size_t n = 0; n < operations.size(); ++n) {
    const std::size_t index = (first + n) % operations.size();
    if (urgency == Urgency::kAwaited && slow != Unit::kNone && operations[index].unit == slow) continue;
    if (urgency != Urgency::kAny && !operations[index].awaited()) continue;
    take(operations, index).complete();
    machine->idle_rounds = 0;
    return true;
  }
  return false;
}

bool resume_pollers(int idle_limit) {
  if (machine->pollers.empty() || machine->idle_rounds >= idle_limit) return false;
  ++machine->idle_rounds;
  wake(machine->pollers);
  return true;
}

// When no thread can run. False if none ever will.
bool unblock() {
  if (draw(2) != 0 && resume_pollers(1)) return true;
  return complete_an_operation(Urgency::kAwaited) || resume_pollers(1) ||
         complete_an_operation(Urgency::kAwaitedButSlow) || resume_pollers(2) ||
         complete_an_operation(Urgency::kAny) || resume_pollers(kIdleLimit);
}

void schedule() {
  const Grid& grid = machine->grid;
  const int per_sm = std::min({grid.entry.blocks_per_sm, kThreadsPerSm / grid.threads,
                               kSharedPerSm / (grid.shared_bytes + static_cast<int>(kSharedBase))});
  while (machine->next_block < std::min(grid.blocks, grid.multiprocessors * per_sm)) start_block();
  while (machine->failure.empty()) {
    if (!machine->ready.empty()) {
      run_some_warp();
    } else if (!unblock()) {
      if (!machine->resident.empty()) {
        machine->failure = describe_deadlock();
      } else if (grid.runs_beside_previous && !machine->has_waited) {
        machine->failure =
            "no thread calls wait_for_previous_kernel, so the next kernel may overtake that one";
      }
      return;
    }
  }
}

// While one exists, a wild pointer or a division by zero in a kernel ends the launch, not the process.
class SignalGuard {
 public:
  SignalGuard() {
    static std::array<char, 1 << 16> stack;
    const stack_t ours{stack.data(), 0, stack.size()};
    sigaltstack(&ours, &stack_before_);
    struct sigaction action {};
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    action.sa_sigaction = [](int signal, siginfo_t* info, void* context) {
      const auto* registers = reinterpret_cast<void**>(static_cast<ucontext_t*>(context)->uc_mcontext.gregs);
      signal_address = info->si_addr;
      signal_instruction = static_cast<char*>(registers[REG_RIP]) + 1;  // like a return address
      signal_frame = registers[REG_RBP];
      siglongjmp(after_signal, signal);
    };
    sigaction(SIGSEGV, &action, &segv_before_);
    sigaction(SIGFPE, &action, &fpe_before_);
  }
  ~SignalGuard() {
    sigaction(SIGSEGV, &segv_before_, nullptr);
    sigaction(SIGFPE, &fpe_before_, nullptr);
    sigaltstack(&stack_before_, nullptr);
  }

 private:
  stack_t stack_before_{};
  struct sigaction segv_before_ {};
  struct sigaction fpe_before_ {};
};

void report_signal(const std::string& message) {
  if (self == nullptr) throw std::runtime_error(message + " in an asynchronous operation");
  std::vector<void*> trace = self->fiber.trace(signal_frame);
  trace.insert(trace.begin(), signal_instruction);
  machine->failure = describe_fault(message.c_str(), trace);
}

}  // namespace

void run_grid(const Grid& grid) {
  const auto state = std::make_unique<Machine>(Machine{grid, std::mt19937_64(grid.seed)});
  machine = state.get();
  self = nullptr;
  const SignalGuard guard;
  switch (sigsetjmp(after_signal, 1)) {
    case 0:
      schedule();
      break;
    case SIGFPE:
      report_signal("integer division by zero");
      break;
    default:
      report_signal(text("wild access to %p", signal_address));
  }
  if (!state->failure.empty()) throw std::runtime_error(state->failure);
}

void suspend(Wait wait) {
  self->wait = wait;
  self->polls = 0;
  foveal_switch_stack(&self->fiber.stack_pointer, scheduler_stack);
}

void suspend_on(Waiters& waiters, Wait wait) {
  waiters.push_back(self);
  suspend(wait);
}

void wake(Warp& warp, u32 lanes) {
  warp.ready |= lanes;
  if (!warp.queued) machine->ready.push_back(&warp);
  warp.queued = true;
}

void wake(Waiters& waiters) {
  for (Thread* thread : waiters) wake(*thread->warp, 1U << thread->lane());
  waiters.clear();
}

// After a signal to other warps, lets them act on it before this thread goes on.
void maybe_yield() {
  if (draw(2) != 0) return;
  machine->operations.push_back(
      {[] { return true; }, [thread = self] { wake(*thread->warp, 1U << thread->lane()); }});
  suspend({"its turn"});
}

void pause() { suspend_on(machine->pollers, {"a change in global memory"}); }

void fail(const char* format, ...) {
  std::array<char, 1024> message{};
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(message.data(), message.size(), format, arguments);
  va_end(arguments);
  if (self == nullptr) throw std::runtime_error(message.data());
  machine->failure = describe_fault(message.data(), self->fiber.trace(__builtin_frame_address(0)));
  for (;;) suspend({});
}

}  // namespace foveal::emulator
