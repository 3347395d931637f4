"""A way to keep XLA from fusing two operations on the CPU, made of standard primitives."""

import jax
from jax import lax

from ..._core.arguments import Sizes
from ..._internals.staging import without_inlining

_reshape = jax.jit(lax.reshape, static_argnums=1)


def unfused_reshape(x: jax.Array, shape: Sizes) -> jax.Array:
    """A reshape that XLA fuses with nothing, so it computes and stores `x` in the shape of `x`.

    It is a call that may not be inlined, and copies nothing. `lax.optimization_barrier` would not
    work: on the CPU, jax 0.10 removes that before fusion.
    """
    with without_inlining():
        return _reshape(x, shape)


def fusion_barrier(x: jax.Array) -> jax.Array:
    """`x`, computed once and stored."""
    # XLA would remove a call that did nothing, so this one gets an axis to squeeze.
    return unfused_reshape(lax.expand_dims(x, [0]), x.shape)
