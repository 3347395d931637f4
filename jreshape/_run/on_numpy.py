"""A program as NumPy calls."""

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import TypeAlias, assert_never, cast

import numpy as np

from .._core import operations as ops
from .._core.arguments import Sizes
from .._core.errors import ShapeError
from .._core.program import Program
from .._core.steps import Cropping, Operation, Overlapping, Padding, Placement, Pooling, Windows
from . import padding, reductions, windows
from .arrays import NumPyArray, is_masked, with_moved_mask
from .pooling import Pool

NumPyFunction: TypeAlias = Callable[[NumPyArray], NumPyArray]
# Given a pooling and its plain function, it returns the function to use.
SpeedUp: TypeAlias = Callable[[Pool, NumPyFunction], NumPyFunction]


def numpy_function(program: Program, speed_up: SpeedUp) -> NumPyFunction:
    input_shapes = [program.input_shape, *(operation.shape for operation in program.operations)]
    functions = list(map(partial(_function, speed_up), input_shapes, program.operations))
    returns_copy = program.returns_copy
    match program.operations:
        case (*earlier, ops.Broadcast(shape)) | (*earlier, ops.Broadcast(shape), ops.Reshape()):
            if returns_copy and 0 not in shape:
                functions[len(earlier)] = _keeping_any_mask(partial(_stored_broadcast, shape))

    def run(x: NumPyArray) -> NumPyArray:
        try:
            y = _one_after_another(functions, x)
        except ValueError as error:
            if program.runs_users_code or isinstance(error, ShapeError):
                raise
            raise ShapeError(f"cannot {program.provenance.description} in NumPy: {error}") from None
        if returns_copy and (not y.flags.writeable or np.may_share_memory(x, y)):
            return y.copy()
        return y

    return run


def _function(speed_up: SpeedUp, input_shape: Sizes, operation: Operation) -> NumPyFunction:
    match operation:
        case ops.Reshape():
            return methodcaller("reshape", operation.shape)
        case ops.Transpose():
            return methodcaller("transpose", operation.axes)
        case ops.Reduce():
            return speed_up(
                Pool(input_shape, operation), partial(reductions.reduce_numpy, operation)
            )
        case ops.Broadcast():
            return _keeping_any_mask(partial(np.broadcast_to, shape=operation.shape))
        case Windows():
            return _keeping_any_mask(partial(windows.slide_numpy, operation))
        case Padding():
            return partial(padding.pad_numpy, operation)
        case Cropping():
            return partial(padding.crop_numpy, operation)
        case Overlapping():
            return partial(windows.overlap_numpy, operation)
        case Pooling():
            parts = [cast(Operation, part) for part in operation.unfused()]
            shapes = [input_shape, *(part.shape for part in parts)]
            functions = list(map(partial(_function, speed_up), shapes, parts))
            return speed_up(Pool(input_shape, operation), partial(_one_after_another, functions))
        case Placement():
            raise AssertionError("a program with an out_sharding runs in JAX")
        case _:
            assert_never(operation)


def _stored_broadcast(shape: Sizes, x: NumPyArray) -> NumPyArray:
    """A copy of a broadcast view pays for each short chunk, and is up to ten times slower."""
    np.broadcast_to(x, shape)  # this refuses a shape that is too large, before anything is stored
    y = np.array(x, ndmin=len(shape), copy=None)
    for axis in reversed(range(y.ndim)):  # outer axes then repeat longer chunks
        if y.shape[axis] != shape[axis]:
            y = y.repeat(shape[axis], axis)
    return y


def _one_after_another(functions: list[NumPyFunction], x: NumPyArray) -> NumPyArray:
    for function in functions:
        x = function(x)
    return x


def _keeping_any_mask(function: NumPyFunction) -> NumPyFunction:
    """NumPy's stride tricks would drop the mask of a masked array."""

    def run(x: NumPyArray) -> NumPyArray:
        return with_moved_mask(x, function, function) if is_masked(x) else function(x)

    return run
