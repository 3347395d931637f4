"""Real checkpoints go into short JAX ports and back, and PyTorch judges both directions."""

import os
import runpy
import shutil
from functools import partial
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from safetensors.numpy import load_file

import jreshape as jrs
from tests.support import ROOT, normal

from .support import LINEAR, bits, refusal

pytestmark = [
    pytest.mark.skipif(
        "JRESHAPE_PORT_TEST" not in os.environ, reason="opt-in: see docs/weights.md"
    ),
    pytest.mark.filterwarnings("default"),
    pytest.mark.usefixtures("default_promotion"),
]
TOKENS = np.random.default_rng(0).integers(1000, size=(1, 12))


def download(name):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["model.safetensors", "config.json"]))


def prove(weights, like, forward, folder, architecture, inputs, copy, dtype=None):
    """The port has PyTorch's logits, goes back bit for bit, and after a change has them again."""
    import torch
    import transformers

    def check_logits(model, source):
        theirs, report = getattr(transformers, architecture).from_pretrained(
            source, dtype=torch.float32, output_loading_info=True
        )
        assert not (report["missing_keys"] or report["mismatched_keys"])
        with torch.no_grad():
            expected = theirs.eval()(**jax.tree.map(torch.from_numpy, inputs)).logits.numpy()
        error = np.abs(forward(model) - expected).max() / np.abs(expected).max()
        print(f"{architecture}: the logits differ by {error:.1e} of the largest")
        assert error < 1e-4
        return expected

    model, saved = weights.load(folder, like), copy / "model.safetensors"
    before = check_logits(model, folder)
    weights.save(model, saved, like=folder, dtype=dtype)
    assert bits(load_file(saved)) == bits(load_file(folder / saved.name))

    tuned = jax.tree.map(lambda x: x * 0.97 if eqx.is_inexact_array(x) else x, model)
    weights.save(tuned, saved, like=saved)
    shutil.copy(folder / "config.json", copy)
    assert np.abs(check_logits(tuned, copy) - before).max() > 0.1
    saved.unlink()


