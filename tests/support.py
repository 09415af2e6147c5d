"""What all tests share: the back end under test, the exact answer, and the one accuracy rule."""

import contextlib
import math
from dataclasses import dataclass

import pytest
import torch

import foveal
from foveal._api import _reference

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)


@dataclass(frozen=True)
class Backend:
    name: str  # "cpu", "cuda" or "emulator"

    @property
    def device(self):
        return "cuda" if self.name == "cuda" else "cpu"

    def only_on(self, *names):
        if self.name not in names:
            pytest.skip(f"only for {' and '.join(names)}")

    def sample(self, cases, count=6):
        """All the cases, or on the slow emulator about `count` of them, evenly spread."""
        cases = list(cases)
        return cases[:: math.ceil(len(cases) / count)] if self.name == "emulator" else cases

    # Values are drawn on the CPU, so that every back end sees the same ones.
    def randn(self, *shape, dtype=torch.float16):
        return torch.randn(shape, dtype=torch.float64 if dtype == torch.float64 else None).to(
            self.device, dtype
        )

    def coins(self, *shape, true=0.7):
        return (torch.rand(shape) < true).to(self.device)

    def ints(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def qkv(
        self, batch=2, seq_q=150, seq_kv=None, heads=2, kv_heads=None, dim=64, dim_v=None, dtype=torch.float16
    ):
        """In the default layout. `batch` is a size, or a tuple of them."""
        batch = batch if isinstance(batch, tuple) else (batch,)
        keys = (*batch, seq_q if seq_kv is None else seq_kv, kv_heads or heads)
        shapes = ((*batch, seq_q, heads, dim), (*keys, dim), (*keys, dim_v or dim))
        return tuple(self.randn(*shape, dtype=dtype) for shape in shapes)


class Capturing:
    """A score function that captures tensors, `make(*tensors)`, so that `check` can widen and watch them."""

    def __init__(self, make, *tensors):
        self.make, self.tensors = make, tensors


def _prepared(arguments, wanted, widen):
    """Fresh leaves for the float tensors among the arguments, and those of them that want gradients."""
    leaves = {}

    def prepare(name, label, value):
        if isinstance(value, Capturing):
            return value.make(*prepare(name, label, value.tensors))
        if isinstance(value, tuple):
            return tuple(prepare(name, f"{label}[{n}]", item) for n, item in enumerate(value))
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            return value
        leaf = value.detach().double() if widen else value.detach()
        if wanted is None or name in wanted:
            leaves[label] = leaf.requires_grad_()
        return leaf

    prepared = {name: prepare(name, name, value) for name, value in arguments.items()}
    return [prepared.pop(name) for name in "qkv"], prepared, leaves


def _pull_back(outputs, leaves, upstream):
    pairs = [(y, dy.to(y.dtype)) for y, dy in zip(outputs, upstream, strict=False) if y.requires_grad]
    if not pairs or not leaves:
        return [torch.zeros_like(leaf) for leaf in leaves]
    outputs, upstream = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, leaves, upstream, retain_graph=True, materialize_grads=True)


def _results(out, lse, leaves, upstream):
    gradients = _pull_back((out, lse), list(leaves.values()), upstream)
    return {"out": out.detach(), "lse": lse.detach()} | dict(zip(leaves, gradients, strict=True))


def _cancellation(steps, leaves, out_gradient, arguments):
    """The rule's `c` for each gradient. Autograd carries it from the padded batch to the gradient's shape."""
    if not leaves:
        return {}
    squared = out_gradient.double() ** 2
    q, k, v, weights = (x.detach() for x in (steps.q, steps.k, steps.v, steps.weights))
    scale = abs(arguments.get("scale", q.shape[-1] ** -0.5))
    padded = _pull_back([steps.out], [steps.padded_out], [squared])[0]
    a = weights**2 * (padded @ (v**2).mT)
    found = {}
    for name, leaf in leaves.items():
        if name == "q":
            found[name] = scale * _pull_back([steps.q], [leaf], [a @ k**2])[0].sqrt()
        elif name == "k":
            found[name] = scale * _pull_back([steps.k], [leaf], [a.mT @ q**2])[0].sqrt()
        elif name == "sinks":
            rows = (squared * steps.out.detach() ** 2).sum(-1).sqrt()
            rows = rows if arguments.get("layout") == "bhsd" else rows.mT
            found[name] = _pull_back([steps.lse], [leaf], [rows.reshape(steps.lse.shape)])[0]
        elif name != "v":
            found[name] = _pull_back([steps.scores], [leaf], [a.sqrt()])[0].abs()
    return found


def _largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0


