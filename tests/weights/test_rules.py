"""What each kind of rule does, there and back. NumPy is the oracle."""

import copy
import pickle

import einops
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given

import jreshape as jrs
from tests.support import assert_same, normal, patterns

from .support import LINEAR, abstract, bits, random_tensors, refusal, there_and_back


@given(patterns("rearrange"))
def test_any_rearrangement_is_that_of_einops_and_goes_back(case):
    shape, pattern, sizes = case
    x = normal(shape)
    expected = {"y": einops.rearrange(x, pattern, **sizes)}
    weights, model = there_and_back([("x", "y", pattern)], {"x": x}, expected, **sizes)
    assert_same(weights.state_dict(model)["x"], x)


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_with_no_pattern_the_array_stays_as_it_is(shape):
    there_and_back([("a", "b")], {"a": normal(shape)}, {"b": normal(shape)})


def test_a_field_matches_within_a_part_a_path_several_and_a_rule_the_whole_key():
    def keys(rule, *model):
        rules = [rule, (None, "{*rest}")]
        return list(jrs.WeightMap(rules).state_dict(dict.fromkeys(model, np.ones(1))))

    assert keys(("x{i}", "b_{i}.w"), "b_7.w", "b_7.c.w", "b_.w", "ab_7.w", "b_7.w2") == ["x7"]
    assert keys(("x.{*p}", "{*p}.w"), "a.w", "a.b.w", "w", "aXw") == ["x.a", "x.a.b"]
    assert keys(("x{i}", "{i}.{i}"), "1.1", "1.2") == ["x1"]
    assert keys(("[x]", "a+(b)"), "a+(b)", "aab") == ["[x]"]


def test_each_key_of_the_model_takes_the_first_rule_that_fits():
    t = random_tensors({"e.weight": (5, 3), "fc.weight": (3, 3), "n.weight": (3,), "s": (3, 3)})
    rules = [
        ("s", "special.kernel"),
        ("{*path}.weight", "{*path}.kernel", LINEAR),
        ("{*path}.weight", "{*path}.scale"),
        ("{*path}.weight", "{*path}.embedding"),
        ("never.{*path}", "{*path}"),
    ]
    expected = {
        "special.kernel": t["s"],
        "fc.kernel": t["fc.weight"].T,
        "n.scale": t["n.weight"],
        "e.embedding": t["e.weight"],
    }
    weights, model = there_and_back(rules, t, expected)
    assert bits(weights.state_dict(model)) == bits(t)


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (("{*p}.weight", "{*p}.kernel", LINEAR), ("fc.weight", "fc.kernel")),
        (
            ("{*p}.weight", "{*p}.kernel", LINEAR),
            ("{i}.q.weight", "{i}.q.kernel", "(a b) -> (b a)"),
        ),
        (("{*p}", "{*p}"), ("{*p}.weight", "{*p}.scale")),
        (("{*p}", "{*p}"), (None, "{*p}.lora_a")),
        ((None, "{name}"), ("a", "b")),
    ],
)
def test_a_rule_that_an_earlier_one_always_overrules_is_warned_of(first, later):
    with pytest.warns(UserWarning, match="never used") as caught:
        jrs.WeightMap([first, later])
    assert f"{later} is never used, since {first}" in str(caught[0].message)
    assert caught[0].filename == __file__
    jrs.WeightMap([later, first])  # In the tests, a warning is an error.


@pytest.mark.parametrize(
    "rules",
    [
        [("{a}.w", "{a}.k"), ("x.{*p}", "{*p}.k")],  # The second also fits longer keys.
        [("{a}_{b}", "{a}_{b}"), ("x.{my_name}", "{my_name}")],
        [("{*p}", "{*p}"), ("a.{i}", "a.{i}")],  # Both do the same.
        [("{*p}", "{*p}"), ("head", "table")],  # a tie
    ],
)
@pytest.mark.filterwarnings("error")
def test_other_rules_are_not_warned_of(rules):
    jrs.WeightMap(rules)


