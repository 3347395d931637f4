"""Export the digits model once, for every batch size. Loading it needs JAX alone."""

import argparse
from pathlib import Path

import jax
from train_digits import load_data, train


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, nargs="?", default=Path("digits.jax"))
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()

    pixels, _, labels, _ = load_data()
    model = train(pixels, labels, options.steps)
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 64"), pixels.dtype)
    exported = jax.export.export(jax.jit(lambda pixels: model(pixels)))(any_batch)
    options.path.write_bytes(exported.serialize())
    print(f"saved {options.path}: {exported.in_avals} -> {exported.out_avals}")
    print("run it with jax.export.deserialize(bytearray(path.read_bytes())).call(pixels)")


if __name__ == "__main__":
    main()
