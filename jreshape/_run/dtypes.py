"""Which values a dtype holds, and which dtype a sum accumulates in."""

import cmath
from functools import lru_cache
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from .._core.errors import ShapeError
from .._core.operations import Number

DType: TypeAlias = Any  # NumPy's, or one of JAX's own such as a key's


@lru_cache(maxsize=64)
def accumulator(dtype: DType) -> DType:
    """float32 for a narrower float, whose sums lose small terms. Otherwise the dtype itself."""
    is_narrow_float = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if is_narrow_float else dtype


def refuse_keys(dtype: DType) -> None:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        raise ShapeError(f"random keys ({dtype}) are not numbers, and cannot be reduced.")


def mean_dtype(dtype: DType, in_numpy: bool) -> DType:
    if jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    return np.dtype(np.float64 if in_numpy or dtype.itemsize == 8 else np.float32)


def neutral_value(reduction: str, dtype: DType) -> Number:
    """The reduction's identity element, such as 0 for a sum and -inf for a max."""
    if reduction not in ("max", "min"):
        return reduction in ("prod", "all")
    if jnp.issubdtype(dtype, jnp.complexfloating):
        extremes: tuple[Number, Number] = complex(-np.inf, -np.inf), complex(np.inf, np.inf)
    elif not jnp.issubdtype(dtype, jnp.floating):
        extremes = _whole_range(dtype)
    elif holds(dtype, np.inf):
        extremes = -np.inf, np.inf
    else:
        extremes = float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max)
    return extremes[reduction == "min"]


def holds(dtype: DType, value: Number) -> bool:
    """Whether the value survives in this dtype. A float may be rounded, but not overflow."""
    if isinstance(value, complex) and not jnp.issubdtype(dtype, jnp.complexfloating):
        return False
    if jnp.issubdtype(dtype, jnp.inexact):
        with np.errstate(all="ignore"):
            stored = complex(np.array(value).astype(dtype).item())
        return all(test(stored) == test(value) for test in (cmath.isnan, cmath.isinf))
    least, most = _whole_range(dtype)
    return least <= value.real <= most and value == int(value.real)


def _whole_range(dtype: DType) -> tuple[int, int]:
    if jnp.issubdtype(dtype, jnp.integer):
        return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    if jnp.issubdtype(dtype, jnp.bool_):
        return False, True
    raise ShapeError(f"an array of dtype {dtype} holds no numbers to pad or compare with.")
