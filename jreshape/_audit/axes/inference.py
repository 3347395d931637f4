"""Infer the factors of every axis of every value, in one pass over the graph.

A result's axes follow from its node's signature, and `refinements` adds rules for a few primitives.
Wherever a node pairs the indices of two different axes, as `x + y` or `x @ y` does, the two axes
"meet". Each such place is recorded as an `Alignment`, for the checker and the lints.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..reading.dataflow import VIEWS, history
from ..reading.graph import Graph, Input, Node, Value
from ..reading.signatures import CONTRACTIONS, ELEMENTWISE, REDUCTIONS, Signature
from .factors import Axis, AxisFactor, Origin, is_uniform, origin_at, sizes_of, varying_rank
from .refinements import REFINEMENTS, SLICES_AND_PADS, alike, new_axis

_KEEPS_LEAF = VIEWS | ELEMENTWISE | {"loop_item", "slice", "split", "device_put", "boundary"}


class ArrayAxis(NamedTuple):
    """The axis of `value` at `position`."""

    value: Value
    position: int

    @property
    def factors(self) -> Axis:
        return self.value.axes[self.position]

    @property
    def size(self) -> int:
        return self.value.shape[self.position]


class Alignment(NamedTuple):
    """Two axes that meet in `node`. In a broadcast, `first` belongs to the larger operand."""

    node: Node
    first: ArrayAxis
    second: ArrayAxis


def infer(graph: Graph) -> list[Alignment]:
    """Fill in the axes of each value of the forward pass, and return where different ones meet."""
    if graph.alignments is not None:
        return graph.alignments
    alignments: list[Alignment] = []
    graph.alignments = alignments
    for value in graph.sources:
        _describe_source(value)
    for node in graph.nodes:
        if node.scope.is_backward or node.signature is None:
            _give_new_axes(node)
            continue
        _line_up(node, node.signature, alignments)
        _set_leaf_and_is_constant(node)
        if refine := REFINEMENTS.get(node.name):
            refine(node)
    return alignments


def _describe_source(value: Value) -> None:
    if not value.shape:
        value.is_constant = value.known is not None
        return
    # A NumPy constant may have been given an axis before tracing, where the audit cannot see it.
    origin = Origin.SHAPED if isinstance(value.known, np.ndarray) else Origin.GIVEN
    # Each input gets its own object, to be compared with `is`.
    value.leaf = Input(*value.leaf or ())
    names = value.leaf.names or [""] * len(value.shape)
    value.axes = tuple(
        (AxisFactor(size, origin, None, name),)
        for size, name in zip(value.shape, names, strict=True)
    )


def _give_new_axes(node: Node) -> None:
    for result in node.outputs:
        if node.name == "boundary" and len(result.shape) == len(node.inputs[0].shape):
            result.axes = tuple(
                axis if before == size else new_axis(size, node)
                for axis, before, size in zip(
                    node.inputs[0].axes, node.inputs[0].shape, result.shape, strict=True
                )
            )
        else:
            result.axes = tuple([new_axis(size, node) for size in result.shape])


def _line_up(node: Node, signature: Signature, alignments: list[Alignment]) -> None:
    """Give the results the axes of the operands, and record where different axes meet."""
    operands = [pair for pair in zip(node.inputs, signature.inputs, strict=False) if pair[1]]
    if node.name in ELEMENTWISE and operands and len(node.outputs) == 1:
        axes = operands[0][0].axes
        if all(value.axes == axes for value, _ in operands):  # This is by far the commonest case.
            node.output.axes = axes
            return
        operands.sort(key=lambda pair: (-varying_rank(pair[0]), pair[0].is_constant))
    chosen: dict[Hashable, Axis] = {}
    first_with_label: dict[Hashable, ArrayAxis] = {}
    for value, labels in operands:
        for position, label in enumerate(labels):
            axis, other = value.axes[position], chosen.get(label)
            if other is not None and is_uniform(axis):
                if is_uniform(other):
                    chosen[label] = _uniform_result(other, ArrayAxis(value, position), node)
            elif other is None or is_uniform(other):
                chosen[label], first_with_label[label] = axis, ArrayAxis(value, position)
            elif axis != other:
                array_axes = first_with_label[label], ArrayAxis(value, position)
                # Inside a plan, only a contraction pairs axes that the user chose.
                is_written_by_user = node.plan_call is None or node.name == "dot_general"
                if is_written_by_user and not _is_own_transpose(node, *array_axes):
                    alignments.append(Alignment(node, *array_axes))
                chosen[label] = _joined(other, axis)
    for label in signature.blended:
        if label in chosen and chosen[label][0].is_copy:
            del chosen[label]
    for result, labels in zip(node.outputs, signature.outputs, strict=True):
        pairs = zip(labels, result.shape, strict=True)
        axes = tuple([_kept_or_new(chosen.get(label), size, node) for label, size in pairs])
        result.axes = _without_repeats(axes) if len(operands) > 1 else axes


def _is_own_transpose(node: Node, first: ArrayAxis, second: ArrayAxis) -> bool:
    """Whether a square array meets itself with two axes swapped, as in `g + g.T`."""
    both = _unsliced(first.factors, second.factors)
    has_both_axes = all(both <= _unsliced(*x.value.axes) for x in (first, second))
    is_one_axis = _unsliced(first.factors) == _unsliced(second.factors) and len(first.factors) == 1
    if not has_both_axes or is_one_axis or sizes_of(first.factors) != sizes_of(second.factors):
        return False
    if node.name == "dot_general":  # In `g @ g` only one pair of axes meets.
        (summed, _), (batch, _) = node.params["dimension_numbers"]
        if all(first.value.axes[position] != second.factors for position in (*summed, *batch)):
            return False
    # Two mistakes also swap axes, so the search for a common source stops at them: a reduction that
    # is broadcast back, and a layer that only one operand went through, as in a residual block.
    ends: set[str] = set()
    if varying_rank(first.value) != varying_rank(second.value):
        ends.update(REDUCTIONS)
    if _inputs_behind(first.value) != _inputs_behind(second.value):
        ends.update(CONTRACTIONS)
    first_sources, second_sources = (
        set(history(x.value, lambda step: step.name not in ends)) for x in (first, second)
    )
    return any(both <= _unsliced(*x.axes) for x in first_sources & second_sources)


def _inputs_behind(value: Value) -> set[Value]:
    """The arguments and closed-over arrays that `value` is computed from."""
    return {x for x in history(value, lambda step: True) if x.producer is None}


def _unsliced(*axes: Axis) -> set[AxisFactor]:
    """The factors of `axes`, as they were before any slice or pad."""
    return {
        factor.prototype if factor.producer and factor.producer.name in SLICES_AND_PADS else factor
        for axis in axes
        for factor in axis
    }


def _kept_or_new(axis: Axis | None, size: int, node: Node) -> Axis:
    """`axis`, or a new axis if there is none or if it was broadcast from size 1."""
    return axis if axis and (len(axis) > 1 or axis[0].size == size) else new_axis(size, node)


def _joined(first: Axis, second: Axis) -> Axis:
    """The axis that results where two axes meet. It keeps the factors that carry more information.

    Once copies are combined with data, they are no longer copies.
    """
    if sizes_of(first) == sizes_of(second):
        pairs = zip(first, second, strict=True)
        return tuple([b if a.is_copy or (b.name and not a.name) else a for a, b in pairs])
    return tuple(
        replace(factor, is_copy=False, derived_from=factor, parts={}) if factor.is_copy else factor
        for factor in max(first, second, key=len)
    )


def _uniform_result(first: Axis, second: ArrayAxis, node: Node) -> Axis:
    """Of two uniform axes, the longer one. At equal sizes, the one with the higher `Origin`."""
    a, b = first[0], second.factors[0]
    if a.size != b.size:
        return second.factors if a.size == 1 else first
    if second.value.is_constant and origin_at(a, node) != Origin.PROMOTED:
        return first
    return second.factors if origin_at(b, node) > origin_at(a, node) else first


def _without_repeats(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    """Make repeated axes distinct, such as the rows and the columns of `x @ x.T`."""
    if len(set(axes)) == len(axes):
        return axes
    return tuple(alike(axis) if axes.count(axis) > 1 else axis for axis in axes)


def _set_leaf_and_is_constant(node: Node) -> None:
    varying = [x for x in node.inputs if not x.is_constant]
    is_constant = not varying and node.name != "loop_carry" and "random" not in node.name
    arrays = [x for x in varying if x.shape]
    leaf = arrays[0].leaf if len(arrays) == 1 and node.name in _KEEPS_LEAF else None
    for result in node.outputs:
        result.is_constant, result.leaf = is_constant, None if node.name == "loop_carry" else leaf
