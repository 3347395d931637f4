"""Seeing each jaxpr that JAX traces, before any transformation does.

JAX's tracing functions enter `ensure_no_leaks`, call the function, add its equations to a
`JaxprStackFrame`, and turn that into a jaxpr. The hooks are at those three points. None of them is
on the stack while the traced function runs, and none changes a value or a cache key.

JAX may compile a function by itself that it traced earlier as a part of another. A fourth hook, at
lowering, shows that jaxpr once more.
"""

import sys
import threading
from collections import deque
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import cache, wraps
from types import FrameType
from typing import Any, Protocol

import jax
from jax._src import config, core, traceback_util
from jax._src.interpreters import partial_eval, pxla
from jax.extend.core import ClosedJaxpr

from .stacks import package_of
from .versions import version_error

_NOT_USER_CODE = (None, "jreshape")


@dataclass(eq=False)
class Trace:
    """One function that JAX traces.

    Attributes:
        outer: The trace that this one is a part of.
        traced_for: Such as "jit", "scan" or "while_body".
        may_run_user_code: False if it is clear from the start that it runs no such code.
        jaxpr: The closed jaxpr, once the function has returned.
        runs_user_code: Whether code outside JAX and jreshape made one of its equations. It is False
            for JAX's own jitted functions, and where a transformation retraces a jaxpr.
        is_within_user_code: Whether such code, in an outer trace, started this one.
    """

    outer: "Trace | None"
    traced_for: str
    may_run_user_code: bool
    jaxpr: Any = None
    runs_user_code: bool = False
    is_within_user_code: bool = False
    _frame_id: int = 0  # the id of the frame in which JAX traces it
    _builder_id: int = 0  # the id of its JaxprStackFrame; a reference would count as a leak


class Observer(Protocol):
    """The calls are paired and nested, in the thread that traces. Keep no `Trace` past its end."""

    def begin(self, trace: Trace) -> None: ...

    def end(self, trace: Trace) -> None: ...


@dataclass
class _Thread(threading.local):
    trace: Trace | None = None
    observers: list[Observer] = field(default_factory=list)


_thread = _Thread()
_observers: list[Observer] = []
# Recent jaxprs that were traced inside another, each identified by its last argument.
_inner_jaxprs: deque[Any] = deque(maxlen=4096)
_installing = threading.Lock()


def observing(observer: Observer, *, this_thread: bool = False) -> ExitStack:
    """Tell `observer` of each trace that begins from now on, until the result is closed.

    An observer that is added twice is told once.

    Raises:
        ShapeError: If the installed JAX traces in a way that the hooks do not see.
    """
    with _installing:
        _install()
    observers = _thread.observers if this_thread else _observers
    observers.append(observer)
    stack = ExitStack()
    stack.callback(observers.remove, observer)
    return stack


def _current_observers() -> list[Observer]:
    return list({id(observer): observer for observer in _observers + _thread.observers}.values())


class _Observed:
    """JAX's leak check around one trace, which also notifies the observers."""

    def __init__(self, context: AbstractContextManager[None], builder: Any) -> None:
        self._leak_check = context
        self._observers = _current_observers()
        self._previous = _thread.trace
        # Under `ensure_compile_time_eval` a function runs at once, as a program of its own.
        outer = None if config.eager_constant_folding.value else self._previous
        debug_info = builder.debug_info
        traced_for = debug_info.traced_for if debug_info else ""
        self._trace = Trace(
            outer, traced_for, _may_run_user_code(debug_info), _builder_id=id(builder)
        )

    def __enter__(self) -> None:
        self._leak_check.__enter__()
        trace = self._trace
        trace._frame_id = id(frame := sys._getframe(1))
        if outer := trace.outer:
            trace.is_within_user_code = outer.is_within_user_code or _has_user_code(frame, outer)
        for observer in self._observers:
            observer.begin(trace)
        _thread.trace = trace

    def __exit__(self, *exception: Any) -> bool | None:
        _thread.trace = self._previous
        for observer in reversed(self._observers):
            observer.end(self._trace)
        del self._trace
        return self._leak_check.__exit__(*exception)


