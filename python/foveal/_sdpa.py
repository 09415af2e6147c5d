"""foveal.scaled_dot_product_attention, and foveal.patch_sdpa."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._attention import attention


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, computed by foveal.

    Inputs are [..., heads, seq, dim] or [seq, dim], and broadcast. `is_causal` puts the diagonal at the top
    left. `attn_mask` is a bool mask, a float bias, or one of `torch.nn.attention.bias`.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor.")
    causal = "top_left" if is_causal else False
    if query.is_nested:
        return _attend_jagged(query, key, value, attn_mask, dropout_p, causal, scale, enable_gqa)
    q, k, v = query, key, value
    of_q, of_k = q.shape, k.shape
    if not (len(of_q) > 2 and of_q[:-2] == of_k[:-2] == v.shape[:-2]):
        q, k, v = _broadcast(q, k, v, enable_gqa)
    mask = bias = None
    if attn_mask is not None:
        if not isinstance(attn_mask, Tensor):
            raise TypeError(f"attn_mask is a {type(attn_mask).__name__}; it must be a tensor or None.")
        if type(attn_mask) is not Tensor and hasattr(attn_mask, "seq_len_kv"):
            causal = _alignment(attn_mask, is_causal, q.shape[-2], k.shape[-2])
        elif attn_mask.dtype == torch.bool:
            mask = _with_every_axis(attn_mask, q, k)
        else:
            bias = _with_every_axis(attn_mask, q, k)
    dropout = dropout_p or 0.0
    out = attention(q, k, v, layout="bhsd", scale=scale, causal=causal, mask=mask, bias=bias, dropout=dropout)
    return out[0] if len(of_q) == len(of_k) == value.dim() == 2 else out


def _common(sizes: Sequence[int]) -> int | None:
    """What they broadcast to."""
    common = 1
    for size in sizes:
        if size != 1:
            if common != 1 and size != common:
                return None
            common = size
    return common


def _broadcast(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Views with the same batch axes, where k and v have one count of heads, which divides q's."""

    def refuse(rule: str) -> ValueError:
        return ValueError(
            f"query is {list(query.shape)}, key is {list(key.shape)} and value is {list(value.shape)}; {rule}"
        )

    if min(query.dim(), key.dim(), value.dim()) < 2:
        raise refuse("each must be [..., seq, dim].")
    rank = max(query.dim(), key.dim(), value.dim(), 3)
    q, k, v = (x if x.dim() == rank else x[(None,) * (rank - x.dim())] for x in (query, key, value))
    batch = [_common([x.shape[axis] for x in (q, k, v)]) for axis in range(rank - 3)]
    if any(size is None for size in batch):
        raise refuse("their batch axes must broadcast.")
    heads = q.shape[-3] if enable_gqa else _common([x.shape[-3] for x in (q, k, v)])
    if heads is None:
        raise refuse("their heads must broadcast. For grouped heads, pass enable_gqa=True.")
    if any(x.shape[-3] != heads and (x.shape[-3] == 0 or heads % x.shape[-3]) for x in (k, v)):
        raise refuse("with enable_gqa, the heads of key and of value must divide those of query.")
    kv_heads = _common([k.shape[-3], v.shape[-3]])
    if kv_heads is None:
        kv_heads = math.lcm(k.shape[-3], v.shape[-3])
        k, v = (x.repeat_interleave(kv_heads // x.shape[-3], -3) for x in (k, v))

    def expanded(x: Tensor, count: int) -> Tensor:
        shape: Any = (*batch, count, *x.shape[-2:])
        return x if x.shape == shape else x.expand(shape)

    return expanded(q, heads), expanded(k, kv_heads), expanded(v, kv_heads)


def _with_every_axis(attn_mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    if attn_mask.dtype != torch.bool and not attn_mask.is_floating_point():
        raise TypeError(f"attn_mask is {attn_mask.dtype}; it must be bool (True attends), or a float to add.")
    scores, missing = (*q.shape[:-1], k.shape[-2]), q.dim() - attn_mask.dim()
    if missing < 0 or any(n != 1 and n != full for n, full in zip(attn_mask.shape, scores[missing:])):  # noqa: B905
        raise ValueError(f"attn_mask is {list(attn_mask.shape)}; it must broadcast to {list(scores)}.")
    return attn_mask[(None,) * missing] if missing else attn_mask


def _alignment(bias: Any, is_causal: bool, seq_q: int, seq_kv: int) -> str:
    """The diagonal of a `torch.nn.attention.bias.CausalBias`."""
    if is_causal:
        raise ValueError("is_causal is True and attn_mask is a CausalBias; pass only one of them.")
    # As in torch, a square bias is is_causal at any size.
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return "top_left"
    if (bias.seq_len_q, bias.seq_len_kv) != (seq_q, seq_kv):
        raise ValueError(
            f"attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, but the call has {seq_q} "
            f"and {seq_kv}; make it for those."
        )
    return "bottom_right"


def _attend_jagged(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any,
    dropout: float,
    causal: Any,
    scale: Any,
    enable_gqa: bool,
) -> Tensor:
    """Nested tensors of [batch, heads, ragged seq, dim] are packed sequences."""
    if attn_mask is not None:
        raise NotImplementedError("attn_mask is given, but nested tensors take none; pad them instead.")
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.layout != torch.jagged or x.dim() != 4 or x._ragged_idx != 2 or x.lengths() is not None:
            raise NotImplementedError(
                f"{name} must be a jagged tensor of [batch, heads, ragged seq, dim] with no holes, since "
                "query is nested."
            )
    if key.shape[2] != value.shape[2]:
        raise ValueError("key and value have different offsets; make both from the same tensor of offsets.")
    q, k, v = _broadcast(query.values(), key.values(), value.values(), enable_gqa)
    bounds = {"cu_seqlens_q": query.offsets(), "cu_seqlens_kv": key.offsets()}
    out = attention(q, k, v, layout="bhsd", scale=scale, causal=causal, dropout=dropout, **bounds)
    lengths = {"min_seqlen": query._maybe_min_seqlen, "max_seqlen": query._maybe_max_seqlen}
    return torch.nested.nested_tensor_from_jagged(out.transpose(0, 1), query.offsets(), **lengths).transpose(
        1, 2
    )


def patch_sdpa() -> contextlib.ExitStack:
    """Sends `torch.nn.functional.scaled_dot_product_attention` to foveal, at once and in every thread.

    It also turns off the fast path of `nn.MultiheadAttention` and the `nn.Transformer` layers, which would
    go around that function. Use the result in a `with` statement, or call its `close()`, to undo both.
    """
    from torch.nn.attention.bias import CausalBias  # it imports torch's compiler

    functional, own = torch.nn.functional, torch._C._nn.scaled_dot_product_attention
    dispatch = vars(CausalBias)["__torch_function__"]

    def dispatch_both(cls: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # CausalBias knows torch's function by the name that is now ours. Code that imported it earlier
        # would have the bias's unwritten memory taken for a mask.
        if function is own:
            return scaled_dot_product_attention(*args, **(kwargs or {}))
        return dispatch.__func__(cls, function, types, args, kwargs)

    undo = contextlib.ExitStack()
    if functional.scaled_dot_product_attention is not scaled_dot_product_attention:
        for owner, name, replacement in (
            (functional, "scaled_dot_product_attention", scaled_dot_product_attention),
            (CausalBias, "__torch_function__", classmethod(dispatch_both)),
        ):
            undo.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, replacement)
    undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)
    return undo
