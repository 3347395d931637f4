"""Where in a program an array was computed."""

import os
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from ..._audit.findings import shown
from ..._internals.stacks import USER, Frame, frames_in, line_at, package_of

_CHECKS = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Line(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{shown(self.file)}:{self.line}"


def inside_the_check(frames: Iterable[Frame]) -> tuple[Frame, ...]:
    """The frames of the function that is checked, innermost first, without those that led to it."""
    return tuple(takewhile(lambda frame: not frame[0].co_filename.startswith(_CHECKS), frames))


def frames_of(equations: Sequence[JaxprEqn]) -> tuple[Frame, ...]:
    """The frames of the last equation, and then those of the equations that it is inside."""
    tracebacks = (x.source_info.traceback for x in reversed(equations))
    return tuple(frame for x in tracebacks if x for frame in inside_the_check(frames_in(x)))


def lines_of(frames: Iterable[Frame], packages: Iterable[str | None]) -> list[Line]:
    """The lines of the frames that are not in `packages`."""
    others = (x for x in frames if package_of(x[0].co_filename) not in packages)
    return [Line(code.co_filename, line_at(code, instruction)) for code, instruction in others]


def users_lines(frames: tuple[Frame, ...]) -> list[Line]:
    """The user's lines, innermost first. A model that is all installed has its library's lines."""
    own = [frame for frame in frames if package_of(frame[0].co_filename) == USER]
    return lines_of(own or frames, [None, "jreshape"])


def below_the_user(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """The frames up to the user's innermost. They are alike in each call of that line."""
    below = tuple(takewhile(lambda frame: package_of(frame[0].co_filename) != USER, frames))
    return frames[: len(below) + 1]
