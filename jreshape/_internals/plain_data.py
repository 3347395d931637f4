"""Undoing what a trace wrote to a model's lists, dicts and plain objects.

Those writes cannot be intercepted, so each container is copied when the trace first reads it. An
entry that holds a tracer is undone. Any other may come from another thread, and stays.
"""

import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import jax

ABSENT: Any = object()
CONTAINERS = (dict, list, deque)
_LONGEST_STATE = 1000  # A longer container is taken for data, and its entries are not searched.
_DEEPEST_OBJECT = 3  # An object may lead to the whole heap.


class PlainData:
    """`is_module` recognizes a Flax module by its attributes. Its writes are undone elsewhere."""

    def __init__(self, is_module: Callable[[dict[str, Any]], bool]) -> None:
        self._is_module = is_module
        # By id: a container, its entries, and whether those are an object's attributes.
        self._copies: dict[int, tuple[Any, dict[Any, Any], bool]] = {}

    def watch(self, item: Any, depth: int = _DEEPEST_OBJECT) -> None:
        """Copy the containers in `item`, going at most `depth` objects deep."""
        if issubclass(type(item), (*CONTAINERS, tuple)):
            for part in self._newly_copied(item, are_attributes=False):
                self.watch(part, depth)
        elif depth and _is_plain(item) and not self._is_module(vars(item)):
            for part in self._newly_copied(vars(item), are_attributes=True):
                self.watch(part, depth - 1)

    def watch_attributes(self, attributes: dict[str, Any]) -> None:
        """Copy the attributes themselves, and not the containers that they hold."""
        self._newly_copied(attributes, are_attributes=True)

    def _newly_copied(self, container: Any, are_attributes: bool) -> Iterable[Any]:
        """Copy the container unless that was done before, and return the entries to search."""
        if id(container) in self._copies:
            return ()
        before = _entries(container)
        self._copies[id(container)] = container, before, are_attributes
        return before.values() if len(before) <= _LONGEST_STATE else ()

    def restore(self) -> None:
        for container, before, are_attributes in reversed(self._copies.values()):
            now, earlier = _entries(container), set(map(id, before.values()))
            new = (key for key, item in now.items() if id(item) not in earlier)
            traced = [key for key in new if _holds_tracer(now[key], set())]
            is_ours = bool(traced) or threading.active_count() == 1
            if is_ours and not are_attributes and _has_shifted(before, now):
                _refill(container, before, {key: now[key] for key in now if key not in traced})
            else:
                for key in reversed(traced):
                    put(container, key, before.get(key, ABSENT))


def put(container: Any, key: Any, value: Any, order: Sequence[Any] = ()) -> None:
    """Set or delete an entry. A key that comes back to a dict gets its place in `order`."""
    if value is ABSENT:
        with suppress(KeyError):  # Another thread has already deleted it.
            del container[key]
        return
    is_back = key in order and key not in container
    container[key] = value
    for later in order[order.index(key) + 1 :] if is_back else ():
        with suppress(KeyError):
            container[later] = container.pop(later)


def _entries(container: Any) -> dict[Any, Any]:
    return dict(container if isinstance(container, dict) else enumerate(list(container)))


def _is_plain(item: Any) -> bool:
    """Whether it is an object that only holds data, such as a dataclass."""
    kind = type(item)
    return bool(kind.__dictoffset__) and not callable(item) and not issubclass(kind, type(sys))


def _has_shifted(before: dict[Any, Any], now: dict[Any, Any]) -> bool:
    """Whether entries were removed or moved, as in a cache of the last few steps."""
    stayed = set(map(id, before.values())) & set(map(id, now.values()))
    return list(now)[: len(before)] != list(before) or any(
        now[key] is not item and stayed & {id(item), id(now[key])} for key, item in before.items()
    )


def _refill(container: Any, before: dict[Any, Any], kept: dict[Any, Any]) -> None:
    """Give it the entries that it had, and then the new ones among `kept`."""
    container.clear()
    if isinstance(container, dict):
        earlier = set(map(id, before.values()))
        new = {key: x for key, x in kept.items() if key not in before or id(x) not in earlier}
        container.update(before | new)
        return
    container.extend(before.values())
    unmatched = Counter(map(id, before.values()))
    for item in kept.values():
        unmatched[id(item)] -= 1
        if unmatched[id(item)] < 0:
            container.append(item)


def _holds_tracer(item: Any, seen: set[int]) -> bool:
    kind = type(item)
    if issubclass(kind, jax.core.Tracer):
        return True
    if id(item) in seen or issubclass(kind, type | type(sys)):
        return False
    seen.add(id(item))
    if issubclass(kind, (*CONTAINERS, tuple)):
        parts = list(item.values() if isinstance(item, dict) else item)
    else:
        parts = [*getattr(item, "__dict__", {}).values(), *jax.tree.leaves(item)]
    return any(_holds_tracer(part, seen) for part in parts)
