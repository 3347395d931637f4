"""From an `input -> output` pattern to steps."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import count
from math import prod
from typing import get_args

from .arguments import Sizes, as_rank
from .binding import NamedSizes, bind, check_inputs, ellipsis_rank, expand_ellipsis
from .errors import PatternError, ShapeError, error_context
from .factoring import EllipsisAxes, joined_name
from .operations import Reducer, ReductionName
from .parsing import (
    ELLIPSIS,
    Axis,
    Side,
    Token,
    did_you_mean,
    error_at,
    normalized,
    parse,
    refuse_repeats,
    tokens_of,
    whole_span,
)
from .remainders import Fit, NamedSettings, Setting, fit_factors, fitting_steps, offset_of
from .steps import Padding, Reduction, Regrouping, Steps
from .symbolic import is_symbolic, surely_less

REDUCTIONS = get_args(ReductionName)


def verb_of(operation: object) -> str:
    """The verb for an `operation`, which as in einops is "rearrange", "repeat" or a reduction."""
    if callable(operation) or (isinstance(operation, str) and operation in REDUCTIONS):
        return "reduce"
    if isinstance(operation, str) and operation in ("rearrange", "repeat"):
        return operation
    # Suggest only names of similar length: "median" or "argmax" is not a typo.
    alike = (name for name in REDUCTIONS if abs(len(name) - len(str(operation))) <= 1)
    hint = did_you_mean(str(operation), alike, cutoff=0.6) or (
        " For any other, pass the function itself, such as jax.nn.logsumexp."
    )
    raise PatternError(
        f"the reduction must be one of {', '.join(REDUCTIONS)}, or a function of (array, axes); "
        f"got {operation!r}.{hint}"
    )


@lru_cache(maxsize=1024)
def parse_transform(
    verb: str, pattern: str, given: NamedSizes, remainder: Setting | NamedSettings = "error"
) -> tuple[Side, Side, tuple[Setting, ...]]:
    """The two sides, and the `remainder` setting of each input axis.

    It makes every check that needs no shape, so a layer can call it when it is constructed.
    """
    left, right = parse(pattern, ("->",))
    before, after = tokens_of(left), tokens_of(right)
    refuse_repeats(pattern, before)
    refuse_repeats(pattern, after)
    check_inputs(pattern, [left], [left, right], given)
    sized = {normalized(name) for name, _ in given}
    _check_sides_match(verb, pattern, before, after, sized)
    for axis in left:
        unknown = [token.name for token in axis.tokens if token.name and token.name not in sized]
        if len(unknown) > 1:
            rule = f"cannot work out {' and '.join(unknown)}. Give all but one as keywords."
            raise error_at(pattern, axis.span, rule)
    return left, right, _settings(pattern, left, remainder)


def pattern_steps(
    operation: Reducer,
    pattern: str,
    shape: Sizes,
    given: NamedSizes,
    remainder: Setting | NamedSettings = "error",
) -> Steps:
    """The steps of `rearrange`, `repeat` or `reduce` for one input shape."""
    left, right, settings = parse_transform(verb_of(operation), pattern, given, remainder)
    rank = ellipsis_rank(pattern, left, shape, "the input")
    starts = [i for side in (left, right) for i, axis in enumerate(side) if axis.is_ellipsis]
    ellipsis = EllipsisAxes(starts[0], starts[1], rank) if len(starts) == 2 else None
    fits = _fits(left, settings, shape, rank, given)
    left, right = expand_ellipsis(left, rank), expand_ellipsis(right, rank)
    as_rank(len(right), "the output's rank")
    fitted = tuple(fits[axis].length if axis in fits else size for axis, size in enumerate(shape))
    operand = "the input" if fitted == shape else f"the input {shape}, fitted to"
    sizes = bind(pattern, {operand: (left, fitted)}, given)
    step = regrouping_of(left, right, sizes, ellipsis)
    steps: Steps = ()
    if fitted != shape:
        steps = fitting_steps(shape, fits, list(map(joined_name, step.input_factors)), ellipsis)
    if not step.reduced:
        return (*steps, step)
    if operation in ("max", "min") and 0 in step.sizes_of(step.reduced):
        raise PatternError(f"{pattern!r} takes the {operation} over an empty axis of {shape}.")
    if not (steps and isinstance(padding := steps[-1], Padding) and not padding.is_data):
        return (*steps, Reduction(step, operation))
    if callable(operation):
        raise PatternError(
            "a function cannot be told to leave padding out. State what it should see there, "
            'as with remainder=jrs.Pad(value=0), or use remainder="drop".'
        )
    for axis in padding.axes:
        _check_no_group_is_all_padding(pattern, left[axis], step, padding, axis, fits[axis])
    return (*steps[:-1], Reduction(step, operation, padding))


def regrouping_of(
    left: Side, right: Side, sizes: Mapping[str, int], ellipsis: EllipsisAxes | None = None
) -> Regrouping:
    """The step from `left` to `right`, with `...` expanded. `sizes` is keyed by `Token.key`."""
    tokens = {token.key: token for token in tokens_of(left + right)}
    factor_of = {key: factor for factor, key in enumerate(tokens)}
    source, target = (
        tuple(tuple(factor_of[token.key] for token in axis.tokens) for axis in side)
        for side in (left, right)
    )
    return Regrouping(
        tuple(sizes[key] if key in sizes else int(token.text) for key, token in tokens.items()),
        source,
        target,
        tuple(token.name for token in tokens.values()),
        ellipsis,
    )


def block_steps(
    verb: str, shape: Sizes, block: Sizes, mode: str, channels: str, remainder: Setting
) -> Steps:
    """ONNX's SpaceToDepth or DepthToSpace, with any number of leading and of spatial axes."""
    pairs = [("d", "dz"), ("h", "dy"), ("w", "dx")][-len(block) :]
    if len(block) > len(pairs):
        pairs = [(f"s{axis}", f"d{axis}") for axis in range(len(block))]
    outer, inner = (" ".join(names) for names in zip(*pairs, strict=True))
    space = " ".join(f"({coarse} {fine})" for coarse, fine in pairs)
    depth = f"({inner} c)" if mode == "DCR" else f"(c {inner})"
    if channels == "last":
        sides = [f"... {space} c", f"... {outer} {depth}"]
    else:
        sides = [f"... c {space}", f"... {depth} {outer}"]
    if verb == "depth_to_space":
        sides.reverse()
    given = tuple(zip(inner.split(), block, strict=True))
    shown = block[0] if block == block[:1] * 2 else block
    with error_context(
        f"cannot apply {verb} with block={shown} and channels={channels!r}", ShapeError
    ):
        return pattern_steps("rearrange", " -> ".join(sides), shape, given, remainder)


