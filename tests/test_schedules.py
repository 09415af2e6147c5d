"""Results hold however the emulator orders warps and completions, and however few blocks share the work."""

import pytest
import torch

import emulator
import foveal
from support import assert_same, check, overridden, run

pytestmark = pytest.mark.smoke

SCHEDULES = [(1, 1), (2, 2), (3, 5)]  # (seed, multiprocessors): slow loads, slow stores, one slow consumer


@pytest.fixture(params=SCHEDULES, ids=str)
def scheduled(request, backend):
    backend.only_on("emulator")
    seed, multiprocessors = request.param
    with emulator.installed(seed=seed, multiprocessors=multiprocessors):
        yield backend


@pytest.mark.parametrize("dim", [64, 128])
def test_causal_grouped_heads_over_many_tiles(scheduled, dim):
    """Long enough for each ring of buffers to wrap within one line."""
    check(*scheduled.qkv(1, 650, 700, heads=4, kv_heads=2, dim=dim), causal=True)


@pytest.mark.parametrize("bias_batch", [1, 2])
def test_bias_gradient_with_dropout(scheduled, bias_batch):
    qkv = scheduled.qkv(2, 300, 328, heads=2, kv_heads=1)
    check(*qkv, bias=scheduled.randn(bias_batch, 2, 300, 328), dropout=0.2, seed=1, causal=True)


def test_short_sequences_in_one_tile(scheduled):
    check(*scheduled.qkv(7, 77, 82))


def test_the_forward_pass_does_not_depend_on_the_schedule(backend):
    backend.only_on("emulator")
    qkv = backend.qkv(1, 650, 700, heads=4, kv_heads=2)
    results = []
    for seed, multiprocessors in SCHEDULES[:2]:
        with emulator.installed(seed=seed, multiprocessors=multiprocessors):
            results.append(run(*qkv, causal=True, wanted=()))
    assert_same(*results)


def test_a_small_causal_call_has_a_block_for_each_item_and_no_counter(backend):
    backend.only_on("cuda", "emulator")
    heads = 24 if backend.name == "cuda" else 1
    qkv = backend.qkv(1, 1024 if backend.name == "cuda" else 640, heads=heads, dim=128)
    if foveal.explain(*qkv, causal=True).family != "sm90":
        pytest.skip("this GPU has no sm90 kernels")
    found = {}
    for rounds in (0, 2):
        with overridden({"forward.rounds_without_counter": rounds}):
            assert (foveal.explain(*qkv, causal=True).workspace_bytes > 0) == (rounds == 0)
            found[rounds] = run(*qkv, causal=True, wanted=())
    assert_same(*found.values())


def test_equal_items_may_come_from_a_counter(scheduled):
    qkv = scheduled.qkv(2, 300, 700, heads=3)
    with overridden({"schedule.counts_equal_items": 1}):
        assert foveal.explain(*qkv).workspace_bytes > 0
        check(*qkv)


def test_a_counter_is_zeroed_by_a_kernel_that_runs_beside_attention(scheduled):
    qkv = scheduled.qkv(3, 400, heads=4)
    lengths = torch.tensor([400, 90, 260])
    assert "zero_counter" in str(foveal.explain(*qkv, kv_lens=lengths))
    check(*qkv, kv_lens=lengths, wanted=())


@pytest.mark.parametrize("orders", [0, 1])
def test_the_kernels_for_each_gradient_run_side_by_side(scheduled, orders):
    q, k, v = (x.requires_grad_() for x in scheduled.qkv(1, 520, heads=3, dim=64))
    with overridden({"backward.separate_dq": 1, "backward.separate_dv": 1, "schedule.orders": orders}):
        last = foveal.explain(q, k, v, causal=True).backward.kernels[-3:]
        assert [name.split("_f16")[0].removeprefix("foveal_sm90_") for name in last] == [
            "backward_dv",
            "backward",
            "backward_dq",
        ]
        check(q.detach(), k.detach(), v.detach(), causal=True)


def test_the_sums_of_items_that_are_cut_start_at_zero(backend):
    backend.only_on("emulator")
    with emulator.installed(multiprocessors=6):
        q, k, v = (x.requires_grad_() for x in backend.qkv(1, 650, 130, heads=6, kv_heads=1, dim=64))
        assert str(foveal.explain(q, k, v)).count("copy_f32") == 2
        check(q.detach(), k.detach(), v.detach())


UNEVEN = {
    "documents": lambda at: {"mask": foveal.masks.documents(at([0] * 500 + [1] * 30 + [2] * 170))},
    "lengths": lambda at: {"kv_lens": at([700, 90])},
    "causal": lambda at: {},
}


@pytest.mark.parametrize("kind", UNEVEN)
def test_the_last_items_are_reordered_and_each_is_taken_once(scheduled, kind):
    q, k, v = (x.requires_grad_() for x in scheduled.qkv(2, 700, 700, heads=4, kv_heads=2, dim=64))
    options = {"causal": True, **UNEVEN[kind](torch.tensor)}
    with overridden({"schedule.orders": 1}):
        assert str(foveal.explain(q, k, v, **options)).count("order_items") >= 2
        check(q.detach(), k.detach(), v.detach(), **options)
