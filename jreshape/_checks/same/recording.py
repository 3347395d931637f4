"""What the reference computes: a summary of every array, and the values of only a few at a time."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax.numpy as jnp
import numpy as np

from ..._core.errors import ShapeError
from ..._ops.inputs.operands import asnumpy
from ..._run.arrays import NumPyArray
from ..rounding import FLOAT32_EPSILON
from .lines import Line
from .summaries import Summary, is_whole, sample_of, summary_of

# The values that are held at a time take this many bytes, or as much as 24 of the largest array.
_HELD_BYTES, _HELD_ARRAYS = 2**25, 24

_REARRANGEMENTS = {"view", "reshape", "transpose", "permute", "contiguous", "flatten", "unflatten"}
_REARRANGEMENTS |= {"squeeze", "unsqueeze"}

# These only copy values, so they do not round. PyTorch calls `x.T` "get".
_COPIES = _REARRANGEMENTS | {"get", "t", "getitem", "embedding", "index_select", "cat", "clone"}
_COPIES |= {"to", "detach", "expand", "repeat", "repeat_interleave", "chunk", "unbind", "split"}
_COPIES |= {"gather", "slice", "dynamic_slice", "stack", "concatenate", "broadcast_in_dim", "tile"}


class Origin(NamedTuple):
    """How the reference came by an array. An argument or a weight has no inputs."""

    operation: str
    inputs: Sequence[int] = ()
    line: Line | None = None
    module: str = ""
    settings: str = ""  # such as "eps=1e-05"


ARGUMENT, WEIGHT = Origin("an argument"), Origin("a weight")

Parts: TypeAlias = Callable[[], Iterable[tuple[str, Any]]]


class Note(Protocol):
    def __call__(self, array: Any, origin: Origin, parts: Parts = ..., /) -> int:
        """Take note of an array, and number it. `parts` computes a fused operation's steps."""


# For the number of an array, the factors to multiply it by before it is used, or None.
Shake: TypeAlias = Callable[[int], NumPyArray | None]


class Outcome(NamedTuple):
    """The arrays that a run returns, and the number that each was noted under."""

    arrays: list[NumPyArray]
    numbers: list[int]


@dataclass(eq=False)
class Entry:
    """An array of the reference."""

    number: int
    origin: Origin
    inputs: list["Entry"]
    shape: tuple[int, ...]
    summary: Summary | None = None
    is_data: bool = False  # It depends on the arguments.
    is_activation: bool = False  # It carries them through the layers, as a mask does not.
    is_whole: bool = False  # Its values are whole numbers, as in a mask or a choice.
    spacing: float = 0.0  # The epsilon of its dtype, if that is a float's.
    parts: list["Entry"] = field(default_factory=list)
    kept: NumPyArray | None = None

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def rounding(self) -> float:
        """The epsilon with which the reference computed it, or 0 if nothing was rounded."""
        finest = min((x.spacing for x in self.inputs if x.spacing), default=0.0)
        is_copy = self.origin.operation in _COPIES and finest >= self.spacing
        return 0.0 if is_copy or self.is_whole or not self.inputs else self.spacing

    @property
    def is_rearranged(self) -> bool:
        """Whether it is only another layout of its input, which is then enough to match."""
        source = self.inputs[0].summary if self.inputs else None
        is_alike = source and self.summary and source.key == self.summary.key
        is_of_weight = bool(self.inputs) and self.inputs[0].origin is WEIGHT
        return bool(is_alike) and not is_of_weight and self.origin.operation in _REARRANGEMENTS


def _no_shake(number: int) -> None:
    return None


def ancestors(
    nodes: Iterable[Any], stops_at: Callable[[Any], object] = lambda x: False
) -> list[Any]:
    """These nodes or entries and those that they come from, in order, short of any to stop at."""
    found: dict[Any, None] = {}
    waiting = list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found and not stops_at(node):
            found[node] = None
            waiting += node.inputs
    return sorted(found, key=lambda node: node.number)


class _Enough(BaseException):
    """Ends a run of the reference early. Its `except Exception` does not catch this."""


