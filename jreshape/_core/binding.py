"""Finding the size of each name in a pattern from shapes and keywords."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

from .arguments import Shaped, Sizes, as_size, shape_of, shapes_of
from .errors import PatternError, ShapeError, counted
from .parsing import (
    ELLIPSIS,
    Axis,
    Side,
    Token,
    as_pattern,
    did_you_mean,
    end_span,
    error_at,
    normalized,
    parse,
    refuse_repeats,
    tokens_of,
    whole_span,
)
from .provenance import Factor, FactoredShape, listeners, state_names
from .symbolic import check_surely_at_least, exact_quotient, same_count, surely_less

NamedSizes: TypeAlias = tuple[tuple[str, int], ...]


class _Equation(NamedTuple):
    """The factors of `axis` multiply to `size`."""

    axis: Axis
    size: int
    place: str


class _Named(NamedTuple):
    sizes: NamedSizes
    operands: tuple[FactoredShape, ...]


class Binding(NamedTuple):
    """A pattern matched to its shapes.

    In `sides`, `...` is expanded to `rank` axes. `sizes` maps each `Token.key` to its size.
    """

    sides: list[Side]
    rank: int
    sizes: dict[str, int]


def check_shapes(pattern: str, /, *arrays: Shaped | None, **sizes: SupportsIndex) -> dict[str, int]:
    """Check several arrays (or shapes) against one pattern, and return the size of each name.

    Args:
        pattern: The axes of each operand, with commas between operands. `...` is the same axes
            wherever it stands, and `_` is any size.
        *arrays: Shapes, or anything with `.shape`. None is an absent operand, and is skipped.
        **sizes: Sizes that some names must have.

    Raises:
        PatternError: If the pattern is malformed, or a shape does not fit it.

    >>> jrs.check_shapes("b t d, b t", (8, 16, 64), (8, 16), d=64)
    {'b': 8, 't': 16, 'd': 64}
    """
    present = [x for x in arrays if x is not None]
    absent = tuple([x is None for x in arrays])
    pattern = as_pattern(pattern)
    found = _checked(pattern, shapes_of(present), absent, as_named_sizes(sizes, pattern))
    if listeners:
        state_names(list(zip(present, found.operands, strict=True)))
    return dict(found.sizes)


def parse_shape(x: Shaped, pattern: str) -> dict[str, int]:
    """The size of each named axis of one array.

    Args:
        x: A shape, or anything with `.shape`.
        pattern: A name for each axis. `_` skips one axis, and `...` any number.

    Raises:
        PatternError: If the pattern is malformed, or the shape does not fit it.

    >>> jrs.parse_shape(np.zeros((2, 3, 5, 7)), "batch _ h w")
    {'batch': 2, 'h': 5, 'w': 7}
    """
    found = _parsed_shape(as_pattern(pattern), shape_of(x))
    if listeners:
        state_names([(x, found.operands[0])], ())
    return dict(found.sizes)


def as_named_sizes(sizes: Mapping[str, Any], pattern: str | None = None) -> NamedSizes:
    """Size keywords, such as `h=8`, validated and made hashable.

    If `pattern` is given, a keyword that is neither a size nor one of its names is reported as an
    unknown option.
    """
    for size in sizes.values():
        if type(size) is not int or size < 0:
            return tuple((name, _as_named_size(name, sizes[name], pattern)) for name in sizes)
    return tuple(sizes.items())


def _as_named_size(name: str, size: Any, pattern: str | None) -> int:
    try:
        return as_size(size, f"the size `{name}`")
    except ShapeError as error:
        if pattern is None or normalized(name) in re.findall(r"\w+", normalized(pattern)):
            raise PatternError(*error.args) from None
    raise PatternError(
        f"there is no option {name}= here, and the pattern {pattern!r} has no axis of that name."
    )


def parse_operands(pattern: str, given: NamedSizes) -> list[Side]:
    """The sides of a `check_shapes` pattern."""
    sides = parse(pattern, (",",), ("_",))
    check_inputs(pattern, sides, sides, given)
    return sides


def check_inputs(
    pattern: str, inputs: Sequence[Side], sides: Sequence[Side], given: NamedSizes
) -> None:
    """Refuse a size keyword that names no axis, and a `...` inside a group of an input."""
    names = [token.name for side in sides for token in tokens_of(side)]
    for name, size in given:
        if normalized(name) not in names:
            rule = f"{name}={size} names no axis of the pattern.{did_you_mean(name, names)}"
            raise error_at(pattern, whole_span(pattern), rule)
    for side in inputs:
        for token in tokens_of(axis for axis in side if not axis.is_ellipsis):
            if token.text == ELLIPSIS:
                raise error_at(pattern, token, "an input's ellipsis cannot stand inside a group.")


def check_operand_count(pattern: str, sides: Sequence[Side], shapes: Sequence[Sizes]) -> None:
    if len(sides) != len(shapes):
        rule = f"the pattern describes {len(sides)} operand(s), but got {len(shapes)}."
        raise error_at(pattern, end_span(pattern), rule)


def ellipsis_rank(pattern: str, side: Side, shape: Sizes, operand: str) -> int:
    """How many axes of `shape` the side's ellipsis covers."""
    written = sum(not axis.is_ellipsis for axis in side)
    if len(shape) == written or (len(shape) > written and written < len(side)):
        return len(shape) - written
    span = Token("", side[0].span.start, side[-1].span.end) if side else end_span(pattern)
    wanted = "at least " * (written < len(side)) + counted(written, "axis")
    rule = f"{operand} has shape {shape}, of rank {len(shape)}, but the pattern has {wanted}."
    raise error_at(pattern, span, rule)


