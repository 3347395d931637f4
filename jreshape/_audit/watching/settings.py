"""`[tool.jreshape]` in pyproject.toml."""

import os
import tomllib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from ..._core.errors import ShapeError
from ..findings import Finding, shown
from ..rules import KNOWN_RULES, unknown

_KINDS = {
    "strict": (bool, "true or false"),
    "baseline": (str, "a path"),
    "ignore": (list, "a list of rules"),
    "per-file-ignores": (dict, "a table with a list of rules for each pattern of paths"),
}


@dataclass(frozen=True)
class Settings:
    """The keys of `per_file_ignores` are patterns of paths, relative to `root`."""

    root: Path = Path()
    strict: bool = False
    baseline: Path | None = None
    ignore: list[str] = field(default_factory=list)
    per_file_ignores: dict[str, list[str]] = field(default_factory=dict)

    def overridden(self, *, strict: bool = False, baseline: Path | None = None) -> Self:
        return replace(self, strict=strict or self.strict, baseline=baseline or self.baseline)

    def ignores(self, finding: Finding) -> bool:
        names = {finding.rule, "ALL"}
        return not names.isdisjoint(self.ignore) or any(
            not names.isdisjoint(rules) and _matches(finding.file, pattern, self.root)
            for pattern, rules in self.per_file_ignores.items()
        )


def settings_for(*folders: Path) -> Settings:
    """The settings in the nearest pyproject.toml with the table, at or above one of `folders`."""
    for folder in map(Path.resolve, folders):
        for root in (folder, *folder.parents):
            if (path := root / "pyproject.toml").is_file():
                try:
                    table = tomllib.loads(path.read_text("utf-8-sig")).get("tool", {})
                    if isinstance(table, dict) and "jreshape" in table:
                        return _settings_in(table["jreshape"], root)
                except (OSError, ValueError) as error:
                    raise ShapeError(f"{shown(str(path))}: {error}") from None
    return Settings()


def _settings_in(table: Any, root: Path) -> Settings:
    if not isinstance(table, dict):
        raise ValueError(f"tool.jreshape must be a table, got {table!r}.")
    for key, value in table.items():
        if key not in _KINDS:
            raise ValueError(f"in [tool.jreshape], {unknown('setting', key, _KINDS)}")
        if not isinstance(value, _KINDS[key][0]):
            raise ValueError(f"in [tool.jreshape], {key} must be {_KINDS[key][1]}, got {value!r}.")
    ignored = table.get("per-file-ignores", {})
    for pattern, rules in [("ignore", table.get("ignore", [])), *ignored.items()]:
        if not isinstance(rules, list):
            raise ValueError(
                f"in [tool.jreshape], {pattern!r} needs a list of rules, got {rules!r}."
            )
        for rule in rules:
            if rule not in (*KNOWN_RULES, "ALL"):
                raise ValueError(f"in [tool.jreshape], {unknown('rule', str(rule))}")
    baseline = root / table["baseline"] if "baseline" in table else None
    return Settings(root, table.get("strict", False), baseline, table.get("ignore", []), ignored)


def _matches(file: str, pattern: str, root: Path) -> bool:
    """As in Ruff: a pattern matches the file's name, or its path from `root`. `!` negates it."""
    if pattern.startswith("!"):
        return not _matches(file, pattern[1:], root)
    from wcmatch import fnmatch  # Only a project with per-file-ignores needs it.

    # In Ruff `*` also matches a slash, as in fnmatch, and `**/` may match no folder at all.
    pattern, flags = pattern.replace("**/", "{,*/}"), fnmatch.BRACE | fnmatch.DOTMATCH
    folder = "" if os.path.isabs(pattern) else fnmatch.escape(root.as_posix().rstrip("/") + "/")
    # `root` has its links resolved. A link may lead into the project, and another out of it.
    path = Path(os.path.abspath(file))
    spellings = [part.resolve() / path.relative_to(part) for part in (path, *path.parents)]
    return fnmatch.fnmatch(path.name, pattern, flags=flags) or any(
        fnmatch.fnmatch(spelling.as_posix(), folder + pattern.removeprefix("./"), flags=flags)
        for spelling in spellings
    )
