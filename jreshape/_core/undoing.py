"""`undo`: the inverse of a plan, for a result whose sizes have changed.

The plan is first resized to match the result, and then inverted. A factor can take a new size if
the caller states it, or if it is a carried axis: an input axis that no step splits, pads or takes
windows of.
"""

from collections.abc import Mapping
from functools import reduce

from .arguments import Sizes
from .errors import ShapeError, counted
from .factoring import EllipsisAxes
from .parsing import did_you_mean
from .steps import Padding, Placement, Regrouping, Resizable, Steps, Windows
from .steps.base import Carried
from .symbolic import exact_quotient, same_shape


def undoing_steps(steps: Steps, shape: Sizes, sizes: Mapping[str, int | Sizes]) -> Steps:
    """The steps that take a result of this `shape` back to the layout of the plan's input."""
    forward = tuple(step for step in steps if not isinstance(step, Placement))
    backward = _undone(forward)
    if not sizes and shape == forward[-1].output_shape:
        return backward
    resizable = _resizable(forward)
    if sizes:
        resizable = _rescaled(resizable, sizes)
    if len(shape) != len(resizable[-1].output_shape):
        resizable = _with_rank(resizable, shape)
    return _undone(tuple(_resized(resizable, shape, sizes)))


def _undone(steps: Steps) -> Steps:
    return tuple(back for undone in [step.undone() for step in steps][::-1] for back in undone)


def _resizable(steps: Steps) -> list[Resizable]:
    """The steps, if all can be resized. Adjacent paddings merge, so a length is rounded once."""
    kept: list[Resizable] = []
    for step in steps:
        if not isinstance(step, Resizable):
            raise ShapeError(f"it takes only the shape {steps[-1].output_shape}.")
        if kept and isinstance(step, Padding) and isinstance(kept[-1], Padding):
            kept[-1] = step.around(kept[-1])
        else:
            kept.append(step)
    return kept


def _rescaled(steps: list[Resizable], stated: Mapping[str, int | Sizes]) -> list[Resizable]:
    """Apply the sizes that the user stated, and propagate them backwards and then forwards."""
    sizes, window = _names_and_window(steps, stated)
    changed = [step.with_sizes(sizes, window) for step in steps]
    for i in reversed(range(len(steps) - 1)):
        planned, own, wanted = steps[i].output_shape, changed[i], changed[i + 1].input_shape
        choices = zip(planned, own.output_shape, wanted, strict=True)
        changed[i] = own.with_output_shape(tuple(b if c == a else c for a, b, c in choices))
    return _with_input_shape(changed, changed[0].input_shape)


def _names_and_window(
    steps: list[Resizable], stated: Mapping[str, int | Sizes]
) -> tuple[dict[str, int], Sizes]:
    """Sort the keywords of `undo` into named sizes and a window size.

    `size=` is the window size, unless a pattern has an axis called `size`.
    """
    names = [name for step in steps if isinstance(step, Regrouping) for name in step.names]
    ranks = [rank for rank in map(len, map(_window_axes, steps)) if rank]
    sizes, window = {}, ()  # type: dict[str, int], Sizes
    for name, size in stated.items():
        if name in names and not isinstance(size, tuple):
            sizes[name] = size
        elif name != "size":
            raise ShapeError(f"{name}={size} names no axis of the plan.{did_you_mean(name, names)}")
        elif len(ranks) != 1:
            raise ShapeError(
                "size= is for a plan that takes windows once and keeps their axes whole. "
                "For a pattern, give the new sizes by name."
            )
        else:
            window = size if isinstance(size, tuple) else (size,) * ranks[0]
            if len(window) != ranks[0]:
                raise ShapeError(f"size={size} needs {counted(ranks[0], 'number')}.")
    return sizes, window


def _window_axes(step: Resizable) -> tuple[int, ...]:
    """The output axes that hold the sizes of the step's windows."""
    if isinstance(step, Windows):
        return tuple(range(len(step.input_shape), len(step.output_shape)))
    if isinstance(step, Regrouping):
        axis_of = {factor: i for i, axis in enumerate(step.target) for factor in axis}
        return tuple(axis_of[factor] for factor in step.window_factors if factor in axis_of)
    return ()


