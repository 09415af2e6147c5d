"""`shared_keys`: the same results from one pass over a common prefix, and a report if it is not common."""

import math

import pytest
import torch

import foveal
from cache_cases import FLOAT8, Served, bits, rotary_tables
from support import Backend, overridden
from test_bad_values import assert_spoils_only, reported

CPU = Backend("cpu")


@pytest.fixture(autouse=True)
def any_prefix_pays(monkeypatch):
    monkeypatch.delenv("FOVEAL_KERNELS", raising=False)
    with overridden({"shared_keys.least_kilobytes": 0}):
        yield


def sharing(backend, keys, lens, *arguments, page_size=16, **others):
    """A batch whose sequences have the whole pages of `keys` in common, if they have any keys."""
    served = Served(backend, lens, *arguments, page_size=page_size, **others)
    pages, longest = keys // page_size, lens.index(max(lens))
    for table in (served.table, served.arguments["page_table"]):
        table[:, :pages] = served.table[longest, :pages].clone()
    served.arguments |= {"shared_keys": keys, "causal": True}
    return served


def reads_once(served, **arguments):
    return any("merge_shared" in kernel for kernel in served.explain(**arguments).kernels)


BATCHES = {
    "decoding": ([200, 96, 97, 150, 333], 1, 1),
    "many_sequences": ([96 + n for n in range(40)], 1, 0),
    "drafts": ([200, 96, 130], 3, 3),
    "mixed": ([200, 96, 150, 100], [1, 21, 3, 1], [1, 21, 3, 1]),
    "queries_among_the_shared_keys": ([200, 96, 98, 99, 97], [1, 1, 4, 4, 40], 0),
}


@pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
def test_shared_keys_are_read_once_with_the_same_result(backend, batch):
    served = sharing(backend, 96, *batch)
    assert reads_once(served) and served.explain().notes == ()
    served.check()


@pytest.mark.parametrize(
    "options",
    ["softcap_and_sinks", "rotary_and_slots", "float8", "latent", "float32", "part_of_a_page", "not_causal"],
)
def test_options_that_leave_the_shared_pass_exact(backend, options):
    if options == "float32":
        backend.only_on("cpu")
    kinds = {
        "float8": {"stored": FLOAT8, "dtype": torch.bfloat16},
        "latent": {"kv_heads": 1, "dim": 96, "dim_v": 64, "latent": True},
        "float32": {"dtype": torch.float32, "page_size": 3},
    }
    served = sharing(
        backend, 100 if options == "part_of_a_page" else 96, [200, 100, 130], 2, 2, **kinds.get(options, {})
    )
    positions = torch.randint(50, (3, 2), device=backend.device)
    given = {
        "softcap_and_sinks": {"softcap": 2.0, "sinks": backend.randn(8) + 4},
        "rotary_and_slots": served.by_slots() | rotary_tables(backend, 202, 16) | {"k_positions": positions},
        "float8": {"k_scale": torch.tensor([0.5, 2.0], device=backend.device), "v_scale": 0.25},
        "float32": {"scale": 30.0},
        "not_causal": {"causal": False},
    }.get(options, {})
    assert reads_once(served, **given)
    served.check(**given)


def test_queries_and_an_output_with_any_strides(backend):
    served = sharing(backend, 96, [200, 96, 130], 3, 3)
    served.q = served.q.transpose(0, 1).contiguous().transpose(0, 1)
    out = backend.randn(3, 3, 8, 65)[..., 1:]
    assert reads_once(served, out=out)
    served.check(out=out)


def test_heads_first_with_one_length_for_all(backend):
    served = sharing(backend, 96, [130] * 3, 2)
    expected = served.check()[0]
    tensors = (x.transpose(1, 2).contiguous() for x in (served.q, served.k_cache, served.v_cache))
    found = foveal.attention_with_cache(*tensors, 130, **served.arguments, layout="bhsd")
    torch.testing.assert_close(found.transpose(1, 2), expected, rtol=2e-3, atol=1e-3)


def test_padding_shares_nothing(backend):
    served = sharing(backend, 96, [0, 200, 0, 96, 7], [0, 1, 1, 3, 0])
    served.q = torch.cat((served.q, torch.full_like(served.q, math.nan)))
    served.arguments["page_table"][[0, 2, 4]] = -1
    assert reads_once(served)
    assert not served.check()[0][5:].any()
    served.cache_lens.zero_()
    assert not served.run().any()
    foveal.check()


def test_one_sequence_may_append_the_keys_that_others_read(backend):
    served = sharing(backend, 96, [90, 96, 130], [20, 1, 1], [20, 1, 1])
    bits(served.k_cache)[served.slots(0, 90, 96)] = -1
    served.check()


