"""Running `apply`: the user's function is called once, or mapped by `vmap`."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from ..._core.arguments import Sizes
from ..._core.errors import ShapeError, ShardingError, counted
from ..._core.multi_array.apply import ApplyPattern, VmapAxes, labels
from ..._core.parsing import error_at, whole_span
from ..._core.provenance import listeners
from ..._internals.sharding import is_sharding_type_error
from ..arrays import is_eager, namespace, to_jax
from ..executables import Executable
from ..placement import (
    OutSharding,
    explicit_sharding,
    mesh_of,
    onto_mesh,
    restricted,
    sharded_alike,
)
from .steps import StepsRunner, state_names_of

_Function = Callable[..., Any]

_SCALARS = (bool, int, float, complex)
# For these, `axis=` is the same as pattern over the other axes, and is quicker to trace and to run.
_TAKING_AXIS = {
    jnp: "sum mean prod max min std var any all argmax argmin sort argsort cumsum cumprod flip",
    jax.nn: "softmax log_softmax logsumexp standardize",
}


class ApplyRunner:
    """Runs `apply` for one pattern and one set of shapes, with any function."""

    def __init__(self, pattern: ApplyPattern, shardings: Sequence[OutSharding]) -> None:
        self.pattern, self._shardings = pattern, shardings or [None] * len(pattern.results)
        self._sharding = next((x for x in shardings if x is not None), None)
        self._before = [StepsRunner("apply", (step,)) for step in pattern.before]
        self._after = lru_cache(8)(partial(_result_runners, pattern))
        self._compiled: dict[int, _Function] = {}

    def __call__(self, fn: _Function, operands: Sequence[Any]) -> list[Any]:
        given = operands
        if self.pattern.has_brackets or self._sharding is not None or namespace(*operands) is jnp:
            operands = [_in_jax(x, self._sharding) for x in operands]
        if id(fn) in _jax_functions() and is_eager(operands) and _can_be_traced(operands):
            if id(fn) not in self._compiled:
                self._compiled[id(fn)] = Executable(lambda arrays: self._run(fn, arrays)[0])
            with suppress(TypeError, ValueError):  # It may need the values, as `jnp.repeat` does.
                return self._compiled[id(fn)](operands)
        if (
            len(self.pattern.levels) > 1
            and is_eager(operands)
            and all(map(_is_on_no_mesh, operands))
        ):
            return self._merged._run(fn, operands)[0]
        with self._mesh_context(operands):
            results, after = self._run(fn, operands)
        if listeners:
            state_names_of(self._before, given, after, results)
        return results

    def _mesh_context(self, operands: Sequence[Any]) -> AbstractContextManager[object]:
        """Set the operands' mesh.

        Without a current mesh, eager jax 0.10 cannot reshard inside `fn`.
        """
        if (
            self._sharding is None
            or not is_eager(operands)
            or not jax.sharding.get_abstract_mesh().empty
        ):
            return nullcontext()
        meshes = (x.sharding.mesh for x in operands if explicit_sharding(x))
        return jax.set_mesh(mesh) if (mesh := next(meshes, None)) else nullcontext()

    @cached_property
    def _merged(self) -> "ApplyRunner":
        """This runner with fewer nested `vmap`s. Outside `jit`, each costs more than a reshape."""
        return ApplyRunner(replace(self.pattern, merges=True), self._shardings)

    def _run(self, fn: _Function, operands: Sequence[Any]) -> tuple[list[Any], list[StepsRunner]]:
        try:
            return self._with_shardings(fn, operands, self._shardings)
        except Exception as error:
            if not (isinstance(error, ShardingError) or is_sharding_type_error(error)):
                raise
            mesh = mesh_of(*filter(explicit_sharding, operands))
            if not mesh.explicit_axes or any(x is None for x in self._shardings):
                if not isinstance(error, ShardingError):
                    error.add_note("Pass out_sharding to jrs.apply to let it move data.")
                raise
        return self._with_auto_sharding(fn, operands, mesh)

    def _with_auto_sharding(
        self, fn: _Function, operands: Sequence[Any], mesh: Any
    ) -> tuple[list[Any], list[StepsRunner]]:
        """Run with the mesh's axes set to Auto, so that any primitive in `fn` may move data."""
        after: list[StepsRunner] = []

        def run(*arrays: jax.Array) -> tuple[Any, ...]:
            supply = iter(arrays)
            given = [x if type(x) in _SCALARS else next(supply) for x in operands]
            results, after[:] = self._with_shardings(fn, given, [None] * len(self._shardings))
            return tuple(results)

        arrays = [x for x in operands if type(x) not in _SCALARS]
        specs: list[Any] = [getattr(sharding, "spec", sharding) for sharding in self._shardings]
        wanted = tuple(restricted(NamedSharding(mesh, spec), mesh.explicit_axes) for spec in specs)
        results = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=wanted)(*arrays)
        return list(results), after

    def _with_shardings(
        self, fn: _Function, operands: Sequence[Any], shardings: Sequence[OutSharding]
    ) -> tuple[list[Any], list[StepsRunner]]:
        pattern = self.pattern
        arrays: list[Any] = [
            runner(x) if side else x
            for runner, x, side in zip(self._before, operands, pattern.operands, strict=True)
        ]
        if any(map(explicit_sharding, arrays)):
            arrays = self._aligned(arrays)
        after: list[StepsRunner] = []

        def call(fn: _Function, *arguments: Any) -> tuple[Any, ...]:
            results = _results_of(fn, arguments, pattern)
            after[:] = self._after(tuple([y.shape for y in results]))
            return results

        takes_axis = id(fn) in _axis_functions() if len(arrays) == 1 else fn is jnp.take
        if pattern.has_brackets and takes_axis and (axis := pattern.along_axis) is not None:
            results: tuple[Any, ...] = (_called(partial(fn, axis=axis), arrays, pattern),)
            is_kept = len(arrays) == 1 and results[0].ndim == arrays[0].ndim
            after[:] = self._after((results[0].shape[axis : axis + is_kept],))
        else:
            for level in reversed(pattern.levels):
                call = _mapped(call, fn, level)
            results = call(fn, *arrays)
        if self._sharding is not None:
            results = tuple(_in_jax(y, self._sharding) for y in results)
        return list(map(StepsRunner.__call__, after, results, shardings)), after

    def _aligned(self, arrays: list[Any]) -> list[Any]:
        """Shard each named axis the same way in all operands, or raise if that would move data."""
        sides = self.pattern.inner_operands
        own = [
            [label if axis.tokens else None for label, axis in zip(labels(side), side, strict=True)]
            for side in sides
        ]
        fix = "Pass out_sharding to ask for it."
        return sharded_alike(arrays, f"apply with {self.pattern.text!r}", fix, own)


