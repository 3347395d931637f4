"""Which differences between results that must be equal are effects, and which are rounding.

Results that must not move are nearly always equal bit for bit, so each difference is a suspect. It
is dismissed only on evidence: it shrinks in float64, or it comes from the rounding of a constant.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._core.errors import ShapeError
from ..._run.arrays import NumPyArray
from ..rounding import as_float64, differs, distance, left_in_float64, rounding_error
from .subject import NARROW, OWN, WIDE, Arrays, Precision, Run

# A difference is put down to the constants if rounding them otherwise changes it by an eighth.
_NUDGES, _NUDGE_MARGIN = 8, 8
_FAR_ABOVE_ROUNDING = 2**10


def _as_they_are(before: Arrays, after: Arrays) -> tuple[Arrays, Arrays]:
    return before, after


class Comparison(NamedTuple):
    """`combine` makes, from the results of `runs`, two lists of arrays that must be equal."""

    runs: Sequence[Run]
    combine: Callable[..., tuple[Arrays, Arrays]] = _as_they_are

    def sides(self, precision: Precision = OWN) -> tuple[Arrays, Arrays]:
        return self.combine(*(run(precision) for run in self.runs))


class Judge:
    """`sizes` has the typical size of each result, which only a `tolerance` is a fraction of."""

    def __init__(self, tolerance: float | None, sizes: Sequence[float]) -> None:
        self._tolerance, self._sizes = tolerance, sizes
        self._largest = 0.0  # The largest difference that was not called an effect, as a fraction.
        self.has_undecided = False

    def widens(self, comparison: Comparison) -> bool:
        """Whether it has a run in float64 to judge by."""
        return self._tolerance is None and all(run.subject.can_widen for run in comparison.runs)

    def effects(
        self, comparison: Comparison, watched: Arrays, least_unseen: float | None = None
    ) -> Arrays:
        """For each result, the watched elements that differ by more than rounding.

        If some are plain effects, the doubtful ones are left out. With `least_unseen`, it also
        looks for effects that show only in float64, down to that fraction of an element's value.
        """
        suspects = [differs(a, b) & w for a, b, w in zip(*comparison.sides(), watched, strict=True)]
        if least_unseen is not None and self.widens(comparison):
            for i, (a, b) in enumerate(zip(*comparison.sides(WIDE), strict=True)):
                # Beside an exact 0, float64's own rounding could not be told from an effect.
                is_unseen = (a != 0) & (distance(a, b) > least_unseen * np.abs(a))
                suspects[i] = suspects[i] | (is_unseen & watched[i])
        found = [np.array(mask) for mask in suspects]
        for i, mask in enumerate(suspects):
            if mask.any():
                found[i][mask] = self._are_effects(comparison, i, np.asarray(mask))
        return found

    def refusal(self, title: str) -> ShapeError:
        return ShapeError(
            f"{title} cannot be decided. A result moved by {self._largest:.1e} of its size, which "
            "may be rounding or a small leak. Running in float64 would tell, but a part of the "
            "function, such as a kernel, a callback or a bitcast, does not run so. To accept "
            f"changes of this size, pass tolerance={2 * self._largest:.0e}. To accept none, pass "
            "tolerance=0."
        )

    def _are_effects(self, comparison: Comparison, result: int, suspects: NumPyArray) -> NumPyArray:
        def values(precision: Precision) -> list[NumPyArray]:
            return [as_float64(side[result][suspects]) for side in comparison.sides(precision)]

        subjects = [run.subject for run in comparison.runs]
        before, after = values(OWN)
        change = distance(before, after)
        is_nan = np.isinf(change)  # A NaN or an infinity that comes or goes is no rounding.
        if is_nan.any():
            return is_nan
        if not subjects[0].epsilon:
            return change > 0
        if not jnp.issubdtype(subjects[0].result_types[result].dtype, jnp.inexact):
            return differs(*values(WIDE)) if self.widens(comparison) else change > 0
        size = np.fmax(np.abs(before), self._sizes[result])
        fraction = np.divide(change, size, out=np.ones_like(change), where=size > 0)
        if self._tolerance is not None:
            return np.asarray(fraction > self._tolerance)
        effects = np.ones(change.shape, bool)
        if self.widens(comparison):
            effects = _remain_in_float64(values, max(x.nudge_gain for x in subjects))
        if any(subject.keeps_rounding for subject in subjects):
            # Without evidence, only a change in the first half of the digits is surely an effect.
            is_large = fraction > subjects[0].epsilon ** 0.5
            self.has_undecided |= bool((effects & ~is_large).any())
            effects &= is_large
        self._largest = max(self._largest, float(fraction[~effects].max(initial=0)))
        return effects


def _remain_in_float64(values: Callable[[Precision], list[NumPyArray]], gain: float) -> NumPyArray:
    """Which differences neither shrink in float64 nor come from the rounding of a constant.

    A spectrum that was computed beforehand in float32 leaks slightly, also in float64. Nudging it
    changes such a leak entirely, and hardly changes a real one.
    """
    narrow, wide = values(NARROW), values(WIDE)
    left = distance(*wide)
    error = np.maximum(*map(rounding_error, narrow, wide))
    is_plain = left > _FAR_ABOVE_ROUNDING * error
    if is_plain.any():
        return is_plain
    remains = left > left_in_float64(np.maximum(error, np.nan_to_num(distance(*narrow), posinf=0)))
    for seed in range(1, _NUDGES + 1):
        if gain and remains.any():
            nudged = values(Precision("wide", seed))
            with np.errstate(invalid="ignore"):
                moved = distance(nudged[1] - nudged[0], wide[1] - wide[0])
            remains &= left > _NUDGE_MARGIN * gain * moved
    return remains
