"""Which steps of the port are at fault, and what is wrong with them."""

from collections.abc import Iterator
from itertools import groupby, takewhile

import numpy as np

from .fixes import Fix, rearrangement
from .hints import relation, rescaled
from .matching import Port, key_of
from .recording import WEIGHT, ancestors
from .repairs import Repairer
from .stretch import Stretch, is_moved, is_weight, source_of
from .summaries import summary_of
from .tape import Node, Step, is_float

_CUTS = {"slice", "split", "chunk", "unbind", "unstack"}  # as JAX and PyTorch call them


def finding(stretch: Stretch) -> Fix | None:
    """A fix that was tried, or else what can be seen in the difference."""
    port, difference, node = stretch.port, stretch.difference, stretch.difference.node
    if node.step and node.twin and key_of(node.twin) == key_of(difference.entry):
        wanted = port.recording.values(difference.entry)
        is_fixable = not np.array_equal(wanted, port.values_of([node])[0].best)
        if is_fixable and (fix := rearrangement(port, node, wanted, node.step)):
            return fix._replace(text=f"fix: they agree if {fix.text}.")
    elif stretch.start:
        repairer = Repairer(stretch)
        if not difference.is_slight and (fix := repairer.fix()):
            return fix
        if seen := _seen(stretch, repairer):
            return seen
    text = relation(difference.ours, difference.theirs, port.nearness / 20)
    return Fix([], f"Your {difference.name} {text}.") if text else None


def _seen(stretch: Stretch, repairer: Repairer) -> Fix | None:
    """A simple relation between the first arrays that are lost on either side."""
    feeding = [y for x in stretch.start[:1] for y in x.inputs if y.is_activation]
    goals = [x for x in stretch.goals if x.summary][:3]
    # The mean of an array that is already wrong may be off by a constant, and is not the cause.
    for entry in (x for x in goals if x.size >= goals[0].size):
        theirs = stretch.port.recording.values(entry)
        nodes = [x for x in stretch.start if x.size == entry.size and not is_moved(x)][:4]
        # On one line, the last array is the likeliest to be meant as the reference's.
        lines = groupby(nodes, lambda x: x.made_by.lines[:1])
        nodes = [x for _, run in lines for x in reversed(list(run))]
        for node in (x for x in (*nodes, *feeding) if x in repairer.values and x.step):
            ours = repairer.values[node]
            text = relation(ours, theirs, stretch.port.nearness / 20)
            # An array that agrees may also be a multiple of a step in the reference's formula.
            if text and (node in nodes or repairer.helps(node, rescaled(ours, theirs))):
                return Fix([node.made_by], f"Your {node.shape} array {text}.")
    return None


def suspects(stretch: Stretch) -> Iterator[Step | None]:
    """The steps that may be at fault, the likeliest first."""
    start, lost = stretch.start, set(stretch.nodes)
    first = next(
        (x for x in start if not is_moved(x)), start[0] if start else stretch.difference.node
    )
    line = first.step.lines[:1] if first.step else []
    on_the_line = [x for x in start if x.made_by.lines[:1] == line][:6] or [first]
    inputs = [y for x in (*start[:1], *on_the_line) for y in x.inputs if y not in start]
    # A table of positions or a mask is suspect if it agrees nowhere on its way.
    tables = ancestors(
        (x for x in inputs if not x.is_activation and x.size > 1), lambda x: x.is_activation
    )
    is_vouched_for = any(x.twin and is_float(x.aval) and x.size > max(x.shape) for x in tables)
    computed = [x for x in tables if x in lost and x.step and x.size > 1 and not is_moved(x)]
    computed = [x for x in computed if x.operation != "iota" and not _is_of_weights(x)]
    yield from (x.step for x in computed[:1] if not is_vouched_for)
    agreeing = sorted((x for x in inputs if x.is_activation), key=lambda x: -x.number)
    yield from _without_bias(stretch)
    # Both cut up an array that agrees, and the pieces differ.
    if any(entry.origin.operation in _CUTS for entry in stretch.entries[:1]):
        yield from (x.step for x in start[:1] if x.operation in _CUTS)
    yield from (x.step for x in takewhile(is_moved, start) if _is_misplaced(x, stretch.port))
    yield first.step
    yield from (x.step for x in start[:1])
    # An operation that is missing belongs on the line of the last agreement.
    yield from (x.step for x in (*agreeing[:1], *computed, *start, *agreeing, *stretch.nodes))
    yield from (x.step for x in reversed(ancestors([stretch.difference.node])) if not start)


def _without_bias(stretch: Stretch) -> Iterator[Step | None]:
    """Half of a fused layer agrees, and no weight comes next: its bias or scale is missing."""
    layers = [x for x in stretch.entries if x.parts and any(y.origin is WEIGHT for y in x.inputs)]
    halves = {x.parts[-1] for x in layers}
    for node in stretch.start:
        for half in (x for x in node.inputs if x.twin in halves):
            if not any(is_weight(x) and x.size < half.size for x in node.inputs):
                yield source_of(half).step


def _is_misplaced(node: Node, port: Port) -> bool:
    """Whether it was joined from pieces, and has a reference's values in no layout of them."""
    if node.operation not in ("concatenate", "stack"):
        return False
    summary = summary_of(np.asarray(port.values_of([node])[0].best))
    return bool(summary and port.recording.alike(summary, port.nearness / 100))


def _is_of_weights(node: Node) -> bool:
    return not node.is_from_integers and all(is_weight(x) or x.size == 1 for x in node.inputs)
