"""`audit`: trace a function or a model, and report on its shapes."""

from collections.abc import Callable
from functools import partial
from inspect import ismethod
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util

from . import values
from .collectives import caused_by_shapes
from .report import Report
from .sources import Scope, site_of
from .walk import Walk


def audit(
    fn: Callable[..., Any], /, *args: Any, collectives: bool = False, **kwargs: Any
) -> Report:
    """List the shape changes in `fn(*args, **kwargs)`, and the ones that look like bugs.

    `fn` is any JAX function, NNX module or Linen module. It is traced and never run, and a
    module's state is left as it is. Arrays and `jax.ShapeDtypeStruct`s in the arguments are
    traced; all else is passed as it is. `collectives=True` also compiles `fn`, to list the
    communication between devices that its shape changes cause.

    >>> report = jrs.audit(lambda a, b: a - b, jnp.zeros((8, 1)), jnp.zeros(8))
    >>> [(finding.severity, finding.rule) for finding in report.findings]
    [('error', 'outer-broadcast')]
    """
    if not callable(fn):
        raise TypeError(
            f"audit takes a function and then its arguments, got a {type(fn).__name__}."
        )
    # A model is passed in as a pytree, so that the trace changes a copy of its state.
    owner = fn.__self__ if ismethod(fn) else fn
    leaves, structure = jax.tree.flatten((owner, args, kwargs))
    is_traced = [isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct) for x in leaves]
    arrays = [leaf for leaf, traced in zip(leaves, is_traced, strict=True) if traced]

    def call(*tracers: Any) -> Any:
        supply = iter(tracers)
        filled = (
            next(supply) if traced else x for x, traced in zip(leaves, is_traced, strict=True)
        )
        model, args, kwargs = jax.tree.unflatten(structure, filled)
        function: Any = partial(fn.__func__, model) if ismethod(fn) else model
        if hasattr(function, "init_with_output") and function.scope is None:
            function = partial(_apply_linen, function)
        results = jax.tree.leaves(function(*args, **kwargs))
        return [result for result in results if isinstance(result, jax.Array)]

    closed = jax.make_jaxpr(call)(*arrays)
    caller = site_of(source_info_util.current().traceback, None)
    inputs = [(values.fresh(var.aval.shape), 0) for var in closed.jaxpr.invars]
    walk = Walk()
    walk.jaxpr(closed.jaxpr, inputs, caller, Scope(), closed.consts)
    findings = sorted(walk.findings, key=lambda finding: finding.severity != "error")
    communication = caused_by_shapes(closed, arrays, caller) if collectives else None
    return Report(walk.steps, findings, communication, walk.ancestors)


def _apply_linen(module: Any, *args: Any, **kwargs: Any) -> Any:
    """A Linen module holds no variables, so it is applied to uninitialized ones."""
    key = jax.random.key(0)
    shapes = jax.eval_shape(lambda: module.init(key, *args, **kwargs))
    variables = jax.tree.map(
        lambda x: jax.lax.optimization_barrier(jax.numpy.empty_like(x)), shapes
    )
    return module.apply(variables, *args, rngs=key, mutable=True, **kwargs)
