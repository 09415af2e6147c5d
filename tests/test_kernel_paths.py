"""Paths of the Hopper kernels that ordinary random inputs of test size do not reach."""

import contextlib
import itertools

import pytest
import torch

import emulator
import foveal
from foveal._runtime import _cache
from support import assert_same, check, overridden, run


@pytest.mark.parametrize(
    ("dim", "dtype", "biased"),
    [
        pytest.param(128, torch.float16, False, marks=pytest.mark.smoke),
        (64, torch.bfloat16, False),
        (32, torch.float16, True),
    ],
)
def test_scores_that_leap_far_above_the_earlier_keys(backend, dim, dtype, biased):
    q, k, v = backend.qkv(batch=1, seq_q=190, seq_kv=600, dim=dim, dtype=dtype)
    options = {"bias": backend.randn(1, 2, 190, 600, dtype=dtype)} if biased else {}
    # Past float16's range of weights, and past float32's.
    for factor in (6, 100):
        leaping = k.clone()
        leaping[:, 333:400] *= factor
        check(q, leaping, v, causal=True, **options)


@pytest.mark.parametrize("dim", [32, 64, 128])
def test_calls_that_fill_the_gpu(backend, dim):
    """Many heads get more consumers, and every block takes many items."""
    backend.only_on("cuda")
    for seq, causal in [(380, False), (1100, False), (1100, True)]:
        check(*backend.qkv(batch=4, seq_q=seq, heads=16, dim=dim), causal=causal)


@pytest.mark.parametrize("members", [(1, 2), (9, 1), (1, 1)])
@pytest.mark.parametrize("seq", [49, 200])
def test_a_bias_that_many_share(backend, members, seq):
    q, k, v = backend.qkv(batch=9, seq_q=seq, heads=2 if members == (1, 2) else 4, dim=32)
    check(q, k, v, bias=backend.randn(*members, seq, seq), causal=True)


@pytest.mark.parametrize("dim", [32, 64, 128])
def test_a_streamed_bias_gives_the_same_bits_under_load(backend, dim):
    """A buffer that is refilled too soon shows only now and then, when memory is busy."""
    backend.only_on("cuda")
    q, k, v = (torch.randn(8, 2048, 8, dim, dtype=torch.bfloat16, device="cuda") for _ in range(3))
    bias = torch.randn(1, 8, 2048, 2048, dtype=torch.bfloat16, device="cuda")

    by_atomics = foveal.explain(q, k, v).family != "sm90"  # the bias's gradient, unless it is asked not to be

    def repeatable():
        results = run(q, k, v, bias=bias, causal=True, deterministic=by_atomics)
        return {name: results[name] for name in ("out", "k", "v", "bias")}

    first = repeatable()
    for _ in range(30):
        assert_same(first, repeatable())


def test_every_head_size_and_length_has_tiles_that_fit():
    dims = [(dim, dim) for dim in range(8, 257, 8)] + [(8, 256), (256, 8), (192, 128), (40, 136)]
    for (dim, dim_v), (seq_q, seq_kv), heavy, deterministic in itertools.product(
        dims, [(1, 40), (40, 380), (200, 200), (2000, 100), (2000, 2000)], [False, True], [False, True]
    ):
        shapes = [(4, seq_q, 8, dim), (4, seq_kv, 8, dim), (4, seq_kv, 8, dim_v), (1, 8, seq_q, seq_kv)]
        dtypes = [*[torch.bfloat16] * 3, torch.float32 if dim % 16 else torch.bfloat16]
        q, k, v, bias = (
            torch.empty(s, dtype=t, requires_grad=True) for s, t in zip(shapes, dtypes, strict=True)
        )
        options = {"bias": bias, "softcap": 30.0, "dropout": 0.1, "seed": 1} if heavy else {}
        options["deterministic"] = deterministic

        def train(q=q, k=k, v=v, bias=bias, options=options):
            out = foveal.attention(q, k, v, **options)
            torch.autograd.grad(out, (q, k, v, bias), torch.empty_like(out), allow_unused=True)

        names = [kernel.name for kernel in _cache.sources(train)]
        assert any("sm90_forward" in name for name in names), (dim, dim_v, seq_q, seq_kv, heavy)
        assert any("sm90_backward" in name for name in names), (dim, dim_v, seq_q, seq_kv, heavy)


