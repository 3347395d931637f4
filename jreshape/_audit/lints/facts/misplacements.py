"""Broadcasts that put an axis of the smaller operand on the wrong axis of the larger one.

In `x / x.sum(1)` for a square `x`, the sums belong on the rows but land on the columns.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ...axes.factors import is_promoted, is_uniform, varying_rank
from ...axes.inference import Alignment, ArrayAxis
from ...reading.dataflow import Use, history, is_one_to_one, made_by, takes_diagonal, uses
from ...reading.graph import Node, Value
from ...reading.signatures import REDUCTIONS
from .classes import AxisClasses, Role


class Misplacement(NamedTuple):
    """The second axis of `alignment` belongs at `position` of the larger operand.

    Attributes:
        reduction: The reduction that made the smaller operand, if any.
        reason: The node that shows that the two axes differ, if there is one.
    """

    alignment: Alignment
    position: int
    reduction: Node | None
    reason: Node | None


def misplacements(classes: AxisClasses) -> Iterator[Misplacement]:
    for alignment, reason, position in classes.collisions:
        node, large, small = alignment
        if position is None or not is_uniform(small.value.axes[position]):
            continue
        roles = {classes.role(array_axis.factors[0]) for array_axis in (large, small)}
        if roles != {Role.ITEM, Role.FEATURE} and _is_also_placed(small, position, large.value):
            continue
        reductions = (made_by(x, *REDUCTIONS) for x in history(small.value))
        reduction = next(filter(None, reductions), None)
        if reduction and takes_diagonal(reduction):  # A diagonal belongs on both axes.
            continue
        if not reason and _is_recursion(alignment, position, reduction):
            continue
        # Indexing with None shows that the user meant this axis. That is suspect only where the
        # smaller operand is a reduction of the larger one.
        is_own = reduction is not None and large.value in history(reduction.inputs[0])
        is_derived = reduction is not None or large.value.axes[position] == small.factors
        # An input with two axes of one size may be square by nature.
        is_batch = position == node.scope.vmaps and large.value.leaf is None
        if reason or is_own or (is_promoted(small.value, node) and (is_derived or is_batch)):
            yield Misplacement(alignment, position, reduction, reason)


def _is_recursion(alignment: Alignment, position: int, reduction: Node | None) -> bool:
    """Whether the broadcast is part of a matrix-vector product, such as `(v[:, None] + A).max(0)`.

    In a hidden Markov model, the result of one such step goes onto the matrix's other axis in the
    next step.
    """
    node, large, small = alignment
    if reduction is None:
        reduced = (
            x for x in uses(node.output, (small.position, position)) if x.node.name in REDUCTIONS
        )
        return any(
            summed is None and kept is not None for summed, kept in map(Use.positions_in, reduced)
        )
    matrix = set(history(large.value))
    for step in filter(None, (made_by(x, *REDUCTIONS) for x in history(small.value))):
        terms, rank = set(history(step.inputs[0])), varying_rank(step.inputs[0])
        vectors = (x for x in terms - matrix if len(x.shape) == len(step.inputs[0].shape))
        if any(varying_rank(x) > 1 for x in terms & matrix) and any(
            varying_rank(x) < rank and not all(is_uniform(x.axes[i]) for i in step.params["axes"])
            for x in vectors
            if not x.is_constant
        ):
            return True
    return False


def _is_also_placed(small: ArrayAxis, position: int, large: Value) -> bool:
    """Whether the vector is also broadcast onto `position`, as in `d[:, None] * a * d`."""
    users = (user for source in history(small.value, is_one_to_one) for user in source.users)
    views = (user.output for user in users if user.name == "broadcast_in_dim")
    placed = (x for x in views if x.axes[position : position + 1] == (small.factors,))
    results = (x for view in placed for use in uses(view) for x in use.node.outputs)
    return any(result.shape == large.shape for result in results)
