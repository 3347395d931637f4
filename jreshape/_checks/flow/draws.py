"""New values for an input. They come from those that it holds, so that they are valid."""

import jax.numpy as jnp
import numpy as np

from ..._core.errors import ShapeError
from ..._run.arrays import NumPyArray
from ..rounding import as_float64
from .operands import Operand


class Draws:
    """Each method gives a whole array like `x`, from the values at its real positions."""

    def __init__(
        self, x: NumPyArray, operand: Operand, is_real: NumPyArray, random: np.random.Generator
    ) -> None:
        self._x, self._names, self._random = x, operand.names, random
        self._is_float = jnp.issubdtype(x.dtype, jnp.inexact)
        self._is_valid = is_real & np.isfinite(x)
        self._pool = np.unique(as_float64(x[self._is_valid]))
        if x.dtype == bool:
            self._pool = np.array([False, True])
        elif self._is_float and len(self._pool) < 2:
            self._pool = np.sort(np.linspace(0.1, 0.9, 64) * (self._pool.sum() or 1))
        elif len(self._pool) < 2:
            raise ShapeError(
                f"{operand.label} holds no two different tokens, and new ones are drawn from those "
                "that it holds. Pass varied tokens, or let the function close over this array."
            )
        self._ranks = np.searchsorted(self._pool, as_float64(x))

    def near(self) -> NumPyArray:
        """Another value of `x` for every element."""
        steps = self._random.integers(1, len(self._pool), self._x.shape)
        return self._like_x(self._pool[(self._ranks + steps) % len(self._pool)])

    def permuted(self) -> NumPyArray:
        """The same values in other places, which makes no new ties."""
        values = np.array(self._x)
        values[self._is_valid] = self._random.permutation(self._x[self._is_valid])
        return values

    def far(self) -> NumPyArray:
        """Any value of `x`. Floats also leave its range, by about its largest magnitude."""
        values = self._random.choice(self._pool, self._x.shape)
        if self._is_float:
            values = values + np.abs(self._pool).max() * self._random.normal(size=self._x.shape)
        return self._like_x(values)

    def smallest(self) -> NumPyArray:
        return self._like_x(self._pool[0])

    def largest(self) -> NumPyArray:
        return self._like_x(self._pool[-1])

    def repeated(self, along: tuple[str, ...], *, any_axes: bool = False) -> NumPyArray:
        """One position's whole vector at every position, which sends them all to one expert.

        A vector is the last axis of floats, or one token. With `any_axes`, it is a random choice
        of the axes that are not in `along`, as the channels may come first.
        """
        is_free = np.array([name not in along for name in self._names], bool)
        is_kept = np.zeros_like(is_free)
        if any_axes:
            is_kept = is_free & (self._random.random(is_free.shape) < 0.5)
        elif self._is_float:
            is_kept[np.flatnonzero(is_free)[-1:]] = True
        if not self._is_valid.any():
            return self.near()
        chosen = np.unravel_index(
            self._random.choice(np.flatnonzero(self._is_valid)), self._x.shape
        )
        index = tuple(
            slice(None) if kept else slice(i, i + 1)
            for i, kept in zip(chosen, is_kept, strict=True)
        )
        return self._like_x(
            np.where(self._is_valid[index], self._x[index], self._like_x(self._pool[0])[index])
        )

    def squeezed(self, start: float) -> NumPyArray:
        """`x` drawn into a quarter of its sorted values, which begins at the fraction `start`."""
        count = len(self._pool)
        ranks = np.minimum(int(start * count) + self._ranks // 4, count - 1)
        return np.where(self._is_valid, self._like_x(self._pool[ranks]), self._x)

    def scaled(self, factor: float, *, is_redrawn: bool = False) -> NumPyArray:
        """Floats made smaller, which keeps a softmax or a gate from saturating."""
        values = self.near() if is_redrawn else self._x
        return self._like_x(as_float64(values) * factor) if self._is_float else values

    def milder(self, old: NumPyArray, new: NumPyArray) -> NumPyArray:
        """Floats go a quarter of the way from `old` to `new`. Of tokens, half are changed."""
        if not self._is_float:
            return np.where(self._random.random(old.shape) < 0.5, new, old)
        start = as_float64(np.where(np.isfinite(old), old, self.near()))
        with np.errstate(invalid="ignore"):
            return self._like_x(
                start + (np.nan_to_num(as_float64(new), posinf=0, neginf=0) - start) / 4
            )

    def _like_x(self, values: NumPyArray) -> NumPyArray:
        with np.errstate(over="ignore"):
            return np.broadcast_to(np.asarray(values).astype(self._x.dtype), self._x.shape)
