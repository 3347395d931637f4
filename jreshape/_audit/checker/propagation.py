"""Propagate the labels of one call from the arrays that were named to the other arrays.

Labels flow forwards through every operation. They flow backwards only to the last place where two
axes met. Otherwise a position table that is added to two differently named arrays would get both
names.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, takewhile
from math import prod
from typing import NamedTuple

from ..axes.inference import ArrayAxis
from ..reading.graph import Node, Value
from ..reading.reshapes import matching_groups
from ..reading.signatures import ELEMENTWISE, WRITES, Indexing
from .labels import Change, Label
from .statements import Cuts

# These change the length of an axis, and leave it in its place.
_RESIZING = frozenset(
    ["slice", "dynamic_slice", "split", "pad", "concatenate", "tile", "top_k", "fft", "boundary"]
    + [f"reduce_window{kind}" for kind in ("", "_sum", "_max", "_min")]
)
_MOST_STEPS_BACK = 64  # This keeps the time linear in the depth of a model.
_NONE: frozenset[Label] = frozenset()


class Uncertainty(NamedTuple):
    """The axes that an operation left unchanged only by chance, so that JAX traced no equation.

    Attributes:
        cuts: The axes that a slice or a pad left whole, as `x[:8]` does at length 8.
        grouped_with_ones: The axes that a pattern merged with, or split from, an axis of size 1.
    """

    cuts: Cuts
    grouped_with_ones: Collection[ArrayAxis]

    def change_at(self, array_axis: ArrayAxis) -> Change | None:
        if array_axis.position in self.cuts.get(array_axis.value.shape, ()):
            return Change.RESIZED
        return Change.POSSIBLE if array_axis in self.grouped_with_ones else None


class Labelling:
    """The labels on each axis of each array.

    `renamed` holds the axes of the patterns' results. A pattern gives its result new names, so the
    only earlier labels that reach these axes are those of declarations. `declarations` holds the
    numbers of those statements.
    """

    def __init__(
        self,
        uncertainty: Uncertainty,
        renamed: Collection[ArrayAxis],
        declarations: Collection[int],
    ) -> None:
        self._uncertainty, self._renamed, self._declarations = uncertainty, renamed, declarations
        self._labels: dict[Value, list[frozenset[Label]]] = {}
        self._earlier: set[Node] = set()  # The nodes that labels went back through.

    def on(self, array_axis: ArrayAxis) -> frozenset[Label]:
        axes = self._labels.get(array_axis.value)
        return axes[array_axis.position] if axes else _NONE

    def put(self, axes: Sequence[tuple[ArrayAxis, Iterable[Label]]]) -> None:
        """Label the axes of one array, and the same axes in the arrays that it came from."""
        paths = [[*self._path_back(array_axis)] for array_axis, _ in axes]
        counts = Counter(chain(*paths))
        for path, (_, labels) in zip(paths, axes, strict=True):
            # The rows and the columns of `x @ x.T` come from one axis, and keep their own names.
            own = [*takewhile(lambda array_axis: counts[array_axis] == 1, path)]
            for array_axis in own:
                self._add(array_axis, frozenset(labels))
            self._earlier.update(
                array_axis.value.producer for array_axis in own[:-1] if array_axis.value.producer
            )

    def _path_back(self, array_axis: ArrayAxis) -> Iterator[ArrayAxis]:
        """An axis, and then the same axis in earlier arrays, back to where it met another axis."""
        for _ in range(_MOST_STEPS_BACK):
            yield array_axis
            if (node := array_axis.value.producer) is None or array_axis in self._renamed:
                return
            sources = _same_axes(node, array_axis)
            if len(sources) != 1 or _change_in(node, array_axis, sources[0]):
                return
            array_axis = sources[0]

    def flow_through(self, nodes: Iterable[Node]) -> None:
        for node in sorted(self._earlier.union(nodes), key=lambda node: node.index):
            if node.name != "loop_stack" and self._labels.keys().isdisjoint(node.inputs):
                continue
            for result in node.outputs:
                for position in range(len(result.shape)):
                    array_axis = ArrayAxis(result, position)
                    labels = self._inherited(node, array_axis)
                    if array_axis in self._renamed:
                        labels = frozenset(x for x in labels if x.order in self._declarations)
                    self._add(array_axis, labels)

    def _add(self, array_axis: ArrayAxis, labels: frozenset[Label]) -> None:
        if not labels:
            return
        value, position = array_axis
        if change := self._uncertainty.change_at(array_axis):
            labels = frozenset(x.after(change) for x in labels)
        axes = self._labels.setdefault(value, [_NONE] * len(value.shape))
        axes[position] = axes[position] | labels if axes[position] else labels

    def _inherited(self, node: Node, array_axis: ArrayAxis) -> frozenset[Label]:
        if sources := _same_axes(node, array_axis):
            labels = _NONE.union(*map(self.on, sources))
            change = _change_in(node, array_axis, sources[0])
            return frozenset(x.after(change) for x in labels) if change else labels
        if node.name == "reshape":
            return frozenset(self._regrouped(node, array_axis))
        return frozenset(
            label.after(Change.RESIZED)._replace(size=array_axis.size)
            for source in _resized_axes(node, array_axis.position)
            for label in self.on(source)
            if label.size == source.size
        )

    def _regrouped(self, node: Node, array_axis: ArrayAxis) -> Iterator[Label]:
        """The labels that lie wholly within one axis of a merge or a split."""
        operand, shape = node.inputs[0], array_axis.value.shape
        order = node.params["dimensions"] or range(len(operand.shape))
        source = tuple(operand.shape[i] for i in order)
        for before, after in matching_groups(source, shape) if 0 not in shape else ():
            new_stride = prod(shape[i] for i in after if i > array_axis.position)
            for axis in before if array_axis.position in after else ():
                old_stride = prod(source[i] for i in before if i > axis)
                for label in self.on(ArrayAxis(operand, order[axis])):
                    stride, rest = divmod(old_stride * label.stride, new_stride)
                    if (
                        rest == 0
                        and label.size != 1
                        and array_axis.size % (stride * label.size) == 0
                    ):
                        yield label._replace(stride=stride)


def _same_axes(node: Node, array_axis: ArrayAxis) -> list[ArrayAxis]:
    """The axes of the operands whose indices correspond to those of this axis of a result."""
    if node.name in ELEMENTWISE:  # This is by far the commonest case.
        array_axes = [
            ArrayAxis(x, array_axis.position)
            for x in node.inputs
            if len(x.shape) > array_axis.position
        ]
    elif node.name == "loop_stack" and array_axis.position == 0:
        array_axes = [ArrayAxis(x, 0) for x in node.params.scanned]
    elif node.signature:
        label = node.signature.outputs[node.outputs.index(array_axis.value)][array_axis.position]
        operands = zip(node.inputs, node.signature.inputs, strict=False)
        array_axes = [
            ArrayAxis(x, labels.index(label)) for x, labels in operands if label in labels
        ]
    elif node.name == "boundary" and len(node.inputs[0].shape) == len(array_axis.value.shape):
        array_axes = [ArrayAxis(node.inputs[0], array_axis.position)]
    else:
        return []
    # An update may span a whole axis by chance, so a write keeps only the target's names.
    array_axes = array_axes[:1] if node.name in WRITES else array_axes
    return [x for x in dict.fromkeys(array_axes) if x.size == array_axis.size]


def _change_in(node: Node, result: ArrayAxis, source: ArrayAxis) -> Change | None:
    """Whether `node` might change the axis at other sizes: a pad, or a reshape next to a 1."""
    if node.name != "reshape":
        return Change.POSSIBLE if node.name == "pad" else None
    before, after = source.value.shape, result.value.shape
    # A merge with a batch of 1 looks like a squeeze, and a split into one head like a new axis.
    may_merge = len(after) < len(before) and _is_beside_a_one(source)
    may_split = len(after) == len(before) + 1 and _is_beside_a_one(result)
    return Change.POSSIBLE if may_merge or may_split else None


def _is_beside_a_one(array_axis: ArrayAxis) -> bool:
    return 1 in array_axis.value.shape[max(array_axis.position - 1, 0) : array_axis.position + 2]


def _resized_axes(node: Node, position: int) -> list[ArrayAxis]:
    """The operands' axes that this axis of the result is a slice, a padding or a window of."""
    if node.name == "conv_general_dilated":
        image, _, result = node.params["dimension_numbers"]
        is_spatial = position in result[2:]
        return [ArrayAxis(node.inputs[0], image[result.index(position)])] if is_spatial else []
    if node.name == "gather":
        indexing = Indexing.of(node.params, node.inputs[0].shape, node.output.shape)
        return [
            ArrayAxis(node.inputs[0], x) for x, kept in indexing.windows.items() if kept == position
        ]
    arrays = (x for x in node.inputs if len(x.shape) == len(node.output.shape))
    return [ArrayAxis(x, position) for x in arrays] if node.name in _RESIZING else []
