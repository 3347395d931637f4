"""`[tool.jreshape]` in pyproject.toml."""

import os
import re
import tomllib
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

from ..._core.errors import ShapeError
from ..findings import Finding
from ..rules import KNOWN_RULES, unknown

_KINDS = {
    "strict": (bool, "true or false"),
    "baseline": (str, "a path"),
    "ignore": (list, "a list of rules"),
    "per-file-ignores": (dict, "a table with a list of rules for each pattern of paths"),
}


@dataclass(frozen=True)
class Settings:
    """`ignored` has rules under a pattern of paths, which starts from `root`."""

    root: Path = Path()
    strict: bool = False
    baseline: Path | None = None
    ignored: list[tuple[str, list[str]]] = field(default_factory=list)

    def overridden(self, *, strict: bool = False, baseline: Path | None = None) -> Self:
        return replace(self, strict=strict or self.strict, baseline=baseline or self.baseline)

    def ignores(self, finding: Finding) -> bool:
        path = Path(os.path.relpath(finding.file, self.root)).as_posix()
        return any(
            {finding.rule, "ALL"} & set(rules) and _matches(path, pattern)
            for pattern, rules in self.ignored
        )


def settings_for(*folders: Path) -> Settings:
    """Those of the nearest pyproject.toml that has the table, at or above one of `folders`."""
    for folder in map(Path.resolve, folders):
        for root in (folder, *folder.parents):
            if (path := root / "pyproject.toml").is_file():
                try:
                    table = tomllib.loads(path.read_text("utf-8-sig")).get("tool", {})
                    if isinstance(table, dict) and "jreshape" in table:
                        return _settings_in(table["jreshape"], root)
                except (OSError, ValueError) as error:
                    raise ShapeError(f"{os.path.relpath(path)}: {error}") from None
    return Settings()


def _settings_in(table: Any, root: Path) -> Settings:
    if not isinstance(table, dict):
        raise ValueError(f"tool.jreshape must be a table, got {table!r}.")
    for key, value in table.items():
        if key not in _KINDS:
            raise ValueError(f"in [tool.jreshape], {unknown('setting', key, _KINDS)}")
        if not isinstance(value, _KINDS[key][0]):
            raise ValueError(f"in [tool.jreshape], {key} must be {_KINDS[key][1]}, got {value!r}.")
    ignored = [("*", table.get("ignore", [])), *table.get("per-file-ignores", {}).items()]
    for pattern, rules in ignored:
        if not isinstance(rules, list):
            raise ValueError(
                f"in [tool.jreshape], {pattern!r} needs a list of rules, got {rules!r}."
            )
        for rule in rules:
            if rule not in (*KNOWN_RULES, "ALL"):
                raise ValueError(f"in [tool.jreshape], {unknown('rule', str(rule))}")
    baseline = root / table["baseline"] if "baseline" in table else None
    return Settings(root, table.get("strict", False), baseline, ignored)


def _matches(path: str, pattern: str) -> bool:
    """As in Ruff: the path or the file's name, with `**/`, `{a,b}` and a leading `!`."""
    if pattern.startswith("!"):
        return not _matches(path, pattern[1:])
    if choice := re.search(r"\{([^{}]*)\}|\*\*/", pattern):
        options = ["", "*/"] if choice[1] is None else choice[1].split(",")
        before, after = pattern[: choice.start()], pattern[choice.end() :]
        return any(_matches(path, before + option + after) for option in options)
    return any(fnmatchcase(x, pattern.removeprefix("./")) for x in (path, path.rpartition("/")[2]))
