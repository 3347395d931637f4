"""How a program uses an array of all pairs, which shows whether the pairs were intended."""

from collections.abc import Collection
from enum import Flag, auto

from ...axes.factors import is_uniform
from ...reading.dataflow import Positions, Use, history, is_pointwise, uses
from ...reading.graph import Graph, Value
from ...reading.signatures import ELEMENTWISE, INEQUALITIES


class Usage(Flag):
    """What happens to an array of pairs, such as `a[:, None] - b`."""

    NONE = 0
    SUMMED = auto()  # Both axes are summed away, as in a loss.
    RETURNED = auto()  # The pairs are a result of the function.
    MATRIX = auto()  # The pairs are combined with a true matrix.
    FEATURES = auto()  # The pairs go into a sine, a cosine, a tanh or a matrix product.
    SEARCHED = auto()  # One axis is searched, sorted or indexed.
    KERNEL = auto()  # The pairs go through a function that kernels and ranking losses use.
    WEIGHTED = auto()  # The pairs are combined with a third vector.
    GATED = auto()  # The pairs go through a sigmoid, as scores minus thresholds do.
    AS_PAIRS = MATRIX | FEATURES | SEARCHED


_BY_FUNCTION = {
    **dict.fromkeys(("sin", "cos", "tanh"), Usage.FEATURES),
    **dict.fromkeys(("exp", "log1p", "max", "sqrt", "rsqrt", "sign", *INEQUALITIES), Usage.KERNEL),
    "logistic": Usage.KERNEL | Usage.GATED,
}
_SEARCHES = ("reduce_min", "reduce_max", "argmin", "argmax", "sort", "top_k", "gather", "cumsum")


def usage_of(
    graph: Graph, pairs: Value, positions: Positions, suspects: Collection[Value]
) -> Usage:
    """How the program uses `pairs`, whose two axes are at `positions`.

    `suspects` holds every array of pairs in the program. These may all come from one mistake, so
    none counts as a true matrix.
    """

    def passes(use: Use) -> bool:
        node, is_left = use.node, any(position is not None for position in use.positions)
        is_layer = node.name in ("dot_general", "reduce_max") and None not in use.positions_in()
        return is_left and (is_pointwise(node) or is_layer or node.name == "reduce_sum")

    found = list(uses(pairs, positions, passes))
    derived = {pairs, *(x for use in found for x in use.node.outputs)}
    returned = derived.intersection(graph.results)
    usage = (
        Usage.RETURNED if any(len(x.shape) == len(pairs.shape) for x in returned) else Usage.NONE
    )
    for use in found:
        name, kept = use.node.name, [p for p in use.positions if p is not None]
        if name == "reduce_sum" and not any(p is not None for p in use.positions_in()):
            usage |= Usage.SUMMED
        if len(kept) < 2:
            continue
        usage |= _BY_FUNCTION.get(name, Usage.NONE)
        if name in ("dot_general", *_SEARCHES) and None in use.positions_in():
            usage |= Usage.FEATURES if name == "dot_general" else Usage.SEARCHED
        for other in use.node.inputs if name in ELEMENTWISE else ():
            if (
                other.shape
                and other not in derived
                and not any(x in suspects for x in history(other))
            ):
                varying = sum(not is_uniform(other.axes[position]) for position in kept)
                usage |= (Usage.NONE, Usage.WEIGHTED, Usage.MATRIX)[varying]
    return usage
