"""Sliding windows that are reduced as they are taken, so that none is stored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..arguments import Sizes
from ..diagram import Stage
from ..factoring import factors, one_axis_each
from ..operations import AnyOperation, Neutral, RealSpan, Reduce
from .base import Axes, AxisByAxis, Reducing, Step, Steps, transposed
from .padding import Padding
from .regrouping import Reduction, Regrouping
from .windows import Window, Windows


@dataclass(frozen=True)
class Pooling(AxisByAxis, Reducing):
    """Reduces each window.

    `padding` is added first, and does not count in the reduction. No window is all padding.
    """

    sliding: Windows
    reducer: str
    padding: Padding | None = None
    names = ()

    @property
    def input_shape(self) -> Sizes:
        return (self.padding or self.sliding).input_shape

    @property
    def output_shape(self) -> Sizes:
        return self.sliding.output_shape[: len(self.input_shape)]

    @property
    def windows(self) -> tuple[Window, ...]:
        return self.sliding.windows

    @property
    def gathering(self) -> Steps:
        return (self.padding, self.sliding) if self.padding else (self.sliding,)

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(len(self.input_shape), len(self.sliding.output_shape)))

    @property
    def real(self) -> tuple[RealSpan, ...]:
        return tuple(
            self.padding.real_span(window.axis, (window.axis, inner), window[2:])
            for window, inner in zip(self.windows, self.axes, strict=True)
            if self.padding and window.axis in self.padding.axes
        )

    def unfused(self) -> Sequence[AnyOperation]:
        """Equivalent operations that build all windows and then reduce them, for the exporters."""
        padding = [replace(self.padding, value=Neutral(self.reducer))] if self.padding else []
        return [*padding, self.sliding, Reduce(self.shape, self.axes, self.reducer, self.real)]

    def with_keepdims(self) -> Step:
        return replace(
            self._reduction.swapped(), target=self._reduction.target + ((),) * len(self.axes)
        )

    def reduces_along(self, input_axes: Axes) -> bool:
        return any(window.size != 1 and window.axis in input_axes for window in self.windows)

    def transposed(self) -> Steps:
        return (self._reduction.swapped(), *transposed(self.gathering))

    def on_mask(self, varying: Axes) -> Steps:
        padding = self.padding.on_mask(varying) if self.padding else ()
        return (*padding, Pooling(*self.sliding.on_mask(varying), "any"))

    def notes(self) -> list[str]:
        sizes = ", ".join(str(window.size) for window in self.windows)
        notes = (note for step in self.gathering for note in step.notes())
        return [f" by {self.reducer} of {sizes}", *notes]

    def stages(self) -> list[Stage]:
        gathering = [stage for step in self.gathering for stage in step.stages()]
        return [*gathering, *self._reduction.stages(self.reducer)]

    @property
    def _reduction(self) -> Regrouping:
        """The regrouping that drops the axes within each window."""
        sizes = self.sliding.output_shape
        axes = one_axis_each(range(len(sizes)))
        return Regrouping(sizes, axes, axes[: len(self.input_shape)], ("",) * len(sizes))


def pooled(windows: Step, later: Step) -> Steps | None:
    """Fuse windows with a `later` reduction over exactly the axes within each window.

    The result is a pooling and a regrouping, or None if the two steps are anything else.
    """
    if not (isinstance(windows, Windows) and isinstance(later, Reduction)):
        return None
    whole, rank = later.regrouping, len(windows.input_shape)
    if callable(later.reducer) or later.padding or [*whole.reduced] != factors(whole.source[rank:]):
        return None
    return Pooling(windows, later.reducer), replace(
        whole, source=whole.source[:rank], ellipsis=None
    )
