"""Masks that compare a query's label with a key's, which the tensor-core kernels evaluate a row at a time."""

import pytest
import torch

import foveal
from foveal._core import runtime
from support import check, overridden

LENGTHS = [300, 5, 1, 1, 40, 130, 43]
TOKENS = sum(LENGTHS)


def masks_for(device):
    """Each mask, and whether it compares labels."""
    ids = torch.repeat_interleave(torch.tensor(LENGTHS)).to(device)
    shuffled = torch.tensor([9, -3, 4, 0, 9, 2, -3], dtype=torch.int32, device=device)[ids]
    high = ids << 32
    scattered = torch.randint(20, (TOKENS,)).to(device)
    by_head = torch.stack([ids, ids.flip(0)])
    return {
        "documents": (foveal.masks.documents(ids), True),
        "labels that fall and return": (foveal.masks.documents(shuffled), True),
        "labels that differ only in their high bits": (foveal.masks.documents(high), True),
        "no runs": (foveal.masks.documents(scattered), True),
        "chunks": (foveal.masks.chunks(100), True),
        "key first, by head": (lambda b, h, i, j: by_head[h, j] == by_head[h, i], True),
        "queries with no key": (lambda b, h, i, j: ids[i] == shuffled[j], True),
        "and more": (lambda b, h, i, j: (j % 3 > 0) & ((ids[i] == ids[j]) & (i - j < 90)), True),
        "or more": (lambda b, h, i, j: (ids[i] == ids[j]) | (j < 3), False),
        "not": (lambda b, h, i, j: ~(ids[i] == ids[j]), False),
    }


NAMES = list(masks_for("cpu"))


@pytest.mark.parametrize("name", NAMES)
def test_only_a_term_of_the_whole_mask_counts_as_labels(name):
    mask, has_labels = masks_for("cpu")[name]
    q = torch.zeros(1, TOKENS, 2, 64, dtype=torch.float16)
    kernels = runtime.record(runtime.DeviceFacts(), lambda: foveal.attention(q, q, q, mask=mask))
    assert any("kLabels" in kernel[1] for kernel in kernels) == has_labels


@pytest.mark.parametrize("name", NAMES)
def test_results_are_right(backend, name):
    mask, _ = masks_for(backend.device)[name]
    check(*backend.qkv(1, TOKENS), mask=mask, causal=NAMES.index(name) % 2 == 0)


@pytest.mark.smoke
@pytest.mark.parametrize(("dim", "consumers", "tile"), [(64, 4, 64), (80, 3, 112), (128, 2, 128)])
def test_a_consumer_skips_the_tiles_of_earlier_documents(backend, dim, consumers, tile):
    backend.only_on("cuda", "emulator")
    mask, _ = masks_for(backend.device)["documents"]
    tiles = {"consumers": consumers, "tile_kv": tile, "blocks_per_sm": 1, "producer_registers": 32}
    with overridden(
        {f"forward.{name}": value for name, value in tiles.items()} | {"backward.separate_dq": 1}
    ):
        check(*backend.qkv(1, TOKENS, heads=1, dim=dim), mask=mask, causal=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_with_offsets_and_dropout(backend, dtype):
    mask, _ = masks_for(backend.device)["documents"]
    qkv = backend.qkv(1, 300, 400, heads=1, dtype=dtype)
    check(*qkv, mask=mask, q_offset=203, kv_offset=77, dropout=0.1, seed=3)
