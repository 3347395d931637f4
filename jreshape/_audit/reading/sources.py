"""Where an equation comes from, according to its traceback and its name stack."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import dropwhile, groupby, islice
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from ..._core.provenance import ScopeName
from ..._internals.stacks import USER, Frame, frames_in, line_at, package_of, running_frames
from ..findings import Place
from .comments import is_silenced

_AUDIT, _INTERNALS = (f"{Path(__file__).parents[2] / x}{os.sep}" for x in ("_audit", "_internals"))


@dataclass(frozen=True, slots=True)
class Stack:
    """Frames, innermost first. All stacks compare equal, so that they do not tell sites apart."""

    frames: Iterable[Frame] = field(default=(), compare=False)
    outer: "Stack | None" = field(default=None, compare=False)

    def __iter__(self) -> Iterator[Frame]:
        yield from (frame for frame in self.frames if author_of(frame[0].co_filename))
        yield from self.outer or ()


class Site(NamedTuple):
    """One call into JAX. All the equations that it makes have equal sites."""

    author: str  # USER, or the library that made the call
    call: tuple[int, int]  # the identity of the author's code, and the instruction
    function: str  # the function of JAX that was called
    user_code: CodeType
    user_instruction: int
    stack: Stack = Stack()
    package_frame: Frame | None = None  # where an installed package stated names, if one did

    @property
    def file(self) -> str:
        return self.user_code.co_filename

    @property
    def line(self) -> int:
        return line_at(self.user_code, self.user_instruction)

    @property
    def calls(self) -> tuple[Place, ...]:
        """The calls that led here, from the user's first. A library shows only its last call."""
        calls = []
        for author, frames in groupby(self.stack, lambda frame: author_of(frame[0].co_filename)):
            for code, instruction in islice(frames, None if author == USER else 1):
                calls.append(Place(code.co_filename, line_at(code, instruction), code.co_qualname))
        return tuple(dropwhile(lambda call: author_of(call.file) != USER, reversed(calls)))

    def inside(self, function: CodeType) -> "Site":
        """The same call, shown at the line of an installed package's `function` that made it."""
        frames = (*self.stack, *filter(None, [self.package_frame]))
        for code, instruction in (frame for frame in frames if frame[0] is function):
            return self._replace(user_code=code, user_instruction=instruction)
        return self

    def silences(self, rule: str) -> bool:
        """Whether a comment ignores `rule`, in the user's statement or in a library below it."""
        places = [(self.file, self.line)]
        for code, instruction in self.stack:
            if author_of(code.co_filename) == USER:
                break
            places.append((code.co_filename, line_at(code, instruction)))
        return any(is_silenced(rule, *place) for place in places)


class Scope(NamedTuple):
    """The transformations around an equation, and the call of a plan that it belongs to."""

    vmaps: int = 0
    is_backward: bool = False
    plan: ScopeName | None = None


def caller(*, with_calls: bool = False) -> Site:
    """The user's line that is running now. It stands in for equations that have no line."""
    nowhere = Site("jax", (0, 0), "", *next(running_frames()))
    if with_calls:  # A pytest-xdist worker starts from a string, which has no line to show.
        frames = [x for x in running_frames() if x[0].co_filename != "<string>"]
        return _site_in(frames, nowhere)._replace(author="jax")
    site = _site_in(running_frames(), nowhere)
    package_frame = None if site.author == USER else _package_frame()
    return site._replace(author="jax", stack=Stack(), package_frame=package_frame)


def _package_frame() -> Frame | None:
    """The innermost frame of an installed package that may have stated names, if there is one."""
    for frame in running_frames():
        if (author := author_of(frame[0].co_filename)) not in (None, "jreshape", "einops", "flax"):
            return None if author == USER else frame
    return None


def site_of(traceback: Any, outer: Site) -> Site:
    """The site of an equation. A traceback stops where tracing began, so `outer` gives the rest."""
    return _site_in(frames_in(traceback), outer) if traceback else outer


def _site_in(frames: Iterable[Frame], outer: Site) -> Site:
    stack, call, callee = Stack(frames, outer.stack), None, None
    shown = outer.user_code, outer.user_instruction
    for code, instruction in frames:
        author = author_of(code.co_filename)
        if author is None:
            callee = code
            continue
        if call is None:
            call = author, (id(code), instruction), callee.co_name if callee else ""
            if author_of(outer.file) != USER:  # The whole program may be an installed package.
                shown = code, instruction
        if author == USER:
            return Site(*call, code, instruction, stack)
    return outer if call is None else Site(*call, *shown, stack)


def scope_of(name_stack: Any, outer: Scope) -> Scope:
    if not name_stack.stack:
        return outer
    vmaps, is_backward, plan = outer
    for entry in name_stack.stack:
        if type(entry).__name__ == "Transform":
            vmaps += entry.name == "vmap"
            is_backward |= entry.name == "transpose"
        elif plan is None and isinstance(entry.name, ScopeName):
            plan = entry.name
    return Scope(vmaps, is_backward, plan)


@lru_cache(maxsize=4096)
def author_of(file: str) -> str | None:
    """USER or a library's name. It is None for JAX, Python and the audit's own files."""
    return None if file.startswith((_AUDIT, _INTERNALS)) else package_of(file)
