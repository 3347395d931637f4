"""Port google/vit-base-patch16-224 from PyTorch's weight layout to NNX, and classify a photograph.

The first run downloads 350 MB from Hugging Face. PyTorch is not needed.
"""

import argparse
import json
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from matplotlib import cbook
from PIL import Image
from safetensors.numpy import load_file
from vit import ViT

import jreshape as jrs

MODEL = "google/vit-base-patch16-224"


def convert(weights, config):
    """Hugging Face's tensors as the state of `ViT`."""

    def dense(name):
        kernel = jrs.rearrange(weights[f"{name}.weight"], "output input -> input output")
        return {"kernel": kernel, "bias": weights[f"{name}.bias"]}

    def norm(name):
        return {"scale": weights[f"{name}.weight"], "bias": weights[f"{name}.bias"]}

    def fused_qkv(name):
        def fuse(kind):
            parts = [weights[f"{name}.{part}.{kind}"] for part in ("query", "key", "value")]
            heads = config["num_attention_heads"]
            return jrs.rearrange(parts, "qkv (h d) ... -> ... (h qkv d)", h=heads)

        return {"kernel": fuse("weight"), "bias": fuse("bias")}

    def block(name):
        return {
            "attention_norm": norm(f"{name}.layernorm_before"),
            "qkv": fused_qkv(f"{name}.attention.attention"),
            "attention_out": dense(f"{name}.attention.output.dense"),
            "mlp_norm": norm(f"{name}.layernorm_after"),
            "mlp_in": dense(f"{name}.intermediate.dense"),
            "mlp_out": dense(f"{name}.output.dense"),
        }

    # A convolution whose stride is its size is a dense layer on patches, once both agree on order.
    convolution = "vit.embeddings.patch_embeddings.projection"
    depth = config["num_hidden_layers"]
    return {
        "embed": {
            "kernel": jrs.rearrange(weights[f"{convolution}.weight"], "d c p q -> (p q c) d"),
            "bias": weights[f"{convolution}.bias"],
        },
        "class_token": jrs.flatten(weights["vit.embeddings.cls_token"]),
        "positions": weights["vit.embeddings.position_embeddings"],
        "blocks": {"layers": {i: block(f"vit.encoder.layer.{i}") for i in range(depth)}},
        "norm": norm("vit.layernorm"),
        "head": dense("classifier"),
    }


def build(weights, config):
    def empty_model():
        return ViT(
            image=config["image_size"],
            channels=config["num_channels"],
            patch=config["patch_size"],
            width=config["hidden_size"],
            heads=config["num_attention_heads"],
            depth=config["num_hidden_layers"],
            classes=len(config["id2label"]),
            rngs=nnx.Rngs(0),
        )

    graph, state = nnx.split(nnx.eval_shape(empty_model))
    nnx.replace_by_pure_dict(state, jax.device_put(convert(weights, config)))
    return nnx.merge(graph, state)


def download():
    """The weights and the configuration."""
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    return load_file(hf_hub_download(MODEL, "model.safetensors")), config


def load_photograph(path=None):
    """A batch of one, channels last. The default is the US Navy's portrait of Grace Hopper."""
    with Image.open(path or cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as image:
        pixels = image.convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)
    return jrs.rearrange(np.asarray(pixels, np.float32) / 127.5 - 1, "h w c -> 1 h w c")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", type=Path, nargs="?")
    images = load_photograph(parser.parse_args().photograph)
    weights, config = download()
    (logits,) = nnx.jit(ViT.__call__)(build(weights, config), images)
    for chance, label in zip(*jax.lax.top_k(nnx.softmax(logits), 3), strict=True):
        print(f"{chance:6.1%}  {config['id2label'][str(label)]}")


if __name__ == "__main__":
    main()