def _may_run_user_code(debug_info: Any) -> bool:
    # A transformation passes on a finished jaxpr's DebugInfo, which has the paths of its results.
    if debug_info is None or isinstance(debug_info.result_paths, tuple):
        return False
    # For `lax.map` and `pmap`, a function of JAX's calls the user's.
    file = debug_info.func_filename
    return (
        not file or package_of(file) is not None or debug_info.traced_for in ("scan", "shard_map")
    )


def _has_user_code(frame: FrameType | None, trace: Trace) -> bool:
    """Whether a call between the start of `trace` and `frame` is the user's or a library's."""
    while frame and id(frame) != trace._frame_id:
        if package_of(frame.f_code.co_filename) not in _NOT_USER_CODE:
            return True
        frame = frame.f_back
    return False


@cache
def _install() -> None:
    """The hooks are never removed. With no observer they only call the original functions."""
    with ExitStack() as undo:
        try:
            builder = partial_eval.JaxprStackFrame
            for owner, name, hook in (
                (core, "ensure_no_leaks", _around_trace),
                (builder, "add_eqn", _on_equation),
                (builder, "to_jaxpr", _on_jaxpr),
                (pxla, "lower_sharding_computation", _on_lowering),
            ):
                undo.callback(setattr, owner, name, original := getattr(owner, name))
                setattr(owner, name, hook(original))
            traceback_util.register_exclusion(__file__)
            _check_hooks()
        except Exception as error:
            raise version_error("jax", "jreshape cannot see what it traces") from error
        undo.pop_all()


def _around_trace(ensure_no_leaks: Any) -> Any:
    def hook(trace: Any) -> Any:
        context = ensure_no_leaks(trace)
        if (_observers or _thread.observers) and isinstance(trace, partial_eval.DynamicJaxprTrace):
            return _Observed(context, trace.frame)
        return context

    return hook


def _on_equation(add_eqn: Any) -> Any:
    def hook(builder: Any, *args: Any, **kwargs: Any) -> Any:
        if (trace := _thread.trace) and not trace.runs_user_code:
            trace.runs_user_code = _has_user_code(sys._getframe(1), trace)
        return add_eqn(builder, *args, **kwargs)

    return hook


def _on_jaxpr(to_jaxpr: Any) -> Any:
    @wraps(to_jaxpr)
    def hook(builder: Any, *args: Any, **kwargs: Any) -> Any:
        result = to_jaxpr(builder, *args, **kwargs)
        # Differentiation builds jaxprs of its own in the middle of a trace.
        if (trace := _thread.trace) and trace._builder_id == id(builder):
            trace.jaxpr = ClosedJaxpr(*result)
            if trace.runs_user_code and trace.is_within_user_code:
                _inner_jaxprs.extend(trace.jaxpr.jaxpr.invars[-1:])
        return result

    return hook


def _on_lowering(lower: Any) -> Any:
    def hook(closed: Any, *args: Any, **kwargs: Any) -> Any:
        if (arguments := closed.jaxpr.invars) and arguments[-1] in _inner_jaxprs:
            trace = Trace(None, "jit", may_run_user_code=False, jaxpr=closed, runs_user_code=True)
            for observer in _current_observers():
                observer.begin(trace)
                observer.end(trace)
        return lower(closed, *args, **kwargs)

    return hook


def argument_names(trace: Trace) -> list[str]:
    """Such as "params['dense']['kernel']", or "" where JAX does not know."""
    jaxpr = trace.jaxpr.jaxpr
    return list(jaxpr.debug_info.safe_arg_names(len(jaxpr.invars)))


def function_name(trace: Trace) -> str:
    return trace.jaxpr.jaxpr.debug_info.func_name


class _Collector(list[Trace]):
    def begin(self, trace: Trace) -> None:
        pass

    def end(self, trace: Trace) -> None:
        self.append(trace)


def _check_hooks() -> None:
    """Trace a small function, which starts no backend, and expect to have seen it."""
    seen = _Collector()
    _thread.observers.append(seen)
    try:
        with jax.no_tracing(False):
            jax.make_jaxpr(lambda x: jax.lax.neg(x))(jax.ShapeDtypeStruct((), "float32"))
    finally:
        _thread.observers.pop()
    if [eqn.primitive.name for eqn in seen[-1].jaxpr.eqns] != ["neg"]:
        raise LookupError("the hooks saw another program than the one that was traced")
