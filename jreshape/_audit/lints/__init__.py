"""The registry of lints. Each is a file that reads the checker's facts and yields its problems."""

from ..._ops.multi_array.apply import apply
from ..checker.facts import Facts
from ..checker.facts.flow import original
from ..checker.names import name_mismatches
from ..checker.problems import Problem
from ..checker.recording import Recording
from ..reading.graph import Graph, Node
from ..reporting.report import Finding
from . import (
    axis_collision,
    einsum_letter,
    flat_index,
    mask_axis,
    merge_order,
    missing_axis,
    missing_keepdims,
    outer_broadcast,
    outer_gather,
    reshape_across_examples,
    reshape_for_transpose,
    softmax_axis,
    split_order,
    tile_for_repeat,
)

LINTS = (
    outer_broadcast.LINT,
    outer_gather.LINT,
    missing_keepdims.LINT,
    einsum_letter.LINT,
    mask_axis.LINT,
    softmax_axis.LINT,
    split_order.LINT,
    merge_order.LINT,
    tile_for_repeat.LINT,
    reshape_for_transpose.LINT,
    reshape_across_examples.LINT,
    missing_axis.LINT,
    flat_index.LINT,
    axis_collision.LINT,  # It is the most general, and adds nothing to another on its line.
)
NAME_MISMATCH = "name-mismatch"
RULES = (NAME_MISMATCH, *(lint.name for lint in LINTS))
RETIRED = ("guessed-batch",)  # Old comments and settings may still name these.


def findings_in(graph: Graph | None, recorded: Recording | None = None) -> list[Finding]:
    """Errors come first, and then the order is the program's. A rule speaks once about a line."""
    problems = [(NAME_MISMATCH, x) for x in name_mismatches(graph, recorded)]
    if graph is not None:
        facts = Facts(graph, recorded.statements() if recorded else ())
        problems += [
            (lint.name, x) for lint in LINTS for x in lint.check(facts) if not _is_stated(x)
        ]
    found: dict[tuple[str, int], list[str]] = {}
    distinct = []
    for rule, problem in sorted(problems, key=lambda entry: entry[1].severity != "error"):
        rules = found.setdefault((problem.at.site.file, problem.at.site.line), [])
        is_explained = NAME_MISMATCH in rules or (rules and rule == axis_collision.LINT.name)
        if rule not in rules and not is_explained:
            rules.append(rule)
            distinct.append((rule, problem))
    distinct.sort(
        key=lambda entry: (entry[1].severity != "error", getattr(entry[1].at, "index", 0))
    )
    return [problem.finding(rule) for rule, problem in distinct if not problem.is_silenced(rule)]


def _is_stated(problem: Problem) -> bool:
    """Whether it is about how the operands of `apply` line up, which its pattern says."""

    def is_inside(node: Node | None) -> bool:
        return node is not None and any(code is apply.__code__ for code, _ in node.site.stack)

    nodes = (x for x in (problem.at, problem.other) if isinstance(x, Node) and is_inside(x))
    return any(not is_inside(original(x).maker) for node in nodes for x in node.inputs if x.shape)
