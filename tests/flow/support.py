import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jreshape as jrs
from tests.support import normal

X = normal((3, 8, 4))
SAME = "b t d -> b t d"
TOKENS = np.random.default_rng(0).integers(3, 9, (3, 8))
CAUSAL = np.tri(8, dtype=bool)


def attention(x, allowed=True, fill=-1e9):
    return jax.nn.softmax(jnp.where(allowed, x @ x.mT / 4, fill)) @ x


def fft_convolution(x, spectrum=None):
    n = x.shape[1]
    spectrum = jnp.fft.rfft(normal((n, 1)), 2 * n, axis=0) if spectrum is None else spectrum
    return jnp.fft.irfft(jnp.fft.rfft(x.astype("float32"), 2 * n, axis=1) * spectrum, axis=1)[:, :n]


def failure(*args, **options):
    with pytest.raises(AssertionError) as caught:
        jrs.check_flow(*args, **options)
    return caught.value


def leak(*args, **options):
    return str(failure(*args, **options))
