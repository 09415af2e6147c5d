#include "python/arguments.hpp"

#include "cuda/device.hpp"
#include "python/options.hpp"

namespace foveal::python {
namespace {

Tensor plane_of(const Tensor& stacked, std::int64_t plane) {
  const std::int64_t item_bytes = stacked.dtype == DType::kFloat64 ? sizeof(double) : sizeof(float);
  void* data = stacked.data == nullptr
                   ? nullptr
                   : static_cast<std::byte*>(stacked.data) + plane * stacked.strides[0] * item_bytes;
  return {data, stacked.dtype, stacked.shape.subspan(1), stacked.strides.subspan(1)};
}

// An append would go to the copy that was read in its place.
void check_is_not_negated(nb::handle cache) {
  if (look_at(cache) && is_negated(cache))
    throw InvalidValue(
        "A cache is lazily negated, so nothing can be appended to it; pass its resolve_neg().");
}

// The backward pass that autograd will probably ask for. It is only recorded, so each tensor stands in for
// its own gradient.
void foresee_backward(const Request& forward) {
  const nb::gil_scoped_acquire locked;
  nb::list gradients;
  bool has_any = false;
  for (const nb::handle tensor : forward.tensors) {
    const bool is_wanted = !tensor.is_none() && requires_grad(tensor);
    gradients.append(is_wanted ? tensor : nb::none());
    has_any = has_any || is_wanted;
  }
  if (!has_any) return;
  const nb::tuple given = nb::make_tuple(forward.out, nb::none(), nb::tuple(gradients));
  TorchCall torch;
  with_arguments(torch, {forward.options, forward.tensors, forward.out, forward.statistics, given},
                 [](const Arguments& a, const Context& context) {
                   Inputs inputs = a.inputs;
                   inputs.tile_maps = nullptr;  // planning would allocate there
                   backward(inputs, a.outputs, a.gradients.value(), context);
                 });
}

}  // namespace

Arguments::Arguments(TorchCall& torch, const Request& request)
    : torch(torch), tensors(request.tensors), has_cache(!request.cache.is_none()) {
  request.only_appends() ? read_append(*this, request.options) : read_inputs(*this, request.options);
  if (has_cache) read_cache(*this, nb::cast<nb::tuple>(request.cache));
  if (cache.new_k) {
    check_is_not_negated(tensors[1]);
    check_is_not_negated(tensors[2]);
  }
  if (request.out.is_none()) return;
  if (has_cache && look_at(request.out) && is_negated(request.out))
    throw InvalidValue("out is lazily negated, so nothing can be written to it; pass its resolve_neg().");
  outputs.out = torch.read("out", request.out);
  if (!request.statistics.is_none()) {
    const Tensor stacked = torch.read("lse", request.statistics);
    if (stacked.shape.empty())
      throw InvalidValue("lse has no axes; pass the one that the forward pass returned.");
    std::int64_t planes = stacked.shape[0];
    if (has_max_scores && planes > 0) outputs.max_scores = plane_of(stacked, --planes);
    if (planes > 0) outputs.lse = plane_of(stacked, 0);
    if (planes > 1) outputs.lse_residual = plane_of(stacked, 1);
  }
  if (const nb::handle given = request.given; !given.is_none())
    read_gradients(*this, given[0], given[1], nb::cast<nb::tuple>(given[2]));
}

Tensor Arguments::read_next(const char* name) { return torch.read(name, item(tensors, next_tensor++)); }

void run_afresh(TorchCall& torch, const Request& request) {
  const bool only_appends = request.only_appends();
  with_arguments(torch, request, [&](const Arguments& a, const Context& context) {
    if (only_appends) return append_to_cache(a.inputs.k, a.inputs.v, a.cache, a.inputs.layout, context);
    if (a.has_cache) return forward_with_cache(a.inputs, a.cache, a.outputs, context);
    if (a.gradients) return backward(a.inputs, a.outputs, *a.gradients, context);
    const cuda::Foresight foresight([&] {
      if (a.outputs.lse) foresee_backward(request);
    });
    forward(a.inputs, a.outputs, context);
  });
}

}  // namespace foveal::python