def _many_items(backend):
    """A batch that gives every block several items, so that the backward kernel looks after dQ's sums."""
    return 30 if backend.name == "cuda" else 3


@pytest.mark.parametrize(
    ("dim", "dim_v", "options"),
    [
        pytest.param(128, 128, {}, marks=pytest.mark.smoke),
        (104, 64, {"causal": True, "softcap": 30.0}),
        (72, 72, {"window": (670, 0), "dropout": 0.2, "seed": 1}),
    ],
)
def test_dq_is_zeroed_and_rounded_beside_the_products(backend, dim, dim_v, options):
    q, k, v = backend.qkv(_many_items(backend), 150, 800, heads=8, kv_heads=4, dim=dim, dim_v=dim_v)
    check(q, k, v, **options)


def test_dq_is_zeroed_and_rounded_for_packed_sequences(backend):
    lengths = torch.tensor([3, 97, 0, 290, 110] * _many_items(backend))
    boundaries = lengths.cumsum(0).to(backend.device)
    q, k, v = (x[0] for x in backend.qkv(1, int(lengths.sum()) + 20, heads=3, dim=40))
    with overridden({"backward.dq_zeroing": 2}):  # which pays only for longer sequences
        check(q, k, v, cu_seqlens_q=boundaries, causal=True)


@pytest.mark.parametrize("packed", [False, True])
def test_dq_is_zeroed_and_rounded_where_a_groups_heads_are_cut(backend, packed):
    backend.only_on("cuda", "emulator")
    length = 2500 if backend.name == "cuda" else 700
    q, k, v = (x[0] if packed else x for x in backend.qkv(1, length, heads=16, kv_heads=1))
    options = {"causal": True} | ({"cu_seqlens_q": backend.ints([0, 9, length - 30])} if packed else {})
    machine = (
        emulator.installed(multiprocessors=8) if backend.name == "emulator" else contextlib.nullcontext()
    )
    with machine, overridden({"backward.dq_zeroing": 2, "backward.separate_dq": 0}):
        plan = foveal.explain(q, k.clone().requires_grad_(), v, **options)
        assert plan.family != "sm90" or "copy_f32" in str(plan)
        check(q, k, v, **options)


@pytest.mark.parametrize(
    ("dim", "group", "kind"),
    [
        pytest.param(128, 4, "documents", marks=pytest.mark.smoke),
        (64, 8, "documents"),
        (72, 8, "packed"),
        (64, 2, "window"),
        (64, 1, "window"),
        (128, 6, "by head"),
    ],
)
def test_tiles_follow_the_edges_of_what_queries_see(backend, dim, group, kind):
    """With heads packed into a tile where they can be, and consumers that skip a window's first tiles."""
    q, k, v = backend.qkv(1, 520, heads=2 * group, kv_heads=2, dim=dim)
    lengths = torch.tensor([1, 200, 17, 290, 12])
    ids = torch.repeat_interleave(lengths).to(backend.device)
    options = {
        "documents": {"mask": foveal.masks.documents(ids)},
        "by head": {"mask": lambda b, h, i, j: (ids[i] == ids[j]) | (h % 2 == 1)},
        "packed": {"cu_seqlens_q": backend.ints([0, *lengths.cumsum(0).tolist()])},
        "window": {"window": (70, 0)},
    }[kind]
    check(*(x[0] if kind == "packed" else x for x in (q, k, v)), causal=True, **options)


