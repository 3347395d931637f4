"""Is this difference rounding? Each element is judged by its own error, not by its neighbours.

The evidence is a second run in wider floats. The distance between the two runs is the rounding
error of the first, and a difference that rounding made shrinks in the second.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from .._run.arrays import NumPyArray

FLOAT32_EPSILON = float(np.finfo(np.float32).eps)

# Rounding is 2**29 times smaller in float64 than in float32. This leaves room for chance.
_SHRINKAGE = 2.0**-16
_OUTLIER = 100  # times the lower quartile

# Two right programs differ by this many times the rounding error of one: in their worst element,
# and in the root mean square.
_WORST_MULTIPLE, _MEAN_MULTIPLE = 8, 4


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


class Comparison(NamedTuple):
    """How far an array is from its reference, and how much of that rounding explains.

    Attributes:
        position: The element that is furthest off, for what is allowed there.
        error: With `allowed`, that of this element.
        mean_error: With `mean_allowed`, the root mean square over all elements.
    """

    position: tuple[int, ...]
    error: float
    allowed: float
    mean_error: float
    mean_allowed: float

    @property
    def is_rounding(self) -> bool:
        return self.error <= self.allowed and self.mean_error <= self.mean_allowed


@np.errstate(all="ignore")
def compared(
    ours: NumPyArray,
    theirs: NumPyArray,
    epsilon: float,
    noise: NumPyArray | None = None,
    tolerance: float | None = None,
) -> Comparison:
    """Hold an array against its reference, of the same shape. Integers must be equal.

    Args:
        epsilon: The precision that the reference computes in.
        noise: How far each element of `ours` is from the same in wider floats. That is one draw
            of its rounding error, and may be small by chance. So each element is allowed as large
            a share of its size as any element's noise is.
        tolerance: The share that is allowed instead.
    """
    if not ours.size:
        return Comparison((), 0.0, 0.0, 0.0, 0.0)
    is_float = jnp.issubdtype(ours.dtype, jnp.inexact) or jnp.issubdtype(theirs.dtype, jnp.inexact)
    theirs = as_float64(theirs)
    errors = np.abs(as_float64(ours) - theirs) if is_float else distance(ours, theirs)
    magnitudes = np.abs(theirs * 1.0)
    noise = np.zeros(()) if noise is None else noise
    if not np.isfinite(errors.max() + noise.max()):
        errors = distance(ours, theirs)
        magnitudes, noise = (np.where(np.isfinite(x), x, 0.0) for x in (magnitudes, noise))
    if not is_float:
        allowed, mean_allowed = np.zeros(ours.shape), 0.0
    elif tolerance is not None:
        allowed = tolerance * np.maximum(magnitudes, typical_size(magnitudes))
        mean_allowed = np.inf
    else:
        sizes = _sizes(magnitudes)
        share = (noise / sizes).max()
        allowed = _WORST_MULTIPLE * (np.minimum(share * sizes, noise.max()) + epsilon * sizes)
        mean_allowed = _MEAN_MULTIPLE * (_mean(noise) + epsilon / 2 * _mean(magnitudes))
    excess = errors / (allowed + np.finfo(float).tiny) if is_float else errors
    index = tuple(map(int, np.unravel_index(np.argmax(excess), ours.shape)))
    return Comparison(
        index, float(errors[index]), float(allowed[index]), _mean(errors), mean_allowed
    )


def _mean(x: NumPyArray) -> float:
    flat = x.ravel("K")
    return float(np.sqrt(np.einsum("i,i", flat, flat) / x.size))


def _sizes(magnitudes: NumPyArray) -> NumPyArray:
    """The size that each element's rounding error goes with.

    An element that is small because its terms cancel has the error of a usual one in its channel.
    So this is the largest of its own magnitude, of what is usual along each axis through it, and
    of what is usual overall. What is usual ignores zeros, a mask's fill and a few large channels.
    """
    sample = magnitudes.flat[np.linspace(0, magnitudes.size - 1, 1021, dtype=int)]
    fill = 0.99 * magnitudes.max()
    sizes = np.maximum(magnitudes, typical_size(sample[sample < fill]) / 4 or np.finfo(float).tiny)
    for axis, length in enumerate(magnitudes.shape):
        if length > 1:
            line = magnitudes.take(np.linspace(0, length - 1, min(length, 13), dtype=int), axis)
            counts = (line > 0) & (line < fill)
            line = np.sort(np.where(counts, line, np.inf), axis)
            quartile = np.take_along_axis(line, counts.sum(axis, keepdims=True) // 4, axis)
            np.maximum(sizes, np.where(quartile < np.inf, 2 * quartile, 0.0), out=sizes)
    return sizes
