"""Splitting axes into factors, and grouping the factors into new axes."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, pairwise
from math import prod
from typing import NamedTuple, Self, TypeAlias

from .arguments import Sizes
from .provenance import Factor, FactoredShape
from .stored import stored_as
from .symbolic import sure_quotient

Grouping: TypeAlias = tuple[tuple[int, ...], ...]  # the factors of each axis, major one first


@stored_as("ellipsis")
class EllipsisAxes(NamedTuple):
    """The axes that `...` stands for: their first position in the input and output, and count."""

    source: int
    target: int
    rank: int

    def then(self, other: "EllipsisAxes") -> "EllipsisAxes | None":
        """The axes that both this `...` and the next step's cover. None if the two do not touch."""
        start = max(self.target, other.source)
        stop = min(self.target + self.rank, other.source + other.rank)
        if start > stop:
            return None
        return EllipsisAxes(
            start - self.target + self.source, start - other.source + other.target, stop - start
        )

    def before_the_step(self) -> "EllipsisAxes":
        """This `...` as seen by a preceding step that moves no axis, such as a padding."""
        return self._replace(target=self.source)


@dataclass(frozen=True)
class Factoring:
    """Factor sizes, and how the input's and the output's axes group them.

    "b (h p) c -> b h (p c)" on (8, 12, 3) with p=4 has sizes (8, 3, 4, 3),
    source ((0,), (1, 2), (3,)) and target ((0,), (1,), (2, 3)).
    A factor only in the target is repeated. One only in the source has size 1, unless this
    is part of a reduction.
    """

    sizes: Sizes
    source: Grouping
    target: Grouping
    names: tuple[str, ...]  # one for each factor; "" where it has none
    ellipsis: EllipsisAxes | None = None
    # The factors that count positions within a window. `undo(y, size=...)` resizes these.
    window_factors: tuple[int, ...] = field(default=(), compare=False)

    @cached_property
    def input_shape(self) -> Sizes:
        return tuple(prod(self.sizes_of(axis)) for axis in self.source)

    @cached_property
    def output_shape(self) -> Sizes:
        return tuple(prod(self.sizes_of(axis)) for axis in self.target)

    @property
    def input_factors(self) -> FactoredShape:
        return self._named(self.source)

    @property
    def output_factors(self) -> FactoredShape:
        return self._named(self.target)

    @cached_property
    def reduced(self) -> tuple[int, ...]:
        return _only_in(self.source, self.target)

    @cached_property
    def repeated(self) -> tuple[int, ...]:
        return _only_in(self.target, self.source)

    @property
    def repeats_data(self) -> bool:
        return any(size != 1 for size in self.sizes_of(self.repeated))

    @cached_property
    def moves_data(self) -> bool:
        """Whether the row-major buffer differs before and after."""
        if 0 in self.input_shape and 0 in self.output_shape:
            return False
        before, after = (
            [factor for factor in factors(side) if self.sizes[factor] != 1]
            for side in (self.source, self.target)
        )
        return before != after

    def sizes_of(self, some_factors: Iterable[int]) -> Sizes:
        return tuple([self.sizes[factor] for factor in some_factors])

    def swapped(self) -> Self:
        """The inverse of a rearrangement, and the transpose of a sum or a repeat."""
        ellipsis = self.ellipsis and self.ellipsis._replace(
            source=self.ellipsis.target, target=self.ellipsis.source
        )
        return type(self)(self.sizes, self.target, self.source, self.names, ellipsis)

    def without(self, dropped: Collection[int]) -> Self:
        source, target = (
            tuple(tuple(factor for factor in axis if factor not in dropped) for axis in side)
            for side in (self.source, self.target)
        )
        return type(self)(
            self.sizes, source, target, self.names, self.ellipsis, self.window_factors
        )

    def without_units(self, keep: Collection[int] = ()) -> Self:
        """Drop factors of size 1, except `keep` and any that is a whole axis on both sides."""
        alone = {axis[0] for axis in set(self.source) & set(self.target) if len(axis) == 1}
        units = {factor for factor, size in enumerate(self.sizes) if size == 1}
        return self.without(units.difference(alone, keep)) if units else self

    def with_neighbours_joined(self) -> Self:
        """Merge factors that are adjacent, and in the same order, on every side that has them."""
        before, after = (
            {pair for axis in side for pair in pairwise(axis)}
            for side in (self.source, self.target)
        )
        one_sided = {*self.reduced, *self.repeated}
        pairs = (before & after) | {pair for pair in before | after if one_sided.issuperset(pair)}
        if not pairs:
            return self
        follower = dict(pairs)
        sizes, names = list(self.sizes), list(self.names)
        for first in follower.keys() - follower.values():
            run = [first]
            while run[-1] in follower:
                run.append(follower[run[-1]])
            sizes[first] = prod(self.sizes_of(run))
            names[first] = joined_name(self._named((tuple(run),))[0])
        are_whole = not {*follower, *follower.values()}.intersection(self.window_factors)
        windows = self.window_factors * are_whole
        joined = replace(self, sizes=tuple(sizes), names=tuple(names), window_factors=windows)
        return joined.without(set(follower.values()))

    def followed_by(self, later: "Factoring") -> Self | None:
        """This factoring and `later`, fused. None if they split an axis in incompatible ways."""
        pieces = [Piece(self.sizes[factor], factor, None) for factor in self.reduced]
        for made, taken in zip(self.target, later.source, strict=True):
            common = common_pieces(self.sizes_of(made), later.sizes_of(taken))
            if common is None:
                return None
            pieces += [
                Piece(size, None if a is None else made[a], None if b is None else taken[b])
                for size, a, b in common
            ]
        pieces += [Piece(later.sizes[factor], None, factor) for factor in later.repeated]

        of_earlier, of_later = defaultdict(list), defaultdict(list)
        for number, piece in enumerate(pieces):
            of_earlier[piece.earlier].append(number)
            of_later[piece.later].append(number)

        def name(piece: Piece) -> str:
            """The name of the factor that consists of just this piece, or "" if there is none."""
            sides = (self.names, piece.earlier, of_earlier), (later.names, piece.later, of_later)
            names = (own[f] for own, f, of in sides if f is not None and len(of[f]) == 1)
            return next(filter(None, names), "")

        windows = [of_earlier[f] for f in self.window_factors]
        windows += [of_later[f] for f in later.window_factors]
        both = type(self)(
            tuple(piece.size for piece in pieces),
            tuple(tuple(n for f in axis for n in of_earlier[f]) for axis in self.source),
            tuple(tuple(n for f in axis for n in of_later[f]) for axis in later.target),
            tuple(map(name, pieces)),
            self.ellipsis and later.ellipsis and self.ellipsis.then(later.ellipsis),
            tuple(chain(*windows)) if all(len(parts) == 1 for parts in windows) else (),
        )
        return both.with_neighbours_joined()._renumbered()

    def _renumbered(self) -> Self:
        """Drop unused factors and number the rest in order, so that equal steps compare equal."""
        order = list(dict.fromkeys(factors(self.source + self.target)))
        source, target, (windows,) = (
            tuple(tuple(map(order.index, axis)) for axis in side)
            for side in (self.source, self.target, [self.window_factors])
        )
        names = tuple(self.names[factor] for factor in order)
        return type(self)(self.sizes_of(order), source, target, names, self.ellipsis, windows)

    def _named(self, side: Grouping) -> FactoredShape:
        return tuple(
            tuple([Factor(self.names[factor], self.sizes[factor]) for factor in axis])
            for axis in side
        )


