"""Remembering each slice or pad that left an axis as it was, such as `table[:8]` of 8 rows.

At another size it would have changed the axis, so the result may take a new name. It leaves no
equation, so it is noted while JAX traces. A note belongs to the jaxpr that was being traced, and to
each jaxpr that calls that one, whether JAX traces the callee again or takes it from its cache.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from .statements import Cuts

# The notes of a finished jaxpr are kept under one of its variables. JAX rebuilds a cached jaxpr
# before it calls it, and keeps only the variables. Most jaxprs have no notes, and so no entry.
_by_variable: dict[Any, Cuts] = {}


def remember(jaxpr: Any, cuts: Cuts) -> None:
    """Keep the notes that were made while `jaxpr` was traced, with those of its callees."""
    for equation in jaxpr.eqns if _by_variable else ():
        add_cuts(cuts, cuts_of_callees(equation.params))
    if cuts:
        _by_variable.update(dict.fromkeys(_first_variables(jaxpr)[-1:], cuts))


def cuts_of(variables: Iterable[Any]) -> Cuts:
    """The notes of the jaxprs that these variables belong to."""
    cuts: Cuts = {}
    for variable in filter(_by_variable.__contains__, variables):
        add_cuts(cuts, _by_variable[variable])
    return cuts


def cuts_of_callees(params: Mapping[str, Any]) -> Cuts:
    """The notes of the jaxprs among a primitive's parameters, such as the body of a `scan`."""
    items = (x for param in params.values() for x in (param if type(param) is tuple else [param]))
    jaxprs = (getattr(item, "jaxpr", item) for item in items if hasattr(item, "eqns"))
    return cuts_of(variable for jaxpr in jaxprs for variable in _first_variables(jaxpr))


def has_cuts() -> bool:
    """Whether any jaxpr has notes."""
    return bool(_by_variable)


def add_cuts(cuts: Cuts, more: Cuts) -> None:
    for shape, axes in more.items():
        cuts[shape] = cuts.get(shape, set()) | axes


def _first_variables(jaxpr: Any) -> list[Any]:
    """Its constants, its arguments, and the results of its first equation."""
    return [*jaxpr.constvars, *jaxpr.invars, *(x for eqn in jaxpr.eqns[:1] for x in eqn.outvars)]
