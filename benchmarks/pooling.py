"""Max and mean pooling, beside einops and `lax.reduce_window`, which Flax's pooling calls."""

import itertools
import math
from functools import partial

import einops
import jax
import jax.numpy as jnp
import numpy as np
from harness import main, race_gradients, race_jitted, race_on, random_array, show_ratios, speed_up
from jax import lax

import jreshape as jrs

# Each case is a shape, and the window along each axis. The thresholds were set on other sizes.
CASES = {
    "2x2, NHWC, 3 channels": ((12, 256, 192, 3), (1, 2, 2, 1)),
    "2x2, NHWC, 16 channels": ((24, 72, 72, 16), (1, 2, 2, 1)),
    "2x2, NHWC, 64 channels": ((20, 40, 40, 64), (1, 2, 2, 1)),
    "3x3, NHWC, 4 channels": ((16, 150, 180, 4), (1, 3, 3, 1)),
    "2x2, NCHW, 96 wide": ((12, 20, 96, 96), (1, 1, 2, 2)),
    "2x2, NCHW, 20 wide": ((40, 128, 20, 20), (1, 1, 2, 2)),
    "3x3, NCHW": ((10, 24, 90, 90), (1, 1, 3, 3)),
    "4x4, NCHW": ((6, 12, 160, 160), (1, 1, 4, 4)),
    "2, NTC, 2 channels": ((20, 48000, 2), (1, 2, 1)),
    "4, NTC, 128 channels": ((12, 1500, 128), (1, 4, 1)),
    "2, NCT": ((24, 40, 2000), (1, 1, 2)),
    "4, NCT": ((40, 1, 44100), (1, 1, 4)),
}
# A shape, the axes with windows, their size and stride, and the padding.
OVERLAPPING = {
    "3x3 every 2, NHWC, 64 channels": ((6, 48, 48, 64), (1, 2), 3, 2, "same"),
    "3x3 every 2, NHWC, 24 channels": ((12, 55, 55, 24), (1, 2), 3, 2, 0),
    "3x3 every 2, NHWC, 3 channels": ((6, 192, 192, 3), (1, 2), 3, 2, "same"),
    "3x3 every 2, NCHW": ((6, 24, 72, 72), (2, 3), 3, 2, "same"),
    "3x3 every 1, NHWC": ((6, 28, 28, 96), (1, 2), 3, 1, "same"),
    "3 every 2, NTC": ((6, 2001, 48), (1,), 3, 2, 0),
    "a moving 1,000 of 50,000": ((50_000,), (0,), 1000, 1, 0),
}

LONG_AXES = [
    ((16, 40, 40, 64), "b h w c -> b h w"),
    ((24, 50, 1000), "b t v -> b t"),
    ((16, 40, 40, 64), "b h w c -> b c"),
    ((12, 400, 192), "b t d -> b d"),
    ((16, 40, 40, 64), "b h w c -> h w c"),
    ((120, 300, 18), "b t c -> b"),
]


def pattern_of(window):
    names = "abcd"[: len(window)]
    axes = [f"({name} {k})" if k > 1 else name for name, k in zip(names, window, strict=True)]
    return f"{' '.join(axes)} -> {' '.join(names)}"


def reduce_window(x, window, reduction, padding="VALID"):
    if reduction == "max":
        return lax.reduce_window(x, -np.inf, lax.max, window, window, padding)
    return lax.reduce_window(x, 0.0, lax.add, window, window, padding) / math.prod(window)


def contenders(window, reduction):
    pattern = pattern_of(window)
    return {
        "jreshape": lambda x: jrs.reduce(x, pattern, reduction),
        "einops": lambda x: einops.reduce(x, pattern, reduction),
        "reduce_window": lambda x: reduce_window(x, window, reduction),
    }


def compare(title, measure):
    """`measure(functions, x)` gives a ratio for each column."""
    for reduction in ("max", "mean"):
        cases = {
            case: measure(contenders(window, reduction), random_array(shape))
            for case, (shape, window) in CASES.items()
        }
        show_ratios(f"{title}, {reduction}: speed-up", cases)


def over_each(times):
    return {
        "over einops": speed_up(times, "einops"),
        "over reduce_window": speed_up(times, "reduce_window"),
        "over the faster": speed_up(times, "einops", "reduce_window"),
    }


def inside_jit():
    def measure(functions, x):
        times = race_jitted(functions | {"again": functions["einops"]}, x)
        return over_each(times) | {"einops over itself": times["einops"] / times["again"]}

    compare("Pooling inside jit", measure)


def gradient():
    compare(
        "Pooling inside jit, value and gradient",
        lambda functions, x: over_each(race_gradients(functions, x, rounds=7)),
    )


