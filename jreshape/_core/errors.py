"""The errors jreshape raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class ShapeError(ValueError):
    """A bad shape, size, axis or option."""


class PatternError(ShapeError):
    """A pattern that is malformed, or that does not fit its arrays."""


class ShardingError(ShapeError):
    """A shape change that would move data between devices without being asked to."""


def counted(count: int, noun: str) -> str:
    """Such as "1 input" or "2 inputs"."""
    plural = "axes" if noun == "axis" else f"{noun}s"
    return f"{count} {noun if count == 1 else plural}"


@contextmanager
def error_context(call: str, kind: type[ShapeError] | None = None) -> Iterator[None]:
    """Prefix any ShapeError raised inside with `call`, a line that describes the user's call."""
    try:
        yield
    except ShapeError as error:
        raise (kind or type(error))(f"{call}:\n  {error}") from None
