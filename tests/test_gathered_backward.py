"""The backward kernels that gather the keys of a fine selection."""

import contextlib
import math

import pytest
import torch

import foveal
from foveal.masks import selected
from support import Capturing, assert_same, check, overridden, run

BF16 = torch.bfloat16
WAYS = ("scatter", "collect", "fused")


@pytest.fixture
def gathered(backend):
    """`check` by one of the ways, which the planner keeps for larger calls. It stays chosen for the test."""
    backend.only_on("cuda", "emulator")

    def check_by(way, q, k, v, *, tiles=None, wanted=None, out_gradient=None, through_lse=False, **arguments):
        settings = {f"gathered.{name}": x for name, x in {"way": WAYS.index(way), **(tiles or {})}.items()}
        chosen.enter_context(overridden({"selection.gathers": 1, **settings}))
        plain = {name: x.make(*x.tensors) if isinstance(x, Capturing) else x for name, x in arguments.items()}
        explanation = foveal.explain(*(x.detach().requires_grad_() for x in (q, k, v)), **plain)
        assert f"gathered_backward_{way}" in " ".join(explanation.backward.kernels)
        return check(q, k, v, wanted=wanted, out_gradient=out_gradient, through_lse=through_lse, **arguments)

    with contextlib.ExitStack() as chosen:
        yield check_by


def lists(backend, batch, heads, seq_q, seq_kv, places, block=(1, 1)):
    """In any order, with repeats and unused places."""
    shape = (batch, heads, math.ceil(seq_q / block[0]), places)
    return selected(torch.randint(-1, math.ceil(seq_kv / block[1]), shape).to(backend.device), block)


@pytest.mark.parametrize("way", [*WAYS[:2], pytest.param("fused", marks=pytest.mark.smoke)])
def test_blocks_for_each_query_in_several_strips(backend, gathered, way):
    qkv = backend.qkv(1, 100, 300, heads=32, kv_heads=2, dim=128, dtype=BF16)
    mask = lists(backend, 1, 2, 100, 300, 3, (1, 64))
    gathered(way, *qkv, mask=mask, causal="bottom_right", tiles={"strip_lists": 64, "chunk_lists": 32})


@pytest.mark.parametrize("heads", [16, pytest.param(128, marks=pytest.mark.smoke)])
def test_single_keys_of_a_latent_cache(backend, gathered, heads):
    q, k, _ = backend.qkv(1, 3, 300, heads=heads, kv_heads=1, dim=576, dtype=BF16)
    gathered("scatter", q, k, k[..., :512], mask=lists(backend, 1, 1, 3, 300, 120))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("heads", "list_heads", "block"),
    [(6, 6, (1, 64)), (6, 1, (3, 24)), (2, 2, (1, 1)), (6, 6, (7, 150)), (2, 2, (16, 5)), (10, 2, (32, 16))],
    ids=str,
)
def test_any_block_and_any_sharing(backend, gathered, way, heads, list_heads, block):
    if block[1] not in (64, 150):
        backend.only_on("emulator")
    qkv = backend.qkv(2, 45, 230, heads=heads, kv_heads=2)
    gathered(way, *qkv, mask=lists(backend, 2, list_heads, 45, 230, 4, block), causal="bottom_right")


@pytest.mark.parametrize("way", ["collect", "fused"])
def test_a_chunk_of_thousands_of_lists(backend, gathered, way):
    qkv = backend.qkv(1, 1100, 700, heads=1)
    gathered(way, *qkv, mask=lists(backend, 1, 1, 1100, 700, 1, (1, 64)), tiles={"chunk_lists": 2048})


@pytest.mark.parametrize(
    ("way", "dim", "dim_v", "heads"),
    [
        *((way, *sizes) for way in WAYS for sizes in ((36, 20, 8), (72, 104, 5), (192, 128, 24))),
        ("collect", 200, 136, 40),
        ("scatter", 320, 320, 70),
        ("scatter", 576, 512, 20),
    ],
)
def test_head_sizes(backend, gathered, way, dim, dim_v, heads):
    backend.only_on("emulator")
    qkv = backend.qkv(1, 6, 200, heads=heads, kv_heads=1, dim=dim, dim_v=dim_v, dtype=BF16)
    gathered(way, *qkv, mask=lists(backend, 1, 1, 6, 200, 4, (1, 64)))


