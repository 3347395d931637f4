"""Running the port step by step, and finding each of its arrays among the reference's."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from tqdm import tqdm

from ..._core.errors import ShapeError
from ..._run.arrays import NumPyArray
from ..evaluation import Stepper, primitives_in
from ..rounding import Comparison, compared
from ..widening import epsilon
from .layouts import Layout, Search
from .machine import Machine, Only
from .recording import Entry, Recording
from .references import Traced
from .summaries import MASKED, comparable, summary_of
from .tape import Match, Node, Step, Value, is_float, is_rearrangement

_NEAR = 2e-3  # of an array's spread. What is further off is another array, not a near miss.
_CANDIDATES = 6
_QUIET_SECONDS = 5


class Found(NamedTuple):
    match: Match
    values: NumPyArray  # the reference's, in the port's layout
    comparison: Comparison
    agrees: bool
    can_replace: bool = False


def likely_layouts(theirs: NumPyArray, ours: NumPyArray, within: float) -> Iterator[Layout]:
    """A few layouts in which a sample of `theirs` is `ours`, to within a share of their size."""
    sample = np.abs(ours.flat[np.linspace(0, ours.size - 1, 61, dtype=int)])
    usual = np.median(sample[sample > 0]) if sample.any() else 1.0

    def fits(x: NumPyArray, y: NumPyArray) -> NumPyArray:
        sizes = np.abs(x) + np.abs(y)
        excess = (np.abs(x - y) - within * sizes) / (sizes + usual)
        return np.asarray(excess.mean(axis=-1) <= within / 4)

    positions = np.random.default_rng(0).integers(ours.size, size=96)
    if is_in_order := fits(theirs.flat[positions], ours.flat[positions]):
        yield Layout.reshape(theirs.shape, ours.shape)
    yield from islice(Search(theirs, ours, fits, budget=200), int(is_in_order), 4)


class Port(Stepper):
    """The port's steps, each with what it has in common with the reference.

    An array that agrees takes the reference's values, so rounding does not pile up, and a
    difference in the sixth digit still shows in the last layer.

    Attributes:
        results: The nodes of the port's results. `values` has them after all those replacements.
        agreed: The keys of the reference's arrays that the port has too.
        nearness: Arrays that differ by more than this share of their size are not compared.
    """

    def __init__(self, traced: Traced, recording: Recording) -> None:
        super().__init__()
        self.recording, self.machine = recording, Machine(recording.epsilon)
        self.steps: list[Step] = []
        self.agreed: set[object] = set()
        self.nearness = max(_NEAR, 8 * recording.epsilon, 8 * epsilon(traced.program.jaxpr))
        total = primitives_in(traced.program)
        with progress("matching arrays", total=total) as self._progress:
            arguments = [self._given(x, is_data=True) for x in traced.arguments]
            results = self.run(traced.program, arguments)
        self.results: list[Node] = [node for node, _ in results]
        self.values: list[Value] = [value for _, value in results]

    def _given(self, value: Value, is_data: bool) -> tuple[Node, Value]:
        aval = jax.typeof(value.narrow)
        is_from_integers = not is_float(aval) or (not is_data and not aval.shape)
        is_weight = not (is_data or is_from_integers) and aval.dtype.itemsize > 1
        is_rounded = is_weight and not (
            aval.dtype.itemsize == 2 and self.recording.has_weights_that_fit(aval.dtype)
        )
        own = float(jnp.finfo(aval.dtype).eps) if is_rounded else 0.0
        node = Node(aval, is_data, is_from_integers, max(own, self.recording.epsilon), given=value)
        if is_data:
            self.matched(node, value)
        return node, value

    def constant(self, value: Any) -> tuple[Node, Value]:
        return self._given(Value(value), is_data=False)

    def concrete(self, value: tuple[Node, Value]) -> Any:
        return value[1].best

    def primitive(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        if any(
            isinstance(x.aval, jax.ref.AbstractRef) for x in (*equation.invars, *equation.outvars)
        ):
            raise ShapeError("check_same cannot follow a jax.Ref. Pass and return plain arrays.")
        nodes = [node for node, _ in operands]
        step = Step(len(self.steps), (*self.calls, equation), tuple(self.iterations), nodes)
        is_data, is_from_integers = (
            any(x.is_data for x in nodes),
            all(x.is_from_integers for x in nodes),
        )
        coarsest = max((x.epsilon for x in nodes), default=self.recording.epsilon)
        step.results = [
            Node(x.aval, is_data, is_from_integers, coarsest, step) for x in equation.outvars
        ]
        self.steps.append(step)
        for node in nodes:
            node.users.append(step)
        values = self.machine.run(step, [value for _, value in operands])
        self._progress.update()
        return [(x, self.matched(x, value)) for x, value in zip(step.results, values, strict=True)]

    def matched(self, node: Node, value: Value) -> Value:
        """Note what the reference has of this array, and return the values to go on with."""
        if is_rearrangement(node):
            node.twin = node.inputs[0].twin
            return value
        is_weight = not (node.is_data or node.is_from_integers) and value.wide is None
        if is_weight or not (found := self.find(node, value)):
            return value
        if not found.agrees:
            node.near_miss = found.match
            return value
        node.twin, node.near_miss = found.match.entry, None
        self.agreed.add(key_of(node.twin))
        if not found.can_replace:
            return value
        node.anchor = found.match
        return anchored(value, found)

    def find(self, node: Node, value: Value) -> Found | None:
        """The reference's array that agrees with this one, or else the one that nearly does."""
        if not (node.holds_numbers and self.recording.has_any_of(node.size)):
            return None
        summary = summary_of(np.asarray(value.best))
        if not summary or not (entries := self.recording.alike(summary, self.nearness / 2)):
            return None
        ours, noise = value.on_host()
        if is_masked := bool(ours.real.min() < MASKED):
            noise = None if noise is None else np.where(ours.real < MASKED, 0, noise)
        ours, nearest = comparable(ours), None
        spread = float(ours.ravel()[:: 1 + ours.size // 4099].std())
        settled = set()  # Arrays with the same values are tried only until one has a layout.
        for entry in [x for x in entries if not x.is_rearranged][:_CANDIDATES]:
            if key_of(entry) in settled:
                continue
            values = self.recording.values(entry)
            theirs = comparable(values)
            for layout in likely_layouts(theirs, ours, self.nearness):
                comparison = compared(ours, layout(theirs), node.epsilon, noise)
                agrees = comparison.is_rounding and comparison.mean_error <= spread / 4
                if agrees:
                    is_masked = is_masked or values.real.min() < MASKED
                    can_replace = _is_computed_float(node) and not is_masked
                    return Found(
                        Match(entry, layout), layout(values), comparison, True, can_replace
                    )
                if comparison.mean_error <= _NEAR * spread:
                    nearest = nearest or Found(Match(entry, layout), values, comparison, False)
                    settled.add(key_of(entry))
                    break
        return nearest

    def twins_of(self, x: NumPyArray) -> list[Entry]:
        """The reference's arrays with these values, of those that it has kept, last first."""
        summary = summary_of(x)
        alike = self.recording.alike(summary, self.nearness / 100) if summary else []
        return sorted((x for x in alike if x.kept is not None), key=lambda x: -x.number)

    def replay(
        self,
        targets: Sequence[Node],
        change: Callable[[Node, Value], Value] = lambda node, value: value,
        *,
        anew: Callable[[Node], object] = lambda node: False,
        only: Only = None,
    ) -> Iterator[tuple[Node, Value]]:
        """Compute arrays again from the last anchors, but for those that `anew` accepts."""
        start = partial(_anchor_value, self.recording)
        return self.machine.replay(targets, lambda x: x.anchor and not anew(x), start, change, only)

    def values_of(self, targets: Sequence[Node], *args: Any, **options: Any) -> list[Value]:
        """What `replay` gives for the targets alone."""
        found = {node: x for node, x in self.replay(targets, *args, **options) if node in targets}
        return [found[node] for node in targets]


def _is_computed_float(node: Node) -> bool:
    is_real = jnp.issubdtype(node.aval.dtype, jnp.floating)
    return bool(is_real and node.step and not node.is_from_integers)


def _anchor_value(recording: Recording, node: Node) -> Value:
    assert node.anchor
    values = node.anchor.layout(recording.values(node.anchor.entry))
    return Value(jnp.asarray(values.astype(node.aval.dtype)), values.astype(float))


def anchored(value: Value, found: Found) -> Value:
    """The wide run goes on from the reference's values, and the narrow one from the port's best.

    So the next rounding error includes the effect of this replacement. That matters where the
    reference rounds more than the port, or has two arrays that rounding cannot tell apart.
    """
    if not found.comparison.mean_error:
        return value
    narrow = np.asarray(value.best).astype(value.narrow.dtype)
    return Value(narrow, found.values.astype(float))


def key_of(entry: Entry) -> object:
    return entry.summary.key if entry.summary else entry


def progress(description: str, **options: Any) -> "tqdm[Any]":
    """A progress bar that appears only if the work takes long."""
    return tqdm(
        desc=f"check_same: {description}",
        delay=_QUIET_SECONDS,
        mininterval=1,
        leave=False,
        unit="step",
        **options,
    )
