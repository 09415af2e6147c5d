"""float32, which each kernel family multiplies in a way of its own."""

import contextlib
from math import inf, nan
from unittest import mock

import pytest
import torch

import foveal
from foveal.compat.xformers.ops import memory_efficient_attention
from support import Capturing, check, run

F32 = torch.float32
on_tensor_cores = pytest.mark.parametrize("family", ["sm90", "sm80"], indirect=True)
on_hopper = pytest.mark.parametrize("family", ["sm90"], indirect=True)


@pytest.fixture(params=["sm90", "sm80", "simt"])
def family(request, backend, monkeypatch):
    """The back end, with that family. For sm80 the emulator plays the GPU with the least shared memory."""
    if request.param != "simt":  # in whose place the CPU runs once
        backend.only_on("cuda", "emulator")
    monkeypatch.setenv("FOVEAL_KERNELS", "" if request.param == "sm90" else request.param)
    with contextlib.ExitStack() as stack:
        if backend.name == "emulator" and request.param == "sm80":
            import emulator

            stack.enter_context(emulator.installed(capability=86))
        if backend.name != "cpu" and foveal.explain(*backend.qkv(dtype=F32)).family != request.param:
            pytest.skip(f"this GPU has no {request.param} kernels")
        yield backend


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("family", "dim", "dim_v"),
    # The portable kernels make more than 128 columns in two slices.
    [("sm90", 20, 72), ("sm80", 20, 72), ("sm80", 16, 72), ("simt", 20, 72), ("simt", 20, 136)],
    indirect=["family"],
)
def test_every_option(family, dim, dim_v):
    shapes = (1, 2, 70, 90), (2, 1, 1, 90), (2, 2, 70, 90), (1, 2, 70, 1)
    check(
        *family.qkv(2, 70, 90, heads=2, kv_heads=1, dim=dim, dim_v=dim_v, dtype=F32),
        causal="bottom_right",
        softcap=5.0,
        bias=tuple(family.randn(*shape, dtype=F32) for shape in shapes),
        alibi_slopes=family.randn(2, dtype=F32).abs() / 16,
        sinks=family.randn(2, dtype=F32),
        dropout=0.2,
        seed=3,
        kv_offset=5,
        q_lens=family.ints([70, 41]),
        kv_starts=family.ints([3, 0]),
        through_lse=True,
    )


@pytest.mark.parametrize(("of_qk", "of_v"), [(1, 1), (3, 1e30), (1e-15, 1e-12), (1e-15, 1e-25), (1, 1e-28)])
def test_any_magnitude(family, of_qk, of_v):
    q, k, v = family.qkv(1, 150, heads=1, dtype=F32)
    check(q * of_qk, k * of_qk, v * of_v, scale=0.125)
    # No one scale would bring these columns into a 16-bit range.
    columns = torch.logspace(-18, 18, 64).to(q)
    check(q * columns, k / columns, v, wanted="v")


@pytest.mark.parametrize("dim", [64, 80, 128])
@pytest.mark.parametrize(("size", "of_v"), [(3, 1), (10, 1), (30, 1), (30, 1e30)])
def test_large_scores(family, dim, size, of_v):
    if size > 3:
        family.only_on("cpu")  # which rounds scores as its plain formula does; GPUs take the next test
    for _ in family.sample(range(10), 3):
        q, k, v = family.qkv(1, 150, heads=1, dim=dim, dtype=F32)
        check(q * size, k * size, v * of_v)


@pytest.mark.parametrize("dim", [64, 80, 128])
@pytest.mark.parametrize(("size", "of_v"), [(10, 1), (30, 1), (30, 1e30)])
def test_scores_so_large_that_their_rounding_sets_the_error(family, dim, size, of_v):
    """One or two near ties decide a small call's error, the plain formula's too. So compare many calls."""
    q, k, v = family.qkv(64, 150, heads=1, dim=dim, dtype=F32)
    inputs, dout = (q * size, k * size, v * of_v), torch.randn_like(v)

    def results(attend, dtype, order=lambda x: x):
        q, k, v = leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        out = attend(order(q), order(k), v)
        return out, *torch.autograd.grad(out, leaves, dout.to(dtype))

    exact = results(foveal.reference, torch.float64)

    def errors(*how):
        """Each result's largest, for each call."""
        return torch.stack(
            [(a - b).abs().flatten(1).amax(1) for a, b in zip(results(*how), exact, strict=True)]
        )

    ours, plain = errors(foveal.attention, F32), errors(foveal.reference, F32)
    reordered = errors(foveal.reference, F32, lambda x: x.flip(-1))
    assert (ours / plain).log().mean(1).exp().max() < 1.25
    assert (ours.amax(1) <= 2 * torch.maximum(plain, reordered).amax(1)).all()


