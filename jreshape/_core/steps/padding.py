"""Adding elements to the ends of axes, and cutting them off."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from ..arguments import Sizes
from ..diagram import Box, Link, Stage, boxes
from ..errors import ShapeError
from ..factoring import EllipsisAxes
from ..operations import Neutral, Number, PadMode, RealSpan, Widths
from ..symbolic import exact_quotient, ratio
from .base import AlongAxes, Axes, AxisByAxis, Step, Steps, mask_shape


@dataclass(frozen=True)
class Padding(AlongAxes):
    """Pads as `numpy.pad` does.

    In constant mode with no `value` it adds zeros that are not data: reductions skip them.

    A plan's mask is False for every added element, even a copy. So do not build a step that only
    moves elements from a padding and a cropping: its mask would be wrong.
    """

    input_shape: Sizes
    widths: Widths
    names: tuple[str, ...] = ()
    mode: PadMode = "constant"
    value: Number | Neutral | None = field(default=None, compare=False)
    ellipsis: EllipsisAxes | None = None
    # Equality uses this instead of `value`, because 0.0 == -0.0 and NaN != NaN.
    _value_text: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_value_text", repr(self.value))

    @cached_property
    def output_shape(self) -> Sizes:
        return tuple(
            size + sum(pair) for size, pair in zip(self.input_shape, self.widths, strict=True)
        )

    @cached_property
    def axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, pair in enumerate(self.widths) if pair != (0, 0))

    @property
    def is_data(self) -> bool:
        """Whether the user chose what the padding holds, so that reductions count it."""
        return self.mode != "constant" or self.value is not None

    def without_value(self) -> "Padding":
        """The same widths, with no stated value."""
        return replace(self, mode="constant", value=None)

    def around(self, inner: "Padding") -> "Padding":
        """One padding that adds the widths of both."""
        pairs = zip(inner.widths, self.widths, strict=True)
        return replace(inner, widths=tuple((a + c, b + d) for (a, b), (c, d) in pairs))

    def real_span(self, axis: int, split_into: Iterable[int], strides: Sizes) -> RealSpan:
        """Where the input lies in a padded axis, once that has been split into these axes."""
        start = self.widths[axis][0]
        return RealSpan(tuple(split_into), strides, start, start + self.input_shape[axis])

    def along(self, varying: Axes) -> "Padding":
        """This padding restricted to the `varying` axes, for a mask of size 1 along the others."""
        widths = tuple(pair if axis in varying else (0, 0) for axis, pair in enumerate(self.widths))
        return Padding(mask_shape(self.input_shape, varying), widths)

    def transposed(self) -> Steps:
        return (Cropping(self),)

    def inverse(self) -> Steps:
        return (Cropping(self.without_value()),)

    def varying_after(self, varying: Axes) -> Axes:
        return varying.union(self.axes)

    def on_mask(self, varying: Axes) -> Steps:
        """Pad only the `varying` axes. The caller masks the other padded axes itself."""
        return (self.along(varying),) * bool(varying.intersection(self.axes))

    def with_axes(self, source: int, target: int, count: int, sizes: Sizes) -> Self:
        stop = source + count
        return replace(
            self,
            input_shape=self.input_shape[:source] + sizes + self.input_shape[stop:],
            widths=self.widths[:source] + ((0, 0),) * len(sizes) + self.widths[stop:],
            names=self.names[:source] + ("",) * len(sizes) + self.names[stop:],
        )

    def with_output_shape(self, shape: Sizes) -> Self:
        """Scale the padding with the output. The unpadded length is rounded up."""
        lengths, widths = list(shape), list(self.widths)
        for axis in self.axes:
            up, down = ratio(shape[axis], self.output_shape[axis])
            lengths[axis] = (self.input_shape[axis] * up + down - 1) // down
            leading = self.widths[axis][0]
            before = 0 if leading == 0 else exact_quotient([leading, up], [down])
            if before is None:
                raise ShapeError(
                    f"at {up}/{down} of the scale, the {leading} of padding before axis {axis} "
                    "would not stay whole, so the result would be shifted. Choose a leading "
                    f"padding that is a multiple of {down}."
                )
            widths[axis] = before, shape[axis] - before - lengths[axis]
        return replace(self, input_shape=tuple(lengths), widths=tuple(widths))

    def notes(self) -> list[str]:
        return [f", padded to {self.output_shape}"]

    def stages(self, note: str = "") -> list[Stage]:
        note = note or ("pad" if self.mode == "constant" else self.mode)
        above, below, links = boxes(self.input_factors), [], []
        for axis, whole in enumerate(boxes(self.output_factors)):
            start, end = ([f"+{width}"] * (width != 0) for width in self.widths[axis])
            parts = (*start, above[axis].label, *end)
            below.append(Box(whole.label, parts))
            links += [
                Link(axis, (axis, 0), (axis, part))
                if part == len(start)
                else Link(axis, None, (axis, part), note, is_padding=True)
                for part in range(len(parts))
            ]
        return [Stage(above, tuple(below), tuple(links))]


@dataclass(frozen=True)
class Cropping(AxisByAxis):
    """Removes what `padding` adds.

    If the padding copies elements, as "edge" does, this is its transpose: each copy is added back
    to the element that it came from.
    """

    padding: Padding

    @property
    def input_shape(self) -> Sizes:
        return self.padding.output_shape

    @property
    def output_shape(self) -> Sizes:
        return self.padding.input_shape

    @property
    def names(self) -> tuple[str, ...]:
        return self.padding.names

    def transposed(self) -> Steps:
        return (self.padding,)

    def inverse(self) -> Steps:
        raise ShapeError('it drops data, as remainder="drop" and the inverse of padding do.')

    def on_mask(self, varying: Axes) -> Steps:
        return tuple(back for step in self.padding.on_mask(varying) for back in step.inverse())

    def fused_after(self, earlier: Step) -> Steps | None:
        cancels = isinstance(earlier, Padding) and earlier.widths == self.padding.widths
        return () if cancels else None

    def notes(self) -> list[str]:
        return [f", cropped from {self.input_shape} to {self.output_shape}"]

    def stages(self) -> list[Stage]:
        return [stage.upside_down() for stage in self.padding.stages("crop")]
