"""The audit's driver: trace a function or a model, run the passes in order, and report."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._internals.jaxprs import collector_paused
from .._ops.multi_array.apply import apply
from .axes.inference import infer
from .checker.names import name_mismatches
from .checker.recording import Recording, cache_key, recording
from .findings import Finding
from .lints import LINTS
from .lints.facts import Facts
from .problems import Problem
from .proof.mixing import nodes_that_mix
from .reading.dataflow import original
from .reading.graph import Graph, Node
from .reading.sources import caller
from .reading.tracing import trace
from .reporting.collectives import collectives_of
from .reporting.report import Program, Report
from .reporting.steps import dependencies, opaque_in, places_of, steps_in
from .rules import NAME_MISMATCH, unknown_rules


def audit(
    fn: Callable[..., Any], /, *args: Any, collectives: bool = False, **kwargs: Any
) -> Report:
    """Find the shape bugs that JAX accepts in `fn(*args, **kwargs)`, and list its shape changes.

    Args:
        fn: Any JAX function, NNX module or Linen module. It is traced and never run. Each Flax
            model is left as it was, also if `fn` raises. Other side effects remain, as under
            `jit`.
        *args: Its arguments. Arrays and `jax.ShapeDtypeStruct`s in them are traced, and may be
            wrapped by `named`. All else is passed as it is.
        collectives: Whether to compile `fn` as well, to list all its communication between
            devices.
        **kwargs: Its keyword arguments, treated like `args`.

    Raises:
        TypeError: If `fn` cannot be called.
        ShapeError: If `named` gave one name to axes of different sizes.
        Exception: Whatever `fn` raises when it is traced.

    >>> report = jrs.audit(lambda a, b: a - b, jnp.zeros((8, 1)), jnp.zeros(8))
    >>> [(finding.severity, finding.rule) for finding in report.findings]
    [('error', 'outer-broadcast')]
    """
    if not callable(fn):
        raise TypeError(
            f"audit takes a function and then its arguments, got a {type(fn).__name__}."
        )
    # A jaxpr and its graph are many small objects that all stay alive. Searching them again and
    # again for garbage would take longer than the analysis does.
    with collector_paused():
        with recording(fn) as recorded:
            traced, site = trace(fn, args, kwargs, cache_key()), caller()
        graph = Graph(traced.jaxpr, traced.inputs, site)
        findings = findings_in(graph, recorded) + unknown_rules(graph)
        steps = steps_in(graph)
    return Report(
        [step for _, step in steps],
        findings,
        collectives_of(traced.jaxpr, traced.arrays, site) if collectives else None,
        Program(
            partial(dependencies, graph, steps), lambda name: places_of(nodes_that_mix(graph, name))
        ),
        opaque=opaque_in(graph),
    )


def findings_in(graph: Graph | None, recorded: Recording | None = None) -> list[Finding]:
    """Check the names, and then run the lints. Errors come first, and then program order."""
    problems = [(NAME_MISMATCH, problem) for problem in name_mismatches(graph, recorded)]
    if graph is not None:
        facts = Facts(graph, infer(graph), recorded.statements() if recorded else ())
        problems += [
            (rule, problem)
            for rule, check in LINTS.items()
            for problem in check(facts)
            if not _is_stated_by_apply(problem)
        ]
    problems = _without_repeats(problems)
    problems.sort(key=lambda pair: (pair[1].severity != "error", getattr(pair[1].at, "index", 0)))
    return [problem.finding(rule) for rule, problem in problems if not problem.is_silenced(rule)]


def _without_repeats(problems: list[tuple[str, Problem]]) -> list[tuple[str, Problem]]:
    """Keep one problem for each rule and line, unless a more specific rule explains that line."""
    rules_by_line: dict[tuple[str, int], list[str]] = {}
    # A mismatch may be shown inside an installed package, and a lint's finding at its caller.
    mismatched = {problem.at for rule, problem in problems if rule == NAME_MISMATCH}
    distinct = []
    for rule, problem in sorted(problems, key=lambda pair: pair[1].severity != "error"):
        earlier = rules_by_line.setdefault((problem.site.file, problem.site.line), [])
        is_explained = NAME_MISMATCH in earlier or (earlier and rule == "axis-collision")
        is_explained = is_explained or (rule != NAME_MISMATCH and problem.at in mismatched)
        if rule not in earlier and not is_explained:
            earlier.append(rule)
            distinct.append((rule, problem))
    return distinct


def _is_stated_by_apply(problem: Problem) -> bool:
    """Whether a problem is about how `jrs.apply` lines up its operands, as its pattern asks."""

    def is_inside(node: Node | None) -> bool:
        return node is not None and any(code is apply.__code__ for code, _ in node.site.stack)

    nodes = (x for x in (problem.at, problem.other) if isinstance(x, Node) and is_inside(x))
    return any(
        not is_inside(original(x).producer) for node in nodes for x in node.inputs if x.shape
    )
