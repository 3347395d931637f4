"""`split` and `concat`: parts of uneven sizes, laid end to end along one axis."""

from collections.abc import Sequence
from typing import Any, SupportsIndex, overload

import jax
import numpy as np

from ..._core.arguments import ShapeLike, Sizes, as_input_shape
from ..._core.binding import NamedSizes, as_named_sizes
from ..._core.errors import ShapeError
from ..._core.multi_array.parts import concat_program, parse_parts, split_program, swapped_pattern
from ..._core.multi_array.program import MultiArrayProgram
from ..._core.parsing import as_pattern
from ..._core.shape import Shape
from ..._core.steps import Regrouping
from ..._run.arrays import Array, NumPyArray
from ..._run.dtypes import holds
from ..._run.placement import OutSharding, gradient_sharding
from ..inputs.operands import PYTHON_NUMBERS, ready_to_join
from ..inputs.signatures import Tree
from .common import (
    MultiArrayPlan,
    Sharding,
    Shardings,
    as_shardings,
    map_operands,
    operands_and_pattern_of,
    runner_for,
)

_CONCAT = 'concat(a, b, "n c, m c -> (n + m) c")'


@overload
def split(
    x: jax.Array, /, pattern: str, *, out_sharding: Shardings = None, **sizes: SupportsIndex
) -> tuple[jax.Array, ...]: ...
@overload
def split(
    x: NumPyArray, /, pattern: str, *, out_sharding: Shardings = None, **sizes: SupportsIndex
) -> tuple[NumPyArray, ...]: ...
@overload
def split(
    x: Tree, /, pattern: str, *, out_sharding: Shardings = None, **sizes: SupportsIndex
) -> tuple[Tree, ...]: ...
def split(
    x: Any, /, pattern: str, *, out_sharding: Shardings = None, **sizes: SupportsIndex
) -> tuple[Any, ...]:
    """Cut one axis into the terms of a sum, and give each part its own layout.

    Args:
        x: An array, or a pytree of them. A list is stacked first.
        pattern: The input's axes with one sum in parentheses, `->`, and the axes of each part
            between commas. Part i has the names of term i. With no arrow, each part stays where it
            was.
        out_sharding: One sharding for all the parts, or one for each. It is needed to cut an axis
            that is sharded.
        **sizes: The sizes of all but one name in the sum, and in each other group on the left.

    Raises:
        PatternError: If the pattern is malformed, or does not fit the shape.
        ShardingError: If data would move between devices without `out_sharding`.

    >>> fused = jnp.zeros((2, 10, 96))
    >>> q, k, v = jrs.split(fused, "b t (h d + g d + g d) -> b h t d, b g t d, b g t d", g=2, d=8)
    >>> q.shape, k.shape
    ((2, 8, 10, 8), (2, 2, 10, 8))
    >>> jrs.split(np.arange(4), "(f + f)")
    (array([0, 1]), array([2, 3]))
    """
    pattern, shardings = as_pattern(pattern), as_shardings(out_sharding, sizes)
    given = as_named_sizes(sizes, pattern)

    def run(arrays: list[Array]) -> list[Array]:
        return runner_for(split_program, (pattern, (arrays[0].shape,), given), shardings)(arrays)

    def count() -> int:
        return len(parse_parts("split", pattern, given).parts)

    return tuple(map_operands("split", run, [x], count=count))


