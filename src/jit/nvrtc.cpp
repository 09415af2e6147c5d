#include "jit/nvrtc.hpp"

#include <algorithm>
#include <atomic>
#include <memory>
#include <stdexcept>

#include "jit/headers.hpp"
#include "jit/system.hpp"

namespace foveal::jit {
namespace {

// The first with C++20, vector atomics, and kernel parameters past 4 KiB.
constexpr int kOldestVersion = 1201;
constexpr const char* kRemedy =
    "install NVRTC 12.1 or later (it comes with torch's CUDA builds, or with `pip install "
    "nvidia-cuda-nvrtc`), or set FOVEAL_NVRTC to the library's path";

using Program = void*;

// What even an NVRTC that is too old can tell.
struct Identity : Compiler {
  Library library;
  FOVEAL_IMPORT(int, nvrtcVersion, int* major, int* minor);

  int number() const { return 100 * major + minor; }
  std::string version() const { return std::to_string(major) + "." + std::to_string(minor); }
};

struct Nvrtc : Identity {
  FOVEAL_IMPORT(int, nvrtcGetNumSupportedArchs, int* count);
  FOVEAL_IMPORT(int, nvrtcGetSupportedArchs, int* capabilities);
  FOVEAL_IMPORT(const char*, nvrtcGetErrorString, int result);
  FOVEAL_IMPORT(int, nvrtcCreateProgram, Program*, const char* text, const char* name, int headers,
                const char* const* texts, const char* const* names);
  FOVEAL_IMPORT(int, nvrtcDestroyProgram, Program*);
  FOVEAL_IMPORT(int, nvrtcCompileProgram, Program, int count, const char* const* options);
  FOVEAL_IMPORT(int, nvrtcGetProgramLogSize, Program, std::size_t* bytes);
  FOVEAL_IMPORT(int, nvrtcGetProgramLog, Program, char* log);
  FOVEAL_IMPORT(int, nvrtcGetCUBINSize, Program, std::size_t* bytes);
  FOVEAL_IMPORT(int, nvrtcGetCUBIN, Program, char* cubin);

