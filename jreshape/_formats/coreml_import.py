"""From Core ML's neural network layers to jreshape's verbs."""

import os
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from coremltools.models import MLModel
from coremltools.proto import Model_pb2, NeuralNetwork_pb2

from .._core.arguments import as_axis
from .._core.errors import ShapeError, counted, error_context
from .._core.shape import Shape
from .._ops.verbs import (
    broadcast_to,
    depth_to_space,
    flatten,
    rearrange,
    reshape,
    space_to_depth,
    windows,
)
from .._run.arrays import Array
from . import operators
from .files import PathLike, opened
from .graph import LoadedModel, ModelInput, ModelNode, as_function, node_as_function
from .operators import host_tensor, integers

REDUCTIONS = ("sum", "mean", "max", "min", "prod")
_CHANNEL_LAST = 1
_RANK_5_LAYERS = ("reshape", "flatten", "permute", "reorganizeData")
_PACKAGED_MODEL = "Data/com.apple.CoreML/model.mlmodel"


def load(spec_or_path: Model_pb2.Model | MLModel | PathLike) -> LoadedModel:
    """A neural network of shape layers as a function.

    Args:
        spec_or_path: A `Model` message, an `MLModel`, or the path of an .mlmodel or .mlpackage.

    Returns:
        A function of the network's inputs, in order, for JAX or NumPy arrays. It gives one array,
        or a tuple if the network has several outputs, and raises `ShapeError` for an input that
        does not fit.

    Raises:
        FileNotFoundError: There is no such file.
        ShapeError: The file is damaged, is an ML Program, or has a layer of another kind.
    """
    with opened(_unpacked(spec_or_path), Model_pb2.Model, "Core ML") as (spec, path):
        kind = spec.WhichOneof("Type")
        if kind is None:
            raise ShapeError("it holds no model: it is truncated, or is not a Core ML model.")
        if kind == "mlProgram":
            raise ShapeError(
                "it is an ML Program, and only neural networks are supported. "
                'Convert the source model with convert_to="neuralnetwork".'
            )
        if kind not in ("neuralNetwork", "neuralNetworkRegressor"):
            raise ShapeError(f"it is a {kind}, and only neural networks are supported.")
        network = getattr(spec, kind)
        nodes = [_node(layer) for layer in network.layers]
        exact = network.arrayInputShapeMapping == NeuralNetwork_pb2.EXACT_ARRAY_MAPPING
        inputs = [_input(x, exact) for x in spec.description.input]
        if not exact and all(x.WhichOneof("layer") in _RANK_5_LAYERS for x in network.layers):
            nodes = [*map(_rank_5_mapping, spec.description.input), *nodes]
        outputs = [output.name for output in spec.description.output]
        return as_function(str(path or "the Core ML model"), inputs, {}, nodes, outputs)


def from_layer(layer_message: NeuralNetwork_pb2.NeuralNetworkLayer) -> LoadedModel:
    """One shape layer as a function.

    Args:
        layer_message: A `NeuralNetworkLayer` message.

    Returns:
        A function of the layer's inputs, in order, that gives one array.

    Raises:
        ShapeError: The layer is not valid, or is not a shape layer.
    """
    if not isinstance(layer_message, NeuralNetwork_pb2.NeuralNetworkLayer):
        raise ShapeError(
            f"expected a NeuralNetworkLayer message, got a {type(layer_message).__name__}. "
            "Decode bytes with NeuralNetworkLayer.FromString."
        )
    return node_as_function(_node(layer_message))


def _unpacked(source: Any) -> Any:
    if isinstance(source, MLModel):
        return source.get_spec()
    if not isinstance(source, str | os.PathLike) or not Path(source, _PACKAGED_MODEL).is_file():
        return source
    if not Path(source, _PACKAGED_MODEL).resolve().is_relative_to(Path(source).resolve()):
        raise ShapeError(f"cannot load {source}: its model is a link that leaves the package.")
    return Path(source, _PACKAGED_MODEL)


def _node(layer: Any) -> ModelNode:
    kind = layer.WhichOneof("layer")
    label = f"{kind or 'unknown'} layer {layer.name!r}"
    with error_context(f"cannot read {label}"):
        if kind not in _LAYERS:
            raise ShapeError(
                f"this kind is not supported. These are: {', '.join(_LAYERS)}. "
                "To run a whole network, use coremltools' MLModel.predict, on macOS."
            )
        # The second input of these holds a shape, repeats or indices, which must be known.
        second_is_known = (
            kind.endswith("Dynamic") or kind == "gather" or (kind, len(layer.input)) == ("tile", 2)
        )
        count = 2 if second_is_known or kind.endswith("Like") else int(kind != "loadConstantND")
        if (len(layer.input), len(layer.output)) != (count, 1):
            raise ShapeError(
                f"it needs {counted(count, 'input')} and 1 output, "
                f"and has {len(layer.input)} and {len(layer.output)}."
            )
        if not all(layer.input):
            raise ShapeError("one of its inputs has no name.")
        params = deepcopy(getattr(layer, kind))  # The user may go on editing the message.
        for field in ("targetShape", "axes", "axis"):
            is_empty = getattr(params, field, None) == []
            if is_empty and not any(getattr(params, a, False) for a in ("squeezeAll", "reduceAll")):
                raise ShapeError(f"its {field} is empty.")
        if mode := params.DESCRIPTOR.fields_by_name.get("mode"):
            modes = mode.enum_type.values_by_number
            if params.mode not in modes:
                listed = " or ".join(value.name for value in modes.values())
                raise ShapeError(f"its mode, {params.mode}, is not {listed}.")
    return ModelNode(
        label,
        tuple(layer.input),
        tuple(layer.output),
        partial(_LAYERS[kind], params),
        known=(1,) if second_is_known else (),
        reads_only_shape=kind == "getShape",
    )


