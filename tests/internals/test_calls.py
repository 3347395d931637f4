"""What the recording of names assumes of CPython and of JAX."""

import sys

import jax
import jax.numpy as jnp

from jreshape._internals import builders, calls, jaxprs, resizing


def test_a_finished_frame_refers_to_its_function():
    def function():
        return sys._getframe()

    assert calls.function_of(function()) is function, "annotations can no longer be found"


def test_a_trace_counts_its_equations_and_has_a_variable_for_each_tracer():
    seen = []

    def inner(x):
        array, positions = builders.untransformed(y := jnp.sin(x))
        builder = builders.current_builder()
        seen.append((builders.variable_of(array, builder), positions))
        assert builders.equation_count(builder) > 0, "a builder no longer holds the equations"
        return y.sum()

    jaxpr = jax.make_jaxpr(jax.vmap(jax.grad(inner), 1))(jnp.zeros((2, 3, 4)))
    (sine,) = (x for x in jaxpr.eqns if x.primitive.name == "sin")
    assert seen == [(sine.outvars[0], [0, 2])], "grad or vmap wraps its arrays in a new way"
    assert builders.current_builder() is None


def test_jax_ends_a_trace_and_binds_a_callee_where_expected():
    ends, callees = [], []

    def profile(frame, event, result):
        if event == "return" and frame.f_code is builders.END_OF_TRACE:
            ends.append((builders.ending_builder(frame), result[0]))
        elif event == "call" and frame.f_code is builders.BIND:
            callees.append(builders.bound_parameters(frame).get("jaxpr"))

    def function(x):
        builder.append(builders.current_builder())
        return jax.jit(lambda y: jnp.sin(y))(x)

    builder, x, before = [], jax.ShapeDtypeStruct((3,), "float32"), sys.getprofile()
    sys.setprofile(profile)
    try:
        traced = jax.make_jaxpr(function)(x)
    finally:
        sys.setprofile(before)
    assert ends[-1][0] is builder[0], "the end of a trace is no longer seen"
    assert ends[-1][1].invars == traced.jaxpr.invars
    (call,) = traced.eqns
    assert callees[-1].eqns == call.params["jaxpr"].eqns, "jit no longer passes its jaxpr to bind"


def test_reading_a_frames_variables_undoes_no_write_to_a_closure():
    count, seen = 0, []

    def profile(frame, event, result):
        nonlocal count
        if event == "call" and frame.f_code is function.__code__:
            seen.append(calls.variables_of(frame))
            count += 1  # as another thread may, before the hook returns

    def function(x):
        return x, count

    before = sys.getprofile()
    sys.setprofile(profile)
    try:
        result = function("x")
    finally:
        sys.setprofile(before)
    assert seen == [{"x": "x", "count": 0}]
    assert result == ("x", 1) or sys.version_info[:2] == (3, 12), "the snapshot was written back"


def test_a_slice_is_read_from_its_frame():
    seen = []

    def profile(frame, event, result):
        if event == "return" and resizing.may_resize(frame):
            seen.append((resizing.caller_of(frame).f_code, resizing.axes_left_whole(frame, result)))

    def function(x):
        return x[:2, :2, :]

    before = sys.getprofile()
    sys.setprofile(profile)
    try:
        jax.make_jaxpr(function)(jax.ShapeDtypeStruct((3, 2, 2), "float32"))
    finally:
        sys.setprofile(before)
    assert seen[-1] == (function.__code__, ((3, 2, 2), {1})), "JAX indexes in a new way"


def test_a_flip_without_an_axis_is_told_by_its_line():
    def is_bare(*axis):
        (call,) = jax.make_jaxpr(lambda x: jnp.flip(x, *axis))(jnp.zeros((2, 3))).eqns
        return jaxprs.is_flip_without_axis(call.params["jaxpr"].eqns[0])

    assert (is_bare(), is_bare((0, 1))) == (True, False), "jnp.flip is written in a new way"
