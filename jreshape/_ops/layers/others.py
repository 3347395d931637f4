"""The layers that have no plan, because their shapes depend on values or on a function."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeAlias, overload

import jax

from ..._core.arguments import as_integer
from ..._run.arrays import Array
from ..._run.placement import OutSharding
from ..bounded.bounds import BoundLike
from ..bounded.container import Bounded
from ..bounded.dynamic import OnError, as_dynamic_options, reshape_dynamic
from ..bounded.shape_tensors import ShapeTensor
from ..multi_array.batch_apply import apply_to_merged
from .base import Layer, Result, check_callable

_PyTree: TypeAlias = Any


@dataclass(eq=False, repr=False)
class ReshapeDynamic(Layer):
    """`jrs.reshape_dynamic` as a layer, called with `(x, shape)`. `shape` covers every axis.

    Args:
        bound: The largest size of each output axis. With it the result is a `Bounded`.
        on_error: "raise", or "mask" to turn a bad shape into `valid == False`.
        out_sharding: The result's sharding, even if data has to move between devices.

    Raises:
        ShapeError: For a bad setting, or when called with a shape that does not fit.
    """

    bound: BoundLike | None = None
    on_error: OnError = "raise"
    _: KW_ONLY
    out_sharding: OutSharding = None

    def _checked_settings(self) -> dict[str, Any]:
        return {"bound": as_dynamic_options(self.bound, self.on_error)[0]}

    @overload
    def __call__(self, x: jax.Array, shape: ShapeTensor) -> jax.Array | Bounded[jax.Array]: ...
    @overload
    def __call__(self, x: Array | Bounded, shape: ShapeTensor) -> Array | Bounded: ...
    @overload
    def __call__(self, x: _PyTree, shape: ShapeTensor) -> _PyTree: ...
    def __call__(self, x: _PyTree, shape: ShapeTensor) -> _PyTree:
        """Reshape `x` to the sizes in the tensor `shape`."""
        return reshape_dynamic(
            x, shape, bound=self.bound, on_error=self.on_error, out_sharding=self.out_sharding
        )


@dataclass(eq=False, repr=False)
class BatchApply(Layer, Generic[Result]):
    """`jrs.batch_apply` as a layer. Its only parameters and state are those of `fn`.

    Args:
        fn: A module or a function that expects one batch axis.
        ndim: The number of batch axes that the layer is called with.

    Raises:
        ShapeError: For a bad setting, or when called on arrays that differ in their batch axes.
    """

    fn: Callable[..., Result]
    ndim: int = 2

    def _checked_settings(self) -> dict[str, Any]:
        check_callable(self, self.fn)
        return {"ndim": as_integer(self.ndim, "ndim", 1)}

    def __call__(self, *args: Any, **kwargs: Any) -> Result:
        """Call `fn` with these `args` and `kwargs`, their batch axes merged."""
        return apply_to_merged(self.fn, self.ndim, args, kwargs)
