"""Padding and cropping, in NumPy and in JAX."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._core import operations as ops
from .._core.errors import ShapeError
from .._core.steps import Cropping, Padding
from .._core.symbolic import is_symbolic, surely_less
from .arrays import Array, NumPyArray, along, is_masked, refuse_masked, with_moved_mask
from .dtypes import DType, accumulator, holds, neutral_value


def pad_numpy(operation: Padding, x: NumPyArray) -> NumPyArray:
    if is_masked(x):  # padding that a reduction must ignore is masked too
        hidden = isinstance(operation.value, ops.Neutral)
        pad_mask = partial(pad_numpy, replace(operation, value=hidden))
        return with_moved_mask(x, partial(pad_numpy, operation), pad_mask)
    if operation.mode != "constant":
        return np.pad(x, operation.widths, operation.mode)
    fill = fill_value(operation, x.dtype)
    padded = np.empty(operation.shape, x.dtype)
    padded[_inside(operation.widths, x.shape)] = x
    for axis in operation.axes:
        start = operation.widths[axis][0]
        for border in (slice(start), slice(start + x.shape[axis], None)):
            padded[along(axis, border)] = np.zeros((), x.dtype) if fill is None else fill
    return padded


def pad_jax(operation: Padding, x: jax.Array) -> jax.Array:
    if operation.value is None and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        words = jax.random.key_data(x)  # XLA cannot pad keys themselves
        widths = (*operation.widths, (0, 0))
        padded = pad_jax(replace(operation, input_shape=words.shape, widths=widths), words)
        return jax.random.wrap_key_data(padded, impl=jax.random.key_impl(x))
    if operation.mode == "constant":
        fill = fill_value(operation, x.dtype)
        scalar = lax.full_like(x, 0 if fill is None else fill, shape=())
        return lax.pad(x, scalar, [(before, after, 0) for before, after in operation.widths])
    for axis in operation.axes:
        x = _pad_with_copies(x, axis, operation.widths[axis], operation.mode)
    return x


def crop_numpy(operation: Cropping, x: NumPyArray) -> NumPyArray:
    if operation.padding.mode == "constant":
        return x[_inside(operation.padding.widths, operation.shape)]
    refuse_masked(x, "this backward rule")
    total = x.astype(accumulator(x.dtype))
    for axis, inside, borders in _borders(np, operation):
        padded, total = total, total[along(axis, inside)]
        for border, sources in borders:
            np.add.at(total, along(axis, sources), padded[along(axis, border)])
    return total.astype(x.dtype)


def crop_jax(operation: Cropping, x: jax.Array) -> jax.Array:
    if operation.padding.mode == "constant":
        for axis in operation.padding.axes:
            start = operation.padding.widths[axis][0]
            x = _cut(x, axis, slice(start, start + operation.shape[axis]))
        return x
    total = x.astype(accumulator(x.dtype))
    for axis, inside, borders in _borders(jnp, operation):
        padded, total = total, _cut(total, axis, inside)
        for border, sources in borders:
            total = total.at[along(axis, sources)].add(_cut(padded, axis, border))
    return total.astype(x.dtype)


def fill_value(operation: Padding, dtype: DType) -> NumPyArray | None:
    value = operation.value
    if value is None:
        return None
    if isinstance(value, ops.Neutral):
        value = neutral_value(value.reduction, dtype)
    elif not holds(dtype, value):
        raise ShapeError(
            f"cannot pad an array of dtype {dtype} with {value}, which that dtype does not hold. "
            "Choose another value, or convert the array first."
        )
    return np.array(value).astype(dtype)


def _pad_with_copies(
    x: jax.Array, axis: int, widths: tuple[int, int], mode: ops.PadMode
) -> jax.Array:
    length, (before, after) = x.shape[axis], widths
    if mode == "edge":  # jnp.pad merges axes here, which makes a sharded batch communicate
        first, last = (
            jnp.broadcast_to(
                lax.index_in_dim(x, index, axis), (*x.shape[:axis], width, *x.shape[axis + 1 :])
            )
            for index, width in ((0, before), (length - 1, after))
        )
        return lax.concatenate([part for part in (first, x, last) if part.shape[axis] != 0], axis)
    if not any(map(is_symbolic, (length, *widths))) and max(widths) < length:
        return jnp.pad(x, [widths if other == axis else (0, 0) for other in range(x.ndim)], mode)
    # jnp.pad takes no symbolic width, and would add an equation for each copy of a short axis.
    sources = copied_from(jnp.arange(before + length + after) - before, length, mode)
    return x.at[along(axis, sources)].get(mode="promise_in_bounds")


def _borders(
    xp: ModuleType, operation: Cropping
) -> Iterator[tuple[int, slice, list[tuple[slice, Array]]]]:
    """For each padded axis: its real part, and each border with the positions that it copies."""
    for axis in operation.padding.axes:
        length, (before, after) = operation.shape[axis], operation.padding.widths[axis]
        yield (
            axis,
            slice(before, before + length),
            [
                (
                    slice(start, start + width),
                    copied_from(
                        xp.arange(width) + (start - before), length, operation.padding.mode
                    ),
                )
                for start, width in ((0, before), (before + length, after))
                if width != 0
            ],
        )


def copied_from(positions: Array, length: int, mode: ops.PadMode) -> Array:
    """The element that each position outside `range(length)` copies."""
    xp = jnp if isinstance(positions, jax.Array) else np
    last = xp.asarray(length - 1, positions.dtype)
    if mode == "edge":
        return xp.clip(positions, 0, last)
    if mode == "wrap":
        return positions % (last + 1)
    return last - abs(positions % xp.maximum(2 * last, 1) - last)


def _cut(x: jax.Array, axis: int, part: slice) -> jax.Array:
    if surely_less(-1, part.start) and surely_less(part.stop - 1, x.shape[axis]):
        return lax.slice_in_dim(x, part.start, part.stop, axis=axis)
    # A slice must prove that its symbolic bounds are in range. Negative padding need not.
    widths = [(0, 0, 0)] * x.ndim
    widths[axis] = -part.start, part.stop - x.shape[axis], 0
    return lax.pad(x, lax.full_like(x, 0, shape=()), widths)


def _inside(widths: ops.Widths, shape: tuple[int, ...]) -> tuple[slice, ...]:
    pairs = zip(widths, shape, strict=True)
    return tuple([slice(before, before + length) for (before, _), length in pairs])
