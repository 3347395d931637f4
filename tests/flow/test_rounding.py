"""No leak that was seen passes for rounding, and no rounding is called a leak."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jreshape as jrs
from jreshape._checks.flow import effects
from tests.flow.support import CAUSAL, SAME, X, attention, failure, fft_convolution, leak
from tests.support import normal

pytestmark = pytest.mark.usefixtures("default_promotion")

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 32, 32), dtype=np.uint8)
ROUTER = normal((4, 4))


def noise(x):
    return jax.random.normal(jax.random.key(0), x.shape, x.dtype)


def experts(x, axis):
    """Each expert takes 75% of the tokens at most."""
    tokens = x.reshape(1, -1, 4) if axis is None else x
    chosen = jax.nn.one_hot((tokens @ ROUTER).argmax(-1), 4)
    kept = (chosen * (chosen.cumsum(1) <= 0.75 * tokens.shape[1])).sum(-1, keepdims=True)
    return x + (kept * jnp.tanh(tokens)).reshape(x.shape)


BETWEEN_EXAMPLES = {
    "beside a fill": (lambda x: jnp.where(x > 0, jax.nn.standardize(x, 0), -1e9), X),
    "beside a large channel": (lambda x: x * np.float32([1e6, 1, 1, 1]) + 0.01 * x.mean(0), X),
    "in 16 bits beside noise": (lambda x: x + 0.01 * x.mean(0) + noise(x), X.astype("bfloat16")),
    "a maximum that each image holds": (lambda x: x / x.max(), IMAGES),
    "a minimum that each image holds": (lambda x: x - x.min(), IMAGES),
    "a maximum under a root": (lambda x: jnp.sqrt(x / x.max()), IMAGES.astype("float32")),
    "a threshold": (lambda x: jnp.where(x.max() > 1, x / 255, x), IMAGES.astype("float32")),
    "a capacity that only the whole batch fills": (lambda x: experts(x, None), normal((2, 16, 4))),
    "a shared capacity": (lambda x: experts(x, None), normal((4, 16, 4))),
    "in float64": (lambda x: x + 1e-9 * x.mean(0), X.astype("float64")),
}


@pytest.mark.parametrize("name", BETWEEN_EXAMPLES)
def test_leaks_between_examples(name):
    fn, x = BETWEEN_EXAMPLES[name]
    with jax.enable_x64(x.dtype == "float64"):
        before, after = failure(fn, x, SAME, apart="b").inputs
        is_changed = (before != after).any((1, 2))
        assert not np.array_equal(
            *(np.asarray(jax.jit(fn)(x))[~is_changed] for x in (before, after))
        )


@pytest.mark.parametrize("scale", [1e-5, 1e-7])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_residual_branch_that_starts_small(scale, dtype):
    def block(allowed):
        return lambda x: x + scale * attention(x, allowed)

    assert leak(block(True), X.astype(dtype), SAME, causal="t")
    assert jrs.check_flow(block(CAUSAL), X.astype(dtype), SAME, causal="t")


def test_a_huge_model_in_16_bits_is_widened_only_for_a_change_that_was_seen(monkeypatch):
    x, weights = np.asarray(2 + np.abs(X), "bfloat16"), jnp.full(4, 1e-3, "bfloat16")
    arguments = (lambda x: x + 1024 + weights * x[:, ::-1]), x, SAME
    assert "when it runs in float64" in leak(*arguments, causal="t")
    monkeypatch.setattr(effects, "_MOST_WEIGHTS_ALWAYS_WIDENED", 3)
    assert jrs.check_flow(*arguments, causal="t")


def test_the_witness_has_the_new_value():
    message = leak(
        lambda x: jnp.where(x > 0, jnp.roll(x, -1), -1e9), X[0, :, 0], "t -> t", causal="t"
    )
    assert "Its new value was" in message


def test_a_tolerance_is_no_fraction_of_a_fill():
    def fn(x):
        return jnp.where(x > 0, x + 0.1 * x.mean(0), -1e9)

    assert leak(fn, X, SAME, apart="b", tolerance=1e-3)


def test_nan_in_the_padding_counts_as_it_does_under_jit():
    mask = np.arange(8) < np.array([[8], [6], [3]])
    x, real = np.where(mask[..., None], X, np.nan), jrs.named(mask, "b t")

    def multiplied(x):
        return (x * mask[..., None]).sum(1)

    assert np.isnan(jax.jit(multiplied)(x)).any()
    assert "from nan" in leak(multiplied, x, "b t d -> b d", real=real)
    assert jrs.check_flow(lambda x: x.sum(1, where=mask[..., None]), x, "b t d -> b d", real=real)


SPECTRUM = np.fft.rfft(np.exp(-np.arange(64)[:, None] / 50), 128, axis=0).astype("complex64")


def two_convolutions(x):
    return jax.nn.standardize(fft_convolution(jax.nn.gelu(fft_convolution(x, SPECTRUM)), SPECTRUM))


def chunked_scan(x):
    chunks = x.reshape(len(x), -1, 16, x.shape[-1])
    totals = chunks.sum(2)
    return (chunks.cumsum(2) + (totals.cumsum(1) - totals)[:, :, None]).reshape(x.shape)


ROUNDED = {
    "a spectrum computed beforehand": (two_convolutions, "float32"),
    "the same under jit": (jax.jit(two_convolutions), "float32"),
    "a chunked scan": (chunked_scan, "float32"),
    "a chunked scan in 16 bits": (chunked_scan, "bfloat16"),
    "beside noise": (lambda x: chunked_scan(x) + noise(x), "bfloat16"),
    "argmax of 16 bits": (lambda x: chunked_scan(x).argmax(-1, keepdims=True), "bfloat16"),
    "in float64": (chunked_scan, "float64"),
    "a mask of -1e4": (lambda x: attention(x, np.tri(64, dtype=bool), -1e4), "float32"),
    "a norm with no epsilon": (lambda x: np.tri(64) @ (x / x.std(-1, keepdims=True)), "float32"),
}


@pytest.mark.parametrize("name", ROUNDED)
def test_rounding_is_no_leak(name):
    fn, dtype = ROUNDED[name]
    with jax.enable_x64(dtype == "float64"):
        x = normal((2, 64, 8)).astype(dtype)
        assert jrs.check_flow(fn, x, "b t d -> b t e", causal="t", apart="b").count("holds") == 2


def test_a_slight_leak_is_told_from_a_rounded_spectrum():
    def fn(x):
        return fft_convolution(x, SPECTRUM).at[:, 40].add(1e-5 * x[:, 50])

    assert "t=50" in leak(fn, normal((2, 64, 8)), SAME, causal="t")


def test_a_capacity_for_each_example_is_no_leak():
    assert jrs.check_flow(lambda x: experts(x, 1), normal((4, 16, 4)), SAME, apart="b", causal="t")
