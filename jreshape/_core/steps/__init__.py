"""The kinds of step that a plan is made of. Each file has a step and its transpose."""

from typing import TypeAlias

from ..operations import Broadcast, Reduce, Reshape, Transpose
from .base import Axes, Reducing, Resizable, Step, Steps, transposed
from .padding import Cropping, Padding
from .placement import Placement, with_out_sharding
from .pooling import Pooling
from .regrouping import Reduction, Regrouping
from .windows import Overlapping, Window, Windows

# Whatever runs or exports a program matches on this exhaustively.
Operation: TypeAlias = (Reshape | Broadcast | Transpose | Reduce) | (
    Padding | Cropping | Windows | Overlapping | Pooling | Placement
)

__all__ = [
    "Axes",
    "Cropping",
    "Operation",
    "Overlapping",
    "Padding",
    "Placement",
    "Pooling",
    "Reducing",
    "Reduction",
    "Regrouping",
    "Resizable",
    "Step",
    "Steps",
    "Window",
    "Windows",
    "transposed",
    "with_out_sharding",
]
