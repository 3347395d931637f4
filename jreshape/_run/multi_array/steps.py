"""Running the steps of one operand or one result of a multi-array verb."""

from collections.abc import Sequence
from functools import cached_property

import jax
import numpy as np

from ..._core.program import lower
from ..._core.provenance import Factor, FactoredShape, state_names
from ..._core.steps import Steps, with_out_sharding
from ..arrays import Array, is_eager
from ..on_jax import run_jax
from ..placement import OutSharding
from ..runner import Runner


class StepsRunner:
    """Runs steps. In a trace it takes no fast path, so that XLA is free to fuse them."""

    def __init__(self, verb: str, steps: Steps) -> None:
        self.verb, self.steps = verb, steps
        self._program = lower((verb,), steps)
        self._does_nothing = not self._program.operations
        self._numpy_shape = self._program.only_reshapes_to

    def __call__(self, x: Array, sharding: OutSharding = None) -> Array:
        if sharding is not None:
            return StepsRunner(self.verb, with_out_sharding(self.steps, sharding))(x)
        if self._does_nothing:
            return x
        if type(x) is np.ndarray and self._numpy_shape:
            return x.reshape(self._numpy_shape)
        if isinstance(x, jax.Array) and not is_eager(x):
            return run_jax(self._program, x)
        return self._runner.run(x)

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self._program)


def state_names_of(
    before: Sequence[StepsRunner],
    operands: Sequence[object],
    after: Sequence[StepsRunner],
    results: Sequence[object],
) -> None:
    """Tell the audit what the pattern calls each axis."""
    state_names(
        [
            (x, _without_sum_labels(b.steps[0].input_factors))
            for b, x in zip(before, operands, strict=True)
        ],
        [
            (y, _without_sum_labels(b.steps[-1].output_factors))
            for b, y in zip(after, results, strict=True)
        ],
    )


def _without_sum_labels(shape: FactoredShape) -> FactoredShape:
    """The shape with only the user's names: a sum's label, such as "m+n", is removed."""
    return tuple(tuple(Factor(n * n.isidentifier(), size) for n, size in axis) for axis in shape)
