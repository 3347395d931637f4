"""Calling a user's function or model safely: it is traced, and only the trace is ever run."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from .._internals.flax_models import models_restored


def traced(fn: Callable[..., object], *args: object) -> tuple[ClosedJaxpr, Any]:
    """The jaxpr of `fn(*args)` and the shapes of its result. Each Flax model is left as it was."""
    # Accelerators round the operands of a float32 product to fewer bits, unless told not to.
    with models_restored(), jax.default_matmul_precision("float32"):
        # The lambda keeps JAX from reusing an earlier trace, which may hold older weights.
        return jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*args)


def compiled(program: ClosedJaxpr) -> Callable[..., list[jax.Array]]:
    """The whole program under `jit`. It takes the program's constants, and then its arguments.

    The constants are the weights, which XLA would otherwise copy into the executable.
    """
    return jax.jit(partial(jax.core.eval_jaxpr, program.jaxpr))
