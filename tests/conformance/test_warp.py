"""Arithmetic, exchange between lanes, matrix fragments and atomics."""

from math import inf, nan

import pytest
import torch

from conformance.harness import assert_same, small_integers

THREADS = torch.arange(128)
ROW_OF_THREAD = THREADS // 32 * 32 + THREADS * 5 % 32


def per_thread(run, case, data, dtype, arguments=()):
    return run("warp", case, data, 4096, arguments).view(dtype).view(128, -1)


def random_words():
    return torch.randint(-(2**31), 2**31, (128, 8), dtype=torch.int32)


def flushed(x):
    return torch.where(x.abs() < 2**-126, x * 0, x)


def test_special_functions(run):
    data = torch.randn(128, 8) * 4
    data[:9, 0] = torch.tensor([0, -inf, inf, nan, -127, -125.5, 1e-40, 3e38, 1])
    data[8, 1] = nan
    x, y = data[:, :2].double().T
    out = per_thread(run, "kSpecial", data, torch.float32).T
    for actual, expected, relative, absolute in [
        (out[0], flushed(x.exp2()), 2**-21, 0),
        (out[1], flushed(x).log2(), 2**-21, 2**-21),
        (out[2], flushed(1 / flushed(x)), 2**-22, 0),
        (out[3], x.tanh(), 2**-10, 2**-126),
    ]:
        torch.testing.assert_close(actual, expected.float(), rtol=relative, atol=absolute, equal_nan=True)
    assert_same(out[4:], torch.stack([x.fmax(y), x.abs(), x * y + 1, x * y]).float())


def test_bits(run):
    data = random_words()
    expected = []
    for thread, (low, high, selector) in enumerate((data[:, :3].long() % 2**32).tolist()):
        both = high << 32 | low
        permuted = 0
        for n in range(4):
            byte = both.to_bytes(8, "little")[selector >> 4 * n & 7]
            permuted |= (byte // 128 * 255 if selector >> 4 * n & 8 else byte) << 8 * n
        lowest = (low & -low).bit_length() - 1
        expected.append([lowest, (both >> thread % 32) % 2**32, permuted])
    assert_same(per_thread(run, "kBits", data, torch.int32)[:, :3].long() % 2**32, torch.tensor(expected))


def test_conversions_round_to_nearest_even(run):
    data = torch.randn(128, 8) * torch.logspace(-9, 6, 128)[:, None]
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 2**-25, 3 * 2**-25]
    data[:12, 0] = torch.tensor([*ties, 65519, 65520, 3.4e38, 1e-39, -inf, nan])
    half, brain = data.view(torch.float16)[:, 4:5], data.view(torch.bfloat16)[:, 5:6]
    expected = torch.cat(
        [part.float() for part in (data[:, :2].half(), data[:, :2].bfloat16(), half, brain)], 1
    )
    assert_same(per_thread(run, "kConvert", data, torch.float32)[:, :6], expected)


def test_every_float8_widens_exactly(run):
    data = torch.zeros(128, 32, dtype=torch.uint8)
    data[:, 12:16] = torch.arange(512).view(128, 4) % 256
    expected = data[:, 12:16].view(torch.float8_e4m3fn).half()
    assert_same(per_thread(run, "kConvert", data, torch.float16)[:, 12:], expected)


def test_a_product_toward_zero_never_overflows(run):
    data = torch.randn(128, 8)
    data[:4, 0] = torch.tensor([3e38, -3e38, inf, nan])
    exact = data[:, 0].double() * 1.5
    nearest = exact.float()
    expected = torch.where(nearest.abs() > exact.abs(), nearest.nextafter(torch.zeros(())), nearest)
    assert_same(per_thread(run, "kBits", data, torch.float32)[:, 3], expected)


def test_a_finite_bfloat16_saturates_and_keeps_nan(run):
    data = torch.randn(128, 8)
    data[:6, 0] = data[6:12, 1] = torch.tensor([3.4e38, -3.4e38, inf, -inf, nan, 1e-39])
    largest = torch.finfo(torch.bfloat16).max
    expected = data[:, :2].clamp(-largest, largest).bfloat16()
    assert_same(per_thread(run, "kBits", data, torch.bfloat16)[:, 8:10], expected)


