"""Merged axes whose factors are taken in another order than they were put in."""

from collections.abc import Iterator, Sequence
from itertools import permutations
from math import prod
from typing import NamedTuple

from ...._core.arguments import Sizes
from ...axes.factors import Axis, AxisFactor, Origin, sizes_of
from ...axes.inference import Alignment, Side
from ...reading.dataflow import history
from ...reading.graph import Graph, Node
from ...reading.reshapes import cuts, matching_runs
from .classes import AxisClasses, Role

MOST_FACTORS = 5  # All their orders are tried.


class Split(NamedTuple):
    """`node` splits an axis into `sizes`, which fit its factors only in another order."""

    node: Node
    side: Side
    sizes: Sizes


def reordered_splits(graph: Graph, classes: AxisClasses) -> Iterator[Split]:
    for split in _splits(graph):
        sizes, wanted = sizes_of(split.side.axis), set(cuts(split.sizes))
        if 1 < len(sizes) <= MOST_FACTORS and not wanted <= set(cuts(sizes)):
            fits = any(wanted <= set(cuts(order)) for order in permutations(sizes))
            if fits and has_fixed_order(split.side, classes):
                yield split


def _splits(graph: Graph) -> Iterator[Split]:
    for node in graph.forward:
        if node.name == "reshape" and not node.run and not node.params["dimensions"]:
            operand, target = node.inputs[0], node.output.shape
            for before, after in matching_runs(operand.shape, target) if 0 not in target else ():
                if len(before) == 1:
                    yield Split(node, Side(operand, before[0]), tuple(target[i] for i in after))
    for run in graph.runs:
        factors, array = run.provenance.input_factors, run.operand
        if array and len(array.shape) == len(factors) and run.provenance.verb != "einsum":
            for position, axis in enumerate(factors):
                yield Split(run.nodes[0], Side(array, position), tuple(x.size for x in axis))


def reordered_pairs(graph: Graph, classes: AxisClasses) -> Iterator[Alignment]:
    """Axes in different orders that meet, or that one index or one loop reads side by side."""
    yield from classes.reorderings
    first_read: dict[object, Side] = {}
    for node in graph.forward:
        if node.name in ("gather", "loop_item") and not node.run:
            reader, positions = _reader(node)
            if len(positions) == 1 and len(node.inputs[0].axes[positions[0]]) > 1:
                side = Side(node.inputs[0], positions[0])
                earlier = first_read.setdefault(reader, side)
                if classes.is_reordered(earlier.axis, side.axis):
                    yield Alignment(node, earlier, side)


def _reader(node: Node) -> tuple[object, Sequence[int]]:
    """The indices or the loop that `node` reads its operand by, and the axes that it reads."""
    if node.name == "loop_item":
        return id(node.params), (0,)
    steps = history(node.inputs[1], lambda maker: maker.site == node.site)
    indices = next((x for x in steps if not x.maker or x.maker.site != node.site), node)
    return indices, node.params["dimension_numbers"].start_index_map


def has_fixed_order(side: Side, classes: AxisClasses) -> bool:
    """Whether the factors are separate axes, and not steps along one that any window may cut.

    They are steps if they were split off one axis of this size, or if all but the first are
    features, as after a pixel shuffle. Features that were concatenated are one axis too.
    """
    first, *finer = axis = side.axis
    if copies_in(axis):
        return True
    size = prod(sizes_of(axis))
    if _is_end_of(first, size, is_major=True) or _is_end_of(axis[-1], size, is_major=False):
        return False
    if first.whole and all(x.whole is first.whole for x in finer):
        return False
    if first.origin == Origin.JOINED and side.position == len(side.value.shape) - 1 > 0:
        return False
    is_upsampled = all(x.whole and Role.FEATURE in classes.role(x) for x in finer)
    return not (is_upsampled and side.position > 0 and classes.role(first) == Role.ITEM)


def _is_end_of(factor: AxisFactor, size: int, *, is_major: bool) -> bool:
    """Whether it is the slowest part of an axis of `size`, or else the fastest."""
    while factor.whole and factor.is_major == is_major:
        factor = factor.whole
        if factor.size == size:
            return True
    return False


def merger_of(side: Side) -> Node | None:
    """The node that put the factors of an axis together."""
    value, factors = side.value, set(side.axis)
    while value.maker:
        holders = (x for x in value.maker.inputs for axis in x.axes if factors <= set(axis))
        if (earlier := next(holders, None)) is None:
            return value.maker
        value = earlier
    return None


def copies_in(axis: Axis) -> AxisFactor | None:
    """The factor that counts copies, even if they have met other data since."""
    found = (x if x.is_copy else x.like for x in axis)
    return next((x for x in found if x and x.is_copy), None)


def spelled(axis: Axis) -> str:
    """Such as "(4 copies, t=6)"."""
    words = (
        f"{x.size} copies" if copies_in((x,)) else f"{x.label}={x.size}".lstrip("=") for x in axis
    )
    return f"({', '.join(words)})"
