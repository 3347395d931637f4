"""`report.mixing` against its oracle: change one example, and see which results change."""

import dataclasses
import gc
import types
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.experimental import io_callback
from jax.extend.core import Primitive

import jreshape as jrs
from tests.support import normal

N = 4
CUBE = (N, N, N)
EYE = np.eye(N, dtype="float32")


def ranks(x, axis):
    return jnp.argsort(x, axis)


def along(function):
    """`function` works on the leading axis."""
    return lambda x, axis: jnp.moveaxis(function(jnp.moveaxis(x, axis, 0)), 0, axis)


def pooled(x, axis):
    window = [3 if i == axis else 1 for i in range(3)]
    return lax.reduce_window(x, 0.0, lax.add, window, (1, 1, 1), "SAME")


def convolved(x):
    kernel = jnp.ones((3, 1, 1))
    flat = x.reshape(N, -1).T[..., None]
    layout = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(flat, kernel, (1,), "SAME", dimension_numbers=layout).T.reshape(
        CUBE
    )


def until_large(x):
    return lax.while_loop(lambda y: jnp.abs(y).sum() < 200, lambda y: y * 1.01, x)


def marked_if(decide, x):
    """`decide(x)` says whether 1 is added, and its answer passes only through a reference."""
    mark = jax.new_ref(0.0)
    lax.cond(decide(x), jax.jit(lambda: jax.ref.set(mark, (), 1.0)), lambda: None)
    return x + mark[...]


def counted_until(decide, x):
    count = jax.new_ref(0.0)
    lax.while_loop(
        decide, lambda y: (jax.ref.addupdate(count, (), 1.0), jnp.abs(y) * 1.5 + 0.01)[1], x
    )
    return x + count[...]


def rewritten(x, target, source):
    cells = jax.new_ref(x)
    cells[target] = cells[source] * 2
    return jax.freeze(cells)


def accumulated(x, keep):
    total = jax.new_ref(jnp.zeros((N, N)))

    def add(y):
        total[...] = total[...] / 2 + y if keep else y
        return total[...]

    return lax.map(add, x)


def mapped(function):
    return jax.vmap(function, axis_name="i")


def unfolded(unfold, order="t b"):
    """Fold 2N frames of each example in `order`, and unfold them with the examples first."""

    def function(x):
        frames = jrs.rearrange(jnp.hstack([x, 2 * x]), f"b t d -> ({order}) d")
        return unfold(frames)

    return function


