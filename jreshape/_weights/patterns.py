"""The third item of a rule: a pattern, which becomes a plan, or a pair of functions.

Here a *tensor* is an array of the checkpoint, and a *leaf* is one of the model. A conversion lists
its tensors in the row-major order of their stack, with a rule's tuple of keys as the last axis.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, TypeAlias

import numpy as np

from .._core.arguments import Sizes
from .._core.binding import NamedSizes, bind, ellipsis_rank, expand_ellipsis
from .._core.errors import PatternError, ShapeError, counted
from .._core.multi_array.parts import parse_parts
from .._core.parsing import ELLIPSIS, Side, parse_arrow, tokens_of
from .._core.patterns import parse_transform
from .._ops.inputs.host_arrays import to_host
from .._ops.multi_array.parts import ConcatPlan, SplitPlan
from .._ops.plans.plan import Plan
from .._ops.verbs.patterns import pattern_plan
from .._run.arrays import NumPyArray

Shapes: TypeAlias = tuple[Sizes, ...]
Read: TypeAlias = Callable[[str], NumPyArray]


class Pattern:
    """A rule's pattern, for `tensors` keys of the checkpoint and `leaves` keys of the model."""

    def __init__(self, text: str, stacked: Sequence[str], tensors: int, leaves: int) -> None:
        written = parse_arrow(text, ("+",))
        left, right = ({t.name for side in half for t in tokens_of(side)} for half in written)
        for field in stacked:
            if field in left or field not in right:
                raise PatternError(
                    f"the model's key lacks {{{field}}}, so the tensors are stacked along it. The "
                    f"pattern's left side is one tensor. Write `{field}` on its right side only, "
                    f'as in "out in -> {field} in out".'
                )
        self.names = (left | right) - {""}
        self._stacked, self._counts = stacked, (tensors, leaves)
        self._text = text
        if stacked:  # The plan takes whole stacks.
            inputs, _, outputs = text.partition("->")
            inputs = ", ".join(" ".join([*stacked, x.strip()]) for x in inputs.split(","))
            self._text = f"{inputs} ->{outputs}"

        trial = tuple(dict.fromkeys(self.names, 2).items())
        self._verb = "rearrange" if "+" not in text else "concat" if tensors > 1 else "split"
        if self._verb == "rearrange":
            before, after, _ = parse_transform("rearrange", self._text, trial)
            self._inputs, self._outputs = [before], [after]
        else:
            whole, parts = parse_parts(self._verb, self._text, trial)
            if sorted(self._counts) != [1, len(parts)]:
                raise PatternError(
                    f"the pattern's sum has {len(parts)} terms, so one side of the rule needs a "
                    f"tuple of {len(parts)} keys, and the other side one key."
                )
            self._inputs, self._outputs = (parts, [whole]) if tensors > 1 else ([whole], parts)
        plan = self._plan(dict(trial), rank=0)
        try:
            _ = plan.inverse
        except ShapeError:
            raise PatternError("the pattern repeats data, so it has no inverse.") from None

    def fit(self, tensors: Shapes | None, leaves: Shapes, given: NamedSizes) -> "Planned":
        """The plan for these shapes, one for each key of the rule. The tensors' may be unknown."""
        depth = len(self._stacked)
        operands = _labelled("the model's array", self._outputs, leaves)
        if tensors is not None:
            one_of_each = [side[depth:] for side in self._inputs]
            operands = _labelled("the tensor", one_of_each, tensors) | operands
        # In a group, `...` does not tell its rank.
        ranks = [
            ellipsis_rank(self._text, side, shape, label)
            for label, (side, shape) in operands.items()
            if any(axis.is_ellipsis for axis in side)
        ]
        if ELLIPSIS in self._text and not ranks:
            raise PatternError("the axes of `...` cannot be told apart.")
        rank = ranks[0] if ranks else 0
        operands = {
            label: (expand_ellipsis(x, rank), shape) for label, (x, shape) in operands.items()
        }
        for label, (side, shape) in operands.items():
            if len(side) != len(shape):
                raise PatternError(f"{label} has the shape {shape}, and needs {len(side)} axes.")
        sizes = bind(self._text, operands, given)
        plan = self._plan(sizes, rank)
        shapes = tuple(_shape(side[depth:], sizes, rank) for side in self._inputs)
        if (listed := self._counts[0]) > len(shapes):
            if shapes[0][:1] != (listed,):
                raise PatternError(
                    f"the pattern's first axis must have size {listed}: one for each key."
                )
            shapes = (shapes[0][1:],) * listed
        return Planned(plan, tuple(sizes[field] for field in self._stacked), shapes, leaves)

    def _plan(self, sizes: dict[str, int], rank: int) -> Plan | SplitPlan | ConcatPlan:
        shapes = tuple(_shape(side, sizes, rank) for side in self._inputs)
        named = {name: sizes[name] for name in sorted(self.names)}
        if self._verb == "rearrange":
            return pattern_plan("rearrange", shapes[0], self._text, named, "error", None)
        kind = ConcatPlan if self._verb == "concat" else SplitPlan
        return kind(self._text, shapes, tuple(named.items()), None)


