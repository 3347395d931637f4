"""A checkpoint as keys, shapes and a way to read one tensor: from files, or from a mapping."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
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
_NOT_IN_NUMPY = (
    "safetensors cannot read its dtype into NumPy. Pass safetensors.torch.load_file(path) instead"
)


class Entry(NamedTuple):
    """What is known of a tensor before it is read. If it cannot be read, `problem` says why."""

    shape: Sizes
    dtype: np.dtype[Any] | None
    problem: str = ""


class Checkpoint(NamedTuple):
    """`read` returns a new array, and may be called from any thread."""

    entries: dict[str, Entry]
    read: Callable[[str], NumPyArray]
    metadata: dict[str, str]

    def unreadable(self, keys: Iterable[str]) -> dict[str, str]:
        """Those of the keys that cannot be read, each with the reason."""
        entries = {key: self.entries[key] for key in keys if key in self.entries}
        return {key: entry.problem for key, entry in entries.items() if entry.problem}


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
        hint = " Pass its state_dict()." if hasattr(source, "state_dict") else ""
        raise ShapeError(
            f"a checkpoint is a path, or a mapping of arrays; got a {type(source).__name__}.{hint}"
        )


def _from_files(path: Path, open_files: ExitStack) -> Checkpoint:
    entries: dict[str, Entry] = {}
    homes: dict[str, tuple[Path, Any]] = {}
    metadata: dict[str, str] = {}
    for shard, listed in shards_of(path).items():
        file = open_files.enter_context(open_file(shard))
        metadata |= file.metadata() or {}
        for key in file.offset_keys():
            if key in homes:
                raise ShapeError(f"{key} is in both {homes[key][0]} and {shard}.")
            header = file.get_slice(key)
            shape, dtype = tuple(header.get_shape()), _DTYPES.get(header.get_dtype())
            entries[key] = Entry(shape, dtype, _NOT_IN_NUMPY if dtype is None else "")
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

    return Checkpoint(entries, read, metadata)


def _from_mapping(tensors: Mapping[Any, Any]) -> Checkpoint:
    entries, lock = {}, threading.Lock()
    for key, value in tensors.items():
        if not isinstance(key, str):
            raise ShapeError(f"a checkpoint's keys are strings, and this one has {key!r}.")
        if isinstance(value, Mapping):
            raise ShapeError(f"{key!r} holds a mapping, and no array. Pass checkpoint[{key!r}].")
        try:
            array = value if _has_numpy_dtype(value) else asnumpy(value)
            entries[key] = Entry(tuple(array.shape), array.dtype)
        except ShapeError as error:  # It does no harm if a rule leaves it out.
            entries[key] = Entry((), None, str(error).rstrip("."))

    def read(key: str) -> NumPyArray:
        with lock, error_context(f"cannot read {key}"):
            value = tensors[key]
            if isinstance(value, jax.Array) or not _has_numpy_dtype(value):
                value = asnumpy(value)
            # A copy, since JAX may use an aligned array's memory, and its owner may change it.
            return np.asarray(value).copy("K")

    return Checkpoint(entries, read, {})


def _has_numpy_dtype(value: Any) -> bool:
    """True of a dataset of h5py too, which is not read until its values are needed."""
    return isinstance(getattr(value, "dtype", None), np.dtype) and hasattr(value, "__array__")