UNFOLDINGS = {
    "reshape": lambda x: x.reshape(N, -1, N),
    "pattern": lambda x: jrs.rearrange(x, "(b t) d -> b (t d)", b=N),
    "split": lambda x: jnp.stack(jnp.split(x, N)),
    "slices": lambda x: jnp.concatenate([x[None, i : i + 2 * N] for i in range(0, len(x), 2 * N)]),
    "gather": lambda x: x[np.arange(len(x)).reshape(N, -1)],
    "scatter": lambda x: jnp.zeros((N, 2 * N, N)).at[np.divmod(np.arange(len(x)), 2 * N)].set(x),
    "map": lambda x: lax.map(jnp.sin, x.reshape(N, -1, N)),
    "vmap": lambda x: jax.vmap(lambda i: lax.dynamic_slice_in_dim(x, 2 * N * i, 2 * N))(
        jnp.arange(N)
    ),
}
# Each function keeps the shape, and mixes along the given axis and no other.
MIXERS = {
    "centre": lambda x, axis: x - x.mean(axis, keepdims=True),
    "softmax": lambda x, axis: jax.nn.softmax(x / 4, axis),
    "cumsum": jnp.cumsum,
    "cumlogsumexp": lambda x, axis: lax.cumlogsumexp(x, axis),
    "sort": jnp.sort,
    "top_k": lambda x, axis: jnp.moveaxis(lax.top_k(jnp.moveaxis(x, axis, -1), N)[0], -1, axis),
    "fft": lambda x, axis: jnp.fft.fft(x, axis=axis).real,
    "flip": jnp.flip,
    "roll": lambda x, axis: jnp.roll(x, 1, axis),
    "pool": pooled,
    "take_along": lambda x, axis: jnp.take_along_axis(x, ranks(x, axis), axis),
    "put_along": lambda x, axis: jnp.put_along_axis(x * 0, ranks(x, axis), x, axis, inplace=False),
    "permute": lambda x, axis: jnp.take(x, np.array([2, 0, 3, 1]), axis),
    "matmul": along(lambda x: jnp.tensordot(normal((N, N)), x, 1)),
    "convolve": along(convolved),
    "shift": along(lambda x: jnp.pad(x, ((1, 0), (0, 0), (0, 0)))[:-1]),
    "first": along(lambda x: jnp.broadcast_to(x[0], CUBE)),
    "repeat_half": along(lambda x: jnp.repeat(x[:2], 2, 0)),
    "tile_half": along(lambda x: jnp.tile(x[:2], (2, 1, 1))),
    "interleave": along(lambda x: x.reshape(2, 2, N, N).swapaxes(0, 1).reshape(CUBE)),
    "overwrite": along(lambda x: x.at[1].set(x[3])),
    "update": along(lambda x: lax.dynamic_update_slice(x, x[:2], (1, 0, 0))),
    "segments": along(lambda x: jax.ops.segment_sum(x, np.array([0, 0, 2, 3]), N)),
    "recur": along(lambda x: lax.scan(lambda c, y: (c / 2 + y,) * 2, x[0] * 0, x)[1]),
    "delay": along(lambda x: lax.scan(lambda c, y: (y, c), jnp.zeros((N, N)), x)[1]),
    "solve": along(lambda x: jnp.linalg.solve(EYE + 1, x.reshape(N, -1)).reshape(CUBE)),
    "write": along(lambda x: rewritten(x, 1, 3)),
    "write_in_loop": along(partial(accumulated, keep=True)),
    "sum_of_all": along(mapped(lambda x: x + lax.psum(x, "i"))),
    "first_of_all": along(mapped(lambda x: lax.all_gather(x, "i")[0])),
    "pass_on": along(mapped(lambda x: lax.pshuffle(x, "i", [1, 2, 3, 0]))),
}
# Each function moves data along the given axis, and mixes along none.
MOVERS = {
    "tanh": lambda x, axis: jnp.tanh(x),
    "flip_twice": lambda x, axis: jnp.flip(jnp.flip(x, axis) * 2, axis),
    "roll_and_back": lambda x, axis: jnp.roll(jnp.roll(x, 1, axis) + 1, -1, axis),
    "fold": along(lambda x: jnp.sin(x.reshape(N * N, N)).reshape(CUBE)),
    "fold_behind": along(
        lambda x: jnp.sin(x.swapaxes(0, 1).reshape(-1)).reshape(CUBE).swapaxes(0, 1)
    ),
    "halves": along(lambda x: jnp.concatenate([x[:1] + 1, jnp.sin(x[1:])])),
    "split": along(lambda x: jnp.concatenate(jnp.split(x, 2))),
    "unstack": along(lambda x: jnp.stack(jnp.unstack(x))),
    "pad_and_crop": along(lambda x: lax.pad(x, 0.0, ((2, 1, 1), (0, 0, 0), (0, 0, 0)))[2:9:2]),
    "iota_gather": along(lambda x: x[jnp.arange(N)]),
    "iota_scatter": along(lambda x: jnp.zeros(CUBE).at[jnp.arange(N)].add(x)),
    "update_in_place": along(lambda x: lax.dynamic_update_slice(x, x[1:3] * 2, (1, 0, 0))),
    "dynamic_slice": along(lambda x: x.at[2:].add(lax.dynamic_slice(x, (2, 0, 0), (2, N, N)))),
    "map": along(lambda x: lax.map(jnp.sin, x)),
    "microbatch": along(lambda x: lax.map(jnp.sin, x, batch_size=3)),
    "tile_and_mean": along(lambda x: jnp.tile(x, (2, 1, 1)).reshape(2, *CUBE).mean(0)),
    "bitcast": lambda x, axis: lax.bitcast_convert_type(
        lax.bitcast_convert_type(x, "uint8"), "float32"
    ),
    "gradient": lambda x, axis: jax.grad(lambda y: jnp.sin(y).sum())(x),
    "loop": lambda x, axis: lax.fori_loop(0, 2, lambda _, y: jnp.sin(y), x),
    "branch": lambda x, axis: lax.cond(True, jnp.sin, jnp.cos, x),
    "write_back": along(lambda x: rewritten(x, slice(1, 3), slice(1, 3))),
    "overwrite_in_loop": along(partial(accumulated, keep=False)),
    "write_if_constant": lambda x, axis: marked_if(lambda _: jnp.array(True), x),
    "polynomial": lambda x, axis: x + jax.scipy.special.ndtr(x) + jnp.sinc(x),
}
OPERATIONS = MIXERS | MOVERS


