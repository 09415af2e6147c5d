"""The commonest calls, on ordinary tensors and with no function, in as few steps as Python allows.

For small inputs the host's time is the whole time. This does what `gather` and `_autograd.run` would do, and
leaves anything unusual to them. On a GPU, the extension replays a pass whose shapes, strides and settings
it has seen, and allocates its results too.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._call import SEED, Options, Tensors, autocast, padded
from .._call._dispatch import is_batch_of_gradients, is_observed
from . import _passes
from ._autograd import differentiate
from ._seed import draw_seed, draw_seed_on_host

_is_autocasting = torch._C._is_any_autocast_enabled
_replay = _core.replay
_saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks

Scalars = dict[str, Any]  # fields of Options
Settings = tuple[Scalars, bool]  # and `transposes`


def attend(
    q: Any, k: Any, v: Any, others: Tensors, scalars: Scalars, dropout: float, transposes: bool
) -> Tensor | None:
    """The output, or None if the call must go the long way. Only for a call that nothing observes.

    `others` is empty, or the rest of the call's tensors, which the caller knows to be ordinary.
    With `transposes` the output is `out.transpose(1, 2).contiguous()`, with no copy and no node in the graph.
    """
    if not (type(q) is type(k) is type(v) is Tensor):
        return None
    if _is_autocasting() and not (
        q.is_cuda and q.dtype is k.dtype is v.dtype is torch.get_autocast_dtype("cuda")
    ):
        q, k, v = autocast(q), autocast(k), autocast(v)
    # A checkpoint may repeat this call the long way, as under a mode. Both must then save the same tensors.
    is_hooked = (transposes or dropout != 0.0) and _saving_hooks(True) is not None
    if is_hooked and transposes:
        out = attend(q, k, v, others, scalars, dropout, False)
        return None if out is None else out.transpose(1, 2).contiguous()
    tensors, seed = (q, k, v) + others, None  # noqa: RUF005
    if dropout != 0.0:
        scalars["dropout"] = dropout
        if is_hooked or (seed := draw_seed_on_host(q)) is None:
            if q.is_meta:
                return None
            slots = padded(tensors)
            tensors = (*slots[:SEED], draw_seed(q.device), *slots[SEED + 1 :])
    settings = (scalars, transposes)
    given = (tensors, settings)
    # Launched before the graph's node is made, so that the GPU works meanwhile.
    results = _replay(given, seed) or _forward(given, seed)
    if results is None or results[1] is None:
        return results and results[0]
    return _record((settings, seed, results), *tensors)


def _forward(given: tuple[Tensors, Settings], seed: int | None) -> Any:
    tensors, (scalars, transposes) = given
    if tensors[0].is_meta:
        return None
    options = Options(**scalars, seed=seed or 0)
    is_recorded = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
    out, statistics = _passes.results_for(options, tensors, is_recorded)
    if transposes:
        shape, dtype = out.transpose(1, 2).shape, out.dtype
        del out
        out = tensors[0].new_empty(shape, dtype=dtype)
    filled = out.transpose(1, 2) if transposes else out
    _passes.run_and_keep(given, (out, statistics), (), options, tensors, filled, statistics, None, None)
    return out, statistics


def _backward(given: tuple[Tensors, Any, tuple[bool, ...], Settings], seed: int | None) -> Tensors:
    saved, gradient, needs, (scalars, transposes) = given
    (out, statistics), tensors = saved[:2], saved[2:]
    options, wanted = Options(**scalars, seed=seed or 0), needs[1:]
    if transposes:
        out, gradient = out.transpose(1, 2), gradient.transpose(1, 2)
    is_plain = not (is_observed() or torch.is_grad_enabled()) and type(gradient) is Tensor
    if not is_plain or is_batch_of_gradients(gradient):
        return None, *differentiate((out, statistics, *tensors), options, wanted, gradient)[: len(tensors)]
    gradients = _core.usual_gradients(tensors, wanted) or _passes.new_gradients(tensors, wanted)
    results, to_fill = (None, *gradients), (gradient, None, gradients)
    _passes.run_and_keep(given, results, (), options, tensors, out, statistics, to_fill, None)
    return results


class _Shortcut(torch.autograd.Function):
    """Records a forward pass that has already run."""

    @staticmethod
    def forward(ctx: Any, done: tuple[Settings, int | None, Tensors], *tensors: Any) -> Any:
        ctx.settings, ctx.seed, results = done
        ctx.to_save = results + tensors  # all that `save_for_backward` does
        return results[0]

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        given = (ctx.saved_tensors, gradient, ctx.needs_input_grad, ctx.settings)
        return (not is_observed() and _replay(given, ctx.seed)) or _backward(given, ctx.seed)


# The engine calls the node's `apply`, which would first look for `backward`.
_Shortcut._backward_cls.apply = _Shortcut.backward  # type: ignore[attr-defined]
# Function.apply spends microseconds looking for torch.func, which `attend`'s caller has ruled out.
_record = super(torch.autograd.Function, _Shortcut).apply  # type: ignore[misc]
