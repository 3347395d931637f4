"""The layers as dataclasses of their verbs' arguments. `nnx` and `linen` mix in a `Module`."""

from .base import Layer
from .others import BatchApply, ReshapeDynamic
from .patterns import Apply, CheckShape, Einsum
from .reshapes import BroadcastTo, Flatten, Reshape
from .verbs import DepthToSpace, Rearrange, Reduce, Repeat, SpaceToDepth, Windows

__all__ = [
    "Apply",
    "BatchApply",
    "BroadcastTo",
    "CheckShape",
    "DepthToSpace",
    "Einsum",
    "Flatten",
    "Layer",
    "Rearrange",
    "Reduce",
    "Repeat",
    "Reshape",
    "ReshapeDynamic",
    "SpaceToDepth",
    "Windows",
]