class Piece(NamedTuple):
    """A piece of an axis that two steps split differently.

    `earlier` and `later` are the factors that contain it in each step.
    """

    size: int
    earlier: int | None
    later: int | None


def common_pieces(earlier: Sizes, later: Sizes) -> list[Piece] | None:
    """The common refinement of two factorings of one size, major piece first.

    (2, 6) and (4, 3) give pieces of sizes 2, 2 and 3. (2, 3) and (3, 2) have none, and give None.
    """
    if earlier == later:
        return [Piece(size, i, i) for i, size in enumerate(earlier)]
    if len(later) <= 1 and earlier:
        return [Piece(size, i, 0 if later else None) for i, size in enumerate(earlier)]
    if len(earlier) <= 1:
        return [Piece(size, 0 if earlier else None, i) for i, size in enumerate(later)]
    if 0 in earlier:
        return None
    # Two stacks of (factor, remaining size), with the next factor on top.
    ours, theirs = (list(enumerate(sizes))[::-1] for sizes in (earlier, later))
    pieces = []
    while ours or theirs:
        a, our_size = ours.pop() if ours else (len(earlier) - 1, 1)
        b, their_size = theirs.pop() if theirs else (len(later) - 1, 1)
        if (rest := sure_quotient([our_size], [their_size])) is not None:
            pieces.append(Piece(their_size, a, b))
            ours += [(a, rest)] if rest != 1 else []
        elif (rest := sure_quotient([their_size], [our_size])) is not None:
            pieces.append(Piece(our_size, a, b))
            theirs.append((b, rest))
        else:
            return None
    return pieces


def factors(grouping: Grouping) -> list[int]:
    return list(chain.from_iterable(grouping))


def one_axis_each(some_factors: Iterable[int]) -> Grouping:
    """Each factor as an axis of its own."""
    return tuple([(factor,) for factor in some_factors])


def joined_name(axis: tuple[Factor, ...]) -> str:
    """Such as `h*p` or `h*2`; "" if no factor has a name."""
    if not any(factor.name for factor in axis):
        return ""
    return "*".join(factor.name or str(factor.size) for factor in axis)


def label(axis: tuple[Factor, ...]) -> str:
    """An axis with its names, such as `h*p=12`, or its bare size."""
    name, size = joined_name(axis), prod(factor.size for factor in axis)
    return f"{name}={size}" if name else str(size)


def _only_in(side: Grouping, other: Grouping) -> tuple[int, ...]:
    shared = set(factors(other))
    return tuple([factor for factor in factors(side) if factor not in shared])
