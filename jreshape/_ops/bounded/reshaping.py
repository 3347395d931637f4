"""The compiled program of a bounded reshape: one gather, at indices computed from the shape."""

from functools import partial
from itertools import chain
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._core.arguments import Sizes
from ..._core.errors import ShapeError
from ..._run.arrays import Array
from ..._run.executables import Executable
from ..._run.placement import (
    OutSharding,
    explicit_sharding,
    layout_of,
    must_move,
    place,
    resolve,
    summed_over_devices,
)
from ..._run.raising import raise_unless
from .container import Bounded, inside_dims
from .shape_tensors import as_tensor, known_dims, traced_dims


def _reshape(
    source: Bounded[jax.Array],
    shape: jax.Array,
    bound: Sizes,
    has_padding: bool,
    raises: bool,
    out_sharding: OutSharding,
) -> Bounded[jax.Array]:
    """Reshape `source` to `shape`. A bad shape raises if `raises`, or else clears `valid`."""
    shape = _replicated(lax.stop_gradient(shape))
    source_bound, claimed_dims = source.data.shape, _replicated(source.dims)
    source_dims = lax.clamp(np.int32(0), claimed_dims.astype(jnp.int32), as_tensor(source_bound))
    dims, valid = traced_dims(lax.reduce_prod(source_dims, (0,)), shape, bound)
    valid &= source.valid
    valid &= lax.reduce_and(source_dims.astype(claimed_dims.dtype) == claimed_dims, (0,))
    if raises:
        valid = raise_unless(valid, partial(explain_bad_shape, bound), claimed_dims, shape)
    dims = lax.select(valid, dims, lax.full_like(dims, 0))
    flat = _flat_and_whole(summed_over_devices(source.data), may_move=out_sharding is not None)
    if flat.size == 0:  # Gather from a zero that XLA cannot fold away, or it drops the check too.
        flat = lax.optimization_barrier(lax.full_like(flat, 0, shape=(1,)))
    positions = _row_major_positions(dims, bound)
    if has_padding:
        positions = _in_padded_buffer(positions, source_dims, source_bound)
    values = flat.at[positions].get(mode="clip", wrap_negative_indices=False)
    padding = lax.full_like(values, 0)
    if raises:  # A TPU keeps running after a callback fails, so the result must not look like data.
        padding = lax.select(valid, padding, _poisoned(values, valid))
    data = lax.select(inside_dims(dims, valid, bound), values, padding)
    wanted = resolve(out_sharding, bound, flat)
    return Bounded(data if wanted is None else place(data, wanted), dims, valid)


bounded_reshape = Executable(_reshape, static_argnums=(2, 3, 4, 5))


def _poisoned(values: jax.Array, valid: jax.Array) -> jax.Array:
    """What fills an invalid result: NaN with a NaN gradient, or the integer furthest from 0."""
    if jnp.issubdtype(values.dtype, jnp.inexact):
        zero = lax.full_like(values, 0, shape=())
        return values * (zero / lax.select(valid, zero + 1, zero))
    if jnp.issubdtype(values.dtype, jnp.integer):
        limits = jnp.iinfo(values.dtype)
        return lax.full_like(values, limits.min or limits.max)
    return lax.full_like(values, 0)


def explain_bad_shape(bound: Sizes, source_dims: list[int], shape: list[float]) -> NoReturn:
    """Raise the error for a run-time check that failed: either the shape or the input is bad."""
    if all(size >= 0 for size in source_dims):
        known_dims(tuple(source_dims), shape, bound)
    raise ShapeError(
        f"cannot reshape to {tuple(shape)}: the Bounded input, with dims {tuple(source_dims)}, "
        "is not valid or is outside its own bound."
    )


def _replicated(x: Array) -> jax.Array:
    """`x` replicated over its Explicit mesh, if it is on one."""
    sharding = explicit_sharding(x)
    if sharding is None or not any(layout_of(sharding)):
        return jnp.asarray(x)
    return place(x, sharding.update(spec=jax.P()))


def _flat_and_whole(data: jax.Array, may_move: bool) -> jax.Array:
    """`data`, flattened and replicated: any output element may come from any input element."""
    sharding = explicit_sharding(data)
    if sharding is not None and not may_move:
        for name in chain.from_iterable(layout_of(sharding)):
            if sharding.mesh.shape[name] > 1:
                raise must_move(f"a bounded reshape of {data.shape}", sharding, name, "P()")
    return lax.reshape(_replicated(data), (data.size,))


def _row_major_positions(dims: jax.Array, bound: Sizes) -> jax.Array:
    """For each cell of the bound, its flat position in an array of shape `dims`."""
    positions = jnp.zeros(bound, jnp.int32)
    for axis in range(len(bound)):
        positions = positions * dims[axis] + lax.broadcasted_iota(jnp.int32, bound, axis)
    return positions


def _in_padded_buffer(positions: jax.Array, dims: jax.Array, bound: Sizes) -> jax.Array:
    """Turn flat positions in an array of shape `dims` into ones in its padded buffer."""
    offsets, stride = jnp.zeros_like(positions), 1
    for axis in range(len(bound) - 1, 0, -1):
        size = jnp.maximum(dims[axis], 1)
        offsets += lax.rem(positions, size) * stride
        positions, stride = lax.div(positions, size), stride * bound[axis]
    return offsets + positions * stride
