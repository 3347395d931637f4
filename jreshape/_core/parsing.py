"""The parser of einops' notation, and errors that underline a part of the pattern."""

import re
import reprlib
import unicodedata
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from itertools import pairwise, takewhile
from typing import Any, NamedTuple, TypeAlias

from .errors import PatternError

MAX_PATTERN_LENGTH = 2000
ELLIPSIS = "..."

_ARROW_PARTS = r"\-=<>\u2010-\u2015\u2192\u21d2\u2212\u27f6"
_ARROW = re.compile(rf"[{_ARROW_PARTS}]+(?:\s+>)?")
_TOKEN = re.compile(rf"{_ARROW.pattern}|\.+|[^\s(),.…*+\[\]{_ARROW_PARTS}]+|\S")


class Token(NamedTuple):
    text: str
    start: int
    end: int
    in_brackets: bool = False

    @property
    def name(self) -> str:
        """The axis name, or "" for a number, a `_` or an ellipsis."""
        return self.text if self.text.isidentifier() and self.text != "_" else ""

    @property
    def key(self) -> str:
        """Identifies the factor. Equal names share a key, but each number and `_` has its own."""
        return self.text if self.name or self.text.startswith(ELLIPSIS) else f"@{self.start}"


class Axis(NamedTuple):
    """One axis of a pattern: a token, or a group in parentheses. A literal 1 has no tokens."""

    tokens: tuple[Token, ...]
    span: Token  # the axis's text and position; `in_brackets` only if all of it is
    pluses: tuple[int, ...] = ()  # in a sum, how many tokens come before each `+`

    @property
    def terms(self) -> list[tuple[Token, ...]]:
        """The terms of a sum, each as its factors. An axis without `+` has one term."""
        return [self.tokens[a:b] for a, b in pairwise((0, *self.pluses, len(self.tokens)))]

    @property
    def is_ellipsis(self) -> bool:
        return self.span.text == ELLIPSIS


Side: TypeAlias = tuple[Axis, ...]


def as_pattern(pattern: Any) -> str:
    if not isinstance(pattern, str):
        raise PatternError(f"the pattern must be a string, got {reprlib.repr(pattern)}.")
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise PatternError(
            f"the pattern has {len(pattern)} characters; the limit is {MAX_PATTERN_LENGTH}."
        )
    return pattern


def normalized(name: str) -> str:
    """The spelling Python gives a keyword argument, so that `µ=2` finds the axis µ."""
    return unicodedata.normalize("NFKC", name)


def parse(
    pattern: str, separators: tuple[str, ...] = (), extras: tuple[str, ...] = ()
) -> list[Side]:
    """Parse a pattern into one side for each array: the inputs, and then at most one output.

    `separators` says which of `,` and `->` the pattern may use, and `extras` which of `_`, `*`, `+`
    and `[`.
    """
    inputs, outputs = _Parser(pattern, separators, extras).sides()
    if "->" in separators and not outputs:
        raise error_at(pattern, end_span(pattern), "the arrow is missing: write `input -> output`.")
    if len(outputs) > 1:
        comma = pattern.index(",", pattern.index("->"))
        rule = "a second output: write `input -> output` once."
        raise error_at(pattern, Token(",", comma, comma + 1), rule)
    return inputs + outputs


def parse_arrow(pattern: str, extras: tuple[str, ...] = ()) -> tuple[list[Side], list[Side]]:
    """The sides before the arrow, and those after it. With no arrow, the second list is empty."""
    return _Parser(pattern, (",", "->"), extras).sides()


