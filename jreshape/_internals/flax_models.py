"""Letting one trace update any Flax model, and leaving each model as it was.

A function may reach a model through a closure or a global, so models cannot be found in advance.
Flax's own writes are intercepted instead, only in the tracing thread. A write to an NNX variable
goes to a private copy.
A write to a module's attribute is logged, and undone unless another thread has written there since.
"""

import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from copy import copy
from dataclasses import replace
from importlib import import_module
from operator import attrgetter
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from .plain_data import ABSENT, CONTAINERS, PlainData, put

_STATE = "_pytree__state"


class _Session:
    """The changes that one trace made to "outer" models: those that existed before it began."""

    def __init__(self) -> None:
        self.outer_trace = get_opaque_trace_state()
        # These are keyed by id, and hold the object so that its id is not reused.
        self.own_states: dict[int, Any] = {}
        self.private_slots: dict[tuple[int, str], tuple[Any, Any]] = {}
        self.plain_data = PlainData(is_module=lambda attributes: _STATE in attributes)
        self.last_read: dict[int, tuple[Any, dict[str, Any]]] = {}
        # For each write: the dict, the key, the old and new values, and the earlier order of keys.
        self.log: list[tuple[dict[str, Any], str, Any, Any, list[str]]] = []

    def is_outer(self, trace_state: Any) -> bool:
        return trace_state is not None and id(trace_state) not in self.own_states

    def is_outer_module(self, module: Any) -> bool:
        state = getattr(module, "__dict__", {}).get(_STATE)
        return self.is_outer(getattr(state, "_trace_state", None))

    @contextmanager
    def logging(self, entries: dict[str, Any], keys: Iterable[str]) -> Iterator[None]:
        before, order = {key: entries.get(key, ABSENT) for key in keys}, list(entries)
        try:
            yield
        finally:
            for key, old in before.items():
                if (new := entries.get(key, ABSENT)) is not old:
                    self.log.append((entries, key, old, new, order))

    def undo(self) -> None:
        for entries, key, old, new, order in reversed(self.log):
            if entries.get(key, ABSENT) is new:
                put(entries, key, old, order)
        self.plain_data.restore()


class _Thread(threading.local):
    session: _Session | None = None


_thread = _Thread()


def _trace_slot(slot: Any) -> property:
    """Flax lets only the trace that made an object update it. This lifts that for outer ones."""

    def read(state: Any) -> Any:
        session = _thread.session
        is_outer = session and session.is_outer(state)
        return get_opaque_trace_state() if is_outer else slot.__get__(state)

    def write(state: Any, trace: Any) -> None:
        if session := _thread.session:
            session.own_states[id(state)] = state
        slot.__set__(state, trace)

    return property(read, write)


def _private_slot(slot: Any) -> property:
    """A slot of an NNX variable, for which the tracing thread gets its own copy."""

    def read(variable: Any) -> Any:
        if not (session := session_for(variable)):
            return slot.__get__(variable)
        key = id(variable), slot.__name__
        if key not in session.private_slots:
            value = slot.__get__(variable)
            write(variable, copy(value) if type(value) in CONTAINERS else value)
        return session.private_slots[key][1]

    def write(variable: Any, value: Any) -> None:
        if session := session_for(variable):
            session.private_slots[id(variable), slot.__name__] = variable, value
        else:
            slot.__set__(variable, value)

    def session_for(variable: Any) -> _Session | None:
        session = _thread.session
        if session is None:
            return None
        try:
            state = object.__getattribute__(variable, "_trace_state")
        except AttributeError:  # The variable is still being constructed.
            return None
        return session if session.is_outer(state) else None

    return property(read, write)


def _logged_attribute(method: Callable[..., None]) -> Callable[..., None]:
    def logged(module: Any, name: str, *value: Any) -> None:
        session = _thread.session
        if not (session and session.is_outer_module(module)):
            return method(module, name, *value)
        with session.logging(vars(module), (name, "_pytree__nodes")):
            return method(module, name, *value)

    return logged


def _watched_attribute(_: object) -> Callable[[Any, str], Any]:
    from flax.nnx import Pytree

    def read(module: Any, name: str) -> Any:
        session = None if name == "__dict__" else _thread.session
        if session and session.is_outer_module(module):  # A `cached_property` writes as it is read.
            session.plain_data.watch_attributes(vars(module))
        value = super(Pytree, module).__getattribute__(name)
        if session:
            session.plain_data.watch(value)
        return value

    return read


