"""Nothing is lost in silence."""

import jax.numpy as jnp
import numpy as np
import pytest

import jreshape as jrs
from tests.support import assert_same, normal

from .support import LINEAR, Lazy, abstract, random_tensors, refusal

SAME = jrs.WeightMap([("{*key}", "{*key}")])


def test_one_error_lists_everything_before_any_tensor_is_read():
    shapes = {
        "fc.wieght": (3, 2),
        "wide": (3, 2),
        "s.0": (2,),
        "s.2": (2,),
        "one": (2,),
        "ok": (1,),
    }
    checkpoint = Lazy(random_tensors(shapes) | {"steps": np.ones(1, int)}, pytest.fail)
    rules = [
        ("fc.weight", "fc.kernel", LINEAR),
        ("wide", "narrow", LINEAR),
        ("s.{n}", "stack"),
        ("one", "twin{i}"),
        ("ok", "ok"),
        ("steps", "rate"),
    ]
    like = {"fc.kernel": (2, 3), "narrow": (2, 4), "stack": (3, 2), "twin1": (2,), "twin2": (2,)}
    like = random_tensors(like | {"ok": (1,), "rate": (1,), "fc.bias": (3,)})
    assert refusal(jrs.WeightMap(rules).load, checkpoint, like).splitlines()[:-1] == [
        "cannot load this checkpoint:",
        "  Keys that the checkpoint lacks (2):",
        "    fc.weight (3, 2): for fc.kernel (2, 3); nearest: fc.wieght (3, 2)",
        "    s.1 (2,): for stack (3, 2); nearest: s.0 (2,)",
        "  Keys of the checkpoint that no rule uses (1):",
        "    fc.wieght (3, 2); nearest: fc.weight (3, 2)",
        "  Keys of the model that no rule fills (1):",
        "    fc.bias (3,); nearest: fc.wieght (3, 2)",
        "  Keys that do not fit (3):",
        "    one: both twin1 and twin2 would be saved under this key",
        "    steps: a cast from int64 to rate's float32 would change its kind",
        "    wide: its shape is (3, 2), and the model's narrow (2, 4) needs (4, 2)",
    ]


def test_the_nearest_key_to_a_weight_is_a_scale_and_not_a_bias():
    checkpoint = random_tensors({"ln.weight": (4,), "ln.bias": (4,)})
    found = refusal(
        jrs.WeightMap([]).load, checkpoint, {"ln.scale": abstract(4), "ln.bias": abstract(4)}
    )
    assert "ln.weight (4,); nearest: ln.scale (4,)" in found


def test_a_needless_transpose_is_pointed_out():
    weights, checkpoint = jrs.WeightMap([("w", "kernel", LINEAR)]), random_tensors({"w": (2, 3)})
    found = refusal(weights.load, checkpoint, {"kernel": abstract(2, 3)})
    assert found.endswith("needs (3, 2) under this pattern. It would fit with none")


def test_with_no_rules_the_list_starts_a_map_and_groups_layers():
    layers = [*range(11), 20]
    shapes = {"fc1": (3, 2), "fc2": (3, 2), "norm": (2,)}
    t = random_tensors({f"h.{i}.{name}.weight": shapes[name] for i in layers for name in shapes})
    like = {f"Block_{i}": {"norm": {"scale": abstract(2)}} for i in layers}
    lines = refusal(jrs.WeightMap([]).load, t, like).splitlines()
    assert len(lines) == 8
    assert lines[3].startswith("    h.0.fc2.weight (3, 2) and 11 more of h.{0..10,20}.fc2.weight;")
    assert lines[6] == (
        "    Block_0.norm.scale (2,) and 11 more of Block_{0..10,20}.norm.scale; "
        "nearest: h.0.norm.weight (2,)"
    )


@pytest.mark.parametrize("key", ["{}", "w.{}", "w_{}", "layer{}/w", "l_{}_w", "b.{}.{}.w1"])
def test_missing_keys_are_grouped_however_layers_are_numbered(key):
    like = {key.format(i, i % 2): abstract(2) for i in range(50)}
    _, _, line = refusal(SAME.load, {}, like).splitlines()
    assert f"and 49 more of {key.format('{0..49}', '{0..1}')}:" in line


