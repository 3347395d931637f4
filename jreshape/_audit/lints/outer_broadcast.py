"""A column meets a row, so every item meets every other.

Programs often want all pairs. So the severity depends on how the axes of size 1 were made, and on
how the program uses the pairs.
"""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

from ..axes.factors import Origin, stretch_origin
from ..findings import Severity
from ..problems import Problem
from ..reading.dataflow import VIEWS, are_related, history, original
from ..reading.graph import Node, Value
from ..reading.signatures import ELEMENTWISE, INEQUALITIES
from ..reading.sources import USER
from .facts import Facts
from .facts.pairs import Usage, usage_of
from .written import Written


class _Broadcast(NamedTuple):
    """`node` broadcasts `a` and `b` against each other, as with shapes (n, 1) and (n,).

    Attributes:
        skipped: The number of leading axes that belong to `vmap`.
        positions: The axis along which `a` varies, and the axis along which `b` varies.
        origins: The origins of the two axes of size 1, the less deliberate first.
    """

    node: Node
    a: Value
    b: Value
    skipped: int
    positions: tuple[int, int]
    origins: list[Origin]


def check(facts: Facts) -> Iterator[Problem]:
    broadcasts = [x for node in facts.nodes(*ELEMENTWISE) for x in _outer_broadcasts(node)]
    suspects = {broadcast.node.output for broadcast in broadcasts}
    for broadcast in broadcasts:
        if severity := _severity(facts, broadcast, suspects):
            yield _problem(broadcast, severity)


def _outer_broadcasts(node: Node) -> Iterator[_Broadcast]:
    arrays = [x for x in node.inputs if len(x.shape) > 1]
    if len(arrays) < 2 or any(x.axes == node.output.axes and 1 not in x.shape for x in arrays):
        return
    origins = {x: [stretch_origin(axis, node) for axis in x.axes] for x in arrays}
    # If fewer than two other axes are left, the axis of `vmap` may be one of the two.
    skipped = node.scope.vmaps if len(node.output.shape) >= node.scope.vmaps + 2 else 0
    positions = [p for p, size in enumerate(node.output.shape) if p >= skipped and size != 1]
    stretched = {x: {p: origin for p in positions if (origin := origins[x][p])} for x in arrays}
    # If an operand already has the full shape, the pairs are intended.
    if not all(stretched.values()):
        return
    for a, b in combinations(arrays, 2):
        items = ([x.shape[p] for p in positions if p not in stretched[x]] for x in (a, b))
        own = [
            {p: origin for p, origin in stretched[x].items() if p not in stretched[other]}
            for x, other in ((b, a), (a, b))
        ]
        if next(items) == next(items) and all(own):
            in_a, in_b = (max(found, key=found.__getitem__) for found in own)
            yield _Broadcast(
                node, a, b, skipped, (in_a, in_b), sorted((own[0][in_a], own[1][in_b]))
            )


def _severity(facts: Facts, broadcast: _Broadcast, suspects: set[Value]) -> Severity | None:
    node, a, b, skipped, (in_a, in_b), (least, most) = broadcast
    if most == Origin.PROMOTED or least >= Origin.SHAPED:
        return None
    rows, columns = a.axes[in_a], b.axes[in_b]
    if facts.are_named_apart(rows[0], columns[0]) or facts.classes.reason(rows, columns):
        return None
    usage = usage_of(facts.graph, node.output, (in_a, in_b), suspects)
    has_iota = a.is_constant or b.is_constant
    is_difference = node.name == "sub" or (node.name in ("eq", "ne") and not has_iota)
    is_mapped = skipped != node.scope.vmaps
    # The data is a column, and the other operand a plain vector.
    if (least, most) == (Origin.PROMOTED, Origin.GIVEN) and not has_iota:
        if Usage.MATRIX in usage:
            return "warning" if is_difference else None
        # A closed-over array may be a grid, such as of frequencies, that is meant to meet every
        # row.
        may_be_grid = Usage.FEATURES in usage or any(original(x).known is not None for x in (a, b))
        is_doubtful = is_mapped or bool(usage & (Usage.GATED | Usage.SEARCHED))
        is_doubtful = is_doubtful or (may_be_grid and not is_difference)
        return "warning" if is_doubtful or len(node.output.shape) > skipped + 2 else "error"
    if is_mapped or are_related(a, b) or usage & Usage.AS_PAIRS or (has_iota and not is_difference):
        return None
    # Pairs that are only returned may be intended. A sum, such as a TD target, is still suspect.
    is_target = node.name in ("add", "select_n") and least == Origin.PROMOTED
    if Usage.SUMMED not in usage and not (is_target and Usage.RETURNED in usage):
        return None
    # The user wrote None on one operand only. Functions such as `jnp.outer` are exempt.
    if most == Origin.INDEXED:
        is_kernel = Usage.KERNEL in usage and Usage.WEIGHTED not in usage and node.name == "sub"
        is_meant = has_iota or least == Origin.GIVEN or is_kernel or node.name in INEQUALITIES
        return None if is_meant or _producer_of_unit_axis(broadcast) is None else "warning"
    return "warning"


def _producer_of_unit_axis(broadcast: _Broadcast) -> Node | None:
    """The node in an earlier call that made one of the two axes of size 1, if any."""
    node, a, b, _, (in_a, in_b), _ = broadcast
    producers = (axis[0].prototype.producer for axis in (a.axes[in_b], b.axes[in_a]))
    return next((x for x in producers if x and x.site != node.site), None)


def _problem(broadcast: _Broadcast, severity: Severity) -> Problem:
    node, a, b, skipped, *_ = broadcast
    first, second = (Written.of(x, node, skipped) for x in (a, b))
    items = tuple(size for size in first.shape if size != 1)
    result = tuple(y if x == 1 else x for x, y in zip(a.shape, b.shape, strict=True))
    # If the user added the axis of size 1 just before, blame that line.
    producer = _producer_of_unit_axis(broadcast)
    given = (y.producer for x in (a, b) for y in history(x, lambda step: step.site == node.site))
    added = (
        producer if producer and producer.site.author == USER and producer.name in VIEWS else None
    )
    added = added if added in given else None
    return Problem(
        added or node,
        (first.shape, second.shape),
        f"{first} and {second} broadcast to {result[skipped:]}, so every item meets every other.",
        f"If these are the same items, give both the shape {items}, as with .squeeze(). "
        "If all pairs are meant, write both new axes out: a[:, None] and b[None, :].",
        node if added else producer,
        "the two meet here" if added else "the axis of size 1 is made here",
        severity,
    )
