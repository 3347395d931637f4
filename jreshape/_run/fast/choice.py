"""Which operations of a program take a fast path, on each platform."""

from collections.abc import Callable
from functools import cache, cached_property, partial
from math import prod

import jax
import numpy as np

from ..._core import operations as ops
from ..._core.arguments import Sizes
from ..._core.program import Program
from ..._core.provenance import auditing
from ..._core.steps import Cropping, Operation, Overlapping, Padding, Placement, Pooling, Windows
from ..._core.symbolic import is_symbolic
from ..dtypes import DType
from ..on_jax import FastPath, run_operations
from ..placement import mesh_of
from ..plain import is_plain
from ..platforms import Function, cannot_be_sharded_on_cpu
from ..pooling import Pool
from .pooling import pooling_for_cpu, pooling_for_gpu, suits_reduce_window
from .transposes import Transposition, transpose_for_cpu
from .uncropped import UncroppedPooling, without_cropping
from .windows import FastWindows

LEAST_ELEMENTS = 2**14  # a smaller array takes microseconds, and is not worth a longer compilation


class FastPaths:
    """The versions of one program that use fast paths.

    Each is made only once, because JAX reuses its trace of a function that it has seen.
    """

    def __init__(self, program: Program) -> None:
        self._program = program

    @cached_property
    def is_large_enough(self) -> bool:
        shapes = _shapes(self._program)
        if any(is_symbolic(size) or size == 0 for shape in shapes for size in shape):
            return False
        return max(map(prod, shapes)) >= LEAST_ELEMENTS

    def by_platform(self, x: jax.Array, is_standalone: bool) -> dict[str, Function]:
        """The program as a function, for each platform on which it has a fast path for `x`.

        A standalone program is compiled by itself, as in an eager call. It has nothing to fuse
        with, and the type of `x` tells whether it is sharded.
        """
        if not self.is_large_enough or is_plain() or auditing.get() or not _suits(x.dtype):
            return {}
        is_unsharded = mesh_of(x).empty if is_standalone else cannot_be_sharded_on_cpu(x)
        cpu = self._on_cpu(is_standalone, x.dtype.itemsize) if is_unsharded else None
        return {name: run for name, run in {"cpu": cpu, "cuda": self._on_gpu}.items() if run}

    @cached_property
    def _on_cpu(self) -> Callable[[bool, int], Function | None]:
        if any(isinstance(operation, Placement) for operation in self._program.operations):
            return lambda *_: None  # the CPU's fast paths do not handle shardings
        return cache(lambda *options: self._as_function(for_cpu(self._program, *options)))

    @cached_property
    def _on_gpu(self) -> Function | None:
        return self._as_function(for_gpu(self._program))

    def _as_function(self, operations: tuple[Operation | FastPath, ...]) -> Function | None:
        if operations == self._program.operations:
            return None
        return partial(run_operations, operations, self._program.provenance.description)


def for_cpu(
    program: Program, is_standalone: bool = False, itemsize: int = 4
) -> tuple[Operation | FastPath, ...]:
    """The program's operations, with some replaced by the CPU's fast paths."""
    chosen: list[Operation | FastPath] = []
    input_shape, rest = program.input_shape, program.operations
    while rest:
        transposition, count = _leading_transposition(input_shape, rest)
        fast: FastPath | None = None
        if transposition:
            fast = transpose_for_cpu(transposition, is_standalone, itemsize)
        elif isinstance(first := rest[0], ops.Reduce | Pooling):
            fast = pooling_for_cpu(Pool(input_shape, first), is_standalone)
        elif isinstance(first, Windows | Overlapping):
            is_dilated = any(window.dilation != 1 for window in first.windows)
            fast = None if is_dilated else FastWindows(first, "cpu")
        elif isinstance(first, Cropping):
            fast, count = _leading_dropped_pooling(rest, is_standalone)
        chosen += [fast] if fast else rest[:count]
        input_shape, rest = rest[count - 1].shape, rest[count:]
    return tuple(chosen)


def for_gpu(program: Program) -> tuple[Operation | FastPath, ...]:
    """The program's operations, with some replaced by the GPU's fast paths."""
    chosen: list[Operation | FastPath] = []
    shapes = _shapes(program)
    for i, operation in enumerate(program.operations):
        last = chosen[-1] if chosen else None
        # Padding that copies elements, as "reflect" does, can be fused into what follows it.
        padding = last if isinstance(last, Padding) and last.mode != "constant" else None
        if isinstance(operation, Windows) and padding and set(padding.axes) <= set(operation.axes):
            chosen[-1] = FastWindows(operation, "cuda", padding)
        elif isinstance(operation, Windows | Overlapping):
            chosen.append(FastWindows(operation, "cuda"))
        elif isinstance(operation, ops.Reduce | Pooling):
            pool, earlier_shape = Pool(shapes[i], operation), shapes[max(i - 1, 0)]
            chosen.append(pooling_for_gpu(pool, earlier_shape, padding is not None) or operation)
        else:
            chosen.append(operation)
    return tuple(chosen)


def _leading_transposition(
    input_shape: Sizes, operations: tuple[Operation, ...]
) -> tuple[Transposition | None, int]:
    """The transpose that comes first, with the reshapes around it, and how many operations that is.

    If something else comes first, that is one operation.
    """
    match operations:
        case ops.Reshape(split), ops.Transpose(_, axes), ops.Reshape(shape), *_:
            return Transposition(split, axes, shape), 3
        case ops.Reshape(split), ops.Transpose(shape, axes), *_:
            return Transposition(split, axes, shape), 2
        case ops.Transpose(_, axes), ops.Reshape(shape), *_:
            return Transposition(input_shape, axes, shape), 2
        case ops.Transpose(shape, axes), *_:
            return Transposition(input_shape, axes, shape), 1
        case _:
            return None, 1


def _leading_dropped_pooling(
    operations: tuple[Operation, ...], is_standalone: bool
) -> tuple[UncroppedPooling | None, int]:
    """A crop and the pooling after it as one fast path, and how many operations that replaces.

    If there is no such path, the crop is one operation.
    """
    earlier: tuple[Operation, ...]
    match operations:
        case Cropping() as cropping, Pooling() as last, *_:
            earlier, pool = (cropping,), Pool(cropping.shape, last)
        case Cropping() as cropping, ops.Reshape() as split, ops.Reduce() as reduction, *_:
            earlier, pool = (cropping, split), Pool(split.shape, reduction)
        case _:
            return None, 1
    sliced = pooling_for_cpu(pool, is_standalone)
    if sliced and not sliced.only_in_gradients:  # XLA fuses a crop into slices
        return None, 1
    if not (suits_reduce_window(pool) and (pooling := without_cropping(cropping, pool))):
        return None, 1
    cropped = (*earlier, sliced or pool.operation)
    return UncroppedPooling(pooling, cropped, pool.operation.shape), len(cropped)


def _shapes(program: Program) -> list[Sizes]:
    return [program.input_shape, *(operation.shape for operation in program.operations)]


def _suits(dtype: DType) -> bool:
    """False for random keys, and for dtypes that XLA packs or converts, such as int4 and float8."""
    return isinstance(dtype, np.dtype) and (dtype.kind in "biu" or dtype.itemsize > 1)
