"""A plan's program as plain JAX primitives, or as NumPy calls."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from ..algebra.errors import ShapeError
from ..algebra.lowering import Reduce, Reshape, Transpose
from ..algebra.sharding import reshape_layout
from .inputs import Array
from .placement import (
    explicit_sharding,
    layout_of,
    must_move,
    place,
    resolve,
    restricted,
    with_layout,
)

if TYPE_CHECKING:
    from .plans import Plan

SCOPE_PREFIX = "jreshape:"  # then the plan's description, for profilers and the audit


def run_numpy(plan: "Plan", x: np.ndarray) -> np.ndarray:
    for operation in plan.program:
        if type(operation) is Reshape:
            x = x.reshape(operation.shape)
        elif type(operation) is Transpose:
            x = x.transpose(operation.axes)
        elif type(operation) is not Reduce:
            x = np.broadcast_to(x, operation.shape)
        elif isinstance(plan.reduction, str):
            x = getattr(x, plan.reduction)(operation.axes)
        else:
            x = _call_reduction(plan, x, operation)
    # np.broadcast_to gives a read-only view, but einops' users write into what repeat returns.
    return x.copy() if plan.verb == "repeat" and not x.flags.writeable else x


def run_jax(plan: "Plan", x: Array) -> jax.Array:
    start = explicit_sharding(x)
    wanted = resolve(plan.out_sharding, plan.output_shape, x)
    with jax.named_scope(SCOPE_PREFIX + plan.description):
        for operation in plan.program:
            if type(operation) is Reshape:
                sharding = start and _reshaped_sharding(plan, x, operation, start, wanted)
                x = lax.reshape(x, operation.shape, out_sharding=sharding)
            elif type(operation) is Transpose:
                x = lax.transpose(x, operation.axes)
            elif type(operation) is not Reduce:
                rank = len(operation.shape)
                x = lax.broadcast_in_dim(x, operation.shape, range(rank - x.ndim, rank))
            elif isinstance(plan.reduction, str):
                x = _reducer(plan.reduction, x, operation)(x)
            else:
                x = _call_reduction(plan, x, operation)
        return x if wanted is None else place(x, wanted)


def _reshaped_sharding(
    plan: "Plan", x: Array, operation: Reshape, start: NamedSharding, wanted: NamedSharding | None
) -> NamedSharding:
    """Always stated, even for a replicated `x`: under vmap its hidden axis may be sharded."""
    if wanted is not None and operation is plan.program[-1]:
        return restricted(wanted, wanted.mesh.explicit_axes)
    sharding = jax.typeof(x).sharding
    layout, blocked = reshape_layout(
        x.shape, layout_of(sharding), operation.shape, sharding.mesh.shape
    )
    if blocked and wanted is None:
        rest, _ = reshape_layout(
            plan.input_shape[:1], layout_of(start)[:1], plan.output_shape[:1], start.mesh.shape
        )
        raise must_move(plan.description, start, blocked[0], repr(with_layout(start, rest).spec))
    return with_layout(sharding, layout)


def _reducer(name: str, x: Array, operation: Reduce) -> Callable[[Array], Array]:
    reducer = partial(getattr(jnp, name), axis=operation.axes)
    sharding = explicit_sharding(x) if name == "prod" else None
    if sharding is None:
        return reducer
    # JAX cannot differentiate a product while any mesh axis on its operand is explicit.
    kept = [names for axis, names in enumerate(layout_of(sharding)) if axis not in operation.axes]
    return jax.sharding.auto_axes(
        reducer, axes=sharding.mesh.explicit_axes, out_sharding=with_layout(sharding, kept)
    )


def _call_reduction(plan: "Plan", x: Array, operation: Reduce) -> Array:
    assert callable(plan.reduction)
    result = plan.reduction(x, operation.axes)
    if np.shape(result) not in (operation.shape, operation.shape + (1,) * len(operation.axes)):
        raise ShapeError(
            f"the reduction was given shape {x.shape} and axes {operation.axes}, and returned "
            f"shape {np.shape(result)} instead of {operation.shape}."
        )
    return result if hasattr(result, "reshape") else np.asarray(result)
