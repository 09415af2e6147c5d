"""Values in memory that break a rule: the CPU raises at once, and a GPU gives NaN and reports later.

Results do not start as NaN here, so that a NaN is the kernel's own.
"""

import math

import pytest
import torch

import foveal
from cache_cases import FLOAT8, Served, bits, rotary_tables
from support import Backend, overridden

pytestmark = pytest.mark.unpoisoned


def reported(backend, message, call, **arguments):
    """The call's results, or None on the CPU, where it raises. Either way the error comes once."""
    if backend.name == "cpu":
        with pytest.raises(ValueError, match=message):
            call(**arguments)
        return None
    results = call(**arguments)
    with pytest.raises(ValueError, match=f"{message}.*an earlier call"):
        foveal.check()
    foveal.check()
    return results


def assert_spoils_only(rows, found, good, what):
    """`rows` index the first axis."""
    spoiled = torch.zeros(len(good), dtype=torch.bool, device=good.device)
    spoiled[rows] = True
    shares = [round(x, 2) for x in found.isnan().flatten(1).float().mean(1).tolist()]
    assert found[spoiled].isnan().all(), f"{what}: the share of NaN by row is {shares}"
    torch.testing.assert_close(
        found[~spoiled], good[~spoiled], rtol=4e-3, atol=4e-3, msg=lambda text: f"{what}: {text}\n{shares}"
    )


FAMILIES = {
    "usual": {"seq_q": 70},
    "few_queries": {"seq_q": 1, "seq_kv": 300},
    "float32": {"seq_q": 70, "dtype": torch.float32},
    "wide": {"seq_q": 70, "dim": 320},
    "strips": {"seq_q": 70, "dim": 320},
    "sm80": {"seq_q": 70},
    "simt": {"seq_q": 70},
}


@pytest.fixture(params=FAMILIES)
def family(request, backend, monkeypatch):
    if request.param != "usual":
        backend.only_on("cuda", "emulator")
    if request.param in ("sm80", "simt"):
        monkeypatch.setenv("FOVEAL_KERNELS", request.param)
    with overridden({"forward.in_strips": int(request.param == "strips")}):
        yield FAMILIES[request.param]


def test_a_bad_length_spoils_its_own_sequence(backend, family):
    q, k, v = backend.qkv(3, heads=1, **family)
    queries, keys = q.shape[1], k.shape[1]
    legal = {"q_lens": [queries, 1, 0], "kv_starts": [0, 5, keys], "kv_lens": [keys, 60, 0]}

    def call(**changes):
        lengths = {name: backend.ints(x, torch.int64) for name, x in (legal | changes).items()}
        return foveal.attention(q, k, v, **lengths, return_lse=True)

    good = call()
    foveal.check()
    for name, value in (("q_lens", queries + 1), ("kv_starts", -1), ("kv_lens", 2**32 + 1), ("kv_lens", -3)):
        bad = {name: [legal[name][0], value, legal[name][2]]}
        if found := reported(backend, rf"{name}\[1\] is {value}; it must be from 0", call, **bad):
            assert_spoils_only([1], found[0], good[0], f"out with {bad}")
            assert_spoils_only([1], found[1], good[1], f"lse with {bad}")
    assert torch.equal(call()[0], good[0])


def test_bad_boundaries_spoil_the_sequences_beside_them(backend, family):
    few = family["seq_q"] == 1
    cu_q = list(range(7)) if few else [0, 10, 150, 160, 170, 190, 200]
    cu_kv = list(range(0, 1800 + 1, 300)) if few else cu_q
    q, k, v = backend.qkv((), **family | {"seq_q": cu_q[-1], "seq_kv": cu_kv[-1]}, heads=1)

    def call(of_q=cu_q, of_kv=cu_kv):
        return foveal.attention(q, k, v, cu_seqlens_q=backend.ints(of_q), cu_seqlens_kv=backend.ints(of_kv))

    good = call()
    for message, changes, spoiled in (
        (r"cu_seqlens_q\[6\] is 999", {"of_q": [*cu_q[:6], 999]}, (5, 6)),
        (r"cu_seqlens_kv\[0\] is -1", {"of_kv": [-1, *cu_kv[1:]]}, (0, 1)),
        (r"cu_seqlens_q\[3\] is 1.*never fall", {"of_q": [*cu_q[:3], 1, *cu_q[4:]]}, (1, 4)),
    ):
        if (found := reported(backend, message, call, **changes)) is not None:
            rows = slice(cu_q[spoiled[0]], cu_q[spoiled[1]])
            if "fall" in message:  # the first sequence's rows are contested too
                found[: cu_q[1]] = found[: cu_q[1]].where(~found[: cu_q[1]].isnan(), good[: cu_q[1]])
            assert_spoils_only(rows, found, good, message)


