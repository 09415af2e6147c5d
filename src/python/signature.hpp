// All that decides a pass's checks, results and plan, as a run of words. Addresses count only modulo 64,
// and by the distances between tensors that may overlap.
#pragma once

#include <array>
#include <bit>

#include "python/mask_store.hpp"
#include "python/operands.hpp"

namespace foveal::python {

class Signature {
 public:
  // `arguments` holds plain tensors, MaskStores, structured masks and Python's numbers, strings, bools and
  // None, in tuples, lists and dicts. False if it holds anything else, or if the pass is not for a GPU.
  bool read(nb::handle arguments) {
    records_graph_ = is_grad_enabled();
    if (!add_value(arguments.ptr()) || operands.size() == 0 || !has_room(2 * operands.size() + 4))
      return false;
    const std::span<const std::uintptr_t> addresses = operands.addresses();
    for (std::size_t n = 0; n < operands.size(); ++n) {
      if (operands.leader(n) == n) continue;
      add(n << 16 | operands.leader(n) << 8 | operands.find(operands.object(n)));
      add(addresses[n] - addresses[operands.leader(n)]);
    }
    stream = current_stream(device);
    add(reinterpret_cast<std::uintptr_t>(&cuda::device_for(device, stream)));
    if (has_store) add(reinterpret_cast<std::uintptr_t>(stream));  // each has its own maps
    add(cuda::planning_conditions());
    add(int{TorchCall::wants_determinism()} + 2 * int{is_float32_ && allows_tf32()} +
        4 * int{records_graph_});
    return true;
  }

  std::uint64_t hash() const { return hash_ * kMixer; }
  std::span<const std::uint64_t> words() const { return {words_.data(), size_}; }

  Operands operands;  // the first has q's device and dtype
  int device = Context::kCpu;
  void* stream = nullptr;
  bool has_store = false;

 private:
  static constexpr std::uint64_t kMixer = 0x9E3779B97F4A7C15ULL;

  bool has_room(std::size_t words) const { return size_ + words <= words_.size(); }
  void add(std::uint64_t word) {
    words_[size_++] = word;
    hash_ = std::rotl(hash_, 7) + word * kMixer;
  }

  // With its type, since 1 is refused where True is taken.
  bool add_value(PyObject* value) {
    if (!has_room(2)) return false;
    if (value == Py_None || PyBool_Check(value)) {
      add(reinterpret_cast<std::uintptr_t>(value));
      return true;
    }
    add(reinterpret_cast<std::uintptr_t>(Py_TYPE(value)));
    int overflow = 0;
    if (is_plain_tensor(value)) return add_tensor(value);
    if (PyLong_CheckExact(value)) {
      add(PyLong_AsLongLongAndOverflow(value, &overflow));
    } else if (PyFloat_CheckExact(value)) {
      add(std::bit_cast<std::uint64_t>(PyFloat_AsDouble(value)));
    } else if (PyUnicode_CheckExact(value)) {
      add(PyObject_Hash(value));
    } else if (PyTuple_Check(value)) {
      return add_values(nb::borrow<nb::tuple>(value));
    } else if (PyDict_CheckExact(value)) {
      return add_keywords(value);
    } else if (nb::isinstance<MaskStore>(value)) {
      add(nb::inst_ptr<MaskStore>(value)->serial);
      has_store = true;
    } else if (PyList_CheckExact(value)) {
      return add_values(nb::borrow<nb::list>(value));
    } else {
      return add_structured_mask(value);
    }
    return overflow == 0;
  }

  bool add_structured_mask(PyObject* value) {
    static PyObject* const name = PyUnicode_InternFromString("_foveal_arguments");
    const nb::object arguments = nb::getattr(value, name, nb::handle());
    return arguments.is_valid() && add_value(arguments.ptr());
  }

  bool add_tensor(PyObject* object) {
    const std::optional<Placed> placed = look_at(object);
    if (!placed || !cuda::runs_on(placed->device)) return false;
    const Tensor& tensor = placed->tensor;
    // Each question to torch costs as much as the rest. Only the parts of complex numbers are lazily negated.
    const bool is_real = tensor.dtype <= DType::kFloat64 || tensor.dtype == DType::kFloat8E4M3;
    if (is_real && is_negated(object)) return false;
    if (operands.is_full() || !has_room(2 * tensor.shape.size() + 1)) return false;
    if (operands.size() == 0) {
      device = placed->device;
      is_float32_ = tensor.dtype == DType::kFloat32;
    }
    operands.add(object, tensor);
    const std::uint64_t is_watched = records_graph_ && is_real && requires_grad(object) ? 1 : 0;
    add(static_cast<std::uint64_t>(placed->device) << 32 | is_watched << 24 | tensor.shape.size() << 16 |
        static_cast<std::uint64_t>(tensor.dtype) << 8 | address_of(tensor) % cuda::Replay::kAlignment);
    for (const std::int64_t size : tensor.shape) add(size);
    for (const std::int64_t stride : tensor.strides) add(stride);
    return true;
  }

  template <class Sequence>
  bool add_values(const Sequence& values) {
    add(values.size());
    for (const nb::handle value : values) {
      if (!add_value(value.ptr())) return false;
    }
    return true;
  }

  bool add_keywords(PyObject* keywords) {
    add(PyDict_Size(keywords));
    PyObject *name = nullptr, *value = nullptr;
    for (Py_ssize_t next = 0; PyDict_Next(keywords, &next, &name, &value) != 0;) {
      if (!has_room(1) || !PyUnicode_CheckExact(name)) return false;
      add(PyObject_Hash(name));
      if (!add_value(value)) return false;
    }
    return true;
  }

  std::array<std::uint64_t, 512> words_;
  std::size_t size_ = 0;
  std::uint64_t hash_ = 0;
  bool records_graph_ = false, is_float32_ = false;
};

}  // namespace foveal::python
