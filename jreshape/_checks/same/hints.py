"""What can be seen in a difference that no rearrangement repairs."""

import numpy as np

from ..._run.arrays import NumPyArray
from .layouts import transposes
from .matching import likely_layouts
from .reorders import axes_to_reverse
from .summaries import SMALLEST, comparable


@np.errstate(all="ignore")
def relation(ours: NumPyArray, theirs: NumPyArray, within: float) -> str | None:
    """How the port's array relates to the reference's, to within this share of its spread."""
    if (
        ours.size != theirs.size
        or ours.size < SMALLEST
        or "c" in (ours.dtype.kind, theirs.dtype.kind)
    ):
        return None
    ours, theirs = comparable(ours), comparable(theirs)
    if not (np.isfinite(ours).all() and np.isfinite(theirs).all() and ours.std() and theirs.std()):
        return None
    return _scaled_or_shifted(ours, theirs, within) or _moved(ours, theirs, within)


def rescaled(ours: NumPyArray, theirs: NumPyArray) -> NumPyArray:
    """`ours` with the mean and the spread of `theirs`."""
    x, y = (comparable(array).astype(float) for array in (ours, theirs))
    return np.asarray((x - x.mean()) / x.std() * y.std() + y.mean(), ours.dtype)


def _scaled_or_shifted(ours: NumPyArray, theirs: NumPyArray, within: float) -> str | None:
    mean, spread = ours.mean(dtype=float), ours.std(dtype=float)
    their_mean, their_spread = theirs.mean(dtype=float), theirs.std(dtype=float)
    for factor in (spread / their_spread, -spread / their_spread):
        offset = mean - factor * their_mean
        fitted = theirs * float(factor) + float(offset)
        if abs(fitted.max() - ours.max()) > 8 * within * np.abs(ours).max():
            continue
        for layout in likely_layouts(fitted, ours, 8 * within):
            if (layout(fitted) - ours).std() <= within * spread:
                is_scaled, is_shifted = abs(factor - 1) > within, abs(offset) > within * spread
                changes = [f"times {factor:.6g}"] * bool(is_scaled) + [f"plus {offset:.4g}"] * bool(
                    is_shifted
                )
                return f"is the reference's {', '.join(changes)}" if changes else None
    return None


def _moved(ours: NumPyArray, theirs: NumPyArray, within: float) -> str | None:
    allowed = 8 * within * (np.abs(ours) + ours.std())
    for turned in transposes(theirs, ours.shape):
        errors = np.abs(turned - ours)
        if not (wrong := errors > allowed).any():
            return None
        for some in axes_to_reverse(ours.shape):
            listed = f"{'axes' if some[1:] else 'axis'} {' and '.join(map(str, some))}"
            flipped = np.flip(turned, some)
            is_likely = abs(flipped.flat[0] - ours.flat[0]) <= allowed.flat[0]
            if is_likely and (np.abs(flipped - ours) <= allowed).all():
                return f"is the reference's, reversed along {listed}"
            margins = {axis: min(3, (ours.shape[axis] + 1) // 4) for axis in some}
            inner = tuple(
                slice(margins.get(n, 0), size - margins.get(n, 0))
                for n, size in enumerate(ours.shape)
            )
            # Small errors everywhere may pass the limit only at the border, by chance.
            is_right_inside = not wrong[inner].any() and errors[inner].max() < errors.max() / 10
            if all(margins.values()) and wrong.sum() > 1 and is_right_inside:
                return f"differs only at the border of {listed}, as another padding would make it"
    return None
