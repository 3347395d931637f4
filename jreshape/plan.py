"""The verbs' planners. Each takes a shape in place of the array, and returns a `Plan`."""

from ._ops import verbs as _verbs
from ._ops.multi_array.einsum import plan_einsum as einsum
from ._ops.multi_array.parts import plan_concat as concat
from ._ops.multi_array.parts import plan_split as split
from ._ops.plans.plan import Plan
from ._ops.verbs.reshapes import plan_reshape as reshape
from ._publishing import publish as _publish

broadcast_to = _verbs.broadcast_to.planner
depth_to_space = _verbs.depth_to_space.planner
flatten = _verbs.flatten.planner
rearrange = _verbs.rearrange.planner
reduce = _verbs.reduce.planner
repeat = _verbs.repeat.planner
space_to_depth = _verbs.space_to_depth.planner
unflatten = _verbs.unflatten.planner
windows = _verbs.windows.planner

__all__ = [
    "Plan",
    "broadcast_to",
    "concat",
    "depth_to_space",
    "einsum",
    "flatten",
    "rearrange",
    "reduce",
    "repeat",
    "reshape",
    "space_to_depth",
    "split",
    "unflatten",
    "windows",
]

_publish(globals())
