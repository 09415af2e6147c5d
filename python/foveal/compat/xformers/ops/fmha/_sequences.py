"""The rows of each sequence on one side of a block-diagonal mask: its `q_seqinfo` or `k_seqinfo`."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor


def counts(name: str, given: Any) -> list[int]:
    try:
        numbers = [operator.index(number) for number in given]
    except TypeError:
        raise TypeError(f"{name} is {given!r}; it must be a list of ints.") from None
    if not numbers or min(numbers) < 0:
        raise ValueError(f"{name} is {numbers}; it must hold at least one number, and none below 0.")
    return numbers


def default_device(device: Any) -> torch.device:
    return torch.device(device if device is not None else "cuda" if torch.cuda.is_available() else "cpu")


@dataclass
class Sequences:
    seqstart: Tensor  # each sequence's first row, then the count of rows
    seqstart_py: list[int]
    seqlen: Tensor
    seqlen_py: list[int]

    @classmethod
    def at(cls, starts: list[int], lengths: list[int], device: Any) -> "Sequences":
        both = torch.tensor(starts + lengths, dtype=torch.int32, device="cpu")
        both = both.to(default_device(device), non_blocking=True)
        return cls(both[: len(starts)], starts, both[len(starts) :], lengths)

    @classmethod
    def from_seqlens(cls, seqlens: Sequence[int], *, device: Any = None) -> "Sequences":
        lengths = counts("seqlens", seqlens)
        return cls.at([0, *itertools.accumulate(lengths)], lengths, device)

    @property
    def max_seqlen(self) -> int:
        return max(self.seqlen_py)

    @property
    def min_seqlen(self) -> int:
        return min(self.seqlen_py)

    def intervals(self) -> Iterator[tuple[int, int]]:
        return (
            (start, start + length) for start, length in zip(self.seqstart_py, self.seqlen_py, strict=False)
        )

    def to(self, device: Any) -> "Sequences":
        return replace(self, seqstart=self.seqstart.to(device), seqlen=self.seqlen.to(device))

    def check_rows(self, name: str, x: Tensor) -> None:
        if x.shape[0] != 1 or x.shape[1] != self.seqstart_py[-1]:
            raise ValueError(
                f"{name} is {list(x.shape)}; this block-diagonal mask needs [1, {self.seqstart_py[-1]}, ...]."
            )

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """One tensor for each run of `batch_sizes` sequences, which are equally long."""
        self.check_rows("The tensor", x)
        sizes = [1] * len(self.seqlen_py) if batch_sizes is None else list(batch_sizes)
        firsts = list(itertools.accumulate(sizes, initial=0))
        shapes = [
            (size, self.seqlen_py[first] if size else 0) for size, first in zip(sizes, firsts, strict=False)
        ]
        runs = x[0].split([size * length for size, length in shapes])
        return [run.unflatten(0, shape) for run, shape in zip(runs, shapes, strict=True)]
