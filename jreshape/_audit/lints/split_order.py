"""An axis that was merged as (t n) is split as (n t)."""

from collections.abc import Iterator

from ..axes.factors import described
from ..problems import Problem
from .facts import Facts
from .facts.orders import copies_in, merger_of, spelled


def check(facts: Facts) -> Iterator[Problem]:
    for node, side, sizes in facts.reordered_splits:
        if not copies_in(side.axis):
            yield Problem(
                node,
                (side.value.shape, (node.run.result if node.run else node.output).shape),
                f"axis {side.position} of {described(side.value.axes)} was merged as "
                f"{spelled(side.axis)}, but is split as {sizes}.",
                "Split it in the order in which it was merged, and then transpose.",
                merger_of(side),
                "it is merged here",
            )
