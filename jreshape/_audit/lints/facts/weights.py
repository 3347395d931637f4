"""Tell a dense layer from a product of two activations, though both are a `dot_general`."""

from collections.abc import Sequence

from ...reading.dataflow import original
from ...reading.graph import Node


def summed_axes(product: Node, operand: int) -> Sequence[int]:
    """The axes of one operand that a dot_general contracts."""
    return product.params["dimension_numbers"][0][operand]


def batch_rank(product: Node) -> int:
    """The number of axes that both operands of a dot_general share with its result."""
    return len(product.params["dimension_numbers"][1][0])


def weight_operand(product: Node) -> int | None:
    """The index of the operand that holds a layer's weights, or None if that is unclear.

    A parameter counts as weights. Among plain arrays, the weights are the input that does not give
    the result its first axis, the batch. The order of the operands and the layout of the weights do
    not matter.
    """
    if batch_rank(product) or not summed_axes(product, 0):
        return None
    left, right = product.inputs
    parameters = [x.leaf is not None and x.leaf.is_parameter for x in (left, right)]
    if any(parameters):
        return None if all(parameters) else parameters.index(True)
    ranks = len(left.shape), len(right.shape)
    is_square = len({*left.shape, *right.shape}) == 1 and len(product.output.shape) <= 2
    if is_square or min(ranks) < 2 or not product.output.shape:  # It may be linear algebra.
        return None
    if product.scope.vmaps:  # The mapped axis may be anywhere.
        inputs = [x.leaf is not None for x in (left, right)]
        if sum(inputs) != 1:
            return None
        operand = inputs.index(True)
    else:
        operand = 1 - _operand_with_first_axis(product)
    weights, data = product.inputs[operand], product.inputs[1 - operand]
    # `images @ texts.T`, of two arrays with one shape, compares two batches.
    is_batch = original(weights).shape == data.shape
    return None if weights.leaf is None or weights.leaf is data.leaf or is_batch else operand


def _operand_with_first_axis(product: Node) -> int:
    """The index of the operand that gives the result its first axis.

    An einsum may swap its operands and then transpose the result, so that transpose counts too.
    """
    users = (x for x in product.output.users if x.name == "transpose" and x.site == product.site)
    first = next((x.params["permutation"][0] for x in users), 0)
    return int(first >= len(product.inputs[0].shape) - len(summed_axes(product, 0)))
