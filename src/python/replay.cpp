// Calls on q, k and v alone, replayed from the last call of the same kind. python/foveal/_shortcut.py is the
// other half.
//
// A pass's tensors are q, k, v, out and statistics, and in the backward pass also the gradients of out, q, k
// and v. It reads the first three or six, and makes the rest. Its `settings` are a tuple of all else that it
// depends on.
#include "cuda/replay.hpp"

#include <algorithm>
#include <bit>
#include <memory>

#include "python/arguments.hpp"

namespace foveal::python {
namespace {

constexpr std::size_t kForwardTensors = 5, kBackwardTensors = 9;
using Addresses = std::array<std::uintptr_t, kBackwardTensors>;

std::uintptr_t address_of(const Tensor& tensor) { return reinterpret_cast<std::uintptr_t>(tensor.data); }

// All that decides a pass's checks, results and plan.
class Signature {
 public:
  // False if the pass is not for a GPU, or is too unusual to be replayed. Finds the tensors' addresses too.
  bool read(const nb::tuple& settings, const nb::tuple& tensors, std::size_t count, Addresses& addresses) {
    bool is_float32 = false;
    for (std::size_t n = 0; n < count; ++n) {
      const nb::handle object = NB_TUPLE_GET_ITEM(tensors.ptr(), n);
      const std::optional<Placed> placed = look_at(object);
      if (!placed || !cuda::runs_on(placed->device) || is_negated(object)) return false;
      const Tensor& tensor = placed->tensor;
      if (size_ + 2 * tensor.shape.size() + 2 > kTensorWords) return false;
      addresses[n] = address_of(tensor);
      add(static_cast<std::uint64_t>(placed->device) << 32 | tensor.shape.size() << 8 |
          static_cast<std::uint64_t>(tensor.dtype));
      add(addresses[n] % cuda::Replay::kAlignment);
      for (const std::int64_t size : tensor.shape) add(size);
      for (const std::int64_t stride : tensor.strides) add(stride);
      if (n > 0) continue;
      device_ = placed->device;
      is_float32 = tensor.dtype == DType::kFloat32;
    }
    add(cuda::planning_conditions());
    add(int{TorchCall::wants_determinism()} + 2 * int{is_float32 && allows_tf32(device_)});
    return std::ranges::all_of(settings, [this](nb::handle value) { return add_setting(value.ptr()); });
  }

  int device() const { return device_; }
  std::size_t hash() const { return (hash_ * kMixer) >> 32; }
  std::span<const std::uint64_t> words() const { return {words_.data(), size_}; }

 private:
  static constexpr std::size_t kTensorWords = 96, kWords = kTensorWords + 48;
  static constexpr std::uint64_t kMixer = 0x9E3779B97F4A7C15ULL;

  void add(std::uint64_t word) {
    words_[size_++] = word;
    hash_ = std::rotl(hash_, 7) + word * kMixer;
  }

  // With its type, since 1 is refused where True is taken.
  bool add_setting(PyObject* value) {
    if (size_ + 2 > kWords) return false;
    if (value == Py_None || PyBool_Check(value)) {
      add(reinterpret_cast<std::uintptr_t>(value));
      return true;
    }
    add(reinterpret_cast<std::uintptr_t>(Py_TYPE(value)));
    int overflow = 0;
    if (PyLong_CheckExact(value)) {
      add(PyLong_AsLongLongAndOverflow(value, &overflow));
    } else if (PyFloat_CheckExact(value)) {
      add(std::bit_cast<std::uint64_t>(PyFloat_AsDouble(value)));
    } else if (PyUnicode_CheckExact(value)) {
      add(PyObject_Hash(value));
    } else {
      return false;
    }
    return overflow == 0;
  }

  std::array<std::uint64_t, kWords> words_;
  std::size_t size_ = 0;
  std::uint64_t hash_ = 0;
  int device_ = Context::kCpu;
};

struct KeptPass {
  std::vector<std::uint64_t> signature;
  std::vector<std::optional<Blueprint>> results;
  std::optional<Blueprint> workspace;
  Addresses addresses{};  // of the first call
  std::optional<cuda::Replay> replay;

