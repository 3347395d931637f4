"""`python -m jreshape`: run a script or a module, and audit each program that JAX compiles."""

import sys

from ._core.errors import ShapeError
from ._internals.versions import explaining_moved_names


def main(arguments: list[str]) -> int:
    """Return the exit status."""
    try:
        with explaining_moved_names():
            from ._audit.watching.command import run_command
    except ShapeError as error:
        print(f"jreshape: {error}", file=sys.stderr)
        return 2
    return run_command(arguments)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
