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

# The axes that a slice or a pad left as they were, by the array's shape. It leaves no equation, and
# a shape is what is still known of the array after JAX has cached or transformed its trace.
Cuts: TypeAlias = dict[Sizes, set[int]]


class Kind(Enum):
    PATTERN = auto()  # It has to name its axes apart, so it says nothing of what may meet.
    DECLARATION = auto()  # It is `named` or `check_shapes`.
    PARAMETERS = auto()  # A signature is a declaration in two parts.
    RETURN = auto()


class Term(NamedTuple):
    """The names of one array.

    Attributes:
        array: The array while it is traced. Then its variable, or else a number that identifies it.
        shape: Its shape in the jaxpr, which has the axes of `vmap` too.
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
        """None if no equation of the graph uses the array."""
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
    """`position` is the number of equations that were traced before it.

    `misfits` has the annotation and the shape of each result that has another rank.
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
        """Whether it is neither a jaxtyping annotation nor a pattern of einops."""
        return self.kind in (Kind.DECLARATION, Kind.PATTERN) and not self.is_einops

    @property
    def spelling(self) -> tuple[str, ...]:
        return *map(str, self.operands), "->", *map(str, self.results)

    @property
    def line(self) -> Hashable:
        """It is the same for each iteration of a loop."""
        return self.site, self.kind, self.spelling


@dataclass(eq=False, slots=True)
class Call:
    """One call of one function, which is as far as a name reaches.

    Attributes:
        start: With `stop`, the equations that it traced. Where one is unknown it is None.
        is_audited: Whether it is the function that `audit` was given.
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
