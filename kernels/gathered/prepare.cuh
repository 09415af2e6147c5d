// The pass before the first strip.
#pragma once

#include "gathered/params.hpp"
#include "work/query_pass.cuh"

namespace foveal::gathered {

template <int DimV, Variant V>
FOVEAL_INLINE void prepare_backward(const QueryPassParams& params) {
  prepare_queries<kStatisticsTile, DimV, V>(params,
                                            [](const auto& /*tile*/, int /*threads*/) {});  // dQ has no sums
}

}  // namespace foveal::gathered
