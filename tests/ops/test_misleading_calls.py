"""Calls that could give a plausible wrong result are refused, with the cause and the remedy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.experimental.ode import odeint

import jreshape as jrs
from jreshape.nnx import Apply, Flatten

from ..support import assert_same, counting

PREPEND = ", t -> (1 + t)"


@pytest.mark.parametrize(
    "plan",
    [
        jrs.plan.windows((8,), 4, stride=2, padding="same"),
        jrs.plan.windows((8,), 4, stride=4, padding=[(3, 1)]),
        jrs.plan.windows((8,), 4, stride=2, remainder=jrs.Pad(offset=1)),
        jrs.plan.rearrange((5,), "(n size) -> n size", size=4, remainder=jrs.Pad(side="start")),
    ],
    ids=str,
)
def test_undo_refuses_a_scale_at_which_the_leading_padding_is_not_whole(plan):
    x = counting(plan.input_shape)
    with pytest.raises(jrs.ShapeError, match=r"at 1/2 of the scale.*would not stay whole"):
        plan.undo(plan(x)[:, ::2], size=2)
    assert_same(plan.undo(plan(x).repeat(2, 1), size=8), x.repeat(2))


def test_undo_at_half_scale_takes_an_even_leading_padding():
    plan, x = jrs.plan.windows((7,), 4, stride=2, padding=[(2, 1)]), counting((7,))
    assert_same(plan.undo(plan(x)[:, ::2], size=2), x[::2])


@pytest.mark.parametrize(
    "fn",
    [
        jax.nn.softmax,
        jax.jit(jax.nn.log_softmax),
        partial(jax.nn.standardize, epsilon=0.1),
        scipy.special.softmax,
        np.sort,
        jnp.flip,
        jnp.fft.fft,
        jax.lax.cummax,
    ],
)
def test_a_function_that_works_along_an_axis_needs_brackets(fn):
    for call in (lambda: jrs.apply(fn, np.ones((3, 3)), "b t -> t b"), lambda: Apply(fn, "b t")):
        with pytest.raises(jrs.PatternError, match=r"works along an axis.*in \[\]"):
            call()


def test_brackets_and_a_users_function_of_the_same_name_pass():
    def flip(x):
        return -x

    x = counting((2, 3))
    assert_same(jrs.apply(flip, x, "b t -> t b"), -x.T)
    assert_same(jrs.apply(jnp.flip, x, "b [t] -> [t] b"), x[:, ::-1].T)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "uint8"])
def test_a_number_is_joined_under_jit_as_it_is_eagerly(dtype):
    x, expected = jnp.ones(2, dtype), np.array([0, 1, 1], dtype)
    assert_same(jrs.concat(0, x, PREPEND), expected)
    assert_same(jax.jit(lambda x: jrs.concat(0, x, PREPEND))(x), expected)
    assert_same(jax.jit(jrs.concat, static_argnums=2)(0, x, PREPEND), expected)


@pytest.mark.parametrize(
    ("number", "dtype"), [(2**24 + 1, "float32"), (-1, "uint8"), (1e6, "float16")]
)
def test_a_number_that_would_change_is_refused_under_jit_too(number, dtype):
    for concat in (jrs.concat, jax.jit(jrs.concat, static_argnums=2)):
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="does not hold"):
            concat(number, jnp.ones(2, dtype), PREPEND).block_until_ready()


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("b (3 h e) -> b h e, b h e, b h e", "A product is split by rearrange"),
        ("b (h + e) -> b (e + h)", "a part cannot hold a sum.*split and then concat"),
        ("b (h + e) -> b e, b h", "in the order of their terms"),
        ("b h, b e -> b (h + e)", "has its sum on the left"),
    ],
)
def test_split_says_what_to_write(pattern, message):
    with pytest.raises(jrs.PatternError, match=message):
        jrs.split(np.ones((2, 12)), pattern, h=2)


def through_odeint(f, x):
    return jax.jacrev(lambda x: odeint(lambda y, t: f(y), x, jnp.arange(2.0)))(x)


def through_cg(f, x):
    return jax.jacrev(lambda x: jax.scipy.sparse.linalg.cg(f, x)[0])(x)


def through_cond(f, x):
    return jax.vmap(lambda flag: jax.lax.cond(flag, f, jnp.sin, x))(jnp.array([True, False]))


@pytest.mark.usefixtures("default_promotion")
@pytest.mark.parametrize("transform", [through_odeint, through_cg, through_cond])
def test_a_layer_says_that_jax_maps_some_functions_by_itself(transform):
    def trace(layer):
        f = partial(transform, lambda y: layer(y).reshape(y.shape))
        return jax.eval_shape(f, jnp.ones((2, 3)))

    with pytest.raises(jrs.ShapeError, match="JAX also applies vmap by itself"):
        trace(Flatten())
    assert trace(Flatten(batch_dims=1)).shape[-2:] == (2, 3)
