"""Pooling by elementwise operations on strided slices, and where that is faster than reducing."""

from dataclasses import dataclass, replace
from functools import partial, reduce
from math import prod

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.arguments import Sizes
from ..._core.operations import Neutral, Reduce
from ..._core.steps import Pooling
from .. import pooling, reductions
from ..arrays import NumPyArray
from ..dtypes import accumulator
from ..extrema import CPU_LOSES_NAN, EXTREMA
from ..on_jax import FastPath, Segment, reduce_sharded, reduce_with_auto_sharding
from ..on_numpy import NumPyFunction
from ..padding import pad_numpy
from ..placement import split_along
from ..platforms import Platform
from ..pooling import Pool
from .fusion_barrier import fusion_barrier
from .pooling_tangents import (
    slices_by_offset,
    tangent_by_blocks,
    tangent_by_offsets,
    tangent_of_tiles,
)

LARGEST_WINDOW = 64  # elements: each is unrolled into the compiled code
LEAST_NUMPY_CHUNKS = 2048  # NumPy's reductions pay for each contiguous chunk, and slices only once
_LONGEST_SIDE = 8  # along a longer side of a window, a plain reduction is vectorized
_LARGEST_INNER_SIZE = 256  # with longer chunks, a plain reduction runs at the speed of memory
_LEAST_OVERLAP = 16  # with this many windows over each element, sharing partial results pays
_VECTOR = 16  # the elements that XLA handles at once
_REDUCTIONS = ("max", "min", "sum", "mean")


@dataclass(frozen=True)
class SlicedPooling(FastPath):
    """With `only_in_gradients`, it runs the plain operation unless it is differentiated."""

    pool: Pool
    platform: Platform
    only_in_gradients: bool

    def run(self, x: jax.Array, segment: Segment) -> jax.Array:
        operation, function = self.pool.operation, partial(_for_any_dtype, self)
        if isinstance(operation, Pooling):
            return segment.along_windows(function, operation, x)
        if split_along(x, operation.axes):
            return reduce_sharded(operation, x)
        return reduce_with_auto_sharding(function, operation, x)


def pooling_for_cpu(pool: Pool, is_standalone: bool) -> SlicedPooling | None:
    if pool.reduction not in _REDUCTIONS or pool.size <= 1:
        return None
    is_extremum = pool.reduction in EXTREMA
    if isinstance(pool.operation, Pooling):
        plain_is_as_fast = _is_short_sum(pool) and pool.inner_size < _VECTOR
        if (plain_is_as_fast or not _is_small(pool)) and not _overlaps_much(pool):
            return None
        # Slices need a padded copy of the input. For a strided sum, that costs more than it gains.
        needs_copy = _is_small(pool) and bool(pool.padding) and not is_extremum
        is_strided = any(window.stride > 1 for window in pool.windows)
        return SlicedPooling(pool, "cpu", only_in_gradients=needs_copy and is_strided)
    if not _is_small(pool) or pool.inner_size > _LARGEST_INNER_SIZE:
        return None
    # XLA fuses a plain reduction into a convolution before it. With chunks of a vector or more,
    # that gains more than slices do. XLA cannot fuse them when there is padding or a gradient.
    may_fuse = pool.inner_size >= _VECTOR and not is_standalone and not pool.real
    # Before jax 0.12.1 the fused max loses a NaN. No check of ours can help: so does a fused ReLU.
    may_lose_nan = CPU_LOSES_NAN and is_extremum
    return SlicedPooling(pool, "cpu", only_in_gradients=may_fuse and not may_lose_nan)


def suits_reduce_window(pool: Pool) -> bool:
    """Whether `lax.reduce_window` is as fast on the CPU as the plain path."""
    if pool.reduction not in _REDUCTIONS or pool.size <= 1:
        return False
    return isinstance(pool.operation, Pooling) or (_is_small(pool) and pool.inner_size >= _VECTOR)


def pooling_for_gpu(
    pool: Pool, earlier_shape: Sizes, follows_copying_padding: bool
) -> SlicedPooling | None:
    """`earlier_shape` is the input of the operation before, which may split axes into factors."""
    if pool.reduction not in _REDUCTIONS or not 1 < pool.size <= LARGEST_WINDOW:
        return None
    if isinstance(pool.operation, Pooling):
        # XLA stores reflected or wrapped padding for `reduce_window`, but not for 1-D slices.
        saves_copy = follows_copying_padding and len(pool.windows) == 1
        return SlicedPooling(pool, "cuda", only_in_gradients=not saves_copy)
    # The first factor of an axis may be sharded, and slicing it would add collectives.
    axis_starts = {prod(earlier_shape[:axis]) for axis in range(len(earlier_shape))}
    may_be_sharded = any(prod(pool.input_shape[: w.axis]) in axis_starts for w in pool.windows)
    if pool.reduction == "sum" or may_be_sharded:
        return None
    # After a plain reduction of the last axis, a mean's division would be a kernel of its own.
    return SlicedPooling(pool, "cuda", only_in_gradients=pool.reduction != "mean")


