"""The private modules that pickles of jreshape 0.1.0 name.

This folder is on the package's `__path__`, so `pickle` finds `algebra.py` as `jreshape.algebra`.
Each file replaces one package of that release, and creates its submodules when it is imported.
"""

import sys
from types import ModuleType
from typing import Any


def add_module(name: str, members: dict[str, Any]) -> None:
    sys.modules[name] = module = ModuleType(name)
    vars(module).update(members)


def members_of(public_module: ModuleType, names: str) -> dict[str, Any]:
    return {name: getattr(public_module, name) for name in names.split()}
