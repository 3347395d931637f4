"""`check_same` with a PyTorch reference."""

import copy
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jreshape as jrs
from jreshape._checks.same import recording
from tests.support import ROOT

from .models import line_of
from .test_verdict import M, W, failure

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

IMAGES = np.random.default_rng(0).normal(size=(2, 3, 6, 6)).astype(np.float32)
TOKENS = np.array([[3, 1, 4, 0, 5]])


def seeded(make):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return make()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8))
        self.head = nn.Linear(2 * 12 * 12, 10)

    def forward(self, x):
        return self.head(F.pixel_shuffle(self.body(x), 2).relu_().flatten(1))  # head


class ChannelsLast(nnx.Module):
    def __init__(self, theirs, bug=None):
        weights = {name: jrs.asnumpy(x).copy() for name, x in theirs.state_dict().items()}
        kernel = weights["body.0.weight"].transpose(2, 3, 1, 0)
        padding = "CIRCULAR" if bug == "padding" else "SAME"
        init = {"kernel_init": lambda *_: jnp.asarray(kernel), "rngs": nnx.Rngs(0)}
        self.conv = nnx.Conv(3, 8, (3, 3), padding=padding, **init)
        self.conv.bias[...] = jnp.asarray(weights["body.0.bias"])
        self.norm = nnx.BatchNorm(8, use_running_average=not theirs.training, rngs=nnx.Rngs(0))
        self.head = nnx.data((weights["head.weight"].T, weights["head.bias"]))
        self.bug = bug

    def __call__(self, x):
        x = self.conv(x.transpose(0, 2, 3, 1))  # padding
        x = self.norm(x)
        channels = "(i j c)" if self.bug == "shuffle" else "(c i j)"
        x = jrs.rearrange(x, f"b h w {channels} -> b (h i) (w j) c", i=2, j=2)  # shuffle
        x = nnx.relu(x)
        x = (x if self.bug == "flatten" else x.transpose(0, 3, 1, 2)).reshape(2, -1)  # flatten
        return x @ self.head[0] + self.head[1]


@pytest.mark.parametrize("is_training", [False, True])
def test_a_channels_last_port_passes_and_the_module_is_not_changed(is_training):
    theirs = seeded(Network).train(is_training)
    before, state = copy.deepcopy(theirs.state_dict()), torch.get_rng_state()
    assert "arrays inside" in jrs.check_same(ChannelsLast(theirs), theirs, IMAGES.astype(float))
    torch.testing.assert_close(theirs.state_dict(), before, rtol=0, atol=0)
    assert theirs.training == is_training
    assert torch.equal(state, torch.get_rng_state())
    assert torch.is_grad_enabled()
    assert not nn.modules.module._global_forward_pre_hooks


@pytest.mark.parametrize("bug", ["padding", "shuffle", "flatten"])
def test_bugs_in_a_convolutional_network(bug):
    theirs = seeded(Network).eval()
    error = failure(ChannelsLast(theirs, bug), theirs, IMAGES)
    assert error.places[0].line == line_of(bug, __file__)
    assert ("border of axes 1 and 2" in str(error)) == (error.repair is None) == (bug == "padding")
    module = "body.0" if bug == "padding" else "head"
    assert f"test_pytorch.py:{line_of('head', __file__)}, in {module}." in str(error)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(6, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, norm_first=True)

    def forward(self, tokens):
        assert tokens.dtype == torch.int64
        return {"hidden": self.layer(self.embed(tokens))}


def port_of(encoder, bug=None):
    w = {
        name.removeprefix("layer."): jnp.asarray(jrs.asnumpy(x))
        for name, x in encoder.state_dict().items()
    }

    def norm(x):
        mean = x.mean(-1, keepdims=True)
        variance = x.var(-1, keepdims=True, ddof=int(bug == "variance"))  # variance
        return (x - mean) / jnp.sqrt(variance + (1e-6 if bug == "epsilon" else 1e-5))  # epsilon

    def port(tokens):
        x = w["embed.weight"][tokens]
        qkv = norm(x) @ w["self_attn.in_proj_weight"].T
        q, k, v = jrs.rearrange(qkv, "b t (three h d) -> three b h t d", three=3, h=2)
        scores = q @ k.mT / (1 if bug == "scale" else 2)  # scale
        weights = jax.nn.softmax(scores, -2 if bug == "axis" else -1)  # axis
        x += jrs.rearrange(weights @ v, "b h t d -> b t (h d)") @ w["self_attn.out_proj.weight"].T
        h = jax.nn.relu(norm(x) @ w["linear1.weight"].T + w["linear1.bias"])
        return {"hidden": x + h @ w["linear2.weight"].T + w["linear2.bias"]}

    return port


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_right_transformer_passes(dtype, monkeypatch):
    monkeypatch.setattr(recording, "_HELD_BYTES", 0)  # so that the reference is run many times
    monkeypatch.setattr(recording, "_HELD_ARRAYS", 4)
    encoder = seeded(Encoder).eval().to(getattr(torch, dtype))
    assert "arrays inside" in jrs.check_same(port_of(encoder), encoder, jnp.asarray(TOKENS))


