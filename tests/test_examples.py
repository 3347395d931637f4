import os
import re

import nbclient
import nbformat
import numpy as np
import pytest
from PIL import Image

from tests.support import ROOT, run_python

EXAMPLES = ROOT / "examples"
PORTING = ROOT / "notebooks/6_porting.ipynb"
OFFLINE_NOTEBOOKS = sorted(set(ROOT.glob("notebooks/*.ipynb")) - {PORTING})

downloads = pytest.mark.skipif(
    "JRESHAPE_PORT_TEST" not in os.environ, reason="opt-in: see docs/porting.md"
)


def figure(label, output):
    return float(re.search(rf"{label}: ([\d.e+-]+)", output)[1])


@pytest.fixture
def train(pytestconfig, tmp_path):
    """Run a training script for `brief_steps`, or with `--thorough` for its default number."""

    def run(script, brief_steps):
        options = [] if pytestconfig.getoption("thorough") else ["--steps", brief_steps]
        return run_python(EXAMPLES / script, *options, cwd=tmp_path)

    return run


def test_the_main_job(train, tmp_path, pytestconfig):
    output = train("train_digits.py", brief_steps=60)
    assert figure("held-out accuracy", output) >= (97 if pytestconfig.getoption("thorough") else 90)
    assert output.count("backward check passed") == 2
    with Image.open(tmp_path / "reconstructions.png") as picture:
        assert np.asarray(picture.convert("L")).std() > 30


def test_linen():
    assert figure("held-out accuracy", run_python(EXAMPLES / "train_linen.py")) >= 88


def test_shifted_windows_classify_images_of_sizes_they_were_not_trained_on(train, pytestconfig):
    output = train("shifted_windows.py", brief_steps=10)
    accuracies = re.findall(r"held-out accuracy: (\S+)%", output)
    assert len(accuracies) == 3
    if pytestconfig.getoption("thorough"):
        assert min(map(float, accuracies)) >= 90


def test_the_sharded_vit_learns_as_on_one_device():
    output = run_python(EXAMPLES / "sharded_vit.py")
    assert "{'data': 4, 'model': 2}" in output
    assert figure("largest difference", output) < 1e-3
    first, *_, last = map(float, re.findall(r"loss (\S+) sharded", output))
    assert last < 0.8 * first


def test_a_stream_compiles_once():
    output = run_python(EXAMPLES / "serve_stream.py")
    assert output.count("compiling") == 1
    assert "200 of 200 answers match" in output


LOAD_DIGITS = """
import pathlib, sys, jax
from sklearn.datasets import load_digits
pixels, labels = load_digits(return_X_y=True)
model = jax.export.deserialize(bytearray(pathlib.Path("digits.jax").read_bytes()))
for batch in (1, 7, 500):
    rebuilt, logits = model.call((pixels[:batch] / 16).astype("float32"))
    print(rebuilt.shape, (logits.argmax(-1) == labels[:batch]).mean() > 0.8)
print("jreshape" in sys.modules)
"""


def test_the_exported_digits_model_runs_at_any_batch_size_without_jreshape(train, tmp_path):
    train("export_digits.py", brief_steps=60)
    lines = run_python("-c", LOAD_DIGITS, cwd=tmp_path).splitlines()
    assert lines == ["(1, 64) True", "(7, 64) True", "(500, 64) True", "False"]


@downloads
@pytest.mark.filterwarnings("default")
def test_the_ported_vit_gives_the_logits_of_pytorch(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import port_vit
    import torch
    from transformers import ViTForImageClassification

    images = port_vit.load_photograph()
    ours = port_vit.build(*port_vit.download())(images)
    with torch.no_grad():
        model = ViTForImageClassification.from_pretrained(port_vit.MODEL).eval()
        theirs = model(torch.from_numpy(images).permute(0, 3, 1, 2)).logits.numpy()
    difference = np.abs(np.asarray(ours) - theirs).max()
    print(f"largest difference between logits: {difference:.1e}")
    assert difference < 1e-3


@pytest.mark.parametrize("path", OFFLINE_NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.filterwarnings("default")
def test_notebooks_run_and_were_saved_with_their_output(path, tmp_path):
    def kinds(notebook):
        return [
            {output.output_type for output in cell.get("outputs", [])} - {"stream"}
            for cell in notebook.cells
        ]

    notebook = nbformat.read(path, as_version=4)
    saved = kinds(notebook)
    assert any(saved)
    assert kinds(nbclient.execute(notebook, cwd=tmp_path, timeout=300)) == saved


def assert_the_port_goes_as_its_text_says(notebook):
    def printed_by(call):
        """What each cell that makes this call printed."""
        return [
            "".join(output.get("text", "") for output in cell.outputs)
            for cell in notebook.cells
            if cell.cell_type == "code" and call in cell.source
        ]

    def blamed_line(failure):
        return re.search(r"^ +\| (.*)", failure, re.MULTILINE)[1]

    (keys,) = printed_by("WeightMap([])")
    assert "lm_head.weight" in keys and "wte.embedding" in keys

    epsilon, order, gelu, ported, reloaded = printed_by("compare(")
    assert "self.ln_1(x)" in blamed_line(epsilon) and "In[4]:19" in epsilon
    assert "(h three d)" in blamed_line(order) and "fix:" in order
    assert "approximate=False" in blamed_line(gelu)
    assert ported.startswith("The result agrees") and reloaded.startswith("The result agrees")

    (flow,) = printed_by("check_flow(")
    assert flow.count(" holds: ") == 4

    (written,) = printed_by(".generate(")
    before, after = written.splitlines()
    assert "tuned in Flax" in after and "Flax" not in before

    # Warnings and progress bars go to stderr, and hold the paths of the machine.
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert not [output for output in outputs if output.get("name") == "stderr"]


def test_the_porting_tutorial_was_saved_with_its_three_failures():
    assert_the_port_goes_as_its_text_says(nbformat.read(PORTING, as_version=4))


@downloads
@pytest.mark.filterwarnings("default")
def test_the_porting_tutorial_finds_its_mistakes_and_returns_to_pytorch(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    notebook = nbformat.read(PORTING, as_version=4)
    assert_the_port_goes_as_its_text_says(nbclient.execute(notebook, cwd=tmp_path, timeout=300))
