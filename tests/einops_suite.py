"""Run einops' installed tests with its six functions replaced by jreshape's.

Prints the tests that reached jreshape, and fails if any test does. It patches einops, so it needs
a process of its own: EINOPS_TEST_BACKENDS=numpy,jax python tests/einops_suite.py
"""

import json
import os
import sys

import einops
import einops.packing
import pytest

import jreshape as jrs

reached, passed = set(), set()


def translated(function):
    def call(*args, **keywords):
        reached.add(os.environ["PYTEST_CURRENT_TEST"].split("::")[-1].removesuffix(" (call)"))
        try:
            return function(*args, **keywords)
        except jrs.ShapeError as error:
            raise einops.EinopsError(str(error)) from error

    return call


class Recorder:
    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            passed.add(report.nodeid.split("::")[-1])


if __name__ == "__main__":
    for name in ["rearrange", "repeat", "reduce", "pack", "unpack", "parse_shape"]:
        for module in (einops, einops.einops, einops.packing):
            if hasattr(module, name):
                setattr(module, name, translated(getattr(jrs, name)))
    modules = [f"einops.tests.test_{name}" for name in ["ops", "other", "packing", "examples"]]
    options = ["-q", "-c", os.devnull, "-p", "no:cacheprovider", "--pyargs"]
    status = pytest.main([*options, *modules], plugins=[Recorder()])
    print(json.dumps({"reached_jreshape_and_passed": sorted(reached & passed)}))
    sys.exit(status)