def test_a_concat_takes_its_sizes_from_the_checkpoint_or_from_sizes():
    t = random_tensors({"0.q": (6, 4), "0.k": (2, 4), "0.v": (2, 4)})
    rules = [(("{i}.q", "{i}.k", "{i}.v"), "{i}.qkv", "q in, k in, v in -> in (q + k + v)")]
    weights, model = there_and_back(rules, t, {"0.qkv": np.vstack(list(t.values())).T})
    assert "like=" in refusal(weights.state_dict, model)
    assert bits(jrs.WeightMap(rules, k=2, v=np.int64(2)).state_dict(model)) == bits(t)


def test_a_split_takes_its_sizes_from_the_model():
    x = normal((4, 18))
    rule = "w", ("q", "k", "v"), "in (h d + h d + h d) -> in h d, in h d, in h d"
    expected = dict(zip("qkv", (y.reshape(4, 2, 3) for y in np.hsplit(x, 3)), strict=True))
    weights, model = there_and_back([rule], {"w": x}, expected)
    assert_same(weights.state_dict(model)["w"], x)
    there_and_back([("w", ["a", "b"], "n (f + f)")], {"w": x}, {"a": x[:, :9], "b": x[:, 9:]})


def test_a_tuple_of_keys_is_the_first_axis_of_a_rearrangement():
    t = random_tensors(dict.fromkeys("qkv", (6, 4)))
    fused = np.stack([x.reshape(2, 3, 4) for x in t.values()], 1).reshape(18, 4).T
    there_and_back([(tuple(t), "w", "n (h d) ... -> ... (h n d)")], t, {"w": fused}, h=2)
    there_and_back([("w", tuple(t), "i (h n d) -> n (h d) i")], {"w": fused}, t, h=2)


def test_a_size_is_used_only_by_the_rules_that_name_it():
    t = random_tensors({"q": (12, 5), "o": (5, 12)})
    rules = [("q", "q", "(h f two) in -> in (h two f)"), ("o", "o", LINEAR)]
    q = t["q"].reshape(2, 3, 2, 5).swapaxes(1, 2).reshape(12, 5).T
    there_and_back(rules, t, {"q": q, "o": t["o"].T}, h=2, two=2)
    assert "Did you mean `two`" in refusal(jrs.WeightMap, rules, tow=2)
    assert "must be an integer" in refusal(jrs.WeightMap, rules, two=2.0)


def test_an_ellipsis_in_a_group_needs_the_checkpoint():
    x = normal((2, 3, 4))
    weights, model = there_and_back(
        [("x", "y", "a ... -> (...) a")], {"x": x}, {"y": x.reshape(2, 12).T}
    )
    assert "like=" in refusal(weights.state_dict, model)


@pytest.mark.parametrize(
    ("pattern", "arrange"),
    [
        (None, lambda x: x),
        ("out in -> layer e in out", lambda x: x.swapaxes(2, 3)),
        ("out in -> e in layer out", lambda x: x.transpose(1, 3, 0, 2)),
        ("out in -> (layer e) out in", lambda x: x.reshape(24, 3, 4)),
    ],
)
def test_fields_that_the_models_key_lacks_are_stacked_in_numeric_order(pattern, arrange):
    x = normal((12, 2, 3, 4))
    t = dict(sorted((f"l.{i}.e{e}.w", x[i, e]) for i, e in np.ndindex(12, 2)))
    there_and_back([("l.{layer}.e{e}.w", "w", pattern)], t, {"w": arrange(x)})


def test_stacks_of_fused_split_and_listed_keys():
    a, b = normal((3, 2, 4)), normal((3, 2, 4), 1)
    t = {f"x.{i}.{name}": x[i] for name, x in {"a": a, "b": b}.items() for i in range(3)}
    keys = "{s}.{n}.a", "{s}.{n}.b"
    fused = np.concatenate([a, b], 1)
    there_and_back([(keys, "{s}", "a i, b i -> n i (a + b)")], t, {"x": fused.mT})
    there_and_back([(keys, "{s}", "two o i -> n (two o) i")], t, {"x": fused})
    whole = {f"w{i}": x for i, x in enumerate(fused)}
    there_and_back([("w{n}", ("a", "b"), "(a + b) i -> n a i, n b i")], whole, {"a": a, "b": b})
    there_and_back([("w{n}", ("a", "b"), "(two o) i -> two n o i")], whole, {"a": a, "b": b})