def pooling_for_numpy(pool: Pool, plain: NumPyFunction) -> NumPyFunction:
    """A faster function with the results of `plain`, or else `plain` itself."""
    if not _suits_numpy(pool):
        return plain

    def run(x: NumPyArray) -> NumPyArray:
        is_ordinary = type(x) is np.ndarray and x.dtype.kind in "iuf"
        return _slices_numpy(pool, x) if is_ordinary else plain(x)

    return run


def _suits_numpy(pool: Pool) -> bool:
    if pool.reduction not in _REDUCTIONS or pool.size <= 1 or 0 in pool.input_shape:
        return False
    if isinstance(pool.operation, Reduce) and pool.inner_size > _LARGEST_INNER_SIZE:
        return False
    has_many_chunks = prod(pool.input_shape) >= pool.inner_size * LEAST_NUMPY_CHUNKS
    return has_many_chunks and (_is_small(pool) or _overlaps_much(pool))


def _is_small(pool: Pool) -> bool:
    longest = max(window.extent for window in pool.windows)
    return pool.size <= LARGEST_WINDOW and longest <= _LONGEST_SIDE


def _is_short_sum(pool: Pool) -> bool:
    """For a small 1-D sum or mean, `reduce_window` and its gradient are already fast."""
    return _is_small(pool) and len(pool.windows) == 1 and pool.reduction not in EXTREMA


def _overlaps_much(pool: Pool) -> bool:
    return prod(window.size / window.stride for window in pool.windows) >= _LEAST_OVERLAP


def _slices_numpy(pool: Pool, x: NumPyArray) -> NumPyArray:
    dtype = getattr(np.zeros(1, x.dtype), pool.reduction)().dtype
    combine = partial(getattr(np, pooling.COMBINE[pool.reduction]), dtype=accumulator(dtype).type)
    if pool.padding:
        x = pad_numpy(replace(pool.padding, value=Neutral(pool.reduction)), x)
    return pooling.finished(pool, pooling.folded(combine, x, pool.windows), dtype)


def _for_any_dtype(path: SlicedPooling, x: jax.Array) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.floating):
        return _differentiable(path, x)
    return _value(path, x) if jnp.issubdtype(x.dtype, jnp.integer) else _plainly(path.pool, x)


def _value(path: SlicedPooling, x: jax.Array) -> jax.Array:
    pool = path.pool
    if path.only_in_gradients:
        return _plainly(pool, x)
    if path.platform == "cpu":
        # Without the barrier, XLA would pool again for each consumer of the result.
        return fusion_barrier(pooling.slices_jax(pool, x))
    # A GPU takes all axes at once. One axis after another, it would store each partial result.
    dtype = pooling.result_dtype(pool.reduction, x)
    wide = pooling.padded(pool, x.astype(accumulator(dtype)), Neutral(pool.reduction))
    total = reduce(getattr(jnp, pooling.COMBINE[pool.reduction]), slices_by_offset(pool, wide))
    return pooling.finished(pool, total, dtype)


def _plainly(pool: Pool, x: jax.Array) -> jax.Array:
    if isinstance(pool.operation, Reduce):
        return reductions.reduce_jax(pool.operation, x)
    return pooling.pool_jax(pool.operation, x)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(path: SlicedPooling, x: jax.Array) -> jax.Array:
    return _value(path, x)


@_differentiable.defjvp
def _with_tangent(
    path: SlicedPooling, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x,), (tangent,), pool = primals, tangents, path.pool
    y = _differentiable(replace(path, only_in_gradients=False), x)
    wide = tangent.astype(accumulator(x.dtype))
    if path.platform == "cuda":
        result = tangent_by_offsets(pool, x, y, wide)
    elif isinstance(pool.operation, Reduce):
        result = tangent_of_tiles(pool, pool.operation, x, y, wide)
    elif _is_short_sum(pool):
        result = _plainly(pool, wide)
    elif _is_small(pool):
        result = tangent_by_blocks(pool, x, y, wide)
    elif pool.reduction in EXTREMA:
        result = pooling.tangent_of_extremum(pool, x, wide)
    else:
        result = pooling.slices_jax(pool, wide)
    return y, result.astype(y.dtype).reshape(y.shape)
