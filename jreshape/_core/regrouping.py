"""The regroupings that reshapes and broadcasts are made of."""

from dataclasses import replace

from .arguments import Sizes
from .factoring import EllipsisAxes, one_axis_each
from .steps import Regrouping


def unchanged(shape: Sizes) -> Regrouping:
    axes = one_axis_each(range(len(shape)))
    return Regrouping(shape, axes, axes, ("",) * len(shape), EllipsisAxes(0, 0, len(shape)))


def merging(shape: Sizes, start: int, stop: int, order: str = "C") -> Regrouping:
    """Merge the axes from `start` up to `stop` into one.

    If the other axes are all before or all after these, `undo` treats them as a `...`.
    """
    axes = one_axis_each(range(len(shape)))
    merged = tuple(range(start, stop))[:: 1 if order == "C" else -1]
    ellipsis = None
    if start == 0:
        ellipsis = EllipsisAxes(stop, 1, len(shape) - stop)
    elif stop == len(shape):
        ellipsis = EllipsisAxes(0, 0, start)
    target = (*axes[:start], merged, *axes[stop:])
    return Regrouping(shape, axes, target, ("",) * len(shape), ellipsis)


def reshaping(
    source: Sizes, target: Sizes, batch_dims: int, order: str, names: tuple[str, ...]
) -> tuple[Regrouping, ...]:
    """The steps of a reshape: merge the axes that change into one, and then split it.

    One step is not always enough, because shapes such as (2, 3) and (3, 2) share no factoring.
    """
    if [size for size in source if size != 1] == [size for size in target if size != 1]:
        order = "C"  # the two reversals of column-major order would cancel
    first, after = batch_dims, 0
    if 0 not in source[batch_dims:]:  # in an empty array, equal sizes need not be the same axis
        first += _common_start(source[first:], target[first:])
        after = _common_start(source[first:][::-1], target[first:][::-1])
    merge = merging(source, first, len(source) - after, order)
    split = merging(target, first, len(target) - after, order).swapped()
    if batch_dims:
        batch = EllipsisAxes(0, 0, batch_dims)
        merge, split = replace(merge, ellipsis=batch), replace(split, ellipsis=batch)
    if names:
        return merge, replace(split, names=("",) * batch_dims + names)
    if len(target) == first + 1 + after:
        return (merge,)
    return (split,) if len(source) == first + 1 + after else (merge, split)


def _common_start(left: Sizes, right: Sizes) -> int:
    """The length of the common prefix, short enough to leave each shape at least one axis."""
    most = min(len(left), len(right)) - 1
    return next((axis for axis in range(most) if left[axis] != right[axis]), max(most, 0))


def stretching(source: Sizes, target: Sizes, batch_dims: int) -> Regrouping:
    """Broadcast `source` to `target`, which must fit. New axes go after the batch axes."""
    partners = [*range(batch_dims), *range(batch_dims + len(target) - len(source), len(target))]
    kept = tuple(
        () if size == 1 and target[axis] != 1 else (axis,)
        for size, axis in zip(source, partners, strict=True)
    )
    return Regrouping(target, kept, one_axis_each(range(len(target))), ("",) * len(target))
