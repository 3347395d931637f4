"""The laws of `then`, against NumPy and einops on random chains."""

import pickle
import re
from dataclasses import replace
from functools import partial
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jreshape as jrs

from ..chains import INVERTIBLE, chains, composed, pads
from ..support import assert_same, collectives, counting, normal, primitives

P = jrs.plan


@settings(max_examples=300)
@given(chains())
def test_a_chain_does_what_its_links_do_in_numpy(chain):
    plans, by_hand = chain
    x = normal(plans[0].input_shape, dtype=float)
    expected = by_hand(x)
    from_the_right = plans[0] if len(plans) == 1 else plans[0].then(composed(plans[1:]))
    for plan in (composed(plans), from_the_right):
        assert (plan.input_shape, plan.output_shape) == (x.shape, expected.shape)
        np.testing.assert_allclose(plan(x), expected, rtol=1e-9, atol=1e-12, strict=True)


@given(chains())
def test_in_jax_with_the_handwritten_rule_against_jax_grad(chain):
    plans, by_hand = chain
    plan = composed(plans)
    x, g = normal(plan.input_shape), normal(plan.output_shape, 1)

    @jax.jit
    def everything(x, g):
        y, pull_back = jax.vjp(plan, x)
        return y, pull_back(g)[0], plan.backward(g, x)

    y, expected, found = everything(x, g)
    np.testing.assert_allclose(y, by_hand(x), rtol=1e-4, atol=1e-5, strict=True)
    for gradient in (found, plan.backward(g, x)):
        np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-5, strict=True)


@settings(max_examples=300)
@given(chains(INVERTIBLE, pads))
def test_a_plan_and_its_inverse_cancel(chain):
    plan = composed(chain[0])
    x = counting(plan.input_shape)
    assert_same(plan.inverse(plan(x)), x)
    assert_same(plan.undo(plan(x)), x)
    there_and_back = plan.then(plan.inverse)
    assert not there_and_back.moves_data
    assert there_and_back._program.operations == ()


@settings(max_examples=60)
@given(chains((*INVERTIBLE, "pad", "windows", "repeat"), pads))
def test_the_mask_is_true_where_an_input_element_lands(chain):
    plans, by_hand = chain
    plan = composed(plans)
    expected = by_hand(np.ones(plan.input_shape, bool), False)
    assert_same(np.broadcast_to(plan.mask, plan.output_shape), expected)


@settings(max_examples=100)
@given(chains())
def test_a_chain_is_a_value_with_a_picture(chain):
    plan = composed(chain[0])
    stored = pickle.dumps(plan)
    assert b"jreshape._" not in stored
    assert {plan: "found"}[pickle.loads(stored)] == "found"
    assert ElementTree.fromstring(plan.to_svg()).findtext("{*}text").startswith(str(plan))
    assert plan.to_dot().startswith("digraph")


@settings(max_examples=60)
@given(chains(("pad", "pad", "reduce", "rearrange"), longest=3))
def test_after_a_reduction_the_mask_is_true_where_a_group_had_a_real_element(chain):
    real = np.ones(chain[0][0].input_shape, bool)
    for plan, function in zip(chain[0], chain[1].links, strict=True):
        real = function(real, False) != 0 if plan._verbs != ("reduce",) else any_of(plan)(real)
    assert_same(np.broadcast_to(composed(chain[0]).mask, real.shape), real)


def any_of(plan):
    steps = (replace(s, reducer="any") if hasattr(s, "reducer") else s for s in plan._steps)
    return jrs.Plan(plan._verbs, tuple(steps))


def test_neighbouring_steps_fuse_into_one_transpose_or_one_reduction():
    first = P.rearrange((2, 6, 4, 5), "b (h p) w c -> (b h) c (p w)", p=3)
    second = P.rearrange(first.output_shape, "(b h) c (p w q) -> q b (p c) (h w)", b=2, p=3, q=2)
    x = jnp.zeros(first.input_shape)
    kinds = [type(step).__name__ for step in first.then(second)._steps]
    assert kinds == ["Regrouping"]
    pooled = first.then(P.reduce(first.output_shape, "n c k -> k n", "sum"))
    for plan in (pooled, pooled.then(P.rearrange(pooled.output_shape, "k n -> n k"))):
        assert [type(step).__name__ for step in plan._steps] == ["Reduction"]
    assert primitives(first.then(first.inverse), x) == []


