"""Forward-mode and second derivatives."""

import math

import pytest
import torch
from torch.autograd import forward_ad, functional
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import foveal
from derivative_cases import NAMES, as_function, case
from support import HALVES, Backend, assert_accurate, overridden

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")
CPU = Backend("cpu")


def _lengths(backend, dtype):
    """More than one tile each way."""
    return (37, 41) if backend.name == "emulator" and dtype not in HALVES else (135, 150)


def like(tensors):
    return tuple(torch.randn(x.shape, dtype=torch.float64).to(x) for x in tensors)


def first_and_tangents(function, tensors, tangents, *_):
    results, moved = jvp(function, tensors, tangents)
    return *results, *moved


def moved_gradients(function, tensors, tangents, upstream, upstream_tangents):
    """Forward over reverse, with a tangent for the upstream gradients too."""

    def gradients(x, dy):
        results, pull = vjp(function, *x)
        return pull(tuple(g.to(y.dtype) for g, y in zip(dy, results, strict=True)))

    return jvp(gradients, (tensors, upstream), (tangents, upstream_tangents))[1]


def pulled_gradients(function, tensors, tangents, upstream, _):
    """Reverse over reverse."""

    def gradients(x, dy):
        results, pull = vjp(function, *x)
        return pull(tuple(g.to(y.dtype) for g, y in zip(dy, results, strict=True)))

    of_tensors, of_upstream = vjp(gradients, tensors, upstream)[1](tangents)
    return *of_tensors, *of_upstream


def check(derivatives, tensors, arguments, exact_names=()):
    """The accuracy rule, for each result of `derivatives`."""
    results = as_function(foveal.reference, arguments)(*tensors)
    given = (tensors, like(tensors), like(results), like(results))
    wide = [tuple(x.double() for x in group) for group in given]
    exact = derivatives(as_function(foveal.reference, arguments), *wide)
    plain = derivatives(as_function(foveal.reference, arguments), *given)
    ours = derivatives(as_function(foveal.attention, arguments), *given)
    for n, three in enumerate(zip(ours, plain, exact, strict=True)):
        assert three[0].dtype == three[1].dtype
        assert_accurate(exact_names[n] if n < len(exact_names) else f"result {n}", *three, tensors[0].dtype)


# Hopper's kernels take each option in 16 bits. The portable ones read options at run time, so are few.
_PAIRS = [
    (name, dtype)
    for n, name in enumerate(NAMES)
    for dtype in (HALVES[n % 2], torch.float32 if n % 4 == 0 else torch.float64)
]


@pytest.mark.parametrize(("name", "dtype"), _PAIRS, ids=lambda x: str(x).removeprefix("torch."))
def test_tangents_meet_the_accuracy_rule(backend, name, dtype):
    check(first_and_tangents, *case(backend, name, dtype, *_lengths(backend, dtype), 40, 72), ("out", "lse"))


@pytest.mark.parametrize(("name", "dtype"), _PAIRS, ids=lambda x: str(x).removeprefix("torch."))
def test_second_derivatives_meet_the_accuracy_rule(backend, name, dtype):
    check(moved_gradients, *case(backend, name, dtype, *_lengths(backend, dtype), 40, 72))


@pytest.mark.parametrize(
    ("name", "dim", "dim_v"),
    [
        *(("plain", 128, 128), ("causal", 24, 56), ("window", 64, 64), ("dropout", 64, 32)),
        *(("biases", 96, 128), ("lengths", 72, 40), ("packed", 128, 128), ("packed", 40, 40)),
        ("functions", 128, 64),
    ],
)
def test_one_kernel_makes_the_second_derivatives_of_q_k_and_v(backend, name, dim, dim_v):
    """On Hopper it does if nothing else needs one."""
    backend.only_on("cuda", "emulator")
    tensors, arguments = case(backend, name, HALVES[dim % 3 % 2], 135, 150, dim, dim_v)
    check(moved_gradients, tensors[:3], lambda: arguments(*tensors[3:]))


def test_deterministic_second_derivatives_repeat(backend):
    tensors = backend.qkv(1, 130, 520, heads=1, dim=128, dtype=torch.bfloat16)
    arguments = lambda: {"deterministic": True}
    check(pulled_gradients, tensors, arguments)
    function = as_function(foveal.attention, arguments)
    given = (function, tensors, like(tensors), like(function(*tensors)), None)
    assert_close(pulled_gradients(*given), pulled_gradients(*given), rtol=0, atol=0)


@pytest.mark.parametrize("dim", [64, 128])
def test_the_usual_heads(backend, dim):
    tensors = backend.qkv(1, 260, heads=2, dim=dim, dtype=torch.bfloat16)
    check(first_and_tangents, tensors, lambda: {"causal": True}, ("out", "lse"))
    check(pulled_gradients, tensors, lambda: {"causal": True})