def test_a_pair_of_functions_stands_for_a_pattern():
    less_one = (lambda x: x + 1, lambda x: x - 1)
    x = np.arange(6, dtype="float32").reshape(2, 3)
    there_and_back([("n", "n", less_one)], {"n": x}, {"n": x + 1})
    layers = {"n0": x, "n1": 2 * x}
    there_and_back(
        [("n{i}", "n", (jnp.transpose, np.transpose))], layers, {"n": np.stack([x.T, 2 * x.T])}
    )
    mix = (lambda a, b: (a + b, a - b), lambda s, d: ((s + d) / 2, (s - d) / 2))
    there_and_back([(("n0", "n1"), ("s", "d"), mix)], layers, {"s": 3 * x, "d": x - 2 * x})


def test_a_function_works_in_the_wider_dtype_and_may_change_the_kind():
    small = {"n": np.full(2, 2**-10, jnp.bfloat16)}
    weights = jrs.WeightMap([("n", "n", (lambda x: x + 1, lambda x: x - 1))])
    model = weights.load(small, {"n": abstract(2)})
    assert model["n"].tolist() == [1 + 2**-10] * 2
    assert bits(weights.state_dict(model, dtype="bfloat16")) == bits(small)
    quantized = (lambda q: q / 4, lambda x: (x * 4).astype("int8"))
    there_and_back([("q", "w", quantized)], {"q": np.int8([1, 2])}, {"w": np.float32([0.25, 0.5])})


def test_a_function_that_works_in_place_changes_nothing():
    weights = jrs.WeightMap([("n", "n", (lambda x: x.__iadd__(1), lambda x: x.__isub__(1)))])
    model = {"n": np.ones(2)}
    assert (weights.state_dict(model)["n"].tolist(), model["n"].tolist()) == ([0, 0], [1, 1])
    assert (weights.load(model, model)["n"].tolist(), model["n"].tolist()) == ([2, 2], [1, 1])


def test_a_functions_results_are_checked():
    t, like = {"x": normal((2, 3))}, {"y": normal((2, 3))}
    weights = jrs.WeightMap([("x", "y", (np.transpose, np.transpose))])
    assert "shape (3, 2), and not (2, 3)" in refusal(weights.load, t, like)
    assert "shape (3, 2), and not (2, 3)" in refusal(weights.state_dict, like, t)
    weights = jrs.WeightMap([("x", "y", (lambda x: (x, x), np.copy))])
    assert "2 arrays for 1 key" in refusal(weights.load, t, like)


def test_an_error_inside_a_function_names_the_layers_key():
    def there(x):
        return x.t() if x.any() else x

    t = {"x0": np.zeros(2, "float32"), "x1": np.ones(2, "float32")}
    with pytest.raises(AttributeError, match="in the rule for x1"):
        jrs.WeightMap([("x{n}", "y", (there, np.copy))]).load(t, {"y": abstract(2, 2)})


def test_keys_that_are_left_out():
    t = {"bn.mean": normal(2), "bn.num_batches_tracked": np.array(7)}
    rules = [("{*p}.num_batches_tracked", None), (None, "{*p}.lora_a"), ("{*p}", "{*p}")]
    weights, lora = jrs.WeightMap(rules), jnp.ones(3)
    model = weights.load(t, {"bn": {"mean": abstract(2), "lora_a": lora}})
    assert model["bn"]["lora_a"] is lora
    assert bits(weights.state_dict(model, like=t)) == bits(t)
    assert list(weights.state_dict(model)) == ["bn.mean"]
    like = {"bn": {"mean": abstract(2), "lora_a": abstract(3)}}
    assert "bn.lora_a: it is not loaded" in refusal(weights.load, t, like)


