#include "plan/tiles.hpp"

namespace foveal::plan {
namespace {

std::map<std::string, int> overrides;

}  // namespace

void override_tiles(std::map<std::string, int> members) { overrides = std::move(members); }

void override_members(const char* prefix, Members members) {
  if (overrides.empty()) return;
  for (const auto& [name, member] : members) {
    const auto found = overrides.find(std::string(prefix) + name);
    if (found != overrides.end()) *member = found->second;
  }
}

}  // namespace foveal::plan
