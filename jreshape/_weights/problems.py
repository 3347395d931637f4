"""One error for everything that does not fit between a checkpoint and a model."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from math import prod
from typing import TypeAlias

import numpy as np

from .._core.arguments import Sizes
from .._core.errors import ShapeError

# A layer's number is a whole part of the key. In a key with no such part it ends a word: "Block_3".
_WHOLE_NUMBER = re.compile(r"(?<![^.])(\d+)(?![^.])")
_LAST_DIGITS = re.compile(r"(\d+(?=[._/])|(?<=_)\d+$)")
_DIGITS_OUTSIDE_SHAPES = re.compile(r"\d+(?![^(]*\))")
_SMALLEST_GROUP = 3

Nearest: TypeAlias = Callable[[str, Sizes | None], str]


@dataclass
class Problems:
    """The shape of each key on either side, and a note for each key that has a problem."""

    in_checkpoint: dict[str, Sizes]
    in_model: dict[str, Sizes]
    missing: dict[str, str] = field(default_factory=dict)
    needed: dict[str, Sizes] = field(default_factory=dict)  # the shapes of missing keys, if known
    unused: dict[str, str] = field(default_factory=dict)
    unfilled: dict[str, str] = field(default_factory=dict)
    wrong: dict[str, str] = field(default_factory=dict)

    def raise_if_any(self) -> None:
        if not (self.missing or self.unused or self.unfilled or self.wrong):
            return
        theirs = _nearest_among(self.in_checkpoint, self.unused)
        ours = _nearest_among(self.in_model | self.needed, {*self.unfilled, *self.needed})
        sections = [
            ("Keys that the checkpoint lacks", self.missing, self.needed, theirs),
            ("Keys of the checkpoint that no rule uses", self.unused, self.in_checkpoint, ours),
            ("Keys of the model that no rule fills", self.unfilled, self.in_model, theirs),
            ("Keys that do not fit", self.wrong, {}, None),
        ]
        lines = [line for section in sections for line in _section(*section)]
        if self.unused or self.unfilled:
            lines.append(
                "To leave a key out, give it the rule (key, None) if it is the checkpoint's, or "
                "(None, key) if it is the model's."
            )
        raise ShapeError("\n  ".join(lines))


def _section(
    title: str, notes: Mapping[str, str], shapes: Mapping[str, Sizes], nearest: Nearest | None
) -> list[str]:
    """A title, and a line for each key in `notes`, with its shape and the nearest other key.

    Keys that differ only in a layer's number share a line.
    """
    if not notes:
        return []
    groups: dict[tuple[object, ...], list[str]] = defaultdict(list)
    for key in sorted(notes, key=_in_numeric_order):
        outline = tuple(_pieces(key)[::2])
        note = _DIGITS_OUTSIDE_SHAPES.sub("", notes[key])
        groups[outline, note, shapes.get(key)].append(key)
    lines = [f"{title} ({len(notes)}):"]
    for group in groups.values():
        is_one_line = len(group) >= _SMALLEST_GROUP
        for key in group[:1] if is_one_line else group:
            line = f"  {key} {shapes[key]}" if key in shapes else f"  {key}"
            line += f" and {len(group) - 1} more of {_with_ranges(group)}" if is_one_line else ""
            line += f": {notes[key]}" if notes[key] else ""
            line += f"; nearest: {nearest(key, shapes.get(key))}" if nearest else ""
            lines.append(line)
    return lines


def _in_numeric_order(key: str) -> list[str]:
    return [piece.zfill(20) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", key)]


def _pieces(key: str) -> list[str]:
    """Text and layers' numbers, in turn."""
    return pieces if len(pieces := _WHOLE_NUMBER.split(key)) > 1 else _LAST_DIGITS.split(key, 1)


def _with_ranges(keys: Sequence[str]) -> str:
    """Such as "layers.{0..3,7}.weight"."""
    columns = map(set, zip(*map(_pieces, keys), strict=True))
    return "".join(x.pop() if len(x) == 1 else _ranges(map(int, x)) for x in columns)


def _ranges(numbers: Iterable[int]) -> str:
    consecutive = groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in consecutive]
    return "{" + ",".join(f"{x[0]}..{x[-1]}" if len(x) > 1 else str(x[0]) for x in runs) + "}"


def _nearest_among(shapes: Mapping[str, Sizes], unpaired: Container[str]) -> Nearest | None:
    """A function that finds the nearest key. An unpaired one is likelier to be what was meant.

    Keys are compared by the trigrams that they share, since `difflib` is too slow for 10,000.
    """
    if not shapes:
        return None
    keys = sorted(shapes, key=_in_numeric_order)
    holders = defaultdict(list)
    for position, key in enumerate(keys):
        for trigram in _trigrams(key):
            holders[trigram].append(position)
    index = {trigram: np.array(positions) for trigram, positions in holders.items()}
    lengths = np.array([len(_trigrams(key)) for key in keys])
    sizes = np.array([prod(shapes[key]) for key in keys])
    roles = np.array([_role(key) for key in keys])
    weights = np.array([2 if key in unpaired else 1 for key in keys])

    def nearest(key: str, shape: Sizes | None) -> str:
        trigrams, common = _trigrams(key), np.zeros(len(keys))
        for trigram in trigrams & index.keys():
            common[index[trigram]] += 1
        scores = common / (lengths + len(trigrams) - common)
        if shape is not None:  # Names may have little in common, and an array keeps its size.
            scores += 0.2 * (sizes == prod(shape))
        scores += 0.4 * (roles == _role(key))
        best = keys[np.argmax(weights * scores)]
        return f"{best} {shapes[best]}"

    return nearest


def _role(key: str) -> str:
    """The key's last word, in PyTorch's terms."""
    word = re.split("[._/]", key)[-1]
    return "weight" if word in ("kernel", "scale", "embedding") else word


def _trigrams(key: str) -> set[str]:
    padded = f"..{key.replace('_', '.').lower()}.."
    return {padded[start : start + 3] for start in range(len(padded) - 2)}
