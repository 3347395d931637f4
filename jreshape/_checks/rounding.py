"""Is this difference rounding? Each element is judged by its own error, not by its neighbours.

The evidence is a second run in wider floats. The distance between the two runs is the rounding
error of the first, and a difference that rounding made shrinks in the second.
"""

import jax.numpy as jnp
import numpy as np

from .._run.arrays import NumPyArray

FLOAT32_EPSILON = float(np.finfo(np.float32).eps)

# Rounding is 2**29 times smaller in float64 than in float32. This leaves room for chance.
_SHRINKAGE = 2.0**-16
_OUTLIER = 100  # times the lower quartile


def as_float64(x: NumPyArray) -> NumPyArray:
    """Floats in 64 bits, where NumPy can sort them and a difference does not overflow."""
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    return x.astype(complex if x.dtype.kind == "c" else float, copy=False)


def differs(a: NumPyArray, b: NumPyArray) -> NumPyArray:
    """Where two arrays are not equal. NaN equals NaN."""
    return np.asarray((a != b) & ((a == a) | (b == b)))


def distance(a: NumPyArray, b: NumPyArray) -> NumPyArray:
    """|a - b| in float64. NaN is infinitely far from any number."""
    a, b = as_float64(a), as_float64(b)
    with np.errstate(invalid="ignore", over="ignore"):
        distances = np.abs(np.subtract(a, b, dtype=np.result_type(a, b, float)))
    return np.where(differs(a, b), np.nan_to_num(distances, nan=np.inf, posinf=np.inf), 0.0)


def rounding_error(narrow: NumPyArray, wide: NumPyArray) -> NumPyArray:
    """How far each element of a result is from the same result in wider floats.

    It is at least float32's spacing there, since two runs can agree by chance.
    """
    error = np.maximum(distance(narrow, wide), FLOAT32_EPSILON * np.abs(as_float64(wide)))
    return np.nan_to_num(error, nan=0.0, posinf=0.0)


def left_in_float64(error: NumPyArray) -> NumPyArray:
    """The most that is left of a rounding error when the program runs in float64."""
    return error * _SHRINKAGE


def typical_size(values: NumPyArray) -> float:
    """The largest magnitude, leaving out those far above the rest, such as a mask's fill."""
    sizes = np.abs(as_float64(values) * 1.0).ravel()
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return (
        float(sizes[sizes <= _OUTLIER * np.quantile(sizes, 0.25, method="lower")].max())
        if sizes.size
        else 0.0
    )
