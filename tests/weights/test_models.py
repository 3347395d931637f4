"""NNX, Linen, Equinox and plain pytrees, real and abstract, on one device and on meshes."""

import gc
import socket
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding

import jreshape as jrs
from jreshape._weights import running
from tests.support import ROOT, assert_same, counting_compilations, normal, run_python

from .support import LINEAR, Lazy, abstract, bits, random_tensors, refusal

SAME = jrs.WeightMap([("{*key}", "{*key}")])
DENSE = jrs.WeightMap([("{*p}.weight", "{*p}.kernel", LINEAR), ("{*p}", "{*p}")])
FC = random_tensors({"fc.weight": (8, 4), "fc.bias": (8,)})


@pytest.fixture(params=[0, 2**30], ids=["in threads", "in the caller"])
def any_thread(request, monkeypatch):
    monkeypatch.setattr(running, "LEAST_BYTES_FOR_THREAD", request.param)


class Net(nnx.Module):
    def __init__(self, seed=0, **options):
        rngs = nnx.Rngs(seed, dropout=seed + 1)
        self.fc = nnx.Linear(4, 8, rngs=rngs, **options)
        self.drop, self.rngs, self.name = nnx.Dropout(0.5, rngs=rngs), rngs, "net"


def key_data(model):
    keys = jax.tree.leaves(nnx.state(model, nnx.RngKey))
    return [tuple(x) for key in keys for x in jax.random.key_data(key).reshape(-1, 2).tolist()]


def test_a_real_nnx_model_is_not_changed_and_its_random_state_is_kept():
    like = Net(5)
    before = np.array(like.fc.kernel[...])
    model = DENSE.load(FC, like)
    assert (type(model), model.name, key_data(model)) == (Net, "net", key_data(like))
    assert_same(model.fc.kernel[...], FC["fc.weight"].T)
    assert bits(DENSE.state_dict(model)) == bits(FC)
    count = int(like.drop.rngs.count[...])
    model.drop(jnp.ones(3))
    assert_same(like.fc.kernel[...], before)
    assert like.drop.rngs.count[...] == count


def test_abstract_random_state_gets_distinct_keys_that_can_be_reseeded():
    like = nnx.eval_shape(Net)
    model = DENSE.load(FC, like)
    assert len(set(key_data(model))) == 3 and key_data(model) == key_data(DENSE.load(FC, like))
    assert model.drop.rngs.count[...] == 0 and 0 < model.drop(jnp.ones(64)).sum() < 128
    nnx.reseed(model, default=6, dropout=7)
    nnx.reseed(real := Net(), default=6, dropout=7)
    assert key_data(model) == key_data(real) != key_data(DENSE.load(FC, like))
    keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0, impl="rbg"), 3))
    loaded = SAME.load({}, {"keys": keys})["keys"]
    assert loaded.dtype == keys.dtype and len(np.unique(jax.random.key_data(loaded), axis=0)) == 3


@pytest.mark.parametrize("is_pytree", [True, False])
def test_a_bare_array_of_a_module_loads_or_is_refused_and_never_stays_abstract(is_pytree):
    class Table(nnx.Module, pytree=is_pytree):
        def __init__(self):
            self.w, self.table = nnx.Param(jnp.zeros(2)), jnp.zeros(3)

    t = random_tensors({"w": (2,), "table": (3,)})
    assert_same(SAME.load(t, Table()).table, t["table"])
    assert "table" in refusal(
        jrs.WeightMap([("w", "w")]).load, {"w": t["w"]}, nnx.eval_shape(Table)
    )


def test_an_nnx_state_and_a_model_inside_a_pytree():
    graph, state = nnx.split(nnx.eval_shape(Net))
    state = DENSE.load(FC, state)
    assert_same(nnx.merge(graph, state).fc.bias[...], FC["fc.bias"])
    assert bits(DENSE.state_dict(state)) == bits(FC)
    like = {"fc": nnx.eval_shape(Net).fc, "step": 3}
    loaded = DENSE.load(FC, like)
    assert loaded["step"] == 3 and loaded["fc"](jnp.ones(4)).shape == (8,)


class Tied(nnx.Module):
    def __init__(self):
        self.embed, self.head = (nnx.Embed(4, 3, rngs=nnx.Rngs(0)) for _ in range(2))
        self.head.embedding, self.twin = self.embed.embedding, self.head


@pytest.mark.parametrize("names", [["embed"], ["head"], ["twin"], ["embed", "head"]])
def test_what_nnx_modules_share_loads_once_and_stays_shared_under_any_of_its_keys(names):
    x, reads = normal((4, 3)), []
    t = dict.fromkeys(names, x)
    for rules in ([(name, f"{name}.embedding") for name in names], [("{n}", "{n}.embedding")]):
        weights = jrs.WeightMap(rules)
        model = weights.load(Lazy(t, reads.append), nnx.eval_shape(Tied))
        assert model.head.embedding is model.embed.embedding and model.twin is model.head
        assert bits(weights.state_dict(model, like=t)) == bits(t)
    assert reads == names * 2


def test_linens_variables_with_boxes_and_batch_statistics():
    class Layer(linen.Module):
        @linen.compact
        def __call__(self, x):
            boxed = linen.with_partitioning(linen.initializers.zeros, (None, "x"))
            x = linen.Dense(8, kernel_init=boxed, name="fc")(x)
            return linen.BatchNorm(True, use_bias=False, use_scale=False, name="bn")(x)

    t = FC | {"bn.running_mean": normal(8), "bn.running_var": np.full(8, 4, "float32")}
    weights = jrs.WeightMap(
        [
            ("{m}.weight", "params.{m}.kernel", LINEAR),
            ("{m}.bias", "params.{m}.bias"),
            ("{m}.running_{s}", "batch_stats.{m}.{s}"),
        ]
    )
    x = normal((2, 4))
    variables = weights.load(t, jax.eval_shape(Layer().init, jax.random.key(0), x))
    assert variables["params"]["fc"]["kernel"].names == (None, "x")
    expected = (x @ t["fc.weight"].T + t["fc.bias"] - t["bn.running_mean"]) / 2
    np.testing.assert_allclose(Layer().apply(variables, x), expected, atol=1e-4)
    assert bits(weights.state_dict(variables)) == bits(t)


