"""Find each softmax, however it is written, with the masks and the product that feed it."""

from typing import NamedTuple

from ...axes.factors import Axis, varying_rank
from ...reading.dataflow import history, is_one_to_one, is_pointwise, made_by, position_before, uses
from ...reading.graph import Graph, Node, Value
from .weights import batch_rank, summed_axes, weight_operand

_MASKINGS = ("mul", "select_n", "convert_element_type")
_SHIFTS = ("sub", "select_n", "convert_element_type")


class Mask(NamedTuple):
    """`node` applies the mask `value` to the logits. The softmax runs along its axis `position`."""

    node: Node
    value: Value
    position: int


class Softmax(NamedTuple):
    """A softmax, or its logarithm.

    Attributes:
        total: The node that sums the exponentials along `position`.
        product: The contraction that made the logits, if one did.
    """

    total: Node
    position: int
    result: Value
    is_log: bool
    masks: list[Mask]
    product: Node | None

    @property
    def axis(self) -> Axis:
        return self.result.axes[self.position]

    @property
    def is_attention(self) -> bool:
        """Whether the logits are a product of two activations, and not a layer's outputs."""
        return self.product is not None and weight_operand(self.product) is None

    @property
    def has_queries(self) -> bool:
        """Whether the logits have a query axis from one operand and a key axis from the other."""
        if self.product is None:
            return False
        shared = batch_rank(self.product) + len(summed_axes(self.product, 0))
        return all(len(x.shape) > shared for x in self.product.inputs)


def softmaxes_in(graph: Graph) -> list[Softmax]:
    sums = (node for node in graph.forward if node.name == "reduce_sum" and node.plan_call is None)
    return list(filter(None, map(_softmax_at, sums)))


def _softmax_at(total: Node) -> Softmax | None:
    terms, axes = total.inputs[0], total.params["axes"]
    sources = list(history(terms, lambda node: node.name in _MASKINGS))
    exponential = next(filter(None, (made_by(x, "exp") for x in sources)), None)
    if exponential is None or len(axes) != 1 or exponential.output.shape != terms.shape:
        return None
    logits = {*sources, *history(exponential.inputs[0], lambda node: node.name in _SHIFTS)}
    for node, value, _ in uses(total.output):
        is_normalizing = node.name in ("div", "sub") and node.inputs[1] is value
        if is_normalizing and node.inputs[0] in logits and node.output.shape == terms.shape:
            masks, product = _masks_and_product_behind(exponential.inputs[0], axes[0])
            return Softmax(total, axes[0], node.output, node.name == "sub", masks, product)
    return None


def _masks_and_product_behind(
    logits: Value, position: int | None
) -> tuple[list[Mask], Node | None]:
    """Follow the logits back to the product that made them."""
    masks = []
    while (node := logits.producer) and is_pointwise(node) and position is not None:
        operands = [x for x in node.inputs[node.name == "select_n" :] if x.shape]
        if not operands:
            break
        logits = max(
            operands, key=lambda x: (not x.is_constant, not _may_be_mask(x), varying_rank(x))
        )
        others = [x for x in operands if x is not logits]
        if node.name == "select_n" and node.inputs[0].shape and any(x.is_constant for x in others):
            masks.append(Mask(node, node.inputs[0], position))
        elif node.name in ("add", "sub"):
            masks += [Mask(node, x, position) for x in others if _may_be_mask(x)]
        position = position_before(node, logits, position)
    return masks, made_by(logits, "dot_general")


def _may_be_mask(value: Value) -> bool:
    """Whether `value` is made of booleans, of constants or of one input that is no parameter."""
    *_, first = steps = list(history(value, is_one_to_one))
    is_input = first.leaf is not None and not first.leaf.is_parameter
    return value.is_constant or is_input or any(x.kind == "b" for x in steps)