def test_a_positive_float16_keeps_subnormals_and_nan(run):
    data = torch.randn(128, 8) * 64 * 2**-24
    data[:3, 0] = data[3:6, 1] = torch.tensor([-inf, nan, 2.5 * 2**-24])
    steps = (data[:, :2] * 2**24).round().clamp(min=0).nan_to_num(0x7FFF)
    assert_same(per_thread(run, "kBits", data, torch.int16)[:, 10:12], steps.short())


def test_a_sum_rounds_down(run):
    data = torch.randn(128, 8)
    exact = data[:, 0].double() * data[:, 1] + 1
    nearest = exact.float()
    expected = torch.where(nearest > exact, nearest.nextafter(torch.tensor(-inf)), nearest)
    assert_same(per_thread(run, "kBits", data, torch.float32)[:, 6], expected)


def test_exchange(run):
    data = random_words()
    value, warp = data[:, 0].long() % 2**32, THREADS // 32
    votes = ((value & 1) << THREADS % 32).view(4, 32).sum(1)[warp]
    shuffled = value[warp * 32 + (THREADS * 3 + 1) % 32]
    expected = torch.stack([shuffled, value[THREADS ^ 5], votes, warp == 1, warp, THREADS % 32 == 0], 1)
    assert_same(per_thread(run, "kExchange", data, torch.int32)[:, :6].long() % 2**32, expected)


def matrix_fragments(rows, transpose):
    """[row, 8] in shared memory as [thread, 8] in registers."""
    matrices = rows[ROW_OF_THREAD].view(4, 4, 8, 8)
    return (matrices.mT if transpose else matrices).reshape(4, 4, 32, 2).transpose(1, 2).reshape(128, 8)


def test_ldmatrix(run):
    rows = torch.arange(2048, dtype=torch.int16).view(256, 8)
    expected = torch.cat([matrix_fragments(rows, False), matrix_fragments(rows, True)], 1)
    assert_same(per_thread(run, "kLoadMatrices", rows, torch.int16), expected)


def test_stmatrix(run):
    rows = torch.arange(2048, dtype=torch.int16).view(256, 8)
    data = torch.cat([matrix_fragments(rows[:128], False), matrix_fragments(rows[128:], True)], 1)
    assert_same(per_thread(run, "kStoreMatrices", data, torch.int16).view(256, 8), rows)


@pytest.mark.parametrize(("kind", "dtype"), list(enumerate([torch.float16, torch.bfloat16, torch.float32])))
def test_mma(run, kind, dtype):
    def fragments(matrix, per_word):
        return (
            matrix.view(4, len(matrix[0]) // 8, 8, -1, 4, per_word).permute(0, 2, 4, 3, 1, 5).reshape(128, -1)
        )

    per_word = 4 // dtype.itemsize
    a, b = small_integers(4, 16, 8 * per_word, dtype=dtype), small_integers(4, 8, 8 * per_word, dtype=dtype)
    data = torch.cat([fragments(matrix, per_word) for matrix in (a, b, b)], 1)
    expected = fragments(a.float() @ b.float().mT + 1, 2)
    assert_same(per_thread(run, "kMma", data, torch.float32, [kind])[:, :4], expected)


def test_cp_async_fills_with_zeros(run):
    data = random_words()
    expected = data.clone()
    expected[:, :4] *= torch.arange(4) < THREADS[:, None] % 5
    expected[:, 7] = 0
    assert_same(per_thread(run, "kCopyAsync", data, torch.int32), expected)


def test_atomics(run):
    total = sum(range(128))
    expected = torch.tensor([total, 128, 256, 384, 512, total, 640, total], dtype=torch.float32)
    assert_same(run("warp", "kAtomics", random_words(), 48).view(torch.float32)[:8], expected)
