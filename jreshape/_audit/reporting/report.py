"""What an audit returns, and how it is shown."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from html import escape
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

from ..._core.arguments import Sizes
from ..._core.errors import ShapeError, counted
from ..._core.stored import to_plain
from ..._core.symbolic import is_symbolic
from ..._pictures.dot import digraph
from ..findings import Finding, Place, in_full, shown, totals

_FORMAT = 3  # of a pickled report
_HEADERS = ("where", "operation", "shapes", "size", "moves data", "times")
_UNITS = ("kB", "MB", "GB", "TB", "PB")
_FILLS = {"error": "#f4b6b6", "warning": "#fbe3a1", "moves": "#cfe2f3", "": "white"}


@dataclass(frozen=True)
class ShapeStep:
    """One shape change in the program.

    Attributes:
        nbytes: The size of the result, or None if it is symbolic.
        axes: The two shapes with their axis names, or "" if there are no names.
    """

    operation: str
    input_shape: Sizes
    output_shape: Sizes
    nbytes: int | None
    moves_data: bool
    file: str
    line: int
    axes: str = ""


@dataclass(frozen=True)
class Collective:
    """Communication in the compiled program, such as an "all-gather", and what caused it.

    `nbytes` is the size of its result on one device, or None in a report that an earlier release
    stored.
    """

    kind: str
    cause: str
    file: str
    line: int
    nbytes: int | None = None

    def __str__(self) -> str:
        size = "" if self.nbytes is None else f" ({_size(self.nbytes)})"
        return f"{shown(self.file)}:{self.line}: {self.kind} for {self.cause}{size}"


class Program(NamedTuple):
    """The parts of a report that are computed on demand from the traced program."""

    edges: Callable[[], list[tuple[int, int]]]
    mixing: Callable[[str], list[Place]]


def direct_edges(ancestors: list[int]) -> list[tuple[int, int]]:
    """The direct edges between steps, given each step's ancestors as a bit set."""
    edges = []
    for head, bits in enumerate(ancestors):
        while bits:  # The latest ancestor is a direct one, so its own ancestors need no edge.
            tail = bits.bit_length() - 1
            edges.append((tail, head))
            bits &= ~(1 << tail | ancestors[tail])
    return edges


def _refuse_mixing(name: str) -> list[Place]:
    raise ShapeError(
        "mixing needs the traced program, which a pickled report does not hold. Call "
        f"report.mixing({name!r}) before pickling, and keep its result."
    )


