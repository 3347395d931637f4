"""The statements of a source file, and the comments that silence a rule in one."""

import io
import linecache
import re
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

_IGNORE = re.compile(r"#\s*jreshape:\s*ignore\s*(?:\[([^\]]*))?")
_LAYOUT = (tokenize.NL, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)
EVERY_RULE = "*"


class Statement(NamedTuple):
    """A simple statement or the head of a compound one, as one line of `code` with no comments.

    `function` names the classes and functions around it. `ignored` has the line and the name of
    each rule that a comment in it silences.
    """

    code: str = ""
    function: str = ""
    ignored: tuple[tuple[int, str], ...] = ()


def statement_at(file: str, line: int) -> Statement:
    return _by_line("".join(linecache.getlines(file))).get(line, Statement())


def is_silenced(rule: str, file: str, line: int) -> bool:
    ignored = statements_with_ignores(file).get(line, Statement()).ignored
    return any(name in (rule, EVERY_RULE) for _, name in ignored)


def statements_with_ignores(file: str) -> dict[int, Statement]:
    """The statements of `file` that have an ignore comment, under each of their line numbers."""
    source = "".join(linecache.getlines(file))
    statements = _by_line(source) if _IGNORE.search(source) else {}
    return {line: statement for line, statement in statements.items() if statement.ignored}


@lru_cache(maxsize=64)
def _by_line(source: str) -> dict[int, Statement]:
    statements: dict[int, Statement] = {}
    tokens: list[tokenize.TokenInfo] = []
    scopes: dict[int, str] = {}  # the open definitions, by their column
    with suppress(tokenize.TokenError, SyntaxError):  # The file may have changed since it ran.
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            if token.type == tokenize.NEWLINE and tokens:
                lines = range(tokens[0].start[0], token.start[0] + 1)
                code, column = _code(tokens), tokens[0].start[1]
                scopes = {start: name for start, name in scopes.items() if start < column}
                if definition := re.match(r"(?:async def|def|class) (\w+)", code):
                    scopes[column] = definition[1]
                statement = Statement(code, ".".join(scopes.values()), tuple(_ignored(tokens)))
                statements |= dict.fromkeys(lines, statement)
                tokens = []
            elif token.type not in _LAYOUT and (tokens or token.type != tokenize.COMMENT):
                tokens.append(token)
    return statements


def _code(tokens: list[tokenize.TokenInfo]) -> str:
    code, end = "", tokens[0].start
    for token in tokens:
        if token.type != tokenize.COMMENT:
            code, end = code + " " * (token.start != end) + token.string, token.end
    return code


def _ignored(tokens: list[tokenize.TokenInfo]) -> Iterator[tuple[int, str]]:
    for token in tokens:
        if token.type == tokenize.COMMENT and (found := _IGNORE.search(token.string)):
            names = [EVERY_RULE] if found[1] is None else re.findall(r"[^\s,]+", found[1])
            yield from ((token.start[0], name) for name in names)
