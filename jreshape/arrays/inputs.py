"""What counts as an array, and whether JAX is tracing."""

import reprlib
from functools import cache
from types import ModuleType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ..algebra.errors import ShapeError
from ..algebra.shape import Shape
from .placement import sharded_alike

# JAX in gives JAX out and NumPy gives NumPy. A union would make callers' type checkers
# reject `.at[...]` on every result.
Array: TypeAlias = Any

jax.tree_util.register_static(Shape)
# A static value has no leaves for `jnp.array` to take a dtype from, and it would pick floats.
Shape.__jax_array__ = lambda self: jnp.array(tuple(self), int)  # type: ignore[attr-defined]


def is_eager() -> bool:
    """False under any JAX transformation, even for a constant that it closes over."""
    find_top_trace, eager_trace = _trace_finder()
    return type(find_top_trace(())) is eager_trace


@cache
def _trace_finder() -> tuple[Any, type]:
    from jax.extend.core import find_top_trace  # here, because it takes 20 ms to import

    with jax.core.eval_context():
        return find_top_trace, type(find_top_trace(()))


def as_array(x: Any) -> Array:
    """`x` as a JAX or NumPy array. A list is stacked, and stays in NumPy unless it holds JAX."""
    if isinstance(x, (np.ndarray, jax.Array)):
        return x
    if isinstance(x, np.generic):
        return np.asarray(x)
    if isinstance(x, list | tuple):
        return _stack(x)
    if isinstance(x, int | float | complex):
        return jnp.asarray(x)
    if getattr(x, "__jax_array__", None):  # an nnx.Param, for one
        return as_array(x.__jax_array__())
    raise ShapeError(
        f"expected a JAX or NumPy array, got the {type(x).__name__} {reprlib.repr(x)}."
    )


def namespace(*arrays: Any) -> ModuleType:
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def _stack(items: list[Any] | tuple[Any, ...]) -> Array:
    if all(isinstance(item, int | float | complex) for item in items):
        return np.asarray(items)
    arrays = [as_array(item) for item in items]
    for position, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise ShapeError(
                f"cannot stack a list whose item 0 has shape {arrays[0].shape} "
                f"and whose item {position} has shape {array.shape}."
            )
    return namespace(*arrays).stack(sharded_alike(arrays))
