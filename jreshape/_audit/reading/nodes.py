"""The values and nodes that make up a `Graph`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from ..._core.arguments import Sizes
from ..._core.provenance import Provenance
from .signatures import Signature
from .sources import Scope, Site

PATTERN_AUTHORS = ("einops", "einx")


class Input(NamedTuple):
    """An array that the function is given, or closes over.

    Attributes:
        names: The name of each axis, or nothing.
        is_parameter: Whether it is an `nnx.Param`, or under a key "params" as in Linen.
    """

    names: tuple[str, ...] = ()
    is_parameter: bool = False


@dataclass(eq=False, slots=True)
class Value:
    """An array of the program. The axis tracker fills in the last three attributes.

    Attributes:
        producer: The node that computes it, or None for an input or a constant.
        known: Its elements, if it is a literal or a concrete array that is closed over.
        users: The nodes of the forward pass that read it.
        axes: The factors of each axis.
        leaf: The one input that it is a view or an elementwise function of, if any.
        is_constant: Whether it is made of scalars and iotas alone.
    """

    shape: Sizes
    dtype: Any
    producer: "Node | None" = None
    known: Any = None
    users: "list[Node]" = field(default_factory=list)
    axes: tuple[Any, ...] = ()
    leaf: Input | None = None
    is_constant: bool = False

    @property
    def kind(self) -> str:
        """NumPy's letter for the kind of dtype. Keys and tokens have none."""
        return getattr(self.dtype, "kind", "")

    @property
    def is_concrete(self) -> bool:
        """Whether `known` holds elements, and not a tracer or a mutable reference."""
        return not isinstance(self.known, jax.core.Tracer | jax.Ref | None)

    @property
    def is_readable(self) -> bool:
        """Whether `known` holds numbers that this process can bring into NumPy."""
        if not self.is_concrete or not self.kind:
            return False
        return getattr(self.known, "is_fully_addressable", True)  # A tracer would raise here.


@dataclass(eq=False, slots=True)
class PlanCall:
    """One call of a jreshape plan, with the nodes of its forward pass."""

    provenance: Provenance
    nodes: "list[Node]" = field(default_factory=list)

    @property
    def operand(self) -> Value | None:
        """The array that the plan was called on."""
        arrays = (x for node in self.nodes for x in node.inputs if x.shape or x.known is None)
        outside = (x for x in arrays if x.producer is None or x.producer.plan_call is not self)
        rank = len(self.provenance.input_shape)
        return next((x for x in outside if len(x.shape) >= rank), None)

    @property
    def result(self) -> Value:
        """The array that the plan returned. Under `grad`, later nodes compute only residuals."""
        made = [x for node in self.nodes for x in node.outputs]
        mapped = len(self.operand.shape) - len(self.provenance.input_shape) if self.operand else 0
        shape = self.provenance.output_shape
        alike = [x for x in made if x.shape[mapped:] == shape] or made
        used = [x for x in alike if any(user.plan_call is not self for user in x.users)]
        return (used or alike)[-1]


@dataclass(eq=False, slots=True)
class Node:
    """One primitive. Its `signature` is None if no rule says how its axes line up."""

    name: str
    params: Any
    inputs: Sequence[Value]
    outputs: list[Value]
    site: Site
    scope: Scope
    plan_call: PlanCall | None
    index: int
    equation: Any = None
    signature: Signature | None = None

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def states_order(self) -> bool:
        """Whether the call says where each axis goes, as a pattern does but sizes do not."""
        if self.plan_call:
            return self.plan_call.provenance.states_order
        has_order = self.name == "reshape" and bool(self.params["dimensions"])
        return has_order or self.site.author in PATTERN_AUTHORS


@dataclass(slots=True)
class Loop:
    """What the nodes of one loop share.

    Attributes:
        length: The number of iterations, or None for a while loop.
        scanned: The arrays that it scans over, along their first axes.
        stop: The index of the first node after the loop.
        feedback: Each carry, with its value for the next iteration.
        axis: The axis that it scans over, which the axis tracker fills in.
    """

    length: int | None
    is_reversed: bool = False
    scanned: Sequence[Value] = ()
    stop: int = 0
    feedback: Sequence[tuple[Value, Value]] = ()
    axis: Any = None
