"""What a check that raises from a host callback needs of JAX's lowering and runtime."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from traceback import walk_stack
from typing import Any

import jax

from .optional import optional

_RAISE = "jreshape_raise"


@cache
def deferred_callback(emit: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """A function `(passed, *scalars, on_host)` that calls `emit` only once it is being lowered.

    `emit` gets the same arguments, and as keywords what only then is known: `device_count`, and
    `may_diverge`, which says that only some devices of a `shard_map` may reach a check. If JAX
    cannot define the primitive for this, `emit` is called while tracing, without those two.
    """
    new_primitive = optional("jax.extend.core:Primitive")
    register_lowering = optional("jax.interpreters.mlir:register_lowering")
    lower_function = optional("jax.interpreters.mlir:lower_fun")
    if not (new_primitive and register_lowering and lower_function):
        return emit

    def run_eagerly(passed: Any, *scalars: Any, on_host: Callable[..., None]) -> Any:
        on_host(*scalars)
        return passed

    def lower(context: Any, *operands: Any, on_host: Callable[..., None]) -> Any:
        known = {"device_count": _device_count(context), "may_diverge": _may_a_check_diverge()}
        call = partial(emit, on_host=on_host, **known)
        return lower_function(call, multiple_results=False)(context, *operands)

    primitive = new_primitive(_RAISE)
    primitive.def_impl(run_eagerly)
    primitive.def_abstract_eval(lambda passed, *scalars, on_host: passed)
    register_lowering(primitive, lower, cacheable=False)
    bind: Callable[..., jax.Array] = primitive.bind
    return bind


@cache
def raise_only_from_results(marker: str) -> None:
    """Keep `jax.effects_barrier()` and JAX's exit handler from raising errors that hold `marker`.

    JAX keeps a token for each device's last run that had a callback, and waits for the tokens
    there. A token of a failed run raises its error again, though the caller has dealt with it.
    This replaces a method of JAX's for good, so call it only once a check has failed.
    """
    token_set = optional("jax._src.dispatch:RuntimeTokenSet")
    if not (wait := getattr(token_set, "block_until_ready", None)):
        return

    def drop_and_wait(self: Any) -> None:
        for name in ("current_tokens", "output_runtime_tokens"):
            tokens = getattr(self, name, {})
            for key, token in list(tokens.items()):
                try:
                    token.block_until_ready()
                except jax.errors.JaxRuntimeError as error:  # `wait` raises those that stay
                    if marker in str(error):
                        del tokens[key]
        wait(self)

    token_set.block_until_ready = drop_and_wait


def _device_count(context: Any) -> int:
    """How many devices run the program that a lowering rule's context belongs to."""
    with suppress(AttributeError):
        return int(context.module_context.axis_context.num_devices)
    return 1


def _may_a_check_diverge() -> bool:
    """JAX shows a lowering rule only its own equation, so the whole jaxpr comes from the stack."""
    frames = [f for f, _ in walk_stack(sys._getframe()) if f.f_code.co_name == "jaxpr_subcomp"]
    with suppress(AttributeError, LookupError):
        return _has_divergent_check(frames[-1].f_locals["jaxpr"])
    return False


def _has_divergent_check(jaxpr: Any, shard_maps: tuple[Any, ...] = ()) -> bool:
    for equation in jaxpr.eqns:
        bodies = _bodies(equation)
        is_own_cond = any(e.primitive.name == _RAISE for body in bodies for e in body.eqns)
        if not is_own_cond and _may_diverge(equation, shard_maps) and _has_check(equation):
            return True
        enclosing = shard_maps + (equation,) * (equation.primitive.name == "shard_map")
        if any(_has_divergent_check(body, enclosing) for body in bodies):
            return True
    return False


def _may_diverge(equation: Any, shard_maps: tuple[Any, ...]) -> bool:
    """Whether this is control flow that the devices of `shard_maps` may take differently."""
    if not shard_maps or equation.primitive.name not in ("cond", "while"):
        return False
    mesh = shard_maps[-1].params["mesh"]
    if not all(enclosing.params["check_vma"] for enclosing in shard_maps):
        return bool(mesh.size > 1)
    is_cond = equation.primitive.name == "cond"
    predicate = equation.invars[0] if is_cond else equation.params["cond_jaxpr"].jaxpr.outvars[0]
    return any(mesh.shape[name] > 1 for name in predicate.aval.manual_axis_type.varying)


def _has_check(equation: Any) -> bool:
    inner = (e for body in _bodies(equation) for e in body.eqns)
    return equation.primitive.name == _RAISE or any(map(_has_check, inner))


def _bodies(equation: Any) -> list[Any]:
    find = optional("jax.extend.core:jaxprs_in_params")
    return list(find(equation.params)) if find else []
