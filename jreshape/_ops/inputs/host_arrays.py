"""Bringing arrays, and pytrees of them, to the host without changing a value."""

import reprlib
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import jax
import numpy as np

from ..._core.errors import ShapeError
from ..._run.arrays import NumPyArray, is_tracer, refuse_masked
from .promotion import check_nothing_is_lost, common_dtype
from .tensors import refuse_tensor

NUMBERS = (int, float, complex, np.number, np.bool_)


def is_traced(value: object) -> bool:
    """Whether a value, or any entry of a list or tuple, is a tracer."""
    if isinstance(value, (list, tuple)):
        return any(map(is_traced, value))
    return is_tracer(value)


def is_list_of_numbers(value: object) -> bool:
    """Whether `value` is a list or plain tuple of numbers, perhaps nested, and so is one array."""
    if not isinstance(value, list | tuple) or hasattr(value, "_fields"):  # a NamedTuple is a record
        return False
    return all(isinstance(item, NUMBERS) or is_list_of_numbers(item) for item in value)


def to_host(x: Any) -> NumPyArray:
    """`x` as a plain NumPy array. If it spans several processes, each of them must call this."""
    if type(x) is np.ndarray:
        return x
    if isinstance(x, jax.Array):
        return _fetched(x)
    refuse_masked(x, "this function")
    if isinstance(x, (np.ndarray, np.generic, *NUMBERS)):
        return np.asarray(x)
    if getattr(x, "__jax_array__", None):  # an nnx.Param, for one
        return to_host(x.__jax_array__())
    if isinstance(x, list | tuple):
        return _stacked(x)
    refuse_tensor(x)
    raise ShapeError(
        f"expected a JAX or NumPy array, got the {type(x).__name__} {reprlib.repr(x)}."
    )


def in_one_dtype(arrays: Sequence[NumPyArray]) -> list[NumPyArray]:
    """The arrays in their common dtype. Empty ones are ignored, since NumPy makes `[]` float64."""
    filled = [array for array in arrays if array.size] or arrays[:1]
    dtype = filled[0].dtype
    if any(array.dtype != dtype for array in filled):
        check_nothing_is_lost(filled, repeat("an item"), "stack")
        dtype = common_dtype(filled, "stack")
    return [x.astype(dtype, copy=False) if x.size else np.zeros(x.shape, dtype) for x in arrays]


def _fetched(x: jax.Array) -> NumPyArray:
    if is_tracer(x):
        raise ShapeError(
            "this works on the host, and the array is traced. Under jit, use "
            "jrs.reshape_dynamic(x, x.shape, bound=...)."
        )
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        raise ShapeError("this works on the host, so it takes jax.random.key_data(keys).")
    if x.is_fully_addressable or x.is_fully_replicated:
        return np.asarray(x)
    assert isinstance(x.sharding, jax.NamedSharding)  # no other kind spans several processes
    everywhere = x.sharding.update(spec=jax.P())
    return np.asarray(jax.jit(_identity, out_shardings=everywhere)(x))


def _identity(x: jax.Array) -> jax.Array:
    return x


def _stacked(items: Sequence[Any]) -> NumPyArray:
    if all(isinstance(item, NUMBERS) for item in items):
        return np.asarray(items)
    arrays = [to_host(item) for item in items]
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise ShapeError(
            f"a list with items of shapes {reprlib.repr(sorted(shapes))} is no array. "
            "To make a batch of them, use jrs.Bounded.stack(items, None)."
        )
    return np.stack(in_one_dtype(arrays))
