"""Common layout changes, each alone, beside einops and a plain copy. sweep.py has random ones."""

import einops
import einx
import jax
import jax.numpy as jnp
from harness import main, race_gradients, race_jitted, race_on, random_array, show_ratios, speed_up

import jreshape as jrs

# The pattern, its sizes and an input shape. The thresholds were set on other sizes.
CASES = {
    "patchify": ("b (h p) (w q) c -> b (h w) (p q c)", {"p": 16, "q": 16}, (5, 384, 288, 3)),
    "unpatchify": (
        "b (h w) (p q c) -> b (h p) (w q) c",
        {"h": 18, "p": 14, "q": 14},
        (9, 324, 588),
    ),
    "patchify NCHW": ("b c (h p) (w q) -> b (h w) (c p q)", {"p": 14, "q": 14}, (5, 3, 336, 336)),
    "patchify video": (
        "b (t r) (h p) (w q) c -> b (t h w) (r p q c)",
        {"r": 2, "p": 8, "q": 8},
        (3, 12, 120, 120, 3),
    ),
    "split heads": ("b t (h d) -> b h t d", {"d": 64}, (6, 257, 1024)),
    "merge heads": ("b h t d -> b t (h d)", {}, (6, 16, 256, 72)),
    "windows": ("b (h p) (w q) c -> (b h w) (p q) c", {"p": 7, "q": 7}, (7, 42, 42, 128)),
    "pixel shuffle NCHW": ("b (c p q) h w -> b c (h p) (w q)", {"p": 2, "q": 2}, (3, 12, 180, 240)),
    "pixel shuffle NHWC": ("b h w (p q c) -> b (h p) (w q) c", {"p": 2, "q": 2}, (4, 90, 120, 40)),
    "space to depth": ("b (h p) (w q) c -> b h w (p q c)", {"p": 2, "q": 2}, (6, 320, 288, 3)),
    "channel shuffle": ("b h w (g c) -> b h w (c g)", {"g": 3}, (18, 20, 20, 240)),
    "NCHW to tokens": ("b c h w -> b (h w) c", {}, (7, 384, 24, 24)),
    "NHWC to NCHW": ("b h w c -> b c h w", {}, (6, 300, 300, 3)),
}


def contenders(pattern, sizes):
    return {
        "jreshape": lambda x: jrs.rearrange(x, pattern, **sizes),
        "einops": lambda x: einops.rearrange(x, pattern, **sizes),
    }


def inside_jit():
    for dtype in ("float32", "uint8"):
        cases = {}
        for case, (pattern, sizes, shape) in CASES.items():
            functions = contenders(pattern, sizes)
            functions |= {"again": functions["einops"], "copy": lambda x: x.reshape(-1)}
            jitted = {name: jax.jit(lambda x, f=f: f(x)) for name, f in functions.items()}
            times = race_on(jitted, random_array(shape, dtype))
            cases[case] = {
                "speed-up over einops": speed_up(times, "einops"),
                "time in copies": times["jreshape"] / times["copy"],
                "einops' in copies": times["einops"] / times["copy"],
                "einops over itself": times["einops"] / times["again"],
            }
        show_ratios(f"Rearrangements inside jit, {dtype}", cases)


def needless():
    """XLA deletes a plain rearrangement before a sum of everything, and may keep a fast path."""
    cases = {}
    for case, (pattern, sizes, shape) in CASES.items():
        alone, x = contenders(pattern, sizes), random_array(shape)
        summed = {name: lambda x, f=f: jnp.sum(f(x) ** 2) for name, f in alone.items()}
        cases[case] = {
            "value and gradient": speed_up(race_gradients(alone, x)),
            "before a sum of all": speed_up(race_jitted(summed, x, rounds=5)),
        }
    show_ratios("Rearrangements inside jit, float32: speed-up over einops", cases)


def eager():
    for dtype, megabytes in (("float32", 4), ("uint8", 4)):
        cases = {}
        for case, (pattern, sizes, shape) in CASES.items():
            example = random_array((1, *shape[1:]), dtype)
            x = jnp.repeat(example, round(megabytes * 2**20 / example.nbytes), axis=0)
            functions = contenders(pattern, sizes)
            functions["jitted"] = jax.jit(functions["einops"])
            functions["einx"] = lambda x, pattern=pattern, sizes=sizes: einx.id(pattern, x, **sizes)
            times = race_on(functions, x, rounds=5)
            cases[case] = {
                "over eager einops": speed_up(times, "einops"),
                "over einx": speed_up(times, "einx"),
                "over the faster of eager and jitted einops": speed_up(times, "einops", "jitted"),
            }
        show_ratios(f"Eager rearrangements, {megabytes} MB of {dtype}: speed-up", cases)


if __name__ == "__main__":
    main(inside_jit, needless, eager)
