"""Does the port differ from its reference by more than rounding? Three things can show it.

1. The compiled port's results are further from the reference's than its rounding explains.
2. So are its results step by step, where only the rounding since the last agreement counts.
3. An array inside nearly agrees, and the difference is too small to show after it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._core.errors import ShapeError
from ..._run.arrays import NumPyArray
from ..rounding import Comparison, as_float64, compared, differs, distance
from .layouts import Layout
from .machine import ROUNDINGS
from .matching import Port, key_of, progress
from .recording import Entry, ancestors
from .references import Reference
from .results import Pair
from .summaries import SMALLEST, comparable
from .tape import Match, Node, Value, is_float

_DRAWS = 16  # of the rounding error, at least, over all elements, before a difference counts
_SHAKE = 2  # A change of the last bit is about this many times the rounding error of a sum.
INSIDE = "array there"
_DECISIONS = ROUNDINGS | {"sort", "top_k", "approx_top_k"}


class Difference(NamedTuple):
    """`comparison` is None if the shapes differ."""

    name: str
    node: Node
    entry: Entry
    comparison: Comparison | None
    ours: NumPyArray
    theirs: NumPyArray

    @property
    def is_slight(self) -> bool:
        """Whether it is too small to come from a wrong layout."""
        return bool(self.node.near_miss) and not self.node.twin and self.name == INSIDE


class Verdict:
    """If `first_difference` finds none, `comparisons` has one for each result."""

    def __init__(self, port: Port, reference: Reference, tolerance: float | None) -> None:
        self._port, self._reference, self._tolerance = port, reference, tolerance
        self._epsilon = reference.recording.epsilon
        self._random = np.random.default_rng(0)
        self._drowned = 0  # results that are no larger than their rounding error
        self.comparisons: list[Comparison] = []

    def first_difference(self, pairs: list[Pair], results: list[NumPyArray]) -> Difference | None:
        """`results` are the compiled port's.

        Raises:
            ShapeError: If nothing differs, and a result cannot be judged.
        """
        port, undecided = self._port, None
        unanchored: dict[Node, Value] = {}
        with progress("measuring rounding", total=len(port.steps)) as bar:
            for node, value in port.replay(port.results, anew=lambda node: True):
                unanchored |= {node: value} if node in port.results else {}
                bar.update()
        at_the_end = None
        for pair in pairs:
            # Were the noise that of the compiled run, it would excuse whatever that gets wrong.
            _, noise = unanchored[port.results[pair.ours]].on_host()
            try:
                if at_the_end := self._in_result(pair, results[pair.ours], noise):
                    break
            except ShapeError as error:
                undecided = undecided or error
        if self._drowned == len(pairs):
            undecided = ShapeError(
                "cannot decide: rounding alone changes the result by as much as its size. Compare "
                "in wider floats, with fewer layers, or with other arguments."
            )
        inside = None if self._tolerance is not None and not at_the_end else self._near_miss()
        if undecided and not (at_the_end or inside):
            raise undecided
        return inside or at_the_end

    def _in_result(
        self, pair: Pair, ours: NumPyArray, noise: NumPyArray | None
    ) -> Difference | None:
        node, recording = self._port.results[pair.ours], self._reference.recording
        theirs, entry = self._reference.results[pair.theirs], recording.result_entries[pair.theirs]
        if ours.shape != theirs.shape:
            return Difference(pair.name, node, entry, None, ours, theirs)
        match = Match(entry, Layout.reshape(theirs.shape, ours.shape))
        whole = self._judged(node, match, ours, theirs, noise, is_from_the_start=True)
        if not whole.is_rounding:
            if not is_float(ours) and self._is_near_tie(node, ours, theirs):
                at = whole.position
                raise ShapeError(
                    f"cannot decide: {pair.name} is {ours[at]} at {at} and the reference's is "
                    f"{theirs[at]}, which a near tie explains. Compare the logits, or whichever "
                    "floats it is chosen from."
                )
            return Difference(pair.name, node, entry, whole, ours, theirs)
        self.comparisons.append(whole)
        if not is_float(ours) or not ours.size:
            return None
        if np.isnan(ours).any():
            raise ShapeError(
                f"cannot decide: {pair.name} has NaN, and so has the reference's in the same "
                "places. Use arguments that give numbers, or leave those elements out."
            )
        if self._tolerance is not None:
            return None
        ours, local_noise = self._port.values[pair.ours].on_host()
        theirs = recording.results[pair.theirs]
        local = self._judged(node, match, ours, theirs, local_noise, is_from_the_start=False)
        if not local.is_rounding:
            return Difference(pair.name, node, entry, local, ours, theirs)
        error = min(whole.mean_error, local.mean_error)
        self._drowned += ours.size >= SMALLEST and error > _size(theirs) / 2
        return None

    def _judged(
        self,
        node: Node,
        match: Match,
        ours: NumPyArray,
        theirs: NumPyArray,
        noise: NumPyArray | None,
        is_from_the_start: bool,
    ) -> Comparison:
        """Compare, and before a difference counts, draw the rounding error a few more times.

        One draw can be small by chance, above all that of a single number such as a loss. And the
        reference may round more than the port, as a one-pass variance or a float32 angle does.
        """
        comparison = compared(ours, theirs, node.epsilon, noise, self._tolerance)
        if not is_float(ours) or self._tolerance is not None:
            return comparison

        def anew(x: Node) -> bool:
            return is_from_the_start or x is node

        is_coarser = self._epsilon > jnp.finfo(node.aval.dtype).eps
        for draw in range(max(2, _DRAWS // max(ours.size, 1))):
            # No further draw is a hundred times the first, unless that was of a few numbers.
            is_hopeless = ours.size >= _DRAWS and comparison.error > 100 * comparison.allowed
            if comparison.is_rounding or (is_hopeless and (draw or not is_coarser)):
                break
            (value,) = self._port.values_of([node], partial(self._shaken, anew), anew=anew)
            if (drawn := value.on_host()[1]) is None:
                break
            noise = drawn if noise is None else np.maximum(noise, drawn)
            comparison = compared(ours, theirs, node.epsilon, noise)
        slight = self._port.nearness * _size(theirs)
        for _ in range(max(1, _DRAWS // max(ours.size, 1))):
            if comparison.is_rounding or not comparison.mean_error <= slight:
                break
            drawn = self._references_noise(match, theirs, is_from_the_start)
            if drawn is None or not _size(drawn) <= slight:
                break
            noise = drawn if noise is None else np.maximum(noise, drawn)
            comparison = compared(ours, theirs, node.epsilon, noise)
        return comparison

    def _references_noise(
        self, match: Match, theirs: NumPyArray, is_from_the_start: bool
    ) -> NumPyArray | None:
        """A draw of the reference's rounding error, from its start or from the last agreement."""
        agreed = () if is_from_the_start else self._port.agreed
        shaken = self._reference.recording.rounded_otherwise(
            match.entry, lambda x: key_of(x) in agreed, self._random
        )
        if shaken is None:
            return None
        return distance(comparable(match.layout(shaken)), comparable(theirs)) / _SHAKE

    def _shaken(self, anew: Callable[[Node], bool], node: Node, value: Value) -> Value:
        """Move the arrays that a replay starts from by their last bits, so that it rounds anew."""
        is_start = node.given or (node.anchor and not anew(node))
        if node.is_from_integers or not is_float(node.aval) or not is_start:
            return value
        x = np.asarray(value.narrow)
        shaken = x * (1 + self._step(x) * self._random.integers(-1, 2, x.shape, np.int8))
        is_whole = x.real == np.round(x.real)  # A mask of ones and zeros must stay one.
        return Value(np.where(is_whole, x, shaken.astype(x.dtype)))

    def _step(self, x: NumPyArray) -> np.float32:
        return np.float32(max(float(jnp.finfo(x.dtype).eps), self._epsilon))

    def _is_near_tie(self, node: Node, ours: NumPyArray, theirs: NumPyArray) -> bool:
        """Whether errors of the size of rounding, just before each choice, give `theirs`."""

        def is_chosen_from(x: Node) -> bool:
            return (
                is_float(x.aval)
                and not x.is_from_integers
                and any(
                    user.operation in _DECISIONS or not any(is_float(y.aval) for y in user.results)
                    for user in x.users
                )
            )

        def blurred(x: Node, value: Value) -> Value:
            if not is_chosen_from(x) or value.wide is None:
                return value
            best, noise = value.on_host()
            assert noise is not None
            reach = 4 * (np.nan_to_num(noise) + self._step(x.aval) * np.abs(best))
            reach = np.nan_to_num(reach, posinf=0.0)
            return Value(value.narrow, best + reach * self._random.uniform(-1, 1, best.shape))

        wrong = differs(ours, theirs)
        for draw in range(2 * _DRAWS):
            change = blurred if draw else lambda x, value: value
            (value,) = self._port.values_of([node], change)
            drawn = np.asarray(value.best)
            wrong = wrong & differs(drawn, theirs)
            if not wrong.any():
                return True
            if draw == 4 and wrong.sum() > differs(ours, theirs).sum() / 2 > 2:
                break
        return False

    def _near_miss(self) -> Difference | None:
        """The first array that is meant to be one of the reference's, and is slightly off."""
        port = self._port
        for node in ancestors(port.results):
            if not node.near_miss or node.twin or key_of(node.near_miss.entry) in port.agreed:
                continue
            if node.is_from_integers or not (later := next(_next_anchors(node), None)):
                continue
            entry, layout = node.near_miss
            theirs = layout(port.recording.values(entry))
            ours, noise = port.values_of([node])[0].on_host()
            if _is_offset(comparable(ours) - comparable(theirs)):
                continue
            if not self._can_stand_in(node, theirs, later):
                continue
            ours, theirs = comparable(ours), comparable(theirs)
            comparison = self._judged(
                node, node.near_miss, ours, theirs, noise, is_from_the_start=False
            )
            if not comparison.is_rounding:
                return Difference(INSIDE, node, entry, comparison, ours, theirs)
        return None

    def _can_stand_in(self, node: Node, theirs: NumPyArray, later: Node) -> bool:
        """Whether the port does no worse from the reference's array.

        If it does, the two are different steps of formulas that come to the same.
        """
        assert later.anchor
        goal = later.anchor.layout(self._port.recording.values(later.anchor.entry))

        def error(change: Callable[[Node, Value], Value]) -> float:
            (value,) = self._port.values_of([later], change, anew=lambda x: x is later, only="wide")
            return float(np.linalg.norm(distance(np.asarray(value.best), goal).ravel()))

        stand_in = Value(None, as_float64(theirs))
        return error(lambda x, value: stand_in if x is node else value) <= 1.1 * error(
            lambda _, x: x
        )


def _size(x: NumPyArray) -> float:
    """The root mean square, without a mask's fill."""
    return float(np.sqrt(np.mean(np.square(comparable(x), dtype=float)))) if x.size else 0.0


def _next_anchors(node: Node) -> Iterator[Node]:
    """The anchors that are computed from `node`, in the order of their distance from it."""
    waiting: Sequence[Node] = [node]
    while waiting:
        waiting = list(dict.fromkeys(y for x in waiting for step in x.users for y in step.results))
        yield from (x for x in waiting if x.anchor)


def _is_offset(errors: NumPyArray) -> bool:
    """Whether the errors are the same along some axis.

    A right port may leave out a bias that a softmax or a norm cancels, or add it later.
    """
    spreads = [errors.std(axis).mean() for axis, size in enumerate(errors.shape) if size > 1]
    return bool(min(spreads) < np.abs(errors).mean() / 4)
