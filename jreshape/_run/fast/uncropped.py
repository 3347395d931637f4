"""Pooling with `remainder="drop"`, without first copying the part of the input that is kept.

On the CPU, XLA stores a cropped array before it reduces it, and then fuses the reduction with
nothing. `lax.reduce_window` needs no crop, since it ignores what no window reaches.
"""

from dataclasses import dataclass
from functools import partial
from math import prod

import jax
import numpy as np

from ..._core.arguments import Sizes
from ..._core.operations import Reduce
from ..._core.steps import Cropping, Operation, Pooling, Window, Windows
from ..on_jax import FastPath, Segment, run_operations
from ..pooling import Pool, pool_jax


@dataclass(frozen=True)
class UncroppedPooling(FastPath):
    """`pooling` takes the whole input. A derivative is that of `cropped`, which crops first."""

    pooling: Pooling
    cropped: tuple[Operation | FastPath, ...]
    shape: Sizes

    def run(self, x: jax.Array, segment: Segment) -> jax.Array:
        # Other dtypes may be widened first, and XLA fuses the crop into that copy.
        if x.dtype in (np.float32, np.float64):
            return _pooled(self, x)
        return run_operations(self.cropped, "", x)


def without_cropping(cropping: Cropping, pool: Pool) -> Pooling | None:
    """`cropping` and then `pool` as one pooling, if it cuts off only what no window would reach."""
    if pool.real or any(before for before, _ in cropping.padding.widths):
        return None
    is_tiled = isinstance(pool.operation, Reduce)
    windows = _tiles_in(cropping.shape, pool) if is_tiled else pool.windows
    if not windows or cropping.padding.mode != "constant":
        return None
    whole, cropped = (Windows(shape, windows) for shape in (cropping.input_shape, cropping.shape))
    return Pooling(whole, pool.reduction) if whole.shape == cropped.shape else None


def _tiles_in(shape: Sizes, pool: Pool) -> tuple[Window, ...] | None:
    """The reduced axes as windows along `shape`, if each is the last factor of an axis of it."""
    axes = {prod(shape[axis + 1 :]): axis for axis, length in enumerate(shape) if length > 1}
    tiles = []
    for window in pool.windows:
        axis = axes.pop(prod(pool.input_shape[window.axis + 1 :]), None)
        if axis is None or shape[axis] % window.size:
            return None
        tiles.append(window._replace(axis=axis))
    return tuple(tiles)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _pooled(path: UncroppedPooling, x: jax.Array) -> jax.Array:
    return pool_jax(path.pooling, x).reshape(path.shape)


@_pooled.defjvp
def _with_tangent(
    path: UncroppedPooling, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    y, tangent = jax.jvp(partial(run_operations, path.cropped, ""), primals, tangents)
    return y, tangent
