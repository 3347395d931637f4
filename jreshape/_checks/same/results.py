"""Which of the port's results is held against which of the reference's."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from ..._core.errors import ShapeError, counted
from ..._ops.inputs.host_arrays import NUMBERS, is_list_of_numbers
from ..._ops.inputs.operands import asnumpy
from ..._ops.inputs.tensors import is_tensor


class Keyed(dict[Any, "Outline"]):
    """A mapping's items, which pair by key. Those of a plain `dict` here pair in order."""


Outline: TypeAlias = "int | dict[Any, Outline]"  # A number is a position in the list of arrays.


class Pair(NamedTuple):
    name: str
    ours: int
    theirs: int


def is_array(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray) or is_tensor(x)


def is_numbers_in_a_list(x: object) -> bool:
    """Such a list is one array. A tuple of numbers is several results, or a setting."""
    return isinstance(x, list) and bool(x) and is_list_of_numbers(x)


def as_array_if_list(x: Any) -> Any:
    return asnumpy(x) if is_numbers_in_a_list(x) else x


def flattened(result: object) -> tuple[list[Any], Outline]:
    """A result's arrays and their outline. Unlike JAX, it keeps the order of a dict's keys."""
    arrays: list[Any] = []

    def outline(x: Any) -> Outline:
        if is_array(x := as_array_if_list(x)) or isinstance(x, NUMBERS):
            arrays.append(x)
            return len(arrays) - 1
        if isinstance(x, Mapping):
            items = list(x.items())
        elif isinstance(x, tuple):  # What `torch.topk` returns is a tuple, but no pytree.
            items = list(enumerate(x))
        elif is_dataclass(x) and not isinstance(x, type):
            items = [(field.name, getattr(x, field.name)) for field in fields(x)]
        else:  # What is no pytree, such as a cache object, is its own only leaf, and is left out.
            children = jax.tree.leaves(x, lambda child: child is not x)
            items = [(n, child) for n, child in enumerate(children) if child is not x]
        kind = Keyed if isinstance(x, Mapping) else dict
        return kind((key, inner) for key, value in items if (inner := outline(value)) != {})

    return arrays, outline(result)


def leaves(outline: Outline, name: str = "result") -> list[tuple[str, int]]:
    if isinstance(outline, int):
        return [(name, outline)]
    return [x for key, inner in outline.items() for x in leaves(inner, f"{name}[{key!r}]")]


def paired(ours: Outline, theirs: Outline, name: str = "result") -> list[Pair]:
    """Each result of the port, with the reference's. The reference may have more."""
    if isinstance(ours, Keyed) and isinstance(theirs, Keyed):
        if missing := [key for key in ours if key not in theirs]:
            raise ShapeError(
                f"{name} has the key {missing[0]!r}, and the reference's has only {[*theirs]}. "
                "Give both the same keys, or return a tuple."
            )
        return [x for key in ours for x in paired(ours[key], theirs[key], f"{name}[{key!r}]")]
    if isinstance(ours, dict) and isinstance(theirs, dict) and len(ours) <= len(theirs):
        # A None in the port's result leaves a gap, and the later arrays keep their positions.
        others = [theirs[key] for key in ours] if ours.keys() <= theirs.keys() else theirs.values()
        children = list(zip(ours.items(), others, strict=False))
        if all(isinstance(a, int) == isinstance(b, int) for (_, a), b in children):
            return [x for (key, a), b in children for x in paired(a, b, f"{name}[{key!r}]")]
    own, other = leaves(ours, name), leaves(theirs)
    if len(own) > len(other):
        raise ShapeError(
            f"{name} has {counted(len(own), 'array')}, and the reference's has {len(other)}. "
            "Return only what the reference returns."
        )
    return [Pair(*a, b) for a, (_, b) in zip(own, other, strict=False)]


def saved_results(saved: Mapping[Any, Any], ours: Outline) -> Callable[[], object]:
    """The results among saved arrays: those with the port's keys, or else the last ones."""
    if isinstance(ours, Keyed) and all(key in saved for key in ours):
        return lambda: {key: saved[key] for key in ours}
    return lambda: [saved[key] for key in list(saved)[-len(leaves(ours)) :]]
