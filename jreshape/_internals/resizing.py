"""Reading a slice or a pad from its frame, since one that changes nothing leaves no equation."""

import inspect
from traceback import walk_stack
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src import array, core
from jax._src.numpy import array_methods

from .builders import untransformed
from .calls import variables_of

_INDEXING = (array_methods._getitem, array.ArrayImpl.__getitem__)
_SLICING = (lax.slice, lax.slice_in_dim, lax.dynamic_slice, lax.dynamic_slice_in_dim)
_GROWING = (lax.pad, jnp.pad, jnp.tile, jnp.repeat, jax.image.resize)
_FORWARDING = ("op", "__getitem__")
_CODES = {id(inspect.unwrap(x).__code__) for x in (*_INDEXING, *_SLICING, *_GROWING)}


def may_resize(frame: FrameType) -> bool:
    return id(frame.f_code) in _CODES


def caller_of(frame: FrameType) -> FrameType:
    """The frame that wrote the index, above the methods by which a tracer forwards it."""
    return next(x for x, _ in walk_stack(frame.f_back) if x.f_code.co_name not in _FORWARDING)


def axes_left_whole(frame: FrameType, result: Any) -> tuple[tuple[int, ...], set[int]]:
    """The operand's shape in the jaxpr, and the axes that were sliced or padded to no effect."""
    operand, index = map(variables_of(frame).get, frame.f_code.co_varnames[:2])
    if not isinstance(operand, jax.Array):
        return (), set()
    inner, positions = untransformed(operand)
    if "getitem" not in frame.f_code.co_name:
        return inner.shape, {*positions} if result.shape == operand.shape else set()
    items = [x for x in (index if isinstance(index, tuple) else (index,)) if x is not None]
    ranks = [*map(_axes_indexed_by, items)]
    axis, whole = 0, set()
    for item, rank in zip(items, ranks, strict=True):
        if isinstance(item, slice) and not (item.start is None and item.stop is None):
            size = operand.shape[axis]
            whole |= {positions[axis]} if core.canonicalize_slice(item, size)[2] == size else set()
        axis += operand.ndim - sum(ranks) if item is ... else rank
    return inner.shape, whole


def _axes_indexed_by(item: Any) -> int:
    is_mask = isinstance(item, bool) or getattr(item, "dtype", None) == np.bool_
    return np.ndim(item) if is_mask else int(item is not ...)