@pytest.mark.parametrize("bug", ["variance", "epsilon", "scale", "axis"])
def test_a_bug_inside_a_fused_operation_has_its_line(bug):
    encoder = seeded(Encoder).eval()
    error = failure(port_of(encoder, bug), lambda x: encoder(x), torch.tensor(TOKENS))
    assert error.places[0].line == line_of(bug, __file__)


def test_a_slight_fault_has_its_own_figure_and_the_references_epsilon():
    def port(x):
        return jax.nn.standardize(x, epsilon=1e-6) @ W.T  # Its second fault is far larger.

    def reference(x):
        return F.layer_norm(x, (8,), eps=1e-4) @ torch.tensor(W)

    text = str(failure(port, reference, torch.tensor(M)))
    assert float(re.search(r"by (\S+), where", text)[1]) < 1e-3
    assert "with eps=0.0001." in text


def test_slips_in_the_call_name_their_remedy():
    theirs = seeded(Network).eval()
    with pytest.raises(jrs.ShapeError, match="the JAX function first"):
        jrs.check_same(theirs, ChannelsLast(theirs), IMAGES)
    with pytest.raises(TypeError, match="pass tensors"):
        jrs.check_same(ChannelsLast(theirs), lambda x: theirs(x), IMAGES)


def test_dropout_is_refused():
    encoder = seeded(Encoder)
    with pytest.raises(jrs.ShapeError, match=r"result\['hidden'\] differs.*model\.eval\(\)"):
        jrs.check_same(port_of(encoder), encoder, TOKENS)


def test_a_function_of_tensors_may_overwrite_map_and_differentiate():
    def reference(x):
        x[0] = 0
        with torch.enable_grad():
            x.requires_grad_()
            total = torch.vmap(torch.sin)(x @ torch.tensor(W)).sum()
            return torch.autograd.grad(total, x)[0].numpy()

    x = torch.tensor(M)
    jrs.check_same(lambda x: jnp.cos(x.at[0].set(0) @ W) @ W.T, reference, x)
    assert (x.numpy() == M).all()


@pytest.mark.parametrize(
    ("name", "rank", "options"),
    [
        ("Conv1d", 1, {}),
        ("Conv2d", 2, {}),
        ("ConvTranspose2d", 2, {"transpose_kernel": True}),
    ],
)
def test_the_manual_has_the_layout_of_each_convolution(name, rank, options):
    page = (ROOT / "docs/porting.md").read_text("utf-8")
    kind, pattern = re.search(rf'`{name}.weight` \| `(\w+).kernel`.*`"(.*)"`', page).groups()
    theirs = seeded(lambda: getattr(nn, name)(3, 3, 3, stride=2, bias=False))
    options = {"padding": "VALID", "use_bias": False, "rngs": nnx.Rngs(0), **options}
    empty = getattr(nnx, kind)(3, 3, (3,) * rank, 2, **options)
    ours = jrs.WeightMap([("weight", "kernel", pattern)]).load(theirs.state_dict(), empty)
    x = IMAGES if rank == 2 else IMAGES[..., 0]
    text = jrs.check_same(lambda x: jnp.moveaxis(ours(jnp.moveaxis(x, 1, -1)), -1, 1), theirs, x)
    assert "agrees" in text


WT = torch.tensor(W)
W16 = WT.bfloat16()
STORED = jrs.asnumpy(W16)
EXACT_USES_OF_16_BITS = {
    "unused": (lambda x: x @ W, lambda x: (x.half(), x @ WT)[1]),
    "a mask": (lambda x: x @ W * np.tri(8), lambda x: x @ WT * torch.ones(8, 8).half().tril()),
    "a weight": (lambda x: x @ STORED.astype("f").T, lambda x: x @ W16.T.float()),
    "an embedding": (lambda x: x + STORED.astype("f"), lambda x: x + W16[torch.arange(8)].float()),
    "the port's weight": (
        lambda x: x @ jnp.asarray(STORED).astype("f"),
        lambda x, w=W16.float(): x @ w,  # noqa: B008
    ),
}


