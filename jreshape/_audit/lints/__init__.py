"""The lints. Each is a file whose `check` reads the `Facts` of a program and yields problems."""

from collections.abc import Callable, Iterator

from ..problems import Problem
from . import (
    axis_collision,
    einsum_letter,
    mask_axis,
    merge_order,
    missing_axis,
    missing_keepdims,
    outer_broadcast,
    outer_gather,
    reshape_for_transpose,
    softmax_axis,
    split_order,
    tile_for_repeat,
)
from .facts import Facts

LINTS: dict[str, Callable[[Facts], Iterator[Problem]]] = {
    "outer-broadcast": outer_broadcast.check,
    "outer-gather": outer_gather.check,
    "missing-keepdims": missing_keepdims.check,
    "einsum-letter": einsum_letter.check,
    "mask-axis": mask_axis.check,
    "softmax-axis": softmax_axis.check,
    "split-order": split_order.check,
    "merge-order": merge_order.check,
    "tile-for-repeat": tile_for_repeat.check,
    "reshape-for-transpose": reshape_for_transpose.check,
    "missing-axis": missing_axis.check,
    "axis-collision": axis_collision.check,
}
