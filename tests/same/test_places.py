"""`check_same` names the faulty line, and says why."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jreshape as jrs

from . import models
from .models import X, line_of
from .test_verdict import M, W, failure

SAYINGS = {
    "epsilon": "The reference computes add at",
    "qkv": 'is rearranged by "a b (c d e) -> a c d b e", c=3, d=4 instead',
    "exchange": "changes places with",
    "scale": "is the reference's times 0.5",
    "mask": "Otherwise, look at",
    "axis": "in call 1 of 2 of that line",
    "merge": 'is rearranged by "a b c d -> a c (b d)" instead',
    "weight": 'the (16, 16) weight is rearranged by "a b -> b a".',
    "flip": "the (16, 16) weight is reversed along axis 0.",
    "gelu": "Its inputs agree with yours.",
}


@pytest.mark.parametrize("bug", SAYINGS)
def test_the_first_place_is_the_faulty_line(bug):
    error = failure(models.port(bug), models.reference, X)
    assert error.places[0] == (models.__file__, line_of(bug))
    assert SAYINGS[bug] in str(error)
    assert (error.repair is not None) == (bug in ("qkv", "merge", "weight"))


def test_the_whole_message_for_one_step_of_a_scan():
    error = failure(models.port("weight", is_scanned=True), models.reference, X)
    first, source, step, theirs, inputs, _, fix = str(error).splitlines()
    assert f"models.py:{line_of('weight')} differs from its reference by " in first
    assert "where rounding explains" in first
    assert source.startswith('    | x = x + y @ w["out"]')
    assert step == "  It is at step 1 of a scan."
    assert theirs.startswith("  The reference computes dot_general at ")
    assert theirs.endswith(f"models.py:{line_of('their_out')}.")
    assert inputs == "  Its inputs agree with yours."
    assert fix == '  fix: they agree here if the (16, 16) weight is rearranged by "a b -> b a".'
    repair = error.repair
    assert (repair.file, repair.line) == (error.places[0].file, error.places[0].line)
    right = models.WEIGHTS["out"][1]
    assert (jrs.rearrange(right.T, repair.pattern, **repair.sizes) == right).all()


def test_a_transposed_result_has_a_repair():
    assert failure(lambda x: x @ W, lambda x: (x @ W).T, M).repair.pattern == "a b -> b a"
    error = failure(lambda x: x[:4] @ W, lambda x: (x[:4] @ W).T.reshape(2, 16), M)
    assert "has shape (4, 8), and the reference's has (2, 16)" in str(error)
    wanted = (M[:4] @ W).T.reshape(2, 16)
    assert (jrs.rearrange(M[:4] @ W, error.repair.pattern, **error.repair.sizes) == wanted).all()


def test_a_repair_must_last():
    def model(x, first=W, factor=1.0):
        x = jnp.tanh(x @ first) * factor
        x = jnp.tanh(x @ M)
        x = jnp.tanh(x @ (W + M))  # later
        return x

    def wrong_later(x):
        x = jnp.tanh(x @ W.T)
        x = jnp.tanh(x @ M)
        x = jnp.tanh(x @ (W + M))
        return x + 1

    assert failure(lambda x: model(x, W.T, factor=2.0), model, M).repair is None
    assert failure(wrong_later, model, M).repair.pattern == "a b -> b a"


def test_all_weights_may_be_transposed():
    def model(x, first=W, second=M):
        x = jnp.tanh(x @ first)
        return jnp.tanh(x @ second)

    error = failure(lambda x: model(x, W.T, M.T), model, M)
    assert '"a b -> b a", and the later weights likewise' in str(error)
    assert "the fault may be on any line" not in str(error)


def test_queries_and_keys_are_repaired_together():
    def scores(x, is_wrong=False):
        def heads(y):
            return y.reshape(2, 8, 4) if is_wrong else y.reshape(8, 2, 4).swapaxes(0, 1)  # heads

        return heads(x @ W) @ heads(x @ M).mT

    repair = failure(lambda x: scores(x, is_wrong=True), scores, M).repair
    assert repair == (__file__, line_of("heads", __file__), "a (b c) -> b a c", {"b": 2})


def test_tiled_key_heads():
    def scores(x, spread):
        keys = (x @ W).reshape(2, 4, 8)
        keys = spread(keys)
        return jnp.stack([x, -x, 2 * x, x * x]) @ keys.mT

    def tiled(keys):
        return jnp.tile(keys, (2, 1, 1))  # tiled

    error = failure(lambda x: scores(x, tiled), lambda x: scores(x, lambda k: k.repeat(2, 0)), M)
    assert error.repair.line == line_of("tiled", __file__)


@pytest.mark.parametrize(
    ("spoil", "saying"),
    [
        (lambda y: y * -3, "is the reference's times -3."),
        (lambda y: y + 0.5, "is the reference's plus 0.5."),
        (lambda y: y[:, ::-1], "reversed along axis 1"),
        (lambda y: y.at[0].set(0).at[:, -1].set(0), "only at the border of axes 0 and 1"),
    ],
)
def test_without_a_repair_it_says_what_it_sees(spoil, saying):
    error = failure(lambda x: spoil(x @ W), {"result": M @ W}, M)
    assert saying in str(error)
    assert error.repair is None


def test_it_sees_through_custom_derivatives():
    @jax.custom_vjp
    def outer(x):
        return inner(jnp.sin(x))

    @jax.custom_jvp
    def inner(x):
        y = x @ W
        y = jnp.cos(y)  # custom
        return y @ M

    outer.defvjp(lambda x: (x, None), lambda _, g: (g,))
    inner.defjvps(lambda t, *_: t)
    error = failure(outer, lambda x: jnp.sin(jnp.sin(x) @ W) @ M, M)
    assert error.places[0].line == line_of("custom", __file__)


def test_weights_may_be_arguments():
    def model(params, x, is_wrong=False):
        x = jnp.tanh(x @ params["first"])
        return x @ (params["second"].T if is_wrong else params["second"])  # argument

    params = {"first": W, "second": np.sin(W)}
    error = failure(lambda *args: model(*args, is_wrong=True), model, params, M)
    assert error.repair.line == line_of("argument", __file__)


def attention(x, qkv, out):
    q, k, v = jrs.rearrange(x @ qkv, "t (three h d) -> three h t d", three=3, h=2)
    y = jrs.rearrange(jax.nn.softmax(q @ k.mT / 8) @ v, "h t d -> t (h d)")
    return jnp.tanh(jnp.tanh(y @ out) @ M)


def attention_by_heads(x, qkv, out):
    q, k, v = jrs.rearrange(x @ qkv, "t (h three d) -> three h t d", three=3, h=2)  # by_heads
    y = jrs.rearrange(jax.nn.softmax(q @ k.mT / 8) @ v, "h t d -> t (h d)")
    return jnp.tanh(jnp.tanh(y @ out) @ M)


@pytest.mark.parametrize("has_second_fault", [False, True])
def test_a_repair_has_the_names_of_its_line_and_a_second_fault_hides_no_line(has_second_fault):
    qkv, out = np.hstack([W, np.sin(W), np.cos(M)]), np.tanh(W)
    own = out.T.copy() if has_second_fault else out
    error = failure(lambda x: attention_by_heads(x, qkv, own), lambda x: attention(x, qkv, out), M)
    assert error.places[0].line == line_of("by_heads", __file__)
    assert '"t (three h d) -> three h t d", h=2, three=3 instead' in str(error)
    assert (error.repair is None) == ("a second fault" in str(error)) == has_second_fault


def test_a_wrong_weight_is_named_by_its_key():
    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), jnp.tanh, nnx.Linear(8, 8, rngs=rngs))

    ours = make()
    ours.layers[2].kernel[...] = ours.layers[2].kernel[...].T
    for fn in (ours, lambda x: ours(x * 1)):
        assert "That weight is layers.2.kernel." in str(failure(fn, make(), M))


def test_heads_that_are_split_before_the_projections_are_cut_apart():
    def model(x, is_wrong=False):
        qkv = x @ np.hstack([W, np.sin(W), np.cos(M)])
        q, k, v = jnp.split(qkv.reshape(8, 2, 12) if is_wrong else qkv, 3, axis=-1)  # cut
        q, k, v = (y.reshape(8, 2, 4).swapaxes(0, 1) for y in (q, k, v))
        return jax.nn.softmax(q @ k.mT / 8) @ v

    assert failure(lambda x: model(x, is_wrong=True), model, M).repair.line == line_of(
        "cut", __file__
    )


def test_tiled_keys_and_values_are_repaired_together():
    def model(x, is_wrong=False):
        q = (x @ W).reshape(8, 4, 2).swapaxes(0, 1)
        k, v = ((x @ w).reshape(8, 2, 2).swapaxes(0, 1) for w in (M[:, :4], M[:, 4:]))
        k, v = (jnp.tile(y, (2, 1, 1)) if is_wrong else y.repeat(2, 0) for y in (k, v))  # both
        y = (jax.nn.softmax(q @ k.mT / 8) @ v).swapaxes(0, 1).reshape(8, 8)
        return jnp.tanh(y @ W) @ M

    assert failure(lambda x: model(x, True), model, M).repair.line == line_of("both", __file__)


@pytest.mark.parametrize("is_rotary", [False, True])
def test_a_table_of_positions_in_the_wrong_order(is_rotary):
    def model(x, axis=-1):
        angles = jnp.arange(1, 9)[:, None] * 0.3 ** jnp.arange(4)
        table = jnp.stack([angles, 2 * angles], axis).reshape(8, 8)  # table
        x = x @ W
        x = x * jnp.cos(table) + x[::-1] * jnp.sin(table) if is_rotary else x + table
        # The mean of a row is the same in any order, and must not vouch for the row.
        x = x - x.mean(-1, keepdims=True)
        return jnp.tanh(x @ M) @ W

    repair = failure(lambda x: model(x, axis=-2), model, M).repair
    assert (repair.line, repair.pattern) == (line_of("table", __file__), "a b c -> a (c b)")


def test_a_relative_bias_with_its_positions_swapped():
    def model(x, bias_of):
        bias = bias_of(jnp.asarray(W)[np.subtract.outer(range(8), range(8)).clip(-3, 4), :2])
        bias = bias + np.where(np.arange(8) < 7, 0, -1e9)
        heads = (x @ W).reshape(8, 2, 4).swapaxes(0, 1)
        return jax.nn.softmax(heads @ heads.mT / 8 + bias) @ heads

    def theirs(table):
        return jnp.stack([table[..., 0], table[..., 1]])

    def ours(table):
        return table.transpose(2, 1, 0)  # relative

    repair = failure(lambda x: model(x, ours), lambda x: model(x, theirs), M).repair
    assert (repair.line, repair.pattern) == (line_of("relative", __file__), "a b c -> c a b")


@pytest.mark.parametrize("bug", ["rolled", "joined"])
def test_pieces_that_are_joined_in_the_wrong_order(bug):
    def model(x, bug=None):
        y = x @ W
        y = jnp.roll(y, -3 if bug == "rolled" else 3, 0)  # rolled
        y = x + y
        y = jnp.hstack([x[:, :3], y] if bug == "joined" else [y, x[:, :3]])  # joined
        return y @ np.vstack([M, W[:3]])

    assert failure(lambda x: model(x, bug), model, M).places[0].line == line_of(bug, __file__)


def test_small_errors_everywhere_are_not_blamed_on_padding():
    errors = np.full((8, 8), 2.5e-4)
    errors[0, :2] = 2e-3
    values = np.sin(np.arange(64.0)).reshape(8, 8) / 2
    error = failure(lambda x: x + errors * np.sign(W), {"result": values}, values)
    assert "only at the border" not in str(error)


def test_a_pooled_array_that_agrees_clears_the_lines_before_it():
    def ours(x):
        y = jnp.tanh(x @ W)
        y = y.max(0)
        return jnp.sin(y) @ M  # pooled

    def theirs(x):
        return jnp.cos(jnp.tanh((x @ W).max(0))) @ M

    assert failure(ours, theirs, M).places[0].line == line_of("pooled", __file__)
