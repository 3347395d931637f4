"""The frames of a call stack, and whose code each is."""

import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from importlib.metadata import entry_points
from itertools import islice
from types import CodeType, FrameType
from typing import Any, TypeAlias

Frame: TypeAlias = tuple[CodeType, int]  # the code, and the instruction that it is at

USER = "user"

_INSTALLED = re.compile(r".*[\\/](?:site|dist)-packages[\\/]([^\\/.]+)")
_JRESHAPE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PYTHON = ("<frozen", sysconfig.get_path("stdlib") + os.sep)
_JAX = ("jax", "jaxlib", "numpy", "opt_einsum")


def running_frames() -> Iterator[Frame]:
    """Innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame.f_code, frame.f_lasti
        frame = frame.f_back


def frames_in(traceback: Any) -> list[Frame]:
    """The frames in an equation's traceback, innermost first. They stop where its trace began."""
    return list(zip(*traceback.raw_frames(), strict=True))


@lru_cache(maxsize=4096)
def line_at(code: CodeType, instruction: int) -> int:
    line, *_ = next(islice(code.co_positions(), max(instruction, 0) // 2, None))
    return line or code.co_firstlineno


@lru_cache(maxsize=4096)
def package_of(file: str) -> str | None:
    """Whose file it is: USER, the name of an installed package, or None for JAX and Python."""
    if file.startswith(_JRESHAPE):
        return "jreshape"
    if file.startswith(tuple(folder + os.sep for folder in sys.modules["jax"].__path__)):
        return None  # It may be a checkout.
    if installed := _INSTALLED.match(file):
        return None if installed[1] in _JAX else installed[1]
    return None if file.startswith(_PYTHON) or _is_launcher(file) else USER


def _is_launcher(file: str) -> bool:
    """Whether an installer wrote the file to start a package's command, as it does `bin/pytest`."""
    folder, name = os.path.split(os.path.normpath(file))
    is_beside_python = folder == sysconfig.get_path("scripts")
    return is_beside_python and bool(entry_points(group="console_scripts", name=name))


def within_package(file: str) -> str | None:
    """The path of an installed file, from the name of its package on."""
    installed = _INSTALLED.match(file)
    return file[installed.start(1) :] if installed else None
