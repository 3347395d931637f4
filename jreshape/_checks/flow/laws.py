"""Two laws that compare whole runs: a loss is a sum over examples, and order does not matter."""

from collections.abc import Callable
from functools import partial
from itertools import compress, product
from math import ceil
from typing import Any

import jax
import numpy as np

from ..._core.errors import ShapeError
from ..._run.arrays import NumPyArray
from ..calling import traced
from ..rounding import as_float64
from .conditions import separating, size_of
from .draws import Draws
from .experiment import TRIALS, Experiment, failure, has_new_nan
from .judge import Comparison
from .operands import Operand, renamed_axis_hint
from .subject import Arrays, Run


def check_sum(experiment: Experiment, name: str, fn: Callable[[Any], object]) -> str:
    """Exchange half the examples of two batches A and B. Then `f(A) + f(B)` must not change."""
    title, a = f"apart={name!r}", experiment.x
    length = size_of(title, name, experiment.inputs)
    _refuse_renamed_batch(experiment, name, fn)
    batched = [i for i, x in enumerate(experiment.inputs) if name in x.names]
    held = [i for i in batched if a[i].dtype == bool or not experiment.draws[i]]
    free = [real & (i in batched and i not in held) for i, real in enumerate(experiment.is_real)]
    if length < 2 or not any(mask.any() for mask in free):
        raise ShapeError(
            f"{title} cannot fail here. It needs at least two examples, in an input that is not "
            "boolean."
        )
    experiment.refuse_if_constant(experiment.response_to([name]))
    halves = separating(np.arange(length))[::2]
    kinds = Draws.near, Draws.far, Draws.smallest, Draws.largest
    tried = 0
    for half, draw in product(halves * ceil(TRIALS / len(kinds) / len(halves)), kinds):
        exchanged = [x.spread(half, [name]) for x in experiment.inputs]
        for values in experiment.ever_milder(a, experiment.drawn(draw)):
            b = [*map(np.where, free, values, a)]
            mixed = [*map(np.where, exchanged, b, a)], [*map(np.where, exchanged, a, b)]
            runs = [experiment.base, *map(experiment.run, (b, *mixed))]
            if not any(has_new_nan(runs[0](), run(), experiment.compared) for run in runs):
                break
        else:
            continue
        tried += 1
        if change := experiment.first_change(Comparison(runs, _sums), experiment.compared):
            raise failure(
                f"{title} does not hold: the result is no sum of one term for each example. "
                f"Exchanging the examples {_listed(np.flatnonzero(half))} of x and of a redrawn "
                f"batch changed the two batches' total of {change}. The error's `inputs` has the "
                "two batches before and after. Look for a broadcast such as (n, 1) against (n,), "
                "or a statistic of the batch. A masked mean divides by a count that the exchange "
                'changes: pass its mask, as in real=jrs.named(labels != -100, "b t"). So does a '
                "mean with class weights: check the sum before that division.",
                *(experiment.as_x(run.x) for run in runs),
            )
    if not tried:
        raise ShapeError(f"{title} cannot be decided: new values of x always give NaN or infinity.")
    for i in held:
        _refuse_unpaired(experiment, name, i)
        if experiment.draws[i]:
            experiment.remarks.append(
                f"{experiment.inputs[i].label} is boolean, so it was taken for a mask and not "
                "exchanged. If it holds labels or features, pass it as integers."
            )
    return f"{title} holds: the result is a sum of one term for each example, in {tried} exchanges"


def _sums(*results: Arrays) -> tuple[Arrays, Arrays]:
    a, b, c, d = ([as_float64(x) * 1.0 for x in arrays] for arrays in results)
    with np.errstate(invalid="ignore"):
        return [*map(np.asarray, map(np.add, a, b))], [*map(np.asarray, map(np.add, c, d))]


def _refuse_unpaired(experiment: Experiment, name: str, held: int) -> None:
    """Boolean labels are not exchanged, so they could hide a broadcast of (n, 1) against (n,)."""
    operand, x = experiment.inputs[held], experiment.x[held]
    axis, was_changed = operand.names.index(name), False

    def run(inputs: Arrays, held_values: NumPyArray) -> Run:
        return experiment.run([held_values if i == held else y for i, y in enumerate(inputs)])

    for trial in range(TRIALS):
        shuffled = x.take(experiment.random.permutation(x.shape[axis]), axis)
        if not np.array_equal(shuffled, x):
            was_changed, inputs = True, experiment.redrawn(Draws.near) if trial else experiment.x
            comparison = Comparison([run(inputs, x), run(inputs, shuffled)])
            if experiment.first_change(comparison, experiment.compared):
                return
    if was_changed:
        raise ShapeError(
            f"apart={name!r} cannot be decided. {operand.label} is a mask or is boolean, so it is "
            f"not exchanged, and shuffling it alone along `{name}` never changes the result. So it "
            "is unused, or each of its rows meets every example, as when (n, 1) is broadcast "
            "against (n,). Pass labels as integers or floats."
        )


