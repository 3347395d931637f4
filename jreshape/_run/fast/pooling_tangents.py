"""Tangents of pooling with small windows, written so that they transpose to fast gradients.

An *offset* is a position within a window, and an element *wins* if it equals its window's max or
min. With one stored bit for each offset of each window, the gradient need not read the input again.
"""

from functools import reduce
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from ..._core.arguments import Sizes
from ..._core.operations import Neutral, Reduce
from ..._core.steps import Pooling
from .. import pooling
from ..extrema import EXTREMA
from ..pooling import Pool
from ..reductions import is_winner, reduce_jax, winners_and_ties
from .fusion_barrier import fusion_barrier, unfused_reshape

_WORD = 32  # bits


def slices_by_offset(pool: Pool, x: jax.Array) -> list[jax.Array]:
    """For each offset, in row-major order, the element that each window has there."""
    parts = [x]
    for window in pool.windows:
        parts = [pooling.at_offset(window, i, part) for part in parts for i in range(window.size)]
    return parts


def tangent_of_tiles(
    pool: Pool, operation: Reduce, x: jax.Array, y: jax.Array, tangent: jax.Array
) -> jax.Array:
    """For the CPU. A plain sum transposes to one broadcast, where slices would give many pads."""
    if pool.reduction not in EXTREMA:
        return reduce_jax(operation, tangent)
    axes = operation.axes
    winners, _ = winners_and_ties(x, jnp.expand_dims(y, axes), axes, pool.real)
    # If the ties were counted from `winners`, XLA would store that array.
    ties = reduce(lax.add, (wins.astype(tangent.dtype) for wins in _winners_by_offset(pool, x, y)))
    return jnp.where(winners, tangent, 0).sum(axes) / ties.squeeze(axes)


