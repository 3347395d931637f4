"""Trying the arrays that feed the lost stretch in other layouts, until the port agrees again.

A wrong layout keeps its values, so it still matches. The next operation is the one that differs.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import accumulate, combinations, islice
from typing import NamedTuple

import numpy as np

from ..._run.arrays import NumPyArray
from ..rounding import distance
from . import fixes, reorders
from .layouts import Dims
from .matching import anchored, key_of
from .recording import Entry, ancestors
from .reorders import Reorder, reordered
from .stretch import PRODUCTS, Stretch, has_weights, is_weight, source_of
from .summaries import SMALLEST, sample_of, summary_of
from .tape import Node, Value, is_rearrangement

_TRIALS, _ELEMENTS, _LONG_TRIALS = 600, 2e9, 10  # The search ends when any of these is used up.
_ELEMENTS_PER_TRIAL = 2e7


class _Trial(NamedTuple):
    """`reorder` may reverse axes, or exchange the array for its `partner`."""

    node: Node
    reorder: Reorder
    reversed_axes: Dims = ()
    partner: Node | None = None

    def change(self, group: Collection[Node], node: Node, value: Value) -> Value:
        return Value(reordered(self.reorder, np.asarray(value.narrow))) if node in group else value


class _Gain(NamedTuple):
    """How far the two programs agree after a trial.

    Attributes:
        products: How many more of them agree, if it does not last. Other operations would agree
            in a wrong layout too.
        lasts: Whether they agree to the result, past two more layers, or to the line's next call.
    """

    products: int
    lasts: bool


def _descendants(sources: Collection[Node], among: Iterable[Node]) -> dict[Node, None]:
    found: dict[Node, None] = {}
    for node in among:
        if node not in sources and any(x in sources or x in found for x in node.inputs):
            found[node] = None
    return found


def _first_few(nodes: Collection[Node]) -> dict[Node, None]:
    """A change that helps mostly shows at once, so a quick test computes few large arrays."""
    before = accumulate((x.size for x in nodes), initial=0)
    return {x: None for x, size in zip(nodes, before, strict=False) if size < _ELEMENTS_PER_TRIAL}


def _laid_out_before(node: Node) -> list[Node]:
    """The weight of the last layer on the way to `node`, and the rearrangements since."""
    chain = [node]
    while len(chain) < 16 and not has_weights(chain[-1]):
        inputs = [x for x in chain[-1].inputs if not is_weight(x) and x.is_data]
        if not (inputs := inputs if node.is_activation else chain[-1].inputs):
            break
        chain.append(max(inputs, key=lambda x: (x.size, x.number)))
    weights = [*filter(is_weight, chain[-1].inputs)] * has_weights(chain[-1])
    return [*weights, *(y for x in chain[::-1] if is_rearrangement(x) for y in (x.inputs[0], x))]


def _is_plain_weight(node: Node) -> bool:
    """Unlike a table that is computed from weights, such as a bias for relative positions."""
    return is_weight(node) and not source_of(node).step


class Repairer:
    """Searches for a fix.

    Attributes:
        values: Those of the arrays in and around the stretch's start, as the port is now.
    """

    def __init__(self, stretch: Stretch) -> None:
        self._stretch, self._port, start = stretch, stretch.port, stretch.start
        feeding = dict.fromkeys(x for node in start for x in node.inputs if x not in start)
        self._feeding = [x for x in feeding if x.size >= SMALLEST]
        earlier = [y for x in self._feeding if not _is_plain_weight(x) for y in _laid_out_before(x)]
        sites = dict.fromkeys([*earlier, *self._feeding, *start])
        self._sites = sorted(sites, key=lambda x: not is_weight(x))
        first = min((x.number for x in sites if x.is_activation and x.step), default=0)
        self._region = ancestors(
            start, lambda x: (x.is_activation and x.number < first) or not x.step
        )
        needed = [*{*sites, *self._region, *(y for x in self._region for y in x.inputs)}]
        values = self._port.values_of(needed, only="narrow")
        self.values = {
            x: np.asarray(y.narrow) for x, y in zip(needed, values, strict=True) if x.holds_numbers
        }
        self._starts = {x: Value(y.narrow) for x, y in zip(needed, values, strict=True)}
        self._sites = [x for x in self._sites if x in self.values and x.size >= SMALLEST]
        reached = {x for y in self.values.values() for x in self._among(stretch.goals, y)}
        self._goals = [x for x in stretch.goals if x not in reached]

    def _trials(self) -> Iterator[_Trial]:
        """First the reference's own layouts, and then the usual mistakes."""
        feeding = [x for x in self._sites if x in self._feeding]
        known = [x for x in self._sites if x not in self._stretch.start]
        for node, partner in combinations(known, 2):
            is_alike = _kind(node) == _kind(partner)
            if is_alike and not _descendants([node], self._region).keys() & {partner}:
                swap = partial(_other_of, self.values[node], self.values[partner])
                yield _Trial(node, swap, partner=partner)
        for node in known:
            options = reorders.as_the_reference_has_it(self.values[node], self._port.twins_of)
            yield from (_Trial(node, reorder) for reorder in options)
        for node in (x for x in self._sites if x.operation == "reshape"):
            yield from (_Trial(node, x) for x in reorders.split_otherwise(node.shape))
            if (source := node.inputs[0]) in self.values:
                yield from (_Trial(source, x) for x in reorders.merged_otherwise(source.shape))
        for node in (x for x in self._sites if x.operation == "transpose"):
            yield from (_Trial(node, x) for x in reorders.with_equal_axes_swapped(node.shape))
        for node in feeding:
            yield from (_Trial(node, x) for x in reorders.split_otherwise(node.shape)[:6])
            for axes in reorders.axes_to_reverse(node.shape):
                yield _Trial(node, partial(np.flip, axis=axes), axes)
        shapes = [x.shape for x in self._sites] + [x.shape for x in self._stretch.goals]
        sizes = sorted({2, 3, *(n for shape in shapes for n in shape[1:] if n > 1)})
        is_cut = [x for x in self._sites if any(y.operation in ("slice", "split") for y in x.users)]
        is_cut += [
            x.inputs[0] for x in is_cut if x.operation == "reshape" and x.inputs[0] in self.values
        ]
        for node in dict.fromkeys(x for x in (*is_cut, *feeding) if not is_weight(x)):
            yield from (_Trial(node, x) for x in reorders.with_factors_swapped(node.shape, sizes))

    def fix(self) -> fixes.Fix | None:
        """A change after which agreement lasts, or else the one after which most products agree."""
        doubtful, most, partial_fix = None, 0, None
        for trial, group, after in islice(self._promising(), _LONG_TRIALS):
            gain, also = self._gain(trial, group, group), ""
            if not gain.lasts and (later := self._later_weights(trial) - group):
                # One line that loads the weights can get all of them wrong.
                with_later = self._gain(trial, group, group | later)
                if with_later.lasts:
                    gain, also = with_later, ", and the later weights likewise"
            # A scrambled mask can turn a product into a copy, which then agrees by chance.
            is_better = gain.products > most and not trial.node.is_from_integers
            if not (gain.lasts or is_better) or not (fix := self._worded(trial, after)):
                continue
            if not gain.lasts:
                text = (
                    f"They agree a little further if {fix.text}, and then differ again. So there "
                    "may be a second fault."
                )
                most, partial_fix = gain.products, fix._replace(text=text, repair=None)
                continue
            fix = fix._replace(text=f"fix: they agree here if {fix.text}{also}.")
            if not fix.is_doubtful:
                return fix
            doubtful = doubtful or fix
        return doubtful or partial_fix

    def _promising(self) -> Iterator[tuple[_Trial, frozenset[Node], NumPyArray]]:
        """The trials that pass a quick test, with the arrays they change and the new values."""
        tried, elements = set(), 0
        for trial in islice(self._trials(), _TRIALS):
            after = reordered(trial.reorder, self.values[trial.node])
            if np.array_equal(after, self.values[trial.node]):
                continue
            for group in self._groups(trial):
                changed = {x: reordered(trial.reorder, self.values[x]) for x in group}
                samples = ((x, sample_of(y, 997).tobytes()) for x, y in changed.items())
                if (key := (trial.reversed_axes, frozenset(samples))) in tried:
                    continue
                tried.add(key)
                moved = _first_few(_descendants(group, self._region))
                elements += sum(x.size for x in moved)
                if self._reaches(self._goals, moved, partial(trial.change, group)):
                    yield trial, group, after
            if elements > _ELEMENTS:
                return

    def helps(self, node: Node, values: NumPyArray) -> bool:
        """Whether the port gets further with other values in this array."""
        goals = [x for x in self._goals if not self._among([x], values)]
        moved = _descendants([node], self._region)
        return self._reaches(goals, moved, lambda x, value: Value(values) if x is node else value)

    def _groups(self, trial: _Trial) -> list[frozenset[Node]]:
        """The array alone, and with those that other calls of its line make or use.

        Queries and keys, for example, agree again only once both are split rightly.
        """

        def roles(x: Node) -> list[object]:
            made = [(x.step.instruction, x.step.results.index(x))] if x.step else []
            return [*made, *((s.instruction, -1 - s.operands.index(x)) for s in x.users[:1])]

        if trial.partner:
            return [frozenset([trial.node, trial.partner])]
        others = [x for x in self._sites if len(x.shape) == len(trial.node.shape)]
        groups = [[x for x in others if role in roles(x)] for role in roles(trial.node)]
        groups += [[*filter(is_weight, others)]] * is_weight(trial.node)
        return [*dict.fromkeys(frozenset([trial.node, *group]) for group in [[], *groups])]

    def _among(self, entries: list[Entry], x: NumPyArray) -> list[Entry]:
        """A quick test for the entries that may have these values."""
        alike = {entry: entry.summary for entry in entries if entry.size == x.size}
        summary, within = summary_of(x) if alike else None, self._port.nearness / 20
        return [
            x for x, own in alike.items() if summary and own and summary.distance(own) <= within
        ]

    def _reaches(
        self, goals: list[Entry], moved: Collection[Node], change: Callable[[Node, Value], Value]
    ) -> bool:
        def is_start(node: Node) -> bool:
            return node in self._starts and node not in moved

        replay = self._port.machine.replay(
            [*moved], is_start, self._starts.__getitem__, change, "narrow"
        )
        return any(self._among(goals, np.asarray(y.narrow)) for x, y in replay if x in self.values)

    def _later_weights(self, trial: _Trial) -> set[Node]:
        if not is_weight(trial.node) or trial.partner:
            return set()
        layers = [*filter(has_weights, self._stretch.nodes)][:16]
        weights = [x for y in layers for x in y.inputs if is_weight(x)]
        return {x for x in weights if len(x.shape) == len(trial.node.shape)}

    def _worded(self, trial: _Trial, after: NumPyArray) -> fixes.Fix | None:
        node, fix = trial.node, None
        user = next((x for x in node.users if x.results[0] in self._region), node.users[0])
        if trial.partner:
            fix = fixes.exchange(node, trial.partner, user)
        elif trial.reversed_axes:
            fix = fixes.reversal(node, trial.reversed_axes, user)
        else:
            fix = fixes.rearrangement(self._port, node, after, user)
        return fix and fix._replace(weight=source_of(node) if is_weight(node) else None)

    def _gain(self, trial: _Trial, group: frozenset[Node], changed: frozenset[Node]) -> _Gain:
        port = self._port
        nodes = [x for step in port.steps for x in step.results]
        layers = dict.fromkeys(group, -int(is_weight(trial.node)))
        for node in _descendants(group, nodes):
            layers[node] = max(layers[x] for x in node.inputs if x in layers) + has_weights(node)
        own = {step for x in group for step in (x.step, *x.users) if step and step.lines}
        instructions, moved = {step.instruction for step in own}, _descendants(changed, nodes)
        agreeing = set()

        def matched(node: Node, value: Value) -> Value:
            if node not in moved:
                return trial.change(changed, node, value)
            if is_rearrangement(node):
                agreeing.update([node] * (node.inputs[0] in agreeing))
            elif (found := port.find(node, value)) and found.agrees:
                agreeing.update([node] * (key_of(found.match.entry) not in port.agreed))
                return anchored(value, found) if found.can_replace else value
            return value

        targets = [x for x, depth in layers.items() if depth <= 3]
        for node, _ in port.replay(targets, matched, anew=moved.__contains__):
            if node in agreeing and node in layers:
                is_next_call = any(
                    x.instruction in instructions and x not in own for x in node.users
                )
                if layers[node] >= 2 or is_next_call or node is self._stretch.difference.node:
                    return _Gain(0, lasts=True)
        return _Gain(sum(x.operation in PRODUCTS for x in agreeing), lasts=False)


def _kind(node: Node) -> object:
    """Equal for arrays that are easy to mix up, such as keys and values."""
    return node.aval, is_weight(node), node.operation


def _other_of(a: NumPyArray, b: NumPyArray, x: NumPyArray) -> NumPyArray:
    """Whichever of `a` and `b` is further from `x`."""
    return max(a, b, key=lambda y: distance(x, y).sum())
