"""The code that starts a watcher. It is outside jreshape, because importing that imports JAX.

JAX reads its environment variables when it is imported, and a program may set them on its first
lines. So nothing here imports JAX before the program does.

PYTEST_DONT_REWRITE, or pytest would warn where this was imported before it started.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def after_importing_jax(callback: Callable[[], None]) -> None:
    """Call it as soon as JAX has been imported, or jreshape if that is what imports JAX."""
    if "jax" in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _Finder(callback))


class _Finder:
    """Finds the module as usual, and wraps its loader to see the import end."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._is_searching = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in ("jax", "jreshape") or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self)
        return spec

    def load(self, loader: Any, module: ModuleType) -> None:
        sys.meta_path.remove(self)
        try:
            loader.exec_module(module)
        except BaseException:
            sys.meta_path.insert(0, self)  # The program may try again.
            raise
        self._callback()


class _Loader:
    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._finder.load(self._loader, module)
