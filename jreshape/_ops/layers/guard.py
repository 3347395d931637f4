"""Refusing an input that `vmap` maps, even where `jit`, `scan` or `remat` hides the `vmap`.

A layer inside `jit` is traced once, for one example, and `vmap` later rewrites the jaxpr. So the
guard has to be in the jaxpr: it is an identity primitive whose batching rule raises. It lowers to
nothing. One made of `custom_vmap` would break `linear_transpose`.
"""

from dataclasses import dataclass, field
from typing import NoReturn

import jax

from ..._core.errors import ShapeError
from ..._internals.tracers import is_mapped, unmappable_identity
from ..._run.plain import allows_own_primitives


@dataclass(frozen=True)
class BatchAxisGuess:
    """A layer's guess at the batch axis. A printed jaxpr shows only the layer's name."""

    layer: str
    refusal: str = field(repr=False)


def unless_mapped(x: jax.Array, guess: BatchAxisGuess) -> jax.Array:
    """`x` itself. Use the result, or differentiation drops the guard as dead code."""
    if allows_own_primitives() and (guard := unmappable_identity(_refuse)):
        return guard(x, guess=guess)
    if is_mapped(x):  # A visible `vmap` can be refused with nothing in the jaxpr.
        _refuse(guess=guess)
    return x


def _refuse(*_: object, guess: BatchAxisGuess) -> NoReturn:
    raise ShapeError(guess.refusal)