@pytest.mark.parametrize("dim", [64, 128])
def test_large_scores_where_no_single_tie_decides(family, dim):
    family.only_on("cpu", "cuda")
    q, k, v = family.qkv(8, 1024, heads=4, dim=dim, dtype=F32)
    check(q * 30, k * 30, v)


@pytest.mark.parametrize("dropout", [0.45, 0.9, 0.99])
def test_gradients_vanish_with_one_key_and_much_dropout(family, dropout):
    check(*family.qkv(1, 300, 1, heads=1, dtype=F32), dropout=dropout, seed=1)
    check(*family.qkv(1, 300, heads=1, dtype=F32), window=(0, 0), dropout=dropout, seed=1)


def test_infinities_nan_and_the_largest_number(family):
    q, k, v = family.qkv(1, 150, heads=1, dtype=F32)
    q[..., 0] = q[..., 0].abs()
    k[0, 7, 0, 0] = -inf  # a score of -inf, and so a weight of 0
    v[0, 9, 0, 1], v[0, 70, 0, 2], v[0, 149, 0, 3] = inf, -inf, nan
    v[0, 7, 0, 4] = torch.finfo(F32).max
    q[0, 5, 0, 9] = nan
    torch.testing.assert_close(foveal.attention(q, k, v), foveal.reference(q, k, v), equal_nan=True)


@pytest.mark.parametrize(("seq_q", "seq_kv"), [(256, 16384), (16384, 256)])
def test_sums_do_not_drift(family, seq_q, seq_kv):
    family.only_on("cuda")  # the emulator's sums are not truncated
    q, k, v = family.qkv(1, seq_q, seq_kv, dtype=F32)
    check(q, k, v)
    check(q, k, v + 3, out_gradient=torch.rand_like(q), wanted="v")


@on_tensor_cores
@pytest.mark.parametrize("dim", [64, 128])
def test_tf32_follows_the_matmul_setting(family, matmul, dim):
    torch.compiler.reset()
    qkv = family.qkv(1, 150, heads=1, dim=dim, dtype=F32)
    upstream = [family.randn(*qkv[0].shape, dtype=F32)]
    compiled = torch.compile(foveal.attention, backend="aot_eager", fullgraph=True)
    exact = run(*qkv, upstream=upstream)
    assert torch.equal(compiled(*qkv), exact["out"])
    matmul.fp32_precision = "tf32"
    found = foveal.explain(*qkv)
    assert any("TF32" in note for note in found.notes)
    rounded = run(*qkv, upstream=upstream)
    assert torch.equal(compiled(*qkv), rounded["out"])
    least, most = (2**-19, 2**-16) if found.family == "sm90" else (2**-16, 2**-9)
    for name in ("out", "q", "k", "v"):
        assert least < (rounded[name] - exact[name]).norm() / exact[name].norm() < most


@on_tensor_cores
@pytest.mark.parametrize("way", ["precise", "sdpa", "compiled", "nested", "layer", "xformers"])
def test_tf32_changes_neither_a_precise_call_nor_a_stand_in_for_torchs_kernel(family, matmul, way):
    torch.compiler.reset()
    x = family.randn(1, 150, 1, 64, dtype=F32).requires_grad_()
    sdpa = lambda x: torch.nn.functional.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3)
    eye = torch.eye(64, device=x.device)
    layer = (64, 1, eye.repeat(3, 1), eye[0].repeat(3) * 0, eye, eye[0] * 0, None, False)
    call = {
        "precise": lambda x: foveal.attention(x, x, x, precise=True),
        "sdpa": sdpa,
        "compiled": torch.compile(sdpa, backend="aot_eager", fullgraph=True),
        "nested": lambda x: sdpa(torch.nested.as_nested_tensor([x[0]], layout=torch.jagged)).values(),
        "layer": lambda x: torch._native_multi_head_attention(*[x[:, :, 0]] * 3, *layer)[0],
        "xformers": lambda x: memory_efficient_attention(x, x, x),
    }[way]

    def results():
        linear = lambda x, weight, _: (x.double() @ weight.double().T).float()  # torch's would use TF32
        with foveal.patch_sdpa(), mock.patch("torch.nn.functional.linear", linear):
            out = call(x)
        return out, *torch.autograd.grad(out.square().sum(), x)

    exact = results()
    matmul.fp32_precision = "tf32"
    for found, expected in zip(results(), exact, strict=True):
        assert (found - expected).norm() < 2**-22 * expected.norm()


