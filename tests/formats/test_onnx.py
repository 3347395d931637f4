import importlib
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case import node as node_cases

import jreshape as jrs
from jreshape import onnx as jonnx
from tests.formats.onnx_models import (
    assert_agrees_with_onnxruntime,
    int64,
    model_of,
    node,
    run_onnxruntime,
    session_of,
)
from tests.support import (
    assert_same,
    counting,
    normal,
    shapes_with_zeros,
)

OPERATORS = (
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
    *("Shape", "Size", "DepthToSpace", "SpaceToDepth"),
)
CUTTING = ("Slice", "Split", "Pad")
for operator in OPERATORS + CUTTING:
    importlib.import_module(f"{node_cases.__name__}.{operator.lower()}")
CASES = [case for case in node_cases._NodeTestCases if len(case.model.graph.node) == 1]


def test_every_operator_has_cases_in_the_onnx_package():
    assert len(CASES) >= 89
    assert {case.model.graph.node[0].op_type for case in CASES} == {*OPERATORS, *CUTTING}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_onnx_own_cases(case):
    ((inputs, expected),) = case.data_sets
    x, *rest = inputs
    single = jonnx.from_node(case.model.graph.node[0], case.model.opset_import[0].version)
    model = jonnx.load(case.model)
    for results in (single(*inputs), model(*inputs)):
        for found, wanted in zip(jax.tree.leaves(results), expected, strict=True):
            assert_same(found, wanted)
    rest = [jnp.asarray(tensor) for tensor in rest]
    results = jax.jit(lambda x: model(x, *rest))(x)
    for found, wanted in zip(jax.tree.leaves(results), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


@st.composite
def single_nodes(draw):
    """Valid and invalid ones, in each form that an opset gave the operator."""
    operator, shape = draw(st.sampled_from(OPERATORS)), draw(shapes_with_zeros)
    opset = draw(st.sampled_from([9, 11, 13, 15, 21, 25]))
    axis = st.integers(-len(shape) - 1, len(shape) + 1)
    attributes, operand = {}, None
    if operator == "Reshape":
        operand = draw(st.lists(st.sampled_from([-2, -1, -1, 0, 0, 1, 2, 3, 6]), max_size=3))
        if opset >= 14:
            attributes["allowzero"] = draw(st.integers(0, 1))
            # onnxruntime accepts this, and the specification forbids it.
            assume(not (attributes["allowzero"] and {0, -1} <= set(operand)))
    elif operator == "Flatten":
        attributes["axis"] = draw(axis)
    elif operator in ("Squeeze", "Unsqueeze"):
        axes = draw(st.lists(axis, max_size=2, min_size=opset < 13))
        attributes, operand = ({"axes": axes}, None) if opset < 13 else ({}, axes)
    elif operator == "Transpose" and draw(st.booleans()):
        valid = st.permutations(range(len(shape))).map(list)
        attributes["perm"] = draw((valid | st.lists(axis, max_size=4)).filter(len))
    elif operator in ("Expand", "Tile"):
        operand = draw(st.lists(st.sampled_from([0, 1, 1, 2, 3]), max_size=4))
    elif operator == "Shape" and opset >= 15:
        attributes = {"start": draw(axis), "end": draw(axis)}
    elif operator in ("DepthToSpace", "SpaceToDepth"):
        shape = draw(st.lists(st.sampled_from([1, 2, 4, 6, 9]), min_size=3, max_size=4))
        attributes["blocksize"] = draw(st.integers(1, 3))
        if operator == "DepthToSpace" and opset >= 11:
            attributes["mode"] = draw(st.sampled_from(["DCR", "CRD", "RCD"]))
    constants = {} if operand is None else {"s": operand}
    made = node(operator, " ".join(["x", *constants]), **attributes)
    return model_of([made], opset=opset, **constants), counting(shape)


@settings(max_examples=1200)
@given(single_nodes())
def test_agrees_with_onnxruntime(case):
    assert_agrees_with_onnxruntime(*case)


def test_forms_that_onnxruntime_lacks():
    x = counting((2, 3))
    old_reshape = node("Reshape", shape=[0, 1, -1], consumed_inputs=[0])
    assert_same(jonnx.from_node(old_reshape, 1)(x), x[:, None])
    with pytest.raises(jrs.ShapeError, match="ambiguous beside a 0"):
        jonnx.from_node(node("Reshape", "x s", allowzero=1), 14)(np.zeros((0, 3)), [0, -1])


def keep_batch_and_flatten():
    """What PyTorch writes for `x.transpose(1, 2).reshape(x.size(0), -1)`."""
    nodes = [
        node("Shape", "x", "shape"),
        node("Constant", "", "zero", value_int=0),
        node("Gather", "shape zero", "batch"),
        node("Unsqueeze", "batch axes", "batches"),
        node("Constant", "", "rest", value=numpy_helper.from_array(int64([-1]))),
        node("Concat", "batches rest", "target", axis=0),
        node("Transpose", "x", "moved", perm=[0, 2, 1]),
        node("Reshape", "moved target", "y"),
    ]
    return model_of(nodes, outputs=("y", "target"), shape=["n", 3, 4], axes=[0])


def test_a_graph_jits_differentiates_and_exports_with_a_symbolic_batch():
    model, x, g = jonnx.load(keep_batch_and_flatten()), normal((2, 3, 4)), normal((2, 12), 1)
    y, target = jax.jit(model)(x)
    assert_same(y, run_onnxruntime(keep_batch_and_flatten(), x)[0])
    assert target.tolist() == [2, -1]
    gradient = jax.grad(lambda x: jnp.vdot(model(x)[0], g))(x)
    assert_same(gradient, g.reshape(2, 4, 3).transpose(0, 2, 1))
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3, 4"), x.dtype)
    exported_y, exported_target = jax.export.export(jax.jit(model))(any_batch).call(x)
    assert_same(exported_y, y)
    assert_same(exported_target, target)


def test_a_closed_over_shape_stays_known_through_other_nodes():
    nodes = [node("Squeeze", "s", "flat"), node("Reshape", "x flat")]
    model, shape = jonnx.load(model_of(nodes, inputs=("x", "s"))), jnp.array([[3, 2]])
    assert jax.jit(lambda x: model(x, shape))(jnp.zeros(6)).shape == (3, 2)
    with pytest.raises(jrs.ShapeError, match=r"(?s)Reshape node 1.*traced.*Close over.*bound="):
        jax.jit(model)(jnp.zeros(6), shape)


def test_closed_over_data_stays_in_jax():
    w = jnp.ones((4, 4))
    model = jonnx.load(model_of([node("Shape", "x", "s"), node("Reshape", "x s")]))
    assert jax.jit(lambda i: model(w)[i])(0).shape == (4,)
    ones = numpy_helper.from_array(np.ones(1, "float32"), "one")
    filled = jonnx.load(model_of([node("Shape", "x", "s"), node("Expand", "one s")], one=ones))
    assert isinstance(filled(w), jax.Array)


def test_symbolic_sizes_in_lists_and_in_results():
    reshape = jonnx.from_node(node("Reshape", "x s", __note=1), 21)
    width = jonnx.load(model_of([node("Shape", "x", "s"), node("Gather", "s i")], i=1))
    function = jax.jit(lambda x: (reshape(x, [x.shape[0], -1]), width(x)))
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3, 4"), "float32")
    flat, three = jax.export.export(function)(any_batch).call(jnp.zeros((2, 3, 4)))
    assert (flat.shape, three) == ((2, 12), 3)


def test_tensors_cannot_read_one_external_file_many_times(tmp_path):
    (tmp_path / "shape.bin").write_bytes(int64([3, 2]).tobytes())
    model = with_external_shape("shape.bin")
    model.graph.initializer.append(with_external_shape("./shape.bin").graph.initializer[0])
    (tmp_path / "model").write_bytes(model.SerializeToString())
    with pytest.raises(jrs.ShapeError, match="overlaps"):
        jonnx.load(tmp_path / "model")


def test_sizes_past_int32_are_not_cut():
    model = jonnx.load(model_of([node("Reshape", "x s")], s=[2**32 + 3]))
    with pytest.raises(jrs.ShapeError, match="4294967299"):
        jax.jit(model)(jnp.zeros(3))


def test_a_huge_tensor_allocates_nothing_on_load():
    huge = model_of([node("Expand", "one s", "big"), node("Tile", "big s")], one=[1], s=[2**30])
    liar = TensorProto(name="s", data_type=TensorProto.INT64, dims=[2**40], int64_data=[1])
    tracemalloc.start()
    jonnx.load(huge)
    with pytest.raises(jrs.ShapeError, match="tensor 's' of shape"):
        jonnx.load(model_of([node("Identity", "s")], s=liar))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10**6


def test_ten_thousand_nodes_run_without_recursion():
    nodes = [node("Transpose", f"v{i}", f"v{i + 1}") for i in range(10_001)]
    model = jonnx.load(model_of(nodes, inputs=["v0"], outputs=["v10001"]))
    assert_same(model(counting((2, 3))), counting((2, 3)).T)


def with_external_shape(location):
    tensor = TensorProto(name="s", data_type=TensorProto.INT64, dims=[2], data_location=1)
    tensor.external_data.add(key="location", value=str(location))
    return model_of([node("Reshape", "x s")], s=tensor)


def test_external_data_with_empty_tensors(tmp_path):
    model = model_of(
        [node("Concat", "a b c", "s", axis=0), node("Reshape", "x s")], a=[], b=[3, 2], c=[]
    )
    onnx.save(model, tmp_path / "model", "protobuf", save_as_external_data=True, size_threshold=0)
    assert_same(jonnx.load(tmp_path / "model")(counting((6,))), counting((3, 2)))


def test_external_data_is_read_only_inside_the_folder(tmp_path, monkeypatch):
    folder = tmp_path / "modèle réduit"
    folder.mkdir()
    for place in (tmp_path, folder):
        (place / "shape.bin").write_bytes(int64([3, 2]).tobytes())
    (folder / "link.bin").symlink_to(tmp_path / "shape.bin")
    (folder / "up").symlink_to(tmp_path)
    path = folder / "a b.onnx"
    path.write_bytes(with_external_shape("shape.bin").SerializeToString())
    assert (
        jonnx.load(path)(counting((6,))).shape == jonnx.load(str(path))(np.ones(6)).shape == (3, 2)
    )
    for location in ("../shape.bin", tmp_path / "shape.bin", "link.bin", "up/shape.bin"):
        path.write_bytes(with_external_shape(location).SerializeToString())
        with pytest.raises(jrs.ShapeError, match=r"(?s)a b\.onnx.*tensor 's'"):
            jonnx.load(path)
    monkeypatch.chdir(folder)
    with pytest.raises(jrs.ShapeError, match="external data"):
        jonnx.load(with_external_shape("shape.bin"))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (model_of([node("Relu")]), "Relu node 0.*Relu is not supported.*onnxruntime"),
        (model_of([helper.make_node("Shape", "x", "y", domain="my")]), "my.Shape is not"),
        (model_of([node("Shape")], opset=99), "opset 99 is not supported"),
        (model_of([node("Expand", "x x")], opset=7), "Expand node 0.*opset 7"),
        (model_of([node("Tile", "x x x")], opset=1), "opset 1 .*version_converter"),
        (model_of([node("Softmax", "c")], opset=12, c=[1]), "opset 12 .*version_converter"),
        (model_of([node("Hardmax", "c", axis=1)], opset=11, c=[1]), "opset 11 "),
        (model_of([node("Add", "c c", broadcast=1, axis=0)], opset=6, c=[1]), "opset 6 "),
        (model_of([node("BatchNormalization", "c c c c c")], opset=13, c=[1]), "opset 13 "),
        (model_of([node("Reshape")]), "Reshape node 0.*input size 1"),
        (model_of([node("Shape", start=1)], opset=13), "opset 13.*start"),
        (model_of([node("Shape", "z")]), "reads 'z', which nothing before it defines"),
        (model_of([node("Shape", "x", "z")]), "nothing defines the output 'y'"),
        (onnx.ModelProto(), "no graph"),
        (b"bytes", "expected a path"),
    ],
)
def test_bad_models(model, message):
    with pytest.raises(jrs.ShapeError, match=f"(?s){message}"):
        jonnx.load(model)


