"""`Plan`: a shape change worked out for one input shape."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.arguments import ShapeLike, Sizes, as_shape, as_size, is_several
from ..._core.composition import compose
from ..._core.descriptions import opposite_verbs
from ..._core.diagram import Stage
from ..._core.errors import ShapeError, ShardingError, error_context
from ..._core.parsing import normalized
from ..._core.program import Program, lower
from ..._core.provenance import listeners, state_names
from ..._core.shape import Shape
from ..._core.steps import Axes, Padding, Reduction, Regrouping, Steps, with_out_sharding
from ..._core.stored import FORMAT, check_format, from_plain, to_plain
from ..._core.symbolic import same_shape
from ..._core.undoing import undoing_steps
from ..._pictures.dot import stages_dot
from ..._pictures.ribbons import stages_svg
from ..._run.arrays import Array, is_eager
from ..._run.executables import Executable
from ..._run.on_jax import run_unnamed
from ..._run.placement import OutSharding, as_sharding
from ..._run.reductions import real_mask
from ..._run.runner import Runner
from ..inputs.signatures import array_method
from ..inputs.trees import map_arrays
from .advice import with_reordering_hint
from .backward import BackwardRule

_NewSizes: TypeAlias = tuple[tuple[str, int | Sizes], ...]

_MOST_VARIANTS = 32  # cached for each plan, for other shardings or shapes to undo


@jax.tree_util.register_static
@dataclass(frozen=True, repr=False)
class Plan:
    """A shape change for one input shape, with its inverse, its backward rule and its picture.

    Make one with a function of `jrs.plan`, with `layer.plan(input_shape)` or with `then`. It is
    an immutable, hashable, picklable value that is static under `jax.jit`.

    >>> plan = jrs.plan.rearrange((8, 12, 3), "b (h p) c -> b h (p c)", p=4)
    >>> print(plan)
    rearrange (b=8, h*p=12, c=3) -> (b=8, h=3, p*c=12)
    >>> plan.inverse(plan(jnp.zeros((8, 12, 3)))).shape, plan.moves_data
    ((8, 12, 3), False)
    """

    _verbs: tuple[str, ...]
    _steps: Steps

    @cached_property
    def input_shape(self) -> Shape:
        """The one shape this plan takes."""
        return tuple.__new__(Shape, self._steps[0].input_shape)  # the sizes are already checked

    @cached_property
    def output_shape(self) -> Shape:
        """The shape it returns."""
        return tuple.__new__(Shape, self._steps[-1].output_shape)

    @property
    def moves_data(self) -> bool:
        """False when the row-major buffer stays as it is and only the shape changes."""
        return any(step.moves_data for step in self._steps)

    @array_method
    def __call__(self, x: Any, *, out_sharding: OutSharding = None) -> Any:
        """Apply the plan.

        Args:
            x: An array of `input_shape`, or a pytree of such arrays.
            out_sharding: The result's sharding, even if data has to move between devices.

        Raises:
            ShapeError: If an array has another shape.
            ShardingError: If data would move between devices without `out_sharding`.
        """
        plan = self if out_sharding is None else self._placed(as_sharding(out_sharding))
        if (type(x) is np.ndarray or isinstance(x, jax.Array)) and x.shape == self.input_shape:
            return plan._run(x)
        return map_arrays(self, plan._run_checked, x)

    def then(self, other: "Plan") -> "Plan":
        """One plan that applies this one and then `other`. Steps fuse where their factors allow.

        Args:
            other: A plan whose input shape is this plan's output shape.

        Raises:
            ShapeError: If the two shapes differ, or if `other` would take a mean, max, min,
                product or `all` over padding that has no stated value.

        >>> heads = jrs.plan.rearrange((2, 5, 12), "b t (h d) -> b h t d", h=3)
        >>> print(heads.then(jrs.plan.reduce(heads.output_shape, "b h t d -> b h", "max")))
        rearrange then reduce (b=2, t=5, h*d=12) -> (b=2, h=3) by max
        >>> heads.moves_data, heads.then(heads.inverse).moves_data
        (True, False)
        """
        if not isinstance(other, Plan):
            raise ShapeError(
                f"then takes a plan of one input, such as layer.plan(shape); got {other!r}."
            )
        with error_context(f"cannot follow {self} with {other}"):
            if not same_shape(self.output_shape, other.input_shape):
                raise ShapeError(
                    f"the first gives {self.output_shape}, the second takes {other.input_shape}."
                )
            return Plan(self._verbs + other._verbs, compose(self._steps, other._steps))

    @cached_property
    def inverse(self) -> "Plan":
        """The plan that gives this one's input back exactly. It crops what was padded.

        Raises:
            ShapeError: If the plan reduces, repeats or drops data, or its windows overlap.
        """
        try:
            steps = [back for step in reversed(self._steps) for back in step.inverse()]
        except ShapeError as reason:
            raise ShapeError(f"{self} has no inverse: {reason}") from None
        return Plan(opposite_verbs(self._verbs), tuple(steps))

    @array_method
    def undo(self, y: Any, /, *, out_sharding: OutSharding = None, **sizes: ShapeLike) -> Any:
        """The inverse, for a result whose other sizes have changed. Overlaps are averaged.

        Where an axis of `y` differs from the plan's, the one factor in it that was a whole input
        axis takes the new size. A `...` takes whatever axes `y` has there. So a longer `(p q c)`
        means more channels, unless `p` and `q` are stated.

        Args:
            y: An array or a pytree, such as what a network made of this plan's output.
            out_sharding: The result's sharding, even if data has to move between devices.
            **sizes: For tiles that came back at another scale, their new sizes: by name for a
                pattern, and as `size` for windows, whose stride scales with them. The whole is
                rescaled, and its padding is cropped so that the real part is rounded up.

        Raises:
            ShapeError: If a changed axis has no such factor, or two; if a stride or a leading
                padding would not stay whole; or if the plan reduces, repeats or drops data, or
                leaves elements in no window.
            ShardingError: If data would move between devices without `out_sharding`.

        >>> patches = jrs.plan.rearrange((10, 3), "(n p) c -> n (p c)", p=4, remainder="pad")
        >>> patches.output_shape, patches.undo(jnp.zeros((3, 4 * 7))).shape
        (Shape((3, 12)), (10, 7))
        >>> patches.undo(jnp.zeros((3, 8 * 3)), p=8).shape
        (20, 3)
        """
        sharding = as_sharding(out_sharding)
        stated = tuple((name, _as_new_size(name, size)) for name, size in sizes.items())

        def undo(leaf: Array) -> Array:
            try:
                runner = self._undoing(leaf.shape, stated, sharding)
            except ShapeError:
                with error_context(f"cannot undo {self} for the shape {leaf.shape}"):
                    raise
            return runner(leaf)

        return map_arrays("undo", undo, y)

    @property
    def mask(self) -> jax.Array:
        """True for the output's real elements, and False for its padding.

        It broadcasts to `output_shape`, and has size 1 along the axes that padding does not
        reach. Read under `jit`, it is computed in the program and adds no constant to it.

        >>> jrs.plan.unflatten((5,), 0, (-1, 3), remainder="pad").mask
        Array([[ True,  True,  True],
               [ True,  True, False]], dtype=bool)
        """
        return self._compiled_mask() if is_eager() else _mask(self._steps)

    @array_method
    def backward(self, g: Any, x: Any = None, *, out_sharding: OutSharding = None) -> Any:
        """The handwritten gradient with respect to the input. `jax.grad` does not use it.

        Args:
            g: The gradient for the output: an array of `output_shape`, or a pytree of them.
            x: The input, which max, min and prod need. The gradient is sharded like it.
            out_sharding: The gradient's sharding, even if data has to move between devices.

        Raises:
            ShapeError: If a shape is wrong, if `x` is needed and missing, or if the plan reduces
                by `any`, `all` or a function.
            ShardingError: If data would move between devices without `x` or `out_sharding`.
        """
        sharding = as_sharding(out_sharding)

        def backward(g: Array, x: Array | None = None) -> Array:
            self._check_shape(g, self.output_shape, "a gradient")
            if x is not None:
                self._check_shape(x, self.input_shape, "an input")
            return self._backward_rule(g, x, sharding)

        return map_arrays("backward", backward, g, *([] if x is None else [x]))

    def to_dot(self) -> str:
        """Graphviz source: axes are nodes and factors are edges."""
        return stages_dot(self._title, self._stages)

    def to_svg(self) -> str:
        """The picture that a notebook shows."""
        return stages_svg(self._title, self._stages)

    _repr_svg_ = to_svg

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        return self._program.provenance.description

    def __repr__(self) -> str:
        return f"<Plan {self}>"

    def __getstate__(self) -> dict[str, Any]:
        return {"format": FORMAT, "verbs": self._verbs, "steps": to_plain(self._steps)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state["format"])
        vars(self).update(_verbs=state["verbs"], _steps=from_plain(state["steps"]))

    def __copy__(self) -> "Plan":
        return self

    def __deepcopy__(self, memo: object) -> "Plan":
        return self

    # The rest of the package uses `_program`, `_run` and `_named_step`.

    @cached_property
    def _program(self) -> Program:
        return lower(self._verbs, self._steps)

    def _run(self, x: Array) -> Array:
        """Apply the plan to an array that is known to have its input shape."""
        if type(x) is np.ndarray and (shape := self._numpy_shape):
            return x.reshape(shape)
        try:
            y = self._runner.run(x)
        except ShardingError as error:
            raise with_reordering_hint(error, self._steps, x) from None
        if listeners and (step := self._named_step):
            state_names([(x, step.input_factors)], [(y, step.output_factors)])
        return y

    @cached_property
    def _named_step(self) -> Regrouping | None:
        """The step that holds the user's axis names.

        None for a chain of plans, where one name may mean different axes in different steps.
        """
        if self._verbs not in [("rearrange",), ("repeat",), ("reduce",)]:
            return None
        steps = (step.regrouping if isinstance(step, Reduction) else step for step in self._steps)
        return next(step for step in steps if isinstance(step, Regrouping))

    @cached_property
    def _numpy_shape(self) -> Sizes | None:
        return self._program.only_reshapes_to

    @cached_property
    def _hash(self) -> int:
        return hash((self._verbs, self._steps))

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self._program)

    # These caches refer to the steps and not to `self`: a reference cycle would keep compiled
    # executables alive.

    @cached_property
    def _placed(self) -> Callable[[OutSharding], "Plan"]:
        return lru_cache(_MOST_VARIANTS)(partial(make_plan, self._verbs, self._steps))

    @cached_property
    def _undoing(self) -> Callable[[Sizes, _NewSizes, OutSharding], Runner]:
        return lru_cache(_MOST_VARIANTS)(partial(_undoing, self._verbs, self._steps))

    @cached_property
    def _backward_rule(self) -> BackwardRule:
        return BackwardRule(self._verbs, self._steps, str(self))

    @cached_property
    def _compiled_mask(self) -> Callable[[], jax.Array]:
        return Executable(partial(_mask, self._steps))

    @property
    def _stages(self) -> list[Stage]:
        return [stage for step in self._steps for stage in step.stages()]

    @property
    def _title(self) -> str:
        return f"{self}: {'moves data' if self.moves_data else 'no data moves'}"

    def _run_checked(self, x: Array) -> Array:
        self._check_shape(x, self.input_shape, "an input")
        return self._run(x)

    def _check_shape(self, array: Array, shape: Shape, role: str) -> None:
        if array.shape != shape:
            raise ShapeError(f"{self} takes {role} of shape {shape}, got {array.shape}.")


def make_plan(verbs: str | tuple[str, ...], steps: Steps, out_sharding: OutSharding) -> Plan:
    return Plan(
        (verbs,) if isinstance(verbs, str) else verbs, with_out_sharding(steps, out_sharding)
    )


def _as_new_size(name: str, size: ShapeLike) -> int | Sizes:
    return as_shape(size, name) if is_several(size) else as_size(size, f"the size `{name}`")


def _undoing(
    verbs: tuple[str, ...], steps: Steps, shape: Sizes, sizes: _NewSizes, sharding: OutSharding
) -> Runner:
    backward = undoing_steps(steps, shape, {normalized(name): size for name, size in sizes})
    return Runner(lower(opposite_verbs(verbs), with_out_sharding(backward, sharding)))


def _mask(steps: Steps) -> jax.Array:
    """The mask is computed from iotas, so that it never becomes a constant of the program."""
    mask = jnp.ones((1,) * len(steps[0].input_shape), bool)
    varying: Axes = frozenset()
    for step in steps:
        if steps_on_mask := step.on_mask(varying):
            mask = run_unnamed(lower(("mask",), steps_on_mask), mask)
        if isinstance(step, Padding):
            spans = (step.real_span(axis, [axis], (1,)) for axis in set(step.axes) - varying)
            mask &= real_mask(jnp, tuple(spans), step.output_shape)
        varying = step.varying_after(varying)
    return mask
