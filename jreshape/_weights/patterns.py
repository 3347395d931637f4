"""A rule's pattern, and the plan that it becomes once the shapes are known.

Here a *tensor* is an array of the checkpoint, and a *leaf* is one of the model.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, TypeAlias

import numpy as np

from .._core.arguments import Sizes
from .._core.binding import NamedSizes, bind, ellipsis_rank, expand_ellipsis
from .._core.errors import PatternError, ShapeError
from .._core.multi_array.parts import parse_parts
from .._core.parsing import ELLIPSIS, Side, Token, parse_arrow, tokens_of
from .._core.patterns import parse_transform
from .._ops.multi_array.parts import ConcatPlan, SplitPlan
from .._ops.plans.plan import Plan
from .._ops.verbs.patterns import pattern_plan
from .._run.arrays import NumPyArray

Shapes: TypeAlias = tuple[Sizes, ...]
Read: TypeAlias = Callable[[str], NumPyArray]


class Pattern:
    """A rule's pattern, for `tensors` keys of the checkpoint and `leaves` keys of the model."""

    def __init__(self, text: str, stacked: Sequence[str], tensors: int, leaves: int) -> None:
        inputs, outputs = parse_arrow(text, ("+",))
        left, right = _names(inputs), _names(outputs)
        for field in stacked:
            if field in left or field not in right:
                raise PatternError(
                    f"the model's key lacks {{{field}}}, so the tensors are stacked along it. The "
                    f"pattern's left side is one tensor. Write `{field}` on its right side only, "
                    f'as in "out in -> {field} in out".'
                )
        if "->" in text and (lone := sorted((left ^ right).difference(stacked))):
            side = "left" if lone[0] in left else "right"
            raise PatternError(f"`{lone[0]}` is on the {side} side only, so there is no inverse.")
        self.names = left | right
        self._stacked, self._tensors = stacked, tensors
        self._text = _with_leading_axes(text, stacked)  # The plan takes whole stacks.

        # A plan for made-up sizes shows now whether the pattern is valid and has an inverse.
        trial = tuple(dict.fromkeys(self.names, 2).items())
        self._verb = "rearrange" if "+" not in text else "concat" if tensors > 1 else "split"
        if self._verb == "rearrange":
            before, after, _ = parse_transform("rearrange", self._text, trial)
            self._inputs, self._outputs = [before], [after]
        else:
            whole, parts = parse_parts(self._verb, self._text, trial)
            if sorted([tensors, leaves]) != [1, len(parts)]:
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
        rank = self._ellipsis_rank(operands)
        operands = {
            label: (expand_ellipsis(x, rank), shape) for label, (x, shape) in operands.items()
        }
        for label, (side, shape) in operands.items():
            if len(side) != len(shape):
                raise PatternError(f"{label} has the shape {shape}, and needs {len(side)} axes.")
        sizes = bind(self._text, operands, given)
        plan = self._plan(sizes, rank)
        shapes = tuple(_shape(side[depth:], sizes, rank) for side in self._inputs)
        if self._tensors > len(shapes):  # The tuple of keys is the first axis.
            if shapes[0][:1] != (self._tensors,):
                raise PatternError(
                    f"the pattern's first axis must have size {self._tensors}: one for each key."
                )
            shapes = (shapes[0][1:],) * self._tensors
        return Planned(plan, tuple(sizes[field] for field in self._stacked), shapes, leaves)

    def _ellipsis_rank(self, operands: dict[str, tuple[Side, Sizes]]) -> int:
        """How many axes `...` stands for. In a group, it does not tell."""
        for label, (side, shape) in operands.items():
            if any(axis.is_ellipsis for axis in side):
                return ellipsis_rank(self._text, side, shape, label)
        if ELLIPSIS in self._text:
            raise PatternError("the axes of `...` cannot be told apart.")
        return 0

    def _plan(self, sizes: dict[str, int], rank: int) -> Plan | SplitPlan | ConcatPlan:
        shapes = tuple(_shape(side, sizes, rank) for side in self._inputs)
        named = {name: sizes[name] for name in sorted(self.names)}
        if self._verb == "rearrange":
            return pattern_plan("rearrange", shapes[0], self._text, named, "error", None)
        kind = ConcatPlan if self._verb == "concat" else SplitPlan
        return kind(self._text, shapes, tuple(named.items()), None)


def _names(sides: Sequence[Side]) -> set[str]:
    return {token.name for side in sides for token in tokens_of(side)} - {""}


def _with_leading_axes(text: str, names: Sequence[str]) -> str:
    """The pattern, with these axes in front of each of its inputs."""
    if not names:
        return text
    inputs, _, outputs = text.partition("->")
    return ", ".join(" ".join([*names, x.strip()]) for x in inputs.split(",")) + f" ->{outputs}"


def _labelled(label: str, sides: list[Side], shapes: Shapes) -> dict[str, tuple[Side, Sizes]]:
    """Pair sides with shapes. Several arrays for one side are its first axis, as in `rearrange`."""
    if len(shapes) > len(sides):
        if len(set(shapes)) > 1:
            raise PatternError(f"a tuple of keys is stacked, and these have the shapes {shapes}.")
        return {f"{label}s, stacked,": (sides[0], (len(shapes), *shapes[0]))}
    labels = [label] if len(sides) == 1 else [f"{label} {i}" for i in range(len(sides))]
    return dict(zip(labels, zip(sides, shapes, strict=True), strict=True))


def _shape(side: Side, sizes: dict[str, int], rank: int) -> Sizes:
    def size_of(term: Sequence[Token]) -> int:
        return prod(int(x.text) if x.text.isdecimal() else sizes[x.key] for x in term)

    return tuple(sum(map(size_of, axis.terms)) for axis in expand_ellipsis(side, rank))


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
            parts = [_stack(keys[i :: len(shapes)], read, x) for i, x in enumerate(shapes)]
            return [self.plan(*parts)]
        result = self.plan(_stack(keys, read, self.plan.input_shape))
        if len(self.leaf_shapes) == 1:
            return [result]
        return [np.asarray(part) for part in result]

    def back(self, leaves: Sequence[NumPyArray]) -> Iterator[NumPyArray]:
        if len(leaves) > 1 and isinstance(self.plan, Plan):  # The tuple of keys is the first axis.
            leaves = [np.stack(leaves)]
        stacks = self.plan.inverse(*leaves)
        for place in np.ndindex(self.stack):  # With `...`, a scalar stays an array.
            if isinstance(self.plan, ConcatPlan):
                yield from (stack[*place, ...] for stack in stacks)
            elif len(self.tensor_shapes) > 1:
                yield from (stacks[*place, i, ...] for i in range(len(self.tensor_shapes)))
            else:
                yield stacks[*place, ...]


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