  void run(const Addresses& tensors, int device) {
    nb::object memory;  // torch reuses it in stream order, so it can go as soon as the work is queued
    void* const start = workspace ? new_workspace(*workspace, memory) : nullptr;
    void* const stream = current_stream(device);
    const nb::gil_scoped_release unlocked;
    replay->run(tensors, start, stream);
  }
};

// The GIL guards the table, and a pass that is in use has a second owner. It is never destroyed, since it
// holds Python objects.
std::shared_ptr<KeptPass>& place_for(const Signature& signature) {
  static auto* const table = new std::array<std::shared_ptr<KeptPass>, 256>;
  return (*table)[signature.hash() % table->size()];
}

nb::object replay_pass(const nb::tuple& settings, const nb::tuple& given) {
  Signature signature;
  Addresses addresses{};
  if (given.size() > addresses.size() || !signature.read(settings, given, given.size(), addresses))
    return nb::none();
  const std::shared_ptr<KeptPass> pass = place_for(signature);
  if (!pass || pass.use_count() > 2 || !std::ranges::equal(pass->signature, signature.words()))
    return nb::none();

  nb::object results = nb::steal(PyTuple_New(std::ssize(pass->results)));
  if (!results.is_valid()) throw nb::python_error();
  for (std::size_t n = 0; n < pass->results.size(); ++n) {
    nb::object result = pass->results[n] ? pass->results[n]->make() : nb::none();
    const std::size_t slot = given.size() + n;
    if (pass->results[n]) addresses[slot] = address_of(TorchCall::read_result(result));
    if ((addresses[slot] - pass->addresses[slot]) % cuda::Replay::kAlignment != 0) return nb::none();
    NB_TUPLE_SET_ITEM(results.ptr(), n, result.release().ptr());
  }
  pass->run(addresses, signature.device());
  return results;
}

void plan_pass(KeptPass& pass, const nb::tuple& options, const nb::tuple& tensors) {
  TorchCall torch;
  Arguments arguments(torch, options, nb::make_tuple(tensors[0], tensors[1], tensors[2]));
  arguments.read_outputs(tensors[3], tensors[4]);
  if (tensors.size() == kBackwardTensors)
    arguments.read_gradients(tensors[5], nb::none(), nb::make_tuple(tensors[6], tensors[7], tensors[8]));
  const Context context = torch.context();
  Inputs& in = arguments.inputs;
  Outputs& out = arguments.outputs;
  std::optional<GradientTensors>& gradients = arguments.gradients;

  const nb::gil_scoped_release unlocked;
  pass.replay.emplace(pass.addresses, [&](std::uintptr_t step) {
    const auto move = [step](Tensor& tensor, std::size_t slot) {
      tensor.data = static_cast<std::byte*>(tensor.data) + (slot + 1) * step;
    };
    const auto move_if_present = [&](std::optional<Tensor>& tensor, std::size_t slot) {
      if (tensor) move(*tensor, slot);
    };
    move(in.q, 0);
    move(in.k, 1);
    move(in.v, 2);
    move(out.out, 3);
    move_if_present(out.lse, 4);
    move_if_present(out.lse_residual, 4);
    move_if_present(out.out_residual, 4);
    if (!gradients) return forward(in, out, context);
    move(gradients->out, 5);
    move_if_present(gradients->q, 6);
    move_if_present(gradients->k, 7);
    move_if_present(gradients->v, 8);
    backward(in, out, *gradients, context);
  });
}

// Runs the pass into the given results, unless it returns false.
bool run_and_keep(const nb::tuple& settings, const nb::tuple& options, const nb::tuple& tensors) {
  if (tensors.size() != kForwardTensors && tensors.size() != kBackwardTensors) return false;
  const std::size_t given = tensors.size() == kForwardTensors ? 3 : 6;
  Signature signature;
  Addresses addresses{};
  if (!signature.read(settings, tensors, given, addresses)) return false;
  const auto pass = std::make_shared<KeptPass>();
  for (std::size_t slot = given; slot < tensors.size(); ++slot) {
    std::optional<Blueprint>& blueprint = pass->results.emplace_back();
    if (tensors[slot].is_none()) continue;
    const std::optional<Placed> result = look_at(tensors[slot]);
    if (!result) return false;
    blueprint.emplace(result->tensor.shape, result->tensor.strides, result->tensor.dtype, result->device);
    addresses[slot] = address_of(result->tensor);
  }
  pass->signature.assign(signature.words().begin(), signature.words().end());
  pass->addresses = addresses;
  plan_pass(*pass, options, tensors);
  if (const std::size_t bytes = pass->replay->workspace_bytes(); bytes > 0)
    pass->workspace = workspace_blueprint(bytes, signature.device());
  pass->run(addresses, signature.device());
  place_for(signature) = pass;
  return true;
}

}  // namespace

void bind_replay(nb::module_& core) {
  core.def("replay", replay_pass);
  core.def("run_and_keep", run_and_keep);
}

}  // namespace foveal::python