def _result_runners(pattern: ApplyPattern, shapes: tuple[Sizes, ...]) -> list[StepsRunner]:
    return [StepsRunner("apply", (step,)) for step in pattern.after(pattern.sizes_with(shapes))]


def _called(fn: _Function, arguments: Sequence[Any], pattern: ApplyPattern) -> Any:
    try:
        return fn(*arguments)
    except Exception as error:
        shapes = ", ".join(str(np.shape(x)) for x in arguments)
        error.add_note(f"jrs.apply with {pattern.text!r} gave the function the shapes {shapes}.")
        if isinstance(error, jax.errors.TracerArrayConversionError) and pattern.has_brackets:
            error.add_note("With brackets it is mapped by jax.vmap, so write it with jax.numpy.")
        elif type(error) is TypeError and "missing" in str(error):
            error.add_note("Keywords are the sizes of axes. Bind the function's own with partial.")
        raise


def _results_of(fn: _Function, arguments: Sequence[Any], pattern: ApplyPattern) -> tuple[Any, ...]:
    returned = _called(fn, arguments, pattern)
    results = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
    if len(results) != len(pattern.results):
        rule = (
            f"the function returned {counted(len(results), 'array')}, but the pattern has "
            f"{counted(len(pattern.results), 'result')}. Write each one after the arrow."
        )
        raise error_at(pattern.text, whole_span(pattern.text), rule)
    return tuple([_as_result(y) for y in results])


def _as_result(y: Any) -> Any:
    if isinstance(y, np.ndarray | jax.Array):
        return y
    if isinstance(y, (np.generic, *_SCALARS)):
        return np.asarray(y) if isinstance(y, np.generic) else jnp.asarray(y)
    raise ShapeError(f"the function of apply must return arrays, got a {type(y).__name__}.")


def _mapped(call: _Function, fn: _Function, level: VmapAxes) -> _Function:
    """`call(fn, *arrays)`, mapped over one more axis of the arrays."""
    linen = sys.modules.get("flax.linen")  # a Linen module implies that Flax is imported
    if linen and isinstance(fn, linen.Module) and fn.scope:
        shared = {"variable_axes": {True: None}, "split_rngs": {"params": False, True: True}}
        return linen.vmap(call, in_axes=level.in_axes, out_axes=level.out_axes, **shared)
    return lambda fn, *arrays: jax.vmap(partial(call, fn), *level)(*arrays)


def _in_jax(x: Any, sharding: OutSharding) -> Any:
    return x if type(x) in _SCALARS else onto_mesh(to_jax(x), sharding)


def _is_on_no_mesh(x: Any) -> bool:
    return type(x) in _SCALARS or mesh_of(x).empty


def _can_be_traced(operands: Sequence[Any]) -> bool:
    """Whether the call may be compiled. An int may be a count or an axis, and NumPy stays NumPy."""
    return all(isinstance(x, jax.Array | float) for x in operands) and namespace(*operands) is jnp


@cache
def _jax_functions() -> frozenset[int]:
    """The ids of JAX's own functions. They are pure and never freed, so calls can be cached."""
    modules = jnp, jnp.linalg, jnp.fft, jax.lax, jax.nn
    return frozenset(id(x) for module in modules for x in vars(module).values() if callable(x))


@cache
def _axis_functions() -> frozenset[int]:
    rows = _TAKING_AXIS.items()
    return frozenset(id(getattr(module, name)) for module, names in rows for name in names.split())
