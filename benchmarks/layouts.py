"""Real layout changes, each at any size."""

from math import prod

# The pattern, its sizes, and one example's shape from small to large. The batch makes up the rest.
CASES = {
    "patchify": (
        "b (h p) (w q) c -> b (h w) (p q c)",
        {"p": 16, "q": 16},
        [(16, 32, 3), (96, 96, 3), (224, 224, 3)],
    ),
    "patchify NCHW": (
        "b c (h p) (w q) -> b (h w) (c p q)",
        {"p": 14, "q": 14},
        [(3, 14, 28), (3, 98, 98), (3, 224, 224)],
    ),
    "patchify video": (
        "b (t r) (h p) (w q) c -> b (t h w) (r p q c)",
        {"r": 2, "p": 8, "q": 8},
        [(2, 8, 16, 3), (4, 48, 48, 3), (16, 112, 112, 3)],
    ),
    "split heads": ("b t (h d) -> b h t d", {"d": 64}, [(8, 128), (50, 384), (197, 768)]),
    "fused qkv": (
        "b t (qkv h d) -> qkv b h t d",
        {"qkv": 3, "d": 32},
        [(5, 192), (33, 768), (256, 1536)],
    ),
    "windows": (
        "b (h p) (w q) c -> (b h w) (p q) c",
        {"p": 7, "q": 7},
        [(7, 14, 8), (14, 14, 96), (56, 56, 96)],
    ),
    "pixel shuffle": (
        "b h w (c p q) -> b (h p) (w q) c",
        {"p": 2, "q": 2},
        [(8, 8, 12), (40, 40, 12), (64, 64, 64)],
    ),
    "space to depth": (
        "b (h p) (w q) c -> b h w (p q c)",
        {"p": 2, "q": 2},
        [(16, 16, 3), (80, 80, 3), (320, 320, 3)],
    ),
    "channel shuffle": (
        "b h w (g c) -> b h w (c g)",
        {"g": 4},
        [(4, 4, 48), (14, 14, 116), (28, 28, 240)],
    ),
    "NCHW to NHWC": ("b c h w -> b h w c", {}, [(3, 16, 16), (3, 80, 80), (3, 224, 224)]),
    "NHWC to NCHW": ("b h w c -> b c h w", {}, [(6, 6, 24), (20, 20, 48), (56, 56, 64)]),
    "kernel transpose": ("o i h w -> h w i o", {}, [(8, 3, 3), (64, 3, 3), (512, 3, 3)]),
    "matrix transpose": ("a b -> b a", {}, [(32,), (300,), (3072,)]),
}


def shape_of(name, nbytes, itemsize):
    """About `nbytes` large, with the largest example that leaves a sensible batch."""
    examples = CASES[name][2]
    least_batch = 24 if "transpose" in name else 1
    fitting = [shape for shape in examples if prod(shape) * itemsize * least_batch <= nbytes]
    example = (fitting or examples[:1])[-1]
    return (max(1, round(nbytes / (prod(example) * itemsize))), *example)
