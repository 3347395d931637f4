"""The conditions for a loss, for order, for any mask, and for a mask that is an input."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jreshape as jrs
from tests.flow.support import CAUSAL, SAME, TOKENS, X, attention, failure, fft_convolution, leak
from tests.support import normal

pytestmark = pytest.mark.usefixtures("default_promotion")

MASK = np.arange(8) < np.array([[8], [6], [3]])
REAL = jrs.named(MASK, "b t")
FEATURES, TARGETS, W = normal((8, 5)), normal(8, 1), normal((5, 1), 2)
LOGITS, LABELS = normal((3, 8, 9)), np.where(MASK, TOKENS, -100)
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def unpacked(fn):
    return lambda arrays: fn(*arrays)


def squared_error(x, y, w=W):
    return ((x @ w)[:, 0] - y) ** 2


SUMS = {
    "mean": (lambda x, y: squared_error(x, y).mean(), ""),
    "with a prior": (lambda x, y: squared_error(x, y).sum() + (W**2).sum(), ""),
    "in 16 bits": (lambda x, y: squared_error(x, y).astype("bfloat16").mean(), ""),
    "a count": (lambda x, y: (squared_error(x, y) < 1).sum(), ""),
    "gradient": (lambda x, y: jax.grad(lambda w: squared_error(x, y, w).mean())(W), "d 1"),
    "a tree with the batch's size": (
        lambda x, y: {"a": y.sum(), "b": y @ x @ normal((5, 8))},
        "...",
    ),
    "roots": (lambda x, y: jnp.sqrt(y + 4).mean(), ""),
}
NO_SUMS = {
    "a column against a row": (lambda x, y: ((x @ W - y) ** 2).mean(), ""),
    "its gradient": (lambda x, y: jax.grad(lambda w: ((x @ w - y) ** 2).mean())(W), "..."),
    "a statistic": (lambda x, y: squared_error(jax.nn.standardize(x, 0), y).mean(), ""),
    "a root of the mean": (lambda x, y: jnp.sqrt(squared_error(x, y).mean()), ""),
    "slightly, beside a constant": (lambda x, y: 1e3 + y.mean() + 1e-4 * y.var(), ""),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_loss_that_is_a_sum(name):
    fn, result = SUMS[name]
    text = jrs.check_flow(unpacked(fn), (FEATURES, TARGETS), f"b d, b -> {result}", apart="b")
    assert "holds: the result is a sum" in text


@pytest.mark.parametrize("name", NO_SUMS)
def test_a_loss_that_is_no_sum(name):
    fn, result = NO_SUMS[name]
    error = failure(unpacked(fn), (FEATURES, TARGETS), f"b d, b -> {result}", apart="b")
    assert "labels != -100" in str(error) and "class weights" in str(error)
    with jax.enable_x64(True):
        a, b, c, d = (fn(*(x.astype(float) for x in batch)) for batch in error.inputs)
        assert np.abs(a + b - c - d).max() > 1e-9


@pytest.mark.parametrize("ignored", [-100, 0])
def test_a_masked_mean_passes_with_the_remedy_that_its_failure_names(ignored):
    def loss(logits, labels):
        return cross_entropy(logits, jnp.maximum(labels, 0)).mean(where=labels != ignored)

    arguments = unpacked(loss), (LOGITS, np.where(MASK, TOKENS, ignored)), "b t v, b t ->"
    assert "real=jrs.named" in leak(*arguments, apart="b")
    assert jrs.check_flow(*arguments, apart="b", real=REAL).count("holds") == 2


def test_the_tokens_of_a_prompt_may_affect_a_loss_that_leaves_them_out():
    def loss(tokens, labels):
        logits = jnp.asarray(normal((9, 9)))[tokens].cumsum(1)
        return cross_entropy(logits, jnp.maximum(labels, 0)).mean(where=labels >= 0)

    x, real = (TOKENS, LABELS[:, ::-1]), jrs.named(MASK[:, ::-1], "b t")
    assert "real was not tried" in jrs.check_flow(
        unpacked(loss), x, "b t, b t ->", apart="b", real=real
    )


def test_a_loss_that_forgets_its_mask_fails():
    x = LOGITS, np.where(MASK, TOKENS, 0)
    loss = unpacked(lambda logits, labels: cross_entropy(logits, labels).mean())
    assert leak(loss, x, "b t v, b t ->", apart="b", real=REAL).startswith("real")


def test_boolean_inputs_are_not_exchanged_and_hide_no_broadcast():
    masked = unpacked(lambda x, mask: (x**2).mean(where=mask[..., None]))
    assert jrs.check_flow(masked, (X, MASK), "b t d, b t ->", apart="b")
    x, pattern = (FEATURES, TARGETS > 0), "b d, b ->"
    assert jrs.check_flow(unpacked(lambda x, y: squared_error(x, y).mean()), x, pattern, apart="b")
    with pytest.raises(jrs.ShapeError, match=r"x\[1\].*never changes the result"):
        jrs.check_flow(unpacked(lambda x, y: ((x @ W - y) ** 2).mean()), x, pattern, apart="b")


def test_a_loss_beside_a_result_with_the_axis_is_passed_over_and_named():
    text = jrs.check_flow(lambda x: (x * 2, x.var()), X, SAME + ",", apart="b")
    assert "skips result[1]" in text


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_order(dtype):
    x = X.astype(dtype)
    assert jrs.check_flow(attention, x, SAME, unordered="b t").count("holds") == 2
    assert jrs.check_flow(lambda x: attention(x).mean(1).T, x, "b t d -> d b", unordered="b t")
    positions = 1e-3 * jnp.arange(8, dtype=dtype)[:, None]
    assert leak(lambda x: attention(x + positions), x, SAME, unordered="b t").startswith(
        "unordered='t'"
    )
    assert leak(lambda x: x[:, 0], x, "b t d -> b d", unordered="t")
    assert leak(lambda x: x.swapaxes(0, 1).reshape(x.shape), x, SAME, unordered="b")


def test_a_shuffle_makes_no_ties_of_its_own():
    def nearest(keys, values):
        return values[keys.argmin()]

    assert jrs.check_flow(
        unpacked(nearest), (normal(5), normal((5, 2))), "t, t d -> d", unordered="t"
    )


def test_a_shuffle_keeps_the_mask_in_step():
    def pooled(x, mask=MASK):
        return attention(x, mask[:, None]).sum(1, where=mask[..., None])

    assert jrs.check_flow(pooled, X, "b t d -> b d", unordered="t", real=REAL)
    with pytest.raises(jrs.ShapeError, match="pass the mask as one of the inputs"):
        jrs.check_flow(pooled, X, "b t d -> b d", unordered="b", real=REAL)
    assert jrs.check_flow(
        unpacked(pooled), (X, MASK), "b t d, b t -> b d", unordered="b t", real=REAL
    )


@settings(max_examples=15)
@given(st.integers(0, 2**32 - 1), st.sampled_from([1, 1e-6]))
def test_allowed_and_required_are_the_support_of_a_matrix(seed, weight):
    random = np.random.default_rng(seed)
    mask = random.random((5, 7)) < 0.5
    mask[0, :3] = True, True, False
    i, j = random.integers(5), random.integers(7)

    def arguments(entry):
        matrix = mask.astype("float32")
        matrix[i, j] = entry
        return (lambda x: matrix @ x), normal((7, 2)), "t d -> t d"

    both = {"allowed": {"t": mask}, "required": {"t": mask}}
    assert jrs.check_flow(*arguments(weight * mask[i, j]), **both).count("holds") == 2
    message = leak(*arguments(weight * ~mask[i, j]), **both)
    assert message.startswith("required" if mask[i, j] else "allowed")
    assert f"x[t={j}" in message and f"result[t={i}" in message


def test_required_finds_a_model_that_reads_no_context():
    def attend(q):
        return jax.nn.dot_product_attention(q, q, q, is_causal=True)

    q, past = normal((2, 8, 8, 4)), {"t": CAUSAL}
    assert jrs.check_flow(attend, q, "b t h e -> b t h e", allowed=past, required=past)
    assert jrs.check_flow(attend, q, "b h t e -> b h t e", causal="t")
    assert "effect is 0." in leak(attend, q, "b h t e -> b h t e", required=past)


def test_required_tries_smaller_inputs_and_wider_floats_and_gives_the_reach():
    everything = {"t": np.ones((8, 8), bool)}
    assert jrs.check_flow(attention, X * 100, SAME, allowed=everything, required=everything)

    def decay(rate):
        return lambda x: np.tril(rate ** np.abs(np.subtract.outer(*[np.arange(8.0)] * 2))) @ x

    for rate in (0.05, 1e-4):
        assert jrs.check_flow(decay(rate), X, SAME, required={"t": CAUSAL})
    window = CAUSAL & ~np.tri(8, k=-3, dtype=bool)
    assert "effect is 2." in leak(lambda x: attention(x, window), X, SAME, required={"t": CAUSAL})


def test_rounding_is_no_required_effect():
    assert leak(fft_convolution, X, SAME, required={"t": np.ones((8, 8), bool)})


def test_required_asks_nothing_of_the_padding():
    mask = np.arange(8) < np.array([[7], [6], [3]])
    options = {"required": {"t": np.ones((8, 8))}, "real": jrs.named(mask, "b t")}
    assert jrs.check_flow(lambda x: attention(x, mask[:, None]), X, SAME, **options)


def test_required_asks_nothing_across_segments():
    ids = np.array([[0] * 3 + [1] * 5] * 3)
    options = {"required": {"t": CAUSAL}, "segments": jrs.named(ids, "b t")}
    assert jrs.check_flow(
        lambda x: attention(x, ids[:, None] == ids[..., None]), X, SAME, **options
    )


def test_a_long_mask_is_sampled_and_says_so():
    distances = np.subtract.outer(*[np.arange(300)] * 2)
    window, x = {"t": (distances >= 0) & (distances < 5)}, normal(300)

    def summed(width):
        return lambda x: jnp.convolve(x, jnp.ones(width))[:300]

    text = jrs.check_flow(summed(5), x, "t -> t", allowed=window, required=window)
    assert text.count("sampled") == 2
    assert leak(summed(6), x, "t -> t", allowed=window)
    assert leak(summed(4), x, "t -> t", required=window)


def convolved(x):
    padded = jnp.pad(x, ((0, 0), (1, 1), (0, 0)))
    return padded[:, 2:] + padded[:, 1:-1] + padded[:, :-2]


WITH_MASK = "b t d, b t -> b t d"


@pytest.mark.parametrize("dtype", [bool, "int32", "float32"])
def test_each_example_is_run_alone_if_the_mask_is_an_input(dtype):
    def right(x, mask):
        return attention(convolved((x + 1) * mask[..., None]), mask[:, None] > 0)

    def bias_in_the_padding(x, mask):
        return convolved(x * mask[..., None] + 1)

    def padded_length(x, mask):
        return (x * mask[..., None]).mean(1)

    x = X, MASK.astype(dtype)
    assert "2 were also run alone" in jrs.check_flow(
        unpacked(right), x, WITH_MASK, real=REAL, apart="b"
    )
    error = failure(unpacked(bias_in_the_padding), x, WITH_MASK, real=REAL)
    assert "running x[b=1, t=0:6] alone" in str(error) and "on the left" not in str(error)
    padded, alone = (bias_in_the_padding(*arguments) for arguments in error.inputs)
    assert not np.allclose(padded[:, :6], alone)
    assert "alone" in leak(unpacked(padded_length), x, "b t d, b t -> b d", real=REAL)


def test_lengths_among_the_inputs_stand_for_the_mask():
    def sums(x, lengths):
        return x.sum(1, where=jnp.arange(x.shape[1])[:, None] < lengths[:, None, None])

    def token_mean(x, lengths):
        return sums(x**2, lengths).sum() / lengths.sum()

    x, pattern = (X, MASK.sum(1)), "b t d, b -> "
    options = {"real": REAL, "apart": "b", "unordered": "b t"}
    assert "also run alone" in jrs.check_flow(unpacked(sums), x, pattern + "b d", **options)
    assert jrs.check_flow(unpacked(token_mean), x, pattern, **options)
    message = leak(lambda a: sums(*a) / a[0].shape[1], x, pattern + "b d", real=REAL)
    assert "running x[b=1, t=0:6] alone" in message and "changed result[b=1, " in message


def test_flags_that_end_an_episode_keep_their_layout():
    done = np.zeros((3, 8), bool)
    done[:, 2] = True

    def episode_sums(x, done):
        ids = done.cumsum(1) - done
        return (ids[:, None] == ids[..., None]) @ x

    arguments = unpacked(episode_sums), (X, done), WITH_MASK
    assert jrs.check_flow(*arguments, apart="b")
    assert "close over it" in leak(*arguments, segments=jrs.named(done.cumsum(1) - done, "b t"))


def test_results_are_named_by_key_and_a_constant_one_is_remarked_on():
    def gradients(x):
        return {"bias": jnp.ones(4), "kernel": x.sum(0) ** power}

    power = 1
    assert "in result['bias']: x has no" in jrs.check_flow(gradients, X, "b t d -> ...", apart="b")
    power = 2
    assert "result['kernel'][" in leak(gradients, X, "b t d -> ...", apart="b")


def test_left_padding_and_time_first():
    def positioned(x, mask, is_from_start=False):
        positions = jnp.arange(len(x))[:, None] if is_from_start else mask.cumsum(0)
        return x + positions[..., None]

    x, pattern = (X.swapaxes(0, 1), MASK.T[::-1]), "t b d, t b -> t b d"
    real = jrs.named(x[1], "t b")
    assert jrs.check_flow(unpacked(positioned), x, pattern, real=real)
    assert "array's start" in leak(lambda x: positioned(*x, True), x, pattern, real=real)


def test_a_function_that_needs_the_whole_length_is_told_to_close_over_the_mask():
    with pytest.raises(jrs.ShapeError, match="close over the mask"):
        jrs.check_flow(lambda x: x[0] + normal((8, 4)), (X, MASK), WITH_MASK, real=REAL)


@pytest.mark.parametrize(
    ("right", "wrong", "result"),
    [
        (lambda x, m: x.mean(where=m), lambda x, m: (x * m).mean(), ""),
        (lambda x, m: x.max(1, where=m, initial=-99), lambda x, m: ((x + 1) * m).max(1), "b d"),
        (lambda x, m: x - x.mean((0, 1), where=m), lambda x, m: x - (x * m).mean((0, 1)), "b t d"),
    ],
    ids=["a loss", "a maximum", "a statistic of the batch"],
)
def test_results_that_depend_on_the_padding_being_there(right, wrong, result):
    arguments = (np.abs(X) * 2 - 3, MASK[..., None]), f"b t d, b t 1 -> {result}"
    assert jrs.check_flow(unpacked(right), *arguments, real=REAL)
    assert "alone" in leak(unpacked(wrong), *arguments, real=REAL)


def test_one_examples_mask_may_not_affect_another():
    def over_the_longest(x, mask):
        return x * mask[..., None] / mask.sum(1).max()

    assert (
        leak(unpacked(over_the_longest), (X, MASK), WITH_MASK, real=REAL, apart="b")[:5] == "apart"
    )


def test_a_name_may_stand_twice_for_pairs():
    def layer(x, edges, mask):
        return (edges * mask[:, None]) @ x, x @ x.mT

    x, pattern = (X, normal((3, 8, 8)), MASK), "b t d, b t t, b t -> b t d, b t t"
    assert jrs.check_flow(unpacked(layer), x, pattern, unordered="b t", real=REAL, apart="b")
    assert leak(lambda x: layer(x[0], jnp.tril(x[1]), x[2]), x, pattern, unordered="t")
    assert leak(lambda x: layer(x[0], x[1], x[2] | True), x, pattern, real=REAL)


def test_a_mask_that_is_made_from_the_tokens_gets_the_remedy():
    def model(tokens):
        return attention(jnp.asarray(normal((9, 4)))[tokens], (tokens != 0)[:, None])

    assert "`tokens != 0`" in leak(model, TOKENS * MASK, "b t -> b t d", real=REAL)


@pytest.mark.parametrize(
    ("fn", "x", "pattern", "options", "message"),
    [
        (jnp.add, (X, X), "b t d, b t d -> b t d", {"apart": "b"}, r"fn\(\*arrays\)"),
        (len, {"x": X, "mask": MASK}, WITH_MASK, {"apart": "b"}, "Pass a tuple"),
        (jnp.sin, X, "b t d -> b s d", {"causal": "t"}, "If `s` of result is that axis"),
        (lambda x: x - x.mean(0), X, "b t d -> n t d", {"apart": "b"}, "If `n` of result"),
        (lambda x: x - x.mean(0), X, "b t d -> ...", {"apart": "b"}, "Name it `b`"),
        (lambda x: (x.sum(), x.sum()), X, "b t d ->", {"apart": "b"}, r"`-> \.\.\.`"),
        (jnp.sum, X[:1], "b t d ->", {"apart": "b"}, "at least two examples"),
        (jnp.sin, X, SAME, {"causal": "t", "required": {"t": CAUSAL.T}}, "which causal forbids"),
        (len, (X, jax.random.key(0)), "b t d, -> b t d", {"apart": "b"}, "random keys"),
        (jnp.sin, X, SAME, {"allowed": CAUSAL}, 'allowed={"t": mask}'),
        (jnp.sin, X, SAME, {"allowed": {"t": CAUSAL * -1e9}}, "bias == 0"),
        (jnp.sin, X, SAME, {"allowed": {"t": np.stack([CAUSAL] * 3)}}, "one matrix"),
        (jnp.sin, X, SAME, {"allowed": {"t": CAUSAL[1:, 1:]}}, "7 positions along `t`"),
        (jnp.sin, X, SAME, {"allowed": {"t": CAUSAL | True}}, "needs a False"),
        (jnp.sin, X, SAME, {"required": {"t": CAUSAL & False}}, "needs a True"),
        (jnp.sin, X, SAME, {"required": {"T": CAUSAL}}, "Did you mean `t`"),
        (lambda x: x[:, ::2], X, SAME, {"unordered": "t"}, "resized axis"),
        (lambda x: x * 0, X, SAME, {"unordered": "t"}, "does not depend on x"),
    ],
)
def test_slips_name_their_remedy(fn, x, pattern, options, message):
    with pytest.raises(jrs.ShapeError, match=message):
        jrs.check_flow(fn, x, pattern, **options)
