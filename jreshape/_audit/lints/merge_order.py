"""Two arrays that were flattened in different orders meet, or are read by the same indices."""

from collections.abc import Iterator

from ..axes.factors import Axis
from ..axes.inference import ArrayAxis
from ..problems import Problem
from ..reading.dataflow import history, is_pointwise
from ..reading.graph import Node
from .facts import Facts
from .facts.orders import copies_in, has_fixed_order, merging_node, spelled


def check(facts: Facts) -> Iterator[Problem]:
    for node, *array_axes in facts.reordered_pairs:
        is_named = all(
            x.value in node.inputs and all(y.name for y in x.factors) for x in array_axes
        )
        if is_named or any(
            copies_in(x.factors) or not has_fixed_order(x, facts.classes) for x in array_axes
        ):
            continue  # The checker already reports named axes that meet.
        suspect, other = sorted(array_axes, key=_suspicion, reverse=True)
        yield Problem(
            merging_node(suspect) or node,
            tuple(array_axis.value.shape for array_axis in array_axes),
            f"an axis merged as {spelled(suspect.factors)} meets one merged as "
            f"{spelled(other.factors)}, so their items do not line up.",
            "Transpose one of the arrays before merging, so that both have the same order.",
            merging_node(other) or node,
            "the other is merged here",
        )


def _suspicion(array_axis: ArrayAxis) -> tuple[int, int]:
    """A sort key: blame the merge after the latest transpose, or else the later merge."""
    merge = merging_node(array_axis)
    if merge is None:
        return -1, -1
    steps = history(merge.inputs[0], lambda node: is_pointwise(node) or node.name == "dot_general")
    transposes = [
        x.producer.index for x in steps if x.producer and _swaps(x.producer, array_axis.factors)
    ]
    return merge.index if merge.params.get("dimensions") else max(
        transposes, default=-1
    ), merge.index


def _swaps(node: Node, merged: Axis) -> bool:
    """Whether it is a transpose that changes the order of the factors of `merged`."""
    orders = (
        [factor for axis in value.axes for factor in axis if factor in merged]
        for value in (*node.inputs, node.output)
    )
    return node.name == "transpose" and next(orders) != next(orders)
