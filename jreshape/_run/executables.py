"""A bound on the memory that the executables of eager calls hold."""

import random
import threading
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Generic, TypeVar, cast

import jax

from .arrays import is_eager

_Result = TypeVar("_Result")

MOST_EXECUTABLES = 128  # each holds 1.5 MB on jax 0.10.2, however little it does

_held: list["Executable[Any]"] = []  # one entry for each executable
_lock = threading.Lock()
_random = random.Random(0)


class Executable(Generic[_Result]):
    """A jitted function whose executables may be evicted, and are then compiled again.

    `count` is how many executables one trace of it leads to.
    """

    def __init__(
        self, function: Callable[..., _Result], static_argnums: Sequence[int] = (), count: int = 1
    ) -> None:
        self._function, self._static_argnums, self._count = function, static_argnums, count
        self._forget()

    # A call goes straight to the jitted function, with no Python frame in between.
    __call__ = cast("Callable[..., _Result]", property(attrgetter("_jitted")))

    def _forget(self) -> None:
        def jreshape(*arguments: object) -> _Result:  # JAX's logs and profiles show this name
            if not is_eager(arguments):  # unless jit is disabled, a compilation follows
                self._make_room()
            return self._function(*arguments)

        self._jitted = jax.jit(jreshape, static_argnums=self._static_argnums)

    def _make_room(self) -> None:
        """Evict at random. Evicting the oldest would always miss in a loop over many shapes."""
        with _lock:
            while _held and len(_held) + self._count > MOST_EXECUTABLES:
                evicted = _random.choice(_held)
                _held[:] = [other for other in _held if other is not evicted]
                evicted._forget()
            _held.extend([self] * self._count)
