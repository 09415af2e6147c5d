"""`xformers.ops.fmha.flash3`: names for `op=`."""

from .common import AttentionBwOpBase, AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "flash3F"


class BwOp(AttentionBwOpBase):
    NAME = "flash3B"
