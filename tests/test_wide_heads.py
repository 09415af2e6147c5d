"""Head sizes past 256, where Hopper's passes may go a strip at a time."""

import itertools
import math

import pytest
import torch

import emulator
import foveal
from support import Capturing, assert_same, check, overridden, run


def sizes_of_strips(slots, megabytes):
    sizes = {"strip_megabytes": megabytes, "strip_slots": slots}
    return {f"{which}.{name}": size for which in ("forward", "backward") for name, size in sizes.items()}


def strips_of(slots, forward=True, megabytes=0):
    """Cuts inputs of test size as the planner cuts long ones: one head, and that many tiles of each strip."""
    return overridden({"forward.in_strips": int(forward)} | sizes_of_strips(slots, megabytes))


either_forward = pytest.mark.parametrize("forward", [False, True], ids=["fused", "strips"])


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
    for forward in (False, True):
        with overridden({"forward.in_strips": int(forward)}):
            check(*qkv, through_lse=True)
    with strips_of(1):
        check(*qkv, causal=True)


def test_lengths_and_windows(backend):
    cases = [(1, 1, None), (64, 129, None), (300, 5, (0, 0)), (3, 0, None), (400, 520, (70, 20))]
    for (seq_q, seq_kv, window), slots in itertools.product(cases, (2, 8)):
        with strips_of(slots, forward=slots == 2):
            check(*backend.qkv(2, seq_q, seq_kv, heads=1, dim=264), window=window)


@pytest.mark.parametrize(
    ("seq_q", "seq_kv", "options"),
    [
        (600, 600, {"causal": True}),
        (700, 300, {"causal": True}),
        (260, 650, {"window": (129, 1)}),
        (640, 512, {"window": (128, None)}),
    ],
)
def test_hidden_tiles_take_no_room(backend, seq_q, seq_kv, options):
    qkv = backend.qkv(5, seq_q, seq_kv, heads=2, kv_heads=1, dim=264)
    for slots, megabytes in [(2, 0), (8, 6)]:
        with strips_of(slots, megabytes=megabytes):
            check(*qkv, **options)


def test_more_tiles_of_queries_than_a_warp_has_lanes(backend):
    with strips_of(40):
        check(*backend.qkv(1, 4500, 140, heads=1, dim=264), window=(4400, 3000))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("biased", [False, True])
def test_tiles_whose_weights_differ_by_far(backend, dtype, biased):
    q, k, v = backend.qkv(1, 140, 900, heads=1, dim=264, dtype=dtype)
    # Each tile's scores move down by a step, times a factor for each query.
    steps = torch.tensor([-30, -3, 0, -12, -1, -200, -20, -2.0]).repeat_interleave(128)[:900].to(q)
    q[0, :, 0, 0] = torch.linspace(0.6, 1, 140)
    k[0, :, 0, 0] = steps * 264**0.5
    v[0, steps < -15] *= 4000  # so that even a small weight would show
    bias = torch.zeros(1, 1, 1, 900, device=backend.device)
    bias[..., 512:640] = torch.finfo(bias.dtype).min
    with strips_of(1):
        check(q, k, v, wanted=["v"], **{"bias": bias} if biased else {})


@pytest.mark.parametrize("wanted", ["q", "k", "v", "bias"])
def test_one_gradient_alone(backend, wanted):
    with strips_of(1):
        check(*backend.qkv(1, 70, 136, dim=264), bias=backend.randn(1, 2, 70, 136), wanted=[wanted])


@either_forward
def test_rows_outside_the_lengths_may_hold_anything(backend, forward):
    q, k, v = backend.qkv(2, 200, 300, heads=1, dim=264)
    lengths = {"q_lens": [131, 0], "kv_starts": [140, 3], "kv_lens": [290, 100]}
    options = {name: backend.ints(values) for name, values in lengths.items()}
    options["deterministic"] = foveal.explain(q, k, v).family != "sm90"  # others would add dQ by atomics
    gradient = backend.randn(2, 200, 1, 264)
    with strips_of(2, forward):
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


@either_forward
@pytest.mark.parametrize("family", ["bias", "functions", "relative"])
def test_options(backend, family, forward):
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
    with strips_of(1, forward):
        check(q, k, v, **options)


