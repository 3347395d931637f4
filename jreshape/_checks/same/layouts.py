"""Which rearrangement turns one array into another? The search reads only a sample of each.

A rearrangement keeps the first and the last element in place. So the search starts at both ends,
and adds one factor of the target's axes at a time, innermost first. A factor is kept if the
sampled elements that it leads to fit.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, chain, count, islice, pairwise, permutations
from math import gcd, isqrt, prod
from operator import mul
from string import ascii_lowercase
from typing import NamedTuple, TypeAlias

import numpy as np

from ..._run.arrays import NumPyArray

Dims: TypeAlias = tuple[int, ...]
AxisNames: TypeAlias = Sequence[Mapping[str, int]]  # For each axis, its names and their sizes.
Fits: TypeAlias = Callable[[NumPyArray, NumPyArray], NumPyArray]  # It reduces the last axis.
_Witness: TypeAlias = tuple[int, NumPyArray]  # an element of the target, and where it may be from

_SAMPLE = np.random.default_rng(0).integers(2**62, size=48)


class Factor(NamedTuple):
    stride: int  # in the source, counted in elements
    size: int


class Layout(NamedTuple):
    """A rearrangement: the factors of the source's axes, in the target's order."""

    source: Dims
    target: Dims
    factors: tuple[Factor, ...]

    @classmethod
    def reshape(cls, source: Dims, target: Dims) -> "Layout":
        return cls(source, target, (Factor(1, prod(source)),))

    def transposed(self, x: NumPyArray) -> NumPyArray:
        """`x` with one axis for each factor, in the target's order."""
        before = sorted(self.factors, reverse=True)
        return x.reshape([f.size for f in before]).transpose([*map(before.index, self.factors)])

    def __call__(self, x: NumPyArray) -> NumPyArray:
        return self.transposed(x).reshape(self.target)

    def pattern(self, axis_names: AxisNames = ()) -> tuple[str, dict[str, int]]:
        """The pattern, and the sizes that `rearrange` cannot infer.

        A factor takes a name of its axis that has its size. The parts of an axis with one name are
        numbered after it, and any other factor gets a letter.
        """
        axes = list(axis_names) or [{}] * len(self.source)
        given = [name for own in axes for name in own]
        letters = (x + "_" * n for n in count() for x in ascii_lowercase)
        names: dict[Factor, str] = {}
        sizes: dict[str, int] = {}
        before = _grouped(sorted(self.factors, reverse=True), self.source)
        for own, group in zip(axes, before, strict=True):
            made_up = (f"{x}{n}" for n in count(1) for x in own) if len(own) == 1 else letters
            for factor in group:
                fitting = (x for x in own if own[x] == factor.size)
                choices = chain(fitting, (x for x in made_up if x not in given))
                names[factor] = next(x for x in choices if x not in names.values())
            sizes |= {names[x]: x.size for x in sorted(group, key=lambda x: x.size)[:-1]}
        # An axis of size 1 needs no name. It keeps its own if the target has such an axis too.
        units = [next(iter(own), "") for own, n in zip(axes, self.source, strict=True) if n == 1]
        units = [x if given.count(x) == 1 else "" for x in units]

        def side(groups: list[list[Factor]]) -> str:
            ones = iter(units[: self.target.count(1)])
            words = [" ".join(names[x] for x in xs) if xs else next(ones, "") for xs in groups]
            return " ".join(f"({x})" if " " in x else x or "1" for x in words)

        return f"{side(before)} -> {side(_grouped(self.factors, self.target))}".strip(), sizes


def _grouped(factors: Sequence[Factor], shape: Dims) -> list[list[Factor]]:
    rest, groups = iter(factors), []
    for size in shape:
        group: list[Factor] = []
        while prod(factor.size for factor in group) < size:
            group.append(next(rest))
        groups.append(group)
    return groups


def transposes(x: NumPyArray, shape: Dims) -> Iterator[NumPyArray]:
    """`x` with its axes in each order that gives this shape. Axes of size 1 do not count."""
    x, sizes = x.squeeze(), tuple(n for n in shape if n > 1)
    turned = map(x.transpose, islice(permutations(range(x.ndim)), 120))
    return islice((y.reshape(shape) for y in turned if y.shape == sizes), 6)


