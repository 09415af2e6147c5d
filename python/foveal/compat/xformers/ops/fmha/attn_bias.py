"""`xformers.ops.fmha.attn_bias`: masks by name. Each is a band about a diagonal, perhaps in each sequence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...._calls import Arguments, spans
from ._sequences import Sequences, counts

__all__ = [
    "AttentionBias",
    "BlockDiagonalCausalFromBottomRightMask",
    "BlockDiagonalCausalLocalAttentionFromBottomRightMask",
    "BlockDiagonalCausalLocalAttentionMask",
    "BlockDiagonalCausalLocalAttentionPaddedKeysMask",
    "BlockDiagonalCausalMask",
    "BlockDiagonalCausalWithOffsetGappyKeysMask",
    "BlockDiagonalCausalWithOffsetPaddedKeysMask",
    "BlockDiagonalGappyKeysMask",
    "BlockDiagonalLocalAttentionPaddedKeysMask",
    "BlockDiagonalMask",
    "BlockDiagonalPaddedKeysMask",
    "LocalAttentionFromBottomRightMask",
    "LowerTriangularFromBottomRightLocalAttentionMask",
    "LowerTriangularFromBottomRightMask",
    "LowerTriangularMask",
    "LowerTriangularMaskWithTensorBias",
]


class AttentionBias:
    """The base of the masks. A subclass of one's own is refused: pass its tensor instead."""

    _causal: Any = False

    def _window(self) -> tuple[int, int | None] | None:
        return None

    def _arguments(self, query: Tensor, key: Tensor) -> Arguments:
        if type(self) is AttentionBias or type(self).__module__ != __name__:
            raise NotImplementedError(
                f"attn_bias is a {type(self).__name__}, which foveal does not know; pass it as a tensor."
            )
        return {"causal": self._causal, "window": self._window()}

    def _visible(self, rows: int, columns: int, device: Any) -> Tensor:
        diagonal = 0 if self._causal == "top_left" else columns - rows
        left, right = self._window() or (None, None)
        right = 0 if self._causal else right
        visible = torch.ones(rows, columns, dtype=torch.bool, device=device)
        visible = visible if left is None else visible.triu(diagonal - left)
        return visible if right is None else visible.tril(diagonal + right)

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu"
    ) -> Tensor:
        """The mask as a bias of 0 and -inf, for tests."""
        hidden = ~self._visible(shape[-2], shape[-1], device)
        return torch.zeros(tuple(shape), dtype=dtype, device=device).masked_fill(hidden, -math.inf)

    def to(self, device: Any) -> Any:
        return self


class _Recent(AttentionBias):
    """A query sees `_window_size` keys, the one that it faces included."""

    _window_size: int

    def __post_init__(self) -> None:
        if self._window_size < 1:
            raise ValueError(f"window_size is {self._window_size}; it must be at least 1.")

    def _window(self) -> tuple[int, None]:
        return self._window_size - 1, None


class _Near(AttentionBias):
    """A query sees `window_left` keys before the one that it faces, and `window_right` after."""

    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        if min(self._window()) < 0:
            raise ValueError(f"window_left and window_right are {self._window()}; neither may be negative.")

    def _window(self) -> tuple[int, int]:
        return self.window_left, self.window_right


class LowerTriangularMask(AttentionBias):
    """Causal, from the top left."""

    _causal = "top_left"

    def __init__(self, device: Any = None) -> None:
        pass

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        if not isinstance(bias, Tensor):
            raise TypeError(f"bias is a {type(bias).__name__}; it must be a tensor.")
        self._bias = bias

    def _arguments(self, query: Tensor, key: Tensor) -> Arguments:
        return super()._arguments(query, key) | {"bias": self._bias}

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu"
    ) -> Tensor:
        return super().materialize(shape, dtype, device) + self._bias

    def to(self, device: Any) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(self._bias.to(device))


class LowerTriangularFromBottomRightMask(AttentionBias):
    _causal = "bottom_right"

    def make_local_attention(self, window_size: int) -> "LowerTriangularFromBottomRightLocalAttentionMask":
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(_Recent, LowerTriangularFromBottomRightMask):
    _window_size: int


@dataclass
class LocalAttentionFromBottomRightMask(_Near):
    window_left: int
    window_right: int


