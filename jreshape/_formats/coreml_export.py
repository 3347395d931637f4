"""A plan, or a dynamic reshape, as a Core ML neural network."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, SupportsIndex, assert_never, cast

import numpy as np
from coremltools.models import datatypes
from coremltools.models.neural_network import NeuralNetworkBuilder
from coremltools.proto import Model_pb2

from .._core import operations as ops
from .._core.arguments import ShapeLike, Sizes, as_integer, as_shape
from .._core.errors import ShapeError, error_context
from .._core.shape import Shape
from .._core.steps import Cropping, Operation, Overlapping, Padding, Placement, Pooling, Windows
from .._core.symbolic import is_symbolic
from .._ops.bounded.dynamic import reshape_dynamic
from .._ops.layers import ReshapeDynamic
from .._ops.plans.plan import Plan
from .._run.padding import fill_value
from .coreml_import import REDUCTIONS
from .files import PathLike, check_names, write_whole

MAX_CORE_ML_RANK = 5
_MAX_INDEX = 2**24  # Constants are float32, which holds every whole number up to here.


def export(
    what: Plan | Callable[..., object],
    path: PathLike | None = None,
    *,
    input_shape: ShapeLike | None = None,
    rank: SupportsIndex | None = None,
    name: str = "reshape",
    input_name: str = "x",
    shape_name: str = "shape",
    output_name: str = "y",
) -> Model_pb2.Model:
    """A plan, or a dynamic reshape, as a `Model` message on float32 arrays.

    Args:
        what: A plan or a chain of them. Or `jrs.reshape_dynamic`, or a `ReshapeDynamic` layer
            with no bound.
        path: A file to write the model to. If writing fails, a file that was there is unchanged.
        input_shape: For a dynamic reshape, the shape of its input.
        rank: For a dynamic reshape, the rank of its output.
        name: The name of the last layer, and the prefix of the others.
        input_name: The name of the model's input.
        shape_name: For a dynamic reshape, the name of the input that holds the shape.
        output_name: The name of the model's output.

    Raises:
        ShapeError: An array is empty or has a symbolic size, the input or the output does not have
            1 to 5 axes, or Core ML lacks the reduction.
        OSError: The file cannot be written.
    """
    if isinstance(what, Plan):
        check_names(input_name, output_name)
        with error_context(f"cannot export {what} to Core ML"):
            if input_shape is not None or rank is not None:
                raise ShapeError("a plan has its own shapes: leave out input_shape and rank.")
            builder = _builder({input_name: what.input_shape}, output_name, what.output_shape)
            chain = _Chain(builder, name, input_name, output_name, what.input_shape)
            for operation in what._program.operations:
                chain.add(operation)
            chain.finish()
    elif what is reshape_dynamic or (isinstance(what, ReshapeDynamic) and what.bound is None):
        check_names(input_name, output_name, shape_name)
        with error_context("cannot export a dynamic reshape to Core ML"):
            if input_shape is None or rank is None:
                raise ShapeError("pass input_shape=... and rank=..., the length of the shape.")
            if (rank := as_integer(rank, "rank", 1)) > MAX_CORE_ML_RANK:
                raise ShapeError(f"rank is {rank}, and Core ML stops at {MAX_CORE_ML_RANK}.")
            inputs = {input_name: as_shape(input_shape, "input_shape"), shape_name: (rank,)}
            builder = _builder(inputs, output_name, None)
            builder.add_reshape_dynamic(name, list(inputs), output_name)
    else:
        raise ShapeError(
            "expected a plan of one input and one output, jrs.reshape_dynamic, or a ReshapeDynamic "
            f"layer with no bound; got {what!r}."
        )
    if path is not None:
        write_whole(path, builder.spec.SerializeToString())
    return builder.spec


def _builder(inputs: dict[str, Sizes], output_name: str, output_shape: Sizes | None) -> Any:
    return NeuralNetworkBuilder(
        [(name, datatypes.Array(*_checked(shape))) for name, shape in inputs.items()],
        [(output_name, None if output_shape is None else datatypes.Array(*_checked(output_shape)))],
        disable_rank5_shape_mapping=True,
        use_float_arraytype=True,
    )


def _checked(shape: Sizes) -> Sizes:
    if not 1 <= len(shape) <= MAX_CORE_ML_RANK or 0 in shape or any(map(is_symbolic, shape)):
        raise ShapeError(
            f"a Core ML array has 1 to {MAX_CORE_ML_RANK} axes of fixed sizes above 0, "
            f"unlike {shape}."
        )
    return shape


class _Chain:
    """Builds a sequence of Core ML layers, each of which reads the one before.

    Core ML allows only 5 axes, and a program may use more. So `shape` tracks the logical shape, and
    the actual tensor (`blob`) is reshaped only when a layer needs it. Most layers work along one
    axis, and get three: all before it, that axis, and all after it.
    """

    def __init__(
        self, builder: Any, name: str, input_name: str, output_name: str, shape: Sizes
    ) -> None:
        self.builder, self.name, self.output_name = builder, name, output_name
        # longer than both names, so it equals neither
        self.prefix = f"{input_name}_to_{output_name}"
        self.blob, self.blob_shape, self.shape = input_name, shape, shape

    def add(self, operation: Operation) -> None:
        match operation:
            case ops.Reshape() | Placement():
                pass
            case ops.Transpose():
                self._transpose(operation.axes)
            case ops.Broadcast():
                self._broadcast(operation.shape)
            case ops.Reduce():
                self._reduce(operation)
            case Padding():
                for axis in operation.axes:
                    self._pad(operation, axis)
            case Cropping() if operation.padding.mode == "constant":
                for axis in operation.padding.axes:
                    self._crop(axis, operation.padding.widths[axis][0], operation.shape[axis])
            case Windows():
                self._slide(operation)
            case Pooling():
                for part in operation.unfused():
                    self.add(cast(Operation, part))
            case Cropping() | Overlapping():
                raise AssertionError(f"only a backward rule or undo holds {operation}, and no plan")
            case _:
                assert_never(operation)
        self.shape = operation.shape

    def finish(self) -> None:
        if self.blob_shape != self.shape or not self.builder.nn_spec.layers:
            self._layer("reshape_static", self.blob_shape, self.shape, output_shape=self.shape)
        last = self.builder.nn_spec.layers[-1]
        last.name, last.output[0] = self.name, self.output_name

    def _layer_names(self) -> dict[str, str]:
        number = len(self.builder.nn_spec.layers) + 1
        return {"name": f"{self.name}_{number}", "output_name": f"{self.prefix}_{number}"}

    def _layer(
        self, kind: str, takes: Sizes, gives: Sizes, others: list[str] | None = None, **params: Any
    ) -> None:
        """Add a layer from shape `takes` to `gives`.

        Pass `others` if its kind takes several inputs.
        """
        if takes != self.blob_shape:
            self._layer("reshape_static", self.blob_shape, takes, output_shape=takes)
        names = self._layer_names()
        if others is None:
            params["input_name"] = self.blob
        else:
            params["input_names"] = [self.blob, *others]
        self.blob, self.blob_shape = names["output_name"], _checked(gives)
        getattr(self.builder, f"add_{kind}")(**names, **params)

    def _along(self, axis: int, sizes: Sizes, kind: str, /, **params: Any) -> None:
        """Add a layer that replaces `axis` by `sizes`. It sees the shape (before, axis, after)."""
        before, after = self.shape[:axis], self.shape[axis + 1 :]
        takes = prod(before), self.shape[axis], prod(after)
        gives = prod(before), *sizes, prod(after)
        if kind == "broadcast_to_static":
            params["output_shape"] = gives
        self._layer(kind, takes, gives, **params)
        self.shape = (*before, *sizes, *after)

    def _transpose(self, axes: Sequence[int]) -> None:
        """Add a transpose. Above rank 5, it takes one layer for each axis that moves."""
        sizes, result = self.shape, tuple(self.shape[axis] for axis in axes)
        if len(axes) <= MAX_CORE_ML_RANK:
            self._layer("transpose", sizes, result, axes=axes)
            return
        waiting = list(range(len(axes)))
        for position, axis in enumerate(axes):
            waiting.pop(found := waiting.index(axis))
            if found:
                done, size = prod(result[:position]), sizes[axis]
                passed = prod(sizes[other] for other in waiting[:found])
                rest = prod(sizes[other] for other in waiting[found:])
                takes, gives = (done, passed, size, rest), (done, size, passed, rest)
                self._layer("transpose", takes, gives, axes=(0, 2, 1, 3))

    def _broadcast(self, shape: Sizes) -> None:
        if len(shape) <= MAX_CORE_ML_RANK:
            self._layer("broadcast_to_static", self.shape or (1,), shape, output_shape=shape)
            return
        self.shape = tuple(Shape(self.shape).extended(len(shape)))
        for axis, size in enumerate(shape):
            if size != self.shape[axis]:
                self._along(axis, (size,), "broadcast_to_static")

    def _reduce(self, operation: ops.Reduce) -> None:
        if operation.reducer not in REDUCTIONS:
            raise ShapeError(f"Core ML reduces only by {', '.join(REDUCTIONS)}.")
        if operation.reducer == "mean" and operation.real:
            raise ShapeError(
                "Core ML's mean cannot leave padding out. To count the padding as data, pass "
                'jrs.Pad(value=0) or jrs.Pad(mode="edge") as remainder=, or as mode= of windows.'
            )
        for axis in operation.axes:
            self._along(axis, (1,), f"reduce_{operation.reducer}", axes=(1,), keepdims=True)

    def _pad(self, operation: Padding, axis: int) -> None:
        width, length = operation.widths[axis], operation.shape[axis]
        if operation.mode == "constant":
            fill = fill_value(operation, np.dtype(np.float32))
            value, amounts = 0.0 if fill is None else float(fill), (0, 0, *width, 0, 0)
            self._along(
                axis, (length,), "constant_pad", others=[], value=value, pad_amounts=amounts
            )
            return
        if length > _MAX_INDEX:
            raise ShapeError(f"mode={operation.mode!r} pads an axis to at most {_MAX_INDEX:,}.")
        sources = np.pad(np.arange(self.shape[axis], dtype=np.float32), width, operation.mode)
        names = self._layer_names()
        self.builder.add_load_constant_nd(**names, constant_value=sources, shape=sources.shape)
        self._along(axis, (length,), "gather", others=[names["output_name"]], axis=1)

    def _crop(self, axis: int, start: int, length: int, step: int = 1) -> None:
        whole, stop = (True, False, True), start + (length - 1) * step + 1
        ids = {"begin_ids": (0, start, 0), "end_ids": (0, stop, 0), "strides": (1, step, 1)}
        self._along(axis, (length,), "slice_static", begin_masks=whole, end_masks=whole, **ids)

    def _slide(self, operation: Windows) -> None:
        for window in operation.windows:
            axis, size, stride, dilation = window
            sizes = operation.shape[axis], window.extent
            self._along(axis, sizes, "sliding_windows", axis=1, window_size=sizes[1], step=stride)
            if window.extent != size:
                self._crop(axis + 1, 0, size, dilation)
            # Core ML puts the window's own axis right after `axis`. Move it to the end.
            others = [other for other in range(len(self.shape)) if other != axis + 1]
            if axis + 1 < len(others):
                self._transpose([*others, axis + 1])
                self.shape = (*(self.shape[other] for other in others), size)
