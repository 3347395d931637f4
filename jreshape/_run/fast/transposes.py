"""Transposes on the CPU: where XLA's own code for one is slow, and how to get a simple loop.

In this file a *run* is the innermost axis after the transpose, which is written contiguously. A
*row* is the innermost axis of the result, which may merge several runs.

benchmarks/sweep.py measures each rule. A plan cannot see the operations around it, so a rule must
not be slower whatever they are.
"""

from dataclasses import dataclass, replace
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
from jax import lax

from ..._core.arguments import Sizes
from ..on_jax import FastPath, Segment
from .fusion_barrier import unfused_reshape

# These versions transpose in tiles whose sides are powers of two, unless an axis is reversed too.
XLA_USES_TILES = jax.__version_info__ >= (0, 12)
# XLA unrolls the loop over a row that is shorter than this, and then needs no division at run time.
LEAST_ROW_FOR_BARRIER = 96
_LEAST_NARROW_ROW = 256  # the same for 8 and 16 bits, since a vector holds more of those
_LONG_ROW, _MANY_RUNS = 176, 40  # a row that merges only two axes must reach one of these
_VECTOR = 8  # elements


@dataclass(frozen=True)
class Transposition(FastPath):
    """A reshape to `split`, a transpose by `axes`, and a reshape to `shape`.

    Attributes:
        has_barrier: XLA may not fuse the last reshape into the transpose.
        is_reversed: An outer axis is reversed before the transpose and again after it. That changes
            no value, and makes XLA emit a simple loop.
    """

    split: Sizes
    axes: tuple[int, ...]
    shape: Sizes
    has_barrier: bool = False
    is_reversed: bool = False

    def run(self, x: jax.Array, segment: Segment) -> jax.Array:
        return _differentiable(self, x)

    @property
    def read_length(self) -> int:
        """The length of the innermost axis before the transpose."""
        return self.split[-1]

    @property
    def run_length(self) -> int:
        return self.split[self.axes[-1]]

    @property
    def row_length(self) -> int:
        return self.shape[-1]

    @property
    def keeps_innermost_axis(self) -> bool:
        return self.axes[-1] == len(self.axes) - 1


def transpose_for_cpu(
    plain: Transposition, is_standalone: bool, itemsize: int
) -> Transposition | None:
    """A faster way to do the same, if there is one for elements of `itemsize` bytes."""
    merged = _with_longest_runs(plain)
    if _divides_slowly(plain, merged, itemsize) or (is_standalone and _divides(plain, merged)):
        return replace(merged, has_barrier=True, is_reversed=XLA_USES_TILES)
    if XLA_USES_TILES and _tiles_fit_badly(merged):
        return replace(plain, is_reversed=True)
    return None


def _divides_slowly(plain: Transposition, merged: Transposition, itemsize: int) -> bool:
    """Whether a barrier gains more than the fusions that it prevents.

    If a transpose is fused with a reshape that merges its inner axes, finding each element takes
    integer divisions. They are slow where XLA can neither unroll the loop nor vectorize it.
    """
    row, run = merged.row_length, merged.run_length
    if row <= run or row < (_LEAST_NARROW_ROW if itemsize < 4 else LEAST_ROW_FOR_BARRIER):
        return False
    if XLA_USES_TILES and _barrier_may_be_slower(merged, itemsize):
        return False
    if not _is_power_of_two(run):
        merges_three_axes = row > run * merged.split[merged.axes[-2]]
        if (merges_three_axes and run < 64) or (itemsize == 1 and merged.keeps_innermost_axis):
            return True
    return _is_unaligned(plain.run_length) and row >= min(_LONG_ROW, _MANY_RUNS * run)


def _barrier_may_be_slower(merged: Transposition, itemsize: int) -> bool:
    if merged.keeps_innermost_axis:  # 16-bit runs are better fused with elementwise operations
        return itemsize == 2 and _is_unaligned(merged.run_length)
    return merged.run_length > _VECTOR and not _is_unaligned(merged.read_length)  # tiles fit


def _divides(plain: Transposition, merged: Transposition) -> bool:
    """The rule for a standalone program. It has no fusion to lose, so a small gain is enough."""
    row, run = merged.row_length, merged.run_length
    if not merged.keeps_innermost_axis:
        return row > run and _is_unaligned(run) and run < _VECTOR
    is_long = run >= LEAST_ROW_FOR_BARRIER
    is_slow = _is_unaligned(plain.run_length) or (is_long and not _is_power_of_two(run))
    return is_slow and (row != run if XLA_USES_TILES else row > run)


def _tiles_fit_badly(merged: Transposition) -> bool:
    read, run, row = merged.read_length, merged.run_length, merged.row_length
    if merged.keeps_innermost_axis:
        # On some processors, tiles merge runs of whole vectors twice as fast as a simple loop.
        merges_vectors = row > run and run % _VECTOR == 0
        return not (_is_power_of_two(run) or merges_vectors)
    # If the innermost axis changes, tiles are faster unless they fit neither the old nor the new.
    return run <= 3 <= row and read > _VECTOR and _is_unaligned(read)


def _is_unaligned(length: int) -> bool:
    """Whether the length is neither a multiple of a vector's nor a divisor of it."""
    return length % _VECTOR != 0 and not _is_power_of_two(length)


def _is_power_of_two(length: int) -> bool:
    return length.bit_count() == 1


def _with_longest_runs(plain: Transposition) -> Transposition:
    """The same, with the innermost axis of each side merged with axes that stay next to it."""
    groups: list[list[int]] = []
    for axis in plain.axes:
        if groups and axis == groups[-1][-1] + 1:
            groups[-1].append(axis)
        else:
            groups.append([axis])
    # Merging the outer axes too gains nothing, and is sometimes slower.
    innermost = max(groups), groups[-1]
    groups = [
        part
        for group in groups
        for part in ([group] if group in innermost else [[axis] for axis in group])
    ]
    read_order = sorted(groups)
    split = tuple(prod(plain.split[axis] for axis in group) for group in read_order)
    return Transposition(split, tuple(map(read_order.index, groups)), plain.shape)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(path: Transposition, x: jax.Array) -> jax.Array:
    return _transposed(path, x)


@_differentiable.defjvp
def _without_barrier(
    path: Transposition, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """The gradient transposes back, and XLA cancels the two only if nothing is between them."""
    merged = _with_longest_runs(path)
    return _transposed(merged, *primals), _transposed(merged, *tangents)


def _transposed(path: Transposition, x: jax.Array) -> jax.Array:
    x = lax.reshape(x, path.split)
    # A bare transpose of bfloat16 before a barrier is slower, and changes the payload of a NaN.
    if path.is_reversed or (path.has_barrier and x.dtype == jnp.bfloat16):
        # XLA would remove the reversal of an axis of size 1.
        outer = next(i for i, axis in enumerate(path.axes) if path.split[axis] > 1)
        x = lax.rev(lax.transpose(lax.rev(x, [path.axes[outer]]), path.axes), [outer])
    else:
        x = lax.transpose(x, path.axes)
    return (unfused_reshape if path.has_barrier else lax.reshape)(x, path.shape)
