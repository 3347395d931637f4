"""Tracing and reading a jaxpr, where that needs JAX's private names."""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import config
from jax._src.interpreters.partial_eval import DynamicJaxprTracer
from jax._src.lax import parallel
from jax._src.state import discharge
from jax.extend.core import find_top_trace

from .stacks import frames_in, line_at


def operation_of(equation: Any) -> tuple[str, Any]:
    """The name and the parameters of an equation's primitive, or of the high-level one it calls."""
    name = equation.primitive.name
    if name != "call_hi_primitive":
        return name, equation.params
    operation = equation.params["_prim"]
    kind = type(operation)
    # Its module keeps a user's class apart from JAX's own.
    is_jax = kind.__module__.startswith("jax.")
    name = kind.__name__.lower() if is_jax else f"{kind.__module__}.{kind.__name__}"
    return name, operation.params


def expansion_of(equation: Any) -> Any:
    """The jaxpr that a high-level primitive is lowered to. Any other equation has None."""
    if equation.primitive.name != "call_hi_primitive":
        return None
    expand = partial(equation.primitive.to_lojax, **equation.params)
    return _traced_at(equation, expand, [var.aval for var in equation.invars])


def pure_form_of(equation: Any) -> Any:
    """A `get`, `swap` or `addupdate` as a jaxpr that takes the contents of the reference.

    It returns the equation's results, and then the new contents.
    """
    name, tree = equation.primitive.name, equation.params["tree"]

    def access(contents: Any, *operands: Any) -> Sequence[Any]:
        if name == "get":
            return discharge._get_discharge(contents, operands, tree), contents
        update, *indices = operands
        if name == "swap":
            return discharge._swap_discharge(contents, update, indices, tree)
        return [discharge._addupdate_discharge(contents, update, indices, tree)]

    reference, *others = (var.aval for var in equation.invars)
    return _traced_at(equation, access, [reference.inner_aval, *others])


def _traced_at(equation: Any, function: Callable[..., Any], types: Sequence[Any]) -> Any:
    """Trace with the settings, and within the `shard_map`, that `equation` was made in."""
    is_varying = any(getattr(x, "mat", None) and x.mat.varying for x in types)
    with equation.ctx.manager, config._check_vma(is_varying):
        mesh = jax.sharding.get_abstract_mesh()
        axes = [(name, mesh.shape[name]) for name in mesh.manual_axes]
        return jax.make_jaxpr(function, axis_env=axes)(*types)


def is_from_collective(equation: Any) -> bool:
    """Whether a collective made it. `vmap` turns one over a named axis into plain equations."""
    traceback = equation.source_info.traceback
    codes = traceback.raw_frames()[0] if traceback else ()
    return any(code.co_filename == parallel.__file__ for code in codes)


def is_flip_without_axis(equation: Any) -> bool:
    """`jnp.flip(x)` makes the same equation as a flip that lists every axis, on another line."""
    return not _lines_of_flip_without_axis().isdisjoint(_lines_of(equation))


@cache
def _lines_of_flip_without_axis() -> set[tuple[str, int]]:
    """Trace both kinds of flip, and keep the lines of JAX that only this kind runs."""
    vector, lines = jax.ShapeDtypeStruct((2,), "float32"), []
    for axis in (None, 0):
        (call,) = jax.make_jaxpr(partial(jnp.flip, axis=axis))(vector).eqns
        lines.append(_lines_of(call.params["jaxpr"].eqns[0]))
    return lines[0] - lines[1]


def _lines_of(equation: Any) -> set[tuple[str, int]]:
    traceback = equation.source_info.traceback
    frames = frames_in(traceback) if traceback else ()
    return {(code.co_filename, line_at(code, instruction)) for code, instruction in frames}


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def trace_with_escapes(function: Callable[..., Any], arrays: Sequence[Any]) -> Any:
    """Like `jax.make_jaxpr`, but each tracer that outlives the call is a further result.

    That includes what the function stores in any object. Such tracers are found among the garbage
    collector's youngest objects, which are those that the call made while the collector was paused.
    """
    traces = []

    def call(*tracers: Any) -> Any:
        traces.append(find_top_trace(()))
        return function(*tracers)

    with collector_paused(), jax.check_tracer_leaks(False):
        before = _collections()
        closed = jax.make_jaxpr(call)(*arrays)
        generation = 0 if _collections() == before else None
        survivors = _detached_tracers(traces[0], gc.get_objects(generation))
        jaxpr = closed.jaxpr
        made = {var for equation in jaxpr.eqns for var in equation.outvars}
        made.difference_update(var for var in jaxpr.outvars if not hasattr(var, "val"))

        def escaped() -> list[Any]:
            atoms = (tracer.val for ref in survivors if (tracer := ref()) is not None)
            return list(dict.fromkeys(x for x in atoms if not hasattr(x, "val") and x in made))

        if escaped():  # Some may only be held by garbage.
            gc.collect(0)
        if not (stored := escaped()):
            return closed
    info = jaxpr.debug_info.with_unknown_names()
    widened = jaxpr.replace(outvars=[*jaxpr.outvars, *stored], debug_info=info)
    return widened if jaxpr is closed else closed.replace(jaxpr=widened)


def _collections() -> int:
    return sum(generation["collections"] for generation in gc.get_stats())


def _detached_tracers(trace: Any, objects: list[Any]) -> "list[weakref.ref[Any]]":
    """Weak references to the tracers of `trace`. Each drops its link to its operands."""
    tracers = [x for x in objects if type(x) is DynamicJaxprTracer and x._trace is trace]
    for tracer in tracers:
        tracer.parent = None
    return list(map(weakref.ref, tracers))
