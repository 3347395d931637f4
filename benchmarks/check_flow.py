"""The time of `check_flow` on a small transformer, with its compilations.

python -m benchmarks.check_flow [length]
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jreshape as jrs

LAYERS, WIDTH, HEADS, VOCABULARY, BATCH = 2, 64, 4, 256, 4


class Block(nnx.Module):
    def __init__(self, **options):
        self.norms = nnx.List(nnx.LayerNorm(WIDTH, **options) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, **options)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, **options)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, **options)

    def __call__(self, x):
        x += self.attention(self.norms[0](x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.down(nnx.gelu(self.up(self.norms[1](x))))


def transformer(dtype):
    options = {"dtype": dtype, "rngs": nnx.Rngs(0)}
    return nnx.Sequential(
        nnx.Embed(VOCABULARY, WIDTH, **options),
        *(Block(**options) for _ in range(LAYERS)),
        nnx.Linear(WIDTH, VOCABULARY, **options),
    )


if __name__ == "__main__":
    length = int(sys.argv[1]) if sys.argv[1:] else 128
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(BATCH, length))
    checks = {
        "apart and causal": {"apart": "b", "causal": "t"},
        "required": {"required": {"t": np.tri(length, dtype=bool)}},
    }
    for dtype in (jnp.float32, jnp.bfloat16):
        for name, conditions in checks.items():
            model = transformer(dtype)
            jax.clear_caches()
            start = time.perf_counter()
            jrs.check_flow(model, tokens, "b t -> b t v", **conditions)
            print(f"{dtype.__name__}, {name}: {time.perf_counter() - start:.1f} s", flush=True)