@pytest.mark.parametrize("first", [("embed", "table"), ("embed", "{name}")])
def test_a_tie_may_be_absent_must_be_equal_and_is_saved_from_the_model(first):
    x, like = normal((4, 3)), {"table": abstract(4, 3)}
    x[0, 0] = np.nan
    weights = jrs.WeightMap([first, ("head", "table", "d v -> v d")])
    for t in ({"embed": x}, {"embed": x, "head": x.T}):
        tuned = {"table": weights.load(t, like)["table"] * 2}
        assert bits(weights.state_dict(tuned, like=t)) == bits({k: 2 * y for k, y in t.items()})
    assert list(weights.state_dict(tuned)) == ["embed", "head"]
    assert "head is tied to embed" in refusal(weights.load, {"embed": x, "head": -x.T}, like)
    assert "head: its shape is (4, 3)" in refusal(weights.load, {"embed": x, "head": x}, like)


def test_a_tie_may_have_fields_of_other_names():
    t = {"a.0": normal(2), "b.0": normal(2)}
    there_and_back([("a.{i}", "w{i}"), ("b.{j}", "w{j}")], t, {"w0": normal(2)})


def test_a_tied_matrix_is_never_saved_stale():
    x, other = normal((90, 3)), normal((90, 3))
    other[0, 1] += 1
    rules = [("{name}.weight", "{name}.table"), ("head", None), ("n", "n"), ("m", None)]
    t = {"embed.weight": x, "head": x, "n": np.ones(3, "f"), "m": np.ones(3, "f")}
    weights, model = jrs.WeightMap(rules), {"embed.table": 2 * x, "n": t["n"]}
    message = refusal(weights.state_dict, model, like=t)
    assert 'the rule ("head", "embed.table")' in message and " m:" not in message
    assert_same(weights.state_dict(model, like=t | {"head": other})["head"], other)
    remedied = jrs.WeightMap([*rules, ("head", "embed.table")])
    assert_same(remedied.state_dict(model, like=t)["head"], 2 * x)
    stacked = jrs.WeightMap([("a{n}", "w"), ("b{n}", None)])
    t = {"a0": x, "a1": other, "b1": other}
    assert "b1: it is not loaded" in refusal(stacked.state_dict, {"w": np.stack([x, x])}, like=t)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("ab", "a rule is"),
        (("a",), "a rule is"),
        (("a", 3), "a key is"),
        (((), "a"), "a key is"),
        ((("a", "a"), "b", "n x -> (n x)"), "twice"),
        ((None, None), "needs a key"),
        (("a", None, LINEAR), "no pattern"),
        (("a.{}", "b"), "each field"),
        (("a.{i", "b"), "each field"),
        (("{*p}", "b"), "only numbers"),
        ((("a{i}", "b"), "c", "x, y -> i (x + y)"), "same fields"),
        ((("a", "b"), "c"), "needs a pattern"),
        (("a", "b", np.transpose), "two functions"),
        (("a", "b", "x y -> x"), "left side only, so there is no inverse"),
        (("a", "b", "x -> x y"), "right side only, so there is no inverse"),
        (("a ", "b"), "white space"),
        (("a", "b", "x y"), "arrow"),
        ((("a", "b"), "c", "x, n y -> n (x + y)"), "no inverse"),
        ((("a", "b"), "c", "x, y, z -> (x + y + z)"), "3 keys"),
        (("a{n}", "b", LINEAR), "out in -> n in out"),
        (("a{n}", "b", "n x -> x n"), "right side only"),
    ],
)
def test_a_bad_rule_is_refused_when_the_map_is_made(rule, message):
    found = refusal(jrs.WeightMap, [rule])
    assert message in found and repr(rule) in found


def test_a_dict_of_rules_is_refused_with_the_remedy():
    assert "items()" in refusal(jrs.WeightMap, {"a": "b"})
    assert jrs.WeightMap({"a": "b"}.items()) == jrs.WeightMap([["a", "b"]])


def test_a_map_prints_its_rules_and_pickles():
    weights = jrs.WeightMap([(("a", "b"), "c", "x, y -> (x + y)"), ("d", None)], x=2)
    assert str(weights).splitlines()[2] == "    ('d', None),"
    stored = pickle.dumps(weights)
    assert b"jreshape._" not in stored
    for twin in (eval(repr(weights), vars(jrs)), pickle.loads(stored), copy.deepcopy(weights)):
        assert twin == weights != jrs.WeightMap([]) and hash(twin) == hash(weights)
        assert twin.state_dict({"c": np.arange(3)})["b"].tolist() == [2]
