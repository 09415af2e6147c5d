// What the tile choices of all tensor-core kernels have in common.
#pragma once

#include <algorithm>
#include <utility>

#include "core/variant.hpp"
#include "plan/mask_blocks.hpp"
#include "plan/plan.hpp"

namespace foveal::plan {

// What the choice depends on, beside the variant.
struct TileQuery {
  int dim, dim_v;  // padded to multiples of 8
  int seq_q, seq_kv;
  i64 units;        // heads times batch
  bool triangular;  // a diagonal bounds the keys
  bool has_score_function;
  bool packed, deterministic;
  int band;  // the most keys that a window leaves a query
  int sequences;
  int group;  // query heads for each key head
  MaskBlocks blocks;
  // Only the GPU knows how long documents are, packed or in a mask. So what follows is then a guess.
  bool has_documents = false;
  int longest_q = 0, longest_kv = 0;  // of the sequences or documents
  int seen = 0;                       // the keys of an average query
  bool bias_is_read_once = false;
  int bias_members = 1;  // neighbouring sequences or heads that have the same streamed bias
  int packed_heads = 1;  // then seq_q counts rows, and units groups of heads
  bool paged = false;    // its many small copies take longer to arrive
  bool gathers = false;  // the producer copies keys itself, which takes registers and deeper rings

  bool has_window() const { return band < seq_kv; }
  // Whether items differ much in length. Queries that follow a long history all see about as many keys.
  bool tapers() const { return triangular && i64{2} * seq_q > i64{seq_kv} * packed_heads; }
};

struct Wanted {
  bool dq, dk, dv;
  bool ds;     // any gradient but dV
  bool hooks;  // one that ScoreHooks::backpropagate hands out
};

// Equal tiles of at most `most`, where the length is short enough for the remainder to matter.
inline int fitted_tile(int length, int most, int step) {
  const int tiles = ceil_div(std::max(length, 1), most);
  return tiles > 2 ? most : round_up(ceil_div(std::max(length, 1), tiles), tiles == 1 ? 16 : step);
}

// Loads from global memory and users' functions need registers beside the scores.
inline bool is_heavy(const TileQuery& query, const Variant& variant) {
  return query.has_score_function || variant.biases > (variant.streams_bias() ? 1 : 0);
}

template <class Config>
int shared_bytes(const Config& config, const Variant& variant) {
  return typename Config::Layout{config, variant}.bytes;
}

// Whether that many blocks of that much shared memory fit one multiprocessor.
inline bool has_room(const DeviceFacts& device, int bytes, int blocks) {
  constexpr int kReserved = 1024;  // for each block
  return bytes + kReserved <= (device.shared_bytes + kReserved) / blocks;
}

}  // namespace foveal::plan
