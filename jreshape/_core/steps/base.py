"""The interface of a step. A plan gets each feature by combining these methods over its steps."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, TypeAlias, cast

from ..arguments import Sizes
from ..diagram import Stage, axis_by_axis
from ..errors import ShapeError
from ..factoring import EllipsisAxes
from ..operations import AnyOperation, RealSpan, Reducer
from ..provenance import Factor, FactoredShape
from ..stored import stored_as

Axes: TypeAlias = frozenset[int]
Steps: TypeAlias = tuple["Step", ...]
# for each axis, the plan's input axes that it holds whole
Carried: TypeAlias = list[tuple[int, ...]]


class Step(ABC):
    """One step of a plan. Subclasses are frozen dataclasses, stored by class name and fields."""

    if TYPE_CHECKING:  # At run time a property would hide a field of the same name.

        @property
        @abstractmethod
        def input_shape(self) -> Sizes: ...
        @property
        @abstractmethod
        def output_shape(self) -> Sizes: ...
        @property
        @abstractmethod
        def input_factors(self) -> FactoredShape: ...
        @property
        @abstractmethod
        def output_factors(self) -> FactoredShape: ...
        @property
        @abstractmethod
        def moves_data(self) -> bool: ...

    def __init_subclass__(cls) -> None:
        stored_as(cls.__name__.lower())(cls)

    @abstractmethod
    def operations(self) -> Sequence[AnyOperation]:
        """The array operations that compute this step."""

    @abstractmethod
    def transposed(self) -> Steps:
        """The linear transpose, for the gradient. Any reduction is treated as a sum."""

    @abstractmethod
    def inverse(self) -> Steps:
        """The steps that recover the input exactly. If there are none, a ShapeError says why."""

    def undone(self) -> Steps:
        """The steps that `undo` runs. These may exist without an exact inverse, as for overlaps."""
        return self.inverse()

    @abstractmethod
    def varying_after(self, varying: Axes) -> Axes:
        """The output axes along which the padding mask varies, given the input's."""

    @abstractmethod
    def on_mask(self, varying: Axes) -> Steps:
        """The same step, for a mask that has size 1 along all but the `varying` axes."""

    def fused_after(self, earlier: "Step") -> Steps | None:
        """Cheaper steps that equal `earlier` followed by this one, or None if there are none."""
        try:
            return () if earlier.inverse() == (self,) else None
        except ShapeError:
            return None

    @abstractmethod
    def notes(self) -> list[str]:
        """The phrases that this step adds to a plan's description, such as " by max"."""

    @abstractmethod
    def stages(self) -> list[Stage]:
        """The stages that this step adds to a plan's picture."""


class Reducing(Step):
    """A step that runs the `gathering` steps, and then reduces `axes` of their result.

    Padding that the step itself adds does not count in the reduction.
    """

    if TYPE_CHECKING:

        @property
        @abstractmethod
        def reducer(self) -> Reducer: ...
        @property
        @abstractmethod
        def gathering(self) -> Steps: ...
        @property
        @abstractmethod
        def axes(self) -> tuple[int, ...]: ...
        @property
        @abstractmethod
        def real(self) -> tuple[RealSpan, ...]: ...

    @property
    def name(self) -> str:
        if callable(self.reducer):
            return getattr(self.reducer, "__name__", "a function")
        return self.reducer

    @abstractmethod
    def with_keepdims(self) -> Step:
        """The step that puts the reduced `axes` back with size 1, as `keepdims` does."""

    @abstractmethod
    def reduces_along(self, input_axes: Axes) -> bool:
        """Whether the step combines elements from different positions along any of `input_axes`."""

    def inverse(self) -> Steps:
        raise ShapeError("it reduces data.")


class Resizable(Step):
    """A step that `undo` can adapt to a result of another shape."""

    ellipsis: EllipsisAxes | None

    @abstractmethod
    def with_axes(self, source: int, target: int, count: int, sizes: Sizes) -> Self:
        """A copy in which `count` untouched axes are replaced by axes of these `sizes`.

        The axes start at position `source` in the input, and at `target` in the output.
        """

    @abstractmethod
    def carried_after(self, carried: Carried) -> Carried:
        """Given `carried` for this step's input axes, the same for its output axes."""

    @abstractmethod
    def with_input_shape(self, shape: Sizes) -> Self:
        """A copy for this input shape, which may differ only in axes that the step keeps whole."""

    @abstractmethod
    def with_output_shape(self, shape: Sizes) -> Self:
        """A copy that is rescaled to give this output shape."""

    def with_sizes(self, sizes: Mapping[str, int], window: Sizes) -> Self:
        """A copy with new `sizes` for its named factors, and a new `window` size if it has one."""
        return self


class AxisByAxis(Step):
    """A step that neither splits nor merges axes. It lowers to a single operation: itself."""

    if TYPE_CHECKING:

        @property
        @abstractmethod
        def names(self) -> tuple[str, ...]: ...

    @property
    def moves_data(self) -> bool:
        return True

    @property
    def shape(self) -> Sizes:
        return self.output_shape

    @property
    def input_factors(self) -> FactoredShape:
        return self._named(self.input_shape)

    @property
    def output_factors(self) -> FactoredShape:
        return self._named(self.output_shape)

    def operations(self) -> Sequence[AnyOperation]:
        return (self,)

    def varying_after(self, varying: Axes) -> Axes:
        return varying

    def stages(self) -> list[Stage]:
        return [axis_by_axis(self.input_factors, self.output_factors, range(len(self.shape)))]

    def _named(self, shape: Sizes) -> FactoredShape:
        names = self.names + ("",) * len(shape)
        return tuple((Factor(name, size),) for name, size in zip(names, shape, strict=False))


class AlongAxes(AxisByAxis, Resizable):
    """A step that shifts elements along `axes`, and leaves the other axes alone."""

    if TYPE_CHECKING:

        @property
        @abstractmethod
        def axes(self) -> tuple[int, ...]: ...

    def carried_after(self, carried: Carried) -> Carried:
        kept = [() if axis in self.axes else held for axis, held in enumerate(carried)]
        return kept + [()] * (len(self.output_shape) - len(kept))

    def with_input_shape(self, shape: Sizes) -> Self:
        for axis in self.axes:
            if shape[axis] != self.input_shape[axis]:
                raise ShapeError(
                    f"an axis of size {self.input_shape[axis]} cannot change to {shape[axis]}, "
                    "since the plan goes on to pad it or to take windows of it."
                )
        return cast(Self, replace(cast(Any, self), input_shape=shape))


def transposed(steps: Sequence[Step]) -> Steps:
    return tuple(back for step in reversed(steps) for back in step.transposed())


def mask_shape(shape: Sizes, varying: Axes) -> Sizes:
    return tuple(size if axis in varying else 1 for axis, size in enumerate(shape))
