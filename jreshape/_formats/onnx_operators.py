"""The ONNX operators that run on data, written with jreshape's verbs.

Attributes are passed as keywords. If a later opset turned an attribute into an input, one parameter
serves both.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from onnx import TensorProto, helper

from .._core.arguments import as_axis, as_choice, as_size
from .._core.broadcasting import broadcast_shapes
from .._core.errors import ShapeError
from .._core.symbolic import exact_quotient, is_symbolic, larger, same_count, surely_less
from .._ops import verbs
from .._run.arrays import Array, NumPyArray, namespace
from . import operators
from .operators import host_tensor, integers, known

Integers: TypeAlias = list[int] | Array  # An attribute or a tensor, depending on the opset.

# Exporters write a number at least this large for "to the end of the axis".
_ENDLESS = 2**31 - 1


def _listed(value: Integers | None) -> list[int]:
    return [] if value is None else value if isinstance(value, list) else integers(value)


def _reshape(x: Array, shape: Integers | None = None, allowzero: int = 0) -> Array:
    return verbs.reshape(x, _listed(shape), zero="literal" if allowzero else "copy")


def _unsqueeze(x: Array, axes: Integers) -> Array:
    if not isinstance(axes, list) and axes.ndim == 0:
        axes = known(axes)[None]
    return operators.unsqueeze(x, _listed(axes))


def _transpose(x: Array, perm: list[int] | None = None) -> Array:
    return operators.transpose(x, range(x.ndim)[::-1] if perm is None else perm)


def _blocks(verb: Callable[..., Array], x: Array, blocksize: int, mode: str = "DCR") -> Array:
    if x.ndim != 4:
        raise ShapeError(f"the input must be (N, C, H, W), got shape {x.shape}.")
    return verb(x, blocksize, mode=mode, channels="first")


def _constant(**attributes: Any) -> NumPyArray:
    if len(attributes) != 1:
        raise ShapeError(f"a Constant has one value, got {len(attributes)}.")
    ((name, value),) = attributes.items()
    return value if name == "value" else np.array(value, "float32" if "float" in name else "int64")


def _is_text(x: Array) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind in "OSU" and not operators.holds_sizes(x)


def _cast(x: Array, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    """Cast, which exporters put around operators that lack a dtype.

    `round_mode` is ignored: it applies only to float8_e8m0, which is refused.
    """
    if not TensorProto.UNDEFINED < to <= TensorProto.INT4 or to == TensorProto.STRING:
        raise ShapeError(f"a cast to the type {to} is not supported. Those of opset 21 are.")
    dtype = helper.tensor_dtype_to_np_dtype(to)
    if _is_text(x):
        raise ShapeError("a cast from text is not supported.")
    if dtype.name.endswith("int4") and jnp.issubdtype(x.dtype, jnp.inexact):
        raise ShapeError(f"a cast from {x.dtype} to {dtype} is not supported: runtimes differ.")
    if isinstance(x, np.ndarray) and (x := operators.simplified(x)).dtype == object:
        if dtype not in (np.int32, np.int64):  # A symbolic size can stand for either.
            raise operators.needs_a_number([x])
        return x
    if saturate and dtype.name.startswith("float8"):
        most = float(jnp.finfo(dtype).max)
        x = namespace(x).clip(x.astype(np.float32), -most, most)
    if isinstance(x, np.ndarray):
        return np.asarray(x.astype(dtype))
    narrow = jax.dtypes.canonicalize_dtype(dtype)
    if narrow != dtype and not np.can_cast(x.dtype, narrow):
        raise ShapeError(
            f"JAX would cut a cast from {x.dtype} to {dtype}. "
            'Call jax.config.update("jax_enable_x64", True), or stay in NumPy.'
        )
    return x.astype(narrow)


def _axes(x: Array, axes: Integers | None, count: int) -> list[int]:
    """Distinct axes of `x`; by default the first `count`."""
    listed = [as_axis(axis, x.shape) for axis in (range(count) if axes is None else _listed(axes))]
    if len(set(listed)) < len(listed):
        raise ShapeError(f"the axes {listed} are not distinct.")
    return listed


def _slice(
    x: Array,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Array:
    starts, ends = _listed(starts), _listed(ends)
    axes = _axes(x, axes, len(starts))
    steps = [1] * len(starts) if steps is None else _listed(steps)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise ShapeError(
            f"starts {starts}, ends {ends}, axes {axes} and steps {steps} need one length, "
            "and no step may be 0."
        )
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = operators.take(x, axis, _python_slice(x.shape[axis], start, end, step))
    return x


def _python_slice(size: int, start: int, end: int, step: int) -> slice:
    def clamped(index: int) -> int:
        """JAX cannot tell that a huge index is past a symbolic size, or hold it in 32 bits."""
        if is_symbolic(index) or abs(index) < _ENDLESS or surely_less(_ENDLESS, size):
            return index
        return size if index > 0 else -size - 1

    start, end = clamped(start), clamped(end)
    if step < 0 and surely_less(start, -size):
        start = 0  # Going backwards from before the axis, Python takes nothing and ONNX takes one.
    return slice(start, end, step)


def _split(
    x: Array, split: Integers | None = None, *, axis: int = 0, num_outputs: int = 0, count: int
) -> tuple[Array, ...]:
    """Split into `count` parts, one for each output of the node."""
    axis = as_axis(axis, x.shape)
    length = x.shape[axis]
    if split is not None:
        sizes = _listed(split)
    elif num_outputs > 0:  # Only this form lets the last part be shorter.
        most = (length + count - 1) // count
        sizes = [most] * (num_outputs - 1 if num_outputs == count else 0)
        sizes.append(length - sum(sizes))
    else:
        sizes = [exact_quotient([length], [count]) or 0] * count
    sizes = [as_size(size, f"each of the parts {sizes}") for size in sizes]
    if len(sizes) != count or not same_count([sum(sizes)], [length]):
        parts = f"{count} equal parts" if split is None else f"{count} parts of sizes {sizes}"
        raise ShapeError(f"cannot split axis {axis} of {x.shape} into {parts}.")
    stops = zip(sizes, accumulate(sizes), strict=True)
    return tuple(operators.take(x, axis, slice(stop - size, stop)) for size, stop in stops)


def _pad(
    x: Array,
    pads: Integers,
    value: Array | float | None = None,
    axes: Integers | None = None,
    *,
    mode: str = "constant",
) -> Array:
    """Pad. A negative amount crops."""
    as_choice(mode, "mode", ("constant", "edge", "reflect", "wrap"))
    if _is_text(x):
        raise ShapeError("padding text is not supported.")
    amounts, axes = _listed(pads), _axes(x, axes, x.ndim)
    if len(amounts) != 2 * len(axes):
        raise ShapeError(f"the pads {amounts} need two entries for each of the axes {axes}.")
    if value is None or isinstance(value, float):
        value = np.array(value or 0, x.dtype)
    if value.size != 1:
        raise ShapeError(f"it pads with one value, got an array of shape {value.shape}.")
    widths = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, amounts, amounts[len(axes) :], strict=False):
        size = x.shape[axis]
        total = as_size(size + before + after, f"axis {axis} of {x.shape} with the pads {amounts}")
        start, cut_at_end = larger(-before, 0), larger(-after, 0)
        x = operators.take(x, axis, slice(start, larger(size - cut_at_end, 0)))
        # If the crop is longer than the axis, only padding is left.
        overcropped = surely_less(size, start + cut_at_end)
        widths[axis] = (0, total) if overcropped else (before + start, after + cut_at_end)
    return operators.pad(x, widths, mode, known(value).reshape(()))


OPERATORS: dict[str, Callable[..., Array | tuple[Array, ...]]] = {
    "Reshape": _reshape,
    "Flatten": lambda x, axis=1: operators.flatten_to_2d(x, axis),
    "Squeeze": lambda x, axes=None: operators.squeeze(x, _listed(axes)),
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
    "Expand": lambda x, shape: verbs.broadcast_to(x, broadcast_shapes(x.shape, integers(shape))),
    "Tile": lambda x, repeats: operators.tile(x, integers(repeats)),
    "Shape": lambda x, start=0, end=None: host_tensor(x.shape[start:end]),
    "Size": lambda x: host_tensor(prod(x.shape)),
    "DepthToSpace": partial(_blocks, verbs.depth_to_space),
    "SpaceToDepth": partial(_blocks, verbs.space_to_depth),
    "Slice": _slice,
    "Split": _split,
    "Pad": _pad,
    "Cast": _cast,
    "Constant": _constant,
    "Identity": lambda x: x,
    "Gather": lambda x, indices, axis=0: operators.gather(x, indices, axis),
    "Concat": lambda *arrays, axis=1: operators.concatenate(arrays, axis),
}