@pytest.mark.smoke
def test_more_items_than_blocks(backend):
    """Blocks then take their items from a counter, which must start at zero."""
    backend.only_on("cuda", "emulator")
    tensors = backend.qkv(60 if backend.name == "cuda" else 2, 260, heads=4, dtype=torch.bfloat16)
    for _ in range(3 if backend.name == "cuda" else 1):  # the workspace then holds an old count
        check(first_and_tangents, tensors, lambda: {"causal": True}, ("out", "lse"))
        check(pulled_gradients, tensors, lambda: {"causal": True})


@pytest.mark.parametrize("deterministic", [False, True])
def test_items_in_order_of_length(backend, deterministic):
    backend.only_on("cuda", "emulator")
    tensors = backend.qkv(60 if backend.name == "cuda" else 2, 260, 260, 4, 2, 128, dtype=torch.bfloat16)
    arguments = lambda: {"mask": lambda b, h, i, j: j <= i + h, "deterministic": deterministic}
    with overridden({"schedule.orders": 1}):
        check(pulled_gradients, tensors, arguments)


def test_selected_keys(backend):
    tensors = backend.qkv(1, 135, 150, 2, 1, dtype=torch.bfloat16)
    mask = foveal.masks.selected(torch.randint(-1, 10, (1, 2, 17, 4)).to(backend.device), (8, 16))
    check(first_and_tangents, tensors, lambda: {"mask": mask}, ("out", "lse"))
    check(moved_gradients, tensors, lambda: {"mask": mask})


def test_keys_and_values_with_a_large_mean(backend):
    """The rounding of the output, and of its tangent, would then swamp the tangent of dQ."""
    q, k, v = backend.qkv(1, 130, 520, heads=1, dtype=torch.bfloat16)

    def with_shifted_tangents(function, tensors, tangents, *upstream):
        return pulled_gradients(function, tensors, shifted(tangents), *upstream)

    def shifted(tensors):
        return tuple((x.bfloat16() + shift).to(x) for x, shift in zip(tensors, (0, 4, 8), strict=True))

    check(pulled_gradients, shifted((q, k, v)), lambda: {"scale": 0.05})
    check(with_shifted_tangents, (q, k + 4, v), lambda: {"scale": 0.05})


def test_a_row_with_all_its_weight_on_one_key_does_not_move_with_the_scores(backend):
    q, k, v = backend.qkv(1, 40, 300, heads=1, dtype=torch.bfloat16)
    k[:, 250] = q[:, 0] * 8
    attend = lambda x: foveal.attention(x, k, v)
    out, tangent = jvp(attend, (q[:, :1].repeat(1, 40, 1, 1),), (q,))
    assert_close(out, v[:, 250:251].expand_as(out))
    assert tangent.abs().max() < 1e-4


def test_memory_is_linear(backend):
    def workspace(seq):
        sizes, (q, k, v) = [], backend.qkv(1, seq, heads=1, dtype=torch.bfloat16)
        foveal._core.set_workspace_allocator(
            lambda size, device: sizes.append(size) or torch.empty(size, dtype=torch.uint8, device=device)
        )
        functional.vhp(lambda x: foveal.attention(q, x, v, window=(3, 0)).sum(), k, k)
        foveal.key_weights(q, k, window=(3, 0))
        return max(sizes)

    backend.only_on("cpu", "cuda")
    assert workspace(8192) <= 8 * workspace(1024)


def test_one_tensor_moves_and_any_strides(backend):
    q, k, v = backend.qkv(2, 40, 50, dim=64, dtype=torch.bfloat16)
    for n, moved in enumerate((q[:1].expand_as(q), k.mT.contiguous().mT, v)):

        def only(function, tensors, *_, n=n, moved=moved):
            def first(x):
                return function(*tensors[:n], x, *tensors[n + 1 :])[0]

            return jvp(first, (tensors[n],), (moved.to(tensors[n].dtype),))

        check(only, (q, k, v), dict)


@pytest.mark.smoke
def test_both_passes_carry_tangents_in_a_small_call(backend):
    check(moved_gradients, *case(backend, "causal", torch.float32, 9, 11))
    check(pulled_gradients, backend.qkv(1, 70, heads=1, dtype=torch.bfloat16), lambda: {"causal": True})


@pytest.mark.parametrize("name", NAMES)
def test_gradcheck_and_gradgradcheck(name):
    tensors, arguments = case(CPU, name, torch.float64, 5, 6)
    function, tensors = as_function(foveal.attention, arguments), [x.requires_grad_() for x in tensors]
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tensors, check_fwd_over_rev=True, fast_mode=True)


