// foveal._core.runtime: the compiler, its cache and the devices, for the command line and the tests.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "cuda/device.hpp"
#include "jit/jit.hpp"

namespace foveal::python {

namespace nb = nanobind;
using namespace nb::literals;

namespace {

std::string find_nvrtc() {
  const nb::gil_scoped_acquire locked;
  return nb::cast<std::string>(nb::module_::import_("foveal._runtime._nvrtc").attr("find")());
}

void bind_compiler(nb::module_& m) {
  jit::set_compiler_finder(find_nvrtc);
  Py_AtExit(jit::stop_compiling_ahead);
  nb::class_<jit::Compiler>(m, "Compiler")
      .def_ro("path", &jit::Compiler::path)
      .def_ro("major", &jit::Compiler::major)
      .def_ro("minor", &jit::Compiler::minor)
      .def_ro("capabilities", &jit::Compiler::capabilities);
  m.def("compiler", jit::compiler, nb::rv_policy::reference);
  m.def("target", jit::target);
  m.def("cache_folder", jit::cache_folder);
  m.def("compile_count", jit::compile_count);
  m.def(
      "cubin",
      [](const std::string& name, const std::string& text, int capability) {
        std::string cubin;
        {
          const nb::gil_scoped_release unlocked;
          cubin = jit::cubin(name, text, capability);
        }
        return nb::bytes(cubin.data(), cubin.size());
      },
      "name"_a, "text"_a, "capability"_a = 90);
  m.def("compile_ahead", jit::compile_ahead);
  m.def("store", jit::store, nb::call_guard<nb::gil_scoped_release>());
  m.def(
      "compile_verbosely",
      [](const std::string& name, const std::string& text, int capability) {
        jit::Compiled compiled;
        {
          const nb::gil_scoped_release unlocked;
          compiled = jit::compile_verbosely(name, text, capability);
        }
        return nb::make_tuple(nb::bytes(compiled.cubin.data(), compiled.cubin.size()), compiled.log);
      },
      "name"_a, "text"_a, "capability"_a = 90);
}

void bind_devices(nb::module_& m) {
  using plan::DeviceFacts;
  const DeviceFacts h100;
  nb::class_<DeviceFacts>(m, "DeviceFacts")
      .def(nb::init<int, int, int, i64>(), "capability"_a = h100.capability,
           "multiprocessors"_a = h100.multiprocessors, "shared_bytes"_a = h100.shared_bytes,
           "l2_bytes"_a = h100.l2_bytes)
      .def_ro("capability", &DeviceFacts::capability)
      .def_ro("multiprocessors", &DeviceFacts::multiprocessors)
      .def_ro("shared_bytes", &DeviceFacts::shared_bytes)
      .def_ro("l2_bytes", &DeviceFacts::l2_bytes);
  m.def("device_facts", [](int ordinal) { return DeviceFacts(cuda::gpu(ordinal).facts); });
  m.def("device_facts", [](int ordinal, std::uintptr_t stream) {
    return DeviceFacts(cuda::gpu(ordinal, reinterpret_cast<void*>(stream)).facts);
  });
  m.def("driver_version", cuda::driver_version);

  m.def("record", [](const DeviceFacts& facts, const nb::callable& calls) {
    cuda::Recording recording{facts, {}};
    struct Stop {
      ~Stop() { cuda::record_into(nullptr); }
    } const stop;
    cuda::record_into(&recording);
    calls();
    nb::list sources;
    for (const plan::Launch& launch : recording.launches) {
      const plan::KernelSource source = launch.source();
      sources.append(nb::make_tuple(source.name, source.text));
    }
    return sources;
  });
  m.def("override_tiles", cuda::override_tiles);
  // The address of a cuda::Device, or 0.
  m.def("emulate_with",
        [](std::uintptr_t device) { cuda::emulate_with(reinterpret_cast<cuda::Device*>(device)); });
}

using Buffer = std::pair<std::uintptr_t, int>;  // address, bytes
// The members of a MapRequest, with the box as (columns, rows).
using MapFields = std::tuple<std::size_t, std::uintptr_t, int, std::array<u64, 4>, std::array<u64, 3>,
                             std::pair<u32, u32>, int>;

void* pointer_to(std::uintptr_t address) { return reinterpret_cast<void*>(address); }

// Runs one kernel of the conformance tests on the default stream. It reads `input` and writes `output`.
void launch_kernel(int device, const std::string& name, const std::string& text, int blocks, int threads,
                   int shared_bytes, const nb::bytes& parameters, const std::vector<MapFields>& maps,
                   Buffer input, Buffer output) {
  const auto view_of = [](Buffer buffer) {
    return View{
        .data = pointer_to(buffer.first), .column_stride = 1, .columns = buffer.second, .type = Scalar::kU8};
  };
  Call call;
  call.resources.device = device;
  call.problem.batch = call.problem.heads = 1;
  call.problem.q = view_of(input);
  call.problem.out = view_of(output);
  plan::Plan plan;
  plan::Launch& launch = plan.launches.emplace_back();
  launch = {name + text, [&] { return plan::KernelSource{name, text}; }, blocks, threads, shared_bytes};
  const auto* bytes = static_cast<const std::byte*>(parameters.data());
  launch.parameters.assign(bytes, bytes + parameters.size());
  for (const auto& [offset, data, type, extent, stride, box, swizzle] : maps) {
    if (offset + sizeof(TensorMap) > parameters.size())
      throw nb::value_error("A map lies past the parameters.");
    launch.maps.push_back({offset,
                           pointer_to(data),
                           static_cast<Scalar>(type),
                           {extent[0], extent[1], extent[2], extent[3]},
                           {stride[0], stride[1], stride[2]},
                           box.first,
                           box.second,
                           swizzle});
  }
  cuda::run_plan(call, plan);
}

}  // namespace

void bind_runtime(nb::module_& core) {
  nb::module_ m = core.def_submodule("runtime");
  m.attr("version") = FOVEAL_VERSION;
  bind_compiler(m);
  bind_devices(m);
  m.def("launch", launch_kernel);
}

}  // namespace foveal::python
