"""What a watched run has found so far, and whether it fails."""

from pathlib import Path

from ..._core.errors import counted
from ..findings import Finding, Place, in_full, totals
from .baseline import Baseline
from .settings import Settings
from .watcher import Audited


class Tally:
    """One line has one finding for each rule, however often it is traced."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._baseline = Baseline(settings.baseline) if settings.baseline else None
        self._programs = 0
        self._findings: dict[tuple[str, int, str], Finding] = {}
        self._known: set[tuple[str, int, str]] = set()
        self._opaque: set[Place] = set()
        self._faults: list[Place] = []

    @property
    def findings(self) -> list[Finding]:
        return [self._findings[key] for key in sorted(self._findings)]

    @property
    def lacks_programs(self) -> bool:
        return self._settings.strict and not self._programs

    @property
    def is_whole(self) -> bool:
        """Whether something was audited, and each audit finished."""
        return bool(self._programs) and not self._faults

    @property
    def has_failures(self) -> bool:
        everything = Audited(findings=self.findings, fault=next(iter(self._faults), None))
        return bool(self.failures_in(everything))

    def add(self, audited: Audited) -> list[str]:
        """Return the text of what is new."""
        self._programs += audited.programs
        self._opaque.update(audited.opaque)
        news = []
        for finding in filter(self._admits, audited.findings):
            earlier = self._findings.get(_key(finding))
            if earlier is None or (earlier.severity, finding.severity) == ("warning", "error"):
                self._findings[_key(finding)] = finding
                news.append(in_full(finding))
        if audited.fault and audited.fault not in self._faults:
            self._faults.append(audited.fault)
            news.append(str(audited.fault))
        return news

    def failures_in(self, audited: Audited, folder: Path | None = None) -> list[str]:
        """The text of each thing in it that fails the run, also if it is not new."""
        strict = self._settings.strict
        findings = (x for x in audited.findings if strict or x.severity == "error")
        texts = [in_full(finding, folder) for finding in findings if self._admits(finding)]
        return [*texts, str(audited.fault)] if strict and audited.fault else texts

    def texts(self, folder: Path) -> list[str]:
        return [*(in_full(finding, folder) for finding in self.findings), *map(str, self._faults)]

    def _admits(self, finding: Finding) -> bool:
        if self._settings.ignores(finding):
            return False
        if self._baseline and self._baseline.knows(finding):
            self._known.add(_key(finding))
            return False
        return True

    def __str__(self) -> str:
        if not (self._programs or self._findings or self._faults):
            return (
                "jreshape: nothing was jitted, so nothing was audited (0 programs). Eager code is "
                "not audited: wrap a step in jax.jit, or call jreshape.audit on it."
            )
        notes = [
            f"{len(self._known)} in the baseline" * bool(self._known),
            f"{counted(len(self._opaque), 'operation')} not looked into" * bool(self._opaque),
            f"{counted(len(self._faults), 'program')} not audited" * bool(self._faults),
        ]
        note = f" ({', '.join(filter(None, notes))})" * any(notes)
        programs = counted(self._programs, "program")
        return f"jreshape: audited {programs}{note}: {totals(self.findings)}"


def _key(finding: Finding) -> tuple[str, int, str]:
    return finding.file, finding.line, finding.rule
