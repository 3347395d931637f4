"""Two arrays that were flattened in different orders meet, or are read by the same indices."""

from collections.abc import Iterator

from ..axes.factors import Axis
from ..axes.inference import Side
from ..problems import Problem
from ..reading.dataflow import history, is_pointwise
from ..reading.graph import Node
from .facts import Facts
from .facts.orders import copies_in, has_fixed_order, merger_of, spelled


def check(facts: Facts) -> Iterator[Problem]:
    for node, *sides in facts.reordered_pairs:
        is_named = all(x.value in node.inputs and all(y.name for y in x.axis) for x in sides)
        if is_named or any(
            copies_in(x.axis) or not has_fixed_order(x, facts.classes) for x in sides
        ):
            continue  # Names that meet are the checker's to judge.
        culprit, other = sorted(sides, key=_blame, reverse=True)
        yield Problem(
            merger_of(culprit) or node,
            tuple(side.value.shape for side in sides),
            f"an axis merged as {spelled(culprit.axis)} meets one merged as "
            f"{spelled(other.axis)}, so their items do not line up.",
            "Transpose one of the arrays before merging, so that both have the same order.",
            merger_of(other) or node,
            "the other is merged here",
        )


def _blame(side: Side) -> tuple[int, int]:
    """The merge that follows the latest transpose, or else the later one, is the odd one out."""
    merger = merger_of(side)
    if merger is None:
        return -1, -1
    steps = history(merger.inputs[0], lambda node: is_pointwise(node) or node.name == "dot_general")
    turns = [x.maker.index for x in steps if x.maker and _swaps(x.maker, side.axis)]
    return merger.index if merger.params.get("dimensions") else max(turns, default=-1), merger.index


def _swaps(node: Node, merged: Axis) -> bool:
    """Whether it is a transpose that changes the order of the factors of `merged`."""
    orders = (
        [factor for axis in value.axes for factor in axis if factor in merged]
        for value in (*node.inputs, node.output)
    )
    return node.name == "transpose" and next(orders) != next(orders)
