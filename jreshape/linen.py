"""The layers as Flax Linen modules. They have no parameters and no state of their own."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias

from flax import linen as nn
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from ._core.operations import Reducer
from ._core.remainders import RemainderByName
from ._ops import layers
from ._ops.layers.base import Result
from ._run.placement import OutSharding

__all__ = [
    "Apply",
    "BatchApply",
    "BroadcastTo",
    "CheckShape",
    "DepthToSpace",
    "Einsum",
    "Flatten",
    "Rearrange",
    "Reduce",
    "Repeat",
    "Reshape",
    "ReshapeDynamic",
    "SpaceToDepth",
    "Windows",
]


class _Module(nn.Module):
    def __init_subclass__(cls, **options: Any) -> None:
        # Linen wraps only the methods that a class defines itself, and generates an __init__ if the
        # class defines none. So copy the inherited ones into each subclass, including those that
        # nn.vmap and nn.remat create.
        cls.__call__ = cls.__call__  # type: ignore[method-assign]
        if "sizes" in cls.__dataclass_fields__:
            cls.__init__ = cls.__init__  # type: ignore[method-assign]
        super().__init_subclass__(**options)


# Type hints cannot add Linen's `name` and `parent` to a verb's parameters, so the layers that take
# sizes spell out their signatures. Any keyword given an integer is the size of an axis.
_Name: TypeAlias = str | SupportsIndex | None
_Parent: TypeAlias = nn.Module | SupportsIndex | None
_Sharding: TypeAlias = OutSharding | SupportsIndex


class Apply(layers.Apply[Result], _Module):
    __doc__ = layers.Apply.__doc__
    if TYPE_CHECKING:

        def __init__(
            self,
            fn: Callable[..., Result],
            pattern: str,
            *,
            out_sharding: _Sharding = None,
            name: _Name = None,
            parent: _Parent = ...,
            **sizes: SupportsIndex,
        ) -> None: ...


class BatchApply(layers.BatchApply[Result], _Module):
    __doc__ = layers.BatchApply.__doc__


class BroadcastTo(layers.BroadcastTo, _Module):
    __doc__ = layers.BroadcastTo.__doc__


class CheckShape(layers.CheckShape, _Module):
    __doc__ = layers.CheckShape.__doc__
    if TYPE_CHECKING:

        def __init__(
            self, pattern: str, *, name: _Name = None, parent: _Parent = ..., **sizes: SupportsIndex
        ) -> None: ...


class DepthToSpace(layers.DepthToSpace, _Module):
    __doc__ = layers.DepthToSpace.__doc__


class Einsum(layers.Einsum, _Module):
    __doc__ = layers.Einsum.__doc__
    if TYPE_CHECKING:

        def __init__(
            self,
            pattern: str,
            *,
            precision: PrecisionLike | SupportsIndex = None,
            preferred_element_type: DTypeLike | SupportsIndex | None = None,
            out_sharding: _Sharding = None,
            name: _Name = None,
            parent: _Parent = ...,
            **sizes: SupportsIndex,
        ) -> None: ...


class Flatten(layers.Flatten, _Module):
    __doc__ = layers.Flatten.__doc__


class Rearrange(layers.Rearrange, _Module):
    __doc__ = layers.Rearrange.__doc__
    if TYPE_CHECKING:

        def __init__(
            self,
            pattern: str,
            *,
            remainder: RemainderByName | SupportsIndex = "error",
            out_sharding: _Sharding = None,
            name: _Name = None,
            parent: _Parent = ...,
            **sizes: SupportsIndex,
        ) -> None: ...


class Reduce(layers.Reduce, _Module):
    __doc__ = layers.Reduce.__doc__
    if TYPE_CHECKING:

        def __init__(
            self,
            pattern: str,
            reduction: Reducer,
            *,
            remainder: RemainderByName | SupportsIndex = "error",
            out_sharding: _Sharding = None,
            name: _Name = None,
            parent: _Parent = ...,
            **sizes: SupportsIndex,
        ) -> None: ...


class Repeat(layers.Repeat, _Module):
    __doc__ = layers.Repeat.__doc__
    if TYPE_CHECKING:

        def __init__(
            self,
            pattern: str,
            *,
            out_sharding: _Sharding = None,
            name: _Name = None,
            parent: _Parent = ...,
            **sizes: SupportsIndex,
        ) -> None: ...


class Reshape(layers.Reshape, _Module):
    __doc__ = layers.Reshape.__doc__


class ReshapeDynamic(layers.ReshapeDynamic, _Module):
    __doc__ = layers.ReshapeDynamic.__doc__


class SpaceToDepth(layers.SpaceToDepth, _Module):
    __doc__ = layers.SpaceToDepth.__doc__


class Windows(layers.Windows, _Module):
    __doc__ = layers.Windows.__doc__
