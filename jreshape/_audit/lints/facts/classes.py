"""Equivalence classes of axes: which axes are the same, and which must differ.

A contraction shows that axes differ. For example, the examples that a dense layer maps over are not
its features. An alignment shows that two axes are the same. The most reliable alignments are
applied first, so that a contradiction is blamed on the one that is likeliest to be the mistake.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import Flag, auto
from itertools import chain, groupby, product
from math import prod
from typing import NamedTuple

from ...axes.factors import Axis, AxisFactor, is_promoted, is_uniform, sizes_of, varying_rank
from ...axes.inference import Alignment
from ...reading.graph import Graph, Node, Value
from ...reading.signatures import CONTRACTIONS, ELEMENTWISE
from .weights import summed_axes, weight_operand


class Role(Flag):
    NONE = 0
    ITEM = auto()  # A layer maps over this axis, as over examples or tokens.
    FEATURE = auto()  # A layer has separate weights for each index of this axis.


class Collision(NamedTuple):
    """An alignment of two axes that differ.

    Attributes:
        reason: The node that shows that the axes differ, if there is one.
        proper_position: Where the first operand has the second operand's axis, if it has it.
    """

    alignment: Alignment
    reason: Node | None
    proper_position: int | None


class AxisClasses:
    """A union-find structure over factors, which also records the classes that must differ."""

    def __init__(self, graph: Graph, alignments: Iterable[Alignment]) -> None:
        self._parents: dict[AxisFactor, AxisFactor] = {}
        self._different: dict[AxisFactor, dict[AxisFactor, Node]] = defaultdict(dict)
        self._roles: dict[AxisFactor, Role] = {}
        self.collisions: list[Collision] = []
        # These alignments pair the same factors in different orders.
        self.reorderings: list[Alignment] = []
        named: dict[str, AxisFactor] = {}
        for factor in (axis[0] for value in graph.arguments for axis in value.axes):
            if factor.name and factor.size != 1:
                self._unite(named.setdefault(factor.name, factor), factor)
        for node in graph.forward:
            if node.name in CONTRACTIONS:
                self._learn_from(node)
        self._direct_roles = dict(self._roles)
        for _, group in groupby(sorted(alignments, key=_risk_of_mistake), _operand):
            # Judge all axes of an operand before uniting any, or the first union would hide a swap.
            verdicts = [self._judge(alignment) for alignment in group]
            for first, second in chain(*verdicts):
                self._unite(first, second)

    def root(self, factor: AxisFactor) -> AxisFactor:
        factor = first = factor.prototype
        while factor in self._parents:
            factor = self._parents[factor]
        if first is not factor:
            self._parents[first] = factor
        return factor

    def same(self, first: Axis, second: Axis) -> bool:
        return [*map(self.root, first)] == [*map(self.root, second)]

    def reason(self, first: Axis, second: Axis) -> Node | None:
        """A node that shows that the two axes differ, or None."""
        if len(first) != 1 or len(second) != 1:
            return None
        return self._different[self.root(first[0])].get(self.root(second[0]))

    def role(self, factor: AxisFactor) -> Role:
        """How the layers use the factor's class. A part with no role has that of its parent."""
        role = self._roles.get(self.root(factor), Role.NONE)
        return role or (self.role(factor.split_from) if factor.split_from else role)

    def direct_role(self, factor: AxisFactor) -> Role:
        """How the layers use this very factor, leaving aside the axes that it has met."""
        return self._direct_roles.get(factor.prototype, Role.NONE)

    def _learn_from(self, node: Node) -> None:
        (left, right), result = node.inputs, node.output
        if node.name == "conv_general_dilated":
            image, _, output = node.params["dimension_numbers"]
            items = [result.axes[axis] for axis in (output[0], *output[2:])]
            self._layer(node, items, [left.axes[image[1]], result.axes[output[1]]])
            return
        (summed, _), (batch, _) = node.params["dimension_numbers"]
        end_of_left = len(left.shape) - len(summed)
        free = result.axes[len(batch) : end_of_left], result.axes[end_of_left:]
        if (weights := weight_operand(node)) is not None:
            data = node.inputs[1 - weights]
            inputs = [data.axes[axis] for axis in summed_axes(node, 1 - weights)]
            # A square matrix that no layer made may be an adjacency matrix, with nodes on both
            # axes.
            is_square = len(data.shape) > 1 and data.shape[-1] == data.shape[-2]
            if is_square and not any(self.role(axis[-1]) for axis in inputs):
                inputs = []
            self._layer(node, free[1 - weights], [*free[weights], *inputs])
        elif not (left.is_constant or right.is_constant):
            others = *free[0], *free[1], *(left.axes[axis] for axis in summed)
            for shared, other in product(result.axes[: len(batch)], others):
                self._separate(shared, other, node)

    def _layer(self, node: Node, items: Sequence[Axis], features: list[Axis]) -> None:
        for role, axes in ((Role.ITEM, items), (Role.FEATURE, features)):
            for root in (self.root(factor) for axis in axes for factor in axis):
                self._roles[root] = self._roles.get(root, Role.NONE) | role
        for item, feature in product(items, features):
            self._separate(item, feature, node)
        # The first item axis is the batch. The others may equal each other, as rows and columns
        # may.
        factors = [factor for item in items for factor in item]
        self._separate(tuple(factors[:1]), tuple(factors[1:]), node)

    def _separate(self, first: Axis, second: Axis, node: Node) -> None:
        for a, b in product(map(self.root, first), map(self.root, second)):
            if a is not b and a.size != 1 and b.size != 1:
                self._different[a].setdefault(b, node)
                self._different[b].setdefault(a, node)

    def _judge(self, alignment: Alignment) -> list[tuple[AxisFactor, AxisFactor]]:
        """Record a contradiction, or return the pairs of factors that the alignment equates."""
        first, second = alignment.first.factors, alignment.second.factors
        if self.is_reordered(first, second):
            self.reorderings.append(alignment)
            return []
        if alignment.first.value.is_constant or alignment.second.value.is_constant:
            return []  # The same `arange` may index several different axes.
        pairs = [
            (a, b)
            for (a, place), (b, other_place) in product(_with_strides(first), _with_strides(second))
            if place == other_place and not (a.is_copy or b.is_copy)
        ]
        reason = next(filter(None, (self.reason((a,), (b,)) for a, b in pairs)), None)
        proper_position = self._proper_position(alignment)
        small = alignment.second.value
        is_stretched = proper_position is not None and is_uniform(small.axes[proper_position])
        # The axes were the same after all.
        if reason and not is_stretched and self._is_square(alignment):
            for a, b in pairs:
                self._different[self.root(a)].pop(self.root(b), None)
                self._different[self.root(b)].pop(self.root(a), None)
        elif reason or proper_position is not None:
            self.collisions.append(Collision(alignment, reason, proper_position))
            return []
        return pairs

    def _is_square(self, alignment: Alignment) -> bool:
        """Whether one operand has the same axis twice, and the other varies along both of them."""
        first, second = alignment.first.value, alignment.second.value
        if len(first.shape) != len(second.shape):
            return False
        met = alignment.first.position
        return any(
            self.same(axis, pairs.axes[met]) and not is_uniform(other.axes[position])
            for pairs, other in ((first, second), (second, first))
            for position, axis in enumerate(pairs.axes)
            if position != met
        )

    def _proper_position(self, alignment: Alignment) -> int | None:
        """Where the larger operand has the axis that the smaller one broadcasts somewhere else."""
        large, small = alignment.first.value, alignment.second.value
        if alignment.node.name not in ELEMENTWISE:
            return None
        axis = alignment.second.factors
        is_in_place = self.same(axis, alignment.first.factors)
        for position, other in enumerate(large.axes):
            if position == alignment.first.position or sizes_of(other) != sizes_of(axis):
                continue
            is_there = other == axis or (not is_in_place and self.same(other, axis))
            if is_there and not self.same(small.axes[position], axis):
                return position
        return None

    def is_reordered(self, first: Axis, second: Axis) -> bool:
        """Whether two merged axes have the same factors in different orders."""
        first, second = _split_like(first, second), _split_like(second, first)
        if len(first) == 1 or len(second) == 1:
            return False
        sizes = sizes_of(first), sizes_of(second)
        if sizes[0] != sizes[1] and sorted(sizes[0], key=str) == sorted(sizes[1], key=str):
            return True
        if all(a.is_copy != b.is_copy for a, b in zip(first, second, strict=False)):
            return False  # A repeat meets a tile, which is a way to list all pairs.
        a, b = (
            {(self.root(x), x.size, place) for x, place in _with_strides(axis) if not x.is_copy}
            for axis in (first, second)
        )
        return bool({entry[:2] for entry in a - b} & {entry[:2] for entry in b - a})

    def _unite(self, first: AxisFactor, second: AxisFactor) -> None:
        kept, merged = self.root(first), self.root(second)
        if kept is merged or merged in self._different[kept]:
            return
        if len(self._different[kept]) < len(self._different[merged]):
            kept, merged = merged, kept
        self._parents[merged] = kept
        self._roles[kept] = self._roles.get(kept, Role.NONE) | self._roles.get(merged, Role.NONE)
        for other, reason in self._different.pop(merged).items():
            del self._different[other][merged]
            self._different[other].setdefault(kept, reason)
            self._different[kept].setdefault(other, reason)


def _split_like(axis: Axis, copied: Axis) -> Axis:
    """`axis` as two factors, if it is split elsewhere into the sizes that `copied` has."""
    if len(axis) > 1 or len(copied) != 2 or not any(factor.is_copy for factor in copied):
        return axis
    splits = axis[0].parts
    return splits.get(copied[0].size) or splits.get(copied[1].size) or axis


def _with_strides(axis: Axis) -> Iterator[tuple[AxisFactor, tuple[int, int]]]:
    """Each factor, with its size and its stride."""
    for i, factor in enumerate(axis):
        yield factor, (factor.size, prod(sizes_of(axis[i + 1 :])))


def _risk_of_mistake(alignment: Alignment) -> tuple[int, int]:
    """A sort key that puts the most reliable alignments first.

    Arrays of one shape are seldom lined up wrongly. Implicit broadcasts are the most often wrong,
    and the more so the more axes they have.
    """
    node, small = alignment.node, alignment.second.value
    if node.name not in ELEMENTWISE or varying_rank(small) == varying_rank(node.output):
        return 0, 0
    return 1 + is_promoted(small, node), len(small.shape)


def _operand(alignment: Alignment) -> tuple[Node, Value]:
    return alignment.node, alignment.second.value
