"""The verbs that are given sizes: reshapes and broadcasts."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Literal, SupportsIndex, TypeAlias, get_args

import jax
import numpy as np

from ..._core.arguments import (
    ShapeLike,
    Sizes,
    as_axis,
    as_choice,
    as_input_shape,
    as_integer,
    as_shape,
)
from ..._core.broadcasting import check_broadcast
from ..._core.errors import ShapeError, error_context
from ..._core.inference import (
    ZERO_MEANINGS,
    Zero,
    check_wildcard,
    output_shape,
    solve,
    split_batch_axes,
)
from ..._core.regrouping import merging, reshaping, stretching
from ..._core.remainders import (
    Remainder,
    Setting,
    as_setting,
    fit_factors,
    fitting_steps,
    with_remainder_hint,
)
from ..._core.steps import Regrouping, Steps
from ..._run.arrays import Array
from ..._run.placement import OutSharding, as_sharding
from ..inputs.signatures import array_function
from ..plans.plan import Plan, make_plan
from ..plans.views import run_as_copy, run_as_view
from .definition import cached_plans, run_planned, verb, with_argument_cache

Order: TypeAlias = Literal["C", "F"]

ORDERS = get_args(Order)


@array_function
def reshape(
    x: Any,
    shape: ShapeLike,
    *,
    batch_dims: SupportsIndex = 0,
    order: Order = "C",
    zero: Zero = "literal",
    copy: bool | None = None,
    out_sharding: OutSharding = None,
) -> Any:
    """The elements of `x` in a new shape.

    Args:
        x: An array, or a pytree of them. A list is stacked first.
        shape: The target without the batch axes. One size may be -1.
        batch_dims: How many leading axes stay as they are.
        order: "C" for row-major or "F" for column-major, within each example.
        zero: What a 0 means: a size of zero ("literal"), or the input's axis at that position,
            counted from the left ("copy", as in ONNX) or the right ("copy_right", Core ML MIL).
        copy: False shares the memory of `x`, or raises. True never shares it. By default a JAX
            result is its own buffer, and a NumPy result is a view where NumPy gives one.
        out_sharding: The result's sharding, even if data has to move between devices.

    Raises:
        ShapeError: If the target does not hold as many elements as each example, or if
            `copy=False` cannot be met.
        ShardingError: If data would move between devices without `out_sharding`.

    >>> jrs.reshape(jnp.zeros((0, 28, 28)), -1, batch_dims=1).shape
    (0, 784)
    """
    # This does not use `@verb`, because only the verb has `copy`, and only its plan has `names`.
    arguments = shape, batch_dims, order, zero, out_sharding
    if copy is None and (type(x) is np.ndarray or isinstance(x, jax.Array)):
        return _cached_reshape(x.shape, arguments, {})._run(x)
    options = _reshape_options(*arguments)
    if not isinstance(copy, bool | np.bool_ | None):
        raise ShapeError(f"copy must be None, True or False; got {copy!r}.")
    run = Plan._run if copy is None else run_as_copy if copy else run_as_view
    return run_planned("reshape", partial(_reshape_plan_for, options), x, run=run)


def plan_reshape(
    input_shape: ShapeLike,
    shape: ShapeLike,
    *,
    batch_dims: SupportsIndex = 0,
    order: Order = "C",
    zero: Zero = "literal",
    names: Iterable[str | None] | None = None,
    out_sharding: OutSharding = None,
) -> Plan:
    """The plan of `jrs.reshape`, for one input shape.

    Args:
        input_shape: The shape that the plan takes.
        shape: The target without the batch axes. One size may be -1.
        batch_dims: How many leading axes stay as they are.
        order: "C" for row-major or "F" for column-major, within each example.
        zero: What a 0 in the target means, as in `jrs.reshape`.
        names: A label or None for each axis of `shape`, for descriptions, errors and pictures.
        out_sharding: The result's sharding, even if data has to move between devices.

    Raises:
        ShapeError: If the target does not hold as many elements as each example.

    >>> print(jrs.plan.reshape((32, 28, 28), (-1,), batch_dims=1, names=["pixels"]))
    reshape (32, 28, 28) -> (32, pixels=784)
    """
    options = _reshape_options(shape, batch_dims, order, zero, out_sharding)
    labels = () if names is None else as_axis_names(names, options[0])
    return reshape_plan(as_input_shape(input_shape), labels, options)


@verb
def flatten(
    input_shape: ShapeLike,
    start: SupportsIndex = 0,
    end: SupportsIndex = -1,
    *,
    out_sharding: OutSharding = None,
) -> Plan:
    """Merge neighbouring axes into one.

    Args:
        x: An array, or a pytree of them. A list is stacked first.
        start: The first axis to merge.
        end: The last axis to merge.
        out_sharding: The result's sharding, even if data has to move between devices.

    Raises:
        ShapeError: If an axis is out of range, or `start` comes after `end`.
        ShardingError: If data would move between devices without `out_sharding`.

    >>> jrs.flatten(jnp.zeros((2, 3, 4, 5)), 1, 2).shape
    (2, 12, 5)
    """
    source = as_input_shape(input_shape)
    start, end = as_integer(start, "start"), as_integer(end, "end")
    return flatten_plan(source, start, end, as_sharding(out_sharding))


@verb
def unflatten(
    input_shape: ShapeLike,
    axis: SupportsIndex,
    sizes: ShapeLike,
    *,
    remainder: Remainder = "error",
    out_sharding: OutSharding = None,
) -> Plan:
    """Split one axis into several.

    Args:
        x: An array, or a pytree of them. A list is stacked first.
        axis: The axis to split.
        sizes: The sizes of its parts. One may be -1.
        remainder: For an axis that does not fit the sizes: "error", "pad", "drop" or a `Pad`.
        out_sharding: The result's sharding, even if data has to move between devices.

    Raises:
        ShapeError: If the axis is out of range, or does not fit the sizes.
        ShardingError: If data would move between devices without `out_sharding`.

    >>> jrs.unflatten(jnp.zeros((2, 12)), 1, (3, -1)).shape
    (2, 3, 4)
    >>> jrs.unflatten(np.arange(1, 6), 0, (-1, 3), remainder="pad")
    array([[1, 2, 3],
           [4, 5, 0]])
    """
    source, parts = as_input_shape(input_shape), as_shape(sizes, "sizes", -1)
    setting, sharding = as_setting(remainder), as_sharding(out_sharding)
    return _unflatten(source, as_axis(axis, source), parts, setting, sharding)


@verb
def broadcast_to(
    input_shape: ShapeLike,
    shape: ShapeLike,
    *,
    batch_dims: SupportsIndex = 0,
    out_sharding: OutSharding = None,
) -> Plan:
    """Stretch each example to a shape, by NumPy's rule.

    Args:
        x: An array, or a pytree of them. A list is stacked first.
        shape: The target without the batch axes.
        batch_dims: How many leading axes stay as they are. New axes go after them.
        out_sharding: The result's sharding. Each device then makes only its own copies.

    Raises:
        ShapeError: If an example does not stretch to `shape`.
        ShardingError: If `out_sharding` does not fit the result.

    >>> jrs.broadcast_to(jnp.zeros((8, 3)), (5, 3), batch_dims=1).shape
    (8, 5, 3)
    """
    source, target = as_input_shape(input_shape), as_shape(shape, "the target")
    batch_dims = as_integer(batch_dims, "batch_dims", 0)
    return broadcast_to_plan(source, target, batch_dims, as_sharding(out_sharding))


@array_function
def unbroadcast(g: Any, shape: ShapeLike, *, out_sharding: OutSharding = None) -> Any:
    """Sum `g` down to `shape`: the backward rule of broadcasting from `shape`.

    Args:
        g: An array, or a pytree of them. A list is stacked first.
        shape: A shape that broadcasts to that of `g`.
        out_sharding: The result's sharding, even if data has to move between devices.

    Raises:
        ShapeError: If `shape` does not stretch to the shape of `g`.
        ShardingError: If `out_sharding` does not fit the result.

    >>> jrs.unbroadcast(np.ones((2, 3)), (3,))
    array([2., 2., 2.])
    """
    target, sharding = as_shape(shape, "the target"), as_sharding(out_sharding)
    return run_planned("unbroadcast", lambda leaf: _unbroadcast(leaf.shape, target, sharding), g)


def as_axis_names(names: Any, target: Sizes) -> tuple[str, ...]:
    names = names.split() if isinstance(names, str) else names
    entries = tuple(names) if isinstance(names, Iterable) else (names,)
    if len(entries) != len(target) or not all(isinstance(name, str | None) for name in entries):
        raise ShapeError(f"names needs a string or None for each axis of {target}, got {entries}.")
    return tuple(" ".join((name or "").split()) for name in entries)


_ReshapeOptions: TypeAlias = tuple[Sizes, int, str, str, OutSharding]


def _reshape_options(
    shape: Any, batch_dims: Any, order: Any, zero: Any, out_sharding: Any
) -> _ReshapeOptions:
    return (
        as_shape(shape, "the target", -1),
        as_integer(batch_dims, "batch_dims", 0),
        as_choice(order, "order", ORDERS),
        as_choice(zero, "zero", ZERO_MEANINGS),
        as_sharding(out_sharding),
    )


def _reshape_plan_for(options: _ReshapeOptions, x: Array) -> Plan:
    return reshape_plan(x.shape, (), options)


@with_argument_cache
def _cached_reshape(source: Sizes, *arguments: Any) -> Plan:
    return reshape_plan(source, (), _reshape_options(*arguments))


@cached_plans
def reshape_plan(source: Sizes, names: tuple[str, ...], options: _ReshapeOptions) -> Plan:
    target, batch_dims, order, zero, out_sharding = options
    target = tuple(output_shape(source, target, batch_dims, zero, names))
    return make_plan("reshape", reshaping(source, target, batch_dims, order, names), out_sharding)


@cached_plans
def flatten_plan(source: Sizes, start: int, end: int, out_sharding: OutSharding) -> Plan:
    axes = source or (1,)  # a scalar flattens to one element, as in PyTorch
    first, last = as_axis(start, axes, "start"), as_axis(end, axes, "end")
    if first > last:
        raise ShapeError(f"cannot flatten {source}: start={start} comes after end={end}.")
    return make_plan("flatten", (merging(source, first, min(last + 1, len(source))),), out_sharding)


@cached_plans
def _unflatten(
    source: Sizes, axis: int, sizes: Sizes, setting: Setting, out_sharding: OutSharding
) -> Plan:
    with error_context(f"cannot unflatten axis {axis} of {source} into {sizes}"):
        steps = with_remainder_hint(partial(_splitting_steps, source, axis, sizes), setting)
    return make_plan("unflatten", steps, out_sharding)


def _splitting_steps(source: Sizes, axis: int, sizes: Sizes, setting: Setting) -> Steps:
    check_wildcard(sizes)
    fit = fit_factors(source[axis], tuple(n for n in sizes if n != -1), -1 in sizes, setting)
    parts = solve((fit.length,), sizes, "the axis")
    target = as_shape(source[:axis] + parts + source[axis + 1 :], "the result")
    split = merging(target, axis, axis + len(parts)).swapped()
    return (*fitting_steps(source, {axis: fit}, ellipsis=split.ellipsis), split)


@cached_plans
def broadcast_to_plan(
    source: Sizes, target: Sizes, batch_dims: int, out_sharding: OutSharding
) -> Plan:
    return make_plan("broadcast_to", (_stretching(source, target, batch_dims),), out_sharding)


@cached_plans
def _unbroadcast(source: Sizes, target: Sizes, out_sharding: OutSharding) -> Plan:
    return make_plan("unbroadcast", _stretching(target, source, 0).transposed(), out_sharding)


def _stretching(source: Sizes, target: Sizes, batch_dims: int) -> Regrouping:
    batch, example = split_batch_axes(source, batch_dims)
    return stretching(source, batch + check_broadcast(example, to=target), batch_dims)
