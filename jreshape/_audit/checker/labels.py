"""Names on axes, and when two of them contradict each other."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from enum import IntEnum, auto
from itertools import combinations, product
from typing import NamedTuple

from .statements import Term


class Change(IntEnum):
    """How much an axis may have changed since it was named."""

    NONE = auto()
    POSSIBLE = auto()  # It may be merged with an axis of size 1, or padded by nothing.
    RESIZED = auto()  # It is sliced or padded.


class Label(NamedTuple):
    """A name on an axis, or on a part of one.

    Attributes:
        order: The number of the statement that gave the name, within its call.
        operand: The index of the named array within that statement.
        array_names: All the names of that array.
        text: Those names as the user wrote them.
        size: With `stride`, the part of the axis that is named. In `(h=4 d=8)`, `h` has size 4 and
            stride 8.
        change: What has happened to the axis since the name was stated.
    """

    name: str
    order: int
    operand: int
    array_names: frozenset[str]
    text: str
    size: int
    stride: int = 1
    change: Change = Change.NONE

    def after(self, change: Change) -> "Label":
        return self._replace(change=change) if change > self.change else self

    def is_in_place_of(self, other: "Label") -> bool:
        return (self.size, self.stride) == (other.size, other.stride)

    def is_major_to(self, other: "Label") -> bool:
        """Whether this label comes before `other` in a merged axis, as `h` does in `(h d)`.

        Symbolic sizes cannot be compared with `>`, so this tests divisibility.
        """
        extent = other.stride * other.size
        return self.stride != other.stride and extent != 0 and self.stride % extent == 0


def in_order(labels: Iterable[Label]) -> list[Label]:
    """Sorted by statement, so that a finding does not depend on the order of a set."""
    return sorted(labels, key=lambda label: (label.order, label.operand, label.name, label.change))


def contradiction(first: list[Label], second: list[Label]) -> tuple[Label, Label] | None:
    """Two labels, one from each list, that cannot be the same axis.

    A sliced or padded axis contradicts only another name of its own array. In three more cases, two
    names contradict each other only if one array has both: an axis may have changed, it is under
    `*batch`, or one name extends the other, as `t_padded` extends `t`.
    """
    if {x.name for x in first} & {x.name for x in second}:
        return None
    for a, b in product(first, second):
        lacking = [x for x, y in ((a, b), (b, a)) if y.name not in x.array_names]
        is_unsure = Change.POSSIBLE in (a.change, b.change) or "*" in a.name + b.name
        is_resized = any(x.change is Change.RESIZED for x in lacking)
        if not (is_resized or (len(lacking) == 2 and (is_unsure or _are_variants(a.name, b.name)))):
            return a, b
    return None


def contradiction_in_parts(first: list[Label], second: list[Label]) -> tuple[Label, Label] | None:
    """Like `contradiction`, for two axes that may be merged ones, such as `(b t)` and `(t b)`."""
    for a, b in product(first, second):
        here, there = (
            [x for x in array_axis if x.is_in_place_of(y)]
            for array_axis, y in ((first, a), (second, b))
        )
        if a.is_in_place_of(b):
            found = contradiction(here, there)
        elif (a.size, a.stride) == (b.stride, b.size) and 1 not in (a.size, b.size):
            # The sizes differ, but these may be the same two parts in the other order.
            found = contradiction(
                *([x.after(Change.RESIZED) for x in array_axis] for array_axis in (here, there))
            )
        else:
            continue
        if found:
            return found
    return None


def _are_variants(first: str, second: str) -> bool:
    """Whether one name has all the words of the other, as `n_kv_heads` has those of `n_heads`."""
    a, b = set(first.split("_")), set(second.split("_"))
    return a < b or b < a


def reordered(term: Term, found: list[list[Label]]) -> tuple[str, Label] | None:
    """A name that `term` reads in the place of another, given the labels `found` on each axis."""
    read, stated = [[name for name, _ in axis if name] for axis in term.factors], term.names
    if all(
        len(names) < 2 and all(x.name in names or x.name not in stated for x in labels)
        for names, labels in zip(read, found, strict=True)
    ):
        return None  # This is by far the commonest case.
    return _on_another_axis(read, found, stated) or _reversed_in_a_group(read, found)


def _on_another_axis(
    read: list[list[str]], found: list[list[Label]], stated: Collection[str]
) -> tuple[str, Label] | None:
    places: dict[str, set[int]] = defaultdict(set)
    for position, labels in enumerate(found):
        for label in labels if read[position] else ():
            places[label.name].add(position)
    moved = {
        name: position
        for position, names in enumerate(read)
        for name in names
        if position not in places[name] and any(name not in read[x] for x in places[name])
    }
    # Keep only the names that swap places. A name that merely moves is being reused for another
    # axis.
    swapped = dict(moved)
    for _ in moved:
        swapped = {x: at for x, at in swapped.items() if any(at in places[y] for y in swapped)}
    for name, position in swapped.items():
        return name, [x for x in found[position] if x.name in swapped][-1]
    # One of the two axes may have lost its name on the way, as features do in a dense layer.
    for position, labels in enumerate(found):
        for label in reversed(labels):
            has_same_names = all(name[0] == "*" for name in label.array_names ^ set(stated))
            if label.name in moved and has_same_names and len(read[position]) == 1:
                return read[position][0], label
    return None


def _reversed_in_a_group(
    read: list[list[str]], found: list[list[Label]]
) -> tuple[str, Label] | None:
    for names, labels in zip(read, found, strict=True):
        for major, minor in combinations(names, 2):
            pairs = [
                (a, b) for a, b in product(labels, labels) if (a.name, b.name) == (major, minor)
            ]
            if not any(a.is_major_to(b) for a, b in pairs):
                for a, b in pairs:
                    if b.is_major_to(a):
                        return major, b
    return None