def test_bad_calls():
    model = jonnx.load(keep_batch_and_flatten())
    with pytest.raises(jrs.ShapeError, match=r"takes 1 input \('x'\), got 2"):
        model(1, 2)
    with pytest.raises(jrs.ShapeError, match=r"declares the shape \(None, 3, 4\), got \(2, 4, 3\)"):
        model(np.zeros((2, 4, 3)))
    with pytest.raises(jrs.ShapeError, match="holds integers"):
        jonnx.from_node(node("Reshape", "x s"), 21)(np.zeros(6), np.array([6.0]))
    with pytest.raises(jrs.ShapeError, match="in NumPy"):
        jonnx.from_node(node("Expand", "x s"), 21)(np.zeros(1), [2**40] * 3)
    with pytest.raises(jrs.ShapeError, match="not all indices"):
        jonnx.from_node(node("Gather", "x i"), 21)(jnp.zeros(6), [6])


@pytest.mark.parametrize("end", [2**31 - 1, 2**63 - 1])
def test_a_backward_slice_to_the_largest_end_is_empty_as_the_specification_has_it(end):
    model = model_of(
        [node("Slice", "x start end axis step")], start=[3], end=[end], axis=[0], step=[-1]
    )
    x = np.arange(5, dtype="float32")
    assert jonnx.load(model)(x).tolist() == []
    assert session_of(model).run(None, {"x": x})[0].tolist() == [3, 2, 1, 0]
