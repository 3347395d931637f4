"""What users stored with an earlier release still opens. tests/stored has a file of each format.

Each plan and layer in them is paired with what it gave, when it was stored, for `sample(shape)`.
Each report is paired with the fields of its records, and with its picture.
"""

import ast
import inspect
import linecache
import pickle
import pickletools
from dataclasses import asdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jreshape as jrs
import jreshape.linen
import jreshape.nnx

from .support import ROOT, counting, run_python

STORED = ROOT / "tests" / "stored"
FILES = sorted(STORED.glob("format_*.pickle"))


def sample(shape=(2, 4, 2, 4)):
    return counting(shape) % 7


@pytest.fixture(params=FILES, ids=lambda path: path.stem)
def stored(request):
    return pickle.loads(request.param.read_bytes())


def test_plans(stored):
    assert len(stored["plans"]) >= 10
    for plan, description, values in stored["plans"].values():
        for loaded in (plan, pickle.loads(pickle.dumps(plan))):
            assert type(loaded) is jrs.Plan
            assert (str(loaded), loaded(sample(loaded.input_shape)).tolist()) == (
                description,
                values,
            )
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        assert stored["placed"](sample((8, 4))).sharding.spec == jax.P("x")


def test_plans_of_several_arrays():
    stored = pickle.loads((STORED / "format_3.pickle").read_bytes())["junctions"]
    assert list(stored) == ["split", "concat", "einsum"]
    for plan, shapes, description, values in stored.values():
        results = jax.tree.map(lambda x: x.tolist(), plan(*map(sample, shapes)))
        assert (str(plan), results) == (description, values)


def test_a_plan_keeps_its_windows_that_start_in_the_trailing_padding():
    stored = pickle.loads((STORED / "windows_in_padding_3.pickle").read_bytes())
    assert [plan.output_shape for plan, _ in stored] == [(4, 3), (4,), (4, 4)]
    for plan, values in stored:
        assert plan(np.arange(1.0, 9)).tolist() == plan(jnp.arange(1.0, 9)).tolist() == values


def test_a_weight_map():
    weights, text, checkpoint, model = pickle.loads((STORED / "weight_map_3.pickle").read_bytes())
    tensors = {key: np.float32(values) for key, values in checkpoint.items()}
    loaded = weights.load(tensors, {key: np.zeros(np.shape(x), "f") for key, x in model.items()})
    assert (str(weights), jax.tree.map(np.ndarray.tolist, loaded)) == (text, model)
    np.testing.assert_equal(weights.state_dict(loaded, like=tensors), tensors)


def test_layers(stored):
    assert len(stored["nnx"]) == len(stored["linen"]) >= 10
    for layer, values in stored["nnx"].values():
        assert jax.jit(lambda layer, x: layer(x))(layer, sample()).tolist() == values
    for layer, values in stored["linen"].values():
        assert layer.apply({}, sample()).tolist() == values
    for layer in stored["dynamic"]:
        assert (layer.bound, layer.on_error) == ((5, 16), "mask")


def test_shapes_bounded_arrays_and_functions(stored):
    assert (type(stored["shape"]), stored["shape"]) == (jrs.Shape, (2, 3))
    assert stored["bounded"].unpad().tolist() == [7, 8]
    flatten, *functions = stored["functions"]
    assert flatten(np.ones((2, 3, 4))).shape == (2, 12)
    assert functions == [
        jrs.plan.flatten,
        jrs.pack,
        jrs.check_shapes,
        jrs.microbatch,
        jrs.reshape_dynamic,
    ]


