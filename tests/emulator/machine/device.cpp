// The emulator as a cuda::Device: it compiles kernels with the host's compiler, and runs them on the machine.
#include "cuda/device.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

#include "regions.hpp"
#include "tensor_map.hpp"

namespace foveal::emulator {
namespace {

// What a shell command prints. Throws that if the command fails.
std::string output_of(const std::string& command) {
  FILE* pipe = popen((command + " 2>&1").c_str(), "r");
  if (pipe == nullptr) throw std::runtime_error("cannot run " + command);
  std::string output;
  std::array<char, 4096> buffer{};
  while (const std::size_t bytes = std::fread(buffer.data(), 1, buffer.size(), pipe))
    output.append(buffer.data(), bytes);
  if (pclose(pipe) != 0) throw std::runtime_error("emulator: " + command + "\n" + output.substr(0, 8000));
  return output;
}

std::string digest(const std::string& content) { return text("%016zx", std::hash<std::string>{}(content)); }

std::string quoted(const std::string& path) {
  std::string word = "'";
  for (const char c : path) word += c == '\'' ? "'\\''" : std::string(1, c);
  return word + "'";
}

// Other processes share the cache, so a file is made under a private name and then renamed.
void make_file(const std::string& path, const std::function<void(const std::string&)>& make) {
  static std::atomic<int> count;
  if (access(path.c_str(), R_OK) == 0) return;
  const std::string partial = path + text(".partial-%d-%d", getpid(), count++);
  make(partial);
  if (std::rename(partial.c_str(), path.c_str()) != 0) throw std::runtime_error("cannot write " + path);
}

struct Kernel {
  std::string name;
  const Entry* entry;
};

thread_local std::vector<Region> expected_regions;
std::mutex one_launch;  // all devices share the machine

class EmulatedDevice final : public cuda::Device {
 public:
  std::string compiler, cache;
  u64 seed = 0;

  void expect(const Call& call, const plan::Plan& plan) override {
    expected_regions = prepare_regions(call, plan);
  }

  // The key is the preprocessed text, so editing one kernel compiles no other again.
  std::string compile(const plan::KernelSource& source) override {
    const std::string path = cache + "/" + source.name + "-" + digest(source.text) + ".cpp";
    make_file(path, [&](const std::string& partial) {
      FILE* file = std::fopen(partial.c_str(), "w");
      const bool written = file != nullptr && std::fputs(source.text.c_str(), file) >= 0;
      if (file == nullptr || std::fclose(file) != 0 || !written)
        throw std::runtime_error("cannot write " + path);
    });
    const std::string command = compiler + text(" -D__CUDA_ARCH__=%d ", 10 * facts.capability) + quoted(path);
    std::string library =
        cache + "/" + source.name + "-" + digest(command + output_of(command + " -E")) + ".so";
    make_file(library, [&](const std::string& partial) { output_of(command + " -o " + quoted(partial)); });
    return library;
  }

  void* load(const std::string& image, const std::string& name) override {
    void* library = dlopen(image.c_str(), RTLD_NOW | RTLD_LOCAL);
    const void* entry = library != nullptr ? dlsym(library, name.c_str()) : nullptr;
    if (entry == nullptr) throw std::runtime_error(std::string("emulator: ") + dlerror());
    return new Kernel{name, static_cast<const Entry*>(entry)};
  }

  TensorMap encode(const plan::MapRequest& request) override {
    const EncodedMap encoded = encode_map(request);
    TensorMap map{};
    std::memcpy(map.opaque, &encoded, sizeof(encoded));
    return map;
  }

  void clear(void* data, std::size_t bytes, void* /*stream*/) override { std::memset(data, 0, bytes); }

  void launch(void* handle, const plan::Launch& launch, void* /*stream*/) override {
    const std::lock_guard lock(one_launch);
    const auto& [name, entry] = *static_cast<const Kernel*>(handle);
    try {
      check_launch(*entry, launch);
      std::vector<TensorMap> parameters(launch.parameters.size() / sizeof(TensorMap) +
                                        1);  // for its alignment
      std::memcpy(parameters.data(), launch.parameters.data(), launch.parameters.size());
      run_grid({*entry, launch.blocks, launch.threads, launch.shared_bytes,
                launch.overlaps_previous && facts.capability >= 90, launch.runs_beside_previous,
                parameters.data(), expected_regions, facts.multiprocessors, seed,
                std::getenv("FOVEAL_EMULATOR_STRICT") != nullptr});
    } catch (const std::runtime_error& fault) {
      throw std::runtime_error(text("emulator: %s (%d blocks of %d threads, seed %llu): ", name.c_str(),
                                    launch.blocks, launch.threads, seed) +
                               fault.what());
    }
  }

 private:
  void check_launch(const Entry& entry, const plan::Launch& launch) const {
    if (launch.threads < 1 || launch.threads > lesser(entry.max_threads, 1024)) {
      throw std::runtime_error(text("its launch bounds allow %d threads", entry.max_threads));
    }
    if (launch.shared_bytes < 0 || launch.shared_bytes > facts.shared_bytes) {
      throw std::runtime_error(
          text("it asks for %d bytes of shared memory, of %d", launch.shared_bytes, facts.shared_bytes));
    }
    if (std::ssize(launch.parameters) != entry.parameter_bytes) {
      throw std::runtime_error(
          text("it takes %d bytes of parameters and is given %zu; is the extension out of date?",
               entry.parameter_bytes, launch.parameters.size()));
    }
  }
};

}  // namespace

// The one device of this capability, with these settings from now on. `compiler` is a shell command.
extern "C" cuda::Device* foveal_emulated_device(const char* compiler, const char* cache, int capability,
                                                int multiprocessors, int shared_bytes, u64 seed) {
  static auto& devices = *new std::unordered_map<int, EmulatedDevice>;
  EmulatedDevice& device = devices[capability];
  device.compiler = compiler;
  device.cache = cache;
  device.seed = seed;
  device.facts.capability = capability;
  device.facts.multiprocessors = multiprocessors;
  device.facts.shared_bytes = shared_bytes;
  return &device;
}

// Frees what launches have left behind: a quarter of a megabyte for each thread that was resident.
extern "C" void foveal_free_emulated_memory() {
  const std::lock_guard lock(one_launch);
  Fiber::free_spare_stacks();
}

}  // namespace foveal::emulator
