"""From the arguments of `windows` to steps: padding, then windows or a pooling."""

import reprlib
from dataclasses import replace
from typing import Any, NamedTuple

from .arguments import Sizes, as_axis, as_choice, as_integer, as_rank, as_shape, is_several
from .errors import ShapeError
from .factoring import EllipsisAxes, one_axis_each
from .patterns import REDUCTIONS
from .remainders import MAX_LENGTH, Fit, Pad, Setting, fitting_steps, offset_of, padding_steps
from .steps import Cropping, Padding, Pooling, Reduction, Regrouping, Steps, Window, Windows
from .symbolic import (
    check_surely_at_least,
    exact_quotient,
    is_symbolic,
    larger,
    smaller,
    surely_less,
    undecided,
)


class WindowOptions(NamedTuple):
    """The checked arguments. Each tuple has one entry for each axis that gets windows."""

    windows: tuple[Window, ...]  # their axes may still count from the end
    padding: tuple[tuple[int, int], ...] | None  # None for "same"
    fills: tuple[Pad, ...]
    reduction: str | None

    def arguments(self) -> dict[str, Any]:
        """The hashable keywords for `windows` that reproduce these options. A layer stores them."""
        columns = dict(zip(Window._fields, zip(*self.windows, strict=True), strict=True))
        modes = tuple(fill.mode if fill.value is None else fill for fill in self.fills)
        padding = self.padding or "same"
        return columns | {"padding": padding, "mode": modes, "reduction": self.reduction}


def as_window_options(
    size: Any, stride: Any, axis: Any, dilation: Any, padding: Any, mode: Any, reduction: Any
) -> WindowOptions:
    """Validate the arguments of `windows`.

    A single integer applies to every axis. Several sizes with the default `axis` apply to the last
    axes.
    """
    given = {"size": size, "stride": stride, "dilation": dilation}
    numbers = {name: _as_fixed(value, name, 1) for name, value in given.items()}
    if is_several(axis):
        as_rank(len(axis := list(axis)), "the number of axes")
        axes = [as_integer(entry, "axis") for entry in axis]
    else:
        axes = [as_integer(axis, "axis")]
        axes = list(range(-len(numbers["size"]), 0)) if axes == [-1] else axes
    columns = [numbers[name] * (1 if is_several(given[name]) else len(axes)) for name in given]
    if not axes or any(len(column) != len(axes) for column in columns):
        shown = {"size": size, "stride": stride} | (
            {"dilation": dilation} if is_several(dilation) else {}
        )
        raise ShapeError(
            f"{', '.join(shown)} and axis need one entry for each axis that gets windows; got "
            + ", ".join(f"{k}={reprlib.repr(v)}" for k, v in (shown | {"axis": axis}).items())
            + "."
        )
    if isinstance(padding, str):
        is_same = as_choice(padding.lower(), "padding", ("same", "valid")) == "same"
        padding = None if is_same else 0
    elif padding is None:
        padding = 0
    return WindowOptions(
        tuple(map(Window, axes, *columns)),
        None if padding is None else tuple(map(_as_pair, _per_axis(padding, "padding", axes))),
        tuple(map(_as_fill, _per_axis(mode, "mode", axes))),
        None if reduction is None else as_choice(reduction, "reduction", REDUCTIONS),
    )


def _as_fixed(value: Any, name: str, least: int) -> Sizes:
    values = as_shape(value, name, least)
    if any(is_symbolic(entry) or entry > MAX_LENGTH for entry in values):
        raise ShapeError(f"{name} must be a fixed number up to {MAX_LENGTH}, got {values}.")
    return values


def _per_axis(value: Any, name: str, axes: list[int]) -> list[Any]:
    if isinstance(value, str) or not is_several(value):
        return [value] * len(axes)
    if len(entries := list(value)) != len(axes):
        is_bare_pair = name == "padding" and len(axes) == 1 and len(entries) == 2
        raise ShapeError(
            f"{name} needs one entry for each of the {len(axes)} axes that get windows, got "
            f"{reprlib.repr(value)}."
            + f" For the two ends of one axis, pass padding=({tuple(entries)},)."
            * is_bare_pair
        )
    return entries


def _as_pair(entry: Any) -> tuple[int, int]:
    match _as_fixed(entry, "padding", 0) * (1 if is_several(entry) else 2):
        case before, after:
            return before, after
        case _:
            raise ShapeError(f"padding is an integer or (before, after), got {entry!r}.")


def _as_fill(mode: Any) -> Pad:
    if isinstance(mode, int | float):
        raise ShapeError(f"to pad with a number, pass mode=jrs.Pad(value={mode}).")
    if not isinstance(mode, Pad):
        return Pad(mode=mode)
    if mode.side != "end" or mode.offset:
        raise ShapeError(
            "a Pad that is given as the mode has no side or offset: padding= has those."
        )
    return mode


