"""Trying the arrays that feed the lost stretch in other layouts, until the port agrees again.

A wrong layout keeps its values, so it still matches. The next operation is the one that differs.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate, combinations, islice, pairwise, permutations, product
from operator import mul
from typing import NamedTuple, TypeAlias

import numpy as np

from ..._core.errors import ShapeError
from ..._run.arrays import NumPyArray
from .layouts import Layout
from .lines import Line
from .matching import anchored, is_rearrangement, key_of
from .patterns import find_layout
from .recording import Entry, summary_of
from .stretch import Stretch, has_weights, is_activation, is_moved, is_weight
from .tape import Node, Step, Value, ancestors

# It gives an array's elements in another order, and raises ValueError if it does not apply.
Reorder: TypeAlias = Callable[[NumPyArray], NumPyArray]

_TRIALS, _ELEMENTS, _LONG_TRIALS = 600, 1.5e9, 8  # The search ends when any of these is used up.


class Repair(NamedTuple):
    """A rearrangement with which the port agrees with its reference past this line."""

    file: str
    line: int
    pattern: str
    sizes: dict[str, int]


class Fix(NamedTuple):
    """What was tried with success. Only a rearrangement has a `repair`."""

    step: Step
    text: str
    repair: Repair | None = None


class _Trial(NamedTuple):
    node: Node
    reorder: Reorder
    reversed_axes: tuple[int, ...] = ()


def _merged(order: tuple[int, ...], x: NumPyArray) -> NumPyArray:
    """A reshape that follows should have merged the axes in this order."""
    return x.transpose(order).reshape(x.shape)


def _split(order: tuple[int, ...], x: NumPyArray) -> NumPyArray:
    """The reshape before should have split the axes off in this order."""
    return x.reshape(x.transpose(order).shape).transpose(np.argsort(order))


def _swapped(axis: int, sizes: tuple[int, ...], x: NumPyArray) -> NumPyArray:
    """One axis has four factors, of which the middle two change places."""
    factored = x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])
    return factored.swapaxes(axis + 1, axis + 2).reshape(x.shape)


def _orders(shape: Sequence[int]) -> list[tuple[int, ...]]:
    """The transposes that move elements, those that move the fewest and the last axes first."""
    axes = [axis for axis, size in enumerate(shape) if size > 1][-6:]
    moves = (dict(zip(axes, order, strict=True)) for order in permutations(axes))
    orders = [tuple(move.get(axis, axis) for axis in range(len(shape))) for move in moves]
    return sorted(orders, key=lambda x: (x[:1] != (0,), sum(b != a + 1 for a, b in pairwise(x))))


def _is_regrouping(node: Node) -> bool:
    """Whether it is a reshape that splits or merges axes."""
    sizes = ([n for n in x.shape if n > 1] for x in (node, *node.inputs[:1]))
    return node.operation == "reshape" and next(sizes) != next(sizes)


def _descendants(nodes: Iterable[Node], among: Iterable[Node]) -> dict[Node, None]:
    sources, found = set(nodes), dict[Node, None]()
    for node in among:
        if node not in sources and any(x in sources or x in found for x in node.inputs):
            found[node] = None
    return found


class Repairer:
    def __init__(self, stretch: Stretch) -> None:
        self._stretch, self._port = stretch, stretch.port
        self._twins = cache(self._twins_of)
        start = stretch.start
        feeding = dict.fromkeys(x for node in start for x in node.inputs if x not in start)
        self._feeding = sorted((x for x in feeding if x.size >= 4), key=lambda x: not is_weight(x))
        earlier = [y for x in self._feeding if not is_weight(x) for y in self._rearranged_before(x)]
        self._sites = list(dict.fromkeys([*self._feeding, *earlier, *start]))
        first = min((x.number for x in self._sites if is_activation(x) and x.step), default=0)
        between = _descendants(self._sites, ancestors(start, lambda x: x.number < first))
        self._region = sorted({*between, *start}, key=lambda x: x.number)
        needed = list({*self._sites, *self._region, *(y for x in self._region for y in x.inputs)})
        values = self._port.values_of(needed, only="narrow")
        self.values = {x: Value(value.narrow) for x, value in zip(needed, values, strict=True)}

    @staticmethod
    def _rearranged_before(node: Node) -> list[Node]:
        """The last rearrangements on the way to `node`, with the arrays that they start from."""
        chain = [node]
        while len(chain) < 12 and not has_weights(chain[-1]):
            if not (inputs := [x for x in chain[-1].inputs if x.is_data and x.size >= 4]):
                break
            chain.append(max(inputs, key=lambda x: (x.size, x.number)))
        return [y for x in chain if is_rearrangement(x) for y in (x, x.inputs[0])]

    def _twins_of(self, summary: object) -> list[Entry]:
        recording = self._port.recording
        return sorted(recording.alike(summary, self._port.nearness / 100), key=lambda x: -x.number)  # type: ignore[arg-type]

    def _as_twin(self, which: int, order: tuple[int, ...], x: NumPyArray) -> NumPyArray:
        """The same values as the reference has them, with their axes in this order."""
        summary = summary_of(x)
        if not summary or which >= len(twins := self._twins(summary)):
            raise ValueError
        theirs = self._port.recording.values(twins[which])
        return theirs.transpose(order).reshape(x.shape).astype(x.dtype)

    def _trials(self) -> Iterator[_Trial]:
        """First the reference's own layouts, and then the usual mistakes."""

        def cuts(shape: Iterable[int]) -> set[int]:
            return {1, *accumulate(shape, mul)}

        known = [x for x in self._sites if x not in self._stretch.start]
        for node in known:
            summary = summary_of(np.asarray(self.values[node].narrow))
            for which, twin in enumerate(self._twins(summary)[:3] if summary else ()):
                for order in _orders(twin.shape):
                    ours, theirs = cuts(node.shape), cuts(twin.shape[axis] for axis in order)
                    if ours <= theirs or theirs <= ours:
                        yield _Trial(node, partial(self._as_twin, which, order))
        for node in self._feeding:
            axes = [axis for axis, size in enumerate(node.shape) if size > 1]
            for some in (*combinations(axes, 1), *pairwise(axes)):
                yield _Trial(node, partial(np.flip, axis=some), some)
        for node in filter(_is_regrouping, self._sites):
            yield from (_Trial(node, partial(_split, x)) for x in _orders(node.shape)[1:25])
            if (source := node.inputs[0]) in self.values:
                yield from (
                    _Trial(source, partial(_merged, x)) for x in _orders(source.shape)[1:25]
                )
        shapes = [x.shape for x in (*self._sites, *self._stretch.goals)]
        sizes = sorted({2, 3, *(n for shape in shapes for n in shape[1:] if n > 1)})
        for node in filter(is_activation, self._sites):
            if node in self._feeding or any(x.operation in ("slice", "split") for x in node.users):
                for axis, length in reversed(list(enumerate(node.shape))):
                    for factors in _factors(length, sizes):
                        yield _Trial(node, partial(_swapped, axis, factors))

    def fix(self) -> Fix | None:
        goals = [x for x in self._stretch.goals if x.summary]
        goals = [x for x in goals if not any(self._reached(y, [x]) for y in self.values.values())]
        tried, elements, long_trials = set(), 0, 0
        for trial in islice(self._trials(), _TRIALS):
            before = np.asarray(self.values[trial.node].narrow)
            after = _reordered(trial.reorder, before)
            key = trial.node, hash(after.ravel()[:: 1 + after.size // 4099].tobytes())
            if key in tried or np.array_equal(after, before):
                continue
            tried.add(key)
            for group in self._groups(trial.node):
                change = partial(_changed, group, trial.reorder)
                moved = _descendants(group, self._region)
                is_start = lambda x, moved=moved: x in self.values and x not in moved  # noqa: E731
                replay = self._port.machine.replay(
                    list(moved), is_start, self.values.__getitem__, change, "narrow"
                )
                elements += sum(x.size for x in moved)
                if any(self._reached(value, goals) for _, value in replay):
                    long_trials += 1
                    if self._lasts(group, change) and (fix := self._described(trial, after)):
                        return fix
            if elements > _ELEMENTS or long_trials >= _LONG_TRIALS:
                break
        return None

    def _reached(self, value: Value, goals: list[Entry]) -> bool:
        """A quick test of whether this may be one of the arrays that the port lacked."""
        alike = [x.summary for x in goals if x.summary and x.size == np.size(value.narrow)]
        summary = summary_of(np.asarray(value.narrow)) if alike else None
        within = self._port.nearness / 20
        return bool(summary and any(summary.distance(x) <= within for x in alike))

    def _groups(self, node: Node) -> list[frozenset[Node]]:
        """The array alone, and with those that other calls of its line make or use.

        Queries and keys, for example, agree again only once both are split rightly.
        """

        def roles(x: Node) -> set[object]:
            made = [(x.step.instruction, x.step.results.index(x))] if x.step else []
            return {*made, *((s.instruction, -1 - s.operands.index(x)) for s in x.users[:1])}

        others = [x for x in self._sites if len(x.shape) == len(node.shape) and x is not node]
        groups = [{x for x in others if role in roles(x)} for role in roles(node)]
        return list(dict.fromkeys(frozenset([node, *group]) for group in [set(), *groups]))

    def _lasts(self, group: frozenset[Node], change: Callable[[Node, Value], Value]) -> bool:
        """Whether they agree to the result, past two more layers, or to the line's next call."""
        port = self._port
        moved = _descendants(group, (x for step in port.steps for x in step.results))
        layers = dict.fromkeys(group, -int(any(map(is_weight, group))))
        for node in moved:
            layers[node] = max(layers[x] for x in node.inputs if x in layers) + has_weights(node)
        users = {step for x in group for step in (x.step, *x.users) if step}
        instructions = {step.instruction for step in users if step.lines}
        agreeing: dict[Node, Entry] = {}

        def matched(node: Node, value: Value) -> Value:
            if node not in moved:
                return change(node, value)
            if is_rearrangement(node):
                agreeing.update({node: agreeing[x] for x in node.inputs[:1] if x in agreeing})
            elif (found := port.find(node, value)) and found.agrees:
                if key_of(found.match.entry) not in port.agreed:
                    agreeing[node] = found.match.entry
                return anchored(value, found) if found.can_replace else value
            return value

        targets = [x for x in moved if layers[x] <= 3]
        for node, _ in port.replay(targets, matched, anew=moved.__contains__):
            if node in agreeing:
                is_called_again = any(
                    x.instruction in instructions and x not in users for x in node.users
                )
                if layers[node] >= 2 or is_called_again or node is self._stretch.difference.node:
                    return True
        return False

    def _described(self, trial: _Trial, after: NumPyArray) -> Fix | None:
        node = trial.node
        if trial.reversed_axes:
            step = node.step if node.step and not is_weight(node) else self._user(node)
            axes = " and ".join(map(str, trial.reversed_axes))
            return Fix(step, f"the {_noun(node)} is reversed along axis {axes}")
        return rearranged(self._stretch, node, after, self._user(node))

    def _user(self, node: Node) -> Step:
        return next((x for x in node.users if x.results[0] in self._region), node.users[0])


def _factors(length: int, sizes: list[int]) -> Iterator[tuple[int, ...]]:
    """Ways to see an axis as heads, halves, or the three parts of a fused projection."""
    for a in (n for n in sizes if length % n == 0 and n < length):
        yield from [(1, a, -1, 1), (1, -1, a, 1)]
    for a, b in product((2, 3), sizes):
        if length % (a * b) == 0 and a * b < length:
            yield from [(1, a, b, -1), (1, b, a, -1), (1, a, -1, b), (1, -1, a, b)]
        if length % b == 0 and b % a == 0 and a < b < length:
            yield from [(-1, a, b // a, 1), (-1, b // a, a, 1)]


def _reordered(reorder: Reorder, x: NumPyArray) -> NumPyArray:
    with suppress(ValueError):
        return reorder(x)
    return x


def _changed(group: frozenset[Node], reorder: Reorder, node: Node, value: Value) -> Value:
    return Value(_reordered(reorder, np.asarray(value.narrow))) if node in group else value


def _noun(node: Node) -> str:
    return f"{node.shape} {'weight' if is_weight(node) else 'array'}"


def rearranged(stretch: Stretch, node: Node, wanted: NumPyArray, user: Step) -> Fix | None:
    """Say at which line, and by which pattern, `node` becomes `wanted`."""
    port, chain = stretch.port, [node]
    while is_rearrangement(chain[0]):
        chain.insert(0, chain[0].inputs[0])
    while len(chain[-1].users) == 1 and is_rearrangement(chain[-1].users[0].results[0]):
        chain.append(chain[-1].users[0].results[0])
    # The fault is likeliest where axes were last split or merged, or else transposed.
    moves = [x for x in chain[1:] if x.operation in ("reshape", "transpose") and x.step.lines]
    blamed = max(moves, key=lambda x: (_is_regrouping(x), x.number), default=None)
    step = (
        blamed.step
        if blamed
        else node.step
        if node.step and not is_weight(node) and is_moved(node)
        else user
    )
    ways = [(node, node, "the {} is rearranged by {}")]
    if blamed:
        own = [n for n, x in enumerate(chain) if n and x.step.lines[:1] == step.lines[:1]]
        first, last = chain[own[0] - 1], chain[max(own[-1], chain.index(node))]
        ways.insert(0, (first, last, "the {} is rearranged by {} instead"))
    for source, target, wording in ways:
        before = np.asarray(port.values_of([source])[0].best)
        change = lambda x, value: Value(wanted) if x is node else value  # noqa: E731
        after = wanted if target is node else np.asarray(port.values_of([target], change)[0].best)
        before = before.astype(after.dtype)
        for x, note in [(before, ""), (before.ravel(), ", flattened,")]:
            if (note and target is not node) or not (layout := _layout(x, after)):
                continue
            pattern, sizes = layout.pattern()
            how = ", ".join([f'"{pattern}"', *(f"{name}={n}" for name, n in sizes.items())])
            line = next(iter(step.lines), Line("", 0))
            text = wording.format(_noun(source) + note, how)
            return Fix(step, text, Repair(*line, pattern, sizes))
    return None


def _layout(a: NumPyArray, b: NumPyArray) -> Layout | None:
    with suppress(ShapeError):
        return find_layout(a, b)
    return None
