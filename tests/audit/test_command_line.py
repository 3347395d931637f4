"""`python -m jreshape`. Most tests compare a run under it with a run of plain Python."""

import json
import os
import signal
import subprocess
import sys

import pytest

from jreshape.__main__ import main
from tests.support import ROOT

TRAINING = """\
import functools, os, random, sys; os.environ["JAX_ENABLE_X64"] = "1"
print(os.environ.get("TF_CPP_MIN_LOG_LEVEL")); import jreshape as jrs
import atexit, concurrent.futures, gc, pickle, threading, traceback, weakref
import cloudpickle, jax, jax.numpy as jnp, numpy as np
from flax import nnx
import helper

random.seed(0)
model = nnx.Sequential(nnx.BatchNorm(3, rngs=nnx.Rngs(0)), nnx.Linear(3, 1, rngs=nnx.Rngs(0)))

@nnx.jit
def step(model, x, y):
    print("tracing", random.random(), len(traceback.extract_stack()))
    return nnx.value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)[0]

x = np.arange(12.0).reshape(4, 3)
for _ in range(2):
    print(step(model, x, x[:, 0]), model.layers[0].mean[...])

def outer(a, b, **options):
    return helper.difference(a[:, None], b[None, :]), len(next(iter(options)))
outer.note = "kept"
jitted = jax.jit(outer, static_argnames=("z", "aa"))
print(jitted(x[0], x[1], z=1, aa=2), jitted.note, type(cloudpickle.dumps(jitted)))

class Scaler:
    def scale(self, x):
        print("tracing a method")
        return x * 2
scaler = Scaler()
print(jax.jit(scaler.scale)(1.0), jax.jit(scaler.scale)(1.0))

pool = lambda x: jrs.reduce(x, "b (h 2) (w 2) c -> b h w c", "mean")
print(jax.jit(pool).lower(jax.ShapeDtypeStruct((8, 64, 64, 32), "float32")).as_text())

gc.disable()
table = jnp.ones(7)
alive = weakref.ref(table)
jax.jit(functools.partial(lambda table, x: jrs.rearrange(x + table, "a -> a 1"), table)).trace(1.0)
del table
print(alive() is None, gc.isenabled())
gc.enable()

with jax.checking_leaks():
    print(jax.jit(lambda y: jax.jit(lambda z: jrs.flatten(z * y))(y)).trace(x).jaxpr)
with jax.debug_nans():
    for function in (lambda x: 1 if x else 0, lambda x: x / x):
        try:
            jax.jit(function)(0.0)
        except Exception:
            traceback.print_exc(file=sys.stdout)

def late():
    threading.main_thread().join()
    jax.jit(lambda x: x - x.mean(1)).trace(np.eye(2))
    print(len(pickle.dumps(scaler)))
idle = concurrent.futures.ThreadPoolExecutor()
idle.submit(int)
threading.Thread(target=late).start()
atexit.register(lambda: print(len(pickle.dumps(scaler))))
print(__name__, __file__, type(__builtins__), sys.argv, sys.path, sys.flags, jnp.ones(1).dtype)
print(len(sys.meta_path), type(jax.__loader__), sys.getprofile(), sys.modules["sitecustomize"].OURS)
"""

WRONG = """\
import jax, numpy as np
def loss(p, y):
    return ((p - y) ** 2).mean()
jax.jit(loss).trace(np.ones((8, 1)), np.ones(8))
"""


def start(folder, *arguments, **options):
    path = os.pathsep.join([str(ROOT), str(folder / "extra")])
    inherited = {name: x for name, x in os.environ.items() if not name.startswith(("TF_", "XLA_"))}
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=folder,
        env=inherited | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def run(folder, *arguments):
    with start(folder, *arguments) as process:
        return (*process.communicate(), process.returncode)


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """The command within this process, as under `%run`, which spares a second import of JAX."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (main(list(arguments)), *capfd.readouterr())


def test_a_program_runs_unchanged_and_each_finding_is_printed_once(tmp_path):
    (tmp_path / "extra").mkdir()
    (tmp_path / "extra/sitecustomize.py").write_text("OURS = 'has run'")
    (tmp_path / "train.py").write_text(TRAINING)
    (tmp_path / "helper.py").write_text("import jax\ndifference = jax.jit(lambda a, b: a - b)")
    expected, errors, status = run(tmp_path, "-um", "train", "--epochs", "--", "-h")
    assert status == 0, errors
    output, findings, status = run(
        tmp_path, "-um", "jreshape", "-m", "train", "--epochs", "--", "-h"
    )
    assert output.splitlines() == expected.splitlines()
    assert status == 1
    assert findings.count("\ntrain.py:14: error [outer-broadcast]") == 1
    assert "\ntrain.py:55: warning [missing-keepdims]" in findings
    assert findings.endswith("1 error, 1 warning\n")


@pytest.mark.parametrize("options", [["-OWerror", "-X", "utf8", "-Bm"], ["-I", "-m"]])
def test_a_folder_keeps_the_interpreters_options_and_its_own_traceback(tmp_path, options):
    if "-I" in options and run(tmp_path, "-I", "-c", "import _jreshape_startup")[2]:
        pytest.skip("jreshape is not installed")
    (tmp_path / "app").mkdir()
    text = "import sys\nprint(__debug__, sys.warnoptions, sys.flags.utf8_mode, sys.path)\n1 / 0"
    (tmp_path / "app/__main__.py").write_text(text)
    expected, traceback, _ = run(tmp_path, *options[:-1], "-B", "app")
    output, errors, status = run(tmp_path, *options, "jreshape", "app")
    assert (output, status) == (expected, 1)
    assert errors.startswith(traceback)


def test_a_signal_reaches_the_program_and_the_command_ends_as_it_does(tmp_path):
    text = """\