def expand_ellipsis(side: Side, rank: int, first: int = 0) -> Side:
    """The side with its `...` replaced by `rank` factors, numbered from `first`."""
    axes: list[Axis] = []
    for axis in side:
        tokens = tuple(
            part
            for token in axis.tokens
            for part in (
                [token._replace(text=f"{ELLIPSIS}{i}") for i in range(first, first + rank)]
                if token.text == ELLIPSIS
                else [token]
            )
        )
        axes += (
            [Axis((t,), axis.span) for t in tokens]
            if axis.is_ellipsis
            else [axis._replace(tokens=tokens)]
        )
    return tuple(axes)


def bind(
    pattern: str, operands: Mapping[str, tuple[Side, Sizes]], given: NamedSizes
) -> dict[str, int]:
    """Solve for the size of each factor, by `Token.key`. Any `...` must already be expanded."""
    sizes = {normalized(name): size for name, size in given}
    origins = {normalized(name): f"the keyword {name}={size}" for name, size in given}
    pending = []
    for operand, (side, shape) in operands.items():
        sizes |= {token.key: int(token.text) for token in tokens_of(side) if token.text.isdecimal()}
        pending += [
            _Equation(axis, size, f"axis {position} of {operand} {shape}")
            for position, (axis, size) in enumerate(zip(side, shape, strict=True))
        ]
    pending.sort(key=lambda equation: len(equation.axis.tokens) > 1)
    while pending:
        solvable = (e for e in pending if len(_unknown(e.axis, sizes)) <= 1)
        equation = next(solvable, pending[0])
        pending.remove(equation)
        try:
            _solve(equation, sizes, origins)
        except ShapeError as error:
            rule = f"{equation.place} has size {equation.size}, but {error}"
            raise error_at(pattern, equation.axis.span, rule) from None
    return sizes


def bind_operands(
    pattern: str, operands: Mapping[str, tuple[Side, Sizes]], given: NamedSizes
) -> Binding:
    """Like `bind`, but first expand `...`, which stands for the same axes in every operand."""
    written_out = {}
    first: tuple[str, Sizes] | None = None
    for operand, (side, shape) in operands.items():
        rank = ellipsis_rank(pattern, side, shape, operand)
        written_out[operand] = expand_ellipsis(side, rank), shape
        for start in [start for start, axis in enumerate(side) if axis.is_ellipsis]:
            covered = shape[start : start + rank]
            first = first or (operand, covered)
            if rank != len(first[1]):
                rule = (
                    f"`...` is {covered} in {operand}, but was bound to {first[1]} by {first[0]}."
                )
                raise error_at(pattern, side[start].span, rule)
    sides = [side for side, _ in written_out.values()]
    return Binding(sides, len(first[1]) if first else 0, bind(pattern, written_out, given))


