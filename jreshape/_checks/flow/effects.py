"""Changing some positions of the input, and checking which positions of the result move."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from ..._core.errors import ShapeError
from ..._run.arrays import NumPyArray, along
from ..rounding import FLOAT32_EPSILON
from .conditions import Condition, Probe
from .draws import Draws
from .experiment import TRIALS, Change, Experiment, failure, has_new_nan
from .judge import Comparison
from .subject import Arrays, Run

_Draw: TypeAlias = Callable[[Draws], NumPyArray]

_MOST_WEIGHTS_ALWAYS_WIDENED = 2**28  # They take 2 GB in float64.


def check_forbidden(experiment: Experiment, condition: Condition, held: Sequence[int] = ()) -> str:
    """No probe may move what it watches. The inputs numbered in `held` are not changed."""
    probes = _usable(experiment, condition, held)
    subject = experiment.subject
    weights = sum(x.size for x in subject.program.consts)
    # In 16 bits a leak of 0.1% may change no bit of the result.
    is_coarse = subject.epsilon > FLOAT32_EPSILON and weights <= _MOST_WEIGHTS_ALWAYS_WIDENED
    for base, draw, numbers in _trials(experiment, condition, len(probes), held):
        is_first = base is experiment.base and draw is Draws.near
        least_unseen = FLOAT32_EPSILON if is_first and is_coarse else None
        for number in numbers:
            changed, watched = _masks(experiment, condition, probes[number], held)
            for values in experiment.ever_milder(base.x, experiment.drawn(draw, condition.names)):
                after = experiment.run([*map(np.where, changed, values, base.x)])
                if not has_new_nan(base(), after(), watched):
                    break
            else:
                if not is_first:  # These values are outside the function's domain.
                    continue
            comparison = Comparison([base, after])
            if change := experiment.first_change(comparison, watched, least_unseen=least_unseen):
                raise _witness(experiment, condition, comparison, changed, change)
    if condition.title.startswith("apart") and not all(experiment.draws):
        _check_other_masks(experiment, condition, probes)
    return _verdict(experiment, condition)


def _check_other_masks(experiment: Experiment, condition: Condition, probes: list[Probe]) -> None:
    """A mask among the inputs is never redrawn, so examples are also replaced by other ones."""
    (name,), base = condition.names, experiment.base
    for number, probe in enumerate(probes * 2):
        shift = 1 if number < len(probes) else -1
        changed = [x.spread(probe.changed, [name]) & x.has([name]) for x in experiment.inputs]
        pairs = zip(base.x, experiment.inputs, strict=True)
        others = [np.roll(x, shift, operand.axes_of(name)) if x.ndim else x for x, operand in pairs]
        after = experiment.run([*map(np.where, changed, others, base.x)])
        _, watched = _masks(experiment, condition, probe)
        if change := experiment.first_change(Comparison([base, after]), watched):
            raise _witness(experiment, condition, Comparison([base, after]), changed, change)


def check_required(experiment: Experiment, condition: Condition) -> str:
    """Each probe must move every position that it watches, in some example and channel."""
    (name,), attempts = condition.names, _attempts(experiment, condition.names)
    farthest, missing = -1, None
    for probe in _usable(experiment, condition):
        source = int(probe.changed.argmax())
        # After a failure, the other probes only measure how far an effect reaches.
        moved, unmoved = _reach(experiment, condition, probe, attempts[: 1 if missing else None])
        farthest = np.abs(moved - source).max(initial=farthest)
        if unmoved.size and not missing:
            missing = probe, source, unmoved[np.abs(unmoved - source).argmin()]
    if missing:
        probe, source, target = missing
        changed, _ = _masks(experiment, condition, probe)
        after = [*map(np.where, changed, experiment.drawn(Draws.near, [name]), experiment.x)]
        reach = f"The largest distance that had an effect is {farthest}."
        raise failure(
            f"{condition.title} does not hold: changing x[{name}={source}] never changed "
            f"result[{name}={target}], also with smaller inputs and in wider floats. "
            f"{reach if farthest >= 0 else 'No required pair had an effect.'} Look for attention "
            "along another axis, or a mask that hides too much. A decay or a saturated softmax can "
            "be the cause too: then require only the pairs up to that distance.",
            *map(experiment.as_x, (experiment.x, after)),
        )
    return _verdict(experiment, condition)


def _verdict(experiment: Experiment, condition: Condition) -> str:
    if unwatched := [y.label for y in experiment.results if not condition.watches(y)]:
        experiment.remarks.append(
            f"{condition.title} skips {', '.join(unwatched)}, which lacks "
            f"`{' '.join(condition.names)}`."
        )
    return f"{condition.title} holds: {condition.coverage}"


def _attempts(experiment: Experiment, names: Sequence[str]) -> list[tuple[Run, _Draw]]:
    """The runs to compare with, and the kinds of new values, that may show a required effect."""
    attempts: list[tuple[Run, _Draw]] = [
        (experiment.base, draw) for draw in (Draws.near, Draws.far, Draws.largest, Draws.smallest)
    ]
    for factor in (0.1, 1e-3):
        smaller = experiment.run(experiment.drawn(partial(Draws.scaled, factor=factor), names))
        attempts += [(smaller, partial(Draws.scaled, factor=factor, is_redrawn=True))] * 2
    # Beside zeros, an effect that decays shows down to the smallest float.
    attempts.append(
        (experiment.run(experiment.drawn(partial(Draws.scaled, factor=0), names)), Draws.near)
    )
    redrawn = (experiment.run(experiment.drawn(Draws.near, names)) for _ in range(TRIALS // 2))
    return attempts + [(run, Draws.far) for run in redrawn]


def _reach(
    experiment: Experiment, condition: Condition, probe: Probe, attempts: list[tuple[Run, _Draw]]
) -> tuple[NumPyArray, NumPyArray]:
    """The watched positions that some attempt moves, and those that none does."""
    (name,), judge, results = condition.names, experiment.judge, experiment.results
    changed, watched = _masks(experiment, condition, probe)
    for labels in (experiment.real, experiment.segments):
        # A pair counts only in the examples in which both are real, and in one segment.
        if labels and name in labels.names:
            values, names = labels
            is_alike = values == values.compress(probe.changed, names.index(name))
            watched = [w & y.spread(is_alike, names) for w, y in zip(watched, results, strict=True)]
    waiting = wanted = _positions(experiment, name, watched)
    had_undecided, judge.has_undecided = judge.has_undecided, False
    for base, draw in attempts:
        if not waiting.any():
            break
        after = experiment.run([*map(np.where, changed, experiment.drawn(draw, [name]), base.x)])
        while waiting.any():  # The judge gives the plainest effects first.
            rest = [w & y.spread(waiting, [name]) for w, y in zip(watched, results, strict=True)]
            effects = judge.effects(Comparison([base, after]), rest, least_unseen=0.0)
            if not (moved := _positions(experiment, name, effects)).any():
                break
            waiting = waiting & ~moved
    if waiting.any() and judge.has_undecided:
        raise judge.refusal(condition.title)
    judge.has_undecided = had_undecided
    return np.flatnonzero(wanted & ~waiting), np.flatnonzero(waiting)


def _positions(experiment: Experiment, name: str, masks: Arrays) -> NumPyArray:
    """The positions along `name` at which any result's mask has a True."""
    found = (
        mask.any(tuple(i for i in range(mask.ndim) if i != result.names.index(name)))
        for mask, result in zip(masks, experiment.results, strict=True)
        if name in result.names
    )
    return np.asarray(np.any([*found], 0))


