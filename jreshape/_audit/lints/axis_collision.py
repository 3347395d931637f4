"""Two different axes meet, which JAX allows because their sizes are equal."""

from collections.abc import Iterator

from ..axes.factors import is_iota, is_promoted, is_uniform, varying_rank
from ..axes.inference import Alignment
from ..problems import Problem
from ..reading.dataflow import VIEWS, are_related, history, made_by, unscaled
from ..reading.graph import Node, Value
from ..reading.signatures import CONTRACTIONS, ELEMENTWISE
from ..reading.sources import USER
from .facts import Facts
from .facts.classes import Collision, Role
from .written import Written

_USE_NONE = "Index the smaller array with None, so that each of its axes is in its own place."


def check(facts: Facts) -> Iterator[Problem]:
    for collision in facts.classes.collisions:
        yield from _transposed(collision)
    for (node, large, small), position, _, reason in facts.misplacements:
        a, b = Written.of(large.value, node), Written.of(small.value, node)
        aside = ", counting the axes of vmap" if node.scope.vmaps else ""
        cause = (
            f"an axis of {b} belongs on axis {position} of {a}, but is broadcast onto axis "
            f"{small.position}{aside}, which has the same size."
        )
        note = "the two are different axes here"
        yield Problem(node, (a.shape, b.shape), cause, _USE_NONE, reason, note)
    for alignment in facts.alignments:
        if alignment.node.name in ELEMENTWISE and len(alignment.first.factors) == 1:
            yield from _on_another_axis(facts, alignment)


def _transposed(collision: Collision) -> Iterator[Problem]:
    """Report two operands that meet with two of their axes swapped."""
    (node, first, second), reason, position = collision
    a, b = Written.of(first.value, node), Written.of(second.value, node)
    fix = "Check the order of the axes in both. JAX would refuse this if their sizes differed."
    if position is None:
        # One matrix may act on the rows and then on the columns, as in a cosine transform.
        is_transform = node.name == "dot_general" and (first.value.leaf or second.value.leaf)
        if not is_transform and node.name != "choice":
            cause = f"axis {first.position} of {a} meets another axis of {b}, of the same size."
            yield Problem(
                node, (a.shape, b.shape), cause, fix, reason, "the two are different axes here"
            )
        return
    # A matrix may rightly meet a transposed matrix, but an attention mask is seldom transposed.
    is_evident = reason or (second.value.kind == "b" and len(second.value.shape) > 3)
    is_swapped = not is_uniform(second.value.axes[position])
    if is_evident and is_swapped and not are_related(first.value, second.value):
        low, high = sorted((position, second.position))
        ordering_nodes = (
            _last_to_order(array_axis.value, low, high) for array_axis in (second, first)
        )
        blamed = max(filter(None, ordering_nodes), key=lambda found: found.index, default=node)
        cause = f"{a} meets {b}, in which axes {low} and {high} are swapped."
        yield Problem(blamed, (a.shape, b.shape), cause, fix, node, "the two meet here")


def _last_to_order(value: Value, low: int, high: int) -> Node | None:
    """The last node that put two axes of `value` in their order: by a swap, a split or a merge."""
    first, second = value.axes[low], value.axes[high]
    while node := value.producer:
        holders = [x for x in node.inputs if first in x.axes and second in x.axes]
        if not holders:
            return node if node.name == "reshape" or value.kind == "b" else None
        value = holders[0]
        if value.axes.index(first) > value.axes.index(second):
            return node
    return None


def _on_another_axis(facts: Facts, alignment: Alignment) -> Iterator[Problem]:
    """Report a bias or a table that is broadcast onto the wrong axis.

    Such an array shares no axis with the other operand, so the only evidence is how the program
    uses each axis.
    """
    node, large, small = alignment
    for position, axis in enumerate(large.value.axes):
        if is_uniform(axis) or not is_uniform(small.value.axes[position]):
            continue
        if small.factors == axis or facts.classes.same(large.factors, axis):
            continue
        if found := _misplaced_kind(facts, alignment, position):
            a, b = Written.of(large.value, node), Written.of(small.value, node)
            # If the user added axes of size 1, but too few, blame the line that added them.
            producers = (x[0].prototype.producer for x in small.value.axes if is_uniform(x))
            chosen = (x for x in producers if x and x.name in VIEWS and x.site.author == USER)
            yield Problem(
                next((x for x in chosen if x.site != node.site), node),
                (a.shape, b.shape),
                f"{b} looks like {found[0]}, but lands on axis {large.position} of {a}, while "
                f"{found[1]} are on axis {position}.",
                _USE_NONE,
                node,
                "the two meet here",
            )


def _misplaced_kind(facts: Facts, alignment: Alignment, position: int) -> tuple[str, str] | None:
    """If the smaller operand belongs at `position`, describe it and that axis for a message."""
    (node, large, small), classes = alignment, facts.classes
    axis, promoted = large.value.axes[position], is_promoted(small.value, node)
    fits = large.value.shape[position] == large.factors[0].size and len(axis) == 1
    if (
        _is_position_table(facts, alignment)
        and classes.root(large.factors[0]) not in facts.sequences
    ):
        is_on_batch = fits and promoted and large.factors in facts.batches
        if is_on_batch or (classes.root(axis[0]) in facts.sequences and (fits or position == 1)):
            return "a table of positions", "the tokens"
    if not fits:
        return None
    own, met, free = (classes.direct_role(x[0]) for x in (small.factors, large.factors, axis))
    if own == free and {own, met} == {Role.ITEM, Role.FEATURE}:
        return (
            ("an array of items", "the items") if own == Role.ITEM else ("a bias", "the features")
        )
    met, free = classes.role(large.factors[0]), classes.role(axis[0])
    is_vector = varying_rank(small.value) == 1
    if is_vector and small.value.leaf and (met, free) == (Role.ITEM, Role.FEATURE):
        # In NCHW, a scale or a shift for each channel lands on the width unless it is indexed with
        # None.
        is_on_width = promoted and large.position == len(large.value.shape) - 1 > 1
        if is_on_width or (node.name == "add" and _is_layer_output(large.value)):
            return "a bias", "the layer's outputs"
    is_projected = own == Role.ITEM and small.factors in facts.batches and not small.value.leaf
    if promoted and is_projected and axis in facts.batches:
        return "a value for each example", "the examples"
    return None


def _is_layer_output(value: Value) -> bool:
    views = history(value, lambda x: x.name in VIEWS)
    return any(made_by(unscaled(x), *CONTRACTIONS) for x in views)


def _is_position_table(facts: Facts, alignment: Alignment) -> bool:
    """Whether the smaller operand looks like position embeddings that are added to tokens.

    These are a matrix that comes from a parameter, from a slice of a longer table or from an iota.
    """
    node, large, small = alignment
    if node.name != "add" or varying_rank(small.value) != 2 or is_uniform(small.value.axes[-1]):
        return False
    leaf = small.value.leaf
    # A matrix that comes from comparing indices, such as the identity, does not encode positions.
    is_encoding = is_iota(small.factors) and all(x.kind != "b" for x in history(small.value))
    is_table = is_encoding or (leaf and (leaf.is_parameter or small.factors[0].derived_from))
    is_last = small.position == len(small.value.shape) - 1
    return (
        bool(is_table) and not is_last and Role.FEATURE not in facts.classes.role(large.factors[0])
    )
