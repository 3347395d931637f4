"""The two kinds of array, and whether JAX is tracing."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from .._core.errors import ShapeError
from .._internals.staging import is_eager as is_eager
from .._internals.tracers import is_tracer as is_tracer

NumPyArray: TypeAlias = NDArray[Any]
Array: TypeAlias = jax.Array | NumPyArray


def namespace(*arrays: object) -> ModuleType:
    """`jax.numpy` if any of the arrays is JAX's, and otherwise `numpy`."""
    for array in arrays:
        if type(array) is not np.ndarray and isinstance(array, jax.Array):
            return jnp
    return np


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """An index that applies to one axis."""
    return (*[slice(None)] * axis, index)


def to_jax(x: Array) -> jax.Array:
    """`x` in JAX. Floats may be rounded to 32 bits, as JAX does, but no value is cut or lost."""
    if isinstance(x, jax.Array):
        return x
    refuse_masked(x, "JAX")
    if x.dtype == object:
        raise ShapeError("JAX cannot hold Python objects, such as an integer of more than 64 bits.")
    narrow = jax.dtypes.canonicalize_dtype(x.dtype)
    if narrow != x.dtype:
        with np.errstate(over="ignore"):
            held = x.astype(narrow)
        lost = held != x if x.dtype.kind in "iu" else np.isinf(held) & np.isfinite(x)
        if lost.any():
            raise ShapeError(
                f"the {x.dtype} value {x[lost].flat[0]} has to go into JAX, and does not fit "
                f'{narrow}. Call jax.config.update("jax_enable_x64", True), or stay in NumPy.'
            )
    return jnp.asarray(x)


def is_masked(x: object) -> bool:
    return type(x) is not np.ndarray and isinstance(x, np.ndarray) and hasattr(x, "filled")


def refuse_masked(x: object, what: str) -> None:
    if is_masked(x):
        raise ShapeError(
            f"{what} cannot keep the mask of a masked array. Pass x.filled(value) instead."
        )


def with_moved_mask(
    x: NumPyArray,
    move_data: Callable[[NumPyArray], NumPyArray],
    move_mask: Callable[[NumPyArray], NumPyArray],
) -> NumPyArray:
    return np.ma.masked_array(move_data(np.ma.getdata(x)), move_mask(np.ma.getmaskarray(x)))
