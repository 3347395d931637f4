"""Giving public objects their public names, which pickles, `help()` and tracebacks then use."""

import linecache
from inspect import getfile, isclass, isfunction
from typing import Any


def publish(module_globals: dict[str, Any]) -> None:
    """Name each function and class in a public module's `__all__` after that module."""
    module = module_globals["__name__"]
    for name in module_globals["__all__"]:
        member = module_globals.get(name)
        if isfunction(member):
            member.__module__ = module
            member.__name__ = member.__qualname__ = name
        elif isclass(member) and member.__module__ != module:
            _publish_class(member, module, module_globals["__file__"])


def _publish_class(cls: type, module: str, module_file: str) -> None:
    """Set the class's `__module__`, and keep `inspect.getsource` working.

    A class does not record its file, so `inspect` reads the file of its `__module__`, through
    `linecache`. The class's own source is therefore appended to the cached text of that file.
    """
    cached, own = linecache.getlines(module_file), linecache.getlines(getfile(cls))
    lines = cached + own
    # With no modification time, `linecache.checkcache` leaves the entry alone.
    linecache.cache[module_file] = sum(map(len, lines)), None, lines, module_file
    first_line = vars(cls).get("__firstlineno__")  # From Python 3.13 on. The next line deletes it.
    cls.__module__ = module
    if first_line is not None:
        cls.__firstlineno__ = len(cached) + first_line  # type: ignore[attr-defined]
