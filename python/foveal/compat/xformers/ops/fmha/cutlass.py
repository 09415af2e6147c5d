"""`xformers.ops.fmha.cutlass`: names for `op=`."""

from .common import AttentionBwOpBase, AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "cutlassF"


class BwOp(AttentionBwOpBase):
    NAME = "cutlassB"
