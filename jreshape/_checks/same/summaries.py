"""The few numbers by which an array is recognized in any layout."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._run.arrays import NumPyArray

# What is below this is a mask's fill, which two programs may choose differently. As a Python
# float it would overflow in a comparison with float16.
MASKED = np.float32(-1e6)
SMALLEST = 4  # elements. Fewer could agree by chance.


class Summary(NamedTuple):
    """What a rearrangement of an array leaves as it is."""

    size: int
    checksum: int
    moments: tuple[float, ...]

    @property
    def key(self) -> tuple[float, ...]:
        """Equal for arrays that have exactly the same values. Unlike a sum, it is not rounded."""
        return self.size, self.checksum, *self.moments[:2]

    def distance(self, other: "Summary") -> float:
        pairs = list(zip(self.moments, other.moments, strict=True))
        return max(abs(a - b) / (abs(a) + self.moments[-1]) for a, b in pairs)


def comparable(x: NumPyArray) -> NumPyArray:
    """`x` in real floats that NumPy is quick in, with zeros in place of a mask's fill."""
    x = x.real + x.imag / 3 if x.dtype.kind == "c" else x
    x = x if x.dtype in (np.float32, np.float64) else x.astype(np.float32)
    return np.where(x < MASKED, 0, x) if x.min() < MASKED else x


@np.errstate(all="ignore")
def summary_of(array: NumPyArray) -> Summary | None:
    """None for an array that cannot be recognized: a tiny or constant one, or one with NaN."""
    if array.size < SMALLEST or not (
        jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool
    ):
        return None
    x = comparable(array).astype(np.float32, copy=False).ravel("K")
    moments = tuple(map(float, (x.max(), x.min(), x.mean(), np.abs(x).mean())))
    if moments[0] == moments[1] or not np.isfinite(moments).all():
        return None
    return Summary(x.size, int(x.view(np.uint32).sum(dtype=np.uint32)), moments)


def sample_of(x: NumPyArray, count: int = 64) -> NumPyArray:
    return np.asarray(x.flat[np.linspace(0, x.size - 1, min(x.size, count), dtype=int)])


@np.errstate(all="ignore")
def is_whole(x: NumPyArray) -> bool:
    return not jnp.issubdtype(x.dtype, jnp.inexact) or bool(np.all(x == np.rint(x)))
