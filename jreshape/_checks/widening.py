"""The precision that a traced program computes in, and the same program in other floats."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

Retyping: TypeAlias = dict[np.dtype[Any], np.dtype[Any]]


def _retyping(olds: list[Any], new: Any) -> Retyping:
    return {np.dtype(old): np.dtype(new) for old in olds}


TO_FLOAT32 = _retyping([jnp.bfloat16, np.float16, np.float64], np.float32)
TO_FLOAT32 |= _retyping([np.complex128], np.complex64)
TO_FLOAT64 = _retyping([jnp.bfloat16, np.float16, np.float32], np.float64)
TO_FLOAT64 |= _retyping([np.complex64], np.complex128)

# These need the floats' own bits, or run code that was built for one dtype.
_FIXED_DTYPES = frozenset(
    """
    bitcast_convert_type reduce_precision call_exported pallas_call ffi_call custom_partitioning
    pure_callback io_callback
    """.split()  # noqa: SIM905
)


class Retyped(NamedTuple):
    """A program in other floats. Run it under `jax.enable_x64(True)` if they are float64.

    Attributes:
        keeps_rounding: Whether some of it still rounds as before, as a kernel or a callback does.
    """

    program: core.ClosedJaxpr
    keeps_rounding: bool


def epsilon(jaxpr: core.Jaxpr) -> float:
    """That of the coarsest floating dtype in the program. Floats of 8 bits only store values."""
    variables = (variable for equation in jaxpr.eqns for variable in equation.outvars)
    dtypes = {getattr(variable.aval, "dtype", np.dtype(bool)) for variable in variables}
    floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
    own = [float(jnp.finfo(dtype).eps) for dtype in floats if dtype.itemsize > 1]
    return max([*own, *map(epsilon, core.subjaxprs(jaxpr))], default=0.0)


def retyped(program: core.ClosedJaxpr, dtypes: Retyping) -> Retyped:
    """Change the dtype of each float. The result takes the same constants and arguments, cast.

    An operation that cannot change gets its operands cast back, and its results cast again.
    """
    fixed_operands: list[Any] = []

    def new_type(aval: Any) -> Any:
        is_changed = isinstance(aval, jax.core.ShapedArray) and aval.dtype in dtypes
        return aval.update(dtype=dtypes[aval.dtype]) if is_changed else aval

    variable = cache(lambda old: core.Var(new_type(old.aval)))

    def is_changed(atom: Any) -> bool:
        return isinstance(atom, core.Var) and new_type(atom.aval) is not atom.aval

    def equations(old: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
        if old.primitive.name not in _FIXED_DTYPES:
            params = {name: retype(value) for name, value in old.params.items()}
            yield old.replace(params=params, invars=retype(old.invars), outvars=retype(old.outvars))
            return
        fixed_operands.extend(filter(is_changed, old.invars))
        # The operation keeps its dtypes, in variables of its own.
        atoms = filter(is_changed, (*old.invars, *old.outvars))
        own: dict[Any, Any] = {x: core.Var(x.aval) for x in atoms}

        def kept(atom: Any) -> Any:
            if isinstance(atom, core.Literal):
                return atom
            return own[atom] if atom in own else variable(atom)

        yield from (_cast(variable(x), own[x]) for x in own if x not in old.outvars)
        yield old.replace(invars=[*map(kept, old.invars)], outvars=[*map(kept, old.outvars)])
        yield from (_cast(own[x], variable(x)) for x in own if x in old.outvars)

    def retype(item: Any) -> Any:
        if isinstance(item, core.Jaxpr | core.ClosedJaxpr):
            old: Any = getattr(item, "jaxpr", item)
            fields = {x: retype(getattr(old, x)) for x in ("constvars", "invars", "outvars")}
            new = old.replace(eqns=[x for eqn in old.eqns for x in equations(eqn)], **fields)
            if isinstance(item, core.ClosedJaxpr):
                return core.ClosedJaxpr(new, retype(item.consts))
            return new
        if isinstance(item, core.Var):
            return variable(item)
        if isinstance(item, core.Literal):
            aval = new_type(item.aval)
            return core.Literal(np.asarray(item.val, aval.dtype), aval)
        if type(item) in (list, tuple):
            return type(item)(map(retype, item))
        if isinstance(item, tuple) and any(isinstance(x, core.ClosedJaxpr) for x in item):
            return type(item)(*map(retype, item))  # a named tuple, as a linear solve has
        if isinstance(item, np.dtype):
            return dtypes.get(item, item)
        is_array = isinstance(item, jax.Array | np.ndarray | np.generic)
        return cast(item, dtypes) if is_array else item

    with jax.enable_x64(True):
        new_program: core.ClosedJaxpr = retype(program)
        core.check_jaxpr(new_program.jaxpr)
    return Retyped(new_program, bool(fixed_operands))


def cast(x: Any, dtypes: Retyping) -> Any:
    return x.astype(dtypes[x.dtype]) if x.dtype in dtypes else x


def _cast(source: core.Var, target: core.Var) -> core.JaxprEqn:
    convert = jax.make_jaxpr(lambda x: x.astype(target.aval.dtype))  # type: ignore[attr-defined]
    (equation,) = convert(source.aval).eqns
    return equation.replace(invars=[source], outvars=[target])
