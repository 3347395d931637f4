"""Timing on a noisy machine: contenders take turns, in a new order each round."""

import itertools
import platform
import random
import statistics
import time

import jax
from tabulate import tabulate

_order = random.Random(0)
_unseen_sizes = itertools.count(3)


def race(contenders, *, rounds=9, slice_seconds=0.004):
    """The median seconds per call of each function. A call includes waiting for its result."""
    calls = {}
    for name, function in contenders.items():
        timed(function)
        calls[name] = max(1, int(slice_seconds / timed(function)))
    return _take_turns(contenders, rounds, lambda name: timed(contenders[name], calls[name]))


def race_cold(makers, *, rounds=7):
    """For first calls. `maker(n)` prepares a call for a size `n` that no cache has seen."""
    return _take_turns(makers, rounds, lambda name: timed(makers[name](next(_unseen_sizes))))


def _take_turns(names, rounds, measure):
    samples = {name: [] for name in names}
    for _ in range(rounds):
        for name in _order.sample(list(names), len(names)):
            samples[name].append(measure(name))
    return {name: statistics.median(times) for name, times in samples.items()}


def timed(function, calls=1):
    start = time.perf_counter()
    for _ in range(calls):
        result = function()
        if isinstance(result, jax.Array):
            result.block_until_ready()
        del result
    return (time.perf_counter() - start) / calls


def duration(seconds):
    unit, scale = ("µs", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{seconds * scale:.3g} {unit}"


def show(title, rows, headers):
    print(f"\n{title}\n\n{tabulate(rows, headers, tablefmt='github', floatfmt='.2f')}", flush=True)


def machine():
    return (
        f"jax {jax.__version__}, Python {platform.python_version()}, {jax.devices()[0].device_kind}"
    )
