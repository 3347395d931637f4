"""An axis that was merged as (t n) is split as (n t)."""

from collections.abc import Iterator

from ..axes.factors import described
from ..problems import Problem
from .facts import Facts
from .facts.orders import copies_in, merging_node, spelled


def check(facts: Facts) -> Iterator[Problem]:
    for node, array_axis, sizes in facts.reordered_splits:
        if not copies_in(array_axis.factors):
            yield Problem(
                node,
                (
                    array_axis.value.shape,
                    (node.plan_call.result if node.plan_call else node.output).shape,
                ),
                f"axis {array_axis.position} of {described(array_axis.value.axes)} was merged as "
                f"{spelled(array_axis.factors)}, but is split as {sizes}.",
                "Split it in the order in which it was merged, and then transpose.",
                merging_node(array_axis),
                "it is merged here",
            )
