"""Findings as text, as JSON, and as annotations for GitHub Actions."""

import json
import os
from collections.abc import Callable
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from ..findings import Finding, in_full, shown


def _as_text(findings: list[Finding]) -> str:
    return "\n".join(f"{in_full(finding)}\n" for finding in findings)


def _as_json(findings: list[Finding]) -> str:
    def plain(value: Any) -> Any:  # Anything but a dataclass is a symbolic size.
        return (
            vars(value) | {"file": shown(vars(value)["file"])}
            if is_dataclass(value)
            else str(value)
        )

    return json.dumps(findings, default=plain, indent=2) + "\n"


def _as_annotations(findings: list[Finding]) -> str:
    lines, root = [], Path(os.environ.get("GITHUB_WORKSPACE") or Path.cwd())
    for finding in findings:
        path = shown(finding.file, root if Path(finding.file).is_relative_to(root) else None)
        file = _escaped(path, ":,")
        place = f"file={file},line={finding.line},title=jreshape ({finding.rule})"
        lines.append(f"::{finding.severity} {place}::{_escaped(in_full(finding))}\n")
    return "".join(lines)


def _escaped(text: str, also: str = "") -> str:
    return "".join(f"%{ord(x):02X}" if x in f"%\r\n{also}" else x for x in text)


FORMATS: dict[str, Callable[[list[Finding]], str]] = {
    "text": _as_text,
    "json": _as_json,
    "github": _as_annotations,
}