@dataclass
class _Blocks(AttentionBias):
    """Sequences laid end to end in a batch of one. Each attends to its own keys."""

    q_seqinfo: Sequences
    k_seqinfo: Sequences

    def _sides(self, query: Tensor, key: Tensor) -> tuple[Sequences, Sequences]:
        self.q_seqinfo.check_rows("query", query)
        self.k_seqinfo.check_rows("key", key)
        if self.q_seqinfo.seqstart.device == query.device == self.k_seqinfo.seqstart.device:
            return self.q_seqinfo, self.k_seqinfo
        return self.q_seqinfo.to(query.device), self.k_seqinfo.to(query.device)

    def _visible(self, rows: int, columns: int, device: Any) -> Tensor:
        needed = [self.q_seqinfo.seqstart_py[-1], self.k_seqinfo.seqstart_py[-1]]
        if [rows, columns] != needed:
            raise ValueError(f"shape ends in {[rows, columns]}; for this mask it must end in {needed}.")
        visible = torch.zeros(rows, columns, dtype=torch.bool, device=device)
        for queries, keys in zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True):
            block = visible[slice(*queries), slice(*keys)]
            block.copy_(super()._visible(block.shape[0], block.shape[1], device))
        return visible

    def to(self, device: Any) -> Any:
        return replace(self, q_seqinfo=self.q_seqinfo.to(device), k_seqinfo=self.k_seqinfo.to(device))


def _lengths(q_seqlen: Sequence[int], kv_seqlen: Sequence[int]) -> tuple[list[int], list[int]]:
    of_q, of_kv = counts("q_seqlen", q_seqlen), counts("kv_seqlen", kv_seqlen)
    if len(of_q) != len(of_kv):
        raise ValueError(f"q_seqlen has {len(of_q)} sequences and kv_seqlen {len(of_kv)}; they must agree.")
    return of_q, of_kv


def _end_to_end(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.flatten(0, 1) for x in tensors])[None]


def _lengths_of(tensors: Sequence[Tensor]) -> list[int]:
    return [x.shape[1] for x in tensors for _ in range(x.shape[0])]


