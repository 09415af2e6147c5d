"""Gradients stay accurate where a row's keys, values or score terms have much in common."""

import pytest
import torch

import foveal
from support import Capturing, assert_same, check, run

BF16 = torch.bfloat16


@pytest.fixture(params=["best", "sm80", "simt"])
def family(request, backend, monkeypatch):
    if request.param != "best":
        backend.only_on("cuda", "emulator")
        monkeypatch.setenv("FOVEAL_KERNELS", request.param)
    return backend


def with_means(backend, *sizes, k_mean=8, v_mean=8, dtype=BF16, **named):
    q, k, v = backend.qkv(*sizes, dtype=torch.float32, **named)
    return q.to(dtype), (k + k_mean).to(dtype), (v + v_mean).to(dtype)


def errors_of(name, q, k, v, **arguments):
    """Of one gradient, over its norm: foveal's error, and the plain formula's. The rule must hold too."""
    dout = torch.randn(*q.shape[:-1], v.shape[-1]).to(q)

    def of_formula(dtype):
        inputs = dict(zip("qkv", (x.detach().to(dtype).requires_grad_() for x in (q, k, v)), strict=True))
        return torch.autograd.grad(foveal.reference(**inputs, **arguments), inputs[name], dout.to(dtype))[0]

    ours, exact = check(q, k, v, out_gradient=dout, **arguments)[name], of_formula(torch.float64)
    return [((x - exact).norm() / exact.norm()).item() for x in (ours, of_formula(q.dtype))]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mean", [3, 8])
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_dq_beats_the_plain_formula_where_k_and_v_have_a_mean(family, dtype, mean, causal):
    tokens = 2048 if family.name == "cuda" else 300
    qkv = with_means(family, 1, tokens, heads=1, k_mean=mean, v_mean=mean, dtype=dtype)
    ours, plain = errors_of("q", *qkv, causal=causal)
    assert ours < plain / 2


@pytest.mark.parametrize("packed", [False, True])
def test_one_head_among_many_is_settled(backend, packed):
    backend.only_on("cuda", "emulator")
    tokens, heads = (2048, 400) if backend.name == "cuda" else (200, 40)
    q, k, v, dout = (backend.randn(1, tokens, heads, 32, dtype=BF16) for _ in range(4))
    odd = slice(heads - 3, heads - 2)
    k[:, :, odd] += 8
    v[:, :, odd] += 8
    options = {"cu_seqlens_q": backend.ints([0, 0, tokens])} if packed else {}
    given = [x[0] if packed else x for x in (q, k, v, dout)]
    ours = run(*given[:3], upstream=given[3:], **options)["q"][..., odd, :]

    def of_formula(dtype):
        one = [x[:, :, odd].to(dtype).requires_grad_() for x in (q, k, v)]
        return torch.autograd.grad(foveal.reference(*one), one[0], dout[:, :, odd].to(dtype))[0]

    exact = of_formula(torch.float64)
    assert (ours - exact).norm() < (of_formula(BF16) - exact).norm() / 2


@pytest.mark.parametrize("queries", [1, 65])
def test_dq_of_uniform_inputs(family, queries):
    keys = 2048 if family.name == "emulator" else 16384
    q, k, v = (torch.rand(1, n, 1, 64).to(family.device, BF16) for n in (queries, keys, keys))
    assert errors_of("q", q, k, v)[0] < 0.01


@pytest.mark.smoke
@pytest.mark.parametrize(("dim", "dim_v"), [(64, 64), (264, 72)])
def test_settling_knows_sinks_lengths_masks_and_the_lses_gradient(backend, dim, dim_v):
    q, k, v = with_means(backend, 2, 70, 200, heads=2, kv_heads=1, dim=dim, dim_v=dim_v)
    sinks = backend.randn(2, dtype=torch.float32) - 30
    arguments = {"q_lens": backend.ints([70, 33]), "kv_starts": backend.ints([0, 90]), "sinks": sinks}
    mask = lambda b, h, i, j: (j > 100) | (i % 3 == 0)
    check(q, k, v, **arguments, mask=mask, through_lse=True)
    assert errors_of("q", q, k, v, **arguments, mask=mask)[0] < 0.03


@pytest.mark.parametrize("dim", [16, 40, 80, 128, 192, 256, 512, 1024])
def test_every_head_size_is_settled(backend, dim):
    qkv = with_means(backend, 1, 200, 400, heads=1, dim=dim)
    assert errors_of("q", *qkv, causal="bottom_right")[0] < 0.03


OPTIONS = {
    "window": lambda backend: {"window": (100, 20)},
    "softcap": lambda backend: {"softcap": 200.0},
    "alibi": lambda backend: {"alibi_slopes": backend.randn(2, dtype=torch.float32).abs() / 500},
    "bias": lambda backend: {"bias": backend.randn(1, 2, 264, 264, dtype=BF16)},
    "key bias": lambda backend: {"bias": backend.randn(1, 1, 1, 264, dtype=BF16)},
    "mask": lambda backend: {"mask": backend.coins(264, 264)},
    "deterministic": lambda backend: {"deterministic": True},
    "packed": lambda backend: {"cu_seqlens_q": backend.ints([0, 1, 131, 131, 264])},
}


