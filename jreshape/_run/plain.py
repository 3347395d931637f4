"""`plain`: the one switch that turns off the fast paths and the layers' guard."""

from contextlib import AbstractContextManager

import jax

from .._internals.staging import is_in_kernel

# JAX makes this part of its cache keys, so plain and fast traces are cached separately.
_plain = jax.make_user_context(default_value=False)


def plain() -> AbstractContextManager[None]:
    """Within this block, jreshape uses reshape, transpose, reduce and the like, and nothing else.

    It is for tools that know only the common primitives, such as jax2onnx and `jet`, and for
    comparing a fast path with the plain one. Only a check of run-time values keeps its own
    primitive: `on_error="mask"` leaves it out of `reshape_dynamic`, and `dtype=` out of `pack`.
    The body of a Pallas kernel is always traced as if it were in this block.

    >>> with jrs.plain():
    ...     jrs.reduce(jnp.ones((4, 6)), "h (w 2) -> h w", "max").shape
    (4, 3)
    """
    context: AbstractContextManager[None] = _plain(True)
    return context


def is_plain() -> bool:
    """Pallas cannot lower the fast paths. A plain program is right anywhere: if unsure, yes."""
    return bool(_plain.value) or is_in_kernel(if_unknown=True)


def allows_own_primitives() -> bool:
    """Whether a layer's guard may enter the jaxpr. It prevents wrong results: if unsure, yes."""
    return not (_plain.value or is_in_kernel(if_unknown=False))
