"""Train a small ViT, data- and tensor-parallel, and compare its loss with a one-device run.

It uses the accelerators that JAX finds, or else 8 simulated CPU devices.
"""

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import PartitionSpec as P
from sklearn.datasets import load_digits
from vit import ViT

import jreshape as jrs

STEPS, EXAMPLES_PER_DEVICE, MICROBATCHES = 60, 16, 2
BY_LAYER = {  # kernel, bias
    "qkv": (P(None, "model"), P("model")),
    "mlp_in": (P(None, "model"), P("model")),
    "attention_out": (P("model", None), P()),
    "mlp_out": (P("model", None), P()),
}


def parameter_spec(path):
    *owners, name = path
    return BY_LAYER.get(owners[-1] if owners else None, (P(), P()))[name == "bias"]


def train(batches, mesh=None):
    """The loss at each step."""

    def place(array, spec):
        return array if mesh is None else jax.device_put(array, jax.NamedSharding(mesh, spec))

    sizes = {"image": 8, "channels": 1, "patch": 2, "width": 32, "heads": 4, "depth": 2}
    graph, params = nnx.split(ViT(**sizes, classes=10, rngs=nnx.Rngs(0)))
    params = nnx.map_state(
        lambda path, param: param.replace(place(param[...], parameter_spec(path))), params
    )
    optimizer = optax.adam(3e-3)

    def loss(params, batch):
        def microbatch_loss(_, part):
            logits = nnx.merge(graph, params)(part["images"])
            return None, optax.softmax_cross_entropy(logits, part["targets"]).mean()

        return jax.lax.scan(microbatch_loss, None, jrs.microbatch(batch, MICROBATCHES))[1].mean()

    @jax.jit
    def train_step(params, state, batch):
        value, gradients = jax.value_and_grad(loss)(params, batch)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    losses = []
    with jax.set_mesh(mesh):
        state = optimizer.init(params)
        for batch in batches:
            batch = jax.tree.map(lambda leaf: place(leaf, P("data")), batch)
            params, state, value = train_step(params, state, batch)
            losses.append(float(value))
    return losses


def main():
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_default_matmul_precision", "highest")
    count = jax.device_count()
    model_devices = 2 if count % 2 == 0 else 1
    mesh = jax.make_mesh((count // model_devices, model_devices), ("data", "model"))
    print(f"mesh {dict(mesh.shape)} of {jax.devices()[0].platform} devices")

    pixels, labels = load_digits(return_X_y=True)
    images = jrs.unflatten(pixels.astype(np.float32) / 16, 1, (8, 8, 1))
    targets = np.eye(10, dtype=np.float32)[labels]
    size = (STEPS, EXAMPLES_PER_DEVICE * mesh.shape["data"])
    picks = np.random.default_rng(0).integers(len(images), size=size)
    batches = [{"images": images[pick], "targets": targets[pick]} for pick in picks]

    sharded, single = train(batches, mesh), train(batches)
    for step in [*range(0, STEPS, 10), STEPS - 1]:
        print(f"step {step:2}: loss {sharded[step]:.5f} sharded, {single[step]:.5f} on one device")
    print(f"largest difference: {np.abs(np.subtract(sharded, single)).max():.1e}")


if __name__ == "__main__":
    main()
