"""The rules of docs/api.md: results that repeat bit for bit, and outputs that owe nothing to the batch."""

import contextlib
from functools import partial

import pytest
import torch

import emulator
import foveal
from foveal._runtime import _cache
from support import Capturing, assert_same, check, overridden, run


def repeats(backend, call):
    """Each time on the emulator, warps and blocks take other turns."""
    found = []
    for seed in range(6 if backend.name == "cuda" else 2):
        with emulator.installed(seed=seed) if backend.name == "emulator" else contextlib.nullcontext():
            found.append(call())
    for later in found[1:]:
        assert_same(found[0], later)


def learned(backend, seq, dtype):
    randn = partial(backend.randn, dtype=torch.float32)
    return {
        "shared biases": {
            "bias": (backend.randn(1, 4, seq, seq, dtype=dtype), randn(1, 1, 1, seq)),
            "dropout": 0.1,
            "seed": 3,
        },
        "sinks and slopes": {"sinks": randn(4), "alibi_slopes": randn(4).abs() / 16, "causal": True},
        "a captured table": {
            "score_mod": Capturing(
                lambda t: lambda s, b, h, i, j: s * (1 + t[h, (i + j) % 3]), randn(4, 3) / 9
            )
        },
        "a relative table": {
            "score_mod": Capturing(lambda t: lambda s, b, h, i, j: s + t[(j - i).clamp(-4, 4)], randn(9))
        },
        "lengths": {"kv_lens": backend.ints([seq, 7, seq // 2]), "window": (99, 9)},
    }


@pytest.mark.parametrize(
    "dtype, dim, options",
    [
        *((torch.float16, 64, name) for name in ("shared biases", "a captured table", "a relative table")),
        (torch.bfloat16, 128, "sinks and slopes"),
        (torch.bfloat16, 320, "lengths"),
        (torch.float32, 32, "shared biases"),
    ],
    ids=str,
)
def test_every_gradient_repeats(backend, dtype, dim, options):
    seq = 1096 if backend.name == "cuda" else 136
    q, k, v = backend.qkv(3, seq, heads=4, kv_heads=2, dim=dim, dtype=dtype)
    upstream = [backend.randn(*q.shape, dtype=dtype), backend.randn(3, 4, seq, dtype=torch.float32)]
    arguments = learned(backend, seq, dtype)[options]
    repeats(backend, partial(run, q, k, v, upstream=upstream, deterministic=True, **arguments))


@pytest.mark.parametrize(
    "dim, kv_heads, options",
    [(64, 1, "plain"), (128, 2, "causal"), (64, 2, "window"), (64, 2, "lengths")],
)
def test_tiles_of_keys_add_to_dq_in_turns(backend, dim, kv_heads, options):
    backend.only_on("cuda", "emulator")
    batch, seq = (40, 3000) if backend.name == "cuda" else (1, 1100 if options == "causal" else 700)
    q, k, v = backend.qkv(batch, seq, heads=2, kv_heads=kv_heads, dim=dim)
    arguments = {
        "plain": {},
        "causal": {"causal": True},
        "window": {"window": (seq // 10, 7 * seq // 150)},
        "lengths": {"kv_starts": backend.ints([130] * batch), "q_lens": backend.ints([seq - 99] * batch)},
    }[options] | {"deterministic": True}
    with overridden({"backward.separate_dq": 0}):
        plan = foveal.explain(q.clone().requires_grad_(), k, v, **arguments)
        assert plan.family != "sm90" or "finish_dq" in str(plan)
        first = {name: x[:1] if torch.is_tensor(x) else x for name, x in arguments.items()}
        check(q[:1], k[:1], v[:1], **first)
        repeats(backend, partial(run, q, k, v, upstream=[q], **arguments))


@pytest.mark.parametrize("queries", [1, 300])
def test_the_forward_pass_repeats_unasked(backend, queries):
    qkv = backend.qkv(5, queries, 700)
    repeats(backend, partial(run, *qkv, causal=True, wanted=()))


def test_the_default_is_torchs_setting(backend):
    q, k, v = (x.requires_grad_() for x in backend.qkv(2, 1096 if backend.name == "cuda" else 136, dim=128))

    def gradients(**arguments):
        found = torch.autograd.grad(foveal.attention(q, k, v, **arguments), (q, k, v), q.detach())
        return dict(zip("qkv", found, strict=True))

    gradients()  # a plan that must not be replayed below
    expected = gradients(deterministic=True)
    torch.use_deterministic_algorithms(True)
    try:
        assert foveal.explain(q, k, v) == foveal.explain(q, k, v, deterministic=True)
        assert_same(gradients(), expected)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "dtype, queries", [(torch.float16, 140), (torch.float32, 140), (torch.float16, 1)], ids=str
)
def test_an_output_depends_on_neither_the_batchs_size_nor_its_other_members(backend, dtype, queries):
    batch = 70 if backend.name == "cuda" else 3
    q, k, v = backend.qkv(batch, queries, 601, dtype=dtype)
    q[0] *= 30
    lengths = backend.ints([601, 433] + [5] * (batch - 2))
    arguments = {"bias": backend.randn(1, 2, queries, 601), "deterministic": True}
    alone = foveal.attention(q[1:2], k[1:2], v[1:2], kv_lens=lengths[1:2], **arguments)
    assert torch.equal(alone, foveal.attention(q, k, v, kv_lens=lengths, **arguments)[1:2])


def test_a_packed_sequences_output_depends_on_neither_its_place_nor_the_others(backend):
    q, k, v = backend.qkv((), 1300 if backend.name == "cuda" else 400)
    attend = partial(foveal.attention, causal=True, deterministic=True)
    alone = attend(q[37:187], k[37:187], v[37:187], cu_seqlens_q=backend.ints([0, 150]))
    assert torch.equal(alone, attend(q, k, v, cu_seqlens_q=backend.ints([0, 1, 37, 187, len(q)]))[37:187])


@pytest.mark.parametrize("capability", [80, 90])
def test_the_batch_chooses_no_kernel_of_a_deterministic_output(capability):
    def kernels(batch, queries, keys, dim, dtype, options):
        q, k = (torch.empty(batch, rows, 2, dim, dtype=dtype) for rows in (queries, keys))
        arguments = {
            "causal": {"causal": True},
            "shared bias": {"bias": torch.empty(1, 2, queries, keys, dtype=dtype)},
            "own bias": {"bias": torch.empty(batch, 2, queries, keys, dtype=dtype)},
            "packed": {"cu_seqlens_q": torch.arange(batch + 1) * queries, "window": (200, 200)},
        }[options]
        if options == "packed":
            q, k, arguments["cu_seqlens_kv"] = (
                q.flatten(0, 1),
                k.flatten(0, 1),
                torch.arange(batch + 1) * keys,
            )
        call = partial(foveal.attention, q, k, k, deterministic=True, **arguments)
        return {
            text
            for name, text in _cache.sources(call, _cache.facts_for(capability))
            if not any(chore in name for chore in ("copy", "order_items", "zero_counter"))
        }

    for sizes in [(1, 700, 128), (9, 301, 64), (130, 130, 96), (300, 520, 64), (300, 520, 320)]:
        for dtype in (torch.float16, torch.float32):
            for options in ("causal", "shared bias", "own bias", "packed"):
                first, *others = (kernels(batch, *sizes, dtype, options) for batch in (1, 2, 150))
                assert others == [first, first], (sizes, dtype, options)
