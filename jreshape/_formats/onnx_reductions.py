"""Reductions in ONNX that give JAX's values.

ONNX leaves NaN in a maximum undefined, and onnxruntime adds and multiplies integers as floats, so
the Reduce operators alone are not enough. Runtimes reduce only a few wide types, so the data is
cast to one, and the result is cast back.
"""

from math import prod
from typing import assert_never, cast

import jax
import jax.numpy as jnp
import numpy as np
from onnx import helper

from .._core import operations as ops
from .._core.errors import ShapeError
from .._run.dtypes import DType
from .onnx_builder import Builder, Tensor, value_info


def add_reduction(graph: Builder, x: Tensor, operation: ops.Reduce) -> Tensor:
    if callable(operation.reducer):
        raise ShapeError("its reduction is a Python function.")
    name = cast(ops.ReductionName, operation.reducer)
    _check_dtype(name, x.dtype)
    # Use 64 bits if the model's input has them, whatever this process has enabled.
    with jax.enable_x64(graph.source.dtype.itemsize >= 8):
        result = jax.eval_shape(getattr(jnp, name), np.zeros(1, x.dtype)).dtype
    is_float = jnp.issubdtype(result, jnp.floating)
    wide = np.int64 if not is_float else np.float64 if result.itemsize == 8 else np.float32
    match name:
        case "any" | "all":
            y = _truth(graph, x, operation, of_all=name == "all")
        case "max" | "min":
            y = _extremum(graph, graph.cast(x, wide), operation, is_unsigned=x.dtype == np.uint64)
        case "mean":
            y = _mean(graph, graph.cast(x, wide), operation)
        case "sum" | "prod" if is_float:
            y = _reduce(graph, name, graph.cast(x, wide), operation)
        case "sum" | "prod":
            y = _whole_numbers(graph, graph.cast(x, wide), operation)
        case _:
            assert_never(name)
    return graph.cast(y, result)


def _check_dtype(name: ops.ReductionName, dtype: DType) -> None:
    if not jnp.issubdtype(dtype, jnp.number) and dtype != np.bool_:
        raise ShapeError(f"the dtype {dtype} holds no numbers to reduce.")
    if dtype.kind == "c":
        raise ShapeError(
            "ONNX has no arithmetic on complex numbers. "
            "For a sum or a mean, reduce the real and imaginary parts as floats."
        )
    is_float8, is_int4 = dtype.name.startswith("float8"), dtype.name.endswith("int4")
    if (is_float8 and name == "mean") or ((is_float8 or is_int4) and name in ("sum", "prod")):
        wider = "float32" if is_float8 else "int8"
        raise ShapeError(
            f"ONNX has no {name} of {dtype}. Convert the data, and export with dtype={wider!r}."
        )


def _reduce(graph: Builder, name: str, x: Tensor, operation: ops.Reduce) -> Tensor:
    axes = graph.constant(operation.axes)
    y = graph.add(f"Reduce{name.title()}", x.name, axes, keepdims=0, noop_with_empty_axes=1)
    return Tensor(y, operation.shape, x.dtype)


def _truth(graph: Builder, x: Tensor, operation: ops.Reduce, of_all: bool) -> Tensor:
    """`any` or `all`, as a sum or a product of ones and zeros. An empty group is right too."""
    ones = graph.cast(graph.cast(x, bool), np.float32)
    return graph.cast(_reduce(graph, "prod" if of_all else "sum", ones, operation), bool)


def _extremum(graph: Builder, x: Tensor, operation: ops.Reduce, is_unsigned: bool) -> Tensor:
    name = str(operation.reducer)
    if is_unsigned:  # Flipping the top bit turns the order of uint64 into that of int64.
        top_bit = graph.constant(-(2**63))
        flipped = x._replace(name=graph.add("BitwiseXor", x.name, top_bit))
        y = _reduce(graph, name, flipped, operation)
        return y._replace(name=graph.add("BitwiseXor", y.name, top_bit))
    y = _reduce(graph, name, x, operation)
    if x.dtype == np.int64:
        return y
    is_nan = Tensor(graph.add("IsNaN", x.name), x.shape, np.dtype(bool))
    has_nan = _truth(graph, is_nan, operation, of_all=False)
    return y._replace(
        name=graph.add("Where", has_nan.name, graph.constant(np.nan, x.dtype), y.name)
    )


def _mean(graph: Builder, x: Tensor, operation: ops.Reduce) -> Tensor:
    """The sum divided by the number of elements that are not padding. An empty mean is NaN."""
    padded = {axis for span in operation.real for axis in span.axes}
    counts = graph.size(prod(x.shape[axis] for axis in operation.axes if axis not in padded))
    for axes, strides, start, stop in operation.real:
        shape = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
        positions = graph.size(0)
        for axis, stride in zip(axes, strides, strict=True):
            sizes = tuple(size if other == axis else 1 for other, size in enumerate(x.shape))
            steps = graph.add("Mul", graph.range(0, x.shape[axis]), graph.size(stride))
            column = graph.reshape(Tensor(steps, (x.shape[axis],), np.dtype(np.int64)), sizes)
            positions = graph.add("Add", positions, column.name)
        from_start = graph.add("GreaterOrEqual", positions, graph.size(start))
        is_real = graph.add("And", from_start, graph.add("Less", positions, graph.size(stop)))
        mask = graph.cast(Tensor(is_real, shape, np.dtype(bool)), np.int64)
        real = _reduce(graph, "sum", mask, operation)
        counts = graph.add("Mul", counts, real.name)
    divisor = graph.add("Cast", counts, to=helper.np_dtype_to_tensor_dtype(x.dtype))
    total = _reduce(graph, "sum", x, operation)
    return total._replace(name=graph.add("Div", total.name, divisor))


def _whole_numbers(graph: Builder, x: Tensor, operation: ops.Reduce) -> Tensor:
    """An integer sum or product, accumulated row by row in int64, so that it wraps as in JAX."""
    kept = [axis for axis in range(len(x.shape)) if axis not in operation.axes]
    count = prod(x.shape[axis] for axis in operation.axes)
    rows = graph.reshape(graph.transpose(x, [*operation.axes, *kept]), (count, *operation.shape))
    # A first row of the neutral value gives an empty group its result.
    widths = graph.constant([1] + [0] * (2 * len(rows.shape) - 1))
    padded = graph.add("Pad", rows.name, widths, graph.constant(operation.reducer == "prod"))
    if operation.reducer == "sum":
        totals = graph.add("CumSum", padded, graph.constant(0))
        return Tensor(graph.add("Gather", totals, graph.constant(-1)), operation.shape, x.dtype)
    before, row, after = (
        value_info(Tensor(graph.new_name(name), operation.shape, x.dtype))
        for name in ("before", "row", "after")
    )
    multiply = helper.make_node("Mul", [before.name, row.name], [after.name])
    body = helper.make_graph([multiply], "product", [before, row], [after])
    ones = graph.add("Gather", padded, graph.constant(0))
    product = graph.add("Scan", ones, padded, body=body, num_scan_inputs=1)
    return Tensor(product, operation.shape, x.dtype)
