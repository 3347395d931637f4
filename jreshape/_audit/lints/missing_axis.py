"""A function whose axis is optional has none, and so works across all axes."""

from collections.abc import Iterator

from ..._internals.jaxprs import is_flip_without_axis
from ..axes.factors import described, varying_rank
from ..problems import Problem
from ..reading.dataflow import history, literal, made_by, uses
from ..reading.graph import Node
from ..reading.reshapes import boundaries
from ..reading.sources import USER
from .facts import Facts

_SEARCHES = ("argmax", "argmin", "top_k", "approx_top_k", "sort")
_FLATTENING = ("roll", "take", "cumsum", "cumprod", "argmax", "argmin")


def check(facts: Facts) -> Iterator[Problem]:
    for node in facts.nodes("reshape", "rev"):
        function, operand = node.site.function.lstrip("_"), node.inputs[0]
        if node.site.author != USER or varying_rank(operand) < node.scope.vmaps + 2:
            continue
        if _flips_all(node) if node.name == "rev" else _flattens(node, function):
            yield Problem(
                node,
                (operand.shape,),
                f"{function} has no axis, so it works across all axes of "
                f"{described(operand.axes)}.",
                f"Pass axis= to {function}. If all axes are meant, flatten the array or list them.",
            )


def _flips_all(node: Node) -> bool:
    convolved = (use for use in uses(node.output) if use.node.name == "conv_general_dilated")
    is_kernel = any(use.value is use.node.inputs[1] for use in convolved)
    return is_flip_without_axis(node.equation) and not is_kernel


def _flattens(node: Node, function: str) -> bool:
    if function not in _FLATTENING or len(node.output.shape) > node.scope.vmaps + 1:
        return False
    users = [user for user in node.output.users if user.outputs]
    # An argmax of the whole array is suspect only if it is compared with many labels.
    if function.startswith("arg"):
        compared = (use.node for user in users for use in uses(user.output))
        rank = node.scope.vmaps
        labels = (x for y in compared if y.name in ("eq", "ne") for x in y.inputs)
        return any(len(x.shape) > rank and not x.is_constant for x in labels)
    # The indices may be meant for the flat array, if they come from its strides or from a search of
    # it.
    strides = boundaries(node.inputs[0].shape[::-1])[1:-1]
    for source in (x for user in users if user.name == "gather" for x in history(user.inputs[1])):
        product, search = made_by(source, "mul"), made_by(source, *_SEARCHES)
        if product and any(literal(x) in strides for x in product.inputs):
            return False
        if search and search.inputs[0].shape == node.output.shape:
            return False
    return True