@dataclass
class BlockDiagonalMask(_Blocks):
    _batch_sizes: Sequence[int] | None = None

    def _arguments(self, query: Tensor, key: Tensor) -> Arguments:
        queries, keys = self._sides(query, key)
        bounds = {"cu_seqlens_q": queries.seqstart, "cu_seqlens_kv": keys.seqstart}
        return super()._arguments(query, key) | bounds

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Any = None
    ) -> Any:
        of_q, of_kv = _lengths(q_seqlen, q_seqlen if kv_seqlen is None else kv_seqlen)
        queries = Sequences.from_seqlens(of_q, device=device)
        return cls(queries, queries if of_q == of_kv else Sequences.from_seqlens(of_kv, device=device))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Any, Tensor]:
        """The mask for batches of [batch, seq, ...], and those batches end to end."""
        mask = cls.from_seqlens(_lengths_of(tensors), device=tensors[0].device)
        mask._batch_sizes = [len(x) for x in tensors]
        return mask, _end_to_end(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls,
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple[Any, Tensor, Tensor, Tensor | None]:
        sizes = [len(x) for x in tensors_q]
        shapes = [x.shape[:2] for x in tensors_k]
        if sizes != [len(x) for x in tensors_k] or shapes != [x.shape[:2] for x in tensors_v or tensors_k]:
            raise ValueError(
                "tensors_q, tensors_k and tensors_v must agree in batches, and the last two in lengths."
            )
        mask = cls.from_seqlens(_lengths_of(tensors_q), _lengths_of(tensors_k), device=tensors_q[0].device)
        mask._batch_sizes = sizes
        values = None if tensors_v is None else _end_to_end(tensors_v)
        return mask, _end_to_end(tensors_q), _end_to_end(tensors_k), values

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def split(self, tensor: Tensor) -> list[Tensor]:
        """Undoes `from_tensor_list`."""
        if self.q_seqinfo.seqstart_py != self.k_seqinfo.seqstart_py:
            raise ValueError("Queries and keys have different lengths; call split_queries or split_kv.")
        return self.split_queries(tensor)

    def _as(self, kind: Any, *window: int) -> Any:
        return kind(self.q_seqinfo, self.k_seqinfo, self._batch_sizes, *window)

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return self._as(BlockDiagonalCausalMask)

    def make_causal_from_bottomright(self) -> "BlockDiagonalCausalFromBottomRightMask":
        return self._as(BlockDiagonalCausalFromBottomRightMask)

    def make_local_attention(self, window_size: int) -> "BlockDiagonalCausalLocalAttentionMask":
        return self._as(BlockDiagonalCausalLocalAttentionMask, window_size)

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> "BlockDiagonalCausalLocalAttentionFromBottomRightMask":
        return self._as(BlockDiagonalCausalLocalAttentionFromBottomRightMask, window_size)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    _causal = "top_left"


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    _causal = "bottom_right"


@dataclass
class BlockDiagonalCausalLocalAttentionMask(_Recent, BlockDiagonalCausalMask):
    _window_size: int = 0


@dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(_Recent, BlockDiagonalCausalFromBottomRightMask):
    _window_size: int = 0


class _SpacedKeys(_Blocks):
    """Unused rows may lie between one sequence's keys and the next's."""

    def _arguments(self, query: Tensor, key: Tensor) -> Arguments:
        queries, keys = self._sides(query, key)
        starts = keys.seqstart[:-1]
        rows = spans(queries.seqstart[:-1], queries.seqstart[1:], starts, starts + keys.seqlen)
        return super()._arguments(query, key) | rows


def _spaced(q_seqlen: Any, starts: list[int], kv_seqlen: Any, device: Any) -> tuple[Sequences, Sequences]:
    of_q, of_kv = _lengths(q_seqlen, kv_seqlen)
    rooms = [after - start for start, after in zip(starts, starts[1:], strict=False)]
    if len(rooms) != len(of_kv) or any(length > room for length, room in zip(of_kv, rooms, strict=True)):
        raise ValueError(
            f"kv_seqlen is {of_kv}, for keys at {starts}; each sequence must end by the next one's start, "
            "and one more start must give the count of rows."
        )
    return Sequences.from_seqlens(of_q, device=device), Sequences.at(starts, of_kv, device)


def _padded(q_seqlen: Any, padding: int, kv_seqlen: Any, device: Any = None) -> tuple[Sequences, Sequences]:
    starts = counts("kv_padding", [n * padding for n in range(len(kv_seqlen) + 1)])
    return _spaced(q_seqlen, starts, kv_seqlen, device)


class BlockDiagonalPaddedKeysMask(_SpacedKeys):
    """Each sequence has `kv_padding` rows of keys, and uses the first `kv_seqlen`."""

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: Any = None,  # unused there too
        *,
        device: Any = None,
    ) -> Any:
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen, device))

    def make_local_attention(
        self, window_left: int, window_right: int
    ) -> "BlockDiagonalLocalAttentionPaddedKeysMask":
        return BlockDiagonalLocalAttentionPaddedKeysMask(
            self.q_seqinfo, self.k_seqinfo, window_left, window_right
        )


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    _causal = "bottom_right"


@dataclass
class BlockDiagonalLocalAttentionPaddedKeysMask(_Near, BlockDiagonalPaddedKeysMask):
    window_left: int
    window_right: int

    @classmethod
    def from_seqlens_local(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        window_left: int,
        window_right: int,
    ) -> Any:
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen), window_left, window_right)


@dataclass
class BlockDiagonalCausalLocalAttentionPaddedKeysMask(_Recent, BlockDiagonalPaddedKeysMask):
    _window_size: int
    _causal = "bottom_right"

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], window_size: int
    ) -> Any:
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen), window_size)


class BlockDiagonalGappyKeysMask(_SpacedKeys):
    """Each sequence's keys start where `kv_seqstarts` says, in order."""

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqstarts: Sequence[int],
        kv_seqlen: Sequence[int],
        *,
        device: Any = None,
    ) -> Any:
        return cls(*_spaced(q_seqlen, counts("kv_seqstarts", kv_seqstarts), kv_seqlen, device))


class BlockDiagonalCausalWithOffsetGappyKeysMask(BlockDiagonalGappyKeysMask):
    _causal = "bottom_right"
