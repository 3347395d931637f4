"""`windows(remainder="pad")` is the ceil mode of PyTorch and ONNX."""

from itertools import product

import jax
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

import jreshape as jrs

from ..support import assert_same, normal

POOLS = {
    "max": {"reduction": "max"},
    "mean": {"reduction": "mean"},
    "mean with padding": {"reduction": "mean", "mode": jrs.Pad(value=0)},
}


def test_no_window_starts_in_the_trailing_padding():
    x, options = np.arange(1.0, 9), {"stride": 3, "padding": 1, "remainder": "pad"}
    assert jrs.windows(x, 3, **options).tolist() == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    assert jrs.windows(x, 3, **options, **POOLS["max"]).tolist() == [2, 5, 8]
    assert jrs.windows(x, 3, **options, **POOLS["mean with padding"]).tolist() == [1, 4, 7]


def test_pad_keeps_the_windows_of_drop_and_adds_at_most_one():
    for length, size, stride, before, after in product(
        range(6), (1, 2, 4), (1, 2, 3), (0, 1), (0, 1, 2, 5)
    ):
        x, options = np.arange(1, length + 1), {"stride": stride, "padding": [(before, after)]}
        dropped = jrs.windows(x, size, **options, remainder="drop").tolist()
        start, line = len(dropped) * stride, np.pad(x, (before, after + size)).tolist()
        has_rest = not dropped or start - stride + size < before + length + after
        extra = [line[start : start + size]] if has_rest and start < before + length else []
        assert jrs.windows(x, size, **options, remainder="pad").tolist() == dropped + extra


def random_pools(count, pool):
    """An image, and the size, stride, dilation and two paddings of each of its two axes."""
    random = np.random.default_rng(0)
    for seed in range(count):
        size, stride = random.integers(1, 5, 2), random.integers(1, 5, 2)
        dilation = random.integers(1, 3, 2) if pool == "max" else np.ones(2, int)
        before, after = random.integers(0, size // 2 + 1, (2, 2))
        shape = (size - 1) * dilation + 1 + random.integers(0, 7, 2)
        options = (column.tolist() for column in (size, stride, dilation, before, after))
        yield normal((1, 2, *shape), seed), *options


@pytest.mark.parametrize("remainder", ["drop", "pad"])
@pytest.mark.parametrize("pool", POOLS)
def test_pools_are_pytorchs(pool, remainder):
    torch = pytest.importorskip("torch")
    for x, size, stride, dilation, padding, _ in random_pools(150, pool):
        options = {"stride": stride, "padding": padding, "ceil_mode": remainder == "pad"}
        if pool == "max":
            layer = torch.nn.MaxPool2d(size, dilation=dilation, **options)
        else:
            layer = torch.nn.AvgPool2d(size, count_include_pad=pool != "mean", **options)
        ours = {"stride": stride, "dilation": dilation, "padding": padding, "remainder": remainder}
        found = jrs.windows(x, size, **ours, **POOLS[pool])
        np.testing.assert_allclose(found, layer(torch.tensor(x)).numpy(), atol=1e-6, strict=True)


def run_in_onnxruntime(operator, x, **attributes):
    node = helper.make_node(operator, ["x"], ["y"], ceil_mode=1, **attributes)
    inputs, outputs = ([helper.make_tensor_value_info(n, TensorProto.FLOAT, None)] for n in "xy")
    graph = helper.make_graph([node], "pool", inputs, outputs)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 22)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})[0]


@pytest.mark.parametrize("pool", POOLS)
def test_pools_with_uneven_padding_are_onnxruntimes(pool):
    for x, size, stride, dilation, before, after in random_pools(60, pool):
        theirs = {"kernel_shape": size, "strides": stride, "pads": before + after}
        if pool == "max":
            expected = run_in_onnxruntime("MaxPool", x, dilations=dilation, **theirs)
        else:
            counts_padding = int(pool != "mean")
            expected = run_in_onnxruntime(
                "AveragePool", x, count_include_pad=counts_padding, **theirs
            )
        padding = list(zip(before, after, strict=True))
        ours = {"stride": stride, "dilation": dilation, "padding": padding, "remainder": "pad"}
        found = jrs.windows(x, size, **ours, **POOLS[pool])
        np.testing.assert_allclose(found, expected, atol=1e-6, strict=True)


@pytest.mark.parametrize(("size", "stride"), [(3, 3), (3, 2), (2, 3)])
def test_one_export_serves_every_length(size, stride):
    def pools(x):
        options = {"stride": stride, "padding": 1, "remainder": "pad"}
        return jrs.windows(x, size, **options), jrs.windows(x, size, reduction="max", **options)

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32")
    exported = jax.export.export(jax.jit(pools))(spec)
    for x in map(normal, [1, 6, 8]):
        jax.tree.map(assert_same, exported.call(x), pools(x))
