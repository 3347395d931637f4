"""A reshape seems to move an axis, to skip the transpose of heads, or to cut out patches."""

from collections import Counter
from collections.abc import Iterator
from itertools import permutations
from math import gcd, prod
from typing import NamedTuple

from ..._core.arguments import Sizes
from ..._core.symbolic import divisors
from ..axes.factors import before_uneven_reshape, described, sizes_of
from ..problems import Problem
from ..reading.dataflow import made_by, unscaled, uses
from ..reading.graph import Graph, Node, Value
from ..reading.reshapes import boundaries, matching_groups
from .facts import Facts
from .facts.orders import MOST_FACTORS
from .facts.weights import batch_rank

_MOST_COLOURS = 4


class _Span(NamedTuple):
    """Neighbouring axes that a reshape changes by neither a plain merge nor a plain split."""

    old_sizes: Sizes
    old_factors: Sizes
    new_sizes: Sizes


def check(facts: Facts) -> Iterator[Problem]:
    for node, source, result in _reshapes_to_sizes(facts.graph):
        spans = [*_spans(source, result)]
        # A reshape from (b*t, d) to (b, t*d) only regroups factors that are already known.
        is_regrouping = any(
            set(boundaries(x.new_sizes)) <= set(boundaries(x.old_factors)) for x in spans
        )
        if (
            not spans
            or is_regrouping
            or _is_relative_shift(source, result)
            or _is_group_norm(source, result)
        ):
            continue
        if cause := _mistake_in(source, result, spans):
            yield Problem(
                node,
                (source.shape, result.shape),
                f"in the reshape of {described(source.axes)} to {result.shape}, {cause}, but a "
                "reshape never moves data.",
                "Split, transpose and then merge, or name the axes in a pattern of jrs.rearrange.",
            )


def _reshapes_to_sizes(graph: Graph) -> list[tuple[Node, Value, Value]]:
    """The reshapes that give only sizes. A pattern or `order="F"` already states the intent."""
    nodes = (x for x in graph.forward if x.name == "reshape" and not x.plan_call)
    found = [(node, node.inputs[0], node.output) for node in nodes if node.site.author != "jax"]
    plans = (plan_call for plan_call in graph.plan_calls if plan_call.provenance.verb == "reshape")
    found += [
        (plan_call.nodes[0], plan_call.operand, plan_call.result)
        for plan_call in plans
        if plan_call.operand
    ]
    return [(node, x, y) for node, x, y in found if 0 not in x.shape and not node.states_order]


def _spans(source: Value, result: Value) -> Iterator[_Span]:
    for before, after in matching_groups(source.shape, result.shape):
        if len(before) > 1 and len(after) > 1:
            factors = before_uneven_reshape(
                [x for position in before for x in source.axes[position]]
            )
            old, new = (
                tuple(x.shape[i] for i in at) for x, at in ((source, before), (result, after))
            )
            yield _Span(old, sizes_of(factors), new)


def _is_relative_shift(source: Value, result: Value) -> bool:
    """Whether it pads and reshapes to shift each row, as Transformer-XL's relative shift does."""
    padding = made_by(unscaled(source), "pad", "concatenate")
    is_padded = padding is not None and len({x.shape for x in padding.inputs}) > 1
    return is_padded and result.shape[-2:] == source.shape[-2:][::-1]


def _is_group_norm(source: Value, result: Value) -> bool:
    """Whether the result is only normalized within each example, as in a group norm."""
    nodes = [use.node for use in uses(result) if use.node.outputs]
    goes_back = any(node.output.shape == source.shape for node in nodes)
    is_used = not goes_back and any(node.name in ("dot_general", "exp") for node in nodes)
    statistics = (x for x in nodes if x.name in ("reduce_sum", "reduce_max"))
    spread = (x for node in statistics for use in uses(node.output) for x in use.node.outputs)
    is_within = result.shape[0] % source.shape[0] == 0
    return is_within and not is_used and any(x.shape == result.shape for x in spread)


def _mistake_in(source: Value, result: Value, spans: list[_Span]) -> str | None:
    products = (use.node for use in uses(result) if use.node.name == "dot_general")
    is_attended = any(map(batch_rank, products))
    pairs = [(old, span.new_sizes) for span in spans for old in (span.old_sizes, span.old_factors)]
    for old, new in pairs:
        # Apart from the moved axes, allow one split or merge, or two if attention follows.
        moved = list((Counter(old) & Counter(new)).elements())
        if moved and min(len(old), len(new)) - len(moved) <= 1 + is_attended:
            return f"the axis of size {moved[0]} changes place"
    if any(_is_interleaved(old, new) or _is_interleaved(new, old) for old, new in pairs):
        return "axes that are not neighbours seem to be merged or split"
    is_unpatched = len(result.shape) == 4 and _cuts_patches(result.shape, source.shape)
    if is_unpatched or _cuts_patches(source.shape, result.shape):
        return "an image seems to be cut into patches"
    return None


def _is_interleaved(parts: Sizes, merged: Sizes) -> bool:
    """Whether the sizes `merged` are products of `parts`, once those are put in another order."""
    if not len(merged) + 1 < len(parts) <= MOST_FACTORS:
        return False
    return any(set(boundaries(merged)) <= set(boundaries(order)) for order in permutations(parts))


def _cuts_patches(image: Sizes, other: Sizes) -> bool:
    """Whether the shape `other` is (..., H/p, W/p, patch) for `image`, with some axes merged."""
    if len(image) not in (3, 4) or not all(type(size) is int for size in image):
        return False
    *batch, a, b, c = image
    if a == b != c or (batch and c <= _MOST_COLOURS):
        height, width = a, b
    elif batch and a <= _MOST_COLOURS:
        height, width = b, c
    else:
        return False
    counts = boundaries(size for size in other if size != 1)
    for patch in set(divisors(gcd(height, width))) - {1, width}:
        grid = (*batch, height // patch, width // patch)
        before = counts[: counts.index(prod(grid))] if prod(grid) in counts else None
        if before and set(before) <= set(boundaries(grid)):
            return True
    return False