def test_rows_that_nothing_sees_may_hold_anything_in_a_tangent_too(backend):
    for dtype in (torch.float64, torch.bfloat16):
        tensors = backend.qkv(1, 20, 30, 1, dim=64, dtype=dtype)
        hides = {"q_lens": backend.ints([17]), "kv_lens": backend.ints([25])}
        shown = (torch.arange(30, device=backend.device) != 3)[None, None, None]
        function = as_function(foveal.attention, lambda: {"mask": shown, **hides})  # noqa: B023
        given = [tensors, like(tensors), *[like(function(*tensors))] * 2]
        expected = [way(function, *given) for way in (first_and_tangents, moved_gradients)]
        for q, k, v in given[:2]:
            q[:, 17:] = k[:, 25:] = v[:, 25:] = k[:, 3] = v[:, 3] = math.nan
        assert_close([way(function, *given) for way in (first_and_tangents, moved_gradients)], expected)


def test_tied_scores_and_a_row_of_huge_biases(backend):
    q, k, v = backend.qkv(1, 20, 40, 1, dim=8, dtype=torch.float32)
    bias = torch.zeros(20, 40, device=backend.device)
    bias[3] = torch.finfo(bias.dtype).min
    for derivatives in (first_and_tangents, moved_gradients):
        check(derivatives, (q * 0, k, v), lambda: {"bias": bias})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_empty_calls(backend, dtype):
    for batch, seq_q, seq_kv in ((0, 3, 3), (1, 0, 3), (1, 3, 0)):
        tensors = backend.qkv(batch, seq_q, seq_kv, dim=8, dtype=dtype)
        function = as_function(foveal.attention, dict)
        given = [tensors, like(tensors), *[like(function(*tensors))] * 2]
        assert not any(
            x.any() for x in (*first_and_tangents(function, *given), *moved_gradients(function, *given))
        )


def test_a_score_function_has_second_derivatives_of_every_operation():
    unary = "sin cos tan asin acos atan sinh cosh asinh atanh expm1 erf erfc exp exp2 log log2 log10 log1p"
    functions = [getattr(torch, name) for name in [*unary.split(), "tanh", "sqrt", "abs", "neg", "floor"]]
    binary = (torch.atan2, torch.hypot, torch.pow, torch.div, torch.minimum, torch.remainder, torch.fmod)

    def arguments(table):
        def score_mod(score, b, h, i, j):
            x, y = (score * table[j]).sigmoid(), table[i].sigmoid()
            others = torch.where(x > y, x * x, x.detach() * y) + (x + 1).acosh() + score.clamp(-0.5, 0.5) ** 2
            return (sum(f(x) for f in functions) + sum(f(x, y) for f in binary) + others) / 4

        return {"score_mod": score_mod}

    tensors = (*CPU.qkv(1, 9, dim=4, dtype=torch.float64), torch.randn(9, dtype=torch.float64))
    for derivatives in (first_and_tangents, moved_gradients):
        check(derivatives, tensors, arguments)


# The ways that torch has to ask for them. Each takes a function of one tensor.


def _loss(f):
    return lambda x: f(x).sin().sum()


def _penalty(f, x):
    (first,) = torch.autograd.grad(_loss(f)(x.requires_grad_()), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)


def _train_through_tangent(f, x):
    with forward_ad.dual_level():
        out, tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(x.requires_grad_(), x.cos())))
    return torch.autograd.grad((out * tangent).sum(), x)


def _train_through_func_jvp(f, x):
    out, tangent = jvp(f, (x.requires_grad_(),), (x.cos(),))
    return torch.autograd.grad((out * tangent).sum(), x)


def _train_beside_tangent(f, x):
    out, tangent = jvp(f, (x.requires_grad_(),), (x.cos(),))
    return torch.autograd.grad((out * tangent.detach()).sum(), x)


def _train_through_double_backward(f, x):
    out, tangent = functional.jvp(f, x.requires_grad_(), x.cos(), create_graph=True)
    return torch.autograd.grad((out * tangent).sum(), x)


def _dual_backward(f, x):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.requires_grad_(), x.detach().cos())
        return forward_ad.unpack_dual(torch.autograd.grad(_loss(f)(dual), dual)[0]).tangent


def _observed(f, x):
    with FlopCounterMode(display=False):
        return _penalty(f, x)


