"""Reading ONNX models and nodes."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, SupportsIndex

import onnx
from onnx import numpy_helper
from onnx.external_data_helper import ExternalDataInfo

from .._core.arguments import as_integer
from .._core.errors import ShapeError, error_context
from .._run.arrays import Array, NumPyArray
from .files import PathLike, opened
from .graph import (
    ANY_SHAPE,
    LoadedModel,
    ModelGraph,
    ModelInput,
    ModelNode,
    as_function,
    node_as_function,
)
from .onnx_folding import FoldedNode
from .onnx_operators import OPERATORS
from .operators import known

NEWEST_OPSET = min(29, onnx.defs.onnx_opset_version())  # A later opset may redefine operators.
_DOMAINS = ("", "ai.onnx")
# Older forms of these take other operands, or the reference evaluator gets them wrong.
_FIRST_OPSETS = {
    "Tile": 6,
    "Cast": 6,
    "Pad": 2,
    "Resize": 11,
    "BatchNormalization": 14,
    "RoiAlign": 16,
    "GroupNormalization": 21,
}
_WHOLE_NETWORKS = "To run a whole network, use onnxruntime, or jaxonnxruntime for JAX."


def load(model_or_path: onnx.ModelProto | PathLike) -> LoadedModel:
    """A graph of shape operators as a function.

    Any other operator may work on shapes and constants, but not on the data of an input.

    Args:
        model_or_path: An `onnx.ModelProto`, or the path of a file that holds one.

    Returns:
        A function of the graph's inputs, in order, for JAX or NumPy arrays. It gives one array, or
        a tuple if the graph has several outputs, and raises `ShapeError` for an input that does
        not fit.

    Raises:
        FileNotFoundError: There is no such file.
        ShapeError: The file is damaged, or the graph computes with its data, as a network does.
    """
    with opened(model_or_path, onnx.ModelProto, "ONNX") as (model, path):
        opsets = [entry.version for entry in model.opset_import if entry.domain in _DOMAINS]
        if not model.HasField("graph") or not opsets:
            missing = "standard opset" if model.HasField("graph") else "graph"
            raise ShapeError(f"it has no {missing}: it is truncated, or is not an ONNX model.")
        constants, nodes, outputs = _contents(model.graph, _as_opset(opsets[0]), path)
        inputs = [_input(value) for value in model.graph.input if value.name not in constants]
        return as_function(str(path or "the ONNX model"), inputs, constants, nodes, outputs)


def from_node(node: onnx.NodeProto, opset: SupportsIndex) -> LoadedModel:
    """One shape operator as a function.

    Args:
        node: The node, as `onnx.helper.make_node` gives it.
        opset: The version of ONNX that defines it.

    Returns:
        A function of the node's inputs, in order and without those that it leaves out. It gives
        one array, or a tuple if the node has several outputs.

    Raises:
        ShapeError: The node is not valid in that opset, or is not a shape operator.
    """
    if not isinstance(node, onnx.NodeProto):
        raise ShapeError(f"expected an onnx.NodeProto, got a {type(node).__name__}.")
    return node_as_function(_node(node, _as_opset(opset), "node"))


def _as_opset(value: SupportsIndex) -> int:
    if not 1 <= (opset := as_integer(value, "the opset")) <= NEWEST_OPSET:
        raise ShapeError(f"opset {opset} is not supported; 1 to {NEWEST_OPSET} are.")
    return opset


def _contents(
    graph: onnx.GraphProto, opset: int, path: Path | None
) -> tuple[dict[str, NumPyArray], list[ModelNode], list[str]]:
    """A graph's constants, its nodes and the names of its outputs."""
    if graph.sparse_initializer:
        raise ShapeError("sparse initializers are not supported.")
    nodes = [_node(node, opset, f"node {position}") for position, node in enumerate(graph.node)]
    return _initializers(graph, path), nodes, [output.name for output in graph.output]


def _node(node: onnx.NodeProto, opset: int, place: str) -> ModelNode:
    kind, inputs, outputs = node.op_type, tuple(node.input), tuple(node.output)
    label = f"{kind} {place}" + (f" {node.name!r}" if node.name else "")
    with error_context(f"cannot read {label}"):
        if node.domain not in _DOMAINS:
            raise ShapeError(
                f"the operator {node.domain}.{kind} is not supported. {_WHOLE_NETWORKS}"
            )
        if kind == "If":
            return _branching(node, opset, label)
        standard, attributes = _checked(node, opset)
        if opset < _FIRST_OPSETS.get(kind, 1) or _has_changed_meaning(standard, opset):
            raise ShapeError(
                f"its form in opset {opset} is not supported. Convert a graph of shape operators "
                f"to a later opset with onnx.version_converter. {_WHOLE_NETWORKS}"
            )
        if kind not in OPERATORS:
            refusal = (
                f"the operator {kind} is not supported on data, only on shapes and constants. "
                f"On data these are: {', '.join(OPERATORS)}. {_WHOLE_NETWORKS}"
            )
            return ModelNode(label, inputs, outputs, FoldedNode(standard, opset), refusal=refusal)
        if kind == "Concat" and not all(inputs):
            raise ShapeError("one of its inputs has no name.")
    attributes.pop("consumed_inputs", None)  # It is a memory hint in opset 1.
    if kind == "Split":
        attributes["count"] = len(outputs)
    return ModelNode(
        label,
        inputs,
        outputs,
        partial(OPERATORS[kind], **attributes),
        known=() if kind == "Concat" else range(1, len(inputs)),
        reads_only_shape=kind in ("Shape", "Size"),
    )


