"""Looking up a name that a release of JAX may move: one that is private or experimental.

That includes `jax.core`, `jax.extend` and `jax.interpreters`, which JAX does not promise to keep.
The verbs and layers reach such names only through this module, and work without each of them.
"""

from functools import cache
from pkgutil import resolve_name
from typing import Any


@cache
def optional(path: str) -> Any:
    """The object at `"module:attribute"`, or None if this version of JAX does not have it."""
    try:
        return resolve_name(path)
    except (ImportError, AttributeError, DeprecationWarning):  # warnings may be set to raise
        return None


# Loading this package adds to JAX's cache keys. Done later, that would retrace users' functions.
optional("jax.extend")