def _noted_read(find_impl: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Note what a module holds when a transformation takes it apart."""

    def find(node: Any) -> Any:
        impl, session = find_impl(node), _thread.session
        if session is None or not hasattr(impl, "clear") or not session.is_outer_module(node):
            return impl

        def flatten(module: Any) -> Any:
            session.last_read[id(module)] = module, dict(vars(module))
            return impl.flatten(module)

        return replace(impl, flatten=flatten)

    return find


def _is_same(old: Any, new: Any) -> bool:
    """A static attribute may come back from a transformation's cache as an equal object."""
    is_static = type(old) is type(new) and isinstance(old, int | float | str | Mapping)
    return old is new or (is_static and isinstance(old, Hashable) and old == new)


def _logged_update(find_impl: Callable[[type], Any]) -> Callable[[type], Any]:
    """A transformation empties a module and refills it. This writes and logs only the changes."""

    def find(kind: type) -> Any:
        impl, session = find_impl(kind), _thread.session
        if session is None or not hasattr(impl, "clear"):
            return impl

        def clear(module: Any) -> None:
            if not session.is_outer_module(module):
                impl.clear(module)

        def init(module: Any, items: Any) -> None:
            if not session.is_outer_module(module):
                return impl.init(module, items)
            updated, entries = impl.create_empty(kind), vars(module)
            impl.init(updated, items)
            _, before = session.last_read.get(id(module), (module, dict(entries)))
            for key in (before | vars(updated)).keys() - {_STATE}:
                new = vars(updated).get(key, ABSENT)
                if not _is_same(before.get(key, ABSENT), new):
                    with session.logging(entries, [key]):
                        put(entries, key, new)

        return replace(impl, clear=clear, init=init)

    return find


def _session_outside(scope: Any) -> _Session | None:
    """The session, if `scope` is that of a Linen module that was bound before it began."""
    session = _thread.session
    return session if session and scope.root.trace_level == session.outer_trace else None


def _watched_collection(method: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    def watched(scope: Any, name: str) -> Any:
        collection = method(scope, name)
        if session := _session_outside(scope):
            session.plain_data.watch(collection)
        return collection

    return watched


def _logged_draw(method: Callable[..., Any]) -> Callable[..., Any]:
    def logged(scope: Any, *args: Any, **kwargs: Any) -> Any:
        if not (session := _session_outside(scope)):
            return method(scope, *args, **kwargs)
        with session.logging(scope.rng_counters, scope.rngs):
            return method(scope, *args, **kwargs)

    return logged


def _eager_setup(method: Callable[..., None]) -> Callable[..., None]:
    """A bound module keeps what `setup` computes on first use, so that must not be a tracer."""

    def setup(module: Any, *args: Any, **kwargs: Any) -> None:
        is_bound = module.scope is not None and _session_outside(module.scope)
        with jax.ensure_compile_time_eval() if is_bound else nullcontext():
            method(module, *args, **kwargs)

    return setup


# Each hook: a module, a class in it or None, an attribute, and a function that wraps the attribute.
HOOKS: list[tuple[str, str | None, str, Callable[[Any], Any]]] = [
    ("flax.nnx.tracers", "TraceState", "_jax_trace", _trace_slot),
    ("flax.nnx", "Variable", "_raw_value", _private_slot),
    ("flax.nnx", "Variable", "_var_metadata", _private_slot),
    ("flax.nnx", "Pytree", "_setattr", _logged_attribute),
    ("flax.nnx", "Pytree", "__delattr__", _logged_attribute),
    ("flax.nnx", "Pytree", "__getattribute__", _watched_attribute),
    ("flax.nnx.graphlib", None, "get_node_impl", _noted_read),
    ("flax.nnx.graphlib", None, "get_node_impl_for_type", _logged_update),
    ("flax.core.scope", "Scope", "_mutable_collection", _watched_collection),
    ("flax.core.scope", "Scope", "make_rng", _logged_draw),
    ("flax.linen", "Module", "_try_setup", _eager_setup),
]


class _Hooks:
    """Installed while any thread traces. In other threads they only call the originals."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._installed: set[tuple[Any, str]] = set()
        self._removal = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            try:
                self._install_all()
            except BaseException:
                self._remove_if_unused()
                raise
            self._users += 1

    def _install_all(self) -> None:
        for module, class_name, name, wrap in HOOKS:
            # If that part of Flax has not been imported, none of its models exists.
            if ".".join(module.split(".")[:2]) in sys.modules:
                holder = import_module(module)
                self._install(getattr(holder, class_name) if class_name else holder, name, wrap)
        if nnx := sys.modules.get("flax.nnx"):
            # The hooks would take a missing attribute for an object that is still being built.
            attrgetter(f"{_STATE}._trace_state")(nnx.Module())
            attrgetter("_trace_state")(nnx.Variable)

    def _install(self, holder: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        if (holder, name) in self._installed:
            return
        original = getattr(holder, name)
        if name in vars(holder):
            self._removal.callback(setattr, holder, name, original)
        else:
            self._removal.callback(delattr, holder, name)
        setattr(holder, name, wrap(original))
        self._installed.add((holder, name))

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            self._remove_if_unused()

    def _remove_if_unused(self) -> None:
        if not self._users:
            self._removal.close()
            self._installed.clear()


_hooks = _Hooks()


@contextmanager
def models_restored() -> Iterator[None]:
    """Let this thread update any Flax model in any trace, and undo that at the end of the block."""
    session, outer = _Session(), _thread.session
    with _hooks:
        _thread.session = session
        try:
            yield
        finally:
            _thread.session = outer
            session.undo()
