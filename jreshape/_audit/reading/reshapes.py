"""Which axes of a reshape's operand hold the same elements as which axes of its result."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate, pairwise
from operator import mul

from ..._core.arguments import Sizes


def boundaries(shape: Iterable[int]) -> list[int]:
    """The running products of the sizes. For (2, 3, 4) they are [1, 2, 6, 24]."""
    return list(accumulate(shape, mul, initial=1))


@lru_cache(maxsize=1024)
def matching_groups(before: Sizes, after: Sizes) -> tuple[tuple[Sizes, Sizes], ...]:
    """The smallest groups of axes that hold the same elements before and after a reshape.

    From (2, 3, 4) to (6, 2, 2), axes (0, 1) match (0,), and (2,) matches (1, 2). Axes of size 1 are
    left out.
    """
    left, right = (tuple(i for i, n in enumerate(shape) if n != 1) for shape in (before, after))
    right_boundaries = boundaries(after[i] for i in right)
    left_boundaries = enumerate(boundaries(before[i] for i in left))
    shared = [
        (i, right_boundaries.index(boundary))
        for i, boundary in left_boundaries
        if boundary in right_boundaries
    ]
    return tuple((left[i:end], right[j:stop]) for (i, j), (end, stop) in pairwise(shared))
