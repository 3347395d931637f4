"""Rules for the primitives whose signature does not say enough about their results' axes."""

from collections.abc import Callable
from dataclasses import replace

from ..reading.dataflow import history, is_one_to_one, made_by
from ..reading.graph import Input, Node
from ..reading.reshapes import matching_groups
from ..reading.signatures import REDUCTIONS, WRITES
from .factors import (
    Axis,
    AxisFactor,
    Origin,
    is_iota,
    is_uniform,
    regrouped,
    sizes_of,
    varying_rank,
)

SLICES_AND_PADS = ("slice", "dynamic_slice", "split", "pad")


def new_axis(size: int, node: Node) -> Axis:
    return (AxisFactor(size, Origin.SHAPED, node),)


def alike(axis: Axis) -> Axis:
    """A new axis that is derived from `axis`: it indexes the same items, but is not equal to it."""
    return tuple(replace(factor, derived_from=factor.prototype, parts={}) for factor in axis)


def _broadcast(node: Node) -> None:
    (operand, *_), result = node.inputs, node.output
    kept = node.params["broadcast_dimensions"]
    producer = operand.producer
    is_keepdims = (
        producer is not None and producer.name in REDUCTIONS and producer.site == node.site
    )
    # Rank promotion adds axes only in front, which under vmap is just behind the mapped axes.
    front = kept[min(node.scope.vmaps, len(kept) - 1)] if kept and not is_keepdims else 0
    axes = list(result.axes)
    for position, size in enumerate(result.shape):
        if position not in kept:
            origin = Origin.PROMOTED if position < front else Origin.INDEXED
            origin = Origin.SHAPED if is_keepdims or not kept else origin
            axes[position] = (AxisFactor(size, origin, node, is_copy=size != 1),)
        elif operand.shape[kept.index(position)] != size:
            (unit,) = operand.axes[kept.index(position)]
            axes[position] = (AxisFactor(size, unit.origin, node, is_copy=True, derived_from=unit),)
    result.axes = tuple(axes)


def _reshape(node: Node) -> None:
    (operand, *_), result = node.inputs, node.output
    if 0 in operand.shape:
        return
    order = node.params["dimensions"] or range(len(operand.shape))
    source = [operand.axes[axis] for axis in order]
    origin = Origin.INDEXED if node.states_order else Origin.SHAPED
    axes: list[Axis] = [(AxisFactor(size, origin, node),) for size in result.shape]
    if operand.shape[-1:] == result.shape[-1:] == (1,):
        axes[-1] = operand.axes[-1]
    for before, after in matching_groups(
        tuple(operand.shape[axis] for axis in order), result.shape
    ):
        factors = [factor for position in before for factor in source[position]]
        grouped = regrouped(factors, tuple(result.shape[position] for position in after), node)
        for position, axis in zip(after, grouped, strict=True):
            axes[position] = axis
    result.axes = tuple(axes)


def _with_major(factor: AxisFactor, axis: Axis) -> Axis:
    return (factor,) if axis[0].size == 1 else (factor, *axis)


def _tile(node: Node) -> None:
    node.output.axes = tuple(
        axis
        if count == 1
        else _with_major(AxisFactor(count, Origin.INDEXED, node, is_copy=True), axis)
        for axis, count in zip(node.inputs[0].axes, node.params["reps"], strict=True)
    )


def _concatenate(node: Node) -> None:
    """Equal pieces give an axis of two factors, (piece, index). Slices of an axis restore it."""
    position, first = node.params["dimension"], node.inputs[0]
    axis, count = first.axes[position], len(node.inputs)
    size = node.output.shape[position]
    originals = [x.axes[position][0].derived_from for x in node.inputs]
    is_even = all(x.shape == first.shape for x in node.inputs) and size != 0
    if count > 1 and is_even:
        is_copy = all(x is first for x in node.inputs)
        axis = _with_major(AxisFactor(count, Origin.JOINED, node, is_copy=is_copy), axis)
    elif original := next((x for x in originals if x and x.size == size), None):
        axis = (original,)
    elif count > 1:
        return
    node.output.axes = (*node.output.axes[:position], axis, *node.output.axes[position + 1 :])


