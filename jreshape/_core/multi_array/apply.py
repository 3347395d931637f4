"""The pattern of `apply`: how operands are lined up for a function, and what it must return."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from typing import NamedTuple

from ..arguments import Sizes, as_rank
from ..binding import NamedSizes, bind, bind_operands, check_inputs, expand_ellipsis, label_operands
from ..errors import PatternError
from ..parsing import (
    ELLIPSIS,
    Axis,
    Side,
    Token,
    did_you_mean,
    error_at,
    parse_arrow,
    refuse_repeats,
    tokens_of,
    whole_span,
)
from ..patterns import regrouping_of
from ..steps import Regrouping


class VmapAxes(NamedTuple):
    """The `in_axes` and `out_axes` of one `jax.vmap`."""

    in_axes: tuple[int | None, ...]
    out_axes: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class ApplyPattern:
    """A pattern of `apply`, matched to its operands' shapes, with any `...` expanded.

    The operands are rearranged to `inner_operands`, and the results are rearranged from
    `inner_results`. Without brackets, the inner operands broadcast against each other. With
    brackets, each factor outside them gets its own axis, which `vmap` maps over, so the function
    sees only the bracketed axes.
    """

    text: str
    operands: list[Side]
    results: list[Side]
    sizes: dict[str, int]
    has_brackets: bool
    merges: bool = False  # map over adjacent factors with one `vmap` where possible

    @cached_property
    def inner_operands(self) -> list[Side]:
        if self.has_brackets:
            return list(map(self._mappable, self.operands))
        return [_broadcastable(side, self._common) if side else () for side in self.operands]

    @cached_property
    def inner_results(self) -> list[Side]:
        return (
            list(map(self._mappable, self.results))
            if self.has_brackets
            else [self._common] * len(self.results)
        )

    @cached_property
    def before(self) -> list[Regrouping]:
        pairs = zip(self.operands, self.inner_operands, strict=True)
        return [regrouping_of(side, inner, self.sizes) for side, inner in pairs]

    def after(self, sizes: dict[str, int]) -> list[Regrouping]:
        """The step for each result. `sizes` comes from `sizes_with`."""
        pairs = zip(self.inner_results, self.results, strict=True)
        return [regrouping_of(inner, side, sizes) for inner, side in pairs]

    @cached_property
    def levels(self) -> list[VmapAxes]:
        """One entry for each nested `vmap`, outermost first.

        Each counts its axes without those that the outer ones have already mapped.
        """
        operands, results = (
            list(map(labels, x)) for x in (self.inner_operands, self.inner_results)
        )
        levels = []
        for key in labels(_mapped(self.inner_results[0])) if self.has_brackets else ():
            in_axes = tuple(keys.index(key) if key in keys else None for keys in operands)
            levels.append(VmapAxes(in_axes, tuple(keys.index(key) for keys in results)))
            operands, results = (
                [tuple(other for other in keys if other != key) for keys in side]
                for side in (operands, results)
            )
        return levels

    @cached_property
    def along_axis(self) -> int | None:
        """The `axis=` that could replace the nested `vmap`s, or None.

        The first operand must have one bracketed axis. In the result that axis must stay in place,
        be reduced away, or be replaced by the axes of a second operand, as in `jnp.take`.
        """
        (operand, *indices), (result, *more) = self.inner_operands, self.inner_results
        bracketed = [position for position, axis in enumerate(operand) if _is_bracketed(axis)]
        if (
            more
            or len(bracketed) != 1
            or len(indices) > 1
            or any(map(_is_bracketed, chain(*indices)))
        ):
            return None
        replaced = (*operand[: bracketed[0]], *chain(*indices), *operand[bracketed[0] + 1 :])
        layouts = [labels(replaced), *[labels(operand)] * (not indices)]
        return bracketed[0] if labels(result) in layouts else None

    def sizes_with(self, shapes: Sequence[Sizes]) -> dict[str, int]:
        """All sizes, including those of axes that the function creates.

        Raises if `shapes`, which the function returned, do not fit the pattern.
        """
        sizes = self.sizes
        for position, (side, shape) in enumerate(zip(self.inner_results, shapes, strict=True)):
            bracketed = tuple(filter(_is_bracketed, side)) if self.has_brackets else side
            try:
                if len(bracketed) == len(shape):
                    sizes = bind(self.text, {"": (bracketed, shape)}, tuple(sizes.items()))
                    continue
            except PatternError:
                pass
            raise self._wrong_result(position, bracketed, shape, sizes)
        return sizes

    def _wrong_result(
        self, position: int, bracketed: Side, shape: Sizes, sizes: dict[str, int]
    ) -> PatternError:
        def size_text(axis: Axis) -> str:
            if any(token.name and token.key not in sizes for token in axis.tokens):
                return axis.span.text
            return str(regrouping_of((axis,), (), sizes).input_shape[0])

        wanted = f"({', '.join(map(size_text, bracketed))}{',' * (len(bracketed) == 1)})"
        which = f" as result {position}" if len(self.results) > 1 else ""
        fix = (
            "Its result is the bracketed axes on the right: write those that it returns."
            if self.has_brackets
            else "Without brackets it must be elementwise: put the axes that it works along in []."
        )
        side = self.results[position]
        span = whole_span(self.text)
        if side:
            start, end = side[0].span, side[-1].span
            span = Token("", start.start - start.in_brackets, end.end + end.in_brackets)
        rule = f"the function returned shape {shape}{which}, but the pattern gives {wanted}. {fix}"
        return error_at(self.text, span, rule)

    def _mappable(self, side: Side) -> Side:
        """One axis for each factor. A group that is wholly in brackets stays one axis."""
        axes: list[Axis] = []
        for axis in _one_for_each_factor(side):
            if axis.tokens and axis.tokens[0].key in self._merged_factors:
                axes[-1] = axes[-1]._replace(tokens=axes[-1].tokens + axis.tokens)
            else:
                axes.append(axis)
        return tuple(axes)

    @cached_property
    def _merged_factors(self) -> set[str]:
        """The mapped factors that always follow the same factor, and so can merge into it."""
        sides = [_one_for_each_factor(side) for side in self.operands + self.results]
        mapped, rows = labels(_mapped(sides[-1])), list(map(labels, sides))
        return {
            second
            for first, second in (pairwise(mapped) if self.merges else ())
            if all((first, second) in pairwise(row) for row in rows if {first, second} & {*row})
        }

    @cached_property
    def _common(self) -> Side:
        """The axis order for an elementwise function that needs the fewest transposes."""
        sides = [[t.key for t in tokens_of(side)] for side in self.results + self.operands]

        def cost(order: list[str]) -> int:
            return sum(len(keys) for keys in sides if keys != [k for k in order if k in keys])

        best = min((keys for keys in sides if len(keys) == len(sides[0])), key=cost)
        tokens = {token.key: token for token in tokens_of(self.results[0])}
        return tuple(Axis((tokens[key],), tokens[key]) for key in best)


def bind_apply_pattern(pattern: str, shapes: tuple[Sizes, ...], given: NamedSizes) -> ApplyPattern:
    operands, results = parse_apply(pattern, given)
    operands, rank, sizes = bind_operands(pattern, label_operands(pattern, operands, shapes), given)
    results = [expand_ellipsis(side, rank) for side in results]
    as_rank(max(map(len, results)), "the output's rank")
    return ApplyPattern(pattern, operands, results, sizes, has_brackets="[" in pattern)


def labels(side: Side) -> tuple[str, ...]:
    """A label for each axis. The same factor has the same label on every side."""
    return tuple(" ".join(t.key for t in axis.tokens) or f"@{axis.span.start}" for axis in side)


@lru_cache(maxsize=1024)
def parse_apply(pattern: str, given: NamedSizes) -> tuple[list[Side], list[Side]]:
    """Parse the operands' sides and the results', with every check that needs no shape."""
    operands, results = parse_arrow(pattern, ("[",))
    has_arrow, results = bool(results), results or operands[:1]
    check_inputs(pattern, operands, operands + results, given)
    first: dict[str, Token] = {}
    for side in operands + results:
        # Only bracketed axes may share a name, as in a square matrix `[n n]`.
        refuse_repeats(
            pattern, tokens_of(a for a in side if not _is_bracketed(a) or len(a.tokens) > 1)
        )
        for token in tokens_of(side):
            if first.setdefault(token.key, token).in_brackets != token.in_brackets:
                rule = (
                    f"`{token.text}` is in brackets in one place only. Put it in both, or neither."
                )
                raise error_at(pattern, token, rule)
    known = {token.key: token for side in operands for token in tokens_of(side)}
    for side in results:
        own = {token.key: token for token in tokens_of(side)}
        lost = [token for key, token in known.items() if key not in own and not token.in_brackets]
        for key, token in own.items():
            if key not in known and (not token.in_brackets or key == ELLIPSIS):
                fix = did_you_mean(token.text, (other.name for other in lost)) or (
                    f" If the function makes it, write [{token.text}]." * (key != ELLIPSIS)
                )
                raise error_at(pattern, token, f"`{token.text}` is in no operand.{fix}")
        for token in lost:
            raise error_at(
                pattern, token, _missing_axis_message(pattern, token, has_arrow, operands)
            )
    return operands, results


def _missing_axis_message(pattern: str, token: Token, has_arrow: bool, operands: list[Side]) -> str:
    """The error text for an axis outside brackets that a result lacks."""
    if not token.name and token.text != ELLIPSIS:
        return f"each number is an axis of its own, so this `{token.text}` would vanish. Name it."
    rule = f"`{token.text}` would vanish, since "
    if has_arrow:
        return f"{rule}a result lacks it. Add it there, or write [{token.text}] to work along it."
    every = {t.key: t for side in operands for t in tokens_of(side) if not t.in_brackets}
    words = [t.text for t in every.values()] + [
        f"[{t.text}]" for t in tokens_of(operands[0]) if t.in_brackets
    ]
    written = f"{' '.join(pattern.split())} -> {' '.join(words)}"
    return f'{rule}with no arrow the result has the first operand\'s axes. Write "{written}".'


def _is_bracketed(axis: Axis) -> bool:
    """Whether the function itself sees this axis, as opposed to `vmap` mapping over it."""
    return axis.span.in_brackets


def _mapped(side: Side) -> Side:
    return tuple(axis for axis in side if not _is_bracketed(axis))


def _one_for_each_factor(side: Side) -> Side:
    return tuple(
        inner
        for axis in side
        for inner in ([axis] if _is_bracketed(axis) else [Axis((t,), t) for t in axis.tokens])
    )


def _broadcastable(side: Side, common: Side) -> Side:
    """The side in the `common` order, with an axis of size 1 for each factor that it lacks."""
    own = {token.key for token in tokens_of(side)}
    return tuple(axis if axis.tokens[0].key in own else Axis((), axis.span) for axis in common)
