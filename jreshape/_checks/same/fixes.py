"""Putting a change that was tried with success into words: at which line, and by which pattern."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ..._core.errors import ShapeError
from ..._run.arrays import NumPyArray
from ..rounding import distance
from .layouts import Dims, Layout, transposes
from .lines import Line
from .matching import Port
from .naming import names_on_line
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
    """`steps` are those to blame, the likeliest first. Only a rearrangement has a `repair`.

    A fix `is_doubtful` if it works, but scrambles an array that was laid out as the reference's.
    """

    steps: list[Step]
    text: str
    repair: Repair | None = None
    is_doubtful: bool = False
    weight: Node | None = None  # the weight that it changes


class _Option(NamedTuple):
    """The port would be right if the line of `step` rearranged `source` by `layout`.

    Attributes:
        axes: How many axes the line works with now.
        scrambles: Whether its result has the axes of one of the reference's arrays, and would not.
    """

    step: Step
    source: Node
    layout: Layout | None
    axes: int
    ending: str
    scrambles: bool = False

    @property
    def doubt(self) -> tuple[bool, int]:
        """A pattern that needs more names than the line has is seldom what the user meant."""
        more_names = max(len(self.layout.factors) - self.axes, 0) if self.layout else 0
        return self.scrambles, more_names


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
    options = [*_options(port, node, wanted)]
    steps = [option.step for option in options]
    if best := min((x for x in options if x.layout), key=lambda x: x.doubt, default=None):
        assert best.layout
        fix = _fix([best.step, *steps], _noun(best.source), best.layout, best.ending)
        return fix._replace(is_doubtful=best.scrambles)
    now = np.asarray(port.values_of([node])[0].best).astype(wanted.dtype)
    # Axes of 4 and 10 that should be 10 and 4 have no pattern, until one side is flat.
    for source, target, noun, ending in [
        (now, wanted, _noun(node), ""),
        (now.ravel(), wanted, f"{_noun(node)}, flattened,", ""),
        (now, wanted.ravel(), _noun(node), ", and given its shape again"),
    ]:
        if found := _layout(source, target):
            return _fix([*steps, _where_moved(node, user)], noun, found, ending)
    return None


def _options(port: Port, node: Node, wanted: NumPyArray) -> Iterator[_Option]:
    """What each line that rearranges this array would have to do, the likeliest first."""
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

    def suspicion(run: list[int]) -> tuple[bool, int]:
        return any(chain[n].operation == "transpose" for n in run), run[0]

    lines = groupby(range(1, len(chain)), lambda n: chain[n].made_by.lines[:1])
    runs = [list(run) for line, run in lines if line]
    for run in sorted(runs, key=suspicion, reverse=True):
        if any(chain[n].operation in ("reshape", "transpose") for n in run):
            first, right = run[0], right_values(run[-1])
            layout = _layout(now[first - 1], right)
            axes = max(sum(size > 1 for size in chain[n].shape) for n in (first - 1, *run))
            scrambles = _has_their_axes(port, now[run[-1]]) and not _has_their_axes(port, right)
            step, source = chain[first].made_by, chain[first - 1]
            yield _Option(step, source, layout, axes, " instead", scrambles)
    if chain[0].operation in ("tile", "concatenate", "gather") and not is_weight(chain[0]):
        layout = _layout(now[0], right_values(0))  # Repeating an axis gives it one more factor.
        yield _Option(
            chain[0].made_by, chain[0], layout, sum(n > 1 for n in chain[0].shape) + 1, ""
        )


def _has_their_axes(port: Port, x: NumPyArray) -> bool:
    """Whether `x` is an array of the reference, with at most its axes in another order."""
    allowed = port.nearness * np.abs(x).max()
    turned = (y for twin in port.twins_of(x) for y in transposes(np.asarray(twin.kept), x.shape))
    return any(distance(x, y).max() <= allowed for y in turned)


def _layout(a: NumPyArray, b: NumPyArray) -> Layout | None:
    with suppress(ShapeError):
        return find_layout(a, b)
    return None


def _fix(steps: list[Step], noun: str, layout: Layout, ending: str) -> Fix:
    line = next(iter(steps[0].lines), Line("", 0))
    pattern, sizes = layout.pattern(names_on_line(line, layout.source, layout.target))
    how = ", ".join([f'"{pattern}"', *(f"{name}={size}" for name, size in sizes.items())])
    is_undone = ending == " instead" and len(set(pattern.split(" -> "))) == 1
    text = "is not rearranged on this line" if is_undone else f"is rearranged by {how}{ending}"
    return Fix(steps, f"the {noun} {text}", Repair(*line, pattern, sizes))
