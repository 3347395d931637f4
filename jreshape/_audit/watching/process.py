"""Running the program in its own Python process, which starts and ends as it would unwatched."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TextIO

from ..._internals.processes import END_WITH_PARENT, initial_environment
from ..findings import Place
from .log import decoded
from .watcher import Audited

_SITE = Path(__file__).parents[3] / "_jreshape_startup/site"
# These would end the command, so it passes them on to the program, which may handle them.
_SIGNALS = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "VTALRM", "PROF", "XCPU", "BREAK")
_KEYBOARD_SIGNALS = ("SIGINT", "SIGQUIT", "SIGBREAK")


def interpreter_options() -> list[str] | None:
    """Python's own options, before `-m jreshape`. None if the command runs inside a notebook."""
    before = " ".join(options := sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1])
    if not re.search(r"(^| )-[a-zA-Z]*m ?jreshape$", before):
        return None
    *options, last = options[:-1] if options[-1] == "jreshape" else options
    last = last.removesuffix("jreshape").removesuffix("m")
    return options if last == "-" else [*options, last]


def run(program: list[str], listener: Callable[[Audited], None], *, for_baseline: bool) -> int:
    """Return its exit status, which is negative if a signal ended it."""
    options = interpreter_options()
    with ExitStack() as stack:
        log = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "audited.jsonl"
        log.touch()
        lines, rest = stack.enter_context(log.open("rb")), b""
        prefix = os.path.realpath(sys.prefix)  # Python 3.14 keeps the `..` of `../env/bin/python`.
        ours = {"JRESHAPE_WATCH_LOG": str(log), "JRESHAPE_WATCH_PREFIX": prefix}
        ours |= {"JRESHAPE_WATCH_FOR_BASELINE": "1"} if for_baseline else {}
        # A notebook shows only what is written to its own streams.
        output = None if sys.stdout is sys.__stdout__ else subprocess.PIPE
        # A signal to the command's process group must not reach the program twice, directly and
        # passed on. So the program gets its own group, unless it has to share a terminal.
        shares_group = _has_terminal()
        child = subprocess.Popen(
            [sys.executable, *_without_isolation(options or []), *program],
            env=_environment(os.environ if options is None else initial_environment()) | ours,
            stdout=output,
            stderr=output,
            close_fds=False,
            process_group=None if shares_group else 0,
            preexec_fn=None if options is None else END_WITH_PARENT,
        )
        stack.enter_context(child)
        stack.enter_context(_forwarding_signals(child, shares_group))
        for source, target in ((child.stdout, sys.stdout), (child.stderr, sys.stderr)):
            if source:
                (thread := threading.Thread(target=_relay, args=(source, target))).start()
                stack.callback(thread.join)
        while True:
            with suppress(subprocess.TimeoutExpired):
                child.wait(0.2)
            *complete, rest = (rest + lines.read()).split(b"\n")
            for line in complete:
                listener(decoded(line))
            if child.returncode is not None:
                if not log.exists():
                    lost = "the program removed this log, so its later findings are lost"
                    listener(Audited(fault=Place(str(log), 1, lost)))
                return child.returncode


def _has_terminal() -> bool:
    if sys.platform == "win32":
        return True
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


@contextmanager
def _forwarding_signals(child: subprocess.Popen[bytes], shares_group: bool) -> Iterator[None]:
    received = set()

    def forward(number: int, frame: object) -> None:
        received.add(number)
        # A terminal sends Ctrl-C to the whole group, so the program already has it.
        if not (shares_group and signal.Signals(number).name in _KEYBOARD_SIGNALS):
            child.send_signal(number)

    with ExitStack() as stack:
        for number in signal.Signals:
            if number.name.removeprefix("SIG") in _SIGNALS:
                stack.callback(signal.signal, number, signal.signal(number, forward))
        yield
    if not shares_group and -child.returncode in received:
        with suppress(ProcessLookupError):  # The signal ended the program. End its workers too.
            os.killpg(child.pid, -child.returncode)


def _without_isolation(options: list[str]) -> list[str]:
    """Drop -E and -I, which hide PYTHONPATH. `_environment` removes the variables instead."""
    kept = (re.sub(r"^-[^WX-]*", lambda x: re.sub("[EI]", "", x[0]), option) for option in options)
    return ["-sP"] * sys.flags.isolated + [option for option in kept if option != "-"]


def _environment(given: Mapping[str, str]) -> dict[str, str]:
    hides = sys.flags.ignore_environment
    kept = {name: x for name, x in given.items() if not (hides and name.startswith("PYTHON"))}
    path = filter(None, [str(_SITE), kept.get("PYTHONPATH")])
    return kept | {"PYTHONPATH": os.pathsep.join(path)}


def _relay(source: IO[bytes], target: TextIO) -> None:
    for line in source:
        target.write(line.decode(errors="replace"))
