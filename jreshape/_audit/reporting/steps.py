"""The shape changes that the user wrote, and how they depend on each other."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from math import prod

from ..._core.arguments import Sizes
from ..._core.symbolic import is_symbolic
from ..axes.factors import described
from ..findings import Place
from ..reading.dataflow import as_written
from ..reading.graph import PATTERN_AUTHORS, Graph, Node, PlanCall, Value
from ..reading.signatures import ELEMENTWISE
from ..reading.sources import USER
from .report import ShapeStep, direct_edges

_OPERATIONS = {
    "reshape": "reshape",
    "squeeze": "reshape",
    "transpose": "transpose",
    "broadcast_in_dim": "broadcast",
    "tile": "broadcast",
}
_BOOKKEEPING = {"convert_element_type", "copy", "reshard", "pvary", "stage"}
_AUTHORS = (USER, "jreshape", *PATTERN_AUTHORS)


def steps_in(graph: Graph) -> list[tuple[Node, ShapeStep]]:
    """Each step, in program order, with the node that ends it."""
    steps = [_plan_step(plan_call) for plan_call in graph.plan_calls if plan_call.nodes]
    for (site, plan_call), call in groupby(graph.forward, lambda node: (node.site, node.plan_call)):
        if plan_call is None and site.author in _AUTHORS:
            steps += _call_steps([node for node in call if node.name not in _BOOKKEEPING])
    return sorted(steps, key=lambda entry: entry[0].index)


def opaque_in(graph: Graph) -> list[Place]:
    """The operations that the audit could not look into."""
    return places_of(graph.opaque)


def places_of(nodes: Iterable[Node]) -> list[Place]:
    """The distinct lines and operations of `nodes`, in program order."""
    places = (
        Place(
            node.site.file,
            node.site.line,
            node.plan_call.provenance.verb if node.plan_call else node.name,
        )
        for node in sorted(nodes, key=lambda node: node.index)
    )
    return list(dict.fromkeys(places))


def _plan_step(plan_call: PlanCall) -> tuple[Node, ShapeStep]:
    plan, result, source = plan_call.provenance, plan_call.result, plan_call.operand
    is_mapped = source is not None and len(source.shape) > len(plan.input_shape)
    if source is None or not (is_mapped or source.shape == plan.input_shape):
        source = Value(plan.input_shape, result.dtype)
    # Nodes that a derivative rule adds may lack the user's line, so the first node gives the line.
    first, last = plan_call.nodes[0], result.producer or plan_call.nodes[-1]
    return last, _step(plan.verb, source, result, plan.moves_data, first, plan.shapes)


def _call_steps(call: Sequence[Node]) -> Iterator[tuple[Node, ShapeStep]]:
    """The steps in one call of JAX, unless that is a larger function such as softmax."""
    names = {node.name for node in call}
    if names - {"slice"} <= _OPERATIONS.keys():
        for node in call:
            is_indexing = node.name == "slice" or (node.name == "squeeze" and "slice" in names)
            if not is_indexing and node.inputs[0].shape:
                operation = _OPERATIONS[node.name]
                yield node, _step(operation, node.inputs[0], node.output, _moves_data(node), node)
    elif names <= ELEMENTWISE | {"broadcast_in_dim", "transpose"}:
        # A derivative adds other operations to this call. Only those like the first are the user's.
        first = next((x for x in call if x.name in ELEMENTWISE and len(x.inputs) > 1), None)
        for node in call:
            if first and node.name == first.name and _shapes(node) == _shapes(first):
                for operand in node.inputs:
                    written = as_written(operand, node)
                    # A broadcast of an unmapped operand is made by vmap, and not by the user.
                    unmapped = (node.output.shape[n:] for n in range(node.scope.vmaps + 1))
                    if written.shape not in ((), *unmapped):
                        yield node, _step("implicit broadcast", written, node.output, False, node)


def _shapes(node: Node) -> list[Sizes]:
    return [x.shape for x in node.inputs]


def _step(
    operation: str, source: Value, result: Value, moves: bool, node: Node, axes: str = ""
) -> ShapeStep:
    size = prod(result.shape) * result.dtype.itemsize
    nbytes = None if is_symbolic(size) else size
    if not axes and any(x.label for axis in source.axes + result.axes for x in axis):
        axes = (
            f"{described(source.axes) if source.axes else source.shape} -> {described(result.axes)}"
        )
    site = node.site
    return ShapeStep(
        operation, source.shape, result.shape, nbytes, moves, site.file, site.line, axes
    )


def _moves_data(node: Node) -> bool:
    source = node.inputs[0].shape
    order = node.params.get("permutation") or node.params.get("dimensions") or ()
    order = [axis for axis in order if source[axis] != 1]
    return order != sorted(order) or prod(source) != prod(node.output.shape)


def dependencies(graph: Graph, steps: Sequence[tuple[Node, ShapeStep]]) -> list[tuple[int, int]]:
    """The edges between the distinct steps, which are numbered in order of first appearance."""
    ended_by: dict[Node, list[ShapeStep]] = {}
    for node, step in steps:
        ended_by.setdefault(node, []).append(step)
    numbers: dict[ShapeStep, int] = {}
    ancestors: list[int] = []  # Each entry is a bit set of the steps that one step depends on.
    reached: dict[Value, int] = {}
    for node in graph.forward:
        before = 0
        for operand in node.inputs:
            before |= reached.get(operand, 0)
        after = before
        for step in ended_by.get(node, ()):
            if step not in numbers:
                numbers[step] = len(ancestors)
                ancestors.append(before)
            after |= 1 << numbers[step]
        reached.update(dict.fromkeys(node.outputs, after))
    return direct_edges(ancestors)
