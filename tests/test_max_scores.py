"""attention(..., return_max_scores=True)."""

import math

import pytest
import torch
from torch.testing import assert_close

import foveal
from derivative_cases import NAMES, case
from support import Backend, assert_accurate, overridden, poisoned

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")
CPU = Backend("cpu")
BOTH = {"return_lse": True, "return_max_scores": True}


def check(tensors, arguments=dict, attend=foveal.attention):
    """The accuracy rule for all three results, of which it returns the largest scores and the exact ones."""
    wide = [x.double() for x in tensors]
    plain, exact = (foveal.reference(*x[:3], **arguments(*x[3:]), **BOTH) for x in (tensors, wide))
    with poisoned():
        ours = attend(*tensors[:3], **arguments(*tensors[3:]), **BOTH)
    for name, *three in zip(("out", "lse", "max_scores"), ours, plain, exact, strict=True):
        assert three[0].dtype == three[1].dtype
        assert_accurate(name, *three, tensors[0].dtype)
    return ours[2], exact[2]


def beside_a_tangent(q, *others, **arguments):
    return torch.func.jvp(lambda x: foveal.attention(x, *others, **arguments), (q,), (q,))[0]


def whole_scores(backend, seq_q, seq_kv, heads, kv_heads, dim, dtype):
    """Every product is a whole number, and rows differ in how their scores grow from tile to tile."""
    q, k, v = backend.qkv(1, seq_q, seq_kv, heads, kv_heads, dim, dtype=dtype)
    q, k = q.round(), k.round()
    k[..., 0], k[..., 1] = 8, (torch.arange(seq_kv) // 50 % 16).to(k)[:, None]
    q[:, 1::2, :, 0] = -128  # all are negative
    q[:, :, :, 1] = (torch.arange(seq_q) // 32 % 3 * 6).to(q)[:, None] ** 2  # flat, creeping and leaping
    return q, k, v


@pytest.mark.parametrize("name", NAMES[3:])
def test_each_option(backend, name):
    check(*case(backend, name, torch.bfloat16, 135, 150, 40))
    check(*case(backend, name, torch.float64, 20, 41))


@pytest.mark.parametrize(
    ("kernel", "seq_q", "seq_kv", "heads", "dim", "dtype"),
    [
        pytest.param("sm90_forward_bf16", 200, 700, 1, 64, torch.bfloat16, marks=pytest.mark.smoke),
        ("sm90_forward_f16", 130, 700, 1, 128, torch.float16),
        ("merge", 96, 3100, 4, 64, torch.bfloat16),  # packed heads and split keys
        ("decode_attend", 2, 300, 4, 64, torch.bfloat16),
        ("merge", 2, 9000, 4, 64, torch.bfloat16),
        ("wide", 100, 200, 1, 320, torch.bfloat16),
        ("forward_values", 100, 700, 1, 320, torch.bfloat16),
        ("float32", 130, 200, 1, 64, torch.float32),
        ("sm80", 70, 200, 1, 136, torch.float32),
    ],
)
def test_it_is_exact_in_every_kernel(backend, kernel, seq_q, seq_kv, heads, dim, dtype):
    tensors, arguments = whole_scores(backend, seq_q, seq_kv, heads, 1, dim, dtype), {"scale": 0.125}
    with overridden({"forward.in_strips": int(kernel == "forward_values")}):
        assert kernel in str(foveal.explain(*tensors, **arguments, **BOTH, capability=90))
        ours, exact = check(tensors, lambda: arguments)
    assert torch.equal(ours.double(), exact)


@pytest.mark.parametrize("way", ["gathered", "boxes"])
def test_where_keys_leave_their_order(backend, way):
    tensors = whole_scores(backend, 288, 288, 16 if way == "gathered" else 1, 1, 64, torch.bfloat16)
    lists = torch.randint(-1, 288, (1, 1, 288, 20)).to(backend.device)
    mask = foveal.masks.selected(lists) if way == "gathered" else foveal.masks.neighbourhood((16, 18), (3, 5))
    arguments = {"scale": 0.125, "mask": mask}
    with overridden({"forward.boxes": 1}):
        kernel = "decode_attend" if way == "gathered" else "boxes"
        assert kernel in str(foveal.explain(*tensors, **arguments, **BOTH, capability=90).kernels)
        ours, exact = check(tensors, lambda: arguments)
    assert torch.equal(ours.double(), exact)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_beside_a_tangent(backend, dtype):
    check(*case(backend, "lengths", dtype, 70, 83, 40), beside_a_tangent)


def test_no_keys_a_nan_and_an_overflow(backend):
    for dtype, *sizes in ((torch.bfloat16, 200, 700, 1), (torch.float64, 71, 40, 1, 1, 8)):
        q, k, v = backend.qkv(1, *sizes, dtype=dtype)
        assert foveal.attention(q, k[:, :0], v[:, :0], return_max_scores=True)[1].isneginf().all()
        q[0, 5, 0, 0] = math.nan
        k[0, -20, 0, 1], q[..., 1] = math.inf, -1
        q[0, 70, 0, 1] = 1
        ours, apart = foveal.attention(q, k, v, return_max_scores=True)[1], foveal.max_scores(q, k)
        assert ours.isnan().nonzero()[:, 2].tolist() == [5]
        assert ours.isinf().nonzero()[:, 2].tolist() == [70]
        assert_close(ours, apart, equal_nan=True)


def _step(q, k, v, bias, **asked):
    return foveal.attention(q, k, v, bias=bias, causal=True, **asked)


_WAYS = {
    "eager": lambda f: f,
    "compiled": lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
    "checkpointed": lambda f: (
        lambda *x, **o: torch.utils.checkpoint.checkpoint(f, *x, use_reentrant=False, **o)
    ),
    "mapped": lambda f: lambda *x, **o: torch.vmap(f)(*x, **o),
}


@pytest.mark.parametrize("way", _WAYS)
def test_it_is_detached_and_changes_no_gradient(way):
    tensors = [
        x.requires_grad_() for x in (*CPU.qkv((3, 2), 5, dtype=torch.float32), torch.randn(3, 2, 2, 5, 5))
    ]
    out, lse, largest = _WAYS[way](_step)(*tensors, **BOTH)
    expected = _step(*tensors, return_lse=True)
    assert_close(largest, foveal.max_scores(*tensors[:2], bias=tensors[3], causal=True))
    assert not largest.requires_grad
    largest.clamp_(min=100)
    assert_close(*(torch.autograd.grad(x.sum() + y.sum(), tensors) for x, y in ((out, lse), expected)))


def test_second_derivatives_pass_beside_it():
    q, k, v = (x.requires_grad_() for x in CPU.qkv(1, 4, dim=3, dtype=torch.float64))
    attend = lambda *x: foveal.attention(*x, **BOTH)[:2]
    assert torch.autograd.gradgradcheck(attend, (q, k, v), check_fwd_over_rev=True, fast_mode=True)


def test_the_lse_keeps_its_residual():
    q, k, v = CPU.qkv(1, 5, dtype=torch.float32)
    bias = torch.full((5, 5), -1e9)
    out, lse, _ = foveal.attention(q, k, v, bias=bias, **BOTH)
    gradients = foveal.attention_backward(out, q, k, v, out, lse, bias=bias)
    leaves = [x.requires_grad_() for x in (q, k, v)]
    assert_close(gradients[:3], torch.autograd.grad(foveal.attention(*leaves, bias=bias), leaves, out))


def test_other_calls_refuse_it():
    q, k, v = CPU.qkv(1, 5)
    with pytest.raises(TypeError, match="return_max_scores .* this call does not take it"):
        foveal.explain(q, k, v, cache_lens=5, causal=True, return_max_scores=True)
