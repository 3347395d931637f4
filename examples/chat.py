"""Chat with a Llama-style language model on a CPU.

The first run downloads SmolLM2-135M-Instruct, 270 MB, from Hugging Face. PyTorch is not needed.

The axes: b batch, t query position, s key position, g key-value head, r query head within its
group, d feature of a head, f half of an axis, v token of the vocabulary.
"""

import argparse
import json
import sys
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import takewhile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import snapshot_download
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tqdm import tqdm

import jreshape as jrs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK = 32  # A prompt is read in chunks of one size, so any prompt needs the same compilation.


@dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    hidden: int
    depth: int
    heads: int
    groups: int  # Each group of query heads shares one head of keys and values.
    head_size: int
    rope_base: float
    epsilon: float
    is_tied: bool  # Whether the embedding also gives the logits.


def rotate(x, positions, base):
    """RoPE, in Hugging Face's order: feature i and feature i + d/2 are one complex number."""
    real, imaginary = jrs.split(x, "b h t (f + f)")
    speeds = base ** -jnp.linspace(0, 1, real.shape[-1], endpoint=False)
    angles = jrs.apply(jnp.multiply, positions, speeds, "t, f -> t f")
    pairs = jax.lax.complex(real, imaginary)
    x = jrs.apply(jnp.multiply, pairs, jnp.exp(1j * angles), "b h t f, t f")
    return jrs.concat(x.real, x.imag, "b h t f, b h t f -> b h t (f + f)")


class Block(nnx.Module):
    def __init__(self, config, rngs):
        def linear(inputs, outputs):
            return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)

        self.config = c = config
        self.attention_norm = nnx.RMSNorm(c.width, epsilon=c.epsilon, rngs=rngs)
        self.qkv = linear(c.width, (c.heads + 2 * c.groups) * c.head_size)
        self.attention_out = linear(c.heads * c.head_size, c.width)
        self.mlp_norm = nnx.RMSNorm(c.width, epsilon=c.epsilon, rngs=rngs)
        self.gate_and_up = linear(c.width, 2 * c.hidden)
        self.down = linear(c.hidden, c.width)

    def __call__(self, x, positions, visible, cache):
        q, k, v = jrs.split(
            self.qkv(self.attention_norm(x)),
            "b t (g r d + g d + g d) -> b (g r) t d, b g t d, b g t d",
            g=self.config.groups,
            d=self.config.head_size,
        )
        q, k = (rotate(y, positions, self.config.rope_base) for y in (q, k))
        if cache is not None:
            k, v = cache = tuple(
                jax.lax.dynamic_update_slice_in_dim(old, new, positions[0], axis=2)
                for old, new in zip(cache, (k, v), strict=True)
            )
        scores = jrs.einsum(q, k, "b (g r) t d, b g s d -> b g r t s") / self.config.head_size**0.5
        scores = jrs.apply(jnp.where, visible, scores, -jnp.inf, "b t s, b g r t s, -> b g r t s")
        weights = jrs.apply(jax.nn.softmax, scores, "b g r t [s]")
        x += self.attention_out(jrs.einsum(weights, v, "b g r t s, b g s d -> b t (g r d)"))
        gate, up = jrs.split(self.gate_and_up(self.mlp_norm(x)), "b t (f + f)")
        return x + self.down(nnx.silu(gate) * up), cache


