"""Putting a change that was tried with success into words: at which line, and by which pattern."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ..._core.errors import ShapeError
from ..._run.arrays import NumPyArray
from .layouts import Dims, Layout
from .lines import Line
from .matching import Port
from .patterns import find_layout
from .stretch import is_moved, is_weight
from .tape import Node, Step, Value, is_rearrangement


class Repair(NamedTuple):
    """A rearrangement with which the port agrees with its reference past this line."""

    file: str
    line: int
    pattern: str
    sizes: dict[str, int]


class Fix(NamedTuple):
    """`steps` are those to blame, the likeliest first. Only a rearrangement has a `repair`."""

    steps: list[Step]
    text: str
    repair: Repair | None = None


def _noun(node: Node) -> str:
    return f"{node.shape} {'weight' if is_weight(node) else 'array'}"


def _where_moved(node: Node, user: Step) -> Step:
    return node.step if node.step and is_moved(node) and not is_weight(node) else user


def reversal(node: Node, axes: Dims, user: Step) -> Fix:
    listed = f"{'axes' if axes[1:] else 'axis'} {' and '.join(map(str, axes))}"
    return Fix([_where_moved(node, user)], f"the {_noun(node)} is reversed along {listed}")


def exchange(node: Node, other: Node, user: Step) -> Fix:
    """Two arrays were mixed up where they were cut from one, or else where they were computed."""
    steps = []
    for x in sorted((node, other), key=lambda x: x.number):
        while is_rearrangement(x) or x.operation in ("broadcast_in_dim", "tile"):
            x = x.inputs[0]
        steps.append(x.step if x.step and not is_weight(x) else user)
    return Fix(steps, f"the {_noun(node)} changes places with the other one of its shape")


def rearrangement(port: Port, node: Node, wanted: NumPyArray, user: Step) -> Fix | None:
    """The line and the pattern that make `node` into `wanted`. `user` is the step that needs it."""
    options = [*_instead_of_lines(port, node, wanted)]
    steps = [step for step, _, _ in options]
    # The line to blame is the one where the simplest pattern would do.
    if fitting := [(step, source, layout) for step, source, layout in options if layout]:
        step, source, layout = min(fitting, key=lambda option: len(option[2].factors))
        return _fix([step, *steps], _noun(source), layout, " instead")
    now = np.asarray(port.values_of([node])[0].best).astype(wanted.dtype)
    for x, noun in [(now, _noun(node)), (now.ravel(), f"{_noun(node)}, flattened,")]:
        if found := _layout(x, wanted):
            return _fix([*steps, _where_moved(node, user)], noun, found, "")
    return None


def _instead_of_lines(
    port: Port, node: Node, wanted: NumPyArray
) -> Iterator[tuple[Step, Node, Layout | None]]:
    """Each line that rearranges this array, with its input and what it should do with that."""
    chain = [node]
    while is_rearrangement(chain[0]):
        chain.insert(0, chain[0].inputs[0])
    while len(chain[-1].users) == 1 and is_rearrangement(chain[-1].users[0].results[0]):
        chain.append(chain[-1].users[0].results[0])
    now = [np.asarray(x.best).astype(wanted.dtype) for x in port.values_of(chain)]
    (last,) = port.values_of(chain[-1:], lambda x, value: Value(wanted) if x is node else value)

    def right_values(position: int) -> NumPyArray:
        """What the chain must have here, for the rest of it to end with the right array."""
        origins = np.arange(node.size).reshape(chain[position].shape)
        for later in chain[position + 1 :]:
            (origins,) = port.machine.results_of(later.made_by, [origins])
        values = np.empty(node.size, wanted.dtype)
        values[np.ravel(origins)] = np.ravel(last.best)
        return values.reshape(chain[position].shape)

    def doubt(run: list[int]) -> tuple[bool, int]:
        return any(chain[n].operation == "transpose" for n in run), run[0]

    lines = groupby(range(1, len(chain)), lambda n: chain[n].made_by.lines[:1])
    runs = [list(run) for line, run in lines if line]
    for run in sorted(runs, key=doubt, reverse=True):
        if any(chain[n].operation in ("reshape", "transpose") for n in run):
            layout = _layout(now[run[0] - 1], right_values(run[-1]))
            yield chain[run[0]].made_by, chain[run[0] - 1], layout


def _layout(a: NumPyArray, b: NumPyArray) -> Layout | None:
    with suppress(ShapeError):
        return find_layout(a, b)
    return None


def _fix(steps: list[Step], noun: str, layout: Layout, ending: str) -> Fix:
    pattern, sizes = layout.pattern()
    how = ", ".join([f'"{pattern}"', *(f"{name}={size}" for name, size in sizes.items())])
    line = next(iter(steps[0].lines), Line("", 0))
    return Fix(steps, f"the {noun} is rearranged by {how}{ending}", Repair(*line, pattern, sizes))
