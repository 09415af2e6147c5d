// What the passes ask of the operating system about memory.
#pragma once

#include <span>

#include "problem/call.hpp"

namespace foveal::cpu {

// How many tiles of `bytes` each stay in a core's second-level cache, beside the keys that pass through it.
int tiles_in_cache(std::size_t bytes, int most);

// Results often lie in memory that the system has yet to provide. Left to page faults, that can take as long
// as the attention itself, and longer with more threads: heads lie side by side, so all fault on the same
// pages. This asks for such pages in bulk, each once. It changes no contents, and does nothing except on
// Linux.
void claim_fresh_pages(const Call& call, std::span<std::byte> workspace, int workers);

}  // namespace foveal::cpu
