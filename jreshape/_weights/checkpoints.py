"""A checkpoint as keys, shapes and a way to read one tensor: from files, or from a mapping."""

import os
import reprlib
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._core.arguments import Sizes
from .._core.errors import ShapeError, error_context
from .._ops.inputs.operands import asnumpy
from .._run.arrays import NumPyArray
from .files import import_safetensors, open_file, shards_of

# These are the dtypes that safetensors reads into NumPy.
_DTYPES = {"BOOL": np.dtype(bool), "BF16": np.dtype(jnp.bfloat16), "C64": np.dtype("c8")} | {
    f"{kind}{8 * size}": np.dtype(f"{kind.lower()}{size}")
    for kind, sizes in {"F": (2, 4, 8), "I": (1, 2, 4, 8), "U": (1, 2, 4, 8)}.items()
    for size in sizes
}
UNREADABLE = (
    "safetensors cannot read its dtype into NumPy. Pass safetensors.torch.load_file(path) instead"
)


class Entry(NamedTuple):
    """What is known of a tensor before it is read. If it cannot be read, `dtype` is None."""

    shape: Sizes
    dtype: np.dtype[Any] | None


class Checkpoint(NamedTuple):
    """`read` returns a new array, and may be called from any thread."""

    entries: dict[str, Entry]
    read: Callable[[str], NumPyArray]


def name_of(source: Any) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "this checkpoint"


@contextmanager
def opened(source: Any) -> Iterator[Checkpoint]:
    if isinstance(source, Mapping):
        yield _from_mapping(source)
    elif isinstance(source, str | os.PathLike):
        with ExitStack() as open_files:
            yield _from_files(Path(source).expanduser(), open_files)
    else:
        hint = " Pass its state_dict()." * hasattr(source, "state_dict")
        raise ShapeError(
            "a checkpoint is a path, or a mapping of arrays; got the "
            f"{type(source).__name__} {reprlib.repr(source)}.{hint}"
        )


def _from_files(path: Path, open_files: ExitStack) -> Checkpoint:
    entries: dict[str, Entry] = {}
    homes: dict[str, tuple[Path, Any]] = {}
    for shard, listed in shards_of(path).items():
        file = open_files.enter_context(open_file(shard))
        for key in file.offset_keys():
            if key in homes:
                raise ShapeError(f"{key} is in both {homes[key][0]} and {shard}.")
            header = file.get_slice(key)
            entries[key] = Entry(tuple(header.get_shape()), _DTYPES.get(header.get_dtype()))
            homes[key] = shard, file
        for key in listed:
            if key not in homes or homes[key][0] != shard:
                raise ShapeError(f"the index says that {key} is in {shard}, and it is not.")
    failure = import_safetensors().SafetensorError

    def read(key: str) -> NumPyArray:
        shard, file = homes[key]
        try:
            return file.get_tensor(key)
        except failure as error:
            raise ShapeError(f"{shard} could not be read to its end: {error}") from None

    return Checkpoint(entries, read)


def _from_mapping(tensors: Mapping[Any, Any]) -> Checkpoint:
    entries, lock = {}, threading.Lock()
    for key, value in tensors.items():
        if not isinstance(key, str):
            raise ShapeError(f"a checkpoint's keys are strings, and this one has {key!r}.")
        if isinstance(value, Mapping):
            raise ShapeError(f"{key!r} holds a mapping, and no array. Pass checkpoint[{key!r}].")
        if not isinstance(getattr(value, "dtype", None), np.dtype):
            value = _on_host(key, value)
        entries[key] = Entry(tuple(value.shape), value.dtype)

    def read(key: str) -> NumPyArray:
        # A copy, since JAX may use an aligned array's memory, and its owner may change it later.
        with lock:
            return np.array(_on_host(key, tensors[key]))

    return Checkpoint(entries, read)


def _on_host(key: str, value: Any) -> NumPyArray:
    is_lazy = isinstance(getattr(value, "dtype", None), np.dtype) and hasattr(value, "__array__")
    if is_lazy and not isinstance(value, jax.Array):  # such as a dataset of h5py
        return np.asarray(value)
    with error_context(f"cannot read {key}"):
        return asnumpy(value)
