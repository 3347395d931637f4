"""Applying one function to an array, or to every leaf of a pytree."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

import jax

from ..._core.errors import ShapeError, error_context
from ..._core.symbolic import same_shape
from .operands import as_array, is_leaf, is_tree, stacked_tree

_Convert: TypeAlias = Callable[[Any], Any]


def map_arrays(
    what: object, function: Callable[..., Any], x: Any, *others: Any, convert: _Convert = as_array
) -> Any:
    """Apply `function` to an array, or to each leaf of a pytree. A top-level list is stacked."""
    if not is_tree(x):
        return function(convert(x), *map(convert, others))
    trees = (stacked_tree(tree) if isinstance(tree, list) else tree for tree in (x, *others))
    return map_leaves(what, function, *trees, convert=convert)


def map_leaves(
    what: object,
    function: Callable[..., Any],
    tree: Any,
    *others: Any,
    convert: _Convert = as_array,
) -> Any:
    """Map `function` over `tree` and `others`, of one structure. An error names its leaf's path."""
    leaves, structure = jax.tree.flatten(tree, is_leaf)
    columns = [leaves]
    for other in others:
        found: object = jax.tree.structure(other, is_leaf)
        if found != structure:
            raise ShapeError(f"{what} needs pytrees of one structure, got {structure} and {found}.")
        columns.append(jax.tree.leaves(other, is_leaf))
    results = []
    try:
        for row in zip(*columns, strict=True):
            results.append(function(*map(convert, row)))
    except ShapeError:  # Paths are built only on failure: they cost more than a small reshape.
        with error_context(f"cannot apply {what} to {leaf_names(tree)[len(results)]}"):
            raise
    return jax.tree.unflatten(structure, results)


def leaf_names(
    tree: Any, root: str = "tree", is_leaf: Callable[[Any], bool] = is_leaf
) -> list[str]:
    paths = jax.tree.leaves_with_path(tree, is_leaf)
    return [root + jax.tree_util.keystr(path) for path, _ in paths]


class SharedSizes:
    """Checks that a tree's leaves agree on some sizes. Call `check` for each leaf, in order."""

    def __init__(self, tree: Any, wording: str) -> None:
        """`wording` is the error's template, with fields `key`, `found`, `first` and `path`."""
        self._tree, self._wording = tree, wording
        self._first: dict[Hashable, tuple[Any, int]] = {}
        self._position = 0

    def check(self, sizes: Mapping[Any, Any]) -> None:
        """Compare the next leaf with the earlier ones. Each value is a size or a tuple."""
        for key, found in sizes.items():
            first, position = self._first.setdefault(key, (found, self._position))
            if found == first:
                continue
            pair = (found, first) if isinstance(found, tuple) else ((found,), (first,))
            if not same_shape(*pair):
                path = leaf_names(self._tree)[position]
                raise ShapeError(self._wording.format(key=key, found=found, first=first, path=path))
        self._position += 1
