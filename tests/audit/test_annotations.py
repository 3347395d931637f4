"""An annotation means what it means to jaxtyping, in whichever way Python holds it."""

import sys

import jax
import numpy as np
import pytest
from jaxtyping import Shaped, jaxtyped

import jreshape as jrs
from jreshape._audit.checker.annotations import named_axes

from .stand_ins import floats

IMPORTS = """\
from typing import TYPE_CHECKING
from jaxtyping import Array, Float
"""
FUTURE = "from __future__ import annotations\n"
BODY = "w: Float[Array, 'b']): return x * w"

# Each defines an `f` whose `x` is annotated "b t".
PROGRAMS = {
    "nested": f"Row = Float[Array, 't']\ndef f(x: Float[Row, 'b'], {BODY}",
    "nested in place": f"def f(x: Float[Float[Array, 't'], 'b'], {BODY}",
    "f-string": f"T = 't'\ndef f(x: Float[Array, f'b {{T}}'], {BODY}",
    "named string": f"AXES = 'b t'\ndef f(x: Float[Array, AXES], {BODY}",
    "labelled variadic": f"def f(x: Float[Array, '*batch=B b t'], {BODY}",
    "alias of a class": f"""\
X = Float[Array, 't b']
class Model:
    X = Float[Array, 'b t']
    @staticmethod
    def f(x: X, {BODY}
f = Model.f
""",
    "alias of a local class": f"""\
X = Float[Array, 't b']
def make():
    class Model:
        X = Float[Array, 'b t']
        def f(self, x: X, {BODY}
    return Model()
f = make().f
""",
    "alias in a class": f"class A:\n    X = Float[Array, 'b t']\ndef f(x: A.X, {BODY}",
}
if sys.version_info >= (3, 12):
    PROGRAMS["type statement"] = f"type X = Float[Array, 'b t']\ndef f(x: X, {BODY}"


def mismatches(text):
    """The number of findings for `w` along the last axis of `x`, and for `w` along the first."""
    namespace = {"__name__": "model"}
    exec(text, namespace)
    by_column = jrs.audit(lambda x, w: namespace["f"](x, w), floats(4, 4), floats(4))
    by_row = jrs.audit(lambda x, w: namespace["f"](x.T, w[:, None]), floats(4, 4), floats(4))
    return [sum(x.rule == "name-mismatch" for x in each.findings) for each in (by_column, by_row)]


@pytest.mark.parametrize("header", ["", FUTURE])
@pytest.mark.parametrize("program", PROGRAMS)
def test_each_way_to_write_an_annotation(program, header):
    assert mismatches(header + IMPORTS + PROGRAMS[program]) == [1, 0]


@pytest.mark.parametrize("header", [FUTURE, ""] if sys.version_info >= (3, 14) else [FUTURE])
def test_a_name_that_only_type_checkers_import_hides_no_other_annotation(header):
    text = "if TYPE_CHECKING:\n    from config import Config\n"
    text += "def f(x: Float[Array, 'b t'], w: Float[Array, 'b'], c: Config = None): return x * w"
    assert mismatches(header + IMPORTS + text) == [1, 0]


@pytest.mark.parametrize(
    "text",
    [
        f"def f(x: Float[Unknown, 'b t'], {BODY}",
        f"def f(x: Float[Array, f'b t {{unknown}}'], {BODY}",
        f"X = Float[Array, 'b t']\ndef make(X):\n    def f(x: X, {BODY}\n    return f\nf = make(0)",
    ],
)
def test_what_cannot_be_resolved_is_passed_over(text):
    assert mismatches(FUTURE + IMPORTS + text) == [0, 0]


def test_a_closure_without_shapes_does_not_switch_off_another_of_the_same_code():
    def make(kind):
        def function(x: kind, w: kind):
            return x * w

        return function

    def count(x_kind, w_kind):
        (function := make(x_kind)).__annotations__["w"] = w_kind
        return len(jrs.audit(function, floats(4, 4), floats(4)).findings)

    assert count(jax.Array, jax.Array) == 0
    assert count(Shaped[jax.Array, "b t"], Shaped[jax.Array, "b"]) == 1


@pytest.mark.parametrize(
    "word",
    ["n", "*n", "_n", "a=n", "*a=n", "a=*n", "a=_n", "...", "_", "*_", "*_n"],
)
def test_an_axis_has_the_rank_and_the_name_that_jaxtyping_gives_it(word):
    def accepts(*shapes):
        with jaxtyped("context"):
            return all(isinstance(np.ones(shape), Shaped[np.ndarray, word]) for shape in shapes)

    assert (named_axes(word, (2, 3)) is not None) == accepts((2, 3))
    ((factor,),) = named_axes(word, (2,))
    assert factor.name.lstrip("*") == ("" if accepts((2,), (3,)) else "n")
