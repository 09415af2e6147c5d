// What foveal throws, beside std::runtime_error for a failure of the driver or the compiler.
#pragma once

#include <stdexcept>

#include "foveal/export.hpp"

namespace foveal {

// An argument has the wrong value or shape. Python sees ValueError.
struct FOVEAL_API InvalidValue : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// An argument has the wrong type. Python sees TypeError.
struct FOVEAL_API InvalidType : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// The call is valid, but no kernel computes it yet. Python sees NotImplementedError.
struct FOVEAL_API Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace foveal
