"""The shape layer of JAX: reshapes, named axes and broadcast checks, with inverses and gradients.

Layers are in `jreshape.nnx` and `jreshape.linen`, which this module does not import.
"""

from typing import TYPE_CHECKING

from . import plan
from .algebra.binding import check_shapes, parse_shape
from .algebra.broadcasting import broadcast_shapes, can_broadcast, check_broadcast
from .algebra.errors import PatternError, ShapeError, ShardingError
from .algebra.inference import infer_shape
from .algebra.shape import Shape
from .arrays.batches import merge_batch, microbatch, split_batch
from .arrays.bounded import Bounded
from .arrays.checking import check_backward
from .arrays.dynamic import reshape_dynamic, reshape_dynamic_backward
from .arrays.packing import pack, unpack
from .arrays.plans import Plan
from .arrays.verbs import (
    broadcast_to,
    depth_to_space,
    flatten,
    rearrange,
    reduce,
    repeat,
    reshape,
    space_to_depth,
    unbroadcast,
    unflatten,
)

if TYPE_CHECKING:
    from .analysis.audit import audit
else:

    def __getattr__(name: str) -> object:
        if name != "audit":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .analysis.audit import audit  # on first use: it needs jax.extend, which is slow

        return audit

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Bounded",
    "PatternError",
    "Plan",
    "Shape",
    "ShapeError",
    "ShardingError",
    "audit",
    "broadcast_shapes",
    "broadcast_to",
    "can_broadcast",
    "check_backward",
    "check_broadcast",
    "check_shapes",
    "depth_to_space",
    "flatten",
    "infer_shape",
    "merge_batch",
    "microbatch",
    "pack",
    "parse_shape",
    "plan",
    "rearrange",
    "reduce",
    "repeat",
    "reshape",
    "reshape_dynamic",
    "reshape_dynamic_backward",
    "space_to_depth",
    "split_batch",
    "unbroadcast",
    "unflatten",
    "unpack",
]
