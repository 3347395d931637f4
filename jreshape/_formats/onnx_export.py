"""A plan as an ONNX model."""

from functools import partial, reduce
from math import prod
from typing import Any, assert_never, cast

import jax.numpy as jnp
import numpy as np
import onnx
from jax.typing import DTypeLike
from onnx import TensorProto, helper

from .._core import operations as ops
from .._core.arguments import Sizes
from .._core.errors import ShapeError, error_context
from .._core.shape import Shape
from .._core.steps import Cropping, Operation, Overlapping, Padding, Placement, Pooling, Windows
from .._core.symbolic import larger
from .._ops.plans.plan import Plan
from .._run.arrays import NumPyArray
from .._run.padding import fill_value
from .files import PathLike, check_names, write_whole
from .onnx_builder import Builder, Tensor
from .onnx_reductions import add_reduction

OPSET, IR_VERSION = 21, 10
_NEWEST_TYPE = TensorProto.INT4  # The types that are numbered after it came with later opsets.


def export(
    plan: Plan,
    path: PathLike | None = None,
    *,
    dtype: DTypeLike = "float32",
    input_name: str = "x",
    output_name: str = "y",
) -> onnx.ModelProto:
    """The plan as a model of opset 21, which gives the values that the plan gives in JAX.

    A symbolic size becomes a named dimension, so one model serves every value of it.

    Args:
        plan: Any plan of one input and one output, or a chain of them.
        path: A file to write the model to. If writing fails, a file that was there is unchanged.
        dtype: The dtype of the input.
        input_name: The name of the model's input.
        output_name: The name of the model's output.

    Raises:
        ShapeError: The reduction is a Python function, or ONNX cannot match it in this dtype;
            opset 21 lacks the dtype; or a symbolic size does not follow from the input's shape.
        OSError: The file cannot be written.
    """
    if not isinstance(plan, Plan):
        raise ShapeError(
            "expected a plan of one input and one output, such as layer.plan(shape); "
            f"got {plan!r}. The plans of split, concat and einsum are not exported."
        )
    with error_context(f"cannot export {plan} to ONNX"):
        check_names(input_name, output_name)
        x = Tensor(input_name, tuple(plan.input_shape), _as_dtype(dtype))
        graph = Builder(x, output_name)
        for operation in plan._program.operations:
            x = _add(graph, x, operation)
    model = helper.make_model(
        graph.finished(x, str(plan)),
        producer_name="jreshape",
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
    )
    if path is not None:
        write_whole(path, model.SerializeToString())
    return model


def _as_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        given = np.dtype("float32" if dtype is None else dtype)
        if helper.np_dtype_to_tensor_dtype(given) <= _NEWEST_TYPE:
            return given
    except (TypeError, ValueError):
        pass
    raise ShapeError(f"{dtype!r} is not a dtype that opset {OPSET} of ONNX has.")


def _add(graph: Builder, x: Tensor, operation: Operation) -> Tensor:
    def wide() -> Tensor:
        return graph.cast(x, _supported(x.dtype))

    match operation:
        case ops.Reshape():  # onnxruntime cannot reshape 4-bit integers.
            y = graph.reshape(wide() if x.dtype.name.endswith("int4") else x, operation.shape)
        case ops.Transpose():
            y = graph.transpose(x, operation.axes)
        case ops.Broadcast():
            y = _broadcast(graph, operation.shape, wide())
        case Padding() if operation.mode == "constant":
            y = _pad(graph, operation, fill_value(operation, x.dtype), wide())
        case Padding():
            y = _pad_with_copies(graph, operation, wide())
        case Cropping() if operation.padding.mode == "constant":
            starts = tuple(before for before, _ in operation.padding.widths)
            y = graph.slice(wide(), starts, operation.shape)
        case Windows():
            y = _slide(graph, operation, wide())
        case Placement():  # A model runs on one device.
            y = x
        case ops.Reduce():
            return add_reduction(graph, x, operation)
        case Pooling():
            return reduce(partial(_add, graph), cast(list[Operation], operation.unfused()), x)
        case Cropping() | Overlapping():
            raise AssertionError(f"only a backward rule or undo holds {operation}, and no plan")
        case _:
            assert_never(operation)
    return graph.cast(y, x.dtype)