def _input(feature: Any, exact: bool) -> ModelInput:
    """A declared input. Under the rank-5 mapping it may also have sequence and batch axes."""
    if not feature.name:
        raise ShapeError("one of its inputs has no name.")
    if (kind := feature.type.WhichOneof("Type")) != "multiArrayType":
        raise ShapeError(f"the input {feature.name!r} is of {kind}; only arrays are supported.")
    array = feature.type.multiArrayType
    if not array.shape or array.WhichOneof("ShapeFlexibility"):
        return ModelInput(feature.name)
    return ModelInput(feature.name, tuple(array.shape) if exact else (..., *array.shape))


def _rank_5_mapping(feature: Any) -> ModelNode:
    """A node that gives an input declared as (C,) the two pixel axes of size 1 that it implies."""
    declared_rank = len(feature.type.multiArrayType.shape)

    def as_image(x: Array) -> Array:
        if (declared_rank or x.ndim) >= 3:
            return x
        if not 1 <= x.ndim <= 3:
            raise ShapeError(f"it takes (C,), (B, C) or (Seq, B, C), got {x.shape}.")
        return reshape(x, (*x.shape, 1, 1))

    return ModelNode(f"input {feature.name!r}", (feature.name,), (feature.name,), as_image)


def _on_each_sequence(x: Array, change: Callable[[Array], Array]) -> Array:
    """Apply `change` to `x` as (B, Seq, C, H, W). The result keeps the rank of `x` if it can."""
    if not 3 <= x.ndim <= 5:
        raise ShapeError(f"it takes (Seq, B, C, H, W) or the last 3 or 4 of those, got {x.shape}.")
    full = reshape(x, Shape(x.shape).extended(5))
    y = rearrange(change(rearrange(full, "s b ... -> b s ...")), "b s ... -> s b ...")
    return reshape(y, y.shape[5 - x.ndim :]) if y.shape[0] == 1 else y


def _channels_last(x: Array) -> Array:
    return rearrange(x, "... c h w -> ... h w c")


def _reshape(params: Any, x: Array) -> Array:
    if len(params.targetShape) not in (3, 4):
        raise ShapeError(f"its targetShape, {params.targetShape}, needs 3 or 4 entries.")
    *sequence, c, h, w = params.targetShape
    to = partial(reshape, batch_dims=2 - len(sequence))

    def change(x: Array) -> Array:
        if params.mode != _CHANNEL_LAST:
            return to(x, (*sequence, c, h, w))
        return rearrange(to(_channels_last(x), (*sequence, h, w, c)), "... h w c -> ... c h w")

    return _on_each_sequence(x, change)


def _flatten(params: Any, x: Array) -> Array:
    if x.ndim < 3:
        raise ShapeError(f"it takes (..., C, H, W), got {x.shape}.")
    flat = flatten(_channels_last(x) if params.mode == _CHANNEL_LAST else x, -3)
    return reshape(flat, (*flat.shape, 1, 1))


def _permute(params: Any, x: Array) -> Array:
    if sorted(params.axis) != [0, 1, 2, 3]:
        raise ShapeError(f"its axis, {params.axis}, is not a permutation of (Seq, C, H, W).")
    axes = [0, *(axis + 1 for axis in params.axis)]
    return _on_each_sequence(x, partial(operators.transpose, axes=axes))


def _reorganize(params: Any, x: Array) -> Array:
    if x.ndim < 3:
        raise ShapeError(f"it takes (..., C, H, W), got {x.shape}.")
    move = space_to_depth if params.mode == params.SPACE_TO_DEPTH else depth_to_space
    mode: Any = "CRD" if params.mode == params.PIXEL_SHUFFLE else "DCR"
    return move(x, params.blockSize, mode=mode, channels="first")


def _tile(params: Any, x: Array, reps: Array | None = None) -> Array:
    counts = list(params.reps) if reps is None else _whole_numbers(reps)
    if not 1 <= len(counts) <= x.ndim:
        raise ShapeError(f"its reps, {counts}, need 1 to {x.ndim} entries for {x.shape}.")
    return operators.tile(x, [1] * (x.ndim - len(counts)) + counts)