def really_mixes(function, shape=CUBE):
    x, function = normal(shape), jax.jit(function)
    before = np.asarray(function(x))
    for example in range(shape[0]):
        for scale in (-7, 7):
            changed = x.copy()
            changed[example] = scale * normal(shape[1:], seed=1)
            if not np.allclose(*(np.delete(y, example, 0) for y in (function(changed), before))):
                return True
    return False


def mixing(function, shape=CUBE):
    return jrs.audit(function, jrs.named(jnp.zeros(shape), "b ...")).mixing("b")


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_is_judged_exactly(name):
    verdicts = [bool(mixing(lambda x, a=axis: OPERATIONS[name](x, a))) for axis in range(3)]
    assert verdicts == [name in MIXERS, False, False]
    assert really_mixes(lambda x: OPERATIONS[name](x, 0)) == (name in MIXERS)


@dataclasses.dataclass
class Output:
    logits: object


# Each is a different way to return an array to the caller.
CARRIERS = {
    "pytree": lambda: lambda x: {"y": x},
    "dataclass": lambda: Output,
    "namespace": lambda: lambda x: [types.SimpleNamespace(y={1: x})],
    "closure": lambda: lambda x: lambda: x,
    "generator": lambda: lambda x: Output(y for y in [x]),
    "new dict": lambda: partial(lambda state, x: state.update(last={"x": [x]}), {}),
    "model": lambda: partial(lambda model, x: setattr(model, "y", nnx.data({"x": x})), nnx.Dict()),
}
# The last step of a program. Unlike the others, it may mix without being told an axis.
ENDINGS = {
    "none": lambda x: x,
    "write if": partial(marked_if, lambda x: x[0].sum() > x[1].sum()),
    "write while": partial(counted_until, lambda x: jnp.abs(x).sum() < 999),
    "all_gather": mapped(lambda x: lax.all_gather(x, "i")),
    "all_gather in one axis": mapped(lambda x: 2 * lax.all_gather(x, "i", tiled=True)),
    "all_to_all": mapped(lambda x: lax.all_to_all(x, "i", 0, 0)),
    "closed over by a loop": lambda x: lax.map(lambda i: x * i, jnp.arange(N)),
    "closed-over batch": lambda x: jax.vmap(lambda w: x @ w)(normal(CUBE)),
    **{f"wrong {name}": unfolded(unfold) for name, unfold in UNFOLDINGS.items()},
    **{f"right {name}": unfolded(unfold, "b t") for name, unfold in UNFOLDINGS.items()},
}


def is_right(ending):
    return ending == "none" or ending.startswith("right")


@pytest.mark.parametrize("name", ENDINGS)
def test_each_ending_is_judged_exactly(name):
    assert (mixing(ENDINGS[name]) == []) == is_right(name)
    assert really_mixes(ENDINGS[name]) != is_right(name)


@pytest.mark.parametrize("name", CARRIERS)
def test_a_result_counts_in_any_object(name):
    put = CARRIERS[name]()
    assert [place.operation for place in mixing(lambda x: put(x.cumsum(0)))] == ["cumsum"]
    assert mixing(lambda x: (put(x.cumsum(1)), x[::-1])[0]) == []