def _resized(node: Node) -> None:
    """A sliced or padded axis is a new axis that is derived from the old one."""
    for result in node.outputs:
        for before, after in zip(node.inputs[0].axes, result.axes, strict=True):
            if after[0].producer is node and len(before) == 1 and after[0].size != 1:
                after[0].derived_from = before[0].prototype


def _contraction(node: Node) -> None:
    """Treat a layer's outputs as data, even if its weights are all ones or it has one output."""
    filled = {axis for x in node.inputs if x.is_constant for axis in x.axes if axis[0].is_copy}
    if filled and not node.output.is_constant:
        node.output.axes = tuple(
            new_axis(size, node) if axis in filled else axis
            for axis, size in zip(node.output.axes, node.output.shape, strict=True)
        )
    if 1 in node.output.shape:
        node.output.axes = tuple(
            (AxisFactor(1, Origin.GIVEN, node),)
            if x.size == 1 and x.origin == Origin.SHAPED
            else axis
            for axis in node.output.axes
            for x in axis[:1]
        )


def _iota(node: Node) -> None:
    for position, (factor,) in enumerate(node.output.axes):
        factor.origin = Origin.INDEXED
        factor.is_copy = position != node.params["dimension"] and factor.size != 1


def _on_diagonal(node: Node) -> None:
    """In `jnp.eye(n) * v`, both the rows and the columns are the axis of `v`."""
    for mask in (x for x in node.inputs if x.is_constant and varying_rank(x) == 2):
        if any(made_by(x, "eq") for x in history(mask, is_one_to_one)):
            axes = node.output.axes
            positions = [i for i, axis in enumerate(mask.axes) if not is_uniform(axis)]
            if len(own := [axes[i] for i in positions if not is_iota(axes[i])]) == 1:
                node.output.axes = tuple(
                    alike(own[0]) if i in positions and sizes_of(axis) == sizes_of(own[0]) else axis
                    for i, axis in enumerate(axes)
                )


def _barrier(node: Node) -> None:
    """Treat a constant as a parameter once it has passed through an optimization barrier.

    The audit makes its placeholders for Linen's variables in this way.
    """
    for operand, result in zip(node.inputs, node.outputs, strict=True):
        if operand.is_constant:
            result.is_constant, result.leaf = False, Input(is_parameter=True)
            result.axes = tuple((AxisFactor(size),) for size in result.shape)


def _loop_stack(node: Node) -> None:
    """The outputs of a scan are stacked along the axis that it scans over."""
    node.output.axes = (node.params.axis or node.output.axes[0], *node.output.axes[1:])


def _loop_item(node: Node) -> None:
    if node.params.axis is None and not is_uniform(node.inputs[0].axes[0]):
        node.params.axis = node.inputs[0].axes[0]


def _loop_carry(node: Node) -> None:
    """A carry changes in each iteration, so its axes are only derived from the initial ones."""
    _overwritten(node)
    node.output.axes = tuple(alike(axis) for axis in node.output.axes)


def _overwritten(node: Node) -> None:
    """An array of zeros is no longer uniform once it is written to, or carried by a loop."""
    node.output.axes = tuple(
        new_axis(size, node) if any(factor.is_copy for factor in axis) else axis
        for axis, size in zip(node.output.axes, node.output.shape, strict=True)
    )


REFINEMENTS: dict[str, Callable[[Node], None]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "tile": _tile,
    "concatenate": _concatenate,
    "dot_general": _contraction,
    "iota": _iota,
    "optimization_barrier": _barrier,
    "loop_carry": _loop_carry,
    "loop_item": _loop_item,
    "loop_stack": _loop_stack,
    **dict.fromkeys(("select_n", "mul"), _on_diagonal),
    **dict.fromkeys(SLICES_AND_PADS, _resized),
    **dict.fromkeys(WRITES, _overwritten),
}
