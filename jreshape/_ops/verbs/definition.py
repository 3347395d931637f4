"""`@verb` turns a planner, a function from a shape to a plan, into a function of arrays.

The planner has the verb's name, arguments and docstring. The verb gets those with `x` in place
of `input_shape`, and keeps the planner as `.planner` for `jrs.plan`.
"""

import inspect
import re
from collections.abc import Callable, Iterable
from functools import lru_cache, update_wrapper
from typing import Any, Concatenate, Protocol, cast

import jax
import numpy as np

from ..._core.arguments import ShapeLike, Sizes
from ..._core.remainders import Pad
from ..._run.arrays import Array
from ..inputs.operands import as_array, is_tree, stacked_tree
from ..inputs.signatures import ArrayFunction, Options
from ..inputs.trees import SharedSizes, map_leaves
from ..plans.plan import Plan

# A decorator. Validate arguments before the cache, where 4.0 and 4 are the same key.
cached_plans = lru_cache(maxsize=1024)

# Positional parameters of the pattern verbs. An axis may have one of these names too.
_POSITIONAL = ("pattern", "reduction")
_ESCAPED = {f"{name}_": name for name in _POSITIONAL}


class Verb(ArrayFunction[Options], Protocol[Options]):
    @property
    def planner(self) -> Callable[Concatenate[ShapeLike, Options], Plan]: ...


def verb(planner: Callable[Concatenate[ShapeLike, Options], Plan]) -> Verb[Options]:
    name, signature = planner.__name__, inspect.signature(planner)
    takes_pattern = "pattern" in signature.parameters
    untyped_planner: Callable[..., Plan] = planner

    def plan(*args: Any, **options: Any) -> Plan:
        return untyped_planner(*args, **_escaped(options, len(args) - 1))

    public = update_wrapper(plan, planner) if takes_pattern else planner
    cached_plan = with_argument_cache(public)

    def run(x: Any = _MISSING, /, *args: Any, **options: Any) -> Any:
        if type(x) is np.ndarray or isinstance(x, jax.Array):
            return cached_plan(x.shape, args, options)._run(x)
        return run_converted(x, args, options)

    def run_converted(x: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """This is apart from `run`, where its closure would slow down every call."""
        x = _array_by_keyword(name, options) if x is _MISSING else x
        return run_planned(
            name, lambda leaf: cached_plan(leaf.shape, args, options), x, takes_pattern
        )

    first, *others = signature.parameters.values()
    update_wrapper(run, planner)
    run.__signature__ = signature.replace(  # type: ignore[attr-defined]
        parameters=[first.replace(name="x", annotation="ArrayOrTree"), *others],
        return_annotation="ArrayOrTree",
    )
    public.__doc__ = _planner_docstring(name, inspect.getdoc(run) or "")
    run.planner = public  # type: ignore[attr-defined]
    return cast(Verb[Options], run)


def run_planned(
    name: str,
    plan_for: Callable[[Array], Plan],
    x: Any,
    names_agree: bool = False,
    run: Callable[[Plan, Array], Array] = Plan._run,
) -> Any:
    """Convert the user's input, and plan and run it: once for an array, or once for each leaf."""
    if not is_tree(x):
        array = as_array(x)
        return run(plan_for(array), array)
    tree = stacked_tree(x) if isinstance(x, list) else x
    shared_sizes = SharedSizes(tree, "`{key}` is {found} here, but {first} in {path}.")

    def on_leaf(leaf: Array) -> Array:
        plan = plan_for(leaf)
        if names_agree:
            shared_sizes.check(_named_sizes(plan))
        return run(plan, leaf)

    return map_leaves(name, on_leaf, tree)


_MISSING = object()
_EXACT_KEYS = frozenset((int, str, type(None), Pad, jax.P))


def _escaped(options: dict[str, Any], positional: int) -> dict[str, Any]:
    """Append `_` to a keyword that repeats a positional argument, since it is an axis's size.

    No axis name ends in an underscore, so `unescaped` can restore it.
    """
    return {name + "_" * (name in _POSITIONAL[:positional]): options[name] for name in options}


def unescaped(sizes: dict[str, Any]) -> dict[str, Any]:
    return {_ESCAPED.get(name, name): sizes[name] for name in sizes}


def with_argument_cache(
    planner: Callable[..., Plan],
) -> Callable[[Sizes, Any, dict[str, Any]], Plan]:
    """Cache the planner on its raw arguments where that is safe, to skip their validation."""
    cached = cached_plans(planner)

    def plan(shape: Sizes, args: tuple[Any, ...], options: dict[str, Any]) -> Plan:
        if _are_exact_keys(args) and (not options or _are_exact_keys(options.values())):
            return cached(shape, *args, **options)
        return planner(shape, *args, **options)

    return plan


def _are_exact_keys(values: Iterable[object]) -> bool:
    """Whether the values are safe as cache keys.

    4.0 and True are not, since they equal integers. A function is not, since it would be kept
    alive.
    """
    for value in values:
        kind = type(value)
        if kind not in _EXACT_KEYS and not (kind is tuple and _are_exact_keys(value)):  # type: ignore[arg-type]
            return False
    return True


def _array_by_keyword(name: str, options: dict[str, Any]) -> Any:
    for keyword in ("tensor", "x"):  # the first is einops' name for it
        if keyword in options:
            return options.pop(keyword)
    raise TypeError(f"{name}() needs an array as its first argument.")


def _named_sizes(plan: Plan) -> dict[str, int]:
    step = plan._named_step
    return (
        {name: size for name, size in zip(step.names, step.sizes, strict=True) if name}
        if step
        else {}
    )


def _planner_docstring(name: str, text: str) -> str:
    """The planner's docstring: the verb's arguments and errors, less those about the array."""
    sections = re.search(r"^Args:.*?(?=\n\n>>>|\Z)", text, re.DOTALL | re.MULTILINE)
    body = sections[0] if sections else ""
    body = re.sub(
        r"(?m)^    x: .*(\n {8}.*)*", "    input_shape: The shape that the plan takes.", body
    )
    body = re.sub(r"\n    ShardingError: .*(\n {8}.*)*", "", body)
    return f"The plan of `jrs.{name}`, for one input shape.\n\n{body}"
