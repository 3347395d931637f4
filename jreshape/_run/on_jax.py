"""A program as plain JAX primitives, with the sharding of every result stated."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from functools import partial
from typing import assert_never, cast

import jax
from jax import lax
from jax.sharding import NamedSharding

from .._core import operations as ops
from .._core.arguments import Sizes
from .._core.program import Program
from .._core.provenance import ScopeName
from .._core.sharding import reshape_layout, spread_layout
from .._core.steps import Cropping, Operation, Overlapping, Padding, Placement, Pooling, Windows
from . import padding, pooling, reductions, windows
from .placement import (
    OutSharding,
    explicit_sharding,
    layout_of,
    must_move,
    place,
    resolve,
    restricted,
    split_along,
    summed_over_devices,
    whole_along,
    with_layout,
)
from .platforms import Function


class FastPath(ABC):
    """A faster replacement for some of a program's operations. They are all in `fast/`."""

    @abstractmethod
    def run(self, x: jax.Array, segment: "Segment") -> jax.Array: ...


def run_jax(program: Program, x: jax.Array) -> jax.Array:
    with jax.named_scope(ScopeName.of(program.provenance)):
        return run_unnamed(program, x)


def run_unnamed(program: Program, x: jax.Array) -> jax.Array:
    """Run without a `named_scope`, as part of a larger call that has one."""
    return run_operations(program.operations, program.provenance.description, x)


def run_operations(
    operations: Sequence[Operation | FastPath], description: str, x: jax.Array
) -> jax.Array:
    pending: list[Operation | FastPath] = []
    for operation in operations:
        pending.append(operation)
        if isinstance(operation, Placement):
            x = Segment(x, pending).run(x)
            pending = []
    return Segment(x, pending).run(x, description) if pending else x


