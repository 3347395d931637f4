"""Handwritten gradients, computed step by step. `jax.grad` never uses them."""

from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from itertools import groupby
from typing import Any, TypeAlias, TypeGuard

import jax

from ..._core.descriptions import opposite_verbs
from ..._core.errors import ShapeError, ShardingError
from ..._core.program import lower
from ..._core.regrouping import stretching, unchanged
from ..._core.steps import Placement, Reducing, Step, Steps, transposed, with_out_sharding
from ..._run.arrays import Array, along, is_eager, namespace, refuse_masked, to_jax
from ..._run.dtypes import accumulator, mean_dtype
from ..._run.executables import Executable
from ..._run.placement import (
    OutSharding,
    explicit_sharding,
    gradient_sharding,
    onto_mesh,
    summed_over_devices,
    whole_along,
)
from ..._run.reductions import real_counts, real_mask, winners_and_ties
from ..._run.runner import Runner

_Run: TypeAlias = Callable[[Steps, Any], Any]


class BackwardRule:
    """A plan's gradient. Linear steps are transposed; mean, max, min and prod have own rules."""

    def __init__(self, verbs: tuple[str, ...], steps: Steps, description: str) -> None:
        self._verbs, self._steps, self._description = opposite_verbs(verbs), steps, description
        self._reducers = [step.reducer for step in filter(_needs_a_rule, steps)]
        for reducer in self._reducers:
            if reducer not in ("mean", "max", "min", "prod"):
                advice = "differentiate it with jax.grad" if callable(reducer) else "it is boolean"
                raise ShapeError(f"{description} has no backward rule: {advice}.")

    def __call__(self, g: Array, x: Array | None, out_sharding: OutSharding) -> Array:
        if out_sharding is None:
            out_sharding = gradient_sharding(x)
        if not self._reducers:
            return self._transposed(out_sharding)(g)
        if x is None and any(reducer != "mean" for reducer in self._reducers):
            raise ShapeError(
                f"the gradient of {self._description} depends on its input: call backward(g, x)."
            )
        for array in (g, x):
            refuse_masked(array, "this backward rule")
        if namespace(g, x) is jax.numpy or out_sharding is not None:
            g = onto_mesh(to_jax(g), out_sharding)
            x = None if x is None else onto_mesh(to_jax(x), out_sharding)
            if is_eager(g, x):
                return self._compiled(g, x, out_sharding)
        return _gradient(self._verbs, self._steps, g, x, out_sharding)

    @cached_property
    def _transposed(self) -> Callable[[OutSharding], Runner]:
        verbs, steps = self._verbs, transposed(self._steps)
        return lru_cache(32)(
            lambda sharding: Runner(lower(verbs, with_out_sharding(steps, sharding)))
        )

    @cached_property
    def _compiled(self) -> Callable[..., Array]:
        return Executable(partial(_gradient, self._verbs, self._steps), static_argnums=[2])


def _needs_a_rule(step: Step) -> TypeGuard[Reducing]:
    return isinstance(step, Reducing) and step.reducer != "sum"


def _gradient(
    verbs: tuple[str, ...], steps: Steps, g: Array, x: Array | None, out_sharding: OutSharding
) -> Array:
    # A stage is one reduction with a rule, or all the linear steps between two of those.
    stages: list[Steps] = []
    for needs_rule, group in groupby(steps, _needs_a_rule):
        together = tuple(group)
        stages += [(step,) for step in together] if needs_rule else [together]
    may_move = out_sharding is not None or any(isinstance(step, Placement) for step in steps)
    run = partial(_run, verbs, may_move)
    g, x = summed_over_devices(g), summed_over_devices(x)
    inputs = [x]
    for stage in stages[:-1]:
        x = None if x is None else run(stage, x)
        inputs.append(x)
    shardings = [out_sharding, *map(explicit_sharding, inputs[1:])]
    for stage, stage_input, sharding in reversed(list(zip(stages, inputs, shardings, strict=True))):
        if _needs_a_rule(step := stage[0]):
            g, back = _through_reduction(run, step, g, stage_input)
        else:
            back = transposed(stage) or (unchanged(g.shape),)
        g = run(with_out_sharding(back, sharding), g)
    return g


def _run(verbs: tuple[str, ...], may_move: bool, steps: Steps, x: Array) -> Array:
    """Run steps on `x`. If they need communication and `may_move` allows it, replicate instead."""
    try:
        return _runner(verbs, steps)(x)
    except ShardingError:
        if not may_move:
            raise
        return _runner(verbs, with_out_sharding(steps, jax.P()))(x)


@lru_cache(maxsize=256)
def _runner(verbs: tuple[str, ...], steps: Steps) -> Runner:
    return Runner(lower(verbs, steps))


def _through_reduction(run: _Run, step: Reducing, g: Any, x: Any) -> tuple[Array, Steps]:
    """The gradient for the array that `step` reduces, and the steps from there to its input.

    Narrow floats are computed in float32, as JAX computes a mean.
    """
    xp, axes, keepdims = namespace(g, x), step.axes, (step.with_keepdims(),)
    shape, back = step.gathering[-1].output_shape, transposed(step.gathering)
    dtype = mean_dtype(g.dtype, in_numpy=xp is not jax.numpy)
    g = run(keepdims, g).astype(accumulator(dtype))
    if step.reducer == "mean":
        counts = real_counts(xp, step.real, shape, axes)
        share = g / xp.maximum(counts, 1).astype(g.dtype)
        return share.astype(dtype), (stretching(share.shape, shape, 0), *back)
    parts = run(step.gathering, x)
    if step.reducer == "prod":
        real = real_mask(xp, step.real, parts.shape)
        gradient = g * _product_of_the_others(xp.where(real, parts.astype(g.dtype), 1), axes)
    else:
        winners, ties = winners_and_ties(parts, run((step, *keepdims), x), axes, step.real)
        gradient = xp.where(winners, g / ties.astype(g.dtype), 0)
    return gradient.astype(dtype), back


def _product_of_the_others(x: Any, axes: tuple[int, ...]) -> Any:
    """For each element, the product of all others along `axes`. It never divides, so 0 is safe."""
    xp, x = namespace(x), whole_along(x, axes)

    def product_before(x: Any, axis: int) -> Any:
        first = xp.ones_like(x[along(axis, slice(1))])
        return xp.cumprod(xp.concatenate([first, x[along(axis, slice(-1))]], axis), axis)

    others = xp.ones_like(x)
    for axis in axes:
        after = xp.flip(product_before(xp.flip(x, axis), axis), axis)
        others = others * product_before(x, axis) * after
        x = x.prod(axis, keepdims=True)
    return others
