"""Additive biases and their gradients."""

import itertools

import pytest
import torch

import foveal
from support import FLOATS, check


@pytest.mark.smoke
def test_bias_dropout_and_causal_together(backend):
    check(*backend.qkv(2, 136, 152), bias=backend.randn(1, 2, 136, 152), dropout=0.2, seed=1, causal=True)


@pytest.mark.parametrize("rows, columns", [(1, 1), (1, 0), (0, 1), (0, 0)])
def test_every_broadcast(backend, rows, columns):
    for batch, heads in backend.sample(itertools.product([1, 3], [2, 1]), 2):
        check(
            *backend.qkv(3, 136, 200),
            bias=backend.randn(batch, heads, 136 if rows else 1, 200 if columns else 1),
        )


def test_a_matrix_is_shared_by_batch_and_heads(backend):
    check(*backend.qkv(2, 136, 200), bias=backend.randn(136, 200))


@pytest.mark.parametrize("causal", [False, True])
def test_lengths_around_tile_edges(backend, causal):
    pairs = [(129, 257), (255, 129), (192, 191), (257, 256), (65, 63), (1, 130), (130, 1)]
    for seq_q, seq_kv in backend.sample(pairs, 2):
        check(*backend.qkv(1, seq_q, seq_kv), bias=backend.randn(1, 2, seq_q, seq_kv), causal=causal)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_any_bias_dtype(backend, dtype):
    check(*backend.qkv(2, 136, 200), bias=backend.randn(1, 2, 136, 200, dtype=dtype))


@pytest.mark.parametrize("dim", [128, 256])
def test_large_heads(backend, dim):
    check(*backend.qkv(2, 136, 200, dim=dim), bias=backend.randn(1, 2, 136, 200), dropout=0.1, seed=2)


def test_any_bias_strides(backend):
    qkv = backend.qkv(2, 136, 200)
    check(*qkv, bias=backend.randn(2, 2, 200, 136).mT)
    check(*qkv, bias=backend.randn(2, 2, 140, 211)[:, :, 3:139, 5:205])
    check(*qkv, bias=backend.randn(136, 200, 2).permute(2, 0, 1)[None])
    check(*qkv, bias=backend.randn(1, 2, 1, 200).expand(2, 2, 136, 200))


def test_several_biases(backend):
    shapes = [(1, 2, 136, 200), (2, 1, 1, 200), (2, 2, 136, 1), (136, 200)]
    for count in (2, 4):
        check(*backend.qkv(2, 136, 200), bias=tuple(backend.randn(*shape) for shape in shapes[:count]))


def test_biases_over_several_batch_axes(backend):
    biases = backend.randn(2, 1, 2, 136, 136), backend.randn(1, 3, 1, 1, 136)
    check(*backend.qkv((2, 3), 136), bias=biases)


@pytest.mark.parametrize("wanted", [("bias",), ("q", "k", "v")], ids=["bias", "qkv"])
def test_only_some_gradients(backend, wanted):
    check(*backend.qkv(2, 136, 200), bias=backend.randn(1, 2, 136, 200), wanted=wanted)


def test_a_score_of_minus_infinity_masks(backend):
    hidden = ~backend.coins(1, 2, 136, 200)
    hidden[..., :150] |= torch.arange(136, device=backend.device)[:, None] < 40  # whole tiles come first
    results = check(
        *backend.qkv(2, 136, 200), bias=backend.randn(1, 2, 136, 200).masked_fill(hidden, -torch.inf)
    )
    assert not results["bias"][hidden].any()


def test_a_shared_gradient_is_summed_in_float32(backend):
    """Summed in bfloat16, 300 equal terms would stop growing at 256."""
    backend.only_on("cpu", "cuda")
    q, k, v = (x.expand(300, -1, -1, -1) for x in backend.qkv(1, 16, heads=1, dtype=torch.bfloat16))
    gradient = backend.randn(1, 16, 1, 64, dtype=torch.bfloat16).expand_as(q)
    bias = backend.randn(1, 1, 16, 16, dtype=torch.bfloat16)
    one = check(q[:1], k[:1], v[:1], bias=bias, out_gradient=gradient[:1])["bias"].float()
    many = check(q, k, v, bias=bias, out_gradient=gradient)["bias"].float()
    torch.testing.assert_close(many, 300 * one, rtol=2**-6, atol=1e-3)


@pytest.mark.parametrize(("batch", "note"), [(1, "bias is copied"), (2, "a bias is read by element")])
def test_rows_that_start_aligned_and_end_inside_16_bytes(backend, monkeypatch, batch, note):
    """`cp.async` counts as reading a whole run, and the last one here would leave the allocation."""
    backend.only_on("cuda", "emulator")
    qkv = backend.qkv(2, 40, 75, heads=1)
    bias = backend.randn(batch * 40 * 80 - 5).as_strided((batch, 1, 40, 75), (3200, 3200, 80, 1))

    def notes(bias, keys):
        found = foveal.explain(
            qkv[0].requires_grad_(), qkv[1][:, :keys], qkv[2][:, :keys], bias=bias[..., :keys]
        )
        return [[each for each in part.notes if "bias" in each] for part in (found, found.backward)]

    if foveal.explain(*qkv).family == "sm90":
        assert notes(bias, 75) == [[], []]
    monkeypatch.setenv("FOVEAL_KERNELS", "sm80")
    if foveal.explain(*qkv).family != "sm80":
        pytest.skip("this GPU is older than Ampere")
    assert notes(bias, 72) == [[], []]
    for (found,) in notes(bias, 75):
        assert found.startswith(note) and "length is no multiple of 16 bytes" in found
    check(*qkv, bias=bias)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param((4, 4), (1, 1), marks=pytest.mark.smoke),
        *(((4, 1), (1, 1)), ((1, 4), (1, 1)), ((4, 1), (1, 4)), ((1, 4), (4, 1)), ((1, 1), (4, 1))),
    ],
    ids=str,
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_shared_bias_beside_one_that_is_shared_otherwise(backend, first, second, deterministic):
    biases = tuple(backend.randn(*sharing, 70, 72) for sharing in (first, second))
    check(*backend.qkv(4, 70, 72, heads=4, dim=16), bias=biases, deterministic=deterministic)