@pytest.mark.parametrize("name", ["window", "kv_starts", "alibi_slopes", "mask", "k_scale", "deterministic"])
def test_other_options_read_the_keys_for_each_sequence_and_say_so(backend, name):
    served = sharing(backend, 96, [200, 96, 130], 1, 1, stored=FLOAT8 if name == "k_scale" else None)
    given = {
        "window": (120, 0),
        "kv_starts": backend.ints([0, 20, 100]),
        "alibi_slopes": backend.randn(8).abs() / 50,
        "mask": lambda b, h, i, j: (j + b) % 3 > 0,
        "k_scale": backend.randn(3, 2).abs() + 1,
        "deterministic": True,
    }[name]
    assert not reads_once(served, **{name: given})
    assert served.explain(**{name: given}).notes[0].startswith("each sequence reads the shared keys itself")
    served.check(**{name: given})
    foveal.check()


@pytest.mark.unpoisoned
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("wrong", ["page", "length"])
def test_keys_that_are_not_shared_are_reported_and_the_result_is_right(backend, wrong, deterministic):
    served = sharing(backend, 96, [0, 200, 96, 130], 1)
    if wrong == "page":
        served.arguments["page_table"][3, 5] = served.table[3, 5] = served.table[1, 7]
        message = (
            r"page_table\[3, 5\] is \d+ but page_table\[1, 5\] is \d+, though shared_keys covers the first 96"
        )
    else:
        served.cache_lens[2] = served.lens[2] = 95
        message = "sequence 2 has 95 keys, though shared_keys covers the first 96"
    reported(backend, message, served.check, deterministic=deterministic)


@pytest.mark.unpoisoned
def test_a_bad_length_spoils_its_own_sequence_only(backend):
    served = sharing(backend, 96, [150, 200, 96], 1)
    good = served.run()
    served.cache_lens[0] = 10**6
    out = reported(backend, r"cache_lens\[0\] is 1000000", served.run)
    if out is not None:
        assert_spoils_only([0], out, good, "out")


@pytest.mark.unpoisoned
def test_a_shared_page_outside_the_pool_spoils_its_readers(backend):
    served = sharing(backend, 96, [0, 200, 96], 1)
    served.arguments["page_table"][:, 2] = 10**6
    out = reported(backend, r"page_table\[[12], 2\] is 1000000", served.run)
    assert out is None or (out[1:].isnan().all() and not out[0].any())


@overridden({})  # the planner's own choice, in place of the fixture's
def test_a_gpu_takes_two_passes_only_where_they_pay():
    q, pages = (
        torch.empty(64, 1, 32, 128, dtype=torch.bfloat16),
        torch.empty(4, 16, 8, 128, dtype=torch.bfloat16),
    )
    given = {"cache_lens": 0, "page_table": torch.zeros(64, 2000, dtype=torch.int32), "capability": 90}
    assert "too few" in foveal.explain(q, pages, pages.clone(), shared_keys=32, **given).notes[0]
    kernels = foveal.explain(q, pages, pages.clone(), shared_keys=16384, **given).kernels
    assert "sm90_forward" in kernels[1] and "merge_shared" in kernels[-1]


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"shared_keys": -1}, ValueError, "shared_keys is -1; it must be from 0 to 112"),
        ({"shared_keys": 113}, ValueError, "shared_keys is 113"),
        ({"shared_keys": torch.tensor(96)}, TypeError, "shared_keys is .*; it must be an int"),
        ({"page_table": None, "cache_lens": 0}, ValueError, "shared_keys is given without page_table"),
    ],
)
def test_a_mistake_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        sharing(CPU, 96, [100, 96]).run(**changes)


def test_a_compiled_step_takes_any_number_of_shared_keys(backend):
    backend.only_on("cpu", "cuda")
    torch.compiler.reset()
    compiled = torch.compile(foveal.attention_with_cache, fullgraph=True, dynamic=True, backend="aot_eager")
    served = sharing(backend, 96, [200, 96, 130])
    for keys in (96, 48):
        given = served.arguments | {"shared_keys": keys}
        with torch.compiler.set_stance("default" if keys == 96 else "fail_on_recompile"):
            found = compiled(served.q, served.k_cache, served.v_cache, served.cache_lens, **given)
        assert torch.equal(found, served.run(**given))


@pytest.mark.gpu
def test_one_captured_graph_serves_as_the_sequences_change():
    gpu = Backend("cuda")
    served = sharing(gpu, 2048, [3000] * 40, 1, 1)
    served.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = served.run()
    for served.lens in ([2048 + n for n in range(40)], [2900 - 20 * n for n in range(40)]):
        served.cache_lens.copy_(gpu.ints(served.lens))
        graph.replay()
        assert torch.equal(out, served.check()[0])
