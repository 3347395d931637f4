"""Merged axes whose factors are read in another order than the one they were merged in."""

from collections.abc import Iterator, Sequence
from itertools import permutations
from math import prod
from typing import NamedTuple

from ...._core.arguments import Sizes
from ...axes.factors import Axis, AxisFactor, Origin, sizes_of
from ...axes.inference import Alignment, ArrayAxis
from ...reading.dataflow import history
from ...reading.graph import Graph, Node
from ...reading.reshapes import boundaries, matching_groups
from .classes import AxisClasses, Role

MOST_FACTORS = 5  # Every permutation of the factors is tried, so their number is limited.


class Split(NamedTuple):
    """`node` splits `array_axis` into `sizes`."""

    node: Node
    array_axis: ArrayAxis
    sizes: Sizes


def reordered_splits(graph: Graph, classes: AxisClasses) -> Iterator[Split]:
    """The splits whose sizes fit the factors of the axis only in another order."""
    for split in _splits(graph):
        sizes, wanted = sizes_of(split.array_axis.factors), set(boundaries(split.sizes))
        if 1 < len(sizes) <= MOST_FACTORS and not wanted <= set(boundaries(sizes)):
            fits = any(wanted <= set(boundaries(order)) for order in permutations(sizes))
            if fits and has_fixed_order(split.array_axis, classes):
                yield split


def _splits(graph: Graph) -> Iterator[Split]:
    for node in graph.forward:
        if node.name == "reshape" and not node.plan_call and not node.params["dimensions"]:
            operand, target = node.inputs[0], node.output.shape
            for before, after in matching_groups(operand.shape, target) if 0 not in target else ():
                if len(before) == 1:
                    yield Split(
                        node, ArrayAxis(operand, before[0]), tuple(target[i] for i in after)
                    )
    for plan_call in graph.plan_calls:
        factors, array = plan_call.provenance.input_factors, plan_call.operand
        if array and len(array.shape) == len(factors) and plan_call.provenance.verb != "einsum":
            for position, axis in enumerate(factors):
                yield Split(
                    plan_call.nodes[0], ArrayAxis(array, position), tuple(x.size for x in axis)
                )


def reordered_pairs(graph: Graph, classes: AxisClasses) -> Iterator[Alignment]:
    """Pairs of axes with their factors in different orders, which are read index by index.

    Either the two meet, or the same indices or the same scan read both.
    """
    yield from classes.reorderings
    first_read: dict[object, ArrayAxis] = {}
    for node in graph.forward:
        if node.name in ("gather", "loop_item") and not node.plan_call:
            reader, positions = _reader(node)
            if len(positions) == 1 and len(node.inputs[0].axes[positions[0]]) > 1:
                array_axis = ArrayAxis(node.inputs[0], positions[0])
                earlier = first_read.setdefault(reader, array_axis)
                if classes.is_reordered(earlier.factors, array_axis.factors):
                    yield Alignment(node, earlier, array_axis)


def _reader(node: Node) -> tuple[object, Sequence[int]]:
    """The indices or the scan with which `node` reads its operand, and the axes that it reads."""
    if node.name == "loop_item":
        return id(node.params), (0,)
    steps = history(node.inputs[1], lambda producer: producer.site == node.site)
    indices = next((x for x in steps if not x.producer or x.producer.site != node.site), node)
    return indices, node.params["dimension_numbers"].start_index_map


def has_fixed_order(array_axis: ArrayAxis, classes: AxisClasses) -> bool:
    """Whether the factors are separate axes, so that only one way to split them is right.

    If they are parts of one long axis, any split of it is valid. That is so if they were split from
    one axis of this size, if all but the first are features, as after a pixel shuffle, or if they
    are concatenated features.
    """
    first, *finer = axis = array_axis.factors
    if copies_in(axis):
        return True
    size = prod(sizes_of(axis))
    if _is_outer_part(first, size, is_major=True) or _is_outer_part(axis[-1], size, is_major=False):
        return False
    if first.split_from and all(x.split_from is first.split_from for x in finer):
        return False
    if first.origin == Origin.JOINED and array_axis.position == len(array_axis.value.shape) - 1 > 0:
        return False
    is_upsampled = all(x.split_from and Role.FEATURE in classes.role(x) for x in finer)
    return not (is_upsampled and array_axis.position > 0 and classes.role(first) == Role.ITEM)


def _is_outer_part(factor: AxisFactor, size: int, *, is_major: bool) -> bool:
    """Whether `factor` is the first part of an axis of `size`, or the last if not `is_major`."""
    while factor.split_from and factor.is_major == is_major:
        factor = factor.split_from
        if factor.size == size:
            return True
    return False


def merging_node(array_axis: ArrayAxis) -> Node | None:
    """The node that merged the factors of an axis."""
    value, factors = array_axis.value, set(array_axis.factors)
    while value.producer:
        holders = (x for x in value.producer.inputs for axis in x.axes if factors <= set(axis))
        if (earlier := next(holders, None)) is None:
            return value.producer
        value = earlier
    return None


def copies_in(axis: Axis) -> AxisFactor | None:
    """The factor that a tile or a repeat made, even if it has been combined with data since."""
    found = (x if x.is_copy else x.derived_from for x in axis)
    return next((x for x in found if x and x.is_copy), None)


def spelled(axis: Axis) -> str:
    """The factors of an axis as text, such as "(4 copies, t=6)"."""
    words = (
        f"{x.size} copies" if copies_in((x,)) else f"{x.label}={x.size}".lstrip("=") for x in axis
    )
    return f"({', '.join(words)})"
