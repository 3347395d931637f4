"""Casting, comparing and copying weights on the host."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._core.errors import ShapeError
from .._run.arrays import NumPyArray

_KINDS = jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating
_STRIP = 64  # columns


@cache
def kind_of(dtype: np.dtype[Any]) -> Any:
    """NumPy's own `kind` is "V" for bfloat16, and tells signed from unsigned."""
    return next((kind for kind in _KINDS if jnp.issubdtype(dtype, kind)), None)


def cast(x: NumPyArray, dtype: np.dtype[Any], key: str) -> NumPyArray:
    """`x` in another dtype of its kind. It may be rounded, and may not overflow."""
    if x.dtype == dtype:
        return x
    kind = kind_of(dtype)
    if kind_of(x.dtype) is not kind:
        raise ShapeError(f"{key}: a cast from {x.dtype} to {dtype} would change its kind.")
    with np.errstate(all="ignore"):
        result = x.astype(dtype)
        if kind is jnp.integer:
            lost = x[result != x]
        elif _largest(dtype) >= _largest(x.dtype) or np.isfinite(result).all():
            return result
        else:  # Some 8-bit floats have no infinity, and turn it into NaN.
            lost = x[~np.isfinite(result) & ~np.isnan(x) & (result != x)]
    if lost.size:
        raise ShapeError(f"{key}: its {x.dtype} value {lost[0]} overflows {dtype}.")
    return result


def _largest(dtype: np.dtype[Any]) -> float:
    return float(jnp.finfo(dtype).max)


def widest(dtypes: Iterable[np.dtype[Any]]) -> np.dtype[Any]:
    """The dtype in which arrays of these dtypes are joined."""
    distinct = dict.fromkeys(dtypes)
    if distinct.keys() == {np.dtype(jnp.bfloat16), np.dtype(np.float16)}:
        return np.dtype(np.float32)
    return max(distinct, key=lambda dtype: dtype.itemsize)


def are_equal(a: NumPyArray, b: NumPyArray) -> bool:
    # Looking for NaNs takes several passes, so that is tried second.
    return np.array_equal(a, b) or np.array_equal(a, b, equal_nan=True)


def contiguous(x: NumPyArray, copy: bool = False) -> NumPyArray:
    """`x` in row-major order."""
    if x.flags.c_contiguous:
        return x.copy() if copy else x
    # NumPy's own copy of a transposed matrix keeps missing the cache, and strips stay in it.
    result = np.empty(x.shape, x.dtype)
    bits = np.uint16 if x.itemsize == 2 else x.dtype  # Integers copy faster than bfloat16.
    is_large_transpose = x.strides[-1] != x.itemsize and x.size > _STRIP**3
    step = _STRIP if is_large_transpose else x.shape[-1]
    for start in range(0, x.shape[-1], step):
        strip = ..., slice(start, start + step)
        result.view(bits)[strip] = x.view(bits)[strip]
    return result
