"""Random rearrangements, and the work that may stand around one."""

import math
import re
from itertools import pairwise
from typing import NamedTuple

import jax.numpy as jnp

# Each pattern, with the sizes that its names may have. `b` is then chosen to give the array's size.
SIDE, PATCH, SCALE = range(4, 33), (2, 4, 7, 8, 14, 16), (2, 2, 3, 4)
COLORS, WIDTHS = (1, 3, 3, 4, 8, 16, 64), (8, 24, 32, 48, 64, 96, 128)
IMAGE = {"h": SIDE, "w": SIDE, "p": PATCH, "c": COLORS}
FEATURES = {"h": range(8, 65), "w": range(8, 65), "p": SCALE, "c": COLORS + WIDTHS[:4]}
HEADS = {"t": range(32, 600), "h": (2, 3, 4, 8, 12, 16), "d": (16, 32, 40, 64, 64, 80, 128)}
WINDOWS = {"h": range(2, 9), "w": range(2, 9), "p": (4, 7, 8), "c": WIDTHS}
PATTERNS = {
    "b (h p) (w q) c -> b (h w) (p q c)": IMAGE,
    "b (h w) (p q c) -> b (h p) (w q) c": IMAGE,
    "b c (h p) (w q) -> b (h w) (c p q)": IMAGE,
    "b (h w) (c p q) -> b c (h p) (w q)": IMAGE,
    "b (t r) (h p) (w q) c -> b (t h w) (r p q c)": IMAGE | {"t": range(2, 7), "r": (2,)},
    "b t (h d) -> b h t d": HEADS,
    "b h t d -> b t (h d)": HEADS,
    "b t (k h d) -> k b h t d": HEADS | {"k": (3,)},
    "b (h p) (w q) c -> (b h w) (p q) c": WINDOWS,
    "(b h w) (p q) c -> b (h p) (w q) c": WINDOWS,
    "b (c p q) h w -> b c (h p) (w q)": FEATURES,
    "b c (h p) (w q) -> b (c p q) h w": FEATURES,
    "b h w (p q c) -> b (h p) (w q) c": FEATURES,
    "b (h p) (w q) c -> b h w (p q c)": FEATURES,
    "b h w (p c) -> b h w (c p)": FEATURES | {"c": WIDTHS},
    "b c h w -> b (h w) c": FEATURES,
    "b h w c -> b c h w": FEATURES,
}
SHUFFLED = 3  # so many more draws in each round are patterns that nobody would write
LARGE, SMALL = (2**17, 2**21), (2**8, 2**13)  # the least and the most elements of an array


class Case(NamedTuple):
    pattern: str
    sizes: dict
    shape: tuple
    dtype: str

    def __str__(self):
        return f"{self.pattern} of {self.dtype}{list(self.shape)}"


def draw_cases(random, elements=LARGE):
    """Cases without end. Each pattern comes once in each round."""
    while True:
        kinds = [*PATTERNS.items(), *(_shuffled(random) for _ in range(SHUFFLED))]
        for pattern, choices in random.sample(kinds, len(kinds)):
            yield _with_sizes(random, pattern, choices, elements)


def _shuffled(random):
    def grouped(names):
        cuts = [0, *sorted(random.sample(range(1, len(names)), 2)), len(names)]
        return " ".join(f"({' '.join(names[i:j])})" for i, j in pairwise(cuts))

    names = order = list("cdefg")[: random.randint(3, 5)]
    while order == names:
        order = random.sample(names, len(names))
    choices = dict.fromkeys(names, (2, 3, 4, 5, 8, 12, 16, 27, 32, 50, 64))
    return f"b {grouped(names)} -> b {grouped(order)}", choices


def _with_sizes(random, pattern, choices, elements):
    groups = [
        group.strip("()").split() for group in re.findall(r"\(.*?\)|\w+", pattern.split("->")[0])
    ]
    while True:
        sizes = {name: random.choice(options) for name, options in choices.items()}
        sizes |= {"q": sizes.get("p"), "b": 1}
        sizes = {name: sizes[name] for group in groups for name in group}
        least, most = elements
        sizes["b"] = round(least * (most / least) ** random.random() / math.prod(sizes.values()))
        if sizes["b"]:
            shape = tuple(math.prod(sizes[name] for name in group) for group in groups)
            dtype = random.choice(["float32", "float32", "bfloat16", "uint8"])
            return Case(pattern, sizes, shape, dtype)


def alone(rearrange, x, weights):
    return rearrange(x)


def between_elementwise_operations(rearrange, x, weights):
    return jnp.maximum(rearrange(x * x + 1) * 3, 2)


def before_a_dense_layer(rearrange, x, weights):
    return rearrange(x).astype(weights.dtype) @ weights


CONTEXTS = alone, between_elementwise_operations, before_a_dense_layer
