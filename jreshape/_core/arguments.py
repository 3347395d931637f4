"""Validating users' sizes, axes and options, and converting them to plain Python values.

`4`, `4.0` and `np.int64(4)` are equal as cache keys, so values pass here before any cache.
"""

import operator
import reprlib
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import islice
from typing import Any, Protocol, SupportsIndex, TypeAlias

from .errors import ShapeError
from .symbolic import is_symbolic, surely_less, undecided

MAX_RANK = 256
_NUMBER_TYPES = frozenset((int, float, complex, bool))

Sizes: TypeAlias = tuple[int, ...]
ShapeLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex]


class HasShape(Protocol):
    @property
    def shape(self) -> Iterable[SupportsIndex]: ...


Shaped: TypeAlias = HasShape | ShapeLike


_TRACED = (
    "is traced, and XLA needs its value while tracing. Make it a static argument "
    "(jax.jit(..., static_argnames=...)), or use jrs.reshape_dynamic(x, shape, bound=...)."
)


def as_integer(value: Any, what: str, least: int | None = None) -> int:
    if type(value) is not int:
        if is_tracer(value):
            raise ShapeError(f"{what} {_TRACED}")
        try:
            if isinstance(value, bool):
                raise TypeError
            value = operator.index(value)
        except TypeError:
            raise ShapeError(
                f"{what} must be an integer, got the {type(value).__name__} {reprlib.repr(value)}."
            ) from None
    if least is not None and value < least:
        raise ShapeError(f"{what} must be at least {least}, got {value}.")
    return value


def as_size(value: Any, what: str, least: int = 0) -> int:
    """An integer, or a symbolic size."""
    if not is_symbolic(value):
        return as_integer(value, what, least)
    least = max(least, 0)
    if not surely_less(least - 1, value):
        raise undecided(f"{what}, {value}, is at least {least}", f"{value} >= {least}")
    return value


def as_shape(shape: Any, what: str = "the shape", least: int = 0) -> Sizes:
    """`shape` as a plain tuple of sizes. Pass `least=-1` to allow a size of -1."""
    if isinstance(shape, tuple) and len(shape) <= MAX_RANK:
        for size in shape:
            if type(size) is not int or size < least:
                break
        else:
            return tuple(shape)
    sizes = _entries(shape, what)
    where = f"{what} {reprlib.repr(sizes)}"
    return tuple(as_size(size, f"entry {i} of {where}", least) for i, size in enumerate(sizes))


def shape_of(operand: Any) -> Sizes:
    """`operand.shape` if it has one. Otherwise the operand is itself read as a shape."""
    return as_shape(getattr(operand, "shape", operand))


def shapes_of(operands: Sequence[Any]) -> tuple[Sizes, ...]:
    """The shape of each operand.

    A bare number is refused if another operand is an array: it could mean a scalar or a shape.
    """
    for operand in operands:
        if type(operand) in _NUMBER_TYPES and any(hasattr(other, "shape") for other in operands):
            as_a_shape = f", or ({operand},) for the shape" * (type(operand) is int)
            raise ShapeError(
                f"beside an array, {operand} could be a scalar or a shape. "
                f"Write () for a scalar{as_a_shape}."
            )
    return tuple(map(shape_of, operands))


def as_rank(value: Any, what: str = "the rank") -> int:
    rank = as_integer(value, what, 0)
    if rank > MAX_RANK:
        raise ShapeError(f"{what} is {rank}; jreshape stops at {MAX_RANK} axes.")
    return rank


def as_axis(value: Any, shape: Sizes, what: str = "axis") -> int:
    """A position in `shape`; negative ones count from the end."""
    axis = as_integer(value, what)
    if not -len(shape) <= axis < len(shape):
        raise ShapeError(
            f"{what}={axis} is out of range for the shape {tuple(shape)}, of rank {len(shape)}."
        )
    return axis % len(shape)


def as_choice(value: Any, what: str, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ShapeError(f"{what} must be one of {listed}; got {reprlib.repr(value)}.")
    return value


def as_input_shape(shape: Any) -> Sizes:
    """A plan's input shape, with a hint if the user passed the array instead of its shape."""
    try:
        return as_shape(shape, "the input shape")
    except ShapeError:
        if not getattr(shape, "ndim", 0):
            raise
    raise ShapeError(
        f"a plan takes a shape, and got an array of shape {shape.shape}: pass x.shape."
    )


def is_several(value: object) -> bool:
    """Whether an argument that takes one integer or several was given several."""
    return type(value) is not int and isinstance(value, Iterable) and getattr(value, "ndim", 1) != 0


def _entries(shape: Any, what: str) -> tuple[Any, ...]:
    if is_tracer(shape):
        raise ShapeError(f"{what} {_TRACED}")
    if isinstance(shape, str | bytes | Set | Mapping):
        raise ShapeError(f"{what} must be a sequence of integers, got {reprlib.repr(shape)}.")
    if hasattr(shape, "tolist") and hasattr(shape, "ndim"):
        if shape.ndim > 1:
            raise ShapeError(
                f"{what} must have rank 1, got an array of shape {shape.shape}. If you mean that "
                "shape, pass x.shape."
            )
        as_rank(shape.size, f"the rank of {what}")
        shape = shape.tolist()  # iterating over a JAX array under jit would trace its entries
    entries = tuple(islice(shape, MAX_RANK + 1)) if isinstance(shape, Iterable) else (shape,)
    if len(entries) > MAX_RANK:
        raise ShapeError(f"{what} has more than {MAX_RANK} axes, which is jreshape's limit.")
    return entries


def is_tracer(value: object) -> bool:
    return any(base.__name__ == "Tracer" for base in type(value).__mro__)
