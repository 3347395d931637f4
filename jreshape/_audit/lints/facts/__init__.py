"""What the audit infers about a program without names. Only the lints read it."""

from collections.abc import Sequence
from functools import cached_property

from ...axes.factors import Axis, AxisFactor
from ...axes.inference import Alignment
from ...checker.statements import Kind, NameStatement
from ...reading.graph import Graph, Node
from ...reading.signatures import CUMULATIVE
from .classes import AxisClasses
from .misplacements import misplacements
from .orders import reordered_pairs, reordered_splits
from .softmaxes import softmaxes_in
from .weights import weight_operand


class Facts:
    """The facts that several lints share, for a graph whose axes have been inferred."""

    def __init__(
        self, graph: Graph, alignments: list[Alignment], statements: Sequence[NameStatement]
    ) -> None:
        self.graph, self.alignments, self._statements = graph, alignments, statements
        self._nodes: dict[str, list[Node]] = {}
        for node in graph.forward:
            if node.plan_call is None:
                self._nodes.setdefault(node.name, []).append(node)
        self.classes = AxisClasses(graph, self.alignments)
        self.softmaxes = softmaxes_in(graph)
        self.misplacements = [*misplacements(self.classes)]
        self.reordered_splits = [*reordered_splits(graph, self.classes)]
        self.reordered_pairs = [*reordered_pairs(graph, self.classes)]

    def nodes(self, *names: str) -> list[Node]:
        """The forward nodes of these primitives, except those inside a jreshape plan."""
        return [node for name in names for node in self._nodes.get(name, ())]

    @cached_property
    def batches(self) -> set[Axis]:
        """The likely batch axes: the first axis of each argument with several, except weights."""
        kernels = (node.inputs[1] for node in self.nodes("conv_general_dilated"))
        products = ((node, weight_operand(node)) for node in self.nodes("dot_general"))
        weights = [
            *kernels,
            *(node.inputs[operand] for node, operand in products if operand is not None),
        ]
        weights += [node.inputs[0] for node in self.nodes("gather") if node.inputs[0].kind == "f"]
        used = {id(x.leaf) for x in weights}
        data = (x for x in self.graph.arguments if len(x.shape) > 1 and id(x.leaf) not in used)
        return {x.axes[0] for x in data if x.leaf and not x.leaf.is_parameter}

    @cached_property
    def sequences(self) -> set[AxisFactor]:
        """The likely sequence axes, by class: those of attention, a scan or a running total."""
        axes = [x.axis for x in self.softmaxes if x.is_attention]
        axes += [node.params.axis or () for node in self.nodes("loop")]
        axes += [node.output.axes[node.params["axis"]] for node in self.nodes(*CUMULATIVE)]
        return {self.classes.root(factor) for axis in axes for factor in axis}

    def are_named_apart(self, first: AxisFactor, second: AxisFactor) -> bool:
        """Whether one declaration gives the two factors different names."""
        if first.name and second.name:
            return first.name != second.name
        for statement in self._statements:
            names: dict[AxisFactor, set[str]] = {first: set(), second: set()}
            for term in statement.operands if statement.kind is not Kind.PATTERN else ():
                value = term.value_in(self.graph)
                for position, axis in zip(term.positions, term.factors, strict=True):
                    if value and len(axis) == 1 and axis[0].name:
                        names.get(value.axes[position][0], set()).add(axis[0].name)
            if names[first] and names[second] and names[first].isdisjoint(names[second]):
                return True
        return False
