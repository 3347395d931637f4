"""`python -m jreshape` puts this folder on PYTHONPATH, so each Python that it starts runs this."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

_FOLDER = os.path.dirname(__file__)
_ROOT = os.path.dirname(os.path.dirname(_FOLDER))
_LOG = os.environ.get("JRESHAPE_WATCH_LOG", "")


@contextmanager
def _jreshape_on_path() -> "Iterator[None]":
    """jreshape may be in the working directory, which is not on a script's `sys.path`."""
    sys.path.append(_ROOT)
    try:
        yield
    finally:
        sys.path.pop()


def _watch() -> None:
    with _jreshape_on_path():
        from jreshape._audit.watching.log import watch_into
    watch_into(_LOG)


sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]

# The Python of another environment is left alone.
if _LOG and os.environ.get("JRESHAPE_WATCH_PREFIX") == os.path.realpath(sys.prefix):
    with _jreshape_on_path():
        from _jreshape_startup import after_importing_jax
    after_importing_jax(_watch)

# Run the sitecustomize that this one hides, if there is any.
_THIS = sys.modules.pop(__name__)
try:
    if find_spec(__name__):
        import_module(__name__)
finally:
    sys.modules.setdefault(__name__, _THIS)
