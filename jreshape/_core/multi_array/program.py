"""The program of a multi-array verb: steps for each operand, one operation, and each result's."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeAlias

from ..arguments import Sizes
from ..descriptions import shape_text
from ..provenance import FactoredShape, Provenance
from ..steps import Regrouping, Steps, transposed


class Concatenation(NamedTuple):
    """Concatenates its operands along `axis`, where they have these `lengths`."""

    axis: int
    lengths: Sizes


class Split(NamedTuple):
    """Splits its operand along `axis` into these `lengths`: the transpose of a concatenation."""

    axis: int
    lengths: Sizes

    @property
    def spans(self) -> list[tuple[int, int]]:
        return list(pairwise(accumulate(self.lengths, initial=0)))


class Contraction(NamedTuple):
    """An einsum of arrays that have one axis for each factor. Equal labels are one factor."""

    operands: tuple[tuple[str, ...], ...]
    result: tuple[str, ...]
    precision: Any = None
    result_type: Any = None


MultiArrayOperation: TypeAlias = Concatenation | Split | Contraction


@dataclass(frozen=True, eq=False)
class MultiArrayProgram:
    verb: str
    operands: tuple[Steps, ...]
    operation: MultiArrayOperation
    results: tuple[Steps, ...]

    @cached_property
    def input_shapes(self) -> tuple[Sizes, ...]:
        return tuple(steps[0].input_shape for steps in self.operands)

    @cached_property
    def output_shapes(self) -> tuple[Sizes, ...]:
        return tuple(steps[-1].output_shape for steps in self.results)

    @property
    def input_factors(self) -> list[FactoredShape]:
        return [steps[0].input_factors for steps in self.operands]

    @property
    def output_factors(self) -> list[FactoredShape]:
        return [steps[-1].output_factors for steps in self.results]

    @property
    def description(self) -> str:
        return f"{self.verb} {_shapes_text(self.input_factors, self.output_factors)}"

    @cached_property
    def provenance(self) -> Provenance:
        """The whole verb as one step of the audit, from its first operand to its first result."""
        return Provenance(
            verb=self.verb,
            description=self.description,
            shapes=_shapes_text(self.input_factors, self.output_factors),
            input_shape=self.input_shapes[0],
            output_shape=self.output_shapes[0],
            input_factors=self.input_factors[0],
            output_factors=self.output_factors[0],
            moves_data=True,
            states_order=True,
        )

    def transposed(self) -> "MultiArrayProgram":
        """The program of the gradient, for a concatenation or a split."""
        assert not isinstance(self.operation, Contraction)
        operation = (Concatenation if isinstance(self.operation, Split) else Split)(*self.operation)
        operands, results = (tuple(map(transposed, x)) for x in (self.results, self.operands))
        return MultiArrayProgram(f"the gradient of {self.verb}", operands, operation, results)


def as_step_sequences(steps: Sequence[Regrouping]) -> tuple[Steps, ...]:
    return tuple((step,) for step in steps)


def _shapes_text(*sides: list[FactoredShape]) -> str:
    return " -> ".join(", ".join(map(shape_text, side)) for side in sides)
