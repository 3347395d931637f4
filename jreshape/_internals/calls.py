"""Observing Python calls, with `sys.monitoring` or, on Python 3.11, a profile hook.

Both leave the observed functions as they are. Two details of CPython are used: a finished frame
refers to its function, and on 3.11 a frame's `f_locals` is written back when the hook returns.
"""

import ctypes
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType
from typing import Any, Protocol


class CallObserver(Protocol):
    def wants(self, frame: FrameType) -> bool:
        """Whether to report the calls of this frame's code. The answer is kept for all threads."""

    def called(self, frame: FrameType) -> None: ...

    def returned(self, frame: FrameType, result: object) -> None: ...


class _Thread(threading.local):
    observer: CallObserver | None = None


_thread = _Thread()
# The keys are the ids of code objects, which are slow to hash.
_wanted: dict[int, bool] = {}
_references: dict[int, weakref.ref[CodeType]] = {}


def current_observer() -> CallObserver | None:
    return _thread.observer


@contextmanager
def observing_calls(observer: CallObserver) -> Iterator[None]:
    """Report the calls in this thread to `observer`, and not to any outer observer."""
    outer, _thread.observer = _thread.observer, observer
    try:
        with _hook():
            yield
    finally:
        _thread.observer = outer


def set_wanted(code: CodeType, is_wanted: bool) -> bool:
    def forget(_: object, key: int = id(code)) -> None:
        _wanted.pop(key, None)
        _references.pop(key, None)

    _wanted[id(code)], _references[id(code)] = is_wanted, weakref.ref(code, forget)
    return is_wanted


def function_of(finished: FrameType) -> FunctionType | None:
    """The function that a frame ran. It cannot be found while the frame is still running."""
    functions = (x for x in gc.get_referents(finished) if type(x) is FunctionType)
    return next((x for x in functions if x.__code__ is finished.f_code), None)


def _is_wanted(frame: FrameType, observer: CallObserver) -> bool:
    return _wanted.get(id(frame.f_code)) or set_wanted(frame.f_code, observer.wants(frame))


class _Probe:
    is_called = False

    def wants(self, frame: FrameType) -> bool:
        return True

    def called(self, frame: FrameType) -> None:
        self.is_called = True

    def returned(self, frame: FrameType, result: object) -> None:
        pass


def _probed() -> None:
    pass


set_wanted(_probed.__code__, True)


def are_calls_reported() -> bool:
    """Python reports no calls at a debugger's prompt, and 3.11 none while a profiler runs."""
    probe = _Probe()
    outer, _thread.observer = _thread.observer, probe
    _probed()
    _thread.observer = outer
    return probe.is_called


if sys.version_info >= (3, 12):
    _EVENTS = sys.monitoring.events
    _lock = threading.RLock()
    _users: list[int] = []  # The tool's id, once for each open `observing_calls` block.
    _returning: dict[int, CodeType] = {}

    @contextmanager
    def _hook() -> Iterator[None]:
        with _lock:
            _users.append(_users[0] if _users else _start_tool())
        try:
            yield
        finally:
            with _lock:
                tool = _users.pop()
                if not _users:
                    _stop_tool(tool)

    def _start_tool() -> int:
        free = [tool for tool in (4, 3, 2, 5, 1, 0) if sys.monitoring.get_tool(tool) is None]
        if not free:
            raise RuntimeError(
                "the audit needs one of sys.monitoring's six tools, and none is free."
            )
        sys.monitoring.use_tool_id(free[0], "jreshape")
        sys.monitoring.register_callback(free[0], _EVENTS.PY_START, _on_start)
        sys.monitoring.register_callback(free[0], _EVENTS.PY_RETURN, _on_return)
        sys.monitoring.set_events(free[0], _EVENTS.PY_START)
        return free[0]

    def _stop_tool(tool: int) -> None:
        sys.monitoring.set_events(tool, 0)
        while _returning:
            sys.monitoring.set_local_events(tool, _returning.popitem()[1], 0)
        sys.monitoring.free_tool_id(tool)

    def _on_start(code: CodeType, offset: int) -> object:
        if _wanted.get(id(code)) is False:
            return sys.monitoring.DISABLE
        if observer := _thread.observer:
            frame = sys._getframe(1)
            if not _is_wanted(frame, observer):
                return sys.monitoring.DISABLE
            await_return(frame)
            observer.called(frame)
        return None

    def _on_return(code: CodeType, offset: int, result: object) -> None:
        if observer := _thread.observer:
            observer.returned(sys._getframe(1), result)

    def await_return(frame: FrameType) -> None:
        """Report it to the observer when `frame` returns."""
        if id(frame.f_code) not in _returning:
            _returning[id(frame.f_code)] = frame.f_code
            sys.monitoring.set_local_events(_users[0], frame.f_code, _EVENTS.PY_RETURN)

    def variables_of(frame: FrameType) -> dict[str, Any]:
        """A copy of the frame's local variables."""
        return dict(frame.f_locals)

else:
    _awaited: set[int] = set()
    _write_back = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int)(
        ("PyFrame_LocalsToFast", ctypes.pythonapi)
    )

    @contextmanager
    def _hook() -> Iterator[None]:
        if sys.getprofile() is not None:  # An outer block set it, or the user's profiler did.
            yield
            return
        sys.setprofile(_profile)
        try:
            yield
        finally:
            if sys.getprofile() is _profile:
                sys.setprofile(None)

    def _profile(
        frame: FrameType,
        event: str,
        result: Any,
        wanted: Callable[[int], bool | None] = _wanted.get,  # A local name is quicker to look up.
    ) -> None:
        if event == "call":
            if wanted(id(frame.f_code)) is False:
                return
            if (observer := _thread.observer) and _is_wanted(frame, observer):
                _awaited.add(id(frame))
                observer.called(frame)
        elif event == "return" and id(frame) in _awaited:
            _awaited.discard(id(frame))
            if observer := _thread.observer:
                observer.returned(frame, result)

    def await_return(frame: FrameType) -> None:
        """Report it to the observer when `frame` returns."""
        if sys.getprofile() is _profile:
            _awaited.add(id(frame))

    def variables_of(frame: FrameType) -> dict[str, Any]:
        """A copy of the frame's local variables.

        Reading `f_locals` takes a snapshot, which Python writes back when the hook returns. That
        would undo what another thread has written to a closure's variable in the meantime. So the
        snapshot is emptied and written back here, which cancels the later write.
        """
        snapshot = frame.f_locals
        variables = snapshot.copy()
        snapshot.clear()
        _write_back(frame, 0)  # With 0, a variable that the snapshot lacks keeps its value.
        return variables
