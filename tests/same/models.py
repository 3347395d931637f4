"""A small transformer written twice in JAX, with a bug to plant by its name.

The line of each bug ends in a comment with that name, which is where the tests expect it.
"""

from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

B, T, D, H, LAYERS = 2, 5, 16, 4, 2
_random = np.random.default_rng(0)
X = _random.normal(size=(B, T, D)).astype(np.float32)
SHAPES = {"qkv": (D, 3 * D), "out": (D, D), "up": (D, D), "down": (D, D), "gain": (D,)}
WEIGHTS = {
    name: _random.normal(size=(LAYERS, *shape)).astype(np.float32) / 4 + (name == "gain")
    for name, shape in SHAPES.items()
}
WEIGHTS = {name: x.astype(np.float32) for name, x in WEIGHTS.items()}


@cache
def line_of(name, file=__file__):
    lines = Path(file).read_text("utf-8").splitlines()
    (number,) = (n for n, x in enumerate(lines, 1) if name in x.partition("  # ")[2].split())
    return number


def reference(x):
    """Separate queries, keys and values, and a loop over the layers."""
    for n in range(LAYERS):
        w = {name: stacked[n].astype(x.dtype) for name, stacked in WEIGHTS.items()}
        h = jax.nn.standardize(x, epsilon=1e-5, algorithm="stable") * w["gain"]
        q, k, v = (jnp.dot(h, part).reshape(B, T, H, -1) for part in np.split(w["qkv"], 3, 1))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 2
        weights = jax.nn.softmax(jnp.where(np.tri(T, dtype=bool), scores, -jnp.inf))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(B, T, D)
        x = x + jnp.dot(mixed, w["out"])  # their_out
        x = x + jnp.dot(jax.nn.gelu(jnp.dot(x, w["up"]), approximate=False), w["down"])
    return x


def block(x, w, bug):
    """One example, with a fused projection and the heads first."""
    x_hat = x - x.mean(-1, keepdims=True)
    variance = (x_hat * x_hat).mean(-1, keepdims=True)
    x_hat = x_hat / jnp.sqrt(variance + (1e-6 if bug == "epsilon" else 1e-5))  # epsilon
    qkv = (x_hat * w["gain"]) @ w["qkv"]
    shape, order = ((T, H, 3, -1), (2, 1, 0, 3)) if bug == "qkv" else ((T, 3, H, -1), (1, 2, 0, 3))
    qkv = qkv.reshape(shape).transpose(order)  # qkv
    q, k, v = (qkv[n] for n in ((0, 2, 1) if bug == "exchange" else (0, 1, 2)))  # exchange
    scores = q @ k.mT / (4 if bug == "scale" else 2)  # scale
    mask = jnp.tri(T, k=int(bug == "mask"), dtype=bool)  # mask
    scores = jnp.where(mask, scores, -1e9)
    weights = jax.nn.softmax(scores, 1 if bug == "axis" else 2)  # axis
    y = weights @ v
    y = (y if bug == "merge" else y.swapaxes(0, 1)).reshape(T, D)  # merge
    x = x + y @ w["out"]  # weight flip
    h = x @ w["up"]
    h = jax.nn.gelu(h, approximate=bug == "gelu")  # gelu
    return x + h @ w["down"]


def port(bug=None, *, dtype=np.float32, is_scanned=False):
    weights = {name: x.astype(dtype) for name, x in WEIGHTS.items()}
    if bug in ("weight", "flip"):
        weights["out"][1] = (
            weights["out"][1].T.copy() if bug == "weight" else weights["out"][1, ::-1]
        )
    weights = jax.tree.map(jnp.asarray, weights)

    @jax.checkpoint
    def layer(x, w):
        return jax.vmap(lambda x: block(x, w, bug))(x), None

    def looped(x):
        x = x.astype(dtype)
        for n in range(LAYERS):
            x, _ = layer(x, {name: stacked[n] for name, stacked in weights.items()})
        return x

    return jax.jit(lambda x: jax.lax.scan(layer, x, weights)[0]) if is_scanned else looped
