"""Sliding windows and their transpose, in NumPy and in JAX."""

from collections.abc import Callable
from functools import partial
from math import prod
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import as_strided

from .._core.steps import Overlapping, Padding, Window, Windows
from .arrays import Array, NumPyArray, along, namespace, refuse_masked
from .dtypes import accumulator, mean_dtype, refuse_keys
from .padding import copied_from
from .platforms import with_cpu_workaround


def slide_numpy(operation: Windows, x: NumPyArray) -> NumPyArray:
    """A read-only view."""
    if 0 in operation.shape:
        return np.empty(operation.shape, x.dtype)
    strides = list(x.strides)
    for axis, _, stride, dilation in operation.windows:
        strides.append(strides[axis] * dilation)
        strides[axis] *= stride if operation.shape[axis] > 1 else 1  # an unused stride may overflow
    raw = x.view(np.uint8) if x.itemsize == 1 else x  # `as_strided` cannot describe every float8
    windows = as_strided(raw, operation.shape, strides, writeable=False)
    return windows if raw is x else windows.view(x.dtype)


def slide_jax(operation: Windows, x: jax.Array, padding: Padding | None = None) -> jax.Array:
    """With `padding`, which copies elements, the windows read them from the unpadded `x`."""
    if 0 in operation.shape:
        return jnp.zeros_like(x, shape=operation.shape)
    for window in operation.windows:
        axis = window.axis
        positions = _positions(window, operation.shape[axis])
        if padding and axis in padding.axes:
            positions -= padding.widths[axis][0]
            positions = jnp.asarray(copied_from(positions, x.shape[axis], padding.mode))
        x = jnp.moveaxis(
            jnp.take(x, safe_indices(positions, x), axis=axis, mode="clip"), axis + 1, -1
        )
    return x


def safe_indices(indices: jax.Array, x: jax.Array) -> jax.Array:
    """jax 0.12.1 aborts in LLVM on some gathers of bfloat16 whose indices it can constant-fold."""
    if x.dtype != jnp.bfloat16:
        return indices
    return with_cpu_workaround(jax.lax.optimization_barrier, lambda indices: indices, indices)


def overlap_numpy(operation: Overlapping, y: NumPyArray) -> NumPyArray:
    refuse_masked(y, "joining windows")
    with np.errstate(over="ignore", invalid="ignore"):
        joined = _joined(operation, y, partial(_added_in_numpy, operation), slide_numpy)
    return np.asarray(joined)


def overlap_jax(
    operation: Overlapping, y: jax.Array, add_up: Callable[[jax.Array], jax.Array] | None = None
) -> jax.Array:
    """`add_up` replaces the scatter that adds the windows back to where they came from."""
    return jnp.asarray(_joined(operation, y, add_up or partial(_scattered, operation), slide_jax))