def label_operands(
    pattern: str, sides: Sequence[Side], shapes: Sequence[Sizes]
) -> dict[str, tuple[Side, Sizes]]:
    """Pair each side with its shape, under the label that errors use, such as "operand 0"."""
    check_operand_count(pattern, sides, shapes)
    return {f"operand {i}": pair for i, pair in enumerate(zip(sides, shapes, strict=True))}


def _unknown(axis: Axis, sizes: Mapping[str, int]) -> list[Token]:
    """The axis's tokens of unknown size. A name in several terms of a sum is one unknown."""
    tokens = [token for token in axis.tokens if token.key not in sizes]
    return list({token.key: token for token in tokens}.values()) if axis.pluses else tokens


def _solve(equation: _Equation, sizes: dict[str, int], origins: dict[str, str]) -> None:
    """Solve for the axis's one unknown size and record it. If all are known, check the total."""
    axis, size, place = equation
    unknown = _unknown(axis, sizes)
    if len(unknown) > 1:
        listed = " and ".join(f"`{token.text}`" for token in unknown)
        raise ShapeError(f"{listed} cannot be told apart. Give all but one as keywords.")
    terms = [[sizes.get(token.key) for token in term] for term in axis.terms]
    factors = [[factor for factor in term if factor is not None] for term in terms]
    # The axis's size is `fixed + prod(known) * unknown`. A plain product is kept as a list of
    # factors, so that symbolic sizes can be cancelled one by one.
    fixed, known = 0, factors[0]
    if axis.pluses:
        products = [(prod(term), None in whole) for term, whole in zip(factors, terms, strict=True)]
        fixed = sum(value for value, is_open in products if not is_open) if unknown else 0
        known = [sum(value for value, _ in products) - fixed]
    if not unknown:
        if same_count([size], known):
            return
        rule = f"`{axis.span.text}` is {prod(known)}"
    elif surely_less(size, fixed):
        rule = f"`{axis.span.text}` is at least {fixed}"
    elif prod(known) == 0:
        rule = f"`{unknown[0].text}` cannot be worked out beside a 0"
    elif (quotient := exact_quotient([size - fixed], known)) is None:
        base = f"{fixed} plus " if fixed != 0 else ""
        rule = f"`{axis.span.text}` needs {base}a multiple of {prod(known)}"
    else:
        if fixed != 0:
            check_surely_at_least(size, fixed)
        sizes[unknown[0].key], origins[unknown[0].key] = quotient, place
        return
    history = "".join(
        f"; `{token.name or ELLIPSIS}` was bound to {sizes[token.key]} by {origins[token.key]}"
        for token in {token.key: token for token in axis.tokens}.values()
        if token.key in origins
    )
    raise ShapeError(f"{rule}{history}.")


@lru_cache(maxsize=1024)
def _checked(
    pattern: str, shapes: tuple[Sizes, ...], absent: tuple[bool, ...], given: NamedSizes
) -> _Named:
    supply = iter(shapes)
    every = label_operands(
        pattern, parse_operands(pattern, given), [() if a else next(supply) for a in absent]
    )
    present = {name: every[name] for name, a in zip(every, absent, strict=True) if not a}
    sides, _, sizes = bind_operands(pattern, present, given)
    return _Named(
        tuple((t.name, sizes[t.key]) for side in sides for t in tokens_of(side) if t.name),
        tuple(
            tuple(tuple(Factor(t.name, sizes[t.key]) for t in axis.tokens) for axis in side)
            for side in sides
        ),
    )


@lru_cache(maxsize=1024)
def _parsed_shape(pattern: str, shape: Sizes) -> _Named:
    (side,) = parse(pattern, extras=("_",))
    refuse_repeats(pattern, tokens_of(side))
    return _checked(pattern, (shape,), (False,), ())
