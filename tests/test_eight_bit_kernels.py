"""Hopper's 8-bit kernels, forced on calls that are too small to get them otherwise."""

import math

import pytest
import torch

import foveal
from cache_cases import FLOAT8
from support import overridden

# Of the output's norm. Weights and values in float8 each have a relative error of 2.7%.
ERROR = {"int8": 0.045, "float8": 0.032}
KINDS = [pytest.param("int8", marks=pytest.mark.smoke), pytest.param("float8", marks=pytest.mark.smoke)]


@pytest.fixture
def hopper(backend, monkeypatch):
    backend.only_on("cuda", "emulator")
    if backend.name == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    monkeypatch.delenv("FOVEAL_KERNELS", raising=False)
    with overridden({"eight_bit.row_cost": -1, "selection.gathers": 0}):
        yield backend


def results(kind, q, k, v, **options):
    """Ours and the exact ones, each as the output and the LSE."""
    own = {"quantize": True}
    if kind == "float8":
        q, k, v, own = q.to(FLOAT8), k.to(FLOAT8), v.to(FLOAT8), {}
    assert any(f"forward_{kind}" in name for name in foveal.explain(q, k, v, **options, **own).kernels)
    wide = {name: x.double() if name == "sinks" else x for name, x in options.items()}
    exact = foveal.reference(*(x.double().nan_to_num(0) for x in (q, k, v)), **wide, return_lse=True)
    return foveal.attention(q, k, v, **options, **own, return_lse=True), exact


def check(kind, q, k, v, centre=0, **options):
    (out, lse), (exact, exact_lse) = results(kind, q, k, v, **options)
    assert (out - exact).norm() < ERROR[kind] * (exact - centre).norm()
    empty = exact_lse.isneginf()
    assert torch.equal(lse.isneginf(), empty) and not out[exact.eq(0).all(-1)].any()
    assert (lse - exact_lse)[~empty].abs().max() < 0.07
    return out


@pytest.mark.parametrize("kind", KINDS)
def test_grouped_heads_and_bounds(hopper, kind):
    qkv = hopper.qkv(2, 300, 530, 4, 2, 128, dtype=torch.bfloat16)
    check(kind, *qkv)
    check(kind, *qkv, causal="bottom_right", window=(200, 0))


@pytest.mark.parametrize("kind", ERROR)
def test_padding_and_hidden_keys_may_hold_anything(hopper, kind):
    q, k, v = hopper.qkv(3, 200, 400, 2, 1, 112)
    shown = hopper.coins(3, 1, 1, 400)
    for x in (k, v):
        x[~shown[:, 0, 0]] = x[0, 333:] = x[1, :140] = x[2] = math.nan
    q[0, 150:] = math.nan
    lens = {"q_lens": [150, 200, 200], "kv_starts": [0, 140, 0], "kv_lens": [333, 400, 0]}
    check(kind, q, k, v, mask=shown, **{name: hopper.ints(x) for name, x in lens.items()})


@pytest.mark.parametrize("kind", ERROR)
def test_packed_sequences_with_sinks(hopper, kind):
    q, k, v = (x[0] for x in hopper.qkv(1, 700, 700, 2, 2, 128))
    check(
        kind,
        q,
        k + 1,
        v,
        cu_seqlens_q=hopper.ints([5, 6, 270, 270, 680]),
        causal=True,
        sinks=hopper.randn(2) + 3,
    )


def test_selected_blocks(hopper):
    indices = torch.randint(-1, 5, (1, 2, 3, 3)).to(hopper.device)
    check("int8", *hopper.qkv(1, 380, 600, 2, 2, 128), mask=foveal.masks.selected(indices, (128, 128)))


def test_large_means_cost_nothing(hopper):
    q, k, v = hopper.qkv(1, 200, 600, 1, 1, 128)
    means = 6 * hopper.randn(128).sign()
    check("int8", q, k + 4 * means, v + means, centre=means)


def test_an_outlying_channel_is_spread(hopper):
    q, k, v = hopper.qkv(1, 200, 600, 1, 1, 128)
    q[..., 7] /= 20
    k[..., 7] *= 20
    check("int8", q, k, v)


@pytest.mark.parametrize("kind", ERROR)
def test_many_light_keys_count_beside_a_heavy_one(hopper, kind):
    """Each has a weight that float8 would flush beside the first's, and together they have most."""
    keys = 1 << (17 if hopper.name == "cuda" else 14)
    q, k, v = hopper.qkv(1, 8, keys, 1, 1, 128, dtype=torch.bfloat16)
    q[..., 0], k[..., 0], v = 4, 0, v + 1
    k[:, 0, :, 0], v[:, 0] = 28, 0
    (out, _), (exact, _) = results(kind, q, k, v)
    assert (out - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("kind", ERROR)
@pytest.mark.parametrize("which", range(3))
def test_a_nan_is_not_lost(hopper, kind, which):
    qkv = hopper.qkv(2, 130, 300, 1, 1, 128)
    qkv[which][0, 77, 0, 5] = math.nan
    (out, _), _ = results(kind, *qkv)
    assert out[0, 77, 0, 5].isnan() and out[1].isfinite().all()


def test_scales_of_each_head(hopper):
    q, k, v = (x.to(FLOAT8) for x in hopper.qkv(2, 200, 300, 4, 2, 128))
    scales = {
        f"{n}_scale": (torch.rand(2, heads) + 0.3).to(hopper.device)
        for n, heads in zip("qkv", (4, 2, 2), strict=True)
    }
    exact = foveal.reference(
        *(x.double() * s[:, None, :, None] for x, s in zip((q, k, v), scales.values(), strict=True))
    )
    assert (foveal.attention(q, k, v, **scales) - exact).norm() < ERROR["float8"] * exact.norm()
    scales["k_scale"][1, 0] = 0
    with pytest.raises(ValueError, match="k_scale"):
        out = foveal.attention(q, k, v, **scales)
        assert out[1, :, :2].isnan().all() and out[1, :, 2:].isfinite().all() and out[0].isfinite().all()
        foveal.check()
