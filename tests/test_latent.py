"""Caches with heads past 256 use the tensor cores, and one whose V is a view of K is read once."""

import math

import pytest
import torch

import foveal
from cache_cases import FLOAT8, Served
from foveal._runtime import _cache
from support import check
from test_cache import options_of


def latent(backend, lens, queries=1, heads=16, dim=576, dim_v=512, page_size=64, **more):
    served = Served(backend, lens, queries, 0, page_size, heads, more.pop("kv_heads", 1), dim, **more)
    served.v_cache = served.k_cache[..., :dim_v]
    return served


@pytest.mark.parametrize(
    "heads, queries",
    [(16, 1), (20, 1), pytest.param(128, 1, marks=pytest.mark.smoke), (128, 2), (40, 3), (16, 21)],
)
def test_query_heads_and_draft_tokens(backend, heads, queries):
    served = latent(backend, [400, queries, 131], queries, heads, dtype=torch.bfloat16)
    served.check(causal=True)


@pytest.mark.parametrize("heads", [pytest.param(16, marks=pytest.mark.smoke), 48])
def test_a_float8_cache(backend, heads):
    served = latent(backend, [200, 0, 65], heads=heads, dtype=torch.bfloat16, stored=FLOAT8)
    served.q[..., 100:140] *= 4  # the slices of a row then differ in their largest element
    served.check(k_scale=0.3, v_scale=0.3)


@pytest.mark.parametrize("page_size", [1, 7, 48, None])
def test_any_page_size(backend, page_size):
    latent(backend, [150, 0, 64, 1], heads=32, page_size=page_size).check()


@pytest.mark.parametrize("heads", [2, 24])
@pytest.mark.parametrize(
    "dim, dim_v, is_view",
    [(264, 264, False), (256, 512, False), (320, 200, True), (512, 512, False), (72, 576, False)],
)
def test_head_sizes(backend, dim, dim_v, is_view, heads):
    shape = {"heads": 2 * heads, "kv_heads": 2, "dim": dim, "dim_v": dim_v, "page_size": 16}
    (latent if is_view else Served)(backend, [140, 9], **shape).check()


def test_pages_that_windows_and_ends_cut(backend):
    served = latent(backend, [640, 333, 16, 79], heads=64, kv_heads=2, page_size=16, integers=torch.int64)
    served.check()
    served.check(kv_starts=backend.ints([32, 5, 0, 64]))


def test_many_sequences_of_uneven_lengths(backend):
    latent(backend, [1500, *range(0, 180, 2)], heads=32, dim=320, dim_v=256).check()


def test_a_narrow_head_whose_values_are_its_keys(backend):
    latent(backend, [140, 9], dim=96, dim_v=64).check()


@pytest.mark.parametrize("kind", ["bounds", "built_in", "functions"])
def test_options(backend, kind):
    served = latent(backend, [330, 2, 21], 2, 24)
    served.check(**options_of(backend, served)[kind])


def test_prompts_and_decoding_in_one_batch(backend):
    latent(backend, [300, 80, 0, 21], [1, 19, 0, 1], 24).check(causal=True)


def test_a_deterministic_result_does_not_depend_on_the_batch(backend):
    served = latent(backend, [700, 90], heads=24)
    together, _ = served.check(deterministic=True)
    table = served.arguments["page_table"]
    alone = foveal.attention_with_cache(
        served.q[:1],
        served.k_cache,
        served.v_cache,
        served.cache_lens[:1],
        page_table=table[:1],
        deterministic=True,
    )
    assert torch.equal(alone, together[:1])


@pytest.mark.parametrize("heads", [16, 24])
def test_a_page_that_does_not_exist_is_reported(backend, heads):
    served = latent(backend, [200, 70], heads=heads)
    served.arguments["page_table"][0, 2] = 10**6
    with pytest.raises(ValueError, match="page_table"):
        out = served.run()
        assert out[0].isnan().all() and out[1].isfinite().all()
        foveal.check()


def test_hidden_keys_may_hold_anything(backend):
    served = latent(backend, [200], heads=24)
    shown = backend.coins(1, 1, 1, served.capacity)
    expected, _ = served.check(mask=shown)
    pages, rows = served.slots(0, 0, 200)
    hidden = ~shown.flatten()[:200]
    served.k_cache[pages[hidden], rows[hidden]] = math.nan
    assert torch.equal(served.run(mask=shown), expected)


def test_attention_with_one_query(backend):
    q, k = backend.randn(2, 1, 32, 576), backend.randn(2, 300, 1, 576)
    check(q, k, k[..., :512].clone())


@pytest.mark.parametrize("capability", [80, 86, 90, 120])
@pytest.mark.parametrize("dim_v, is_view", [(512, True), (576, False)])
def test_every_gpu_with_tensor_cores_uses_them(capability, dim_v, is_view):
    q, k, v = (
        torch.empty(4, rows, heads, 576, dtype=torch.float16)
        for rows, heads in [(1, 128), (999, 1), (999, 1)]
    )

    def step():
        foveal.attention_with_cache(q, k, (k if is_view else v)[..., :dim_v], 999)

    kernel = _cache.sources(step, _cache.facts_for(capability))[0].name
    assert ("decode_hopper" if capability == 90 and is_view else "decode_attend") in kernel
