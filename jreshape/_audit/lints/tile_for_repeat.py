"""Copies are in the order a b a b where their use needs a a b b, or the reverse."""

from collections.abc import Iterator

from ..axes.inference import Side
from ..problems import Problem
from ..reading.graph import Node
from .facts import Facts
from .facts.orders import copies_in, spelled


def check(facts: Facts) -> Iterator[Problem]:
    for node, side, sizes in facts.reordered_splits:
        yield from _problem(side, f"is later split as {sizes}", node)
    for node, *sides in facts.reordered_pairs:
        # Of two that disagree, tile is the likelier slip than repeat.
        side, other = sorted(
            sides, key=lambda x: (not copies_in(x.axis), not copies_in(x.axis[:1]))
        )
        yield from _problem(side, f"meets an axis laid out as {spelled(other.axis)}", node)


def _problem(side: Side, outcome: str, user: Node) -> Iterator[Problem]:
    copies = copies_in(side.axis)
    if copies is None or copies.maker is None:
        return
    if copies_in(side.axis[:1]):
        function, effect, place = "repeat", "keeps the copies of an item together: a a b b", "after"
    else:
        function, effect, place = "tile", "copies the whole array: a b a b", "before"
    fix = f"Use jnp.{function}, which {effect}."
    if copies.maker.site.function == function:  # It made a new axis, which was then merged.
        fix = f"Put the axis of copies {place} the one that it is merged with, which {effect}."
    cause = f"this makes an axis {spelled(side.axis)}, which {outcome}."
    shapes = side.value.shape, user.output.shape
    yield Problem(copies.maker, shapes, cause, fix, user, "the copies are used here")
