"""`%load_ext jreshape`: findings appear under the cell that traced them."""

import linecache
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .settings import settings_for
from .tally import EAGER_ADVICE, Tally
from .watcher import Audited, watch

_loaded = ExitStack()


def load_ipython_extension(shell: Any) -> None:
    settings = settings_for(Path.cwd())
    tally = Tally(settings)

    def before_cell(cell: object) -> None:
        nonlocal tally  # A cell that is run again shows its findings again.
        tally = Tally(settings)
        linecache.checkcache()  # A module may have been edited and reloaded.

    def show(audited: Audited) -> None:
        for text in tally.add(audited):
            print(f"\n{text}", file=sys.stderr, flush=True)

    _loaded.enter_context(watch(show))
    shell.events.register("pre_run_cell", before_cell)
    _loaded.callback(shell.events.unregister, "pre_run_cell", before_cell)
    print(f"jreshape: each function that JAX traces from now on is audited.\n{EAGER_ADVICE}")


def unload_ipython_extension(shell: Any) -> None:
    _loaded.close()
