"""The time and memory of `check_same` on Whisper's encoder, and `find_pattern` beside a sort.

    python -m benchmarks.check_same [tiny | base | small] [--dtype bfloat16] [--bugs]
    python -m benchmarks.check_same patterns

The first needs PyTorch and transformers, and downloads the model. With `--bugs` it also plants a
wrong epsilon in each norm in turn, and then the tanh GELU.
"""

import argparse
import os
import resource
import time
from functools import partial
from timeit import repeat

import jax
import jax.numpy as jnp
import numpy as np

import jreshape as jrs


def port_of(encoder, wrong_norm=None, is_gelu_approximate=False):
    weights = {name: jnp.asarray(jrs.asnumpy(x)) for name, x in encoder.state_dict().items()}
    gelu = partial(jax.nn.gelu, approximate=is_gelu_approximate)

    def convolve(x, name, stride):
        x = jax.lax.conv(x, weights[f"{name}.weight"], (stride,), [(1, 1)])
        return gelu(x + weights[f"{name}.bias"][:, None])

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(x, name):
        epsilon = 1e-6 if name == wrong_norm else 1e-5
        y = jax.nn.standardize(x.astype(jnp.float32), epsilon=epsilon, algorithm="stable")
        return y.astype(x.dtype) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def attend(x, name):
        q, k, v = (
            jrs.rearrange(linear(x, f"{name}.{part}_proj"), "b t (h d) -> b h t d", d=64)
            for part in "qkv"
        )
        y = jax.nn.softmax(q / 8 @ k.mT) @ v
        return linear(jrs.rearrange(y, "b h t d -> b t (h d)"), f"{name}.out_proj")

    def port(mel):
        x = convolve(convolve(mel, "conv1", 1), "conv2", 2).mT + weights["embed_positions.weight"]
        for layer in (f"layers.{n}" for n in range(len(encoder.layers))):
            x += attend(norm(x, f"{layer}.self_attn_layer_norm"), f"{layer}.self_attn")
            hidden = gelu(linear(norm(x, f"{layer}.final_layer_norm"), f"{layer}.fc1"))
            x += linear(hidden, f"{layer}.fc2")
        return norm(x, "layer_norm")

    return port


def peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def report(name, *args):
    wall, cpu = time.perf_counter(), time.process_time()
    try:
        text = jrs.check_same(*args)
    except AssertionError as error:
        text = str(error)
    print(
        f"{name}: {time.perf_counter() - wall:.1f} s, {time.process_time() - cpu:.1f} CPU-s, "
        f"peak {peak_gigabytes():.2f} GiB, load {os.getloadavg()[0]:.1f}\n{text}",
        flush=True,
    )


def whisper(size, dtype, has_bugs):
    import torch
    from transformers import WhisperFeatureExtractor, WhisperModel

    dtype = getattr(torch, dtype)
    encoder = WhisperModel.from_pretrained(f"openai/whisper-{size}", dtype=dtype).encoder
    t = np.arange(30 * 16000) / 16000
    audio = np.sin(2 * np.pi * (150 + 20 * t) * t) * np.sin(4 * t) / 4
    audio += np.random.default_rng(0).normal(0, 0.02, t.shape)
    features = WhisperFeatureExtractor()(audio, sampling_rate=16000, return_tensors="pt")
    mel, port = features.input_features.to(dtype), port_of(encoder)
    print(f"peak with both models loaded: {peak_gigabytes():.2f} GiB")
    report("right", port, encoder, mel)
    if has_bugs:
        norms = [name for name, x in encoder.named_modules() if isinstance(x, torch.nn.LayerNorm)]
        for name in norms:
            report(f"epsilon in {name}", port_of(encoder, wrong_norm=name), encoder, mel)
        report("tanh GELU", port_of(encoder, is_gelu_approximate=True), encoder, mel)


def patterns():
    random = np.random.default_rng(0)
    for shape, pattern, sizes in [
        ((1024, 1024), "a b -> b a", {}),
        ((4096, 4096), "a b -> b a", {}),
        ((4096, 4096), "(h f two) d -> d (h two f)", {"h": 32, "two": 2}),
        ((8, 1500, 384), "b t (h d) -> b h t d", {"h": 6}),
    ]:
        a = random.standard_normal(shape, np.float32)
        b = np.ascontiguousarray(jrs.rearrange(a, pattern, **sizes))
        rounded = np.nextafter(b, random.standard_normal(b.shape, np.float32))
        calls = {
            "exact": partial(jrs.find_pattern, a, b),
            "rounded": partial(jrs.find_pattern, a, rounded),
            "np.sort": partial(np.sort, a, axis=None),
        }
        assert calls["exact"]() == calls["rounded"]() is not None
        times = (f"{name} {min(repeat(x, number=1)) * 1e3:.1f} ms" for name, x in calls.items())
        print(shape, pattern, *times, sep="   ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", default="tiny")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--bugs", action="store_true")
    options = parser.parse_args()
    if options.what == "patterns":
        patterns()
    else:
        whisper(options.what, options.dtype, options.bugs)
