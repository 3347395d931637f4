"""The wrong layouts that ports have, each as a function that would put the elements right."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, combinations, pairwise, permutations, product
from operator import mul
from typing import TypeAlias

import numpy as np

from ..._run.arrays import NumPyArray
from .layouts import Dims
from .recording import Entry

# It gives the elements in their new order, or raises ValueError if it does not apply to the array.
Reorder: TypeAlias = Callable[[NumPyArray], NumPyArray]


def reordered(reorder: Reorder, x: NumPyArray) -> NumPyArray:
    with suppress(ValueError):
        return reorder(x).reshape(x.shape)
    return x


def _orders(shape: Dims) -> list[Dims]:
    """The transposes of a shape. Those that keep the batch, and most neighbours, come first."""
    axes = [axis for axis, size in enumerate(shape) if size > 1][-6:]
    moves = (dict(zip(axes, order, strict=True)) for order in permutations(axes))
    orders = [tuple(move.get(axis, axis) for axis in range(len(shape))) for move in moves]
    return sorted(orders, key=lambda x: (x[:1] != (0,), sum(b != a + 1 for a, b in pairwise(x))))


def as_the_reference_has_it(
    x: NumPyArray, twins_of: Callable[[NumPyArray], Sequence[Entry]]
) -> Iterator[Reorder]:
    """Each transpose of the reference's arrays with the same values, if it has the axes of `x`."""

    def as_twin(which: int, order: Dims, y: NumPyArray) -> NumPyArray:
        if which >= len(twins := twins_of(y)):
            raise ValueError
        theirs = np.asarray(twins[which].kept).transpose(order)
        if not _are_nested(theirs.shape, y.shape):
            raise ValueError
        return theirs.astype(y.dtype)

    for which, twin in enumerate(twins_of(x)[:3]):
        for order in _orders(twin.shape):
            if _are_nested([twin.shape[axis] for axis in order], x.shape):
                yield partial(as_twin, which, order)


def _are_nested(*shapes: Iterable[int]) -> bool:
    """Whether one of two shapes only splits axes of the other."""
    a, b = ({1, *accumulate(shape, mul)} for shape in shapes)
    return a <= b or b <= a


def axes_to_reverse(shape: Dims) -> list[Dims]:
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    return [*combinations(axes, 1), *pairwise(axes)]


def merged_otherwise(shape: Dims) -> Iterator[Reorder]:
    """For what goes into a reshape, which should have merged its axes in another order."""

    return (partial(np.transpose, axes=order) for order in _orders(shape)[1:25])


def split_otherwise(shape: Dims) -> list[Reorder]:
    """For what comes out of a reshape, which should have split its axes off in another order."""

    def split(order: Dims, x: NumPyArray) -> NumPyArray:
        return x.reshape(x.transpose(order).shape).transpose(np.argsort(order).tolist())

    return [partial(split, order) for order in _orders(shape)[1:25]]


def with_equal_axes_swapped(shape: Dims) -> Iterator[Reorder]:
    """For what comes out of a transpose that is wrong, and yet gives the right shape."""
    for a, b in combinations(range(len(shape)), 2):
        if shape[a] == shape[b] > 1:
            yield partial(np.swapaxes, axis1=a, axis2=b)


def with_factors_swapped(shape: Dims, sizes: Sequence[int]) -> Iterator[Reorder]:
    """For an axis that holds heads, halves or fused projections. `sizes` may be their numbers."""

    def swapped(axis: int, factors: Dims, x: NumPyArray) -> NumPyArray:
        factored = x.reshape(*x.shape[:axis], *factors, *x.shape[axis + 1 :])
        return factored.swapaxes(axis + 1, axis + 2)

    for axis, length in reversed(list(enumerate(shape))):
        choices: list[Dims] = []
        for a in (n for n in sizes if length % n == 0 and n < length):
            choices += [(1, a, -1, 1), (1, -1, a, 1)]
        for a, b in product((2, 3), sizes):
            if length % (a * b) == 0 and a * b < length:
                choices += [(1, a, b, -1), (1, b, a, -1), (1, a, -1, b), (1, -1, a, b)]
            if length % b == 0 and b % a == 0 and a < b < length:
                choices += [(-1, a, b // a, 1), (-1, b // a, a, 1)]
        yield from (partial(swapped, axis, factors) for factors in choices)
