"""The checker: holding the names that one call of one function states against each other.

All names are put on their axes first, so the order of the statements does not matter. They then
flow along the edges that the call made.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, product
from typing import Any

from ..._core.descriptions import shape_text
from ..._core.provenance import Factor
from ..problems import Problem, as_written
from ..reading.graph import Graph, Input, Node, Value
from ..reading.sources import caller
from .dimensions import Dim, Dimensions, Edge, Stated
from .labels import Change, Label, contradiction, reordered
from .recording import Recording, forget_traces
from .statements import Call, Kind, NameStatement, Term
from .whole_slices import cuts_of

_DECLARING = (Kind.DECLARATION, Kind.PARAMETERS)
_MOST_TURNS = 4
_NONE: frozenset[Label] = frozenset()


def name_mismatches(graph: Graph | None, recorded: Recording | None) -> list[Problem]:
    """Those in `graph`, and in each jaxpr inside it as that was before it was transformed."""
    problems: list[Problem] = []
    outermost: list[Call] = []
    for closed, calls in recorded.jaxprs if recorded else ():
        variables = [*closed.jaxpr.invars, *(x for eqn in closed.eqns[:1] for x in eqn.outvars)]
        if graph and variables and variables[-1] in graph.values:
            outermost = calls
            continue
        inputs: Sequence[Input] = [Input()] * len(closed.in_avals)
        is_audited = any(call.is_audited for call in calls)
        if graph and is_audited and _shapes(closed.in_avals) == _shapes(graph.arguments):
            inputs = graph.inputs  # The audited function is a jitted one.
        found = _check(Graph(closed, inputs, calls[0].statements[0].site), calls)
        if found or is_audited:
            forget_traces()
        problems += found
    return problems + (_check(graph, outermost) if graph else [])


def _shapes(arrays: Iterable[Any]) -> list[object]:
    return [getattr(x, "shape", ()) for x in arrays]


def _check(graph: Graph, calls: list[Call]) -> list[Problem]:
    terms = [
        Term(
            x,
            x.shape,
            [*range(len(x.shape))],
            tuple((part,) for part in map(Factor, given.names, x.shape)),
        )
        for x, given in zip(graph.arguments, graph.inputs, strict=True)
        if any(given.names)
    ]
    if terms:
        named = NameStatement(Kind.DECLARATION, terms, [], 0, caller())
        calls = [
            Call(0, len(graph.starts) - 1, True, [named]),
            *(Call(0, x.stop, True, [named, *x.statements]) if x.is_audited else x for x in calls),
        ]
    if not calls:
        return []
    dimensions = Dimensions(graph, dict.fromkeys(x for call in calls for x in call.statements))
    cut = dimensions.at(cuts_of(graph.values))
    return [problem for call in calls for problem in _Checker(dimensions, call, cut).problems()]


def _numbered(statements: list[NameStatement]) -> Iterator[tuple[NameStatement, int]]:
    """Each statement with the order of its labels, which must not pile up in a loop over layers.

    A pattern that runs again has the labels that it had. A declaration is a new one in each turn,
    and is read in the first few.
    """
    turns: dict[object, list[int]] = {}
    for order, statement in enumerate(statements):
        orders = turns.setdefault(statement.line, [])
        orders.append(order)
        if statement.kind is Kind.PATTERN:
            yield statement, orders[0]
        elif len(orders) <= _MOST_TURNS:
            yield statement, order


class _Checker:
    """The labels of one call."""

    def __init__(self, dimensions: Dimensions, call: Call, cut: set[Dim]) -> None:
        self._dimensions, self._statements, self._cut = dimensions, call.statements, cut
        self._labels: dict[Dim, frozenset[Label]] = {}
        first, last = call.statements[0].position, call.statements[-1].position
        start = dimensions.counts[first if call.start is None else call.start][0]
        stop = dimensions.counts[last if call.stop is None else call.stop][1]
        self._edges = dimensions.edges[start:stop]
        self._orders = dict(_numbered(call.statements))
        self._declarations = {n for x, n in self._orders.items() if x.kind in _DECLARING}

    def problems(self) -> Iterator[Problem]:
        for statement, order in self._orders.items():
            if statement.kind is not Kind.RETURN:
                self._put_names(statement, order)
        for edge in self._edges:
            if not self._labels.keys().isdisjoint(edge.sources):
                node = edge.node if self._declarations else None
                if node and not node.scope.is_backward and self._differ(*edge.sources):
                    yield from self._meeting(edge, node)
                self._pass_on(edge)
        applied = set()
        for statement in self._orders:
            # The same pattern may be applied again, as in a loop of transposes.
            key = statement.spelling if statement.kind is Kind.PATTERN else statement.line
            if key not in applied:
                for stated in self._dimensions.operands[statement]:
                    yield from self._reading(statement, stated)
            applied.add(key)
            yield from self._misfits(statement)

    def _put_names(self, statement: NameStatement, order: int) -> None:
        arrays = self._dimensions.operands[statement] + self._dimensions.results[statement]
        for operand, (term, _, names) in enumerate(arrays):
            beside, text = term.names, str(term)
            for name, dim in names:
                self._add(dim, [Label(name, order, operand, beside, text)] if name else [])

    def _differ(self, first: Dim, second: Dim) -> bool:
        """A quick test that passes over most of the axes that meet."""
        a, b = self._on(first), self._on(second)
        return not (a <= b or b <= a)

    def _on(self, dim: Dim) -> frozenset[Label]:
        return self._labels.get(dim, _NONE)

    def _add(self, dim: Dim, labels: Iterable[Label]) -> None:
        if dim in self._cut:
            labels = [x.after(Change.CUT) for x in labels]
        if found := self._on(dim).union(labels):
            self._labels[dim] = found

    def _pass_on(self, edge: Edge) -> None:
        labels: Iterable[Label] = _NONE.union(*map(self._on, edge.sources))
        if edge.statement in self._orders:  # A pattern's result has the pattern's names.
            labels = [x for x in labels if x.order in self._declarations]
        if edge.change is not Change.NONE:
            labels = [x.after(edge.change) for x in labels]
        self._add(edge.result, labels)

    def _declared(self, dim: Dim, order: int) -> list[Label]:
        return sorted(x for x in self._on(dim) if x.order == order)

    def _meeting(self, edge: Edge, node: Node) -> Iterator[Problem]:
        """Two axes meet that one declaration names differently."""
        orders = ({x.order for x in self._on(dim)} for dim in edge.sources)
        for order in sorted(self._declarations.intersection(*orders)):
            sides = (self._declared(dim, order) for dim in edge.sources)
            found = contradiction(*([x.after(edge.change) for x in side] for side in sides))
            if found is None or self._are_declared_alike(edge.sources, order):
                continue
            if edge.is_write and not self._axes_named(edge.values[1], found[0].name, order):
                continue
            if any(
                self._is_second_name(value, own, other)
                for value, (own, other) in zip(edge.values, (found, found[::-1]), strict=True)
            ):
                continue
            a, b = (as_written(value, node) for value in edge.values)
            one, other = (
                f"{x.name}={dim.size}" for x, dim in zip(found, edge.sources, strict=True)
            )
            yield Problem(
                node,
                (a.shape, b.shape),
                f"axis {one} of {self._text(a, order)} meets axis {other} of "
                f"{self._text(b, order)}.",
                "Line the arrays up with None or a transpose. If the two are one axis, give them "
                "one name.",
                self._statements[order],
                f"`{found[0].name}` and `{found[1].name}` are named here",
                "error",
            )

    def _are_declared_alike(self, dims: Sequence[Dim], order: int) -> bool:
        """Whether the same declaration gives them one name when it is made again, as in a loop."""
        spelling = self._statements[order].spelling
        first, second = (
            {x.name for x in self._on(dim) if self._statements[x.order].spelling == spelling}
            for dim in dims
        )
        return not first.isdisjoint(second)

    def _axes_named(self, value: Value, name: str, order: int) -> int:
        """How many axes of an array one declaration gives that name."""
        dims = self._dimensions.of(value)
        return sum(any(x.name == name for x in self._declared(dim, order)) for dim in dims)

    def _is_second_name(self, value: Value, own: Label, other: Label) -> bool:
        """In self-attention the scores are "t t", and a mask may call the second of these "s"."""
        is_square = self._axes_named(value, own.name, own.order) > 1
        has_other = other.name in own.beside or self._axes_named(value, other.name, own.order)
        return is_square and not has_other

    def _reading(self, statement: NameStatement, stated: Stated) -> Iterator[Problem]:
        """An array is read with the same names as before, in another order."""
        order = self._orders[statement]
        found = [[x for x in self._within(dim) if x.order < order] for dim in stated.axes]
        wrong = reordered(stated.term, found)
        if not wrong and statement.kind is not Kind.PATTERN:
            wrong = self._mistaken(statement, stated, found)
            wrong = wrong or self._broken_promise(statement, stated)
        if wrong:
            name, label = wrong
            verb = "promised" if statement.kind is Kind.RETURN else "read"
            yield Problem(
                statement,
                (stated.term.shape,),
                f"`{name}` is {verb} where `{label.name}` was put: the array is {verb} as "
                f'"{stated.term}", but that axis was named in "{label.text}".',
                "Write the names in the order that the array has, or transpose it first. If the "
                "axes are to be renamed, use new names.",
                self._statements[label.order],
                f"`{label.name}` is named here",
                "error",
            )

    def _misfits(self, statement: NameStatement) -> Iterator[Problem]:
        for axes, shape in statement.misfits:
            yield Problem(
                statement,
                (shape,),
                f'the result has shape {shape}, but is promised as "{axes}".',
                "Look for a broadcast or a reduction that is not meant, or correct the annotation.",
                next(x for x in self._statements if x.kind is Kind.PARAMETERS),
                f'"{axes}" is promised here',
                "error",
            )

    def _mistaken(
        self, statement: NameStatement, stated: Stated, found: list[list[Label]]
    ) -> tuple[str, Label] | None:
        """A declaration names an axis that is gone, in the place of one that was beside it.

        The same declaration may be made again, where one layer's outputs are the next one's inputs.
        """
        present = {label.name for labels in found for label in labels}
        for (name, dim), label in product(stated.names, chain(*found)):
            is_declared = label.order in self._declarations and label in self._on(dim)
            is_mistaken = is_declared and dim.size != 1 and name in label.beside - present
            if is_mistaken and self._statements[label.order].spelling != statement.spelling:
                return name, label
        return None

    def _broken_promise(self, statement: NameStatement, stated: Stated) -> tuple[str, Label] | None:
        """A result has an axis of a parameter, under the name of another.

        To `check_shapes`, an array is a result of those that it was computed from.
        """
        if statement.kind is Kind.PARAMETERS:
            return None
        is_return = statement.kind is Kind.RETURN
        kinds = [x.kind for x in self._statements]
        order = kinds.index(Kind.PARAMETERS) if is_return else self._orders[statement]
        terms = self._statements[order].operands
        for name, dim in stated.names:
            labels = self._declared(dim, order) if name and dim.size != 1 else []
            if any(x.name != name for x in labels):
                sources = {
                    number: term
                    for number, term in enumerate(terms)
                    if is_return or self._dimensions.is_computed_from(stated.term, term)
                }
                promised = [
                    Label(name, order, n, x.names, "")
                    for n, x in sources.items()
                    if name in x.names
                ]
                if found := contradiction(promised, [x for x in labels if x.operand in sources]):
                    return name, found[1]
        return None

    def _within(self, dim: Dim) -> list[Label]:
        """The labels of an axis and of its factors, major ones first."""
        labels = sorted(self._on(dim))
        for part in dim.factors:
            labels += self._within(part)
        return labels

    def _text(self, value: Value, order: int) -> str:
        def factors(dim: Dim) -> tuple[Factor, ...]:
            if labels := self._declared(dim, order):
                return (Factor(labels[0].name, dim.size),)
            parts = tuple(x for part in dim.factors for x in factors(part))
            return parts if any(name for name, _ in parts) else (Factor("", dim.size),)

        return shape_text(tuple(map(factors, self._dimensions.of(value))))