@dataclass(frozen=True, repr=False)
class Report:
    """What `audit` returns.

    Attributes:
        steps: The shape changes, in program order.
        findings: What looks like a bug, errors first.
        collectives: None unless the audit was asked for them.
        opaque: The operations that the audit could not look into, such as callbacks and kernels.
    """

    steps: list[ShapeStep]
    findings: list[Finding]
    collectives: list[Collective] | None
    _program: Program = field(compare=False)
    opaque: list[Place] = field(default_factory=list)

    def mixing(self, name: str) -> list[Place]:
        """The places where an entry affects another index along `name`, in program order.

        An empty list proves that, at these shapes, no example affects another. Transposing,
        folding and unfolding do not count. A sum over the axis does, and so does any primitive
        that the audit has no rule for.

        Args:
            name: A name that `named` gave to an axis of an argument.

        Raises:
            ShapeError: If no argument has such an axis, if its size is 1 or any is symbolic, if a
                result is an object whose arrays cannot be found, or if the report was loaded from
                a pickle.

        >>> x = jrs.named(jnp.zeros((4, 3)), "b d")
        >>> report = jrs.audit(lambda x: x - x.mean(0), x)
        >>> [place.operation for place in report.mixing("b")], report.mixing("d")
        (['reduce_sum'], [])
        """
        return self._program.mixing(name)

    def raise_on_error(self, *, strict: bool = False) -> None:
        """Raise a ShapeError that lists every error, and with `strict` every warning, if any."""
        if failures := [x for x in self.findings if strict or x.severity == "error"]:
            counts = (counted(n, kind) for kind, n in Counter(x.severity for x in failures).items())
            heading = f"the audit found {' and '.join(counts)}:"
            raise ShapeError("\n".join([heading, *map(str, failures)]))

    def to_dot(self) -> str:
        """Graphviz source: each distinct step, and the data flow between steps."""
        flagged = {(x.file, x.line): x.severity for x in self.findings[::-1]}
        nodes: dict[str, tuple[str, dict[str, str]]] = {}
        for step, (where, operation, shapes, size, _, times) in self._rows().items():
            fill = _FILLS[flagged.get((step.file, step.line), "moves" * step.moves_data)]
            notes = [size, "moves data" * step.moves_data, f"{times} times" * (times != "1")]
            lines = [f"{operation} at {where}", shapes.replace(" -> ", "\n-> ")]
            label = "\n".join([*lines, ", ".join(filter(None, notes))])
            nodes[f"step{len(nodes)}"] = label, {"fillcolor": fill}
        edges = [(f"step{tail}", f"step{head}", "") for tail, head in self._program.edges()]
        return digraph(self._summary(), nodes, edges)

    def __getstate__(self) -> dict[str, Any]:
        """A trace cannot be pickled, so the edges between the steps stand in for it."""
        shapes = [shape for x in self.findings for shape in x.shapes]
        shapes += [shape for x in self.steps for shape in (x.input_shape, x.output_shape)]
        # Symbolic sizes come first in the pickle, so that their scope is restored before any shape.
        symbols = to_plain(tuple(filter(is_symbolic, chain(*shapes))))
        state = {name: value for name, value in vars(self).items() if name != "_program"}
        return {"symbols": symbols, **state, "format": _FORMAT, "edges": self._program.edges()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (number := state.pop("format")) > _FORMAT:
            raise ShapeError(f"this report has format {number}: upgrade jreshape to load it.")
        state.pop("symbols", None)
        program = Program(state.pop("edges").copy, _refuse_mixing)
        vars(self).update(state, _program=program)

    def __copy__(self) -> "Report":
        return replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Report":
        lists: dict[str, Any] = {name: x[:] for name, x in vars(self).items() if type(x) is list}
        return replace(self, **lists)

    def __repr__(self) -> str:
        table = [tabulate(self._rows().values(), _HEADERS)] if self.steps else []
        return "\n\n".join([*(text for text, _ in self._remarks()), *table, self._summary()])

    def _repr_html_(self) -> str:
        table = tabulate(self._rows().values(), _HEADERS, tablefmt="html")
        remarks = "".join(
            f'<pre style="color: black; background: {fill}; padding: 0.5em; '
            f'white-space: pre-wrap">{escape(text)}</pre>'
            for text, fill in self._remarks()
        )
        style = "<style>.jreshape :is(td, th) {text-align: left; padding: 0.2em 0.7em}</style>"
        table = table if self.steps else ""
        return f'{style}<div class="jreshape">{remarks}{table}<p>{self._summary()}</p></div>'

    def _remarks(self) -> list[tuple[str, str]]:
        """The text and the colour of each finding, collective and opaque operation."""
        findings = [(in_full(finding), _FILLS[finding.severity]) for finding in self.findings]
        collectives = [(str(found), _FILLS["moves"]) for found in self.collectives or ()]
        opaque = (replace(x, operation=f"not looked into: {x.operation}") for x in self.opaque)
        return findings + collectives + [(str(place), _FILLS[""]) for place in opaque]

    def _rows(self) -> dict[ShapeStep, tuple[str, ...]]:
        """The rows of the table. A step that recurs, as in each layer of a stack, gets one row."""
        return {
            step: (
                f"{Path(shown(step.file)).name}:{step.line}",
                step.operation,
                step.axes or f"{step.input_shape} -> {step.output_shape}",
                _size(step.nbytes),
                "yes" if step.moves_data else "no",
                str(times),
            )
            for step, times in Counter(self.steps).items()
        }

    def _summary(self) -> str:
        parts = [counted(len(self.steps), "step"), totals(self.findings)]
        if self.collectives is not None:
            parts.append(counted(len(self.collectives), "collective"))
        if self.opaque:
            parts.append(f"{counted(len(self.opaque), 'operation')} not looked into")
        return ", ".join(parts)


# Pickles name these as attributes of the package, and so do not depend on its layout.
RECORDS = {kind.__name__: kind for kind in (Report, Finding, ShapeStep, Collective, Place)}
for _record in RECORDS.values():
    _record.__module__ = "jreshape"


def _size(nbytes: int | None) -> str:
    if nbytes is None:
        return "symbolic"
    power = min((len(str(nbytes)) - 1) // 3, len(_UNITS))
    return f"{nbytes / 1000**power:.1f} {_UNITS[power - 1]}" if power else f"{nbytes} Bytes"
