"""Running a multi-array program: in NumPy, in a JAX trace, or as a cached executable."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, assert_never

import jax
import numpy as np

from ..._core.multi_array.program import Concatenation, Contraction, MultiArrayProgram, Split
from ..._core.provenance import listeners
from ..._core.symbolic import is_symbolic
from ..arrays import Array, is_eager, namespace, to_jax
from ..executables import Executable
from ..placement import OutSharding, onto_mesh
from .contraction import contract_jax, numpy_contraction
from .parts import concatenate_jax, numpy_concatenation, numpy_split, split_jax
from .steps import StepsRunner, state_names_of


class MultiArrayRunner:
    """Call it with arrays of the program's input shapes. It returns a list of results."""

    def __init__(
        self,
        program: MultiArrayProgram,
        shardings: Sequence[OutSharding] = (),
        places_operand: bool = False,
    ) -> None:
        """`shardings` has one for each result, or if `places_operand` one for the input."""
        self.program = program
        self._before = [StepsRunner(program.verb, steps) for steps in program.operands]
        self._after = [StepsRunner(program.verb, steps) for steps in program.results]
        self._sharding = next((x for x in shardings if x is not None), None)
        is_static = not any(is_symbolic(n) for shape in program.output_shapes for n in shape)
        self._allows_numpy = self._sharding is None and is_static
        arguments = program, self._before, self._after
        self._in_jax: Callable[[list[Any]], list[Any]]
        match program.operation:
            case Concatenation():
                self._in_jax = partial(concatenate_jax, *arguments, self._sharding)
                self._numpy_operation = numpy_concatenation(program.operation)
            case Split():
                self._in_jax = partial(split_jax, *arguments, shardings, places_operand)
                self._numpy_operation = numpy_split(program.operation)
            case Contraction():
                self._in_jax = partial(contract_jax, *arguments, self._sharding)
                self._numpy_operation = numpy_contraction(program.operation)
            case _:
                assert_never(program.operation)

    def __call__(self, operands: Sequence[Array]) -> list[Any]:
        if self._allows_numpy and namespace(*operands) is np:
            joined = self._numpy_operation(list(map(StepsRunner.__call__, self._before, operands)))
            return list(map(StepsRunner.__call__, self._after, joined))
        arrays = list(map(to_jax, operands))
        if self._sharding is not None:
            arrays = [onto_mesh(x, self._sharding) for x in arrays]
        results = self._compiled(arrays) if is_eager(arrays) else self._in_jax(arrays)
        if listeners:
            state_names_of(self._before, operands, self._after, results)
        return results

    @cached_property
    def _compiled(self) -> Callable[[list[jax.Array]], list[jax.Array]]:
        return Executable(self._in_jax)
