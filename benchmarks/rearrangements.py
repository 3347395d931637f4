"""Layout changes beside einops, einx and a plain copy. It runs on JAX's default device."""

import argparse
import itertools
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import einops
import einx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
from harness import duration, machine, race, show
from layouts import CASES, shape_of

import jreshape as jrs

DTYPES = ("float32", "bfloat16", "uint8")
# The rules were chosen at 200 KB, 1 to 2 MB, 6 MB and 60 MB.
SIZES = {"4 KB": 2**12, "64 KB": 2**16, "1 MB": 2**20, "16 MB": 2**24, "256 MB": 2**28}
RATIOS = {
    "speed-up over best einops": lambda t: min(t["einops"], t["einops jit"]) / t["jreshape"],
    "over eager einops": lambda t: t["einops"] / t["jreshape"],
    "over einx": lambda t: t["einx"] / t["jreshape"],
    "time over a copy": lambda t: t["jreshape"] / t["copy"],
    "speed-up inside jit": lambda t: t["einops jit"] / t["jreshape jit"],
    "noise": lambda t: max(t["einops jit"] / t["again"], t["again"] / t["einops jit"]),
}


def measure(name, nbytes, dtype, backward):
    pattern, sizes, _ = CASES[name]
    shape = shape_of(name, nbytes, jnp.dtype(dtype).itemsize)
    plan = jrs.plan.rearrange(shape, pattern, **sizes)
    if backward:  # peers have no backward rule, so they get the reversed pattern
        (step,) = plan.steps
        shape, pattern = plan.output_shape, " -> ".join(pattern.split(" -> ")[::-1])
        sizes = dict(zip(step.names, step.sizes, strict=True))
    x = jnp.ones(shape, dtype)

    def ours(x):
        return plan.backward(x) if backward else jrs.rearrange(x, pattern, **sizes)

    def theirs(x):
        return einops.rearrange(x, pattern, **sizes)

    theirs_jitted = jax.jit(theirs)
    functions = {
        "jreshape": ours,
        "jreshape jit": jax.jit(ours),
        "einops": theirs,
        "einops jit": theirs_jitted,
        "again": theirs_jitted,
        "einx": lambda x: einx.id(pattern, x, **sizes),
        "copy": jax.jit(jnp.copy),
    }
    contenders = {label: lambda f=f: f(x) for label, f in functions.items()}
    return race(contenders, rounds=3 if nbytes > 2**25 else 9)


def summarize(title, results, position):
    groups = defaultdict(list)
    for key, times in results.items():
        groups[key[position]].append(times)
    groups["all"] = list(results.values())
    rows = [
        [label, *(geometric_mean(map(ratio, group)) for ratio in RATIOS.values())]
        for label, group in groups.items()
    ]
    show(f"By {title} (geometric means)", rows, [title, *RATIOS])


def plot(results, sizes, path):
    figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
    for label in ("einops", "einx", "einops jit", "jreshape"):
        ratios = [
            geometric_mean(t[label] / t["copy"] for key, t in results.items() if key[0] == size)
            for size in sizes
        ]
        axes.plot(sizes, ratios, "o-", label=label, linewidth=3 if label == "jreshape" else 1.5)
    axes.axhline(1, color="gray", linestyle=":", label="plain copy")
    axes.set(yscale="log", ylabel="time over a plain copy's", title=machine())
    axes.set_yticks([0.5, 1, 2, 4, 8, 16], ["0.5", "1", "2", "4", "8", "16"])
    axes.minorticks_off()
    axes.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    print(machine())
    results = {}
    for key in itertools.product(options.sizes, DTYPES, options.cases, ("forward", "backward")):
        size, dtype, name, direction = key
        results[key] = measure(name, SIZES[size], dtype, direction == "backward")
    for position, title in enumerate(["size", "dtype", "case", "direction"]):
        summarize(title, results, position)
    speed_up = RATIOS["speed-up over best einops"]
    worst = sorted(results, key=lambda key: speed_up(results[key]))[:10]
    rows = [
        [" ".join(key), duration(t["jreshape"]), speed_up(t), RATIOS["noise"](t)]
        for key in worst
        for t in [results[key]]
    ]
    show("The worst cases", rows, ["case", "jreshape", "speed-up over best einops", "noise"])
    if options.plot:
        plot(results, options.sizes, options.plot)


if __name__ == "__main__":
    main()
