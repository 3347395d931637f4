"""The batch axes of whole pytrees. Here a list is a pytree too, and is not stacked."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, SupportsIndex

from ..._core.arguments import ShapeLike, Sizes, as_rank, as_shape, as_size
from ..._core.errors import ShapeError, error_context
from ..._core.inference import check_wildcard, solve
from ..._core.patterns import pattern_steps
from ..._core.steps import Regrouping
from ..._core.symbolic import exact_quotient
from ..._run.arrays import Array
from ..._run.placement import OutSharding, as_sharding
from ..inputs.signatures import Tree
from ..inputs.trees import SharedSizes, map_leaves
from ..plans.plan import Plan, make_plan
from .definition import cached_plans


def merge_batch(tree: Tree, ndim: SupportsIndex, *, out_sharding: OutSharding = None) -> Tree:
    """Merge the first axes of every leaf into one, as `"a b ... -> (a b) ..."` does for two.

    Args:
        tree: An array, or any pytree of them.
        ndim: How many axes to merge.
        out_sharding: Each result's sharding, even if data has to move between devices.

    Raises:
        ShapeError: If a leaf has too few axes, or the leaves differ in those axes.
        ShardingError: If data would move between devices without `out_sharding`.

    >>> jrs.merge_batch({"x": jnp.zeros((2, 3, 5))}, 2)["x"].shape
    (6, 5)
    """
    rank, sharding = as_rank(ndim, "ndim"), as_sharding(out_sharding)
    axes = _names(rank)
    return _by_pattern(
        "merge_batch", tree, rank, f"{axes} ... -> ({axes}) ...", _no_sizes, sharding
    )


def split_batch(tree: Tree, sizes: ShapeLike, *, out_sharding: OutSharding = None) -> Tree:
    """Split the first axis of every leaf, as `"(a b) ... -> a b ..."` does into two.

    Args:
        tree: An array, or any pytree of them.
        sizes: The sizes of the parts. One may be -1.
        out_sharding: Each result's sharding, even if data has to move between devices.

    Raises:
        ShapeError: If the leaves differ in their first axis, or it does not fit the sizes.
        ShardingError: If data would move between devices without `out_sharding`.

    >>> jrs.split_batch({"x": jnp.zeros((6, 5))}, (2, -1))["x"].shape
    (2, 3, 5)
    """
    parts, sharding = as_shape(sizes, "sizes", -1), as_sharding(out_sharding)
    axes = _names(len(parts))

    def sizes_for(length: int) -> Sizes:
        with error_context(f"cannot split the first axis, of size {length}, into {parts}"):
            check_wildcard(parts)
            return solve((length,), parts, "the axis")

    return _by_pattern("split_batch", tree, 1, f"({axes}) ... -> {axes} ...", sizes_for, sharding)


def microbatch(tree: Tree, count: SupportsIndex, *, out_sharding: OutSharding = None) -> Tree:
    """Deal the examples of every leaf into microbatches, along a new first axis.

    This is the pattern `"(batch count) ... -> count batch ..."`, and `rearrange` with the two
    sides swapped undoes it. Microbatch `i` is `leaf[i::count]` on any mesh. Each device then
    already holds its share of every microbatch, so a sharded batch stays sharded, on axis 1.

    Args:
        tree: An array, or any pytree of them.
        count: The number of microbatches.
        out_sharding: Each result's sharding, even if data has to move between devices.

    Raises:
        ShapeError: If the leaves differ in their first axis, or `count` does not divide it.
        ShardingError: If data would move between devices without `out_sharding`.

    >>> jrs.microbatch(np.arange(6), 2)
    array([[0, 2, 4],
           [1, 3, 5]])
    """
    count, sharding = as_size(count, "count", 1), as_sharding(out_sharding)

    def sizes_for(length: int) -> Sizes:
        if (size := exact_quotient([length], [count])) is None:
            raise ShapeError(f"{length} examples do not make {count} equal microbatches.")
        return size, count

    return _by_pattern("microbatch", tree, 1, "(a0 a1) ... -> a1 a0 ...", sizes_for, sharding)


def _names(count: int) -> str:
    return " ".join(f"a{axis}" for axis in range(count))


def _no_sizes(length: int) -> Sizes:
    return ()


def _by_pattern(
    verb: str,
    tree: Any,
    rank: int,
    pattern: str,
    sizes_for: Callable[[int], Sizes],
    sharding: OutSharding,
) -> Any:
    """Rearrange every leaf by `pattern`. `sizes_for` gives the axis sizes from a leaf's length."""
    shared_sizes = SharedSizes(
        tree, "its leading axes are {found}, but those of {path} are {first}."
    )

    def on_leaf(x: Array) -> Array:
        if x.ndim < rank:
            raise ShapeError(f"its shape {x.shape} has fewer than {rank} axes.")
        shared_sizes.check({"batch": x.shape[:rank]})
        sizes = sizes_for(x.shape[0]) if rank else ()
        return _plan(verb, pattern, x.shape, sizes, sharding)._run(x)

    return map_leaves(verb, on_leaf, tree)


@cached_plans
def _plan(verb: str, pattern: str, shape: Sizes, sizes: Sizes, sharding: OutSharding) -> Plan:
    given = tuple(zip(_names(len(sizes)).split(), sizes, strict=True))
    (step,) = pattern_steps("rearrange", pattern, shape, given)
    assert isinstance(step, Regrouping)
    return make_plan(verb, (replace(step, names=("",) * len(step.names)),), sharding)
