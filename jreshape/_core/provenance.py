"""What a jreshape call tells the audit: its axis names, and which equations belong to it."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

from .arguments import Sizes


class Factor(NamedTuple):
    """A part of an axis. Its name is "" where the call gave it none."""

    name: str
    size: int


FactoredShape: TypeAlias = tuple[tuple[Factor, ...], ...]  # each axis, with its major factor first
NamedArrays: TypeAlias = Sequence[tuple[object, FactoredShape]]

# One callback for each audit that is tracing now. Callers skip `state_names` while it is empty.
listeners: list[Callable[[NamedArrays, NamedArrays | None], None]] = []


def state_names(operands: NamedArrays, results: NamedArrays | None = None) -> None:
    """Tell the audit what the user called the axes of these arrays. Non-arrays are ignored.

    A verb passes `results`. A declaration such as `check_shapes` passes None, which also asserts
    that axes with different names are never combined.
    """
    for listener in listeners[-1:]:
        listener(operands, results)


@dataclass(frozen=True)
class Provenance:
    """One plan, as data for the audit.

    Attributes:
        verb: Such as "rearrange", or "flatten then reduce" for a chain.
        description: The text of the plan, for people.
        shapes: The part of that text which gives both shapes, or "" if no axis has a name.
        states_order: Whether the call says where each axis goes. A pattern and column-major
            order do, but a tuple of sizes does not.
    """

    verb: str
    description: str
    shapes: str
    input_shape: Sizes
    output_shape: Sizes
    input_factors: FactoredShape
    output_factors: FactoredShape
    moves_data: bool
    states_order: bool


class ScopeName(str):
    """The name of the scope around one run of a plan.

    A profiler shows its text. JAX keeps the object itself in each equation's name stack, so the
    audit reads `provenance` from it, and tells two runs of one plan apart by identity.
    """

    provenance: Provenance

    @classmethod
    def of(cls, provenance: Provenance) -> Self:
        name = cls(f"jreshape:{provenance.description}")
        name.provenance = provenance
        return name


# True while the audit traces.
auditing = ContextVar("auditing", default=False)
