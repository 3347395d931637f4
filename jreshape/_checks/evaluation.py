"""Running a jaxpr one equation at a time, through the functions that it calls."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

# The primitives that only call a jaxpr, and the parameter that holds it.
_BODIES = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


class Evaluator:
    """Evaluates a jaxpr on arrays or tracers. A subclass may look at each primitive's results."""

    def run(self, program: Any, args: Sequence[Any]) -> list[Any]:
        jaxpr = getattr(program, "jaxpr", program)
        values = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))
        values.update(zip(jaxpr.invars, args, strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            results = self.equation(equation, [*map(read, equation.invars)])
            values.update(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def equation(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        if body := _BODIES.get(equation.primitive.name):
            return self.run(equation.params[body], operands)
        return self.primitive(equation, operands)

    def primitive(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        params = equation.primitive.get_bind_params(equation.params)
        with equation.ctx.manager:
            results = equation.primitive.bind(*operands, **params)
        return list(results) if equation.primitive.multiple_results else [results]


def inlined(program: ClosedJaxpr) -> ClosedJaxpr:
    """The program without its calls, so that the constants of jitted functions become its own."""
    return jax.make_jaxpr(lambda *args: Evaluator().run(program, args))(*program.in_avals)
