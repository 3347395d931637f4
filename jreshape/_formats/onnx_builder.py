"""An ONNX graph under construction, which can work out symbolic sizes from its input's shape."""

import ast
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from .._core.arguments import Sizes
from .._core.errors import ShapeError
from .._core.polynomials import parse_size
from .._core.symbolic import is_symbolic


class Tensor(NamedTuple):
    """A named value in the graph, with the shape and the dtype that it will have."""

    name: str
    shape: Sizes
    dtype: np.dtype[Any]


class Builder:
    """Each method adds nodes, and returns the name or the `Tensor` of their result."""

    def __init__(self, source: Tensor, output_name: str) -> None:
        self.source, self.output_name = source, output_name
        self._prefix = f"{source.name}_to_{output_name}"  # longer than both, so it equals neither
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[bytes, onnx.TensorProto] = {}
        self._sizes: dict[str, str] = {}  # from a size's expression to its scalar's name
        self._read_input_sizes()

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = self.new_name(operator)
        self._nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def new_name(self, hint: str) -> str:
        return f"{self._prefix}/{hint}_{len(self._nodes)}"

    def constant(self, value: ArrayLike, dtype: DTypeLike = np.int64) -> str:
        tensor = numpy_helper.from_array(np.array(value, dtype))
        content = tensor.SerializeToString()
        tensor.name = f"{self._prefix}/constant{len(self._constants)}"
        return self._constants.setdefault(content, tensor).name

    def size(self, size: int) -> str:
        """An int64 scalar."""
        return self._evaluate(parse_size(str(size))) if is_symbolic(size) else self.constant(size)

    def sizes(self, sizes: Iterable[int]) -> str:
        """An int64 vector."""
        if not any(map(is_symbolic, sizes := list(sizes))):
            return self.constant(sizes)
        entries = [
            self.add("Unsqueeze", self.size(size), self.constant([0]))
            if is_symbolic(size)
            else self.constant([size])
            for size in sizes
        ]
        return self.add("Concat", *entries, axis=0)

    def range(self, start: int, stop: int, step: int = 1) -> str:
        """Add a Range node. A constant would make the file grow with the length of the axis."""
        return self.add("Range", *map(self.size, (start, stop, step)))

    def cast(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        if (dtype := np.dtype(dtype)) == x.dtype:
            return x
        # By default an infinity becomes the largest finite float8.
        options = {"saturate": 0} if dtype.name.startswith("float8") else {}
        name = self.add("Cast", x.name, to=helper.np_dtype_to_tensor_dtype(dtype), **options)
        return Tensor(name, x.shape, dtype)

    def reshape(self, x: Tensor, shape: Sizes) -> Tensor:
        """Add a Reshape. One symbolic size is written as -1, unless another size could be 0."""
        if shape == x.shape:
            return x
        symbolic = [axis for axis, size in enumerate(shape) if is_symbolic(size)]
        if len(symbolic) > 1:
            symbolic = [axis for axis in symbolic if not self._knows(parse_size(str(shape[axis])))]
        target = list(shape)
        if len(symbolic) == 1 and 0 not in shape:
            target[symbolic[0]] = -1
        return Tensor(self.add("Reshape", x.name, self.sizes(target), allowzero=1), shape, x.dtype)

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        if list(axes) == sorted(axes):
            return x
        shape = tuple(x.shape[axis] for axis in axes)
        return Tensor(self.add("Transpose", x.name, perm=axes), shape, x.dtype)

    def slice(self, x: Tensor, starts: Sizes, shape: Sizes) -> Tensor:
        """The block of this shape at `starts`."""
        axes = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
        if not axes:
            return x
        first = self.sizes(starts[axis] for axis in axes)
        last = self.sizes(starts[axis] + shape[axis] for axis in axes)
        return Tensor(self.add("Slice", x.name, first, last, self.constant(axes)), shape, x.dtype)

    def finished(self, result: Tensor, title: str) -> onnx.GraphProto:
        """The finished graph, with only the nodes and constants that `result` depends on."""
        last = self.add("Identity", result.name) if result == self.source else result.name
        needed, nodes = {last}, []
        for node in reversed(self._nodes):
            if node.output[0] in needed:
                needed.update(node.input)
                nodes.append(node)
        nodes[0].output[0] = self.output_name
        return helper.make_graph(
            nodes[::-1],
            title,
            [value_info(self.source)],
            [value_info(result._replace(name=self.output_name))],
            [tensor for tensor in self._constants.values() if tensor.name in needed],
        )

    def _read_input_sizes(self) -> None:
        """Solve for the symbols in the input's shape.

        An axis of size `2*h + p` gives `h` only once another axis has given `p`, so this takes
        several passes.
        """
        shape = self.add("Shape", self.source.name)
        waiting = [
            (parse_size(str(size)), self.add("Gather", shape, self.constant(axis)))
            for axis, size in enumerate(self.source.shape)
            if is_symbolic(size)
        ]
        for _ in waiting:
            for expression, value in waiting:
                self._learn(expression, value)

    def _learn(self, expression: ast.expr, value: str) -> None:
        """Note that `expression` has this value, and solve for its part that is not yet known."""
        value = self._sizes.setdefault(ast.dump(expression), value)
        match expression:
            case ast.UnaryOp(ast.USub(), operand):
                self._learn(operand, self.add("Neg", value))
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() as sign, right):
                undo = {ast.Add: "Sub", ast.Sub: "Add", ast.Mult: "Div"}[type(sign)]
                knows_left, knows_right = self._knows(left), self._knows(right)
                if knows_right:
                    self._learn(left, self.add(undo, value, self._evaluate(right)))
                if knows_left and isinstance(sign, ast.Sub):
                    self._learn(right, self.add("Sub", self._evaluate(left), value))
                elif knows_left:
                    self._learn(right, self.add(undo, value, self._evaluate(left)))

    def _knows(self, expression: ast.expr) -> bool:
        try:
            self._evaluate(expression)
        except ShapeError:
            return False
        return True

    def _evaluate(self, expression: ast.expr) -> str:
        if (key := ast.dump(expression)) not in self._sizes:
            self._sizes[key] = self._compute(expression)
        return self._sizes[key]

    def _compute(self, expression: ast.expr) -> str:
        match expression:
            case ast.Constant(int(value)):
                return self.constant(value)
            case ast.UnaryOp(ast.USub(), operand):
                return self.add("Neg", self._evaluate(operand))
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() as sign, right):
                operator = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul"}[type(sign)]
                return self.add(operator, self._evaluate(left), self._evaluate(right))
            case ast.BinOp(base, ast.Pow(), ast.Constant(int(exponent))):
                power = factor = self._evaluate(base)
                for _ in range(exponent - 1):
                    power = self.add("Mul", power, factor)
                return power
            case ast.Call(ast.Name("_mod" | "_min" | "_max" as function), operands):
                return self.add(function[1:].title(), *map(self._evaluate, operands))
            case ast.Call(ast.Name("_floordiv"), operands):
                # Div rounds towards zero, so it is given an exact multiple.
                dividend, divisor = map(self._evaluate, operands)
                multiple = self.add("Sub", dividend, self.add("Mod", dividend, divisor))
                return self.add("Div", multiple, divisor)
        name = ast.unparse(expression).removeprefix("_")
        raise ShapeError(
            f"the size {name} cannot be worked out from the input's shape, {self.source.shape}, "
            f"and a model has nothing else. Export a plan in which {name} is a fixed number."
        )


def value_info(x: Tensor) -> onnx.ValueInfoProto:
    """A symbolic size becomes a named dimension."""
    dims = [str(size) if is_symbolic(size) else size for size in x.shape]
    return helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(x.dtype), dims)
