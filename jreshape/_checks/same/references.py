"""The kinds of reference: a function or a model in any library, and saved arrays."""

import sys
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from ..._core.errors import ShapeError
from ..._internals.flax_models import models_restored
from ..._ops.inputs.operands import asnumpy
from ..._ops.inputs.tensors import is_tensor
from ..._run.arrays import NumPyArray, to_jax
from ..calling import traced
from ..evaluation import Stepper
from ..rounding import FLOAT32_EPSILON, compared
from .lines import frames_of, users_lines
from .recording import ARGUMENT, WEIGHT, Note, Origin, Outcome, Recording, Shake
from .results import Outline, flattened, is_array, leaves, saved_results
from .tape import Value


class Reference(NamedTuple):
    """`results` are those of an ordinary call. The recording's own may be rounded otherwise."""

    results: list[NumPyArray]
    outline: Outline
    recording: Recording


class Traced(NamedTuple):
    program: ClosedJaxpr
    arguments: list[Value]
    outline: Outline


def traced_on_arrays(fn: Callable[..., object], args: Sequence[object]) -> Traced:
    """Trace `fn` with each array among the arguments as a JAX array. The rest stay as they are."""
    # A tokenizer's result is a mapping, but no pytree.
    args = jax.tree.map(lambda x: dict(x) if isinstance(x, UserDict) else x, args)
    items, structure = jax.tree.flatten(args)
    positions = [n for n, item in enumerate(items) if is_array(item)]
    arguments = [_argument(items[n]) for n in positions]
    outlines = []

    def call(*tracers: jax.Array) -> list[Any]:
        given = dict(enumerate(items)) | dict(zip(positions, tracers, strict=True))
        results, outline = flattened(fn(*jax.tree.unflatten(structure, given.values())))
        outlines.append(outline)
        return [jax.random.key_data(x) if _is_key(x) else x for x in results]

    return Traced(traced(call, *(x.narrow for x in arguments))[0], arguments, outlines[0])


def _argument(x: Any) -> Value:
    """JAX may round a float64 argument, which is then part of the port's rounding error."""
    if isinstance(x, jax.Array):
        return Value(x)
    values = _on_host(x)
    return Value(to_jax(values), values if values.dtype == np.float64 else None)


def _is_key(x: object) -> bool:
    return isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _on_host(x: Any) -> NumPyArray:
    if isinstance(x, np.ndarray) and x.dtype == "V2":  # `np.save` forgets that it is bfloat16.
        x = x.view(jnp.bfloat16)
    return np.array(asnumpy(jax.random.key_data(x) if _is_key(x) else x))


def _read_saved(saved: Mapping[Any, Any], ours: Outline) -> Reference:
    arrays, outline = flattened(saved_results(saved, ours)())
    results = [*map(_on_host, arrays)]

    def run(note: Note, shake: Shake) -> Outcome:
        last = note(np.zeros(()), ARGUMENT)
        for key in saved:  # All that is known of their inputs is their order.
            for array in flattened(saved[key])[0]:
                last = note(_on_host(array), Origin(f"the saved array {key!r}", [last]))
        return _only(results, note, last)

    return Reference(results, outline, Recording(run))


@contextmanager
def reading(reference: Any, args: Sequence[object], ours: Outline) -> Iterator[Reference]:
    """The reference may be run within this block. At its end, it is as it was before."""
    if isinstance(reference, Mapping):
        yield _read_saved(reference, ours)
        return
    pytorch = import_module(".pytorch", __package__) if sys.modules.get("torch") else None
    modules_restored = pytorch.modules_restored() if pytorch else nullcontext()
    with models_restored(), modules_restored, jax.default_matmul_precision("float32"):
        yield _read_function(reference, args, pytorch)


