"""The audit's CPU time over that of `jax.make_jaxpr`, for a ViT of 12 and of 120 layers."""

import sys
import time
from pathlib import Path

import jax
from flax import nnx
from harness import duration, main, show, take_turns

import jreshape as jrs

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from vit import ViT

SIZES = {"image": 224, "channels": 3, "patch": 16, "width": 768, "heads": 12, "classes": 10}
IMAGES = jax.ShapeDtypeStruct((8, 224, 224, 3), "float32")
PROGRAMS = {
    "forward": lambda model, x: model(x),
    "gradient": nnx.grad(lambda model, x: model(x).sum()),
}


def cpu_time(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def measure(name, depth):
    model = nnx.eval_shape(lambda: ViT(**SIZES, depth=depth, rngs=nnx.Rngs(0)))
    program, named = PROGRAMS[name], jrs.named(IMAGES, "b h w c")
    report = jrs.audit(program, model, named)
    contenders = {
        # A new function each time, or make_jaxpr would find its last trace in a cache.
        "trace": lambda: jax.make_jaxpr(lambda *args: program(*args))(model, IMAGES),
        "audit": lambda: jrs.audit(program, model, named),
        "mixing": lambda: report.mixing("b"),
    }
    rounds = 5 if name == "forward" else 3
    times = take_turns(contenders, rounds, lambda contender: cpu_time(contenders[contender]))
    return name, depth, *map(duration, times.values()), times["audit"] / times["trace"]


def audit():
    rows = [measure(name, depth) for name in PROGRAMS for depth in (12, 120)]
    headers = ["ViT", "layers", "make_jaxpr", "audit", "then mixing", "audit over make_jaxpr"]
    show("The audit", rows, headers)


if __name__ == "__main__":
    main(audit)
