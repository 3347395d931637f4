"""`report.mixing`: a proof that the indices along an axis do not affect each other.

The program is run on taints instead of numbers. A node mixes if an element of its result depends on
several indices, if it is not understood, or if it leaves the indices of a result out of place.
"""

from collections.abc import Sequence
from difflib import get_close_matches

import numpy as np

from ..._core.errors import ShapeError
from ..._core.symbolic import is_symbolic
from ..reading.graph import Graph, Loop, Node, Value
from .constants import Constants
from .layout import Layout
from .taints import (
    CLEAN,
    MIXED,
    Taint,
    clean,
    compact,
    concatenated,
    is_unknown,
    joined,
    laid_along,
    taints_after,
)


def nodes_that_mix(graph: Graph, name: str) -> set[Node]:
    taints = _argument_taints(graph, name)
    count = max(taint.size for taint in taints.values())
    interpreter, live = _Interpreter(graph, taints), _live_nodes(graph)
    interpreter.run(0, len(graph.nodes))
    return (interpreter.mixing & live) | Layout(graph, live, taints, count).faults()


def _argument_taints(graph: Graph, name: str) -> dict[Value, Taint]:
    taints: dict[Value, Taint] = {}
    for value, argument in zip(graph.arguments, graph.inputs, strict=True):
        if any(map(is_symbolic, value.shape)):
            raise ShapeError(
                f"mixing needs concrete sizes, but an argument has shape {value.shape}. Audit it "
                "with a number for each symbol."
            )
        for axis, (own, size) in enumerate(zip(argument.names, value.shape, strict=False)):
            if name and own == name and size > 1:
                if value in taints:
                    raise ShapeError(
                        f"two axes of an argument of shape {value.shape} are named {name!r}, so "
                        "its entries belong to no one index. Write _ for one of them."
                    )
                taints[value] = laid_along(np.arange(size, dtype=np.int32), axis, len(value.shape))
    if taints:
        return taints
    names = sorted({own for argument in graph.inputs for own in argument.names} - {""})
    if name in names:
        raise ShapeError(
            f"the axis {name!r} has fewer than 2 indices, so nothing could mix along it. Audit "
            "with a size of 2 or more."
        )
    close = "".join(f" Did you mean {x!r}?" for x in get_close_matches(str(name), names, 1))
    raise ShapeError(
        f"no argument has an axis named {name!r}; the names are {names}.{close} Name the axes of "
        'an argument as in jrs.audit(fn, jrs.named(x, "b t d")).'
    )


class _Interpreter:
    """Runs the graph on taints. It adds to `taints`, and collects the nodes that mix."""

    def __init__(self, graph: Graph, taints: dict[Value, Taint]) -> None:
        self.graph = graph
        self.taints = taints
        self.mixing: set[Node] = set()
        self._constants = Constants()

    def read(self, value: Value) -> Taint:
        taint = self.taints.get(value)
        return clean(len(value.shape)) if taint is None else taint

    def write(self, node: Node, value: Value, taint: Taint, fallback: Taint | None = None) -> None:
        """Store the taint of `value`, and record `node` if it mixes.

        Mixed elements then get the taint `fallback`, so that later nodes that mix are found too.
        """
        if (taint == MIXED).any():
            self.mixing.add(node)
            taint = np.where(taint == MIXED, CLEAN if fallback is None else fallback, taint)
        if (taint == CLEAN).all():
            self.taints.pop(value, None)
        else:
            self.taints[value] = compact(np.asarray(taint, np.int32))

    def run(self, start: int, stop: int) -> None:
        while start < stop:
            node = self.graph.nodes[start]
            if node.name == "loop":
                self._loop(start + 1, node.params)
                start = node.params.stop
            else:
                if not node.name.startswith("loop_"):
                    self._apply(node)
                start += 1

    def _apply(self, node: Node) -> None:
        if self.taints.keys().isdisjoint(node.inputs):
            for value in node.outputs:
                self.taints.pop(value, None)
            return
        if is_unknown(node):
            self.mixing.add(node)
        results = taints_after(node, [*map(self.read, node.inputs)], self._constants.elements)
        for value, taint in zip(node.outputs, results, strict=True):
            alike = (x for x in node.inputs if x.shape == value.shape and x in self.taints)
            self.write(node, value, taint, next(map(self.read, alike), None))

    def _loop(self, start: int, loop: Loop) -> None:
        nodes = [node for node in self.graph.nodes[start : loop.stop] if node.params is loop]
        carries, items, stacks = (
            [node for node in nodes if node.name == name]
            for name in ("loop_carry", "loop_item", "loop_stack")
        )
        for node in carries:
            self.write(node, node.output, self.read(node.inputs[0]))
        # Only a scan over the named axis is run iteration by iteration. Others run to a fixed
        # point.
        is_along = any(self.read(node.inputs[0]).shape[0] > 1 for node in items)
        iterations = range(loop.length or 0) if is_along else range(1)
        stacked: list[list[Taint]] = [[] for _ in stacks]
        for iteration in iterations[::-1] if loop.is_reversed else iterations:
            for node in items:
                taint = self.read(node.inputs[0])
                self.write(node, node.output, np.asarray(taint[iteration % len(taint)]))
            self.run(start, loop.stop)
            while not is_along and self._feed_back(loop, carries, replaces=False):
                self.run(start, loop.stop)
            for node, pieces in zip(stacks, stacked, strict=True):
                pieces.append(self.read(node.inputs[0])[None])
            if is_along:
                self._feed_back(loop, carries, replaces=True)
        for node, pieces in zip(stacks, stacked, strict=True):
            pieces = pieces[::-1] if loop.is_reversed else pieces
            self.write(node, node.output, concatenated(pieces, [1] * len(pieces), 0))

    def _feed_back(self, loop: Loop, carries: Sequence[Node], *, replaces: bool) -> bool:
        """Pass each carry's taint to the next iteration, and return whether any changed."""
        changed = False
        following = [self.read(new) for _, new in loop.feedback]
        for node, new in zip(carries, following, strict=True):
            old = self.read(node.output)
            self.write(node, node.output, new if replaces else joined(old, new), old)
            changed |= bool((self.read(node.output) != old).any())
        return changed


def _live_nodes(graph: Graph) -> set[Node]:
    """The nodes that reach a result, or that have an effect outside the program."""
    following = {
        old: new for node in graph.nodes if node.name == "loop" for old, new in node.params.feedback
    }
    live = {
        node
        for node in graph.nodes
        if node.signature is None and node.equation is not None and node.equation.effects
    }
    pending = graph.results + [x for node in live for x in node.inputs]
    for value in pending:
        if value.producer and value.producer not in live:
            live.add(value.producer)
            pending += [*value.producer.inputs, *filter(None, [following.get(value)])]
    return live