def test_precise_sums_over_many_keys(backend):
    q, k, v = backend.qkv(1, 70, 2200, heads=1, dim=264)
    k[:, 1500:] *= 3  # moves the reference late
    check(q, k, v, precise=True, deterministic=True)


def test_the_workspace_is_linear_in_the_length(backend):
    backend.only_on("cuda", "emulator")

    def explained(length, dim):
        q = torch.empty(1, length, 1, dim, dtype=torch.float16, device=backend.device, requires_grad=True)
        found = foveal.explain(q, q, q)
        if found.family != "sm90":
            pytest.skip("only for Hopper")
        return found

    for length in (4096, 2**15, 2**17):
        strip = max(128 * 2**20, 17 * 1024 * length)
        assert explained(length, 512).backward.workspace_bytes <= strip + 2100 * length
        assert explained(length, 1024).workspace_bytes <= 1.04 * max(128 * 2**20, 8.25 * 1024 * length)


@pytest.mark.parametrize("causal", [False, True])
def test_strips_that_fill_the_gpu_repeat_bit_for_bit(backend, causal):
    backend.only_on("cuda")
    qkv = backend.qkv(3, 6000, heads=1, dim=512, dtype=torch.bfloat16)
    options = {"causal": causal, "deterministic": foveal.explain(*qkv).family != "sm90"}
    gradient = backend.randn(3, 6000, 1, 512, dtype=torch.bfloat16)
    first = check(*qkv, out_gradient=gradient, **options)
    for _ in range(10):
        assert_same(first, run(*qkv, upstream=[gradient], **options))


@pytest.mark.parametrize(
    ("dim", "dim_v", "options"),
    [
        (256, 256, {"causal": True}),
        (192, 192, {"softcap": 20.0}),
        (200, 136, {"window": (150, 100), "dropout": 0.2, "seed": 3}),
        (256, 256, {"wanted": ["v"]}),
    ],
)
def test_narrower_heads_in_strips(backend, dim, dim_v, options):
    backend.only_on("cuda", "emulator")
    qkv = backend.qkv(2, 400, 530, heads=2, kv_heads=1, dim=dim, dim_v=dim_v)
    for slots, megabytes, keeps in [(3, 0, 1), (8, 9, 1), (8, 9, 0)]:
        choices = {"backward.in_strips": 1, "backward.keeps_queries": keeps}
        with overridden(choices | sizes_of_strips(slots, megabytes)):
            check(*qkv, **options)


@pytest.mark.parametrize("causal", [False, True])
def test_narrower_heads_take_strips_only_within_the_memory_of_dqs_sums(causal):
    taken = []
    for batch, length in [(1, 300), (16, 1024), (4, 4096), (1, 16384), (1, 65536)]:
        q = torch.empty(batch, length, 8, 256, dtype=torch.bfloat16, requires_grad=True)
        with emulator.installed(multiprocessors=132):
            backward = foveal.explain(q, q, q, causal=causal).backward
        taken.append("backward_scores" in str(backward))
        assert backward.workspace_bytes <= (1.02 if taken[-1] else 1.3) * 4 * q.numel()
    assert taken == [False, True, True, False, False]


def test_the_planner_takes_strips_where_they_fill_the_gpu_and_save_work():
    def kernels(batch, seq_q, seq_kv, heads, dim):
        q, k = (
            torch.empty(batch, n, heads, dim, dtype=torch.bfloat16, requires_grad=True)
            for n in (seq_q, seq_kv)
        )
        with emulator.installed(multiprocessors=132):
            return str(foveal.explain(q, k, k))

    assert "forward_values" in kernels(4, 4096, 4096, 1, 1024)
    assert "forward_values" in kernels(1, 4096, 4096, 1, 512)
    assert "forward_wide" in kernels(4, 4096, 4096, 1, 512)
    assert "backward_scores" in kernels(39, 64, 512, 16, 256)
    assert "backward_scores" not in kernels(64, 16, 512, 16, 256)  # strips would be many and small
    assert "backward_scores" not in kernels(8, 64, 4096, 16, 256)  # a strip would have few, long items of dQ
