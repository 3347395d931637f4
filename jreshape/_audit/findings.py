"""A finding, a place in the program, and how both are printed."""

import linecache
import os
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import indent
from typing import Literal, TypeAlias

from .._core.arguments import Sizes
from .._core.errors import counted
from .._internals.stacks import within_package

Severity: TypeAlias = Literal["error", "warning"]


@dataclass(frozen=True)
class Place:
    """A line of the program, and the `operation` that happens there."""

    file: str
    line: int
    operation: str

    def __str__(self) -> str:
        return f"{shown(self.file)}:{self.line}: {self.operation}"


@dataclass(frozen=True)
class Finding:
    """Something that looks like a bug.

    Attributes:
        severity: "error" or "warning".
        rule: The rule's name, which an ignore comment takes.
        file: With `line`, where the fix most likely goes.
        message: The cause, and then `fix`.
        shapes: Those of the arrays in question.
        related: The other line of the contradiction, if it is not the same one.
        calls: The calls that led there, outermost first, each with its function's name.
    """

    severity: Severity
    rule: str
    file: str
    line: int
    message: str
    shapes: tuple[Sizes, ...]
    fix: str
    related: Place | None = None
    calls: tuple[Place, ...] = field(default=(), compare=False, repr=False)

    def __str__(self) -> str:
        return f"{shown(self.file)}:{self.line}: {self.severity} [{self.rule}]: {self.message}"


def in_full(finding: Finding, folder: Path | None = None) -> str:
    """A finding on several lines, with paths from `folder` or the working directory."""

    def where(place: Finding | Place) -> str:
        return f"{shown(place.file, folder)}:{place.line}"

    cause = finding.message.removesuffix(finding.fix).rstrip()
    lines = [f"{where(finding)}: {finding.severity} [{finding.rule}]: {cause}"]
    lines += _source(finding.file, finding.line)
    if other := finding.related:
        lines += [f"  {where(other)}: {other.operation}", *_source(other.file, other.line)]
    if {where(call) for call in finding.calls} - {where(finding)}:
        lines += ["  calls:", *(f"    {where(call)} in {call.operation}" for call in finding.calls)]
    return "\n".join([*lines, indent(f"fix: {finding.fix}", "  ")])


def _source(file: str, line: int) -> list[str]:
    text = linecache.getline(file, line).strip()
    return [f"    | {text}"] if text else []


def totals(findings: Iterable[Finding]) -> str:
    """Count the findings, as in "1 error, 0 warnings"."""
    counts = Counter(finding.severity for finding in findings)
    return f"{counted(counts['error'], 'error')}, {counted(counts['warning'], 'warning')}"


def shown(file: str, folder: Path | None = None) -> str:
    """The path relative to `folder` or the working directory, or a notebook cell's number."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    if cell := shell and shell.compile.format_code_name(file):
        return cell[1]
    prefix = os.path.join(folder or Path.cwd(), "")
    return within_package(file) or os.path.normpath(file.removeprefix(prefix))
