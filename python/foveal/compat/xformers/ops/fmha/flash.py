"""`xformers.ops.fmha.flash`: names for `op=`."""

from .common import AttentionBwOpBase, AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "flashF"


class BwOp(AttentionBwOpBase):
    NAME = "flashB"
