"""Raising an error from inside a compiled program, on all of its devices at once.

A device that stops alone leaves the others waiting in their next collective until XLA aborts the
process. So the devices first agree that a check has failed, and then each one calls the host.
Every device must therefore reach the check, and a program in which some may not is refused.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.sharding import AbstractMesh, AxisType

from .._core.errors import ShapeError
from .._internals.callbacks import deferred_callback, raise_only_from_results
from .placement import mesh_of, place

Explain = Callable[..., NoReturn]

_FOUND_AT_RUN_TIME = "jreshape found this while the program ran."


def raise_unless(valid: jax.Array, explain: Explain, *vectors: jax.Array) -> jax.Array:
    """Check `valid`, and return it. Use the result, or XLA removes the check as dead code.

    If `valid` is false, `explain` is called on the host with each vector as a list of numbers,
    and raises. Under `vmap` or `shard_map` it gets those of the first example that failed.
    """

    @custom_vmap
    def check(valid: jax.Array, *vectors: jax.Array) -> jax.Array:
        passed = valid.all()
        if mesh_axes := _mesh_axes_where_it_may_differ(valid):
            passed = lax.pmin(passed.astype(jnp.int32), mesh_axes) == 1

        def fail() -> jax.Array:
            return _call_host(passed, explain, _first_failure(valid, vectors, mesh_axes))

        return valid & lax.cond(passed, lambda: passed, fail)

    @check.def_vmap
    def check_batch(
        count: int, batched: list[bool], *operands: jax.Array
    ) -> tuple[jax.Array, bool]:
        """One decision for the batch: a mapped `cond` would always run both branches."""
        pairs = zip(operands, batched, strict=True)
        return check(*(x if mapped else lax.broadcast(x, (count,)) for x, mapped in pairs)), True

    return check(valid, *vectors)


def _mesh_axes_where_it_may_differ(x: jax.Array) -> tuple[str, ...]:
    """The axes of an enclosing `shard_map` along which devices may hold different values."""

    def varies(array: jax.Array, name: str) -> bool:
        return name in jax.typeof(array).manual_axis_type.varying

    # With `check_vma=False` nothing is marked as varying, not even a device's own index.
    names = jax.sharding.get_abstract_mesh().manual_axes
    return tuple(
        name for name in names if varies(x, name) or not varies(lax.axis_index(name), name)
    )


def _first_failure(
    valid: jax.Array, vectors: tuple[jax.Array, ...], mesh_axes: tuple[str, ...]
) -> list[list[jax.Array]]:
    """The vectors of the first bad example, as scalars, which cannot be sharded."""

    def examples(x: jax.Array) -> jax.Array:
        if not (mesh := mesh_of(x)).empty:
            x = place(x, jax.NamedSharding(mesh, jax.P()))
        x = lax.collapse(x, 0, valid.ndim)
        return lax.all_gather(x, mesh_axes, tiled=True) if mesh_axes else x

    if valid.size == 0:  # an empty batch never fails
        return []
    if valid.ndim or mesh_axes:
        first = jnp.argmin(examples(valid))
        vectors = tuple(examples(vector)[first] for vector in vectors)
    return [list(vector) for vector in vectors]


def _call_host(passed: jax.Array, explain: Explain, vectors: list[list[jax.Array]]) -> jax.Array:
    scalars, structure = jax.tree.flatten(vectors)

    def on_host(*scalars: Any) -> None:
        try:
            explain(*jax.tree.unflatten(structure, [scalar.item() for scalar in scalars]))
        except ShapeError as error:
            raise ShapeError(f"{error}\n{_FOUND_AT_RUN_TIME}") from None

    # Written directly, the callback's effect would slow every call of the user's jitted function.
    return deferred_callback(_call_from_every_device)(passed, *scalars, on_host=on_host)


def _call_from_every_device(
    *operands: jax.Array,
    on_host: Callable[..., None],
    device_count: int = 1,
    may_diverge: bool = False,
) -> jax.Array:
    if may_diverge:
        raise ShapeError(
            "reshape_dynamic or unpack is in a cond or while_loop that only some devices of a "
            "shard_map may enter, and to raise for a bad value it needs them all. Call it "
            'before the branch, or pass on_error="mask" to reshape_dynamic and check .valid, '
            "or dtype= to pack. If all devices take one branch, show that with check_vma=True "
            "and a predicate that does not vary."
        )
    mesh = mesh_of(*operands)
    if mesh.empty and device_count > 1:
        mesh = AbstractMesh((device_count,), ("devices",), (AxisType.Auto,))

    def report(*scalars: Any) -> None:
        raise_only_from_results(_FOUND_AT_RUN_TIME)
        on_host(*scalars)

    def on_one_device(passed: jax.Array, *scalars: jax.Array) -> jax.Array:
        jax.debug.callback(report, *scalars)
        if mesh.empty:
            return passed

        def meet() -> jax.Array:
            return lax.pmin(passed.astype(jnp.int32), mesh.axis_names) == 1

        # `passed` is false here, so this collective never runs. It makes XLA order the check among
        # the program's collectives, so that no device waits in one for a device that has raised.
        return lax.cond(passed, meet, lambda: passed)

    if others := {*mesh.axis_names} - {*mesh.manual_axes}:
        spread = partial(jax.shard_map, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
        return spread(on_one_device, axis_names=others, check_vma=False)(*operands)
    return on_one_device(*operands)
