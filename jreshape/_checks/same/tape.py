"""The port as a graph of steps and arrays, any part of which can be run again."""

from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from ..._run.arrays import NumPyArray
from ..rounding import as_float64
from .layouts import Layout
from .lines import Line, below_the_user, frames_of, users_lines
from .recording import Entry

REARRANGEMENTS = frozenset({"reshape", "transpose", "squeeze", "expand_dims", "copy"})
MOVES = REARRANGEMENTS | {"broadcast_in_dim", "concatenate", "stack", "tile", "rev", "gather"}
MOVES |= {"slice", "dynamic_slice", "split", "unstack"}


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
        is_activation: Whether it carries them through the layers, as a mask does not.
        is_from_integers: Whether it depends on no array of floats, as a table of positions does.
        epsilon: That of the reference, or of a weight before it that was rounded to fewer bits.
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
    is_activation: bool = field(init=False)

    def __post_init__(self) -> None:
        is_lookup = self.operation in ("gather", "dynamic_slice", "dot_general")
        carries = not self.step or is_lookup or any(x.is_activation for x in self.inputs)
        self.is_activation = carries and self.is_data and not self.is_from_integers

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
    def made_by(self) -> "Step":
        assert self.step
        return self.step

    @property
    def holds_numbers(self) -> bool:
        """Unlike a random key or a mutable reference."""
        is_array = isinstance(self.aval, jax.core.ShapedArray)
        return is_array and not jax.dtypes.issubdtype(self.aval.dtype, jax.dtypes.extended)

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


def is_rearrangement(node: Node) -> bool:
    is_new_axis = node.operation == "broadcast_in_dim" and node.size == node.inputs[0].size
    return node.operation in REARRANGEMENTS or is_new_axis
