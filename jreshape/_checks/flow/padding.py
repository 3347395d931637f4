"""`real`: neither the padding's values nor its being there may affect a real position."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import core

from ..._core.arguments import Sizes
from ..._core.errors import ShapeError
from ..._run.arrays import NumPyArray, to_jax
from .conditions import Condition
from .draws import Draws
from .effects import check_forbidden
from .experiment import Change, Experiment, failure
from .judge import Comparison
from .operands import Operand
from .subject import Arrays, Run, Subject

_MOST_LENGTHS = 8  # Each one is compiled.


def check_padding(
    experiment: Experiment,
    condition: Condition,
    fn: Callable[[Any], object],
    batches: list[str],
    *,
    is_loss: bool,
) -> str:
    """Change the padding's values. If the mask is an input, also run each example without it."""
    held = _held_for_a_loss(experiment) if is_loss else []
    inputs = enumerate(zip(experiment.inputs, experiment.draws, strict=True))
    if held and not any(
        x.has(condition.names) and draws and i not in held for i, (x, draws) in inputs
    ):
        return "real was not tried: it only keeps the padding out of the exchange"
    line = check_forbidden(experiment, condition, held)
    if any(experiment.holds_mask):
        remark = _check_alone(experiment, fn, batches)
    else:
        remark = "The mask is not one of the inputs, so only the padding's values were tried."
    experiment.remarks.append(remark)
    return line


def _held_for_a_loss(experiment: Experiment) -> list[int]:
    """A loss may make its mask from a label such as -100. Then the padding's integers must stay.

    That goes for the tokens too, which the model reads where they are a prompt.
    """
    for i, token in experiment.padding_tokens().items():
        if token < 0 or _compares_with(experiment.subject.program.jaxpr, token):
            experiment.remarks.append(
                f"{experiment.inputs[i].label} marks the padding with {token}, so no integers were "
                "changed there."
            )
            return [i for i, x in enumerate(experiment.x) if x.dtype.kind in "biu"]
    return []


def _compares_with(jaxpr: core.Jaxpr, token: int) -> bool:
    """Whether the program has a comparison such as `labels != token`."""
    operands = (
        x for eqn in jaxpr.eqns if eqn.primitive.name in ("eq", "ne", "gt") for x in eqn.invars
    )
    numbers = (np.asarray(x.val) for x in operands if isinstance(x, core.Literal))
    return any(x.dtype.kind in "iu" and np.all(x == token) for x in numbers) or any(
        _compares_with(inner, token) for inner in core.subjaxprs(jaxpr)
    )


def _check_alone(experiment: Experiment, fn: Callable[[Any], object], batches: list[str]) -> str:
    """Each example must give the same results without its padding as with it.

    The batch is filled with copies of it, so a loss or a batch statistic can be compared too.
    """
    assert experiment.real is not None
    mask, names = experiment.real.values != 0, experiment.real.names
    batch = next(x for x in (*batches, "b", "batch", names[0]) if x in names) if names[1:] else None
    # A maximum ignores zeroed padding until all real values are negative.
    low, high = (partial(Draws.squeezed, start=start) for start in (0.0, 0.75))
    inputs = [experiment.x, *map(experiment.redrawn, (low, high))]
    subjects: dict[tuple[Sizes, ...], Subject] = {}
    examples, count = _padded_examples(mask, names, batch), 0
    for example, box in examples:
        ranges = {name: range(x.start, x.stop) for name, x in box.items()} | {
            batch: range(example, example + 1)
        }
        place = Operand("x", names, (), ()).at([ranges[name] for name in names])
        watched = _own_results(experiment, batch, example)
        parts = _parts(watched, experiment.results, box)
        shapes = tuple(x.shape for x in _parts(experiment.x, experiment.inputs, box))
        if shapes not in subjects and len(subjects) == _MOST_LENGTHS:
            continue
        count += 1
        for values in inputs:
            padded = experiment.run(_copies(values, experiment.inputs, batch, example))
            x = _parts(padded.x, experiment.inputs, box)
            if shapes not in subjects:
                subjects[shapes] = _shorter(experiment, fn, x, parts, place)
            own_shapes = [y.shape for y in subjects[shapes].result_types]
            comparison = Comparison(
                [padded, Run(subjects[shapes], x, own_shapes)],
                partial(_placed, experiment.results, box),
            )
            is_valid = values is experiment.x or all(
                np.isfinite(y[w]).all() for y, w in zip(padded(), watched, strict=True)
            )
            if is_valid and (change := experiment.first_change(comparison, watched)):
                is_left = any(part.start for part in box.values())
                message = _failure_text(place, change, is_left, values is not experiment.x)
                raise failure(message, experiment.as_x(padded.x), experiment.as_x(x))
    if not count:
        return "No example has padding at its ends, so only the padding's values were tried."
    return f"Of {len(examples)} padded examples, {count} were also run alone without their padding."


