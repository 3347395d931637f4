"""Sliding windows, and putting them back in their places."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple, Self

from ..arguments import Sizes
from ..diagram import Stage, axis_by_axis
from ..errors import ShapeError
from ..factoring import EllipsisAxes
from ..operations import Widths
from ..stored import stored_as
from ..symbolic import is_symbolic, surely_less
from .base import AlongAxes, Axes, AxisByAxis, Steps, mask_shape


@stored_as("window")
class Window(NamedTuple):
    """The windows along one axis. The last window ends exactly where the axis does."""

    axis: int
    size: int
    stride: int
    dilation: int = 1

    @property
    def extent(self) -> int:
        """The length from a window's first element to its last."""
        return (self.size - 1) * self.dilation + 1

    def count_in(self, length: int) -> int:
        return (length - self.extent) // self.stride + 1

    def length_of(self, count: int) -> int:
        return (count - 1) * self.stride + self.extent


@dataclass(frozen=True)
class Windows(AlongAxes):
    """Takes sliding windows.

    Each windowed axis becomes the number of windows, and an axis of the window's size is appended.
    Windows that neither overlap nor leave gaps use a `Regrouping` instead.

    `margins` has the (before, after) padding of each windowed axis. `undo` does not need the
    windows to cover it.
    """

    input_shape: Sizes
    windows: tuple[Window, ...]
    ellipsis: EllipsisAxes | None = None
    names: tuple[str, ...] = ()
    margins: Widths = ()

    @cached_property
    def output_shape(self) -> Sizes:
        counts = list(self.input_shape)
        for window in self.windows:
            counts[window.axis] = window.count_in(counts[window.axis])
        return (*counts, *(window.size for window in self.windows))

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(window.axis for window in self.windows)

    def transposed(self) -> Steps:
        return (Overlapping(self, averages=False),)

    def inverse(self) -> Steps:
        self.undone()  # if the windows also leave gaps, report that instead
        raise ShapeError("its windows overlap. plan.undo(y) averages them.")

    def undone(self) -> Steps:
        margins = self.margins or ((0, 0),) * len(self.windows)
        for window, (before, after) in zip(self.windows, margins, strict=True):
            length = self.input_shape[window.axis]
            if not _covers(window, window.count_in(length), before, length - after):
                cause = (
                    "the stride exceeds the size" if window.dilation == 1 else "they are dilated"
                )
                raise ShapeError(f"some elements are in no window: {cause}.")
        return (Overlapping(self, averages=True),)

    def varying_after(self, varying: Axes) -> Axes:
        added = enumerate(self.axes, len(self.input_shape))
        return varying.union(new for new, axis in added if axis in varying)

    def on_mask(self, varying: Axes) -> tuple["Windows"]:
        windows = (w if w.axis in varying else Window(w.axis, 1, 1) for w in self.windows)
        return (Windows(mask_shape(self.input_shape, varying), tuple(windows)),)

    def with_axes(self, source: int, target: int, count: int, sizes: Sizes) -> Self:
        shift = len(sizes) - count
        return replace(
            self,
            input_shape=self.input_shape[:source] + sizes + self.input_shape[source + count :],
            windows=tuple(
                w._replace(axis=w.axis + shift * (w.axis >= source)) for w in self.windows
            ),
        )

    def with_output_shape(self, shape: Sizes) -> Self:
        rank = len(self.input_shape)
        lengths, windows, margins = list(shape[:rank]), [], []
        for window, size in zip(self.windows, shape[rank:], strict=True):
            if shape[window.axis] != self.output_shape[window.axis]:
                raise ShapeError("the number of windows cannot change.")
            windows.append(_scaled(window, size))
            lengths[window.axis] = windows[-1].length_of(shape[window.axis])
        for old, new, (before, after) in zip(self.windows, windows, self.margins, strict=False):
            margins.append((before * new.size // old.size, after * new.size // old.size))
        return replace(
            self, input_shape=tuple(lengths), windows=tuple(windows), margins=tuple(margins)
        )

    def with_sizes(self, sizes: Mapping[str, int], window: Sizes) -> Self:
        counts = self.output_shape[: len(self.input_shape)]
        return self.with_output_shape(counts + window) if window else self

    def notes(self) -> list[str]:
        _, _, strides, dilations = (", ".join(map(str, x)) for x in zip(*self.windows, strict=True))
        is_dilated = any(window.dilation != 1 for window in self.windows)
        return [f", with stride {strides}" + f" and dilation {dilations}" * is_dilated]

    def stages(self) -> list[Stage]:
        sources = [*range(len(self.input_shape)), *self.axes]
        return [axis_by_axis(self.input_factors, self.output_factors, sources)]


@dataclass(frozen=True)
class Overlapping(AxisByAxis):
    """Puts windows back in their places, for a backward rule (a sum) or `undo` (a mean)."""

    sliding: Windows
    averages: bool
    names = ()

    @property
    def input_shape(self) -> Sizes:
        return self.sliding.output_shape

    @property
    def output_shape(self) -> Sizes:
        return self.sliding.input_shape

    @property
    def windows(self) -> tuple[Window, ...]:
        return self.sliding.windows

    def notes(self) -> list[str]:
        return [f" by {'mean' if self.averages else 'sum'}"]

    def _in_no_plan(self, *_: object, **__: object) -> Steps:
        raise AssertionError("only a backward rule or undo holds this step, and no plan")

    transposed = inverse = on_mask = _in_no_plan


def _scaled(window: Window, size: int) -> Window:
    if size == window.size:
        return window
    if window.dilation != 1:
        raise ShapeError("dilated windows cannot come back with another size.")
    stride, rest = divmod(window.stride * size, window.size)
    if rest or not size:
        raise ShapeError(
            f"windows of {window.size} every {window.stride} came back with size {size}, so their "
            f"stride would be {window.stride * size / window.size:g}. It must stay whole."
        )
    return Window(window.axis, size, stride)


def _covers(window: Window, count: int, start: int, stop: int) -> bool:
    """Whether each position in `range(start, stop)` is surely in a window."""
    _, size, stride, dilation = window
    if (dilation == 1 and stride <= size) or (stride == 1 and surely_less(dilation - 1, count)):
        return True
    if any(map(is_symbolic, (count, start, stop))):
        # With stride 1, one offset within the window may sweep the whole range, as the centre does
        # with "same" padding.
        return stride == 1 and start % dilation == 0 and surely_less(stop - start - 1, count)

    def is_covered(position: int) -> bool:
        first = max(0, -((stride * (count - 1) - position) // dilation))
        places = range(first, min(size, position // dilation + 1))
        return any((position - place * dilation) % stride == 0 for place in places[:stride])

    # Coverage is periodic away from the ends, so only this much of each end needs checking.
    positions, reach = range(start, stop), 2 * stride * dilation
    return all(map(is_covered, chain(positions[:reach], positions[-reach:])))
