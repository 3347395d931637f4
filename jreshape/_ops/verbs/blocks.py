"""The verbs that cut an array into blocks: pixel shuffles and sliding windows."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Literal, TypeAlias

from ..._core.arguments import (
    ShapeLike,
    Sizes,
    as_choice,
    as_input_shape,
    as_integer,
    as_shape,
    is_several,
)
from ..._core.errors import ShapeError, error_context
from ..._core.operations import PadMode, ReductionName
from ..._core.patterns import block_steps
from ..._core.remainders import Pad, Remainder, Setting, as_setting, with_remainder_hint
from ..._core.windows import WindowOptions, as_window_options, window_steps
from ..._run.placement import OutSharding, as_sharding
from ..plans.plan import Plan, make_plan
from .definition import cached_plans, verb

Mode: TypeAlias = Literal["DCR", "CRD"]
Channels: TypeAlias = Literal["last", "first"]
WindowPadding: TypeAlias = Literal["same", "valid"] | ShapeLike | Iterable[ShapeLike]
WindowMode: TypeAlias = PadMode | Pad | Iterable[PadMode | Pad]


@verb
def space_to_depth(
    input_shape: ShapeLike,
    block: ShapeLike,
    *,
    mode: Mode = "DCR",
    channels: Channels = "last",
    remainder: Remainder = "error",
    out_sharding: OutSharding = None,
) -> Plan:
    """Move each block of pixels into the channels.

    Args:
        x: An array, or a pytree of them. Any number of batch axes may come first.
        block: One size for each spatial axis. An integer is a square in two dimensions.
        mode: "DCR" orders the new channels by (row, column, channel), as TensorFlow does. "CRD"
            orders them by (channel, row, column), as PyTorch's `pixel_unshuffle` does.
        channels: Whether the channel axis comes "last", or "first" before the spatial axes.
        remainder: For a spatial axis that does not divide: "error", "pad", "drop" or a `Pad`.
        out_sharding: The result's sharding, even if data has to move between devices.

    Raises:
        ShapeError: If the input has too few axes, or a spatial axis does not divide.
        ShardingError: If data would move between devices without `out_sharding`.

    >>> jrs.space_to_depth(jnp.zeros((8, 4, 6, 3)), 2).shape
    (8, 2, 3, 12)
    >>> jrs.space_to_depth(jnp.zeros((8, 5, 4, 6, 3)), (2, 2, 3), remainder="pad").shape
    (8, 3, 2, 2, 36)
    """
    source, options = as_input_shape(input_shape), as_block_options(block, mode, channels)
    setting, sharding = as_setting(remainder), as_sharding(out_sharding)
    return _blocks("space_to_depth", source, options, setting, sharding)


@verb
def depth_to_space(
    input_shape: ShapeLike,
    block: ShapeLike,
    *,
    mode: Mode = "DCR",
    channels: Channels = "last",
    out_sharding: OutSharding = None,
) -> Plan:
    """Spread channels out into blocks of pixels: the inverse of `space_to_depth`.

    Args:
        x: An array, or a pytree of them. Any number of batch axes may come first.
        block: One size for each spatial axis. An integer is a square in two dimensions.
        mode: The order of the channels, as in `space_to_depth`. "CRD" is PyTorch's
            `pixel_shuffle`.
        channels: Whether the channel axis comes "last", or "first" before the spatial axes.
        out_sharding: The result's sharding, even if data has to move between devices.

    Raises:
        ShapeError: If the input has too few axes, or its channels do not fill whole blocks.
        ShardingError: If data would move between devices without `out_sharding`.

    >>> jrs.depth_to_space(jnp.zeros((8, 12, 2, 3)), 2, channels="first").shape
    (8, 3, 4, 6)
    >>> jrs.depth_to_space(jnp.zeros((8, 100, 12)), (4,)).shape
    (8, 400, 3)
    """
    source, options = as_input_shape(input_shape), as_block_options(block, mode, channels)
    return _blocks("depth_to_space", source, options, "error", as_sharding(out_sharding))


@verb
def windows(
    input_shape: ShapeLike,
    size: ShapeLike,
    *,
    stride: ShapeLike = 1,
    axis: ShapeLike = -1,
    dilation: ShapeLike = 1,
    padding: WindowPadding = 0,
    mode: WindowMode = "constant",
    reduction: ReductionName | None = None,
    remainder: Remainder = "error",
    out_sharding: OutSharding = None,
) -> Plan:
    """Sliding windows: NumPy's `sliding_window_view`, taken every `stride`.

    Each axis in `axis` then counts the windows, and the windows' own axes come last. A NumPy
    result is a view where it can be. The plan's `undo` averages overlaps.

    Args:
        x: An array, or a pytree of them. A list is stacked first.
        size: The length of a window, or one length for each axis.
        stride: The distance between two windows, or one distance for each axis.
        axis: One axis or several. By default, as many of the last axes as there are sizes.
        dilation: The distance between two elements of a window, or one distance for each axis.
        padding: "same" for one window in each stride, as in `jax.lax`. Or the width at both ends;
            or for each axis, a width or a `(before, after)` pair.
        mode: What `padding` holds, as in `Pad`: "constant", "edge", "reflect" or "wrap", or a
            `Pad` that states a value. One, or one for each axis. `remainder` has its own.
        reduction: A name that `reduce` takes. Each window is then reduced, and has no axes in the
            result. Padding with no stated value or mode is left out.
        remainder: For windows that do not end with the padded axis. "error" refuses, and "drop"
            leaves the rest out. "pad" or a `Pad` adds one more window if it would start before
            the trailing padding, as ceil mode does in PyTorch and ONNX.
        out_sharding: The result's sharding, even if data has to move between devices.

    Raises:
        ShapeError: If the windows do not fit, or a size or stride is below 1 or above 2**31 - 1;
            or if a window to reduce would be all padding.
        ShardingError: If data would move between devices without `out_sharding`.

    >>> jrs.windows(np.arange(1, 7), 3, stride=2, remainder="pad")
    array([[1, 2, 3],
           [3, 4, 5],
           [5, 6, 0]])
    >>> jrs.windows(jnp.zeros((8, 32, 32, 3)), (5, 5), stride=3, axis=(1, 2)).shape
    (8, 10, 10, 3, 5, 5)
    >>> jrs.windows(np.array([1.0, 2.0, 6.0]), 3, padding="same", reduction="mean")
    array([1.5, 3. , 4. ])
    """
    source = as_input_shape(input_shape)
    options = as_window_options(size, stride, axis, dilation, padding, mode, reduction)
    return _windows(source, options, as_setting(remainder), as_sharding(out_sharding))


def as_block(block: Any) -> int | Sizes:
    if not is_several(block):
        return as_integer(block, "block", 1)
    if not (sizes := as_shape(block, "block", 1)):
        raise ShapeError("block needs one size for each spatial axis, and has none.")
    return sizes


def as_block_options(block: Any, mode: Any, channels: Any) -> tuple[Sizes, str, str]:
    block = as_block(block)
    return (
        block if isinstance(block, tuple) else (block, block),
        as_choice(mode, "mode", ("DCR", "CRD")),
        as_choice(channels, "channels", ("last", "first")),
    )


@cached_plans
def _blocks(
    name: str,
    source: Sizes,
    options: tuple[Sizes, str, str],
    setting: Setting,
    out_sharding: OutSharding,
) -> Plan:
    build = partial(block_steps, name, source, *options)
    steps = build(setting) if name == "depth_to_space" else with_remainder_hint(build, setting)
    return make_plan(name, steps, out_sharding)


@cached_plans
def _windows(
    source: Sizes, options: WindowOptions, setting: Setting, out_sharding: OutSharding
) -> Plan:
    with error_context(f"cannot take windows of {source}"):
        steps = with_remainder_hint(partial(window_steps, source, options), setting)
    return make_plan("windows", steps, out_sharding)
