"""`attn_implementation="foveal"` for Hugging Face's Transformers. Nothing here imports that library early."""

from types import ModuleType
from typing import Any

from ._attend import attend
from ._hook import after_import
from ._mask import make_mask


def _add(module: ModuleType, interface: str, function: Any) -> None:
    # An old release that lacks the interface must still import.
    if hasattr(module, interface):
        getattr(module, interface).register("foveal", function)


def register() -> None:
    after_import("transformers.modeling_utils", lambda module: _add(module, "AttentionInterface", attend))
    after_import(
        "transformers.masking_utils", lambda module: _add(module, "AttentionMaskInterface", make_mask)
    )