class _Parser:
    def __init__(self, pattern: str, separators: tuple[str, ...], extras: tuple[str, ...]) -> None:
        self.pattern, self.separators, self.extras = pattern, separators, extras
        matches = _TOKEN.finditer(pattern)
        self.tokens = (Token(normalized(match.group()), *match.span()) for match in matches)

    def sides(self) -> tuple[list[Side], list[Side]]:
        halves: list[list[Side]] = [[()]]
        for token in self.tokens:
            if token.text not in self.separators:
                halves[-1][-1] += self._axes(token, in_brackets=False)
            elif token.text == ",":
                halves[-1].append(())
            elif len(halves) == 1:
                halves.append([()])
            else:
                raise error_at(self.pattern, token, "a second arrow: write `input -> output` once.")
        for side in (side for half in halves for side in half):
            refuse_repeats(self.pattern, [t for t in tokens_of(side) if t.text in (ELLIPSIS, "*")])
        return halves[0], halves[1] if len(halves) > 1 else []

    def _axes(self, token: Token, in_brackets: bool, in_group: bool = False) -> Side:
        """Parse the axis that starts at `token`. For a `[`, parse all axes up to the `]`."""
        token = token._replace(in_brackets=in_brackets)
        if token.text == "(":
            if in_group:
                fix = " First split the outer one with rearrange." * ("+" in self.extras)
                raise error_at(self.pattern, token, f"groups cannot be nested.{fix}")
            return (self._group(token),)
        if token.text == "[" and "[" in self.extras:
            if in_brackets:
                raise error_at(self.pattern, token, "brackets cannot be nested.")
            inside = takewhile(lambda inner: inner.text != "]", self._following(token))
            return tuple(axis for inner in inside for axis in self._axes(inner, True, in_group))
        _check_token(self.pattern, token, "->" in self.separators, self.extras)
        return (Axis(() if token.text.isdecimal() and int(token.text) == 1 else (token,), token),)

    def _group(self, opening: Token) -> Axis:
        tokens: list[Token] = []
        pluses: list[int] = []
        words: list[str] = []
        for token in self._following(opening):
            is_plus = token.text == "+" and "+" in self.extras
            if (is_plus and not words) or (words[-1:] == ["+"] and token.text in "+)"):
                raise error_at(self.pattern, token, "a `+` needs a term on each side.")
            if token.text == ")":
                break
            if is_plus:
                pluses.append(len(tokens))
                words.append("+")
            else:
                axes = self._axes(token, opening.in_brackets, in_group=True)
                tokens += tokens_of(axes)
                words += [axis.span.text for axis in axes]
        text = " ".join(words if pluses else (token.text for token in tokens))
        return Axis(tuple(tokens), opening._replace(text=f"({text})", end=token.end), tuple(pluses))

    def _following(self, opening: Token) -> Iterator[Token]:
        """The tokens after `opening`. Raises unless the caller stops at the closing bracket."""
        for token in self.tokens:
            if token.text in self.separators:
                break
            yield token
        raise error_at(self.pattern, opening, f"this `{opening.text}` is never closed.")


def tokens_of(side: Iterable[Axis]) -> list[Token]:
    return [token for axis in side for token in axis.tokens]


def refuse_repeats(pattern: str, tokens: Iterable[Token]) -> None:
    seen = set()
    for token in tokens:
        identity = token.text if token.text == "*" else token.key
        if identity in seen:
            raise error_at(pattern, token, f"`{token.text}` appears twice on one side.")
        seen.add(identity)


def whole_span(pattern: str) -> Token:
    return Token("", 0, len(pattern))


def end_span(pattern: str) -> Token:
    end = len(pattern.rstrip())
    return Token("", end, end + 1)


def error_at(pattern: str, token: Token, rule: str) -> PatternError:
    """An error that shows the pattern on one line, with carets under the token."""
    line = re.sub(r"\s", " ", pattern)
    carets = "^" * max(1, _width(line[token.start : token.end]))
    return PatternError(f"{rule}\n    {line}\n    {' ' * _width(line[: token.start])}{carets}")


def did_you_mean(name: str, candidates: Iterable[str], cutoff: float = 0.5) -> str:
    """A hint such as " Did you mean `batch`?", or "" if no candidate resembles `name`."""
    folded = {candidate.casefold(): candidate for candidate in candidates if candidate}
    matches = get_close_matches(name.casefold(), folded, n=1, cutoff=cutoff)
    return f" Did you mean `{folded[matches[0]]}`?" if matches else ""


def _check_token(pattern: str, token: Token, takes_arrow: bool, extras: tuple[str, ...]) -> None:
    text = token.text
    if text == ELLIPSIS or (text in extras and text != "+"):
        return
    if _ARROW.fullmatch(text):
        wanted = "the arrow is written `->`" if takes_arrow else "this pattern has no arrow"
        rule = f"`{text}` is not understood: {wanted}."
    elif text.isdecimal():
        if int(text) > 0:
            return
        rule = "a size in a pattern is at least 1; name the axis to give it size 0."
    elif text.startswith("."):
        rule = "an ellipsis is exactly three dots."
    elif text == ")":
        rule = "this `)` closes no group."
    elif text in "[]":
        rule = "this `]` closes nothing." if "[" in extras else "only jrs.apply takes brackets."
    elif text == "+":
        rule = "a sum stands in parentheses, and only in a pattern of jrs.split or jrs.concat."
    elif text == ",":
        rule = "axes are separated by spaces, not commas."
    elif not text.isidentifier():
        rule = f"{text!r} is not an axis name: those are Python identifiers."
    elif text.startswith("_") or text.endswith("_"):
        rule = "an axis name cannot start or end with an underscore."
    else:
        return
    raise error_at(pattern, token, rule)


def _width(text: str) -> int:
    """How many columns the text takes in a terminal."""
    return sum(
        1 + (unicodedata.east_asian_width(character) in "WF")
        for character in text
        if not unicodedata.combining(character)
    )