class Segment:
    """The operations up to the next `Placement`, or up to the end.

    They may move data between devices only if they end in a `Placement`.
    """

    def __init__(self, x: jax.Array, operations: Sequence[Operation | FastPath]) -> None:
        self.operations = operations
        self.input_sharding = explicit_sharding(x)
        self.lost_splits: list[Hashable] = []  # mesh axes along which data had to move
        self.wanted: NamedSharding | None = None
        self.wanted_type: NamedSharding | None = None  # `wanted` without its Auto mesh axes
        if operations and isinstance(last := operations[-1], Placement):
            self.output_shape = last.shape
            self.wanted = resolve(cast(OutSharding, last.sharding), last.shape, x)
            if self.wanted and self.wanted.mesh.explicit_axes:
                self.wanted_type = restricted(self.wanted, self.wanted.mesh.explicit_axes)

    def run(self, x: jax.Array, description: str = "") -> jax.Array:
        for operation in self.operations:
            x = self._apply(operation, x)
        if self.input_sharding and self.lost_splits and not self.wanted:
            raise must_move(
                description, self.input_sharding, self.lost_splits[0], self._suggested_specs(x)
            )
        return x

    def _apply(self, operation: Operation | FastPath, x: jax.Array) -> jax.Array:
        if self.input_sharding and not _commutes_with_a_sum(operation):
            x = summed_over_devices(x)
        match operation:
            case ops.Reshape():
                return lax.reshape(
                    x, operation.shape, out_sharding=self._reshape_sharding(x, operation)
                )
            case ops.Transpose():
                return lax.transpose(x, operation.axes)
            case ops.Broadcast():
                shape = operation.shape
                kept = range(len(shape) - x.ndim, len(shape))
                return lax.broadcast_in_dim(
                    x, shape, kept, out_sharding=self._broadcast_sharding(x, shape)
                )
            case ops.Reduce():
                return reduce_sharded(operation, x)
            case Padding():
                function = partial(padding.pad_jax, operation)
                return self._along_axes(function, operation.axes, operation, x)
            case Cropping():
                function = partial(padding.crop_jax, operation)
                return self._along_axes(function, operation.padding.axes, operation, x)
            case Windows():
                return self.along_windows(partial(windows.slide_jax, operation), operation, x)
            case Overlapping():
                return self.along_windows(partial(windows.overlap_jax, operation), operation, x)
            case Pooling():
                return self.along_windows(partial(pooling.pool_jax, operation), operation, x)
            case FastPath():
                return operation.run(x, self)
            case Placement():
                assert self.wanted is not None
                return place(x, self.wanted)
            case _:
                assert_never(operation)

    def _reshape_sharding(self, x: jax.Array, operation: ops.Reshape) -> NamedSharding | None:
        if self.wanted_type and operation is self.operations[-2]:
            return self.wanted_type
        # Even a replicated `x` needs one: under `vmap`, its batch axis may be sharded.
        if not (sharding := self.input_sharding and jax.typeof(x).sharding):
            return None
        layout, lost = reshape_layout(
            x.shape, layout_of(sharding), operation.shape, sharding.mesh.shape
        )
        self.lost_splits += lost
        return with_layout(sharding, layout)

    def _broadcast_sharding(self, x: jax.Array, shape: Sizes) -> NamedSharding | None:
        """Shard the new axes at once. Resharding later would put an all-gather in the gradient."""
        if (wanted := self.wanted_type) is None:
            return None
        layout, _ = reshape_layout(self.output_shape, layout_of(wanted), shape, wanted.mesh.shape)
        own = ((),) * (len(shape) - x.ndim) + layout_of(jax.typeof(x).sharding)
        taken = {name for names in own for name in names}
        free = (tuple(name for name in names if name not in taken) for names in layout)
        return with_layout(wanted, [old or new for old, new in zip(own, free, strict=True)])

    def along_windows(
        self, function: Function, operation: Windows | Overlapping | Pooling, x: jax.Array
    ) -> jax.Array:
        """`function(x)`, which computes `operation`, with the windows' axes unsharded."""
        sliding = operation if isinstance(operation, Windows) else operation.sliding
        axes = [*sliding.axes, *range(len(sliding.input_shape), x.ndim)]
        return self._along_axes(function, axes, operation, x)

    def _along_axes(
        self,
        function: Function,
        axes: Sequence[int],
        operation: Operation,
        x: jax.Array,
    ) -> jax.Array:
        """`function(x)`, which shifts elements along `axes`. Only the other axes stay sharded."""
        if not self.input_sharding:
            return function(x)
        self.lost_splits += split_along(x, axes)
        x = whole_along(x, axes)
        sharding, rank = jax.typeof(x).sharding, len(operation.shape)
        layout = (layout_of(sharding) + ((),) * rank)[:rank]
        return _with_auto_sharding(function, x, with_layout(sharding, layout))

    def _suggested_specs(self, result: jax.Array) -> str:
        """Values of `out_sharding` to suggest. The first shards as finely as the input was."""
        gathered = jax.typeof(result).sharding
        layout = spread_layout(
            result.shape, layout_of(gathered), self.lost_splits, gathered.mesh.shape
        )
        if layout == layout_of(gathered):
            return repr(gathered.spec)
        return f"{with_layout(gathered, layout).spec!r} or out_sharding={gathered.spec!r}"


def reduce_sharded(operation: ops.Reduce, x: jax.Array) -> jax.Array:
    reduce = partial(reductions.reduce_jax, operation)
    # JAX cannot differentiate a product while any mesh axis on its operand is explicit.
    return (
        reduce_with_auto_sharding(reduce, operation, x)
        if operation.reducer == "prod"
        else reduce(x)
    )


def reduce_with_auto_sharding(reduce: Function, operation: ops.Reduce, x: jax.Array) -> jax.Array:
    if (sharding := explicit_sharding(x)) is None:
        return reduce(x)
    kept = [names for axis, names in enumerate(layout_of(sharding)) if axis not in operation.axes]
    return _with_auto_sharding(reduce, x, with_layout(sharding, kept))


def _with_auto_sharding(function: Function, x: jax.Array, result: NamedSharding) -> jax.Array:
    """Run `function` as on an Auto mesh, where no primitive needs its sharding stated."""
    return jax.sharding.auto_axes(function, axes=result.mesh.explicit_axes, out_sharding=result)(x)


def _commutes_with_a_sum(operation: Operation | FastPath) -> bool:
    return isinstance(operation, ops.Reshape | ops.Transpose | Placement) or (
        isinstance(operation, ops.Reduce) and operation.reducer == "sum" and not operation.real
    )