def _with_rank(steps: list[Resizable], shape: Sizes) -> list[Resizable]:
    """Adapt the steps to a result of another rank, by changing which axes `...` stands for."""
    planned = steps[-1].output_shape
    ellipsis = reduce(lambda a, b: a and b and a.then(b), (step.ellipsis for step in steps))
    if ellipsis is None:
        raise ShapeError(f"its rank is not {len(planned)}, and the plan has no `...` to adapt.")
    if (rank := ellipsis.rank + len(shape) - len(planned)) < 0:
        raise ShapeError(f"it needs at least {len(planned) - ellipsis.rank} axes.")
    sizes = shape[ellipsis.target : ellipsis.target + rank]
    start = ellipsis.source
    changed = []
    for step in steps:
        assert isinstance(step.ellipsis, EllipsisAxes)
        moved_to = start - step.ellipsis.source + step.ellipsis.target
        changed.append(step.with_axes(start, moved_to, ellipsis.rank, sizes))
        start = moved_to
    return changed


def _resized(steps: list[Resizable], shape: Sizes, stated: Mapping[str, object]) -> list[Resizable]:
    """Resize the steps to the input shape for which they would have returned `shape`."""
    source = list(steps[0].input_shape)
    carried: Carried = [(axis,) for axis in range(len(source))]
    for step in steps:
        carried = step.carried_after(carried)
    for axis, (size, planned) in enumerate(zip(shape, steps[-1].output_shape, strict=True)):
        if size == planned or (not carried[axis] and same_shape((size,), (planned,))):
            continue
        problem = f"its axis {axis} has size {size} where the plan has {planned}"
        if len(carried[axis]) != 1:
            raise ShapeError(
                f"{problem}. One factor that was a whole input axis could take a new size, and "
                f"this axis has {'more than one' if carried[axis] else 'none'}."
                + _size_keywords_hint(steps[-1], shape, carried, axis, stated)
            )
        (changed,) = carried[axis]
        # With that input axis at 1, the output axis is the product of its other factors.
        others = _with_input_shape(steps, (*source[:changed], 1, *source[changed + 1 :]))
        multiple = others[-1].output_shape[axis]
        new_size = None if multiple == 0 else exact_quotient([size], [multiple])
        if new_size is None:
            hint = _size_keywords_hint(steps[-1], shape, carried, axis, stated)
            raise ShapeError(f"{problem}, and that is not a multiple of {multiple}.{hint}")
        source[changed] = new_size
    return _with_input_shape(steps, tuple(source))


def _size_keywords_hint(
    last: Resizable, shape: Sizes, carried: Carried, refused: int, stated: Mapping[str, object]
) -> str:
    """A hint that lists the keywords with which `undo` would accept this shape."""
    if isinstance(last, Windows) and any(window.dilation > 1 for window in last.windows):
        return " Dilated windows cannot come back at another scale."
    if refused in (window_axes := _window_axes(last)):
        are_known = all(len(last.output_factors[axis]) == 1 for axis in window_axes)
        keywords = [f"size={tuple(shape[axis] for axis in window_axes) if are_known else '...'}"]
    elif len(last.output_factors[refused]) == 1:
        keywords = [
            f"{factors[0].name}={size}"
            for size, factors, held in zip(shape, last.output_factors, carried, strict=True)
            if len(factors) == 1 and factors[0].name and factors[0].size != size and not held
        ]
    else:
        keywords = [f"{name}=..." for name, _ in last.output_factors[refused] if name]
    new = {keyword.partition("=")[0] for keyword in keywords}
    keywords[:0] = [f"{name}={size}" for name, size in stated.items() if new and name not in new]
    call = f"undo(y, {', '.join(keywords)})"
    return f" If the tiles came back at another scale, state their sizes: {call}." * bool(keywords)


def _with_input_shape(steps: list[Resizable], shape: Sizes) -> list[Resizable]:
    resized = []
    for step in steps:
        resized.append(step.with_input_shape(shape))
        shape = resized[-1].output_shape
    return resized
