"""`einsum` with whole words for names, groups of axes, and no silent broadcasting."""

from typing import Any, NamedTuple, SupportsIndex, TypeAlias, overload

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..._core.arguments import ShapeLike, as_input_shape
from ..._core.binding import as_named_sizes
from ..._core.errors import ShapeError
from ..._core.multi_array.contraction import einsum_program, gradient_program
from ..._core.shape import Shape
from ..._run.arrays import Array, NumPyArray, namespace
from ..._run.placement import OutSharding, as_sharding, gradient_sharding
from ..inputs.promotion import common_dtype, converted
from ..inputs.signatures import Tree
from ..verbs.patterns import option_or_size
from .common import MultiArrayPlan, Sharding, map_operands, operands_and_pattern_of, runner_for

Precision: TypeAlias = jax.lax.PrecisionLike | SupportsIndex
ResultType: TypeAlias = DTypeLike | SupportsIndex | None

_EXAMPLE = 'einsum(a, b, "i k, k j -> i j")'


class EinsumOptions(NamedTuple):
    precision: Any
    preferred_element_type: Any
    out_sharding: OutSharding


@overload
def einsum(  # type: ignore[overload-overlap]
    *operands_and_pattern: NumPyArray | str,
    precision: Precision = None,
    preferred_element_type: ResultType = None,
    out_sharding: Sharding = None,
    **sizes: SupportsIndex,
) -> NumPyArray: ...
@overload
def einsum(
    *operands_and_pattern: Array | str,
    precision: Precision = None,
    preferred_element_type: ResultType = None,
    out_sharding: Sharding = None,
    **sizes: SupportsIndex,
) -> jax.Array: ...
@overload
def einsum(
    tree: Tree,
    /,
    *operands_and_pattern: Tree | Array | str,
    precision: Precision = None,
    preferred_element_type: ResultType = None,
    out_sharding: Sharding = None,
    **sizes: SupportsIndex,
) -> Tree: ...
def einsum(
    *operands_and_pattern: Any,
    precision: Precision = None,
    preferred_element_type: ResultType = None,
    out_sharding: Sharding = None,
    **sizes: SupportsIndex,
) -> Any:
    """Multiply arrays, and sum over the axes that the result does not name.

    A name has one size in all operands: an axis of size 1 never stretches. Only the axes of a
    `...` broadcast, as in NumPy.

    Args:
        *operands_and_pattern: The arrays, and then the pattern, with commas between operands.
            Parentheses split an operand's axis or merge the result's. Pytrees are contracted leaf
            by leaf, and an operand that is an array is used with every leaf.
        precision: As in `jax.numpy.einsum`.
        preferred_element_type: The dtype to accumulate in and to return.
        out_sharding: The result's sharding. It is needed if the operands' shardings conflict.
        **sizes: The sizes that the groups need.

    Raises:
        PatternError: If the pattern is malformed, or the operands do not fit it or each other.
        ShardingError: If data would move between devices, other than for a sum over them.

    >>> q = k = jnp.zeros((2, 10, 768))
    >>> jrs.einsum(q, k, "b t (h d), b s (h d) -> b h t s", h=12).shape
    (2, 12, 10, 10)
    """
    operands, pattern = operands_and_pattern_of(operands_and_pattern, sizes, _EXAMPLE)
    *options, sharding = as_einsum_options(precision, preferred_element_type, out_sharding, sizes)
    given = as_named_sizes(sizes, pattern)

    def contract(arrays: list[Array]) -> list[Array]:
        arguments = pattern, tuple([x.shape for x in arrays]), given, *options
        return runner_for(einsum_program, arguments, sharding)(_with_a_common_dtype(arrays))

    return map_operands("einsum", contract, operands)[0]


