"""masks.neighbourhood: its meaning, and calls that run in box order or stay in row order."""

import math
import random

import pytest
import torch

import foveal
from foveal.masks import neighbourhood
from neighbourhood_cases import neighbours, random_grid
from support import Capturing, assert_same, check, overridden, run

IMAGE = {"shape": (13, 21), "window": (5, 6)}
VIDEO = {
    "shape": (5, 7, 11),
    "window": (3, 4, 3),
    "stride": (1, 2, 1),
    "dilation": (1, 1, 2),
    "causal": (True, False, False),
}


@pytest.fixture
def boxes():
    """Grids this small would not repay a GPU's copies."""
    with overridden({"forward.boxes": 1, "backward.boxes": 1}):
        yield


def tokens_of(grid):
    return math.prod(grid["shape"])


def uses_boxes(*qkv, **arguments):
    return any("into boxes" in note for note in foveal.explain(*qkv, **arguments).notes)


def check_grid(qkv, grid, beside=(), **arguments):
    """The exact answer comes from the spelled-out mask."""
    dense = neighbours(**grid).to(qkv[0].device)
    runner = lambda *qkv, mask, **rest: run(*qkv, mask=(neighbourhood(**grid), *beside), **rest)
    return check(*qkv, mask=(dense, *beside), runner=runner, **arguments)


def test_windows_are_those_of_nattens_documentation():
    drawn = lambda *a, **k: foveal.Mask(neighbourhood(6, *a, **k)).picture(6).split()
    assert drawn(3) == ["###...", "###...", ".###..", "..###.", "...###", "...###"]
    assert drawn(2) == ["##....", "##....", ".##...", "..##..", "...##.", "....##"]
    assert drawn(3, stride=3) == ["###..."] * 3 + ["...###"] * 3
    assert drawn(2, dilation=2) == ["#.#...", ".#.#..", "#.#...", ".#.#..", "..#.#.", "...#.#"]
    assert drawn(3, causal=True) == ["#.....", "##....", "###...", ".###..", "..###.", "...###"]
    assert drawn(3, stride=2, causal=True) == ["#.....", "##....", ".##...", ".###..", "...##.", "...###"]


def test_the_function_and_its_statement_agree_with_the_definition():
    rng = random.Random(0)
    for _ in range(60):
        grid = random_grid(rng, 60)
        mask, tokens = neighbourhood(**grid), tokens_of(grid)
        places = torch.arange(tokens + 9)
        called = mask(0, 0, places[:, None], places)
        assert torch.equal(called[:tokens, :tokens], neighbours(**grid)), grid
        wanted = ["".join(".#"[seen] for seen in row) for row in called.tolist()]
        for source in (mask, lambda *position: mask(*position)):  # noqa: B023, PLW0108
            assert foveal.Mask(source).picture(tokens + 9, tile=1).split() == wanted, grid


def test_random_grids(backend, boxes):
    rng, boxed = random.Random(1), 0
    grids = backend.sample([random_grid(rng, 500) for _ in range(16)], 4)
    for grid in grids:
        dtype = torch.float32 if backend.name == "cpu" else torch.float16
        qkv = backend.qkv(1, tokens_of(grid), heads=1, dtype=dtype)
        boxed += uses_boxes(*qkv, mask=neighbourhood(**grid))
        check_grid(qkv, grid)
    assert boxed > len(grids) // 2


@pytest.mark.parametrize(
    ("grid", "sizes"),
    [
        pytest.param(IMAGE, {"batch": (2, 2), "heads": 4, "kv_heads": 2}, marks=pytest.mark.smoke),
        (VIDEO, {"dim": 128, "dtype": torch.bfloat16}),
        (IMAGE, {"dim": 36, "dim_v": 20, "dtype": torch.float32}),
        (IMAGE, {"batch": 1, "dim": 5, "dtype": torch.float64}),
    ],
)
def test_boxes(backend, boxes, grid, sizes):
    qkv = backend.qkv(seq_q=tokens_of(grid), **sizes)
    assert uses_boxes(*qkv, mask=neighbourhood(**grid))
    check_grid(qkv, grid, through_lse=True)


def test_a_grid_that_is_far_longer_than_its_window(backend, boxes):
    grid = {"shape": (131, 15), "window": (9, 5)}
    check_grid(backend.qkv(1, tokens_of(grid), heads=1), grid)


