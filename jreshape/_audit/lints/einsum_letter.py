"""An einsum has a wrong letter, but still gives a result of the right shape."""

from collections.abc import Iterator

from ..axes.factors import described
from ..problems import Problem
from ..reading.dataflow import history, made_by, takes_diagonal
from ..reading.graph import Node, Value
from .facts import Facts


def check(facts: Facts) -> Iterator[Problem]:
    """Look for the sums that an einsum inserts for a letter that only one operand has."""
    weights = {softmax.result: softmax for softmax in facts.softmaxes if not softmax.is_log}
    for node in (node for node in facts.graph.forward if node.name == "dot_general"):
        if node.site.function != "einsum":
            continue
        sums = [x for x in (_sum_behind(operand, node) for operand in node.inputs) if x]
        sizes = [sorted(str(x.inputs[0].shape[axis]) for axis in x.params["axes"]) for x in sums]
        shapes = tuple(operand.shape for operand in node.inputs)
        if any(map(takes_diagonal, sums)):
            cause = "a letter appears twice in one operand, so only a diagonal of it is used."
            yield Problem(node, shapes, cause, "Give each axis its own letter.")
        elif len(sums) == 2 and sizes[0] == sizes[1]:
            cause = "each operand is summed on its own, over an axis of the same size."
            yield Problem(node, shapes, cause, "Give the two axes one letter.")
        for total in sums:
            softmax = next((weights[x] for x in history(total.inputs[0]) if x in weights), None)
            summed = [total.inputs[0].axes[axis] for axis in total.params["axes"]]
            if softmax and summed == [softmax.axis]:
                yield Problem(
                    node,
                    shapes,
                    f"the weights {described(softmax.result.axes)} are summed on their own over "
                    "the axis that they were normalized along, which gives 1.",
                    "Give that axis's letter to the other operand as well.",
                    softmax.total,
                    "they are normalized here",
                )


def _sum_behind(operand: Value, product: Node) -> Node | None:
    steps = history(operand, lambda node: node.site == product.site and node.name != "dot_general")
    sums = filter(None, (made_by(x, "reduce_sum") for x in steps))
    return next((node for node in sums if node.site == product.site), None)
