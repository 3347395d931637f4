"""Searches of the graph: where a value came from, and how it is used."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from .graph import Node, Value
from .signatures import ELEMENTWISE

VIEWS = frozenset(("broadcast_in_dim", "reshape", "squeeze", "transpose"))
# Each search stops after this many values, to keep the audit linear in a model's depth.
_SEARCH_LIMIT = 64

CASTS = ("convert_element_type", "copy", "stop_gradient", "stage", "name", "sharding_constraint")
_RESCALINGS = (*CASTS, "add", "sub", "mul", "div")

Positions = tuple[int | None, ...]


class Use(NamedTuple):
    """`node` reads `value`. The axes that the search follows are at `positions` in `value`."""

    node: Node
    value: Value
    positions: Positions

    def positions_in(self, result: int = 0) -> Positions:
        """Where the followed axes are in a result of the node, with None for one that is gone."""
        signature = self.node.signature
        if signature is None or not signature.outputs:
            return (None,) * len(self.positions)
        before = signature.inputs[self.node.inputs.index(self.value)]
        after = signature.outputs[result]
        return tuple(
            after.index(before[p]) if p is not None and before[p] in after else None
            for p in self.positions
        )


def is_pointwise(node: Node) -> bool:
    """Whether each element of the result comes from one element of each operand."""
    return node.name in ELEMENTWISE or node.name in VIEWS or node.name == "choice"


def uses(
    value: Value,
    positions: Positions = (),
    passes: Callable[[Use], bool] = lambda use: is_pointwise(use.node),
) -> Iterator[Use]:
    """The uses of `value`, nearest first. The search goes on through each use that `passes`."""
    pending, seen = [(value, positions)], set()
    for current, where in islice(pending, _SEARCH_LIMIT):
        for node in current.users[:_SEARCH_LIMIT]:
            use = Use(node, current, where)
            yield use
            if node not in seen and passes(use):
                seen.add(node)
                pending += [(x, use.positions_in(i)) for i, x in enumerate(node.outputs)]


def history(value: Value, passes: Callable[[Node], bool] = is_pointwise) -> Iterator[Value]:
    """`value` and the arrays that it is computed from, nearest first.

    The search goes back only through the nodes that `passes` accepts.
    """
    pending, seen = [value], {value}
    for current in islice(pending, _SEARCH_LIMIT):
        yield current
        if current.producer and passes(current.producer):
            operands = [x for x in current.producer.inputs if x.shape and x not in seen]
            seen.update(operands)
            pending += operands


def is_one_to_one(node: Node) -> bool:
    """Whether `node` is a view of one array, or an elementwise function of one array."""
    return is_pointwise(node) and len({x for x in node.inputs if x.shape}) == 1


def original(value: Value) -> Value:
    """The array that `value` is a view or an elementwise function of."""
    *_, first = history(value, is_one_to_one)
    return first


def made_by(value: Value, *names: str) -> Node | None:
    return value.producer if value.producer and value.producer.name in names else None


def unscaled(value: Value) -> Value:
    """The array that `value` is a cast, a copy, a multiple or a shift of."""

    def passes(node: Node) -> bool:
        return node.name in _RESCALINGS and is_one_to_one(node)

    *_, first = history(value, passes)
    return first


def literal(value: Value) -> Any:
    """The scalar literal that `value` is filled with, or None."""
    while value.producer and value.producer.name in ("broadcast_in_dim", *CASTS):
        value = value.producer.inputs[0]
    return np.asarray(value.known).item() if not value.shape and value.is_readable else None


def takes_diagonal(total: Node) -> bool:
    """Whether the sum `total` extracts a diagonal, which JAX does by masking and summing."""
    masking = made_by(total.inputs[0], "select_n", "mul")
    operands = masking.inputs[: 1 + (masking.name == "mul")] if masking else ()
    return any(
        x.is_constant and x.shape and x.producer.site == total.site for x in operands if x.producer
    )


def are_related(first: Value, second: Value) -> bool:
    """Whether both are computed, element by element, from one array."""
    sources = {x for x in history(first) if not x.is_constant}
    return not sources.isdisjoint(history(second))


def position_before(node: Node, operand: Value, position: int) -> int | None:
    """Where an axis of the node's result is in one of its operands."""
    if node.signature is None:
        return None
    before = node.signature.inputs[node.inputs.index(operand)]
    label = node.signature.outputs[0][position]
    return before.index(label) if label in before else None


def as_written(operand: Value, node: Node) -> Value:
    """An operand as the user gave it to the call, before JAX broadcast it."""
    while (
        (producer := operand.producer)
        and producer.name == "broadcast_in_dim"
        and producer.site == node.site
    ):
        operand = producer.inputs[0]
    return operand
