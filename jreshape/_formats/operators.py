"""The operators that ONNX and Core ML share, in jreshape's verbs."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.arguments import as_axis, as_integer
from .._core.errors import ShapeError
from .._core.symbolic import check_surely_at_least, is_symbolic, same_shape, surely_less
from .._internals.tracers import is_tracer
from .._ops.bounded.shape_tensors import known_entries
from .._ops.inputs.operands import numpy_module_for
from .._ops.verbs import rearrange, reduce, repeat, reshape
from .._run.arrays import Array, NumPyArray, along, namespace, refuse_masked, to_jax


def known(tensor: Array) -> NumPyArray:
    """A tensor whose values decide a shape, on the host."""
    if is_tracer(tensor):
        raise ShapeError(
            "its shape tensor is traced, and XLA needs the value while tracing. Close over it, "
            "as in jax.jit(lambda x: model(x, shape)), or store it in the model. For a shape "
            "that varies, use jrs.reshape_dynamic(x, shape, bound=...)."
        )
    return np.asarray(tensor)


def integers(tensor: Array, *, whole_floats: bool = False) -> list[int]:
    """The entries of a known rank-1 tensor, as Python integers or symbolic sizes."""
    values = known(tensor)
    if values.dtype == object and values.ndim == 1:
        entries = values.tolist()
    else:
        entries = known_entries(values)
        if entries and values.dtype.kind not in "iu" and not whole_floats:
            raise ShapeError(f"a shape tensor holds integers, got {values.dtype}.")
    what = f"each entry of {entries}"
    return [entry if is_symbolic(entry) else as_integer(entry, what) for entry in entries]


def host_tensor(sizes: int | Sequence[Any] | NumPyArray) -> NumPyArray:
    """Sizes in NumPy: int64, or Python objects if any of them is symbolic."""
    tensor = np.array(sizes, object)
    return tensor if any(map(is_symbolic, tensor.flat)) else tensor.astype(np.int64)


def holds_sizes(x: NumPyArray) -> bool:
    """Whether `x` is an object array of sizes, from a symbolic shape, as opposed to strings."""
    return x.dtype == object and all(type(entry) is int or is_symbolic(entry) for entry in x.flat)


def simplified(x: NumPyArray) -> NumPyArray:
    """`x` as int64 if it is an object array of sizes in which none is symbolic."""
    return host_tensor(x) if holds_sizes(x) else x


def needs_a_number(tensors: Iterable[NumPyArray]) -> ShapeError:
    symbol = next(size for x in tensors for size in x.flat if is_symbolic(size))
    return ShapeError(f"it needs a number, and got the symbolic size {symbol}. Fix that size.")


def in_jax(x: Array) -> jax.Array:
    """`to_jax`, also for symbolic sizes."""
    return jnp.array(x.tolist()) if x.dtype == object else to_jax(x)


def take(x: Array, axis: int, index: slice | NumPyArray) -> Array:
    """`x[index]` along one axis."""
    if isinstance(index, slice) and not is_symbolic(step := index.step or 1):
        # XLA aborts on a huge step, and any step past the end of the axis takes one element.
        if not is_symbolic(size := x.shape[axis]):
            index = slice(index.start, index.stop, max(-size - 1, min(step, size + 1)))
        elif abs(step) >= 2**30:
            raise ShapeError(f"the step {step} needs a fixed size in axis {axis} of {x.shape}.")
    return x[(*along(axis, index), ...)]  # The `...` keeps a NumPy result of rank 0 an array.


def gather(x: Array, indices: Array, axis: int) -> Array:
    axis, indices = as_axis(axis, x.shape), simplified(known(indices))
    if indices.dtype.kind != "i":
        raise ShapeError(f"indices are fixed integers, got {indices}.")
    size = x.shape[axis]
    needed = max(int(indices.max(initial=-1)) + 1, -int(indices.min(initial=0)))
    if surely_less(size, needed):
        raise ShapeError(f"{indices} are not all indices into axis {axis} of {x.shape}.")
    check_surely_at_least(size, needed)
    return take(x, axis, indices)


def concatenate(arrays: Sequence[Array], axis: int) -> Array:
    axis = as_axis(axis, arrays[0].shape)
    first, *others = ((x.ndim, *x.shape[:axis], *x.shape[axis + 1 :]) for x in arrays)
    if not all(same_shape(first, other) for other in others):
        raise ShapeError(f"cannot join the shapes {[x.shape for x in arrays]} along axis {axis}.")
    if namespace(*arrays) is np:
        return numpy_module_for(list(arrays)).concatenate(arrays, axis)
    return jnp.concatenate([in_jax(x) for x in arrays], axis)


def pad(x: Array, widths: Sequence[tuple[int, int]], mode: str, value: NumPyArray) -> Array:
    """As `numpy.pad`. Only the mode "constant" uses `value`."""
    if not any(amount != 0 for width in widths for amount in width):
        return x
    refuse_masked(x, "padding in a loaded model")
    if mode == "constant":
        fill = to_jax(value) if isinstance(x, jax.Array) else value
        return namespace(x).pad(x, widths, constant_values=fill)
    for axis, width in enumerate(widths):
        if x.shape[axis] == 0 and width != (0, 0):
            raise ShapeError(f"axis {axis} of {x.shape} has nothing to pad with in mode {mode!r}.")
        if width != (0, 0) and any(map(is_symbolic, (x.shape[axis], *width))):
            raise ShapeError(f"mode {mode!r} needs fixed sizes in axis {axis} of {x.shape}.")
    return namespace(x).pad(x, widths, mode)


def transpose(x: Array, axes: Sequence[int]) -> Array:
    if sorted(axes) != list(range(x.ndim)):
        raise ShapeError(f"{list(axes)} is not a permutation of the axes of {x.shape}.")
    return rearrange(x, f"{_names(range(x.ndim))} -> {_names(axes)}")


def tile(x: Array, repeats: Sequence[int]) -> Array:
    if len(repeats) != x.ndim:
        raise ShapeError(f"the repeats {list(repeats)} need one entry for each axis of {x.shape}.")
    tiled = " ".join(f"(repeats{axis} axis{axis})" for axis in range(x.ndim))
    counts: dict[str, Any] = {f"repeats{axis}": count for axis, count in enumerate(repeats)}
    return repeat(x, f"{_names(range(x.ndim))} -> {tiled}", **counts)


def reduce_axes(x: Array, axes: Iterable[int], reduction: str, keepdims: bool) -> Array:
    reduced = {as_axis(axis, x.shape) for axis in axes}
    kept = ("1" * keepdims if axis in reduced else _names([axis]) for axis in range(x.ndim))
    return reduce(x, f"{_names(range(x.ndim))} -> {' '.join(kept)}", reduction)


def flatten_to_2d(x: Array, axis: int) -> Array:
    axis = axis if axis in (0, x.ndim) else as_axis(axis, x.shape)
    return reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


def squeeze(x: Array, axes: Sequence[int]) -> Array:
    """With no axes, every axis of size 1 goes."""
    units = {axis for axis, size in enumerate(x.shape) if size == 1}
    dropped = {as_axis(axis, x.shape) for axis in axes} or units
    if not dropped <= units:
        raise ShapeError(f"cannot squeeze axis {min(dropped - units)} of {x.shape}: it is not 1.")
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def unsqueeze(x: Array, axes: Sequence[int]) -> Array:
    """Insert axes of size 1. `axes` are positions in the output."""
    rank = x.ndim + len(axes)
    added = {axis % rank for axis in axes if -rank <= axis < rank}
    if len(added) != len(axes):
        raise ShapeError(
            f"the new axes {list(axes)} of {x.shape} must be distinct, from {-rank} to {rank - 1}."
        )
    sizes = iter(x.shape)
    return reshape(x, [1 if axis in added else next(sizes) for axis in range(rank)])


def _names(axes: Iterable[int]) -> str:
    return " ".join(f"axis{axis}" for axis in axes)
