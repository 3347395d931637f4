"""Auditing each program from the one trace that JAX makes of it anyway."""

import gc
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from ..._core.provenance import auditing
from ..._internals.jaxprs import collector_paused
from ..._internals.traces import Trace, argument_names, function_name, observing
from ..._internals.versions import explaining_moved_names
from ..audit import findings_in
from ..checker.recording import Recording, recording
from ..findings import Finding, Place
from ..reading.graph import Graph, Input
from ..reading.sources import Site, caller
from ..reporting.steps import opaque_in
from ..rules import unknown_rules

# A weight is recognized by its path in the arguments: Linen's "params", or an NNX variable.
_WEIGHTS = re.compile(r"\bparams\W|\.value$|\.states\[")


class Audited(NamedTuple):
    """The outcome for one traced function.

    Attributes:
        programs: 1, or 0 for a further part of one program, such as the second branch of a `cond`.
        fault: If the audit itself failed, where and how.
        function: The function's name, and the user's line that had it traced.
        takes_arrays: Whether it has an array argument. A model's constructor has none.
        obstacle: What kept the axis names from being checked, or "" if nothing did.
    """

    programs: int = 0
    findings: Sequence[Finding] = ()
    opaque: Sequence[Place] = ()
    fault: Place | None = None
    function: Place | None = None
    takes_arrays: bool = False
    obstacle: str = ""


_listeners: list[Callable[[Audited], None]] = []
_lock = threading.RLock()


def watch(listener: Callable[[Audited], None]) -> ExitStack:
    """Audit what any thread traces, until the result is closed. Listeners share one audit."""
    stack = observing(_WATCHER)
    _listeners.append(listener)
    stack.callback(_listeners.remove, listener)
    return stack


class _Watcher(threading.local):
    def __init__(self) -> None:
        self._last_call: tuple[int, int] | None = None
        # Names are recorded from the start to the end of the outermost trace of the user's code.
        self._recording = ExitStack()
        self._recorded: Recording | None = None
        self._recorded_trace: Trace | None = None

    def begin(self, trace: Trace) -> None:
        if trace.may_run_user_code and not self._recorded and not auditing.get():
            self._recorded = self._recording.enter_context(recording())
            self._recorded_trace = trace

    def end(self, trace: Trace) -> None:
        recorded = self._recorded
        ends_recording = trace is self._recorded_trace
        if ends_recording:
            self._recorded = self._recorded_trace = None
            self._recording.close()
        # An inner function is audited as part of its caller, which shows where its arrays are from.
        is_program = bool(trace.runs_user_code and trace.jaxpr and not trace.is_within_user_code)
        if not (is_program or trace.outer):
            self._last_call = None
        if (is_program or ends_recording) and not auditing.get():
            with _lock, collector_paused():
                audited = self._audited(trace if is_program else None, recorded)
                audited = audited._replace(obstacle=recorded.obstacle if recorded else "")
                for listener in _listeners if any(audited) else ():
                    listener(audited)
                del recorded
                gc.collect(0)  # The graph has cycles, which would keep the program's arrays alive.

    def _audited(self, program: Trace | None, recorded: Recording | None) -> Audited:
        site = caller(with_calls=True)
        try:
            with explaining_moved_names():
                if program is None:
                    return Audited(0, findings_in(None, recorded))
                return self._audited_program(program, recorded, site)
        except Exception as error:  # A fault of the audit must not end the user's training run.
            return Audited(fault=Place(site.file, site.line, f"could not audit: {error!r}"))

    def _audited_program(self, program: Trace, recorded: Recording | None, site: Site) -> Audited:
        # JAX traces each branch and loop body separately. Those of one call count once.
        is_new = program.traced_for == "jit" or site.call != self._last_call
        self._last_call = site.call
        inputs = [Input(is_parameter=bool(_WEIGHTS.search(x))) for x in argument_names(program)]
        graph = Graph(program.jaxpr, inputs, site)
        return Audited(
            programs=int(is_new),
            findings=findings_in(graph, recorded) + unknown_rules(graph, in_whole_files=True),
            opaque=opaque_in(graph),
            function=Place(site.file, site.line, function_name(program)),
            takes_arrays=bool(inputs),
        )


_WATCHER = _Watcher()
