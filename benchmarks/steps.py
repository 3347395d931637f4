"""Whole steps of small models, where a fast path could cost a fusion. Also their compilation.

Each model is written once, and takes the library that does its shape changes.
"""

import time
from functools import partial
from types import SimpleNamespace

import einops
import jax
import jax.numpy as jnp
from flax import linen as nn
from harness import (
    duration,
    main,
    race_jitted,
    race_on,
    random_array,
    show,
    show_ratios,
    speed_up,
    take_turns,
)

import jreshape as jrs

POOL = "b (h 2) (w 2) c -> b h w c"
FLAX_POOLS = {"max": nn.max_pool, "mean": nn.avg_pool}
FLAX = SimpleNamespace(reduce=lambda x, _, reduction: FLAX_POOLS[reduction](x, (2, 2), (2, 2)))


def cnn(library, x, *, widths, reduction="max"):
    for width in widths:
        x = library.reduce(nn.relu(nn.Conv(width, (3, 3))(x)), POOL, reduction)
    return nn.Dense(10)(x.reshape(len(x), -1))


def attention(library, x, heads):
    qkv = nn.Dense(3 * x.shape[-1], use_bias=False)(nn.LayerNorm()(x))
    q, k, v = library.rearrange(qkv, "b t (qkv h d) -> qkv b h t d", qkv=3, h=heads)
    mixed = nn.softmax(q @ k.mT / q.shape[-1] ** 0.5) @ v
    return nn.Dense(x.shape[-1])(library.rearrange(mixed, "b h t d -> b t (h d)"))


def perceptron(x):
    width = x.shape[-1]
    return nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x))))


def vit(library, x):
    x = nn.Dense(192)(library.rearrange(x, "b (h p) (w q) c -> b (h w) (p q c)", p=16, q=16))
    for _ in range(2):
        x += attention(library, x, heads=3)
        x += perceptron(x)
    return nn.Dense(10)(x.mean(1))


def swin(library, x):
    x = nn.Dense(48)(library.rearrange(x, "b (h p) (w q) c -> b h w (p q c)", p=4, q=4))
    for heads, shift in ((2, 0), (4, 3)):
        sizes = {"h": x.shape[1] // 7, "w": x.shape[2] // 7, "p": 7, "q": 7}
        y = jnp.roll(x, -shift, (1, 2))
        y = library.rearrange(y, "b (h p) (w q) c -> (b h w) (p q) c", **sizes)
        y = attention(library, y, heads)
        y = library.rearrange(y, "(b h w) (p q) c -> b (h p) (w q) c", **sizes)
        x += jnp.roll(y, shift, (1, 2))
        x += perceptron(x)
        merged = library.rearrange(x, "b (h p) (w q) c -> b h w (p q c)", p=2, q=2)
        x = nn.Dense(2 * x.shape[-1])(nn.LayerNorm()(merged))
    return nn.Dense(10)(x.mean((1, 2)))


def upscaler(library, x):
    x = nn.Conv(27, (3, 3))(nn.relu(nn.Conv(16, (3, 3))(x)))
    return nn.sigmoid(library.rearrange(x, "b h w (c p q) -> b (h p) (w q) c", p=3, q=3))


CNNS = {
    "CNN, 28 px, 32-64 channels": (partial(cnn, widths=(32, 64)), (96, 28, 28, 1)),
    "CNN, 32 px, 32-64-128": (partial(cnn, widths=(32, 64, 128)), (48, 32, 32, 3)),
    "CNN, 96 px, 8-16-32": (partial(cnn, widths=(8, 16, 32)), (24, 96, 96, 3)),
}
OTHERS = {
    "CNN with mean pooling, 16-48": (
        partial(cnn, widths=(16, 48), reduction="mean"),
        (32, 48, 48, 3),
    ),
    "ViT": (vit, (8, 160, 160, 3)),
    "Swin": (swin, (4, 112, 112, 3)),
    "pixel-shuffle upscaler": (upscaler, (8, 64, 64, 3)),
}


class Model(nn.Module):
    function: object

    @nn.compact
    def __call__(self, x):
        return self.function(x)


def steps_of(model, libraries, x):
    """The parameters, and each library's inference step and training step."""
    modules = {name: Model(partial(model, library)) for name, library in libraries.items()}

    def train(module, parameters, x):
        return jax.value_and_grad(lambda p: jnp.mean((module.apply(p, x) - 1) ** 2))(parameters)

    parameters = jax.jit(modules["einops"].init)(jax.random.key(0), x)
    return parameters, {
        "inference": {name: module.apply for name, module in modules.items()},
        "training": {name: partial(train, module) for name, module in modules.items()},
    }


def compare(title, models, libraries):
    results = {"inference": {}, "training": {}}
    for case, (model, shape) in models.items():
        x = random_array(shape)
        parameters, steps = steps_of(model, libraries | {"again": einops}, x)
        for kind, functions in steps.items():
            times = race_jitted(functions, parameters, x, rounds=21)
            peers = [name for name in libraries if name != "jreshape"]
            results[kind][case] = {f"over {peer}": speed_up(times, peer) for peer in peers} | {
                "einops over itself": times["einops"] / times["again"],
                "jreshape, ms": times["jreshape"] * 1e3,
            }
    for kind, cases in results.items():
        show_ratios(f"{title}, {kind} step: speed-up", cases)


def cnns():
    compare("CNNs with max pooling", CNNS, {"jreshape": jrs, "einops": einops, "Flax": FLAX})


def cnn_workarounds():
    """On jax 0.10.2, XLA's library runs a convolution on one core unless a reduction joins it."""
    options = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    by_function = SimpleNamespace(reduce=lambda x, pattern, _: jrs.reduce(x, pattern, jnp.max))
    libraries, cases = {"jreshape": jrs, "einops": einops, "with jnp.max": by_function}, {}
    for case, (model, shape) in CNNS.items():
        x = random_array(shape)
        parameters, steps = steps_of(model, libraries, x)
        jitted = {name: jax.jit(step) for name, step in steps["inference"].items()}
        jitted["with the option"] = jax.jit(
            steps["inference"]["jreshape"], compiler_options=options
        )
        times = race_on(jitted, parameters, x, rounds=21)
        cases[case] = {name: times["einops"] / times[name] for name in jitted if name != "einops"}
    show_ratios("CNNs with max pooling, inference step: speed-up over einops", cases)


def other_models():
    compare("Other models", OTHERS, {"jreshape": jrs, "einops": einops})


def compilation():
    def seconds_to_compile(function, *arguments):
        jax.clear_caches()
        start = time.perf_counter()
        jax.jit(function).lower(*arguments).compile()
        return time.perf_counter() - start

    def row(case, functions, *arguments):
        times = take_turns(functions, 3, lambda n: seconds_to_compile(functions[n], *arguments))
        return [case, duration(times["jreshape"]), 1 / speed_up(times)]

    rows, libraries = [], {"jreshape": jrs, "einops": einops}
    for case, (model, shape) in (CNNS | OTHERS).items():
        x = random_array(shape)
        parameters, steps = steps_of(model, libraries, x)
        rows += [row(f"{case}, {kind}", step, parameters, x) for kind, step in steps.items()]
    alone = {name: lambda x, it=it: it.reduce(x, POOL, "max") for name, it in libraries.items()}
    rows.append(row("max pooling alone", alone, random_array((12, 256, 192, 3))))
    show("Tracing and compiling", rows, ["", "jreshape", "time over einops'"])


if __name__ == "__main__":
    main(cnns, cnn_workarounds, other_models, compilation)
