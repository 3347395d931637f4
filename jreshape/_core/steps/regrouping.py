"""The steps that split axes into factors and regroup them, with repeats or a reduction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Self

from ..arguments import Sizes
from ..diagram import Link, Stage, boxes, parts
from ..errors import ShapeError
from ..factoring import Factoring, factors, label, one_axis_each
from ..operations import (
    AnyOperation,
    Broadcast,
    Neutral,
    RealSpan,
    Reduce,
    Reducer,
    Reshape,
    Transpose,
)
from ..provenance import FactoredShape
from .base import Axes, Carried, Reducing, Resizable, Step, Steps
from .padding import Padding


class Regrouping(Factoring, Resizable):
    """A reshape, transpose and broadcast in one. Swapping its two sides gives its inverse."""

    def operations(self) -> Sequence[AnyOperation]:
        output = Reshape(self.output_shape)
        if not self.moves_data and 0 not in self.sizes:
            return [output]
        step = self.without_units().with_neighbours_joined()
        source, target = factors(step.source), factors(step.target)
        kept = [factor for factor in target if factor in source]
        operations: list[AnyOperation] = [Reshape(step.sizes_of(source))]
        if source != kept:
            operations.append(Transpose(step.sizes_of(kept), tuple(map(source.index, kept))))
        if kept != target:
            unit_slots = tuple(step.sizes[factor] if factor in kept else 1 for factor in target)
            operations += [Reshape(unit_slots), Broadcast(step.sizes_of(target))]
        return [*operations, output]

    def transposed(self) -> Steps:
        return (Reduction(self.swapped(), "sum") if self.repeats_data else self.swapped(),)

    def inverse(self) -> Steps:
        if self.repeats_data:
            raise ShapeError("it repeats data. Its backward rule sums.")
        return (self.swapped(),)

    def factors_of(self, input_axes: Axes) -> set[int]:
        return {factor for axis in input_axes for factor in self.source[axis]}

    def varying_after(self, varying: Axes) -> Axes:
        carried = self.factors_of(varying)
        return frozenset(i for i, axis in enumerate(self.target) if carried.intersection(axis))

    def on_mask(self, varying: Axes) -> tuple["Regrouping"]:
        """Drop the factors along which the mask is constant.

        One that shares an output axis with a varying factor is repeated instead.
        """
        needed = self.factors_of(varying).union(
            *(self.target[axis] for axis in self.varying_after(varying))
        )
        smaller = self.without(set(factors(self.source + self.target)) - needed)
        source = tuple(axis if i in varying else () for i, axis in enumerate(self.source))
        return (replace(smaller, source=source),)

    def fused_after(self, earlier: Step) -> Steps | None:
        if isinstance(earlier, Regrouping) and (both := earlier.followed_by(self)):
            # Dropping a factor of size 1 and adding another is still the identity.
            kept = both.without({*both.reduced, *both.repeated})
            return () if kept.source == kept.target and not both.repeats_data else (both,)
        if isinstance(earlier, Reduction) and not self.repeated:
            return earlier.with_regrouping(earlier.regrouping.followed_by(self))
        return None

    def with_axes(self, source: int, target: int, count: int, sizes: Sizes) -> Self:
        new = one_axis_each(range(len(self.sizes), len(self.sizes) + len(sizes)))
        return replace(
            self,
            sizes=self.sizes + sizes,
            source=self.source[:source] + new + self.source[source + count :],
            target=self.target[:target] + new + self.target[target + count :],
            names=self.names + ("",) * len(sizes),
        )

    def carried_after(self, carried: Carried) -> Carried:
        pairs = zip(self.source, carried, strict=True)
        whole = {axis[0]: held for axis, held in pairs if len(axis) == 1}
        return [sum((whole.get(factor, ()) for factor in axis), ()) for axis in self.target]

    def with_input_shape(self, shape: Sizes) -> Self:
        return replace(self, sizes=self._sizes_for(shape))

    def with_output_shape(self, shape: Sizes) -> Self:
        return replace(self, sizes=self.swapped()._sizes_for(shape))

    def _sizes_for(self, input_shape: Sizes) -> Sizes:
        sizes = list(self.sizes)
        for axis, named, size in zip(self.source, self.input_factors, input_shape, strict=True):
            if size != prod(self.sizes_of(axis)):
                if len(axis) != 1:
                    raise ShapeError(
                        f"the axis {label(named)} would have size {size}, and nothing says which "
                        "of its factors changes."
                    )
                sizes[axis[0]] = size
        return tuple(sizes)

    def with_sizes(self, sizes: Mapping[str, int], window: Sizes) -> Self:
        new = dict(zip(self.window_factors, window, strict=False))
        new |= {factor: sizes[name] for factor, name in enumerate(self.names) if name in sizes}
        return replace(self, sizes=tuple(new.get(f, size) for f, size in enumerate(self.sizes)))

    def notes(self) -> list[str]:
        return []

    def stages(self, dropped: str = "drop") -> list[Stage]:
        above, below = parts(self.source), parts(self.target)
        links = (
            Link(f, above.get(f), below.get(f), "repeat" if f not in above else "")
            if f in below
            else Link(f, above[f], None, dropped)
            for f in dict.fromkeys(factors(self.source + self.target))
        )
        return [Stage(boxes(self.input_factors), boxes(self.output_factors), tuple(links))]


@dataclass(frozen=True)
class Reduction(Reducing):
    """A regrouping that reduces the factors that its target lacks.

    `padding` is added first, and does not count in the reduction.
    """

    regrouping: Regrouping
    reducer: Reducer
    padding: Padding | None = None

    @property
    def input_shape(self) -> Sizes:
        return (self.padding or self.regrouping).input_shape

    @property
    def output_shape(self) -> Sizes:
        return self.regrouping.output_shape

    @property
    def input_factors(self) -> FactoredShape:
        return (self.padding or self.regrouping).input_factors

    @property
    def output_factors(self) -> FactoredShape:
        return self.regrouping.output_factors

    @property
    def moves_data(self) -> bool:
        return self.padding is not None or self.regrouping.moves_data

    @cached_property
    def split(self) -> Regrouping:
        """The step before the reduction: it gives each factor of the padded input its own axis."""
        whole = self.regrouping
        if callable(self.reducer):  # as in einops, a function gets all factors, reduced ones last
            return replace(whole, target=one_axis_each([*factors(whole.target), *whole.reduced]))
        # Reducing a factor of size 1 still sets the dtype, as in `any` or the mean of integers.
        simple = whole.without_units(keep=whole.reduced).with_neighbours_joined()
        return replace(simple, target=one_axis_each(factors(simple.source)))

    @cached_property
    def merge(self) -> Regrouping:
        """The step after the reduction: it groups the remaining factors into the output's axes."""
        kept = [f for f in factors(self.split.target) if f not in self.regrouping.reduced]
        target = tuple(tuple(f for f in axis if f in kept) for axis in self.regrouping.target)
        return replace(self.split, source=one_axis_each(kept), target=target)

    @property
    def gathering(self) -> Steps:
        return (*self._paddings, self.split)

    @cached_property
    def axes(self) -> tuple[int, ...]:
        order = factors(self.split.target)
        return tuple(axis for axis, factor in enumerate(order) if factor in self.regrouping.reduced)

    @property
    def real(self) -> tuple[RealSpan, ...]:
        def span(padding: Padding, axis: int) -> RealSpan:
            split_into = self.split.source[axis]
            sizes, order = self.split.sizes_of(split_into), factors(self.split.target)
            strides = tuple(prod(sizes[i + 1 :]) for i in range(len(sizes)))
            return padding.real_span(axis, map(order.index, split_into), strides)

        return tuple(span(padding, axis) for padding in self._paddings for axis in padding.axes)

    @property
    def _paddings(self) -> tuple[Padding, ...]:
        return (self.padding,) if self.padding else ()

    def with_keepdims(self) -> Step:
        kept = (() if axis in self.axes else f for axis, f in enumerate(self.split.target))
        return replace(self.split, source=self.merge.target, target=tuple(kept))

    def reduces_along(self, input_axes: Axes) -> bool:
        reduced = self.regrouping.factors_of(input_axes).intersection(self.regrouping.reduced)
        return any(size != 1 for size in self.regrouping.sizes_of(reduced))

    def operations(self) -> Sequence[AnyOperation]:
        return [
            *(replace(padding, value=Neutral(self.name)) for padding in self._paddings),
            *self.split.operations(),
            Reduce(self.merge.input_shape, self.axes, self.reducer, self.real),
            *self.merge.operations(),
        ]

    def transposed(self) -> Steps:
        return (self.regrouping.swapped(), *(self.padding.transposed() if self.padding else ()))

    def varying_after(self, varying: Axes) -> Axes:
        return self.regrouping.varying_after(varying)

    def on_mask(self, varying: Axes) -> Steps:
        """A result is real if any element of its group is."""
        (regrouping,) = self.regrouping.on_mask(varying)
        kept = one_axis_each(f for f in factors(regrouping.source) if f not in regrouping.reduced)
        return (
            *(self.padding.on_mask(varying) if self.padding else ()),
            Reduction(replace(regrouping, target=kept), "any"),
            replace(regrouping, source=kept),
        )

    def fused_after(self, earlier: Step) -> Steps | None:
        if isinstance(earlier, Regrouping) and not earlier.repeated and not self.padding:
            return self.with_regrouping(earlier.followed_by(self.regrouping))
        return None

    def with_regrouping(self, fused: Regrouping | None) -> Steps | None:
        # Keep a factor to reduce: even one of size 1 sets the result's dtype.
        if callable(self.reducer) or fused is None or not fused.reduced or fused.repeated:
            return None
        return (replace(self, regrouping=fused),)

    def notes(self) -> list[str]:
        return [f" by {self.name}", *(self.padding.notes() if self.padding else ())]

    def stages(self) -> list[Stage]:
        return [
            *(self.padding.stages() if self.padding else ()),
            *self.regrouping.stages(self.name),
        ]