@settings(max_examples=35)
@given(
    st.lists(
        st.tuples(st.sampled_from(list(OPERATIONS)), st.sampled_from([0, 1, 1, 2, 2])),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from(list(ENDINGS)),
    st.sampled_from(list(CARRIERS)),
)
def test_an_empty_answer_is_a_proof(program, ending, carrier):
    def function(x):
        for name, axis in program:
            x = OPERATIONS[name](x, axis)
        return ENDINGS[ending](x)

    put = CARRIERS[carrier]()
    if mixing(lambda x: put(function(x))):
        assert any(name in MIXERS and axis == 0 for name, axis in program) or not is_right(ending)
    else:
        assert not really_mixes(function)


def test_a_result_counts_though_the_function_collects_garbage():
    assert mixing(lambda x: (Output(x.cumsum(0)), gc.collect(0))[0])


def test_effects_count_where_the_batch_decides_them():
    outer = jax.new_ref(0.0)
    for effect in (jax.jit(lambda: jax.ref.set(outer, (), 1.0)), lambda: io_callback(print, None)):
        assert mixing(lambda x, f=effect: (lax.cond(x.sum() > 0, f, lambda: None), x)[1])
        assert mixing(lambda x, f=effect: (f(), x)[1]) == []
    assert outer[...] == 0


def test_a_wrong_unfolding_counts_though_it_is_folded_again():
    assert mixing(lambda x: unfolded(UNFOLDINGS["split"])(x).swapaxes(0, 1).reshape(-1, N))
    assert mixing(lambda x: ENDINGS["all_gather"](x).reshape(N * N, -1))


MADE_UP_AXES = {
    "merged": ((6, 3, 2, 2), lambda x: x.transpose(1, 2, 0, 3).reshape(x.shape)),
    "split and merged": (
        (6, 3, 4),
        lambda x: x.reshape(6, 3, 2, 2).swapaxes(0, 2).reshape(x.shape),
    ),
    "stacked": ((8, 2), lambda x: jnp.stack(jnp.split(x, 2), -1).reshape(x.shape)),
    "split": ((4, 8), lambda x: x.reshape(4, 4, 2).swapaxes(0, 1).reshape(x.shape)),
    "sliced": ((4, 5), lambda x: x[:, 1:].T),
    "joined": ((4, 2), lambda x: jnp.hstack([x, x]).T),
}


@pytest.mark.parametrize("name", MADE_UP_AXES)
def test_an_axis_that_other_axes_give_the_size_of_the_batch_may_not_come_first(name):
    shape, function = MADE_UP_AXES[name]
    assert mixing(function, shape)
    assert really_mixes(function, shape)


def test_another_axis_of_the_same_size_may_come_first():
    assert mixing(lambda x: lax.scan(lambda c, y: (c + y,) * 2, x[:, 0], x.swapaxes(0, 1))[1]) == []
    assert mixing(lambda x: jax.nn.softmax(x.swapaxes(0, 1) @ EYE, 0)) == []
    assert mixing(lambda x: jrs.repeat(x, "b t d -> k b t d", k=N)) == []
    assert mixing(lambda x: jrs.rearrange(x, "b h w -> (h w) b"), (6, 3, 2)) == []


BY_EXAMPLE = {
    "pick": lambda x: x[jnp.arange(N), x[:, 0].argmax(-1)],
    "mark": lambda x: x.at[jnp.arange(N), x[:, 0].argmax(-1)].add(x[:, 1]),
    "lookup": lambda x: jnp.asarray(EYE)[x.argmax(-1)],
    "solve": lambda x: jnp.linalg.solve(x + 9 * EYE, x),
    "decompose": lambda x: jnp.linalg.cholesky(x @ x.mT + EYE) + jnp.linalg.svd(x)[1][:, None],
    "while": jax.vmap(until_large),
    "cond": jax.vmap(lambda x: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x)),
    "slice": jax.vmap(lambda x: lax.dynamic_slice(x, (x[0].argmax(), 0), (2, N))),
    "noise": jax.vmap(lambda x: jax.random.normal(jax.random.key(x.argmax()), (3,))),
    "own_kernel": jax.vmap(lambda x: jnp.convolve(x[0], x[1])),
    "unused": lambda x: (x.mean(0), x)[1],
}
ACROSS_EXAMPLES = {
    "while": until_large,
    "cond": lambda x: lax.cond(x[0].sum() > 0, jnp.sin, jnp.cos, x),
    "pairs": lambda x: x[:, 0] @ x[:, 0].T,
    "lookup": lambda x: x[x[:, 0].argmax(-1)],
    "wrong_unfold": lambda x: x[:, :2].reshape(-1, N).reshape(2, N, N).swapaxes(0, 1),
    "wrong_unfold_that_divides": lambda x: x.reshape(-1).reshape(16, N).T,
    "callback": lambda x: jax.pure_callback(np.flipud, x, x),
}


@pytest.mark.parametrize("name", BY_EXAMPLE)
def test_programs_that_keep_examples_apart(name):
    assert mixing(BY_EXAMPLE[name]) == []
    assert not really_mixes(BY_EXAMPLE[name])


@pytest.mark.parametrize("name", ACROSS_EXAMPLES)
def test_programs_that_do_not(name):
    assert mixing(ACROSS_EXAMPLES[name])
    assert really_mixes(ACROSS_EXAMPLES[name])


@pytest.mark.parametrize(
    "pattern", ["t b d", "(b t) d", "(t b) d", "d (t b)", "(d b t)", "t (b d) 1"]
)
@pytest.mark.parametrize("shape", [CUBE, (2, 3, 5)])
def test_transposing_and_folding_do_not_count(pattern, shape):
    assert mixing(lambda x: jrs.rearrange(x, f"b t d -> {pattern}"), shape) == []
    assert mixing(lambda x: x.reshape(2, -1, *shape[1:]).swapaxes(0, 2), shape) == []


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(11, 8)(tokens)
        mask = nn.combine_masks(nn.make_causal_mask(tokens), nn.make_attention_mask(tokens, tokens))
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=mask)
        return nn.Dense(11)(nn.Dropout(0.1, deterministic=False)(nn.gelu(x)))


