"""The shapes of `pack` and `unpack`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod

from ..arguments import Sizes
from ..errors import PatternError, error_context
from ..inference import solve
from ..parsing import end_span, error_at, parse, refuse_repeats, tokens_of
from ..regrouping import merging, unchanged
from ..symbolic import check_surely_at_least, same_count, surely_less
from .program import Concatenation, MultiArrayProgram, as_step_sequences


def pack_program(
    pattern: str, shapes: tuple[Sizes, ...], labels: tuple[str, ...] = ()
) -> MultiArrayProgram:
    """The program of `pack`. `labels` are what errors call the operands."""
    before, after = _named_axes(pattern)
    labels = labels or tuple(f"operand {position}" for position in range(len(shapes)))
    if not shapes:
        raise PatternError("pack needs at least one array.")
    starred = []
    for label, shape in zip(labels, shapes, strict=True):
        if len(shape) < len(before + after):
            raise PatternError(
                f"{label} has shape {shape}, but {pattern!r} needs "
                f"at least {len(before + after)} axes."
            )
        for axis, name in [*enumerate(before), *enumerate(after, -len(after))]:
            if not same_count([shape[axis]], [shapes[0][axis]]):
                raise PatternError(
                    f"cannot pack with {pattern!r}: `{name}` is {shape[axis]} in {label} "
                    f"{shape}, but {shapes[0][axis]} in {labels[0]} {shapes[0]}."
                )
        starred.append(shape[len(before) : len(shape) - len(after)])
    return _packing(shapes[0], before, after, starred)


def unpack_program(pattern: str, shape: Sizes, parts: tuple[Sizes, ...]) -> MultiArrayProgram:
    """The program of `unpack`. `parts` has the shape of `*` in each result, with at most one -1."""
    before, after = _named_axes(pattern)
    with error_context(f"cannot unpack {shape} into {list(parts)} with {pattern!r}", PatternError):
        if len(shape) != len(before + after) + 1:
            raise PatternError(f"the pattern has {len(before + after) + 1} axes.")
        length = shape[len(before)]
        taken = sum(prod(part) for part in parts if -1 not in part)
        open_parts = [part for part in parts if -1 in part]
        if len(open_parts) > 1:
            raise PatternError("only one size can be -1.")
        if surely_less(length, taken) or not (open_parts or same_count([length], [taken])):
            raise PatternError(f"`*` has length {length}, and the given sizes add up to {taken}.")
        check_surely_at_least(length, taken)
        parts = tuple(
            solve((length - taken,), part, "the rest") if -1 in part else part for part in parts
        )
    return replace(_packing(shape, before, after, parts).transposed(), verb="unpack")


@lru_cache(maxsize=256)
def starred_shapes(program: MultiArrayProgram) -> tuple[Sizes, ...]:
    """The axes that `*` stands for in each operand of a packing."""
    assert isinstance(program.operation, Concatenation)
    axis = program.operation.axis
    after = len(program.output_shapes[0]) - axis - 1
    return tuple(shape[axis : len(shape) - after] for shape in program.input_shapes)


def _packing(
    like: Sizes, before: list[str], after: list[str], parts: Sequence[Sizes]
) -> MultiArrayProgram:
    axis, lengths = len(before), tuple(map(prod, parts))
    head, tail = like[:axis], like[len(like) - len(after) :]
    steps = []
    for part in parts:
        merge = merging(head + part + tail, axis, axis + len(part))
        steps.append(replace(merge, names=(*before, *[""] * len(part), *after)))
    whole = replace(unchanged((*head, sum(lengths), *tail)), names=(*before, "", *after))
    return MultiArrayProgram(
        "pack", as_step_sequences(steps), Concatenation(axis, lengths), ((whole,),)
    )


def _named_axes(pattern: str) -> tuple[list[str], list[str]]:
    """The names before and after `*`."""
    (side,) = parse(pattern, extras=("*",))
    for axis in side:
        if not axis.span.name and axis.span.text != "*":
            raise error_at(pattern, axis.span, "pack and unpack take only axis names and one `*`.")
    refuse_repeats(pattern, tokens_of(side))
    names = [axis.span.text for axis in side]
    if "*" not in names:
        raise error_at(pattern, end_span(pattern), "a `*` must mark the packed axis.")
    return names[: names.index("*")], names[names.index("*") + 1 :]
