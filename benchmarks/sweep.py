"""Random rearrangements among other work, beside einops. Each run draws new ones.

Set SEED to repeat a run, and CASES for another number of them.
"""

import itertools
import os
import random
import statistics
from functools import partial

import einops
import jax
from cases import CONTEXTS, LARGE, SMALL, draw_cases
from harness import main, race_jitted, race_on, random_array, show, speed_up

import jreshape as jrs

SEED = int(os.getenv("SEED") or random.randrange(10**6))
CASES = int(os.getenv("CASES") or 40)


def contenders(case):
    return {
        name: partial(library.rearrange, pattern=case.pattern, **case.sizes)
        for name, library in {"einops": einops, "again": einops}.items()
    } | {"jreshape": lambda x: jrs.rearrange(x, case.pattern, **case.sizes)}


def in_context(context, case, rounds):
    functions, x = contenders(case), random_array(case.shape, case.dtype)
    width = jax.eval_shape(functions["einops"], x).shape[-1]
    weights = random_array((width, min(width, 64)), "float32" if x.dtype == "uint8" else x.dtype)
    among = {name: partial(context, function) for name, function in functions.items()}
    return race_jitted(among, x, weights, rounds=rounds, seconds=0.03)


def eagerly(case, rounds):
    functions = contenders(case)
    functions["jitted"] = jax.jit(functions["einops"])
    return race_on(functions, random_array(case.shape, case.dtype), rounds=rounds, seconds=0.03)


def eagerly_and_small(peer, case, rounds):
    """Beside one peer, on an array so small that only the cost of the call is timed."""
    pattern, sizes = case.pattern, case.sizes
    calls = {
        "eager": lambda x: einops.rearrange(x, pattern, **sizes),
        "jitted": jax.jit(partial(einops.rearrange, pattern=pattern, **sizes)),
        "jreshape": lambda x: jrs.rearrange(x, pattern, **sizes),
    }
    functions = {"einops": calls[peer], "again": calls[peer], "jreshape": calls["jreshape"]}
    return race_on(functions, random_array(case.shape, case.dtype), rounds=rounds, seconds=0.03)


def sweep(title, measures, elements=LARGE, loss=0.8):
    """`measures` has, for each row of the table, a function from a case and rounds to times.

    A case whose speed-up is below `loss` is timed again, twice.
    """
    ratios, noise, losses = {name: [] for name in measures}, [], []
    for case in itertools.islice(draw_cases(random.Random(SEED), elements), CASES):
        for name, measure in measures.items():
            times = measure(case, 7)
            noise.append(times["einops"] / times.pop("again"))
            ratios[name].append(speed_up(times))
            if speed_up(times) < loss:
                again = [speed_up(measure(case, 25)) for _ in range(2)]
                losses.append([case, name, speed_up(times), *again])
    ratios["all"] = list(itertools.chain(*ratios.values()))
    rows = [
        [name, len(found), statistics.geometric_mean(found), min(found), max(found)]
        for name, found in (ratios | {"einops over itself": noise}).items()
    ]
    show(f"{title}, seed {SEED}: speed-up", rows, ["", "cases", "geometric mean", "least", "most"])
    if losses:
        show(f"Below {loss}", losses, ["", "", "speed-up", "again", "again"])


def inside_jit():
    measures = {
        context.__name__.replace("_", " "): partial(in_context, context) for context in CONTEXTS
    }
    sweep("Inside jit, over einops", measures)


def eager():
    sweep("Eager, over the faster of eager and jitted einops", {"eager": eagerly})


def eager_and_small():
    for peer in ("eager", "jitted"):
        measures = {f"over {peer} einops": partial(eagerly_and_small, peer)}
        sweep("Eager and small", measures, SMALL, loss=0.6)


if __name__ == "__main__":
    main(inside_jit, eager, eager_and_small)