def _refuse_renamed_batch(experiment: Experiment, name: str, fn: Callable[[Any], object]) -> None:
    """A result for each example is additive even if the examples mix, so the law would pass it."""
    length = size_of(name, name, experiment.inputs)
    shapes = [result.array_shape for result in experiment.results]
    if not any(size % length == 0 for shape in shapes for size in shape):
        return
    hint = renamed_axis_hint(name, experiment.inputs, experiment.results)
    doubled = [
        np.concatenate([x, x], operand.names.index(name)) if name in operand.names else x
        for x, operand in zip(experiment.x, experiment.inputs, strict=True)
    ]
    try:
        _, result = traced(fn, experiment.as_x(doubled))
        has_batch = [x.shape for x in jax.tree.leaves(result)] != shapes
    except Exception:  # It closes over an array with that axis.
        has_batch = bool(hint)
        hint += " If it is another axis, write `_` for it."
    if has_batch:
        raise ShapeError(
            f"apart={name!r}: the result has an axis as long as `{name}`, but not under that name."
            + (hint or f" Name it `{name}` in the pattern.")
        )


def check_unordered(experiment: Experiment, name: str) -> str:
    """Shuffling an axis must shuffle the results that have it alike, and leave the others."""
    title = f"unordered={name!r}"
    length = size_of(title, name, experiment.inputs)
    for operand in experiment.inputs + experiment.results:
        if operand.sizes.get(name, length) != length:
            raise ShapeError(
                f"{title}: `{name}` has {length} positions in x, but {operand.sizes[name]} in "
                f"{operand.label}. Give a resized axis another name."
            )
    experiment.refuse_if_constant(experiment.response_to([name]))
    classes = _interchangeable(experiment, name, length)
    if len(np.unique(classes)) == length:
        raise ShapeError(
            f"{title} cannot fail here. It needs two positions that can change places. If the "
            "function closes over its mask, pass the mask as one of the inputs."
        )
    tried = 0
    for trial in range(TRIALS):
        base = experiment.run(experiment.redrawn(Draws.permuted)) if trial % 2 else experiment.base
        if has_new_nan(experiment.base(), base(), experiment.compared):
            continue
        order = np.arange(length)
        for places in (np.flatnonzero(classes == x) for x in np.unique(classes)):
            order[places] = (
                experiment.random.permutation(places) if trial > 1 else np.roll(places, 1)
            )
        shuffled = partial(_shuffled, name=name, order=order)
        after = experiment.run(shuffled(base.x, experiment.inputs))
        alike = partial(shuffled, operands=experiment.results)
        comparison = Comparison([base, after], lambda old, new, alike=alike: (alike(old), new))
        tried += 1
        if change := experiment.first_change(comparison, alike(experiment.compared)):
            lacks_it = not any(name in result.names for result in experiment.results)
            raise failure(
                f"{title} does not hold: putting `{name}` in the order {_listed(order)} changed "
                f"{change}{'' if lacks_it else ', beside the result in that order'}. The error's "
                "`inputs` has both arguments."
                + lacks_it
                * renamed_axis_hint(name, experiment.inputs, experiment.results),
                *(experiment.as_x(run.x) for run in (base, after)),
            )
    return f"{title} holds: {tried} shuffles"


def _shuffled(arrays: Arrays, operands: list[Operand], name: str, order: NumPyArray) -> Arrays:
    shuffled = list(arrays)
    for i, operand in enumerate(operands):
        for axis in operand.axes_of(name):
            shuffled[i] = shuffled[i].take(order, axis)
    return shuffled


def _interchangeable(experiment: Experiment, name: str, length: int) -> NumPyArray:
    """A number for each position. Positions with the same number may change places.

    A mask that the function closes over stays in place, so it must be equal at those positions.
    """
    columns = [np.zeros((length, 1))]
    for labels, is_held_by in (
        (experiment.real, experiment.holds_mask),
        (experiment.segments, experiment.holds_segments),
    ):
        moves_along = any(name in x.names for x in compress(experiment.inputs, is_held_by))
        if labels and name in labels.names and not moves_along:
            columns.append(
                np.moveaxis(labels.values, labels.names.index(name), 0).reshape(length, -1)
            )
    return np.unique(np.hstack(columns), axis=0, return_inverse=True)[1].ravel()


def _listed(numbers: NumPyArray) -> str:
    return f"[{', '.join(map(str, numbers[:8]))}{', ...' * (len(numbers) > 8)}]"
