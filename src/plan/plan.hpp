// A plan: the launches that compute one call. Making it touches no hardware.
#pragma once

#include <cstddef>
#include <cstring>
#include <functional>
#include <string>
#include <type_traits>
#include <vector>

#include "core/types.hpp"
#include "problem/call.hpp"

namespace foveal::plan {

struct DeviceFacts {
  int capability = 90;  // 10 * major + minor
  int multiprocessors = 132;
  int shared_bytes = 232448;  // the most that one block can ask for
  i64 l2_bytes = 50 << 20;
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
  bool overlaps_previous = false;  // it calls ptx::wait_for_previous_kernel
  std::vector<std::byte> parameters;
  std::vector<MapRequest> maps;

  template <class Params>
  void set_parameters(const Params& params) {
    static_assert(std::is_trivially_copyable_v<Params> && sizeof(Params) <= kMaxParameterBytes);
    parameters.resize(sizeof(Params));
    std::memcpy(parameters.data(), &params, sizeof(Params));
  }
};

// Hands out pieces of the call's one allocation. With no base it only measures: pieces then have
// made-up, non-null addresses.
class Workspace {
 public:
  static constexpr std::size_t kAlignment = 256;

  explicit Workspace(void* base = nullptr)
      : base_(base ? reinterpret_cast<std::uintptr_t>(base) : kAlignment) {}

  template <class T>
  T* take(i64 count) {
    const std::uintptr_t piece = base_ + bytes_;
    bytes_ += round_up(static_cast<std::size_t>(count) * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(piece);  // NOLINT(performance-no-int-to-ptr)
  }
  std::size_t bytes() const { return bytes_; }

 private:
  std::uintptr_t base_;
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
};

// A pure function. If the plan made with no workspace turns out to need one, make it again with one.
// Addresses matter only modulo 256, and enter parameters only as whole pointers: cuda::Replay moves them.
Plan make_plan(const Call& call, const DeviceFacts& device, void* workspace = nullptr);

Plan make_dropout_mask_plan(const Call& call, bool* keep);
Plan make_merge_plan(const Merge& merge);

}  // namespace foveal::plan
