"""The elements of indices that are computed from constants alone."""

from contextlib import suppress
from math import prod
from typing import Any

import jax
import numpy as np

from ..reading.graph import Node, Value
from .taints import is_unknown

_LARGEST = 2**24  # Larger constants count as unknown, and are never computed.


class Constants:
    def __init__(self) -> None:
        self._known: dict[Value, Any] = {}

    def elements(self, value: Value) -> Any:
        """The elements of `value` as a NumPy array, or None if they are unknown."""
        needed, pending = set(), [value]
        for current in pending:
            producer = current.producer
            if current in self._known or producer in needed:
                continue
            if producer is None and current.is_concrete:
                self._known[current] = current.known
            elif producer and _is_repeatable(producer) and prod(current.shape) <= _LARGEST:
                needed.add(producer)
                pending += producer.inputs
            else:
                return None
        # What cannot be computed here, as on a mesh without devices, stays unknown.
        with suppress(Exception), jax.ensure_compile_time_eval():
            for node in sorted(needed, key=lambda node: node.index):
                primitive, params = node.equation.primitive, node.equation.params
                results = primitive.bind(*(self._known[x] for x in node.inputs), **params)
                results = results if primitive.multiple_results else [results]
                self._known.update(zip(node.outputs, results, strict=True))
            return np.asarray(self._known[value])
        return None


def _is_repeatable(node: Node) -> bool:
    """Whether evaluating `node` here gives the same results as it does when the program runs."""
    if node.equation is None or node.equation.effects or is_unknown(node):
        return False
    return node.name == "iota" or (bool(node.inputs) and not node.name.startswith("rng_"))
