"""When JAX or Flax moves a name, the checks that need it say so, and the others still work."""

import json

import flax
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jreshape as jrs
from jreshape._internals import builders
from jreshape._internals.flax_models import HOOKS
from tests.support import run_python

# Each name is removed in turn, and the checks are then imported afresh.
REMOVALS = """
import contextlib, io, json, pkgutil, sys
import jax, numpy as np, jreshape as jrs

layer = set(sys.modules)

def outcome(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "works"

def command():
    from jreshape.__main__ import main
    with contextlib.redirect_stderr(io.StringIO()) as err:
        if main([]) == 2:
            raise jrs.ShapeError(err.getvalue())

x, outcomes = np.ones((2, 3), "float32"), {}
for path in sys.argv[1:]:
    owner, name = pkgutil.resolve_name(path.partition(" ")[0]), path.partition(" ")[2]
    kept = getattr(owner, name)
    delattr(owner, name)
    for module in set(sys.modules) - layer:
        if module.startswith("jreshape"):
            parent, _, child = module.rpartition(".")
            vars(sys.modules.get(parent, jrs)).pop(child, None)
            del sys.modules[module]
    for check in ("audit", "named", "check_flow"):
        vars(jrs).pop(check, None)
    exec("from jreshape import *", {})
    outcomes[name] = {
        "audit": outcome(lambda: jrs.audit(jax.lax.neg, x)),
        "named": outcome(lambda: jrs.named(x, "b t")),
        "check_flow": outcome(lambda: jrs.check_flow(jax.lax.neg, x, "b t -> b t", apart="b")),
        "command": outcome(command),
    }
    setattr(owner, name, kept)
assert "flax" not in sys.modules
print(json.dumps(outcomes))
"""


def test_a_name_that_jax_has_moved_stops_only_the_checks_that_need_it():
    names = [
        "jax.extend.core find_top_trace",
        "jax.experimental.xla_metadata set_xla_metadata",
        "jax._src.numpy.array_methods _getitem",
    ]
    outcomes = json.loads(run_python("-c", REMOVALS, *names))
    assert len(outcomes) == len(names)
    for name, outcome in outcomes.items():
        assert (outcome["named"], outcome["check_flow"]) == ("works", "works")
        for text in (outcome["audit"], outcome["command"]):
            assert text.startswith("ShapeError") and name in text
            assert f"jax {jax.__version__}" in text and '"jax<=' in text


def test_each_check_is_imported_by_itself():
    code = """
import sys, jreshape as jrs
for name in ("named", "check_flow", "audit"):
    getattr(jrs, name)
    print([x in sys.modules for x in ("jreshape._checks.flow", "jreshape._audit.audit", "flax")])
"""
    expected = [[False, False, False], [True, False, False], [True, True, False]]
    assert run_python("-c", code).splitlines() == list(map(str, expected))


def test_a_moved_attribute_that_is_first_needed_while_tracing(monkeypatch):
    def function(x: "Float[Array, 'b']"):  # noqa: F821
        return -x

    monkeypatch.delattr(builders.ad, "LinearizeTracer")
    with pytest.raises(jrs.ShapeError, match=r"LinearizeTracer.*jax<="):
        jrs.audit(function, jnp.ones(3))


@pytest.mark.parametrize(
    ("owner", "name"),
    [(nnx.Pytree, "_setattr"), (nnx.graphlib, "get_node_impl"), (flax.linen.Module, "_try_setup")],
)
def test_a_name_that_flax_has_moved_is_refused_and_leaves_no_hook(monkeypatch, owner, name):
    assert name in [hook[2] for hook in HOOKS]
    before = dict(vars(nnx.Variable))
    monkeypatch.delattr(owner, name)
    message = rf"flax {flax.__version__}.*{name}.*flax<="
    with pytest.raises(jrs.ShapeError, match=message):
        jrs.audit(jnp.negative, jnp.ones(3))
    with pytest.raises(jrs.ShapeError, match=message):
        jrs.check_flow(jnp.negative, jnp.ones(3), "b -> b", apart="b")
    assert dict(vars(nnx.Variable)) == before


@pytest.mark.parametrize("mistake", [lambda model: jax.missing, lambda model: model.missing])
def test_the_users_own_mistake_is_not_blamed_on_a_version(mistake):
    with pytest.raises(AttributeError, match="missing"):
        jrs.audit(mistake, nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