def test_boxes_on_the_mma_kernels(backend, boxes, monkeypatch):
    backend.only_on("cuda", "emulator")
    monkeypatch.setenv("FOVEAL_KERNELS", "sm80")
    check_grid(backend.qkv(1, tokens_of(VIDEO)), VIDEO)


def test_tiles_that_are_no_boxes(backend):
    backend.only_on("cuda", "emulator")
    tiles = {"boxes": 1, "consumers": 2, "blocks_per_sm": 1, "tile_kv": 80}
    with overridden({f"forward.{name}": value for name, value in tiles.items()}):
        check_grid(backend.qkv(1, tokens_of(IMAGE), dim=128), IMAGE, wanted=())


def test_strided_and_expanded_tensors(backend, boxes):
    q, k, v = backend.qkv(2, tokens_of(IMAGE))
    k, v = k.mT.contiguous().mT, v[:1].expand_as(v)
    check_grid((q, k, v), IMAGE, out_gradient=q.new_ones(()).expand_as(q))


def test_functions_and_options_follow_their_tokens(backend, boxes):
    qkv, width = backend.qkv(1, tokens_of(IMAGE)), IMAGE["shape"][1]
    ids = backend.coins(tokens_of(IMAGE))
    beside = (lambda b, h, i, j: (ids[i] == ids[j]) & (j != i + h + 1),)
    # The table is only as large as the window, so the neighbourhood must excuse the lookups beyond it.
    table = backend.randn(2, 9, 11, dtype=torch.float32)
    relative = lambda t: (
        lambda s, b, h, i, j: s + t[h, i // width - j // width + 4, i % width - j % width + 5]
    )
    assert uses_boxes(*qkv, mask=(neighbourhood(**IMAGE), *beside), score_mod=relative(table))
    exact = lambda t: relative(torch.nn.functional.pad(t, (0, 30, 0, 30)))
    runner = lambda *qkv, mask, score_mod, **rest: run(
        *qkv, mask=(neighbourhood(**IMAGE), *beside), score_mod=Capturing(relative, table), **rest
    )
    dense = neighbours(**IMAGE).to(backend.device)
    sinks = backend.randn(2, dtype=torch.float32)
    check(*qkv, mask=(dense, *beside), score_mod=Capturing(exact, table), sinks=sinks, runner=runner)


def test_a_lookup_out_of_range_is_reported_at_its_token(backend, boxes):
    backend.only_on("cpu", "emulator")
    qkv, ids = backend.qkv(1, tokens_of(IMAGE)), backend.coins(tokens_of(IMAGE) - 1)
    with pytest.raises(ValueError, match="272"):  # noqa: PT012
        foveal.attention(*qkv, mask=(neighbourhood(**IMAGE), lambda b, h, i, j: ids[i]))
        foveal.check()


def test_other_options_keep_row_order(backend, boxes):
    tokens = tokens_of(IMAGE)
    qkv = backend.qkv(2, tokens)
    cases = {
        "causal": {"causal": True},
        "bias": {"bias": backend.randn(tokens, tokens)},
        "lengths": {"kv_lens": backend.ints([tokens, 100])},
        "dropout": {"dropout": 0.3, "seed": 1},
    }
    for word, arguments in cases.items():
        notes = foveal.explain(*qkv, mask=neighbourhood(**IMAGE), **arguments).notes
        assert any("runs of rows" in note and word in note for note in notes), notes
        if backend.name == "cpu" or word == "causal":
            check_grid(qkv, IMAGE, **arguments)


def test_two_neighbourhoods_and_tokens_past_the_grid():
    qkv = [torch.randn(1, 280, 1, 16) for _ in "qkv"]
    check(*qkv, mask=neighbourhood(**IMAGE))
    check(*(x[:, :273] for x in qkv), mask=(neighbourhood(**IMAGE), neighbourhood((21, 13), 9)))


def test_a_deterministic_result_does_not_depend_on_the_batch(backend, boxes):
    qkv, mask = backend.qkv(3, tokens_of(IMAGE)), neighbourhood(**IMAGE)
    whole = run(*qkv, mask=mask, deterministic=True)
    alone = run(*(x[1:2] for x in qkv), mask=foveal.Mask(mask), deterministic=True)
    assert_same({name: x[1:2] for name, x in whole.items()}, alone)
    check_grid(qkv, IMAGE, deterministic=True)


def test_it_compiles_to_one_graph_for_any_grid():
    def attend(x):
        q = x.flatten(1, 2)
        return foveal.attention(q, q, q, mask=neighbourhood(x.shape[1:3], 3, dilation=(1, 2)))

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape, stance in (((12, 14), "default"), ((9, 20), "fail_on_recompile")):
        x = torch.randn(2, *shape, 3, 16, requires_grad=True)
        with torch.compiler.set_stance(stance):
            ours, eager = compiled(x), attend(x)
        assert torch.equal(ours, eager)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, eager)))