def plan_einsum(
    *shapes_and_pattern: ShapeLike | str,
    precision: Precision = None,
    preferred_element_type: ResultType = None,
    out_sharding: Sharding = None,
    **sizes: SupportsIndex,
) -> "EinsumPlan":
    """The plan of `jrs.einsum`, for one shape of each operand.

    Args:
        *shapes_and_pattern: The operands' shapes, and then the pattern.
        precision: As in `jax.numpy.einsum`.
        preferred_element_type: The dtype to accumulate in and to return.
        out_sharding: The result's sharding.
        **sizes: The sizes that the groups need.

    Raises:
        PatternError: If the pattern is malformed, or the shapes do not fit it or each other.

    >>> print(jrs.plan.einsum((8, 3), (3, 5), "b i, i o -> b o"))
    einsum (b=8, i=3), (i=3, o=5) -> (b=8, o=5)
    """
    shapes, pattern = operands_and_pattern_of(shapes_and_pattern, sizes, _EXAMPLE)
    options = as_einsum_options(precision, preferred_element_type, out_sharding, sizes)._asdict()
    sharding, given = options.pop("out_sharding"), as_named_sizes(sizes, pattern)
    return EinsumPlan(
        pattern, tuple(map(as_input_shape, shapes)), given, sharding, tuple(options.items())
    )


class EinsumPlan(MultiArrayPlan):
    """An einsum worked out for its operands' shapes. Make one with `jrs.plan.einsum`.

    Like a `Plan` it is a hashable, picklable value with a backward rule and a picture. It has
    several inputs, so it has no inverse and does not compose.
    """

    _make_program, _planner = einsum_program, plan_einsum

    @property
    def output_shape(self) -> Shape:
        """The shape it returns."""
        return self.output_shapes[0]

    @overload
    def __call__(self, *operands: NumPyArray) -> NumPyArray: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, *operands: Array) -> jax.Array: ...
    def __call__(self, *operands: Array) -> Array:
        """Contract `operands`, which are arrays of `input_shapes`.

        Raises:
            ShapeError: If an operand has another shape.
        """
        return self._runner(_with_a_common_dtype(self._checked(operands, self._shapes)))[0]

    @overload
    def backward(self, g: NumPyArray, *operands: NumPyArray) -> tuple[NumPyArray, ...]: ...  # type: ignore[overload-overlap]
    @overload
    def backward(self, g: Array, *operands: Array) -> tuple[jax.Array, ...]: ...
    def backward(self, g: Array, *operands: Array) -> tuple[Array, ...]:
        """The handwritten gradient for each of the `operands`, given `g` for the output.

        Raises:
            ShapeError: If `g` or an operand has another shape.
        """
        g, *arrays = self._checked((g, *operands), (self.output_shape, *self._shapes))
        xp, gradients = namespace(g, *arrays), []
        for position, x in enumerate(arrays):
            key = self._runner.program, position
            runner = runner_for(gradient_program, key, gradient_sharding(x))
            constants = [
                (xp.eye if len(shape) == 2 else xp.ones)(shape[0], dtype=g.dtype)
                for shape in runner.program.input_shapes[len(arrays) :]
            ]
            with jax.numpy_dtype_promotion("standard"):
                (gradient,) = runner([g, *arrays[:position], *arrays[position + 1 :], *constants])
            is_inexact = jnp.issubdtype(x.dtype, jnp.inexact)
            gradients.append(converted(gradient, x.dtype) if is_inexact else gradient)
        return tuple(gradients)


def as_einsum_options(
    precision: Any, result_type: Any, out_sharding: Any, sizes: dict[str, Any]
) -> EinsumOptions:
    if precision is None and result_type is None and out_sharding is None:
        return _DEFAULTS
    if not isinstance(precision, jax.lax.Precision):
        precision = option_or_size("precision", precision, None, sizes)
    if isinstance(precision, str) and precision not in jax.lax.DotAlgorithmPreset.__members__:
        try:
            jax.lax.Precision(precision)
        except ValueError:
            raise ShapeError(
                f'precision must be one that JAX has, such as "highest"; got {precision!r}.'
            ) from None
    result_type = option_or_size("preferred_element_type", result_type, None, sizes)
    try:
        result_type = None if result_type is None else jax.numpy.dtype(result_type)
    except TypeError:
        raise ShapeError(f"preferred_element_type must be a dtype, got {result_type!r}.") from None
    return EinsumOptions(
        tuple(precision) if isinstance(precision, list) else precision,
        result_type,
        as_sharding(option_or_size("out_sharding", out_sharding, None, sizes)),
    )


_DEFAULTS = EinsumOptions(None, None, None)


def _with_a_common_dtype(arrays: list[Array]) -> list[Array]:
    """The same arrays, or an error if no dtype holds them all."""
    if len({x.dtype for x in arrays}) > 1:
        common_dtype(arrays, "multiply")
    return arrays
