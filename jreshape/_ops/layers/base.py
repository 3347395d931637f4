"""What all layers share: settings that are checked once and then stay as they are."""

import re
from dataclasses import FrozenInstanceError, dataclass, fields
from functools import partial
from typing import Any, SupportsIndex, TypeVar

from ..._core.errors import ShapeError
from ..._run.placement import as_sharding

Result = TypeVar("Result")  # of the function that a layer wraps


class FrozenLayerError(ShapeError, FrozenInstanceError):
    """An attempt to change a layer's settings."""


# No generated `__eq__` or `__repr__`: Linen writes its own, and NNX compares by identity.
@dataclass(eq=False, repr=False)
class Layer:
    def __post_init__(self) -> None:
        as_sharding(getattr(self, "out_sharding", None))
        vars(self).update(self._checked_settings())
        getattr(super(), "__post_init__", lambda: None)()  # Linen's, which binds the module

    def _checked_settings(self) -> dict[str, Any]:
        """Validate all settings, and return the canonical values of those that need converting."""
        raise NotImplementedError

    def _would_change(self, name: str, value: Any) -> bool:
        """Whether the assignment would change a setting, or the size of an axis of the pattern."""
        state = vars(self)
        if name in self.__dataclass_fields__:
            # NNX assigns every field when it rebuilds a layer, but to an empty object, so a first
            # assignment is allowed. Linen sets `name` and `parent` later, and users may replace
            # `fn`.
            is_set = name in state and name not in ("name", "parent", "fn")
            return is_set and state[name] is not value and state[name] != value
        is_axis = "sizes" in state and name in re.findall(r"\w+", state.get("pattern", ""))
        return is_axis and dict(state["sizes"]).get(name) != value

    def __setattr__(self, name: str, value: Any) -> None:
        if self._would_change(name, value):
            raise FrozenLayerError(
                f"cannot set `{name}`: the settings of a {type(self).__name__} are checked when it "
                "is made, and are then fixed. Make a new layer."
            )
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickle as a call of the public class, so that none of Flax's internals are stored."""
        if type(self).__module__ not in ("jreshape.nnx", "jreshape.linen"):
            return super().__reduce_ex__(protocol)  # a subclass may hold anything
        settings = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "parent"}
        return partial(type(self), **settings), ()


def check_callable(layer: Layer, fn: object) -> None:
    if not callable(fn):
        raise ShapeError(f"{type(layer).__name__} takes a function, got a {type(fn).__name__}.")
