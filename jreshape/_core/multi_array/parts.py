"""The patterns of `split` and `concat`.

In "b (m + n) -> b m, b n", the whole is the side with the sum. It has one part for each term.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ..arguments import Sizes, as_rank
from ..binding import NamedSizes, bind_operands, check_inputs, expand_ellipsis, label_operands
from ..errors import counted
from ..parsing import (
    ELLIPSIS,
    Axis,
    Side,
    Token,
    did_you_mean,
    error_at,
    normalized,
    parse_arrow,
    refuse_repeats,
    tokens_of,
    whole_span,
)
from ..patterns import regrouping_of
from ..steps import Regrouping
from .program import Concatenation, MultiArrayProgram, Split, as_step_sequences


class _Parts(NamedTuple):
    whole: Side
    parts: list[Side]


def split_program(pattern: str, shapes: tuple[Sizes, ...], given: NamedSizes) -> MultiArrayProgram:
    whole, parts = parse_parts("split", pattern, given)
    (whole,), rank, sizes = bind_operands(pattern, label_operands(pattern, [whole], shapes), given)
    parts = [expand_ellipsis(part, rank) for part in parts]
    axis, lengths, unchanged, pieces = _pieces(whole, sizes)
    steps = [regrouping_of(piece, part, sizes) for piece, part in zip(pieces, parts, strict=True)]
    return MultiArrayProgram(
        "split", ((unchanged,),), Split(axis, lengths), as_step_sequences(steps)
    )


def concat_program(pattern: str, shapes: tuple[Sizes, ...], given: NamedSizes) -> MultiArrayProgram:
    whole, parts = parse_parts("concat", pattern, given)
    parts, rank, sizes = bind_operands(pattern, label_operands(pattern, parts, shapes), given)
    whole = expand_ellipsis(whole, rank)
    as_rank(len(whole), "the output's rank")
    axis, lengths, unchanged, pieces = _pieces(whole, sizes)
    steps = [regrouping_of(part, piece, sizes) for piece, part in zip(pieces, parts, strict=True)]
    return MultiArrayProgram(
        "concat", as_step_sequences(steps), Concatenation(axis, lengths), ((unchanged,),)
    )


def swapped_pattern(pattern: str) -> str:
    """The pattern of the opposite verb. With no arrow, the two verbs have one pattern."""
    left, arrow, right = pattern.partition("->")
    return f"{right.strip()} -> {left.strip()}" if arrow else pattern


def _pieces(whole: Side, sizes: dict[str, int]) -> tuple[int, Sizes, Regrouping, list[Side]]:
    """Take the whole apart at its sum.

    Returns the sum's axis, the length of each term, an identity step that holds the whole's names,
    and for each term the whole with the sum replaced by that term.
    """
    axis = next(position for position, written in enumerate(whole) if written.pluses)
    pieces = _with_each_term(whole)
    steps = [regrouping_of(piece, piece, sizes) for piece in pieces]
    lengths = tuple(step.input_shape[axis] for step in steps)
    # In the whole, the sum counts as one factor, with a name such as "m+n".
    first, name = (
        steps[0],
        "+".join("*".join(t.text for t in term) or "1" for term in whole[axis].terms),
    )
    axes = (*first.source[:axis], (len(first.sizes),), *first.source[axis + 1 :])
    unchanged = replace(
        first,
        sizes=(*first.sizes, sum(lengths)),
        names=(*first.names, name),
        source=axes,
        target=axes,
    )
    return axis, lengths, unchanged, pieces


def _with_each_term(whole: Side) -> list[Side]:
    (total,) = [axis for axis in whole if axis.pluses]
    return [
        tuple(Axis(term, total.span) if axis is total else axis for axis in whole)
        for term in total.terms
    ]


@lru_cache(maxsize=1024)
def parse_parts(verb: str, pattern: str, given: NamedSizes) -> _Parts:
    """Parse the whole and its parts, with every check that needs no shape."""
    left, right = parse_arrow(pattern, ("+",))
    wholes, parts = (right, left) if verb == "concat" and right else (left, right)
    whole = _find_whole(verb, pattern, wholes, parts)
    pieces = _with_each_term(whole)
    if parts and len(parts) != len(pieces):
        total = next(axis.span for axis in whole if axis.pluses)
        rule = f"the sum has {counted(len(pieces), 'term')}, and the pattern "
        raise error_at(pattern, total, f"{rule}{counted(len(parts), 'part')}. Give each term one.")
    parts = [_numbers_paired(pattern, *pair) for pair in zip(parts or pieces, pieces, strict=True)]
    check_inputs(pattern, parts if verb == "concat" else [whole], [whole, *parts], given)
    inputs = tokens_of(axis for side in (parts if verb == "concat" else [whole]) for axis in side)
    sized = {token.key for token in inputs} | {normalized(name) for name, _ in given}
    for number, (part, piece) in enumerate(zip(parts, pieces, strict=True)):
        refuse_repeats(pattern, tokens_of(part))
        refuse_repeats(pattern, tokens_of(piece))
        _check_part(verb, pattern, number, part, piece, whole, sized)
    return _Parts(whole, parts)


def _find_whole(verb: str, pattern: str, wholes: Sequence[Side], parts: Sequence[Side]) -> Side:
    side = "left" if verb == "split" else "right"
    example = '"b (m + n) -> b m, b n"' if verb == "split" else '"b m, b n -> b (m + n)"'
    sums = [axis for whole in wholes for axis in whole if axis.pluses]
    for axis in (axis for part in parts for axis in part if axis.pluses):
        rule = f"{verb} has its sum on the {side}, as in {example}."
        if sums:
            rule = (
                f"a part cannot hold a sum: {verb} has one array for each term, as in {example}. "
                "To reorder the terms, call split and then concat."
            )
        raise error_at(pattern, axis.span, rule)
    if len(sums) > 1:
        raise error_at(pattern, sums[1].span, f"a second sum: call {verb} once for each.")
    if len(wholes) > 1 or not sums:
        rule = f"{verb} needs one array with a sum on the {side}, as in {example}."
        if verb == "split" and not sums and any(len(axis.tokens) > 1 for axis in wholes[0]):
            rule += (
                " A product is split by rearrange, as in "
                'q, k, v = jrs.rearrange(x, "b (n h e) -> n b h e", n=3, h=8).'
            )
        raise error_at(pattern, whole_span(pattern), rule)
    for token in sums[0].tokens:
        if token.text == ELLIPSIS:
            raise error_at(pattern, token, "`...` cannot be a term. jrs.pack flattens any axes.")
    return wholes[0]


def _numbers_paired(pattern: str, part: Side, piece: Side) -> Side:
    """The part, with each number replaced by the equal number in the whole, so they share a key."""

    def paired(token: Token) -> Token:
        twins = [other for other in tokens_of(piece) if other.text == token.text]
        if not token.text.isdecimal() or token in twins or not twins:
            return token
        if len(twins) > 1:
            raise error_at(pattern, token, f"this could be either `{token.text}`. Give them names.")
        return twins[0]

    return tuple(axis._replace(tokens=tuple(map(paired, axis.tokens))) for axis in part)


def _check_part(
    verb: str, pattern: str, number: int, part: Side, piece: Side, whole: Side, sized: set[str]
) -> None:
    """Check that a part has exactly its term's factors. Only those outside the sum can repeat."""
    in_sum = {token.key for axis in whole if axis.pluses for token in axis.tokens}
    own, expected = ({t.key: t for t in tokens_of(side)} for side in (part, piece))
    lacking = [token for key, token in expected.items() if key not in own]
    extra = [token for key, token in own.items() if key not in expected]
    for token in extra:
        hint = did_you_mean(token.text, (other.name for other in lacking))
        if token.key in in_sum:
            rule = (
                f"`{token.text}` is not in term {number}, and this is part {number}. "
                "Write the parts in the order of their terms."
            )
        elif verb == "concat" or token.text == ELLIPSIS:
            rule = f"`{token.text}` is in part {number}, but not in the whole.{hint}"
        elif token.name and token.key not in sized:
            rule = f"the new axis `{token.text}` needs a size: pass {token.text}=....{hint}"
        else:
            continue
        raise error_at(pattern, token, rule)
    for token in lacking:
        if verb == "split" or token.key in in_sum:
            fix = ", with jrs.repeat if its operand has no such axis" * (verb == "concat")
            raise error_at(
                pattern, token, f"part {number} lacks `{token.text}`. Add it there{fix}."
            )
        if token.key not in sized and not token.text.isdecimal():
            fix = f": pass {token.text}=..." if token.name else ""
            raise error_at(
                pattern, token, f"`{token.text}` is in no operand, and needs a size{fix}."
            )