def _check_sides_match(
    verb: str, pattern: str, before: list[Token], after: list[Token], sized: set[str]
) -> None:
    dropped, added = _missing_from(after, before), _missing_from(before, after)
    for token in added:
        if token.text == ELLIPSIS:
            raise error_at(pattern, token, "`...` is on the right side only.")
        hint = _same_axis_hint(pattern, token, dropped)
        if verb != "repeat":
            hint = hint or f" To add an axis, use repeat{' after a reduce' * bool(dropped)}."
            raise error_at(pattern, token, f"`{token.text}` is on the right side only.{hint}")
        if token.name and token.name not in sized:
            rule = f"the new axis `{token.name}` needs a size: pass {token.name}=....{hint}"
            raise error_at(pattern, token, rule)
    if dropped and verb != "reduce":
        token = dropped[0]
        hint = _same_axis_hint(pattern, token, added)
        hint = hint or f" To drop an axis, use reduce{' before this repeat' * bool(added)}."
        raise error_at(pattern, token, f"`{token.text}` is on the left side only.{hint}")


def _same_axis_hint(pattern: str, token: Token, others: list[Token]) -> str:
    """A hint if one of `others` was likely meant as `token`: a misspelling, or an equal number."""
    if token.name:
        return did_you_mean(token.text, (other.name for other in others))
    # Pair equal numbers from the two sides, in order, and suggest a name for each pair.
    left, right = (
        [t for t in tokens_of(side) if t.text.isdecimal()] for side in parse(pattern, ("->",))
    )
    fresh = (name for n in count(1) if (name := f"k{n}".removesuffix("1")) not in pattern)
    renamed, keywords = {}, []
    for number in left:
        if twin := next((t for t in right if t.text == number.text and t not in renamed), None):
            renamed[number] = renamed[twin] = next(fresh)
            keywords.append(f"{renamed[number]}={int(number.text)}")
    if token not in renamed:
        return ""
    for number in sorted(renamed, key=lambda number: -number.start):
        pattern = pattern[: number.start] + renamed[number] + pattern[number.end :]
    return (
        " Each number is an axis of its own, so give this one a name: "
        f'"{" ".join(pattern.split())}", {", ".join(keywords)}.'
    )


