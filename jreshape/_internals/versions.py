"""Turning a name that JAX or Flax has moved into an error that says which versions to use.

The checks rely on private names, and jreshape sets no upper bound on either package. Each check is
imported and run inside `explaining_moved_names`, so the code that uses a name needs no guard.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from traceback import walk_tb
from types import ModuleType
from typing import Any, NoReturn

from .._core.errors import ShapeError
from .stacks import package_of

NEWEST_TESTED = {"jax": "0.12.1", "flax": "0.12.12"}


def load_check(module: str, name: str) -> Callable[..., Any]:
    """The function `name` of a module of jreshape, which explains any moved name that it meets.

    If the import fails for one, the error waits for a call, so that `import *` still works.
    """
    try:
        with explaining_moved_names():
            return explaining_moved_names()(getattr(import_module(module, "jreshape"), name))
    except ShapeError as error:
        message, cause = str(error), error.__cause__

    def unavailable(*args: Any, **kwargs: Any) -> NoReturn:
        raise ShapeError(message) from cause

    return unavailable


def version_error(package: str, cause: object) -> ShapeError:
    """`package` is "jax" or "flax"."""
    return ShapeError(
        f"this check does not work with {package} {version(package)}: {cause}. Upgrade jreshape, "
        f'or run `pip install "{package}<={NEWEST_TESTED[package]}"`. The verbs and layers are not '
        "affected."
    )


@contextmanager
def explaining_moved_names() -> Iterator[None]:
    """An error in the user's own code passes through unchanged."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        package = _owner_of_missing_name(error).partition(".")[0].replace("jaxlib", "jax")
        if package in NEWEST_TESTED and _is_jreshapes_lookup(error):
            raise version_error(package, str(error).rstrip(".")) from error
        raise


def _owner_of_missing_name(error: ImportError | AttributeError) -> str:
    """The module that lacks the name, or the one that defines the class that lacks it."""
    if isinstance(error, ImportError):
        return error.name or ""
    if isinstance(error.obj, ModuleType):
        return error.obj.__name__
    return (error.obj if isinstance(error.obj, type) else type(error.obj)).__module__


def _is_jreshapes_lookup(error: Exception) -> bool:
    """Whether jreshape asked for the name, and not on behalf of the user's code."""
    codes = [frame.f_code for frame, _ in walk_tb(error.__traceback__)]
    packages = [
        package_of(code.co_filename)
        for code in codes
        if "getattr" not in code.co_name and "importlib" not in code.co_filename
    ]
    return packages[-1] == "jreshape" and set(packages) <= {"jreshape", None}
