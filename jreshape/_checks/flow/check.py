"""`check_flow`: from its arguments to the conditions that it checks, in order."""

from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any, SupportsIndex, TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

from ..._audit.reading.naming import Named
from ..._core.arguments import as_integer
from ..._core.binding import as_named_sizes
from ..._core.errors import ShapeError
from ..._core.parsing import as_pattern
from ..._ops.inputs.host_arrays import is_list_of_numbers
from ..._ops.inputs.operands import as_array
from ..._run.arrays import to_jax
from ..calling import traced
from . import conditions
from .conditions import Labels, axis_names, pair_masks
from .effects import check_forbidden, check_required
from .experiment import Experiment
from .laws import check_sum, check_unordered
from .operands import grouped_sizes, operands, parse_flow
from .padding import check_padding
from .subject import Subject

Input = TypeVar("Input")


def check_flow(
    fn: Callable[[Input], object],
    x: Input,
    pattern: str,
    /,
    *,
    apart: str | None = None,
    causal: str | None = None,
    segments: Named | None = None,
    real: Named | None = None,
    unordered: str | None = None,
    allowed: Mapping[str, ArrayLike] | None = None,
    required: Mapping[str, ArrayLike] | None = None,
    tolerance: float | None = None,
    seed: int = 0,
    **sizes: SupportsIndex,
) -> str:
    """Run `fn` on changed copies of `x`, and check which positions affect which.

    Only `x` changes, so `fn` closes over its positions and its other arguments. An NNX model that
    it updates is left as it was. Each condition must hold by itself.

    Args:
        fn: A function or model of one argument, which JAX can trace.
        x: An array, or a tuple of arrays. New values are drawn from those that it holds.
        pattern: The axes of `x` and of the result, as in "b t -> b t v". A tuple has one operand
            for each array, between commas. `-> ...` stands for any results, such as a gradient.
        apart: Names of axes, between spaces, along which no index may affect another. If no result
            has the axis, as a loss does not, the result must be a sum of one term for each index.
        causal: The name of an axis along which no index may affect an earlier one. Every pair of
            indices is tried up to a length of 128. Beyond that they are sampled.
        segments: Ids from `jrs.named`. Positions with different ids may not affect each other.
        real: A mask from `jrs.named`. Positions that are False may affect no others, and results
            at those positions are never compared. If the mask is one of the inputs, each example
            is also run alone without its padding.
        unordered: Names of axes whose order must not matter. Shuffling one must shuffle the results
            that have it alike, and leave the others as they are.
        allowed: For the name of an axis, a boolean matrix. The input's position `j` may affect the
            result's position `i` only if `mask[i, j]` is True, as in attention.
        required: The same, for pairs that must have an effect.
        tolerance: The largest change that counts as rounding, as a fraction of the result's size.
            By default no size counts as rounding: each change is tried again in float64.
        seed: The seed for the new values.
        **sizes: Sizes that split the pattern's groups.

    Returns:
        A line for each condition, which says what was tried, and then any remarks.

    Raises:
        AssertionError: If a condition does not hold. The message says what was changed and what
            moved, and the error's `inputs` has the arguments that show it.
        ShapeError: If the check could not fail, as when the result does not depend on `x`, or
            cannot be decided, as when `fn` differs from call to call.
        PatternError: If the pattern is malformed, or does not fit the arrays.

    >>> x = np.arange(12.0).reshape(2, 6)
    >>> print(jrs.check_flow(lambda x: x.cumsum(1), x, "b t -> b t", apart="b", causal="t"))
    apart='b' holds: every pair of positions
    causal='t' holds: every pair of positions
    """
    given = as_named_sizes(sizes, as_pattern(pattern))
    input_sides, result_sides = parse_flow(pattern, given)
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < np.inf):
        raise ShapeError(f"tolerance must be a finite number, at least 0; got {tolerance!r}.")
    random = np.random.default_rng(as_integer(seed, "seed", 0))
    arrays = _as_arrays(fn, x)
    inputs = operands(pattern, input_sides, arrays, "x", given)

    mask = None if real is None else Labels.of("real", real)
    ids = None if segments is None else Labels.of("segments", segments)
    batches, shuffled = axis_names("apart", apart), axis_names("unordered", unordered)
    may, pairs = pair_masks("allowed", allowed, inputs), pair_masks("required", required, inputs)
    conditions.refuse_contradictions(pairs, may, axis_names("causal", causal))
    must = [conditions.required(name, m, random) for name, m in pairs.items()]
    padding = [conditions.real(mask)] if mask else []
    independent = [conditions.apart(name, inputs) for name in batches]
    others = [
        *([conditions.segments(ids)] if ids else []),
        *(conditions.causal(name, inputs, random) for name in axis_names("causal", causal)),
        # A mask that allows everything says nothing, but may stand beside the same `required`.
        *(conditions.allowed(name, m, random) for name, m in may.items() if not (must and m.all())),
    ]
    if not (padding or independent or others or shuffled or must):
        raise ShapeError(
            'check_flow needs a condition: apart="b", causal="t", segments=, real=, unordered=, '
            "allowed= or required=. Without one it could not fail."
        )

    subject = _subject(fn, arrays)
    given += grouped_sizes(inputs, result_sides)
    results = operands(pattern, result_sides, subject.result, "result", given)
    summed = {x.title: x.names[0] for x in independent if not any(map(x.watches, results))}
    for condition in padding + independent + others + must:
        if condition.title not in summed:
            condition.check_axes(inputs, results)
    experiment = Experiment(subject, arrays, (inputs, results), mask, ids, tolerance, random)

    # A leak from the padding breaks other conditions too, so `real` goes first and names the cause.
    checks = {
        x.title: partial(check_padding, experiment, x, fn, batches, is_loss=bool(summed))
        for x in padding
    }
    for condition in independent + others:
        checks[condition.title] = partial(check_forbidden, experiment, condition)
    checks |= {title: partial(check_sum, experiment, name, fn) for title, name in summed.items()}
    checks |= {f"unordered={x!r}": partial(check_unordered, experiment, x) for x in shuffled}
    checks |= {x.title: partial(check_required, experiment, x) for x in must}
    lines, undecided = [], []
    for title, check in checks.items():
        lines.append(check())
        undecided += [title] * experiment.judge.has_undecided
    # These refusals come last, since a later condition may have shown a plain failure.
    if undecided:
        raise experiment.judge.refusal(undecided[0])
    experiment.note_nan()
    return "\n".join([*lines, *experiment.remarks])


