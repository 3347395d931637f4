"""Strategies and small helpers that several test files share."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from math import prod
from pathlib import Path

import jax
import numpy as np
from hypothesis import strategies as st

ROOT = Path(__file__).parent.parent

shapes = st.lists(st.integers(1, 4), max_size=4).map(tuple)
shapes_with_zeros = st.lists(st.integers(0, 3), max_size=4).map(tuple)


def counting(shape, dtype=np.float32):
    return np.arange(prod(shape)).reshape(shape).astype(dtype)


def normal(shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)


def assert_same(found, expected):
    np.testing.assert_array_equal(np.asarray(found), np.asarray(expected), strict=True)


def primitives(function, *args):
    return [equation.primitive.name for equation in jax.make_jaxpr(function)(*args).eqns]


def run_python(*args, cwd=None, **environment):
    """Standard output of a fresh interpreter, which must succeed."""
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def grouped(draw, items):
    """Consecutive runs of `items`, now and then an empty one."""
    cuts = sorted(draw(st.lists(st.integers(0, len(items)), max_size=4)))
    return [items[a:b] for a, b in zip([0, *cuts], [*cuts, len(items)], strict=True)]


@st.composite
def reshape_pairs(draw):
    """Two shapes of one size, which need have no factors in common."""
    primes = draw(st.lists(st.sampled_from([2, 2, 3, 5]), max_size=5))
    return tuple(tuple(map(prod, grouped(draw, draw(st.permutations(primes))))) for _ in range(2))


@st.composite
def patterns(draw, verb, least_size=1):
    """An input shape, a pattern for `verb`, and the size of every axis."""
    names = list("abcde")[: draw(st.integers(1, 5))]
    sizes = {name: draw(st.integers(least_size, 3)) for name in names}
    left, right = names, draw(st.permutations(names))
    if verb != "rearrange":
        right = right[draw(st.integers(1, len(names))) :]
    if verb == "repeat":
        left, right = right, left
    left, right = grouped(draw, left), grouped(draw, right)
    text = (" ".join(f"({' '.join(axis)})" for axis in side) for side in (left, right))
    return tuple(prod(sizes[name] for name in axis) for axis in left), " -> ".join(text), sizes


def collectives(function, *args):
    """The communication in the compiled program."""
    text = jax.jit(function).lower(*args).compile().as_text()
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    return re.findall(rf" ({kinds})(?:-start)?\(", text)


@contextmanager
def counting_compilations():
    events = []

    def record(event, duration, **_):
        events.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
