"""Converting steps to and from plain values, so that a pickle names nothing private."""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from operator import getitem
from typing import Any, TypeVar

from .errors import ShapeError
from .symbolic import is_symbolic

FORMAT = 3  # Format 2 loads as it is: the fields that it lacks have defaults.

_Record = TypeVar("_Record", bound=type)

_KINDS: dict[str, Any] = {}
_NAMES: dict[type, str] = {}


def stored_as(name: str) -> Callable[[_Record], _Record]:
    """Register a dataclass or named tuple. `name` and its field names are in the stored format."""

    def register(kind: _Record) -> _Record:
        _KINDS[name], _NAMES[kind] = kind, name
        return kind

    return register


def check_format(number: int) -> None:
    if number > FORMAT:
        raise ShapeError(f"this plan has format {number}: upgrade jreshape to load it.")


@dataclass
class _ScopeFirst:
    """Pickles a symbolic size after its scope, which JAX needs first. It unpickles as `size`."""

    size: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ((self.size.scope, self.size), 1)


def to_plain(value: Any) -> Any:
    """Turn each registered class into a dict of its fields, with its name under "kind"."""
    if is_symbolic(value):
        return _ScopeFirst(value)
    if type(value) in _NAMES:
        names = [f.name for f in fields(value) if f.init] if is_dataclass(value) else value._fields
        plain = {name: to_plain(getattr(value, name)) for name in names}
        return {"kind": _NAMES[type(value)], **plain}
    return tuple(map(to_plain, value)) if type(value) is tuple else value


def from_plain(value: Any) -> Any:
    if type(value) is dict:
        settings = {name: from_plain(item) for name, item in value.items() if name != "kind"}
        return _KINDS[value["kind"]](**settings)
    return tuple(map(from_plain, value)) if type(value) is tuple else value
