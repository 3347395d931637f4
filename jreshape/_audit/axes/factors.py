"""An axis is a sequence of factors, and each factor records where it came from.

After `x.reshape(b * t, d)`, the first axis has two factors: the axes `b` and `t` of `x`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TypeAlias

from ..._core import provenance
from ..._core.arguments import Sizes
from ..._core.descriptions import shape_text
from ..reading.graph import Node, Value


class Origin(IntEnum):
    """How a factor was made. The higher the value, the likelier that a size of 1 is deliberate."""

    PROMOTED = 1  # Broadcasting added it in front of an operand of lower rank.
    GIVEN = 2  # It is an axis of an input, or of a layer's outputs.
    SHAPED = 3  # A reshape, a slice or keepdims made it.
    INDEXED = 4  # None, expand_dims, an iota or a pattern made it.
    JOINED = 5  # It counts the pieces of a concatenation.


@dataclass(eq=False, slots=True)
class AxisFactor:
    """An axis, or a part of one. Two factors are equal only if they are the same object.

    Attributes:
        producer: The node that made the factor, or None for an axis of an input.
        name: The name that `named` gave it.
        is_copy: Whether the array repeats along it, as after a broadcast or a tile.
        split_from: The factor that it is a part of, if any.
        is_major: Whether it is the outer of the two parts of `split_from`, as `h` is in `(h d)`.
        derived_from: The factor that it is a slice, a padding or a second use of, if any.
        uneven_reshape: Set by a reshape that neither splits nor merges whole factors, such as
            (2, 3) to (3, 2). It holds the new factors and then the old ones.
        parts: The splits of this factor so far, by the size of the major part.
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
        """The major and the minor part. The same split always returns the same two objects."""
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
        """The factor's name, or else the name of the factor that it is derived from."""
        return self.name or self.prototype.name


# The major factor comes first. An axis of size 1 has one factor too.
Axis: TypeAlias = tuple[AxisFactor, ...]


def sizes_of(factors: Iterable[AxisFactor]) -> Sizes:
    return tuple([factor.size for factor in factors])


def is_uniform(axis: Axis) -> bool:
    """Whether an array is constant along `axis`, because that has size 1 or holds copies."""
    if len(axis) == 1:
        return axis[0].is_copy or axis[0].size == 1
    return all(factor.is_copy for factor in axis)


def varying_rank(value: Value) -> int:
    """The number of axes along which `value` can vary."""
    return sum([not is_uniform(axis) for axis in value.axes])


def is_iota(axis: Axis) -> bool:
    """Whether `axis` comes from an iota, such as `jnp.arange(n)` for the positions."""
    producer = axis[0].prototype.producer
    return producer is not None and producer.name == "iota"


def origin_at(factor: AxisFactor, node: Node) -> Origin:
    """The origin of `factor`, as `node` sees it.

    An axis counts as promoted only in the call that added it. To a later call, it is an axis that
    the user added.
    """
    if factor.origin == Origin.PROMOTED and factor.producer and factor.producer.site != node.site:
        return Origin.INDEXED
    return factor.origin


def stretch_origin(axis: Axis, node: Node) -> Origin | None:
    """The origin of an axis that had size 1 when the user passed it to `node`, or else None."""
    factor = axis[0]
    if factor.size == 1:
        return origin_at(factor, node)
    if len(axis) == 1 and factor.is_copy and factor.producer and factor.producer.site == node.site:
        return origin_at(factor.prototype, node)
    return None


def is_promoted(value: Value, node: Node) -> bool:
    """Whether broadcasting added axes in front of `value`, as in `matrix + value`."""
    return any(stretch_origin(axis, node) == Origin.PROMOTED for axis in value.axes)


def described(axes: Iterable[Axis]) -> str:
    """A shape with its names, such as "(b*t=8, 3)"."""
    return shape_text(
        tuple(tuple(provenance.Factor(x.label, x.size) for x in axis) for axis in axes)
    )


def before_uneven_reshape(factors: Sequence[AxisFactor]) -> Axis:
    """The factors that an uneven reshape turned into exactly `factors`, or else `factors`."""
    made, cut = factors[0].uneven_reshape or ((), ())
    return cut if made == tuple(factors) else tuple(factors)


def regrouped(factors: Sequence[AxisFactor], sizes: Sizes, producer: Node) -> list[Axis]:
    """Group `factors` into axes of `sizes`. A factor that straddles two axes is split."""
    factors = before_uneven_reshape(factors)
    pending, axes = list(factors[::-1]), []
    for size in sizes:
        axis: list[AxisFactor] = []
        while size != 1:
            factor = pending.pop()
            if size % factor.size != 0:
                if factor.size % size != 0:  # The reshape is uneven.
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
    """Whether two neighbouring factors are the major and the minor part of one axis.

    They may come from different axes of equal size. In attention, for example, the heads come from
    the queries and the features from the values.
    """
    if major.split_from is None or minor.split_from is None or not major.is_major or minor.is_major:
        return False
    return major.split_from.size == minor.split_from.size == major.size * minor.size
