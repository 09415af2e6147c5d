"""FlashAttention 3's own conventions: chunks, `qv`, and batches that are padded on one side or both."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _calls, _flash
from ._calls import Arguments
from ._flash import PACKED, PADDED


def options(
    scale: float | None, causal: bool, window_size: Any, softcap: float, deterministic: bool
) -> Arguments:
    return _flash.options(scale, causal, window_size, softcap) | {"deterministic": deterministic or None}


def refuse_fp8(q: Any, q_descale: Any, k_descale: Any = None, v_descale: Any = None) -> None:
    reason = "only the caches of flash_attn_with_kvcache may be FP8; convert the tensors to bfloat16."
    _calls.refuse_given(reason, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    if isinstance(q, Tensor) and q.dtype == torch.float8_e4m3fn:
        raise NotImplementedError(f"q is {q.dtype}, but {reason}")


def chunks(size: int, diagonal: Any = 0, starts: Tensor | None = None) -> Arguments:
    """A query sees the chunk of the key that it faces. Chunks count from a sequence's start."""
    if not isinstance(size, (int, torch.SymInt)):
        raise TypeError(f"attention_chunk is {size!r}; it must be an int, and 0 for no chunks.")
    if size <= 0:
        return {}
    if starts is not None:
        return {"mask": lambda b, h, i, j: (i - starts[b]) // size == (j - starts[b]) // size}
    if isinstance(diagonal, Tensor):
        return {"mask": lambda b, h, i, j: (i + diagonal[b]) // size == j // size}
    return {"mask": lambda b, h, i, j: (i + diagonal) // size == j // size}


def _even_boundaries(padded: Tensor) -> Tensor:
    return torch.arange(len(padded) + 1, dtype=torch.int32, device=padded.device) * padded.shape[1]


def new_rows(k: Any, v: Any, cu_seqlens_q: Tensor | None, cu_seqlens_new: Tensor | None) -> Arguments:
    """What to append to a cache, packed if the queries are."""
    if cu_seqlens_q is not None and cu_seqlens_new is None and k is not None:
        _calls.check_axes("k", k, PADDED)
        _calls.check_axes("v", v, PADDED)
        k, v, cu_seqlens_new = k.flatten(0, 1), v.flatten(0, 1), _even_boundaries(k)
    return {"new_k": k, "new_v": v, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_new": cu_seqlens_new}


class Rows(NamedTuple):
    """Which rows belong to each sequence. If any is given, a padded side is read as packed."""

    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None
    leftpad_k: Tensor | None = None

    def arguments(self, q: Tensor, k: Tensor, v: Tensor) -> Arguments:
        cu_q, cu_k = self.cu_seqlens_q, self.cu_seqlens_k
        for name, tensor, bounds in (("q", q, cu_q), ("k", k, cu_k), ("v", v, cu_k)):
            _calls.check_axes(name, tensor, PADDED if bounds is None else PACKED)
        if all(given is None for given in self):
            return {}
        cu_q = _even_boundaries(q) if cu_q is None else cu_q
        cu_k = _even_boundaries(k) if cu_k is None else cu_k
        return _flash.boundaries(cu_q, cu_k, self.seqused_q, self.seqused_k, self.leftpad_k)


def _packed(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -3)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    rows: Rows,
    chunk: int,
    given: Arguments,
    with_lse: bool,
) -> tuple[Tensor, Any]:
    packing = rows.arguments(q, k, v)
    if qv is not None:  # scores are q·k + qv·v
        _calls.check_axes("qv", qv, PADDED if q.dim() == 4 else PACKED)
        if qv.shape != (*q.shape[:-1], v.shape[-1]):
            raise ValueError(f"qv is {list(qv.shape)}; it must have q's rows and heads, and v's head size.")
        q, k = torch.cat([q, qv], -1), torch.cat([k, v], -1)
    if not packing:
        out, lse = _calls.attend((q, k, v), given | chunks(chunk, k.shape[1] - q.shape[1]), with_lse)
        return out.contiguous(), lse
    if chunk:
        packing |= chunks(chunk, packing["cu_seqlens_kv"].diff() - packing["cu_seqlens_q"].diff())
    out, lse = _calls.attend((_packed(q), _packed(k), _packed(v)), given | packing, with_lse)
    if q.dim() == 4:
        out = out.unflatten(0, q.shape[:2])
        lse = lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous() if with_lse else None
    return out.contiguous(), lse


def backward(
    gradients: Sequence[Tensor | None],
    dout: Tensor,
    qkv: Sequence[Tensor],
    out: Tensor,
    lse: Tensor,
    rows: Rows,
    arguments: Arguments,
) -> None:
    packing = rows.arguments(*qkv)
    if not packing or all(x.dim() == 3 for x in qkv):
        _calls.backward_into(gradients, dout, qkv, out, lse, arguments | packing)
        return
    # The caller's tensors may have strides that cannot be read as packed.
    found = [x.new_empty(x.shape) for x in qkv]
    lse = lse.transpose(0, 1).flatten(1) if qkv[0].dim() == 4 else lse
    inputs, targets = [_packed(x) for x in qkv], [_packed(x) for x in found]
    _calls.backward_into(targets, _packed(dout), inputs, _packed(out), lse, arguments | packing)
    for name, target, gradient in zip(("dq", "dk", "dv"), gradients, found, strict=True):
        into(name, target, gradient)


def into(name: str, target: Tensor | None, result: Tensor) -> Tensor:
    if target is None:
        return result
    _calls.check_can_hold(name, target, result)
    return target.copy_(result)
