import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas

from jreshape._internals.staging import is_in_kernel, is_staged


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda f: f, False),
        (jax.grad, False),
        (lambda f: jax.vmap(jax.grad(f), axis_size=2, in_axes=None), False),
        (jax.jit, True),
        (lambda f: jax.jit(jax.grad(f)), True),
        (lambda f: jax.grad(jax.checkpoint(f)), True),
    ],
)
def test_jax_still_tells_whether_it_is_building_a_program(transform, expected):
    seen = []
    transform(lambda x: seen.append(is_staged()) or x)(jnp.float32(1))
    assert seen == [expected], "JAX's `unsafe_am_i_under_a_jit_DO_NOT_USE` has changed"


def test_jax_still_tells_whether_a_kernel_is_being_traced():
    seen, x = [is_in_kernel(if_unknown=True)], jnp.ones(8)
    kernel = pallas.pallas_call(lambda *_: seen.append(is_in_kernel(if_unknown=False)), x)
    jax.eval_shape(kernel, x)
    assert seen == [False, True], "Pallas' `axis_frame` has changed"
