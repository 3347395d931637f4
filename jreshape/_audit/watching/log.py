"""The log, in lines of JSON, through which a program's processes send their results."""

import json
from contextlib import suppress
from dataclasses import is_dataclass
from os import O_APPEND, O_WRONLY, close, write
from os import open as open_file
from typing import Any

from ..findings import Finding, Place
from .watcher import Audited, watch


def watch_into(path: str) -> None:
    """Append this process's results to a file, which is never open while the program's code runs.

    The functions of `os` are bound on import, so a program that mocks `open` does not see this.
    """

    def append(audited: Audited) -> None:
        with suppress(FileNotFoundError):  # This process has outlived the command.
            log = open_file(path, O_WRONLY | O_APPEND)
            try:
                write(log, f"{encoded(audited)}\n".encode())
            finally:
                close(log)

    watch(append)


def encoded(audited: Audited) -> str:
    return json.dumps(audited, default=_plain)


def _plain(value: Any) -> Any:
    """A record's fields, or the text of a symbolic size."""
    return vars(value) if is_dataclass(value) else str(value)


def decoded(line: str | bytes) -> Audited:
    def record(fields: dict[str, Any]) -> Finding | Place:
        return Finding(**fields) if "rule" in fields else Place(**fields)

    return Audited(*json.loads(line, object_hook=record))
