"""`Reshape`, `Flatten` and `BroadcastTo`: the layers whose sizes describe one example."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, NoReturn, cast

import jax
import numpy as np

from ..._core.arguments import ShapeLike, Sizes, as_choice, as_integer, as_shape
from ..._core.errors import ShapeError
from ..._core.inference import check_wildcard, split_batch_axes
from ..._core.symbolic import same_shape
from ..._internals.tracers import is_mapped, unmappable_identity
from ..._run.arrays import Array, is_tracer
from ..._run.placement import OutSharding
from ..._run.plain import allows_own_primitives
from ..inputs.signatures import array_method
from ..inputs.trees import map_arrays
from ..plans.plan import Plan
from ..verbs.reshapes import (
    ORDERS,
    Order,
    as_axis_names,
    broadcast_to_plan,
    flatten_plan,
    plan_reshape,
    reshape_plan,
)
from .base import Layer


@dataclass(frozen=True)
class _BatchAxisGuess:
    """A layer's guess at the batch axis. A printed jaxpr shows only the layer's name."""

    layer: str
    refusal: str = field(repr=False)


@dataclass(eq=False, repr=False)
class ExampleLayer(Layer):
    """A layer that describes one example. By default it assumes that axis 0 is the batch."""

    _: KW_ONLY
    out_sharding: OutSharding = None

    def plan(self, input_shape: ShapeLike) -> Plan:
        """The plan for `input_shape`, batch included, with its inverse and its backward rule.

        Raises:
            ShapeError: If the layer does not take that shape.
        """
        shape = as_shape(input_shape, "the input shape")
        batch_dims = self._stated_batch_dims(shape)
        return self._plan(shape, 1 if batch_dims is None else batch_dims)

    @array_method
    def __call__(self, x: Any) -> Any:
        """Apply the layer to `x`: an array, or a pytree of them. A list is stacked first.

        Raises:
            ShapeError: If the layer does not take its shape, or would have to guess under `vmap`.
            ShardingError: If data would move between devices without `out_sharding`.
        """
        if type(x) is np.ndarray or isinstance(x, jax.Array):
            return self._run(x)
        return map_arrays(type(self).__name__, self._run, x)

    def _stated_batch_dims(self, shape: Sizes) -> int | None:
        """How many axes of `shape` the settings say are batch, or None if they do not say."""
        raise NotImplementedError

    def _plan(self, shape: Sizes, batch_dims: int) -> Plan:
        raise NotImplementedError

    def _setting_for_one_example(self, shape: Sizes) -> str:
        return "batch_dims=0"

    def _run(self, x: Array) -> Array:
        batch_dims = self._stated_batch_dims(x.shape)
        if batch_dims is None:
            batch_dims = 1
            if is_tracer(x) and self._fits(x.shape, 0):
                x = _refuse_vmap(x, self._guess(x.shape))
        return self._plan(x.shape, batch_dims)._run(x)

    def _fits(self, shape: Sizes, batch_dims: int) -> bool:
        try:
            self._plan(shape, batch_dims)
        except ShapeError:
            return False
        return True

    def _guess(self, shape: Sizes) -> _BatchAxisGuess:
        layer = type(self).__name__
        refusal = (
            f"{layer} got shape {shape} under vmap, and cannot tell whether axis 0 is a batch. "
            f"If the input is one example, pass {self._setting_for_one_example(shape)}."
        )
        if self._fits(shape, 1):
            refusal += (
                " If it is a whole batch, as for each member of an ensemble, pass batch_dims=1."
            )
        refusal += (
            " JAX also applies vmap by itself, as in jacrev of odeint or cg, and in a cond whose "
            "predicate is mapped. The same settings help there."
        )
        return _BatchAxisGuess(layer, refusal)


@dataclass(eq=False, repr=False)
class Reshape(ExampleLayer):
    """Reshape each example.

    With neither `input_shape` nor `batch_dims` it keeps axis 0, as in Keras. Under `vmap` it then
    refuses an input that could also be one example.

    Args:
        output_shape: The shape of one example's result. One size may be -1.
        input_shape: The shape of one example. The input must end in it, and all axes before it
            are batch: none under `vmap`. The counts are then checked at construction.
        batch_dims: How many leading axes are batch.
        order: "C" for row-major or "F" for column-major, within each example.
        names: A label or None for each output axis, for descriptions, errors and pictures.
        out_sharding: The result's sharding, even if data has to move between devices.

    Raises:
        ShapeError: For a bad setting, or when called on a shape that does not fit the settings.
    """

    output_shape: ShapeLike
    _: KW_ONLY
    input_shape: ShapeLike | None = None
    batch_dims: int | None = None
    order: Order = "C"
    names: Iterable[str | None] | None = None

    # Format 1 stored a `batch_dims` that was ignored if `input_shape` was given. NNX can rebuild
    # such a layer without `__init__` or `__setstate__`, and this default keeps it ignored.
    _checks_batch_dims: ClassVar[bool] = False

    def _checked_settings(self) -> dict[str, Any]:
        target = as_shape(self.output_shape, "output_shape", -1)
        as_choice(self.order, "order", ORDERS)
        check_wildcard(target)
        names = None if self.names is None else as_axis_names(self.names, target)
        source = None if self.input_shape is None else as_shape(self.input_shape, "input_shape")
        if source is not None:
            plan_reshape(source, target, names=names)
        batch_dims = _as_count(self.batch_dims, "batch_dims", 0)
        return {
            "output_shape": target,
            "input_shape": source,
            "batch_dims": batch_dims,
            "names": names,
            "_checks_batch_dims": batch_dims is not None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Drop the `batch_dims` that format 1 stored, and ignored, if `input_shape` was given."""
        is_ignored = state.get("input_shape") is not None and "_checks_batch_dims" not in state
        vars(self).update(state | {"batch_dims": None} if is_ignored else state)

    def _stated_batch_dims(self, shape: Sizes) -> int | None:
        if not isinstance(example := self.input_shape, tuple):
            return self.batch_dims
        batch_dims = len(shape) - len(example)
        if batch_dims < 0 or not same_shape(shape[batch_dims:], example):
            raise ShapeError(
                f"Reshape({self.output_shape}, input_shape={example}) got shape {shape}, "
                f"which does not end in {example}."
            )
        if self._checks_batch_dims:
            _check_batch_dims(self.batch_dims, batch_dims, shape, f"input_shape={example}")
        return batch_dims

    def _setting_for_one_example(self, shape: Sizes) -> str:
        return f"input_shape={shape} or batch_dims=0"

    def _plan(self, shape: Sizes, batch_dims: int) -> Plan:
        target, names = cast(Sizes, self.output_shape), cast("tuple[str, ...]", self.names or ())
        return reshape_plan(
            shape, names, (target, batch_dims, self.order, "literal", self.out_sharding)
        )


