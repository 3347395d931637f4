"""Tracing any function or Flax model, without changing the model."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from ..._core.provenance import auditing
from ..._internals.flax_models import models_restored
from ..._internals.jaxprs import trace_with_escapes
from .graph import Input
from .naming import Named, check_sizes, is_array


class Traced(NamedTuple):
    """A closed jaxpr, the arrays that it takes, and what is known about each of them."""

    jaxpr: Any
    arrays: list[Any]
    inputs: list[Input]


def trace(fn: Callable[..., Any], args: Any, kwargs: Any, cache_key: str = "audit") -> Traced:
    """The jaxpr returns the leaves of the result, and then each array that `fn` stored anywhere."""
    # A model goes in as a pytree, so that its weights may be abstract.
    method, receiver = (fn.__func__, fn.__self__) if isinstance(fn, MethodType) else (None, fn)
    entries, structure, parameters = _flattened(((receiver,), args, kwargs))
    check_sizes(leaf for _, leaf in entries if isinstance(leaf, Named))
    leaves = [leaf.array if isinstance(leaf, Named) else leaf for _, leaf in entries]
    kept = []  # Tracers that `fn` stores in its arguments or its result must stay alive.

    def call(*tracers: Any) -> list[Any]:
        supply = iter(tracers)
        given = jax.tree.unflatten(structure, (next(supply) if is_array(x) else x for x in leaves))
        (model,), args, kwargs = given
        function: Any = MethodType(method, model) if method else model
        if hasattr(function, "init_with_output") and function.scope is None:  # unbound Linen
            function = partial(_apply_linen, function)
        result = function(*args, **kwargs)
        kept.append((given, result))
        return [x for x in jax.tree.leaves(result) if isinstance(x, jax.core.Tracer)]

    arrays = list(filter(is_array, leaves))
    # The metadata is part of jit's cache key, so the audit shares no trace with a real run.
    with models_restored(), as_audit(), set_xla_metadata(jreshape=cache_key):
        jaxpr = trace_with_escapes(call, arrays)
    inputs = [
        Input(getattr(leaf, "names", ()), parameters(path))
        for path, leaf in entries
        if is_array(leaf) or isinstance(leaf, Named)
    ]
    return Traced(jaxpr, arrays, inputs)


def _flattened(tree: Any) -> tuple[list[Any], Any, Callable[[Any], bool]]:
    """The leaves with their paths, the structure, and a test for the path of a parameter."""
    param, holders = getattr(sys.modules.get("flax.nnx"), "Param", ()), set()

    def note(path: Any, node: Any) -> bool:
        if isinstance(node, param):
            holders.add(path)
        return False

    entries, structure = jax.tree.flatten_with_path(tree, note, is_leaf_takes_path=True)
    key = jax.tree_util.DictKey("params")
    return entries, structure, lambda path: path[:-1] in holders or key in path[2:]


@contextmanager
def as_audit() -> Iterator[None]:
    """Tell jreshape's layers that the audit is tracing."""
    token = auditing.set(True)
    try:
        yield
    finally:
        auditing.reset(token)


def _apply_linen(
    module: Any, *args: Any, rngs: Any = None, mutable: Any = True, **kwargs: Any
) -> Any:
    """A Linen module holds no variables, so it is applied to placeholders of the right shapes."""
    key = jax.random.key(0)
    shapes = jax.eval_shape(lambda: module.init(key, *args, **kwargs))
    # The barrier makes the audit treat them as unknown weights, and not as zeros.
    variables = jax.tree.map(lambda x: jax.lax.optimization_barrier(jnp.zeros_like(x)), shapes)
    rngs = key if rngs is None else rngs
    return module.apply(variables, *args, rngs=rngs, mutable=mutable, **kwargs)
