"""What the user states about axes, in one form for every source."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from ..._core.arguments import Sizes
from ..._core.provenance import FactoredShape
from ..reading.graph import Graph, Value
from ..reading.sources import Site

# The axes that a slice or a pad left unchanged, by the array's shape. Such an operation leaves no
# equation, and only the shape still identifies the array after JAX has cached or transformed a
# trace.
Cuts: TypeAlias = dict[Sizes, set[int]]


class Kind(Enum):
    # A pattern must give every axis its own name, so different names may still meet.
    PATTERN = auto()
    DECLARATION = auto()  # This is `named` or `check_shapes`.
    PARAMETERS = auto()  # An annotated function declares its parameters, and then its result.
    RETURN = auto()


class Term(NamedTuple):
    """The names of one array.

    Attributes:
        array: The array during tracing. Afterwards, its jaxpr variable or an identifying number.
        shape: Its shape in the jaxpr, which includes the axes of `vmap`.
        positions: Where each axis of `factors` is in `shape`.
    """

    array: Any
    shape: Sizes
    positions: list[int]
    factors: FactoredShape

    @property
    def names(self) -> frozenset[str]:
        return _spelled(self.factors)[0]

    def value_in(self, graph: Graph) -> Value | None:
        """The array's value in `graph`, or None if no equation uses it."""
        return self.array if isinstance(self.array, Value) else graph.values.get(self.array)

    def __str__(self) -> str:
        return _spelled(self.factors)[1]


@lru_cache(maxsize=1024)
def _spelled(factors: FactoredShape) -> tuple[frozenset[str], str]:
    groups = [[name or "_" for name, _ in axis] or ["1"] for axis in factors]
    text = " ".join(x[0] if len(x) == 1 else f"({' '.join(x)})" for x in groups)
    return frozenset(name for axis in factors for name, _ in axis if name), text


@dataclass(eq=False, slots=True)
class NameStatement:
    """One place where the user names axes: a pattern, a declaration or an annotation.

    Attributes:
        position: The number of equations that were traced before it.
        wrong_ranks: The annotation and the shape of each result whose rank is not as annotated.
    """

    kind: Kind
    operands: list[Term]
    results: list[Term]
    position: int
    site: Site
    wrong_ranks: Sequence[tuple[str, Sizes]] = ()
    is_einops: bool = False

    @property
    def is_declaration(self) -> bool:
        return self.kind in (Kind.DECLARATION, Kind.PARAMETERS)

    @property
    def is_jreshapes(self) -> bool:
        """Whether the names were stated through jreshape, and not through jaxtyping or einops."""
        return self.kind in (Kind.DECLARATION, Kind.PATTERN) and not self.is_einops

    @property
    def spelling(self) -> tuple[str, ...]:
        return *map(str, self.operands), "->", *map(str, self.results)

    @property
    def line(self) -> Hashable:
        """A key that is the same each time this statement runs, as in a loop."""
        return self.site, self.kind, self.spelling


@dataclass(eq=False, slots=True)
class Call:
    """One call of one function. A name holds only within its call.

    Attributes:
        start: With `stop`, the range of equations that the call traced. Either is None if unknown.
        is_audited: Whether this is the function that `audit` was given.
    """

    start: int | None = None
    stop: int | None = None
    is_audited: bool = False
    statements: list[NameStatement] = field(default_factory=list)

    @property
    def has_declarations(self) -> bool:
        return any(statement.is_declaration for statement in self.statements)


class StatedJaxpr(NamedTuple):
    """A closed jaxpr as it was traced, and the calls that stated names in it."""

    jaxpr: Any
    calls: list[Call]
