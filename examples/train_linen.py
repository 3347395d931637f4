"""The same layers in Flax Linen: a small classifier for scikit-learn's digits."""

import jax
import optax
from flax import linen as nn
from sklearn.datasets import load_digits

from jreshape.linen import Flatten, Reduce, Reshape

model = nn.Sequential(
    [
        Reshape((8, 8, 1), input_shape=(64,)),
        nn.Conv(16, (3, 3)),
        nn.relu,
        Reduce("... (h 2) (w 2) c -> ... h w c", "max"),
        Flatten(last=3),
        nn.Dense(10),
    ]
)
optimizer = optax.adam(1e-2)


@jax.jit
def train_step(params, state, pixels, labels):
    def loss(params):
        logits = model.apply(params, pixels)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    updates, state = optimizer.update(jax.grad(loss)(params), state)
    return optax.apply_updates(params, updates), state


def main():
    pixels, labels = load_digits(return_X_y=True)
    pixels = pixels / 16
    params = model.init(jax.random.key(0), pixels[:1])
    state = optimizer.init(params)
    for _ in range(100):
        params, state = train_step(params, state, pixels[:1400], labels[:1400])
    correct = model.apply(params, pixels[1400:]).argmax(-1) == labels[1400:]
    print(f"held-out accuracy: {correct.mean():.1%}")


if __name__ == "__main__":
    main()