class FoldingCNN(nn.Module):
    @nn.compact
    def __call__(self, video):
        frames = jrs.rearrange(video, "b t h w c -> (t b) h w c")
        x = nn.max_pool(nn.GroupNorm(2)(nn.Conv(4, (3, 3))(frames)), (2, 2), (2, 2))
        x = jrs.reduce(x, "(t b) (h 2) (w 2) c -> b t (h w c)", "max", b=len(video))
        return nn.RNN(nn.LSTMCell(5))(x)


def test_whole_models_are_proved():
    report = jrs.audit(Transformer(), jrs.named(jnp.ones((4, 4), int), "b t"))
    assert report.mixing("b") == []
    assert report.mixing("t")[0].file == __file__
    report = jrs.audit(FoldingCNN(), jrs.named(jnp.ones((4, 3, 8, 8, 1)), "b t h w c"))
    assert report.mixing("b") == []
    assert report.mixing("t") and report.mixing("h")


def test_places_come_in_order_with_their_lines():
    def model(norm, x):
        x = jnp.tanh(x)
        x = norm(x)
        x = jnp.cumsum(x, 0)
        return jrs.reduce(x, "b d -> d", "sum")

    norm, x = nnx.BatchNorm(3, rngs=nnx.Rngs(0)), jrs.named(jnp.ones((4, 3)), "b d")
    first = model.__code__.co_firstlineno
    places = jrs.audit(model, norm, x).mixing("b")
    assert [(place.file, place.line - first, place.operation) for place in places] == [
        (__file__, 2, "reduce_sum"),
        (__file__, 3, "cumsum"),
        (__file__, 4, "reduce"),
    ]
    norm.eval()
    assert jrs.audit(norm, x).mixing("b") == []


def test_a_primitive_without_a_rule_counts_as_mixing():
    mystery = Primitive("mystery")
    mystery.def_abstract_eval(lambda x: x)
    assert [place.operation for place in mixing(mystery.bind)] == ["mystery"]
    assert mixing(lambda x: x + mystery.bind(jnp.ones(N))) == []
    total = jax.new_ref(jnp.zeros(CUBE))

    def through_a_reference(x):
        total[...] = x
        return total[...][::-1]

    assert mixing(through_a_reference)


def test_questions_without_an_answer_are_refused():
    report = jrs.audit(jnp.sin, jrs.named(jnp.zeros((4, 1, 3, 3)), "batch one n n"))
    for name, message in [
        ("batc", "Did you mean 'batch'"),
        ("one", "2 or more"),
        ("n", "two axes"),
    ]:
        with pytest.raises(jrs.ShapeError, match=message):
            report.mixing(name)
    with pytest.raises(jrs.ShapeError, match=r"jrs\.named"):
        jrs.audit(jnp.sin, jnp.zeros(3)).mixing("b")
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), "float32")
    with pytest.raises(jrs.ShapeError, match="concrete sizes"):
        jrs.audit(jnp.sin, jrs.named(symbolic, "b d")).mixing("b")


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg", "unsafe_rbg"])
@pytest.mark.parametrize("draw", [jax.random.uniform, lambda key: jax.random.gamma(key, 2.0)])
def test_a_key_for_each_example_is_proved_only_if_each_is_used(generator, draw):
    keys, function = jax.random.split(jax.random.key(0, impl=generator), N), jax.vmap(draw)
    is_proved = jrs.audit(function, jrs.named(keys, "b")).mixing("b") == []
    assert is_proved == (generator == "threefry2x32")
    if is_proved:
        assert (function(keys.at[0].set(keys[3])) == function(keys))[1:].all()


def test_searching_a_sorted_table():
    table = jnp.linspace(-1, 1, N)
    assert mixing(lambda x: jnp.digitize(x, table) + jnp.interp(x, table, table)) == []
    assert mixing(jax.vmap(lambda x: jnp.searchsorted(jnp.sort(x[0]), x))) == []
    assert mixing(jax.vmap(lambda x: jnp.searchsorted(jnp.sort(x[0]), table))) == []
    assert mixing(lambda x: jnp.searchsorted(x[:, 0, 0], x))