def _as_arrays(fn: Callable[[Any], object], x: object) -> Any:
    """`x` with JAX arrays for leaves."""
    if not callable(fn):
        raise ShapeError(f"check_flow takes a function first, got a {type(fn).__name__}.")
    if isinstance(x, Mapping) and (type(x) is not dict or list(x) != sorted(x)):
        raise ShapeError(
            "x is a dict, whose arrays JAX would put in another order than the pattern's. Pass a "
            "tuple, `tuple(x.values())`, and a function that makes the dict again: "
            f"`lambda arrays: fn(dict(zip({list(x)}, arrays)))`."
        )
    arrays = jax.tree.map(lambda leaf: to_jax(as_array(leaf)), x, is_leaf=is_list_of_numbers)
    if any(jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key) for a in jax.tree.leaves(arrays)):
        raise ShapeError("x holds random keys. Let the function close over them.")
    return arrays


def _subject(fn: Callable[..., object], x: Any) -> Subject:
    try:
        return Subject(fn, x)
    except Exception as error:
        if not (isinstance(x, tuple | list) and _can_be_traced(fn, *x)):
            raise
        raise ShapeError(
            "check_flow passes x to the function as one argument, but this function takes the "
            "arrays one by one. Write `lambda arrays: fn(*arrays)`."
        ) from error


def _can_be_traced(fn: Callable[..., object], *args: object) -> bool:
    try:
        traced(fn, *args)
    except Exception:
        return False
    return True
