"""Two things that only Linux offers a parent process, and `subprocess` has no option for."""

import ctypes
import os
import signal
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


# A `preexec_fn`. SIGKILL cannot be forwarded, but Linux can send it when the parent has ended.
END_WITH_PARENT = _end_with_parent if sys.platform == "linux" else None


def initial_environment() -> dict[str, str]:
    """The variables before JAX's import added its defaults. Only Linux remembers them."""
    if not (path := Path("/proc/self/environ")).exists():
        return dict(os.environ)
    entries = os.fsdecode(path.read_bytes()).split("\0")
    return dict(entry.split("=", 1) for entry in entries if entry.find("=") > 0)
