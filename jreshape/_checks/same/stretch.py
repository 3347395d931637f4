"""The stretch of each program between their last agreement and the difference."""

from functools import cached_property, partial
from itertools import takewhile

from .matching import Port, key_of
from .recording import WEIGHT, Entry, ancestors
from .tape import MOVES, Node, Value
from .verdict import Difference

PRODUCTS = ("dot_general", "conv_general_dilated")
_ENTRIES, _NODES = 12, 60  # How far each program is followed, after the last agreement.


def is_moved(node: Node) -> bool:
    return node.operation in MOVES or node.operation == "convert_element_type"


def source_of(node: Node) -> Node:
    """The array that this one is only a moved, cut or converted form of."""
    return source_of(node.inputs[0]) if is_moved(node) else node


def is_weight(node: Node) -> bool:
    """A weight is closed over, or is an argument with which the reference does not agree."""
    source = source_of(node)
    return not node.is_from_integers and not (node.is_data and (source.step or source.twin))


def has_weights(node: Node) -> bool:
    """Whether a layer with weights computed it."""
    is_product = node.operation in PRODUCTS
    return is_product and any(source_of(x).given or not x.is_data for x in node.inputs)


class Stretch:
    """What leads to a difference, and to no agreement before it.

    Many arrays have no match and are right, such as a product before its bias. An agreement
    further on vouches for those. The fault is among the rest, and most often at their start.
    """

    def __init__(self, port: Port, difference: Difference) -> None:
        self.port, self.difference = port, difference
        self._divide()
        port.recording.add_details(self.entries[:_ENTRIES], self.entries[: 16 * _ENTRIES])
        tried: set[Node] = set()
        # The steps inside those entries may show that more agrees, and then the start moves on.
        while any(entry.parts for entry in self.entries) and not tried.issuperset(self.start):
            port.values_of(self.start, partial(self._matched, tried))
            tried.update(self.start)
            self._divide()

    def _matched(self, tried: set[Node], node: Node, value: Value) -> Value:
        is_settled = node.twin or not node.step or node in tried
        return value if is_settled else self.port.matched(node, value)

    def _divide(self) -> None:
        end, entry = self.difference.node, self.difference.entry
        nodes = (x for step in self.port.steps[: end.number + 1] for x in step.results)
        agreeing = [x for x in nodes if x.twin and x is not end]
        # A sum or a maximum is the same for any order of its terms, so it does not vouch for them.
        sources = ancestors(agreeing, lambda x: x.operation.startswith("reduce_"))
        vouched = {*agreeing, *sources}
        self.nodes: list[Node] = ancestors([end], vouched.__contains__)
        entries = self.port.recording.entries[: entry.number + 1]
        reached = set(ancestors(x for x in entries if self.agrees(x)))
        self.entries: list[Entry] = ancestors([entry], reached.__contains__)
        self.entries = sorted(
            (x for x in self.entries if x.inputs), key=lambda x: not x.is_activation
        )
        self.__dict__.pop("start", None)

    def agrees(self, entry: Entry) -> bool:
        return key_of(entry) in self.port.agreed

    @cached_property
    def start(self) -> list[Node]:
        """The first activations that are lost, to a little past the first layer with weights."""
        nodes = [x for x in self.nodes if x.step and x.is_activation and not x.twin]
        nodes = [x for x in nodes if not is_weight(x)] or [x for x in self.nodes if x.step]
        return nodes[: min(len([*takewhile(lambda x: not has_weights(x), nodes)]) + 8, _NODES)]

    @cached_property
    def goals(self) -> list[Entry]:
        """The first arrays of the reference that the port lacks, with the steps inside them."""
        goals = []
        for entry in self.entries[:_ENTRIES]:
            # As in the port, an agreement vouches for the steps before it.
            parts = [*takewhile(lambda x: not self.agrees(x), reversed(entry.parts))]
            goals += [*reversed(parts), entry]
        return goals

    def has_agreeing_inputs(self, entry: Entry) -> bool:
        inputs = [x for x in entry.inputs if x.origin is not WEIGHT]
        return bool(inputs) and all(map(self.agrees, inputs))