import os, signal, time
signal.signal(signal.SIGTERM, lambda *_: (print("saved", flush=True), os.kill(os.getpid(), 9)))
print(flush=True)
time.sleep(60)
"""
    (tmp_path / "job.py").write_text(text)
    with start(tmp_path, "-m", "jreshape", "job.py") as process:
        process.stdout.readline()
        process.terminate()
        assert (process.stdout.read(), process.wait()) == ("saved\n", -signal.SIGKILL)


def test_a_signal_arrives_once_whether_it_is_sent_to_the_command_or_to_its_group(tmp_path):
    text = """\
import os, signal
for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM):
    signal.signal(number, lambda number, _: os.write(1, b"%d\\n" % number))
os.write(1, b"\\n")
os.read(0, 1)
"""
    (tmp_path / "job.py").write_text(text)
    options = {"start_new_session": True, "stdin": subprocess.PIPE}
    with start(tmp_path, "-m", "jreshape", "job.py", **options) as process:
        process.stdout.readline()
        for send, number in [
            (os.killpg, signal.SIGINT),
            (os.kill, signal.SIGUSR1),
            (os.kill, signal.SIGINT),
            (os.killpg, signal.SIGUSR1),
            (os.kill, signal.SIGALRM),
            (os.killpg, signal.SIGALRM),
            (os.kill, signal.SIGUSR2),
        ]:
            send(process.pid, number)
            assert int(process.stdout.readline()) == number
        assert (process.communicate()[0], process.returncode) == ("", 0)


def test_ctrl_c_arrives_once_and_the_program_can_read_its_terminal(tmp_path):
    text = """\
import os, signal
for number in (signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, lambda number, _: os.write(1, b"%d\\n" % number))
os.write(1, b"\\n")
print(input())
"""
    (tmp_path / "job.py").write_text(text)
    keyboard, terminal = os.openpty()
    in_terminal = "import os, sys; os.close(os.open(os.ttyname(0), os.O_RDWR)); "
    in_terminal += "os.execv(sys.executable, [sys.executable, '-m', 'jreshape', 'job.py'])"
    with start(tmp_path, "-c", in_terminal, stdin=terminal, start_new_session=True) as process:
        process.stdout.readline()
        os.write(keyboard, b"\x03")
        assert int(process.stdout.readline()) == signal.SIGINT
        process.send_signal(signal.SIGUSR1)
        assert int(process.stdout.readline()) == signal.SIGUSR1
        os.write(keyboard, b"typed\n")
        assert (process.communicate()[0], process.returncode) == ("typed\n", 0)
    os.close(keyboard), os.close(terminal)


def test_a_signal_that_ends_the_program_ends_its_workers(tmp_path):
    worker = "import time; print(flush=True); time.sleep(30); print('orphan')"
    text = f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', {worker!r}])"
    (tmp_path / "job.py").write_text(text)
    with start(tmp_path, "-m", "jreshape", "job.py", start_new_session=True) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGTERM)
        assert (process.stdout.read(), process.wait()) == ("", -signal.SIGTERM)


def test_a_program_that_mocks_open_sees_no_call_and_loses_no_finding(tmp_path, command):
    text = """\
from unittest import mock
import jax, numpy as np
with mock.patch("builtins.open") as a, mock.patch("io.open") as b, mock.patch("os.open") as c:
    jax.jit(lambda p, y: p - y).trace(np.ones((8, 1)), np.ones(8))
