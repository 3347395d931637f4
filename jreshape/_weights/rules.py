"""One rule of a weight map, checked as far as it can be without a model."""

import reprlib
from typing import Any

from .._core.errors import PatternError, ShapeError
from .._core.parsing import as_pattern
from .functions import Functions
from .keys import Template
from .patterns import Pattern

_EXAMPLE = '("fc.weight", "fc.kernel", "out in -> in out")'


class Rule:
    """The checkpoint's keys, the model's keys, and the conversion between their arrays.

    Attributes:
        written: The rule as the user wrote it, with tuples for lists.
        tensors: The checkpoint's keys.
        leaves: The model's keys.
        stacked: The fields that only the checkpoint's keys have.
        conversion: None if one side has no keys.
    """

    def __init__(self, written: Any) -> None:
        if not isinstance(written, tuple | list) or len(written) not in (2, 3):
            raise ShapeError(
                f"a rule is the checkpoint's key, the model's key and maybe a pattern: {_EXAMPLE}."
            )
        self.written = tuple(tuple(x) if isinstance(x, list) else x for x in written)
        self.tensors, self.leaves = map(_templates, self.written[:2])
        self.stacked: tuple[str, ...] = ()
        self.conversion: Pattern | Functions | None = None
        self.conversion_as_written = how = self.written[2] if len(written) == 3 else None
        if self.tensors and self.leaves:
            self.stacked = self._stacked_fields()
            self.conversion = self._conversion(how)
        elif how is not None or not (self.tensors or self.leaves):
            raise ShapeError("a rule with None needs a key on its other side, and has no pattern.")

    def _stacked_fields(self) -> tuple[str, ...]:
        shared = set(self.leaves[0].fields)
        stacked = tuple(name for name in self.tensors[0].fields if name not in shared)
        if any(set(key.fields) != shared for key in self.leaves) or any(
            set(key.fields) - shared != set(stacked) for key in self.tensors
        ):
            raise PatternError("the keys in a tuple need the same fields.")
        for name in self.tensors[0].paths.intersection(stacked):
            raise PatternError(f"the model's key lacks {{*{name}}}, and only numbers are stacked.")
        return stacked

    def _conversion(self, how: Any) -> Pattern | Functions:
        counts = len(self.tensors), len(self.leaves)
        if isinstance(how, tuple) and len(how) == 2 and all(map(callable, how)):
            return Functions(how[0], how[1], len(self.stacked), counts[0])
        if how is None and counts != (1, 1):
            raise PatternError('a tuple of keys needs a pattern, such as "a, b -> (a + b)".')
        if how is None:
            how = f"... -> {' '.join([*self.stacked, '...'])}"
        if not isinstance(how, str):
            raise PatternError("the third item must be a pattern, or two functions: (there, back).")
        return Pattern(as_pattern(how), self.stacked, *counts)


def _templates(keys: Any) -> tuple[Template, ...]:
    if keys is None:
        return ()
    listed = keys if isinstance(keys, tuple) else (keys,)
    if not listed or not all(isinstance(key, str) for key in listed):
        raise ShapeError(f"a key is a string, a tuple of them or None; got {reprlib.repr(keys)}.")
    if len(set(listed)) < len(listed):
        raise ShapeError(f"{keys} has a key twice.")
    return tuple(map(Template, listed))
