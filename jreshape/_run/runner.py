"""Running one program on whatever array arrives: in NumPy, in a trace, or compiled."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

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
from .fast.choice import FastPaths
from .fast.pooling import pooling_for_numpy
from .on_jax import run_jax, run_unnamed
from .on_numpy import numpy_function
from .placement import resolve
from .platforms import Function


class Runner:
    """A program and its cached executables. It takes arrays of the program's input shape."""

    def __init__(self, program: Program) -> None:
        self.program = program
        # NumPy has no shardings or symbolic sizes.
        self._suits_numpy = not any(
            isinstance(operation, Placement) or any(map(is_symbolic, operation.shape))
            for operation in program.operations
        )
        # A user's reduction is not compiled: it may call NumPy, or be new on every call.
        self._is_compilable = not program.runs_users_code

    def run(self, x: Array) -> Array:
        if isinstance(x, np.ndarray):
            if self._suits_numpy:
                return self._in_numpy(x)
            x = to_jax(x)
        if not self._is_compilable:
            return run_jax(self.program, x)
        if is_eager(x):
            return self._compiled(x)
        if self._has_many_primitives and not is_staged():
            return self._compiled_for_transformations(x)
        return self._for_any_platform(x, is_standalone=False)

    __call__ = run  # Python calls a method by its name faster

    def _for_any_platform(self, x: jax.Array, is_standalone: bool) -> jax.Array:
        """Trace each platform's fast path. JAX picks one when it lowers the program."""
        fast = self._fast_paths.by_platform(x, is_standalone)
        if not fast:
            return run_jax(self.program, x)
        with jax.named_scope(ScopeName.of(self.program.provenance)):
            return lax.platform_dependent(x, default=self._plain, **fast)

    def _for_this_platform(self, x: jax.Array) -> jax.Array:
        """Outside `jit`, a gradient would allocate the residuals of every platform's branch."""
        platform = "cuda" if jax.default_backend() == "gpu" else jax.default_backend()
        fast = self._fast_paths.by_platform(x, is_standalone=True)
        with jax.named_scope(ScopeName.of(self.program.provenance)):
            return fast.get(platform, self._plain)(x)

    @cached_property
    def _fast_paths(self) -> FastPaths:
        return FastPaths(self.program)

    @cached_property
    def _plain(self) -> Function:
        """Made once, because JAX reuses its trace of a function that it has seen."""
        return partial(run_unnamed, self.program)

    @cached_property
    def _has_many_primitives(self) -> bool:
        """Outside `jit`, `grad` and `vmap` would compile and cache each primitive separately."""
        operations = self.program.operations
        if any(isinstance(operation, Placement) for operation in operations):
            return False
        reduces = any(isinstance(operation, Reduce | Pooling) for operation in operations)
        return reduces or self._fast_paths.is_large_enough

    @cached_property
    def _in_numpy(self) -> Callable[[NumPyArray], NumPyArray]:
        return numpy_function(self.program, pooling_for_numpy)

    @cached_property
    def _compiled_for_transformations(self) -> Callable[[jax.Array], Array]:
        return Executable(self._for_this_platform, count=2)  # a forward and a backward pass

    @cached_property
    def _compiled(self) -> Callable[[jax.Array], Array]:
        compiled = Executable(partial(self._for_any_platform, is_standalone=True))
        match self.program.operations:
            case (*earlier, Placement(sharding=NamedSharding() as wanted)):
                if not isinstance(wanted.mesh, AbstractMesh):
                    unsharded = Runner(replace(self.program, operations=tuple(earlier)))
                    return partial(_onto_devices, compiled, unsharded, wanted)
        return compiled


def _onto_devices(
    compiled: Callable[[jax.Array], Array], unsharded: Runner, wanted: NamedSharding, x: jax.Array
) -> Array:
    """An executable has one set of devices, so an array from others is moved after it has run."""
    if getattr(x.sharding, "mesh", None) == wanted.mesh:
        return compiled(x)
    return jax.device_put(unsharded(x), resolve(wanted, unsharded.program.output_shape))