@overload
def concat(  # type: ignore[overload-overlap]
    *operands_and_pattern: NumPyArray | str, out_sharding: Sharding = None, **sizes: SupportsIndex
) -> NumPyArray: ...
@overload
def concat(
    *operands_and_pattern: Array | complex | str,
    out_sharding: Sharding = None,
    **sizes: SupportsIndex,
) -> jax.Array: ...
@overload
def concat(
    tree: Tree,
    /,
    *operands_and_pattern: Tree | Array | complex | str,
    out_sharding: Sharding = None,
    **sizes: SupportsIndex,
) -> Tree: ...
def concat(
    *operands_and_pattern: Any, out_sharding: Sharding = None, **sizes: SupportsIndex
) -> Any:
    """Lay arrays end to end along one axis, as the terms of a sum.

    Args:
        *operands_and_pattern: The arrays, and then the pattern: the axes of each between commas,
            `->`, and the result's axes with one sum in parentheses. Operand i has the names of term
            i, and is repeated over the other names that it lacks. Pytrees are joined leaf by leaf.
        out_sharding: The result's sharding. It is needed to join along an axis that is sharded.
        **sizes: The sizes that the groups need, and those of axes that no operand has.

    Raises:
        PatternError: If the pattern is malformed, or the operands do not fit it or each other.
        ShapeError: If the dtype that the operands share would change a value, or might change a
            traced one.
        ShardingError: If data would move between devices without `out_sharding`.

    >>> jrs.concat(jnp.zeros(64), jnp.zeros((8, 16, 64)), "d, b t d -> b (1 + t) d").shape
    (8, 17, 64)
    """
    operands, pattern = operands_and_pattern_of(operands_and_pattern, sizes, _CONCAT)
    if len(operands) == 1 and type(operands[0]) in (list, tuple):  # as `jnp.concatenate` takes them
        operands = tuple(operands[0])
    sharding = as_shardings(out_sharding, sizes)
    given = as_named_sizes(sizes, pattern)

    def run(arrays: list[Array]) -> list[Array]:
        shapes = tuple([x.shape for x in arrays])
        return runner_for(concat_program, (pattern, shapes, given), sharding)(arrays)

    return map_operands("concat", run, operands, _ready_to_concat)[0]


def _ready_to_concat(items: Sequence[Any]) -> list[Array]:
    """Like `ready_to_join`, but Python numbers are weakly typed among NumPy arrays too."""
    numbers = [x for x in items if type(x) in PYTHON_NUMBERS]
    arrays = [x for x in items if isinstance(x, np.ndarray) and x.dtype.kind in "iufc"]
    if numbers and arrays and len(numbers) + len(arrays) == len(items):
        dtype = np.result_type(*items)
        if all(holds(dtype, number) for number in numbers):
            items = [np.asarray(x, dtype) if type(x) in PYTHON_NUMBERS else x for x in items]
    return ready_to_join(items, "concat")


def plan_split(
    input_shape: ShapeLike,
    /,
    pattern: str,
    *,
    out_sharding: Shardings = None,
    **sizes: SupportsIndex,
) -> "SplitPlan":
    """The plan of `jrs.split`, for one input shape.

    Args:
        input_shape: The shape that the plan takes.
        pattern: As for `jrs.split`.
        out_sharding: One sharding for all the parts, or one for each.
        **sizes: The sizes of all but one name in the sum, and in each other group on the left.

    Raises:
        PatternError: If the pattern is malformed, or does not fit the shape.

    >>> print(jrs.plan.split((8, 17), "b (1 + t) -> b, b t"))
    split (b=8, 1+t=17) -> (b=8,), (b=8, t=16)
    """
    pattern, shardings = as_pattern(pattern), as_shardings(out_sharding, sizes)
    return SplitPlan(
        pattern, (as_input_shape(input_shape),), as_named_sizes(sizes, pattern), shardings
    )


def plan_concat(
    *shapes_and_pattern: ShapeLike | str, out_sharding: Sharding = None, **sizes: SupportsIndex
) -> "ConcatPlan":
    """The plan of `jrs.concat`, for one shape of each operand.

    Args:
        *shapes_and_pattern: The operands' shapes, and then the pattern.
        out_sharding: The result's sharding.
        **sizes: The sizes that the groups need, and those of axes that no operand has.

    Raises:
        PatternError: If the pattern is malformed, or the shapes do not fit it or each other.

    >>> print(jrs.plan.concat((8,), (8, 16), "b, b t -> b (1 + t)").inverse)
    split (b=8, 1+t=17) -> (b=8,), (b=8, t=16)
    """
    shapes, pattern = operands_and_pattern_of(shapes_and_pattern, sizes, _CONCAT)
    sharding = as_shardings(out_sharding, sizes)
    return ConcatPlan(
        pattern, tuple(map(as_input_shape, shapes)), as_named_sizes(sizes, pattern), sharding
    )