@pytest.mark.parametrize(
    ("numbers", "messages"),
    [
        ([0, 1], ["lacks (1):\n    l.2.w (3, 2)"]),
        ([1, 2, 3], ["l.0.w (3, 2): for w (3, 2, 3)", "l.3.w (3, 2): the stack in w"]),
        ([0, 1, 2, 10**15], ["has no place for it"]),
        ([0, 1, 2, "x", "02"], ["l.x.w", "l.02.w"]),
        ([], ["l.0.w (3, 2) and 2 more of l.{0..2}.w"]),
    ],
)
def test_a_stack_must_be_whole(numbers, messages):
    weights = jrs.WeightMap([("l.{n}.w", "w", "out in -> n in out")])
    t = random_tensors({f"l.{n}.w": (3, 2) for n in numbers})
    found = refusal(weights.load, t, {"w": abstract(3, 2, 3)})
    assert [x for x in messages if x not in found] == []


def test_the_one_layer_of_another_shape_is_named():
    t = random_tensors({"0": (3,), "1": (2,), "2": (2,)})
    found = refusal(jrs.WeightMap([("{n}", "w")]).load, t, {"w": abstract(3, 2)})
    assert found.endswith("(1):\n    0: its shape is (3,), and the model's w (3, 2) needs (2,)")


@pytest.mark.parametrize(
    ("rule", "shapes", "like", "message"),
    [
        (("a", "w"), {"a": (2, 3)}, (6,), "its shape is (2, 3), and the model's w (6,) needs (6,)"),
        (("a", "w", LINEAR), {"a": (2, 3)}, (6,), "needs 2 axes"),
        (("a", "w", "(x y) -> (y x)"), {"a": (6,)}, (6,), "cannot be told apart"),
        ((("a", "b"), "w", "x, y -> (x + y)"), {"a": (2,), "b": (3,)}, (6,), "`(x + y)` is 5"),
        ((("a", "b"), "w", "x, y -> (x + y)"), {"a": (2,)}, (6,), "lacks (1):\n    b: for w"),
        ((("a", "b"), "w", "n x -> x n"), {"a": (2,), "b": (2,)}, (2, 3), "`n` was bound to 2"),
        ((("a", "b"), "w", "n x -> (x n)"), {"a": (2,), "b": (4,)}, (6,), "((2,), (4,))"),
        (("a", ("w", "v"), "(x + x) -> x, x"), {"a": (4,)}, (2,), "v: it is a part of"),
        (("a{n}", "w"), {}, (0, 2), "stack is empty"),
        (("a{n}", "w", (np.copy, np.copy)), {"a0": ()}, (), "leading axes"),
    ],
)
def test_shapes_that_do_not_fit(rule, shapes, like, message):
    weights, t = jrs.WeightMap([rule]), random_tensors(shapes)
    assert message in refusal(weights.load, t, {"w": abstract(*like)})
    assert message in refusal(weights.state_dict, {"w": normal(like)}, like=t)


def test_an_unused_key_says_why_its_rule_was_not_used():
    rules = [("new.{k}", "{k}.w"), ("old.{k}", "{k}.{p}"), ("x.{k}.{p}", "{k}.{p}")]
    t = random_tensors(dict.fromkeys(["new.a", "new.b", "x.a.w"], (1,)))
    found = refusal(jrs.WeightMap(rules).load, t, {"a.w": abstract(1)})
    assert "has no array b.w" in found and "an earlier one takes a.w" in found


def test_a_rule_with_its_keys_exchanged_is_pointed_out():
    weights = jrs.WeightMap([("{i}.kernel", "{i}.weight")])
    t, like = {"0.weight": normal(2)}, {"0.kernel": abstract(2)}
    assert "the checkpoint's key comes first" in refusal(weights.load, t, like)
    assert "comes first" not in refusal(weights.load, t, {"0.bias": abstract(2)})


def test_an_entry_that_is_no_array_is_refused_only_if_it_is_needed():
    t, like = {"w": normal(2), "_extra_state": b"fp8"}, {"w": abstract(2)}
    weights = jrs.WeightMap([("_extra_state", None), ("w", "w")])
    model = weights.load(t, like)
    assert_same(model["w"], t["w"])
    message = "_extra_state: expected a JAX or NumPy array, got the bytes"
    assert message in refusal(weights.state_dict, model, like=t)
    assert message in refusal(SAME.load, t, like | {"_extra_state": abstract()})