def _labelled(label: str, sides: list[Side], shapes: Shapes) -> dict[str, tuple[Side, Sizes]]:
    """Pair sides with shapes. Several arrays for one side are its first axis, as in `rearrange`."""
    if len(shapes) > len(sides):
        if len(set(shapes)) > 1:
            raise PatternError(f"a tuple of keys is stacked, and these have the shapes {shapes}.")
        return {f"{label}s, stacked,": (sides[0], (len(shapes), *shapes[0]))}
    labels = [label] if len(sides) == 1 else [f"{label} {i}" for i in range(len(sides))]
    return dict(zip(labels, zip(sides, shapes, strict=True), strict=True))


def _shape(side: Side, sizes: dict[str, int], rank: int) -> Sizes:
    return tuple(
        sum(
            prod(int(t.text) if t.text.isdecimal() else sizes[t.key] for t in x) for x in axis.terms
        )
        for axis in expand_ellipsis(side, rank)
    )


@dataclass(frozen=True)
class Planned:
    """A pattern for known shapes. Its results are views wherever NumPy can make them."""

    plan: Any
    stack: Sizes
    tensor_shapes: Shapes
    leaf_shapes: Shapes

    def there(self, keys: Sequence[str], read: Read) -> Sequence[NumPyArray]:
        if isinstance(self.plan, ConcatPlan):
            shapes = self.plan.input_shapes
            return [
                self.plan(*(_stack(keys[i :: len(shapes)], read, x) for i, x in enumerate(shapes)))
            ]
        result = self.plan(_stack(keys, read, self.plan.input_shape))
        if len(self.leaf_shapes) == 1:
            return [result]
        return [np.asarray(part) for part in result]

    def back(self, leaves: Sequence[NumPyArray]) -> Iterator[NumPyArray]:
        is_listed = len(leaves) > 1 and isinstance(self.plan, Plan)
        stacks = self.plan.inverse(*([np.stack(leaves)] if is_listed else leaves))
        for index in np.ndindex(self.stack):
            if isinstance(self.plan, ConcatPlan):
                yield from (stack[*index, ...] for stack in stacks)
            elif len(self.tensor_shapes) > 1:
                yield from (stacks[*index, i, ...] for i in range(len(self.tensor_shapes)))
            else:
                yield stacks[*index, ...]


def _stack(keys: Sequence[str], read: Read, shape: Sizes) -> NumPyArray:
    """Unlike `np.stack`, this holds only one of the tensors at a time."""
    first = read(keys[0])
    if len(keys) == 1:
        return first.reshape(shape)
    stack = np.empty((len(keys), *first.shape), first.dtype)
    stack[0] = first
    for position, key in enumerate(keys[1:], 1):
        stack[position] = read(key)
    return stack.reshape(shape)


@dataclass(frozen=True)
class Functions:
    """A pair of functions, for `tensors` keys of the checkpoint. They see one layer at a time."""

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    depth: int  # how many fields are stacked
    tensors: int

    def fit(self, tensors: Shapes | None, leaves: Shapes, given: NamedSizes) -> "Applied":
        stacks = {shape[: self.depth] for shape in leaves}
        if len(stacks) > 1 or len(stack := stacks.pop()) < self.depth:
            raise PatternError(f"the model's arrays need {self.depth} leading axes for the stack.")
        return Applied(self, stack, tensors, leaves)


@dataclass(frozen=True)
class Applied:
    """A pair of functions for known shapes. Their results are checked once they have run."""

    functions: Functions
    stack: Sizes
    tensor_shapes: Shapes | None
    leaf_shapes: Shapes

    def there(self, keys: Sequence[str], read: Read) -> Sequence[NumPyArray]:
        step, shapes = self.functions.tensors, [x[len(self.stack) :] for x in self.leaf_shapes]
        layers = [
            _call(self.functions.forward, list(map(read, keys[start : start + step])), shapes)
            for start in range(0, len(keys), step)
        ]
        return [
            np.stack(arrays).reshape(shape)
            for arrays, shape in zip(zip(*layers, strict=True), self.leaf_shapes, strict=True)
        ]

    def back(self, leaves: Sequence[NumPyArray]) -> Iterator[NumPyArray]:
        shapes = self.tensor_shapes or [None] * self.functions.tensors
        for index in np.ndindex(self.stack):
            yield from _call(self.functions.backward, [x[*index, ...] for x in leaves], shapes)


def _call(
    function: Callable[..., Any], arrays: list[NumPyArray], shapes: Sequence[Sizes | None]
) -> list[NumPyArray]:
    returned = function(*(x.copy() for x in arrays))  # It may change its arguments in place.
    results = list(map(to_host, returned if isinstance(returned, tuple | list) else [returned]))
    if len(results) != len(shapes):
        arrays_for_keys = f"{counted(len(results), 'array')} for {counted(len(shapes), 'key')}"
        raise ShapeError(f"its function returned {arrays_for_keys}.")
    for result, shape in zip(results, shapes, strict=True):
        if shape not in (None, result.shape):
            raise ShapeError(f"its function returned the shape {result.shape}, and not {shape}.")
    return results
