import ast
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.support import ROOT, run_python

LAYERS = [
    "_core",
    "_internals",
    "_pictures",
    "_run",
    "_ops",
    "_weights",
    "_audit",
    "_checks",
    "_formats",
]
SOURCES = sorted((ROOT / "jreshape").rglob("*.py"))


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in SOURCES}


def imports(name):
    """Every module that it imports, anywhere in its text: under TYPE_CHECKING too."""
    path = MODULES[name]
    package = name if path.name == "__init__.py" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for member in (f"{source}.{alias.name}" for alias in node.names):
                yield member if member in MODULES else source


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_go_one_way(layer):
    found = {i for name in MODULES if name.startswith(f"jreshape.{layer}") for i in imports(name)}
    ours = {name.split(".")[1] for name in found if name.startswith("jreshape.")}
    assert ours <= set(LAYERS[: LAYERS.index(layer) + 1])
    outside = {name.split(".")[0] for name in found if not name.startswith("jreshape.")}
    assert not outside & {"jreshape", "einops"}
    assert layer == "_internals" or "flax" not in outside
    assert layer != "_core" or outside <= sys.stdlib_module_names


AUDIT_ROOMS = (
    "findings reading axes problems checker lints proof rules reporting report audit watching"
)


def test_imports_inside_the_audit_go_one_way():
    def room(name):
        return AUDIT_ROOMS.split().index(name.split(".")[2])

    for name in (x for x in MODULES if x.startswith("jreshape._audit.")):
        inside = (x for x in imports(name) if x.startswith("jreshape._audit."))
        assert all(room(imported) <= room(name) for imported in inside), name


def test_there_is_no_import_circle():
    graph = {name: {i for i in imports(name) if i in MODULES} for name in MODULES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_only_the_listed_modules_are_public():
    public = {name for name in MODULES if "._" not in name}
    listed = ["plan", "nnx", "linen", "onnx", "coreml"]
    assert public == {"jreshape", *(f"jreshape.{name}" for name in listed)}


def test_importing_loads_nothing_heavy_and_starts_no_backend():
    code = (
        "import sys, jax, jreshape; jax.config.update('jax_num_cpu_devices', 3);"
        "print(jax.device_count(), *sys.modules)"
    )
    devices, *modules = run_python("-c", code).split()
    assert devices == "3"
    assert not {"flax", "onnx", "coremltools", "graphviz", "safetensors", "tqdm"} & set(modules)


def test_the_first_calls_make_no_compiled_function_retrace():
    code = """
import jax, jax.numpy as jnp
import jreshape as jrs
traces, x = [], jnp.ones((2, 4))
function = jax.jit(lambda x: traces.append(x) or x)
function(x)
jrs.rearrange(x, "a b -> b a"), jrs.pack([x, x], "*"), jrs.windows(x, 2), jrs.einsum(x, "a b ->")
jax.jit(lambda shape: jrs.reshape_dynamic(x, shape, bound=(8,)))(jnp.array([8]))
jrs.audit(lambda x: jrs.flatten(x), x)
function(x)
print(len(traces))
"""
    assert run_python("-c", code) == "1\n"
