"""Recording the axis names that a program states while JAX traces it, without changing the program.

jreshape's verbs report their own patterns. jaxtyping's annotations and einops' patterns are read
from the frames of the calls, through a hook on Python calls.
"""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from ..._core import provenance
from ..._core.provenance import NamedArrays
from ..._internals import builders, calls, resizing
from ..._internals.stacks import package_of
from ..reading.sources import Site, caller
from . import einops_calls, whole_slices
from .annotations import annotations_of, shapes_in, signature_arrays
from .statements import Call, Cuts, Kind, NameStatement, StatedJaxpr, Term

# These state no names of their own. A pattern that they run belongs to their caller.
_LIBRARIES = ("jreshape", "einops", "jax", "flax", "jaxtyping")
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_generation = 0


class _CallStart(NamedTuple):
    """The start of a call. Its annotations can be read only once it has returned."""

    builder: Any
    arguments: dict[str, Any]
    site: Site


class Recording:
    """The names that were stated during one trace, by jaxpr and by call.

    Attributes:
        obstacle: What kept names from being recorded, such as a profiler, or "" if nothing did.
    """

    def __init__(self, audited: CodeType | None) -> None:
        self.obstacle = ""
        self._jaxprs: list[StatedJaxpr] = []
        self._error: Exception | None = None
        self._audited = audited
        self._cuts: dict[Any, Cuts] = {}  # by the builder of their jaxpr
        self._calls: dict[Any, dict[FrameType | None, Call]] = {}  # by the builder of their jaxpr
        self._starts: dict[FrameType, _CallStart] = {}
        self._returned: list[tuple[FrameType, _CallStart, Any, Site]] = []

    @property
    def jaxprs(self) -> list[StatedJaxpr]:
        """Innermost first. An error in the recording is raised here, outside the user's code."""
        if self._error is not None:
            raise self._error
        return self._jaxprs

    def statements(self) -> list[NameStatement]:
        return [x for _, stating in self.jaxprs for call in stating for x in call.statements]

    def wants(self, frame: FrameType) -> bool:
        code = frame.f_code
        if code is builders.END_OF_TRACE or code is builders.BIND:
            return True
        if resizing.may_resize(frame) or einops_calls.states_names(frame):
            return True
        is_function = code.co_flags & inspect.CO_OPTIMIZED and not code.co_flags & _SUSPENDS
        return bool(is_function) and not _is_intermediary(frame)

    def called(self, frame: FrameType) -> None:
        if frame.f_code is builders.BIND and not whole_slices.has_cuts():
            return
        with self._deferring_errors():
            while self._returned:
                self._read_signature(*self._returned.pop())
            builder = builders.current_builder()
            if frame.f_code is builders.BIND:
                self._add_cuts(whole_slices.cuts_of_callees(builders.bound_parameters(frame)))
            elif builder is not None and not _is_intermediary(frame):
                call = Call(builders.equation_count(builder), is_audited=self._is_audited(frame))
                self._calls.setdefault(builder, {})[frame] = call
                self._starts[frame] = _CallStart(builder, calls.variables_of(frame), caller())

    def returned(self, frame: FrameType, result: Any) -> None:
        if frame.f_code is builders.BIND:
            return
        with self._deferring_errors():
            if frame.f_code is builders.END_OF_TRACE:
                self._end_trace(builders.ending_builder(frame), result)
            elif resizing.may_resize(frame):
                if result is not None and not _is_intermediary(resizing.caller_of(frame)):
                    shape, axes = resizing.axes_left_whole(frame, result)
                    self._add_cuts({shape: axes} if axes else {})
            elif einops_calls.states_names(frame):
                if result is not None:  # A profile hook gets None if the call raised.
                    self.state(*einops_calls.names_in(frame, result), is_einops=True)
            elif call := self._calls.get(builder := builders.current_builder(), {}).get(frame):
                call.stop = builders.equation_count(builder)
                if start := self._starts.pop(frame, None):
                    self._returned.append((frame, start, result, caller()))

    def state(
        self, operands: NamedArrays, results: NamedArrays | None, *, is_einops: bool = False
    ) -> None:
        builder, terms = builders.current_builder(), _terms(operands)
        if builder is None or not (terms or results):
            return
        frame, found = self._stating_frame(), self._calls.setdefault(builder, {})
        if frame not in found:
            found[frame] = Call(is_audited=frame is None or self._is_audited(frame))
        if results is None and frame is not None:
            calls.await_return(frame)
        kind = Kind.DECLARATION if results is None else Kind.PATTERN
        position = builders.equation_count(builder)
        statement = NameStatement(
            kind, terms, _terms(results or ()), position, caller(), is_einops=is_einops
        )
        found[frame].statements.append(statement)

    def _add_cuts(self, cuts: Cuts) -> None:
        if cuts and (builder := builders.current_builder()) is not None:
            whole_slices.add_cuts(self._cuts.setdefault(builder, {}), cuts)

    def _stating_frame(self) -> FrameType | None:
        """The call that a pattern belongs to. It is None if the audit itself called the pattern."""
        for frame, _ in walk_stack(inspect.currentframe()):
            if frame.f_globals.get("__name__") == "jreshape._audit.reading.tracing":
                break
            if not _is_intermediary(frame):
                return frame
        return None

    def _is_audited(self, frame: FrameType) -> bool:
        """Whether it is the outermost call of the function that `audit` was given."""
        if frame.f_code is not self._audited:
            return False
        return all(outer.f_code is not self._audited for outer, _ in walk_stack(frame.f_back))

    def _read_signature(self, frame: FrameType, start: _CallStart, result: Any, end: Site) -> None:
        function, found = calls.function_of(frame), self._calls[start.builder]
        call = found[frame]
        if function and _is_wrapper(function):
            function = None
        if function and (options := shapes_in(function, start.arguments)):
            given, results, wrong_ranks = signature_arrays(options, start.arguments, result)
            call.statements = [
                NameStatement(Kind.PARAMETERS, _terms(given), [], call.start or 0, start.site),
                *call.statements,
                NameStatement(Kind.RETURN, _terms(results), [], call.stop or 0, end, wrong_ranks),
            ]
        elif "check_shapes" not in frame.f_code.co_names:  # Its names hold from the call's start.
            # Closures share their code, and the next one may have other annotations.
            is_closure = "<locals>" in frame.f_code.co_qualname
            if not (function and is_closure and annotations_of(function)):
                calls.set_wanted(frame.f_code, False)
            call.start = None
        if not call.statements:
            del found[frame]

    def _end_trace(self, builder: Any, result: Any) -> None:
        """Store the finished jaxpr, with each stated tracer replaced by its variable."""
        stating = [call for call in self._calls.pop(builder, {}).values() if call.statements]
        # A call that raised has not returned, and its frame would keep its tracers alive.
        self._starts = {x: y for x, y in self._starts.items() if y.builder is not builder}
        cuts = self._cuts.pop(builder, {})
        if builders.is_checking_leaks():
            self.obstacle = "JAX is checking for leaked tracers"
        if result is None:
            return
        whole_slices.remember(result[0], cuts)
        if not stating:
            return
        closed = ClosedJaxpr(*result)
        closed_over = dict(zip(map(id, closed.consts), closed.jaxpr.constvars, strict=True))

        def resolved(term: Term) -> Term:
            outside = closed_over.get(id(term.array), id(term.array))
            return term._replace(array=builders.variable_of(term.array, builder) or outside)

        for statement in (x for call in stating for x in call.statements):
            statement.operands = [*map(resolved, statement.operands)]
            statement.results = [*map(resolved, statement.results)]
        self._jaxprs.append(StatedJaxpr(closed, stating))

    @contextmanager
    def _deferring_errors(self) -> Iterator[None]:
        """An error in a hook would surface in the user's function, so it is raised later."""
        try:
            yield
        except Exception as error:
            self._error = self._error or error  # Later ones may only follow from the first.

    def release_frames(self) -> None:
        self._calls, self._starts, self._returned, self._cuts = {}, {}, [], {}


