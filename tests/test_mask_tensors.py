"""A mask tensor gives the same result whether the kernels read it in runs of 16 bytes or by element."""

import pytest
import torch

from support import assert_same, check, run


@pytest.mark.smoke
@pytest.mark.parametrize(("seq_q", "seq_kv", "dim"), [(150, 304, 64), (203, 208, 96), (70, 16, 128)])
def test_aligned_rows(backend, seq_q, seq_kv, dim):
    qkv = backend.qkv(2, seq_q, seq_kv, dim=dim)
    mask = backend.coins(2, 1, seq_q, seq_kv)
    found = check(*qkv, mask=mask)
    shifted = torch.cat([mask[..., :1], mask], -1)[..., 1:]
    assert_same({"out": found["out"]}, {"out": run(*qkv, mask=shifted, wanted=())["out"]})


def test_any_byte_but_zero_is_true(backend):
    backend.only_on("cuda", "emulator")
    qkv = backend.qkv(1, 150, 256)
    mask = backend.coins(1, 1, 150, 256)
    noisy = (mask * torch.randint(1, 256, mask.shape).to(backend.device)).to(torch.uint8).view(torch.bool)
    assert_same(run(*qkv, mask=mask, wanted=()), run(*qkv, mask=noisy, wanted=()))