@on_hopper
@pytest.mark.parametrize(
    ("seq_q", "seq_kv", "dim", "dim_v"),
    [(64, 64, 64, 64), (40, 197, 24, 40), (197, 50, 128, 128), (300, 257, 80, 96), (33, 130, 8, 128)],
)
def test_hopper_at_the_edges_of_its_tiles(family, seq_q, seq_kv, dim, dim_v):
    """With more work items than blocks, so that each buffer serves several."""
    qkv = family.qkv(2 if family.name == "emulator" else 150, seq_q, seq_kv, 2, 1, dim, dim_v, dtype=F32)
    found = foveal.explain(qkv[0].requires_grad_(), *qkv[1:])
    assert found.family == found.backward.family == "sm90"
    check(*qkv)
    check(*qkv, causal="top_left", window=(70, None))


@on_hopper
@pytest.mark.parametrize("wanted", "qkv")
def test_hopper_makes_one_gradient_alone(family, wanted):
    check(*family.qkv(2, 150, dim=32, dtype=F32), wanted=wanted, causal=True)


@pytest.mark.smoke
@on_hopper
def test_hopper_ignores_the_unused_rows_of_packed_sequences(family):
    qkv = family.qkv(1, 400, dim=32, dtype=F32)
    arguments = {
        "cu_seqlens_q": family.ints([5, 270, 270, 390]),
        "mask": lambda b, h, i, j: (i // 64 + j // 64 + h) % 3 != 0,
        "score_mod": Capturing(lambda t: lambda s, b, h, i, j: s * t[h], family.randn(2, dtype=F32)),
    }
    for x in qkv:
        x[:, :5] = x[:, 390:] = nan
    check(*qkv, **arguments)


@on_hopper
@pytest.mark.parametrize(
    ("sizes", "arguments", "expected"),
    [
        ({"dim": 16}, {}, "sm80"),
        ({"dim": 136}, {}, "sm80"),
        ({"seq_q": 32, "seq_kv": 200}, {}, "sm80"),
        ({"seq_q": 200, "seq_kv": 32}, {}, "sm80"),
        ({}, {"deterministic": True}, "sm80"),
        ({}, {"deterministic": True, "score_mod": lambda s, b, h, i, j: s * 2}, "sm80"),
        ({}, {"dropout": 0.3}, "sm90"),
        ({}, {"dropout": 0.4}, "sm80"),
    ],
)
def test_both_passes_take_one_family(family, sizes, arguments, expected):
    """Another family would round the scores otherwise, and its weights would not fit the LSE."""
    q, k, v = family.qkv(**sizes, dtype=F32)
    found = foveal.explain(q.requires_grad_(), k, v, **arguments)
    assert found.family == found.backward.family == expected


@on_tensor_cores
def test_the_forward_pass_follows_a_gradient_that_only_the_portable_kernels_repeat(family):
    q, k, v = family.qkv(2, 8, 136, dtype=F32)
    gains, pair = (
        family.randn(2, dtype=F32).requires_grad_(),
        family.randn(8, 136, dtype=F32).requires_grad_(),
    )
    for arguments in (
        {"score_mod": lambda s, b, h, i, j: s * gains[h]},
        {"score_mod": lambda s, b, h, i, j: s * 2, "bias": pair},
        {"bias": pair[None, None, :, :1]},
    ):
        found = foveal.explain(q, k, v, deterministic=True, **arguments)
        assert found.family == found.backward.family == "simt"
    scaled = Capturing(lambda t: lambda s, b, h, i, j: s * (1 + t[h] / 4), gains)
    check(q * 8, k, v, score_mod=scaled, deterministic=True)


@pytest.mark.parametrize("dim", [8, 64])
def test_a_gradient_that_sums_thousands_of_terms_keeps_its_last_bits(backend, dim):
    """A constant bias moves each row's LSE by itself, so its gradient counts the rows."""
    q, k, v = backend.qkv(1, 700, heads=4, dim=dim, dtype=torch.float32)
    bias = torch.zeros(1, 4, 1, 1, device=backend.device, requires_grad=True)
    (gradient,) = torch.autograd.grad(foveal.attention(q, k, v, bias=bias, return_lse=True)[1].sum(), bias)
    assert (gradient - 700).abs().max() <= 4 * torch.finfo(torch.float32).eps * 700
