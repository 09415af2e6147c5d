"""Hopper's forward kernel reads pages, packs the heads that share keys, and splits keys among blocks."""

import contextlib
import math

import pytest
import torch

import foveal
from cache_cases import FLOAT8, Served, rotary_tables
from support import check, overridden
from test_cache import options_of


@pytest.fixture
def many_multiprocessors(backend, monkeypatch):
    """Keys are split only where the GPU would else be idle."""
    monkeypatch.delenv("FOVEAL_KERNELS", raising=False)
    with contextlib.ExitStack() as stack:
        if backend.name == "emulator":
            import emulator

            stack.enter_context(emulator.installed(multiprocessors=12))
        yield


def kernels_on_hopper(served, **arguments):
    found = served.explain(**arguments, **({"capability": 90} if served.backend.name == "cpu" else {}))
    on_hopper = served.backend.name != "cuda" or torch.cuda.get_device_capability() == (9, 0)
    return " ".join(found.kernels) if on_hopper else "sm90_forward merge"


@pytest.mark.parametrize("page_size", [pytest.param(16, marks=pytest.mark.smoke), 8, 24, 256, None])
def test_a_chunk_of_a_prompt(backend, page_size, monkeypatch):
    monkeypatch.delenv("FOVEAL_KERNELS", raising=False)
    served = Served(backend, [301, 0, 70], 128, 128, page_size=page_size, heads=2, kv_heads=1, spare=40)
    assert "sm90_forward" in kernels_on_hopper(served)
    served.check(causal=True)
    served.check(causal=False, **rotary_tables(backend, 500, 16))


@pytest.mark.parametrize("dim, dim_v", [(32, 32), (72, 72), (128, 128), (192, 128), (256, 256)])
def test_head_sizes(backend, dim, dim_v):
    served = Served(
        backend, [190, 3], 100, 100, 16, heads=2, kv_heads=2, dim=dim, dim_v=dim_v, integers=torch.int64
    )
    served.check(causal=True)


@pytest.mark.parametrize("heads, queries", [(2, 40), (3, 30), (4, 17), (7, 16), (8, 9), (16, 33)])
def test_heads_that_share_keys_share_a_tile(backend, heads, queries):
    served = Served(backend, [200, 11], queries, queries, page_size=16, heads=2 * heads)
    slopes = (torch.rand(2, 2 * heads) / 20).to(backend.device)
    served.check(causal=True, alibi_slopes=slopes, sinks=backend.randn(2 * heads))


@pytest.mark.parametrize("kind", ["bounds", "built_in", "functions"])
@pytest.mark.parametrize("counts", [130, [1, 140, 70]], ids=["even", "packed"])
def test_options(backend, many_multiprocessors, kind, counts):
    served = Served(backend, [2500, 0, 21], counts, counts, page_size=16, heads=1, kv_heads=1, spare=2000)
    options = options_of(backend, served)[kind]
    assert "sm90_forward" in kernels_on_hopper(served, **options)
    served.check(**options)


def plan_on_hopper(seq_q, seq_kv, heads, **arguments):
    q, k = (torch.empty(1, seq, heads, 128, dtype=torch.bfloat16) for seq in (seq_q, seq_kv))
    return foveal.explain(q, k, k, capability=90, **arguments)


def test_queries_after_a_long_history_keep_tall_tiles():
    assert plan_on_hopper(512, 32768, 32, causal="bottom_right").tile_q == 128
    assert plan_on_hopper(512, 512, 32, causal=True).tile_q == 64


def test_a_narrow_window_is_not_split():
    assert "merge" in " ".join(plan_on_hopper(4096, 4096, 1).kernels)
    assert "merge" not in " ".join(plan_on_hopper(4096, 4096, 1, window=(3, 0)).kernels)


@pytest.mark.smoke
def test_few_tiles_split_their_keys(backend, many_multiprocessors):
    served = Served(backend, [3300, 0, 1100], 32, 32, page_size=16, heads=4, kv_heads=1, spare=2000)
    assert "merge" in kernels_on_hopper(served)
    served.check(causal=True, sinks=backend.randn(4))
    assert "merge" not in served.explain(deterministic=True).kernels[-1]


