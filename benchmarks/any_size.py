"""Windows, padded plans and einsum inside jit, each beside what people write by hand."""

from functools import partial

import einops
import jax
import jax.numpy as jnp
from harness import main, race_gradients, race_jitted, random_array, show_ratios, speed_up
from jax import lax

import jreshape as jrs

# A shape, the first axis with windows, and the size and stride along each. Tuning used others.
WINDOWS = {
    "audio, 512 every 160": ((10, 96000), 1, (512,), (160,)),
    "audio, 2048 every 512": ((6, 110250), 1, (2048,), (512,)),
    "series, 12 every 1": ((48, 3000), 1, (12,), (1,)),
    "series of 7 features, 96 every 1": ((8, 700, 7), 1, (96,), (1,)),
    "3x3, NHWC, 24 channels": ((6, 48, 48, 24), 1, (3, 3), (1, 1)),
    "3x3, NCHW": ((4, 16, 64, 64), 2, (3, 3), (1, 1)),
    "3x3 every 2, NHWC, 48 channels": ((8, 65, 65, 48), 1, (3, 3), (2, 2)),
    "tiles, 96x96 every 64": ((2, 480, 608, 3), 1, (96, 96), (64, 64)),
}


def by_index(x, first, sizes, strides):
    """One index gather for all the axes."""
    count, index = len(sizes), []
    for i, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        starts = jnp.arange(0, x.shape[first + i] - size + 1, stride)
        others = [axis for axis in range(2 * count) if axis not in (i, count + i)]
        index.append(jnp.expand_dims(starts[:, None] + jnp.arange(size), others))
    y = x[(slice(None),) * first + tuple(index)]
    return jnp.moveaxis(y, range(first + count, first + 2 * count), range(-count, 0))


def by_dynamic_slice(x, first, sizes, strides):
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True), first):
        cut = partial(lax.dynamic_slice_in_dim, x, slice_size=size, axis=axis)
        starts = jnp.arange(0, x.shape[axis] - size + 1, stride)
        x = jnp.moveaxis(jax.vmap(cut, out_axes=axis)(starts), axis + 1, -1)
    return x


def by_stacking(x, first, sizes, strides):
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True), first):
        end = x.shape[axis] - size + 1
        x = jnp.stack([lax.slice_in_dim(x, i, i + end, stride, axis) for i in range(size)], -1)
    return x


def windows():
    cases = {}
    for case, (shape, first, sizes, strides) in WINDOWS.items():
        peers = [by_index, by_dynamic_slice] + [by_stacking] * (max(sizes) <= 16)
        functions = {
            peer.__name__: partial(peer, first=first, sizes=sizes, strides=strides)
            for peer in peers
        }
        axes = tuple(range(first, first + len(sizes)))
        functions["jreshape"] = partial(
            jrs.windows, size=sizes, stride=strides, axis=axes, remainder="drop"
        )
        x = random_array(shape)
        gradients = {
            name: lambda x, g, function=function: jax.vjp(function, x)[1](g)
            for name, function in functions.items()
        }
        forwards = race_jitted(functions, x)
        backwards = race_jitted(gradients, x, functions["jreshape"](x), rounds=7)
        cases[case] = {
            "over an index gather": speed_up(forwards, "by_index"),
            "over the best": speed_up(forwards),
            "gradient, over an index gather's": speed_up(backwards, "by_index"),
            "gradient, over the best": speed_up(backwards),
        }
    show_ratios("Windows inside jit: speed-up", cases)


def both_ways(functions, x):
    return {
        "forwards": speed_up(race_jitted(functions, x)),
        "value and gradient": speed_up(race_gradients(functions, x)),
    }


def padded_plans():
    def contenders(shape, pattern, size, there_and_back):
        plan = jrs.plan.rearrange(shape, pattern, p=size, q=size, remainder="pad")
        _, height, width, _ = shape
        sizes = {"p": size, "q": size, "h": -(-height // size), "w": -(-width // size)}

        def ours(x):
            return plan.undo(jnp.cumsum(plan(x), 0)) if there_and_back else plan(x)

        def by_hand(x):
            x = jnp.pad(x, ((0, 0), (0, -height % size), (0, -width % size), (0, 0)))
            y = einops.rearrange(x, pattern, **sizes)
            if not there_and_back:
                return y
            back = " -> ".join(pattern.split(" -> ")[::-1])
            return einops.rearrange(jnp.cumsum(y, 0), back, **sizes)[:, :height, :width]

        return {"jreshape": ours, "by hand": by_hand}

    cases = {}
    for case, shape, pattern, size in [
        ("patches", (6, 300, 275, 3), "b (h p) (w q) c -> b (h w) (p q c)", 16),
        ("windows", (4, 60, 45, 96), "b (h p) (w q) c -> (b h w) (p q) c", 7),
    ]:
        for label, there_and_back in ((case, False), (f"{case}, a sum, and undo", True)):
            functions = contenders(shape, pattern, size, there_and_back)
            cases[label] = both_ways(functions, random_array(shape))
    show_ratios("Padded plans inside jit: speed-up over jnp.pad, einops and a slice", cases)


def einsum():
    def heads(x):
        return x.reshape(*x.shape[:2], 6, -1)

    def mixing(x):
        return heads(x)[..., 0].mT[:, :, None] + x[:, None, :, :1]

    x = random_array((8, 200, 384))
    cases = {
        "attention scores": (
            lambda x: jrs.einsum(x, x + 1, "b t (h d), b s (h d) -> b h t s", h=6),
            lambda x: jnp.einsum("bthd,bshd->bhts", heads(x), heads(x + 1)),
        ),
        "attention values": (
            lambda x: jrs.einsum(mixing(x), x, "b h t s, b s (h d) -> b t (h d)"),
            lambda x: jnp.einsum("bhts,bshd->bthd", mixing(x), heads(x)).reshape(x.shape),
        ),
        "Gram matrix": (
            lambda x: jrs.einsum(x, x + 1, "b t i, b t j -> i j"),
            lambda x: jnp.einsum("bti,btj->ij", x, x + 1),
        ),
    }
    ratios = {
        case: both_ways({"jreshape": ours, "by hand": by_hand}, x)
        for case, (ours, by_hand) in cases.items()
    }
    show_ratios("einsum inside jit: speed-up over reshape and jnp.einsum", ratios)


if __name__ == "__main__":
    # JAX runs a program of under 1,000 operations, such as our gather, on the calling thread, and
    # any other on a worker. The peers would share that worker's memory, and warm the cache for
    # each other. So every program runs on the calling thread.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    main(windows, padded_plans, einsum)
