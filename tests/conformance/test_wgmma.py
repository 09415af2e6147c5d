"""wgmma reads each operand layout as the emulator does."""

import pytest
import torch

from conformance.harness import as_bytes, assert_same, small_integers, swizzle

DEPTH = 64
CASES = {8: "kBf16N8", 24: "kBf16N24", 40: "kF16N40", 72: "kBf16N72", 128: "kBf16N128", 256: "kF16N256"}
FORMS = {"a_b": 0, "a_bT": 1, "aT_b": 2, "aT_bT": 3, "registers_b": 4, "registers_bT": 5}


def lay_out(matrix, transposed, span, address, first=0):
    """The image of an [M or N, depth] operand as slabs `span` bytes wide, and a descriptor for each step.

    The descriptors skip the `first` rows of the operand. A span of 16 is the layout with no swizzle.
    """
    stored = matrix.T if transposed else matrix
    stored = torch.nn.functional.pad(stored, (0, -stored.shape[1] % (span // 2)), value=float("nan"))
    image = as_bytes(stored.unflatten(1, (-1, span // 2)).transpose(0, 1))
    image = torch.nn.functional.pad(image, (0, -len(image) % 1024), value=0xFF)
    slab = len(stored) * span
    leading, stride = (8 * span, slab) if transposed and span == 16 else (slab, 8 * span)
    mode = {16: 0, 128: 1, 64: 2, 32: 3}[span]
    descriptors = []
    for depth in range(0, DEPTH, 16):
        row, column = (depth, first) if transposed else (first, depth)
        start = address + 2 * column // span * slab + row * span + 2 * column % span
        descriptors.append(start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | mode << 62)
    return swizzle(image, span), descriptors


def fragments(matrix):
    """[64, columns] as [thread, value]: the order of the accumulators, and of A in registers."""
    return matrix.reshape(4, 2, 8, -1, 4, 2).permute(0, 2, 4, 3, 1, 5).reshape(128, -1)


def check_product(run, n, form, span, first_a=0, first_b=0):
    dtype = torch.float16 if "F16" in CASES[n] else torch.bfloat16
    a = small_integers(first_a + 64, DEPTH, dtype=dtype)
    b = small_integers(first_b + n, DEPTH, dtype=dtype)
    image_a, steps_a = lay_out(a, "aT" in form, span, 0, first_a)
    image_b, steps_b = lay_out(b, "bT" in form, span, len(image_a), first_b)
    a, b = a[first_a:], b[first_b:]
    arguments = [(len(image_a) + len(image_b)) // 4, FORMS[form], *steps_a, *steps_b]
    output = run("wgmma", CASES[n], as_bytes(image_a, image_b, fragments(a)), 64 * n * 4, arguments)
    assert_same(output.view(torch.float32).view(128, -1), fragments(a.float() @ b.float().T))


@pytest.mark.parametrize("span", [128, 64, 32, 16])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("n", CASES)
def test_product(run, n, form, span):
    check_product(run, n, form, span)


@pytest.mark.parametrize(("n", "first_b"), [(8, 8), (24, 32), (24, 40), (72, 64)])
@pytest.mark.parametrize("form", ["a_b", "aT_bT"])
def test_operands_can_start_inside_a_tile(run, form, n, first_b):
    check_product(run, n, form, 128, first_a=64, first_b=first_b)


@pytest.mark.parametrize("case, n", [("kInt8", 128), ("kFloat8", 128), ("kRegisters", 136)])
def test_eight_bit_product(run, case, n):
    stored, sums = (torch.int8, torch.int32) if case == "kInt8" else (torch.float8_e4m3fn, torch.float32)
    a, b = (small_integers(rows, 2 * DEPTH, dtype=torch.float32) for rows in (64, n))
    if case == "kInt8":
        a, b = 31 * a, 31 * b
    image_a, steps_a = lay_out(a.to(stored).view(torch.float16), False, 128, 0)
    image_b, steps_b = lay_out(b.to(stored).view(torch.float16), False, 128, len(image_a))
    # They round to the same float8.
    registers = 1.01 * a.reshape(4, 2, 8, -1, 4, 4).permute(0, 2, 4, 3, 1, 5)
    arguments = [(len(image_a) + len(image_b)) // 4, *steps_a, *steps_b]
    output = run("wgmma8", case, as_bytes(image_a, image_b, registers), 64 * n * 4, arguments)
    assert_same(output.view(sums).view(128, -1).float(), fragments(a @ b.T))
