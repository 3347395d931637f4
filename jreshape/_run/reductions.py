"""Reductions, in NumPy and in JAX, including those that must ignore padding."""

from functools import lru_cache, partial, reduce
from math import prod
from operator import add
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._core import operations as ops
from .._core.arguments import Sizes
from .._core.errors import ShapeError
from .._core.symbolic import surely_less
from .arrays import Array, NumPyArray, is_masked, namespace
from .dtypes import DType, accumulator, mean_dtype, refuse_keys
from .extrema import EXTREMA, extremum
from .plain import is_plain

_LONGEST_FUSED_AXIS = 32  # XLA fuses a sum of integers with its input only up to this length
_EXACT_IN_FLOAT32 = 2**24


def reduce_numpy(operation: ops.Reduce, x: NumPyArray) -> NumPyArray:
    name = operation.reducer
    if callable(name):
        return np.asanyarray(_users_reduction(operation, x))
    if operation.real and name == "mean" and not is_masked(x):  # a mask covers the padding too
        return np.asarray(_mean_of_the_real(operation, x))
    wide, result = _numpy_dtypes(name, x.dtype)
    if wide is None:
        return getattr(x, name)(operation.axes)
    return getattr(x, name)(operation.axes, dtype=wide).astype(result)


def reduce_jax(operation: ops.Reduce, x: jax.Array) -> jax.Array:
    name = operation.reducer
    if callable(name):
        return jnp.asarray(_users_reduction(operation, x))
    refuse_keys(x.dtype)
    if operation.real and name == "mean":
        return jnp.asarray(_mean_of_the_real(operation, x))
    if name in EXTREMA and jnp.issubdtype(x.dtype, jnp.inexact):
        if not is_plain():
            return _traced_once(operation, x)
        # `jet` allows no custom JVP. JAX's own rule counts ties in the operand's dtype: widen it.
        return _extremum_of_axes(operation, x.astype(accumulator(x.dtype))).astype(x.dtype)
    if name in ("sum", "mean", "prod") and jax.dtypes.itemsize_bits(x.dtype) <= 8:
        # JAX widens 16-bit floats and 8-bit integers itself, but not what is narrower than those.
        if jnp.issubdtype(x.dtype, jnp.floating):
            return reduce_jax(operation, x.astype(accumulator(x.dtype))).astype(x.dtype)
        if jnp.issubdtype(x.dtype, jnp.integer):
            x = x.astype(np.int8 if jnp.issubdtype(x.dtype, jnp.signedinteger) else np.uint8)
    return getattr(jnp, name)(x, axis=operation.axes)


def real_mask(xp: ModuleType, spans: tuple[ops.RealSpan, ...], shape: Sizes) -> Array:
    """True outside the padding. It has size 1 along every axis that is in no span."""
    mask = xp.ones((1,) * len(shape), bool)
    for axes, strides, start, stop in spans:
        terms = []
        for axis, stride in zip(axes, strides, strict=True):
            sizes = [size if other == axis else 1 for other, size in enumerate(shape)]
            index = np.arange(sizes[axis]).reshape(sizes) if xp is np else _iota(sizes, axis)
            terms.append(index if stride == 1 else index * xp.asarray(stride))
        positions = reduce(add, terms)
        mask = mask & (positions < xp.asarray(stop))
        mask = mask if start == 0 else mask & (positions >= xp.asarray(start))
    return mask


def real_counts(
    xp: ModuleType, spans: tuple[ops.RealSpan, ...], shape: Sizes, axes: tuple[int, ...]
) -> Array:
    """How many real elements each group has, with the reduced `axes` kept as size 1."""
    padded = {axis for span in spans for axis in span.axes}
    counts = xp.asarray(prod(shape[axis] for axis in axes if axis not in padded))
    for span in spans:
        counts = counts * real_mask(xp, (span,), shape).sum(axes, keepdims=True)
    return counts


def is_winner(x: Any, y: Any) -> Any:
    """Where `x` gave the max or min `y`. Winners share the gradient equally, and a NaN wins."""
    return (x == y) | (x != x)


