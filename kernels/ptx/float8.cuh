// Conversion from 8-bit floats (sm_89).
#pragma once

#include "core/types.hpp"

namespace foveal::ptx {

// Four e4m3 bytes as four float16, in the same order.
FOVEAL_INLINE Words2 widen_e4m3(u32 bytes) {
  Words2 wide;
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.rn.f16x2.e4m3x2 %0, l; cvt.rn.f16x2.e4m3x2 %1, h;}"
      : "=r"(wide.x), "=r"(wide.y)
      : "r"(bytes));
  return wide;
}

}  // namespace foveal::ptx
