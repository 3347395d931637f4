"""Importing the optional packages, and reading and writing model files."""

import errno
import os
import reprlib
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from .._core.errors import ShapeError, error_context

PathLike: TypeAlias = str | os.PathLike[str]

MAX_FILE_BYTES = 2**31 - 1  # protobuf's own limit


@contextmanager
def needing_extra(extra: str, package: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"jreshape.{extra} needs the {package} package ({error}). Install the extra, "
            f'"jreshape[{extra}]", or run: pip install {package}',
            name=error.name,
        ) from error


def check_names(*names: Any) -> None:
    if not all(name and isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ShapeError(f"the inputs and the output need names that differ, got {names}.")


@contextmanager
def opened(source: Any, message_type: Any, kind: str) -> Iterator[tuple[Any, Path | None]]:
    """The model and its file, if it has one. Errors raised inside name the file."""
    from google.protobuf.message import DecodeError  # it comes with either extra

    if isinstance(source, message_type):
        with error_context(f"cannot load this {kind} model"):
            yield source, None
        return
    if not isinstance(source, str | os.PathLike):
        raise ShapeError(
            f"expected a path or a {message_type.__name__} message of {kind}, "
            f"got the {type(source).__name__} {reprlib.repr(source)}."
        )
    path = Path(source)
    size = path.stat().st_size
    with error_context(f"cannot load {path}"):
        if not path.is_file():
            raise ShapeError("it is a folder or a device, not a model file.")
        if not 0 < size <= MAX_FILE_BYTES:
            raise ShapeError("the file is larger than 2 GB." if size else "the file is empty.")
        try:
            model = message_type.FromString(path.read_bytes())
        except DecodeError:
            raise ShapeError(f"the file is truncated, or is not in {kind} format.") from None
        yield model, path


def write_whole(path: PathLike, content: bytes) -> None:
    """Write atomically, through a temporary file, so that a failure leaves the old file intact.

    An existing file keeps its permissions, and a symlink keeps pointing at it.
    """
    if not isinstance(path, str | os.PathLike):
        raise ShapeError(f"expected a path, got the {type(path).__name__} {reprlib.repr(path)}.")
    if Path(path).exists() and not Path(path).is_file():  # A pipe or a device is never replaced.
        Path(path).write_bytes(content)
        return
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".jreshape-{uuid.uuid4().hex}")
    try:
        if target.exists() and not os.access(target, os.W_OK):  # A rename ignores permissions.
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:  # Name the user's path, and not the temporary file.
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
    finally:
        if temporary.exists():
            temporary.unlink()