@pytest.mark.parametrize("way", WAYS)
def test_padding_may_hold_anything(backend, gathered, way):
    q, k, v = backend.qkv(2, 20, 200, heads=4, kv_heads=1)
    lengths = {"q_lens": [20, 7], "kv_starts": [37, 0], "kv_lens": [200, 150]}
    arguments = {name: backend.ints(x) for name, x in lengths.items()}
    arguments["mask"] = lists(backend, 1, 1, 20, 200, 3, (2, 64))
    dout = torch.randn_like(q)
    clean = gathered(way, q, k, v, out_gradient=dout, **arguments)
    q[1, 7:] = dout[1, 7:] = k[0, :37] = v[0, :37] = k[1, 150:] = v[1, 150:] = math.nan
    for name, result in run(q, k, v, upstream=[dout], **arguments).items():
        torch.testing.assert_close(result, clean[name], atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("by_row", [False, True])
def test_packed_sequences(backend, gathered, way, by_row):
    qkv = backend.qkv((), 70, 330, heads=4, kv_heads=1)
    bounds = {"cu_seqlens_q": [2, 3, 40, 40, 66], "cu_seqlens_kv": [0, 70, 200, 210, 325]}
    indices = torch.randint(-1, 3, (70, 1, 2) if by_row else (4, 1, 19, 2)).to(backend.device)
    arguments = {name: backend.ints(x) for name, x in bounds.items()}
    gathered(
        way, *qkv, mask=selected(indices, (1 if by_row else 2, 48)), tiles={"strip_lists": 32}, **arguments
    )


@pytest.mark.parametrize("way", WAYS)
def test_bad_boundaries_and_lists_are_reported_and_do_no_harm(backend, gathered, way):
    backend.only_on("emulator")  # which sees every stray access
    q, k, v = backend.qkv((), 70, 330, heads=4, kv_heads=1)
    bounds = {"cu_seqlens_q": backend.ints([0, 30, 50, 70]), "cu_seqlens_kv": backend.ints([0, 90, 200, 330])}
    indices = torch.randint(-1, 3, (70, 1, 2))
    arguments = {"mask": selected(indices, (1, 48)), **bounds}
    results = gathered(way, q, k, v, **arguments)
    bounds["cu_seqlens_q"].copy_(backend.ints([40, 9, 500, 20]))
    bounds["cu_seqlens_kv"].copy_(backend.ints([100, -5, 900, 60]))
    indices[::3] = torch.tensor([-7, 1 << 40])
    with pytest.raises(ValueError, match=r"cu_seqlens|indices"):
        foveal.attention_backward(q, q, k, v, results["out"], results["lse"], **arguments)
        foveal.check()


@pytest.mark.parametrize("way", WAYS)
def test_offsets_and_a_window(backend, gathered, way):
    qkv = backend.qkv(1, 30, 200, heads=4, kv_heads=1)
    mask = lists(backend, 1, 1, 36, 275, 3, (4, 64))
    gathered(way, *qkv, mask=mask, q_offset=6, kv_offset=75, causal="bottom_right", window=(120, 0))


@pytest.mark.parametrize(
    ("way", "dim", "heads"), [("fused", 64, 4), ("scatter", 64, 4), ("collect", 192, 4), ("scatter", 192, 24)]
)
def test_every_option_at_once(backend, gathered, way, dim, heads):
    if dim != 64:
        backend.only_on("emulator")
    floats = lambda *shape: backend.randn(*shape, dtype=torch.float32)
    gathered(
        way,
        *backend.qkv(2, 6, 90, heads=heads, kv_heads=1, dim=dim, dim_v=64, dtype=BF16),
        mask=(lists(backend, 2, 1, 6, 90, 3, (2, 20)), lambda b, h, i, j: (i + j + h) % 5 != 0),
        softcap=5.0,
        alibi_slopes=floats(heads).abs() / 50,
        bias=(backend.randn(2, heads, 6, 90, dtype=BF16), floats(1, 1, 1, 90)),
        sinks=floats(heads),
        score_mod=Capturing(
            lambda a, c: lambda s, b, h, i, j: s * a[h] + c[j] * i, floats(heads), floats(90) / 4
        ),
        through_lse=True,
        **({"wanted": ["q", "k", "v", "sinks"]} if way == "fused" else {"dropout": 0.3, "seed": 5}),
    )


@pytest.mark.parametrize("way", ["scatter", "fused"])
def test_a_relative_bias_and_a_mask_of_keys(backend, gathered, way):
    backend.only_on("emulator")
    qkv = backend.qkv(1, 9, 90, heads=4, kv_heads=1)
    table = backend.randn(4, 99, dtype=torch.float32)
    gathered(
        way,
        *qkv,
        mask=(lists(backend, 1, 1, 9, 90, 3, (1, 16)), backend.coins(1, 1, 1, 90)),
        score_mod=Capturing(lambda t: lambda s, b, h, i, j: s + t[h, j - i + 9], table),
        wanted=["q", "k", "v"] if way == "fused" else None,
    )


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("wanted", ["q", "k", "v"])
def test_one_gradient_alone(backend, gathered, way, wanted):
    qkv = backend.qkv(1, 9, 200, heads=4, kv_heads=1)
    gathered(way, *qkv, mask=lists(backend, 1, 1, 9, 200, 3, (1, 64)), wanted=[wanted])


@pytest.mark.parametrize("precise", [False, True])
@pytest.mark.parametrize(
    ("way", "dim", "heads"),
    [
        ("fused", 128, 16),
        ("fused", 128, 1),
        ("collect", 128, 16),
        ("scatter", 576, 16),
        ("scatter", 576, 128),
    ],
)
def test_delta_is_settled_where_k_and_v_have_a_mean(backend, gathered, way, dim, heads, precise):
    queries = 600 if heads == 1 else 2
    q, k, v = backend.qkv(1, queries, 400, heads=heads, kv_heads=1, dim=dim, dtype=BF16)
    k += 8
    v = k[..., :512] if dim == 576 else v + 8
    mask = lists(backend, 1, 1, queries, 400, 4, (1, 64))
    dout = backend.randn(1, queries, heads, v.shape[-1], dtype=BF16)
    ours = gathered(way, q, k, v, mask=mask, out_gradient=dout, precise=precise)["q"]
    q, k, v = (x.double().requires_grad_() for x in (q, k, v))
    (exact,) = torch.autograd.grad(foveal.reference(q, k, v, mask=mask), q, dout.double())
    assert (ours - exact).norm() < 0.03 * exact.norm()


def test_deterministic_gradients_repeat(backend, gathered):
    qkv = backend.qkv(1, 100, 100, heads=4, kv_heads=1)
    arguments = {"mask": lists(backend, 1, 2, 100, 100, 2, (1, 64)), "deterministic": True}
    dout = torch.randn_like(qkv[0])
    first = gathered("collect", *qkv, out_gradient=dout, tiles={"chunk_lists": 32}, **arguments)
    assert_same(first, run(*qkv, upstream=[dout], **arguments))


@pytest.mark.parametrize("capability", [80, 89])
@pytest.mark.parametrize("way", WAYS)
def test_older_gpus(backend, gathered, capability, way):
    backend.only_on("emulator")
    import emulator

    q, k, _ = backend.qkv(1, 3, 200, heads=40, kv_heads=1, dim=128 if way == "fused" else 576, dtype=BF16)
    with emulator.installed(capability=capability):
        gathered(way, q, k, k[..., :512], mask=lists(backend, 1, 1, 3, 200, 3, (1, 64)))


def explained(heads, kv_heads, dim, block, places, seq_q=32768, seq_kv=32768, dtype=BF16, **arguments):
    q = torch.empty(1, seq_q, heads, dim, dtype=dtype, requires_grad=True)
    k, v = (torch.empty(1, seq_kv, kv_heads, dim, dtype=dtype, requires_grad=True) for _ in "kv")
    mask = selected(torch.empty(1, kv_heads, seq_q // block[0], places, dtype=torch.int32), block)
    v = k[..., :512] if dim == 576 else v
    return foveal.explain(q, k, v, mask=mask, **{"capability": 90, **arguments}).backward


def test_the_planner_gathers_fine_selections_only():
    for list_heads in (2, 32):
        assert "fused" in " ".join(explained(32, list_heads, 128, (1, 64), 16, causal=True).kernels)
    assert "collect" in " ".join(explained(32, 2, 128, (1, 64), 16, causal=True, deterministic=True).kernels)
    for capability in (80, 90):
        assert "scatter" in " ".join(
            explained(128, 1, 576, (1, 1), 2048, 4096, capability=capability).kernels
        )
    for coarse in (explained(12, 12, 128, (128, 128), 32), explained(12, 12, 128, (64, 64), 64)):
        assert coarse.family == "sm90" and not coarse.notes


def test_a_refusal_is_explained():
    backward = explained(32, 2, 128, (1, 64), 16, dtype=torch.float32)
    assert any("not gathered" in note and "float16" in note for note in backward.notes)


def test_the_workspace_grows_with_the_length_and_not_its_square():
    short, long = (explained(16, 1, 64, (1, 64), 16, n, n).workspace_bytes for n in (1 << 15, 1 << 17))
    assert long <= 4 * short
