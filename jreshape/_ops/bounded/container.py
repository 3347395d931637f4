"""`Bounded`: an array whose sizes are known only at run time, in a buffer of static shape."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, cast, overload

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.arguments import Sizes
from ..._core.errors import ShapeError
from ..._core.symbolic import is_symbolic
from ..._run.arrays import Array, NumPyArray, namespace
from ..inputs.host_arrays import is_traced, to_host
from .bounds import BoundLike
from .ragged import pad_array, pad_examples

if TYPE_CHECKING:  # A TypeVar's default needs Python 3.13, and only type checkers read it.
    from typing_extensions import TypeVar

    Data = TypeVar("Data", bound=Array, default=Array, covariant=True)
else:
    from typing import TypeVar

    Data = TypeVar("Data", covariant=True)

_Example: TypeAlias = Array | Sequence[complex]
_PyTree: TypeAlias = Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Bounded(Generic[Data]):
    """An array of varying size, as a pytree of three arrays whose shapes do not vary.

    `Bounded.pad`, `Bounded.stack` and `reshape_dynamic` make one. In a batch, from `stack` or
    from `vmap`, all three arrays have the batch axes in front.

    Attributes:
        data: The values at the start of each axis, and zero outside `dims`.
        dims: The real size of each axis, as int32.
        valid: False only after a bad shape under `on_error="mask"`.

    The three are checked when they are used: `dims` of the wrong rank, below 0 or past the bound
    raise a `ShapeError`. Traced `dims` that are out of range give a mask that is all False.

    >>> padded = jrs.Bounded.pad(np.array([7, 8]), (4,))
    >>> padded.data, padded.mask, padded.unpad()
    (array([7, 8, 0, 0]), array([ True,  True, False, False]), array([7, 8]))
    """

    # Nothing is checked on construction, because JAX rebuilds pytrees around arbitrary objects.
    data: Data
    dims: Array
    valid: Array | np.bool_ = np.True_

    @overload
    @classmethod
    def pad(cls, array: _Example, bound: BoundLike | None) -> "Bounded[NumPyArray]": ...
    @overload
    @classmethod
    def pad(cls, array: _PyTree, bound: _PyTree) -> _PyTree: ...
    @classmethod
    def pad(cls, array: _PyTree, bound: _PyTree) -> _PyTree:
        """Pad one array on the host, into NumPy arrays, so that nothing is compiled for each size.

        Args:
            array: A JAX or NumPy array, or a list of numbers. A dict, a tuple of arrays or
                another pytree gives the same pytree with a `Bounded` at each leaf.
            bound: The size of each axis after padding. None for a size rounds that axis up to a
                power of two, and None alone does so for every axis. For a pytree, one bound for
                all leaves, or the same pytree with a bound at each leaf.

        Raises:
            ShapeError: If the array is past the bound or differs from it in rank, or is traced,
                masked or made of random keys.

        >>> jrs.Bounded.pad(np.ones((5, 80)), (None, 80)).bound
        (8, 80)
        """
        if isinstance(array, (np.ndarray, jax.Array, list)):
            return Bounded(*pad_array(to_host(array), bound))
        structure, batches = pad_examples([array], bound, "pad", Bounded)
        return structure.unflatten(Bounded(data[0, ...], dims[0]) for data, dims in batches)

    @overload
    @classmethod
    def stack(
        cls, arrays: Iterable[_Example], bound: BoundLike | None
    ) -> "Bounded[NumPyArray]": ...
    @overload
    @classmethod
    def stack(cls, arrays: Iterable[_PyTree], bound: _PyTree) -> _PyTree: ...
    @classmethod
    def stack(cls, arrays: Iterable[_PyTree], bound: _PyTree) -> _PyTree:
        """Pad arrays of varying size into one batch, on the host. `jax.vmap` maps over it.

        Args:
            arrays: The examples: JAX or NumPy arrays, or lists of numbers. Pytrees of one
                structure, such as dicts, give one such pytree with a `Bounded` at each leaf. An
                empty list takes its other axes from the other examples, or from the bound.
            bound: The size of each axis of one example after padding, as for `Bounded.pad`. None
                rounds the batch's largest size up to a power of two, so that the number of
                compilations grows with the logarithm of the size.

        Raises:
            ShapeError: If there is no example, the examples differ in structure, no dtype holds
                all their values, or one of them is refused as by `Bounded.pad`.

        >>> batch = jrs.Bounded.stack([[1, 2, 3], [4]], (None,))
        >>> batch.data
        array([[1, 2, 3, 0],
               [4, 0, 0, 0]])
        >>> batch.unpad()
        [array([1, 2, 3]), array([4])]
        """
        if isinstance(arrays, Mapping) or not np.iterable(arrays):
            raise ShapeError(
                f"Bounded.stack takes a list of examples, got a {type(arrays).__name__}. "
                "For one example, use Bounded.pad."
            )
        examples = to_host(arrays) if isinstance(arrays, jax.Array) else arrays
        structure, batches = pad_examples(examples, bound, "stack", Bounded)
        return structure.unflatten(Bounded(x, dims, np.ones(len(x), bool)) for x, dims in batches)

    @property
    def bound(self) -> Sizes:
        """The static shape of `data`, without any batch axes."""
        return _bound_of(well_formed(self))

    @property
    def mask(self) -> Data:
        """True inside `dims`, with the shape of `data`: ready for a `where=` argument."""
        whole = well_formed(self)
        bound, dims = _bound_of(whole), whole.dims
        valid = namespace(whole.data, dims, whole.valid).asarray(whole.valid)
        if is_traced(dims) or any(map(is_symbolic, bound)):
            for axis, size in enumerate(bound):
                valid = valid & (dims[..., axis] <= size)
        else:
            check_dims(to_host(dims), bound)
        return cast(Data, inside_dims(dims, valid, bound))

    def unpad(self) -> Data | Any:
        """The exact array, cut on the host. For a batch, a list with one for each example.

        If the arrays span several processes, each process must call this, and gets the whole.

        Raises:
            ShapeError: While tracing, where `valid` is False, or if `dims` do not fit `data`.
        """
        whole = well_formed(self)
        if is_traced([whole.data, whole.dims, whole.valid]):
            raise ShapeError(
                "unpad() needs the sizes, which are not known while tracing. "
                "Use .data with .mask here, and unpad outside the transformation."
            )
        if False in to_host(whole.valid).flat:
            raise ShapeError("cannot unpad the result of a bad shape: check .valid first.")
        dims = to_host(whole.dims)
        check_dims(dims, _bound_of(whole))
        data = whole.data
        if not isinstance(data, jax.Array):
            return _cut(data, dims)
        if not jax.dtypes.issubdtype(data.dtype, jax.dtypes.prng_key):
            return jax.device_put(_cut(to_host(data), dims))
        as_keys = partial(jax.random.wrap_key_data, impl=jax.random.key_impl(data))
        return jax.tree.map(as_keys, _cut(to_host(jax.random.key_data(data)), dims))


jax.export.register_pytree_node_serialization(
    Bounded,
    serialized_name="jreshape.Bounded",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)


def well_formed(x: Bounded) -> Bounded:
    """`x` with its three fields as arrays. Raises if their shapes or dtypes do not agree."""
    data, dims, valid = map(_as_part, (x.data, x.dims, x.valid))
    batch = dims.shape[:-1]
    is_integer = dims.size == 0 or dims.dtype.kind in "iu"
    if not is_integer or dims.shape != (*data.shape[: len(batch)], data.ndim - len(batch)):
        raise ShapeError(
            f"a Bounded with data of shape {data.shape} needs {data.ndim} integer dims, or a row "
            f"of dims for each example of a batch; got {dims.dtype} of shape {dims.shape}."
        )
    if valid.dtype != bool or valid.shape not in ((), batch):
        raise ShapeError(
            f"a Bounded with dims of shape {dims.shape} needs a bool `valid` of shape {batch}, "
            f"got {valid.dtype} of shape {valid.shape}."
        )
    return Bounded(data, dims, valid)


def check_dims(dims: NumPyArray, bound: Sizes) -> None:
    """Refuse `dims` that are negative or larger than `bound`."""
    for row in dims.reshape(prod(dims.shape[:-1]), len(bound)).tolist():
        if not all(0 <= size <= limit for size, limit in zip(row, bound, strict=True)):
            raise ShapeError(
                f"the Bounded input has dims {tuple(row)}. Each must be from 0 up to its size in "
                f"the bound {bound}."
            )


def inside_dims(dims: Array, valid: Array, bound: Sizes) -> Array:
    """True for the cells of each valid example that lie inside its `dims`."""
    xp, rank = namespace(dims, valid), len(bound)
    for_each_cell = (..., *[None] * rank)
    mask = xp.broadcast_to(valid, dims.shape[:-1]) if valid.ndim < dims.ndim - 1 else valid
    mask = mask[for_each_cell]
    for axis, size in enumerate(bound):
        along_axis = (1,) * (dims.ndim - 1 + axis) + (size,) + (1,) * (rank - axis - 1)
        positions = xp.arange(size, dtype="int32").reshape(along_axis)
        mask = mask & (positions < dims[..., axis][for_each_cell])
    return mask


def _bound_of(whole: Bounded) -> Sizes:
    return tuple(whole.data.shape[whole.dims.ndim - 1 :])


def _as_part(part: Any) -> Array:
    if type(part) in (np.ndarray, np.bool_):
        return np.asarray(part)
    if isinstance(part, (jax.Array, jax.ShapeDtypeStruct)):  # the latter from jax.eval_shape
        return cast(jax.Array, part)
    return jnp.asarray(part) if is_traced(part) else to_host(part)


def _cut(data: NumPyArray, dims: NumPyArray) -> Any:
    if dims.ndim > 1:
        return [_cut(data[example, ...], dims[example]) for example in range(len(dims))]
    return np.array(data[tuple(map(slice, dims.tolist()))], data.dtype)