@pytest.mark.parametrize("path", sorted(STORED.glob("report_*.pickle")), ids=lambda path: path.stem)
def test_reports(path):
    stored = pickle.loads(path.read_bytes())
    assert [(len(x.steps), len(x.findings)) for x, *_ in stored] == [(6, 2), (1, 0)]
    for report, records, picture in stored:
        for loaded in (report, pickle.loads(pickle.dumps(report))):
            for name, expected in records.items():
                assert (getattr(loaded, name) is None) == (expected is None)
                for record, fields in zip(getattr(loaded, name) or (), expected or (), strict=True):
                    assert asdict(record).items() >= fields.items()
            assert (type(loaded), loaded.to_dot(), loaded.opaque) == (jrs.Report, picture, [])
            assert all(finding.fix in str(loaded) for finding in loaded.findings)
            with pytest.raises(jrs.ShapeError, match="before pickling"):
                loaded.mixing("b")


def test_a_new_report_names_nothing_private():
    report = jrs.audit(lambda x: x.T / x.sum(0)[None], np.ones((3, 3)))
    words = {str(word) for _, word, _ in pickletools.genops(pickle.dumps(report))}
    assert {"jreshape", "Report", "ShapeStep"} <= words
    assert not [word for word in words if word.startswith(("_", "jreshape."))]


def test_only_loading_an_old_pickle_makes_old_modules():
    code = """
import pickle, sys, jreshape
print([name for name, x in sys.modules.items() if "jreshape" in name and not x.__spec__])
shapes, (report, *_) = (pickle.load(open(path, "rb")) for path in sys.argv[1:])
print(shapes["shape"].size, len(report[0].steps))
print(hasattr(sys.modules["jreshape.arrays.verbs"], "windows"))
"""
    paths = STORED / "format_1.pickle", STORED / "report_1.pickle"
    assert run_python("-c", code, *paths) == "[]\n6 6\nFalse\n"


def test_every_public_function_and_class_pickles_under_its_public_name():
    for module in (jrs, jrs.plan, jreshape.nnx, jreshape.linen):
        for name in set(module.__all__) - {"plan"}:
            stored = pickle.dumps(getattr(module, name))
            assert b"jreshape._" not in stored, name
            assert pickle.loads(stored) is getattr(module, name)


def test_every_public_function_and_class_shows_its_source():
    linecache.checkcache()  # as printing a stack does
    for module in (jrs, jrs.plan, jreshape.nnx, jreshape.linen):
        for name in set(module.__all__) - {"plan"}:
            (definition,) = ast.parse(inspect.getsource(getattr(module, name))).body
            assert definition.name.removeprefix("plan_") == name
    assert "def undo(" in inspect.getsource(jrs.Plan)


def test_a_later_format_is_refused():
    for stored in (jrs.plan.flatten((2, 3)), jrs.audit(lambda: None), jrs.WeightMap([])):
        with pytest.raises(jrs.ShapeError, match="upgrade jreshape"):
            object.__new__(type(stored)).__setstate__(stored.__getstate__() | {"format": 99})


def test_a_reshape_in_a_stored_nnx_graph_still_ignores_its_batch_dims():
    layer = jreshape.nnx.Reshape((8,), input_shape=(2, 4))
    del vars(layer)["_checks_batch_dims"]
    vars(layer)["batch_dims"] = 1  # as format 1 had it
    assert nnx.merge(*nnx.split(layer))(sample()).shape == (2, 4, 8)


@pytest.mark.parametrize(
    "make",
    [
        lambda shape: jrs.plan.rearrange(shape, "b (t p) -> b t p", p=3, remainder="pad"),
        lambda shape: jrs.plan.concat(shape, shape, "b s, b t -> b (s + t)"),
        lambda shape: jrs.audit(lambda x: jnp.pad(x, 1).ravel(), jax.ShapeDtypeStruct(shape, "f")),
    ],
)
def test_what_has_symbolic_sizes_loads(make):
    b, t = jax.export.symbolic_shape("b, t", constraints=["b >= 2"])
    assert b * t >= 2  # This fills the caches of their scope, which then refer back to them.
    original = make((b, t))
    assert str(pickle.loads(pickle.dumps(original))) == str(original)
