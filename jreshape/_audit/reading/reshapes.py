"""Which axes of a reshape's operand hold the same elements as which axes of its result."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate, pairwise
from operator import mul

from ..._core.arguments import Sizes


def boundaries(shape: Iterable[int]) -> list[int]:
    """The number of elements before each boundary between axes."""
    return list(accumulate(shape, mul, initial=1))


@lru_cache(maxsize=1024)
def matching_groups(before: Sizes, after: Sizes) -> tuple[tuple[Sizes, Sizes], ...]:
    """The shortest runs of axes that hold the same elements in both shapes, leaving out 1s."""
    left, right = (tuple(i for i, n in enumerate(shape) if n != 1) for shape in (before, after))
    right_boundaries = boundaries(after[i] for i in right)
    left_boundaries = enumerate(boundaries(before[i] for i in left))
    shared = [
        (i, right_boundaries.index(boundary))
        for i, boundary in left_boundaries
        if boundary in right_boundaries
    ]
    return tuple((left[i:end], right[j:stop]) for (i, j), (end, stop) in pairwise(shared))