@pytest.mark.parametrize("name", EXACT_USES_OF_16_BITS)
def test_what_is_only_stored_in_16_bits_excuses_no_error(name):
    ours, theirs = EXACT_USES_OF_16_BITS[name]
    arguments = (lambda x: F.gelu(theirs(x))), torch.tensor(M)
    assert jrs.check_same(lambda x: jax.nn.gelu(ours(x), approximate=False), *arguments)
    assert failure(lambda x: jax.nn.gelu(ours(x)), *arguments)


def test_a_reference_that_rounds_to_16_bits_inside_is_allowed_to():
    assert jrs.check_same(lambda x: x @ W, lambda x: x.bfloat16().float() @ WT, torch.tensor(M))


def test_a_table_may_be_more_exact_than_the_references():
    def theirs(x):
        return x * (torch.arange(1024.0)[:, None] * 1e4 ** (-torch.arange(8) / 8)).cos() @ WT

    def ours(base):
        return lambda x: x * np.cos(np.arange(1024)[:, None] * base ** (-np.arange(8) / 8)) @ W

    x = torch.tensor(np.random.default_rng(0).normal(size=(1024, 8)), dtype=torch.float32)
    assert jrs.check_same(ours(1e4), theirs, x)
    assert failure(ours(1e4 + 1), theirs, x)


def test_a_choice_that_rounding_could_flip_in_the_reference_excuses_nothing():
    def theirs(x):
        y = x @ WT
        return F.gelu(y) + (y == y.amax(-1, keepdim=True)) * 1e-3

    def ours(x):
        y = x @ W
        return jax.nn.gelu(y) + (y == y.max(-1, keepdims=True)) * 1e-3

    assert failure(ours, theirs, torch.tensor(M))


def test_an_encoder_keeps_its_padded_rows_as_it_does_with_gradients():
    layer = seeded(lambda: nn.TransformerEncoderLayer(8, 2, 8, batch_first=True))
    encoder = nn.TransformerEncoder(layer, 1).eval()
    x, padding = torch.tensor(M[None]), torch.arange(8)[None] > 5
    expected = jrs.asnumpy(encoder(x, src_key_padding_mask=padding))
    assert jrs.check_same(lambda x: expected, lambda x: encoder(x, src_key_padding_mask=padding), x)
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_reference_that_needs_gradients_is_told_how_to_get_them():
    def theirs(x):
        return torch.autograd.grad(x.requires_grad_().sin().sum(), x)

    with pytest.raises(RuntimeError, match="enable_grad"):
        jrs.check_same(jnp.cos, theirs, torch.tensor(M))
    assert jrs.check_same(jnp.cos, torch.enable_grad()(theirs), torch.tensor(M))


@pytest.mark.parametrize("x", [torch.tensor(M).double(), M.tolist()], ids=["float64", "list"])
def test_a_module_gets_tensors_of_its_own_dtype(x):
    layer = seeded(lambda: nn.Linear(8, 8, bias=False))
    assert jrs.check_same(lambda x: x @ jrs.asnumpy(layer.weight).T, layer, x)


def test_the_named_results_of_pytorch_are_seen():
    assert jrs.check_same(lambda x: jax.lax.top_k(x, 2), lambda x: x.topk(2), torch.tensor(M))


@pytest.mark.parametrize("dropped", ["value_bias", "out_bias"])
def test_a_missing_bias_is_blamed_on_its_layer_among_others_that_do_not_match(dropped):
    layers = seeded(lambda: [nn.Linear(8, 8) for _ in range(3)])
    (wq, bq), (wv, bv), (wo, bo) = ([*map(jrs.asnumpy, x.parameters())] for x in layers)

    def theirs(x):
        q = layers[0](x) / 4  # The port scales the scores, so it never has this array.
        return x + layers[2](F.scaled_dot_product_attention(q, x, layers[1](x), scale=1.0))

    def ours(x):
        q = x @ wq.T + bq
        v = x @ wv.T if dropped == "value_bias" else x @ wv.T + bv  # value_bias
        y = jax.nn.softmax(q @ x.T / 4) @ v
        y = y @ wo.T if dropped == "out_bias" else y @ wo.T + bo  # out_bias
        return x + y

    assert failure(ours, theirs, torch.tensor(M)).places[0].line == line_of(dropped, __file__)