_WAYS = {
    "jacfwd": lambda f, x: jacfwd(f)(x),
    "jvp of vmap": lambda f, x: jvp(vmap(f), (torch.stack([x, -x]),), (torch.stack([x.cos(), x]),)),
    "hessian": lambda f, x: hessian(_loss(f))(x),
    "jacrev of jacrev": lambda f, x: jacrev(jacrev(_loss(f)))(x),
    "jacrev of jacfwd": lambda f, x: jacrev(jacfwd(_loss(f)))(x),
    "grad of grad": lambda f, x: grad(lambda y: grad(_loss(f))(y).square().sum())(x),
    "penalty": _penalty,
    "penalty in a checkpoint": lambda f, x: _penalty(lambda y: checkpoint(f, y, use_reentrant=False), x),
    "penalty in a dispatch mode": _observed,
    "hvp": lambda f, x: functional.hvp(_loss(f), x, x.cos()),
    "vhp": lambda f, x: functional.vhp(_loss(f), x, x.cos()),
    "vectorized hessian": lambda f, x: functional.hessian(_loss(f), x, vectorize=True),
    "vectorized forward hessian": lambda f, x: functional.hessian(
        _loss(f), x, vectorize=True, outer_jacobian_strategy="forward-mode"
    ),
    "vectorized forward jacobian": lambda f, x: functional.jacobian(
        f, x, vectorize=True, strategy="forward-mode"
    ),
    "through the tangent": _train_through_tangent,
    "through jvp's tangent": _train_through_func_jvp,
    "beside the tangent": _train_beside_tangent,
    "through a double backward": _train_through_double_backward,
    "dual backward": _dual_backward,
}


# torch cannot differentiate the tangent that forward_ad gives its softmax.
_STAND_INS = dict.fromkeys(["through the tangent", "through jvp's tangent"], "through a double backward")


def _of_one_tensor(attend, kind="plain"):
    def function(x):
        q, k, v = x.unbind()
        if kind == "plain":
            return attend(q, k, v, causal=True)
        if kind == "bias":
            return attend(q, k, v, bias=q[0, :, 0] @ k[0, :, 0].mT, return_lse=True)[1]
        return attend(q, k, v, sinks=v[0, 0, 0], dropout=0.25, seed=3)

    return function


def _input():
    return torch.randn(3, 1, 3, 2, 2, dtype=torch.float64)


@pytest.mark.parametrize("way", _WAYS)
def test_each_way_gives_the_formulas_result(way):
    x = _input()
    for kind in ("plain", "bias", "sinks"):
        ours, exact = (_of_one_tensor(attend, kind) for attend in (foveal.attention, foveal.reference))
        assert_close(_WAYS[way](ours, x.clone()), _WAYS[_STAND_INS.get(way, way)](exact, x.clone()))


def test_one_pass_makes_the_output_and_its_tangent(monkeypatch):
    passes, run = [], foveal._core.run_tangents
    monkeypatch.setattr(foveal._core, "run", None)
    monkeypatch.setattr(foveal._core, "run_tangents", lambda *x: passes.append(run(*x)))
    jvp(_of_one_tensor(foveal.attention), (_input(),), (_input(),))
    assert len(passes) == 1


def test_what_is_missing_raises():
    x, loss = _input(), _loss(_of_one_tensor(foveal.attention))
    for third in (jacrev(hessian(loss)), jacfwd(jacrev(jacrev(loss))), jacrev(jacrev(jacfwd(loss)))):
        with pytest.raises(NotImplementedError, match="no third derivative"):
            third(x)
    (first,) = torch.autograd.grad(loss(x.requires_grad_()), x, create_graph=True)
    (second,) = torch.autograd.grad(first.square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no third derivative"):
        second.sum().backward()
    with pytest.raises(NotImplementedError, match="of a forward-mode one"):
        jacfwd(jacfwd(loss))(x.detach())


@pytest.mark.parametrize("way", ["jvp", "hessian"])
def test_under_the_compiler(way):
    def run(f, x):
        return jvp(f, (x,), (x.cos(),)) if way == "jvp" else (hessian(_loss(f))(x),)

    x, ours, exact = _input(), _of_one_tensor(foveal.attention), _of_one_tensor(foveal.reference)
    x.requires_grad_(way == "jvp")
    found, expected = torch.compile(run, fullgraph=True, backend="aot_eager")(ours, x), run(exact, x)
    assert_close(found, expected)
    if way == "jvp":
        assert_close(*(torch.autograd.grad((out * moved).sum(), x) for out, moved in (found, expected)))


def test_an_exported_program_refuses_a_tangent():
    class Model(torch.nn.Module):
        forward = staticmethod(_of_one_tensor(foveal.attention))

    program = torch.export.export(Model(), (_input(),)).module()
    with pytest.raises(NotImplementedError, match="exported"):
        jvp(program, (_input(),), (_input(),))


def test_through_patched_sdpa():
    module = torch.nn.MultiheadAttention(4, 2, batch_first=True, dtype=torch.float64)
    layer = lambda x: module(x, x, x, need_weights=False)[0]
    x = torch.randn(2, 5, 4, dtype=torch.float64)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = _penalty(layer, x.clone()), _train_through_double_backward(layer, x.clone())
    with foveal.patch_sdpa():
        assert_close((_penalty(layer, x.clone()), _train_through_tangent(layer, x.clone())), expected)
