"""Serve requests of many sizes with one compilation.

Each request is a flat signal and a frame length. The answer is the index of its loudest frame.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np

import jreshape as jrs

MOST_FRAMES, LONGEST_FRAME = 64, 32


def loudest_frame(signal, frame_length):
    print("compiling")
    frames = jrs.reshape_dynamic(signal, [-1, frame_length], bound=(MOST_FRAMES, LONGEST_FRAME))
    energy = jnp.sum(frames.data**2, axis=1, where=frames.mask)
    return energy.argmax()


def main():
    serve = jax.jit(loudest_frame)
    random = np.random.default_rng(0)
    shapes = random.integers(1, (MOST_FRAMES + 1, LONGEST_FRAME + 1), size=(200, 2))
    right, start = 0, time.perf_counter()
    for frames, frame_length in shapes:
        signal = random.standard_normal(frames * frame_length, np.float32)
        answer = serve(jrs.Bounded.pad(signal, MOST_FRAMES * LONGEST_FRAME), frame_length)
        right += int(answer) == np.sum(signal.reshape(frames, -1) ** 2, axis=1).argmax()
    print(
        f"{right} of {len(shapes)} answers match NumPy, for {len(np.unique(shapes, axis=0))} "
        f"distinct shapes in {time.perf_counter() - start:.2f} s"
    )


if __name__ == "__main__":
    main()
