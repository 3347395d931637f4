"""`pytest --jreshape`. Every pytest run loads this, so without the flag it imports nothing."""

import os
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from . import after_importing_jax

if TYPE_CHECKING:
    from jreshape._audit.watching.tally import Tally
    from jreshape._audit.watching.watcher import Audited

_OUTPUT = "jreshape"  # the key under which an xdist worker returns its results


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("jreshape", "auditing the shapes of JAX programs")
    group.addoption(
        "--jreshape",
        action="store_true",
        help="audit each program that JAX compiles, and fail the test that traced an error",
    )
    group.addoption(
        "--jreshape-strict",
        action="store_true",
        help="as --jreshape, and also fail for warnings or a partial audit",
    )


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may compile something, so watching starts before any is loaded."""
    _start(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    _start(config, config.option)  # A conftest.py may be what loads this plugin.


def _start(config: pytest.Config, options: Any) -> None:
    if "JRESHAPE_WATCH_FOR_BASELINE" in os.environ:
        return  # `--jreshape` may be in `addopts`, but no test must fail under --write-baseline.
    is_wanted = options.jreshape or options.jreshape_strict
    if is_wanted and not config.pluginmanager.has_plugin("jreshape-audit"):
        plugin = _Audit(config, is_strict=options.jreshape_strict)
        config.pluginmanager.register(plugin, "jreshape-audit")
        after_importing_jax(plugin.watch)


class _Audit:
    def __init__(self, config: pytest.Config, *, is_strict: bool) -> None:
        self._config = config
        self._is_strict = is_strict
        self._folder = config.invocation_params.dir
        self._tally: Tally
        self._is_watching = False
        self._problem: Exception | None = None
        self._results: list[Audited] = []
        self._collected: Path | None = None
        # Findings that have not failed a test yet, by the file being collected, or else under None.
        self._pending: dict[Path | None, list[str]] = {}

    def watch(self) -> None:
        from jreshape._internals.versions import explaining_moved_names

        if self._is_watching:
            return
        self._is_watching = True
        try:
            with explaining_moved_names():
                from jreshape._audit.watching.settings import settings_for
                from jreshape._audit.watching.tally import Tally
                from jreshape._audit.watching.watcher import watch
            settings = settings_for(self._config.rootpath, self._folder)
            self._tally = Tally(settings.overridden(strict=self._is_strict))
            self._config.add_cleanup(watch(self._on_audited).close)
        except ValueError as problem:  # This may be inside a test's `import jax`.
            self._problem = problem

    def _ready(self) -> None:
        """Start watching if no test file has imported JAX, and report any failure to start."""
        import jreshape  # noqa: F401  (It calls `watch`.)

        if self._problem:
            raise pytest.UsageError(f"jreshape: {self._problem}")

    def _on_audited(self, audited: "Audited") -> None:
        self._results.append(audited)
        self._tally.add(audited)
        if failures := self._tally.failures_in(audited, self._folder):
            self._pending.setdefault(self._collected, []).extend(failures)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self) -> None:
        self._ready()

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        self._collected = collector.path
        try:
            return (yield)
        finally:
            self._collected = None

    def pytest_collection_finish(self) -> None:
        self._ready()
        self._pending.pop(None, None)  # What a conftest.py traced fails the run, and no test.

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """A test also fails for what its fixtures traced, and for what its file traced on import.

        A skip or an xfail does not excuse it: JAX keeps the trace, so no other test would fail.
        """
        report = yield
        if report.when == "setup" and report.passed:
            return report
        texts = (text for key in (item.path, None) for text in self._pending.pop(key, []))
        if findings := "\n\n".join(dict.fromkeys(texts)):
            if report.failed and hasattr(report.longrepr, "addsection"):
                report.longrepr.addsection("jreshape", findings)
            else:
                report.outcome, report.longrepr = "failed", findings
                vars(report).pop("wasxfail", None)
        return report

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        from jreshape._audit.watching.log import decoded

        for line in getattr(node, "workeroutput", {}).get(_OUTPUT, ()):
            self._tally.add(decoded(line))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._problem or not self._is_watching:
            return
        from jreshape._audit.watching.log import encoded

        lacks_programs = self._tally.lacks_programs and not self._config.option.collectonly
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_OUTPUT] = list(map(encoded, self._results))
        elif not session.exitstatus and (self._tally.has_failures or lacks_programs):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._is_watching and not self._problem:
            terminalreporter.section("jreshape")
            texts = [*self._tally.texts(self._folder), self._tally.summary(self._folder)]
            terminalreporter.line("\n\n".join(texts))
