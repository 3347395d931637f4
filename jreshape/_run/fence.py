"""A way to keep XLA from fusing on the CPU, which leaves only standard primitives."""

import jax
from jax import lax

from .._core.arguments import Sizes
from .._internals.staging import without_inlining

_reshape = jax.jit(lax.reshape, static_argnums=1)


def fenced_reshape(x: jax.Array, shape: Sizes) -> jax.Array:
    """A reshape that XLA fuses with nothing, so `x` is written out once, in a loop of its shape.

    It is a call that may not be inlined, and copies nothing. An optimization barrier would not do:
    on the CPU, jax 0.10 drops it before it fuses.
    """
    with without_inlining():
        return _reshape(x, shape)


def fenced(x: jax.Array) -> jax.Array:
    """`x`, written out once. XLA would drop a call that did nothing, so this one drops an axis."""
    return fenced_reshape(lax.expand_dims(x, [0]), x.shape)
