"""What the checker and the lints yield, before it becomes a finding."""

from types import CodeType
from typing import NamedTuple, Protocol

from .._core.arguments import Sizes
from .findings import Finding, Place, Severity
from .reading.sources import Site


class Located(Protocol):
    """A node of the graph, or a statement of names."""

    @property
    def site(self) -> Site: ...


class Problem(NamedTuple):
    """A finding that still refers to the graph.

    Attributes:
        at: Where the mistake most likely is.
        other: The node or statement that disagrees with `at`, if there is one.
        note: What to print beside the line of `other`.
        shown_in: The function of an installed package in which to show the finding. If it is None,
            the finding is shown at the user's line.
    """

    at: Located
    shapes: tuple[Sizes, ...]
    cause: str
    fix: str
    other: Located | None = None
    note: str = ""
    severity: Severity = "warning"
    shown_in: CodeType | None = None

    @property
    def site(self) -> Site:
        return self._shown(self.at)

    def is_silenced(self, rule: str) -> bool:
        places = [x for x in (self.at, self.other) if x]
        return any(x.site.silences(rule) or self._shown(x).silences(rule) for x in places)

    def finding(self, rule: str) -> Finding:
        site, related = self.site, None
        if (
            self.other
            and (other := self._shown(self.other))
            and (other.file, other.line) != (site.file, site.line)
        ):
            related = Place(other.file, other.line, self.note)
        message = f"{self.cause} {self.fix}"
        return Finding(
            self.severity,
            rule,
            site.file,
            site.line,
            message,
            self.shapes,
            self.fix,
            related,
            site.calls,
        )

    def _shown(self, place: Located) -> Site:
        return place.site.inside(self.shown_in) if self.shown_in else place.site
