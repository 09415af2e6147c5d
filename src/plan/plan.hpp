// A plan: the launches that compute one call. Making it touches no hardware.
#pragma once

#include <cstddef>
#include <cstring>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/types.hpp"
#include "plan/pointers.hpp"
#include "problem/call.hpp"

namespace foveal::plan {

// What a user or the sweep tool decides in the planner's place.
struct Overrides {
  using Values = std::map<std::string, int>;
  using Members = std::initializer_list<std::pair<const char*, int*>>;

  std::string_view family;  // FOVEAL_KERNELS
  const Values* values = nullptr;

  // Sets those of a config's members that `values` names after `prefix`.
  void apply(const char* prefix, Members members) const;
};

struct DeviceFacts {
  int capability = 90;  // 10 * major + minor
  int multiprocessors = 132;
  int shared_bytes = 232448;  // the most that one block can ask for
  i64 l2_bytes = 50 << 20;
  Overrides overrides = {};
};

struct KernelSource {
  std::string name;  // of the entry point, as profilers show it
  std::string text;  // a few lines that include the embedded headers and end in FOVEAL_KERNEL
};

// A tiled tensor map, to be encoded into the parameters. Out-of-range elements read as zero.
struct MapRequest {
  std::size_t parameter_offset = 0;  // of the TensorMap
  void* data = nullptr;
  Scalar type = Scalar::kF16;
  u64 extent[4] = {};        // column, row, head, batch
  u64 stride_bytes[3] = {};  // row, head, batch
  u32 box_columns = 0, box_rows = 0;
  int swizzle_bytes = 128;  // 0, 32, 64 or 128
};

// From Volta and CUDA 12.1 on.
constexpr std::size_t kMaxParameterBytes = 32764;

struct Launch {
  // Equal keys mean equal sources, so a call that hits the memory cache never prints its source.
  std::string key;
  std::function<KernelSource()> source;
  int blocks = 0, threads = 0, shared_bytes = 0;
  bool overlaps_previous = false;     // it calls ptx::wait_for_previous_kernel
  bool runs_beside_previous = false;  // and only at its end, since it needs none of that kernel's results
  std::vector<std::byte> parameters;
  std::vector<MapRequest> maps;
  const PointerList* pointers = nullptr;  // in `parameters`

  template <class Params>
  void set_parameters(const Params& params) {
    static_assert(std::is_trivially_copyable_v<Params> && sizeof(Params) <= kMaxParameterBytes);
    parameters.resize(sizeof(Params));
    std::memcpy(parameters.data(), &params, sizeof(Params));
    pointers = &pointers_of<Params>();
  }
};

// Hands out parts of the call's one allocation, which is made later.
class Workspace {
 public:
  static constexpr std::size_t kAlignment = 256;

  template <class T>
  T* take(i64 count) {
    const std::uintptr_t part = base + bytes_;
    bytes_ += round_up(static_cast<std::size_t>(count) * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(part);
  }
  std::size_t bytes() const { return bytes_; }
  // An empty workspace has no memory, but its parts must not pass for absent ones.
  static std::uintptr_t address_of(void* memory) {
    return memory != nullptr ? reinterpret_cast<std::uintptr_t>(memory) : kAlignment;
  }

  std::uintptr_t base = placeholder(0);

 private:
  std::size_t bytes_ = 0;
};

struct Plan {
  Workspace workspace;
  // Zeroed before the first launch.
  struct Clear {
    void* data;
    std::size_t bytes;
  };
  std::vector<Clear> clears;
  std::vector<Launch> launches;

  const char* family = "";
  int tile_q = 0, tile_kv = 0;
  std::vector<std::string> notes;
  std::optional<double> tiles_skipped;  // as in a Report

  // For memory that a launch zeroes.
  void spare_clearing(const void* data) {
    std::erase_if(clears, [data](const Clear& clear) { return clear.data == data; });
  }
};

// A pure function. Addresses matter only modulo 64, and enter parameters only as pointers, for a Relocation
// to move. One must give the plan its workspace before it runs.
Plan make_plan(const Call& call, const DeviceFacts& device);

Plan make_dropout_mask_plan(const Call& call, bool* keep);
Plan make_merge_plan(const Merge& merge);

}  // namespace foveal::plan