def _checked(node: onnx.NodeProto, opset: int) -> tuple[onnx.NodeProto, dict[str, Any]]:
    """A copy of the node that ONNX's checker has passed, and the values of its attributes."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    try:
        # Names that start with __ are private notes.
        public = [attribute for attribute in node.attribute if attribute.name[:2] != "__"]
        if any(attribute.type == attribute.GRAPH for attribute in public):
            raise ShapeError(f"loops are not supported. {_WHOLE_NETWORKS}")
        standard = onnx.NodeProto(
            op_type=node.op_type, input=node.input, output=node.output, attribute=public
        )
        attributes = {attribute.name: _attribute(attribute) for attribute in public}
        onnx.checker.check_node(standard, context)
    except (onnx.checker.ValidationError, ValueError) as error:
        raise ShapeError(f"in opset {opset}: {error}") from None
    return standard, attributes


def _has_changed_meaning(node: onnx.NodeProto, opset: int) -> bool:
    """Whether a later opset removed an attribute of this node, or changed a default.

    The reference evaluator would then compute the newer operator.
    """
    if node.op_type in OPERATORS:
        return False
    old, new = onnx.defs.get_schema(node.op_type, opset), onnx.defs.get_schema(node.op_type)
    kept = {*new.attributes, *(operand.name.lower() for operand in new.inputs)}
    return any(attribute.name not in kept for attribute in node.attribute) or any(
        old.attributes[name].default_value != new.attributes[name].default_value
        for name in old.attributes.keys() & new.attributes.keys()
    )


def _branching(node: onnx.NodeProto, opset: int, label: str) -> ModelNode:
    """An If on a known condition. PyTorch writes one to squeeze an axis only if it is 1."""
    graphs = {attribute.name: attribute.g for attribute in node.attribute}
    if set(graphs) != {"then_branch", "else_branch"} or len(node.input) != 1 or not node.input[0]:
        raise ShapeError("it needs a condition, a then_branch and an else_branch.")
    branches = [_contents(graphs[name], opset, None) for name in ("else_branch", "then_branch")]
    captured: dict[str, None] = {}  # What the branches read from the graph around them, in order.
    for constants, nodes, outputs in branches:
        if len(outputs) != len(node.output):
            raise ShapeError(f"it has {len(node.output)} outputs, and a branch has {len(outputs)}.")
        own = {"", *constants, *(name for inner in nodes for name in inner.outputs)}
        read = [*(name for inner in nodes for name in inner.inputs), *outputs]
        captured.update(dict.fromkeys(name for name in read if name not in own))
    choices = [ModelGraph(list(captured), *branch) for branch in branches]

    def choose(condition: Array, *arrays: Array) -> tuple[Array, ...]:
        if condition.size != 1:
            raise ShapeError(f"its condition is one value, got the shape {condition.shape}.")
        return choices[bool(known(condition).item())].run(arrays)

    needed = set().union(*(choice.needed_while_tracing for choice in choices))
    positions = [position for position, name in enumerate(captured, 1) if name in needed]
    return ModelNode(label, (*node.input, *captured), tuple(node.output), choose, (0, *positions))


def _initializers(graph: onnx.GraphProto, path: Path | None) -> dict[str, NumPyArray]:
    """The graph's constants. External data may not overlap, so a small file cannot fill memory."""
    arrays, bytes_read = {}, Counter[int]()
    for tensor in graph.initializer:
        arrays[tensor.name] = _array(tensor, path)
        if path and tensor.data_location == tensor.EXTERNAL and 0 not in tensor.dims:
            info = ExternalDataInfo(tensor)
            file = (path.parent / info.location).stat()
            bytes_read[file.st_ino] += info.length or file.st_size - (info.offset or 0)
            if bytes_read[file.st_ino] > file.st_size:
                raise ShapeError(f"the tensor {tensor.name!r} overlaps others in {info.location}.")
    return arrays


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _array(value, None)
    if attribute.type == attribute.SPARSE_TENSOR or "value_string" in str(attribute.name):
        raise ShapeError(f"the attribute {attribute.name} is not supported.")
    return value.decode() if isinstance(value, bytes) else value


def _array(tensor: onnx.TensorProto, path: Path | None) -> NumPyArray:
    with error_context(f"cannot read the tensor {tensor.name!r} of shape {list(tensor.dims)}"):
        if path is None and tensor.data_location == tensor.EXTERNAL:
            raise ShapeError("external data is read only for the initializers of a model file.")
        if 0 in tensor.dims:  # To onnx, external data of length 0 is all the rest of its file.
            tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type)
        try:
            # onnx keeps external data inside this folder, and refuses links.
            array = numpy_helper.to_array(tensor, str(path.absolute().parent) if path else "")
        except Exception as error:  # onnx raises arbitrary exceptions for a damaged tensor
            raise ShapeError(f"{type(error).__name__}: {error}") from None
    array.flags.writeable = False  # results can be views of it
    return array


def _input(value: onnx.ValueInfoProto) -> ModelInput:
    """A declared input. As in onnxruntime, one that is declared as a scalar takes any shape."""
    tensor = value.type.tensor_type
    shape = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None
        for d in tensor.shape.dim
    )
    return ModelInput(value.name, shape or ANY_SHAPE, tensor.elem_type == onnx.TensorProto.INT64)
