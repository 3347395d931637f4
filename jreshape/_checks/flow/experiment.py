"""What every condition works with: the input, its result, new values for it, and the judge."""

from collections.abc import Callable, Iterator, Sequence
from operator import or_
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._core.errors import ShapeError
from ..._ops.inputs.host_arrays import to_host
from ..._run.arrays import NumPyArray
from ..rounding import as_float64, differs, distance, typical_size
from .conditions import Labels
from .draws import Draws
from .judge import Comparison, Judge
from .operands import Operand
from .subject import WIDE, Arrays, Run, Subject

# Whether a change shows can depend on the values, so each kind of trial is run this often.
TRIALS = 16
_MILDER_TRIES = 5


class Change(NamedTuple):
    """An element that differs between the two sides of a comparison.

    Attributes:
        only: A mask of this one element.
        is_seen: Whether it differs in the function's own floats, and not only in float64.
    """

    place: str
    before: complex
    after: complex
    only: Arrays
    is_seen: bool
    note: str = ""

    def __str__(self) -> str:
        before, after = self.before, self.after
        digits = next((n for n in (6, 9) if f"{before:.{n}g}" != f"{after:.{n}g}"), 17)
        values = f"from {before:.{digits}g} to {after:.{digits}g}"
        return f"{self.place} by {abs(after - before):.3g}, {values}{self.note}"