print(a.mock_calls + b.mock_calls + c.mock_calls)
"""
    (tmp_path / "train.py").write_text(text)
    status, output, errors = command("train.py")
    assert (status, output) == (1, "[]\n")
    assert "jreshape: traced <lambda> (train.py:4)\n" in errors


def test_a_module_may_follow_its_option_without_a_space(tmp_path, command, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "tool.py").write_text("import sys\nprint(*sys.argv[1:])")
    assert command("-mtool", "-x", "--strict", "-mslow")[:2] == (0, "-x --strict -mslow\n")
    assert command("--format", "text", "tool.py", "-mslow")[:2] == (0, "-mslow\n")


def test_a_program_may_remove_the_folders_that_the_command_writes_to(tmp_path, command):
    (tmp_path / "out").mkdir()
    (tmp_path / "tidy.py").write_text(
        "import os\nos.rmdir('out')\nos.remove(os.environ['JRESHAPE_WATCH_LOG'])"
    )
    status, _, errors = command("--format", "json", "--output", "out/found.json", "tidy.py")
    assert (status, json.loads((tmp_path / "out/found.json").read_text())) == (0, [])
    assert "its later findings are lost" in errors


def test_the_status_is_the_programs_own_and_strict_wants_a_program(tmp_path, command):
    (tmp_path / "tool.py").write_text("import sys\nprint('ran')\nsys.exit(int(sys.argv[1]))")
    status, output, errors = command("tool.py", "3")
    assert (status, output) == (3, "ran\n")
    assert "nothing was audited" in errors
    assert [command(*options, "tool.py", "0")[0] for options in ([], ["--strict"])] == [0, 1]


def test_the_projects_baseline_is_not_written_over_though_it_cannot_be_read(tmp_path, command):
    (tmp_path / "pyproject.toml").write_text('[tool.jreshape]\nbaseline = "known.json"')
    (tmp_path / "known.json").write_text(later := '{"version": 99, "findings": []}')
    (tmp_path / "idle.py").write_text("")
    assert command("--write-baseline", "new.json", "--output", "known.json", "idle.py")[0] == 2
    assert (tmp_path / "known.json").read_text() == later


def test_the_environment_is_known_however_its_path_is_spelled(tmp_path, command, monkeypatch):
    monkeypatch.setattr(sys, "prefix", os.path.join(sys.prefix, "lib", ".."))
    (tmp_path / "train.py").write_text(WRONG)
    assert command("train.py")[2].endswith("audited 1 program: 1 error, 0 warnings\n")


def test_json_is_written_for_a_child_process_that_ends_abruptly(tmp_path, command):
    (tmp_path / "child.py").write_text(f"{WRONG}import os\nos._exit(0)")
    (tmp_path / "parent.py").write_text(
        "import subprocess, sys\nsubprocess.run([sys.executable, 'child.py'])"
    )
    status, _, errors = command("--format", "json", "--output", "found.json", "parent.py")
    (finding,) = json.loads((tmp_path / "found.json").read_text())
    assert (status, finding["file"], finding["line"]) == (1, "child.py", 3)
    assert (finding["rule"], finding["shapes"]) == ("outer-broadcast", [[8, 1], [8]])
    assert [call["operation"] for call in finding["calls"]] == ["<module>", "loss"]
    assert errors.endswith("audited 1 program: 1 error, 0 warnings\n")


def test_a_baseline_is_written_and_read_and_not_lost_to_a_crash(tmp_path, command):
    (tmp_path / "pyproject.toml").write_text('[tool.jreshape]\nbaseline = "known.json"')
    (tmp_path / "train.py").write_text(WRONG)
    assert command("--write-baseline", "known.json", "train.py")[0] == 0
    (tmp_path / "crash.py").write_text("1 / 0")
    assert command("--write-baseline", "known.json", "crash.py")[0] == 1
    (tmp_path / "idle.py").write_text("")
    assert "is left as it was" in command("--write-baseline", "known.json", "idle.py")[2]
    (tmp_path / "copy.json").write_bytes((tmp_path / "known.json").read_bytes())
    assert command("--output", "copy.json", "idle.py")[0] == 2
    (tmp_path / "train.py").write_text(f"\n\n{WRONG}{WRONG.replace('loss', 'copy')}")
    status, output, errors = command("--format", "github", "train.py")
    (annotation,) = output.strip().splitlines()
    assert status == 1
    assert annotation.startswith("::error file=train.py,line=9,title=jreshape (outer-broadcast)::")
    assert "(1 in the baseline)" in errors


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--help"], 0, "usage:"),
        ([], 2, "usage:"),
        (["-m"], 2, "usage:"),
        (["--strikt", "ran.py"], 2, "--strikt"),
        (["--format", "xml", "ran.py"], 2, "invalid choice: 'xml'"),
        (["missing.py"], 2, "no file named 'missing.py'"),
        (["-m", "missing.part"], 2, "no module named 'missing.part'"),
        (["--output", "missing/found.json", "ran.py"], 2, "cannot write to missing"),
        (["--write-baseline", "ran.py", "ran.py"], 2, "over ran.py"),
        (["--output", "ran.py", "ran.py"], 2, "over ran.py"),
        (["--output", "a.json", "--write-baseline", "a.json", "ran.py"], 2, "over a.json"),
        (["--baseline", "missing.json", "ran.py"], 2, "cannot read the baseline missing.json"),
    ],
)
def test_a_bad_command_is_refused_before_the_program_starts(
    tmp_path, command, arguments, status, text
):
    (tmp_path / "ran.py").write_text("print('started')")
    found, output, errors = command(*arguments)
    assert (found, "started" in output) == (status, False)
    assert text in output + errors
