"""The port as a list of steps, any part of which can be run again. It holds no computed values.

Each step is run twice: in the port's own floats, and in float64. The distance between the two is
the port's rounding error.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from ..._run.arrays import NumPyArray
from ..evaluation import Evaluator
from ..rounding import FLOAT32_EPSILON, as_float64
from ..widening import TO_FLOAT64, cast, retyped
from .layouts import Layout
from .lines import Line, below_the_user, frames_of, users_lines
from .recording import Entry

REARRANGEMENTS = frozenset({"reshape", "transpose", "squeeze", "expand_dims", "copy"})
MOVES = REARRANGEMENTS | {"broadcast_in_dim", "concatenate", "stack", "tile", "rev", "gather"}
MOVES |= {"slice", "dynamic_slice", "split", "unstack"}
_ROUNDINGS = frozenset({"floor", "ceil", "round", "sign"})


class Value(NamedTuple):
    """An array in the port's own floats and in float64. None stands for the other one, cast."""

    narrow: Any
    wide: Any = None

    @property
    def best(self) -> Any:
        return self.narrow if self.wide is None else self.wide

    def on_host(self) -> tuple[NumPyArray, NumPyArray | None]:
        """The best values, and their distance from the narrow ones."""
        best = np.asarray(self.best)
        if self.wide is None or self.narrow is None or not is_float(best):
            return best, None
        narrow = as_float64(np.asarray(self.narrow))
        with np.errstate(invalid="ignore"):
            noise = np.abs(narrow - best)
        # What overflows in the port's own floats does so in the reference's too.
        return best if np.isfinite(noise).all() else np.where(np.isinf(narrow), narrow, best), noise


def is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(getattr(x, "dtype", bool), jnp.inexact))


class Match(NamedTuple):
    """An array of the reference, and the layout in which the port has it."""

    entry: Entry
    layout: Layout


@dataclass(eq=False)
class Node:
    """An array of the port.

    Attributes:
        given: The value of an argument, a weight or a literal. Any other array has a `step`.
        is_data: Whether it depends on the arguments.
        is_from_integers: Whether it depends on no array of floats, as a table of positions does.
        epsilon: That of the coarsest weight that it comes from. The reference's may have more digits.
        twin: The reference's array with the same values, up to rounding and layout.
        anchor: The match whose values took this array's place, so that errors did not pile up.
        near_miss: A match that is close, but further off than rounding explains.
    """

    aval: Any
    is_data: bool
    is_from_integers: bool
    epsilon: float
    step: "Step | None" = None
    given: Value | None = None
    twin: Entry | None = None
    anchor: Match | None = None
    near_miss: Match | None = None
    users: list["Step"] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def inputs(self) -> list["Node"]:
        return self.step.operands if self.step else []

    @property
    def number(self) -> int:
        return self.step.number if self.step else -1

    @property
    def operation(self) -> str:
        return self.step.operation if self.step else ""


@dataclass(eq=False)
class Step:
    """One run of a primitive. `equations` ends with its own, after those that it is inside."""

    number: int
    equations: tuple[JaxprEqn, ...]
    iterations: tuple[int, ...]
    operands: list[Node]
    results: list[Node] = field(default_factory=list)

    @property
    def operation(self) -> str:
        return self.equations[-1].primitive.name

    @cached_property
    def lines(self) -> list[Line]:
        """The user's line, and then the lines that called it."""
        return users_lines(frames_of(self.equations))

    @cached_property
    def instruction(self) -> object:
        """Equal for the steps that do this job in each call of its line."""
        return self.operation, below_the_user(frames_of(self.equations))


def ancestors(
    nodes: Iterable[Any], stops_at: Callable[[Any], object] = lambda x: False
) -> list[Any]:
    """These nodes or entries and those that they come from, in order, short of any to stop at."""
    found: dict[Any, None] = {}
    waiting = list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found and not stops_at(node):
            found[node] = None
            waiting += node.inputs
    return sorted(found, key=lambda node: node.number)


class Machine:
    """Runs steps. `epsilon` is the reference's precision, to which narrow results are rounded."""

    def __init__(self, epsilon: float) -> None:
        self._epsilon = epsilon
        self._widened: dict[JaxprEqn, ClosedJaxpr] = {}

    def run(self, step: Step, operands: Sequence[Value], only: str | None = None) -> list[Value]:
        """`only` may be "narrow" or "wide", to spare the other run."""
        equation, node = step.equations[-1], step.results[0] if step.results else None
        makes_floats = any(is_float(x.aval) for x in step.results)
        cannot_round = step.operation in MOVES or not makes_floats
        is_exact = cannot_round and all(x.wide is None for x in operands)
        # A bucket of positions can lie just on an edge, and then float64 would choose another.
        is_table = node is not None and node.is_from_integers
        is_decision = is_table and (step.operation in _ROUNDINGS or not makes_floats)
        narrow = wide = [None] * len(step.results)
        if only != "wide" or is_exact or is_table:
            narrow = Evaluator().primitive(equation, [x.narrow for x in operands])
            if makes_floats and not (cannot_round or is_table):
                narrow = [*map(self._as_coarse_as_the_reference, narrow)]
        if only != "narrow" and not (is_exact or is_decision):
            if equation not in self._widened:
                self._widened[equation] = retyped(_alone(equation), TO_FLOAT64).program
            with jax.enable_x64(True):
                arrays = [cast(x.best, TO_FLOAT64) for x in operands]
                wide = Evaluator().run(self._widened[equation], arrays)
                if step.operation == "add" and node and makes_floats:
                    wide = [_with_fill_rounded(wide[0], node.aval.dtype)]
        return [*map(Value, narrow, wide)]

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
        only: str | None = None,
    ) -> Iterator[tuple[Node, Value]]:
        """Compute `targets` again, and yield each array on the way, after `change` has seen it.

        It goes back as far as the given arrays, or those that `is_start` accepts. Their values
        come from `start`.
        """
        nodes = ancestors(targets, lambda node: node.given or is_start(node))
        steps, computed = dict.fromkeys(node.step for node in nodes), set(nodes)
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
    return jnp.where(total < fill, total.astype(dtype).astype(total.dtype), total)
