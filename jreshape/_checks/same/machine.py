"""Running the port's steps twice: in its own floats, and in float64.

The distance between the two runs is the port's rounding error.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from ..evaluation import Evaluator
from ..rounding import FLOAT32_EPSILON
from ..widening import TO_FLOAT64, cast, retyped
from .recording import ancestors
from .tape import MOVES, Node, Step, Value, is_float, is_rearrangement

Only: TypeAlias = Literal["narrow", "wide"] | None

ROUNDINGS = frozenset({"floor", "ceil", "round", "sign"})

# XLA would compile each of these for each shape, which takes longer than running them.
_UFUNCS: dict[str, np.ufunc] = {"add": np.add, "sub": np.subtract, "neg": np.negative}
_UFUNCS |= {"mul": np.multiply, "div": np.divide, "square": np.square, "exp": np.exp}
_UFUNCS |= {"max": np.maximum, "min": np.minimum}


class Machine:
    """Runs steps. `epsilon` is the reference's precision, to which narrow results are rounded."""

    def __init__(self, epsilon: float) -> None:
        self._epsilon = epsilon
        self._widened: dict[object, ClosedJaxpr] = {}

    def run(self, step: Step, operands: Sequence[Value], only: Only = None) -> list[Value]:
        """`only` spares the other run, where it is not needed."""
        makes_floats = any(is_float(x.aval) for x in step.results)
        can_round = makes_floats and step.operation not in MOVES
        is_exact = not can_round and all(x.wide is None for x in operands)
        # A bucket of positions can lie just on an edge, and then float64 would choose another.
        is_table = all(x.is_from_integers for x in step.results)
        is_decision = is_table and (step.operation in ROUNDINGS or not makes_floats)
        narrow = wide = [None] * len(step.results)
        if only != "wide" or is_exact or is_table:
            narrow = self.results_of(step, [x.narrow for x in operands])
            if can_round and not is_table:
                narrow = [*map(self._as_coarse_as_the_reference, narrow)]
        if only != "narrow" and not (is_exact or is_decision):
            with jax.enable_x64(True):
                wide = self._in_float64(step, [x.best for x in operands])
        return [*map(Value, narrow, wide)]

    def results_of(self, step: Step, arrays: list[Any]) -> list[Any]:
        """The step's results. NumPy does rearrangements and arithmetic, with no compiling."""
        equation = step.equations[-1]
        if not _is_for_numpy(step):
            return Evaluator().primitive(equation, arrays)
        if ufunc := _UFUNCS.get(step.operation):
            with np.errstate(all="ignore"):
                return [np.asarray(ufunc(*map(np.asarray, arrays)))]
        x = np.asarray(arrays[0])
        order = equation.params.get("permutation") or equation.params.get("dimensions")
        if order and step.operation != "squeeze":
            x = x.transpose(order)
        return [x.reshape(step.results[0].shape)]

    def _in_float64(self, step: Step, arrays: list[Any]) -> list[Any]:
        equation = step.equations[-1]
        arrays = [*map(_as_float64, arrays)]
        if step.operation == "convert_element_type" and all(
            jnp.issubdtype(x.aval.dtype, jnp.floating) for x in (*step.operands, *step.results)
        ):
            return arrays
        if _is_for_numpy(step):
            results = self.results_of(step, arrays)
        else:
            key = equation.primitive, *equation.params.items(), *(x.aval for x in equation.invars)
            if key not in self._widened:
                self._widened[key] = retyped(_alone(equation), TO_FLOAT64).program
            results = Evaluator().run(self._widened[key], arrays)
        if step.operation == "add":
            return [_with_fill_rounded(results[0], step.results[0].aval.dtype)]
        return results

    def _as_coarse_as_the_reference(self, x: Any) -> Any:
        if not jnp.issubdtype(getattr(x, "dtype", bool), jnp.floating):
            return x
        info = jnp.finfo(x.dtype)
        bits = round(-np.log2(self._epsilon))
        return x if info.nmant <= bits else jax.lax.reduce_precision(x, info.nexp, bits)

    def replay(
        self,
        targets: Sequence[Node],
        is_start: Callable[[Node], object],
        start: Callable[[Node], Value],
        change: Callable[[Node, Value], Value] = lambda node, value: value,
        only: Only = None,
    ) -> Iterator[tuple[Node, Value]]:
        """Compute `targets` again, and yield each array on the way, after `change` has seen it.

        It goes back as far as the given arrays, or those that `is_start` accepts. Their values
        come from `start`.
        """
        nodes = ancestors(targets, lambda node: node.given or is_start(node))
        steps, computed = dict.fromkeys(node.made_by for node in nodes), set(nodes)
        uses = Counter(node for step in steps for node in step.operands)
        values: dict[Node, Value] = {}

        def first_value(node: Node) -> Value:
            return change(node, start(node) if is_start(node) else node.given)  # type: ignore[arg-type]

        yield from ((node, first_value(node)) for node in targets if node not in computed)
        for step in steps:
            values |= {node: first_value(node) for node in step.operands if node not in values}
            results = self.run(step, [values[node] for node in step.operands], only)
            uses.subtract(step.operands)
            for node in step.operands:
                if not uses[node]:
                    values.pop(node, None)
            for node, value in zip(step.results, results, strict=True):
                if node in computed:
                    value = change(node, value)
                    values |= {node: value} if uses[node] else {}
                    yield node, value


def _is_for_numpy(step: Step) -> bool:
    node = step.results[0] if step.results else None
    if not (node and node.holds_numbers and node.aval.sharding.mesh.empty):
        return False
    if step.operation in _UFUNCS:
        return all(x.aval.dtype == np.float32 for x in (node, *step.operands))
    return is_rearrangement(node)


def _as_float64(x: Any) -> Any:
    """NumPy casts with no compiling, but would lose an array's place on a mesh."""
    if not is_float(x) or x.dtype not in TO_FLOAT64:
        return x
    return cast(np.asarray(x) if jax.typeof(x).sharding.mesh.empty else x, TO_FLOAT64)


def _alone(equation: JaxprEqn) -> ClosedJaxpr:
    """A program of this one equation, which takes all of its operands."""
    types = [atom.aval for atom in equation.invars]
    return jax.make_jaxpr(lambda *operands: Evaluator().primitive(equation, [*operands]))(*types)


def _with_fill_rounded(total: Any, dtype: Any) -> Any:
    """A mask's fill swallows what is added to it. Float64 must not bring that back."""
    if not jnp.issubdtype(dtype, jnp.floating) or not total.size:
        return total
    fill = -8 / max(float(jnp.finfo(dtype).eps), FLOAT32_EPSILON)
    if not np.asarray(total).min() < fill:
        return total
    where = total.__array_namespace__().where
    with np.errstate(over="ignore"):
        return where(total < fill, total.astype(dtype).astype(total.dtype), total)