class Llama(nnx.Module):
    def __init__(self, config, rngs):
        self.config = c = config
        self.embed = nnx.Embed(c.vocabulary, c.width, rngs=rngs)
        self.blocks = nnx.List([Block(c, rngs) for _ in range(c.depth)])
        self.norm = nnx.RMSNorm(c.width, epsilon=c.epsilon, rngs=rngs)
        self.unembed = nnx.data(None if c.is_tied else nnx.Embed(c.vocabulary, c.width, rngs=rngs))

    def __call__(self, tokens, segments=None):
        """The logits of every position. Give each packed text, and the padding, its own segment."""
        # RoPE sees only distances, so positions need not restart with each text.
        positions = jnp.arange(tokens.shape[1])
        visible = causal(positions, positions, len(tokens))
        if segments is not None:
            visible &= jrs.apply(jnp.equal, segments, segments, "b t, b s -> b t s")
        return self._run(tokens, positions, visible, [None] * self.config.depth)[0]

    def empty_cache(self, batch, length):
        """Keys and values for each block."""
        shape = batch, self.config.groups, length, self.config.head_size
        return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in self.blocks]

    def extend(self, tokens, cache, start):
        """The logits of tokens that follow the first `start` in the cache, and the new cache."""
        positions = start + jnp.arange(tokens.shape[1])
        slots = jnp.arange(jrs.parse_shape(cache[0][0], "b g s d")["s"])
        return self._run(tokens, positions, causal(positions, slots, len(tokens)), cache)

    def _run(self, tokens, positions, visible, cache):
        x, cache = self.embed(tokens), list(cache)
        for i, block in enumerate(self.blocks):
            x, cache[i] = block(x, positions, visible, cache[i])
        table = (self.unembed or self.embed).embedding[...]
        return jrs.einsum(self.norm(x), table, "b t width, v width -> b t v"), cache


def causal(queries, keys, batch):
    visible = jrs.apply(jnp.greater_equal, queries, keys, "t, s -> t s")
    return jrs.repeat(visible, "t s -> b t s", b=batch)


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def read_config(folder):
    saved = read_json(folder / "config.json")
    rope = saved.get("rope_scaling") or saved.get("rope_parameters") or {}
    kind = saved.get("model_type"), saved.get("hidden_act"), rope.get("rope_type", rope.get("type"))
    if kind not in [("llama", "silu", None), ("llama", "silu", "default")]:
        raise ValueError(f"this example runs Llama models with SiLU and plain RoPE, not {kind}.")
    width, heads = saved["hidden_size"], saved["num_attention_heads"]
    return Config(
        vocabulary=saved["vocab_size"],
        width=width,
        hidden=saved["intermediate_size"],
        depth=saved["num_hidden_layers"],
        heads=heads,
        groups=saved.get("num_key_value_heads") or heads,
        head_size=saved.get("head_dim") or width // heads,
        rope_base=float(rope.get("rope_theta") or saved.get("rope_theta", 10_000)),
        epsilon=saved["rms_norm_eps"],
        is_tied=saved.get("tie_word_embeddings", False),
    )


def weight_map(is_tied):
    """Hugging Face's keys and layouts, and those of `Llama`. It can also save the model back."""
    layer, block, linear = "model.layers.{i}.", "blocks.{i}.", "out in -> in out"
    qkv = [f"{layer}self_attn.{part}_proj.weight" for part in "qkv"]
    gate_and_up = [f"{layer}mlp.{part}_proj.weight" for part in ("gate", "up")]
    rules = [
        ("model.embed_tokens.weight", "embed.embedding"),
        (layer + "input_layernorm.weight", block + "attention_norm.scale"),
        (qkv, block + "qkv.kernel", "q in, k in, v in -> in (q + k + v)"),
        (layer + "self_attn.o_proj.weight", block + "attention_out.kernel", linear),
        (layer + "post_attention_layernorm.weight", block + "mlp_norm.scale"),
        (gate_and_up, block + "gate_and_up.kernel", "f in, f in -> in (f + f)"),
        (layer + "mlp.down_proj.weight", block + "down.kernel", linear),
        ("model.norm.weight", "norm.scale"),
        ("lm_head.weight", "embed.embedding" if is_tied else "unembed.embedding"),
        ("{*path}.rotary_emb.inv_freq", None),
    ]
    return jrs.WeightMap(rules)


