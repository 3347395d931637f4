"""Train a convolutional autoencoder with a classifier head on scikit-learn's 8x8 digits."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import jreshape as jrs
from jreshape.nnx import DepthToSpace, Flatten, Reshape

BATCH, CODE = 64, 48
FEATURES = (4, 4, 32)


class Autoencoder(nnx.Module):
    def __init__(self, rngs):
        self.flatten = Flatten(last=3)
        self.unflatten = Reshape(FEATURES, input_shape=(512,), names=("h", "w", "c"))
        self.encoder = nnx.Sequential(
            Reshape((8, 8, 1), input_shape=(64,)),
            nnx.Conv(1, 16, (3, 3), rngs=rngs),
            nnx.relu,
            nnx.Conv(16, 32, (3, 3), strides=2, rngs=rngs),
            nnx.relu,
            self.flatten,
            nnx.Linear(512, CODE, rngs=rngs),
            nnx.relu,
        )
        self.decoder = nnx.Sequential(
            nnx.Linear(CODE, 512, rngs=rngs),
            nnx.relu,
            self.unflatten,
            nnx.Conv(32, 4, (3, 3), rngs=rngs),
            DepthToSpace(2),
            Flatten(last=3),
            nnx.sigmoid,
        )
        self.head = nnx.Linear(CODE, 10, rngs=rngs)

    def __call__(self, pixels):
        code = self.encoder(pixels)
        return self.decoder(code), self.head(code)


def loss(model, pixels, labels):
    reconstruction, logits = model(pixels)
    jrs.check_shapes("b pixels, b pixels, b 10, b", pixels, reconstruction, logits, labels)
    squared_error = jnp.mean((reconstruction - pixels) ** 2)
    targets = optax.smooth_labels(jax.nn.one_hot(labels, 10), 0.1)
    return 10 * squared_error + optax.softmax_cross_entropy(logits, targets).mean()


@nnx.jit
def train_step(model, optimizer, pixels, labels):
    value, gradients = nnx.value_and_grad(loss)(model, pixels, labels)
    optimizer.update(model, gradients)
    return value


def load_data():
    """Training pixels, held-out pixels, training labels, held-out labels."""
    pixels, labels = load_digits(return_X_y=True)
    pixels = (pixels / 16).astype(np.float32)
    return train_test_split(pixels, labels, test_size=0.2, random_state=0, stratify=labels)


def train(pixels, labels, steps):
    model = Autoencoder(nnx.Rngs(0))
    schedule = optax.cosine_decay_schedule(5e-3, steps)
    optimizer = nnx.Optimizer(model, optax.adamw(schedule), wrt=nnx.Param)
    random = np.random.default_rng(0)
    for step in (progress := trange(steps, desc="training")):
        batch = random.integers(len(pixels), size=BATCH)
        value = train_step(model, optimizer, pixels[batch], labels[batch])
        if step % 25 == 0:
            progress.set_postfix(loss=f"{value:.3f}", refresh=False)
    return model


def check_backward_rules(model):
    for layer, shape in [(model.flatten, (BATCH, *FEATURES)), (model.unflatten, (BATCH, 512))]:
        plan = layer.plan(shape)
        x = jax.random.normal(jax.random.key(0), shape)
        error = jrs.check_backward(layer, plan.backward, x)
        print(f"backward check passed, off jax.grad by {error:.0e}: {plan}")


def save_picture(originals, reconstructions, path):
    digits = jrs.rearrange([originals, reconstructions], "row n (h w) -> row n h w", h=8)
    spaced = np.pad(digits, [(0, 0), (0, 0), (1, 1), (1, 1)])
    sheet = jrs.rearrange(spaced, "row n h w -> (row h) (n w)")
    figure, axes = plt.subplots(figsize=(10, 2), layout="constrained")
    axes.imshow(sheet, cmap="gray_r")
    axes.set(xticks=[], yticks=[4.5, 14.5], yticklabels=["held out", "rebuilt"])
    figure.savefig(path)
    print(f"saved {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--picture", type=Path, default=Path("reconstructions.png"))
    options = parser.parse_args()

    pixels, test_pixels, labels, test_labels = load_data()
    model = train(pixels, labels, options.steps)
    reconstructions, logits = nnx.jit(Autoencoder.__call__)(model, test_pixels)
    print(f"held-out accuracy: {np.mean(logits.argmax(-1) == test_labels):.1%}")
    check_backward_rules(model)
    save_picture(test_pixels[:12], reconstructions[:12], options.picture)


if __name__ == "__main__":
    main()
