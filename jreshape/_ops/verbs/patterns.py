"""The verbs that are given a pattern in einops' notation."""

from dataclasses import replace
from functools import partial
from typing import Any, SupportsIndex

from ..._core.arguments import ShapeLike, Sizes, as_input_shape
from ..._core.binding import NamedSizes, as_named_sizes
from ..._core.operations import Reducer
from ..._core.parsing import as_pattern
from ..._core.patterns import pattern_steps, verb_of
from ..._core.remainders import (
    NamedSettings,
    RemainderByName,
    Setting,
    as_pattern_settings,
    with_remainder_hint,
)
from ..._core.steps import Reduction
from ..._core.symbolic import is_symbolic
from ..._run.placement import OutSharding, as_sharding
from ..plans.plan import Plan, make_plan
from .definition import cached_plans, unescaped, verb


@verb
def rearrange(
    input_shape: ShapeLike,
    /,
    pattern: str,
    *,
    remainder: RemainderByName | SupportsIndex = "error",
    out_sharding: OutSharding | SupportsIndex = None,
    **sizes: SupportsIndex,
) -> Plan:
    """Reorder, split and merge axes, in einops' notation.

    Args:
        x: An array, or a pytree of them in which each name has one size. A list is stacked first.
        pattern: The input's axes, `->`, and the output's. Parentheses group axes into one, and
            `...` stands for any number of axes.
        remainder: For a split axis that does not divide: "error", "pad", "drop" or a `Pad`. A
            dict gives one of those for the axis that holds each name.
        out_sharding: The result's sharding, even if data has to move between devices.
        **sizes: The sizes of all but one name in each group on the left. Any keyword that is
            given an integer is such a size, whatever its name.

    Raises:
        PatternError: If the pattern is malformed, or does not fit the shape.
        ShardingError: If data would move between devices without `out_sharding`.

    >>> images = jnp.zeros((8, 32, 32, 3))
    >>> jrs.rearrange(images, "b (h p) (w q) c -> b (h w) (p q c)", p=16, q=16).shape
    (8, 4, 768)
    >>> jrs.rearrange(np.arange(1, 6), "(n k) -> k n", k=2, remainder="pad")
    array([[1, 3, 5],
           [2, 4, 0]])
    >>> rollout = {"obs": np.zeros((16, 4, 7)), "done": np.zeros((16, 4), bool)}
    >>> jax.tree.map(np.shape, jrs.rearrange(rollout, "t e ... -> (e t) ..."))
    {'done': (64,), 'obs': (64, 7)}
    """
    return pattern_plan("rearrange", input_shape, pattern, sizes, remainder, out_sharding)


@verb
def repeat(
    input_shape: ShapeLike,
    /,
    pattern: str,
    *,
    out_sharding: OutSharding | SupportsIndex = None,
    **sizes: SupportsIndex,
) -> Plan:
    """Like `rearrange`, and repeat along the axes that only the right side has.

    Args:
        x: An array, or a pytree of them in which each name has one size. A list is stacked first.
        pattern: As for `rearrange`. A new axis is a number, or a name whose size is given.
        out_sharding: The result's sharding. Each device then makes only its own copies.
        **sizes: The sizes of new axes, and of all but one name in each group on the left.

    Raises:
        PatternError: If the pattern is malformed, or does not fit the shape.
        ShardingError: If data would move between devices without `out_sharding`.

    >>> jrs.repeat(np.array([1, 2]), "n -> (n 3)")
    array([1, 1, 1, 2, 2, 2])
    >>> jrs.repeat(np.array([1, 2]), "n -> (k n)", k=3)
    array([1, 2, 1, 2, 1, 2])
    """
    return pattern_plan("repeat", input_shape, pattern, sizes, "error", out_sharding)


@verb
def reduce(
    input_shape: ShapeLike,
    /,
    pattern: str,
    reduction: Reducer,
    *,
    remainder: RemainderByName | SupportsIndex = "error",
    out_sharding: OutSharding | SupportsIndex = None,
    **sizes: SupportsIndex,
) -> Plan:
    """Like `rearrange`, and reduce the axes that only the left side has.

    Args:
        x: An array, or a pytree of them in which each name has one size. A list is stacked first.
        pattern: As for `rearrange`. A number on the left is an axis to reduce.
        reduction: "sum", "mean", "max", "min", "prod", "any", "all", or a function of
            `(array, axes)`.
        remainder: As for `rearrange`. Padding with no stated value is left out of the reduction.
        out_sharding: The result's sharding, even if data has to move between devices.
        **sizes: The sizes of all but one name in each group on the left.

    Raises:
        PatternError: If the pattern is malformed or does not fit the shape; for the max or min of
            nothing; if a group would be all padding; or if a function would have to leave
            padding out.
        ShardingError: If data would move between devices without `out_sharding`.

    >>> jrs.reduce(np.arange(6), "(n 2) -> n", "max")
    array([1, 3, 5])
    >>> jrs.reduce(np.array([1.0, 3.0, 8.0]), "(n 2) -> n", "mean", remainder="pad")
    array([2., 8.])
    """
    return pattern_plan(reduction, input_shape, pattern, sizes, remainder, out_sharding)


def pattern_plan(
    operation: Reducer,
    input_shape: ShapeLike,
    pattern: Any,
    sizes: dict[str, Any],
    remainder: Any,
    out_sharding: Any,
) -> Plan:
    """The plan of a pattern. As in einops, `operation` is "rearrange", "repeat" or a reduction."""
    if type(remainder) is not str or remainder != "error":
        remainder = as_pattern_settings(option_or_size("remainder", remainder, "error", sizes))
    if out_sharding is not None:
        out_sharding = as_sharding(option_or_size("out_sharding", out_sharding, None, sizes))
    source, pattern = as_input_shape(input_shape), as_pattern(pattern)
    given = as_named_sizes(unescaped(sizes), pattern) if sizes else ()
    if isinstance(operation, str):
        return _pattern_plan(operation, source, pattern, given, remainder, out_sharding)
    verb_of(operation)
    # A function stays out of the cache: it may hold arrays, or be new on every call.
    plan = _pattern_plan(_any_function, source, pattern, given, remainder, out_sharding)
    steps = (replace(s, reducer=operation) if isinstance(s, Reduction) else s for s in plan._steps)
    return Plan(plan._verbs, tuple(steps))


def is_size(value: object) -> bool:
    return hasattr(type(value), "__index__") or is_symbolic(value)


def option_or_size(name: str, value: Any, default: Any, sizes: dict[str, Any]) -> Any:
    """The value of an option such as `remainder=`, which could also be the name of an axis.

    An integer is taken as that axis's size: it is added to `sizes`, and `default` is returned.
    """
    if not is_size(value):
        return value
    sizes[name] = value
    return default


def _any_function(x: Any, axes: tuple[int, ...]) -> Any:
    raise AssertionError("this only stands in for a user's reduction in the cache")


@cached_plans
def _pattern_plan(
    operation: Reducer,
    source: Sizes,
    pattern: str,
    given: NamedSizes,
    remainder: Setting | NamedSettings,
    out_sharding: OutSharding,
) -> Plan:
    name = verb_of(operation)
    build = partial(pattern_steps, operation, pattern, source, given)
    steps = build(remainder) if name == "repeat" else with_remainder_hint(build, remainder)
    return make_plan(name, steps, out_sharding)