def winners_and_ties(
    x: Array, y: Array, axes: tuple[int, ...], spans: tuple[ops.RealSpan, ...]
) -> tuple[Array, Array]:
    """A mask of the elements that equal their group's extremum, and each group's count of them.

    Padding never wins. The extremum `y` and the count keep the reduced axes as size 1.
    """
    winners = is_winner(x, y)
    if spans:
        winners = winners & real_mask(namespace(x), spans, x.shape)
    if isinstance(x, jax.Array) and _counts_faster_in_floats([x.shape[axis] for axis in axes]):
        ones = winners.astype(np.float32)
        return ones > 0, ones.sum(axes, keepdims=True)  # XLA would store `winners` as well
    return winners, winners.sum(axes, keepdims=True)


def _counts_faster_in_floats(sizes: list[int]) -> bool:
    """On the CPU, XLA sums a long axis of floats with a library, and of integers in two passes."""
    is_exact = surely_less(prod(sizes), _EXACT_IN_FLOAT32)
    return is_exact and any(surely_less(_LONGEST_FUSED_AXIS, size) for size in sizes)


def _iota(shape: list[int], axis: int) -> jax.Array:
    return lax.broadcasted_iota(int, shape, axis)


@lru_cache(maxsize=256)
def _numpy_dtypes(name: str, dtype: DType) -> tuple[DType, DType]:
    """The dtypes to accumulate in and to return, or two Nones if NumPy's own are wide enough."""
    if name in ("sum", "mean", "prod"):
        if accumulator(dtype) != dtype:
            return accumulator(dtype), dtype
        if dtype.kind not in "ium" and jnp.issubdtype(dtype, jnp.integer):  # int4, for one
            return (np.float64, np.float64) if name == "mean" else (np.int64, np.int64)
    return None, None


def _mean_of_the_real(operation: ops.Reduce, x: Array) -> Array:
    xp = namespace(x)
    dtype = mean_dtype(x.dtype, in_numpy=xp is np)
    total = x.sum(operation.axes, dtype=accumulator(dtype))
    counts = real_counts(xp, operation.real, x.shape, operation.axes).squeeze(operation.axes)
    return (total / counts.astype(total.dtype)).astype(dtype)


def _extremum_of_axes(operation: ops.Reduce, x: jax.Array) -> jax.Array:
    return extremum(partial(lax.reduce, dimensions=operation.axes), str(operation.reducer), x)


_with_our_rule = jax.custom_jvp(_extremum_of_axes, nondiff_argnums=(0,))
_traced_once = jax.jit(_with_our_rule, static_argnums=0, inline=True)


@_with_our_rule.defjvp
def _shared_among_ties(
    operation: ops.Reduce, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """JAX's own rule counts ties in the array's dtype, counts padding, and mishandles a NaN."""
    (x,), (tangent,), axes = primals, tangents, operation.axes
    y, wide = _with_our_rule(operation, x), accumulator(x.dtype)
    winners, ties = winners_and_ties(x, jnp.expand_dims(y, axes), axes, operation.real)
    total = jnp.where(winners, tangent.astype(wide), 0).sum(axes)
    return y, (total / ties.squeeze(axes).astype(wide)).astype(y.dtype)


def _users_reduction(operation: ops.Reduce, x: Array) -> Array:
    assert callable(operation.reducer)
    try:
        result = operation.reducer(x, operation.axes)
    except ValueError as error:
        error.add_note(f"jrs.reduce gave the function an array and the axes {operation.axes}.")
        raise
    except TypeError as error:
        name = getattr(operation.reducer, "__name__", repr(operation.reducer))
        raise ShapeError(
            f"the reduction {name} was called with an array and the axes {operation.axes}, and "
            f"failed: {str(error).rstrip('.')}. For a function of one axis, such as jnp.argmax, "
            'use jrs.apply(fn, x, "b [n] -> b").'
        ) from error
    if np.shape(result) not in (operation.shape, operation.shape + (1,) * len(operation.axes)):
        raise ShapeError(
            f"the reduction was given shape {x.shape} and axes {operation.axes}, and returned "
            f"shape {np.shape(result)} instead of {operation.shape}."
        )
    return (result if hasattr(result, "reshape") else np.asarray(result)).reshape(operation.shape)
