// What a kernel must know about a call's options when it is compiled. It pays for nothing else.
#pragma once

#include "core/sequence.hpp"
#include "formula/factors.hpp"

namespace foveal {

enum class BiasGradient : u8 {
  kNone,
  kStreamed,    // dS itself, stored from shared memory by the copy engine
  kStored,      // one element for each score, stored from registers
  kSummed,      // atomic sums in float32, with any strides
  kSummedPairs  // the same, with queries contiguous and padded, two at a time
};

struct BiasKind {
  Scalar type = Scalar::kF16;
  bool by_query = false;      // its rows differ
  bool unit_columns = false;  // its column stride is 1
  BiasGradient gradient = BiasGradient::kNone;
  bool diagonal = false;  // it is a plan::RelativeBias
};

// Every member is one byte: the planner uses the bytes as a cache key.
struct Variant {
  Scalar element = Scalar::kF16;
  u8 batch_axes = 1;
  bool ragged = false;  // lengths or boundaries are read from memory
  bool cached = false;  // k and v are a cache
  bool mapped = false;  // a tile map says which tiles to skip
  bool mask_tensor = false;
  bool mask_by_query = false, mask_unit_columns = false;  // as for a bias
  bool mask_in_runs = false;                              // its rows are whole, aligned runs of 16 bytes
  // Scores are scaled before the row maximum is taken, and the maximum is subtracted before the change of
  // base. Otherwise one FMA does it all, which needs a positive scale and scores of moderate size.
  bool exact_scores = false;
  ScoreOptions options;
  bool alibi = false;
  bool alibi_gradient = false;
  bool sinks = false;
  bool dropout = false;
  bool dropout_straddles = false;  // the key offset is no multiple of a keep word
  bool exact_sums = false;         // small gradients are summed so that their order does not matter
  bool max_scores = false;         // each row's largest score is wanted
  u8 biases = 0;
  u8 streamed_bias = kMaxBiases;  // the one that comes through shared memory, if below `biases`
  u8 staged_bias = kMaxBiases;    // likewise one that all queries share, and comes as floats
  BiasKind bias[kMaxBiases];

  FOVEAL_INLINE constexpr Lengths lengths() const {
    return cached ? Lengths::kCached : ragged ? Lengths::kRagged : Lengths::kFixed;
  }
  // The mask tensor is a KeyMask.
  FOVEAL_INLINE constexpr bool masks_keys() const { return mask_tensor && !mask_by_query; }
  FOVEAL_INLINE constexpr bool streams_bias() const { return streamed_bias < biases; }
  FOVEAL_INLINE constexpr bool stages_bias() const { return staged_bias < biases; }
  // The 16-bit words of each of its elements.
  FOVEAL_INLINE constexpr int bias_words() const {
    return streams_bias() ? size_of(bias[streamed_bias].type) / 2 : 1;
  }
  FOVEAL_INLINE constexpr int streamed_gradient() const {
    for (int n = 0; n < biases; ++n) {
      if (bias[n].gradient == BiasGradient::kStreamed) return n;
    }
    return -1;
  }
};

// The base of a list of where a kernel's buffers lie. NVRTC cannot evaluate such a list as an aggregate.
template <class Config>
struct LayoutOf {
  Config c;
  Variant variant;

  FOVEAL_INLINE constexpr explicit LayoutOf(const Config& config, const Variant& given = {})
      : c(config), variant(given) {}
};

constexpr float kLog2E = 1.4426950408889634F;
constexpr float kLn2 = 0.6931471805599453F;

}  // namespace foveal
