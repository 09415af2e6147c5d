"""`flash_attn.bert_padding`: from a padded batch to packed sequences, and back."""

import torch
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows `indices` of `input`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The rows `indices` of `input`, and all of it."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows: `values` at `indices`, and zeros elsewhere."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def _packed(hidden_states: Tensor, taken: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if taken.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"The mask is {list(taken.shape)} but hidden_states is {list(hidden_states.shape)}; "
            "both must start with [batch, seq]."
        )
    (indices,) = taken.flatten().nonzero(as_tuple=True)
    lengths = torch.nn.functional.pad(lengths, (1, 0))
    rows = index_first_axis(hidden_states.flatten(0, 1), indices)
    return rows, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max())


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the rows of [batch, seq, ...] that either mask marks.

    Returns:
        The rows, their flat indices, the boundaries, the longest length, and each sequence's count of rows
        in `attention_mask` alone.
    """
    used = attention_mask != 0
    taken = used if unused_mask is None else used | (unused_mask != 0)
    return *_packed(hidden_states, taken, taken.sum(-1)), used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """As `unpad_input`, where each row of the mask lists the lengths of that row's sequences, then zeros."""
    lengths = attention_mask_in_length
    taken = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _packed(hidden_states, taken, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))