def test_factors_that_clash_stay_two_steps():
    first = P.rearrange((2, 3), "a b -> (b a)")
    both = first.then(P.rearrange((6,), "(a b) -> b a", a=2))
    assert len(both._steps) == 2
    assert_same(both(counting((2, 3))), counting((2, 3)).T.reshape(2, 3).T)


def test_cropping_and_padding_again_does_not_cancel():
    plan = P.unflatten((5,), 0, (-1, 3), remainder="pad")
    again = plan.inverse.then(plan)
    assert again.moves_data
    assert again(np.ones((2, 3))).tolist() == [[1, 1, 1], [1, 1, 0]]
    assert again.mask.tolist() == [[True] * 3, [True, True, False]]


def test_a_reduction_of_one_element_still_sets_the_dtype():
    plan = P.rearrange((3,), "a -> a 1").then(P.reduce((3, 1), "a b -> a", "mean"))
    assert_same(plan(np.arange(3)), np.arange(3.0))


@pytest.mark.parametrize("reduction", ["mean", "max", "min", "prod", "all", np.median])
def test_padding_with_no_value_never_reaches_a_later_reduction(reduction):
    def pooled(remainder, pattern="n k c -> n c"):
        frames = P.windows((6, 2), 3, stride=2, axis=0, remainder=remainder)
        frames = frames.then(P.rearrange(frames.output_shape, "n c k -> n k c"))
        return frames.then(P.reduce(frames.output_shape, pattern, reduction))

    with pytest.raises(jrs.ShapeError, match="would count padding") as caught:
        pooled("pad")
    fixed = pooled(eval(re.search(r"remainder=(.*?\))", str(caught.value))[1]))
    x = normal((6, 2))
    if reduction not in ("mean", np.median):
        np.testing.assert_allclose(fixed(x)[-1], getattr(np, reduction)(x[4:], axis=0))
    assert pooled("pad", "n k c -> n k").mask.tolist()[-1] == [True, True, False]


def test_a_sum_may_follow_padding():
    plan = P.unflatten((5,), 0, (-1, 3), remainder="pad").then(P.reduce((2, 3), "n k -> n", "sum"))
    assert plan(np.ones(5)).tolist() == [3, 2]


def test_refusals_name_both_shapes():
    with pytest.raises(jrs.ShapeError, match=r"gives \(6,\), the second takes \(3, 2\)"):
        P.flatten((2, 3)).then(P.flatten((3, 2)))
    with pytest.raises(jrs.ShapeError, match="then takes a plan"):
        P.flatten((2, 3)).then(jnp.sin)


def long_chain(shape):
    plan = P.rearrange(shape, "b (h p) (w q) c -> b h w (p q) c", p=2, q=3, remainder=jrs.Pad(0))
    for make in (
        lambda s: P.reduce(s, "b h w k c -> b w h c", "max"),
        lambda s: P.repeat(s, "b w h c -> b (w 2) h c"),
        lambda s: P.windows(s, 3, stride=2, axis=1, remainder=jrs.Pad(mode="edge")),
        lambda s: P.reduce(s, "b w h c k -> b (c k)", "mean"),
    ):
        plan = plan.then(make(plan.output_shape))
    return plan


def value_and_gradients(x):
    plan = long_chain(x.shape)
    y, pull_back = jax.vjp(plan, x)
    return y, pull_back(y)[0], plan.backward(y, x)


