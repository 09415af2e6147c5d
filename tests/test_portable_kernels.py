"""The kernels that serve what tensor cores do not. FOVEAL_KERNELS=simt sends the whole suite to them."""

import pytest
import torch

import foveal
from support import Capturing, assert_same, check, run


@pytest.fixture
def kernels(backend, monkeypatch):
    backend.only_on("cuda", "emulator")
    monkeypatch.setenv("FOVEAL_KERNELS", "simt")
    return backend


@pytest.mark.smoke
def test_a_deterministic_backward_pass_of_packed_sequences(kernels):
    arguments = {"cu_seqlens_q": kernels.ints([0, 70, 70, 95]), "causal": True, "deterministic": True}
    check(*kernels.qkv(1, 100), **arguments)


def test_shared_gradients_repeat_across_slices(kernels):
    real = torch.float64
    qkv = kernels.qkv(2, 70, dim=72, dtype=real)
    arguments = {
        "score_mod": Capturing(lambda t: lambda s, b, h, i, j: s * t[h], kernels.randn(2, dtype=real)),
        "mask": lambda b, h, i, j: i // 32 == j // 32,
        "bias": kernels.randn(1, 1, 1, 1, dtype=real),
        "sinks": kernels.randn(2, dtype=real),
        "deterministic": True,
    }
    gradient = kernels.randn(*qkv[0].shape, dtype=real)
    assert_same(check(*qkv, out_gradient=gradient, **arguments), run(*qkv, upstream=[gradient], **arguments))


@pytest.mark.parametrize("dim", [64, 80, 128])
def test_float32_scores_are_nearly_exact(kernels, dim):
    """With one key the LSE is the score. One chain of FMAs would have 3 to 5 times one rounding's error."""
    q, k, v = kernels.qkv(1, 500, 1, heads=1, dim=dim, dtype=torch.float32)
    q += 0.4 * k  # as large as the scores that win a row
    exact = (q.double() * k.double()).sum(-1).mT
    lse = foveal.attention(q, k, v, scale=1.0, return_lse=True)[1]
    assert (lse - exact).norm() < 1.7 * (exact.float() - exact).norm()


def test_float32_scores_may_be_minus_infinity(kernels):
    q, k, v = kernels.qkv(1, 20, heads=1, dtype=torch.float32)
    q = q.abs() + 1
    k[0, 3, 0, 0] = -torch.inf
    k[0, 7, 0, ::8] = -5e37  # only their sum overflows
    torch.testing.assert_close(foveal.attention(q, k, v), foveal.reference(q, k, v))


def test_head_sizes_past_a_thousand(kernels):
    check(*kernels.qkv(1, 20, 70, heads=1, dim=1030, dim_v=1024))


def test_explain_names_the_slow_path(kernels, monkeypatch):
    def reason(found):
        assert found.family == "simt"
        return next(note for note in found.notes if "slow path" in note)

    monkeypatch.delenv("FOVEAL_KERNELS", raising=False)
    q, k, v = kernels.qkv()
    if foveal.explain(q, k, v).family != "simt":
        assert "float64" in reason(foveal.explain(q.double(), k.double(), v.double()))
        assert "512" in reason(foveal.explain(*kernels.qkv(dim=1032)))
        by_query = kernels.randn(1, 1, 150, 1).requires_grad_()
        found = foveal.explain(q, k, v, bias=by_query, deterministic=True)
        assert found.family != "simt" and "deterministic" in reason(found.backward)
    monkeypatch.setenv("FOVEAL_KERNELS", "simt")
    assert "FOVEAL_KERNELS" in reason(foveal.explain(q, k, v))
    monkeypatch.setenv("FOVEAL_KERNELS", "fast")
    with pytest.raises(ValueError, match="FOVEAL_KERNELS is 'fast'"):
        foveal.attention(q, k, v)