def _supported(dtype: np.dtype[Any]) -> DTypeLike:
    """The dtype to compute in. Most ONNX operators lack types such as float8, so use 32 bits."""
    if issubclass(dtype.type, np.number) or not jnp.issubdtype(dtype, jnp.number):
        return dtype
    return np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32


def _broadcast(graph: Builder, shape: Sizes, x: Tensor) -> Tensor:
    if 0 in shape:  # onnxruntime's optimizer takes an Expand to size 0 for one that does nothing.
        return graph.reshape(graph.slice(graph.reshape(x, (prod(x.shape),)), (0,), (0,)), shape)
    # Expand broadcasts both ways, so a 1 keeps an axis as it is.
    before = Shape(x.shape).extended(len(shape))
    stretched = [1 if old == new else new for old, new in zip(before, shape, strict=True)]
    return Tensor(graph.add("Expand", x.name, graph.sizes(stretched)), shape, x.dtype)


def _pad(graph: Builder, operation: Padding, fill: NumPyArray | None, x: Tensor) -> Tensor:
    if x.dtype in (np.int16, np.uint16):  # onnxruntime pads neither.
        return graph.cast(_pad(graph, operation, fill, graph.cast(x, np.int32)), x.dtype)
    befores, afters = zip(*operation.widths, strict=True)
    value = [] if fill is None else [graph.constant(fill, x.dtype)]
    padded = graph.add("Pad", x.name, graph.sizes(befores + afters), *value)
    return Tensor(padded, operation.shape, x.dtype)


def _pad_with_copies(graph: Builder, operation: Padding, x: Tensor) -> Tensor:
    """Pad by edge, wrap or reflect. It uses Gather, since ONNX's Pad reflects at most once."""
    name = x.name
    for axis in operation.axes:
        length, (before, after) = x.shape[axis], operation.widths[axis]
        positions = graph.range(-before, length + after)
        name = graph.add("Gather", name, _sources(graph, positions, length, operation), axis=axis)
    return Tensor(name, operation.shape, x.dtype)


def _sources(graph: Builder, positions: str, length: int, operation: Padding) -> str:
    """For each position in the padded axis, the index of the element that it copies."""
    match operation.mode:
        case "edge":
            return graph.add("Clip", positions, graph.size(0), graph.size(length - 1))
        case "wrap":
            return graph.add("Mod", positions, graph.size(larger(length, 1)))
        case "reflect":
            period = graph.size(larger(2 * length - 2, 1))
            phase = graph.add("Mod", positions, period)
            return graph.add("Min", phase, graph.add("Sub", period, phase))
        case "constant":
            raise AssertionError("constant padding copies nothing")
        case _:
            assert_never(operation.mode)


def _slide(graph: Builder, operation: Windows, x: Tensor) -> Tensor:
    """Take windows with one Gather for each axis, and then move the windows' own axes last."""
    rank, name = len(x.shape), x.name
    order = list(range(rank))  # the result's axis that is now at each position
    for inner, (axis, size, stride, dilation) in enumerate(operation.windows, rank):
        starts = graph.range(0, operation.shape[axis] * stride, stride)
        column = graph.add("Unsqueeze", starts, graph.constant([1]))
        indices = graph.add("Add", column, graph.range(0, size * dilation, dilation))
        name = graph.add("Gather", name, indices, axis=order.index(axis))
        order.insert(order.index(axis) + 1, inner)
    gathered = Tensor(name, tuple(operation.shape[axis] for axis in order), x.dtype)
    return graph.transpose(gathered, [order.index(axis) for axis in sorted(order)])
