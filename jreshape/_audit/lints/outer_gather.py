"""One index for each row is used on every row."""

from collections.abc import Iterator
from itertools import product

from ..axes.factors import described, is_uniform
from ..problems import Problem
from ..reading.dataflow import history, made_by
from ..reading.graph import Node, Value
from ..reading.signatures import SCATTERS, Indexing
from .facts import Facts
from .facts.pairs import Usage, usage_of


def check(facts: Facts) -> Iterator[Problem]:
    for node in facts.nodes("gather"):
        result = node.output
        for kept, listed in _rows_by_indices(node, result):
            usage = usage_of(facts.graph, result, (kept, listed), {result})
            is_same = facts.classes.same(result.axes[kept], result.axes[listed])
            is_final = Usage.SUMMED in usage or (
                Usage.RETURNED in usage and kept == node.scope.vmaps
            )
            if (is_same or is_final) and not usage & Usage.AS_PAIRS:
                yield _problem(node, result, "read")
    for node in facts.nodes(*SCATTERS):
        updates = node.inputs[2]
        for kept, _ in _rows_by_indices(node, updates):
            if kept == node.scope.vmaps and is_uniform(updates.axes[kept]):
                yield _problem(node, updates, "written")


def _rows_by_indices(node: Node, pieces: Value) -> Iterator[tuple[int, int]]:
    """For `x[:, i]` with one index for each row, the row axis and the index axis of `pieces`."""
    operand, indices = node.inputs[:2]
    if indices.is_constant or any(made_by(x, "sort") for x in history(indices)):
        return
    indexing = Indexing.of(node.params, operand.shape, pieces.shape)
    for (axis, kept), listed in product(indexing.windows.items(), indexing.listed):
        is_before = axis < min(indexing.indexed, default=0)
        if is_before and operand.shape[axis] == pieces.shape[kept] == pieces.shape[listed] != 1:
            yield kept, listed


def _problem(node: Node, pieces: Value, verb: str) -> Problem:
    operand = node.inputs[0]
    return Problem(
        node,
        (operand.shape, pieces.shape),
        f"this index picks {pieces.shape} from {described(operand.axes)}: every row is {verb} at "
        "the index of every other row.",
        "For one entry of each row, use x[jnp.arange(len(x)), i] or jnp.take_along_axis.",
    )
