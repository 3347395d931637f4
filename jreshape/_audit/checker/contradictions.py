"""The contradictions among the names that one call of one function states.

All names are put on their axes first, so the order of the statements does not matter.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, combinations, product
from math import prod
from typing import NamedTuple

from ..._core.descriptions import shape_text
from ..._core.provenance import Factor
from ..axes.inference import Alignment, ArrayAxis
from ..problems import Problem
from ..reading.dataflow import as_written
from ..reading.graph import Graph, Node, Value
from ..reading.signatures import WRITES
from .labels import Label, contradiction, contradiction_in_parts, in_order, reordered
from .propagation import Labelling, Uncertainty
from .statements import Call, Kind, NameStatement, Term

_MOST_ITERATIONS = 4


class _Stated(NamedTuple):
    """One array in a statement, with the labels that the statement gives each of its axes."""

    term: Term
    value: Value
    axes: list[tuple[ArrayAxis, list[Label]]]

    def labels(self) -> Iterator[tuple[ArrayAxis, Label]]:
        return ((array_axis, label) for array_axis, labels in self.axes for label in labels)


class Program(NamedTuple):
    """What all calls in one graph share. `meetings` has the axes that meet in each node."""

    graph: Graph
    meetings: dict[Node, list[Alignment]]
    uncertainty: Uncertainty


class Checker:
    """Finds the contradictions in one call of one function."""

    def __init__(self, program: Program, call: Call) -> None:
        graph, self._meetings, uncertainty = program
        self._graph, self._statements = graph, call.statements
        start = call.statements[0].position if call.start is None else call.start
        stop = call.statements[-1].position if call.stop is None else call.stop
        self._nodes = graph.nodes[graph.starts[start] : graph.starts[stop]]
        self._orders = dict(_numbered(call.statements))
        self._declarations = {n for x, n in self._orders.items() if x.is_declaration}
        self._operands = {x: self._stated(x.operands, n, 0) for x, n in self._orders.items()}
        self._results = {
            x: self._stated(x.results, n, len(x.operands)) for x, n in self._orders.items()
        }
        results = chain(*self._results.values())
        renamed = {array_axis for stated in results for array_axis, _ in stated.labels()}
        self._labelling = Labelling(uncertainty, renamed, self._declarations)

    def problems(self) -> Iterator[Problem]:
        for statement in (x for x in self._orders if x.kind is not Kind.RETURN):
            for stated in self._operands[statement] + self._results[statement]:
                self._labelling.put(stated.axes)
        self._labelling.flow_through(self._nodes)
        for node in self._nodes if self._declarations else ():
            for alignment in self._meetings.get(node, ()):
                yield from self._check_meeting(alignment)
        seen = set()
        for statement in self._orders:
            # The same pattern may be applied again, as in a loop of transposes.
            key = statement.spelling if statement.kind is Kind.PATTERN else statement.line
            for stated in self._operands[statement] if key not in seen else ():
                yield from self._check_order(statement, stated)
            seen.add(key)
            yield from self._check_ranks(statement)

    def _stated(self, terms: Iterable[Term], order: int, first_number: int) -> list[_Stated]:
        """The labels for each of `terms`. An array that no equation uses is left out."""
        found = []
        for number, term in enumerate(terms, first_number):
            if (value := term.value_in(self._graph)) is None:
                continue
            axes = []
            for position, factors in zip(term.positions, term.factors, strict=True):
                strides = (prod(x.size for x in factors[i + 1 :]) for i in range(len(factors)))
                labels = [
                    Label(name, order, number, term.names, str(term), size, stride)
                    for (name, size), stride in zip(factors, strides, strict=True)
                    if name
                ]
                axes.append((ArrayAxis(value, position), labels))
            found.append(_Stated(term, value, axes))
        return found

    def _declared(self, array_axis: ArrayAxis, order: int) -> list[Label]:
        return in_order(x for x in self._labelling.on(array_axis) if x.order == order)

    def _check_meeting(self, alignment: Alignment) -> Iterator[Problem]:
        """Report two axes that meet, though one declaration names them differently."""
        node, *array_axes = alignment
        if all(
            array_axis.value in node.inputs for array_axis in array_axes
        ):  # Report them in the order written.
            array_axes.sort(key=lambda array_axis: node.inputs.index(array_axis.value))
        orders = ({x.order for x in self._labelling.on(array_axis)} for array_axis in array_axes)
        for order in sorted(self._declarations.intersection(*orders)):
            found = contradiction_in_parts(
                *(self._declared(array_axis, order) for array_axis in array_axes)
            )
            if found is None or self._are_declared_alike(array_axes, found, order):
                continue
            # An update may span a whole axis by chance, as when a prompt is as long as the cache.
            is_update = node.name in WRITES and array_axes[0].value is node.inputs[0]
            if is_update and not self._axes_named(array_axes[1].value, found[0].name, order):
                continue
            if any(
                self._is_second_name(array_axis.value, own, other)
                for array_axis, (own, other) in zip(array_axes, (found, found[::-1]), strict=True)
            ):
                continue
            a, b = (as_written(array_axis.value, node) for array_axis in array_axes)
            one, other = (f"{label.name}={label.size}" for label in found)
            yield Problem(
                node,
                (a.shape, b.shape),
                f"axis {one} of {self._text(a, order)} meets axis {other} of "
                f"{self._text(b, order)}.",
                "Line the arrays up with None or a transpose. If the two are one axis, give them "
                "one name.",
                self._statements[order],
                f"`{found[0].name}` and `{found[1].name}` are named here",
            )

    def _are_declared_alike(
        self, array_axes: Sequence[ArrayAxis], found: Sequence[Label], order: int
    ) -> bool:
        """Whether another use of the same declaration, as in a loop, gives both axes one name."""
        spelling = self._statements[order].spelling
        first, second = (
            {
                x.name
                for x in self._labelling.on(array_axis)
                if x.is_in_place_of(label) and self._statements[x.order].spelling == spelling
            }
            for array_axis, label in zip(array_axes, found, strict=True)
        )
        return not first.isdisjoint(second)

    def _axes_named(self, value: Value, name: str, order: int) -> int:
        """How many axes of `value` have `name` in the declaration numbered `order`."""
        array_axes = (ArrayAxis(value, position) for position in range(len(value.shape)))
        return sum(
            any(x.name == name for x in self._declared(array_axis, order))
            for array_axis in array_axes
        )

    def _is_second_name(self, value: Value, own: Label, other: Label) -> bool:
        """Whether `other` may be a second name for an axis that `value` has twice.

        In self-attention the scores are "t t", and a mask may be declared as "t s".
        """
        is_square = self._axes_named(value, own.name, own.order) > 1
        has_other = other.name in own.array_names or self._axes_named(value, other.name, own.order)
        return is_square and not has_other

    def _check_order(self, statement: NameStatement, stated: _Stated) -> Iterator[Problem]:
        """Report an array that a statement reads with its earlier names in another order."""
        order = self._orders[statement]
        found = [
            in_order(x for x in self._labelling.on(array_axis) if x.order < order)
            for array_axis, _ in stated.axes
        ]
        wrong = reordered(stated.term, found)
        if not wrong and statement.kind is not Kind.PATTERN:
            wrong = self._names_a_lost_axis(statement, stated, found)
            wrong = wrong or self._misnamed_result(statement, stated)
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
            )

    def _check_ranks(self, statement: NameStatement) -> Iterator[Problem]:
        """Report a result whose rank differs from that of its annotation."""
        for axes, shape in statement.wrong_ranks:
            yield Problem(
                statement,
                (shape,),
                f'the result has shape {shape}, but is promised as "{axes}".',
                "Look for an unintended broadcast or reduction, or correct the annotation.",
                next(x for x in self._statements if x.kind is Kind.PARAMETERS),
                f'"{axes}" is promised here',
            )

    def _names_a_lost_axis(
        self, statement: NameStatement, stated: _Stated, found: list[list[Label]]
    ) -> tuple[str, Label] | None:
        """Find a name that a declaration uses, though the array no longer has that axis.

        For example, `x` was "b t d", and `x.mean(-1)` is declared as "b d". A repeat of the same
        declaration is exempt, since one layer's outputs are the next layer's inputs.
        """
        present = {label.name for labels in found for label in labels}
        for (_, new_labels), old_labels in zip(stated.axes, found, strict=True):
            for new, old in product(new_labels, old_labels):
                is_declared = old.order in self._declarations and old.is_in_place_of(new)
                is_lost = is_declared and new.size != 1 and new.name in old.array_names - present
                if is_lost and self._statements[old.order].spelling != statement.spelling:
                    return new.name, old
        return None

    def _misnamed_result(
        self, statement: NameStatement, stated: _Stated
    ) -> tuple[str, Label] | None:
        """Find an axis of a parameter that a result declares under another parameter axis's name.

        In `check_shapes`, an array counts as a result of the arrays that it was computed from.
        """
        if statement.kind is Kind.PARAMETERS:
            return None
        is_return = statement.kind is Kind.RETURN
        kinds = [x.kind for x in self._statements]
        order = kinds.index(Kind.PARAMETERS) if is_return else self._orders[statement]
        for array_axis, new in stated.labels():
            labels = [x for x in self._declared(array_axis, order) if x.is_in_place_of(new)]
            if new.size == 1 or all(x.name == new.name for x in labels):
                continue
            sources = {
                number: term
                for number, term in enumerate(self._statements[order].operands)
                if is_return or _is_computed_from(stated.value, term.value_in(self._graph))
            }
            promised = [
                new._replace(array_names=x.names) for x in sources.values() if new.name in x.names
            ]
            if found := contradiction(promised, [x for x in labels if x.operand in sources]):
                return new.name, found[1]
        return None

    def _text(self, value: Value, order: int) -> str:
        """A shape with the names of one declaration, such as "(b*t=8, d=3)"."""

        def factors(array_axis: ArrayAxis) -> tuple[Factor, ...]:
            parts = [*{x.stride: x for x in reversed(self._declared(array_axis, order))}.values()]
            if not parts or prod(x.size for x in parts) != array_axis.size:
                return (Factor("", array_axis.size),)
            ranked = sorted(parts, key=lambda part: -sum(map(part.is_major_to, parts)))
            return tuple(Factor(x.name, x.size) for x in ranked)

        return shape_text(tuple(factors(ArrayAxis(value, i)) for i in range(len(value.shape))))


def merges_out_of_order(statements: Iterable[NameStatement]) -> Iterator[Problem]:
    """One pattern splits an axis as `(h e)`, and a later one merges those names as `(e h)`."""
    # Each pair of names that was split maps to its major part and to the pattern that split it.
    splits: dict[frozenset[Factor], tuple[Factor, NameStatement]] = {}
    for statement in (x for x in statements if x.kind is Kind.PATTERN):
        for major, minor in _pairs_in_groups(statement.operands):
            splits[frozenset((major, minor))] = major, statement
        for major, minor in _pairs_in_groups(statement.results):
            first, split = splits.get(frozenset((major, minor)), (major, statement))
            # A pattern that both splits and merges, as a channel shuffle does, intends the new
            # order.
            if split is statement:
                splits.pop(frozenset((major, minor)), None)
            elif first != major:
                yield Problem(
                    statement,
                    tuple(term.shape for term in statement.results),
                    f"`{major.name}` and `{minor.name}` are merged as ({major.name} {minor.name}), "
                    f"but were split from ({minor.name} {major.name}).",
                    "Merge them in the order in which they were split. If the new order is meant, "
                    "use new names.",
                    split,
                    "they are split here",
                )


def _pairs_in_groups(terms: Iterable[Term]) -> Iterator[tuple[Factor, Factor]]:
    for group in (axis for term in terms for axis in term.factors):
        yield from combinations([factor for factor in group if factor.name], 2)


def _numbered(statements: list[NameStatement]) -> Iterator[tuple[NameStatement, int]]:
    """Each statement, with the number that its labels get as their `order`.

    A loop over layers must not pile up labels. So a pattern that runs again keeps its first number,
    and only the first few iterations of a declaration are numbered and checked.
    """
    iterations: dict[object, list[int]] = {}
    for order, statement in enumerate(statements):
        orders = iterations.setdefault(statement.line, [])
        orders.append(order)
        if statement.kind is Kind.PATTERN:
            yield statement, orders[0]
        elif len(orders) <= _MOST_ITERATIONS:
            yield statement, order


def _is_computed_from(value: Value, source: Value | None) -> bool:
    pending, seen = [value], set()
    while pending:
        if (producer := pending.pop().producer) and producer not in seen:
            seen.add(producer)
            pending += producer.inputs
            if source in producer.inputs:
                return True
    return False
