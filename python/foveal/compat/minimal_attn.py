"""The `minimal_attn` extension of flash-attention-minimal, on foveal."""

from torch import Tensor

from . import _calls

__all__ = ["forward"]


def forward(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Unmasked attention on [batch, heads, seq, dim]."""
    _calls.check_axes("q", q, "batch, heads, seq, dim")
    return _calls.attend((q, k, v), {"layout": "bhsd"}, False)[0]
