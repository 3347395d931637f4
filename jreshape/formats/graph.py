"""A loaded model: nodes in order, run on JAX or NumPy arrays.

Shape tensors stay in NumPy, so they are still known under `jit`, and nothing runs at load.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ..algebra.admit import MAX_RANK
from ..algebra.errors import ShapeError, explained
from ..algebra.symbolic import is_symbolic, same_count
from ..arrays.inputs import Array, as_array, is_eager

Declared: TypeAlias = tuple[int | None, ...] | None  # None stands for any size, or any shape


@dataclass(frozen=True)
class Node:
    label: str
    inputs: tuple[str, ...]
    output: str
    function: Callable[..., Array]


def as_function(
    label: str,
    inputs: Sequence[tuple[str, Declared]],
    constants: Mapping[str, np.ndarray],
    nodes: Sequence[Node],
    outputs: Sequence[str],
) -> Callable[..., Any]:
    names = [name for name, _ in inputs]
    last_reader = _check_wiring([*names, *constants], nodes, outputs)

    def model(*arrays: Array) -> Any:
        if len(arrays) != len(names):
            listed = ", ".join(map(repr, names))
            raise ShapeError(
                f"{label} takes {len(names)} input{'s' * (len(names) != 1)} ({listed}), "
                f"got {len(arrays)}."
            )
        values = dict(constants)
        for (name, declared), array in zip(inputs, arrays, strict=True):
            with explained(f"input {name!r} of {label}"):
                values[name] = _admit_input(array, declared)
        for position, node in enumerate(nodes):
            operands = [values[name] for name in node.inputs]
            for name in node.inputs:
                if last_reader[name] == position:  # or a long graph would hold every result
                    values.pop(name, None)
            with explained(f"in {node.label}"):
                values[node.output] = node.function(*operands)
        results = tuple(_without_symbols(values[name]) for name in outputs)
        return results[0] if len(results) == 1 else results

    return model


def node_as_function(node: Node) -> Callable[..., Any]:
    """Inputs go by position, even where the node reads one name twice."""
    names = tuple(
        f"{name}#{i}" if name in node.inputs[:i] else name for i, name in enumerate(node.inputs)
    )
    alone = Node(node.label, names, node.output, node.function)
    return as_function(node.label, [(name, None) for name in names], {}, [alone], [node.output])


def _check_wiring(
    given: list[str], nodes: Sequence[Node], outputs: Sequence[str]
) -> dict[str, int]:
    """The position of the last node to read each name."""
    last_reader = dict.fromkeys(given, -1)
    for position, node in enumerate(nodes):
        for name in node.inputs:
            if name not in last_reader:
                raise ShapeError(f"{node.label} reads {name!r}, which nothing before it defines.")
            last_reader[name] = position
        last_reader.setdefault(node.output, -1)
    if not outputs:
        raise ShapeError("the model has no outputs.")
    for name in outputs:
        if name not in last_reader:
            raise ShapeError(f"nothing defines the output {name!r}.")
        last_reader[name] = len(nodes)
    return last_reader


def _admit_input(value: Any, declared: Declared) -> Array:
    x = as_array(value)
    if declared is not None and not (
        len(declared) == x.ndim
        and all(a is None or same_count([a], [b]) for a, b in zip(declared, x.shape, strict=True))
    ):
        raise ShapeError(f"the model declares the shape {declared}, got {x.shape}.")
    # Under jit, any operation on a closed-over JAX array would turn it into a tracer.
    closed_over = not is_eager() and not isinstance(x, jax.core.Tracer)
    if closed_over and x.size <= MAX_RANK and jnp.issubdtype(x.dtype, jnp.number):
        return np.asarray(x)
    return x


def _without_symbols(x: Array) -> Array:
    has_symbols = isinstance(x, np.ndarray) and x.dtype == object and any(map(is_symbolic, x.flat))
    return jnp.array(x.tolist()) if has_symbols else x
