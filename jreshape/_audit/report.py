"""The names in a report that jreshape 0.2.0 pickled. Nothing else imports this module."""

from typing import Any

from .findings import Finding, Place
from .reporting import report
from .reporting.report import Collective, Program, ShapeStep, _refuse_mixing

__all__ = ["Collective", "Finding", "Place", "Program", "Report", "ShapeStep", "_refuse_mixing"]


class Report:
    """It turns into today's report as it is loaded."""

    @staticmethod
    def edges_in(state: dict[str, Any]) -> list[tuple[int, int]]:
        return state["_program"].edges()

    def __setstate__(self, state: dict[str, Any]) -> None:
        kept = {name: state[name] for name in ("steps", "findings", "collectives")}
        migrated = kept | {"format": 3, "opaque": [], "edges": self.edges_in(state)}
        object.__setattr__(self, "__class__", report.Report)
        self.__setstate__(migrated)