def check_value_and_gradients(results, x):
    plan = long_chain(x.shape)
    gradient = plan.backward(plan(x), x)
    for found, expected in zip(results, (plan(x), gradient, gradient), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def test_one_export_of_a_chain_serves_every_size():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, h, w, 2"), "float32")
    exported = jax.export.export(jax.jit(value_and_gradients))(spec)
    for shape in [(1, 1, 1, 2), (2, 5, 7, 2), (3, 4, 6, 2)]:
        check_value_and_gradients(exported.call(normal(shape)), normal(shape))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_a_chain_keeps_a_sharded_batch_without_communication(kind):
    host = normal((8, 5, 7, 2))
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        x = jax.device_put(host, jax.P("data"))
        results = jax.jit(value_and_gradients)(x)
        assert collectives(value_and_gradients, x) == []
    assert [result.sharding.spec[0] for result in results] == ["data"] * 3
    check_value_and_gradients(results, host)


@given(chains(), st.booleans())
def test_random_chains_under_a_sharded_or_symbolic_vmap(chain, is_symbolic):
    plans, by_hand = chain
    mapped = jax.jit(jax.vmap(composed(plans)))
    host = normal((4, *plans[0].input_shape))
    if is_symbolic:
        shape = (*jax.export.symbolic_shape("b"), *host.shape[1:])
        y = jax.export.export(mapped)(jax.ShapeDtypeStruct(shape, "float32")).call(host)
    else:
        with jax.set_mesh(jax.make_mesh((4,), ("data",))):
            x = jax.device_put(host, jax.P("data"))
            y = mapped(x)
            assert collectives(mapped, x) == []
    np.testing.assert_allclose(y, list(map(by_hand, host)), rtol=1e-4, atol=1e-5)


def test_an_out_sharding_inside_a_chain_still_allows_its_move():
    with jax.set_mesh(jax.make_mesh((2, 4), ("x", "y"))):
        x = jax.device_put(counting((8, 4)), jax.P("x", "y"))
        flat = P.flatten((8, 4), out_sharding=jax.P("x"))
        plan = flat.then(P.reduce((32,), "(n 2) -> n", "max"))
        assert plan(x).sharding.spec == jax.P("x")
        assert_same(plan(x), counting((32,))[1::2])
        gradient = plan.backward(plan(x), x)
    assert gradient.sharding.spec == jax.P("x", "y")
    assert_same(gradient, counting((8, 4)) * np.float32([[0, 1, 0, 1]]))


def test_a_fused_step_keeps_the_names_of_both_plans():
    both = P.flatten((2, 3, 4), 1).then(P.rearrange((2, 12), "b (x y) -> y b x", y=2))
    assert str(both) == "flatten then rearrange (b=2, 3, 2*y=4) -> (y=2, b=2, 6)"


@pytest.mark.parametrize(("left", "right"), [("(a b u)", "(a b)"), ("(a b)", "(a b u)")])
def test_a_spare_factor_of_size_one_does_not_stop_a_fusion(left, right):
    first = P.rearrange((3, 2), f"b {left.replace('b', '')} -> {left}", a=2)
    both = first.then(P.rearrange((6,), f"{right} -> b {right.replace('b', '')}", a=2, b=3))
    assert both._program.operations == ()


def test_an_axis_of_size_one_is_still_carried_by_a_fused_step():
    def chain(shape):
        first = P.rearrange(shape, "b (h p) c -> (b h) p c", p=2)
        return first.then(P.rearrange(first.output_shape, "n p c -> (p c) n"))

    x = counting((5, 6, 4))
    assert_same(chain((1, 6, 1)).undo(chain(x.shape)(x)), x)


def test_undo_changes_the_rank_only_where_every_link_has_an_ellipsis():
    first = P.rearrange((4,), "(a b) ... -> b a ...", a=2)
    there_and_back = first.then(first.inverse)
    assert there_and_back.undo(np.ones((4, 5))).shape == (4, 5)
    padding = partial(P.rearrange, (2, 2), k=3, remainder="pad")
    assert first.then(padding("b (n k) ... -> b n k ...")).undo(np.ones((2, 1, 3, 5))).shape == (
        4,
        5,
    )
    for plan in (
        first.then(padding("b (n k) -> b n k")),
        first.then(padding("... b (n k) -> ... b n k")),
    ):
        with pytest.raises(jrs.ShapeError, match="to adapt"):
            plan.undo(np.ones((2, 1, 3, 5)))


def test_the_mask_follows_a_later_drop_and_a_later_padded_reduction():
    first = P.rearrange((5, 3), "(n k) c -> (n k) c", k=9, remainder=jrs.Pad(0))
    for axes, mask in [("(a 2) c -> a c", [1, 1, 1, 0]), ("n (a 2) -> n a", [1] * 5 + [0] * 4)]:
        dropped = first.then(P.reduce((9, 3), axes, "sum", remainder="drop"))
        assert dropped.mask.tolist() == [[real] for real in mask]
    for axes, mask in [("(a 2) c -> a c", [1, 1, 1, 0, 0]), ("n (a 2) -> n a", [1] * 5 + [0] * 4)]:
        pooled = first.then(P.reduce((9, 3), axes, "max", remainder="pad"))
        assert pooled.mask.tolist() == [[real] for real in mask]


def test_what_padding_cannot_change_may_follow_it():
    pairs = P.unflatten((5,), 0, (-1, 2), remainder="pad")
    assert pairs.then(P.reduce((3, 2), "n k -> n", "any"))(np.arange(5) < 4).tolist() == [1, 1, 0]
    assert pairs.then(P.reduce((3, 2), "n (k u) -> n k", "max", u=1)).output_shape == (3, 2)
