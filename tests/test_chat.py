"""The chat example, on tiny random checkpoints."""

import io
import json
import os
import runpy
import sys
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import jreshape as jrs
from tests.support import ROOT, normal

pytestmark = pytest.mark.usefixtures("default_promotion")
assert_close = partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4)

EXAMPLE = ROOT / "examples/chat.py"
VOCABULARY, WIDTH, HIDDEN, HEADS, GROUPS, SIZE = 23, 20, 14, 6, 2, 4
CONFIG = {
    "model_type": "llama",
    "hidden_act": "silu",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": GROUPS,
    "head_dim": SIZE,
    "rope_theta": 50,
    "rms_norm_eps": 1e-2,
    "tie_word_embeddings": True,
}
BLOCK = {
    "input_layernorm": (WIDTH,),
    "self_attn.q_proj": (HEADS * SIZE, WIDTH),
    "self_attn.k_proj": (GROUPS * SIZE, WIDTH),
    "self_attn.v_proj": (GROUPS * SIZE, WIDTH),
    "self_attn.o_proj": (WIDTH, HEADS * SIZE),
    "post_attention_layernorm": (WIDTH,),
    "mlp.gate_proj": (HIDDEN, WIDTH),
    "mlp.up_proj": (HIDDEN, WIDTH),
    "mlp.down_proj": (WIDTH, HIDDEN),
}
SHAPES = {"model.embed_tokens": (VOCABULARY, WIDTH), "model.norm": (WIDTH,)} | {
    f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in BLOCK.items()
}
TENSORS = {
    f"{name}.weight": (normal(shape, seed) / 3 + (len(shape) == 1)).astype(jnp.bfloat16)
    for seed, (name, shape) in enumerate(SHAPES.items())
}
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(3, 7), dtype=np.int32)
SEGMENTS = np.array([[1, 1, 1, 2, 2, 0, 0], [0, 0, 1, 1, 1, 1, 2], [1] * 7], np.int32)  # 0: padding


def reference(tensors, tokens):
    """The logits of one sequence, in NumPy: one head and one position at a time."""

    def weight(name):
        return tensors[f"{name}.weight"].astype(float)

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + CONFIG["rms_norm_eps"]) * weight(name)

    def rotated(x):
        speeds = CONFIG["rope_theta"] ** -(np.arange(0, SIZE, 2) / SIZE)
        angles = np.tile(np.outer(np.arange(len(x)), speeds), 2)
        return x * np.cos(angles) + np.hstack([-x[:, SIZE // 2 :], x[:, : SIZE // 2]]) * np.sin(
            angles
        )

    x = weight("model.embed_tokens")[tokens]
    for block in ("model.layers.0", "model.layers.1"):
        y, attended = norm(x, f"{block}.input_layernorm"), []
        q, k, v = (y @ weight(f"{block}.self_attn.{part}_proj").T for part in "qkv")
        for head in range(HEADS):
            group = head * GROUPS // HEADS
            keys, values = rotated(np.hsplit(k, GROUPS)[group]), np.hsplit(v, GROUPS)[group]
            scores = np.tril(np.exp(rotated(np.hsplit(q, HEADS)[head]) @ keys.T / SIZE**0.5))
            attended.append(scores @ values / scores.sum(1, keepdims=True))
        x = x + np.hstack(attended) @ weight(f"{block}.self_attn.o_proj").T
        y = norm(x, f"{block}.post_attention_layernorm")
        gate, up = (y @ weight(f"{block}.mlp.{part}_proj").T for part in ("gate", "up"))
        x = x + gate / (1 + np.exp(-gate)) * up @ weight(f"{block}.mlp.down_proj").T
    head = "lm_head" if "lm_head.weight" in tensors else "model.embed_tokens"
    return norm(x, "model.norm") @ weight(head).T


def example(path):
    return SimpleNamespace(**runpy.run_path(str(path)))


def checkpoint(folder, tensors=TENSORS, **config):
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def chat():
    return example(EXAMPLE)


@pytest.fixture(scope="module")
def model(chat, tmp_path_factory):
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return chat.load(checkpoint(tmp_path_factory.mktemp("model")))


forward = jax.jit(lambda model, *arguments: model(*arguments))


def test_the_logits_are_the_references(model):
    assert_close(forward(model, TOKENS), [reference(TENSORS, row) for row in TOKENS])


def test_a_checkpoint_in_shards_with_its_own_head_and_newer_settings(chat, tmp_path):
    head = {"lm_head.weight": normal((VOCABULARY, WIDTH), 99)}
    rope = {"rope_type": "default", "rope_theta": CONFIG["rope_theta"]}
    checkpoint(tmp_path, tie_word_embeddings=False, rope_theta=None, rope_parameters=rope)
    save_file(head, tmp_path / "model-2.safetensors")
    assert_close(forward(chat.load(tmp_path), TOKENS)[0], reference(TENSORS | head, TOKENS[0]))


def test_the_map_gives_the_checkpoint_back(chat, model):
    tensors = chat.weight_map(is_tied=True).state_dict(model, like=TENSORS, dtype=jnp.bfloat16)
    np.testing.assert_equal(tensors, TENSORS)


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({}, {"rope_scaling": {"rope_type": "llama3"}}, "plain RoPE"),
        ({}, {"model_type": "gemma"}, "runs Llama models"),
        ({}, {"num_key_value_heads": 3}, r"blocks.0.qkv.kernel \(20, 48\)"),
        ({}, {"num_hidden_layers": 3}, r"lacks \(9\):\s+model.layers.2"),
        (
            {"model.layers.0.self_attn.q_proj.bias": np.ones(24)},
            {},
            r"no rule uses \(1\):\s+model.layers.0.self_attn.q_proj.bias",
        ),
    ],
)
def test_a_checkpoint_of_another_model_is_refused(chat, tmp_path, tensors, config, message):
    with pytest.raises(ValueError, match=message):
        chat.load(checkpoint(tmp_path, TENSORS | tensors, **config))


