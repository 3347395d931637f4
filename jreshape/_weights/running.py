"""Running transfers, with a progress bar if they take long."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

import jax

from .matching import Transfer
from .models import current_mesh

_Result = TypeVar("_Result")

QUIET_SECONDS = 2.0
LEAST_BYTES_FOR_THREAD = 2**18  # Below this, the threads would mostly wait for each other.
_THREADS = 2  # safetensors holds the GIL while it reads, and each thread holds tensors.


def run(
    function: Callable[[Transfer], _Result],
    transfers: Sequence[Transfer],
    description: str,
    in_threads: bool = True,
) -> Iterator[_Result]:
    """The largest come first, so that their temporary arrays are gone before memory fills."""
    from tqdm import tqdm

    # JAX's settings belong to a thread.
    x64, device = jax.enable_x64.value, jax.default_device.value
    mesh = current_mesh()

    def with_callers_settings(transfer: Transfer) -> _Result:
        with jax.enable_x64(x64), jax.default_device(device), jax.set_mesh(mesh):
            return function(transfer)

    sizes = {x: sum(leaf.nbytes for leaf in x.leaves) for x in transfers}
    ordered = sorted(transfers, key=sizes.__getitem__, reverse=True)
    large = sum(size >= LEAST_BYTES_FOR_THREAD for size in sizes.values()) if in_threads else 0
    total = sum(sizes.values())
    with (
        tqdm(desc=description, total=total, unit="B", unit_scale=True, delay=QUIET_SECONDS) as bar,
        ThreadPoolExecutor(_THREADS) as pool,
    ):
        try:
            in_pool = pool.map(with_callers_settings, ordered[:large])
            results = chain(in_pool, map(function, ordered[large:]))
            for transfer, result in zip(ordered, results, strict=True):
                bar.update(sizes[transfer])
                yield result
        finally:
            pool.shutdown(cancel_futures=True)
