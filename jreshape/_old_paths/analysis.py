"""`jreshape.analysis` of 0.1.0: the audit and its reports."""

from typing import Any

import jreshape
from jreshape._audit.report import Report as Format2Report
from jreshape._audit.reporting.report import direct_edges
from jreshape._old_paths import add_module, members_of


class _Report(Format2Report):
    @staticmethod
    def edges_in(state: dict[str, Any]) -> list[tuple[int, int]]:
        """Format 1's last field maps each step to a bitmask of the steps that it depends on."""
        *_, ancestors = state.values()
        return direct_edges([bits for _, bits in ancestors.values()])


add_module(f"{__name__}.audit", members_of(jreshape, "audit"))
add_module(
    f"{__name__}.report", members_of(jreshape, "Collective Finding ShapeStep") | {"Report": _Report}
)