@contextmanager
def recording(audited: Any = None) -> Iterator[Recording]:
    """Record the names that this thread states. `audited` is the function given to `audit`."""
    recorded = Recording(_code_of(audited))
    provenance.listeners.append(_state)
    try:
        with calls.observing_calls(recorded):
            were_reported = calls.are_calls_reported()
            yield recorded
            if not (were_reported and calls.are_calls_reported()):
                recorded.obstacle = "a profiler or a debugger is running"
    finally:
        provenance.listeners.remove(_state)
        recorded.release_frames()
    if recorded.obstacle and audited is not None:
        # The user's call is above this function, `audit`, and a frame of contextlib for each.
        warnings.warn(names_unchecked(recorded.obstacle), RuntimeWarning, stacklevel=5)


def names_unchecked(obstacle: str) -> str:
    return f"jreshape: axis names in annotations and patterns are not checked while {obstacle}."


def cache_key() -> str:
    """The audit adds this to JAX's cache keys, so that it shares no trace with a real run."""
    return f"audit {_generation}"


def forget_traces() -> None:
    """Make the next audit trace everything again, since a cached jaxpr states no names."""
    global _generation
    _generation += 1


def _state(operands: NamedArrays, results: NamedArrays | None) -> None:
    if isinstance(recorded := calls.current_observer(), Recording):
        recorded.state(operands, results)


def _terms(arrays: NamedArrays) -> list[Term]:
    """The arrays as the jaxpr has them, outside any `grad` or `vmap`. Scalars are left out."""
    terms = []
    for array, factors in arrays:
        if isinstance(array, jax.Array | np.ndarray) and 0 < array.ndim == len(factors):
            inner, positions = builders.untransformed(array)
            terms.append(Term(inner, inner.shape, positions, factors))
    return terms


def _is_intermediary(frame: FrameType) -> bool:
    """Whether the frame only acts for its caller, as JAX's functions and a comprehension do."""
    code, package = frame.f_code, str(frame.f_globals.get("__name__")).partition(".")[0]
    is_library = package in _LIBRARIES or package_of(code.co_filename) is None
    return is_library or code.co_name in _COMPREHENSIONS


def _is_wrapper(function: FunctionType) -> bool:
    """Whether it is a decorator's wrapper, or a stub that jaxtyping made for its own checks."""
    is_stub = "__name__" not in function.__globals__ and function.__module__ is not None
    return is_stub or "__wrapped__" in vars(function)


def _code_of(function: Any) -> CodeType | None:
    """The code that a callable runs in the end, under its decorators and transformations."""
    for _ in range(32):
        if inspect.ismethod(function):
            is_linen = function.__name__ == "apply" and hasattr(function.__self__, "init")
            function = function.__self__ if is_linen else function.__func__
        elif inner := getattr(function, "__wrapped__", None) or getattr(function, "func", None):
            function = inner
        elif inspect.isfunction(function):
            return function.__code__
        elif callable(function):
            function = type(function).__call__
    return None