@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_is_settled(family, option):
    qkv = with_means(family, () if option == "packed" else 1, 264, heads=2)
    arguments = OPTIONS[option](family)
    dout = torch.randn_like(qkv[0])
    ours = check(*qkv, out_gradient=dout, **arguments)["q"]
    wide = {
        n: x.double() if torch.is_tensor(x) and x.is_floating_point() else x for n, x in arguments.items()
    }
    q, k, v = (x.double().requires_grad_() for x in qkv)
    (exact,) = torch.autograd.grad(foveal.reference(q, k, v, **wide), q, dout.double())
    assert (ours - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize("start", [100, 126])
def test_a_document_with_a_mean_may_start_anywhere_in_a_tile(family, start):
    q, k, v = family.qkv(1, 640, heads=1, dtype=BF16)
    k[:, start:] += 8
    v[:, start:] += 8
    assert errors_of("q", q, k, v, mask=lambda b, h, i, j: (i < start) == (j < start))[0] < 0.02


def test_a_constant_added_to_the_scores_has_no_gradient(family):
    q, k, v = (torch.zeros(1, 3, 1, 64, dtype=BF16, device=family.device) for _ in range(3))
    v[:, 0] = 1
    constant = torch.zeros((), device=family.device)
    by_function = run(q, k, v, score_mod=Capturing(lambda c: lambda s, b, h, i, j: s + c, constant))
    assert by_function["score_mod[0]"].abs() < 1e-4  # beside terms of 14
    assert run(q, k, v, bias=constant.expand(1, 1, 3, 1).clone())["bias"].abs().max() < 1e-4


@pytest.mark.parametrize("given_as", ["score_mod", "bias"])
def test_the_gradient_of_a_slope_on_the_keys_position(family, given_as):
    qkv = family.qkv(1, 512, heads=2, dtype=BF16)
    dout = torch.randn_like(qkv[0])

    def gradient(attend, dtype):
        real = torch.promote_types(dtype, torch.float32)
        slope = torch.tensor([0.05, 0.25], device=family.device, dtype=real, requires_grad=True)
        term = {
            "score_mod": lambda s, b, h, i, j: s + slope[h] * j,
            "bias": slope[None, :, None, None] * torch.arange(512, device=family.device),
        }
        out = attend(*(x.to(dtype) for x in qkv), **{given_as: term[given_as]})
        return torch.autograd.grad(out, slope, dout.to(dtype))[0]

    exact = gradient(foveal.reference, torch.float64)
    assert (gradient(foveal.attention, BF16) - exact).norm() < 0.003 * exact.norm()


@pytest.mark.parametrize("dropout", [0.4, 0.49, 0.6, 0.97])
def test_one_key_with_all_the_weight_has_no_gradient_under_dropout(family, dropout):
    results = check(*family.qkv(2, 128, 1, dtype=BF16), dropout=dropout, seed=1)
    assert results["q"].abs().max() < 1e-4


def test_only_alike_rows_are_settled_unless_the_call_is_precise(backend):
    def both(q, k, v, **options):
        options |= {"upstream": [torch.randn_like(q)], "deterministic": True}
        return [run(q, k, v, precise=flag, **options) for flag in (False, True)]

    # A precise call sums delta in another order, unless the gradient of its sinks needs the usual one.
    alike = with_means(backend, 1, 257)
    assert_same(*both(*alike, sinks=backend.randn(alike[0].shape[2], dtype=torch.float32)))
    default, precise = both(*alike)
    assert (default["q"] - precise["q"]).float().norm() < 2**-9 * precise["q"].float().norm()
    qkv = backend.qkv(1, 258, dtype=BF16)
    if foveal.explain(*qkv).family != "simt":
        default, precise = both(*qkv)
        assert not torch.equal(default["k"], precise["k"])


def test_tf32_is_settled_too(backend, monkeypatch, matmul):
    backend.only_on("cuda", "emulator")
    monkeypatch.setenv("FOVEAL_KERNELS", "sm80")
    q, k, v = with_means(backend, 1, 64, 1024, heads=1, dtype=torch.float32)
    dout = torch.randn_like(q)
    exact = run(q.double(), k.double(), v.double(), upstream=[dout.double()])["q"]
    matmul.fp32_precision = "tf32"
    assert (run(q, k, v, upstream=[dout])["q"] - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("way", ["merge", "attention_backward"])
@pytest.mark.parametrize("pieces", [1, 2])
def test_split_attention_can_be_as_accurate_as_one_call(backend, way, pieces):
    q, k, v = with_means(backend, 1, 100, 600, heads=1, k_mean=3, v_mean=3)
    dout = torch.randn_like(q)
    parts = list(zip(k.chunk(pieces, 1), v.chunk(pieces, 1), strict=True))

    def merged(dtype):
        calls = [foveal.attention(q.to(dtype), *(x.to(dtype) for x in kv), return_lse=True) for kv in parts]
        return foveal.merge(*zip(*calls, strict=True))

    if way == "merge":
        q.requires_grad_()
        (ours,) = torch.autograd.grad(merged(BF16)[0], q, dout)
    else:
        results = merged(torch.float32)
        ours = sum(foveal.attention_backward(dout, q, *kv, *results)[0].double() for kv in parts)
    exact = run(q.double(), k.double(), v.double(), upstream=[dout.double()])["q"]
    assert (ours - exact).norm() < 0.03 * exact.norm()


def test_a_call_on_some_keys_takes_delta_from_the_output_even_when_precise(backend):
    q, k, v = backend.qkv(dtype=torch.bfloat16)
    out, lse = foveal.attention(q, k, v, return_lse=True)
    dout, dlse = torch.randn_like(out), torch.randn_like(lse)
    usual, precise = (
        foveal.attention_backward(dout, q, k[:, :40], v[:, :40], out, lse, dlse=dlse, precise=asked)
        for asked in (False, True)
    )
    for ours, expected in zip(precise, usual, strict=True):
        assert (ours - expected).float().norm() < 0.01 * expected.float().norm()
