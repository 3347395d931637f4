"""The collectives of the compiled program, each with the line that causes it.

A copy of the jaxpr gets a numbered scope around each equation, which XLA hands on to the
collectives that it inserts there.
"""

import re
from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core.primitives import closed_call_p

from ..._internals.jaxprs import expansion_of
from ..reading.signatures import ELEMENTWISE
from ..reading.sources import Scope, Site, scope_of, site_of
from .report import Collective

_TAG = "jreshape_cause_"
_KINDS = (
    "all-gather|all-reduce|all-to-all|ragged-all-to-all|reduce-scatter|collective-permute|"
    "collective-broadcast"
)
# An asynchronous collective is a "-start" and a "-done". Only the second has the result's type.
_COLLECTIVE = re.compile(rf"(?P<type>.*?) (?P<kind>{_KINDS})(?:-done)?\(")
_DEFINITION = re.compile(r"\s*(ROOT |ENTRY )?(%[\w.-]+) (= )?(.*)")
_ARRAY_TYPE = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_PLACEMENTS = ("reshard", "sharding_constraint")


def collectives_of(closed: Any, arrays: Sequence[Any], site: Site) -> list[Collective]:
    found = _Tagger(copies_operands=False).collectives(closed, arrays, site)
    # XLA may tag a collective with the producer of its operand, and not with the operation that
    # needs it. Copying each operand first gives both the same tag. The program with copies may have
    # other collectives than the real one, so it only supplies the causes.
    causes = _Tagger(copies_operands=True).collectives(closed, arrays, site) if found else []
    for index, real in enumerate(found):
        alike = [x for x in causes if (x.kind, x.nbytes) == (real.kind, real.nbytes)]
        if alike:
            found[index] = real if real in alike else alike[0]
            causes.remove(found[index])
    return found


class _Tagger:
    def __init__(self, *, copies_operands: bool) -> None:
        self._copies_operands = copies_operands
        self._causes: list[tuple[str, str, int]] = []

    def collectives(self, closed: Any, arrays: Sequence[Any], site: Site) -> list[Collective]:
        self._causes = [("the placement of an argument or a result", site.file, site.line)]
        tagged = self._tagged(closed, site, Scope())
        program = jax.jit(partial(jax.core.eval_jaxpr, tagged.jaxpr, tagged.consts))
        hlo = _definitions(program.lower(*arrays).compile().as_text() or "")
        return [
            Collective(found["kind"], *self._causes[_tag_of(name, hlo)], _nbytes(found["type"]))
            for name, text in hlo.items()
            if (found := _COLLECTIVE.match(text))
        ]

    def _tagged(self, param: Any, outer_site: Site, outer_scope: Scope) -> Any:
        if type(param) in (tuple, list):
            return type(param)(self._tagged(item, outer_site, outer_scope) for item in param)
        if not hasattr(param, "eqns"):
            return param
        if getattr(param, "jaxpr", param) is not param:  # Older JAX wraps it with its constants.
            return param.replace(jaxpr=self._tagged(param.jaxpr, outer_site, outer_scope))
        equations: list[Any] = []
        tags: dict[Any, int] = {}
        for equation in map(_expanded, param.eqns):
            source = equation.source_info
            site, scope = (
                site_of(source.traceback, outer_site),
                scope_of(source.name_stack, outer_scope),
            )
            operands = [x for x in equation.invars if _is_array(x)]
            name = equation.primitive.name
            is_local = name in ELEMENTWISE and name not in _PLACEMENTS and len(operands) <= 1
            # An operation that needs no communication takes the tag of its operand's producer.
            tag = tags.get(operands[0]) if is_local and operands else None
            if tag is None:
                tag = len(self._causes)
                self._causes.append((_description(equation, scope), site.file, site.line))
            tags.update(dict.fromkeys(equation.outvars, tag))
            equation = equation.replace(
                params={key: self._tagged(x, site, scope) for key, x in equation.params.items()},
                source_info=source.replace(name_stack=source.name_stack.extend(f"{_TAG}{tag}")),
            )
            is_copied = self._copies_operands and not is_local
            equations += _with_copies(equation, operands) if is_copied else [equation]
        return param.replace(eqns=equations)


def _expanded(equation: Any) -> Any:
    """A high-level primitive becomes a call of its lowering, whose equations can be tagged."""
    body = expansion_of(equation)
    if body is None:
        return equation
    return equation.replace(primitive=closed_call_p, params={"call_jaxpr": body})


def _is_array(var: Any) -> bool:
    """Whether it is a variable with at least one axis, of plain numbers."""
    if hasattr(var, "val") or not isinstance(var.aval, jax.core.ShapedArray) or not var.aval.shape:
        return False
    return var.aval.dtype == bool or jnp.issubdtype(var.aval.dtype, jnp.number)


def _with_copies(equation: Any, operands: list[Any]) -> list[Any]:
    """Put a copy of each operand before `equation`.

    XLA would remove a true copy, so each operand is added to itself. The program is never run.
    """
    copies = {var: type(var)(var.aval) for var in operands}
    additions = [
        equation.replace(
            primitive=lax.or_p if var.aval.dtype == bool else lax.add_p,
            invars=[var, var],
            outvars=[copy],
            params={},
            effects=frozenset(),
        )
        for var, copy in copies.items()
    ]
    invars = [copies[var] if _is_array(var) else var for var in equation.invars]
    return [*additions, equation.replace(invars=invars)]


def _description(equation: Any, scope: Scope) -> str:
    if scope.plan:
        text = scope.plan.provenance.description
    else:
        before = ", ".join(str(var.aval.shape) for var in equation.invars if _is_array(var))
        after = ", ".join(str(getattr(var.aval, "shape", ())) for var in equation.outvars)
        text = f"{equation.primitive.name} {before or ()} -> {after}"
    return text + ", in the backward pass" * scope.is_backward


def _definitions(hlo: str) -> dict[str, str]:
    """The text of each HLO instruction, by name. A computation maps to the name of its root."""
    definitions, computation = {}, ""
    for found in filter(None, map(_DEFINITION.match, hlo.splitlines())):
        prefix, name, is_instruction, text = found.groups()
        if not is_instruction:
            computation = name
            continue
        definitions[name] = text
        if prefix:
            definitions[computation] = name
    return definitions


def _tag_of(name: str, hlo: dict[str, str]) -> int:
    """The innermost tag of an instruction, or else of the nearest one that it is computed from."""
    pending, seen = [name], {name}
    for current in pending:
        text = hlo.get(current, "")
        if tags := re.findall(rf"{_TAG}(\d+)", text):
            return int(tags[-1])
        earlier = [x for x in re.findall(r"%[\w.-]+", text) if x not in seen]
        pending += earlier
        seen.update(earlier)
    return 0


def _nbytes(hlo_type: str) -> int:
    """The size of an HLO type such as "(f32[2,4]{1,0}, pred[8]{0})"."""
    arrays = _ARRAY_TYPE.findall(hlo_type)
    return sum(
        -(-int(bits or 8) * prod(map(int, re.findall(r"\d+", sizes))) // 8)
        for bits, sizes in arrays
    )
