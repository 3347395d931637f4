"""The laws hold where users run them too. The other tests have 8 devices and tiny arrays."""

import re

from .support import ROOT, run_python


def test_the_laws_hold_with_one_device_and_the_fast_paths(pytestconfig):
    arguments = "--one-device", "-n0", "-q", "-p", "no:cacheprovider", "-m", "hypothesis"
    if pytestconfig.getoption("thorough"):
        arguments += ("--thorough",)
    have_fast_paths = "backward", "composition", "named_axes", "pooling", "remainders", "windows"
    laws = [ROOT / "tests" / "ops" / f"test_{name}.py" for name in have_fast_paths]
    output = run_python("-m", "pytest", *arguments, *laws, cwd=ROOT)
    assert int(re.search(r"(\d+) passed", output)[1]) >= 30