def test_dq_is_whole_under_load(backend):
    """A tile that is zeroed late or rounded early shows only now and then."""
    backend.only_on("cuda")
    q, k, v = (torch.randn(16, 1024, 16, 128, dtype=torch.bfloat16, device="cuda") for _ in range(3))
    gradient = torch.randn_like(q)
    for causal in (False, True):
        expected = run(q, k, v, upstream=[gradient], causal=causal, deterministic=True)["q"].float()
        for _ in range(30):
            found = run(q, k, v, upstream=[gradient], causal=causal)["q"].float()
            assert ((found - expected).norm(dim=-1) <= 0.02 * expected.norm(dim=-1) + 1e-3).all()


@pytest.mark.parametrize("dim", [pytest.param(128, marks=pytest.mark.smoke), 80])
def test_one_block_takes_both_tiles_of_keys(backend, dim):
    batch = 33 if backend.name == "cuda" else 3
    q, k, v = backend.qkv(batch, 197, heads=4, dim=dim)
    lengths = torch.tensor([190, 17, 0] * (batch // 3), device=backend.device)
    check(q, k, v, **({"causal": True} if dim == 128 else {"kv_lens": lengths, "q_lens": lengths.flip(0)}))


@pytest.mark.parametrize(("seq_q", "seq_kv", "heads"), [(700, 700, 4), (2500, 77, 1)])
def test_lines_are_cut_where_they_are_too_few_for_the_gpu(backend, seq_q, seq_kv, heads):
    backend.only_on("cuda", "emulator")
    qkv = backend.qkv(1, seq_q, seq_kv, heads=heads, kv_heads=1, dim=60)
    with emulator.installed(multiprocessors=16) if backend.name == "emulator" else contextlib.nullcontext():
        check(*qkv, causal=seq_q == seq_kv)


@pytest.mark.parametrize(("batch", "seq_kv"), [(5, 300), (1, 44)])
def test_a_float32_bias_is_streamed(backend, batch, seq_kv):
    bias = torch.randn(1, 2, 150, seq_kv, device=backend.device)
    check(*backend.qkv(batch, 150, seq_kv), bias=bias, causal=True)


@pytest.mark.parametrize("paired", [False, True])
def test_a_bias_for_each_key_is_staged(backend, paired):
    q, k, v = backend.qkv(5, 400, 330, dim=32)
    k[:, 200:] *= 8  # a failed speculation reads it again
    padding = torch.randn(5, 1, 1, 330, device=backend.device)
    check(q, k, v, bias=(padding, backend.randn(1, 2, 400, 330)) if paired else padding, causal=True)


def test_blocks_keep_step_beside_a_full_bias(backend):
    batch = 70 if backend.name == "cuda" else 2
    check(*backend.qkv(batch, 100, 600, dim=128), bias=backend.randn(batch, 2, 100, 600))


def test_a_precise_call_follows_maxima_that_grow_late(backend):
    q, k, v = backend.qkv(1, 40, 2500)
    k[:, 1500:] *= 4
    check(q, k, v, precise=True)


@pytest.mark.parametrize(("dim", "dim_v"), [(88, 88), (96, 40)])
def test_long_sequences_of_middling_heads_take_80_queries_at_a_time(backend, dim, dim_v):
    backend.only_on("cuda")
    qkv = backend.qkv(2, 2100, heads=8, dim=dim, dim_v=dim_v)
    plan = foveal.explain(*(x.detach().requires_grad_() for x in qkv))
    assert plan.family != "sm90" or plan.backward.tile_q == 80
    check(*qkv)


@pytest.mark.parametrize(("dim", "dim_v"), [(192, 128), (24, 128), (64, 256)])
def test_many_sequences_that_leave_half_a_tile_of_queries_empty(backend, dim, dim_v):
    backend.only_on("cuda", "emulator")
    check(*backend.qkv(32 if backend.name == "cuda" else 2, 150, heads=4, dim=dim, dim_v=dim_v))