def test_each_packed_text_has_the_logits_that_it_has_alone(model):
    logits = forward(model, TOKENS, SEGMENTS)
    for row, segment in [(0, 1), (0, 2), (1, 1), (1, 2)]:
        where = SEGMENTS[row] == segment
        assert_close(logits[row, where], reference(TENSORS, TOKENS[row, where]))


def test_cached_decoding_gives_the_logits_of_a_full_pass(chat, model):
    cache, expected = model.empty_cache(len(TOKENS), 9), forward(model, TOKENS)
    for start, end in [(0, 2), (2, 4), (4, 5), (5, 6), (6, 7)]:
        logits, cache = chat.extend(model, TOKENS[:, start:end], cache, start)
        assert_close(logits, expected[:, start:end])


@pytest.mark.parametrize("length", [31, 32, 33, 64])  # around the ends of the prompt's chunks
def test_greedy_generation_follows_the_reference(chat, model, length):
    prompt = np.random.default_rng(length).integers(VOCABULARY, size=length).tolist()
    answer = list(chat.generate(model, prompt, 5))
    assert answer == reference(TENSORS, prompt + answer)[length - 1 : -1].argmax(-1).tolist()


def audit(model):
    tokens, segments = jrs.named(TOKENS, "b t"), jrs.named(SEGMENTS, "b t")
    jrs.audit(model, tokens, segments).raise_on_error(strict=True)
    cache = jax.eval_shape(lambda: model.empty_cache(len(TOKENS), 9))
    jrs.audit(model.extend, tokens, cache, np.int32(1)).raise_on_error(strict=True)


def check_flow(model):
    return jrs.check_flow(
        lambda tokens: model(tokens, SEGMENTS),
        TOKENS,
        "b t -> b t v",
        apart="b",
        causal="t",
        segments=jrs.named(SEGMENTS, "b t"),
        real=jrs.named(SEGMENTS != 0, "b t"),
    )


def test_the_strict_audit_is_silent_and_nothing_leaks(model):
    audit(model)
    assert jrs.audit(model, jrs.named(TOKENS, "b t"), SEGMENTS).mixing("b") == []
    assert check_flow(model).count("holds") == 4