def assert_accurate(name, ours, plain, exact, dtype, cancellation=0.0):
    """The accuracy rule of docs/api.md, for one result of a call whose inputs are `dtype`."""
    assert ours.shape == exact.shape, f"{name} is {list(ours.shape)}, not {list(exact.shape)}"
    empty = exact.isneginf()
    assert torch.equal(ours.isneginf(), empty), f"{name} is -inf in the wrong places"
    ours_dtype = ours.dtype
    ours, plain, exact = (x.double().masked_fill(empty, 0) for x in (ours, plain, exact))
    assert exact.isfinite().all(), f"the exact {name} is not finite: the test is at fault"
    size = _largest(exact.abs() + cancellation)
    dtype = ours_dtype if dtype == torch.float64 else dtype
    if dtype == torch.float64:
        allowed = 1e-12 * size
    else:
        eps = torch.finfo(dtype).eps * (8 if dtype == torch.float32 else 1)
        # Where the plain formula overflows, it earns no allowance.
        plain_error = _largest((plain - exact).nan_to_num(0, 0, 0))
        allowed = (2 if name in ("out", "lse") else 3) * plain_error + eps * size
    errors = (ours - exact).abs().nan_to_num(math.inf, math.inf)
    wrong = (errors > allowed).nonzero()
    if len(wrong):
        worst = tuple(int(n) for n in torch.unravel_index(errors.argmax(), errors.shape))
        excess = errors.max().item() / allowed if allowed else math.inf
        raise AssertionError(
            f"{name} {list(ours.shape)}: {len(wrong)} elements, from {wrong.amin(0).tolist()} to "
            f"{wrong.amax(0).tolist()}, are off by more than {allowed:.3g}; at {list(worst)} it is "
            f"{ours[worst]:.6g}, not {exact[worst]:.6g}: {excess:.3g} times that"
        )


def run(q, k, v, *, wanted=None, upstream=None, **arguments):
    """foveal's results by name: "out", "lse", and each gradient under its argument's name."""
    qkv, arguments, leaves = _prepared({"q": q, "k": k, "v": v, **arguments}, wanted, widen=False)
    out, lse = foveal.attention(*qkv, **arguments, return_lse=True)
    return _results(out, lse, leaves, upstream or [torch.ones_like(out)])


def check(q, k, v, *, wanted=None, out_gradient=None, through_lse=False, runner=run, **arguments):
    """Holds a call's output, LSE and gradients to the accuracy rule, and returns them as `run` does.

    `wanted` names the arguments that get gradients: by default, all that can. `runner` stands in for `run`.
    """
    everything = {"q": q, "k": k, "v": v, **arguments}
    qkv, wide, leaves = _prepared(everything, wanted, widen=True)
    steps = _reference.steps_of(*qkv, wide, round_biased_scores=q.dtype != torch.float64)
    upstream = [torch.randn(steps.out.shape).to(q) if out_gradient is None else out_gradient]
    if through_lse:
        upstream.append(torch.randn(steps.lse.shape).to(q.device))
    exact = _results(steps.out, steps.lse, leaves, upstream)
    cancellation = _cancellation(steps, leaves, upstream[0], arguments)

    qkv, narrow, leaves = _prepared(everything, wanted, widen=False)
    plain = _results(*foveal.reference(*qkv, **narrow, return_lse=True), leaves, upstream)
    ours = runner(q, k, v, wanted=wanted, upstream=upstream, **arguments)

    failures = []
    for name, result in ours.items():
        try:
            assert result.dtype == plain[name].dtype, f"{name} is {result.dtype}, not {plain[name].dtype}"
            assert_accurate(name, result, plain[name], exact[name], q.dtype, cancellation.get(name, 0.0))
        except AssertionError as failure:
            failures.append(failure)
    if failures:
        lines = [", ".join(f"{n}={_brief(x)}" for n, x in everything.items()), *map(str, failures)]
        raise AssertionError("\n".join(lines))
    return ours


def _brief(value):
    if isinstance(value, tuple):
        return f"({', '.join(_brief(item) for item in value)})"
    if not isinstance(value, torch.Tensor):
        return repr(value)
    if value.numel() <= 12 and not value.is_floating_point():
        return str(value.tolist())
    return f"{str(value.dtype)[6:]}{list(value.shape)}"


@contextlib.contextmanager
def overridden(choices):
    """Decides in the planner's place."""
    foveal._core.runtime.override_tiles(choices)
    try:
        yield
    finally:
        foveal._core.runtime.override_tiles({})


def assert_same(first, second):
    """Bit for bit, for two results of `run`."""
    assert first.keys() == second.keys()
    assert not [name for name in first if not torch.equal(first[name], second[name])]


@contextlib.contextmanager
def poisoned():
    """Outputs, gradients and workspace start as NaN, so that whatever is not written shows."""

    core_run = foveal._core.run

    def run_poisoned(options, tensors, out, statistics, given, cache=None):
        for tensor in (out, statistics) if given is None else given[2]:
            if tensor is not None:
                tensor.fill_(math.nan)
        core_run(options, tensors, out, statistics, given, cache)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(foveal._core, "run", run_poisoned)
        # Else calls would go past it. `run` still keeps and replays their launches.
        patch.setattr(foveal._core, "run_and_keep", lambda *_: False)
        patch.setattr(foveal._core, "replay", lambda *_: None)
        foveal._core.set_workspace_allocator(
            lambda size, device: torch.full((size,), 255, dtype=torch.uint8, device=device)
        )
        try:
            yield
        finally:
            foveal._core.set_workspace_allocator(None)
