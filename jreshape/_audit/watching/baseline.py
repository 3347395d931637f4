"""A file of known findings. It holds no line numbers, so the lines may move."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..._core.errors import ShapeError
from ..._internals.stacks import within_package
from ..findings import Finding, shown
from ..reading.comments import statement_at

_VERSION = 1


class _Entry(NamedTuple):
    file: str  # relative to the folder of the baseline
    function: str
    rule: str
    code: str

    def unformatted(self) -> "_Entry":
        """The entry without the spaces, commas, quotes and brackets that a formatter may change."""
        return self._replace(code=re.sub(r"""[\s,()"']""", "", self.code))


class Baseline:
    """An entry stands for one line, so a new copy of a known statement is a new finding."""

    def __init__(self, path: Path) -> None:
        self._folder = path.resolve().parent
        self._lines: dict[_Entry, set[int]] = {}
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored["version"]) > _VERSION:
                raise ValueError(f"it has version {version}, which needs a later jreshape")
            self._counts = Counter(_Entry(**entry).unformatted() for entry in stored["findings"])
        except (OSError, ValueError, LookupError, TypeError) as error:
            is_malformed = isinstance(error, LookupError | TypeError)
            cause = "it is JSON of another kind" if is_malformed else error
            raise ShapeError(
                f"cannot read the baseline {shown(str(path))}: {cause}. "
                "`python -m jreshape --write-baseline` writes one."
            ) from None

    def knows(self, finding: Finding) -> bool:
        entry = _entry_of(finding, self._folder).unformatted()
        lines = self._lines.setdefault(entry, set())
        if len(lines) < self._counts[entry]:
            lines.add(finding.line)
        return finding.line in lines


def write_baseline(path: Path, findings: Iterable[Finding]) -> None:
    entries = sorted(_entry_of(finding, path.resolve().parent) for finding in findings)
    stored = {"version": _VERSION, "findings": [entry._asdict() for entry in entries]}
    path.write_text(json.dumps(stored, indent=2) + "\n", "utf-8")


def _entry_of(finding: Finding, folder: Path) -> _Entry:
    file = os.path.realpath(finding.file)
    with suppress(ValueError):  # On Windows, no relative path leads to another drive.
        file = os.path.relpath(file, folder)
    file = within_package(finding.file) or file
    statement = statement_at(finding.file, finding.line)
    return _Entry(Path(file).as_posix(), statement.function, finding.rule, statement.code)