def tangent_by_offsets(pool: Pool, x: jax.Array, y: jax.Array, tangent: jax.Array) -> jax.Array:
    """For a GPU, where it transposes to one kernel that reads the bits and the cotangent."""
    terms = slices_by_offset(pool, pooling.padded(pool, tangent))
    if pool.reduction not in EXTREMA:
        return pooling.finished(pool, reduce(lax.add, terms), tangent.dtype)
    # Without the barrier, the gradient would read `x` again to recompute the bits.
    words = lax.optimization_barrier(_as_bits(pool, x, y))
    won = ((words[i // _WORD] >> (i % _WORD)) & 1 == 1 for i in range(pool.size))
    total = reduce(lax.add, (jnp.where(bit, term, 0) for bit, term in zip(won, terms, strict=True)))
    return total / _count(words).astype(total.dtype)


def tangent_by_blocks(pool: Pool, x: jax.Array, y: jax.Array, tangent: jax.Array) -> jax.Array:
    """For the CPU. The gradient is written out by hand, and the tangent is its transpose.

    Each axis of the input is split into blocks of one stride. A window spans a few blocks, so the
    gradient is a sum of shifted and masked copies of the cotangent, one for each of those blocks.
    """
    spanned, strides, offsets_in_block = _blocks(pool)
    lengths = [count + blocks - 1 for count, blocks in zip(y.shape, spanned, strict=True)]
    split = [size for pair in zip(lengths, strides, strict=True) for size in pair]

    def with_margins(z: jax.Array) -> jax.Array:
        return fusion_barrier(
            lax.pad(z, np.zeros((), z.dtype), [(n - 1, n - 1, 0) for n in spanned])
        )

    def shifted(z: jax.Array, block: Sizes) -> jax.Array:
        starts = np.subtract(spanned, 1) - block
        z = lax.slice(z, starts.tolist(), (starts + lengths).tolist())
        return lax.broadcast_in_dim(z, split, range(0, len(split), 2))

    if pool.reduction in EXTREMA:
        words = list(map(fusion_barrier, _as_bits(pool, x, y)))
        divisor, words = _count(words).astype(tangent.dtype), list(map(with_margins, words))
    else:
        counts = pooling.divisor(jnp, pool, tangent.dtype)
        divisor, words = counts if pool.reduction == "mean" else jnp.ones((), tangent.dtype), []

    def mask(block: Sizes) -> jax.Array:
        numbers = np.expand_dims(offsets_in_block[block], tuple(range(0, len(split), 2)))
        if not words:
            return jnp.broadcast_to(numbers >= 0, split)
        bits = (np.where(numbers // _WORD == i, 1 << numbers % _WORD, 0) for i in range(len(words)))
        found = (shifted(w, block) & b.astype(w.dtype) for w, b in zip(words, bits, strict=True))
        return reduce(lax.bitwise_or, found) != 0

    def gradient(g: jax.Array) -> jax.Array:
        share = with_margins(g / divisor)
        total = reduce(
            lax.add, (jnp.where(mask(b), shifted(share, b), 0) for b in offsets_in_block)
        )
        total = unfused_reshape(total, tuple(np.multiply(lengths, strides).tolist()))
        widths = pool.padding.widths if pool.padding else [(0, 0)] * x.ndim
        sizes = zip(widths, x.shape, total.shape, strict=True)
        crop = [(-before, length + before - found, 0) for (before, _), length, found in sizes]
        return lax.pad(total, np.zeros((), total.dtype), crop)

    return jax.linear_transpose(gradient, y.astype(tangent.dtype))(tangent)[0]


def _blocks(pool: Pool) -> tuple[list[int], list[int], dict[Sizes, NDArray[np.int64]]]:
    """How many blocks a window spans along each axis, their shape, and the offsets in each.

    Each position of a block holds the window's flat offset there, or -1 outside the window.
    """
    sizes, strides, dilations = (np.ones(len(pool.input_shape), np.int64) for _ in range(3))
    for axis, *window in pool.windows:
        sizes[axis], strides[axis], dilations[axis] = window
    spanned = (sizes - 1) * dilations // strides + 1
    numbers = np.full((spanned * strides).tolist(), -1)
    positions = (
        np.arange(size) * dilation for size, dilation in zip(sizes, dilations, strict=True)
    )
    numbers[np.ix_(*positions)] = np.arange(prod(sizes)).reshape(sizes.tolist())
    blocks = {
        block: numbers[tuple(map(slice, strides * block, strides * block + strides))]
        for block in np.ndindex(*spanned)
    }
    used = {block: part for block, part in blocks.items() if part.max() >= 0}
    return spanned.tolist(), strides.tolist(), used


def _winners_by_offset(pool: Pool, x: jax.Array, y: jax.Array) -> list[jax.Array]:
    """For each offset, a mask of the windows in which it won."""
    parts = slices_by_offset(pool, pooling.padded(pool, x, Neutral(pool.reduction)))
    y = y.reshape(parts[0].shape)
    if isinstance(pool.operation, Pooling):
        # This changes no value. It keeps XLA from storing one NaN mask of the whole input.
        parts = [jnp.where(part == y, y, part) for part in parts]
    won = [is_winner(part, y) for part in parts]
    if not pool.real:
        return won
    real = slices_by_offset(pool, pooling.real_elements(jnp, pool))
    return [wins & is_real for wins, is_real in zip(won, real, strict=True)]


def _as_bits(pool: Pool, x: jax.Array, y: jax.Array) -> list[jax.Array]:
    """Integers for each window, in which bit `i` says whether offset `i` won."""
    won = _winners_by_offset(pool, x, y)
    dtype = np.min_scalar_type(2 ** min(pool.size, _WORD) - 1)
    bits = [wins.astype(dtype) << (i % _WORD) for i, wins in enumerate(won)]
    return [reduce(lax.bitwise_or, bits[i : i + _WORD]) for i in range(0, len(bits), _WORD)]


def _count(words: list[jax.Array]) -> jax.Array:
    return reduce(lax.add, map(lax.population_count, words))
