"""`flash_attn_with_kvcache` of both versions, and version 2's `block_table`."""

import math

import pytest
import torch
from peer_support import band, bounds, compiled, formula
from torch.testing import assert_close

from foveal.compat import flash_attn as fa2
from foveal.compat import flash_attn_interface as fa3

ANGLES = torch.linspace(0, 9, 32, dtype=torch.float64).view(16, 2) ** 2
ROTARY = {"rotary_cos": ANGLES.cos(), "rotary_sin": ANGLES.sin()}


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def rotated(x, first, advances=True, interleaved=True):
    """Turns the first four columns of [seq, heads, dim], as two complex numbers."""
    real, imaginary = ([0, 2], [1, 3]) if interleaved else ([0, 1], [2, 3])
    angles = ANGLES[first + torch.arange(len(x)) * advances, None]
    turned, x = torch.complex(x[..., real], x[..., imaginary]) * (angles * 1j).exp(), x.clone()
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


@pytest.mark.parametrize("new", [3, 2], ids=["a key for each query", "fewer keys"])
@pytest.mark.parametrize(("causal", "interleaved"), [(False, True), (True, False)])
@pytest.mark.parametrize("version", [fa2, fa3], ids=["2", "3"])
def test_rotated_keys_are_appended_to_the_chosen_rows(version, causal, interleaved, new):
    q, (k, v), caches = randn(2, 3, 4, 8), randn(2, 2, new, 2, 8), randn(2, 3, 12, 2, 8)
    rows, starts, lengths, expected_caches = [2, 0], [1, 0], [5, 9], caches.clone()
    where = {"cache_batch_idx": rows, "cache_leftpad": starts, "cache_seqlens": lengths}
    options = ROTARY | {name: bounds(*numbers) for name, numbers in where.items()}
    out, lse, *_ = version.flash_attn_with_kvcache(
        q, *caches, k, v, causal=causal, rotary_interleaved=interleaved, return_softmax_lse=True, **options
    )
    for b, (row, start, length) in enumerate(zip(rows, starts, lengths, strict=True)):
        appended = torch.stack([rotated(k[b], length, True, interleaved), v[b]])
        expected_caches[:, row, length : length + new] = appended
        keys, values = expected_caches[:, row, start : length + new]
        visible = band(3, len(keys), right=0 if causal else None)
        assert_close(
            (out[b], lse[b]), formula(rotated(q[b], length, causal, interleaved), keys, values, visible)
        )
    assert_close(caches, expected_caches)


def test_each_version_has_its_own_lse_for_an_empty_cache():
    q, (k, v) = randn(2, 1, 2, 8), randn(2, 2, 6, 2, 8)
    for version, mark in ((fa2, math.inf), (fa3, -math.inf)):
        out, lse, *_ = version.flash_attn_with_kvcache(q, k, v, cache_seqlens=0, return_softmax_lse=True)
        assert not out.any() and lse.eq(mark).all()
        assert_close(version.flash_attn_with_kvcache(q, k, v), formula(q, k, v)[0])
        with pytest.raises(ValueError, match="cache_seqlens is None"):
            version.flash_attn_with_kvcache(q, k, v, q, q)
        with pytest.raises(ValueError, match="rotary_cos is given without k"):
            version.flash_attn_with_kvcache(q, k, v, **ROTARY)


def test_varlen_reads_pages_through_block_table():
    q, pages, table = randn(5, 4, 8).requires_grad_(), randn(2, 6, 4, 2, 8), bounds([4, 1], [0, 5])
    out = fa2.flash_attn_varlen_func(
        q,
        *pages,
        bounds(0, 2, 5),
        bounds(0, 7, 12),
        3,
        7,
        causal=True,
        window_size=(3, -1),
        block_table=table,
    )
    for b, (queries, length) in enumerate([(slice(0, 2), 7), (slice(2, 5), 5)]):
        keys, values = pages[:, table[b]].flatten(1, 2)[:, :length]
        assert_close(out[queries], formula(q[queries], keys, values, band(len(q[queries]), length, 3, 0))[0])
    with pytest.raises(NotImplementedError, match="no gradients"):
        out.sum().backward()
    with pytest.raises(NotImplementedError, match="dropout_p is not 0"):
        fa2.flash_attn_varlen_func(q, *pages, bounds(0, 5), bounds(0, 7), 5, 7, 0.1, block_table=table[:1])


@pytest.mark.parametrize("packs_keys", [True, False])
def test_version_3_packs_queries_and_chunks_a_paged_cache(packs_keys):
    q, (k, v), pages = randn(5, 4, 8), randn(2, 2, 2, 2, 8), randn(2, 6, 4, 2, 8)
    table, lengths, starts, positions = bounds([4, 1], [3, 2], [0, 5]), [6, 3], [1, 0], [11, 2]
    before = pages[:, table[[2, 0]]].flatten(2, 3)
    new = (k.flatten(0, 1), v.flatten(0, 1)) if packs_keys else (k, v)
    out = fa3.flash_attn_with_kvcache(
        *(q, *pages, *new, None, *ROTARY.values(), bounds(*lengths), bounds(2, 0), bounds(*starts), table),
        *(bounds(0, 2, 5), bounds(0, 2, 4) if packs_keys else None, 3, bounds(*positions)),
        attention_chunk=3,
        scheduler_metadata=fa3.get_scheduler_metadata(2, 3, 8, 4, 2, 8, bounds(*lengths)),
    )
    for b, queries in enumerate((slice(0, 2), slice(2, 5))):
        appended = torch.stack([rotated(k[b], positions[b]), v[b]])
        keys, values = torch.cat([before[:, b, starts[b] : lengths[b]], appended], 1)
        chunks = torch.arange(len(keys)) // 3
        visible = chunks[-len(q[queries]) :, None] == chunks
        assert_close(out[queries], formula(rotated(q[queries], positions[b]), keys, values, visible)[0])


def test_version_3_scales_an_fp8_cache():
    q, caches, scales = torch.randn(2, 1, 4, 16), torch.randn(2, 2, 6, 2, 16), torch.rand(2, 2, 2) + 0.5
    caches = caches.to(torch.float8_e4m3fn)
    out = fa3.flash_attn_with_kvcache(q, *caches, k_descale=scales[0], v_descale=scales[1])
    assert_close(out, formula(q, *(caches.float() * scales[:, :, None, :, None]))[0])


def test_a_decoding_step_compiles():
    def step(q, k_cache, v_cache, k, v, lengths):
        return fa2.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=lengths, **ROTARY)

    q, new, lengths = randn(2, 2, 4, 8), randn(2, 2, 2, 2, 8), bounds(3, 7)
    caches = [randn(2, 12, 2, 8) for _ in range(2)]
    expected_caches = [cache.clone() for cache in caches]
    assert_close(compiled(step)(q, *caches, *new, lengths), step(q, *expected_caches, *new, lengths))
    assert_close(caches, expected_caches)
