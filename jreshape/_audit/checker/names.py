"""The checker: it checks that the axis names in each call of each function agree."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..._core.provenance import Factor
from ..axes.inference import Alignment, ArrayAxis, infer
from ..problems import Problem
from ..reading.graph import Graph, Input, Node
from ..reading.sources import USER, author_of, caller
from .contradictions import Checker, Program, merges_out_of_order
from .propagation import Uncertainty
from .recording import Recording, forget_traces
from .statements import Call, Kind, NameStatement, Term
from .whole_slices import cuts_of


def name_mismatches(graph: Graph | None, recorded: Recording | None) -> list[Problem]:
    """The contradictions in `graph`, and in each inner jaxpr as it was first traced."""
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
    meetings = _meetings_in(graph) if any(x.has_declarations for x in calls) else {}
    uncertainty = Uncertainty(cuts_of(graph.values), set(_grouped_with_ones(graph, calls)))
    program = Program(graph, meetings, uncertainty)
    return [problem for call in calls for problem in _check_call(program, call)]


def _meetings_in(graph: Graph) -> dict[Node, list[Alignment]]:
    """The axes that meet in each node. The leading axes of a scan's inputs meet too."""
    meetings: dict[Node, list[Alignment]] = {}
    for alignment in infer(graph):
        meetings.setdefault(alignment.node, []).append(alignment)
    for node in graph.forward:
        if node.name == "loop_item" and node.params.length != 1:
            array_axes = ArrayAxis(node.params.scanned[0], 0), ArrayAxis(node.inputs[0], 0)
            meetings[node] = [Alignment(node, *array_axes)]
    return meetings


def _grouped_with_ones(graph: Graph, calls: list[Call]) -> Iterator[ArrayAxis]:
    """The axes of patterns' results that were merged with, or split from, an axis of size 1."""
    for statement in (x for call in calls for x in call.statements if x.results):
        axes = (axis for term in statement.operands + statement.results for axis in term.factors)
        names = {x.name for axis in axes if axis[1:] and 1 in dict(axis).values() for x in axis}
        for term in statement.results if names else ():
            for position, axis in zip(term.positions, term.factors, strict=True):
                if (value := term.value_in(graph)) and any(x.name in names for x in axis):
                    yield ArrayAxis(value, position)


def _check_call(program: Program, call: Call) -> Iterator[Problem]:
    """A contradiction is an error only if the names stated through jreshape show it on their own.

    In jaxtyping two names may be equal, and in einops a letter means something in one call only.
    """
    problems = certain = [*Checker(program, call).problems()]
    own = [x for x in call.statements if x.is_jreshapes]
    if problems and len(own) < len(call.statements):
        only_own = replace(call, statements=own)
        certain = [*Checker(program, only_own).problems()] if own else []
    errors = {x.at: x._replace(severity="error") for x in reversed(certain)}
    for problem in problems:
        yield _in_its_package(errors.get(problem.at, problem))
    yield from map(_in_its_package, merges_out_of_order(call.statements))


def _in_its_package(problem: Problem) -> Problem:
    """If an installed package stated the names, show the problem there, as a warning."""
    if not problem.other or (frame := problem.other.site.package_frame) is None:
        return problem
    code, site = frame[0], problem.at.site
    return problem._replace(
        cause=f"in {code.co_qualname} of {author_of(code.co_filename)}, {problem.cause}",
        severity="warning" if author_of(site.file) == USER else problem.severity,
        shown_in=code,
    )
