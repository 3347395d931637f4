"""In a Pallas kernel, a verb takes the plain path by itself. The kernels need no device."""

import re
from functools import partial

import einops
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas
from jax.experimental.pallas import triton

import jreshape as jrs
import jreshape.nnx
from tests.run.test_accelerators import EVERYTHING, X
from tests.support import assert_same, normal

pytestmark = [
    pytest.mark.usefixtures("one_device", "default_promotion"),
    pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated"),
]

SHAPE = (128, 256)  # large enough for the fast paths
TILES = "a (b 2) -> a b"
CALLS = {
    "max": lambda library, x: library.reduce(x, "a b -> a 1", "max"),
    "min of tiles": lambda library, x: library.reduce(x, "(a 8) b -> a b", "min"),
    "mean of tiles": lambda library, x: library.reduce(x, "(a 8) b -> a b", "mean"),
    "transpose": lambda library, x: library.rearrange(x, "a b -> b a"),
    "repeat": lambda library, x: library.repeat(x, "a b -> 2 a b"),
    "einsum": lambda library, x: library.einsum(x, x, "a k, b k -> a b"),
}


def in_kernel(function, x, **options):
    def kernel(source, target):
        target[...] = function(source[...])

    return pallas.pallas_call(kernel, jax.eval_shape(function, x), **options)(x)


def lower_kernel(function, platform):
    options = {"compiler_params": triton.CompilerParams()} if platform == "cuda" else {}
    traced = jax.jit(partial(in_kernel, function, **options)).trace(jnp.zeros(SHAPE))
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_kernel_lowers(call, platform):
    assert "custom_call" in lower_kernel(partial(call, jrs), platform)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_layer_that_guesses_its_batch_lowers_in_a_kernel(platform):
    layer = jreshape.nnx.Flatten()
    assert "custom_call" in lower_kernel(lambda x: layer(x.reshape(128, 1, 256)), platform)


def test_a_jitted_helper_is_traced_anew_for_a_kernel_and_keeps_its_fast_path_outside():
    helper = jax.jit(lambda x: jrs.reduce(x, TILES, "max"))
    assert "platform_index" in str(helper.trace(jnp.zeros(SHAPE)).jaxpr)
    assert "custom_call" in lower_kernel(helper, "cuda")
    assert "platform_index" in str(helper.trace(jnp.zeros(SHAPE)).jaxpr)


def test_a_kernel_gives_the_right_values_and_keeps_a_nan():
    x = normal(SHAPE)
    x[::3, 5] = np.nan
    found = in_kernel(lambda x: jrs.reduce(x, TILES, "max"), x, interpret=True)
    assert_same(found, einops.reduce(x, TILES, "max"))


def test_no_verb_or_layer_leaves_a_fast_path_or_a_guard_in_a_kernel():
    def kernel(source, target):
        for name, function in EVERYTHING.items():
            jaxpr = str(jax.make_jaxpr(partial(function))(source[...]))
            found[name] = re.findall("platform_index|jreshape_unmapped", jaxpr)

    found = {}
    jax.eval_shape(pallas.pallas_call(kernel, X), X)
    assert found == {name: [] for name in EVERYTHING}
