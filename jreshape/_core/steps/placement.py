"""The step that an `out_sharding` adds."""

from collections.abc import Hashable
from dataclasses import dataclass

from ..arguments import Sizes
from ..diagram import Stage
from .base import Axes, AxisByAxis, Step, Steps


@dataclass(frozen=True)
class Placement(AxisByAxis):
    """Shards the array. The steps since the previous `Placement` may move data between devices."""

    input_shape: Sizes
    sharding: Hashable
    names: tuple[str, ...] = ()
    moves_data = False

    @property
    def output_shape(self) -> Sizes:
        return self.input_shape

    def transposed(self) -> Steps:
        return ()  # a gradient is laid out like the input, not like the result

    def inverse(self) -> Steps:
        return ()

    def on_mask(self, varying: Axes) -> Steps:
        return ()

    def fused_after(self, earlier: Step) -> None:
        return None

    def notes(self) -> list[str]:
        return []

    def stages(self) -> list[Stage]:
        return []


def with_out_sharding(steps: Steps, sharding: Hashable) -> Steps:
    """The steps followed by this sharding, which replaces any sharding that they ended in."""
    if sharding is None:
        return steps
    kept = steps[:-1] if isinstance(steps[-1], Placement) else steps
    return (*kept, Placement(steps[-1].output_shape, sharding))
