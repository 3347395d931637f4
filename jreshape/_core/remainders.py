"""`remainder=`: what happens to an axis whose length does not fit."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import (
    Any,
    Literal,
    NamedTuple,
    SupportsComplex,
    SupportsFloat,
    SupportsIndex,
    TypeAlias,
    TypeVar,
    get_args,
)

from .arguments import Sizes, as_choice, as_integer, is_tracer
from .errors import ShapeError
from .factoring import EllipsisAxes
from .operations import Number, PadMode
from .parsing import normalized
from .steps import Cropping, Padding, Steps
from .symbolic import (
    check_surely_at_least,
    is_symbolic,
    sure_quotient,
    surely_less,
)

MAX_LENGTH = 2**31 - 1  # masks and windows count positions in int32

_PAD_MODES = get_args(PadMode)
_Result = TypeVar("_Result")


@dataclass(frozen=True, init=False)
class Pad:
    """How `remainder=` pads an axis. `remainder="pad"` is `Pad()`.

    Args:
        value: The number to pad with. Without one the padding is zeros, and a reduction leaves it
            out. With one, or with another mode, the padding counts as data.
        mode: "constant", or "edge", "reflect" or "wrap" to copy elements as `numpy.pad` does.
        side: Where the padding goes: "end", "start" or "both". With "both", an odd element goes
            to the end.
        offset: How many elements to put before the axis in any case, ahead of what `side` then
            adds. It shifts a grid of windows.

    Raises:
        ShapeError: For an unknown mode or side, a negative offset, a value that is not one known
            number, or a value together with a mode that copies.

    >>> jrs.unflatten(np.array([1, 2, 3]), 0, (-1, 2), remainder=jrs.Pad(9, side="start"))
    array([[9, 1],
           [2, 3]])
    >>> jrs.unflatten(np.array([1, 2, 3, 4]), 0, (-1, 2), remainder=jrs.Pad(offset=1))
    array([[0, 1],
           [2, 3],
           [4, 0]])
    """

    value: Number | None = field(compare=False)
    mode: PadMode
    side: Literal["end", "start", "both"]
    offset: int
    # Equality uses this instead of `value`, because 0.0 == -0.0 and NaN != NaN.
    _value_text: str = field(repr=False)

    def __init__(
        self,
        value: complex | SupportsFloat | SupportsComplex | None = None,
        mode: PadMode = "constant",
        side: Literal["end", "start", "both"] = "end",
        offset: SupportsIndex = 0,
    ) -> None:
        number = None if value is None else _as_number(value)
        as_choice(mode, "mode", _PAD_MODES)
        as_choice(side, "side", ("end", "start", "both"))
        if number is not None and mode != "constant":
            raise ShapeError(f"mode={mode!r} copies elements of the array, so it takes no value.")
        offset = as_integer(offset, "offset", 0)
        vars(self).update(
            value=number, mode=mode, side=side, offset=offset, _value_text=repr(number)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Pad, (self.value, self.mode, self.side, self.offset)


Setting: TypeAlias = Literal["error", "drop"] | Pad
Remainder: TypeAlias = Literal["error", "pad", "drop"] | Pad
RemainderByName: TypeAlias = Remainder | Mapping[str, Remainder | str]
NamedSettings: TypeAlias = tuple[tuple[str, Setting], ...]

_PLAIN_PADDING = Pad()


class Fit(NamedTuple):
    """The `length` that a `remainder` setting pads or crops an axis to."""

    length: int
    setting: Setting
    multiple: int  # padding is shorter than this, not counting an offset or an empty axis


def as_setting(remainder: object) -> Setting:
    if isinstance(remainder, Pad):
        return remainder
    if isinstance(remainder, str):
        if remainder == "error":
            return "error"
        if remainder in ("pad", "drop"):
            return _PLAIN_PADDING if remainder == "pad" else "drop"
    raise ShapeError(
        'remainder must be "error", "pad", "drop" or a jrs.Pad, or with a pattern a dict of those '
        f"by axis name; got {reprlib.repr(remainder)}."
    )


def as_pattern_settings(remainder: Any) -> Setting | NamedSettings:
    """A pattern's `remainder`, made hashable: one setting, or (name, setting) pairs."""
    if isinstance(remainder, tuple) and all(type(entry) is tuple for entry in remainder):
        remainder = dict(remainder)  # as a layer stores it
    if isinstance(remainder, str | Pad) or not isinstance(remainder, Mapping):
        return as_setting(remainder)
    if not all(isinstance(name, str) for name in remainder):
        raise ShapeError(f"the keys of remainder are axis names, got {list(remainder)}.")
    return tuple((normalized(name), as_setting(remainder[name])) for name in sorted(remainder))


