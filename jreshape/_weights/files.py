"""Finding, opening and writing safetensors files, and saying what is wrong with a bad one."""

import errno
import json
import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from .._core.errors import ShapeError
from .._run.arrays import NumPyArray

_PICKLES = ".bin", ".pt", ".pth", ".ckpt", ".pkl"
_OTHER_FORMATS = *_PICKLES, ".npz", ".npy", ".json", ".h5", ".msgpack", ".gguf", ".onnx"
_INDEX = ".index.json"
_SHARD = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)")


def import_safetensors() -> Any:
    try:
        import safetensors.numpy
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"a checkpoint's files need the safetensors package ({error}). Install the extra, "
            '"jreshape[weights]", or run: pip install safetensors',
            name=error.name,
        ) from error
    return safetensors


def shards_of(path: Path) -> dict[Path, list[str]]:
    """The files of the checkpoint at `path`, each with the keys that an index lists for it."""
    if not path.is_dir():
        return _read_index(path) if path.name.endswith(_INDEX) else {path: []}
    visible = sorted(file for file in path.iterdir() if not file.name.startswith("."))
    files = [file for file in visible if file.suffix == ".safetensors"]
    indexes = [file for file in visible if file.name.endswith(f".safetensors{_INDEX}")]
    if indexes:
        shards = _read_index(indexes[0])
        whole = path / indexes[0].name.removesuffix(_INDEX)
        rivals = indexes[1:] + ([whole] if whole in files and whole not in shards else [])
        if rivals:
            raise ShapeError(f"{indexes[0]} and {rivals[0]} are two checkpoints. Pass one of them.")
        return shards
    for numbered in filter(None, (_SHARD.fullmatch(file.name) for file in files)):
        # Most shards are numbered from 1, and some from 0.
        names = [f"{numbered[1]}{i:05}{numbered[3]}" for i in range(int(numbered[4]) + 1)]
        for name in names[:-1] if (path / names[0]).exists() else names[1:]:
            _check_exists(path / name, "a shard is missing")
    if not files:
        if pickles := [file for file in visible if file.suffix in _PICKLES]:
            raise _is_a_pickle(max(pickles, key=lambda file: "model" in file.name))
        raise FileNotFoundError(errno.ENOENT, "this folder has no .safetensors file", str(path))
    return {file: [] for file in files}


def _read_index(path: Path) -> dict[Path, list[str]]:
    _check_is_downloaded(path)
    shards: dict[Path, list[str]] = {}
    try:
        for key, name in json.loads(path.read_bytes())["weight_map"].items():
            shards.setdefault(path.parent / name, []).append(key)
            # Only the name is judged: in Hugging Face's cache each file links to another folder.
            if (parsed := PureWindowsPath(name)).anchor or ".." in parsed.parts:
                raise ShapeError(f"{path} points outside its folder, to {name}.")
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError):
        raise ShapeError(f'{path} is not JSON with a "weight_map" from keys to files.') from None
    for shard in shards:
        _check_exists(shard, f"a shard that {path.name} lists is missing")
    return shards


def _check_exists(path: Path, problem: str) -> None:
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, problem, str(path))


def _check_is_downloaded(path: Path) -> None:
    _check_exists(path, "there is no such file or folder, and jreshape downloads nothing")
    if not path.is_file():
        raise ShapeError(f"{path} is not a regular file.")
    with path.open("rb") as file:
        if file.read(32).startswith(b"version https://git-lfs"):
            raise ShapeError(f"{path} is a Git LFS pointer. Fetch the file with `git lfs pull`.")


def _is_a_pickle(path: Path) -> ShapeError:
    return ShapeError(
        f"{path} seems to be a pickle, and jreshape reads none. Pass its tensors instead: "
        f'torch.load({str(path)!r}, map_location="cpu", weights_only=True).'
    )


def open_file(path: Path) -> Any:
    """An open safetensors file. It is not mapped into memory, where it would count twice."""
    _check_is_downloaded(path)
    safetensors = import_safetensors()
    try:
        return safetensors.safe_open(path, "numpy", backend="pread")
    except safetensors.SafetensorError as error:
        if path.suffix in _PICKLES:
            raise _is_a_pickle(path) from None
        if path.suffix == ".npz":
            raise ShapeError(f"{path} is not safetensors. Pass np.load({str(path)!r}).") from None
        raise ShapeError(f"{path} is cut short, or is no safetensors file: {error}") from None


def as_destination(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ShapeError(f"save takes the model and then a path; got a {type(path).__name__}.")
    target = Path(path).expanduser()
    names_a_folder = os.fspath(path).endswith(("/", os.sep))
    is_no_file = target.exists() and not target.is_file()
    if names_a_folder or is_no_file or target.suffix in _OTHER_FORMATS:
        raise ShapeError(f"save writes one safetensors file, and {path} cannot be one.")
    return target


def write_file(tensors: Mapping[str, NumPyArray], metadata: dict[str, str], path: Path) -> None:
    """Replace the file once the new one is complete. The tensors must be contiguous.

    A link is replaced, and not followed: in Hugging Face's cache it leads to the download itself.
    """
    safetensors, temporary = import_safetensors(), path.with_name(f".jreshape-{uuid.uuid4().hex}")
    try:
        if (replaces := path.exists()) and not os.access(path, os.W_OK):  # A rename would not ask.
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        temporary.touch()
        mode = (path if replaces else temporary).stat().st_mode
        safetensors.numpy.save_file(tensors, temporary, {"format": "pt"} | metadata)
        if replaces:  # Otherwise a power cut could lose both files.
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
        temporary.chmod(mode)  # safetensors lets only the owner read
        temporary.replace(path)
    except OSError as error:  # Name the user's path, and not the temporary file.
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    except safetensors.SafetensorError as error:
        if "I/O error" in str(error):
            raise OSError(f"cannot write {path}: {error}") from None
        raise ShapeError(f"safetensors cannot store these tensors: {error}") from None
    finally:
        if temporary.exists():
            temporary.unlink()
