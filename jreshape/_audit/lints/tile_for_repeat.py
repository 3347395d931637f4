"""Copies are in the order a b a b where their use needs a a b b, or the reverse."""

from collections.abc import Iterator

from ..axes.inference import ArrayAxis
from ..problems import Problem
from ..reading.graph import Node
from .facts import Facts
from .facts.orders import copies_in, spelled


def check(facts: Facts) -> Iterator[Problem]:
    for node, array_axis, sizes in facts.reordered_splits:
        yield from _problem(array_axis, f"is later split as {sizes}", node)
    for node, *array_axes in facts.reordered_pairs:
        # If both axes hold copies, blame the tile, which is the more common mistake.
        array_axis, other = sorted(
            array_axes, key=lambda x: (not copies_in(x.factors), not copies_in(x.factors[:1]))
        )
        yield from _problem(array_axis, f"meets an axis laid out as {spelled(other.factors)}", node)


def _problem(array_axis: ArrayAxis, outcome: str, user: Node) -> Iterator[Problem]:
    copies = copies_in(array_axis.factors)
    if copies is None or copies.producer is None:
        return
    if copies_in(array_axis.factors[:1]):
        function, effect, place = "repeat", "keeps the copies of an item together: a a b b", "after"
    else:
        function, effect, place = "tile", "copies the whole array: a b a b", "before"
    fix = f"Use jnp.{function}, which {effect}."
    # The user already calls that function, on a new axis that is then merged.
    if copies.producer.site.function == function:
        fix = f"Put the axis of copies {place} the one that it is merged with, which {effect}."
    cause = f"this makes an axis {spelled(array_axis.factors)}, which {outcome}."
    shapes = array_axis.value.shape, user.output.shape
    yield Problem(copies.producer, shapes, cause, fix, user, "the copies are used here")
