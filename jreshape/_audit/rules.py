"""The names of the rules, and a warning for an ignore comment that misspells one."""

from collections.abc import Iterable
from difflib import get_close_matches

from .findings import Finding
from .lints import LINTS
from .reading.comments import EVERY_RULE, statements_with_ignores
from .reading.graph import Graph
from .reading.sources import USER, author_of

NAME_MISMATCH = "name-mismatch"
RULES = (NAME_MISMATCH, *LINTS)
_UNKNOWN_RULE = "unknown-rule"
# Comments, settings and baselines that were written for an earlier release may still name these.
_RETIRED = ("guessed-batch", "reshape-across-examples", "flat-index")
KNOWN_RULES = (*RULES, _UNKNOWN_RULE, *_RETIRED)


def unknown(kind: str, name: str, known: Iterable[str] = RULES) -> str:
    """A message that says that `name` is unknown, and suggests the nearest known name."""
    (nearest,) = get_close_matches(name, list(known), 1, cutoff=0)
    return f"there is no {kind} named {name!r}. Did you mean {nearest!r}?"


def unknown_rules(graph: Graph, *, in_whole_files: bool = False) -> list[Finding]:
    """A warning for each ignore comment that names an unknown rule.

    Only the statements that were traced are read, unless `in_whole_files` is set.
    """
    findings: dict[tuple[str, int], Finding] = {}
    for file in dict.fromkeys(node.site.file for node in graph.nodes):
        statements = statements_with_ignores(file) if author_of(file) == USER else {}
        if statements and not in_whole_files:
            lines = {node.site.line for node in graph.nodes if node.site.file == file}
            statements = {line: x for line, x in statements.items() if line in lines}
        for line, name in (x for statement in statements.values() for x in statement.ignored):
            if name not in (*KNOWN_RULES, EVERY_RULE):
                message = unknown("rule", name)
                fix = message[message.rindex("Did you") :]
                findings[file, line] = Finding(
                    "warning", _UNKNOWN_RULE, file, line, message, (), fix
                )
    return list(findings.values())
