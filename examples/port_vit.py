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
from vit import ViT

import jreshape as jrs

MODEL = "google/vit-base-patch16-224"


def weight_map(heads):
    """Hugging Face's keys and layouts, and those of `ViT`."""
    layer, block = "vit.encoder.layer.{i}.", "blocks.layers.{i}."
    rules = [
        ("vit.embeddings.cls_token", "class_token", "1 1 d -> d"),
        ("vit.embeddings.position_embeddings", "positions"),
    ]

    def add(theirs, ours, pattern=None, weight="kernel"):
        rules.append((f"{theirs}.weight", f"{ours}.{weight}", pattern))
        rules.append((f"{theirs}.bias", f"{ours}.bias"))

    # A convolution whose stride is its size is a dense layer on patches, once both agree on order.
    add("vit.embeddings.patch_embeddings.projection", "embed", "d c p q -> (p q c) d")
    add(layer + "layernorm_before", block + "attention_norm", weight="scale")
    for theirs, ours in [("weight", "kernel"), ("bias", "bias")]:
        qkv = [f"{layer}attention.attention.{part}.{theirs}" for part in ("query", "key", "value")]
        rules.append((qkv, f"{block}qkv.{ours}", "qkv (h d) ... -> ... (h qkv d)"))
    add(layer + "attention.output.dense", block + "attention_out", "out in -> in out")
    add(layer + "layernorm_after", block + "mlp_norm", weight="scale")
    add(layer + "intermediate.dense", block + "mlp_in", "out in -> in out")
    add(layer + "output.dense", block + "mlp_out", "out in -> in out")
    add("vit.layernorm", "norm", weight="scale")
    add("classifier", "head", "out in -> in out")
    return jrs.WeightMap(rules, h=heads)


def build(checkpoint, config):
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

    weights = weight_map(config["num_attention_heads"])
    return weights.load(checkpoint, like=nnx.eval_shape(empty_model))


def download():
    """The checkpoint's path, and the configuration."""
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    return hf_hub_download(MODEL, "model.safetensors"), config


def load_photograph(path=None):
    """A batch of one, channels last. The default is the US Navy's portrait of Grace Hopper."""
    with Image.open(path or cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as image:
        pixels = image.convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)
    return jrs.rearrange(np.asarray(pixels, np.float32) / 127.5 - 1, "h w c -> 1 h w c")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", type=Path, nargs="?")
    images = load_photograph(parser.parse_args().photograph)
    checkpoint, config = download()
    (logits,) = nnx.jit(ViT.__call__)(build(checkpoint, config), images)
    for chance, label in zip(*jax.lax.top_k(nnx.softmax(logits), 3), strict=True):
        print(f"{chance:6.1%}  {config['id2label'][str(label)]}")


if __name__ == "__main__":
    main()