def _shorter(
    experiment: Experiment, fn: Callable[[Any], object], x: Arrays, parts: Arrays, place: str
) -> Subject:
    """The function on the input `x` without padding. `parts` are the results cut to its length."""
    try:
        subject = Subject(fn, jax.tree.map(to_jax, experiment.as_x(x)))
        for result, part, found in zip(
            experiment.results, parts, subject.result_types, strict=True
        ):
            expected = result._replace(shape=part.shape).array_shape
            sizes = zip(found.shape, expected, result.array_shape, strict=True)
            if any(size != wanted != padded for size, wanted, padded in sizes):
                raise ValueError(f"{result.label} has shape {found.shape}, and not {expected}")
    except Exception as error:
        raise ShapeError(
            f"real cannot be decided. The mask is one of the inputs, so {place} is run alone, but "
            f"the function refuses that shorter input ({type(error).__name__}: {error}). Let the "
            "function close over the mask. Then only the padding's values are tried."
        ) from error
    return subject


def _failure_text(place: str, change: Change, is_left_padded: bool, is_redrawn: bool) -> str:
    text = (
        f"real does not hold: running {place} alone{', with other values' * is_redrawn}, and then "
        f"without its padding, changed {change}. The error's `inputs` has both arguments, as "
        "batches of copies. The result depends on the padding being there at all. It may divide by "
        "the padded length, or add a bias to zeroed padding before a convolution."
    )
    return text + is_left_padded * (
        " This example is padded on the left, so also look for positions that count from the "
        "array's start, and not from the first real token."
    )


def _own_results(experiment: Experiment, batch: str | None, example: int) -> Arrays:
    """The real positions of one example's results. Its copies' results would only repeat them."""
    watched = [np.zeros_like(mask) for mask in experiment.compared]
    box = {batch: slice(example, example + 1)} if batch else {}
    for own, mask, result in zip(watched, experiment.compared, experiment.results, strict=True):
        own[result.slices(box)] = mask[result.slices(box)]
    return watched


def _copies(arrays: Arrays, operands: list[Operand], batch: str | None, example: int) -> Arrays:
    """Batches in which every example is this one."""
    one = _parts(arrays, operands, {batch: slice(example, example + 1)} if batch else {})
    return [np.broadcast_to(part, x.shape) for part, x in zip(one, arrays, strict=True)]


def _parts(arrays: Arrays, operands: list[Operand], box: dict[str, slice]) -> Arrays:
    return [x[operand.slices(box)] for x, operand in zip(arrays, operands, strict=True)]


def _padded_examples(
    mask: NumPyArray, names: tuple[str, ...], batch: str | None
) -> list[tuple[int, dict[str, slice]]]:
    """Each example with padding at its ends, and the smallest box around its real positions."""
    examples = np.moveaxis(mask, names.index(batch), 0) if batch else mask[None]
    found = []
    for number, own in enumerate(examples):
        ends = [slice(int(x.min()), int(x.max()) + 1) for x in np.nonzero(own) if x.size]
        if ends and own[tuple(ends)].size < own.size:
            found.append((number, dict(zip((x for x in names if x != batch), ends, strict=True))))
    return found


def _placed(
    results: list[Operand], box: dict[str, slice], padded: Arrays, unpadded: Arrays
) -> tuple[Arrays, Arrays]:
    """The results with padding, and the same with those without padding written into them.

    A result that shrank along an axis under another name has no place to go, and is left out.
    """
    replaced = [np.array(y) for y in padded]
    for y, part, result in zip(replaced, unpadded, results, strict=True):
        place = y[result.slices(box)] if y.ndim else y
        if place.size == part.size:
            place[...] = part.reshape(place.shape)
    return padded, replaced
