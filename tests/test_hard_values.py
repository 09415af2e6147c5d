"""The hard values of test_hard_inputs.py, over several tiles and on each kind of kernel.

Values select no kernel, so each route compiles two: one with a bias and a mask, and one with neither.
"""

import pytest
import torch

import foveal
from support import check, overridden, run

# dtype, head size and queries
ROUTES = {
    "float16": (torch.float16, 64, 136),
    "bfloat16": (torch.bfloat16, 64, 136),
    "wide": (torch.bfloat16, 320, 72),
    "strips": (torch.bfloat16, 320, 72),
    "float32": (torch.float32, 64, 72),
    "float64": (torch.float64, 24, 40),
    "decoding": (torch.bfloat16, 128, 7),
}
KEYS = 400


@pytest.fixture(params=ROUTES)
def qkv(request, backend):
    dtype, dim, queries = ROUTES[request.param]
    with overridden({"forward.in_strips": int(request.param == "strips")}):
        yield backend.qkv(1, queries, KEYS, dim=dim, dtype=dtype)


def extras(backend, q):
    shape = 1, 2, q.shape[1], KEYS
    return backend.randn(*shape, dtype=q.dtype), torch.ones(shape, dtype=torch.bool, device=q.device)


def test_rows_and_leading_tiles_with_no_visible_key(backend, qkv):
    bias, mask = extras(backend, qkv[0])
    mask[:, :, 0] = mask[:, :, 1, :300] = mask[:, :, 4, 3:] = mask[:, :, 5, ::2] = False
    bias[:, :, 2] = bias[:, :, 3, :300] = bias[:, :, 5, 1::2] = -torch.inf
    results = check(*qkv, bias=bias, mask=mask, causal=True)
    assert not results["out"][:, [0, 2, 5]].any() and not results["q"][:, [0, 2, 5]].any()


@pytest.mark.parametrize("size", ["1e9", "largest"])
def test_huge_finite_biases(backend, qkv, size):
    q, _, v = qkv
    bias, mask = extras(backend, q)
    # In float16 neither is huge enough to swallow a score.
    value = min(torch.finfo(q.dtype).max, 1e9 if size == "1e9" else torch.finfo(torch.bfloat16).max)
    value = 1e30 if q.dtype == torch.float64 else value
    bias[:, :, 0] = bias[:, :, 1, :300] = bias[:, :, 2, 100:] = bias[:, :, 3] = -value
    bias[:, :, 4, 200:202] = value
    mask[:, :, 3, 50:] = False
    out = check(*qkv, bias=bias, mask=mask, causal=True)["out"]
    if q.dtype != torch.float16:
        torch.testing.assert_close(out[:, 3].double(), v[:, :50].double().mean(1), rtol=0, atol=2**-8)


@pytest.mark.parametrize("sign", [1, -1])
def test_huge_equal_scores_give_the_mean_of_the_visible_values(backend, qkv, sign):
    q, k, v = qkv
    out = check(q.fill_(128), k.fill_(sign * 128), v, wanted=(), causal=True)["out"]
    means = v.double().cumsum(1) / torch.arange(1, KEYS + 1, device=v.device)[:, None, None]
    torch.testing.assert_close(out.double(), means[:, -q.shape[1] :], rtol=2**-7, atol=2**-9)


@pytest.mark.parametrize("shape", ["rising", "falling", "spike"])
def test_scores_that_leave_the_first_tiles_far_behind(backend, qkv, shape):
    q, k, v = qkv
    ramp = torch.arange(KEYS, device=q.device) // 16 * 8.0
    q[..., 0] = 8
    k[..., 0] = {"rising": ramp, "falling": -ramp, "spike": (ramp == 160) * 128.0}[shape][:, None]
    check(q, k, v, causal=True, scale=0.125)


@pytest.mark.parametrize("scale", [-0.125, 0.0])
def test_a_negative_or_zero_scale(backend, qkv, scale):
    check(*qkv, causal=True, scale=scale)
    bias, mask = extras(backend, qkv[0])
    mask[..., :200] = False
    check(*qkv, bias=bias, mask=mask, causal=True, scale=scale)


@pytest.mark.parametrize("where", ["q", "k", "v", "bias"])
@pytest.mark.parametrize("key", [0, 290])
def test_a_nan_reaches_the_outputs_that_see_it_and_no_other(backend, qkv, where, key):
    q, k, v = qkv
    bias, mask = extras(backend, q)
    expected = torch.zeros_like(q, dtype=torch.bool)
    if where in ("k", "v"):
        key = min(key, KEYS - q.shape[1])  # every query sees it
        (k if where == "k" else v)[0, key, 1, 3] = torch.nan
        expected[0, :, 1, slice(None) if where == "k" else 3] = True
    else:
        (q[0, 5, 1] if where == "q" else bias[0, 1, 5])[key % q.shape[-1] if where == "q" else key // 2] = (
            torch.nan
        )
        expected[0, 5, 1] = True
    for arguments in [{"bias": bias, "mask": mask}] + [{}] * (where != "bias"):
        assert torch.equal(run(q, k, v, causal=True, wanted=(), **arguments)["out"].isnan(), expected)


def test_tied_scores_too_large_for_one_float_are_refused_in_the_backward_pass(backend):
    q, k, v = backend.qkv(dtype=torch.bfloat16)
    q, k, v = q.fill_(4096), k.fill_(-4096), v.requires_grad_()
    out = foveal.attention(q, k, v)
    assert torch.allclose(out.float(), v.float().mean(1, keepdim=True).expand_as(out), atol=0.01)
    with pytest.raises(ValueError, match="q and k give scores near.*use float32"):
        out.sum().backward()
        foveal.check()
    (dv,) = torch.autograd.grad(foveal.attention(q.float(), k.float(), v.float()).sum(), v)
    assert torch.allclose(dv.float(), torch.tensor(q.shape[1] / k.shape[1]).to(dv.device), rtol=0.01)
