"""The copy engine's swizzles, edges and completion."""

import pytest
import torch

from conformance.harness import Map, as_bytes, assert_same, swizzle

ROWS = 16
MARGIN = 128


def storage(dtype=torch.int16):
    """[batch, row, head, column], with no value 0 or -1."""
    return (
        (torch.arange(2 * 40 * 3 * 96) % (250 if dtype == torch.uint8 else 30000) + 1)
        .to(dtype)
        .view(2, 40, 3, 96)
    )


def view_of(tensor, columns=80):
    return tensor[:, :37, :, :columns].transpose(1, 2)


def check_load(run, data, view, span, corner, offset=0):
    columns = (span or 48) // view.itemsize
    column, row, head, batch = corner
    padded = torch.nn.functional.pad(view, (MARGIN, MARGIN, MARGIN, MARGIN, 0, 1, 0, 1))
    expected = padded[batch, head, MARGIN + row :, MARGIN + column :][:ROWS, :columns]
    size = expected.numel() * view.itemsize
    image = run(
        "tma", "kLoadBox", data, offset + size, [size, offset, *corner], Map(view, ROWS, columns, span)
    )
    assert_same(swizzle(image, span)[offset:].view(view.dtype).view(ROWS, columns), expected)


@pytest.mark.parametrize("span", [128, 64, 32, 0])
@pytest.mark.parametrize("corner", [(0, 0, 0, 0), (8, 3, 2, 1), (72, 30, 1, 0)], ids=str)
def test_load_swizzles_and_fills_with_zeros(run, span, corner):
    data = storage()
    check_load(run, data, view_of(data), span, corner)


@pytest.mark.parametrize("corner", [(-8, -5, 0, 1), (0, 37, 0, 0), (80, 0, 0, 0), (0, 0, 3, 0)], ids=str)
def test_load_can_start_outside(run, corner):
    data = storage()
    check_load(run, data, view_of(data), 128, corner)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32], ids=str)
def test_load_clips_at_any_column(run, dtype):
    data = storage(dtype)
    check_load(run, data, view_of(data, 21), 128, (0, 1, 1, 1))


@pytest.mark.parametrize("span", [128, 64, 32])
def test_swizzle_follows_the_address_not_the_box(run, span):
    data = storage()
    check_load(run, data, view_of(data), span, (0, 0, 0, 0), offset=384)


@pytest.mark.parametrize("shape", [(1, 1, 37, 80), (2, 3, 1, 80)], ids=str)
def test_load_broadcasts_along_a_stride_of_zero(run, shape):
    data = storage()
    view = view_of(data)[tuple(slice(size) for size in shape)].expand(2, 3, 37, 80)
    check_load(run, data, view, 128, (0, 2, 2, 1))


def check_store(run, span, corner, width):
    columns = (span or 48) // 2
    tile = torch.randint(1, 30000, (ROWS, columns), dtype=torch.int16)
    expected = torch.full_like(storage(), -1)
    view = view_of(expected, width)
    column, row, head, batch = corner
    target = view_of(expected, -(-width // 8) * 8)[batch, head, row : row + ROWS, column : column + columns]
    target[:] = tile[: target.shape[0], : target.shape[1]]
    tensor_map = Map(view, ROWS, columns, span, of_output=True)
    output = run(
        "tma", "kStoreBox", swizzle(tile, span), expected.nbytes, [tile.nbytes, 0, *corner], tensor_map
    )
    assert_same(output.view(torch.int16).view(expected.shape), expected)


@pytest.mark.parametrize("span", [128, 64, 32, 0])
@pytest.mark.parametrize("corner", [(8, 3, 2, 1), (72, 30, 1, 0), (0, 37, 0, 0)], ids=str)
def test_store_is_clipped(run, span, corner):
    check_store(run, span, corner, 80)


def test_store_runs_past_the_last_column_to_a_multiple_of_16_bytes(run):
    check_store(run, 128, (0, 0, 0, 0), 21)


def test_two_loads_complete_one_phase(run):
    data = as_bytes(storage())[:1040]
    assert_same(run("tma", "kLoadBytes", data, 48 + 1040, [1040, 48])[48:], data)


def test_a_store_of_bytes(run):
    data = torch.arange(1.0, 257.0)
    output = run("tma", "kStoreBytes", data, 1024, [1024, 0])
    assert_same(output.view(torch.float32), data)
