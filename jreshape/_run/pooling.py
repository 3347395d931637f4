"""Windows that are reduced without being stored: by `reduce_window`, or by combining slices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from math import prod
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._core.arguments import Sizes
from .._core.operations import Neutral, RealSpan, Reduce
from .._core.steps import Padding, Pooling, Window, Windows
from .._core.symbolic import is_symbolic, surely_less
from . import padding, reductions, windows
from .arrays import along, namespace
from .dtypes import DType, accumulator
from .extrema import EXTREMA, extremum
from .plain import is_plain

_Arrays = TypeVar("_Arrays")  # an array, or a tuple of arrays of one shape

_MOST_SLICES = 8  # a longer window is reduced in groups, and the groups are then reduced
_GROUP = 4  # elements
COMBINE = {"max": "maximum", "min": "minimum", "sum": "add", "mean": "add", "prod": "multiply"}
_ON_BOOLEANS = {"any": "max", "all": "min"}


@dataclass(frozen=True)
class Pool:
    """One view of both a `Pooling` and a `Reduce`, whose one window covers each reduced axis."""

    input_shape: Sizes
    operation: Reduce | Pooling

    @property
    def reduction(self) -> str:
        return str(self.operation.reducer)

    @property
    def padding(self) -> Padding | None:
        """The padding to add first. The input of a `Reduce` is already padded."""
        return self.operation.padding if isinstance(self.operation, Pooling) else None

    @cached_property
    def padded_shape(self) -> Sizes:
        return self.padding.output_shape if self.padding else self.input_shape

    @cached_property
    def windows(self) -> tuple[Window, ...]:
        """The outermost axis comes first, since its slices are the most contiguous."""
        if isinstance(self.operation, Pooling):
            return tuple(sorted(simplified_windows(self.operation.sliding)))
        sizes = self.input_shape
        return tuple(Window(axis, sizes[axis], sizes[axis]) for axis in sorted(self.operation.axes))

    @cached_property
    def real(self) -> tuple[RealSpan, ...]:
        """Which elements of `padded_shape` are data and not padding."""
        if isinstance(self.operation, Reduce):
            return self.operation.real
        padding = self.padding
        return tuple(padding.real_span(a, [a], (1,)) for a in padding.axes) if padding else ()

    @property
    def size(self) -> int:
        """The number of elements in one window."""
        return prod(window.size for window in self.windows)

    @property
    def inner_size(self) -> int:
        """The size of the axes after the last pooled one: a chunk that stays contiguous."""
        return prod(self.input_shape[self.windows[-1].axis + 1 :])


def simplified_windows(sliding: Windows) -> tuple[Window, ...]:
    """The same windows, with any stride or dilation that has no effect reset: it may be huge."""
    windows = (w if w.size != 1 else w._replace(dilation=1) for w in sliding.windows)
    return tuple(w if sliding.shape[w.axis] != 1 else w._replace(stride=w.extent) for w in windows)


def pool_jax(operation: Pooling, x: jax.Array) -> jax.Array:
    # jax2onnx patches JAX's functions while it traces, so a plain trace must not be cached.
    return (_pooled if is_plain() else _traced_once)(operation, x)


def _pooled(operation: Pooling, x: jax.Array) -> jax.Array:
    # Ties share the gradient. Without a custom JVP, that requires storing the windows.
    needs_our_rule = operation.reducer in EXTREMA and jnp.issubdtype(x.dtype, jnp.inexact)
    if not _has_provable_shape(operation) or (needs_our_rule and is_plain()):
        return _with_stored_windows(operation, x)
    if operation.reducer in _ON_BOOLEANS:
        operation, x = replace(operation, reducer=_ON_BOOLEANS[operation.reducer]), x.astype(bool)
    pool, dtype = Pool(x.shape, operation), result_dtype(operation.reducer, x)
    if pool.reduction == "prod":  # JAX cannot differentiate a `reduce_window` of products
        return slices_jax(pool, x)
    if needs_our_rule:
        return _extremum(pool, x)
    if pool.reduction in EXTREMA:
        return extremum(partial(_reduce_window, pool), pool.reduction, x)
    wide = accumulator(dtype)
    total = _reduce_window(pool, lax.convert_element_type(x, wide), np.zeros((), wide), lax.add)
    return finished(pool, total, dtype)


_traced_once = jax.jit(_pooled, static_argnums=0, inline=True)


def slices_jax(pool: Pool, x: jax.Array) -> jax.Array:
    dtype = result_dtype(pool.reduction, x)
    x = padded(pool, lax.convert_element_type(x, accumulator(dtype)), Neutral(pool.reduction))
    return finished(pool, folded(getattr(jnp, COMBINE[pool.reduction]), x, pool.windows), dtype)


def result_dtype(name: str, x: jax.Array) -> DType:
    plainly = partial(reductions.reduce_jax, Reduce((), (0,), name))
    return jax.eval_shape(plainly, jax.ShapeDtypeStruct((1,), x.dtype)).dtype


def padded(pool: Pool, x: jax.Array, value: Neutral | None = None) -> jax.Array:
    return padding.pad_jax(replace(pool.padding, value=value), x) if pool.padding else x


def finished(pool: Pool, total: Any, dtype: DType) -> Any:
    """The result, given each window's combined elements. A mean still has to divide."""
    if pool.reduction == "mean":
        total = total / divisor(namespace(total), pool, total.dtype)
    return total.astype(dtype, copy=False).reshape(pool.operation.shape)


