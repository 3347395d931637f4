"""Canaries for the hooks in JAX's `core` and `partial_eval`, through which traces are seen."""

import threading
import traceback

import jax
import numpy as np
import pytest
from jax import lax
from jax._src import core

from jreshape import ShapeError
from jreshape._internals import traces

X = jax.ShapeDtypeStruct((3,), "float32")


class Log(list):
    """The primitives of each trace that ran this file's code, and whether more of it is around."""

    depth = 0

    def begin(self, trace):
        self.depth += 1

    def end(self, trace):
        self.depth -= 1
        if trace.runs_user_code:
            names = trace.jaxpr and [eqn.primitive.name for eqn in trace.jaxpr.eqns]
            self.append((names, trace.is_within_user_code))


def seen(function, *args):
    with traces.observing(log := Log(), this_thread=True):
        jax.jit(function).lower(*args)
    assert log.depth == 0, "JAX no longer enters and leaves ensure_no_leaks for each trace"
    return log


def test_each_jaxpr_is_seen_once_and_before_it_is_transformed():
    def loss(x):
        return lax.scan(lambda total, a: (lax.mul(total, lax.sin(a)), None), np.float32(1), x)[0]

    (body, outer) = seen(jax.grad(loss), X)
    assert body == (["sin", "mul"], True), "JaxprStackFrame.to_jaxpr no longer ends a trace"
    assert not outer[1]
    inner = jax.jit(lambda x: lax.sin(x)[0])
    assert len(seen(jax.vmap(jax.grad(inner)), np.ones((2, 3)))) == 1, "a re-trace looks new"


def test_a_trace_says_at_its_start_whether_it_is_worth_recording():
    class Starts(Log):
        def begin(self, trace):
            self.extend([trace.traced_for] * trace.may_run_user_code)

        def end(self, trace):
            if trace.runs_user_code:
                self.append(traces.argument_names(trace))

    with traces.observing(log := Starts(), this_thread=True):
        jax.jit(jax.nn.softmax).lower(X)
        jax.jit(lambda tree, y: tree["a"] + y).lower({"a": X}, X)
    assert log == ["jit", ["tree['a']", "y"]], "DebugInfo has changed"


def test_what_jax_itself_traces_is_not_the_users():
    assert seen(jax.nn.softmax, X) == []


def test_a_function_that_is_run_while_another_is_traced_stands_alone():
    def outer(x):
        with jax.ensure_compile_time_eval():
            jax.jit(lambda a: lax.cos(a))(np.float32(1))
        return lax.neg(x)

    assert seen(outer, X) == [(["cos"], False), (["neg"], False)]


def test_a_part_that_is_later_compiled_by_itself_is_seen_again():
    inner = jax.jit(lambda x: lax.sin(x))
    with traces.observing(log := Log(), this_thread=True):
        jax.jit(lambda x: inner(x)).lower(X)
        inner.lower(X)
    expected = [(["sin"], True), (["jit"], False), (["sin"], False)]
    assert log == expected, "pxla.lower_sharding_computation no longer gets the cached jaxpr"


def test_the_hooks_are_not_on_the_stack_of_the_traced_function():
    files = []
    seen(lambda x: files.extend(frame.filename for frame in traceback.extract_stack()), X)
    assert files
    assert traces.__file__ not in files


def test_a_trace_that_raises_ends_with_no_jaxpr():
    with traces.observing(log := Log()), pytest.raises(ZeroDivisionError):
        jax.jit(lambda x: lax.neg(x) + 1 / 0).trace(X)
    assert (log, log.depth) == ([(None, False)], 0)


def test_other_threads_are_seen_unless_that_is_declined():
    thread = threading.Thread(target=lambda: jax.jit(lambda x: lax.neg(x)).trace(X))
    with traces.observing(every := Log()), traces.observing(own := Log(), this_thread=True):
        thread.start()
        thread.join()
    assert (every, own) == ([(["neg"], False)], [])


@pytest.mark.parametrize("change", ["renamed", "unused"])
def test_an_unknown_jax_is_refused(monkeypatch, change):
    seen(lambda: None)
    if change == "renamed":
        monkeypatch.delattr(core, "ensure_no_leaks")
    else:
        monkeypatch.setattr(traces, "_Observed", lambda context, builder: context)
    with pytest.raises(ShapeError, match=f"jax {jax.__version__}: jreshape cannot see what it"):
        traces._install.__wrapped__()