def _constant_pad(params: Any, x: Array) -> Array:
    amounts = list(params.padAmounts)
    if len(amounts) != 2 * x.ndim:
        raise ShapeError(f"its padAmounts, {amounts}, need two entries for each axis of {x.shape}.")
    widths = list(zip(amounts[::2], amounts[1::2], strict=True))
    if params.padToGivenOutputSizeMode:
        if any(all(pair) for pair in widths):
            raise ShapeError(f"its padAmounts, {amounts}, give one axis two sizes.")
        widths = [
            (max(before - size, 0), max(after - size, 0))
            for size, (before, after) in zip(x.shape, widths, strict=True)
        ]
    return operators.pad(x, widths, "constant", np.array(params.value, np.float32))


def _slice(params: Any, x: Array) -> Array:
    squeezed = params.squeezeMasks or [False] * x.ndim
    fields = params.beginIds, params.beginMasks, params.endIds, params.endMasks, params.strides
    if any(len(field) != x.ndim for field in (*fields, squeezed)) or 0 in params.strides:
        raise ShapeError(f"it needs one range for each axis of {x.shape}, and no stride of 0.")
    for axis in reversed(range(x.ndim)):
        begin, from_start, end, to_end, stride = (field[axis] for field in fields)
        if squeezed[axis]:
            x = operators.gather(x, np.array(begin), axis)
        else:
            part = slice(None if from_start else begin, None if to_end else end, stride)
            x = operators.take(x, axis, part)
    return _at_least_1d(x)


def _sliding_windows(params: Any, x: Array) -> Array:
    """Core ML puts the axis within a window right after the one that counts them."""
    axis = as_axis(params.axis, x.shape)
    cut = windows(x, params.windowSize, stride=params.step, axis=axis, remainder="drop")
    return operators.transpose(cut, [*range(axis + 1), x.ndim, *range(axis + 1, x.ndim)])


def _gather(params: Any, x: Array, indices: Array) -> Array:
    """Gather by indices that may be whole floats, since Core ML's constants are floats."""
    given = operators.known(indices)
    if np.any(given != np.trunc(given)) or np.any(np.abs(given) >= 2**63):
        raise ShapeError(f"indices are whole numbers, got {given}.")
    return _at_least_1d(operators.gather(x, given.astype(np.int64), params.axis))


def _rank_preserving_reshape(params: Any, x: Array) -> Array:
    if len(params.targetShape) != x.ndim:
        raise ShapeError(f"its targetShape, {params.targetShape}, changes the rank of {x.shape}.")
    return reshape(x, params.targetShape, zero="copy")


def _squeeze(params: Any, x: Array) -> Array:
    return _at_least_1d(operators.squeeze(x, [] if params.squeezeAll else params.axes))


def _reduce(reduction: str, params: Any, x: Array) -> Array:
    axes = range(x.ndim) if params.reduceAll else params.axes
    return _at_least_1d(operators.reduce_axes(x, axes, reduction, params.keepDims))


def _constant(params: Any) -> Array:
    half = np.frombuffer(params.data.float16Value, np.float16, len(params.data.float16Value) // 2)
    return reshape(np.array(params.data.floatValue or half, np.float32), params.shape)


def _at_least_1d(x: Array) -> Array:
    return x if x.ndim else reshape(x, 1)


_whole_numbers = partial(integers, whole_floats=True)

_LAYERS: dict[str, Callable[..., Array]] = {
    "reshapeDynamic": lambda _, x, shape: reshape(x, _whole_numbers(shape)),
    "reshapeStatic": lambda params, x: reshape(x, params.targetShape),
    "reshapeLike": lambda _, x, like: reshape(x, like.shape),
    "rankPreservingReshape": _rank_preserving_reshape,
    "reshape": _reshape,
    "flatten": _flatten,
    "flattenTo2D": lambda params, x: operators.flatten_to_2d(x, params.axis),
    "squeeze": _squeeze,
    "expandDims": lambda params, x: operators.unsqueeze(x, params.axes),
    "transpose": lambda params, x: operators.transpose(x, params.axes),
    "permute": _permute,
    "reorganizeData": _reorganize,
    "tile": _tile,
    "copy": lambda _, x: x,
    "getShape": lambda _, x: host_tensor(x.shape),
    "broadcastToDynamic": lambda _, x, shape: broadcast_to(x, _whole_numbers(shape)),
    "broadcastToStatic": lambda params, x: broadcast_to(x, params.targetShape),
    "broadcastToLike": lambda _, x, like: broadcast_to(x, like.shape),
    "loadConstantND": _constant,
    # `export` writes these, so that every exported plan can be loaded again.
    "constantPad": _constant_pad,
    "sliceStatic": _slice,
    "slidingWindows": _sliding_windows,
    "gather": _gather,
    **{f"reduce{name.title()}": partial(_reduce, name) for name in REDUCTIONS},
}
