"""The mask function: what a model calls once in a forward pass, and hands to each of its layers."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from .. import masks
from .._mask import Mask
from .._trace import trace_mask
from ._pattern import Pattern, pattern_of

ADVICE = (
    'Load it with attn_implementation="sdpa" and call foveal.patch_sdpa(), or with "eager" if it has no '
    "SDPA path. docs/transformers.md has more."
)
_NOT_A_TENSOR = (
    'This model computes with its attention mask itself, and attn_implementation="foveal" makes no tensor '
    f"of it. {ADVICE}"
)


class Structure:
    """Stands where Transformers expects a [batch, 1, seq_q, seq_kv] tensor, and holds options of `attention`.

    A model that does arithmetic on it gets an error: some expect a bool tensor and some a float one, and the
    wrong guess would be silently wrong.
    """

    ndim = 4

    def __init__(
        self,
        shape: tuple[int, int, int, int],
        device: torch.device,
        options: dict[str, Any],
        documents: torch.Tensor | None = None,
        make_dense: Callable[[], torch.Tensor] | None = None,
    ) -> None:
        self.shape = shape
        self.device = device
        self.options = options
        self.documents = documents  # if set, options["mask"] says this and no more
        self.make_dense = make_dense  # set if options["mask"] is a function whose tensors cannot be moved

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> "Structure":
        return self

    def to(self, *args: Any, **kwargs: Any) -> "Structure":
        """For a model that is spread over devices."""
        device = torch.empty(0, device=self.device).to(*args, **kwargs).device
        if device == self.device:
            return self
        if self.make_dense is not None:
            return Structure(self.shape, device, {"mask": self.make_dense().to(device)})
        documents = None if self.documents is None else self.documents.to(device)
        options = {}
        for name, value in self.options.items():
            if isinstance(value, Mask):
                value = value.source if documents is None else masks.documents(documents)
            options[name] = value.to(device) if isinstance(value, torch.Tensor) else value
        return Structure(self.shape, device, options, documents)

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(_NOT_A_TENSOR)

    __getitem__ = __setitem__ = __invert__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse
    __and__ = __rand__ = __or__ = __ror__ = __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"The mask has no `{name}`. {_NOT_A_TENSOR}")

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(_NOT_A_TENSOR)


def _visible_keys(attention_mask: torch.Tensor, seq_kv: int, kv_offset: int) -> torch.Tensor:
    """The columns of a [batch, positions] mask that face the keys. A static cache has keys beyond them."""
    if attention_mask.dim() != 2:
        raise ValueError(
            f"attention_mask is {list(attention_mask.shape)}; it must be [batch, seq_kv] or "
            "[batch, 1, seq_q, seq_kv]."
        )
    missing = kv_offset + seq_kv - attention_mask.shape[1]
    if missing > 0:
        attention_mask = torch.nn.functional.pad(attention_mask, (0, missing))
    return attention_mask[:, kv_offset : kv_offset + seq_kv]


def _band_options(
    pattern: Pattern, shape: tuple[int, int, int, int], shift: Any, device: torch.device
) -> dict[str, Any] | None:
    """The options for a band along j = i + shift, or None if there are none. `shift` may be a tensor."""
    batch, _, seq_q, seq_kv = shape
    if not pattern.causal and pattern.left is None:
        return {}
    window = {} if pattern.left is None else {"window": (pattern.left, pattern.right)}
    if not isinstance(shift, torch.Tensor):
        if shift == seq_kv - seq_q:
            return {"causal": pattern.causal, **window}
        if pattern.causal and seq_q > 1 and shift == 0:
            return {"causal": "top_left", **window}
    if not pattern.causal or seq_q > 1:
        return None
    # One query on a static cache. Its place is data, so that one compiled graph serves every step.
    ends = torch.ones(batch, dtype=torch.int64, device=device) + shift
    starts = {} if pattern.left is None else {"kv_starts": (ends - (pattern.left + 1)).clamp(0, seq_kv)}
    return {"kv_lens": ends.clamp(0, seq_kv), **starts}


def make_mask(
    *,
    batch_size: int,
    kv_length: int,
    mask_function: Callable[..., Any],
    q_length: int | None = None,
    q_offset: Any = 0,
    kv_offset: int = 0,
    attention_mask: Any = None,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Structure | None:
    """None only where eager attention has no mask either. It never waits for the GPU."""
    if isinstance(attention_mask, Structure):  # `generate` makes a static cache's mask ahead of the model
        return attention_mask
    if q_length is None:
        raise RuntimeError('attn_implementation="foveal" needs a newer Transformers: install 5.17 or later.')
    shape, device = (batch_size, 1, q_length, kv_length), torch.device(device)
    keys = None if attention_mask is None else _visible_keys(attention_mask, kv_length, kv_offset)
    first_query = q_offset + 0  # a copy: a static cache counts in place while the layers run

    def make_dense() -> torch.Tensor:
        from transformers.masking_utils import sdpa_mask

        given = (batch_size, q_length, kv_length, first_query, kv_offset, mask_function, attention_mask)
        return sdpa_mask(*given, allow_is_causal_skip=False, use_vmap=use_vmap, device=device)

    try:
        traced = trace_mask(mask_function, device)
    except TypeError:  # the function uses an operation that kernels lack
        return Structure(shape, device, {"mask": Mask(make_dense())})

    # `use_vmap` marks a function that Transformers did not write itself.
    pattern = None if use_vmap else pattern_of(traced)
    options = None if pattern is None else _band_options(pattern, shape, first_query - kv_offset, device)
    if pattern is not None and options is not None:
        if pattern.documents is None:
            if keys is not None:
                options["mask"] = Mask(keys[:, None, None, :])
            return None if not options and allow_is_bidirectional_skip else Structure(shape, device, options)
        if keys is None and tuple(pattern.documents.shape) == (batch_size, kv_length):
            options["mask"] = Mask(masks.documents(pattern.documents))
            return Structure(shape, device, options, pattern.documents)

    def is_visible(b: Any, h: Any, i: Any, j: Any) -> Any:
        visible = mask_function(b, h, i + first_query, j + kv_offset)
        return visible if keys is None else visible & keys[b if keys.shape[0] > 1 else 0, j]

    return Structure(shape, device, {"mask": Mask(is_visible)}, make_dense=make_dense)
