"""Arrays whose every bit matters, and ways to reach the fast paths and to see them."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jreshape._run.fast import choice, pooling, transposes
from jreshape._run.multi_array import contraction

BARRIER = 'inlineable = "false"'


def lower_thresholds(monkeypatch):
    """Arrays of a few elements take the fast paths of large ones, in plans that are made afresh."""
    monkeypatch.setattr(choice, "LEAST_ELEMENTS", 1)
    monkeypatch.setattr(transposes, "LEAST_ROW_FOR_BARRIER", 3)
    monkeypatch.setattr(pooling, "LEAST_NUMPY_CHUNKS", 0)
    monkeypatch.setattr(contraction, "LEAST_WORK_FOR_BLAS", 0)


def random_bits(shape, dtype):
    """Half the bytes are set so as to make NaNs, quiet and signalling, with payloads."""
    random, count = np.random.default_rng(0), np.prod(shape, dtype=int) * jnp.dtype(dtype).itemsize
    raw = np.where(
        random.random(count) < 0.5,
        random.choice([0x7F, 0xFF, 0x81, 0x7D], count),
        random.integers(0, 256, count),
    )
    return raw.astype(np.uint8).view(dtype).reshape(shape)


def assert_same_bits(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert np.asarray(found).tobytes() == np.asarray(expected).tobytes()


def lowered(function, shape, dtype="float32", platform="cpu"):
    traced = jax.jit(partial(function)).trace(jax.ShapeDtypeStruct(shape, dtype))
    return traced.lower(lowering_platforms=(platform,)).as_text()


def operations(text):
    return re.findall(r"stablehlo\.(\w+)", text)


def gradient(function):
    return jax.grad(lambda x: jnp.sum(function(x) ** 2))
