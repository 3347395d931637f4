"""An attention mask is on the wrong axis: it hides no key, or its batch lands on the heads."""

from collections.abc import Iterator

from ..axes.factors import described, is_iota, is_uniform, varying_rank
from ..problems import Problem
from ..reading.dataflow import (
    VIEWS,
    history,
    is_one_to_one,
    literal,
    made_by,
    original,
    position_before,
)
from ..reading.graph import Node, Value
from ..reading.sources import USER
from .facts import Facts
from .facts.softmaxes import Mask

_SMALLEST_FILL = 20  # In float32, 1 + exp(-20) rounds to 1.


def check(facts: Facts) -> Iterator[Problem]:
    for softmax in facts.softmaxes:
        parts = [part for mask in softmax.masks for part in _parts(mask)]
        for mask in filter(_hides_logits, parts):
            yield from _hides_no_key(mask, parts)
        for mask in softmax.masks:
            yield from _lands_on_heads(mask)


def _hides_logits(mask: Mask) -> bool:
    """Whether `mask` puts in a very negative number. Otherwise it is a bias, or constant logits."""
    node = mask.node
    if node.name == "select_n":
        constants = (x for x in node.inputs[1:] if x.is_constant)
        fills = (x for x in constants if not x.shape or is_uniform(x.axes[mask.position]))
        return any(_has_large_number(x) and (literal(x) or 0) <= 0 for x in fills)
    added = next(x for x in node.inputs if mask.value in history(x))
    return _has_large_number(added) or any(made_by(x, "log") for x in history(added))


def _has_large_number(value: Value) -> bool:
    """Whether `value` is filled with a large number, or is computed elementwise from one."""
    operands = (operand for x in history(value) if x.producer for operand in x.producer.inputs)
    return any(abs(literal(x) or 0) >= _SMALLEST_FILL for x in (value, *operands))


def _problem(mask: Mask, producer: Node | None, cause: str, fix: str) -> Problem:
    logits = mask.node.output
    cause = f"the mask for {described(logits.axes)} {cause}."
    shapes = logits.shape, mask.value.shape
    return Problem(producer or mask.node, shapes, cause, fix, mask.node, "it is applied here")


def _parts(mask: Mask, depth: int = 0) -> Iterator[Mask]:
    """The masks that `mask` combines, such as a causal mask and a padding mask."""
    value, position = mask.value, mask.position
    while (node := value.producer) and is_one_to_one(node):
        operand = next(x for x in node.inputs if x.shape)
        if (before := position_before(node, operand, position)) is None:
            break
        value, position = operand, before
    if node and _combines(node) and depth < 4 and value.kind in "bf" and varying_rank(value):
        for operand in (x for x in node.inputs if x.shape):
            yield from _parts(Mask(mask.node, operand, position), depth + 1)
    else:
        yield mask


def _combines(node: Node) -> bool:
    if node.name == "select_n":  # `tril` chooses between a mask and zeros.
        return [*map(literal, node.inputs[1:])] == [0, None]
    return node.name in ("and", "mul", "min", "add") and not is_one_to_one(node)


def _hides_no_key(mask: Mask, parts: list[Mask]) -> Iterator[Problem]:
    """Report a mask that is constant along the keys.

    That is allowed if it is combined with a mask that hides the same tokens as keys, or if it only
    drops whole examples from such a mask.
    """
    axes, rank = mask.value.axes, len(mask.value.shape)
    if not is_uniform(axes[mask.position]) or mask.node.output.shape[mask.position] == 1:
        return
    on_keys = [x.value for x in parts if not is_uniform(x.value.axes[x.position])]
    if on_keys and (rank < 2 or is_uniform(axes[rank - 1 - (mask.position == rank - 1)])):
        return
    # In cross-attention, the query mask and the key mask come from different inputs.
    if varying_rank(mask.value) and all(
        _is_square(x) and original(mask.value) not in history(x) for x in on_keys
    ):
        views = (made_by(x, *VIEWS) for x in history(mask.value))
        producers = axes[mask.position][0].prototype.producer, *views
        yield _problem(
            mask,
            next((x for x in producers if x and x.site.author == USER), None),
            f"is the same all along axis {mask.position}, which the softmax normalizes, so it "
            "hides no key",
            "Put the mask's own axis on the keys, as in mask[:, None, None, :].",
        )


def _is_square(mask: Value) -> bool:
    """Whether `mask` varies along the queries and the keys only, as a causal mask does."""
    return varying_rank(mask) == 2 and not any(map(is_uniform, mask.axes[-2:]))


def _lands_on_heads(mask: Mask) -> Iterator[Problem]:
    """Report a mask that all examples share, but that has a later axis as long as the batch."""
    axes, shape = mask.value.axes, mask.node.output.shape
    if mask.value.is_constant or not varying_rank(mask.value):
        return
    first = next(position for position, axis in enumerate(axes) if not is_uniform(axis))
    skipped = [position for position in range(first) if shape[position] != 1]
    # A mask made from lengths is (batch, keys). Any other matrix may be (queries, keys).
    is_of_lengths = is_iota(axes[-1]) and not is_iota(axes[first]) and varying_rank(mask.value) == 2
    is_batch = first < len(shape) - 2 or (first == len(shape) - 2 and is_of_lengths)
    is_boolean = any(x.kind == "b" for x in history(mask.value, is_one_to_one))
    if skipped and is_batch and is_boolean and shape[first] == shape[skipped[0]]:
        producer = axes[skipped[0]][0].prototype.producer
        yield _problem(
            mask,
            producer if producer and producer.site.author == USER else None,
            "is the same for every example, and its batch lands on the heads or the queries",
            "Add the missing axes after its batch, as in mask[:, None].",
        )