  void check(int result) const {
    if (result != 0) throw std::runtime_error(std::string("NVRTC failed: ") + nvrtcGetErrorString(result));
  }
};

std::atomic<std::string (*)()> compiler_finder{nullptr};

std::vector<std::string> candidates() {
  if (std::string chosen = environment("FOVEAL_NVRTC"); !chosen.empty()) return {chosen};
  const auto finder = compiler_finder.load();
  if (std::string found = finder ? finder() : ""; !found.empty()) return {found};
  if (kWindows) return {"nvrtc64_130_0.dll", "nvrtc64_120_0.dll"};
  return {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so", "/usr/local/cuda/lib64/libnvrtc.so"};
}

Nvrtc open() {
  Library library;
  std::string why;
  for (const std::string& path : candidates()) {
    if (!library) library = Library::open(path, why);
  }
  if (!library) throw std::runtime_error(std::string("NVRTC was not found; ") + kRemedy + ". " + why);

  Identity found{{}, library};
  found.nvrtcVersion(&found.major, &found.minor);
  found.path = library.path_of("nvrtcVersion");
  if (found.number() < kOldestVersion) {
    throw std::runtime_error("NVRTC " + found.version() + " at " + found.path + " is too old; " + kRemedy +
                             ".");
  }
  Nvrtc api{found};

  // NVRTC opens its builtins by bare name, which finds a wheel's copy only if that is loaded already.
  Library::open(api.path.substr(0, api.path.rfind('/') + 1) + "libnvrtc-builtins.so." + api.version(), why);

  int count = 0;
  api.check(api.nvrtcGetNumSupportedArchs(&count));
  api.capabilities.resize(count);
  api.check(api.nvrtcGetSupportedArchs(api.capabilities.data()));
  return api;
}

// No lock: the finder may wait for Python's, whose holder may be on its way here.
const Nvrtc& nvrtc() {
  static std::atomic<const Nvrtc*> opened{nullptr};
  const Nvrtc* known = opened;
  if (known) return *known;
  auto fresh = std::make_unique<const Nvrtc>(open());
  return opened.compare_exchange_strong(known, fresh.get()) ? *fresh.release() : *known;
}

}  // namespace

const Compiler& compiler() { return nvrtc(); }
void set_compiler_finder(std::string (*finder)()) { compiler_finder = finder; }

std::string target(int capability) {
  const Nvrtc& api = nvrtc();
  // A cubin for x.0 runs on every GPU of that major version. One for another minor version need not: 8.7 and
  // 10.1 are embedded GPUs, whose cubins no other GPU loads.
  int best = 0;
  for (const int known : api.capabilities) {
    if (known == capability || known == capability / 10 * 10) best = std::max(best, known);
  }
  if (best != 0) return "sm_" + std::to_string(best) + (best == 90 ? "a" : "");

  const std::string gpu = " for a GPU of compute capability " + std::to_string(capability / 10) + "." +
                          std::to_string(capability % 10);
  if (!api.capabilities.empty() && capability < api.capabilities.front()) {
    throw std::runtime_error(
        "NVRTC " + api.version() + " is too new" + gpu +
        ". Install a build of torch for CUDA 12, or `pip install nvidia-cuda-nvrtc-cu12` "
        "and set FOVEAL_NVRTC to its library.");
  }
  throw std::runtime_error(
      "NVRTC " + api.version() + " is too old" + gpu +
      ". Install a build of torch for a later CUDA, or set FOVEAL_NVRTC to a later library.");
}

std::vector<std::string> options_for(int capability) {
  std::vector<std::string> options = {"-arch=" + target(capability), "-std=c++20", "-default-device"};
  // Leaves out the declarations of textures and of the CUDA runtime.
  if (nvrtc().number() >= 1204) options.emplace_back("-minimal");
  // NVRTC's own cache would start the driver, and hides ptxas's log.
  if (nvrtc().number() >= 1209) options.emplace_back("--no-cache");
  if (environment("FOVEAL_LINEINFO") == "1") options.emplace_back("-lineinfo");
  return options;
}

Compiled run_nvrtc(const std::string& name, const std::string& text,
                   const std::vector<std::string>& options) {
  const Nvrtc& api = nvrtc();
  std::vector<const char*> header_texts, header_paths, arguments;
  for (const Header& header : headers()) {
    header_texts.push_back(header.text);
    header_paths.push_back(header.path);
  }
  arguments.reserve(options.size());
  for (const std::string& option : options) arguments.push_back(option.c_str());

  Program program = nullptr;
  api.check(api.nvrtcCreateProgram(&program, text.c_str(), (name + ".cu").c_str(),
                                   static_cast<int>(header_texts.size()), header_texts.data(),
                                   header_paths.data()));
  const std::unique_ptr<Program, int (*)(Program*)> owner(&program, api.nvrtcDestroyProgram);
  const int result = api.nvrtcCompileProgram(program, static_cast<int>(arguments.size()), arguments.data());

  Compiled compiled;
  std::size_t bytes = 0;
  api.check(api.nvrtcGetProgramLogSize(program, &bytes));
  compiled.log.resize(bytes);
  api.check(api.nvrtcGetProgramLog(program, compiled.log.data()));
  if (bytes > 0) compiled.log.pop_back();
  if (result != 0) {
    throw std::runtime_error("NVRTC " + api.version() + " could not compile " + name + " (" +
                             api.nvrtcGetErrorString(result) + "):\n" + compiled.log + "\nThe source:\n" +
                             text);
  }
  api.check(api.nvrtcGetCUBINSize(program, &bytes));
  compiled.cubin.resize(bytes);
  api.check(api.nvrtcGetCUBIN(program, compiled.cubin.data()));
  return compiled;
}

}  // namespace foveal::jit
