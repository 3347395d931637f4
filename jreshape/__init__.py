"""The shape layer of JAX: reshapes, named axes and broadcast checks, with inverses and gradients.

Layers are in `jreshape.nnx` and `jreshape.linen`, which this module does not import.
PYTEST_DONT_REWRITE, or pytest would warn where this was imported before it started.
"""

from typing import TYPE_CHECKING

from . import plan
from ._checks.backward import check_backward
from ._core.binding import check_shapes, parse_shape
from ._core.broadcasting import broadcast_shapes, can_broadcast, check_broadcast
from ._core.errors import PatternError, ShapeError, ShardingError
from ._core.inference import infer_shape
from ._core.remainders import Pad
from ._core.shape import Shape
from ._ops.bounded.container import Bounded
from ._ops.bounded.dynamic import reshape_dynamic, reshape_dynamic_backward
from ._ops.inputs.operands import asnumpy
from ._ops.multi_array.apply import apply
from ._ops.multi_array.batch_apply import batch_apply
from ._ops.multi_array.einsum import EinsumPlan, einsum
from ._ops.multi_array.packed_trees import PackedTree
from ._ops.multi_array.packing import pack, unpack
from ._ops.multi_array.parts import concat, split
from ._ops.plans.plan import Plan
from ._ops.verbs import (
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
    windows,
)
from ._ops.verbs.batches import merge_batch, microbatch, split_batch
from ._publishing import publish as _publish
from ._run.plain import plain
from ._weights.weight_map import WeightMap

if TYPE_CHECKING:
    from ._audit.audit import audit
    from ._audit.reading.naming import named
    from ._checks.flow.check import check_flow
    from ._checks.same.check import check_same
    from ._checks.same.patterns import find_pattern
else:
    # These are imported on first use, each by itself: most programs use none, and the checks need
    # private names of JAX.
    _LAZY_FUNCTIONS = {
        "audit": "._audit.audit",
        "named": "._audit.reading.naming",
        "check_same": "._checks.same.check",
        "find_pattern": "._checks.same.patterns",
        "check_flow": "._checks.flow.check",
        "load_ipython_extension": "._audit.watching.notebook",
        "unload_ipython_extension": "._audit.watching.notebook",
    }

    def __getattr__(name: str) -> object:
        if name in _LAZY_FUNCTIONS:
            from ._internals.versions import load_check

            globals()[name] = load_check(_LAZY_FUNCTIONS[name], name)
            _publish(globals())
            return globals()[name]
        if name in ("Report", "Finding", "ShapeStep", "Collective", "Place"):  # in pickles
            from ._audit.reporting import report

            return getattr(report, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Bounded",
    "EinsumPlan",
    "PackedTree",
    "Pad",
    "PatternError",
    "Plan",
    "Shape",
    "ShapeError",
    "ShardingError",
    "WeightMap",
    "apply",
    "asnumpy",
    "audit",
    "batch_apply",
    "broadcast_shapes",
    "broadcast_to",
    "can_broadcast",
    "check_backward",
    "check_broadcast",
    "check_flow",
    "check_same",
    "check_shapes",
    "concat",
    "depth_to_space",
    "einsum",
    "find_pattern",
    "flatten",
    "infer_shape",
    "merge_batch",
    "microbatch",
    "named",
    "pack",
    "parse_shape",
    "plain",
    "plan",
    "rearrange",
    "reduce",
    "repeat",
    "reshape",
    "reshape_dynamic",
    "reshape_dynamic_backward",
    "space_to_depth",
    "split",
    "split_batch",
    "unbroadcast",
    "unflatten",
    "unpack",
    "windows",
]

EinopsError = ShapeError  # for `import jreshape as einops`

_publish(globals())
__path__.append(f"{__path__[0]}/_old_paths")  # Only a pickle of 0.1.0 imports what is there.