@dataclass(eq=False, repr=False)
class Flatten(ExampleLayer):
    """Merge the axes of each example into one.

    With neither `last` nor `batch_dims` it keeps axis 0, as in Keras and PyTorch, and refuses an
    input that `vmap` maps.

    Args:
        last: How many of the last axes to merge. This is right with any batch, and under `vmap`.
        batch_dims: How many leading axes to keep.
        out_sharding: The result's sharding, even if data has to move between devices.

    Raises:
        ShapeError: For a bad setting, or when called on a shape that does not fit the settings.
    """

    _: KW_ONLY
    last: int | None = None
    batch_dims: int | None = None

    def _checked_settings(self) -> dict[str, Any]:
        return {
            "last": _as_count(self.last, "last", 1),
            "batch_dims": _as_count(self.batch_dims, "batch_dims", 0),
        }

    def _stated_batch_dims(self, shape: Sizes) -> int | None:
        if self.last is None:
            return self.batch_dims
        if len(shape) < self.last:
            raise ShapeError(
                f"Flatten(last={self.last}) needs a rank of at least {self.last}, "
                f"got shape {shape}."
            )
        _check_batch_dims(self.batch_dims, len(shape) - self.last, shape, f"last={self.last}")
        return len(shape) - self.last

    def _setting_for_one_example(self, shape: Sizes) -> str:
        return f"last={len(shape)} or batch_dims=0" if shape else "batch_dims=0"

    def _plan(self, shape: Sizes, batch_dims: int) -> Plan:
        _, example = split_batch_axes(shape, batch_dims)
        if not example:  # each one is a scalar
            return plan_reshape(shape, 1, batch_dims=batch_dims, out_sharding=self.out_sharding)
        return flatten_plan(shape, batch_dims, -1, self.out_sharding)


@dataclass(eq=False, repr=False)
class BroadcastTo(ExampleLayer):
    """Stretch each example, by NumPy's rule.

    Without `batch_dims` it keeps axis 0. Under `vmap` it then refuses an input that could also be
    one example.

    Args:
        output_shape: The shape of one example's result.
        batch_dims: How many leading axes are batch.
        out_sharding: The result's sharding. Each device then makes only its own copies.

    Raises:
        ShapeError: For a bad setting, or when called on examples that do not stretch to the shape.
    """

    output_shape: ShapeLike
    _: KW_ONLY
    batch_dims: int | None = None

    def _checked_settings(self) -> dict[str, Any]:
        return {
            "output_shape": as_shape(self.output_shape, "output_shape"),
            "batch_dims": _as_count(self.batch_dims, "batch_dims", 0),
        }

    def _stated_batch_dims(self, shape: Sizes) -> int | None:
        return self.batch_dims

    def _plan(self, shape: Sizes, batch_dims: int) -> Plan:
        return broadcast_to_plan(
            shape, cast(Sizes, self.output_shape), batch_dims, self.out_sharding
        )


def _as_count(value: Any, name: str, least: int) -> int | None:
    return None if value is None else as_integer(value, name, least)


def _check_batch_dims(stated: int | None, found: int, shape: Sizes, other_setting: str) -> None:
    if stated is not None and stated != found:
        raise ShapeError(
            f"with {other_setting}, the shape {shape} has {found} batch axes, but batch_dims is "
            f"{stated}. Leave batch_dims out to allow any number."
        )


def _refuse_vmap(x: jax.Array, guess: _BatchAxisGuess) -> jax.Array:
    """`x` itself, unless `vmap` maps it, even from outside a `jit`, `scan` or `remat`.

    A layer inside `jit` is traced once, for one example, and `vmap` later rewrites the jaxpr. So
    the guard has to be in the jaxpr: it is an identity primitive whose batching rule raises. A
    `custom_vmap` would break `linear_transpose`. Callers must use the result, or differentiation
    drops the guard as dead code.
    """
    if allows_own_primitives() and (guard := unmappable_identity(_refuse)):
        return guard(x, guess=guess)
    if is_mapped(x):  # A visible `vmap` can be refused with nothing in the jaxpr.
        _refuse(guess=guess)
    return x


def _refuse(*_: object, guess: _BatchAxisGuess) -> NoReturn:
    raise ShapeError(guess.refusal)