@pytest.mark.gpu
def test_a_captured_graph_replays(boxes):
    q, k, v = (torch.randn(1, tokens_of(IMAGE), 2, 64, device="cuda").half() for _ in "qkv")
    attend = lambda: foveal.attention(q, k, v, mask=neighbourhood(**IMAGE))
    attend()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend()
    v.normal_()
    graph.replay()
    assert torch.equal(out, attend())


@pytest.mark.parametrize("capability", [None, 80, 90])
@pytest.mark.parametrize(
    ("shape", "window", "dilation", "most_waste"),
    [((30, 48, 80), (18, 24, 24), 1, 2.2), ((1000, 1000), 31, 1, 2.7), ((21, 45, 77), (7, 13, 13), 3, 6)],
)
def test_work_and_memory_grow_with_the_tokens(capability, shape, window, dilation, most_waste):
    q = torch.empty(1, 1, 1, 64, dtype=torch.bfloat16).expand(1, math.prod(shape), 1, 64).requires_grad_()
    found = foveal.explain(
        q, q, q, mask=neighbourhood(shape, window, dilation=dilation), capability=capability
    )
    seen = math.prod(window) if isinstance(window, tuple) else window**2
    for each in (found, found.backward):
        assert seen <= (1 - each.tiles_skipped) * math.prod(shape) < most_waste * seen
        assert each.workspace_bytes < 20 * 2 * q.numel()


def test_a_long_window_on_one_axis_needs_no_copies():
    q = torch.empty(1, 1 << 15, 8, 128, dtype=torch.bfloat16)
    assert not uses_boxes(q, q, q, mask=neighbourhood(1 << 15, 2048), capability=90)
    assert uses_boxes(q, q, q, mask=neighbourhood(1 << 15, 2048, dilation=4), capability=90)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"shape": (2, 2, 2, 2), "window": 1}, ValueError, "one, two or three axes"),
        ({"shape": (8, 8), "window": (3, 3, 3)}, TypeError, "window is"),
        ({"shape": (8, 8), "window": 0}, ValueError, "window is 0"),
        ({"shape": (8, 8.0), "window": 3}, TypeError, "shape is a float"),
        ({"shape": (8, 9), "window": 3, "dilation": 3}, ValueError, "must fit"),
        ({"shape": 8, "window": 3, "stride": 4}, ValueError, "stride is 4"),
        ({"shape": 8, "window": 3, "causal": 1}, TypeError, "causal is 1"),
        ({"shape": (1 << 20, 1 << 20), "window": 3}, ValueError, "fewer than"),
    ],
)
def test_bad_arguments(arguments, error, message):
    q = torch.zeros(1, 8, 1, 8)
    with pytest.raises(error, match=message):
        foveal.attention(q, q, q, mask=neighbourhood(**arguments))


def test_packed_grids_and_a_cache():
    grid, tokens = {"shape": (6, 7), "window": 3, "causal": (True, False)}, 42
    q, k, v = (torch.randn(2, tokens, 2, 16, dtype=torch.float64) for _ in "qkv")
    mask, bounds = neighbourhood(**grid), torch.tensor([0, tokens, 2 * tokens])
    wanted = foveal.reference(q, k, v, mask=neighbours(**grid))
    flat = (x.flatten(0, 1) for x in (q, k, v))
    packed = foveal.attention(*flat, mask=mask, cu_seqlens_q=bounds, cu_seqlens_kv=bounds)
    torch.testing.assert_close(packed, wanted.flatten(0, 1))
    last_row = foveal.attention_with_cache(q[:, -7:], k, v, tokens, mask=mask, causal=False)
    torch.testing.assert_close(last_row, wanted[:, -7:])


def test_transforms():
    def transformed(attend, mask):
        f = lambda x: attend(x, x, x, mask=mask)
        return torch.func.vmap(f)(x[:, None]), torch.func.jvp(f, (x,), (x.flip(1),))

    x = torch.randn(2, tokens_of(IMAGE), 1, 8, dtype=torch.float64)
    torch.testing.assert_close(
        transformed(foveal.attention, neighbourhood(**IMAGE)),
        transformed(foveal.reference, neighbours(**IMAGE)),
    )
