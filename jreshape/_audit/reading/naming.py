"""`named`: an argument of the audit, with a name for each of its axes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..._core.errors import PatternError, ShapeError
from ..._run.arrays import Array


@dataclass(frozen=True, eq=False)
class Named:
    """An array, and the name of each axis, which is "" for an axis without one."""

    array: Array | jax.ShapeDtypeStruct
    names: tuple[str, ...]


def named(array: Array | jax.ShapeDtypeStruct, names: str) -> Named:
    """Name the axes of an argument of `audit`. The audited function receives the plain array.

    The names appear in the report, `report.mixing` takes one of them, and two different names
    that meet are an error even where their sizes are equal.

    Args:
        array: An array or a `jax.ShapeDtypeStruct`. It may be any leaf of any argument.
        names: One name for each axis, between spaces. `_` or `1` leaves one axis without a name,
            and `...` any number of them.

    Raises:
        ShapeError: If `array` is not an array of numbers.
        PatternError: If `names` is malformed, or does not fit the array.

    >>> x, mask = jrs.named(jnp.zeros((4, 4)), "b t"), jrs.named(jnp.zeros(4), "b")
    >>> [finding.rule for finding in jrs.audit(jnp.multiply, x, mask).findings]
    ['name-mismatch']
    """
    if isinstance(array, list | int | float | np.generic):
        array = np.asarray(array)
    if not is_array(array):
        raise ShapeError(
            f"named takes one array of numbers, got a {type(array).__name__}. For a pytree, "
            f"name each leaf: jax.tree.map(lambda leaf: jrs.named(leaf, {names!r}), tree)."
        )
    if not isinstance(names, str):
        raise PatternError(f'named takes its names as one string, such as "b t d", got {names!r}.')
    words = names.replace("…", "...").split()
    for word in words:
        if not word.isidentifier() and word not in ("...", "1"):
            raise PatternError(
                f"{word!r} in {names!r} is not a name. Give each axis one word, or _ for none."
            )
    if words.count("...") == 1:
        position = words.index("...")
        words[position : position + 1] = ["_"] * (len(array.shape) - len(words) + 1)
    if "..." in words or len(words) != len(array.shape):
        raise PatternError(
            f"{names!r} does not fit shape {array.shape}. Give {len(array.shape)} names, "
            "or one ... for the axes that need none."
        )
    if any(word == "1" and size != 1 for word, size in zip(words, array.shape, strict=True)):
        raise PatternError(f"{names!r} has a 1 where shape {array.shape} does not. Write _ there.")
    return Named(array, tuple("" if word in ("_", "1") else word for word in words))


def is_array(x: Any) -> bool:
    """Whether the audit traces `x`. Any other argument is passed on as it is."""
    if isinstance(x, np.ndarray):
        return x.dtype.kind not in "OSUMm"
    return isinstance(x, jax.Array | jax.ShapeDtypeStruct)


def check_sizes(arguments: Iterable[Named]) -> None:
    """Refuse a name with two sizes. An axis of size 1 may stand for any, as in broadcasting."""
    sizes: dict[str, int] = {}
    for argument in arguments:
        for name, size in zip(argument.names, argument.array.shape, strict=True):
            if name and size != 1 and sizes.setdefault(name, size) != size:
                raise ShapeError(
                    f"the axis named {name!r} has size {sizes[name]} and also size {size}, in "
                    f"shape {argument.array.shape}. Give different axes different names."
                )
