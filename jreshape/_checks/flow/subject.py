"""The function under test, compiled in its own floats and, when that is needed, in wider ones."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from ..._core.arguments import Sizes
from ..._ops.inputs.host_arrays import to_host
from ..._run.arrays import NumPyArray
from ..calling import compiled, traced
from ..evaluation import inlined
from ..rounding import FLOAT32_EPSILON
from ..widening import TO_FLOAT32, TO_FLOAT64, Retyping, cast, epsilon, retyped

Arrays: TypeAlias = list[NumPyArray]

# A nudge is far smaller than a rounding error, so that it flips no `argmax` and no routing.
_NUDGE = 2.0**-30
_MOST_NUDGED_ELEMENTS = 2**22


class Precision(NamedTuple):
    """Which floats to run in.

    Attributes:
        floats: "wide" is float64. "narrow" is the function's own, or float32 if those are float64.
        nudge: If it is not 0, the seed of a slight random change to each constant.
    """

    floats: Literal["own", "narrow", "wide"]
    nudge: int = 0


OWN, NARROW, WIDE = Precision("own"), Precision("narrow"), Precision("wide")


class _Twin(NamedTuple):
    """The program in other floats."""

    run: Callable[..., list[jax.Array]]
    constants: list[Any]
    epsilons: dict[int, float]  # For each constant that is to be nudged, that of its first dtype.
    dtypes: Retyping
    keeps_rounding: bool


class Subject:
    """Two calls of a function in a row. They differ if it keeps state or draws random numbers."""

    def __init__(self, fn: Callable[[Any], object], x: object) -> None:
        self._leaves = jax.tree.leaves(x)
        self.program, (self.result, _) = traced(lambda x: (fn(x), fn(x)), x)
        self.result_types = jax.tree.leaves(self.result)
        self.epsilon = epsilon(self.program.jaxpr)
        self._is_float64 = 0 < self.epsilon < FLOAT32_EPSILON
        self._nudged: dict[int, list[Any]] = {}
        self._run = compiled(self.program)
        if not all(np.isfinite(to_host(leaf)).all() for leaf in self._leaves):
            # XLA computes `x * mask` as a selection, which drops NaN, unless the mask is a
            # constant. So the constants are compiled in, as they are under the user's `jit`.
            whole = jax.jit(jaxpr_as_fun(self.program))
            self._run = lambda _, *leaves: whole(*leaves)

    @property
    def can_widen(self) -> bool:
        return self._twin is not None

    @property
    def keeps_rounding(self) -> bool:
        """Whether a part of it, such as a kernel, rounds as before in the wider run."""
        return self._twin is None or self._twin.keeps_rounding

    @property
    def nudge_gain(self) -> float:
        """How many times larger the rounding of a constant is than its nudge, or 0 for none."""
        return self.epsilon / _NUDGE if self._twin and self._twin.epsilons else 0.0

    def __call__(self, x: Arrays, precision: Precision, is_second_call: bool) -> Arrays:
        if precision.floats in ("own", "wide" if self._is_float64 else "narrow"):
            both = self._called(self._run, self.program.consts, x)
        else:
            assert self._twin is not None
            with jax.enable_x64(True):
                constants = self._constants(self._twin, precision.nudge)
                both = self._called(
                    self._twin.run, constants, [cast(a, self._twin.dtypes) for a in x]
                )
        half = len(both) // 2
        return [*map(to_host, both[half:] if is_second_call else both[:half])]

    def _called(self, run: Callable[..., Any], constants: Sequence[Any], x: Arrays) -> Any:
        placed = [
            jax.device_put(array.reshape(leaf.shape), leaf.sharding if leaf.committed else None)
            for array, leaf in zip(x, self._leaves, strict=True)
        ]
        with jax.debug_nans(False), jax.debug_infs(False):  # New values may leave its domain.
            return jax.block_until_ready(run(constants, *placed))

    @cached_property
    def _twin(self) -> _Twin | None:
        dtypes = TO_FLOAT32 if self._is_float64 else TO_FLOAT64
        try:
            flat = inlined(self.program)
            program, keeps_rounding = retyped(flat, dtypes)
            epsilons = {} if self._is_float64 else _epsilons_of_nudged(flat.consts)
            run = compiled(program)
            with jax.enable_x64(True):
                constants = [jnp.asarray(x) if type(x) is np.ndarray else x for x in program.consts]
                self._called(run, constants, [cast(to_host(x), dtypes) for x in self._leaves])
        except Exception:  # An operation, or the device, takes no such floats.
            return None
        return _Twin(run, constants, epsilons, dtypes, keeps_rounding)

    def _constants(self, twin: _Twin, seed: int) -> list[Any]:
        if seed and seed not in self._nudged:
            self._nudged[seed] = constants = list(twin.constants)
            for i, spacing in twin.epsilons.items():
                # Seeded by the shape, so that two traces of one model nudge a weight alike.
                noise = np.random.default_rng([seed, *constants[i].shape]).standard_normal(
                    constants[i].shape
                )
                constants[i] = constants[i] * (1 + noise * spacing / 2 / self.nudge_gain)
        return self._nudged[seed] if seed else twin.constants


class Run:
    """One input of a subject, and its results in each precision, computed when first needed."""

    def __init__(
        self,
        subject: Subject,
        x: Arrays,
        result_shapes: Sequence[Sizes],
        *,
        is_second_call: bool = False,
    ) -> None:
        self.subject, self.x, self._shapes = subject, x, result_shapes
        self._is_second_call = is_second_call
        self._results: dict[Precision, Arrays] = {}

    def __call__(self, precision: Precision = OWN) -> Arrays:
        if precision not in self._results:
            results = self.subject(self.x, precision, self._is_second_call)
            self._results[precision] = [*map(np.reshape, results, self._shapes)]
        return self._results[precision]


def _epsilons_of_nudged(constants: Sequence[Any]) -> dict[int, float]:
    """Spectra and small tables come first. Large matrices of weights mix no positions."""
    floats = [i for i, x in enumerate(constants) if x.dtype in TO_FLOAT64]
    floats.sort(key=lambda i: (constants[i].dtype.kind != "c", constants[i].size))
    totals = np.cumsum([constants[i].size for i in floats])
    return {
        i: float(jnp.finfo(constants[i].dtype).eps)
        for i, total in zip(floats, totals, strict=True)
        if total <= _MOST_NUDGED_ELEMENTS or constants[i].dtype.kind == "c"
    }
