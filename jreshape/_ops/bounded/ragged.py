"""Padding examples of varying size into one buffer for each leaf, on the host."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from ..._core.arguments import Sizes, as_integer
from ..._core.errors import ShapeError, error_context
from ..._run.arrays import NumPyArray
from ..inputs.host_arrays import in_one_dtype, is_list_of_numbers, to_host
from .bounds import as_bound, check_inside, resolve_bound


def pad_array(array: NumPyArray, bound: Any) -> tuple[NumPyArray, NumPyArray]:
    """The `data` and `dims` of one array."""
    (array,) = _of_one_rank([array], bound) if array.size == 0 else (array,)
    data = _zeros(bound, array.shape, array.dtype)
    data[tuple(map(slice, array.shape))] = array
    return data, np.array(array.shape, np.int32)


def pad_examples(
    examples: Iterable[Any], bound: Any, verb: str, leaf_type: type
) -> tuple[Any, list[tuple[NumPyArray, NumPyArray]]]:
    """One example's pytree structure, and the whole batch's `data` and `dims` for each leaf."""

    def is_array(x: object) -> bool:
        is_leaf = isinstance(x, (np.ndarray, leaf_type))
        return is_leaf or is_list_of_numbers(x) or hasattr(x, "__jax_array__")

    flattened: list[Any] = [jax.tree.flatten_with_path(example, is_array) for example in examples]
    if not flattened:
        raise ShapeError(f"cannot {verb} no examples: their rank and dtype are unknown.")
    first, structure = flattened[0]
    for position, (_, other) in enumerate(flattened):
        if other != structure:
            raise ShapeError(
                f"cannot {verb} examples that differ in structure: example 0 is {structure}, and "
                f"example {position} is {other}."
            )
    batches = []
    for index, leaf_bound in enumerate(_bound_of_each_leaf(bound, structure)):
        path = jax.tree_util.keystr(first[index][0])
        with error_context(f"cannot {verb} {f'the leaf {path}' if path else 'the input'}"):
            batches.append(_padded([leaves[index][1] for leaves, _ in flattened], leaf_bound))
    return structure, batches


def _bound_of_each_leaf(bound: Any, structure: Any) -> list[Any]:
    def is_one_size(entry: Any) -> bool:
        return not isinstance(entry, list | tuple | Mapping) and not getattr(entry, "ndim", 0)

    is_flat = type(bound) in (list, tuple) and all(map(is_one_size, bound))
    is_plain = jax.tree_util.treedef_is_leaf
    if is_flat or is_plain(structure) or is_plain(jax.tree.structure(bound)):
        return [bound] * structure.num_leaves
    try:
        return list(structure.flatten_up_to(bound))
    except ValueError:
        raise ShapeError(
            f"the bound {bound} does not match the examples, which are {structure}. Pass one bound "
            "for all leaves, or the same pytree with a bound at each leaf."
        ) from None


def _padded(leaves: list[Any], bound: Any) -> tuple[NumPyArray, NumPyArray]:
    """The batch's `data` and `dims`."""
    arrays = _of_one_rank(in_one_dtype([to_host(leaf) for leaf in leaves]), bound)
    shapes = [array.shape for array in arrays]
    data = _zeros(bound, tuple(map(max, zip(*shapes, strict=True))), arrays[0].dtype, len(arrays))
    for position, array in enumerate(arrays):
        data[(position, *map(slice, array.shape))] = array  # type: ignore[index]
    return data, np.array(shapes, np.int32)


def _of_one_rank(arrays: list[NumPyArray], bound: Any) -> list[NumPyArray]:
    """Give all arrays one rank.

    An empty list has no inner axes, so it takes them from the other examples, or else the bound.
    """
    rank = max(array.ndim for array in arrays)
    full = [array.shape for array in arrays if array.ndim == rank]
    sizes = tuple(map(max, zip(*full, strict=True)))
    if bound is not None and all(array.shape[-1:] == (0,) for array in arrays):
        sizes += tuple(size or 0 for size in as_bound(bound)[rank:])
    for position, array in enumerate(arrays):
        if array.ndim != rank and array.shape[-1:] != (0,):
            raise ShapeError(
                f"example {position} has shape {array.shape}, and another has shape {full[0]}. "
                "They must have one rank."
            )
    return [x if x.ndim == len(sizes) else x.reshape(x.shape + sizes[x.ndim :]) for x in arrays]


def _zeros(bound: Any, largest: Sizes, dtype: np.dtype, *batch: int) -> NumPyArray:
    """A buffer with room for the `largest` size of each axis."""
    limits = (None,) * len(largest) if bound is None else as_bound(bound)
    check_inside(largest, limits)
    sizes = [as_integer(limit, "a bound on the host") for limit in resolve_bound(limits, largest)]
    return np.zeros((*batch, *sizes), dtype)
