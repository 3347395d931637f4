"""In a Pallas kernel, a verb takes the plain path by itself. The kernels need no device."""

import re
from contextlib import nullcontext
from functools import partial

import einops
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas
from jax.experimental.pallas import mosaic_gpu, triton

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
H100 = jax.sharding.AbstractMesh(
    (), (), abstract_device=jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda")
)
CALLS = {
    "max": lambda x: jrs.reduce(x, "a b -> a 1", "max"),
    "min of tiles": lambda x: jrs.reduce(x, "(a 8) b -> a b", "min"),
    "mean of tiles": lambda x: jrs.reduce(x, "(a 8) b -> a b", "mean"),
    "transpose": lambda x: jrs.rearrange(x, "a b -> b a"),
    "repeat": lambda x: jrs.repeat(x, "a b -> 2 a b"),
    "einsum": lambda x: jrs.einsum(x, x, "a k, b k -> a b"),
}


def in_kernel(function, x, **options):
    def kernel(source, target):
        target[...] = function(source[...])

    return pallas.pallas_call(kernel, jax.eval_shape(function, x), **options)(x)


def lower_kernel(function, backend):
    """The text of a program with one kernel, which applies `function` to all of its input."""
    x = jnp.zeros(SHAPE)
    if backend == "mosaic_gpu":

        def kernel(source, target):
            whole = (source, ()) if jax.__version_info__ < (0, 12) else (source,)
            block = mosaic_gpu.load(*whole, layout=mosaic_gpu.Layout.WGMMA, optimized=False)
            target[...] = function(block)

        call = mosaic_gpu.kernel(kernel, out_type=jax.eval_shape(function, x))
    else:
        options = {"compiler_params": triton.CompilerParams()} if backend == "triton" else {}
        call = partial(in_kernel, function, **options)
    platform = "tpu" if backend == "tpu" else "cuda"
    with nullcontext() if backend == "tpu" else jax.sharding.use_abstract_mesh(H100):
        return jax.jit(call).trace(x).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("backend", ["triton", "tpu"])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_kernel_lowers(call, backend):
    assert "custom_call" in lower_kernel(call, backend)


def test_a_max_lowers_for_mosaic_gpu():
    assert "mosaic_gpu" in lower_kernel(lambda x: jrs.reduce(x, "a b -> a", "max"), "mosaic_gpu")


@pytest.mark.parametrize("backend", ["triton", "tpu"])
def test_a_layer_that_guesses_its_batch_lowers_in_a_kernel(backend):
    layer = jreshape.nnx.Flatten()
    assert "custom_call" in lower_kernel(lambda x: layer(x.reshape(128, 1, 256)), backend)


def test_a_jitted_helper_is_traced_anew_for_a_kernel_and_keeps_its_fast_path_outside():
    helper = jax.jit(lambda x: jrs.reduce(x, TILES, "max"))
    assert "platform_index" in str(helper.trace(jnp.zeros(SHAPE)).jaxpr)
    assert "custom_call" in lower_kernel(helper, "triton")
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
