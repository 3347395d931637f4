"""Concatenating and splitting. Along a sharded axis both move data, so they need `out_sharding`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._core.errors import ShardingError
from ..._core.multi_array.program import Concatenation, MultiArrayProgram, Split
from ..arrays import along, is_masked
from ..placement import (
    OutSharding,
    divides,
    explicit_sharding,
    must_move,
    place,
    resolve,
    sharded_alike,
    split_along,
    summed_over_devices,
    unsplit,
    whole_along,
)
from .steps import StepsRunner

_NumPyOperation = Callable[[list[Any]], list[Any]]


def numpy_module_for(arrays: Sequence[Any]) -> Any:
    """The module to join these NumPy arrays with: `numpy.ma` if any is masked, else `numpy`."""
    for x in arrays:
        if type(x) is not np.ndarray and is_masked(x):
            return np.ma
    return np


def numpy_concatenation(operation: Concatenation) -> _NumPyOperation:
    return lambda pieces: [numpy_module_for(pieces).concatenate(pieces, operation.axis)]


def numpy_split(operation: Split) -> _NumPyOperation:
    indices = [along(operation.axis, slice(*span)) for span in operation.spans]
    return lambda operands: [operands[0][index] for index in indices]


def concatenate_jax(
    program: MultiArrayProgram,
    before: Sequence[StepsRunner],
    after: Sequence[StepsRunner],
    out_sharding: OutSharding,
    operands: Sequence[jax.Array],
) -> list[jax.Array]:
    assert isinstance(program.operation, Concatenation)
    axis, lengths = program.operation
    wanted = common = resolve(out_sharding, program.output_shapes[0], *operands)
    if wanted and not all(divides(wanted, axis, length) for length in lengths):
        common = unsplit(wanted, [axis])  # the pieces do not divide, so shard after joining
    try:
        pieces: list[Any] = [runner(x, common) for runner, x in zip(before, operands, strict=True)]
    except ShardingError as error:
        if wanted is not None:
            raise
        cause = str(error).rpartition("\n")[0]  # drop the fix, which is for one operand only
        advice = "Pass out_sharding=P() (or another spec) to ask for the move."
        raise ShardingError(f"{cause}\n  {advice}") from None
    if wanted is None and len(pieces) > 1 and any(map(explicit_sharding, pieces)):
        for piece in pieces:
            for mesh_axis in split_along(piece, [axis]):
                sharding = jax.typeof(piece).sharding
                can_stay = divides(sharding, axis, sum(lengths))
                fix = sharding if can_stay else unsplit(sharding, [axis])
                raise must_move(program.description, sharding, mesh_axis, repr(fix.spec))
        pieces = sharded_alike(pieces, program.description, "Pass out_sharding to choose.")
        # Each device makes its own repeats. Resharding them later would gather in the gradient.
        for i, (runner, x) in enumerate(zip(before, operands, strict=True)):
            if x.size != pieces[i].size:
                pieces[i] = runner(x, jax.typeof(pieces[i]).sharding)
    is_uniform = len({(x.dtype, x.weak_type) for x in pieces}) == 1
    joined = (lax.concatenate if is_uniform else jnp.concatenate)(pieces, axis)
    return [joined if wanted is None else place(joined, wanted)]


def split_jax(
    program: MultiArrayProgram,
    before: Sequence[StepsRunner],
    after: Sequence[StepsRunner],
    shardings: Sequence[OutSharding],
    places_operand: bool,
    operands: Sequence[jax.Array],
) -> list[Any]:
    assert isinstance(program.operation, Split)
    (axis, lengths), x = program.operation, summed_over_devices(operands[0])
    may_move = bool(shardings) and all(sharding is not None for sharding in shardings)
    if places_operand and (wanted := resolve(shardings[0], x.shape, x)):
        x = place(x, wanted)
    if places_operand or not shardings:
        shardings = [None] * len(lengths)
    if not (mesh_axes := split_along(x, [axis])):
        return list(map(StepsRunner.__call__, after, _pieces(x, program.operation), shardings))

    start = jax.typeof(x).sharding
    if not all(divides(start, axis, length) for length in lengths):
        x = whole_along(x, [axis])
    parts = []
    for runner, piece, sharding in zip(
        after, _pieces(x, program.operation), shardings, strict=True
    ):
        try:
            parts.append(runner(piece, sharding))
        except ShardingError:
            if len(lengths) == 1 and not may_move:
                raise
            parts.append(runner(whole_along(piece, [axis]), sharding))
    if len(lengths) > 1 and not may_move:
        specs = tuple(jax.typeof(part).sharding.spec for part in parts)
        fix = start.spec if places_operand else specs[0] if len(set(specs)) == 1 else specs
        raise must_move(program.description, start, mesh_axes[0], repr(fix))
    return parts


def _pieces(x: jax.Array, operation: Split) -> Sequence[jax.Array]:
    """Unlike slices, one split has one concatenation as its gradient."""
    return lax.split(x, operation.lengths, operation.axis) if operation.lengths else []