def _joined(
    operation: Overlapping, y: Any, add_up: Callable[[Any], Any], slide: Callable[[Any, Any], Any]
) -> Array:
    """The sum or the mean of the windows. Where they agree, the mean is exactly their value."""
    if not operation.averages:
        return add_up(y.astype(accumulator(y.dtype))).astype(y.dtype)
    refuse_keys(y.dtype)
    xp, spread = namespace(y), partial(slide, operation.sliding)
    dtype = mean_dtype(y.dtype, in_numpy=xp is np)
    if 0 in y.shape:
        return xp.zeros(operation.shape, dtype)
    counts = _counts(xp, operation)
    if jnp.issubdtype(y.dtype, jnp.integer) and y.dtype.itemsize == dtype.itemsize:
        # A float of this width would round these integers. Divide first, so no sum overflows.
        counts = counts.astype(y.dtype)
        whole, rest = xp.divmod(y, spread(xp.broadcast_to(counts, operation.shape)))
        return add_up(whole) + (add_up(rest) + counts // 2) // counts
    y = y.astype(accumulator(dtype))
    first = _first_values(operation, y if xp is np else jax.lax.stop_gradient(y))
    first = xp.where(xp.isfinite(first), first, 0)
    # Average the differences from one window's value, so that equal values give an exact mean.
    # Scaling by a power of two is exact, and keeps the sum from overflowing.
    scale = 2.0 ** -(2 * prod(window.size for window in operation.windows)).bit_length()
    total = add_up(spread(first) * scale - y * scale)
    half = total / (counts.astype(total.dtype) * (2 * scale))
    return (first - half - half).astype(dtype)


def _added_in_numpy(operation: Overlapping, total: NumPyArray) -> NumPyArray:
    for window in reversed(operation.windows):
        axis, size, stride, dilation = window
        parts, count = np.moveaxis(total, -1, axis + 1), total.shape[axis]
        total = np.zeros(with_length(parts.shape, axis, operation.shape[axis]), total.dtype)
        # Loop over the windows or over the offsets in one, whichever are fewer.
        if count < size:
            for i in range(count):
                span = slice(i * stride, i * stride + window.extent, dilation)
                total[along(axis, span)] += parts[along(axis, i)]
        else:
            for i in range(size):
                span = slice(i * dilation, i * dilation + (count - 1) * stride + 1, stride)
                total[along(axis, span)] += parts[along(axis + 1, i)]
    return total


def _scattered(operation: Overlapping, total: jax.Array) -> jax.Array:
    for window in reversed(operation.windows):
        axis = window.axis
        parts = jnp.moveaxis(total, -1, axis + 1)
        zeros = jnp.zeros_like(parts, shape=with_length(parts.shape, axis, operation.shape[axis]))
        index = along(axis, _positions(window, parts.shape[axis]))
        total = zeros.at[index].add(parts, mode="promise_in_bounds")
    return total


def _positions(window: Window, count: int) -> jax.Array:
    """Where each element of each window lies in the axis."""
    starts, offsets = (jax.lax.broadcasted_iota(np.int32, (count, window.size), i) for i in (0, 1))
    return starts * window.stride + offsets * window.dilation


def with_length(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    """`shape`, with the axes of the windows' count and size replaced by one of `length`."""
    return (*shape[:axis], length, *shape[axis + 2 :])


def _first_values(operation: Overlapping, y: Any) -> Any:
    """For each position, its value in one of the windows that contain it."""
    for window in reversed(operation.windows):
        axis, xp = window.axis, namespace(y)
        number, offset, _ = _cover(xp, window, operation.shape[axis])
        parts = xp.moveaxis(y, -1, axis + 1)
        y = parts[(*along(axis, number), offset)]
    return y


def _counts(xp: ModuleType, operation: Overlapping) -> Array:
    """How many windows hold each position, with size 1 along the axes that have none."""
    counts = xp.ones((1,) * len(operation.shape), np.int32)
    for window in operation.windows:
        shape = [size if axis == window.axis else 1 for axis, size in enumerate(operation.shape)]
        counts = counts * _cover(xp, window, shape[window.axis])[2].reshape(shape)
    return counts


def _cover(xp: ModuleType, window: Window, length: int) -> tuple[Array, Array, Array]:
    """For each position: a window that holds it, its offset there, and how many windows hold it.

    Only padding can be in no window. It gets any offset, and a count of 1.
    """
    _, size, stride, dilation = window
    positions = xp.arange(length, dtype=np.int32)
    last_start = xp.asarray(length - window.extent, np.int32)
    if dilation == 1:
        number = xp.minimum(positions, last_start) // stride
        offset = xp.minimum(positions - number * stride, size - 1)
        count = number - xp.maximum(positions - size + stride, 0) // stride + 1
    else:
        starts = positions[:, None] - xp.arange(size, dtype=np.int32)[None] * dilation
        holds = (starts >= 0) & (starts <= last_start) & (starts % stride == 0)
        offset, count = holds.argmax(1).astype(np.int32), holds.sum(1, dtype=np.int32)
        number = xp.clip(positions - offset * dilation, 0, last_start) // stride
    return number, offset, xp.maximum(count, 1)