class Recording:
    """The arrays of a reference, which is run again for values that are no longer held.

    Attributes:
        epsilon: That of the coarsest floats in which it rounds on the way to its results, or of
            float32. Weights and masks that are only stored in 16 bits do not count.
    """

    def __init__(self, run: Callable[[Note, Shake], Outcome]) -> None:
        self._run = run
        self._by_size: dict[int, list[Entry]] = defaultdict(list)
        self._held: dict[int, NumPyArray] = {}
        self._held_bytes = self._largest = 0
        self._is_full = False
        self.entries: list[Entry] = []
        self._weight_samples: list[NumPyArray] = []
        self.results, numbers = run(self._add, _no_shake)
        self.result_entries = [self.entries[number] for number in numbers]
        self.epsilon = max([FLOAT32_EPSILON, *(x.rounding for x in ancestors(self.result_entries))])

    def _add(self, array: Any, origin: Origin, parts: Parts = tuple, /) -> int:
        number, inputs = len(self.entries), [self.entries[n] for n in origin.inputs]
        entry = Entry(number, origin, inputs, tuple(array.shape))
        self.entries.append(entry)
        values = asnumpy(array)
        is_float = jnp.issubdtype(values.dtype, jnp.floating)
        if is_float and values.itemsize > 1:  # Floats of 8 bits only store values.
            entry.spacing = float(jnp.finfo(values.dtype).eps)
        entry.is_whole = is_whole(sample := sample_of(values)) and is_whole(values)
        if origin is WEIGHT:
            self._weight_samples += [sample] * (values.ndim > 1 and not is_whole(sample))
        else:
            is_layer = any(x.origin is WEIGHT and len(x.shape) > 1 for x in inputs)
            carries = origin is ARGUMENT or is_layer or any(x.is_activation for x in inputs)
            entry.is_data = origin is ARGUMENT or any(x.is_data for x in inputs)
            entry.is_activation = entry.is_data and is_float and carries
            if self._index(entry, values) and not entry.is_rearranged:
                self._largest = max(self._largest, values.nbytes)
                self._is_full = self._is_full or not self._hold(number, values)
        return number

    def _index(self, entry: Entry, values: NumPyArray) -> bool:
        entry.summary = summary_of(values)
        if entry.summary:
            self._by_size[entry.size].append(entry)
        return bool(entry.summary)

    def _hold(self, number: int, values: NumPyArray) -> bool:
        """Keep a copy, since the reference may overwrite its own. False if there is no room."""
        self._held_bytes += values.nbytes
        if has_room := self._held_bytes <= max(_HELD_BYTES, _HELD_ARRAYS * self._largest):
            self._held[number] = values.copy("K")
        return has_room

    def alike(self, summary: Summary, within: float) -> list[Entry]:
        """The entries that could have these values, the likeliest first."""
        distances = {x: summary.distance(x.summary) for x in self._by_size[summary.size]}  # type: ignore[arg-type]
        return sorted((x for x in distances if distances[x] <= within), key=distances.__getitem__)

    def has_weights_that_fit(self, dtype: Any) -> bool:
        """Whether a cast to `dtype` leaves a matrix of weights as it is, as if it came from one."""
        return any(np.all(x.astype(dtype).astype(x.dtype) == x) for x in self._weight_samples)

    def has_any_of(self, size: int) -> bool:
        return bool(self._by_size[size])

    def values(self, entry: Entry) -> NumPyArray:
        if entry.kept is not None:
            return entry.kept
        if entry.number not in self._held:
            self._held, self._held_bytes = {}, 0
            first = entry.number - 4  # The port may compute in a slightly different order.

            def hold(other: Entry, array: Any, parts: Parts) -> bool:
                is_new = other.summary and other.kept is None and not other.is_rearranged
                is_wanted = other is entry or (other.number >= first and is_new)
                return not is_wanted or self._hold(other.number, asnumpy(array))

            self._run_again(hold)
        return self._held[entry.number]

    def add_details(self, entries: Collection[Entry], later: Collection[Entry]) -> None:
        """Keep the values around some entries, and add the steps inside them.

        That is their own values, those that they come from since the last layer with weights, and
        the weights of the `later` entries.
        """
        wanted = {*entries, *(x for entry in later for x in entry.inputs if x.origin is WEIGHT)}
        for entry in [y for x in entries for y in x.inputs]:
            for _ in range(8):
                weights = [x for x in entry.inputs if x.origin is WEIGHT]
                wanted |= {entry, *weights}
                if weights or not entry.inputs:
                    break
                entry = entry.inputs[0]
        last = max((entry.number for entry in wanted), default=0)

        def keep(entry: Entry, array: Any, parts: Parts) -> bool:
            if entry in wanted:
                entry.kept = asnumpy(array).copy()
                if entry.origin is WEIGHT:
                    self._index(entry, entry.kept)
            for name, values in parts() if entry in entries else ():
                origin = entry.origin._replace(operation=f"{name} in {entry.origin.operation}")
                inputs = entry.parts[-1:] or entry.inputs
                part = Entry(entry.number, origin, inputs, tuple(values.shape))
                part.kept = asnumpy(values).copy()
                self._index(part, part.kept)
                entry.parts.append(part)
            return entry.number < last

        self._run_again(keep)

    def rounded_otherwise(
        self, target: Entry, is_start: Callable[[Entry], bool], random: np.random.Generator
    ) -> NumPyArray | None:
        """The values of `target` when each array on the way to it is moved by its last bit.

        The way begins at the entries that `is_start` accepts. The result is None if nothing
        rounds there, or if a mask or a choice came out differently.
        """
        way = ancestors(target.inputs, lambda x: x.is_whole or is_start(x))
        way += [start for x in (*way, target) for start in x.inputs]
        shaken, found = {x.number: x for x in way if x.rounding}, []

        def shake(number: int) -> NumPyArray | None:
            x = shaken.get(number)
            return x and np.asarray(1 + x.rounding * random.choice([-1.0, 1.0], x.shape))

        def visit(entry: Entry, array: Any, parts: Parts) -> bool:
            if entry is target:
                found.append(asnumpy(array).copy())
                return False
            is_choice = entry.is_whole and entry.summary and entry.inputs
            return not is_choice or summary_of(asnumpy(array)) == entry.summary

        with suppress(ShapeError):  # Another choice may also give other shapes.
            if shaken:
                self._run_again(visit, shake)
        return next(iter(found), None)

    def _run_again(
        self, visit: Callable[[Entry, Any, Parts], bool], shake: Shake = _no_shake
    ) -> None:
        """Show each array to `visit`, for as long as it returns True."""
        entries = iter(self.entries)

        def note(array: Any, origin: Origin, parts: Parts = tuple, /) -> int:
            entry = next(entries, None)
            if entry is None or entry.shape != tuple(array.shape):
                raise ShapeError(
                    "the reference computes other arrays from call to call. Let it make its own "
                    "cache in each call, or save its arrays and pass them as a mapping."
                )
            if not visit(entry, array, parts):
                raise _Enough
            return entry.number

        with suppress(_Enough):
            self._run(note, shake)
