"""The options of `python -m jreshape`, its output and its exit status."""

import linecache
import os
import signal
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from ..._core.errors import ShapeError, counted
from ..reporting.formats import FORMATS
from . import process
from .baseline import Baseline, write_baseline
from .settings import settings_for
from .tally import Tally
from .watcher import Audited, watch


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="python -m jreshape",
        usage="%(prog)s [options] (script.py | -m module) [arguments]",
        description="Run the program as Python would, and audit each program that JAX compiles.",
        epilog="The exit status is 1 if a finding is an error, and otherwise the program's own. "
        "Settings are read from [tool.jreshape] in pyproject.toml.",
        allow_abbrev=False,
    )
    add, add_either = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("script", nargs=REMAINDER, help="a file, or a folder with a __main__.py, and its arguments")
    add("-m", dest="module", nargs=REMAINDER, help="a module, and its arguments")
    add("--strict", action="store_true", help="also fail for warnings or a partial audit")
    add("--format", choices=FORMATS, default="text", help="a second form for the findings")
    add("--output", type=Path, metavar="FILE", help="where that form goes (default: stdout)")
    add_either("--baseline", type=Path, metavar="FILE", help="leave out the findings in this file")
    add_either("--write-baseline", type=Path, metavar="FILE", help="store the findings as known")
    return parser


def run_command(arguments: list[str]) -> int:
    """Return the exit status. If a signal ended the program, end this process with it too."""
    status = _status_of(arguments)
    if status < 0 and process.interpreter_options() is not None:
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status


def _status_of(arguments: list[str]) -> int:
    """Run the program and report. The status is negative if a signal ended the program."""
    parser = _parser()
    try:
        options = parser.parse_args(_with_module_apart(arguments, parser))
        if not (options.script if options.module is None else options.module):
            parser.error("name a script, or a module after -m")
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        program, tally = _prepared(options)
    except ShapeError as error:
        _say(f"jreshape: {error}")
        return 2

    linecache.checkcache()  # In a notebook, a file may have changed since the last run.

    def show(audited: Audited) -> None:
        for text in tally.add(audited):
            _say(f"\n{text}")  # The program may be in the middle of a line.

    status = process.run(program, show, for_baseline=bool(options.write_baseline))
    if options.output:
        options.output.parent.mkdir(parents=True, exist_ok=True)  # The program may have removed it.
        options.output.write_text(FORMATS[options.format](tally.findings), "utf-8")
    elif options.format != "text":
        print(f"\n{FORMATS[options.format](tally.findings)}", end="", flush=True)
    _say(f"\n{tally.summary()}")
    if path := options.write_baseline:
        if (status or not tally.is_complete) and path.exists():
            cause = "the program failed" if status else "nothing or only a part was audited"
            _say(f"jreshape: {cause}, so {path} is left as it was.")
        else:
            write_baseline(path, tally.findings)
            _say(f"jreshape: wrote {counted(len(tally.findings), 'finding')} to {path}.")
        return status or int(tally.lacks_programs)
    is_failure = tally.has_failures or (tally.lacks_programs and not status)
    return 1 if is_failure and status >= 0 else status


def _with_module_apart(arguments: list[str], parser: ArgumentParser) -> list[str]:
    """Turn `-mpytest` into `-m pytest`, or argparse would go on reading the program's options."""
    for position, argument in enumerate(arguments):
        if argument.startswith("-m"):
            before, after = arguments[:position], arguments[position + 1 :]
            if argument != "-m" and not parser.parse_args(before).script:
                return [*before, "-m", argument.removeprefix("-m"), *after]
            break
    return arguments


def _prepared(options: Namespace) -> tuple[list[str], Tally]:
    """The program's command line and an empty tally. Bad options are refused before it runs."""
    if options.module:
        program, folder = ["-m", *options.module, *options.script], Path.cwd()
        if (name := options.module[0])[:1] in "-." or not find_spec(name.partition(".")[0]):
            raise ShapeError(f"there is no module named {name!r}.")
    else:
        program = options.script[options.script[0] == "--" :] or [""]
        if not os.path.exists(program[0]):
            raise ShapeError(f"there is no file named {program[0]!r}.")
        folder = Path(program[0])
    if sys.flags.no_site:
        raise ShapeError("a program cannot be watched under `python -S`. Leave that option out.")
    settings = settings_for(folder, Path.cwd())
    settings = settings.overridden(strict=options.strict, baseline=options.baseline)
    _check_files(options.output, options.write_baseline, settings.baseline)
    watch(lambda audited: None).close()  # It raises on a JAX that it cannot watch.
    return program, Tally(replace(settings, baseline=None) if options.write_baseline else settings)


def _check_files(output: Path | None, new_baseline: Path | None, baseline: Path | None) -> None:
    for path in filter(None, (output, new_baseline)):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ShapeError(f"cannot write to {path}: it must be a file in a folder that exists.")
    if new_baseline and _has_content(new_baseline) and not _is_baseline(new_baseline):
        raise ShapeError(f"will not write over {new_baseline}, which is no baseline.")
    baselines = {path.resolve() for path in (new_baseline, baseline) if path}
    if output and (
        output.suffix in (".py", ".ipynb", ".toml")
        or output.resolve() in baselines
        or (_has_content(output) and _is_baseline(output))
    ):
        raise ShapeError(f"will not write findings over {output}. Give --output another file.")


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _is_baseline(path: Path) -> bool:
    try:
        Baseline(path)
    except ShapeError:
        return False
    return True


def _say(text: str) -> None:
    with suppress(BrokenPipeError):  # The program must not end because its reader did.
        print(f"{text}\n", end="", file=sys.stderr, flush=True)
