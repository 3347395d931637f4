"""NumPy's broadcasting rule, and checks that catch its silent outer products."""

from collections.abc import Sequence
from functools import lru_cache

from .arguments import Shaped, Sizes, shape_of, shapes_of
from .errors import ShapeError, error_context
from .shape import Shape
from .symbolic import same_count

_Shapes = tuple[Sizes, ...]


def broadcast_shapes(*shapes: Shaped) -> Shape:
    """The shape that NumPy's rule gives.

    Args:
        *shapes: Shapes, or anything with `.shape`.

    Raises:
        ShapeError: If they do not broadcast, or a bare number stands beside an array.

    >>> jrs.broadcast_shapes((2, 1), (3,))
    Shape((2, 3))
    """
    return _checked(shapes_of(shapes), None)


def can_broadcast(*shapes: Shaped, to: Shaped | None = None) -> bool:
    """Whether each shape stretches to `to` or, without it, to one common shape.

    Args:
        *shapes: Shapes, or anything with `.shape`.
        to: The shape that all must stretch to.

    Raises:
        ShapeError: If a bare number stands beside an array, or symbolic sizes leave it undecided.

    >>> jrs.can_broadcast((2, 1), (3,), to=(2, 3)), jrs.can_broadcast((7, 9), to=(9,))
    (True, False)
    """
    return _fits(*_operands_and_target(shapes, to))


def check_broadcast(*shapes: Shaped, to: Shaped | None = None, outer: bool = False) -> Shape:
    """The broadcast shape, refusing a result that no operand has.

    Args:
        *shapes: Shapes, or anything with `.shape`.
        to: Ask only that every operand stretch to this shape.
        outer: Allow a result that is larger than every operand.

    Raises:
        ShapeError: If they do not broadcast as asked, or a bare number stands beside an array.

    >>> jrs.check_broadcast((8, 3), (3,)), jrs.check_broadcast((8, 1), (8,), outer=True)
    (Shape((8, 3)), Shape((8, 8)))
    """
    operands, target = _operands_and_target(shapes, to)
    result = _checked(operands, target)
    if to is not None or outer or not operands or result in operands:
        return result
    fix = "Pass outer=True if you want all pairs."
    if any(shape[-1:] == (1,) and shape[:-1] in operands for shape in operands):
        fix = (
            f"Drop the trailing 1 if these are the same {result[-1]} items; "
            "pass outer=True if you want all pairs."
        )
    raise ShapeError(
        f"{_listed(operands)} broadcast to {result}, which is larger than "
        f"{'both' if len(operands) == 2 else 'each'}:\n{_aligned(operands)}\n  {fix}"
    )


def _operands_and_target(
    shapes: tuple[Shaped, ...], to: Shaped | None
) -> tuple[_Shapes, Sizes | None]:
    if to is None:
        return shapes_of(shapes), None
    if type(to) is int:  # `to=3` can only mean the shape (3,)
        return shapes_of(shapes), shape_of(to)
    everything = shapes_of((*shapes, to))
    return everything[:-1], everything[-1]


@lru_cache(maxsize=1024)
def _checked(operands: _Shapes, to: Sizes | None) -> Shape:
    result = _result(operands) if to is None else to
    call = f"cannot broadcast {_listed(operands)}" + ("" if to is None else f" to {to}")
    with error_context(call):
        conflict = _first_conflict(operands, result)
    if conflict is None:
        return Shape(result)
    shape, axis = conflict
    if -axis > len(result):
        rule = f"{shape} has more axes than {result}, so its axis {axis} has no partner."
    elif to is None:
        rule = f"On axis {axis}, {result[axis]} and {shape[axis]} differ and neither is 1."
    else:
        rule = f"On axis {axis}, {shape[axis]} cannot stretch to {result[axis]}: only a 1 can."
    rows = operands if to is None else (*operands, to)
    raise ShapeError(f"{call}:\n{_aligned(rows, axis)}\n  {rule}")


@lru_cache(maxsize=1024)
def _fits(operands: _Shapes, to: Sizes | None) -> bool:
    return _first_conflict(operands, _result(operands) if to is None else to) is None


def _result(operands: _Shapes) -> Sizes:
    """On each axis, the first size that is not 1."""
    rank = max(map(len, operands), default=0)
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in operands), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def _first_conflict(operands: _Shapes, result: Sizes) -> tuple[Sizes, int] | None:
    """An operand that does not stretch to `result`, and the axis, counted from the right."""
    for shape in operands:
        if len(shape) > len(result):
            return shape, -len(result) - 1
        for axis in range(-1, -len(shape) - 1, -1):
            if shape[axis] != 1 and not same_count([shape[axis]], [result[axis]]):
                return shape, axis
    return None


def _listed(shapes: Sequence[Sizes]) -> str:
    return " and ".join(map(str, shapes))


def _aligned(shapes: Sequence[Sizes], marked_axis: int | None = None) -> str:
    """The shapes on separate lines, aligned from the right, with a caret under `marked_axis`."""
    widths = {
        axis: max(len(str(shape[axis])) for shape in shapes if len(shape) >= -axis)
        for axis in range(-max(map(len, shapes)), 0)
    }
    total = sum(widths.values()) + 2 * len(widths) + 4
    lines = []
    for shape in shapes:
        cells = ", ".join(str(shape[axis]).rjust(widths[axis]) for axis in range(-len(shape), 0))
        lines.append(f"({cells.lstrip()}".rjust(total - 1) + (",)" if len(shape) == 1 else ")"))
    if marked_axis is not None:
        after = sum(widths[axis] + 2 for axis in range(marked_axis + 1, 0))
        lines.append("^".rjust(total - 1 - after))
    return "\n".join(lines)
