"""A program that follows a released manual still runs, and gives the same values.

tests/released has the `pycon` blocks of each release, unedited, under `== page` headings. The
wording of an error may change, but not its type.
"""

import doctest
import importlib.util
import re

import pytest

from .support import ROOT

PAGES = {
    f"{path.stem} {page}": text
    for path in sorted(ROOT.glob("tests/released/*.txt"))
    for page, text in re.findall(
        r"^== (\S+)\n(.*?)(?=^== |\Z)", path.read_text("utf-8"), re.M | re.S
    )
}

# The start of each example that still runs, and prints something else.
RETIRED_LINTS = [
    "check(lambda x, w: x.reshape(-1, 96)",
    "check(lambda x: jnp.divmod(x.argmax(), 6)",
]
PRINTS_OTHERWISE = {
    "0.2.0 audit.md": RETIRED_LINTS,
    "0.3.0 audit.md": RETIRED_LINTS,
    "0.3.0 flow.md": ["jrs.check_flow(lambda x: x.mean(1, where="],
}

# The start of each example that no longer runs. The changelog has an upgrade step for it.
NEEDS_AN_UPGRADE = {"0.2.0 audit.md": ["check(jax.vmap(jax.jit(Flatten()))"]}


class Checker(doctest.OutputChecker):
    def check_output(self, want, got, optionflags):
        return want is ANYTHING or super().check_output(want, got, optionflags)


ANYTHING = "<anything>\n"


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.usefixtures("default_promotion")
def test_released_examples(page, tmp_path, monkeypatch):
    def starting_with(starts):
        for start in starts.get(page, ()):
            found = [example for example in test.examples if example.source.startswith(start)]
            assert found, f"no example starts with {start}"
            yield from found

    monkeypatch.chdir(tmp_path)
    blocks = PAGES[page].split("\n\n")
    if not importlib.util.find_spec("torch"):
        blocks = [block for block in blocks if "torch" not in block]
    test = doctest.DocTestParser().get_doctest("\n\n".join(blocks), {}, page, page, 0)
    for example in starting_with(PRINTS_OTHERWISE):
        example.want = ANYTHING
    for example in starting_with(NEEDS_AN_UPGRADE):
        example.options[doctest.SKIP] = True
    flags = doctest.ELLIPSIS | doctest.IGNORE_EXCEPTION_DETAIL
    runner, output = doctest.DocTestRunner(Checker(), optionflags=flags), []
    runner.run(test, out=output.append)
    assert runner.tries and not runner.failures, "".join(output)
