"""Taint analysis: for each element of an array, the one index along an axis that it depends on.

A taint is a NumPy array of the same rank, with size 1 along each axis where it does not vary.
Moving data moves its taint in the same way, so nothing is lost in a pad, a slice or a gather.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..._core.arguments import Sizes
from ..reading.graph import Node, Value
from ..reading.reshapes import matching_groups
from ..reading.signatures import COLLECTIVES, SCATTERS, Indexing, Signature

Taint: TypeAlias = NDArray[np.int32]
# This function returns the elements of a constant value, or None for any other value.
Known: TypeAlias = Callable[[Value], Any]

CLEAN = -1  # The element depends on no index.
MIXED = -2  # The element depends on several indices.
_RANDOM_DRAWS = (
    *("random_bits", "raw_bits", "random_split", "random_fold_in"),
    *("random_gamma", "random_poisson"),
)
_LARGEST = np.iinfo(np.int32).max


def clean(rank: int) -> Taint:
    return np.full((1,) * rank, CLEAN, np.int32)


def compact(taint: Taint) -> Taint:
    """Shrink each axis along which the taint is constant to size 1."""
    if taint.size == 0:
        return clean(taint.ndim)
    for axis, size in enumerate(taint.shape):
        if size > 1 and (taint == (first := taint.take([0], axis))).all():
            taint = first
    return taint


def joined(first: Taint, second: Taint) -> Taint:
    """The taint of an element that depends on both `first` and `second`."""
    either = np.where(first == CLEAN, second, first)
    return np.where((second == CLEAN) | (second == either), either, MIXED).astype(np.int32)


def _collapsed(taint: Taint, axes: Sequence[int]) -> Taint:
    """Join the taint along `axes`, which keep size 1."""
    highest = taint.max(tuple(axes), keepdims=True)
    is_shared = ((taint == highest) | (taint == CLEAN)).all(tuple(axes), keepdims=True)
    is_shared &= (taint != MIXED).all(tuple(axes), keepdims=True)
    return np.where(is_shared, highest, MIXED).astype(np.int32)


def _expanded(taint: Taint, shape: Sizes, axes: Sequence[int]) -> Taint:
    """Give `axes` their full sizes."""
    sizes = [shape[axis] if axis in axes else size for axis, size in enumerate(taint.shape)]
    return np.broadcast_to(taint, sizes)


def _arranged(taint: Taint, labels: Sequence[Any], wanted: Sequence[Any]) -> Taint:
    """Transpose axes with `labels` into the order `wanted`, and join along the others."""
    gone = [axis for axis, label in enumerate(labels) if label not in wanted]
    order = [labels.index(label) for label in wanted if label in labels]
    shape = [taint.shape[labels.index(label)] if label in labels else 1 for label in wanted]
    return _collapsed(taint, gone).transpose(order + gone).reshape(shape)


def taints_after(node: Node, operands: Sequence[Taint], known: Known) -> list[Taint]:
    """The taint of each result. Without a rule, any element may reach any other."""
    if any(0 in x.shape for x in node.outputs) and len(node.outputs) == 1:
        return [clean(len(node.output.shape))]
    if move := _TAINT_RULES.get(node.name):
        return move(node, operands, known)
    if node.signature is None or is_unknown(node):
        is_tainted = any((taint != CLEAN).any() for taint in operands)
        return [clean(len(x.shape)) - is_tainted for x in node.outputs]
    return _by_signature(node, node.signature, operands)


def is_unknown(node: Node) -> bool:
    """Whether the results may depend on more than the node's signature says."""
    if node.name in COLLECTIVES:
        return not all(type(axis) is int for axis in node.params.get("axes", [None]))
    if node.name in _RANDOM_DRAWS:
        # Under vmap, a generator such as "rbg" draws for all examples from the first one's key.
        return str(node.inputs[0].dtype) != "key<fry>"
    return node.signature is None


def _by_signature(node: Node, signature: Signature, operands: Sequence[Taint]) -> list[Taint]:
    if node.name in ("device_put", "optimization_barrier"):
        return list(operands)
    results = []
    for labels in signature.outputs:
        result = clean(len(labels))
        for taint, own in zip(operands, signature.inputs, strict=True):
            blended = [axis for axis, label in enumerate(own) if label in signature.blended]
            result = joined(result, _arranged(_collapsed(taint, blended), own, labels))
        results.append(result)
    return results