def test_a_llama_with_fused_qkv_stacked_for_scan_in_nnx_agrees_with_pytorch(tmp_path):
    chat = runpy.run_path(str(ROOT / "examples/chat.py"))
    folder = download(chat["MODEL"])
    c = chat["read_config"](folder)

    class Llama(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.embed = nnx.Embed(c.vocabulary, c.width, rngs=rngs)
            self.blocks = nnx.vmap(lambda key: chat["Block"](c, nnx.Rngs(key)))(
                jax.random.split(rngs(), c.depth)
            )
            self.norm = nnx.RMSNorm(c.width, epsilon=c.epsilon, rngs=rngs)

    def forward(model):
        positions = jnp.arange(TOKENS.shape[1])
        visible = chat["causal"](positions, positions, 1)
        x, _ = jax.lax.scan(
            lambda x, block: block(x, positions, visible, None), model.embed(TOKENS), model.blocks
        )
        return model.embed.attend(model.norm(x))

    layer, linear = "model.layers.{n}.", "out in -> n in out"
    qkv = [f"{layer}self_attn.{part}_proj.weight" for part in "qkv"]
    gate_and_up = [f"{layer}mlp.{part}_proj.weight" for part in ("gate", "up")]
    rules = [
        ("model.embed_tokens.weight", "embed.embedding"),
        (layer + "input_layernorm.weight", "blocks.attention_norm.scale"),
        (qkv, "blocks.qkv.kernel", "q in, k in, v in -> n in (q + k + v)"),
        (layer + "self_attn.o_proj.weight", "blocks.attention_out.kernel", linear),
        (layer + "post_attention_layernorm.weight", "blocks.mlp_norm.scale"),
        (gate_and_up, "blocks.gate_and_up.kernel", "f in, f in -> n in (f + f)"),
        (layer + "mlp.down_proj.weight", "blocks.down.kernel", linear),
        ("model.norm.weight", "norm.scale"),
        ("lm_head.weight", "embed.embedding"),
    ]
    weights, like, inputs = jrs.WeightMap(rules), nnx.eval_shape(Llama), {"input_ids": TOKENS}
    prove(weights, like, forward, folder, "LlamaForCausalLM", inputs, tmp_path, jnp.bfloat16)


class GPT2(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        embed, norm = linen.Embed(50257, 768, name="wte"), partial(linen.LayerNorm, 1e-5)
        x = embed(tokens) + linen.Embed(1024, 768, name="wpe")(jnp.arange(tokens.shape[1]))
        for i in range(12):
            attention = linen.MultiHeadAttention(12, name=f"attn{i}")
            x += attention(norm(name=f"ln_1_{i}")(x), mask=linen.make_causal_mask(tokens))
            hidden = linen.Dense(3072, name=f"c_fc{i}")(norm(name=f"ln_2_{i}")(x))
            x += linen.Dense(768, name=f"c_proj{i}")(linen.gelu(hidden))
        return embed.attend(norm(name="ln_f")(x))


def test_gpt2_with_its_conv1d_in_linen_agrees_with_pytorch(tmp_path):
    def qkv(name):
        return [f"params.attn{{i}}.{part}.{name}" for part in ("query", "key", "value")]

    weights = jrs.WeightMap(
        [
            ("{table}.weight", "params.{table}.embedding"),
            ("h.{i}.attn.c_attn.weight", qkv("kernel"), "in (qkv h d) -> qkv in h d"),
            ("h.{i}.attn.c_attn.bias", qkv("bias"), "(h d + h d + h d) -> h d, h d, h d"),
            ("h.{i}.attn.c_proj.weight", "params.attn{i}.out.kernel", "(h d) out -> h d out"),
            ("h.{i}.attn.c_proj.bias", "params.attn{i}.out.bias"),
            ("h.{i}.ln_{n}.weight", "params.ln_{n}_{i}.scale"),
            ("h.{i}.ln_{n}.bias", "params.ln_{n}_{i}.bias"),
            *((f"h.{{i}}.mlp.{x}.weight", f"params.{x}{{i}}.kernel") for x in ("c_fc", "c_proj")),
            *((f"h.{{i}}.mlp.{x}.bias", f"params.{x}{{i}}.bias") for x in ("c_fc", "c_proj")),
            ("ln_f.weight", "params.ln_f.scale"),
            ("ln_f.bias", "params.ln_f.bias"),
            ("h.{i}.attn.bias", None),  # the causal mask
        ]
    )
    like = jax.eval_shape(GPT2().init, jax.random.key(0), TOKENS)
    forward, folder = partial(GPT2().apply, tokens=TOKENS), download("openai-community/gpt2")
    prove(weights, like, forward, folder, "GPT2LMHeadModel", {"input_ids": TOKENS}, tmp_path)


class ConvNorm(linen.Module):
    width: int
    size: int = 1
    stride: int = 1

    @linen.compact
    def __call__(self, x):
        conv = linen.Conv(self.width, (self.size,) * 2, self.stride, self.size // 2, use_bias=False)
        return linen.BatchNorm(use_running_average=True)(conv(x))


class ResNet50(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.relu(ConvNorm(64, 7, 2, name="stem")(x))
        x = linen.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2)
        for stage, depth in enumerate([3, 4, 6, 3]):
            for i in range(depth):
                width, stride, name = 64 << stage, 2 if stage and not i else 1, f"{stage}_{i}"
                y = linen.relu(ConvNorm(width, name=f"conv{name}_0")(x))
                y = linen.relu(ConvNorm(width, 3, stride, name=f"conv{name}_1")(y))
                x = x if i else ConvNorm(4 * width, 1, stride, name=f"shortcut{name}")(x)
                x = linen.relu(x + ConvNorm(4 * width, name=f"conv{name}_2")(y))
        return linen.Dense(1000, name="head")(x.mean((1, 2)))


def test_a_resnet_with_batch_statistics_in_linen_agrees_with_pytorch(tmp_path):
    rules = [
        ("classifier.1.weight", "params.head.kernel", LINEAR),
        ("classifier.1.bias", "params.head.bias"),
        ("{*path}.num_batches_tracked", None),
    ]
    for theirs, ours in {
        "resnet.embedder.embedder": "stem",
        "resnet.encoder.stages.{s}.layers.{i}.shortcut": "shortcut{s}_{i}",
        "resnet.encoder.stages.{s}.layers.{i}.layer.{j}": "conv{s}_{i}_{j}",
    }.items():
        rules += [
            (f"{theirs}.convolution.weight", f"params.{ours}.Conv_0.kernel", "o c h w -> h w c o"),
            (f"{theirs}.normalization.weight", f"params.{ours}.BatchNorm_0.scale"),
            (f"{theirs}.normalization.bias", f"params.{ours}.BatchNorm_0.bias"),
            (f"{theirs}.normalization.running_{{x}}", f"batch_stats.{ours}.BatchNorm_0.{{x}}"),
        ]
    pixels = normal((1, 3, 96, 96))
    images = pixels.transpose(0, 2, 3, 1)
    like = jax.eval_shape(ResNet50().init, jax.random.key(0), images)
    forward, folder = partial(jax.jit(ResNet50().apply), x=images), download("microsoft/resnet-50")
    architecture, inputs = "ResNetForImageClassification", {"pixel_values": pixels}
    prove(jrs.WeightMap(rules), like, forward, folder, architecture, inputs, tmp_path)


class WhisperBlock(eqx.Module):
    attentions: dict
    norms: dict
    fc1: eqx.nn.Linear
    fc2: eqx.nn.Linear

    def __init__(self, names, key):
        biases = {f"use_{part}_bias": True for part in ("query", "value", "output")}
        self.attentions = {x: eqx.nn.MultiheadAttention(6, 384, **biases, key=key) for x in names}
        self.norms = {name: eqx.nn.LayerNorm(384) for name in [*names, "final"]}
        self.fc1, self.fc2 = eqx.nn.Linear(384, 1536, key=key), eqx.nn.Linear(1536, 384, key=key)

    def __call__(self, x, audio=None):
        y = jax.vmap(self.norms["self_attn"])(x)
        x += self.attentions["self_attn"](y, y, y, None if audio is None else np.tri(len(x)) > 0)
        if audio is not None:
            y = jax.vmap(self.norms["encoder_attn"])(x)
            x += self.attentions["encoder_attn"](y, audio, audio)
        return x + jax.vmap(lambda x: self.fc2(gelu(self.fc1(self.norms["final"](x)))))(x)


gelu = partial(jax.nn.gelu, approximate=False)


def whisper_tiny():
    def half(length, attentions):
        return {
            "embed_positions": eqx.nn.Embedding(length, 384, key=key),
            "layers": [WhisperBlock(attentions, key) for _ in range(4)],
            "layer_norm": eqx.nn.LayerNorm(384),
        }

    key = jax.random.key(0)
    encoder, decoder = half(1500, ["self_attn"]), half(448, ["self_attn", "encoder_attn"])
    encoder["conv1"] = eqx.nn.Conv1d(80, 384, 3, padding=1, key=key)
    encoder["conv2"] = eqx.nn.Conv1d(384, 384, 3, stride=2, padding=1, key=key)
    decoder["embed_tokens"] = eqx.nn.Embedding(51865, 384, key=key)
    return {"encoder": encoder, "decoder": decoder}


def test_whisper_with_its_tied_head_in_equinox_agrees_with_pytorch(tmp_path):
    def run(half, x, *audio):
        x += half["embed_positions"].weight[: len(x)]
        for block in half["layers"]:
            x = block(x, *audio)
        return jax.vmap(half["layer_norm"])(x)

    @eqx.filter_jit
    def forward(model):
        encoder, table = model["encoder"], model["decoder"]["embed_tokens"].weight
        audio = run(encoder, gelu(encoder["conv2"](gelu(encoder["conv1"](sound[0])))).T)
        return run(model["decoder"], table[TOKENS[0]], audio)[None] @ table.T

    rules = [
        *(
            (
                f"model.{{*p}}.{{a}}.{theirs}_proj.{{w}}",
                f"{{*p}}.attentions.{{a}}.{ours}_proj.{{w}}",
            )
            for theirs, ours in {"q": "query", "k": "key", "v": "value", "out": "output"}.items()
        ),
        ("model.{*p}.{name}_layer_norm.{w}", "{*p}.norms.{name}.{w}"),
        ("model.encoder.conv{n}.bias", "encoder.conv{n}.bias", "c -> c 1"),
        ("model.{*p}", "{*p}"),
    ]
    weights = jrs.WeightMap([*rules, ("proj_out.weight", "decoder.embed_tokens.weight")])
    like, folder = eqx.filter_eval_shape(whisper_tiny), download("openai/whisper-tiny")
    sound = normal((1, 80, 3000)) / 2
    inputs = {"input_features": sound, "decoder_input_ids": TOKENS}
    prove(weights, like, forward, folder, "WhisperForConditionalGeneration", inputs, tmp_path)

    # PyTorch's own state_dict has the head, which the file leaves out.
    from transformers import WhisperForConditionalGeneration

    theirs = WhisperForConditionalGeneration.from_pretrained(folder).state_dict()
    model = weights.load(theirs, like)
    assert weights.state_dict(model, like=theirs).keys() == theirs.keys()
    untied = jrs.WeightMap([*rules, ("proj_out.weight", None)])
    assert "saved stale" in refusal(untied.state_dict, model, like=theirs)