def overlapping():
    """Beside `reduce_window`. Its gradient goes to one of several ties, but the data has none."""
    cases = {}
    for case, (shape, axes, size, stride, padding) in OVERLAPPING.items():
        x, ratios = random_array(shape), cases.setdefault(case, {})
        window, strides = ([n if a in axes else 1 for a in range(x.ndim)] for n in (size, stride))
        for reduction in ("max", "sum"):
            start, combine = (-np.inf, lax.max) if reduction == "max" else (0.0, lax.add)
            options = {"stride": stride, "axis": axes, "padding": padding, "reduction": reduction}
            functions = {
                "jreshape": partial(jrs.windows, size=(size,) * len(axes), **options),
                "reduce_window": partial(
                    lax.reduce_window,
                    init_value=start,
                    computation=combine,
                    window_dimensions=window,
                    window_strides=strides,
                    padding=padding or "VALID",
                ),
            }
            ratios[reduction] = speed_up(race_jitted(functions, x, rounds=5))
            ratios[f"{reduction}, with gradient"] = speed_up(race_gradients(functions, x, rounds=3))
    show_ratios("Overlapping pooling inside jit: speed-up over reduce_window", cases)


def long_axes():
    """There is no fast path here, and on jax 0.10 it takes a second pass to keep a NaN."""
    cases = {}
    for shape, pattern in LONG_AXES:
        x = random_array(shape)
        functions = {
            library.__name__: lambda x, it=library, pattern=pattern: it.reduce(x, pattern, "max")
            for library in (jrs, einops)
        }
        cases[f"{pattern} of {shape}"] = {
            "forwards": speed_up(race_jitted(functions, x, rounds=25)),
            "value and gradient": speed_up(race_gradients(functions, x, rounds=25)),
        }
    show_ratios("A max over long axes inside jit: speed-up over einops", cases)


def without_jit():
    def measure(functions, x):
        del functions["reduce_window"]
        in_numpy = race_on(functions, np.asarray(x), rounds=3)
        eager = race_on(functions | {"jitted": jax.jit(functions["einops"])}, x, rounds=7)
        return {"NumPy, over einops": speed_up(in_numpy), "eager, over its best": speed_up(eager)}

    compare("Pooling without jit", measure)


def padded():
    """Every pooled axis is one short, and the padding must not count."""

    def by_hand(x, window, reduction):
        widths = [(0, -size % k) for size, k in zip(x.shape, window, strict=True)]
        pool = partial(einops.reduce, pattern=pattern_of(window))
        if reduction == "max":
            return pool(jnp.pad(x, widths, constant_values=-np.inf), reduction="max")
        counts = pool(jnp.pad(ones_along(x, window), widths), reduction="sum")
        return pool(jnp.pad(x, widths), reduction="sum") / counts

    def by_window(x, window, reduction):
        widths = [(0, -size % k) for size, k in zip(x.shape, window, strict=True)]
        y = reduce_window(x, window, reduction, widths)
        if reduction == "max":
            return y
        return y / reduce_window(ones_along(x, window), window, reduction, widths)

    def ones_along(x, window):
        return jnp.ones([size if k > 1 else 1 for size, k in zip(x.shape, window, strict=True)])

    cases = {}
    for case, reduction in itertools.product(list(CASES)[::2], ("max", "mean")):
        shape, window = CASES[case]
        x = random_array([size - (k > 1) for size, k in zip(shape, window, strict=True)])
        ours = partial(jrs.reduce, reduction=reduction, remainder="pad")
        functions = {
            "jreshape": lambda x, ours=ours, window=window: ours(x, pattern_of(window)),
            "pad and einops": partial(by_hand, window=window, reduction=reduction),
            "reduce_window": partial(by_window, window=window, reduction=reduction),
        }
        cases[f"{case}, {reduction}"] = {
            "forwards": speed_up(race_jitted(functions, x, rounds=7)),
            "value and gradient": speed_up(race_gradients(functions, x, rounds=7)),
        }
    show_ratios("Padded pooling inside jit: speed-up over the best hand-written code", cases)


def dropped():
    """Every pooled axis is one too long, and its last element is left out."""
    cases = {}
    for case, reduction in itertools.product(list(CASES)[1::2], ("max", "mean")):
        shape, window = CASES[case]
        x = random_array([size + (k > 1) for size, k in zip(shape, window, strict=True)])
        options = {"pattern": pattern_of(window), "reduction": reduction}
        kept = tuple(map(slice, shape))
        functions = {
            "jreshape": partial(jrs.reduce, remainder="drop", **options),
            "einops": lambda x, kept=kept, options=options: einops.reduce(x[kept], **options),
            "reduce_window": partial(reduce_window, window=window, reduction=reduction),
        }
        cases[f"{case}, {reduction}"] = over_each(race_jitted(functions, x))
    show_ratios("Pooling that drops a remainder, inside jit: speed-up", cases)


if __name__ == "__main__":
    main(inside_jit, gradient, overlapping, long_axes, without_jit, padded, dropped)
