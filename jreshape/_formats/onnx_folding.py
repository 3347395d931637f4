"""Constant folding of ONNX nodes, such as the arithmetic that computes a shape.

ONNX's reference evaluator runs them. It does not support symbolic sizes, so the few operators that
make sense for those are implemented here, entry by entry.
"""

import operator
from collections.abc import Callable
from functools import cached_property, reduce
from math import prod

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

from .._core.errors import ShapeError
from .._core.symbolic import check_surely_at_least, larger, same_count, smaller, surely_less
from .._run.arrays import Array, NumPyArray
from .operators import holds_sizes, host_tensor, known, needs_a_number, simplified

MAX_FOLDED_ELEMENTS = 2**22

# ONNX cannot infer the output sizes of these, but they are bounded by the input's size.
_SELECTIONS = ("NonZero", "Compress", "Unique")
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


class FoldedNode:
    """One checked node, as a function of known tensors."""

    def __init__(self, node: onnx.NodeProto, opset: int) -> None:
        self.node, self.opset = node, opset
        self.schema = onnx.defs.get_schema(node.op_type, opset)
        if node.op_type.startswith(_RANDOM):
            raise ShapeError("its result is random, and a loaded model is a pure function.")

    def __call__(self, *operands: Array | None) -> tuple[Array, ...]:
        pairs = zip(self.node.input, operands, strict=True)
        inputs = {name: _checked_operand(x) for name, x in pairs if x is not None}
        if any(map(holds_sizes, inputs.values())):
            return (_on_symbolic_sizes(self.node, [inputs[x] for x in self.node.input if x]),)
        widths = {x.dtype.name for x in inputs.values()}
        if self.node.op_type in _ON_SIZES and {"int32", "int64"} <= widths:
            # A part of a symbolic shape is int64, even if the shape was cast to int32.
            inputs |= {name: x.astype("int64") for name, x in inputs.items() if x.dtype == "int32"}
        outputs = [name for name in self.node.output if name]
        try:
            self._check_output_sizes(inputs)
            with np.errstate(all="ignore", divide="raise"):
                results = dict(zip(outputs, self._evaluator.run(outputs, inputs), strict=True))
        except ShapeError:
            raise
        except Exception as error:  # onnx raises arbitrary exceptions for a bad operand
            raise ShapeError(f"{type(error).__name__}: {error}") from None
        return tuple(np.asarray(results.get(name, ())) for name in self.node.output)

    @cached_property
    def _evaluator(self) -> ReferenceEvaluator:
        """It gets a one-node graph, because for a bare node it assumes the newest opset."""
        inputs, outputs = (
            [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names) if name]
            for names in (self.node.input, self.node.output)
        )
        graph = helper.make_graph([self.node], "folded", inputs, outputs)
        return ReferenceEvaluator(graph, opsets={"": self.opset})

    def _check_output_sizes(self, inputs: dict[str, NumPyArray]) -> None:
        """Refuse a result that is too large, before it is allocated."""
        if self.node.op_type in _SELECTIONS:
            return
        tensors = {name: numpy_helper.from_array(x, name) for name, x in inputs.items()}
        types = {
            name: helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            for name, tensor in tensors.items()
        }
        opsets = [helper.make_opsetid("", self.opset)]
        inferred = shape_inference.infer_node_outputs(
            self.schema, self.node, types, tensors, opset_imports=opsets
        )
        for name in filter(None, self.node.output):
            tensor_type = inferred.get(name, onnx.TypeProto()).tensor_type
            dims = tensor_type.shape.dim
            if not tensor_type.HasField("shape") or not all(d.HasField("dim_value") for d in dims):
                raise ShapeError(f"ONNX cannot tell the shape of {name!r} before computing it.")
            _check_size(tuple(d.dim_value for d in dims))


def _check_size(shape: tuple[int, ...]) -> None:
    if prod(shape) > MAX_FOLDED_ELEMENTS:
        raise ShapeError(
            f"it computes with a tensor of shape {shape}, and arithmetic on known tensors stops "
            f"at {MAX_FOLDED_ELEMENTS:,} elements. Store the result in the model instead."
        )


def _checked_operand(x: Array) -> NumPyArray:
    x = known(x)
    _check_size(x.shape)
    return simplified(x)


def _on_symbolic_sizes(node: onnx.NodeProto, operands: list[NumPyArray]) -> NumPyArray:
    truncates = any(attribute.name == "fmod" and attribute.i for attribute in node.attribute)
    name = "TruncatedMod" if truncates else node.op_type
    rule = (_ARITHMETIC | _COMPARISONS).get(name)
    if rule is None:
        raise needs_a_number(operands)
    try:
        _check_size(np.broadcast_shapes(*(x.shape for x in operands)))
        entries = np.vectorize(rule, [object])(*(x.astype(object) for x in operands))
    except ShapeError:
        raise
    except (ValueError, ZeroDivisionError) as error:
        raise ShapeError(str(error)) from None
    return entries.astype(bool) if name in _COMPARISONS else host_tensor(entries)


def _less(a: int, b: int) -> bool:
    if surely_less(a, b):
        return True
    check_surely_at_least(a, b)
    return False


def _equal(a: int, b: int) -> bool:
    return not surely_less(a, b) and not surely_less(b, a) and same_count([a], [b])


def _truncated_quotient(a: int, b: int) -> int:
    """ONNX rounds towards zero, and Python rounds down."""
    return a // b if _less(a, 0) == _less(b, 0) else -(-a // b)


_ARITHMETIC: dict[str, Callable[..., int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Mod": operator.mod,
    "Div": _truncated_quotient,
    "TruncatedMod": lambda a, b: a - b * _truncated_quotient(a, b),
    "Min": lambda *sizes: reduce(smaller, sizes),
    "Max": lambda *sizes: reduce(larger, sizes),
    "Where": lambda condition, a, b: a if condition else b,
}
_COMPARISONS: dict[str, Callable[..., int]] = {
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: not _less(b, a),
    "GreaterOrEqual": lambda a, b: not _less(a, b),
}
_ON_SIZES = {*_ARITHMETIC, *_COMPARISONS, "Range"}