def divisor(xp: ModuleType, pool: Pool, dtype: DType) -> Any:
    """How many real elements each window has."""
    if not pool.real:
        return xp.asarray(pool.size, dtype)
    return folded(xp.add, real_elements(xp, pool).astype(np.int32), pool.windows).astype(dtype)


def real_elements(xp: ModuleType, pool: Pool) -> Any:
    """True outside the padding. An axis with neither padding nor windows has size 1."""
    mask = reductions.real_mask(xp, pool.real, pool.padded_shape)
    axes = [window.axis for window in pool.windows]
    shape = [pool.padded_shape[axis] if axis in axes else n for axis, n in enumerate(mask.shape)]
    return xp.broadcast_to(mask, shape)


def folded(
    combine: Callable[[_Arrays, _Arrays], _Arrays], x: _Arrays, along_axes: Sequence[Window]
) -> _Arrays:
    """Combine the elements of each window, in O(log(window size)) elementwise operations."""
    for window in along_axes:
        axis, size, stride, dilation = window
        groups = size // _GROUP if size > _MOST_SLICES else 0
        terms = [_each(partial(at_offset, window, i), x) for i in range(groups * _GROUP, size)]
        if groups:
            body = _each(partial(_without_end, axis, len(terms) * dilation), x)
            short = folded(combine, body, [Window(axis, _GROUP, 1, dilation)])
            terms += [folded(combine, short, [Window(axis, groups, stride, _GROUP * dilation)])]
        x = reduce(combine, terms)
    return x


def at_offset(window: Window, offset: int, x: Any) -> Any:
    """The element at `offset` within each window."""
    start, count = offset * window.dilation, window.count_in(x.shape[window.axis])
    return _cut(window.axis, start, start + (count - 1) * window.stride + 1, window.stride, x)


def tangent_of_extremum(pool: Pool, x: jax.Array, tangent: jax.Array) -> jax.Array:
    """The mean of the tangents of the elements that tie for each window's max or min.

    The fold carries three arrays: the extremum, the number of ties, and their tangents' sum.
    """

    def combine(a: tuple[Any, ...], b: tuple[Any, ...]) -> tuple[Any, ...]:
        y = EXTREMA[pool.reduction](a[0], b[0])
        a_wins, b_wins = (reductions.is_winner(part[0], y) for part in (a, b))
        return y, *(jnp.where(a_wins, a[i], 0) + jnp.where(b_wins, b[i], 0) for i in (1, 2))

    wide = accumulator(x.dtype)
    ones = jnp.ones_like(x, np.int32)
    start = (
        padded(pool, x.astype(wide), Neutral(pool.reduction)),
        padded(pool, ones),
        padded(pool, tangent.astype(wide)),
    )
    _, ties, total = folded(combine, start, pool.windows)
    return (total / ties.astype(wide)).astype(x.dtype)


def _each(function: Callable[[Any], Any], x: Any) -> Any:
    return tuple(map(function, x)) if isinstance(x, tuple) else function(x)


def _without_end(axis: int, count: int, x: Any) -> Any:
    return _cut(axis, 0, x.shape[axis] - count, 1, x)


def _cut(axis: int, start: int, stop: int, step: int, x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return x[along(axis, slice(start, stop, step))]
    return lax.slice_in_dim(x, start, stop, step, axis)


def _reduce_window(pool: Pool, x: jax.Array, start: Any, combine: Any) -> jax.Array:
    by_axis = {window.axis: window for window in pool.windows}
    every = (by_axis.get(axis, Window(axis, 1, 1)) for axis in range(x.ndim))
    _, sizes, strides, dilations = zip(*every, strict=True)
    widths = pool.padding.widths if pool.padding else "VALID"
    return lax.reduce_window(x, start, combine, sizes, strides, widths, window_dilation=dilations)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _extremum(pool: Pool, x: jax.Array) -> jax.Array:
    """JAX's own rule gives the whole gradient to one of several ties."""
    return extremum(partial(_reduce_window, pool), pool.reduction, x)


@_extremum.defjvp
def _shared_among_ties(
    pool: Pool, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return _extremum(pool, *primals), tangent_of_extremum(pool, *primals, *tangents)


def _has_provable_shape(operation: Pooling) -> bool:
    """Whether `reduce_window` infers the shape that the plan did. Symbolic sizes may differ."""
    lengths = operation.sliding.input_shape
    return 0 not in operation.shape and all(
        not any(map(is_symbolic, window))
        and (window.stride == 1 or not is_symbolic(lengths[window.axis]))
        and surely_less(window.extent - 1, lengths[window.axis])
        for window in operation.windows
    )


def _with_stored_windows(operation: Pooling, x: jax.Array) -> jax.Array:
    x = padded(Pool(x.shape, operation), x, Neutral(operation.reducer))
    reduction = Reduce(operation.shape, operation.axes, operation.reducer, operation.real)
    return reductions.reduce_jax(reduction, windows.slide_jax(operation.sliding, x))