def _convolution(node: Node, operands: Sequence[Taint], known: Known) -> list[Taint]:
    """In a grouped convolution, as vmap makes of a batch of kernels, the groups stay apart."""
    (image, kernel), signature = operands, node.signature
    assert signature is not None
    groups, layout = node.params["feature_group_count"], node.params["dimension_numbers"]
    before, after = layout.lhs_spec[1], layout.out_spec[1]
    if groups > 1 and image.shape[before] > 1:
        grouped = image.reshape(*image.shape[:before], groups, -1, *image.shape[before + 1 :])
        by_group = _collapsed(grouped, [before + 1]).squeeze(before + 1)
        image = by_group.repeat(node.output.shape[after] // groups, before)
        labels = list(signature.inputs[0])
        labels[before] = signature.outputs[0][after]
        signature = signature._replace(inputs=[tuple(labels), signature.inputs[1]])
    return _by_signature(node, signature, [image, kernel])


def _reshape(node: Node, operands: Sequence[Taint], known: Known) -> list[Taint]:
    order = node.params["dimensions"] or range(operands[0].ndim)
    taint, target = operands[0].transpose(order), node.output.shape
    source, sizes = tuple(node.inputs[0].shape[axis] for axis in order), [1] * len(target)
    for before, after in matching_groups(source, target):
        if any(taint.shape[axis] != 1 for axis in before):
            taint = _expanded(taint, source, before)
            for axis in after:
                sizes[axis] = target[axis]
    return [taint.reshape(sizes)]


def _sliced(taint: Taint, slices: Sequence[slice]) -> Taint:
    pairs = zip(slices, taint.shape, strict=True)
    return np.asarray(taint[tuple(slice(None) if size == 1 else part for part, size in pairs)])


def _slice(node: Node, operands: Sequence[Taint], known: Known) -> list[Taint]:
    starts, stops = node.params["start_indices"], node.params["limit_indices"]
    steps = node.params["strides"] or (1,) * len(starts)
    return [_sliced(operands[0], [*map(slice, starts, stops, steps)])]


def _split(node: Node, operands: Sequence[Taint], known: Known) -> list[Taint]:
    axis = node.params["axis"]
    whole = _expanded(operands[0], node.inputs[0].shape, [axis])
    if node.name == "unstack":
        return [np.asarray(piece) for piece in np.moveaxis(whole, axis, 0)]
    return np.split(whole, np.cumsum(node.params["sizes"])[:-1], axis)


def concatenated(pieces: Sequence[Taint], sizes: Sequence[int], axis: int) -> Taint:
    shape = list(np.broadcast_shapes(*(x.take([0], axis).shape for x in pieces)))
    full = (
        np.broadcast_to(x, (*shape[:axis], size, *shape[axis + 1 :]))
        for x, size in zip(pieces, sizes, strict=True)
    )
    return np.concatenate(list(full), axis)


def _concatenate(node: Node, operands: Sequence[Taint], known: Known) -> list[Taint]:
    if node.name == "stack":
        axis = node.params["axis"]
        return [
            concatenated([np.expand_dims(x, axis) for x in operands], [1] * len(operands), axis)
        ]
    axis = node.params["dimension"]
    return [concatenated(operands, [x.shape[axis] for x in node.inputs], axis)]


def _reverse(node: Node, operands: Sequence[Taint], known: Known) -> list[Taint]:
    return [np.flip(operands[0], node.params["dimensions"])]


def _tile(node: Node, operands: Sequence[Taint], known: Known) -> list[Taint]:
    counts = zip(node.params["reps"], operands[0].shape, strict=True)
    return [np.tile(operands[0], [1 if size == 1 else count for count, size in counts])]


def _pad(node: Node, operands: Sequence[Taint], known: Known) -> list[Taint]:
    taint, filler = operands
    for axis, (low, _, between) in enumerate(node.params["padding_config"]):
        size, length = node.inputs[0].shape[axis], node.output.shape[axis]
        if (low, between, size) != (0, 0, length):
            source, offset = np.divmod(np.arange(length) - low, between + 1)
            is_real = (offset == 0) & (source >= 0) & (source < size)
            taken = taint.take(source.clip(0, taint.shape[axis] - 1), axis)
            taint = np.where(laid_along(is_real, axis, taint.ndim), taken, filler)
    return [taint]


def laid_along(vector: Any, axis: int, rank: int) -> Any:
    return np.reshape(vector, [-1 if other == axis else 1 for other in range(rank)])


def _starts(node: Node, count: int, part: Sizes, known: Known) -> list[int | None]:
    """Where a dynamic slice begins along each axis, if that is known."""
    starts: list[int | None] = []
    for value, size, length in zip(node.inputs[count:], node.inputs[0].shape, part, strict=True):
        start = 0 if size == length else known(value)
        starts.append(None if start is None else int(np.clip(start, 0, size - length)))
    return starts


def _dynamic_slice(node: Node, operands: Sequence[Taint], known: Known) -> list[Taint]:
    part = node.output.shape
    starts = _starts(node, 1, part, known)
    taint = _collapsed(operands[0], [axis for axis, start in enumerate(starts) if start is None])
    slices = [slice(start, (start or 0) + size) for start, size in zip(starts, part, strict=True)]
    return [reduce(joined, operands[1:], _sliced(taint, slices))]


def _dynamic_update(node: Node, operands: Sequence[Taint], known: Known) -> list[Taint]:
    whole, update, *indices = operands
    shape, part = node.output.shape, node.inputs[1].shape
    starts = _starts(node, 2, part, known)
    update = _collapsed(update, [axis for axis, start in enumerate(starts) if start is None])
    is_written = np.ones((1,) * len(shape), bool)
    for axis, start in enumerate(starts):
        if start is not None and part[axis] != shape[axis]:
            source = np.arange(shape[axis]) - start
            is_written = is_written & laid_along(
                (source >= 0) & (source < part[axis]), axis, len(shape)
            )
            update = update.take(source.clip(0, update.shape[axis] - 1), axis)
    written = joined(whole, update) if None in starts else update
    return [reduce(joined, indices, np.where(is_written, written, whole))]


def _component(indices: Value, number: int, known: Known) -> Any:
    """The indices for one indexed axis, which may be constant though those for others are not."""
    producer, last = indices.producer, len(indices.shape) - 1
    if producer and producer.name == "concatenate" and producer.params["dimension"] == last:
        for piece in producer.inputs:
            if number < piece.shape[-1]:
                return _component(piece, number, known)
            number -= piece.shape[-1]
    elements = known(indices)
    return None if elements is None else elements[..., number]


def _positions(node: Node, pieces: Sizes, known: Known) -> tuple[list[Any], Indexing]:
    """For each axis of the operand, the index at which each element of the pieces lies."""
    operand, rank = node.inputs[0].shape, len(pieces)
    indexing = Indexing.of(node.params, operand, pieces)
    positions: list[Any] = []
    for axis, size in enumerate(operand):
        kept = (indexing.windows | indexing.batches).get(axis)
        length = 1 if kept is None else pieces[kept]
        position = laid_along(np.arange(length), kept or 0, rank) if kept is not None else 0
        if axis in indexing.indexed and length != size:
            start = _component(node.inputs[1], list(indexing.indexed).index(axis), known)
            if start is None:
                positions.append(None)
                continue
            shape = [pieces[p] if p in indexing.listed else 1 for p in range(rank)]
            position = position + compact(np.clip(start, 0, size - length).reshape(shape))
        positions.append(position)
    return positions, indexing


def _of_indices(taint: Taint, indexing: Indexing, rank: int) -> Taint:
    return _arranged(taint, [*indexing.listed, None], range(rank))


def _gather(node: Node, operands: Sequence[Taint], known: Known) -> list[Taint]:
    rank = len(node.output.shape)
    positions, indexing = _positions(node, node.output.shape, known)
    taint = _collapsed(operands[0], [axis for axis, at in enumerate(positions) if at is None])
    index = tuple(0 if size == 1 else at for at, size in zip(positions, taint.shape, strict=True))
    return [joined(np.asarray(taint[index]), _of_indices(operands[1], indexing, rank))]


def _separates_indices(positions: Any, size: int, updates: Taint) -> bool:
    """Whether a scatter can give different taints to different indices along an axis."""
    if positions is None:
        return False
    lengths = zip(np.shape(positions), updates.shape, strict=False)
    return np.size(positions) < size or any(min(pair) > 1 for pair in lengths)


def _scatter(node: Node, operands: Sequence[Taint], known: Known) -> list[Taint]:
    """Join the operand's taint with that of the updates, even where they overwrite it."""
    shape, pieces = node.output.shape, node.inputs[2].shape
    if 0 in pieces:
        return [operands[0]]
    positions, indexing = _positions(node, pieces, known)
    updates = joined(operands[2], _of_indices(operands[1], indexing, len(pieces)))
    is_kept = [
        _separates_indices(at, size, updates) for at, size in zip(positions, shape, strict=True)
    ]
    index: list[Any] = [at if kept else 0 for at, kept in zip(positions, is_kept, strict=True)]
    sizes = [size if kept else 1 for size, kept in zip(shape, is_kept, strict=True)]
    updates, *index = np.broadcast_arrays(updates, *index)
    highest, lowest = np.full(sizes, CLEAN, np.int32), np.full(sizes, _LARGEST, np.int32)
    np.maximum.at(highest, tuple(index), updates)
    np.minimum.at(lowest, tuple(index), np.where(updates == CLEAN, _LARGEST, updates))
    written = np.where((lowest == highest) | (lowest == _LARGEST), highest, MIXED)
    return [joined(operands[0], written)]


_TAINT_RULES: dict[str, Callable[[Node, Sequence[Taint], Known], list[Taint]]] = {
    "conv_general_dilated": _convolution,
    "reshape": _reshape,
    "slice": _slice,
    "split": _split,
    "unstack": _split,
    "concatenate": _concatenate,
    "stack": _concatenate,
    "rev": _reverse,
    "tile": _tile,
    "pad": _pad,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    **dict.fromkeys(SCATTERS, _scatter),
}
