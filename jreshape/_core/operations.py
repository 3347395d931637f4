"""The array operations that regroupings and reductions are lowered to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from .arguments import Sizes

ReductionName: TypeAlias = Literal["sum", "mean", "max", "min", "prod", "any", "all"]
Reducer: TypeAlias = str | Callable[[Any, tuple[int, ...]], Any]  # a name, or a user's function
PadMode: TypeAlias = Literal["constant", "edge", "reflect", "wrap"]
Number: TypeAlias = bool | int | float | complex
Widths: TypeAlias = tuple[tuple[int, int], ...]  # before and after, for each axis


class AnyOperation(Protocol):
    @property
    def shape(self) -> Sizes:
        """The shape of the operation's result."""


@dataclass(frozen=True)
class Reshape:
    shape: Sizes


@dataclass(frozen=True)
class Broadcast:
    """A broadcast by NumPy's rule, which aligns the operand's axes from the right."""

    shape: Sizes


@dataclass(frozen=True)
class Transpose:
    shape: Sizes
    axes: tuple[int, ...]


class RealSpan(NamedTuple):
    """Which elements of a padded axis are not padding, after that axis was split into `axes`.

    An element's position in the padded axis is the sum of its indices along `axes`, each times its
    stride. It is real, and not padding, if that position is in `range(start, stop)`.
    """

    axes: tuple[int, ...]
    strides: Sizes
    start: int
    stop: int


@dataclass(frozen=True)
class Reduce:
    """Reduce over `axes`.

    If `real` is given, the operand contains padding that must not count. That padding already holds
    the reduction's neutral value, so `real` is needed only for a mean's divisor, and for ties in
    the gradient of max and min.
    """

    shape: Sizes
    axes: tuple[int, ...]
    reducer: Reducer
    real: tuple[RealSpan, ...] = ()


@dataclass(frozen=True)
class Neutral:
    """Stands for a reduction's identity element, such as -inf for max, until the dtype is known."""

    reduction: str
