"""A softmax has one item, runs across the examples, or is not over the axis that is summed."""

from collections.abc import Iterator
from typing import NamedTuple

from ..axes.factors import described
from ..problems import Problem
from ..reading.dataflow import Use, is_pointwise, made_by, original, unscaled, uses
from ..reading.graph import Node, Value
from .facts import Facts
from .facts.classes import Role
from .facts.softmaxes import Softmax
from .facts.weights import batch_rank


class _Sum(NamedTuple):
    """`node` sums over these `axes` of a softmax's result, or gathers along them.

    `is_weighted` says whether the result is first multiplied by other data, such as the values in
    attention.
    """

    node: Node
    axes: list[int]
    is_weighted: bool


def check(facts: Facts) -> Iterator[Problem]:
    results = {softmax.result for softmax in facts.softmaxes}
    for softmax in facts.softmaxes:
        if _is_symmetric(softmax, facts.softmaxes):
            continue
        sums, result = list(_sums(softmax, results)), softmax.result
        for cause, fix, other in _mistakes(facts, softmax, sums):
            cause = f"the softmax over axis {softmax.position} of {described(result.axes)} {cause}."
            note = "another axis is summed or indexed here"
            yield Problem(softmax.total, (result.shape,), cause, fix, other, note)


def _is_symmetric(softmax: Softmax, others: list[Softmax]) -> bool:
    """Whether the same logits are normalized along another axis too, as in a contrastive loss."""
    return softmax.product is not None and any(
        x.product is softmax.product and x.axis != softmax.axis for x in others
    )


def _mistakes(
    facts: Facts, softmax: Softmax, sums: list[_Sum]
) -> Iterator[tuple[str, str, Node | None]]:
    position, axes = softmax.position, softmax.result.axes
    roles = [facts.classes.role(axis[-1]) for axis in axes]
    # A log-softmax that is summed over several axes does not show which axis has the classes.
    weighted = [x for x in sums if x.is_weighted and x.axes and not (softmax.is_log and x.axes[1:])]
    # A sum over the heads does not show whether the keys or the queries were meant.
    heads = softmax.product.output.axes[: batch_rank(softmax.product)] if softmax.product else ()
    weighted = [x for x in weighted if any(axes[i] not in heads for i in x.axes)]
    if softmax.result.shape[position] == 1:
        # A single key is normal in the first step of decoding, with or without a mask.
        is_summed_elsewhere = any(position not in x.axes for x in weighted)
        if not softmax.masks and (not softmax.is_attention or is_summed_elsewhere):
            fix = "Name the axis that has the items, or use a sigmoid for a single logit."
            yield "has one item, so its result is always the same", fix, None
        return
    if any(position in x.axes for x in weighted) or _is_renormalized(softmax, sums):
        return
    is_first = position == softmax.total.scope.vmaps == 0
    is_batch = is_first and axes[0] in facts.batches
    is_attention = softmax.is_attention and softmax.has_queries
    for node, summed, _ in weighted:
        # A soft assignment to clusters is rightly summed over the items.
        is_features = all(roles[axis] == Role.FEATURE for axis in summed)
        if softmax.is_log and Role.FEATURE not in roles[position]:
            fix = "Normalize the axis that the labels index."
            yield "is not over the axis of the classes", fix, node
        elif node.name != "gather" and (is_attention or is_features or is_batch):
            fix = "Normalize the axis that is summed, or sum over the one that is normalized."
            yield (
                "is not over the axis that is then summed, so the weights do not add up to 1",
                fix,
                node,
            )
    is_from_layer = roles[-1] == Role.FEATURE and softmax.result.shape[-1] != 1
    if roles[position] == Role.ITEM and is_from_layer and not (weighted if is_first else sums):
        cause = "runs across the examples or tokens, and not over the outputs of the layer"
        yield cause, "Pass axis=-1.", None


def _sums(softmax: Softmax, results: set[Value]) -> Iterator[_Sum]:
    def passes(use: Use) -> bool:
        """The weights are still weights after mixing the heads, or chaining two attentions."""
        node = use.node
        if node.name != "dot_general":
            return is_pointwise(node)
        return _mixes_heads(use) or original(node.inputs[node.inputs[0] is use.value]) in results

    rank = len(softmax.result.shape)
    for use in uses(softmax.result, tuple(range(rank)), passes):
        if use.node.name in ("dot_general", "reduce_sum", "gather"):
            pairs = enumerate(zip(use.positions, use.positions_in(), strict=True))
            axes = [axis for axis, (before, after) in pairs if before is not None and after is None]
            yield _Sum(use.node, axes, _is_weighted(use, softmax) and not _mixes_heads(use))


def _mixes_heads(use: Use) -> bool:
    """Whether a dense layer is applied to attention weights, as in talking-heads attention."""
    if use.node.name != "dot_general":
        return False
    other = use.node.inputs[use.node.inputs[0] is use.value]
    return other.leaf is not None and len(other.shape) == 2 and len(use.value.shape) > 3


def _is_weighted(use: Use, softmax: Softmax) -> bool:
    """Whether the sum combines the softmax with other data.

    Constant labels do not count. In a contrastive loss they pick the diagonal, which suits a
    softmax along either axis.
    """
    if use.node.name != "reduce_sum":
        return use.node.name == "dot_general" or not use.node.inputs[1].is_constant
    product = made_by(unscaled(use.value), "mul", "select_n")
    if product is None or not all(x.shape for x in product.inputs):
        return False
    factors = product.inputs if product.name == "mul" else product.inputs[:1]
    return not (softmax.is_log and any(x.is_constant for x in factors))


def _is_renormalized(softmax: Softmax, sums: list[_Sum]) -> bool:
    """Whether the softmax is then divided by its sum along another axis, as in slot attention."""
    totals = (x.node for x in sums if not x.is_weighted and softmax.position not in x.axes)
    divisions = (use for node in totals for use in uses(node.output) if use.node.name == "div")
    return any(use.node.inputs[1] is use.value for use in divisions)