def fit_factors(length: int, known: Sizes, has_unknown: bool, setting: Setting) -> Fit:
    """Fit an axis to its `known` factors, and to one more of any size if `has_unknown`."""
    multiple, needed = prod(known), length + offset_of(setting)
    # Leave the length alone. If it does not fit, the caller reports that.
    as_it_is = Fit(length, setting, multiple)
    if setting == "error" or multiple == 0:
        return as_it_is
    if has_unknown:
        if sure_quotient([needed], known) is not None:
            return Fit(needed, setting, multiple)
        count = (needed if setting == "drop" else needed + multiple - 1) // multiple
        return Fit(count * multiple, setting, multiple)
    shorter, longer = (multiple, needed) if setting == "drop" else (needed, multiple)
    if surely_less(longer, shorter):
        if offset_of(setting):
            raise ShapeError(f"{length} elements and their offset do not fit into {multiple}.")
        return as_it_is
    check_surely_at_least(longer, shorter)
    return Fit(multiple, setting, multiple)


def offset_of(setting: Setting) -> int:
    return setting.offset if isinstance(setting, Pad) else 0


def fitting_steps(
    shape: Sizes,
    fits: Mapping[int, Fit],
    names: Sequence[str] = (),
    ellipsis: EllipsisAxes | None = None,
) -> Steps:
    """The steps that crop or pad each axis to its `Fit`. Padding with no stated value is last."""
    names = tuple(names) or ("",) * len(shape)
    ellipsis = ellipsis and ellipsis.before_the_step()
    cut = [(0, 0)] * len(shape)
    added: dict[int, tuple[Pad, tuple[int, int]]] = {}
    for axis, (length, setting, _) in fits.items():
        if length == shape[axis]:
            continue
        if isinstance(setting, Pad):
            added[axis] = setting, _sides(length - shape[axis], setting)
        else:
            cut[axis] = 0, shape[axis] - length
    kept = tuple(size - sum(pair) for size, pair in zip(shape, cut, strict=True))
    cropping = (Cropping(Padding(kept, tuple(cut), names, ellipsis=ellipsis)),) * (kept != shape)
    return (*cropping, *padding_steps(kept, added, names, ellipsis))


def padding_steps(
    shape: Sizes,
    added: Mapping[int, tuple[Pad, tuple[int, int]]],
    names: tuple[str, ...],
    ellipsis: EllipsisAxes | None,
) -> tuple[Padding, ...]:
    """One `Padding` for each distinct fill. `added` maps an axis to its fill and its widths."""
    widths: dict[Pad, list[tuple[int, int]]] = {}
    for axis, (setting, pair) in added.items():
        if pair != (0, 0):
            _check_paddable(shape, axis, shape[axis] + sum(pair), setting)
            widths.setdefault(Pad(setting.value, setting.mode), [(0, 0)] * len(shape))[axis] = pair
    steps, padded = [], shape
    for pad in sorted(widths, key=lambda pad: pad == _PLAIN_PADDING):
        steps.append(Padding(padded, tuple(widths[pad]), names, pad.mode, pad.value, ellipsis))
        padded = steps[-1].output_shape
    _check_growth(shape, padded)
    return tuple(steps)


def with_remainder_hint(build: Callable[[Any], _Result], remainder: object) -> _Result:
    """Call `build(remainder)`. If "error" fails, add the settings that would work to the error."""
    try:
        return build(remainder)
    except ShapeError as error:
        if remainder != "error":
            raise

        def works(setting: Setting) -> bool:
            try:
                build(setting)
            except ShapeError:
                return False
            return True

        paddings = {'remainder="pad"': _PLAIN_PADDING, "remainder=jrs.Pad(value=0)": Pad(0)}
        fixes = [f"{text} to pad it" for text, setting in paddings.items() if works(setting)][:1]
        fixes += ['remainder="drop" to cut it'] * works("drop")
        if not fixes:
            raise
        # A pattern and its carets stay at the end of the message.
        rule, indent, pattern = str(error).partition("\n    ")
        raise type(error)(f"{rule} Pass {', or '.join(fixes)}.{indent}{pattern}") from None


def _as_number(value: Any) -> Number:
    if is_tracer(value):
        raise ShapeError(
            "the value to pad with is traced, and a plan needs it while tracing. "
            "Pad with zeros, and then use jnp.where(plan.mask, y, value)."
        )
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, bool | int | float | complex):
        raise ShapeError(f"the value to pad with must be one number, got {reprlib.repr(value)}.")
    return number


def _sides(width: int, setting: Pad) -> tuple[int, int]:
    """Divide a padding's total width into (before, after)."""
    rest = width - setting.offset
    before = setting.offset + {"end": 0, "start": rest, "both": rest // 2}[setting.side]
    return before, width - before


def _check_paddable(shape: Sizes, axis: int, length: int, setting: Pad) -> None:
    if surely_less(MAX_LENGTH, length):
        raise ShapeError(f"axis {axis} would be padded to {length}; the limit is {MAX_LENGTH}.")
    if shape[axis] == 0 and setting.mode != "constant":
        raise ShapeError(
            f"axis {axis} of {shape} is empty, so {setting.mode!r} has nothing to copy."
        )


def _check_growth(shape: Sizes, padded: Sizes) -> None:
    if any(map(is_symbolic, shape + padded)):
        return
    if prod(padded) - prod(shape) > max(MAX_LENGTH, prod(shape)):
        raise ShapeError(
            f"padding {shape} to {padded} would add {prod(padded) - prod(shape)} elements. "
            f"The limit is {MAX_LENGTH}, or as many as the array has."
        )
