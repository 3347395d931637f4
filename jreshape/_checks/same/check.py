"""`check_same`: does a port compute what its reference does?"""

import sys
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import jax
import numpy as np

from ..._core.errors import ShapeError
from ..._internals.staging import is_eager
from ..._ops.inputs.operands import asnumpy
from ..calling import compiled
from .matching import Port
from .references import reading, traced_on_arrays
from .report import error_for, text_of_a_pass
from .results import as_array_if_list, is_numbers_in_a_list, leaves, paired
from .verdict import Verdict


def check_same(
    fn: Callable[..., object],
    reference: Callable[..., object] | Mapping[str, Any],
    *args: object,
    tolerance: float | None = None,
) -> str:
    """Check that a port computes what its reference does, and name the line where it does not.

    The results must be equal in value and layout, up to rounding. Dicts pair by key, and other
    results pair in order with the reference's first. Inside, arrays are matched by their values,
    in any layout. Neither model is changed.

    Args:
        fn: A JAX function or an NNX model. It gets each array in `args` as a JAX array.
        reference: A PyTorch module, which gets them as tensors. Or any other function, which gets
            them as they are. Or a mapping of saved arrays, in order, with the results last.
        *args: The arguments of both.
        tolerance: The largest difference that counts as rounding, as a fraction of the result's
            size. Then only the results decide. By default rounding is measured, in float64.

    Returns:
        A text that says how many arrays agreed, and gives the largest error.

    Raises:
        AssertionError: If they differ. Its `places` are the suspect lines, the likeliest first,
            each with `file` and `line`. Its `repair` is None, or a rearrangement that was tried,
            with `file`, `line`, `pattern` and `sizes`.
        ShapeError: If the reference differs from call to call, either has no result, or it cannot
            be decided, as for an integer that differs through a near tie.

    >>> x, w = np.random.default_rng(0).normal(size=(2, 8, 8)).astype(np.float32)
    >>> print(jrs.check_same(lambda x: jnp.tanh(x @ w.T), lambda x: jnp.tanh(w @ x.T).T, x))
    The result agrees with the reference's, and so does 1 array inside. ...
    """
    if not callable(fn):
        raise ShapeError(f"check_same needs a function or a model, got a {type(fn).__name__}.")
    if (torch := sys.modules.get("torch")) and isinstance(fn, torch.nn.Module):
        raise ShapeError("check_same takes the JAX function first, and the PyTorch model second.")
    if not (callable(reference) or isinstance(reference, Mapping)):
        raise ShapeError(
            "the reference must be a function, a model or a mapping of saved arrays, got a "
            f"{type(reference).__name__}. For one array, pass {{'result': array}}."
        )
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < np.inf):
        raise ShapeError(f"tolerance must be a finite number, at least 0; got {tolerance!r}.")
    if not is_eager():
        raise ShapeError("check_same compares values, so call it outside jit, grad and vmap.")

    args = jax.tree.map(as_array_if_list, args, is_leaf=is_numbers_in_a_list)
    traced = traced_on_arrays(fn, args)
    if not any(x.size for x in traced.program.out_avals):
        raise ShapeError("the function returns no values, so there is nothing to compare.")
    with reading(reference, args, traced.outline) as theirs:
        pairs = paired(traced.outline, theirs.outline)
        port = Port(traced, theirs.recording)
        arrays = (x.narrow for x in traced.arguments)
        results = [*map(asnumpy, compiled(traced.program)(traced.program.consts, *arrays))]
        verdict = Verdict(port, theirs, tolerance)
        if difference := verdict.first_difference(pairs, results):
            raise error_for(difference, port, fn)
    compared = {pair.theirs for pair in pairs}
    unpaired = [name for name, number in leaves(theirs.outline) if number not in compared]
    return text_of_a_pass(port, verdict.comparisons, unpaired, tolerance)