@lru_cache(maxsize=1024)
def divisors(n: int) -> list[int]:
    return sorted({d for i in range(1, isqrt(n) + 1) if n % i == 0 for d in (i, n // i)})


def _strides(shape: Dims) -> list[int]:
    """Where the axes begin and end, from 1 to the array's size."""
    return sorted(set(accumulate(reversed(shape), mul, initial=1)))


class Search:
    """The layouts that fit a sample of two arrays of one size, those with fewest factors first.

    Ties can make very many fit at first. So the search gives up after `budget` steps, and a caller
    that finds an element which refutes a layout can add it to `sample` or `witnesses`.
    """

    def __init__(self, source: NumPyArray, target: NumPyArray, fits: Fits, budget: int) -> None:
        self.source, self.target, self.fits, self.budget = source, target, fits, budget
        self.sample = (
            _SAMPLE % target.size if target.size > _SAMPLE.size else np.arange(target.size)
        )
        self.witnesses: list[_Witness] = []
        self._source_strides, self._target_strides = _strides(source.shape), _strides(target.shape)
        self._wants_more_factors = True

    def __iter__(self) -> Iterator[Layout]:
        origins, free = np.zeros_like(self.sample), list(pairwise(self._source_strides))
        self._wants_more_factors = bool(self._fit(origins, origins))
        for limit in count(len(free)):
            if not self._wants_more_factors or self.budget < 0:
                return
            self._wants_more_factors = False
            for factors in self._extended((), limit, free, origins, self.witnesses):
                yield Layout(self.source.shape, self.target.shape, factors)

    def _fit(self, origins: NumPyArray, positions: NumPyArray) -> NumPyArray:
        """Whether these elements fit, counted from the start and from the end."""
        there, here = (np.concatenate([x, -1 - x], axis=-1) for x in (origins, positions))
        theirs = self.source.flat[there]
        return self.fits(theirs, np.broadcast_to(self.target.flat[here], theirs.shape))

    def _extended(
        self,
        factors: tuple[Factor, ...],
        wanted: int,
        free: list[tuple[int, int]],
        origins: NumPyArray,
        witnesses: list[_Witness],
    ) -> Iterator[tuple[Factor, ...]]:
        """Each way to add `wanted` factors, from the `free` ranges of the source's strides.

        `origins` has the source's position for each of the sample, as far as `factors` tell.
        """
        done = prod(factor.size for factor in factors)
        ends = [stride for stride in self._target_strides if stride > done]
        if max(len(free), len(ends)) > wanted:
            self._wants_more_factors = True
            return
        if not ends:
            yield from [factors] * (wanted == 0)
            return
        self.budget -= 1
        # A factor that only continues the last one would be a needless name.
        needless = prod(factors[0]) if done not in self._target_strides else 0
        starts = [
            (low * step, low, high)
            for low, high in free
            for step in divisors(high // low)[:-1]
            if low * step != needless or needless in self._source_strides
        ]
        strides = np.array([stride for stride, _, _ in starts], int)
        fitting = self._fit(origins + strides[:, None], self.sample % done + done)
        for stride, low, high in (x for x, fits in zip(starts, fitting, strict=True) if fits):
            for size in reversed(divisors(gcd(ends[0] // done, high // stride))[1:]):
                if self.budget < 0:
                    return
                rest = [x for x in free if x != (low, high)]
                rest += [x for x in ((low, stride), (stride * size, high)) if x[0] < x[1]]
                if len(rest) >= wanted and self._wants_more_factors:
                    continue
                moved = origins + self.sample // done % size * stride
                kept = [(j, i[i // stride % size == j // done % size]) for j, i in witnesses]
                if all(i.size for _, i in kept) and self._fit(moved, self.sample % (done * size)):
                    more = (Factor(stride, size), *factors)
                    yield from self._extended(more, wanted - 1, rest, moved, kept)
