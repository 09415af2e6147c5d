"""The attention function: what each layer of a model calls."""

from typing import Any

import torch
from torch import Tensor

from .._attention import attention
from .._call import autocast
from ._mask import ADVICE, Structure


def _refuse_what_cannot_be_honoured(given: dict[str, Any]) -> None:
    if given.get("output_attentions"):
        raise ValueError(
            "output_attentions=True asks for the weights, which foveal never stores. "
            'Load the model with attn_implementation="eager" to see them.'
        )
    for name in ("indices", "block_indices"):
        if given.get(name) is not None:
            raise ValueError(f"This model picks its keys by `{name}`, which foveal does not take. {ADVICE}")


def _with_four_axes(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() >= 4 else tensor[(None,) * (4 - tensor.dim())]


def _mask_options(mask: Any, query: Tensor, key: Tensor, is_causal: bool) -> dict[str, Any]:
    if isinstance(mask, Structure):
        # Padding alone suits any number of queries, and some models count on that.
        is_sized = "causal" in mask.options or "kv_lens" in mask.options or mask.make_dense is not None
        if is_sized and (mask.shape[2] != query.shape[2] or mask.shape[3] != key.shape[2]):
            raise ValueError(
                f"The model made a mask for {mask.shape[2]} queries and {mask.shape[3]} keys, but this layer "
                f"has {query.shape[2]} and {key.shape[2]}. Does attention_mask match the inputs and the "
                "cache?"
            )
        return mask.options
    if mask is None:  # Transformers' rule for SDPA
        return {"causal": "top_left"} if is_causal and query.shape[2] > 1 else {}
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask is a {type(mask).__name__}; it must be a tensor.")
    return {"mask" if mask.dtype == torch.bool else "bias": _with_four_axes(mask)}


def _attend_packed(q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
    """With the boundaries that DataCollatorWithFlattening gives, which run on from row to row."""
    if isinstance(mask, Structure) and mask.documents is not None:
        del options["mask"]
    if "mask" in options or "bias" in options or "kv_lens" in options or options.get("return_lse"):
        raise ValueError(
            "cu_seq_lens_q cannot go with an attention_mask, a position bias or this model's own mask. Leave "
            "it out, and mark the documents by position_ids that restart, with use_cache=False."
        )
    packed = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)]
    return attention(*packed, **options).unflatten(0, (q.shape[0], q.shape[2]))


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, seq, dim], and returns [batch, seq, heads, dim] and no weights.

    `s_aux` is a sink for each head, and `sinks` one for each query. A sliding window comes with the mask.
    """
    _refuse_what_cannot_be_honoured(others)
    if is_causal is None and attention_mask is None:
        is_causal = getattr(module, "is_causal", False)
    options: dict[str, Any] = {
        "scale": scaling,
        "dropout": float(dropout),
        "softcap": softcap,
        "sinks": s_aux,
    }
    options.update(_mask_options(attention_mask, query, key, bool(is_causal)))
    if position_bias is not None:
        bias = _with_four_axes(autocast(position_bias))
        options["bias"] = (bias, options["bias"]) if "bias" in options else bias
    if sinks is not None:
        options["return_lse"] = True
    if query.shape[0] != key.shape[0]:  # such as learned queries, shared by the batch
        batch = max(query.shape[0], key.shape[0])
        query, key, value = [x.expand(batch, -1, -1, -1) for x in (query, key, value)]

    if cu_seq_lens_q is not None:
        options.update({"cu_seqlens_q": cu_seq_lens_q, "cu_seqlens_kv": cu_seq_lens_k})
        return _attend_packed(query, key, value, attention_mask, options).contiguous(), None
    out = attention(query, key, value, layout="bhsd", **options)
    if sinks is not None:
        out, lse = out
        out = (out * torch.sigmoid(lse[..., None] - sinks)).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None
