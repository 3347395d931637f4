"""A column meets a row, so every item meets every other.

All pairs are often right, so the verdict rests on how deliberate the axes of size 1 were, and on
what becomes of the pairs.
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
    """Two arrays of the same items, each stretched over the other.

    Attributes:
        skipped: The number of axes that `vmap` put in front.
        positions: The axis that `a` has the items on, and that of `b`.
        origins: Those of the two stretched axes, the less deliberate first.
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
    # With too few axes to spare, vmap's own axis may be one of the two that cross.
    skipped = node.scope.vmaps if len(node.output.shape) >= node.scope.vmaps + 2 else 0
    positions = [p for p, size in enumerate(node.output.shape) if p >= skipped and size != 1]
    stretched = {x: {p: origin for p in positions if (origin := origins[x][p])} for x in arrays}
    if not all(stretched.values()):  # Beside an operand that fills the result, pairs are meant.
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
    if (least, most) == (Origin.PROMOTED, Origin.GIVEN) and not has_iota:  # A plain column.
        if Usage.MATRIX in usage:
            return "warning" if is_difference else None
        # What is closed over may be a grid, such as frequencies, that was made to meet every row.
        may_be_grid = Usage.FEATURES in usage or any(original(x).known is not None for x in (a, b))
        is_doubtful = is_mapped or bool(usage & (Usage.GATED | Usage.SEARCHED))
        is_doubtful = is_doubtful or (may_be_grid and not is_difference)
        return "warning" if is_doubtful or len(node.output.shape) > skipped + 2 else "error"
    if is_mapped or are_related(a, b) or usage & Usage.AS_PAIRS or (has_iota and not is_difference):
        return None
    # Pairs that are only returned may well be meant, unless they are sums, as a target is.
    is_target = node.name in ("add", "select_n") and least == Origin.PROMOTED
    if Usage.SUMMED not in usage and not (is_target and Usage.RETURNED in usage):
        return None
    if most == Origin.INDEXED:  # Only one None was written, and not by a function such as outer.
        is_kernel = Usage.KERNEL in usage and Usage.WEIGHTED not in usage and node.name == "sub"
        is_meant = has_iota or least == Origin.GIVEN or is_kernel or node.name in INEQUALITIES
        return None if is_meant or _producer_of_unit_axis(broadcast) is None else "warning"
    return "warning"


def _producer_of_unit_axis(broadcast: _Broadcast) -> Node | None:
    """The node before this call that made an axis along which an operand is stretched."""
    node, a, b, _, (in_a, in_b), _ = broadcast
    producers = (axis[0].prototype.producer for axis in (a.axes[in_b], b.axes[in_a]))
    return next((x for x in producers if x and x.site != node.site), None)


def _problem(broadcast: _Broadcast, severity: Severity) -> Problem:
    node, a, b, skipped, *_ = broadcast
    first, second = (Written.of(x, node, skipped) for x in (a, b))
    items = tuple(size for size in first.shape if size != 1)
    result = tuple(y if x == 1 else x for x, y in zip(a.shape, b.shape, strict=True))
    # An axis that the user added just before is where the mistake is.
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
