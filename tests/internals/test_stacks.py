import inspect
import json
import os
import sysconfig

import flax
import jax
import pytest

from jreshape._internals import stacks


def test_a_running_frame_has_its_line():
    frame, line = next(stacks.running_frames()), inspect.currentframe().f_lineno
    assert stacks.line_at(*frame) == line, "f_lasti no longer counts two bytes an instruction"


def test_an_equations_frames_stop_where_its_trace_began():
    def negate(x):
        return jax.lax.neg(x)

    (equation,) = jax.make_jaxpr(negate)(1.0).eqns
    frames = stacks.frames_in(equation.source_info.traceback)
    lines = [stacks.line_at(*frame) for frame in frames if frame[0].co_filename == __file__]
    assert lines == [negate.__code__.co_firstlineno + 1], "Traceback.raw_frames has changed"


@pytest.mark.parametrize(
    ("file", "package"),
    [
        (__file__, stacks.USER),
        (stacks.__file__, "jreshape"),
        (flax.__file__, "flax"),
        ("/usr/lib/python3/dist-packages/single.py", "single"),
        (jax.lax.__file__, None),
        (json.__file__, None),
        (os.path.join(sysconfig.get_path("scripts"), "pytest"), None),
        (os.path.join(sysconfig.get_path("scripts"), "train.py"), stacks.USER),
        (os.path.join(sysconfig.get_path("scripts"), "train"), stacks.USER),
    ],
)
def test_whose_code_a_file_is(file, package):
    assert stacks.package_of(file) == package
