"""`pack` and `unpack`: reshape, then concatenate; and back."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..._core.arguments import ShapeLike, Sizes, as_shape
from ..._core.errors import PatternError, ShapeError
from ..._core.multi_array.packing import pack_program, starred_shapes, unpack_program
from ..._core.parsing import as_pattern
from ..._run.arrays import Array, NumPyArray, namespace
from ..._run.dtypes import DType
from ..._run.placement import OutSharding, as_sharding
from ..bounded.container import Bounded
from ..inputs.host_arrays import is_list_of_numbers
from ..inputs.operands import as_array, as_arrays, is_leaf, is_tree, ready_to_join
from ..inputs.promotion import converted
from ..inputs.signatures import Tree
from ..inputs.trees import leaf_names, map_leaves
from .common import runner_for
from .packed_trees import PackedTree, in_a_restorable_dtype, restored


class _HasFields(Protocol):
    def _asdict(self) -> dict[str, Any]: ...


_NamedTuple = TypeVar("_NamedTuple", bound=_HasFields)


@overload
def pack(
    tensors: _NamedTuple,
    pattern: str,
    *,
    dtype: DTypeLike | None = None,
    out_sharding: OutSharding = None,
) -> tuple[jax.Array, PackedTree[_NamedTuple]]: ...
@overload
def pack(  # type: ignore[overload-overlap]
    tensors: list[jax.Array] | tuple[jax.Array, ...],
    pattern: str,
    *,
    dtype: DTypeLike | None = None,
    out_sharding: OutSharding = None,
) -> tuple[jax.Array, list[Sizes]]: ...
@overload
def pack(  # type: ignore[overload-overlap]
    tensors: list[NumPyArray] | tuple[NumPyArray, ...],
    pattern: str,
    *,
    dtype: DTypeLike | None = None,
    out_sharding: OutSharding = None,
) -> tuple[NumPyArray, list[Sizes]]: ...
@overload
def pack(  # type: ignore[overload-overlap]
    tensors: Sequence[Array],
    pattern: str,
    *,
    dtype: DTypeLike | None = None,
    out_sharding: OutSharding = None,
) -> tuple[Array, list[Sizes]]: ...
@overload
def pack(  # type: ignore[overload-overlap]
    tensors: dict[str, NumPyArray],
    pattern: str,
    *,
    dtype: DTypeLike | None = None,
    out_sharding: OutSharding = None,
) -> tuple[NumPyArray, PackedTree[dict[str, NumPyArray]]]: ...
@overload
def pack(
    tensors: Tree, pattern: str, *, dtype: DTypeLike | None = None, out_sharding: OutSharding = None
) -> tuple[jax.Array, PackedTree[Tree]]: ...
def pack(
    tensors: Any, pattern: str, *, dtype: DTypeLike | None = None, out_sharding: OutSharding = None
) -> tuple[Array, Any]:
    """Join arrays along one axis, and remember how to take them apart.

    Args:
        tensors: A list or tuple of arrays, or any other pytree of them. A pytree's leaves get
            one dtype that holds all their values.
        pattern: The names of the axes that all the arrays share, and one `*` that stands for any
            number of axes in each.
        dtype: The result's dtype. Values are then converted as by `astype`, with no check, both
            here and in `unpack`.
        out_sharding: The result's sharding, even if data has to move between devices.

    Returns:
        The joined array, and what `unpack` needs: for a list or tuple the shape that `*` stood
        for in each array, and for another pytree a `PackedTree`.

    Raises:
        PatternError: If the pattern is malformed, or the arrays differ in a named axis.
        ShapeError: If the common dtype would change a value, or might change a traced one.
        ShardingError: If data would move between devices without `out_sharding`.

    >>> packed, shapes = jrs.pack([jnp.zeros((8, 64)), jnp.zeros((8, 4, 4, 64))], "b * d")
    >>> packed.shape, shapes
    ((8, 17, 64), [(), (4, 4)])
    >>> flat, shapes = jrs.pack({"w": jnp.ones((2, 3), "bfloat16"), "b": jnp.ones(3)}, "*")
    >>> flat.shape, jrs.unpack(flat, shapes, "*")["w"].dtype
    ((9,), dtype(bfloat16))
    """
    pattern, sharding = as_pattern(pattern), as_sharding(out_sharding)
    if dtype is not None or not _need_no_conversion(tensors):
        if not _is_flat(tensors, pattern):
            return _pack_tree(tensors, pattern, dtype, sharding)
        tensors = (
            ready_to_join(tensors, "pack")
            if dtype is None
            else _converted_to(dtype, as_arrays(tensors))
        )
    runner = runner_for(pack_program, (pattern, tuple([x.shape for x in tensors])), sharding)
    return runner(tensors)[0], list(starred_shapes(runner.program))


@overload
def unpack(
    tensor: Array,
    packed_shapes: PackedTree[Tree],
    pattern: str,
    *,
    out_sharding: OutSharding = None,
) -> Tree: ...
@overload
def unpack(
    tensor: jax.Array,
    packed_shapes: Iterable[ShapeLike],
    pattern: str,
    *,
    out_sharding: OutSharding = None,
) -> list[jax.Array]: ...
@overload
def unpack(
    tensor: NumPyArray,
    packed_shapes: Iterable[ShapeLike],
    pattern: str,
    *,
    out_sharding: OutSharding = None,
) -> list[NumPyArray]: ...
def unpack(
    tensor: Array, packed_shapes: Any, pattern: str, *, out_sharding: OutSharding = None
) -> Any:
    """Undo `pack`: cut one axis into parts, and give each its shape.

    Args:
        tensor: The packed array. Its named axes may have changed since.
        packed_shapes: What `pack` returned, or a shape for each part. One size in all may be -1.
        pattern: The names of the axes, and one `*` for the axis to cut.
        out_sharding: A sharding to give the packed array before it is cut. The parts keep it
            where they can, even along the cut.

    Returns:
        A list of arrays, or for a `PackedTree` that pytree, with each leaf in its own dtype.

    Raises:
        PatternError: If the pattern is malformed, or the parts do not add up to the axis.
        ShapeError: If a leaf had a dtype that does not hold the values it now gets. Traced
            values are checked when the program runs.
        ShardingError: If data would move between devices without `out_sharding`.

    >>> [part.shape for part in jrs.unpack(jnp.zeros((8, 17, 64)), [(), (4, -1)], "b * d")]
    [(8, 64), (8, 4, 4, 64)]
    """
    x, pattern, sharding = as_array(tensor), as_pattern(pattern), as_sharding(out_sharding)
    if is_packed_tree := isinstance(packed_shapes, PackedTree):
        shapes = packed_shapes.shapes
    else:
        shapes = tuple([as_shape(part, "the packed shape", -1) for part in packed_shapes])
    parts = runner_for(unpack_program, (pattern, x.shape, shapes), sharding, True)([x])
    return restored(packed_shapes, parts) if is_packed_tree else parts


def _need_no_conversion(tensors: Any) -> bool:
    """Whether `tensors` is a list of arrays of one type and dtype, which is the usual case."""
    if type(tensors) is not list or not tensors:
        return False
    first = tensors[0]
    kind = type(first)
    if kind is not np.ndarray and not isinstance(first, jax.Array):
        return False
    for x in tensors:  # noqa: SIM110 (a generator would cost as much as the check)
        if type(x) is not kind or x.dtype != first.dtype:
            return False
    return True


def _is_flat(tensors: Any, pattern: str) -> bool:
    """Whether `tensors` is a flat sequence of arrays, as in einops, and not a general pytree.

    A nested list of numbers counts as a pytree, as it does for `jit`. But if the pattern names
    axes, single numbers could not match it, so the nested list is read as one array.
    """
    if type(tensors) not in (list, tuple):
        is_one_leaf = isinstance(tensors, np.ndarray | jax.Array | Bounded | str)
        return isinstance(tensors, Iterable) and not is_one_leaf and not is_tree(tensors)
    names_axes = pattern.strip() != "*"
    return (type(tensors) is list or len(tensors) > 0) and all(
        names_axes and is_list_of_numbers(item)
        if isinstance(item, list | tuple)
        else item is not None and not is_tree(item)
        for item in tensors
    )


def _pack_tree(
    tree: Any, pattern: str, dtype: DType, sharding: OutSharding
) -> tuple[Array, PackedTree[Any]]:
    leaves, structure = jax.tree.flatten(tree, is_leaf)
    try:
        arrays, names = as_arrays(leaves), tuple(leaf_names(tree))
    except ShapeError:
        map_leaves("pack", as_array, tree)  # the same error, with the path of its leaf
        raise
    dtypes = tuple(x.dtype for x in arrays)
    if not arrays:
        if pattern.strip() != "*":
            raise PatternError(
                f"a pytree with no leaves gives no sizes to the axes of {pattern!r}."
            )
        arrays, names = [jnp.zeros(0)], ("tree",)
    runner = runner_for(pack_program, (pattern, tuple([x.shape for x in arrays]), names), sharding)
    shapes = starred_shapes(runner.program)[: len(leaves)]
    in_jax = sharding is not None or namespace(*arrays) is not np
    if dtype is None:
        arrays = in_a_restorable_dtype(arrays, leaves, names, in_jax)
    else:
        arrays = _converted_to(dtype, arrays)
    return runner(arrays)[0], PackedTree(structure, shapes, dtypes, dtype is not None)


def _converted_to(dtype: DType, arrays: list[Array]) -> list[Array]:
    try:
        dtype = jnp.dtype(dtype)
    except TypeError:
        raise ShapeError(f"dtype must be a dtype, got {dtype!r}.") from None
    is_numeric = dtype.kind == "b" or jnp.issubdtype(dtype, jnp.number)
    if not is_numeric and namespace(*arrays) is not np:
        raise ShapeError(f"JAX arrays cannot be packed as {dtype}.")
    return [converted(x, dtype) for x in arrays]
