"""Bounds: the largest size of each axis. None rounds the actual size up to a power of two."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, SupportsIndex, TypeAlias, cast

from ..._core.arguments import Sizes, as_shape
from ..._core.errors import ShapeError
from ..._core.symbolic import is_symbolic, surely_less, undecided

MAX_ELEMENTS = 2**31 - 1  # positions are int32

BoundLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex | None]
OpenBound: TypeAlias = tuple[int | None, ...]


def as_bound(bound: Any) -> OpenBound:
    """A user's bound as a plain tuple, with each None kept."""
    if not isinstance(bound, (list, tuple)) or all(size is not None for size in bound):
        return within_limit(as_shape(bound, "the bound"))
    sizes = as_shape(tuple(1 if size is None else size for size in bound), "the bound")
    pairs = zip(bound, within_limit(sizes), strict=True)
    return tuple(None if given is None else size for given, size in pairs)


def resolve_bound(bound: OpenBound, sizes: Sequence[int | None]) -> Sizes:
    """Replace each None in `bound` by that axis's size, rounded up to a power of two.

    In `sizes`, None marks a size that is not known while tracing.
    """
    if None not in bound:
        return cast(Sizes, bound)
    limits = []
    for axis, (size, limit) in enumerate(zip(sizes, bound, strict=True)):
        if limit is not None:
            limits.append(limit)
        elif size is None or is_symbolic(size):
            raise ShapeError(
                f"the None on axis {axis} of the bound {bound} rounds a size up, and that size is "
                "not known while tracing. Write the axis's largest size in place of the None."
            )
        else:
            limits.append(1 << max(size - 1, 0).bit_length())
    return within_limit(tuple(limits))


def within_limit(bound: Sizes) -> Sizes:
    count = prod(size or 1 for size in bound if type(size) is int)
    if count > MAX_ELEMENTS:
        raise ShapeError(f"the bound {bound} holds {count} elements; the limit is {MAX_ELEMENTS}.")
    return bound


def check_inside(shape: Sizes, bound: OpenBound) -> None:
    if len(shape) != len(bound):
        raise ShapeError(f"the shape {shape} and the bound {bound} differ in rank.")
    for axis, (size, limit) in enumerate(zip(shape, bound, strict=True)):
        if limit is None or surely_less(size - 1, limit):
            continue
        if surely_less(limit, size):
            raise ShapeError(f"the shape {shape} is past the bound {bound} on axis {axis}.")
        raise undecided(f"{shape} is inside the bound {bound}", f"{limit} >= {size}")