# The second has more tiles than its merge is launched for.
@pytest.mark.parametrize("counts", [[1, 50, 0, 9, 1], [1, 6, 6, 6, 6]], ids=str)
def test_a_packed_batch_splits_its_long_sequences(backend, many_multiprocessors, counts):
    served = Served(backend, [40, 3300, 5, 2100, 2000], counts, counts, page_size=16, heads=4, kv_heads=1)
    assert "merge" in kernels_on_hopper(served).partition("sm90_forward")[2] or backend.name == "cuda"
    served.check(causal=True)


def test_decoding_leaves_room_for_a_long_prompt(backend, many_multiprocessors):
    counts = [1, 140, 1, 1, 0, 1]
    lens = [2500, 200, 3, 900, 7, 1300]
    Served(backend, lens, counts, counts, page_size=16, heads=4, kv_heads=2, dim=128).check(causal=True)


def test_prompts_follow_the_decoding_kernel_at_once_since_they_do_not_wait(monkeypatch):
    monkeypatch.delenv("FOVEAL_KERNELS", raising=False)
    q = torch.empty(193, 32, 128, dtype=torch.bfloat16)
    cache = torch.empty(1, 8192, 8, 128, dtype=FLOAT8).expand(64, -1, -1, -1)
    lens, boundaries = torch.full((64,), 8192), torch.tensor([0, *range(130, 194)])
    found = foveal.explain(
        q, cache, cache, cache_lens=lens, cu_seqlens_q=boundaries, causal=True, capability=90
    )
    steps = ["copy_keys", "decode_attend", "sm90_forward", "decode_merge", "decode_merge"]
    assert all(step in name for step, name in zip(steps, found.kernels, strict=True))


