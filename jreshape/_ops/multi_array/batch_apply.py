"""`batch_apply`: a function of one batch axis, applied to several."""

import sys
from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any, ParamSpec, SupportsIndex, TypeVar

import jax
import numpy as np

from ..._core.arguments import Sizes, as_integer
from ..._core.errors import ShapeError
from ..._core.regrouping import merging
from ..._core.steps import transposed
from ..._core.symbolic import same_shape
from ..._run.arrays import Array
from ..._run.multi_array.steps import StepsRunner
from ..._run.placement import explicit_sharding, split_along
from ..bounded.container import Bounded
from ..inputs.operands import as_array
from ..inputs.trees import leaf_names
from ..verbs.definition import cached_plans

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_ARRAY_KINDS = (np.ndarray, jax.Array, Bounded)  # `as_array` has an error for a Bounded
_NEVER_OPAQUE = frozenset((tuple, list, dict, np.ndarray))


def batch_apply(
    fn: Callable[_Arguments, _Result], ndim: SupportsIndex = 2
) -> Callable[_Arguments, _Result]:
    """`fn`, for arrays that have `ndim` batch axes where it expects one.

    The returned function merges the leading axes of every array in its arguments, calls `fn`, and
    splits the first axis of every array in the result. Arrays with fewer than `ndim` axes, scalar
    results, NNX objects and all that is not an array pass through as they are.
    If an explicit mesh splits a later batch axis, that one is merged first, so that no data moves.

    Args:
        fn: Any callable. An NNX module keeps its state, and stays visible to Flax if the result
            is stored in another module.
        ndim: The number of batch axes.

    Raises:
        ShapeError: When called: if no array has `ndim` axes, if the arguments differ in those
            axes, or if a result does not start with the merged axis.

    >>> dense = lambda x, bias: x @ jnp.ones((3, 5)) + bias
    >>> jrs.batch_apply(dense)(jnp.zeros((16, 4, 3)), 1.0).shape
    (16, 4, 5)
    """
    if not callable(fn):
        raise ShapeError(f"batch_apply takes a function, got a {type(fn).__name__}.")
    # Otherwise a module that stores the result would not see the parameters.
    if _is_nnx_object(fn):
        sys.modules["flax.nnx"].register_data_type(_BatchApplied)
    return _BatchApplied(fn, as_integer(ndim, "ndim", 1))


def apply_to_merged(fn: Callable[..., Any], ndim: int, args: Any, kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs and type(x := args[0]) is np.ndarray and x.ndim >= ndim:
        order = tuple(range(ndim))  # a fast path for one NumPy array, which skips the pytree code
        return _with_batch_axes(fn(_merging(x.shape, order)(x)), x.shape[:ndim], order)
    leaves, structure = jax.tree.flatten((args, kwargs), _is_opaque)
    merged = _positions_of_arrays(leaves, ndim)
    if not merged:
        raise ShapeError(f"batch_apply: no argument is an array with {ndim} or more axes.")
    batch = leaves[merged[0]].shape[:ndim]
    for position in merged[1:]:
        if not same_shape(leading := leaves[position].shape[:ndim], batch):
            names = leaf_names(args, "args", _is_opaque) + leaf_names(kwargs, "kwargs", _is_opaque)
            raise ShapeError(
                f"batch_apply: the leading axes of {names[position]} are {leading}, but those of "
                f"{names[merged[0]]} are {batch}. Close over an argument that has no batch axes."
            )
    order = _sharded_first(ndim, [leaves[position] for position in merged])
    for position in merged:
        leaves[position] = _merging(leaves[position].shape, order)(leaves[position])
    args, kwargs = jax.tree.unflatten(structure, leaves)
    return _with_batch_axes(fn(*args, **kwargs), batch, order)


def _with_batch_axes(result: Any, batch: Sizes, order: tuple[int, ...]) -> Any:
    """Split the first axis of each array in `result` back into the `batch` axes."""
    if type(result) is np.ndarray and (split := _splitting(result.shape, batch, order)):
        return split(result)
    leaves, structure = jax.tree.flatten(result, _is_opaque)
    for position in _positions_of_arrays(leaves, 1):
        y = leaves[position]
        if not (split := _splitting(y.shape, batch, order)):
            raise ShapeError(
                f"batch_apply: {leaf_names(result, 'result', _is_opaque)[position]} has shape "
                f"{y.shape}, which does not start with the {prod(batch)} examples of {batch}."
            )
        leaves[position] = split(y)
    return jax.tree.unflatten(structure, leaves)


def _positions_of_arrays(leaves: list[Any], least_rank: int) -> list[int]:
    """The positions of arrays with at least `least_rank` axes. Converts the arrays in place."""
    positions = []
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, _ARRAY_KINDS):
            leaves[position] = as_array(leaf)
            if leaves[position].ndim >= least_rank:
                positions.append(position)
    return positions


def _sharded_first(ndim: int, arrays: list[Array]) -> tuple[int, ...]:
    """An order of the batch axes in which merging them moves no data between devices."""
    on_a_mesh = list(filter(explicit_sharding, arrays))
    if not on_a_mesh:
        return tuple(range(ndim))
    is_whole = [not any(split_along(x, [axis]) for x in on_a_mesh) for axis in range(ndim)]
    return tuple(sorted(range(ndim), key=is_whole.__getitem__))


@cached_plans
def _merging(shape: Sizes, order: tuple[int, ...]) -> StepsRunner:
    merge = merging(shape, 0, len(order))
    return StepsRunner("batch_apply", (replace(merge, target=(order, *merge.target[1:])),))


@cached_plans
def _splitting(shape: Sizes, batch: Sizes, order: tuple[int, ...]) -> StepsRunner | None:
    """None for a shape that does not start with the merged batch."""
    if not same_shape(shape[:1], (prod(batch),)):
        return None
    return StepsRunner("batch_apply", transposed(_merging(batch + shape[1:], order).steps))


@jax.tree_util.register_pytree_with_keys_class
class _BatchApplied:
    """A pytree, so that a module inside it is as visible to JAX and Flax as it was outside."""

    def __init__(self, fn: Callable[..., Any], ndim: int) -> None:
        self.fn, self.ndim = fn, ndim

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return apply_to_merged(self.fn, self.ndim, args, kwargs)

    def __repr__(self) -> str:
        return f"batch_apply({self.fn!r}, ndim={self.ndim})"

    def __reduce__(self) -> tuple[Any, ...]:
        return batch_apply, (self.fn, self.ndim)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, int]]:
        if jax.tree_util.all_leaves([self.fn]):  # a plain function is static
            return [], (self.fn, self.ndim)
        return [(jax.tree_util.GetAttrKey("fn"), self.fn)], (None, self.ndim)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, int], children: Any) -> "_BatchApplied":
        return cls(next(iter(children), static[0]), static[1])


def _is_opaque(x: object) -> bool:
    """Whether `x` is a pytree that must not be mapped over: a `Bounded` or an NNX object."""
    return type(x) not in _NEVER_OPAQUE and (isinstance(x, Bounded) or _is_nnx_object(x))


def _is_nnx_object(x: object) -> bool:
    nnx = sys.modules.get("flax.nnx")  # an NNX object implies that Flax is imported
    return nnx is not None and isinstance(x, (nnx.Pytree, nnx.Variable))
