"""Head sizes past 256, where Hopper's backward pass goes a strip of keys at a time."""

import itertools
import math

import pytest
import torch

import emulator
import foveal
from support import Capturing, assert_same, check, overridden, run


def strips_of(slots):
    """Cuts inputs of test size as the planner cuts long ones: one head, and that many tiles of keys."""
    return overridden({"backward.strip_megabytes": 0, "backward.strip_slots": slots})


@pytest.mark.parametrize(
    ("dim", "dim_v", "dtype"),
    [
        pytest.param(512, 512, torch.bfloat16, marks=pytest.mark.smoke),
        (512, 64, torch.float16),
        (72, 384, torch.bfloat16),
        (391, 259, torch.float16),
        (1024, 1000, torch.bfloat16),
    ],
)
def test_head_sizes(backend, dim, dim_v, dtype):
    qkv = backend.qkv(1, 150, 270, heads=2, kv_heads=1, dim=dim, dim_v=dim_v, dtype=dtype)
    check(*qkv, through_lse=True)
    with strips_of(1):
        check(*qkv, causal=True)


def test_lengths_and_windows(backend):
    cases = [(1, 1, None), (64, 129, None), (300, 5, (0, 0)), (3, 0, None), (400, 520, (70, 20))]
    for (seq_q, seq_kv, window), slots in itertools.product(cases, (2, 8)):
        with strips_of(slots):
            check(*backend.qkv(2, seq_q, seq_kv, heads=1, dim=264), window=window)


@pytest.mark.parametrize("wanted", ["q", "k", "v", "bias"])
def test_one_gradient_alone(backend, wanted):
    with strips_of(1):
        check(*backend.qkv(1, 70, 136, dim=264), bias=backend.randn(1, 2, 70, 136), wanted=[wanted])


def test_rows_outside_the_lengths_may_hold_anything(backend):
    q, k, v = backend.qkv(2, 200, 300, heads=1, dim=264)
    lengths = {"q_lens": [131, 0], "kv_starts": [140, 3], "kv_lens": [290, 100]}
    options = {name: backend.ints(values) for name, values in lengths.items()}
    options["deterministic"] = foveal.explain(q, k, v).family != "sm90"  # others would add dQ by atomics
    gradient = backend.randn(2, 200, 1, 264)
    with strips_of(2):
        clean = check(q, k, v, out_gradient=gradient, **options)
        for tensor in (q, gradient):
            tensor[0, 131:] = tensor[1] = math.nan
        for tensor in (k, v):
            tensor[0, :140] = tensor[0, 290:] = tensor[1, 100:] = math.nan
        assert_same(clean, run(q, k, v, upstream=[gradient], **options))


@pytest.mark.smoke
def test_packed_sequences_that_cross_strips(backend):
    q, k, v = backend.qkv(1, 480, 700, heads=2, kv_heads=1, dim=264)
    options = {
        "cu_seqlens_q": backend.ints([2, 140, 140, 150, 155, 160, 300, 470]),
        "cu_seqlens_kv": backend.ints([1, 270, 280, 280, 290, 300, 560, 690]),
        "mask": lambda b, h, i, j: (j // 128 != 1) | (i % 3 == h),
        "dropout": 0.2,
        "seed": 5,
    }
    with strips_of(2):
        check(q, k, v, **options)


@pytest.mark.parametrize("family", ["bias", "functions", "relative"])
def test_options(backend, family):
    q, k, v = backend.qkv(2, 140, 200, heads=2, kv_heads=1, dim=320, dtype=torch.bfloat16)
    small = backend.randn(2, dtype=torch.float32)
    options = {
        "bias": {
            "bias": (backend.randn(1, 2, 140, 200), backend.randn(2, 1, 1, 200, dtype=torch.float32)),
            "alibi_slopes": small.abs() / 50,
            "sinks": small,
            "dropout": 0.3,
            "seed": 2,
            "kv_offset": 7,
        },
        "functions": {
            "score_mod": Capturing(lambda gain: lambda s, b, h, i, j: s * gain[h], small),
            "softcap": 5.0,
            "mask": backend.coins(2, 1, 140, 200) & (torch.arange(200) >= 128).to(backend.device),
        },
        "relative": {
            "score_mod": Capturing(
                lambda table: lambda s, b, h, i, j: s + table[j - i + 140],
                backend.randn(340, dtype=torch.float32),
            ),
            "scale": -0.05,
        },
    }[family]
    with strips_of(1):
        check(q, k, v, **options)


def test_precise_sums_over_many_keys(backend):
    q, k, v = backend.qkv(1, 70, 2200, heads=1, dim=264)
    k[:, 1500:] *= 3  # moves the reference late
    check(q, k, v, precise=True, deterministic=True)


def test_the_workspace_is_linear_in_the_length(backend):
    backend.only_on("cuda", "emulator")

    def workspace(length):
        q = torch.empty(1, length, 1, 512, dtype=torch.float16, device=backend.device, requires_grad=True)
        found = foveal.explain(q, q, q)
        if found.family != "sm90":
            pytest.skip("only for Hopper")
        return found.backward.workspace_bytes

    for length in (4096, 2**15, 2**17):
        assert workspace(length) <= max(128 * 2**20, 17 * 1024 * length) + 2100 * length


@pytest.mark.parametrize("causal", [False, True])
def test_strips_that_fill_the_gpu_repeat_bit_for_bit(backend, causal):
    backend.only_on("cuda")
    qkv = backend.qkv(3, 6000, heads=1, dim=512, dtype=torch.bfloat16)
    options = {"causal": causal, "deterministic": foveal.explain(*qkv).family != "sm90"}
    gradient = backend.randn(3, 6000, 1, 512, dtype=torch.bfloat16)
    first = check(*qkv, out_gradient=gradient, **options)
    for _ in range(10):
        assert_same(first, run(*qkv, upstream=[gradient], **options))


@pytest.mark.parametrize(("dim", "options"), [(256, {"causal": True}), (192, {"softcap": 20.0})])
def test_narrower_heads_in_strips(backend, dim, options):
    backend.only_on("cuda", "emulator")
    with overridden({"backward.in_strips": 1}):
        check(*backend.qkv(2, 270, 300, heads=2, kv_heads=1, dim=dim), **options)


@pytest.mark.parametrize("causal", [False, True])
def test_narrower_heads_take_strips_only_within_the_memory_of_dqs_sums(causal):
    taken = []
    for batch, length in [(1, 300), (16, 1024), (4, 4096), (1, 16384), (1, 65536)]:
        q = torch.empty(batch, length, 8, 256, dtype=torch.bfloat16, requires_grad=True)
        with emulator.installed(multiprocessors=132):
            backward = foveal.explain(q, q, q, causal=causal).backward
        taken.append("backward_scores" in str(backward))
        assert backward.workspace_bytes <= 1.3 * 4 * q.numel()
    assert taken == [False, True, not causal, False, False]