def find(model):
    """The folder of that name, or else the download of the model of that name."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    if folder.is_absolute() or model.startswith("."):
        raise ValueError("there is no such folder.")
    files = ["model*.safetensors", "*config.json", "tokenizer.json", "chat_template.jinja"]
    return Path(snapshot_download(model, allow_patterns=files))


def load(folder):
    config = read_config(folder)
    empty = nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0)))
    return weight_map(config.is_tied).load(folder, like=empty)


extend = jax.jit(Llama.extend, donate_argnames="cache")  # The cache is updated in place.


def generate(model, prompt, most, temperature=0.0, seed=0):
    """Up to `most` tokens that follow the prompt, one at a time."""
    length = 1 << (len(prompt) + CHUNK + most).bit_length()  # Few lengths need few compilations.
    cache, random = model.empty_cache(1, length), np.random.default_rng(seed)
    # No real token sees the last chunk's padding: it comes later, and is overwritten in the cache.
    chunks = jrs.rearrange(np.array(prompt, np.int32), "(n t) -> n 1 t", t=CHUNK, remainder="pad")
    for i, chunk in enumerate(tqdm(chunks, "reading the prompt", leave=False)):
        logits, cache = extend(model, chunk, cache, i * CHUNK)
    scores = np.asarray(logits)[0, (len(prompt) - 1) % CHUNK]
    for position in range(len(prompt), len(prompt) + most):
        token = int(np.argmax(scores + temperature * random.gumbel(size=scores.shape)))
        yield token
        logits, cache = extend(model, np.array([[token]], np.int32), cache, position)
        scores = np.asarray(logits)[0, 0]


def read_special_tokens(folder):
    """Each is stored as its text, as a record that holds the text, or as null if there is none."""
    return {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in read_json(folder / "tokenizer_config.json").items()
        if name.endswith("_token") and token is not None
    }


def read_template(folder):
    """A function from messages to a prompt."""
    if (own_file := folder / "chat_template.jinja").exists():
        source = own_file.read_text("utf-8")
    else:
        source = read_json(folder / "tokenizer_config.json").get("chat_template")
    if isinstance(source, list):  # The others are for tasks such as tool use.
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    if not source:
        raise ValueError("this model has no default chat template. Use an instruction-tuned one.")

    def raise_exception(message):
        raise TemplateError(message)

    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # Templates are written for transformers, which gives them these functions.
    jinja.globals["raise_exception"] = raise_exception
    jinja.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    render = jinja.from_string(source).render
    return partial(render, add_generation_prompt=True, **read_special_tokens(folder))


def read_tokenizer(folder):
    # Truncation and padding that are left over from training would change the prompt.
    saved = read_json(folder / "tokenizer.json") | {"truncation": None, "padding": None}
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    # tokenizers 1.0 needs this step, and 0.x lacks it.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def read_end_tokens(folder, tokenizer):
    """The tokens that end an answer: the tokenizer's, and those that the model's settings list."""
    end_text = read_special_tokens(folder).get("eos_token", "")
    ends = set(tokenizer.encode(end_text, add_special_tokens=False).ids)
    path = folder / "generation_config.json"
    listed = read_json(path if path.exists() else folder / "config.json").get("eos_token_id")
    return ends.union([listed] if isinstance(listed, int) else listed or [])


def chat(folder, questions, **sampling):
    render, tokenizer = read_template(folder), read_tokenizer(folder)
    ends = read_end_tokens(folder, tokenizer)
    model, messages = load(folder), []
    for question in questions:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.encode(render(messages=messages), add_special_tokens=False).ids
        tokens, answer = [], ""
        stream = generate(model, prompt, **sampling)
        for token in takewhile(lambda token: token not in ends, stream):
            tokens.append(token)
            text = tokenizer.decode(tokens).rstrip("\ufffd")  # A character may take several tokens.
            print(text[len(answer) :], end="", flush=True)
            answer = text
        print()
        messages.append({"role": "assistant", "content": answer})


def typed_questions():
    while print("> ", end="", flush=True, file=sys.stderr) or (line := sys.stdin.readline()):
        if line.strip():
            yield line.strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\nThe axes")[0])
    parser.add_argument("question", nargs="*", help="without one, type questions until Ctrl-D")
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on Hugging Face")
    parser.add_argument("--tokens", type=int, default=200, help="the most in one answer")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    questions = [" ".join(options.question)] if options.question else typed_questions()
    sampling = {"most": options.tokens, "temperature": options.temperature, "seed": options.seed}
    try:
        chat(find(options.model), questions, **sampling)
    except (OSError, ValueError, TemplateError) as error:
        sys.exit(f"cannot run {options.model}: {error}")


if __name__ == "__main__":
    main()
