"""Whether a value is traced, and whether `vmap` maps it."""

from collections.abc import Callable
from functools import cache
from typing import NoReturn, TypeGuard

import jax

from .optional import optional

# JAX does not export these classes. Each keeps the value that it wraps in this attribute.
_WRAPPED_VALUE = {"BatchTracer": "val", "JVPTracer": "primal", "LinearizeTracer": "primal"}


def is_tracer(x: object) -> TypeGuard[jax.Array]:
    if tracer_class := optional("jax.core:Tracer"):
        return isinstance(x, tracer_class)
    try:
        if isinstance(x, jax.Array):
            x.is_deleted()  # only a concrete array can answer
    except jax.errors.ConcretizationTypeError:
        return True
    return False


def is_mapped(x: object) -> bool:
    """Whether `vmap` maps this value, also through differentiation. An inner `jit` hides that."""
    while (kind := type(x).__name__) in _WRAPPED_VALUE and is_tracer(x):
        if kind == "BatchTracer" and getattr(x, "batch_dim", None) is not None:
            return True
        x = getattr(x, _WRAPPED_VALUE[kind], None)
    return False


@cache
def unmappable_identity(refuse: Callable[..., NoReturn]) -> Callable[..., jax.Array] | None:
    """An identity primitive whose batching rule is `refuse`, or None if JAX cannot define it.

    It lowers to nothing, and passes its keywords on to `refuse`.
    """
    needed = (
        optional("jax.extend.core:Primitive"),
        optional("jax.interpreters.mlir:register_lowering"),
        optional("jax.interpreters.batching:primitive_batchers"),
        optional("jax.interpreters.ad:primitive_jvps"),
        optional("jax.interpreters.ad:primitive_transposes"),
    )
    if any(part is None for part in needed):
        return None
    new_primitive, register_lowering, batching_rules, jvp_rules, transpose_rules = needed
    identity = new_primitive("jreshape_unmapped")
    identity.def_impl(lambda x, **_: x)
    identity.def_abstract_eval(lambda x, **_: x)
    register_lowering(identity, lambda context, x, **_: [x])
    batching_rules[identity] = refuse
    # Tangents and cotangents bypass it, since `jacfwd` and `jacrev` map them and not the input.
    jvp_rules[identity] = lambda xs, tangents, **options: (identity.bind(*xs, **options), *tangents)
    transpose_rules[identity] = lambda cotangent, x, **_: [cotangent]
    bind: Callable[..., jax.Array] = identity.bind
    return bind
