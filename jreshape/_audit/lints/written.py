"""An operand's shape and names, as a lint's message shows them."""

from typing import NamedTuple

from ..._core.arguments import Sizes
from ..axes.factors import Origin, described, stretch_origin
from ..reading.graph import Node, Value


class Written(NamedTuple):
    """An operand as the user wrote it, before JAX broadcast it."""

    shape: Sizes
    text: str

    @classmethod
    def of(cls, value: Value, node: Node, skipped: int = 0) -> "Written":
        kept = [
            (1, (axis[0].prototype,)) if origin else (size, axis)
            for size, axis in zip(value.shape[skipped:], value.axes[skipped:], strict=True)
            if (origin := stretch_origin(axis, node)) != Origin.PROMOTED
        ]
        shape = tuple(size for size, _ in kept)
        is_named = any(factor.label for _, axis in kept for factor in axis)
        return cls(shape, described([axis for _, axis in kept]) if is_named else str(shape))

    def __str__(self) -> str:
        return self.text