def window_steps(shape: Sizes, options: WindowOptions, setting: Setting) -> Steps:
    """Apply `padding`, then pad or crop for `remainder`, and then take or pool the windows."""
    windows = [window._replace(axis=as_axis(window.axis, shape)) for window in options.windows]
    axes = [window.axis for window in windows]
    if len(set(axes)) < len(axes):
        raise ShapeError(f"an axis can get windows only once, got the axes {axes}.")
    as_rank(len(shape) + len(axes), "the output's rank")
    ellipsis = _other_axes(len(shape), axes)
    names, in_place = ("",) * len(shape), ellipsis and ellipsis.before_the_step()

    widths = options.padding or [_same_widths(shape[w.axis], w) for w in windows]
    added = dict(zip(axes, zip(options.fills, widths, strict=True), strict=True))
    stated = padding_steps(shape, added, names, in_place)
    padded = _shape_after(stated, shape)

    fits, lengths = {}, list(padded)
    for i, window in enumerate(windows):
        length = padded[window.axis] + offset_of(setting)
        if options.padding is None and not offset_of(setting):
            count = (shape[window.axis] + window.stride - 1) // window.stride
        else:
            count = _count(length, window, setting, widths[i])
        windows[i] = _canonical(window, count)
        lengths[window.axis] = needed = windows[i].length_of(count)
        if isinstance(setting, Pad):
            # The last window may end before the axis does. `_pad_and_crop` then cuts off the rest.
            may_end_early = count == 0 or surely_less(window.extent - widths[i][1], window.stride)
            padded_to = larger(needed, length) if may_end_early else needed
            fits[window.axis] = Fit(padded_to, setting, max(window.extent, window.stride))
    paddings = [*stated, *fitting_steps(padded, fits, ellipsis=ellipsis)]
    fitting = _pad_and_crop(_merge_paddings(paddings), shape, tuple(lengths), in_place)

    margins = tuple(_margin(fitting, axis) for axis in axes)
    sliding = Windows(tuple(lengths), tuple(windows), ellipsis, margins=margins)
    if options.reduction is None:
        return (*fitting, _as_tiles(sliding) or sliding)
    return _pooling_steps(fitting, sliding, options.reduction)


def _same_widths(length: int, window: Window) -> tuple[int, int]:
    """As in `jax.lax`: one window for each stride, with an odd element of padding at the end."""
    count = (length + window.stride - 1) // window.stride
    total = window.length_of(count) - length if count != 0 else 0
    total = larger(total, 0) if window.stride > window.extent else total
    return total // 2, total - total // 2


def _count(length: int, window: Window, setting: Setting, widths: tuple[int, int]) -> int:
    """The number of windows along one axis."""
    axis, extent, stride = window.axis, window.extent, window.stride
    least = extent if setting == "drop" else 1
    if stride > extent and is_symbolic(length) and not surely_less(least - 1, length):
        raise undecided(f"axis {axis} has a window", f"{length} >= {least}")
    if setting == "drop":
        return larger(0, window.count_in(length))
    if setting != "error":
        return _ceil_mode_count(length, window, widths[1])
    problem = f"axis {axis} has size {length}{' with its padding' * (widths != (0, 0))}"
    if surely_less(length, extent):
        raise ShapeError(f"{problem}, which is less than one window of {extent}.")
    check_surely_at_least(length, extent)
    moves = exact_quotient([length - extent], [stride])
    if moves is None:
        left = (length - extent) % stride
        usual = " That is only padding, which Flax and PyTorch drop." * surely_less(
            left - 1, widths[1]
        )
        raise ShapeError(
            f"{problem}, and windows of {extent} with stride {stride} leave {left} over.{usual}"
        )
    return moves + 1


def _ceil_mode_count(length: int, window: Window, trailing: int) -> int:
    """The windows that fit, and one for the rest if it starts before the `trailing` padding."""
    extent, stride = window.extent, window.stride
    # How far past the end of the axis that last window may reach.
    overhang = larger(0, smaller(stride, extent - trailing) - 1)
    count = window.count_in(length + overhang)
    if surely_less(extent - trailing, stride):
        return count
    # An axis that is shorter than a window gets one, unless it is empty, as a symbolic one may be.
    count, unpadded = larger(1, count), length - trailing
    return count if surely_less(0, unpadded) else count * smaller(unpadded, 1)


def _canonical(window: Window, count: int) -> Window:
    """Reset a stride or dilation that has no effect, as with one window or a size of 1."""
    window = window._replace(dilation=1) if window.size == 1 else window
    return window._replace(stride=window.extent) if count in (0, 1) else window


def _merge_paddings(steps: list[Any]) -> list[Padding]:
    """Merge the last two paddings if neither has a stated value, so a pooling can skip both."""
    if len(steps) > 1 and not steps[-1].is_data and not steps[-2].is_data:
        return [*steps[:-2], steps[-1].around(steps[-2])]
    return steps


