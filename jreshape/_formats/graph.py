"""A loaded model: nodes in order, run on JAX or NumPy arrays.

Shape tensors stay in NumPy, so they are still known under `jit`, and nothing runs at load.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any, NamedTuple, Protocol, TypeAlias, overload

import jax
import jax.numpy as jnp
import numpy as np

from .._core.arguments import Sizes
from .._core.errors import ShapeError, counted, error_context
from .._core.symbolic import is_symbolic, same_count
from .._internals.tracers import is_tracer
from .._ops.inputs.operands import as_array
from .._run.arrays import Array, NumPyArray
from .operators import holds_sizes, host_tensor, in_jax

# A size of None is any size, and a leading ... is any more axes.
Declared: TypeAlias = tuple[int | EllipsisType | None, ...]
ANY_SHAPE: Declared = (...,)

Operand: TypeAlias = Array | Sequence[float] | float


class LoadedModel(Protocol):
    """A function of a model's inputs, in order.

    The `Any` in each result stands for the tuple that a model with several outputs gives, which
    only its file can tell.
    """

    @overload
    def __call__(self, *inputs: NumPyArray | Sequence[float] | float) -> NumPyArray | Any: ...
    @overload
    def __call__(self, *inputs: Operand) -> jax.Array | Any: ...


class ModelInput(NamedTuple):
    """An input as the model declares it."""

    name: str
    shape: Declared = ANY_SHAPE
    is_int64: bool = False


@dataclass(frozen=True)
class ModelNode:
    """One operator, with named inputs and outputs. The name "" is an omitted operand.

    Attributes:
        function: It returns an array, or a tuple with one array for each output.
        known: The positions of the inputs that it needs while tracing, such as a target shape.
        reads_only_shape: Whether it reads only the shape of its input.
        refusal: For an operator that may only compute shapes, the error to raise if a model
            applies it to data.
    """

    label: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    function: Callable[..., Array | tuple[Array, ...]]
    known: Sequence[int] = ()
    reads_only_shape: bool = False
    refusal: str = ""

    @property
    def data_inputs(self) -> list[str]:
        """The inputs whose elements go into its outputs."""
        if self.reads_only_shape:
            return []
        return [name for i, name in enumerate(self.inputs) if name and i not in self.known]


class ModelGraph:
    """A validated graph of nodes. They may rearrange the inputs' data, but not compute with it."""

    def __init__(
        self,
        inputs: Sequence[str],
        constants: Mapping[str, NumPyArray],
        nodes: Sequence[ModelNode],
        outputs: Sequence[str],
    ) -> None:
        self.inputs, self.constants, self.nodes, self.outputs = inputs, constants, nodes, outputs
        self._last_reader = _check_connections([*inputs, *constants], nodes, outputs)
        self.needed_while_tracing = _needed_while_tracing(nodes)
        self._refuse_arithmetic_on_data()

    def run(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        values: dict[str, Array] = {**self.constants, **dict(zip(self.inputs, arrays, strict=True))}
        for position, node in enumerate(self.nodes):
            operands = [values[name] if name else None for name in node.inputs]
            for name in filter(None, node.inputs):
                if self._last_reader[name] == position:  # Free each value after its last use.
                    values.pop(name, None)
            with error_context(f"in {node.label}"):
                results = node.function(*operands)
            results = results if isinstance(results, tuple) else (results,)
            values.update(zip(node.outputs, results, strict=True))
        return tuple(values[name] for name in self.outputs)

    def _refuse_arithmetic_on_data(self) -> None:
        """Refuse arithmetic on the values of an input, unless it only computes a shape."""
        returned = set(self.outputs)
        for node in reversed(self.nodes):
            if returned.intersection(node.outputs):
                returned.update(node.data_inputs)
        from_inputs = set(self.inputs)
        for node in self.nodes:
            if from_inputs.isdisjoint(node.data_inputs):
                continue
            from_inputs.update(node.outputs)
            gives_a_shape = self.needed_while_tracing.intersection(node.outputs)
            if node.refusal and (returned.intersection(node.outputs) or not gives_a_shape):
                with error_context(f"cannot read {node.label}"):
                    raise ShapeError(node.refusal)


def as_function(
    label: str,
    inputs: Sequence[ModelInput],
    constants: Mapping[str, NumPyArray],
    nodes: Sequence[ModelNode],
    outputs: Sequence[str],
) -> LoadedModel:
    """The nodes as a function that checks its arguments. Its errors call it `label`."""
    graph = ModelGraph([declared.name for declared in inputs], constants, nodes, outputs)

    def as_operand(argument: Operand, declared: ModelInput) -> Array:
        with error_context(f"input {declared.name!r} of {label}"):
            is_needed = declared.name in graph.needed_while_tracing
            x = _as_known_input(argument, declared) if is_needed else as_array(argument)
            _check_declared(x.shape, declared.shape)
        return x

    def model(*arguments: Operand) -> Any:
        if len(arguments) != len(inputs):
            listed = ", ".join(map(repr, graph.inputs))
            raise ShapeError(
                f"{label} takes {counted(len(inputs), 'input')} ({listed}), got {len(arguments)}."
            )
        given_jax = any(isinstance(argument, jax.Array) for argument in arguments)
        results = [
            _as_result(x, given_jax) for x in graph.run([*map(as_operand, arguments, inputs)])
        ]
        return results[0] if len(results) == 1 else tuple(results)

    return model


def node_as_function(node: ModelNode) -> LoadedModel:
    """One node as a function. It takes one argument for each input, even if two share a name."""
    names = tuple(
        f"{name}#{position}" if name and name in node.inputs[:position] else name
        for position, name in enumerate(node.inputs)
    )
    alone = replace(node, inputs=names)
    inputs = [ModelInput(name) for name in names if name]
    return as_function(node.label, inputs, {}, [alone], [name for name in node.outputs if name])


def _check_connections(
    given: list[str], nodes: Sequence[ModelNode], outputs: Sequence[str]
) -> dict[str, int]:
    """Check that each name is defined before it is read, and return its last reader's position."""
    last_reader = dict.fromkeys(given, -1)
    for position, node in enumerate(nodes):
        for name in filter(None, node.inputs):
            if name not in last_reader:
                raise ShapeError(f"{node.label} reads {name!r}, which nothing before it defines.")
            last_reader[name] = position
        for name in node.outputs:
            last_reader.setdefault(name, -1)
    if not outputs:
        raise ShapeError("the model has no outputs.")
    for name in outputs:
        if name not in last_reader:
            raise ShapeError(f"nothing defines the output {name!r}.")
        last_reader[name] = len(nodes)
    return last_reader


def _needed_while_tracing(nodes: Sequence[ModelNode]) -> set[str]:
    needed: set[str] = set()
    for node in reversed(nodes):
        needed.update(filter(None, (node.inputs[position] for position in node.known)))
        if needed.intersection(node.outputs):
            needed.update(node.data_inputs)
    return needed


def _as_known_input(argument: Operand, declared: ModelInput) -> Array:
    """An input that decides a shape, as a NumPy array unless it is traced.

    It leaves JAX because under `jit` any operation on a closed-over JAX array gives a tracer.
    """
    if isinstance(argument, list | tuple) and any(map(is_symbolic, argument)):
        return host_tensor(argument)
    x = np.asarray(argument) if isinstance(argument, int) else as_array(argument)
    if is_tracer(x):
        return x
    # JAX's integers have 32 bits, and ONNX's arithmetic does not mix widths.
    return np.asarray(x, np.int64 if declared.is_int64 and x.dtype.kind == "i" else None)


def _check_declared(shape: Sizes, declared: Declared) -> None:
    fixed = tuple(size for size in declared if size is not ...)
    given = shape if fixed == declared else shape[max(len(shape) - len(fixed), 0) :]
    if len(given) != len(fixed) or not all(
        a is None or same_count([a], [b]) for a, b in zip(fixed, given, strict=True)
    ):
        raise ShapeError(f"the model declares the shape {fixed}, got {shape}.")


def _as_result(x: Array, given_jax: bool) -> Array:
    """If any input was a JAX array, move a NumPy result to JAX, unless that narrows its dtype."""
    if isinstance(x, jax.Array):
        return x
    if x.dtype == object:
        return in_jax(x) if x.size and holds_sizes(x) else x
    return jnp.asarray(x) if given_jax and jax.dtypes.canonicalize_dtype(x.dtype) == x.dtype else x