class _PartsPlan(MultiArrayPlan):
    def _opposite(self) -> tuple[str, tuple[Sizes, ...], NamedSizes, None]:
        """The constructor's arguments for the inverse plan."""
        program = self._runner.program
        sizes: dict[str, int] = {}
        for (step,) in program.operands + program.results:
            assert isinstance(step, Regrouping)
            if step.repeats_data:
                raise ShapeError(f"{self} has no inverse: it repeats data. Its backward rule sums.")
            sizes |= {
                n: size for n, size in zip(step.names, step.sizes, strict=True) if n.isidentifier()
            }
        return swapped_pattern(self._pattern), program.output_shapes, tuple(sizes.items()), None

    def _backward(
        self, gradients: Sequence[Any], inputs: Sequence[Any], out_sharding: Any
    ) -> list[Any]:
        shardings = as_shardings(out_sharding, {})
        if inputs:
            like_inputs = tuple(map(gradient_sharding, self._checked(inputs, self._shapes)))
            shardings = like_inputs if shardings is None else shardings
        arrays = self._checked(gradients, self._runner.program.output_shapes)
        return runner_for(MultiArrayProgram.transposed, (self._runner.program,), shardings)(arrays)


class SplitPlan(_PartsPlan):
    """A split worked out for one input shape. Make one with `jrs.plan.split`."""

    _make_program, _planner = split_program, plan_split

    @property
    def input_shape(self) -> Shape:
        """The one shape this plan takes."""
        return self.input_shapes[0]

    @property
    def inverse(self) -> "ConcatPlan":
        """The plan that joins the parts again. There is none if a part was repeated."""
        return ConcatPlan(*self._opposite())

    @overload
    def __call__(self, x: jax.Array) -> tuple[jax.Array, ...]: ...
    @overload
    def __call__(self, x: NumPyArray) -> tuple[NumPyArray, ...]: ...
    def __call__(self, x: Array) -> tuple[Array, ...]:
        """The parts of `x`, an array of `input_shape`."""
        return tuple(self._runner(self._checked([x], self._shapes)))

    @overload
    def backward(  # type: ignore[overload-overlap]
        self, g: Sequence[NumPyArray], x: NumPyArray | None = None
    ) -> NumPyArray: ...
    @overload
    def backward(
        self, g: Sequence[Array], x: Array | None = None, *, out_sharding: OutSharding = None
    ) -> jax.Array: ...
    def backward(
        self, g: Sequence[Array], x: Array | None = None, *, out_sharding: OutSharding = None
    ) -> Array:
        """The handwritten gradient, given one in `g` for each part. It is sharded like `x`."""
        if not isinstance(g, tuple | list):
            raise ShapeError(f"{self} takes its gradients as one tuple: backward((g0, g1, ...)).")
        (gradient,) = self._backward([g], [] if x is None else [x], out_sharding)
        return gradient


class ConcatPlan(_PartsPlan):
    """A concatenation worked out for its operands' shapes. Make one with `jrs.plan.concat`."""

    _make_program, _planner = concat_program, plan_concat

    @property
    def output_shape(self) -> Shape:
        """The shape it returns."""
        return self.output_shapes[0]

    @property
    def inverse(self) -> SplitPlan:
        """The plan that gives the operands back. There is none if one was repeated."""
        return SplitPlan(*self._opposite())

    @overload
    def __call__(self, *operands: NumPyArray) -> NumPyArray: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, *operands: Array) -> jax.Array: ...
    def __call__(self, *operands: Array) -> Array:
        """Join `operands`, which are arrays of `input_shapes`."""
        return self._runner(self._checked(operands, self._shapes, _ready_to_concat))[0]

    @overload
    def backward(self, g: NumPyArray, *operands: NumPyArray) -> tuple[NumPyArray, ...]: ...  # type: ignore[overload-overlap]
    @overload
    def backward(
        self, g: Array, *operands: Array, out_sharding: Shardings = None
    ) -> tuple[jax.Array, ...]: ...
    def backward(
        self, g: Array, *operands: Array, out_sharding: Shardings = None
    ) -> tuple[Array, ...]:
        """The handwritten gradient for each operand. If they are given, it is sharded like them."""
        return tuple(self._backward([g], operands, out_sharding))
