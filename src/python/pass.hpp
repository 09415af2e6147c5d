// One pass, as the front end hands it over.
#pragma once

#include "python/arguments.hpp"

namespace foveal::python {

struct Pass {
  nb::tuple options, tensors;
  nb::handle out, statistics;
  // None in the forward pass. Else (the gradient of out, the gradient of lse, the tensors to fill).
  nb::handle given;
};

// Calls `action(inputs, outputs, gradients, context)` without the GIL.
template <class Action>
auto with_pass(TorchCall& torch, const Pass& pass, Action action) {
  Arguments arguments(torch, pass.options, pass.tensors);
  arguments.read_outputs(pass.out, pass.statistics);
  if (!pass.given.is_none())
    arguments.read_gradients(pass.given[0], pass.given[1], nb::cast<nb::tuple>(pass.given[2]));
  const Context context = torch.context();
  const nb::gil_scoped_release unlocked;
  return action(arguments.inputs, arguments.outputs, arguments.gradients ? &*arguments.gradients : nullptr,
                context);
}

inline void run_afresh(TorchCall& torch, const Pass& pass) {
  with_pass(torch, pass,
            [](const Inputs& inputs, const Outputs& outputs, const GradientTensors* gradients,
               const Context& context) {
              gradients != nullptr ? backward(inputs, outputs, *gradients, context)
                                   : forward(inputs, outputs, context);
            });
}

// Runs the pass from launches that are kept for its signature. False, with nothing run, if there are none.
bool run_kept(const Pass& pass);

}  // namespace foveal::python
