"""An axis as a sequence of factors, each of which knows where it came from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TypeAlias

from ..._core import provenance
from ..._core.arguments import Sizes
from ..._core.descriptions import shape_text
from ..reading.graph import Node, Value


class Origin(IntEnum):
    """How a factor came to be. For one of size 1, this runs from accident to plain intent."""

    PROMOTED = 1  # JAX put it in front, to line up the operands of one call.
    GIVEN = 2  # The data came so, as from a dense layer with one output.
    SHAPED = 3  # A reshape, a slice or keepdims made it.
    INDEXED = 4  # None, expand_dims, an iota or a pattern made it.
    JOINED = 5  # It counts the pieces of a concatenation.


@dataclass(eq=False, slots=True)
class AxisFactor:
    """An axis, or a part of one. Two factors are equal only if they are the same object.

    Attributes:
        maker: The node that made it, or None for an axis of an input.
        name: The one that `named` gave it.
        is_copy: Whether the array is the same at each of its indices.
        whole: The factor that it was split from, if any.
        is_major: Whether it is the slower of the two parts of `whole`.
        like: The factor that it is a slice, a window or a second use of, if any.
        recut: If a reshape cut across factors to make it: all that it made, and all that it cut.
        parts: The ways in which it was split, by the size of the major part.
    """

    size: int
    origin: Origin = Origin.GIVEN
    producer: Node | None = None
    name: str = ""
    is_copy: bool = False
    split_from: "AxisFactor | None" = None
    is_major: bool = False
    derived_from: "AxisFactor | None" = None
    uneven_reshape: "tuple[Axis, Axis] | None" = None
    parts: "dict[int, tuple[AxisFactor, AxisFactor]]" = field(default_factory=dict)

    def split(self, major: int, producer: Node) -> "tuple[AxisFactor, AxisFactor]":
        """Its two parts. Splitting it in the same way again gives the same two."""
        if major not in self.parts:
            self.parts[major] = (
                AxisFactor(major, Origin.SHAPED, producer, "", self.is_copy, self, is_major=True),
                AxisFactor(self.size // major, Origin.SHAPED, producer, "", self.is_copy, self),
            )
        return self.parts[major]

    @property
    def prototype(self) -> "AxisFactor":
        return self.derived_from or self

    @property
    def label(self) -> str:
        """Its name, or else that of the axis that it is a slice of."""
        return self.name or self.prototype.name


Axis: TypeAlias = tuple[AxisFactor, ...]  # The major factor comes first. An axis of size 1 has one.


def sizes_of(factors: Iterable[AxisFactor]) -> Sizes:
    return tuple([factor.size for factor in factors])


def is_uniform(axis: Axis) -> bool:
    """Whether an array cannot vary along `axis`."""
    if len(axis) == 1:
        return axis[0].is_copy or axis[0].size == 1
    return all(factor.is_copy for factor in axis)


def varying_rank(value: Value) -> int:
    """The number of axes along which `value` can vary."""
    return sum([not is_uniform(axis) for axis in value.axes])


def is_iota(axis: Axis) -> bool:
    """Whether it is the axis of an iota, as that of positions is."""
    producer = axis[0].prototype.producer
    return producer is not None and producer.name == "iota"


def origin_at(factor: AxisFactor, node: Node) -> Origin:
    """An axis counts as promoted only in the call that added it. Elsewhere the user added it."""
    if factor.origin == Origin.PROMOTED and factor.producer and factor.producer.site != node.site:
        return Origin.INDEXED
    return factor.origin


def stretch_origin(axis: Axis, node: Node) -> Origin | None:
    """How an axis came to have size 1 in the user's call. None if it has another size there."""
    factor = axis[0]
    if factor.size == 1:
        return origin_at(factor, node)
    if len(axis) == 1 and factor.is_copy and factor.producer and factor.producer.site == node.site:
        return origin_at(factor.prototype, node)
    return None


def is_promoted(value: Value, node: Node) -> bool:
    """Whether JAX put axes in front of `value`, to line it up for `node`."""
    return any(stretch_origin(axis, node) == Origin.PROMOTED for axis in value.axes)


def described(axes: Iterable[Axis]) -> str:
    """A shape with its names, such as "(b*t=8, 3)"."""
    return shape_text(
        tuple(tuple(provenance.Factor(x.label, x.size) for x in axis) for axis in axes)
    )


def before_uneven_reshape(factors: Sequence[AxisFactor]) -> Axis:
    """The factors that a reshape cut across, if these are all that it made of them."""
    made, cut = factors[0].uneven_reshape or ((), ())
    return cut if made == tuple(factors) else tuple(factors)


def regrouped(factors: Sequence[AxisFactor], sizes: Sizes, producer: Node) -> list[Axis]:
    """Deal `factors` out to axes of `sizes`, splitting those that a boundary falls in."""
    factors = before_uneven_reshape(factors)
    pending, axes = list(factors[::-1]), []
    for size in sizes:
        axis: list[AxisFactor] = []
        while size != 1:
            factor = pending.pop()
            if size % factor.size != 0:
                if factor.size % size != 0:  # The boundary cuts across it.
                    made = tuple(AxisFactor(size, Origin.SHAPED, producer) for size in sizes)
                    made[0].uneven_reshape = made, factors
                    return [(factor,) for factor in made]
                factor, rest = factor.split(size, producer)
                pending.append(rest)
            size //= factor.size
            while axis and _can_rejoin(axis[-1], factor) and factor.split_from:
                axis.pop()
                factor = factor.split_from
            axis.append(factor)
        axes.append(tuple(axis))
    return axes


def _can_rejoin(major: AxisFactor, minor: AxisFactor) -> bool:
    """Two wholes may stand for one axis, as those of the queries and of the values do."""
    if major.split_from is None or minor.split_from is None or not major.is_major or minor.is_major:
        return False
    return major.split_from.size == minor.split_from.size == major.size * minor.size
