"""The attention of xFormers, on foveal."""

from . import ops

__version__ = "0.0.35"  # whose signatures these are

__all__ = ["ops"]
