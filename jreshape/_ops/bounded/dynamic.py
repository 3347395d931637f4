"""`reshape_dynamic`: a reshape whose target is a tensor."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, overload

import jax
import numpy as np

from ..._core.arguments import Sizes, as_choice
from ..._core.errors import ShapeError
from ..._core.symbolic import is_symbolic
from ..._run.arrays import Array, NumPyArray, is_eager, is_tracer, to_jax
from ..._run.placement import OutSharding, as_sharding, explicit_sharding, onto_mesh
from ..inputs.host_arrays import is_traced, to_host
from ..inputs.operands import as_array
from ..inputs.trees import map_arrays
from ..verbs import reshape
from .bounds import BoundLike, OpenBound, as_bound, resolve_bound, within_limit
from .container import Bounded, check_dims, well_formed
from .reshaping import bounded_reshape
from .shape_tensors import ShapeTensor, as_tensor, known_dims, known_entries, known_sizes

OnError: TypeAlias = Literal["raise", "mask"]
_PyTree: TypeAlias = Any


@overload
def reshape_dynamic(
    x: NumPyArray | list[NumPyArray] | Bounded[NumPyArray],
    shape: ShapeTensor,
    *,
    bound: None = None,
    on_error: OnError = "raise",
    out_sharding: None = None,
) -> NumPyArray: ...
@overload
def reshape_dynamic(
    x: jax.Array | list[jax.Array] | Bounded[jax.Array],
    shape: ShapeTensor,
    *,
    bound: None = None,
    on_error: OnError = "raise",
    out_sharding: OutSharding = None,
) -> jax.Array: ...
@overload
def reshape_dynamic(
    x: Array | Bounded,
    shape: ShapeTensor,
    *,
    bound: None = None,
    on_error: OnError = "raise",
    out_sharding: OutSharding = None,
) -> Array: ...
@overload
def reshape_dynamic(
    x: jax.Array | list[jax.Array] | Bounded[jax.Array],
    shape: ShapeTensor,
    *,
    bound: BoundLike,
    on_error: OnError = "raise",
    out_sharding: OutSharding = None,
) -> Bounded[jax.Array]: ...
@overload
def reshape_dynamic(
    x: Array | list[NumPyArray] | Bounded,
    shape: ShapeTensor,
    *,
    bound: BoundLike,
    on_error: OnError = "raise",
    out_sharding: OutSharding = None,
) -> Bounded: ...
@overload
def reshape_dynamic(
    x: _PyTree,
    shape: ShapeTensor,
    *,
    bound: BoundLike | None = None,
    on_error: OnError = "raise",
    out_sharding: OutSharding = None,
) -> _PyTree: ...
def reshape_dynamic(
    x: _PyTree,
    shape: Any,
    *,
    bound: BoundLike | None = None,
    on_error: OnError = "raise",
    out_sharding: OutSharding = None,
) -> _PyTree:
    """Reshape to the sizes in a tensor. With a bound, one compilation serves every shape.

    Args:
        x: An array or a `Bounded`. A dict or other pytree of them is reshaped leaf by leaf.
        shape: A rank-1 tensor, or a list, of integers or whole floats. One may be -1.
        bound: The largest size of each output axis. Without it, `shape` must be known while
            tracing, and the result is an array. With it, `shape` may be traced, and the result
            is a `Bounded`. None for an axis rounds its size up to a power of two, if that size
            is known while tracing.
        on_error: "raise", or "mask" to turn a bad shape into `valid == False`. "mask" needs a
            bound. It makes no host callback, so it can be exported.
        out_sharding: The result's sharding, even if data has to move between devices.

    Raises:
        ShapeError: If the shape does not fit `x` or the bound, or is traced without a bound, or
            if "raise" is used in code that only some devices of a `shard_map` may reach. A bad
            traced shape raises when the program runs, with the same message, as a
            `jax.errors.JaxRuntimeError` or a `ValueError`.
        ShardingError: If data would move between devices, and `out_sharding` does not ask for it.

    >>> jrs.reshape_dynamic(np.arange(6), np.array([-1, 2])).shape
    (3, 2)
    >>> reshape = jax.jit(lambda x, shape: jrs.reshape_dynamic(x, shape, bound=(3, 4)))
    >>> reshape(jnp.arange(1, 7), jnp.array([2, -1])).data
    Array([[1, 2, 3, 0],
           [4, 5, 6, 0],
           [0, 0, 0, 0]], dtype=int32)
    """
    if type(x) is np.ndarray and bound is None and out_sharding is None and on_error == "raise":
        # A fast path. NumPy's rules are the same, except that it reads any negative size as -1. If
        # NumPy refuses, the general path below explains the error, or accepts whole floats.
        sizes = shape.tolist() if type(shape) is np.ndarray else shape
        try:
            if type(sizes) in (list, tuple) and min(sizes) >= -1:
                return x.reshape(sizes)
        except (TypeError, ValueError):
            pass
    open_bound, on_error = as_dynamic_options(bound, on_error)

    def reshape_leaf(leaf: Any) -> Array | Bounded:
        if open_bound is None:
            return _reshape_exactly(leaf, shape, out_sharding)
        return _reshape_within(leaf, shape, open_bound, on_error, as_sharding(out_sharding))

    return map_arrays("reshape_dynamic", reshape_leaf, x, convert=_as_input)


@overload
def reshape_dynamic_backward(g: jax.Array, x: Array | Bounded, shape: ShapeTensor) -> jax.Array: ...
@overload
def reshape_dynamic_backward(g: Array, x: Array | Bounded, shape: ShapeTensor) -> Array: ...
@overload
def reshape_dynamic_backward(g: _PyTree, x: _PyTree, shape: ShapeTensor) -> _PyTree: ...
def reshape_dynamic_backward(g: _PyTree, x: _PyTree, shape: ShapeTensor) -> _PyTree:
    """The handwritten gradient of `reshape_dynamic` for `x`, or for `x.data` if it is Bounded.

    Args:
        g: The gradient for the result, or for its `.data`. It is reshaped back, and what lies in
            its padding is dropped. If `x` is a pytree, so is this, with an array at each leaf.
        x: The input of the forward call. Only its sizes are read.
        shape: The shape tensor of the forward call.

    Raises:
        ShapeError: If `shape` does not fit `x`, or is past the shape of `g`.

    >>> jrs.reshape_dynamic_backward(jnp.array([[1., 2., 9.], [3., 4., 9.]]), jnp.zeros(4), (2, 2))
    Array([1., 2., 3., 4.], dtype=float32)
    """

    def backward(x: Any, g: Any) -> Array:
        g, source = as_array(g), _as_bounded(x)
        forward = _reshape_within(x, shape, within_limit(g.shape), "raise", None)
        gradient = Bounded(g, forward.dims, forward.valid)
        sharding = explicit_sharding(source.data)
        return _reshape_within(gradient, source.dims, source.bound, "raise", sharding).data

    return map_arrays("reshape_dynamic_backward", backward, x, g, convert=_as_input)


def as_dynamic_options(bound: Any, on_error: Any) -> tuple[OpenBound | None, OnError]:
    """The options of `reshape_dynamic` and of its layer, checked and in plain form."""
    masks = as_choice(on_error, "on_error", ("raise", "mask")) == "mask"
    if masks and bound is None:
        raise ShapeError('on_error="mask" needs a bound: only a Bounded result can be invalid.')
    return None if bound is None else as_bound(bound), "mask" if masks else "raise"


def _as_input(x: Any) -> Array | Bounded:
    return x if isinstance(x, Bounded) else as_array(x)


def _reshape_exactly(x: Any, shape: Any, out_sharding: OutSharding) -> Array:
    if is_traced(shape):
        raise ShapeError(
            "the shape is traced, and XLA needs static shapes. Either pass bound=(largest "
            "size of each axis) and get a padded Bounded result, or make the shape known "
            "while tracing: close over it, or pass a tuple with jax.jit(static_argnames=...)."
        )
    if isinstance(x, Bounded):
        if not is_eager(x):
            raise ShapeError("a Bounded input needs bound=... for the output too.")
        x = _as_bounded(x).unpad()
    return reshape(x, known_sizes(shape), out_sharding=out_sharding)


def _reshape_within(
    x: Any, shape: Any, open_bound: OpenBound, on_error: OnError, out_sharding: OutSharding
) -> Bounded:
    """Check known sizes on the host, and leave traced ones to the compiled program."""
    source, tensor, has_padding = _as_bounded(x), as_tensor(shape), isinstance(x, Bounded)
    if tensor.shape != (len(open_bound),):
        raise ShapeError(
            f"the shape has {tensor.size} sizes, the bound {open_bound} has {len(open_bound)}."
        )
    source_dims, dims = None, None
    try:
        source_dims = _known_source_dims(source)
        if not is_traced(tensor):
            dims = known_dims(source_dims, shape, open_bound)
    except ShapeError:
        if on_error == "raise":
            raise
    is_known = source_dims is not None and not is_traced(tensor)
    if is_known:  # An invalid result has dims of 0.
        sizes: Sequence[int | None] = (0,) * len(open_bound) if dims is None else dims
    else:
        sizes = _stated_sizes(shape if dims is None else dims, len(open_bound))
    bound = resolve_bound(open_bound, sizes)
    is_on_host = isinstance(source.data, np.ndarray) and not any(map(is_symbolic, bound))
    if is_known and is_on_host and out_sharding is None:
        if dims is None:
            return Bounded(np.zeros(bound, source.data.dtype), np.zeros_like(tensor), np.False_)
        exact = source.unpad() if has_padding else source.data
        return Bounded.pad(exact.reshape(dims), bound)
    narrow_dims = source.dims if source.dims.dtype == np.int32 else as_tensor(source.dims)
    source = Bounded(onto_mesh(to_jax(source.data), out_sharding), narrow_dims, source.valid)
    raises = on_error == "raise" and not is_known
    return bounded_reshape(source, tensor, bound, has_padding, raises, out_sharding)


def _as_bounded(x: Any) -> Bounded:
    """`x` as a `Bounded` of one example. A plain array is its own bound."""
    if not isinstance(x, Bounded):
        x = as_array(x)
        return Bounded(x, as_tensor(within_limit(x.shape)))
    x = well_formed(x)
    if x.dims.ndim > 1:
        raise ShapeError(
            f"this Bounded is a batch of shape {x.dims.shape[:-1]}. Map over it with jax.vmap."
        )
    within_limit(x.data.shape)
    return x


def _known_source_dims(source: Bounded) -> Sizes | None:
    """The input's unpadded sizes, or None if they are traced. Raises if they are invalid."""
    if is_traced([source.dims, source.valid]) or any(map(is_symbolic, source.data.shape)):
        return None
    if not source.valid:
        raise ShapeError("the Bounded input is the result of a bad shape: check .valid first.")
    dims = to_host(source.dims)
    check_dims(dims, source.data.shape)
    return tuple(dims.tolist())


def _stated_sizes(shape: Any, rank: int) -> list[int | None]:
    """Each entry of `shape` that is known while tracing, and None for a traced one or a -1."""
    if is_tracer(shape):
        return [None] * rank
    entries = shape if is_traced(shape) else known_entries(shape)
    sizes = [None if is_traced(entry) else known_entries([entry])[0] for entry in entries]
    return [size if type(size) is int and size != -1 else None for size in sizes]