def _pad_and_crop(
    paddings: list[Padding], shape: Sizes, lengths: Sizes, ellipsis: EllipsisAxes | None
) -> Steps:
    """Steps that pad `shape` and then crop its ends to `lengths`.

    Padding that would be cropped again is not added in the first place.
    """
    if _shape_after(paddings, shape) == lengths:
        return tuple(paddings)
    if not paddings:
        cut = tuple((0, size - length) for size, length in zip(shape, lengths, strict=True))
        return (Cropping(Padding(lengths, cut, ("",) * len(shape), ellipsis=ellipsis)),)
    *earlier, last = paddings
    source, widths = list(last.input_shape), list(last.widths)
    for axis, (size, length) in enumerate(zip(last.output_shape, lengths, strict=True)):
        if size != length:
            before = smaller(widths[axis][0], length)
            kept = smaller(source[axis], length - before)
            widths[axis] = before, length - before - kept
            if last.mode == "constant" or axis not in last.axes:  # copies need their whole axis
                source[axis] = kept
    last = replace(last, input_shape=tuple(source), widths=tuple(widths))
    return (
        *_pad_and_crop(earlier, shape, last.input_shape, ellipsis),
        *[last] * bool(last.axes),
        *_pad_and_crop([], last.output_shape, lengths, ellipsis),
    )


def _margin(fitting: Steps, axis: int) -> tuple[int, int]:
    """The total padding before and after one axis."""
    pairs = [step.widths[axis] for step in fitting if isinstance(step, Padding)]
    return sum(before for before, _ in pairs), sum(after for _, after in pairs)


def _as_tiles(sliding: Windows) -> Regrouping | None:
    """The windows as a regrouping, which copies nothing. None if they overlap or leave gaps."""
    if any(window.size != window.stride or window.dilation != 1 for window in sliding.windows):
        return None
    sizes, rank = sliding.output_shape, len(sliding.input_shape)
    inner = {axis: factor for factor, axis in enumerate(sliding.axes, rank)}
    source = tuple((axis, inner[axis]) if axis in inner else (axis,) for axis in range(rank))
    target, names = one_axis_each(range(len(sizes))), ("",) * len(sizes)
    return Regrouping(sizes, source, target, names, sliding.ellipsis, tuple(inner.values()))


def _pooling_steps(fitting: Steps, sliding: Windows, reduction: str) -> Steps:
    without_value = [step for step in fitting if isinstance(step, Padding) and not step.is_data]
    padding = without_value[0] if without_value else None
    if padding:
        if padding is not fitting[-1]:
            raise ShapeError(
                f"the {reduction} cannot leave out padding that has no stated value, since the "
                "remainder adds data around it. State its value, as with mode=jrs.Pad(value=0)."
            )
        fitting = fitting[:-1]
        for window in sliding.windows:
            _check_no_window_is_all_padding(window, padding)
    if tiles := _as_tiles(sliding):
        reducing = replace(tiles, target=tiles.target[: len(tiles.source)], ellipsis=None)
        return (*fitting, Reduction(reducing, reduction, padding))
    return (*fitting, Pooling(sliding, reduction, padding))


def _check_no_window_is_all_padding(window: Window, padding: Padding) -> None:
    axis, extent = window.axis, window.extent
    length, (before, after) = padding.input_shape[axis], padding.widths[axis]
    count = window.count_in(padding.output_shape[axis])
    is_empty = surely_less(extent - 1, before) or surely_less(extent - 1, after)
    if surely_less(length, window.dilation) and not is_symbolic(length):
        # A dilated window can step over a short axis. Whether it does is periodic in the window's
        # index, so checking `dilation` windows is enough.
        starts = range(0, min(count, window.dilation) * window.stride, window.stride)
        is_empty |= any((start - before) % window.dilation >= length for start in starts)
    if is_empty and count != 0:
        raise ShapeError(
            f"padding axis {axis} by {before, after} would leave a window that is all padding. "
            "Pad less at that end, or state the value with mode=jrs.Pad(value=0). A remainder that "
            "pads takes a Pad too."
        )
    # No window can step over the axis if some offset within the window always lands on it. That
    # holds if the first window hits element 0, and the padding is less than a window.
    may_step_over = before % window.dilation != 0 or not surely_less(before + after, extent)
    if is_symbolic(length) and window.dilation > 1 and may_step_over:
        check_surely_at_least(length, window.dilation)


def _shape_after(steps: Steps | list[Padding], shape: Sizes) -> Sizes:
    return steps[-1].output_shape if steps else shape


def _other_axes(rank: int, axes: list[int]) -> EllipsisAxes | None:
    """The axes without windows, as a `...` for `undo`. None unless they are all on one side."""
    others = rank - len(axes)
    if min(axes) == others:
        return EllipsisAxes(0, 0, others)
    return EllipsisAxes(len(axes), len(axes), others) if max(axes) < len(axes) else None
