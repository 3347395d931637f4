"""Time WeightMap beside hand-written loaders, and measure their peak memory. Linux only.

The checkpoint has the shapes of SmolLM2-135M. Each run is a fresh process, as a user's load is, and
the runs are shuffled. The file is in the page cache. JAX's start and the imports are not timed.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from tabulate import tabulate
from tqdm import tqdm

import jreshape as jrs

WIDTH, KEYS, HIDDEN, DEPTH, VOCABULARY = 576, 192, 1536, 30, 49152
KERNELS = {"q": WIDTH, "k": KEYS, "v": KEYS, "o": WIDTH, "gate": HIDDEN, "up": HIDDEN}
BLOCK = {name: (size, WIDTH) for name, size in KERNELS.items()} | {"down": (WIDTH, HIDDEN)}
LLAMA = {"embed": (VOCABULARY, WIDTH)} | {
    key: shape
    for i in range(DEPTH)
    for key, shape in [
        *((f"{i}.{name}.weight", shape) for name, shape in BLOCK.items()),
        *((f"{i}.{name}.scale", (WIDTH,)) for name in ("norm1", "norm2")),
    ]
}
MANY = {f"{i}.{expert}.weight": (32, 16) for i in range(100) for expert in range(100)}
# Each case is its shapes, the file's dtype, the model's dtype, and whether layers are stacked.
CASES = {
    "float32": (LLAMA, "float32", "float32", False),
    "bfloat16": (LLAMA, "bfloat16", "bfloat16", False),
    "bfloat16 to float32": (LLAMA, "bfloat16", "float32", False),
    "float32, stacked": (LLAMA, "float32", "float32", True),
    "10,000 keys": (MANY, "float32", "float32", False),
}
PLAIN = jrs.WeightMap(
    [("{*key}.weight", "{*key}.weight", "out in -> in out"), ("{*key}", "{*key}")]
)
STACKED = jrs.WeightMap(
    [
        ("{layer}.{name}.weight", "{name}.weight", "out in -> layer in out"),
        ("{layer}.{name}.scale", "{name}.scale"),
        ("embed", "embed"),
    ]
)


def transposed(key, x):
    return x.T if key.endswith("weight") else x


def arranged(read, keys, is_stacked, module):
    """What a hand-written loader does, with NumPy or JAX as its `module`."""
    if not is_stacked:
        return ((key, transposed(key, read(key))) for key in keys)
    names = [key.removeprefix("0.") for key in keys if key.startswith("0.")]
    stacks = (
        (name, module.stack([transposed(name, read(f"{i}.{name}")) for i in range(DEPTH)]))
        for name in names
    )
    return (pair for pairs in ([("embed", read("embed"))], stacks) for pair in pairs)


def with_numpys_transpose(path, dtype, is_stacked):
    tensors = load_file(path)
    pairs = arranged(tensors.get, tensors, is_stacked, np)
    return {key: jax.device_put(x.astype(dtype, copy=False)) for key, x in pairs}


def with_jaxs_transpose(path, dtype, is_stacked):
    tensors = load_file(path)
    return dict(arranged(lambda key: jnp.asarray(tensors[key], dtype), tensors, is_stacked, jnp))


def with_safe_open(path, dtype, is_stacked):
    with safe_open(path, framework="flax") as file:
        keys = file.keys()
        return dict(arranged(lambda key: file.get_tensor(key).astype(dtype), keys, is_stacked, jnp))


def with_pread(path, dtype, is_stacked):
    """The way in which WeightMap reads, in one thread and without its checks."""
    with safe_open(path, "numpy", backend="pread") as file:
        pairs = arranged(file.get_tensor, file.keys(), is_stacked, np)
        return {key: jax.device_put(x.astype(dtype, copy=False)) for key, x in pairs}


def save_with_numpys_transpose(model, path):
    tensors = {
        key: np.ascontiguousarray(transposed(key, np.asarray(x))) for key, x in model.items()
    }
    save_file(tensors, path)


def save_with_jaxs_transpose(model, path):
    save_file({key: np.asarray(transposed(key, x)) for key, x in model.items()}, path)


LOADERS = {
    "WeightMap": None,
    "load_file, NumPy's transpose": with_numpys_transpose,
    "load_file, JAX's transpose": with_jaxs_transpose,
    "safe_open for Flax": with_safe_open,
    "safe_open with pread, NumPy's transpose": with_pread,
}
SAVERS = {
    "WeightMap": PLAIN.save,
    "save_file, NumPy's transpose": save_with_numpys_transpose,
    "save_file, JAX's transpose": save_with_jaxs_transpose,
}


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(task, case, method, folder):
    """One run's seconds, and its peak memory over the weights' size."""
    import flax  # noqa: F401  (`safe_open` would import it while it is timed)

    shapes, stored, dtype, is_stacked = CASES[case]
    path = Path(folder, f"{len(shapes)}-{stored}.safetensors")
    empty = {key: np.broadcast_to(np.float32(0), shape) for key, shape in shapes.items()}
    pairs = arranged(empty.get, empty, is_stacked, np)
    like = {key: jax.ShapeDtypeStruct(x.shape, dtype) for key, x in pairs}
    weights = STACKED if is_stacked else PLAIN
    model = weights.load(path, like) if task == "save" else None
    (jnp.ones((2, 3)).T + 1).block_until_ready()  # starts the backend and the compiler

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = memory("VmRSS"), time.perf_counter()
    if task == "save":
        SAVERS[method](model, saved := Path(folder, "saved.safetensors"))
    elif loader := LOADERS[method]:
        model = jax.block_until_ready(loader(path, dtype, is_stacked))
    else:
        model = jax.block_until_ready(weights.load(path, like))
    seconds, peak = time.perf_counter() - start, memory("VmHWM") - before

    found = load_file(saved) if task == "save" else weights.state_dict(model)
    with safe_open(path, "numpy") as file:
        for key in random.sample(sorted(shapes), 10):
            assert np.array_equal(found[key], file.get_tensor(key)), key
    if task == "save":
        saved.unlink()
    return seconds, peak / sum(x.nbytes for x in model.values())


def write_checkpoints(folder):
    generator = np.random.default_rng(0)
    for shapes, dtype, *_ in CASES.values():
        if not (path := Path(folder, f"{len(shapes)}-{dtype}.safetensors")).exists():
            tensors = {
                key: generator.random(x, "float32").astype(dtype) for key, x in shapes.items()
            }
            save_file(tensors, path)
    os.sync()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help='a regular expression, such as "load float32$"')
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        return print(json.dumps(measure(*options.one)))
    jobs = [("load", case, method) for case in CASES for method in LOADERS]
    jobs += [("save", case, x) for case in ("float32", "bfloat16", "10,000 keys") for x in SAVERS]
    jobs = [job for job in jobs if re.search(options.only, " ".join(job[:2]))]
    runs = [job for _ in range(options.rounds) for job in random.sample(jobs, len(jobs))]
    results, loads = defaultdict(list), []
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoints(folder)
        for job in tqdm(runs):
            output = subprocess.check_output([sys.executable, __file__, "--one", *job, folder])
            results[job].append(json.loads(output))
            loads.append(os.getloadavg()[0])
    times = {job: [seconds for seconds, _ in results[job]] for job in jobs}
    rows = []
    for job in jobs:
        seconds, ours = median(times[job]), median(times[*job[:2], "WeightMap"])
        peak = max(peak for _, peak in results[job])
        rows.append([*job, seconds, min(times[job]), seconds / ours, peak])
    headers = ["", "", "", "median s", "least s", "over WeightMap", "peak / weights"]
    print(tabulate(rows, headers, floatfmt=".3f"))
    print(f"jax {jax.__version__}, {os.cpu_count()} cores, mean load {np.mean(loads):.1f}")


if __name__ == "__main__":
    main()
