// The run-time side of users' mask and score functions, and the shape of the code generated from them.
#pragma once

#include "core/problem.hpp"

namespace foveal {

// Captured tensors and numbers. The host packs them, and the generated code knows where each one lies.
struct FunctionArguments {
  static constexpr int kSlots = 120;

  union Slot {
    i64 integer;
    int halves[2];
    double real;
    float single;
    void* pointer;
  };
  Slot slot[kSlots] = {};
  u64 pointer_bits[2] = {};  // one for each slot, for whoever moves a plan

  FOVEAL_INLINE void set_pointer(int n, void* pointer) {
    slot[n].pointer = pointer;
    pointer_bits[n / 64] |= u64{1} << n % 64;
  }
};

// The printer emits a struct `Functions` with these members. Positions include their offsets, and may lie
// outside the problem by up to a tile: every lookup is clamped.
struct NoFunctions {
  static constexpr bool kMask = false;
  static constexpr bool kSelects = false;  // the problem has a Selection
  // With either of these, `mask` is the AND of a quicker form and of `rest_of_mask`, which has the same
  // parameters. The form is a BoxMask, or `query_label(arguments, b, h, i) == key_label(arguments, b, h, j)`.
  static constexpr int kBoxAxes = 0;
  static constexpr bool kLabels = false;
  static constexpr bool kScore = false;
  static constexpr bool kCapturedGradients = false;
  // How many scores a loop over a fragment takes in one turn; 0 is all of them.
  static constexpr int kMaskUnroll = 0, kScoreUnroll = 0, kGradientUnroll = 0;

  static FOVEAL_INLINE bool mask(const FunctionArguments& /*arguments*/, int /*b*/, int /*h*/, int /*i*/,
                                 int /*j*/) {
    return true;
  }
  template <class Real>
  static FOVEAL_INLINE Real score(const FunctionArguments& /*arguments*/, Real score, int /*b*/, int /*h*/,
                                  int /*i*/, int /*j*/) {
    return score;
  }
  // Gathers terms of captured tensors' gradients. One serves scores of the same b and h; after them, the
  // whole warp calls `flush`.
  struct CapturedSums {
    FOVEAL_INLINE void flush() const {}
  };
  // Returns `upstream` times the derivative by `score`, and adds the score's terms to `sums`. If `upstream`
  // is zero it returns zero and adds nothing, whatever `score` is.
  template <class Real, class Sums>
  static FOVEAL_INLINE Real score_gradient(const FunctionArguments& /*arguments*/, Real /*score*/,
                                           Real upstream, int /*b*/, int /*h*/, int /*i*/, int /*j*/,
                                           Sums& /*sums*/) {
    return upstream;
  }
};

}  // namespace foveal
