// Source text to cubin, with NVRTC and a cache. It knows nothing of attention, and needs no GPU.
#pragma once

#include <chrono>
#include <string>
#include <utility>
#include <vector>

namespace foveal::jit {

struct Compiler {
  std::string path;
  int major = 0, minor = 0;
  std::vector<int> capabilities;  // that it compiles for, ascending
};

// Opens NVRTC at first use: the library that FOVEAL_NVRTC names, else the finder's, else the system's.
const Compiler& compiler();

// `finder` returns the path of an NVRTC library, or nothing. It is called with no lock held, on the thread
// that first needs the compiler.
void set_compiler_finder(std::string (*finder)());

// "sm_90a" for 90. Throws, saying what to install, if this NVRTC cannot compile for the GPU.
std::string target(int capability);

// `text` may include the embedded headers. From memory, else from the disk, else compiled.
std::string cubin(const std::string& name, const std::string& text, int capability);

// Whether `cubin` would have to run the compiler.
bool must_compile(const std::string& name, const std::string& text, int capability);

// NVRTC parses one program at a time, which is a tenth of its work. Programs that are compiled beside a more
// urgent one start this much later, so that it does not queue behind them.
constexpr std::chrono::milliseconds kHeadStart{30};

// Fills the cache with these kernels, as (name, text), on that many threads of its own. It returns at once,
// and ignores failures: whoever needs such a kernel meets them again.
void compile_ahead(const std::vector<std::pair<std::string, std::string>>& kernels, int capability,
                   std::size_t threads);
// Waits for those that have begun, and drops the rest. NVRTC must not be at work while the process exits.
void stop_compiling_ahead();

// Leaves the kernel on the disk, for other processes. Throws std::system_error if the folder cannot take it,
// where `cubin` carries on from memory.
void store(const std::string& name, const std::string& text, int capability);

// Empty if there is none.
std::string cache_folder();

// How many times this process has run the compiler, apart from `compile_ahead`.
int compile_count();

struct Compiled {
  std::string cubin;
  std::string log;
};

// Past the cache, with ptxas's account of registers and spills in the log.
Compiled compile_verbosely(const std::string& name, const std::string& text, int capability);

}  // namespace foveal::jit
