"""Running a jaxpr one equation at a time, through the functions that it calls."""

from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxprs_in_params

# The primitives that only call a jaxpr, and the parameter that holds it.
_BODIES = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_LONGEST_SCAN = 256  # A longer one runs over time rather than layers, and is left to XLA.


class Evaluator:
    """Evaluates a jaxpr on arrays or tracers. A subclass may look at each primitive's results."""

    def run(self, program: Any, args: Sequence[Any]) -> list[Any]:
        jaxpr = getattr(program, "jaxpr", program)
        consts = map(self.constant, getattr(program, "consts", ()))
        values = dict(zip(jaxpr.constvars, consts, strict=True))
        values.update(zip(jaxpr.invars, args, strict=True))
        users = [*(equation.invars for equation in jaxpr.eqns), jaxpr.outvars]
        last_use = {x: n for n, xs in enumerate(users) for x in xs if not isinstance(x, Literal)}

        def read(atom: Any) -> Any:
            return self.literal(atom) if isinstance(atom, Literal) else values[atom]

        for n, equation in enumerate(jaxpr.eqns):
            results = self.equation(equation, [*map(read, equation.invars)])
            values.update(zip(equation.outvars, results, strict=True))
            for atom in (*equation.invars, *equation.outvars):
                if not isinstance(atom, Literal) and last_use.get(atom, n) == n:
                    values.pop(atom, None)
        return [*map(read, jaxpr.outvars)]

    def constant(self, value: Any) -> Any:
        return value

    def literal(self, atom: Literal) -> Any:
        return atom.val

    def equation(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        if body := _BODIES.get(equation.primitive.name):
            return self.run(equation.params[body], operands)
        return self.primitive(equation, operands)

    def primitive(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        params = equation.primitive.get_bind_params(equation.params)
        with equation.ctx.manager:
            results = equation.primitive.bind(*operands, **params)
        return list(results) if equation.primitive.multiple_results else [results]


class Stepper(Evaluator):
    """An evaluator of real values, which also enters loops and branches.

    A subclass may wrap the values: `constant` wraps an array, and `concrete` unwraps one.

    Attributes:
        calls: The equations that the current one is inside, outermost first.
        iterations: The step of each loop among them, counted from 0.
    """

    def __init__(self) -> None:
        self.calls: list[JaxprEqn] = []
        self.iterations: list[int] = []

    def concrete(self, value: Any) -> Any:
        return value

    def literal(self, atom: Any) -> Any:
        return self.constant(np.asarray(atom.val, atom.aval.dtype))

    def equation(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        if not _is_entered(equation):
            return self.primitive(equation, operands)
        self.calls.append(equation)
        if name == "scan":
            results = self._scan(equation, operands)
        elif name == "while":
            results = self._while(params, operands)
        elif name == "cond":
            results = self.run(params["branches"][int(self.concrete(operands[0]))], operands[1:])
        else:
            results = super().equation(equation, operands)
        self.calls.pop()
        return results

    def _iteration(self, step: int, body: ClosedJaxpr, operands: list[Any]) -> list[Any]:
        self.iterations.append(step)
        results = self.run(body, operands)
        self.iterations.pop()
        return results

    def _scan(self, equation: Any, operands: list[Any]) -> list[Any]:
        body, steps = equation.params["jaxpr"], range(equation.params["length"])
        # What is scanned over, or stacked, has one more axis outside the body than inside.
        whole, carried = (
            sum(x.aval.shape == y.shape for x, y in zip(outer, inner, strict=True))
            for outer, inner in [
                (equation.invars, body.in_avals),
                (equation.outvars, body.out_avals),
            ]
        )
        fixed, carry = operands[: whole - carried], operands[whole - carried : whole]
        take = partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
        takes = [jax.make_jaxpr(take)(x.aval, np.int32(0)) for x in equation.invars[whole:]]
        rows = {}
        for step in steps[::-1] if equation.params["reverse"] else steps:
            index = self.constant(np.asarray(step, np.int32))
            pairs = zip(takes, operands[whole:], strict=True)
            slices = [self._iteration(step, take, [x, index])[0] for take, x in pairs]
            results = self._iteration(step, body, [*fixed, *carry, *slices])
            carry, rows[step] = results[:carried], results[carried:]
        stacks = (jax.make_jaxpr(jnp.stack)([x] * len(steps)) for x in body.out_avals[carried:])
        columns = zip(stacks, zip(*(rows[step] for step in steps), strict=True), strict=True)
        return [*carry, *(self.run(stack, column)[0] for stack, column in columns)]

    def _while(self, params: dict[str, Any], operands: list[Any]) -> list[Any]:
        start = params["cond_nconsts"]
        stop = start + params["body_nconsts"]
        carry = operands[stop:]
        for step in count():
            if not self.concrete(self.run(params["cond_jaxpr"], [*operands[:start], *carry])[0]):
                break
            carry = self._iteration(step, params["body_jaxpr"], [*operands[start:stop], *carry])
        return carry


def _is_entered(equation: JaxprEqn) -> bool:
    name, params = equation.primitive.name, equation.params
    if name == "scan":
        return bool(0 < params["length"] <= _LONGEST_SCAN)
    if name == "while":  # Under `vmap` it has a condition for each example.
        return not params["cond_jaxpr"].out_avals[0].shape
    return name in _BODIES or (name == "cond" and "branches_platforms" not in params)


def primitives_in(program: Any) -> int:
    """About how many primitives a `Stepper` runs. It counts each branch, and a `while` once."""
    total = 0
    for equation in getattr(program, "jaxpr", program).eqns:
        bodies = jaxprs_in_params(equation.params) if _is_entered(equation) else ()
        total += sum(map(primitives_in, bodies)) * equation.params.get("length", 1) or 1
    return total


def inlined(program: ClosedJaxpr) -> ClosedJaxpr:
    """The program without its calls, so that the constants of jitted functions become its own."""
    return jax.make_jaxpr(lambda *args: Evaluator().run(program, args))(*program.in_avals)
