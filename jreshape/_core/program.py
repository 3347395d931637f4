"""A program: the few array operations that carry out a plan's steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from .arguments import Sizes
from .descriptions import provenance_of
from .operations import AnyOperation, Broadcast, Reduce, Reshape
from .provenance import Provenance
from .steps import Operation, Step

_NUMPY_RANK = 64


@dataclass(frozen=True)
class Program:
    """A plan lowered to array operations.

    If `returns_copy` is set, a NumPy result must be writable and share no memory with the input.
    """

    operations: tuple[Operation, ...]
    provenance: Provenance
    returns_copy: bool = False

    @property
    def input_shape(self) -> Sizes:
        return self.provenance.input_shape

    @property
    def output_shape(self) -> Sizes:
        return self.provenance.output_shape

    @property
    def only_reshapes_to(self) -> Sizes | None:
        """The output shape if one `numpy.reshape` can run the whole program, and else None."""
        shape = self.output_shape
        is_reshape = all(isinstance(operation, Reshape) for operation in self.operations)
        is_ordinary = len(shape) <= _NUMPY_RANK and all(type(n) is int and n for n in shape)
        return shape if is_reshape and is_ordinary and not self.returns_copy else None

    @property
    def runs_users_code(self) -> bool:
        return any(
            isinstance(operation, Reduce) and callable(operation.reducer)
            for operation in self.operations
        )


def lower(verbs: tuple[str, ...], steps: Sequence[Step]) -> Program:
    """Lower steps to operations. Consecutive reshapes are fused, and no-ops are dropped."""
    program: list[AnyOperation] = []
    shapes = [steps[0].input_shape]
    for step in steps:
        for operation in step.operations():
            follows_reshape = program and isinstance(program[-1], Reshape)
            if follows_reshape and _absorbs(operation, *shapes[-2:]):
                del program[-1], shapes[-1]
            if not isinstance(operation, Reshape) or operation.shape != shapes[-1]:
                program.append(operation)
                shapes.append(operation.shape)
    operations = cast(tuple[Operation, ...], tuple(program))
    # Code written for einops may modify the result of `repeat` in place.
    return Program(operations, provenance_of(verbs, steps), returns_copy="repeat" in verbs)


def _absorbs(operation: AnyOperation, before: Sizes, after: Sizes) -> bool:
    """Whether `operation` makes a preceding reshape, from `before` to `after`, redundant."""
    if isinstance(operation, Broadcast):
        return after == (1,) * (len(after) - len(before)) + before
    return isinstance(operation, Reshape)