def _trials(
    experiment: Experiment, condition: Condition, probes: int, held: Sequence[int]
) -> Iterator[tuple[Run, _Draw, Iterable[int]]]:
    """The run to compare with, the kind of new values, and the numbers of the probes to use."""

    def spread(count: int) -> list[int]:
        return [i * probes // count for i in range(count)]

    base, each, few = experiment.base, spread(max(probes, TRIALS)), spread(min(probes, TRIALS))
    repeated = partial(Draws.repeated, along=condition.names)
    yield base, Draws.near, each
    yield base, Draws.far, each
    # Redrawn values keep the statistics of x, and constant fills do not.
    yield base, Draws.smallest, few
    yield base, Draws.largest, few
    yield base, repeated, spread(TRIALS)
    yield base, partial(repeated, any_axes=True), spread(TRIALS)
    # Some statistics move only if the watched part is different too. A maximum over the batch stays
    # while each image holds 255, and a capacity may fill only if all tokens take one expert.
    middling, small = partial(Draws.squeezed, start=0.375), partial(Draws.scaled, factor=1e-3)
    others: list[tuple[_Draw, _Draw]] = [
        (middling, Draws.smallest),
        (middling, Draws.largest),
        (small, Draws.largest),
        (repeated, Draws.near),
    ]
    # A boolean input is likely a mask or flags, and other ones would describe another layout.
    is_kept = [i in held or x.dtype == bool for i, x in enumerate(base.x)]
    for start, draw in others:
        redrawn = experiment.redrawn(start, condition.names)
        other = experiment.run([*map(np.where, is_kept, base.x, redrawn)])
        if not has_new_nan(base(), other(), experiment.compared):
            yield other, draw, few


def _masks(
    experiment: Experiment, condition: Condition, probe: Probe, held: Sequence[int] = ()
) -> tuple[Arrays, Arrays]:
    """The elements of each input to change, and those of each result to watch."""
    names = condition.names
    changed = [
        ~x.spread(~probe.changed, names) & (x.has(names) and bool(draws) and i not in held)
        for i, (x, draws) in enumerate(zip(experiment.inputs, experiment.draws, strict=True))
    ]
    watched = [
        y.spread(probe.watched, names) & compared & condition.watches(y)
        for y, compared in zip(experiment.results, experiment.compared, strict=True)
    ]
    return changed, watched


def _usable(experiment: Experiment, condition: Condition, held: Sequence[int] = ()) -> list[Probe]:
    """The probes that could fail."""
    responses, usable = experiment.response_to(condition.names), []
    for probe in condition.probes:
        changed, watched = _masks(experiment, condition, probe, held)
        in_view = [size for size, mask in zip(responses, watched, strict=True) if mask.any()]
        if in_view:
            experiment.refuse_if_constant(in_view)
        if condition.title != "real":  # A change to the padding alone would only test `real` again.
            changed = [*map(np.logical_and, changed, experiment.is_real)]
        if in_view and any(mask.any() for mask in changed):
            usable.append(probe)
    if not usable:
        raise ShapeError(f"{condition.title} cannot fail here. {condition.needs}")
    return usable


def _witness(
    experiment: Experiment, condition: Condition, found: Comparison, changed: Arrays, change: Change
) -> AssertionError:
    """Narrow the changed elements down, by halves, to as few as still move that one result."""
    base, after = found.runs

    def narrow_to(candidates: Iterator[Arrays]) -> bool:
        nonlocal changed, change, after
        for masks in candidates:
            run = experiment.run([*map(np.where, masks, found.runs[1].x, base.x)])
            least_unseen = None if change.is_seen else FLOAT32_EPSILON
            if moved := experiment.first_change(
                Comparison([base, run]), change.only, least_unseen=least_unseen
            ):
                changed, change, after = masks, moved, run
                return True
        return False

    numbers = range(len(changed))
    narrow_to([mask & (j == i) for j, mask in enumerate(changed)] for i in numbers)
    places = []
    for i in [i for i in numbers if changed[i].any()]:
        names = experiment.inputs[i].names
        for axis in sorted(range(len(names)), key=lambda axis: names[axis] not in condition.names):
            while narrow_to(_halves(changed, i, axis)):
                pass
        places.append(experiment.inputs[i].at([_extent(changed[i], x) for x in range(len(names))]))
    message = f"{condition.title} does not hold: changing {' and '.join(places)} changed {change}."
    new_values = [value for x, mask in zip(after.x, changed, strict=True) for value in x[mask][:2]]
    if base is not experiment.base:
        message += " The rest of x was given other values first, the same in both runs."
    elif len(new_values) == 1:
        message += f" Its new value was {new_values[0]}."
    message += " The error's `inputs` has both arguments."
    if np.isnan(change.before):
        message += " NaN times 0 is NaN, so mask it with `jnp.where`."
    if all(x.dtype == bool for x, mask in zip(base.x, changed, strict=True) if mask.any()):
        message += " If that input is a mask, or marks where segments end, close over it."
    if condition.title == "real":
        message += _padding_hint(experiment, changed)
    return failure(message, experiment.as_x(base.x), experiment.as_x(after.x))


def _halves(masks: Arrays, operand: int, axis: int) -> Iterator[Arrays]:
    extent = _extent(masks[operand], axis)
    middle = extent[len(extent) // 2]
    for dropped in (slice(middle, None), slice(middle)) if len(extent) > 1 else ():
        half = [np.array(mask) for mask in masks]
        half[operand][along(axis, dropped)] = False
        yield half


def _extent(mask: NumPyArray, axis: int) -> range:
    """From the first index along `axis` that has a True to the last."""
    indices = np.nonzero(mask)[axis]
    return range(indices.min(), indices.max() + 1)


def _padding_hint(experiment: Experiment, changed: Arrays) -> str:
    for i, token in experiment.padding_tokens().items():
        if changed[i].any():
            return (
                f" If the model makes its mask from `tokens != {token}`, it takes a new token in "
                "the padding for a real one. Then give the model its mask: pass it as a further "
                "input, or close over it."
            )
    return ""