def test_a_bad_length_far_into_a_batch_and_in_a_backward_pass_alone(backend):
    q, k, v = backend.qkv(70, 3, heads=1)
    lengths = backend.ints([3] * 70)
    out, lse = foveal.attention(q, k, v, kv_lens=lengths, return_lse=True)
    lengths[67] = 4
    reported(backend, r"kv_lens\[67\] is 4", lambda: foveal.attention(q, k, v, kv_lens=lengths))
    reported(
        backend,
        r"kv_lens\[67\] is 4",
        lambda: foveal.attention_backward(out, q, k, v, out, lse, kv_lens=lengths),
    )


def test_the_next_call_raises_and_does_nothing_else(backend, monkeypatch):
    backend.only_on("cuda", "emulator")
    qkv, served = backend.qkv(1, 20, heads=1), Served(backend, [20, 5], added=1)
    expected = foveal.attention(*qkv)
    before = served.k_cache.clone()
    # By the third time, both calls are replayed.
    for next_call in (served.run, *[lambda: foveal.attention(*qkv)] * 3):
        foveal.attention(*qkv, kv_lens=backend.ints([21])).cpu()
        with pytest.raises(ValueError, match=r"kv_lens\[0\] is 21.*an earlier call"):
            next_call()
    assert torch.equal(bits(served.k_cache), bits(before))
    assert torch.equal(foveal.attention(*qkv), expected)
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    with pytest.raises(ValueError, match=r"kv_lens\[0\] is 22; it must be from 0 to 20\.$"):
        foveal.attention(*qkv, kv_lens=backend.ints([22]))


SERVED = {
    "decoding": {},
    "several_warps": {"queries": 9},
    "prompt": {"queries": 32},
    "float32": {"dtype": torch.float32},
}


@pytest.fixture(
    params=[pytest.param("decoding", marks=pytest.mark.smoke), "several_warps", "prompt", "float32"]
)
def serve(request, backend):
    def make(lens, added=2, **options):
        shape = {"queries": 1, "heads": 4, "kv_heads": 1, "page_size": 16, "spare": 0} | SERVED[request.param]
        return Served(backend, lens, added=added, **shape | options)

    return make


def assert_reported_in_sequences(served, sequences, message, lens=None, **arguments):
    """Others get what they would have got, and the keys that the cache held stay. The CPU writes nothing."""
    before = served.k_cache.clone(), served.v_cache.clone()
    held = served.cache_lens
    served.cache_lens = held if lens is None else served.backend.ints(lens)
    found = reported(served.backend, message, served.run, **arguments)
    served.cache_lens = held
    for cache, old in zip((served.k_cache, served.v_cache), before, strict=True):
        changed = (bits(cache) != bits(old)).flatten(2).any(2)
        for b, length in enumerate(served.lens if found is not None else ()):
            changed[served.slots(b, length, length + served.new_counts[b])] = False
        assert not changed.any(), f"{message}: slots {changed.nonzero().tolist()} changed"
    if found is not None:
        assert_spoils_only(sequences, found, served.run(), message)


def test_a_bad_length_or_page_of_a_cache(backend, serve):
    served = serve([78, 30, 9])
    for lens, message in (
        ([78, -1, 9], r"cache_lens\[1\] is -1; it must be from 0 to 80"),
        ([78, 2**31 - 1, 9], r"cache_lens\[1\] is 2147483647"),
        ([78, 79, 9], r"cache_lens\[1\] is 79 and new_k adds 2, but a sequence has room for 80"),
    ):
        assert_reported_in_sequences(served, [1], message, lens)
    assert_reported_in_sequences(served, [2], r"kv_starts\[2\] is 81", kv_starts=backend.ints([0, 0, 81]))
    for b, column, page in ((0, 1, -1), (0, 3, len(served.k_cache)), (2, 0, 2**30)):
        table = served.arguments["page_table"].clone()
        table[b, column] = page
        assert_reported_in_sequences(
            served, [b], rf"page_table\[{b}, {column}\] is {page};", page_table=table
        )


def test_a_position_past_the_rotary_table(backend, serve):
    served = serve([40, 30, 9])
    served.arguments |= rotary_tables(backend, 42, 8)
    short = {name: served.arguments[name][:41] for name in ("rotary_cos", "rotary_sin")}
    first = backend.ints([[0]])
    served.arguments["q_positions"] = first
    assert_reported_in_sequences(
        served, [0], "has 41 rows, but new key 1 of sequence 0 is at position 41", **short
    )
    for name, row in (("q_positions", "query"), ("k_positions", "new key")):
        served.arguments[name] = first
        message = rf"{name} puts {row} \d+ of sequence 2 at position -1"
        assert_reported_in_sequences(served, [2], message, **{name: backend.ints([[0], [0], [-1]])})


