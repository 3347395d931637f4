"""The layers that take a pattern but have no `plan` method: `Apply`, `CheckShape`, `Einsum`."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, SupportsIndex, TypeVar, overload

import jax
from jax.typing import DTypeLike

from ..._core.binding import NamedSizes, check_shapes, parse_operands
from ..._core.errors import PatternError
from ..._core.multi_array.apply import parse_apply
from ..._core.multi_array.contraction import parse_einsum
from ..._core.parsing import as_pattern
from ..._run.arrays import Array, NumPyArray
from ..._run.placement import OutSharding
from ..inputs.operands import as_array
from ..inputs.signatures import Tree
from ..multi_array.apply import apply, check_brackets
from ..multi_array.einsum import as_einsum_options, einsum
from .base import Layer, Result, check_callable
from .derived import taking_sizes

_First = TypeVar("_First")


@dataclass(eq=False, repr=False, init=False)
class Apply(Layer, Generic[Result]):
    """`jrs.apply` as a layer of one operand. Its only parameters and state are those of `fn`.

    Args:
        fn: A function or a module. With brackets in the pattern, all calls share its weights.
        pattern: The input's axes, with brackets around those that `fn` is written for. `->` and
            the result's axes follow, unless they are the same.
        out_sharding: The result's sharding.
        **sizes: The sizes that the groups need.

    Raises:
        ShapeError: For a bad setting, or when called on a shape that does not fit the pattern.
    """

    fn: Callable[..., Result]
    pattern: str
    _: KW_ONLY
    sizes: NamedSizes = ()
    out_sharding: OutSharding = None

    @taking_sizes
    def __init__(
        self,
        fn: Callable[..., Result],
        pattern: str,
        *,
        out_sharding: OutSharding | SupportsIndex = None,
        **sizes: SupportsIndex,
    ) -> None: ...

    def _checked_settings(self) -> dict[str, Any]:
        check_callable(self, self.fn)
        operands, _ = parse_apply(as_pattern(self.pattern), self.sizes)
        check_brackets(self.fn, self.pattern)
        if len(operands) > 1:
            raise PatternError(
                f"Apply takes one operand, but {self.pattern!r} has {len(operands)}. "
                "For several, call jrs.apply."
            )
        return {}

    @overload
    def __call__(self, x: Array) -> Result: ...
    @overload
    def __call__(self, x: Tree) -> Tree: ...
    def __call__(self, x: Any) -> Any:
        """Apply `fn` to `x`: an array, or a pytree of them."""
        keywords: dict[str, Any] = {"out_sharding": self.out_sharding, **dict(self.sizes)}
        return apply(self.fn, x, self.pattern, **keywords)


@dataclass(eq=False, repr=False, init=False)
class CheckShape(Layer):
    """Pass the inputs on, or raise as `jrs.check_shapes` does. Several come back as a tuple.

    Args:
        pattern: The axes of each input, with commas between inputs.
        **sizes: Sizes that some names must have.

    Raises:
        PatternError: For a malformed pattern, or when called on shapes that do not fit it.
    """

    pattern: str
    _: KW_ONLY
    sizes: NamedSizes = ()

    @taking_sizes
    def __init__(self, pattern: str, **sizes: SupportsIndex) -> None: ...

    def _checked_settings(self) -> dict[str, Any]:
        parse_operands(as_pattern(self.pattern), self.sizes)
        return {}

    @overload
    def __call__(self, x: _First, /) -> _First: ...
    @overload
    def __call__(self, x: _First, second: _First, /, *others: _First) -> tuple[_First, ...]: ...
    def __call__(self, x: Any, *others: Any) -> Any:
        """Check the shapes of `x` and the `others`, and return them."""
        # A layer is given data, so a number is a scalar here and never a shape.
        arrays = [a if a is None or hasattr(a, "shape") else as_array(a) for a in (x, *others)]
        check_shapes(self.pattern, *arrays, **dict(self.sizes))
        return (x, *others) if others else x


@dataclass(eq=False, repr=False, init=False)
class Einsum(Layer):
    """`jrs.einsum` as a layer, called with the operands. Unlike Flax's, it has no weights.

    Args:
        pattern: The axes of each operand, with commas between them, then `->` and the result's.
        precision: As in `jax.numpy.einsum`.
        preferred_element_type: The dtype to accumulate in and to return.
        out_sharding: The result's sharding.
        **sizes: The sizes that the groups need.

    Raises:
        PatternError: For a malformed pattern, or when called on operands that do not fit it.
    """

    pattern: str
    _: KW_ONLY
    sizes: NamedSizes = ()
    precision: jax.lax.PrecisionLike = None
    preferred_element_type: DTypeLike | None = None
    out_sharding: OutSharding = None

    @taking_sizes
    def __init__(
        self,
        pattern: str,
        *,
        precision: jax.lax.PrecisionLike | SupportsIndex = None,
        preferred_element_type: DTypeLike | SupportsIndex | None = None,
        out_sharding: OutSharding | SupportsIndex = None,
        **sizes: SupportsIndex,
    ) -> None: ...

    def _checked_settings(self) -> dict[str, Any]:
        parse_einsum(as_pattern(self.pattern), self.sizes)
        options = self.precision, self.preferred_element_type, self.out_sharding
        return as_einsum_options(*options, {})._asdict()

    @overload
    def __call__(self, *operands: NumPyArray) -> NumPyArray: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, *operands: Array) -> jax.Array: ...
    def __call__(self, *operands: Array) -> Array:
        """Contract the `operands`."""
        keywords: dict[str, Any] = {
            "precision": self.precision,
            "preferred_element_type": self.preferred_element_type,
            "out_sharding": self.out_sharding,
        }
        return einsum(*operands, self.pattern, **keywords | dict(self.sizes))
