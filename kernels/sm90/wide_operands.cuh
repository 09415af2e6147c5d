// Products whose operands are too deep for one buffer, and come through a ring in pieces.
#pragma once

#include "sm90/product.cuh"
#include "sm90/tile.cuh"

namespace foveal::sm90 {

// A consumer's side of a ring of operands. It starts each stage's product before it waits for the one before.
template <int Stages>
class OperandReader {
 public:
  FOVEAL_INLINE explicit OperandReader(const Pipeline<Stages>& ring) : ring_(ring) {}

  // Returns the stage.
  FOVEAL_INLINE int wait_full() const {
    ring_.wait_full();
    return ring_.stage();
  }
  FOVEAL_INLINE void product_started() {
    ptx::wgmma_wait<1>();
    if (busy_) ring_.release_previous();
    ring_.advance();
    busy_ = true;
  }
  template <class... Fragments>
  FOVEAL_INLINE void finish(Fragments&... fragments) {
    await<0>(fragments...);
    ring_.release_previous();
    busy_ = false;
  }

 private:
  Pipeline<Stages> ring_;
  bool busy_ = false;
};

}  // namespace foveal::sm90