def test_an_equinox_model_keeps_its_functions():
    def make():
        return eqx.nn.Sequential([eqx.nn.Linear(4, 8, key=jax.random.key(0)), eqx.nn.Lambda(abs)])

    weights, x = jrs.WeightMap([("fc.{p}", "layers.0.{p}")]), normal(4)
    for like in (make(), eqx.filter_eval_shape(make)):
        model = weights.load(FC, like)
        np.testing.assert_allclose(model(x), abs(FC["fc.weight"] @ x + FC["fc.bias"]), atol=1e-5)
        assert bits(weights.state_dict(model)) == bits(FC)


def test_a_pytree_keeps_its_numpy_arrays_and_what_is_no_array():
    t = {"0": normal(2, dtype="float64"), "1.1": normal(2)}
    host, (name, on_device, nothing) = SAME.load(t, [np.zeros(2), ("a", jnp.zeros(2), None)])
    assert (type(host), name, nothing, on_device.committed) == (np.ndarray, "a", None, False)
    assert bits({"0": host, "1.1": on_device}) == bits(t)
    assert SAME.state_dict({"x": np.float32(2), "y": 2.0}) == {"x": 2}


def test_what_may_hide_weights_is_not_passed_over():
    assert "outside jit" in refusal(jax.jit(SAME.state_dict), {"x": 1.0})
    assert "outside jit" in refusal(jax.jit(lambda: SAME.load({"x": 1.0}, {"x": abstract()})))
    assert "x is a " in refusal(SAME.state_dict, {"x": jax.new_ref(jnp.ones(2))})
    assert "the model is a " in refusal(SAME.load, {}, Net)


def test_a_model_shares_no_memory_with_its_mapping_or_its_state_dict():
    buffer = np.zeros(2**12 + 16, "float32")
    aligned = buffer[-buffer.ctypes.data % 64 // 4 :][: 2**12]  # JAX would use it as it is
    for like in (abstract(2**12), np.ones(2**12, "float32")):
        aligned[:] = 0
        model = SAME.load({"x": aligned}, {"x": like})
        aligned[:] = 1
        SAME.state_dict(model)["x"][:] = 2
        assert not model["x"].any()


def test_the_callers_settings_hold(any_thread):
    device = jax.devices()[-1]
    with jax.enable_x64(True), jax.default_device(device):
        x = SAME.load({"x": np.array([0.1])}, {"x": abstract(1, dtype="float64")})["x"]
    assert (x.tolist(), x.devices()) == ([0.1], {device})


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_each_array_goes_straight_to_its_sharding(kind, any_thread):
    mesh = jax.make_mesh((2, 4), ("x", "y"), (kind, kind))
    wanted = NamedSharding(mesh, jax.P("x", "y"))
    for leaf in (abstract(4, 8, sharding=wanted), jax.device_put(normal((4, 8)), wanted)):
        with counting_compilations() as compilations:
            model = DENSE.load(FC, {"fc": {"kernel": leaf, "bias": abstract(8)}})
        assert model["fc"]["kernel"].sharding == wanted and compilations == []
        assert bits(DENSE.state_dict(model)) == bits(FC)
    with jax.set_mesh(mesh):
        like = nnx.eval_shape(lambda: Net(kernel_metadata={"out_sharding": ("x", "y")}))
        model = DENSE.load(FC, like)
        assert model.fc.kernel[...].sharding == wanted
        assert model.drop.rngs.key[...].sharding.mesh == mesh
        assert bits(DENSE.state_dict(model)) == bits(FC)
    assert "jax.set_mesh" in refusal(DENSE.load, FC, like)
    assert "divide" in refusal(
        SAME.load, {"x": normal((3, 4))}, {"x": abstract(3, 4, sharding=wanted)}
    )


def test_the_host_holds_a_few_tensors_at_a_time(any_thread):
    t = {f"{i}.weight": np.ones((256, 256), "float32") for i in range(32)}
    like = {str(i): {"kernel": abstract(256, 256)} for i in range(32)}
    DENSE.load(t, like)  # for its imports
    tracemalloc.start()  # It sees NumPy's memory, and not JAX's.
    try:
        DENSE.load(t, like)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 1 < peak / t["0.weight"].nbytes < 8


def test_a_model_is_freed_after_saving_without_waiting_for_the_garbage_collector():
    model = {"x": jnp.ones(2)}
    array = weakref.ref(model["x"])
    gc.disable()
    try:
        SAME.state_dict(model)
        del model
        assert array() is None
    finally:
        gc.enable()


def test_only_a_long_load_shows_progress(capsys, monkeypatch):
    like = {"fc": {"kernel": abstract(4, 8), "bias": abstract(8)}}
    DENSE.load(FC, like)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(running, "QUIET_SECONDS", 0)
    DENSE.load(FC, like)
    assert "loading weights: 100%" in capsys.readouterr().err


def test_two_processes_load_their_shards_and_one_saves(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    script = ROOT / "tests/weights/two_processes.py"
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda rank: run_python(script, port, rank, tmp_path), range(2)))
    assert ["wrote 2 files" in outputs[0], "wrote 0 files" in outputs[1]] == [True, True]
