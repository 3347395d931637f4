"""Reading the state of a trace: its equations so far, and the variable behind each tracer.

A builder is JAX's `JaxprStackFrame`, which collects the equations of the jaxpr being traced.
"""

import inspect
from types import FrameType
from typing import Any

from jax._src import config, core
from jax._src.interpreters import ad, batching
from jax._src.interpreters import partial_eval as pe

from .calls import variables_of

# This code returns the jaxpr of a trace and its constants, before any transformation sees them.
END_OF_TRACE = inspect.unwrap(pe.JaxprStackFrame.to_jaxpr).__code__
# This code applies a primitive. Its parameters hold any jaxpr that it calls, not yet transformed.
BIND = core.Primitive.bind.__code__


def current_builder() -> Any:
    """The builder of the jaxpr being traced, or None outside a trace.

    It is also None while JAX checks for leaked tracers, since holding it would count as a leak.
    """
    trace: Any = core.trace_ctx.trace
    while trace is not None and not isinstance(trace, pe.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return None if trace is None or is_checking_leaks() else trace.frame


def is_checking_leaks() -> bool:
    return bool(config.check_tracer_leaks.value)


def ending_builder(frame: FrameType) -> Any:
    """The builder in a frame of `END_OF_TRACE`."""
    return variables_of(frame)[END_OF_TRACE.co_varnames[0]]


def bound_parameters(frame: FrameType) -> dict[str, Any]:
    """The primitive's parameters in a frame of `BIND`."""
    return variables_of(frame)[inspect.getargs(BIND).varkw or ""]


def equation_count(builder: Any) -> int:
    return len(builder.tracing_eqns)


def untransformed(array: Any) -> tuple[Any, list[int]]:
    """The array under `grad`'s and `vmap`'s wrappers, and where the axes of `array` are in it."""
    axes = list(range(array.ndim))
    while True:
        if isinstance(array, ad.JVPTracer | ad.LinearizeTracer):
            array = array.primal
        elif isinstance(array, batching.BatchTracer):
            mapped, array = array.batch_dim, array.val
            axes = [axis + (type(mapped) is int and axis >= mapped) for axis in axes]
        else:
            return array, axes


def variable_of(array: Any, builder: Any) -> Any:
    """None if `array` comes from outside the builder's trace, or is a literal."""
    is_own = isinstance(array, pe.DynamicJaxprTracer) and array._trace.frame is builder
    return array.val if is_own and isinstance(array.val, core.Var) else None
