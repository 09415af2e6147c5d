"""foveal.compat.install."""

import importlib
import importlib.util
import pkgutil
import sys
import warnings
from types import ModuleType

_PACKAGES = ("flash_attn", "flash_attn_interface", "xformers", "minimal_attn")
_FLEX = "flex_attention"
_PREFIX = f"{__package__}."

fa3_gives_lse = False


def _is_really_installed(name: str) -> bool:
    if (module := sys.modules.get(name)) is not None:
        return not getattr(module, "__name__", "").startswith(_PREFIX)
    return importlib.util.find_spec(name) is not None


def _stand_in(name: str) -> None:
    """Registers the drop-in's modules under the peer's names."""
    top = importlib.import_module(_PREFIX + name)
    modules: list[ModuleType] = [top]
    for found in pkgutil.walk_packages(getattr(top, "__path__", []), f"{top.__name__}."):
        modules.append(importlib.import_module(found.name))
    for loaded in [loaded for loaded in sys.modules if loaded.startswith(f"{name}.")]:
        del sys.modules[loaded]
    sys.modules.update({module.__name__.removeprefix(_PREFIX): module for module in modules})


def _patch_flex_attention() -> None:
    from torch.nn.attention import flex_attention as theirs

    from . import flex_attention as ours

    for name in ("flex_attention", "create_block_mask"):
        setattr(theirs, name, getattr(ours, name))


def install(*names: str, fa3_returns_lse: bool | None = None) -> tuple[str, ...]:
    """Makes the peers' own import lines give the drop-ins. Call it before those lines run.

    Args:
        *names: Any of "flash_attn", "flash_attn_interface", "xformers", "minimal_attn" and "flex_attention".
            One that is named is replaced even if it is installed. By default, only those that are absent
            are provided, and a warning names the rest; torch's FlexAttention stays as it is.
        fa3_returns_lse: If True, version 3's `flash_attn_func` and `flash_attn_varlen_func` return
            (out, lse), as they did at first. None leaves the setting as it is, which is False at first.

    Returns:
        The names that now lead to foveal.
    """
    global fa3_gives_lse
    for name in names:
        if name not in (*_PACKAGES, _FLEX):
            raise ValueError(f"install has no drop-in named {name!r}; it has {(*_PACKAGES, _FLEX)}.")
    if not (fa3_returns_lse is None or isinstance(fa3_returns_lse, bool)):
        raise TypeError(f"fa3_returns_lse is {fa3_returns_lse!r}; it must be True or False.")
    if not names:
        names = tuple(name for name in _PACKAGES if not _is_really_installed(name))
        for name in (name for name in _PACKAGES if name not in names):
            warnings.warn(
                f'{name} is installed, so its imports still give it. foveal.compat.install("{name}") '
                "replaces it.",
                stacklevel=2,
            )
    for name in names:
        _patch_flex_attention() if name == _FLEX else _stand_in(name)
    if fa3_returns_lse is not None:
        fa3_gives_lse = fa3_returns_lse
    return names
