"""`find_pattern`: the rearrangement that turns one array into another."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np

from ..._audit.reading.naming import Named
from ..._core.errors import ShapeError
from ..._ops.inputs.operands import asnumpy
from ..._ops.inputs.tensors import Tensor
from ..._run.arrays import Array, NumPyArray, refuse_masked
from ..rounding import FLOAT32_EPSILON, as_float64, differs
from .layouts import Layout, Search

_BUDGET = 5000  # steps of the search
_RARE = 4096  # A value that occurs more often says little about where it went.
_TILE = 2**16  # elements, which fit in the processor's cache


def find_pattern(
    a: Array | Tensor | Named, b: Array | Tensor | Named
) -> tuple[str, dict[str, int]] | None:
    """The pattern and sizes with which `rearrange` turns `a` into `b`, or None if there are none.

    The pattern has the fewest names that will do, and is checked on every element. Floats may
    differ by rounding: by 1.5e-5 of their size, or in 16 bits by two units in the last place.

    Args:
        a: A JAX or NumPy array, or a PyTorch tensor. If it comes from `named`, the pattern has
            its names.
        b: Likewise.

    Raises:
        ShapeError: If either is no array of numbers, both are empty, or so many values are equal
            that the search cannot decide.

    >>> theirs = np.arange(48.0).reshape(12, 4)
    >>> ours = theirs.reshape(2, 6, 4).transpose(2, 1, 0)
    >>> jrs.find_pattern(theirs, ours)
    ('(a b) c -> c b a', {'a': 2})
    >>> jrs.find_pattern(jrs.named(theirs, "out d"), theirs.T)
    ('out d -> d out', {})
    """
    layout = find_layout(_numbers(a), _numbers(b))
    if layout is None or not isinstance(a, Named):
        return layout and layout.pattern()
    axes = zip(a.names, layout.source, strict=True)
    return layout.pattern([{name: size} if name else {} for name, size in axes])


def _numbers(x: Array | Tensor | Named) -> NumPyArray:
    array = asnumpy(x.array if isinstance(x, Named) else x)  # type: ignore[arg-type]
    refuse_masked(array, "find_pattern")
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise ShapeError(f"find_pattern takes arrays of numbers, got one of {array.dtype}.")
    return np.asarray(array)


def find_layout(a: NumPyArray, b: NumPyArray) -> Layout | None:
    """The simplest layout of `a` that is `b`. An exact one goes before one that is only close."""
    if a.size != b.size:
        return None
    if not a.size:
        raise ShapeError("find_pattern cannot decide: the arrays have no elements to follow.")
    tests: list[Callable[[NumPyArray, NumPyArray], NumPyArray]] = [_unequal]
    if floats := [x.dtype for x in (a, b) if jnp.issubdtype(x.dtype, jnp.inexact)]:
        rounding = max(128 * FLOAT32_EPSILON, *(2 * float(jnp.finfo(x).eps) for x in floats))
        sizes = np.abs(as_float64(a.flat[np.linspace(0, a.size - 1, 101, dtype=int)]) * 1.0)
        sizes = sizes[(sizes > 0) & (sizes < np.inf)]
        usual = float(np.quantile(sizes, 0.25, method="lower")) if sizes.size else 0.0
        # A small element may be a sum of usual ones. In 16 bits that would excuse far too much.
        floor = 4 * usual * min(1.0, 128 * FLOAT32_EPSILON / rounding)
        tests += [partial(_apart, share=x, floor=floor) for x in (rounding / 32, rounding)]
    for test in tests:
        search = Search(a, b, lambda x, y, test=test: ~test(x, y).any(axis=-1), _BUDGET)  # type: ignore[misc]
        while layout := next(iter(search), None):
            if (wrong := _refuting_element(layout, a, b, test)) is None:
                return layout
            _learn(search, *wrong, test)
    if search.budget >= 0 or test(*(np.sort(as_float64(x), axis=None) for x in (a, b))).any():
        return None
    raise ShapeError(
        "find_pattern cannot decide: the arrays have the same values, and too many of them are "
        "equal. Use arrays with more distinct values."
    )


def _unequal(x: NumPyArray, y: NumPyArray) -> NumPyArray:
    x, y = _native(x), _native(y)
    return differs(x, y) if (unequal := np.asarray(x != y)).any() else unequal


def _apart(x: NumPyArray, y: NumPyArray, share: float, floor: float) -> NumPyArray:
    x, y = _native(x) * np.float32(1), _native(y)
    with np.errstate(invalid="ignore", over="ignore"):
        size = np.minimum(np.abs(x), np.abs(y)) + floor
        apart = ~(np.abs(x - y) < share * size)
    return apart & differs(x, y) if apart.any() else apart


def _native(x: NumPyArray) -> NumPyArray:
    """NumPy is slow in the small floats, and cannot mix those that JAX adds to it."""
    return x.astype(np.float32) if x.dtype.kind == "V" or x.dtype == np.float16 else x


def _refuting_element(
    layout: Layout, a: NumPyArray, b: NumPyArray, test: Callable[..., NumPyArray]
) -> tuple[int, NumPyArray] | None:
    """A position in `b` where the layout fails, and the value that it puts there."""
    moved = np.atleast_1d(layout.transposed(a))
    target = b.reshape(moved.shape)
    tiles = [[slice(0, size) for size in moved.shape]]
    while tiles:
        x, y = moved[*(tile := tiles.pop())], target[*tile]
        if x.size > _TILE:
            # Cutting the axis with the longest jumps in both arrays keeps each one's runs long.
            reach = np.minimum(np.abs(x.strides), np.abs(y.strides)) * (np.array(x.shape) - 1)
            axis = int(np.argmax(reach + (np.array(x.shape) > 1)))
            start, stop = tile[axis].start, tile[axis].stop
            halves = slice((start + stop) // 2, stop), slice(start, (start + stop) // 2)
            tiles += [[*tile[:axis], half, *tile[axis + 1 :]] for half in halves]
        elif (wrong := test(np.ascontiguousarray(x), y)).any():
            within = np.unravel_index(np.argmax(wrong), x.shape)
            index = [part.start + offset for part, offset in zip(tile, within, strict=True)]
            return int(np.ravel_multi_index(index, moved.shape)), np.asarray(x[within])
    return None


def _learn(search: Search, position: int, put: NumPyArray, test: Callable[..., NumPyArray]) -> None:
    """Keep the element that refuted a layout, and follow the two values there if they are rare."""
    a, b = search.source, search.target
    search.sample = np.append(search.sample, position)
    search.budget -= _BUDGET // 100
    for target in (position, int(np.argmin(test(b, put)))):
        origins = np.flatnonzero(~test(a, np.asarray(b.flat[target])))
        if origins.size <= _RARE:
            search.witnesses.append((target, origins))
