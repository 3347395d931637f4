"""Bytes of device memory that each fast path and its peers would move on an H100. Nothing runs."""

import sys
from functools import partial

import einops
import h100
import jax
import jax.numpy as jnp
from any_size import WINDOWS, by_dynamic_slice, by_index
from flax import linen as nn
from harness import main, show
from interfaces import SEVERAL
from steps import FLAX, cnn, steps_of

import jreshape as jrs

NHWC, NCHW = "b (h p) (w q) c -> b h w c", "b c (h p) (w q) -> b c h w"
PATCHES = "b (h p) (w q) c -> b (h w) (p q c)"
FLAX_POOLS = {"max": nn.max_pool, "mean": nn.avg_pool}


def by_pattern(verb, pattern, *arguments, **sizes):
    return {
        library.__name__: lambda x, it=library: getattr(it, verb)(x, pattern, *arguments, **sizes)
        for library in (jrs, einops)
    }


def tiles(pattern, reduction):
    functions = by_pattern("reduce", pattern, reduction, p=2, q=2)
    if pattern == NHWC:
        functions["Flax"] = partial(FLAX_POOLS[reduction], window_shape=(2, 2), strides=(2, 2))
    return functions


def overlapping(reduction, size=(3, 3)):
    options = {"stride": 2, "axis": (1, 2)[: len(size)], "padding": "same", "reduction": reduction}
    flax = {"window_shape": size, "strides": (2,) * len(size), "padding": "SAME"}
    return {
        "jreshape": partial(jrs.windows, size=size, **options),
        "Flax": partial(FLAX_POOLS[reduction], **flax),
    }


def windows(case):
    shape, first, sizes, strides = WINDOWS[case]
    axes = tuple(range(first, first + len(sizes)))
    ours = partial(jrs.windows, size=sizes, stride=strides, axis=axes, remainder="drop")
    peers = {
        peer.__name__: partial(peer, first=first, sizes=sizes, strides=strides)
        for peer in (by_index, by_dynamic_slice)
    }
    return shape, {"jreshape": ours} | peers


def between_elementwise(functions):
    return {name: lambda x, f=f: f(x * 3) + 1 for name, f in functions.items()}


CASES = {
    "max 2x2, NHWC": ((64, 112, 112, 64), tiles(NHWC, "max")),
    "max 2x2, NCHW": ((64, 64, 112, 112), tiles(NCHW, "max")),
    "max 2, 1-D": ((64, 4000, 64), by_pattern("reduce", "b (t 2) c -> b t c", "max")),
    "max 3x3 every 2, padded": ((64, 112, 112, 64), overlapping("max")),
    "max 3 every 2, 1-D, padded": ((64, 4000, 64), overlapping("max", (3,))),
    "mean 2x2, NCHW": ((64, 64, 112, 112), tiles(NCHW, "mean")),
    "mean 3x3 every 2, padded": ((64, 112, 112, 64), overlapping("mean")),
    "patchify between elementwise operations": (
        (64, 224, 224, 3),
        between_elementwise(by_pattern("rearrange", PATCHES, p=14, q=14)),
    ),
} | {f"windows: {case}": windows(case) for case in WINDOWS}


def fast_paths():
    def cell(functions, x):
        found = {n: h100.traffic(*h100.value_and_gradient(f, x)) for n, f in functions.items()}
        return [found.pop("jreshape").over_least, min(t.over_least for t in found.values())]

    rows = [
        [
            case,
            *(n for d in ("float32", "bfloat16") for n in cell(f, jax.ShapeDtypeStruct(shape, d))),
        ]
        for case, (shape, f) in CASES.items()
    ]
    headers = ["", "float32", "best peer", "bfloat16", "best peer"]
    show("Value and gradient: bytes moved, over each argument and result once", rows, headers)


def training_step():
    """The bytes of a convolution include the workspace that XLA sets aside for it."""
    libraries = {"jreshape": jrs, "einops": einops, "Flax": FLAX}
    x = jax.ShapeDtypeStruct((128, 112, 112, 3), "float32")
    parameters, steps = steps_of(
        partial(cnn, widths=(64, 128, 256)), libraries, jnp.zeros((1, *x.shape[1:]))
    )
    found = {name: h100.traffic(step, parameters, x) for name, step in steps["training"].items()}
    rows = [[name, t.kernels, t.moved / 1e6, t.scratch / 1e6] for name, t in found.items()]
    show("A CNN's training step", rows, ["", "kernels", "MB moved", "MB of scratch"])


def several_arrays():
    rows = []
    for case, (shapes, ours, by_hand, *_) in SEVERAL.items():
        arrays = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes(48, 620, 576)]
        rows.append([case, *(h100.traffic(f, *arrays).over_least for f in (ours, by_hand))])
    show("Bytes moved, over each argument and result once", rows, ["", "jreshape", "by hand"])


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # or the plugin looks for a GPU, and gives up
    sys.exit(h100.what_is_missing() or main(fast_paths, training_step, several_arrays))