def _missing_from(side: list[Token], tokens: list[Token]) -> list[Token]:
    keys = {token.key for token in side}
    return [token for token in tokens if token.key not in keys]


def _settings(pattern: str, left: Side, remainder: Setting | NamedSettings) -> tuple[Setting, ...]:
    """The `remainder` setting of each axis of `left`.

    A single setting applies to every axis that is split. A setting given by name applies to the
    axis that contains the name.
    """
    if not isinstance(remainder, tuple):
        return tuple(remainder if len(axis.tokens) > 1 else "error" for axis in left)
    by_name, names = dict(remainder), [token.name for token in tokens_of(left)]
    for name in by_name.keys() - filter(None, names):
        rule = (
            f"remainder names `{name}`, which is not on the left side.{did_you_mean(name, names)}"
        )
        raise error_at(pattern, whole_span(pattern), rule)
    settings: list[Setting] = []
    for axis in left:
        stated = {by_name[token.name] for token in axis.tokens if token.name in by_name}
        if len(stated) > 1:
            raise error_at(pattern, axis.span, "remainder gives this axis two different settings.")
        settings.append(stated.pop() if stated else "error")
    return tuple(settings)


def _fits(
    left: Side, settings: tuple[Setting, ...], shape: Sizes, ellipsis_rank: int, given: NamedSizes
) -> dict[int, Fit]:
    """The padded or cropped length of each input axis whose `remainder` setting allows one."""
    sizes = {normalized(name): size for name, size in given}
    fits, position = {}, 0
    for axis, setting in zip(left, settings, strict=True):
        if setting != "error":
            known = tuple(
                sizes[token.name] if token.name else int(token.text)
                for token in axis.tokens
                if token.name in sizes or not token.name
            )
            fits[position] = fit_factors(
                shape[position], known, len(known) < len(axis.tokens), setting
            )
        position += ellipsis_rank if axis.is_ellipsis else 1
    return fits


def _check_no_group_is_all_padding(
    pattern: str, written: Axis, step: Regrouping, padding: Padding, axis: int, fit: Fit
) -> None:
    """Refuse padding that would fill a whole group: the positions that reduce to one value."""
    parts = step.source[axis]
    strides = {factor: prod(step.sizes_of(parts[i + 1 :])) for i, factor in enumerate(parts)}
    kept = [factor for factor in parts if factor not in step.reduced]
    extent = 1 + sum((step.sizes[f] - 1) * strides[f] for f in parts if f not in kept)
    widths, length = padding.widths[axis], padding.input_shape[axis]
    # The first and the last group must reach past the padding on their side.
    most = fit.multiple - 1 + offset_of(fit.setting), fit.multiple - 1
    is_sound = (length != 0 and not kept) or all(
        surely_less(bound if is_symbolic(width) else width, extent)
        for width, bound in zip(widths, most, strict=True)
    )
    # With padding on both sides, a group with gaps could also step over all the real elements.
    has_gaps = list(parts[: len(kept)]) != kept
    if is_sound and has_gaps and 0 not in widths and not surely_less(fit.multiple - 1, length):
        real = () if is_symbolic(length) else range(widths[0], widths[0] + length)
        groups = {tuple(place // strides[f] % step.sizes[f] for f in kept) for place in real}
        is_sound = len(groups) == prod(step.sizes_of(kept))
    if not is_sound:
        raise error_at(
            pattern,
            written.span,
            f"padding this axis from {length} to {fit.length} would leave a group that is all "
            "padding. State its value, as with remainder=jrs.Pad(value=0).",
        )