def test_saving_without_a_checkpoint_checks_the_model():
    x, weights = normal(2), jrs.WeightMap([("w", "w{i}")])
    found = refusal(weights.state_dict, {"w1": x, "w2": x, "b": x})
    assert "both w1 and w2" in found and "no rule fills (1):\n    b (2,)" in found
    assert "abstract" in refusal(weights.state_dict, {"w1": abstract(2)})
    assert "two arrays" in refusal(SAME.state_dict, {"a.b": x, "a": {"b": x}})


@pytest.mark.parametrize(
    ("values", "dtype", "message"),
    [
        (np.float32([1, 7e4]), "float16", "70000.0 overflows float16"),
        (np.float32([3.4e38]), "bfloat16", "overflows"),
        (np.array([1e6], jnp.bfloat16), "float16", "overflows"),
        (np.float32([500]), "float8_e4m3fn", "overflows"),
        (np.float32([-np.inf]), "float8_e4m3fn", "-inf overflows"),
        (np.float64([1e300]), "float32", "overflows"),
        (np.complex128([1e300j]), "complex64", "overflows"),
        (np.int64([2**31]), "int32", "2147483648 overflows int32"),
        (np.int32([-1]), "uint32", "overflows"),
        (np.uint8([200]), "int8", "overflows"),
        (np.int32([1]), "float32", "kind"),
        (np.float32([1]), "int32", "kind"),
        (np.uint8([1]), "bool", "kind"),
        (np.complex64([1]), "float32", "kind"),
        (np.float64([1]), "float64", "jax_enable_x64"),
    ],
)
def test_a_cast_that_overflows_or_changes_kind_is_refused(values, dtype, message):
    found = refusal(SAME.load, {"key": values}, {"key": abstract(*values.shape, dtype=dtype)})
    assert message in found and "key: " in found


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (np.float32([0.1, np.inf, np.nan, 1e-30]), "float16"),
        (np.array([0.1, -np.inf], jnp.bfloat16), "float32"),
        (np.int64([-(2**31), 5]), "int32"),
        (np.array([1.5], ">f4"), "float32"),
    ],
)
def test_other_casts_round(values, dtype):
    model = SAME.load({"x": values}, {"x": abstract(*values.shape, dtype=dtype)})
    assert_same(model["x"], values.astype(dtype))


def test_the_parts_of_a_rule_may_differ_in_dtype():
    parts = {"a": np.array([1e-20], jnp.bfloat16), "b": np.float16([1.001])}
    whole = {"w": np.float32([parts["a"][0], parts["b"][0]])}
    fuse = jrs.WeightMap([(("a", "b"), "w", "x, x -> (x + x)")])
    assert_same(fuse.load(parts, {"w": abstract(2)})["w"], whole["w"])
    split = jrs.WeightMap([("w", ("a", "b"), "(x + x) -> x, x")])
    assert_same(split.state_dict(parts)["w"], whole["w"])


def test_saved_arrays_keep_the_models_dtypes_unless_one_is_given():
    weights = jrs.WeightMap([("mask", None), ("{k}", "{k}")])
    model = {"w": jnp.ones(2), "n": jnp.arange(2)}
    like = {"w": np.ones(2, "float16"), "n": np.arange(2), "mask": np.float32([-1e9])}

    def dtypes(**options):
        return [x.dtype.name for x in weights.state_dict(model, like, **options).values()]

    assert dtypes() == ["float32", "int32", "float32"]
    assert dtypes(dtype=jnp.bfloat16) == ["float32", "int32", "bfloat16"]
    assert "overflows" in refusal(weights.state_dict, {"w": jnp.full(2, 1e6)}, dtype="float16")
    for dtype in ("int8", "no such", 3):
        assert "floating-point" in refusal(weights.state_dict, model, dtype=dtype)


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        ([1], "a path, or a mapping"),
        ({"state_dict": {}}, "checkpoint['state_dict']"),
        ({0: np.ones(1)}, "strings"),
    ],
)
def test_what_is_no_checkpoint(checkpoint, message):
    assert message in refusal(SAME.load, checkpoint, {})
