"""Running one program on whatever array arrives: in NumPy, in a trace, or compiled."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial

import jax
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding

from .._core.operations import Reduce
from .._core.program import Program
from .._core.provenance import ScopeName
from .._core.steps import Placement, Pooling
from .._core.symbolic import is_symbolic
from .._internals.staging import is_staged
from .arrays import Array, NumPyArray, is_eager, to_jax
from .executables import Executable
from .forms import Forms, is_worth_a_form, on_cpu, on_gpu, suits_dtype
from .moves import Setting
from .on_jax import run_jax, run_operations, run_unnamed
from .on_numpy import numpy_function
from .placement import mesh_of, resolve
from .platforms import Function, cannot_be_sharded_on_cpu, may_specialize


class Runner:
    """A program, with what makes its later runs quick. It takes arrays of its input shape."""

    def __init__(self, program: Program) -> None:
        self.program = program
        # NumPy has no shardings or symbolic sizes.
        self._suits_numpy = not any(
            isinstance(operation, Placement) or any(map(is_symbolic, operation.shape))
            for operation in program.operations
        )
        # A user's reduction is not compiled: it may call NumPy, or be new on every call.
        self._is_compilable = not program.runs_users_code

    def __call__(self, x: Array) -> Array:
        if isinstance(x, np.ndarray):
            if self._suits_numpy:
                return self._in_numpy(x)
            x = to_jax(x)
        if not self._is_compilable:
            return run_jax(self.program, x)
        if is_eager(x):
            return self._compiled(x)
        if self._has_many_primitives and not is_staged():
            return self._transformed(x)
        return self._for_any_platform(x, is_alone=False)

    def _for_any_platform(self, x: jax.Array, is_alone: bool) -> jax.Array:
        """The form is chosen when the program is lowered. The default is always the plain one."""
        forms = self._forms_for(x, is_alone)
        if not forms:
            return run_jax(self.program, x)
        with jax.named_scope(ScopeName.of(self.program.provenance)):
            return lax.platform_dependent(x, default=self._plain, **forms)

    def _for_this_platform(self, x: jax.Array) -> jax.Array:
        """Outside `jit`, a gradient would fill the other platforms' residuals with zeros."""
        platform = "cuda" if jax.default_backend() == "gpu" else jax.default_backend()
        with jax.named_scope(ScopeName.of(self.program.provenance)):
            return self._forms_for(x, is_alone=True).get(platform, self._plain)(x)

    def _forms_for(self, x: jax.Array, is_alone: bool) -> dict[str, Function]:
        """`is_alone` says that the program is compiled by itself, so `x` shows its own mesh."""
        if not (self._is_worth_a_form and may_specialize() and suits_dtype(x.dtype)):
            return {}
        is_unsharded = mesh_of(x).empty if is_alone else cannot_be_sharded_on_cpu(x)
        setting = Setting(is_alone, x.dtype.itemsize)
        cpu = self._on_cpu(setting) if is_unsharded and self._suits_numpy else None
        return {name: form for name, form in {"cpu": cpu, "cuda": self._on_gpu}.items() if form}

    # JAX reuses the trace of a branch that it has seen, so each is made once.

    @cached_property
    def _plain(self) -> Function:
        return partial(run_unnamed, self.program)

    @cached_property
    def _on_cpu(self) -> Callable[[Setting], Function | None]:
        return cache(lambda setting: self._running(on_cpu(self.program, setting)))

    @cached_property
    def _on_gpu(self) -> Function | None:
        return self._running(on_gpu(self.program))

    def _running(self, forms: Forms) -> Function | None:
        if forms == self.program.operations:
            return None
        return partial(run_operations, forms, self.program.provenance.description)

    @cached_property
    def _is_worth_a_form(self) -> bool:
        return is_worth_a_form(self.program)

    @cached_property
    def _has_many_primitives(self) -> bool:
        """A bare `grad` or `vmap` would compile each by itself, and JAX would keep them all."""
        operations = self.program.operations
        if any(isinstance(operation, Placement) for operation in operations):
            return False
        reduces = any(isinstance(operation, Reduce | Pooling) for operation in operations)
        return reduces or self._is_worth_a_form

    @cached_property
    def _in_numpy(self) -> Callable[[NumPyArray], NumPyArray]:
        return numpy_function(self.program)

    @cached_property
    def _transformed(self) -> Callable[[jax.Array], Array]:
        return Executable(self._for_this_platform, count=2)  # forwards and backwards

    @cached_property
    def _compiled(self) -> Callable[[jax.Array], Array]:
        compiled = Executable(partial(self._for_any_platform, is_alone=True))
        match self.program.operations:
            case (*earlier, Placement(sharding=NamedSharding() as wanted)):
                if not isinstance(wanted.mesh, AbstractMesh):
                    unplaced = Runner(replace(self.program, operations=tuple(earlier)))
                    return partial(_onto_devices, compiled, unplaced, wanted)
        return compiled


def _onto_devices(
    compiled: Callable[[jax.Array], Array], unplaced: Runner, wanted: NamedSharding, x: jax.Array
) -> Array:
    """One executable cannot span two sets of devices, so an array from elsewhere moves last."""
    if getattr(x.sharding, "mesh", None) == wanted.mesh:
        return compiled(x)
    return jax.device_put(unplaced(x), resolve(wanted, unplaced.program.output_shape))
