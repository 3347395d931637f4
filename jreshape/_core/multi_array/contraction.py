"""An einsum pattern, worked out for its operands' shapes."""

import re
from functools import lru_cache
from itertools import count
from typing import Any

from ..arguments import Sizes, as_rank
from ..binding import NamedSizes, bind, check_inputs, ellipsis_rank, expand_ellipsis, label_operands
from ..factoring import one_axis_each
from ..parsing import (
    ELLIPSIS,
    Axis,
    Side,
    Token,
    did_you_mean,
    error_at,
    parse,
    refuse_repeats,
    tokens_of,
)
from ..regrouping import unchanged
from ..steps import Regrouping, transposed
from .program import Contraction, MultiArrayProgram, as_step_sequences


@lru_cache(maxsize=1024)
def parse_einsum(pattern: str, given: NamedSizes) -> tuple[tuple[Side, ...], Side]:
    """Parse the operands' sides and the result's, with every check that needs no shape."""
    *inputs, output = parse(pattern, (",", "->"))
    check_inputs(pattern, inputs, inputs, given)
    refuse_repeats(pattern, tokens_of(output))
    known = {token.key for side in inputs for token in tokens_of(side)}
    for token in tokens_of(output):
        if token.key not in known:
            hint = _hint_for_unknown(pattern, token, inputs)
            raise error_at(pattern, token, f"`{token.text}` is in no operand.{hint}")
    return tuple(inputs), output


def einsum_program(
    pattern: str, shapes: tuple[Sizes, ...], given: NamedSizes, *options: Any
) -> MultiArrayProgram:
    """Split each operand into its factors, contract those, and merge the result's."""
    inputs, output = parse_einsum(pattern, given)
    operands = label_operands(pattern, inputs, shapes)
    ranks = [ellipsis_rank(pattern, side, shape, name) for name, (side, shape) in operands.items()]
    sides = _without_stretched_axes(
        [
            expand_ellipsis(side, rank, max(ranks) - rank)
            for side, rank in zip(inputs, ranks, strict=True)
        ],
        shapes,
    )
    output = expand_ellipsis(output, max(ranks))
    as_rank(len(output), "the output's rank")
    sizes = bind(pattern, label_operands(pattern, sides, shapes), given)

    def split(side: Side) -> Regrouping:
        """Give each factor its own axis. A repeated name, which means a diagonal, gets two."""
        tokens, position = tokens_of(side), count()
        return Regrouping(
            tuple(sizes[token.key] for token in tokens),
            tuple(tuple(next(position) for _ in axis.tokens) for axis in side),
            one_axis_each(range(len(tokens))),
            tuple(token.name for token in tokens),
        )

    *labels, result = (tuple(token.key for token in tokens_of(side)) for side in (*sides, output))
    operation = Contraction(tuple(labels), result, *options)
    return MultiArrayProgram(
        "einsum", as_step_sequences(list(map(split, sides))), operation, (split(output).inverse(),)
    )


def gradient_program(program: MultiArrayProgram, position: int) -> MultiArrayProgram:
    """The einsum that gives the gradient of the operand at `position`.

    Its operands are the output's gradient, the other operands, and some constants. A name that the
    operand has twice was a diagonal, and needs an identity matrix. A name that no other array has
    was summed, and needs a vector of ones to broadcast it again.
    """
    operation = program.operation
    assert isinstance(operation, Contraction)
    others = [i for i in range(len(program.operands)) if i != position]
    labels = [operation.result, *(operation.operands[i] for i in others)]
    steps = [transposed(program.results[0]), *(program.operands[i] for i in others)]
    elsewhere = set().union(*labels)
    result: list[str] = []
    own = program.operands[position]
    for label, size in zip(operation.operands[position], own[-1].output_shape, strict=True):
        is_diagonal = label in result
        result.append(f"{label} {len(result)}" if is_diagonal else label)
        if is_diagonal or label not in elsewhere:
            labels.append((label, result[-1]) if is_diagonal else (label,))
            steps.append((unchanged((size,) * len(labels[-1])),))
    contraction = Contraction(tuple(labels), tuple(result), operation.precision)
    return MultiArrayProgram("einsum", tuple(steps), contraction, (transposed(own),))


def _hint_for_unknown(pattern: str, token: Token, inputs: list[Side]) -> str:
    """A hint for a result's name that no operand has: a typo, or letters as in NumPy's "ij,jk"."""
    has_one_word_each = all(len(side) <= 1 for side in inputs)
    if has_one_word_each and set(token.name) <= set(pattern.partition("->")[0]):
        spaced = re.sub(r"(?<=\w)(?=\w)", " ", pattern)
        return f' Names are whole words, with spaces between: "{spaced}".' if token.name else ""
    return did_you_mean(token.text, (other.name for side in inputs for other in tokens_of(side)))


def _without_stretched_axes(sides: list[Side], shapes: tuple[Sizes, ...]) -> list[Side]:
    """Drop each axis of `...` that has size 1 where another operand's is longer: it broadcasts."""
    rows = [list(zip(side, shape, strict=True)) for side, shape in zip(sides, shapes, strict=True)]
    longer = {_ellipsis_part(axis) for row in rows for axis, size in row if size != 1} - {None}
    return [
        tuple(
            Axis((), axis.span) if size == 1 and _ellipsis_part(axis) in longer else axis
            for axis, size in row
        )
        for row in rows
    ]


def _ellipsis_part(axis: Axis) -> str | None:
    first: Token | None = next(iter(axis.tokens), None)
    return first.text if first and first.text.startswith(ELLIPSIS) else None
