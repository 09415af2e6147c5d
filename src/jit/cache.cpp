// Compiled kernels, in memory and on disk.
//
// A file is the cubin, its whole key, and a checksum of both. The key is all that decides the cubin, so a
// folder can be filled on one machine and used on another. A file that is not right is compiled over.
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <mutex>
#include <new>
#include <shared_mutex>
#include <system_error>
#include <thread>
#include <unordered_map>
#include <utility>

#include "jit/headers.hpp"
#include "jit/jit.hpp"
#include "jit/nvrtc.hpp"
#include "jit/system.hpp"

namespace foveal::jit {
namespace {

constexpr std::size_t kDigestLength = 16;
constexpr std::size_t kMaxNameInFile = 160;

// FNV-1a. Two keys with one digest cost a compile, and no more.
std::string digest(std::string_view bytes) {
  unsigned long long hash = 0xCBF29CE484222325ULL;
  for (const unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001B3ULL;
  char text[kDigestLength + 1];
  std::snprintf(text, sizeof(text), "%016llx", hash);
  return text;
}

std::string key_for(const std::string& text, const std::vector<std::string>& options) {
  std::string key = "\nnvrtc " + std::to_string(compiler().major) + "." + std::to_string(compiler().minor);
  for (const std::string& option : options) key += " " + option;
  return key + "\nheaders " + std::string(headers_digest()) + "\n" + text;
}

// The cubin, or nothing.
std::string unseal(std::string_view file, std::string_view key) {
  if (file.size() < key.size() + kDigestLength) return {};
  const std::string_view body = file.substr(0, file.size() - kDigestLength);
  if (!body.ends_with(key) || !file.ends_with(digest(body))) return {};
  return std::string(body.substr(0, body.size() - key.size()));
}

struct Entry {
  std::mutex making;  // a second thread waits for the first, rather than compile too
  std::string cubin;
};

struct Memory {
  std::mutex mutex;
  std::unordered_map<std::string, Entry> entries;
};

// Shared by all who are inside the cache or the compiler. A fork waits for them, so that the child inherits
// no lock whose holder it lacks.
std::shared_mutex busy;
[[maybe_unused]] const bool kForkGuarded =
    (on_fork([] { busy.lock(); }, [] { busy.unlock(); }, [] { new (&busy) std::shared_mutex; }), true);

std::atomic<bool> is_exiting{false};
std::atomic<int> compiles{0};

Entry& entry_for(const std::string& key) {
  static Memory* const memory = new Memory;  // never destroyed: a thread may be compiling at exit
  const std::lock_guard lock(memory->mutex);
  return memory->entries[key];
}

// A kernel, with all that the environment decides about it.
struct Order {
  Order(std::string kernel, std::string source, int capability)
      : name(std::move(kernel)), text(std::move(source)), options(options_for(capability)) {}

  std::string name, text;
  std::vector<std::string> options;
  std::string key = key_for(text, options);
  std::string folder = cache_folder();
  std::string file = name.substr(0, kMaxNameInFile) + "-" + digest(key) + ".cubin";

  std::string read() const {
    return folder.empty() ? "" : unseal(read_trusted_file(folder + "/" + file).value_or(""), key);
  }
};

enum class Need { kNow, kOnDisk, kLater };

// The caller shares `busy`.
std::string obtain(const Order& order, Need need) {
  const bool must_store = need == Need::kOnDisk;
  const auto& [name, text, options, key, folder, file] = order;
  Entry& entry = entry_for(key);
  const std::lock_guard lock(entry.making);
  if (!entry.cubin.empty() && !must_store) return entry.cubin;
  if (std::string stored = order.read(); !stored.empty()) return entry.cubin = std::move(stored);

  if (entry.cubin.empty() && need != Need::kLater) ++compiles;
  if (entry.cubin.empty()) entry.cubin = run_nvrtc(name, text, options).cubin;
  const std::string body = entry.cubin + key;
  std::error_code error = std::make_error_code(std::errc::no_such_file_or_directory);
  if (!folder.empty()) error = write_whole_file(folder, file, body + digest(body));
  // A file system may impose its own owner or mode.
  if (must_store && !error && !read_trusted_file(folder + "/" + file)) {
    throw std::system_error(std::make_error_code(std::errc::permission_denied),
                            "Others can write to the files in " + folder +
                                ", so no kernel there would be used; set FOVEAL_CACHE_DIR to another folder");
  }
  if (must_store && error) {
    throw std::system_error(error, "Kernels cannot be stored in " + (folder.empty() ? "~/.cache" : folder) +
                                       "; make room there, or set FOVEAL_CACHE_DIR to another folder");
  }
  return entry.cubin;
}

}  // namespace

std::string cache_folder() {
  if (std::string chosen = environment("FOVEAL_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const std::string base = environment("XDG_CACHE_HOME"); !base.empty()) return base + "/foveal";
  if (const std::string home = environment("HOME"); !home.empty()) return home + "/.cache/foveal";
  if (const std::string base = environment("LOCALAPPDATA"); !base.empty()) return base + "/foveal";
  return {};
}

std::string cubin(const std::string& name, const std::string& text, int capability) {
  const Order order(name, text, capability);
  const std::shared_lock not_forking(busy);
  return obtain(order, Need::kNow);
}

bool must_compile(const std::string& name, const std::string& text, int capability) {
  const Order order(name, text, capability);
  const std::shared_lock not_forking(busy);
  Entry& entry = entry_for(order.key);
  const std::lock_guard lock(entry.making);
  if (entry.cubin.empty()) entry.cubin = order.read();
  return entry.cubin.empty();
}

void compile_ahead(const std::vector<std::pair<std::string, std::string>>& kernels, int capability,
                   std::size_t threads) {
  const auto orders = std::make_shared<std::vector<Order>>();
  for (const auto& [name, text] : kernels) orders->emplace_back(name, text, capability);
  const auto next = std::make_shared<std::atomic<std::size_t>>(0);
  const auto work = [orders, next](bool is_first) {
    std::this_thread::sleep_for((is_first ? 2 : 3) * kHeadStart);  // after all that the caller waits for
    for (std::size_t n = (*next)++; n < orders->size(); n = (*next)++) {
      const std::shared_lock not_forking(busy);
      try {
        if (!is_exiting) obtain((*orders)[n], Need::kLater);
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      }
    }
  };
  for (std::size_t n = 0; n < std::min(threads, orders->size()); ++n) std::thread(work, n == 0).detach();
}

void stop_compiling_ahead() {
  is_exiting = true;
  const std::lock_guard idle(busy);
}

void store(const std::string& name, const std::string& text, int capability) {
  const Order order(name, text, capability);
  const std::shared_lock not_forking(busy);
  obtain(order, Need::kOnDisk);
}

int compile_count() { return compiles; }

Compiled compile_verbosely(const std::string& name, const std::string& text, int capability) {
  std::vector<std::string> options = options_for(capability);
  options.emplace_back("--ptxas-options=-v");
  const std::shared_lock not_forking(busy);
  ++compiles;
  return run_nvrtc(name, text, options);
}

}  // namespace foveal::jit