class Experiment:
    """All its arrays are on the host, in the shapes of their operands.

    Attributes:
        base: The run on the user's `x`.
        is_real: For each input, its real positions. `compared` has those of each result.
        holds_mask: For each input, whether it is the mask of `real`, its negation or its lengths.
        holds_segments: For each input, whether it is the ids of `segments`.
        draws: For each input, its new values, or None if it is one of those two.
        remarks: What the returned text is to say beside the conditions.
    """

    def __init__(
        self,
        subject: Subject,
        x: object,
        operands: tuple[list[Operand], list[Operand]],
        real: Labels | None,
        segments: Labels | None,
        tolerance: float | None,
        random: np.random.Generator,
    ) -> None:
        self.subject, (self.inputs, self.results), self.random = subject, operands, random
        self.real, self.segments = real, segments
        self.remarks: list[str] = []
        leaves, self._structure = jax.tree.flatten(x)
        self.x = [to_host(a).reshape(b.shape) for a, b in zip(leaves, self.inputs, strict=True)]
        self.base = self.run(self.x)
        mask, names = (real.values != 0, real.names) if real else (np.array(True), ())
        self.is_real = [operand.spread(mask, names) for operand in self.inputs]
        self.compared = [operand.spread(mask, names) for operand in self.results]
        self.holds_mask = [
            _holds_mask(a, b, real) for a, b in zip(self.x, self.inputs, strict=True)
        ]
        self.holds_segments = [
            _holds(a, b, segments) for a, b in zip(self.x, self.inputs, strict=True)
        ]
        is_held = map(or_, self.holds_mask, self.holds_segments)
        self.draws = [
            None if held else Draws(a, operand, where, random)
            for a, operand, where, held in zip(
                self.x, self.inputs, self.is_real, is_held, strict=True
            )
        ]
        responses = self.response_to(())
        self.judge = Judge(tolerance, [size or 0.0 for size in responses])
        if still := [y for y, size in zip(self.results, responses, strict=True) if size is None]:
            others = f" and {len(still) - 1} more" * (len(still) > 1)
            self.remarks.append(f"No leak could show in {still[0].label}{others}: x has no effect.")
        self._refuse_chance()

    def run(self, x: Arrays) -> Run:
        return Run(self.subject, x, [result.shape for result in self.results])

    def drawn(self, draw: Callable[[Draws], NumPyArray], names: Sequence[str] = ()) -> Arrays:
        """New values for the inputs that have these axes. The others keep theirs."""
        return [
            draw(draws) if draws and operand.has(names) else x
            for draws, operand, x in zip(self.draws, self.inputs, self.x, strict=True)
        ]

    def redrawn(self, draw: Callable[[Draws], NumPyArray], names: Sequence[str] = ()) -> Arrays:
        """The same, but the padding stays as it is."""
        return [*map(np.where, self.is_real, self.drawn(draw, names), self.x)]

    def ever_milder(self, old: Arrays, new: Arrays) -> Iterator[Arrays]:
        """`new`, and then values that are nearer and nearer to `old`, to try if `new` gives NaN."""
        for _ in range(_MILDER_TRIES):
            yield new
            triples = zip(self.draws, old, new, strict=True)
            new = [draws.milder(a, b) if draws else a for draws, a, b in triples]

    def response_to(self, names: Sequence[str]) -> list[float | None]:
        """Change the inputs that have these axes. The size of each result, or None if it stays."""
        sizes: list[float | None] = [None] * len(self.results)
        for trial in range(TRIALS):
            after = self.run(self.drawn(Draws.far if trial % 2 else Draws.near, names))()
            for i, (old, new) in enumerate(zip(self.base(), after, strict=True)):
                moved = differs(old, new) & self.compared[i]
                if sizes[i] is None and moved.any():
                    sizes[i] = typical_size(np.concatenate([old[moved], new[moved]]))
            if None not in sizes:
                break
        return sizes

    def refuse_if_constant(self, responses: Sequence[float | None]) -> None:
        if all(size is None for size in responses):
            raise ShapeError(
                "the result does not depend on x, or is always NaN, so no leak could show. If the "
                "model's last layer starts at zero, give it random weights."
            )

    def first_change(
        self, comparison: Comparison, watched: Arrays, *, least_unseen: float | None = None
    ) -> Change | None:
        """The first watched element that differs by more than rounding, apart from slight ones."""
        effects = self.judge.effects(comparison, watched, least_unseen)
        for i in (i for i, mask in enumerate(effects) if mask.any()):
            seen = effects[i] & differs(*(side[i] for side in comparison.sides()))
            effects[i] = np.asarray(seen) if seen.any() else effects[i]
            before, after = (as_float64(side[i][effects[i]]) for side in comparison.sides())
            sizes, note = distance(before, after), ""
            if self.judge.widens(comparison) and np.isfinite(sizes).all():
                wide = [side[i][effects[i]] for side in comparison.sides(WIDE)]
                if distance(distance(*wide), sizes).max() > distance(*wide).max() / 4:
                    # In the function's own floats it would look like rounding, or not show.
                    (before, after), sizes, note = wide, distance(*wide), " when it runs in float64"
            first = int(np.argmax(sizes >= sizes.max() / 100))
            index = tuple(np.argwhere(effects[i])[first])
            only = [np.zeros(mask.shape, bool) for mask in effects]
            only[i][index] = True
            place = self.results[i].at([range(n, n + 1) for n in index])
            return Change(
                place, before[first].item(), after[first].item(), only, bool(seen.any()), note
            )
        return None

    def as_x(self, arrays: Arrays) -> Any:
        """The arrays in the form in which the function takes them. Their sizes may be new."""
        pairs = zip(arrays, self.inputs, strict=True)
        leaves = [np.array(x).reshape(y._replace(shape=x.shape).array_shape) for x, y in pairs]
        return jax.tree.unflatten(self._structure, leaves)

    def padding_tokens(self) -> dict[int, int]:
        """For each input of integers, the token that fills its padding and nothing else, if any."""
        tokens = {}
        for i, (x, is_real) in enumerate(zip(self.x, self.is_real, strict=True)):
            filling = np.unique(x[~is_real])
            is_tokens = self.draws[i] and x.dtype.kind in "iu"
            if is_tokens and len(filling) == 1 and filling[0] not in x[is_real]:
                tokens[i] = int(filling[0])
        return tokens

    def note_nan(self) -> None:
        """A NaN in the result hides what leaks into it. Refuse if it hides a whole example."""
        batch = next(iter(self.inputs[0].names), "")
        for result, y, compared in zip(self.results, self.base(), self.compared, strict=True):
            if not (hidden := np.isnan(y) & compared).any():
                continue
            self.remarks.append(f"{hidden.sum()} NaNs in {result.label} may hide leaks.")
            for axis in (i for i, name in enumerate(result.names) if name == batch and y.ndim > 1):
                others = tuple(i for i in range(y.ndim) if i != axis)
                is_lost = hidden.any(others) & ~(compared & ~hidden).any(others)
                if is_lost.any() and not is_lost.all():
                    raise ShapeError(
                        f"{result.label}[{batch}={is_lost.argmax()}] is all NaN, so no leak could "
                        "show there. Attention gives NaN where a mask of -inf hides every key: "
                        "use a finite fill."
                    )

    def _refuse_chance(self) -> None:
        shapes = [result.shape for result in self.results]
        for first in (
            self.base,
            self.run(self.drawn(Draws.near)),
        ):  # Dropout does not show on zeros.
            second = Run(self.subject, first.x, shapes, is_second_call=True)
            if change := self.first_change(Comparison([first, second]), self.compared):
                raise ShapeError(
                    f"the function differs from call to call: on one input, {change.place} was "
                    f"{change.before:.6g} and then {change.after:.6g}. Switch dropout and caches "
                    "off, as model.eval() does, or use the same key in every call."
                )


def failure(message: str, *inputs: object) -> AssertionError:
    """Its attribute `inputs` has the arguments that show the failure, to call the function on."""
    error = AssertionError(message)
    vars(error)["inputs"] = inputs
    return error


def has_new_nan(old: Arrays, new: Arrays, where: Arrays) -> bool:
    """Whether a number has become NaN or infinite."""
    triples = zip(old, new, where, strict=True)
    return any((~np.isfinite(b) & np.isfinite(a) & mask).any() for a, b, mask in triples)


def _holds_mask(x: NumPyArray, operand: Operand, real: Labels | None) -> bool:
    if real is None:
        return False
    mask, names = real.values != 0, real.names
    if operand.has(names):
        is_real = operand.spread(mask, names)
        return bool(np.all(x == is_real) or np.all(x == ~is_real))
    lengths = Labels(np.asarray(mask.sum(-1)), names[:-1])
    return x.dtype.kind in "iu" and _holds(x, operand, lengths)


def _holds(x: NumPyArray, operand: Operand, labels: Labels | None) -> bool:
    if labels is None or not operand.has(labels.names):
        return False
    return bool(np.all(x == operand.spread(labels.values, labels.names)))