# Each: the right text, the wrong text, the check that finds it, and what that check says.
BUGS = {
    "a token sees the next one": (
        "jnp.greater_equal, queries, keys",
        "jnp.greater_equal, queries + 1, keys",
        check_flow,
        "causal",
    ),
    "packed texts see each other": (
        "visible &= jrs.apply(jnp.equal",
        "visible &= jrs.apply(jnp.greater_equal",
        check_flow,
        "segments|real",
    ),
    "the softmax is over the queries": ("b g r t [s]", "b g r [t] s", check_flow, "causal"),
    "query heads get the wrong group's keys": (
        "b (g r) t d, b g s d ->",
        "b (r g) t d, b g s d ->",
        audit,
        "name-mismatch",
    ),
    "heads are merged without a transpose": (
        '-> b t (g r d)")',
        '-> b g r t d").reshape(*x.shape[:2], -1)',
        audit,
        "reshape|scrambled",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_classic_bug_is_caught(bug, tmp_path):
    right, wrong, check, message = BUGS[bug]
    source = EXAMPLE.read_text("utf-8")
    assert source.count(right) == 1
    (path := tmp_path / "chat.py").write_text(source.replace(right, wrong), "utf-8")
    faulty = example(path).load(checkpoint(tmp_path))
    with pytest.raises(jrs.ShapeError if check is audit else AssertionError, match=message):
        check(faulty)


WORDS = [f"w{i}" for i in range(VOCABULARY)]
TEMPLATE = "{% for m in messages %}{{ bos_token }} {{ m.content }} {% endfor %}"


def save_tokenizer(folder, saved=(), **settings):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    (folder / "tokenizer.json").write_text(json.dumps(json.loads(tokenizer.to_str()) | dict(saved)))
    usual = {"chat_template": TEMPLATE, "bos_token": {"content": "w1"}, "eos_token": "w0"}
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    return folder


@pytest.mark.parametrize(
    ("settings", "prompt"),
    [
        ({"bos_token": None}, " hi "),
        ({"chat_template": [{"name": n, "template": n} for n in ("rag", "default")]}, "default"),
        ({"chat_template": "{{ strftime_now('%Y') | int > 2000 }}"}, "True"),
        ({"chat_template": "{% for x in 'ab' %}{{ x }}{% break %}{% endfor %}"}, "a"),
    ],
)
def test_templates_as_models_store_them(chat, tmp_path, settings, prompt):
    render = chat.read_template(save_tokenizer(tmp_path, **settings))
    assert render(messages=[{"role": "user", "content": "hi"}]) == prompt


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ([{"name": "rag", "template": "w1"}], "no default chat template"),
        ("{{ raise_exception('it needs a system message') }}", "it needs a system message"),
        ("{% unknown %}", "unknown tag"),
    ],
)
def test_a_template_that_fails_ends_in_one_line(chat, tmp_path, monkeypatch, template, message):
    folder = checkpoint(save_tokenizer(tmp_path, chat_template=template))
    monkeypatch.setattr(sys, "argv", ["chat.py", "--model", str(folder), "w5"])
    with pytest.raises(SystemExit, match=f"cannot run .*{message}"):
        chat.main()


def test_a_saved_truncation_does_not_cut_the_prompt(chat, tmp_path):
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    tokenizer = chat.read_tokenizer(save_tokenizer(tmp_path, {"truncation": truncation}))
    assert list(tokenizer.encode("w3 w4 w5").ids) == [3, 4, 5]


@pytest.mark.parametrize(
    ("file", "listed", "answer"),
    [
        ("generation_config.json", [9, 4], "w3"),
        ("generation_config.json", 5, "w3 w4"),
        ("generation_config.json", None, "w3 w4 w5"),
        ("config.json", 4, "w3"),
    ],
)
def test_an_answer_stops_at_any_end_token(
    chat, tmp_path, monkeypatch, capsys, file, listed, answer
):
    (save_tokenizer(tmp_path) / file).write_text(json.dumps({"eos_token_id": listed}))
    monkeypatch.setitem(chat.chat.__globals__, "load", lambda folder: None)
    monkeypatch.setitem(chat.chat.__globals__, "generate", lambda model, prompt: [3, 4, 5, 0, 6])
    chat.chat(tmp_path, ["w7"])
    assert capsys.readouterr().out == answer + "\n"


def test_a_conversation_from_a_folder(chat, tmp_path, monkeypatch, capsys):
    save_tokenizer(tmp_path)
    monkeypatch.setattr(
        sys, "argv", ["chat.py", "--model", str(checkpoint(tmp_path)), "--tokens=3"]
    )
    monkeypatch.setattr(sys, "stdin", io.StringIO("w5 w7\n\nw9\n"))
    chat.main()
    history, expected = [], ""
    for question in ([5, 7], [9]):
        history, answer = [*history, 1, *question], []
        while len(answer) < 3 and (token := reference(TENSORS, history + answer)[-1].argmax()):
            answer.append(token)
        history += [1, *answer]
        expected += " ".join(WORDS[token] for token in answer) + "\n"
    assert capsys.readouterr().out == expected != "\n\n"


@pytest.mark.skipif("JRESHAPE_PORT_TEST" not in os.environ, reason="opt-in: see docs/porting.md")
@pytest.mark.filterwarnings("default")
def test_the_real_weights_give_the_logits_of_pytorch(chat):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    question = [{"role": "user", "content": "Explain in a few sentences why the sky is blue."}]
    inputs = AutoTokenizer.from_pretrained(chat.MODEL).apply_chat_template(
        question, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    theirs = AutoModelForCausalLM.from_pretrained(chat.MODEL, dtype=torch.float32).eval()
    with torch.no_grad():
        tokens = theirs.generate(**inputs, max_new_tokens=40, do_sample=False)
        logits = theirs(tokens).logits.numpy()
    ours, prompt = chat.load(chat.find(chat.MODEL)), inputs["input_ids"][0].tolist()
    difference = np.abs(np.asarray(forward(ours, tokens.numpy())) - logits).max()
    print(f"largest difference between logits: {difference:.1e}")
    assert difference < 2e-3
    answer = tokens[0, len(prompt) :].tolist()
    assert list(chat.generate(ours, prompt, len(answer))) == answer