def _read_function(
    function: Callable[..., object], args: Sequence[object], pytorch: Any
) -> Reference:
    args = pytorch.arguments_for(function, args) if pytorch else args
    try:
        arrays, outline = flattened(function(*_copied(args)))
    except Exception as error:
        if pytorch and not any(map(is_tensor, jax.tree.leaves(args))):
            error.add_note(
                "check_same gives a function the arguments as they are. If this reference needs "
                "tensors, pass tensors: the JAX function still gets JAX arrays."
            )
        elif pytorch and "require grad" in str(error):
            error.add_note(
                "check_same calls the reference without gradients. Decorate it with "
                "@torch.enable_grad(), and use torch.autograd.grad, which changes no parameter."
            )
        raise
    if not (results := [*map(_on_host, arrays)]):
        raise ShapeError("the reference returns no array, so there is nothing to compare.")

    def called_again() -> list[NumPyArray]:
        return [*map(_on_host, flattened(function(*_copied(args)))[0])]

    def watched(note: Note, shake: Shake) -> Outcome:
        if not pytorch:
            return _only(called_again(), note, note(np.zeros(()), ARGUMENT))
        watcher = pytorch.Watcher(note, shake, copies := _copied(args))
        with watcher.watching():
            again, _ = flattened(function(*copies))
        return Outcome([*map(_on_host, again)], [*map(watcher.number_of, again)])

    is_jax = any(isinstance(x, jax.Array) for x in arrays)
    stepwise = _stepwise(function, args, results) if is_jax else None
    recording = Recording(stepwise or watched)
    # Being watched can change how it rounds, so then it is called once more.
    is_in_doubt = stepwise or _first_unlike(results, recording.results, outline)
    if is_in_doubt and (name := _first_unlike(results, called_again(), outline)):
        raise ShapeError(
            f"the reference's {name} differs from call to call. Turn off its dropout with "
            "model.eval(), give it a fixed seed, and let it keep no cache between calls."
        )
    return Reference(results, outline, recording)


def _only(results: list[NumPyArray], note: Note, source: int) -> Outcome:
    """The outcome of a reference whose operations cannot be seen."""
    return Outcome(results, [note(x, Origin("its result", [source])) for x in results])


def _copied(args: Sequence[object]) -> Sequence[object]:
    """The reference may overwrite its arguments, or donate them."""

    def copy(x: Any) -> Any:
        return x.clone() if is_tensor(x) else x.copy() if is_array(x) else x

    items, structure = jax.tree.flatten(args)
    copies: Sequence[object] = jax.tree.unflatten(structure, map(copy, items))
    return copies


def _first_unlike(
    first: list[NumPyArray], second: list[NumPyArray], outline: Outline
) -> str | None:
    """The name of a result in which two calls differ. A GPU may add in another order each time."""
    if [x.shape for x in first] != [x.shape for x in second]:
        return "result"
    unlike = (
        x
        for x, n in leaves(outline)
        if not compared(second[n], first[n], FLOAT32_EPSILON).is_rounding
    )
    return next(unlike, None)


def _stepwise(
    function: Callable[..., object], args: Sequence[object], results: list[NumPyArray]
) -> Callable[[Note, Shake], Outcome] | None:
    """A run of a JAX reference, one equation at a time. None if it works only on real values."""
    try:
        program, arguments, _ = traced_on_arrays(function, args)
    except Exception:  # It has just run, so tracing is what it cannot do.
        return None

    def run(note: Note, shake: Shake) -> Outcome:
        stepper = _Noting(note, shake)
        noted = stepper.run(program, [stepper.noted(x.narrow, ARGUMENT) for x in arguments])
        return Outcome([_on_host(x.array) for x in noted], [x.number for x in noted])

    # With NumPy arguments, the reference may have computed in float64 what a trace cannot.
    types = [(x.shape, x.dtype) for x in program.out_avals]
    return run if types == [(x.shape, x.dtype) for x in results] else None


class _Noted(NamedTuple):
    array: Any
    number: int


class _Noting(Stepper):
    def __init__(self, note: Note, shake: Shake) -> None:
        super().__init__()
        self._note, self._shake = note, shake

    def noted(self, array: Any, origin: Origin) -> _Noted:
        is_numbers = isinstance(array, np.ndarray | jax.Array) and not _is_key(array)
        number = self._note(array if is_numbers else np.zeros(()), origin)
        factors = self._shake(number)
        return _Noted(array if factors is None else array * factors.astype(array.dtype), number)

    def constant(self, value: Any) -> _Noted:
        return self.noted(value, WEIGHT)

    def concrete(self, value: _Noted) -> Any:
        return value.array

    def primitive(self, equation: JaxprEqn, operands: list[_Noted]) -> list[_Noted]:
        results = super().primitive(equation, [x.array for x in operands])
        lines = users_lines(frames_of([*self.calls, equation]))
        scopes = (str(x.source_info.name_stack) for x in (*self.calls, equation))
        inputs, module = [x.number for x in operands], "/".join(filter(None, scopes))
        origin = Origin(equation.primitive.name, inputs, next(iter(lines), None), module)
        return [self.noted(x, origin) for x in results]
