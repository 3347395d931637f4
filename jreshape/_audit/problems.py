"""What the checker and the lints yield, before it becomes a finding."""

from typing import NamedTuple, Protocol

from .._core.arguments import Sizes
from .findings import Finding, Severity
from .reading.graph import Node, Value
from .reading.sources import Site, finding_at


class Located(Protocol):
    """A node of the graph, or a statement of names."""

    @property
    def site(self) -> Site: ...


class Problem(NamedTuple):
    """`other` is what disagrees with `at`, and `note` says how."""

    at: Located
    shapes: tuple[Sizes, ...]
    cause: str
    fix: str
    other: Located | None = None
    note: str = ""
    severity: Severity = "warning"

    def is_silenced(self, rule: str) -> bool:
        return any(x.site.silences(rule) for x in (self.at, self.other) if x)

    def finding(self, rule: str) -> Finding:
        related = (self.other.site, self.note) if self.other else None
        site = self.at.site
        return finding_at(site, self.severity, rule, self.cause, self.fix, self.shapes, related)


def as_written(operand: Value, node: Node) -> Value:
    """An operand as the user gave it to the call, before JAX broadcast it."""
    while (maker := operand.maker) and maker.name == "broadcast_in_dim" and maker.site == node.site:
        operand = maker.inputs[0]
    return operand
