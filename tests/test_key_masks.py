"""Rows of K and V that a mask hides from every query may hold anything, in both passes."""

import math

import pytest
import torch

import foveal
from cache_cases import Served
from support import check, overridden, run

CASES = {
    "usual": {},
    "deterministic": {"deterministic": True},
    "softcap_and_shared_bias": {"batch": 4, "softcap": 9.0},
    "few_queries": {"seq_q": 2, "dtype": torch.bfloat16},
    "few_queries_in_float32": {"seq_q": 1, "dtype": torch.float32},
    "float32": {"dtype": torch.float32},
    "wide": {"dim": 320},
    "strips": {"dim": 320},
    "settled": {"precise": True},
    "wide_and_settled": {"dim": 320, "precise": True},
    "sm80": {},
    "sm80_deterministic": {"deterministic": True, "precise": True},
    "simt": {"dtype": torch.float64},
}
SIZES = ("batch", "seq_q", "dim", "dtype")


def padding(backend, batch, heads, keys):
    """Left padding, right padding and holes. The last sequence has no key at all."""
    mask = torch.ones(batch, heads, 1, keys, dtype=torch.bool)
    mask[0, ..., :133] = mask[0, ..., keys - 9 :] = mask[-1] = False
    mask[1:-1, ..., 140:] &= torch.rand(batch - 2, heads, 1, keys - 140) < 0.6
    return mask.to(backend.device)


def spoiled(x, hidden):
    junk = torch.tensor([math.nan, math.inf, -math.inf], device=x.device, dtype=x.dtype)
    return torch.where(hidden[..., None], junk[torch.randint(3, (*hidden.shape, 1))], x)


def check_with_junk(q, k, v, hidden, **arguments):
    def run_spoiled(q, k, v, **same):
        return run(q, spoiled(k, hidden), spoiled(v, hidden), **same)

    return check(q, k, v, **arguments, runner=run_spoiled)


@pytest.mark.parametrize("name", [pytest.param("usual", marks=pytest.mark.smoke), *list(CASES)[1:]])
def test_hidden_keys_have_no_effect(backend, name, monkeypatch):
    if name.startswith("sm80"):
        backend.only_on("cuda", "emulator")
        monkeypatch.setenv("FOVEAL_KERNELS", "sm80")
    case = {"batch": 3, "seq_q": 70} | CASES[name]
    q, k, v = backend.qkv(**{n: x for n, x in case.items() if n in SIZES}, seq_kv=300, heads=2, kv_heads=1)
    arguments = {n: x for n, x in case.items() if n not in SIZES}
    if "bias" in name:
        arguments["bias"] = backend.randn(1, 1, 70, 300)
    mask = padding(backend, len(q), 1, 300)
    with overridden({"forward.in_strips": int(name == "strips")}):
        check_with_junk(q, k, v, ~mask[:, 0].mT, mask=mask, **arguments)


def test_a_key_is_hidden_only_if_all_its_query_heads_hide_it(backend):
    q, k, v = backend.qkv(3, 70, 300, heads=4, kv_heads=2)
    mask = padding(backend, 3, 4, 300)
    hidden = ~mask.view(3, 2, 2, 300).any(2).mT
    check_with_junk(q, k, v, hidden, mask=mask.expand(3, 4, 70, 300), causal=True)


def test_hidden_keys_of_packed_sequences(backend):
    q, k, v = backend.qkv((), 190, heads=1)
    mask = backend.coins(2, 1, 1, 150)
    hidden = ~torch.cat([mask[0, 0, 0, :40], mask[1, 0, 0]])[:, None]
    check_with_junk(q, k, v, hidden, mask=mask, cu_seqlens_q=backend.ints([0, 40, 190]))


def test_a_visible_nan_still_reaches_the_output(backend):
    q, k, v = backend.qkv(3, 70, 300, heads=2, kv_heads=1)
    v[0, 200] = math.nan
    out = foveal.attention(q, k, v, mask=padding(backend, 3, 1, 300))
    assert out[0].isnan().all() and out[1:].isfinite().all()


@pytest.mark.parametrize(
    "queries, dtype", [(1, torch.float16), (40, torch.float16), (1, torch.float32)], ids=str
)
def test_hidden_slots_of_a_cache(backend, queries, dtype):
    served = Served(backend, [290, 200, 30], queries, page_size=16, dtype=dtype)
    mask = padding(backend, 3, 1, served.capacity)
    expected, _ = served.check(mask=mask)
    for b in range(3):
        slots = served.slots(b, 0, served.capacity)
        for cache in (served.k_cache, served.v_cache):
            cache[slots] = spoiled(cache[slots], ~mask[b, 0].mT)
    assert torch.equal(served.run(mask=mask), expected)


def test_the_reference_ignores_hidden_keys_too():
    q, k, v = torch.randn(3, 2, 5, 1, 8).unbind()
    mask = torch.rand(2, 1, 1, 5) < 0.6
    found = foveal.reference(q, *(spoiled(x, ~mask[:, 0].mT) for x in (k, v)), mask=mask)
    assert torch.equal(found, foveal.reference(q, k, v, mask=mask))
