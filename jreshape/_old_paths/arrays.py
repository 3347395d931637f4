"""`jreshape.arrays` of 0.1.0: the verbs, bounded arrays and plans."""

from math import prod
from typing import Any

import jreshape
from jreshape._old_paths import add_module, members_of

_VERBS = (
    "broadcast_to depth_to_space flatten rearrange reduce repeat reshape space_to_depth unflatten"
)
_MOVED = {
    "batches": "merge_batch microbatch split_batch",
    "bounded": "Bounded",
    "checking": "check_backward",
    "dynamic": "reshape_dynamic reshape_dynamic_backward",
    "packing": "pack unpack",
    "verbs": f"{_VERBS} unbroadcast",
}


def _plan(verb: str, steps: tuple[Any, ...], reduction: Any, out_sharding: Any) -> jreshape.Plan:
    """Load a plan of format 1, where reduction and sharding were fields of the plan, not steps."""
    plain = [_step(step, reduction) for step in steps]
    if out_sharding is not None:
        shape = tuple(prod(steps[-1].sizes[factor] for factor in axis) for axis in steps[-1].target)
        plain.append(
            {"kind": "placement", "input_shape": shape, "sharding": out_sharding, "names": ()}
        )
    plan = jreshape.Plan.__new__(jreshape.Plan)
    plan.__setstate__({"format": 2, "verbs": (verb,), "steps": tuple(plain)})
    return plan


def _step(step: Any, reduction: Any) -> dict[str, Any]:
    fields = {name: getattr(step, name) for name in ("sizes", "source", "target", "names")}
    regrouping = {"kind": "regrouping", **fields, "ellipsis": None}
    if reduction and set().union(*step.source).difference(*step.target):
        return {
            "kind": "reduction",
            "regrouping": regrouping,
            "reducer": reduction,
            "padding": None,
        }
    return regrouping


for _module, _names in _MOVED.items():
    add_module(f"{__name__}.{_module}", members_of(jreshape, _names))
add_module(f"{__name__}.planning", members_of(jreshape.plan, _VERBS))
add_module(f"{__name__}.plans", {"Plan": _plan})
