"""How outcomes get from the processes of a program to the one that reports: as lines of JSON."""

import json
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any

from ..findings import Finding, Place
from .watcher import Audited, watch


def watch_into(path: str) -> None:
    """Append this process's outcomes to a file, which is never open while the program runs."""

    def append(audited: Audited) -> None:
        # There is no file if this process has outlived the program.
        with suppress(FileNotFoundError), open(path, "ab", buffering=0) as log:
            log.write(f"{encoded(audited)}\n".encode())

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
