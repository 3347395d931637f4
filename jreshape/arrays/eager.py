"""The one cached executable behind an eager call."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import jax
from jax.sharding import NamedSharding

from .emit import run_jax
from .inputs import Array
from .placement import resolve

if TYPE_CHECKING:
    from .plans import Plan


def executable(plan: "Plan") -> Callable[[Array], jax.Array]:
    # The function holds a copy of the plan: a cycle would keep evicted executables alive.
    compiled = jax.jit(partial(run_jax, replace(plan)))
    wanted = plan.out_sharding
    if not isinstance(wanted, NamedSharding):
        return compiled
    unplaced = replace(plan, out_sharding=None)

    def run(x: Array) -> jax.Array:
        if isinstance(wanted.mesh, jax.sharding.AbstractMesh):
            return compiled(x)
        if getattr(getattr(x, "sharding", None), "mesh", None) == wanted.mesh:
            return compiled(x)
        # One executable cannot span two sets of devices.
        return jax.device_put(unplaced.run(x), resolve(wanted, unplaced.output_shape))

    return run
