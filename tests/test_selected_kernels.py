"""The GPU's two ways with selected keys, gathering them and skipping tiles, and the choice between them."""

import math

import pytest
import torch

import foveal
from cache_cases import FLOAT8, Served
from foveal.masks import selected
from support import check, overridden


@pytest.fixture(autouse=True)
def on_a_gpu(request):
    if "backend" in request.fixturenames:
        request.getfixturevalue("backend").only_on("cuda", "emulator")


def gathering(gathers):
    return overridden({"selection.gathers": int(gathers)})


def lists(backend, batch, heads, seq_q, seq_kv, block, places, dtype=torch.int32):
    """With repeats and unused places."""
    shape = (batch, heads, math.ceil(seq_q / block[0]), places)
    return torch.randint(-1, math.ceil(seq_kv / block[1]), shape).to(backend.device, dtype)


def spelled_out(indices, block, heads, seq_q, seq_kv):
    blocks = torch.arange(seq_kv, device=indices.device) // block[1]
    shown = (indices[..., None] == blocks).any(-2)
    return shown.repeat_interleave(block[0], 2)[:, :, :seq_q].repeat_interleave(heads // indices.shape[1], 1)


def check_served(served, indices, block, **arguments):
    """`Served` takes a mask tensor for its formula, and foveal gets the lists."""
    dense = spelled_out(indices, block, served.heads, max(served.q_counts), served.capacity)
    run = served.run
    served.run = lambda **given: run(**given | {"mask": selected(indices, block)})
    return served.check(mask=dense, **arguments)


@pytest.mark.parametrize(
    "heads, list_heads, block, places",
    [
        pytest.param(32, 2, (1, 16), 5, marks=pytest.mark.smoke),
        (6, 6, (4, 3), 30),
        (8, 4, (12, 1), 70),
        (6, 1, (20, 50), 3),
        (4, 2, (64, 7), 20),
    ],
    ids=str,
)
def test_gathered_keys(backend, heads, list_heads, block, places):
    q, k, v = backend.qkv(2, 70, 290, heads, 2)
    mask = selected(lists(backend, 2, list_heads, 70, 290, block, places), block)
    with gathering(True):
        assert foveal.explain(q, k, v, mask=mask).family == "decode"
        check(q, k, v, wanted=(), mask=mask)
        check(q, k, v, wanted=(), mask=mask, causal="bottom_right", window=(130, 0))


def test_options_see_the_gathered_keys_positions(backend):
    q, k, v = backend.qkv(2, 24, 200, 8, 2)
    indices = lists(backend, 1, 2, 32, 260, (2, 3), 40, torch.int64)
    with gathering(True):
        check(
            *(q, k, v),
            wanted=(),
            mask=(
                selected(indices, (2, 3)),
                backend.coins(2, 1, 1, 200),
                lambda b, h, i, j: (i + j) % 5 != 0,
            ),
            bias=backend.randn(1, 8, 24, 200),
            alibi_slopes=backend.randn(8, dtype=torch.float32) / 30,
            kv_lens=backend.ints([200, 77]),
            causal="bottom_right",
            q_offset=6,
            kv_offset=31,
        )


def test_gathering_in_a_packed_call(backend):
    q, k, v = (x[0] for x in backend.qkv(1, 150, 150, 16, 2))
    mask = selected(lists(backend, 4, 2, 90, 90, (2, 8), 6), (2, 8))
    with gathering(True):
        check(q, k, v, wanted=(), mask=mask, cu_seqlens_q=backend.ints([3, 92, 92, 93, 140]), causal=True)


@pytest.mark.parametrize("heads", [16, 72])
def test_tokens_of_a_latent_cache(backend, heads):
    served = Served(backend, [700, 0, 90], 2, 2, 64, heads, 1, 576, 512, torch.bfloat16, latent=True)
    check_served(served, lists(backend, 3, 1, 2, 702, (1, 1), 400), (1, 1), causal=True)


def test_a_servers_batch_in_float8(backend):
    served = Served(backend, [500, 30, 0, 64], [1, 9, 0, 2], page_size=5, heads=16, stored=FLOAT8)
    check_served(served, lists(backend, 4, 2, 9, 500, (1, 4), 60), (1, 4), causal=True, k_scale=0.5)


def test_only_the_pages_of_selected_keys_are_read(backend):
    served = Served(backend, [256], page_size=16, heads=16)
    indices = backend.ints([[[[9, 2, 15]]]])
    expected, _ = check_served(served, indices, (1, 16))
    served.arguments["page_table"][0, 3:9] = -1
    assert torch.equal(served.run(), expected)
    served.arguments["page_table"][0, 9] = -1
    with pytest.raises(ValueError, match=r"page_table\[0, 9\]"):
        assert served.run().isnan().all()
        foveal.check()


def test_a_prompt_with_large_blocks_skips_tiles(backend):
    served = Served(backend, [512], 256, page_size=16, heads=2)
    indices = lists(backend, 1, 2, 256, 512, (128, 128), 2)
    with gathering(False):  # so small a call would leave most multiprocessors without a tile
        assert any("sm90" in name for name in served.explain(mask=selected(indices, (128, 128))).kernels)
        check_served(served, indices, (128, 128), causal=True)


def test_a_cache_that_the_tensor_cores_cannot_read(backend):
    served = Served(backend, [400, 33], 3, page_size=7, heads=2, dim=20, dtype=torch.float32)
    check_served(served, lists(backend, 2, 2, 3, 400, (2, 3), 100), (2, 3), causal=True)


@pytest.mark.parametrize(
    "block, dim",
    [pytest.param((64, 64), 128, marks=pytest.mark.smoke), ((128, 128), 64), ((1, 1), 64)],
    ids=str,
)
def test_skipped_tiles(backend, block, dim):
    q, k, v = backend.qkv(1, 330, 530, 2, 1, dim, dtype=torch.bfloat16)
    with gathering(False):
        for size in (block, (block[0] + 7, block[1] + 2)):
            check(q, k, v, mask=selected(lists(backend, 1, 2, 330, 530, size, 3 + 64 // size[1]), size))


@pytest.mark.parametrize("block, alike", [((128, 128), 1), ((50, 300), 2), ((1, 64), 300)], ids=str)
def test_maps_of_more_than_32_tiles_each_way(backend, block, alike):
    """Runs of lists are `alike`, so that some tiles are hidden and some need no mask."""
    q, k, v = backend.qkv(1, 4200, 4300, 1, 1, 64, dtype=torch.bfloat16)
    indices = lists(backend, 1, 1, 4200, 4300, (alike * block[0], block[1]), 3).repeat_interleave(alike, 2)
    with gathering(False):
        check(q, k, v, mask=selected(indices, block))


def test_a_list_too_long_for_shared_memory(backend):
    q, k, v = backend.qkv(1, 1, 9000, 2, 1, 8)
    check(q, k, v, wanted=(), mask=selected(torch.randperm(9000)[None, None, None, :4000].to(backend.device)))


def test_lists_whose_bits_take_several_windows(backend):
    keys = 600_000
    q, k, v = backend.qkv(1, 1, keys, 2, 1, 8)
    indices = torch.randint(keys, (1, 1, 1, 1500)).to(backend.device)
    own = indices.flatten().unique()
    expected = foveal.reference(q.double(), k[:, own].double(), v[:, own].double())
    out = foveal.attention(q, k, v, mask=selected(indices))
    torch.testing.assert_close(out.double(), expected, atol=2e-4, rtol=2e-3)


def explained(mask, heads=12, kv_heads=12, dim=128, capability=90):
    q, k = (torch.empty(1, 8192, n, dim, dtype=torch.bfloat16, requires_grad=True) for n in (heads, kv_heads))
    return foveal.explain(q, k, k.clone(), mask=mask, capability=capability)


def of_blocks(rows, keys, heads=1):
    return selected(torch.zeros(1, heads, 8192 // rows, 1024 // keys, dtype=torch.int32), (rows, keys))


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("size", [64, 128])
def test_tiles_fit_large_blocks(size, dim, capability):
    table = torch.ones(8192 // size, 8192 // size, dtype=torch.bool)
    for mask in (of_blocks(size, size, 12), lambda b, h, i, j: table[i // size, j // size]):
        forward = explained(mask, dim=dim, capability=capability)
        assert forward.family != "decode"
        for found in (forward, forward.backward):
            assert size % found.tile_q == 0 and size % found.tile_kv == 0


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("block", [(1, 1), (1, 64), (4, 16)], ids=str)
def test_small_groups_are_gathered(block, capability):
    assert explained(of_blocks(*block, 2), 32, 2, capability=capability).family == "decode"


def test_the_way_follows_what_a_list_saves():
    assert explained(of_blocks(64, 32, 2), 32, 2).family == "sm90"  # whole tiles, which need no mask
    assert explained(of_blocks(32, 32, 2), 32, 2).family == "decode"
    assert explained(of_blocks(1, 16, 4), 16, 4).family == "decode"
    assert explained(of_blocks(1, 64, 12)).family == "sm90"  # no two rows share a list