def test_two_new_keys_for_one_slot(backend, serve):
    served = serve([20, 30, 20])
    table = served.arguments["page_table"].clone()
    table[2, 1] = page = table[0, 1].item()
    message = f"new key 2. of sequence 0 and new key 2. of sequence 2 to the same slot, row . of page {page}"
    assert_reported_in_sequences(served, [0, 2], message, page_table=table)
    # They may share a page if their slots differ.
    served.cache_lens = backend.ints([20, 30, 18])
    served.run(page_table=table)


def test_a_packed_sequence_that_meets_itself_far_into_a_batch(backend):
    served = Served(backend, [3, 0, 1], [1, 1, 1], [140, 0, 6], page_size=4, heads=1, kv_heads=1)
    table = served.arguments["page_table"].clone()
    table[2, 1] = table[2, 0]
    message = r"new key [12] of sequence 2 and new key [56] of sequence 2"
    found = reported(backend, message, lambda: served.run(page_table=table))
    assert found is None or found.isnan().flatten(1).all(1).tolist() == [False, False, True]


def test_a_bad_scale_or_a_value_that_float8_cannot_hold(backend, serve):
    served = serve([20, 30, 9], stored=FLOAT8)
    for name, value in (("k_scale", 0), ("v_scale", math.nan), ("k_scale", -2), ("v_scale", math.inf)):
        scales = torch.tensor([[1.0], [value], [1.0]], device=backend.device)
        message = f"{name} is {value} for head 0 of sequence 1"
        assert_reported_in_sequences(served, [1], message, **{name: scales})
        assert_reported_in_sequences(
            served, [1], message, **{name: scales}, new_k=None, new_v=None, lens=[22, 32, 11]
        )
    large = served.arguments["new_k"].clone()
    large[2, 1, 0, 40] = -450
    message = "new_k holds -450 in head 0 of row 1 of sequence 2.*pass k_scale"
    assert_reported_in_sequences(served, [2], message, new_k=large)
    served.check(new_k=large, k_scale=1.0)  # a scale says where to clip
    large[2, 1, 0, 40] = math.inf
    assert_reported_in_sequences(served, [2], "new_k holds inf.*only finite", new_k=large, k_scale=1.0)


def test_bad_values_of_a_packed_call_with_a_cache(backend):
    served = Served(backend, [20, 5, 7], [1, 2, 0], [1, 2, 1], page_size=8)
    for message, arguments in (
        (r"cu_seqlens_q\[2\] is 1", {"cu_seqlens_q": backend.ints([0, 2, 1, 3])}),
        (r"cu_seqlens_new\[2\] is 9", {"cu_seqlens_new": backend.ints([0, 1, 9, 4])}),
        (r"mask is \[..., 2, 20\].*cover the longest", {"mask": backend.coins(1, 1, 2, 20)}),
        ("causal is not given, but sequence 1 has 2 queries", {"causal": None}),
    ):
        found = reported(backend, message, served.run, **{"causal": True} | arguments)
        assert found is None or found.isnan().any(), message
    served.cache_lens[2] = 32  # it has no query, so only its append is at fault
    found = reported(backend, r"cache_lens\[2\] is 32", lambda: served.run(causal=True))
    assert found is None or found.isfinite().all()


def test_the_padding_of_a_batch_is_legal(backend):
    served = Served(backend, [20, 0, 0], [1, 1, 0], [1, 0, 0], page_size=8, stored=FLOAT8)
    served.arguments["page_table"][1:] = -1
    scales = torch.tensor([[0.5], [0.0], [math.nan]], device=backend.device)
    out = served.run(k_scale=scales, v_scale=scales)
    assert out[0].isfinite().all() and not out[1].any()


@pytest.mark.gpu
@pytest.mark.parametrize("cached", [False, True])
def test_each_replay_of_a_graph_reports(cached):
    gpu = Backend("cuda")
    served, qkv = Served(gpu, [700, 30], added=1, page_size=16), gpu.qkv(2, 700)
    lengths, graph = served.cache_lens, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = served.run() if cached else foveal.attention(*qkv, kv_lens=lengths)
        foveal.check()  # does not wait here
    graph.replay()
    foveal.check()
    good = out.clone()
    for value in (9999, -5):
        lengths[1] = value
        reported(gpu, rf"lens\[1\] is {value}", graph.replay)
        assert_spoils_only([1], out, good, f"a length of {value}")
        lengths[1] = 30
        graph.replay()
        foveal.check()
        assert torch.equal(out, good)


@pytest.mark.gpu
def test_a_call_whose_every_thread_has_a_fault_ends_and_reports_once():
    gpu = Backend("cuda")
    served = Served(gpu, [0] * 8, 1, 2000, kv_heads=8, page_size=16, stored=FLOAT8)
    served.arguments["new_v"].fill_(1000)
    assert reported(gpu, "new_v holds 1000", served.run).isnan().all()
