"""Check that the results have the named axis's indices in order, and on the expected axis.

Even if no element depends on two indices, the indices may be shifted, or lie along the wrong axis,
as after `(t b)` is split as `(b t)`. An axis that has the size of the named axis, but does not hold
its indices, is called a lookalike here.
"""

from dataclasses import dataclass

import numpy as np

from ..._internals.jaxprs import is_from_collective
from ..reading.graph import Graph, Node, Value
from ..reading.reshapes import boundaries, matching_groups
from .taints import CLEAN, Taint, laid_along

_Axis = tuple[Value, int]
_UNFOLDINGS = ("reshape", "stack", "concatenate", "gather")
# An axis of their results is not the one in the same position of an operand.
_REORDERINGS = ("gather", "dot_general", "ragged_dot_general")


@dataclass
class Layout:
    """`taints` has the taint of each value that has one. The named axis has `count` indices."""

    graph: Graph
    live: set[Node]
    taints: dict[Value, Taint]
    count: int

    def faults(self) -> set[Node]:
        """The nodes that leave the indices out of order, or that make a lookalike axis."""
        results = [x for x in self.graph.results if x in self.taints]
        lookalikes = [axis for x in results for axis in self._lookalikes(x)]
        found = self._sources_of_disorder(results)
        if lookalikes:  # Under vmap, an all_to_all becomes a transpose that the user did not write.
            found.update(node for node in self.live if self._is_collective(node))
        # A lookalike may have been merged with another axis.
        if any(self._axis_of(x) is None for x in results):
            unfolded = (node.output for node in self.live if node.name in _UNFOLDINGS)
            unaligned = (x for x in unfolded if x in self.taints and self._axis_of(x) is None)
            copied = (x.output for x in self.live if x.name == "broadcast_in_dim" and x.scope.vmaps)
            suspects = (*unaligned, *filter(self.taints.__contains__, copied))
            lookalikes += [axis for x in suspects for axis in self._lookalikes(x)]
        return found | self._sources_of_lookalikes(lookalikes)

    def _axis_of(self, value: Value) -> int | None:
        """The axis along which element `i` depends only on index `i`, if there is one."""
        taint = self.taints[value]
        for axis, size in enumerate(taint.shape):
            own = laid_along(np.arange(size), axis, taint.ndim)
            if size > 1 and ((taint == CLEAN) | (taint == own)).all():
                return axis
        return None

    def _is_collective(self, node: Node) -> bool:
        is_tainted = not self.taints.keys().isdisjoint(node.inputs)
        return is_tainted and node.equation is not None and is_from_collective(node.equation)

    def _sources_of_disorder(self, results: list[Value]) -> set[Node]:
        """The nodes after which the indices on the way to a result are no longer in order."""

        def is_disordered(value: Value) -> bool:
            if value not in self.taints or self._axis_of(value) is not None:
                return False
            return not _is_folded(self.taints[value], self.count)

        found, pending = set(), list(filter(is_disordered, results))
        seen = set(pending)
        for value in pending:
            assert value.producer is not None  # An argument's indices are in order.
            earlier = list(filter(is_disordered, value.producer.inputs))
            if not earlier or value.producer.name == "loop_stack":
                found.add(value.producer)
                continue
            pending += [x for x in earlier if x not in seen]
            seen.update(earlier)
        return found

    def _lookalikes(self, value: Value) -> list[_Axis]:
        """The axes of `value` that have the size of the named axis, and come before it."""
        sizes = value.shape[: self._axis_of(value)]
        return [(value, axis) for axis, size in enumerate(sizes) if size == self.count]

    def _sources_of_lookalikes(self, pending: list[_Axis]) -> set[Node]:
        """The nodes that made these axes. One that leads back to an argument's axis is harmless."""
        found, seen = set(), set(pending)
        for value, axis in pending:
            if node := value.producer:
                earlier = self._axes_before(node, value, axis)
                if earlier is None:
                    found.add(node)
                    continue
                pending += [x for x in earlier if x not in seen]
                seen.update(earlier)
        return found

    def _axes_before(self, node: Node, result: Value, axis: int) -> list[_Axis] | None:
        """The axes of tainted operands that a result's axis comes from, or None if it is new."""
        if node.signature is None:
            return None
        if node.name == "reshape":
            return self._axes_before_reshape(node, axis)
        label = node.signature.outputs[node.outputs.index(result)][axis]
        operands = zip(node.inputs, node.signature.inputs, strict=False)
        same = [(x, own.index(label)) for x, own in operands if x in self.taints and label in own]
        if same_size := [(x, at) for x, at in same if x.shape[at] == result.shape[axis]]:
            return same_size
        if node.name == "loop_stack":
            items = (x for x in self.live if x.name == "loop_item" and x.params is node.params)
            return [(x.inputs[0], 0) for x in items if x.inputs[0] in self.taints] or None
        if not node.states_order:  # Only a pattern says what a new axis is.
            return None
        if node.name in ("broadcast_in_dim", "tile") and result.shape[axis] > 1:
            return []
        if same:
            return same
        resized = [x for x in node.inputs if x in self.taints and len(x.shape) == len(result.shape)]
        return [(x, axis) for x in resized] if resized and node.name not in _REORDERINGS else None

    def _axes_before_reshape(self, node: Node, axis: int) -> list[_Axis] | None:
        source = node.inputs[0]
        order = node.params["dimensions"] or range(len(source.shape))
        groups = matching_groups(tuple(source.shape[at] for at in order), node.output.shape)
        for before, after in groups:
            if axis in after:
                varies = any(self.taints[source].shape[order[at]] > 1 for at in before)
                is_regrouped = len(before) > 1 or len(after) > 1
                if (len(after) > 1 and varies) or (is_regrouped and not node.states_order):
                    return None
                return [(source, order[at]) for at in before]
        return None  # It is a new axis of size 1.


def _is_folded(taint: Taint, count: int) -> bool:
    """Whether all `count` indices are in order, within a merged axis or split over several axes."""
    if taint.max() != count - 1:
        return False
    # Read the index as a mixed-radix number, with at most one digit on each axis. The first nonzero
    # entry along an axis gives the stride and the weight of its digit.
    expected, digits = np.zeros_like(taint), []
    for axis, size in enumerate(taint.shape):
        others = tuple(other for other in range(taint.ndim) if other != axis)
        line = np.where(taint == CLEAN, count, taint).min(others)
        steps = np.flatnonzero((line != count) & (line != 0))
        if steps.size:
            stride, weight = int(steps[0]), int(line[steps[0]])
            if stride == 0:
                return False
            radix = int(line[steps].max()) // weight + 1
            if size % stride or (size > stride * radix and size % (stride * radix)):
                return False
            expected += laid_along(np.arange(size) // stride % radix * weight, axis, taint.ndim)
            digits.append((weight, radix))
    digits.sort()
    is_positional = [weight for weight, _ in digits] == boundaries(radix for _, radix in digits)[
        :-1
    ]
    return is_positional and bool(((taint == CLEAN) | (taint == expected)).all())
