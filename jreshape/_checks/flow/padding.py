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
from .effects import check_forbidden
from .experiment import Experiment, failure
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
    """Each example must give the same result alone, without its padding, as in the batch."""
    assert experiment.real is not None
    mask, names = experiment.real.values != 0, experiment.real.names
    batch = next(x for x in (*batches, "b", "batch", names[0]) if x in names) if names[1:] else None
    subjects: dict[tuple[Sizes, ...], Subject] = {}
    boxes, count = _unpadded_boxes(mask, names, batch), 0
    for box in boxes:
        x = _parts(experiment.x, experiment.inputs, box)
        shapes = tuple(array.shape for array in x)
        if shapes not in subjects and len(subjects) == _MOST_LENGTHS:
            continue
        place = Operand("x", names, (), ()).at([range(box[n].start, box[n].stop) for n in names])
        parts = _parts(experiment.compared, experiment.results, box)
        try:
            subject = subjects.get(shapes) or Subject(fn, jax.tree.map(to_jax, experiment.as_x(x)))
            fits = _fitting_results(experiment, subject, parts, batch)
        except Exception as error:
            raise ShapeError(
                f"real cannot be decided. The mask is one of the inputs, so {place} is run alone, "
                f"but the function refuses that shorter input ({type(error).__name__}: {error}). "
                "Let the function close over the mask. Then only the padding's values are tried."
            ) from error
        subjects[shapes] = subject
        triples = zip(fits, parts, subject.result_types, strict=True)
        alone = Run(subject, x, [part.shape if fit else own.shape for fit, part, own in triples])
        placed = partial(_placed, experiment.results, box, fits)
        count += any(fits)
        if change := experiment.first_change(
            Comparison([experiment.base, alone], placed), experiment.compared
        ):
            message = (
                f"real does not hold: running {place} alone, without its padding, changed "
                f"{change}. The error's `inputs` has both arguments. The result depends on the "
                "other examples, or on the padding being there at all. It may divide by the padded "
                "length, or add a bias to zeroed padding before a convolution."
            )
            if any(box[name].start for name in names if name != batch):
                message += (
                    " This example is padded on the left, so also look for positions that count "
                    "from the array's start, and not from the first real token."
                )
            raise failure(message, experiment.as_x(experiment.x), experiment.as_x(x))
    if not count:
        return "No example could be compared alone, so only the padding's values were tried."
    return f"Of {len(boxes)} padded examples, {count} were also run alone without their padding."


def _parts(arrays: Arrays, operands: list[Operand], box: dict[str, slice]) -> Arrays:
    return [x[operand.slices(box)] for x, operand in zip(arrays, operands, strict=True)]


def _unpadded_boxes(
    mask: NumPyArray, names: tuple[str, ...], batch: str | None
) -> list[dict[str, slice]]:
    """For each example with padding at its ends, the smallest box around its real positions."""
    boxes = []
    indices = np.indices(mask.shape, sparse=True)
    for example in range(mask.shape[names.index(batch)]) if batch else [0]:
        own = mask & (indices[names.index(batch)] == example) if batch else mask
        if own.any():
            ends = zip(names, np.nonzero(own), strict=True)
            box = {name: slice(int(x.min()), int(x.max()) + 1) for name, x in ends}
            if any(
                box[x] != slice(0, size)
                for x, size in zip(names, mask.shape, strict=True)
                if x != batch
            ):
                boxes.append(box)
    return boxes


def _fitting_results(
    experiment: Experiment, alone: Subject, parts: Arrays, batch: str | None
) -> list[bool]:
    """Which results of one example can be compared with their part of the batch's results."""
    fits = []
    for result, part, found in zip(experiment.results, parts, alone.result_types, strict=True):
        expected = result._replace(shape=part.shape).array_shape
        sizes = zip(found.shape, expected, result.array_shape, strict=True)
        if any(size != wanted != padded for size, wanted, padded in sizes):
            raise ValueError(f"{result.label} has shape {found.shape}, and not {expected}")
        fits.append(found.shape == expected and (batch is None or batch in result.names))
    return fits


def _placed(
    results: list[Operand], box: dict[str, slice], fits: list[bool], padded: Arrays, alone: Arrays
) -> tuple[Arrays, Arrays]:
    """The batch's results, and the same with one example's own results in their place."""
    replaced = [np.array(y) for y in padded]
    for y, part, result, is_fitting in zip(replaced, alone, results, fits, strict=True):
        if is_fitting:
            y[result.slices(box)] = part
    return padded, replaced
