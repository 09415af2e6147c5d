// How mask and score functions cross the API: an expression graph as text, and its run-time arguments.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "foveal/export.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

// A traced function. expression.hpp makes one from C++; docs/cpp.md gives the grammar of `graph`.
struct Function {
  std::string graph;            // empty: no function
  std::vector<Tensor> tensors;  // what it captures, on the device of q
  std::vector<std::int64_t> integers;
  std::vector<double> reals;
};

// Keeps the exact tile maps of one mask between calls. Its owner makes a new one when the mask changes.
class FOVEAL_API TileMapStore {
 public:
  struct Entry {
    std::string key;
    void* data;
    bool filled;
  };

  // `allocate` returns memory on the mask's device, aligned to 256 bytes, that lives as long as the store.
  explicit TileMapStore(std::function<void*(std::size_t bytes)> allocate) : allocate_(std::move(allocate)) {}

  // The entry for `key`, made unfilled if it is new.
  Entry find(const std::string& key, std::size_t bytes);
  void mark_filled(const std::string& key);

 private:
  std::function<void*(std::size_t)> allocate_;
  std::mutex mutex_;
  std::list<Entry> entries_;
};

}  // namespace foveal
