"""`torch.nn.attention.flex_attention`, on foveal. It needs neither torch.compile nor tables of blocks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as _theirs
from torch.nn.attention.flex_attention import (
    AuxOutput,
    AuxRequest,
    BlockMask,
    and_masks,
    create_mask,
    noop_mask,
    or_masks,
)

from .._attention import attention
from .._mask import Mask
from ._calls import check_axes

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
]

_create_blocks = _theirs.create_block_mask  # `install` may replace it there
_SKIPPED, _PARTIAL, _FULL = range(3)


class _LazyBlockMask(BlockMask):
    """Holds the function alone. Torch's tables of blocks are made only if something asks for them."""

    def __init__(
        self, function: Any, sizes: tuple[Any, ...], device: Any, block: tuple[int, int], options: Any
    ) -> None:
        self._mask = Mask(function)
        self._sizes, self._device, self._options = sizes, device, options
        self._blocks: BlockMask | None = None
        self.mask_mod, self.seq_lengths, self.BLOCK_SIZE = function, sizes[2:], block

    @property
    def shape(self) -> tuple[int, ...]:
        return self._sizes

    def to(self, device: torch.device | str) -> BlockMask:
        moved = _LazyBlockMask(self._mask.source, self._sizes, device, self.BLOCK_SIZE, self._options)
        moved.mask_mod = self.mask_mod
        return moved

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in BlockMask.__annotations__:
            raise AttributeError(f"'BlockMask' object has no attribute {name!r}")
        if self._blocks is None:
            given: Any = (self._mask.source, *self._sizes, self._device, self.BLOCK_SIZE)
            self._blocks = _create_blocks(*given, **self._options)
        return getattr(self._blocks, name)


def create_block_mask(
    mask_mod: Callable[..., Any],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """A `BlockMask` that costs nothing to make: foveal classifies its own tiles at the first call."""
    if not callable(mask_mod):
        raise TypeError(f"mask_mod is a {type(mask_mod).__name__}; it must be a function (b, h, i, j).")
    sizes = (1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN)
    for name, size in zip(("B", "H", "Q_LEN", "KV_LEN"), sizes, strict=True):
        if not isinstance(size, (int, torch.SymInt)) or size < 0:
            raise ValueError(f"{name} is {size!r}; it must be an int, and not negative.")
    block = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else BLOCK_SIZE
    # These shape only torch's own tables, and older versions do not know them.
    options: dict[str, bool] = {} if separate_full_blocks else {"separate_full_blocks": False}
    if compute_dq_write_order:
        options |= {"compute_dq_write_order": True, "dq_kv_order": dq_kv_order}
    return _LazyBlockMask(mask_mod, sizes, device, block, options)


def _kinds_of_blocks(block_mask: Any, columns: int) -> Tensor:
    """[batch, heads, rows, columns] of _SKIPPED, _PARTIAL and _FULL, from torch's lists of blocks."""
    lists = [(_PARTIAL, block_mask.kv_num_blocks, block_mask.kv_indices)]
    if block_mask.full_kv_num_blocks is not None:
        lists.append((_FULL, block_mask.full_kv_num_blocks, block_mask.full_kv_indices))
    # One more column takes the unused entries.
    kinds = block_mask.kv_indices.new_zeros(*block_mask.kv_num_blocks.shape, columns + 1)
    for kind, counts, indices in lists:
        used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        kinds = kinds.scatter(-1, indices.where(used, columns).clamp(0, columns).long(), kind)
    return kinds[(None,) * (4 - kinds.dim())]


def _mask_of(block_mask: Any, query: Tensor, key: Tensor) -> Any:
    if not isinstance(block_mask, BlockMask):
        raise TypeError(f"block_mask is a {type(block_mask).__name__}; make it with create_block_mask.")
    batch, heads, seq_q, seq_kv = (1, 1, *block_mask.shape)[-4:]
    if seq_q != query.shape[2] or seq_kv != key.shape[2]:
        raise ValueError(
            f"block_mask is for {seq_q} queries and {seq_kv} keys, but the call has {query.shape[2]} and "
            f"{key.shape[2]}; make it for those."
        )
    if (batch != 1 and batch < query.shape[0]) or (heads != 1 and heads < query.shape[1]):
        raise ValueError(
            f"block_mask is for a batch of {batch} and {heads} heads, but query is {list(query.shape)}; "
            "make it for those, or with None."
        )
    function = block_mask.mask_mod
    # Torch's tables count too if a new mask_mod is to work within the old one's blocks.
    if isinstance(block_mask, _LazyBlockMask) and function is block_mask._mask.source:
        return block_mask._mask
    rows, columns = block_mask.BLOCK_SIZE
    kinds = _kinds_of_blocks(block_mask, (seq_kv + columns - 1) // columns)

    def in_blocks(b: Any, h: Any, i: Any, j: Any) -> Any:
        kind = kinds[0 if batch == 1 else b, 0 if heads == 1 else h, i // rows, j // columns]
        return (kind == _FULL) | ((kind == _PARTIAL) & function(b, h, i, j))

    return in_blocks


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """Attention on [batch, heads, seq, dim]. `kernel_options` only choose a kernel, and change nothing."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_axes(name, tensor, "batch, heads, seq, dim")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError(
            f"key has {key.shape[1]} heads but query has {query.shape[1]}; pass enable_gqa=True."
        )
    if return_lse and return_aux is not None:
        raise ValueError(
            "return_lse and return_aux are both given; pass return_aux=AuxRequest(lse=True) alone."
        )
    if return_aux is not None and return_aux.max_scores:
        raise NotImplementedError("return_aux asks for max_scores, which foveal does not find; ask for lse.")
    if key.shape[0] == 1 and value.shape[0] == 1 and query.shape[0] != 1:
        key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))
    mask = None if block_mask is None else _mask_of(block_mask, query, key)
    with_lse = bool(return_lse or (return_aux is not None and return_aux.lse))
    result = attention(
        query, key, value, layout="bhsd", scale=scale, mask=mask, score_mod=score_mod, return_lse=with_lse
    )
    if return_aux is None:
        return result
    return (result[0], AuxOutput(lse=result[1])) if with_lse else (result, AuxOutput())
