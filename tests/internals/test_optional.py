"""The verbs and layers give right results without any of JAX's private or experimental names."""

import ast
import re
import sys
from contextlib import suppress
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas

import jreshape as jrs
import jreshape.nnx
from jreshape._internals import callbacks, staging, tracers
from jreshape._internals.optional import optional
from jreshape._run import platforms
from tests.support import ROOT, assert_same, counting, run_python

PACKAGE = ROOT / "jreshape"
INTERNALS = ["callbacks", "optional", "sharding", "staging", "tracers"]
NAMES = sorted(
    path
    for name in INTERNALS
    for path in re.findall(
        r'optional\("(.*:.*?)"\)', (PACKAGE / "_internals" / f"{name}.py").read_text("utf-8")
    )
)
UNSTABLE = r"(jax|flax)\.(_[a-z]|core\b|experimental|extend|interpreters|lib\b)"


@pytest.fixture
def remove(monkeypatch):
    """It takes a name from its module. JAX's own code keeps the module that it had imported."""
    caches = optional, staging._trace_test, tracers.unmappable_identity, callbacks.deferred_callback
    caches += (callbacks.raise_only_from_results,)

    def remove(path):
        module, name = path.split(":")
        rest = {key: x for key, x in vars(import_module(module)).items() if key != name}
        monkeypatch.setitem(sys.modules, module, SimpleNamespace(**rest))
        for cache in caches:
            cache.cache_clear()
        assert optional(path) is None

    yield remove
    for cache in caches:
        cache.cache_clear()


def test_each_name_is_still_there():
    assert len(NAMES) > 10
    assert [path for path in NAMES if optional(path) is None] == []


def test_the_verbs_and_layers_reach_such_names_in_no_other_way():
    folders = [PACKAGE / name for name in ("_core", "_pictures", "_run", "_ops")]
    files = [path for folder in folders for path in folder.rglob("*.py")]
    files += [PACKAGE / f"{name}.py" for name in ("__init__", "plan", "nnx", "linen")]
    files += [PACKAGE / "_internals" / f"{name}.py" for name in INTERNALS]
    used = set()
    for node in (node for path in files for node in ast.walk(ast.parse(path.read_text("utf-8")))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            used |= {f"{getattr(node, 'module', '')}.{a.name}".lstrip(".") for a in node.names}
        elif isinstance(node, ast.Attribute):
            used.add(ast.unparse(node))
    assert "jax.jit" in used
    assert [name for name in used if re.match(UNSTABLE, name)] == []


def pools_and_patches(size):
    x = counting((size, 64, 128))
    pool = partial(jrs.reduce, pattern="b h (w 2) -> b h w", reduction="max")
    for function in (pool, jax.jit(pool), lambda x: jax.jvp(pool, (x,), (x,))[1]):
        with jax.transfer_guard_host_to_device("disallow"):
            found = function(jax.device_put(x))
        assert_same(found, x[..., 1::2])


def guesses_a_batch(size):
    x, layer = counting((size, 2, 3)), jreshape.nnx.Flatten()
    assert_same(jax.jit(lambda x: layer(x))(x), x.reshape(size, 6))
    assert_same(jax.eval_shape(jax.grad(lambda x: layer(x).sum()), x).shape, x.shape)
    with pytest.raises(jrs.ShapeError, match="vmap"):
        jax.vmap(layer)(x)


def checks_a_shape(size):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    x = jax.device_put(counting((size,)), jax.NamedSharding(mesh, jax.P()))
    regroup = jax.jit(lambda x, shape: jrs.reshape_dynamic(x, shape, bound=(size,)).data)
    assert_same(regroup(x, np.array([-1])), x)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="while the program ran"):
        regroup(x, np.array([1])).block_until_ready()


def sorts_across_devices(size):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))
    x = jax.device_put(-counting((2 * size,)), jax.NamedSharding(mesh, jax.P("x")))
    found = jrs.apply(lambda x: jnp.sort(x), x, "[n] -> [n]", out_sharding=jax.P())
    assert_same(found, np.sort(np.asarray(x)))


def runs_in_a_kernel(size):
    def kernel(source, target):
        target[...] = jrs.reduce(source[...], "b (t 2) -> b t", "max")

    x = counting((size, 2**13))
    call = pallas.pallas_call(kernel, x[:, ::2], interpret=True)
    assert "platform_index" not in str(jax.make_jaxpr(call)(x))
    assert_same(call(x), x[:, 1::2])


USES = {
    "ShardingTypeError": [sorts_across_devices],
    "axis_frame": [runs_in_a_kernel, guesses_a_batch],
    "Primitive|register_lowering": [guesses_a_batch, checks_a_shape],
    "Tracer|primitive_": [guesses_a_batch],
    "RuntimeTokenSet|lower_fun|jaxprs_in_params": [checks_a_shape],
    "trace_ctx|eval_context|under_a_jit|set_xla_metadata": [pools_and_patches],
}


@pytest.mark.parametrize("path", sorted(set(NAMES)))
def test_what_uses_a_name_works_without_it(remove, monkeypatch, path):
    monkeypatch.setattr(platforms, "_cpu_devices", lambda: 1)
    remove(path)
    (uses,) = (uses for pattern, uses in USES.items() if re.search(pattern, path))
    for use in uses:
        use(size=2 + NAMES.index(path))  # so that no trace is reused
    with suppress(jax.errors.JaxRuntimeError, ExceptionGroup):
        jax.effects_barrier()  # it may repeat the error of a check, and must not in a later test


def test_every_verb_and_layer_is_imported_and_runs_without_them_all():
    script = f"""
import sys, types, importlib, flax.linen, flax.nnx, jax, numpy as np
for module, name in (path.split(":") for path in {sorted(set(NAMES))}):
    rest = {{k: v for k, v in vars(importlib.import_module(module)).items() if k != name}}
    sys.modules[module] = types.SimpleNamespace(**rest)
from tests.run.test_accelerators import EVERYTHING, X
x = np.random.default_rng(0).random(X.shape, X.dtype)
for name, function in EVERYTHING.items():
    jax.eval_shape(jax.grad(lambda x: jax.tree.leaves(function(x))[0].sum()), x)
def run(x):
    return [function(x) for function in EVERYTHING.values()]
for found, expected in zip(*map(jax.tree.leaves, (jax.jit(run)(x), run(x))), strict=True):
    np.testing.assert_allclose(found, expected, rtol=1e-4)
print(len(EVERYTHING))
"""
    assert int(run_python("-c", script, cwd=ROOT)) > 30