def test_what_lies_behind_a_window_may_be_anything(backend):
    served = Served(backend, [400], 70, 70, page_size=16, heads=2, kv_heads=1)
    expected, _ = served.check(causal=True, window=(99, 0))
    served.k_cache[served.slots(0, 0, 301)] = served.v_cache[served.slots(0, 0, 301)] = math.nan
    served.arguments["page_table"][0, : 301 // 16] = -7
    assert torch.equal(served.run(causal=True, window=(99, 0)), expected)
    foveal.check()


@pytest.mark.parametrize("kind", ["plain", "dropout", "bias_and_mask", "packed"])
def test_attention_with_few_queries_fills_the_gpu(backend, many_multiprocessors, kind):
    q = backend.randn(1, 72, 4, 60, dtype=torch.bfloat16)
    k, v = (backend.randn(1, 7000, 1, 60, dtype=torch.bfloat16) for _ in "kv")
    options = {
        "plain": {"causal": True, "sinks": backend.randn(4)},
        "dropout": {"dropout": 0.2, "seed": 3},
        "bias_and_mask": {
            "bias": backend.randn(1, 4, 72, 7000, dtype=torch.bfloat16),
            "mask": lambda b, h, i, j: (j < 300 + i) | (j > 6000),
        },
        "packed": {"cu_seqlens_q": backend.ints([0, 20, 70]), "cu_seqlens_kv": backend.ints([0, 900, 7000])},
    }[kind]
    if backend.name == "emulator":
        assert any("merge" in name for name in foveal.explain(q, k, v, **options).kernels)
    check(q, k, v, **options)


@pytest.mark.parametrize("page_size", [pytest.param(1, marks=pytest.mark.smoke), 7, 20])
def test_pages_too_small_for_the_copy_engine(backend, page_size, monkeypatch):
    monkeypatch.delenv("FOVEAL_KERNELS", raising=False)
    served = Served(backend, [601, 0, 70], 128, 128, page_size, heads=2, kv_heads=1, dim=72, dim_v=40)
    assert "sm90_forward" in kernels_on_hopper(served)
    served.check(causal=True)


@pytest.mark.parametrize(
    "dim, page_size, dtype",
    [
        (128, 16, torch.bfloat16),
        (128, None, torch.bfloat16),
        (96, 1, torch.float16),
        (256, 16, torch.float16),
    ],
    ids=str,
)
def test_a_float8_cache(backend, dim, page_size, dtype, monkeypatch):
    monkeypatch.delenv("FOVEAL_KERNELS", raising=False)
    served = Served(backend, [501, 0], 128, 128, page_size, 2, 2, dim, dtype=dtype, stored=FLOAT8)
    assert "sm90_forward" in kernels_on_hopper(served)
    scales = (torch.rand(2, 2, 2) + 0.2).to(backend.device)
    served.check(causal=True, k_scale=scales[0], v_scale=scales[1])


@pytest.mark.parametrize("kind", ["bounds", "built_in", "functions"])
def test_a_float8_cache_with_options(backend, many_multiprocessors, kind):
    counts = [1, 140, 70]
    served = Served(backend, [2500, 0, 21], counts, counts, 16, 1, 1, stored=FLOAT8, spare=2000)
    served.check(**options_of(backend, served)[kind], k_scale=0.4, v_scale=3.0)


@pytest.mark.parametrize(
    "page_size, stored, dim", [pytest.param(16, FLOAT8, 128, marks=pytest.mark.smoke), (1, None, 72)], ids=str
)
def test_long_prompts_keys_are_copied_out_as_far_as_they_fit(backend, page_size, stored, dim, monkeypatch):
    monkeypatch.delenv("FOVEAL_KERNELS", raising=False)
    counts = [70, 1, 90, *[0] * 31, 20, 64]
    lens = [150, 40, 600, *[0] * 31, 30, 170]
    served = Served(backend, lens, counts, counts, page_size, 4, 2, dim, dtype=torch.bfloat16, stored=stored)
    results = []

    def copying(most_keys):
        return overridden({"key_copies.least_rows": 128, "key_copies.most_keys": most_keys})

    for most_keys in (0, 500, 5000):
        with copying(most_keys):
            found = kernels_on_hopper(served)
            assert ("copy_keys" in found) == (most_keys > 0) or "foveal" not in found
            results.append([served.check(causal=True, window=window)[0] for window in (None, (100, 0))])
    if page_size == 16:
        served.arguments["page_table"][0, 3] = -1
        with copying(5000), pytest.raises(ValueError, match=r"page_table\[0, 3\]"):
            assert served.run(causal=True)[:70].isnan().all()
            foveal.check()
    assert all(torch.equal(*pair) for other in results[1:] for pair in zip(results[0], other, strict=True))


def test_float8_with_tiny_scales_and_nan(backend):
    served = Served(backend, [300, 200], 128, 0, 16, 2, 2, 128, dtype=torch.bfloat16, stored=FLOAT8)
    served.check(causal=True, k_scale=2.0**-126, v_scale=1e-20)
    served.v_cache.view(torch.uint8)[served.slots(1, 5, 6)] = 0x7F
    out = served.run(causal=True)
    assert out[0].isfinite().all() and out[1].isnan().all()


def test_a_bad_scale_is_reported(backend):
    served = Served(backend, [300, 200], 128, 0, 16, 2, 2, 128, dtype=torch.bfloat16, stored=FLOAT8)
    with pytest.raises(ValueError, match="v_scale"):
        out = served.run(causal=True, v_scale=torch.tensor([[1.0, 1], [0, 0]], device=backend.device))
        assert out[0].isfinite().all() and out[1].isnan().all()
        foveal.check()


@pytest.mark.parametrize("rotates", [False, True])
def test_an_append_of_very_many_rows(backend, rotates):
    served = Served(
        backend, [0, 5, 40], [3, 1, 1], [701, 0, 530], page_size=16, heads=10, kv_heads=5, dim=256
    )
    served.check(causal=True, **(rotary_tables(backend, 720, 16) if rotates else {}))
