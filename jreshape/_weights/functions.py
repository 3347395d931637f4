"""A rule's pair of functions, which stands in place of a pattern."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._core.arguments import Sizes
from .._core.binding import NamedSizes
from .._core.errors import PatternError, ShapeError, counted, error_context
from .._ops.inputs.host_arrays import to_host
from .._run.arrays import NumPyArray
from .patterns import Read, Shapes


@dataclass(frozen=True)
class Functions:
    """A pair of functions, for `tensors` keys of the checkpoint. They see one layer at a time."""

    there: Callable[..., Any]
    back: Callable[..., Any]
    depth: int  # how many fields are stacked
    tensors: int

    def fit(self, tensors: Shapes | None, leaves: Shapes, given: NamedSizes) -> "Applied":
        stacks = {shape[: self.depth] for shape in leaves}
        if len(stacks) > 1 or len(stack := stacks.pop()) < self.depth:
            raise PatternError(f"the model's arrays need {self.depth} leading axes for the stack.")
        return Applied(self, stack, leaves)


@dataclass(frozen=True)
class Applied:
    """A pair of functions for known leaves. Their results are checked once they have run."""

    functions: Functions
    stack: Sizes
    leaf_shapes: Shapes
    tensor_shapes = None

    def there(self, keys: Sequence[str], read: Read) -> Sequence[NumPyArray]:
        step, shapes = self.functions.tensors, [x[len(self.stack) :] for x in self.leaf_shapes]
        layers = []
        for start in range(0, len(keys), step):
            tensors = list(map(read, keys[start : start + step]))
            layers.append(_call(self.functions.there, tensors, shapes, keys[start]))
        return [
            np.stack(arrays).reshape(shape)
            for arrays, shape in zip(zip(*layers, strict=True), self.leaf_shapes, strict=True)
        ]

    def back(
        self, keys: Sequence[str], leaves: Sequence[NumPyArray], shapes: Sequence[Sizes | None]
    ) -> Iterator[NumPyArray]:
        """A tensor for each key, with its shape in `shapes` if that is known."""
        step = self.functions.tensors
        for start, place in zip(range(0, len(keys), step), np.ndindex(self.stack), strict=True):
            layer = [x[*place, ...].copy() for x in leaves]  # The function may work in place.
            yield from _call(self.functions.back, layer, shapes[start : start + step], keys[start])


def _call(
    function: Callable[..., Any], arrays: list[NumPyArray], shapes: Sequence[Sizes | None], key: str
) -> list[NumPyArray]:
    try:
        returned = function(*arrays)
    except Exception as error:
        error.add_note(f"This is in the rule for {key}. Its functions get NumPy arrays.")
        raise
    with error_context(f"the function in the rule for {key}"):
        results = list(map(to_host, returned if isinstance(returned, tuple | list) else [returned]))
        if len(results) != len(shapes):
            arrays_for_keys = f"{counted(len(results), 'array')} for {counted(len(shapes), 'key')}"
            raise ShapeError(f"it returned {arrays_for_keys}.")
        for result, shape in zip(results, shapes, strict=True):
            if shape not in (None, result.shape):
                raise ShapeError(f"it returned the shape {result.shape}, and not {shape}.")
    return results
