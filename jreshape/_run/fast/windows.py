"""Fast paths for taking sliding windows, and above all for adding them back (overlap-add)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._core.arguments import Sizes
from ..._core.steps import Overlapping, Padding, Window, Windows
from .. import windows
from ..dtypes import accumulator
from ..on_jax import FastPath, Segment
from ..padding import pad_jax
from ..platforms import Function, Platform
from ..pooling import simplified_windows
from .fusion_barrier import unfused_reshape
from .pooling import LARGEST_WINDOW

# A block is a part of a window that is one stride long. Each is unrolled into the compiled code.
_MOST_CPU_BLOCKS, _MOST_GPU_BLOCKS = 16, 128


@dataclass(frozen=True)
class FastWindows(FastPath):
    """`padding` comes first, in a mode such as "reflect". It is read in place, and never stored."""

    operation: Windows | Overlapping
    platform: Platform
    padding: Padding | None = None

    def run(self, x: jax.Array, segment: Segment) -> jax.Array:
        return segment.along_windows(self._run, self.operation, x)

    def _run(self, x: jax.Array) -> jax.Array:
        operation = self.operation
        sliding = operation if isinstance(operation, Windows) else operation.sliding
        along = simplified_windows(sliding)
        if self.platform == "cpu":
            take, add = partial(_gathered_whole, along), _added_on_cpu
        else:
            take, add = partial(windows.slide_jax, sliding, padding=self.padding), _added_on_gpu
        shape = x.shape  # The JVP rule outlives the trace, so it must not close over the tracer.

        def add_back(y: jax.Array) -> jax.Array:
            total = add(along, y.astype(accumulator(y.dtype)))
            if self.padding:
                unpadded = jnp.zeros_like(total, shape=shape)
                (total,) = jax.linear_transpose(partial(pad_jax, self.padding), unpadded)(total)
            return total.astype(y.dtype)

        if isinstance(operation, Windows):
            return _with_gradient_by(take, add_back, x)
        return windows.overlap_jax(operation, x, partial(_with_gradient_by, add_back, take))


def _with_gradient_by(forward: Function, backward: Function, x: jax.Array) -> jax.Array:
    """`forward(x)` for a linear function, with `backward` as its gradient.

    The tangent is the transpose of `backward`. Unlike a `custom_vjp`, that keeps forward mode.
    """
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return forward(x)
    function = jax.custom_jvp(lambda x: forward(x))

    @function.defjvp
    def _(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
        y = function(*primals)
        return y, jax.linear_transpose(backward, y)(*tangents)[0]

    return function(x)


def _gathered_whole(along: tuple[Window, ...], x: jax.Array) -> jax.Array:
    """Each window is gathered as one slice."""
    for window in along:
        axis = window.axis
        starts = windows.safe_indices(_starts(window.count_in(x.shape[axis]), window.stride), x)
        numbers = lax.GatherDimensionNumbers(_all_but([axis], x.ndim + 1), (), (axis,))
        one_window = (*x.shape[:axis], window.size, *x.shape[axis + 1 :])
        x = lax.gather(x, starts, numbers, one_window, mode="promise_in_bounds")
        x = jnp.moveaxis(x, axis + 1, -1)
    return x


def _added_on_cpu(along: tuple[Window, ...], y: jax.Array) -> jax.Array:
    for window in reversed(along):
        parts = jnp.moveaxis(y, -1, window.axis + 1)
        if _blocks(window) <= _MOST_CPU_BLOCKS and window.stride <= window.size:
            y = _added_by_blocks(window, parts, unfused_reshape)
        else:
            y = _scattered_whole(window, parts)
    return y


def _added_on_gpu(along: tuple[Window, ...], y: jax.Array) -> jax.Array:
    """Each branch compiles to one kernel. None uses a scatter, so all are deterministic."""
    if prod(window.size for window in along) <= LARGEST_WINDOW:
        return _added_by_offsets(along, y)
    rank = y.ndim - len(along)
    spread = [(0, 0, 0)] * rank + [(0, 0, window.dilation - 1) for window in along]
    y = lax.pad(y, np.zeros((), y.dtype), spread)
    along = tuple(Window(window.axis, window.extent, window.stride) for window in along)
    if [window.axis for window in along] == [rank - 1] and _blocks(along[0]) <= _MOST_GPU_BLOCKS:
        return _added_by_blocks(along[0], y, lax.reshape)
    return _gathered_and_added(along, y)


def _added_by_offsets(along: tuple[Window, ...], y: jax.Array) -> jax.Array:
    """For each offset within a window, space its elements one stride apart and shift them to it."""

    def spread(offset: tuple[int, ...]) -> jax.Array:
        widths = [(0, 0, 0)] * (y.ndim - len(along))
        for (axis, size, stride, dilation), i in zip(along, offset, strict=True):
            widths[axis] = i * dilation, (size - 1 - i) * dilation, stride - 1
        return lax.pad(y[(..., *offset)], np.zeros((), y.dtype), widths)

    return reduce(jnp.add, map(spread, product(*(range(window.size) for window in along))))


def _added_by_blocks(
    window: Window, parts: jax.Array, reshape: Callable[[jax.Array, Sizes], jax.Array]
) -> jax.Array:
    """Sum shifted slices: block `i` of window `n` goes to block `n + i` of the result."""
    axis, size, stride, _ = window
    count, blocks = parts.shape[axis], _blocks(window)

    def shifted_block(i: int) -> jax.Array:
        block = lax.slice_in_dim(parts, i * stride, min((i + 1) * stride, size), axis=axis + 1)
        widths = [(0, 0, 0)] * parts.ndim
        widths[axis : axis + 2] = (i, blocks - 1 - i, 0), (0, stride - block.shape[axis + 1], 0)
        return lax.pad(block, np.zeros((), parts.dtype), widths)

    rows = reduce(jnp.add, map(shifted_block, range(blocks)))
    total = reshape(rows, windows.with_length(parts.shape, axis, (count + blocks - 1) * stride))
    return lax.slice_in_dim(total, 0, window.length_of(count), axis=axis)


def _gathered_and_added(along: tuple[Window, ...], y: jax.Array) -> jax.Array:
    """Each position fetches its element from every window that may hold it."""
    order = sorted(range(len(along)), key=lambda i: along[i].axis)
    rank, lengths = y.ndim - len(along), [along[i].length_of(y.shape[along[i].axis]) for i in order]
    shape = (*lengths, *(_blocks(along[i]) for i in order))
    numbers, offsets, is_held = [], [], jnp.ones(shape, bool)
    for position_axis, i in enumerate(order):
        axis, size, stride, _ = along[i]
        block = lax.broadcasted_iota(np.int32, shape, len(along) + position_axis)
        quotient, remainder = (
            lax.broadcast_in_dim(part, shape, [position_axis])
            for part in _divided(lengths[position_axis], stride)
        )
        numbers.append(quotient - block)
        offsets.append(remainder + block * stride)
        is_held &= (numbers[-1] >= 0) & (numbers[-1] < y.shape[axis]) & (offsets[-1] < size)
    axes = (*(along[i].axis for i in order), *(rank + i for i in order))
    gathered = lax.gather(
        y,
        jnp.stack(numbers + offsets, -1),
        lax.GatherDimensionNumbers(_all_but(axes, y.ndim), tuple(sorted(axes)), axes),
        [1 if axis in axes else size for axis, size in enumerate(y.shape)],
        mode="clip",
    )
    is_held = lax.broadcast_in_dim(is_held, gathered.shape, sorted(axes))
    return jnp.where(is_held, gathered, np.zeros((), y.dtype)).sum(range(rank, y.ndim))


def _divided(length: int, stride: int) -> list[jax.Array]:
    """`divmod(arange(length), stride)` with no division, which XLA would not fuse."""
    rows = -(-length // stride), stride
    return [lax.broadcasted_iota(np.int32, rows, axis).ravel()[:length] for axis in (0, 1)]


def _scattered_whole(window: Window, parts: jax.Array) -> jax.Array:
    axis, count = window.axis, parts.shape[window.axis]
    shape = windows.with_length(parts.shape, axis, window.length_of(count))
    numbers = lax.ScatterDimensionNumbers(_all_but([axis], parts.ndim), (), (axis,))
    add = lax.scatter_max if parts.dtype == bool else lax.scatter_add
    zeros, starts = jnp.zeros_like(parts, shape=shape), _starts(count, window.stride)
    return add(zeros, starts, parts, numbers, mode="promise_in_bounds")


def _blocks(window: Window) -> int:
    """How many strides a window spans."""
    return -(-window.extent // window.stride)


def _starts(count: int, stride: int) -> jax.Array:
    return lax.broadcasted_iota(np.int32, (count, 1), 0) * stride


def _all_but(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    return tuple(axis for axis in range(rank) if axis not in axes)
