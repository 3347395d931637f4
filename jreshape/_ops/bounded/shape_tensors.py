"""Reading a shape that arrives as a tensor: on the host if it is known, else in the program."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, SupportsFloat, SupportsIndex, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._core.arguments import MAX_RANK, Sizes, as_shape
from ..._core.errors import ShapeError, error_context
from ..._core.inference import check_wildcard, solve
from ..._core.symbolic import is_symbolic
from ..._run.arrays import Array, is_tracer
from ..inputs.host_arrays import is_traced, to_host
from .bounds import MAX_ELEMENTS, OpenBound, check_inside

ShapeTensor: TypeAlias = Array | SupportsIndex | Sequence[SupportsIndex | SupportsFloat]

_REFUSED_SIZE = -2


def known_entries(shape: Any) -> list[Any]:
    """The entries of `shape` as Python numbers, which cannot overflow. Whole floats become ints."""
    if isinstance(shape, (np.ndarray, jax.Array)):
        _check_tensor(shape)
        tensor = to_host(shape)
        shape = tensor.tolist()
        if tensor.dtype.kind in "iu":
            return list(shape)
    elif isinstance(shape, range):
        shape = as_shape(shape, "the shape tensor", -1)
    elif hasattr(shape, "__jax_array__") and hasattr(shape, "ndim"):  # an nnx.Variable, for one
        return known_entries(to_host(shape))
    elif not isinstance(shape, (list, tuple)):
        shape = [shape]
    if len(shape) > MAX_RANK:
        raise ShapeError(f"the shape has more than {MAX_RANK} axes, which is jreshape's limit.")
    return [entry if type(entry) is int else _as_python_number(entry) for entry in shape]


def known_sizes(shape: Any) -> Sizes:
    entries = tuple(known_entries(shape))
    if float in map(type, entries):
        raise ShapeError(f"the shape {entries} has a size that is not a whole number.")
    return as_shape(entries, "the shape", -1)


def known_dims(source: Sizes | None, shape: Any, bound: OpenBound) -> Sizes:
    """The output's sizes, for a shape that is known on the host. Run-time errors reuse its text.

    If `source` is None, the element count is not checked, and a -1 is left in place.
    """
    origin, entries = "" if source is None else f" {source}", tuple(known_entries(shape))
    with error_context(f"cannot reshape{origin} to {entries} in the bound {bound}"):
        dims = known_sizes(entries)
        check_wildcard(dims)
        dims = dims if source is None else solve(source, dims, "the input")
        check_inside(dims, bound)
    return dims


def as_tensor(shape: Any) -> Array:
    """`shape` as a tensor for `traced_dims`. A size too large for int32 becomes the invalid -2."""
    tensor: Array
    if is_tracer(shape):
        tensor = shape
    elif is_traced(shape):
        with jax.numpy_dtype_promotion("standard"):
            tensor = jnp.stack([_as_entry(size) for size in shape])
    else:
        entries = known_entries(shape)
        as_shape([entry for entry in entries if type(entry) not in (int, float)], "the shape")
        sizes = [entry if _fits_int32(entry) else _REFUSED_SIZE for entry in entries]
        tensor = (jnp if any(map(is_symbolic, sizes)) else np).array(sizes, np.int32)
    _check_tensor(tensor)
    return tensor


def traced_dims(count: jax.Array, shape: jax.Array, bound: Sizes) -> tuple[jax.Array, jax.Array]:
    """The output's sizes for an input of `count` elements, and whether `shape` is valid."""
    # These are plain primitives, because jax.numpy's wrappers would slow the first call.
    limits, ones = as_tensor(bound), np.ones(len(bound), np.int32)
    sizes = shape.astype(jnp.int32)
    is_exact = (sizes.astype(shape.dtype) == shape) & ((sizes < 0) == (shape < 0))
    is_wildcard = sizes == -1
    # Clipped sizes multiply to at most the bound's count, so int32 cannot overflow.
    clipped = lax.clamp(0 * ones, sizes, limits)
    given_count = lax.reduce_prod(lax.select(is_wildcard, ones, clipped), (0,))
    missing = lax.div(count, lax.max(given_count, np.int32(1)))
    dims = lax.select(is_wildcard, lax.broadcast(missing, sizes.shape), sizes)
    wildcards = lax.reduce_sum(is_wildcard.astype(jnp.int32), (0,))
    valid = (
        lax.reduce_and(is_exact & (dims >= 0) & (dims <= limits), (0,))
        & (lax.select(wildcards == 0, given_count, given_count * missing) == count)
        & (wildcards <= lax.min(given_count, np.int32(1)))  # at most one -1, and none beside a 0
    )
    return dims, valid


def _as_python_number(entry: Any) -> Any:
    entry = entry.tolist() if hasattr(entry, "tolist") else entry
    return int(entry) if isinstance(entry, float) and entry.is_integer() else entry


def _fits_int32(entry: Any) -> bool:
    return is_symbolic(entry) or (type(entry) is int and -1 <= entry <= MAX_ELEMENTS)


def _as_entry(size: Any) -> Array:
    if not is_traced(size):
        return as_tensor([size]).reshape(())
    size = jnp.asarray(size)
    if size.ndim != 0 or not _is_real(size.dtype):
        raise ShapeError(f"a size is one number, got {size.dtype} of shape {size.shape}.")
    # A narrow type would round or wrap the other entries.
    return size.astype(jnp.float32) if size.dtype.itemsize < 4 else size


def _check_tensor(shape: Array) -> None:
    if shape.ndim != 1 or shape.size > MAX_RANK or not _is_real(shape.dtype):
        raise ShapeError(
            f"a shape tensor has rank 1 and up to {MAX_RANK} integers or whole floats; "
            f"got {shape.dtype} of shape {shape.shape}."
        )


@lru_cache(maxsize=64)
def _is_real(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(dtype, jnp.floating)
