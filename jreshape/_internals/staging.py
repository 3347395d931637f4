"""What JAX does with a call right now: run it, transform it, or stage it into a program."""

import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import jax
import numpy as np

from .optional import optional
from .tracers import is_tracer


def is_eager(*operands: object) -> bool:
    """Whether a call on these arrays, or pytrees of them, runs at once and gives no tracer.

    Under `jit` it does not, even if the operands are constants.
    """
    state, eager_trace = _trace_test()
    if eager_trace:
        return type(state.trace) is eager_trace
    return not any(map(is_tracer, jax.tree.leaves(operands))) and not is_staged()


def is_staged() -> bool:
    """True under `jit`, `scan` and the like. False under a bare `grad` or `vmap`."""
    if is_under_jit := optional("jax.extend.core:unsafe_am_i_under_a_jit_DO_NOT_USE"):
        return bool(is_under_jit())
    return is_tracer(jax.lax.iota(np.int32, 1))  # This is slower, and leaves a dead equation.


def is_in_kernel(if_unknown: bool) -> bool:
    """Whether JAX is tracing the body of a Pallas kernel."""
    if "jax.experimental.pallas" not in sys.modules:
        return False
    if not (current_grid := optional("jax._src.pallas.core:axis_frame")):
        return if_unknown
    try:
        return current_grid() is not None
    except AssertionError:  # Pallas asserts that there is a grid
        return False


def without_inlining() -> AbstractContextManager[object]:
    """Ask XLA not to inline the jitted functions that are called in this block."""
    set_metadata = optional("jax.experimental.xla_metadata:set_xla_metadata")
    return set_metadata(inlineable="false") if set_metadata else nullcontext()


@cache
def _trace_test() -> tuple[Any, type | None]:
    """JAX's tracing state, and the class of its trace when no transformation is active."""
    state = optional("jax._src.core:trace_ctx")
    eval_context = optional("jax.core:eval_context")
    if not (hasattr(state, "trace") and eval_context):
        return None, None
    with eval_context():
        return state, type(state.trace)
