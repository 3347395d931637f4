"""What a watched run has found so far, and whether it fails."""

from pathlib import Path

from ..._core.errors import counted
from ..checker.recording import names_unchecked
from ..findings import Finding, Place, in_full, shown, totals
from .baseline import Baseline
from .settings import Settings
from .watcher import Audited

EAGER_ADVICE = "Eager code is not audited: wrap a step in jax.jit, or call jreshape.audit on it."
_MOST_NAMED = 5  # The summary counts any further functions.


class Tally:
    """One line has one finding for each rule, however often it is traced."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._baseline = Baseline(settings.baseline) if settings.baseline else None
        self._programs = 0
        self._functions: set[Place] = set()
        self._has_seen_arrays = False
        self._obstacles: list[str] = []
        self._findings: dict[tuple[str, int, str], Finding] = {}
        self._known: set[tuple[str, int, str]] = set()
        self._opaque: set[Place] = set()
        self._faults: list[Place] = []

    @property
    def findings(self) -> list[Finding]:
        return [self._findings[key] for key in sorted(self._findings)]

    @property
    def lacks_programs(self) -> bool:
        """Whether the run is strict, and no program with an array argument was audited."""
        return self._settings.strict and not self._has_seen_arrays

    @property
    def is_complete(self) -> bool:
        """Whether something was audited, and each audit finished."""
        return self._has_seen_arrays and not (self._faults or self._obstacles)

    @property
    def has_failures(self) -> bool:
        is_partial = self._settings.strict and bool(self._faults or self._obstacles)
        return is_partial or bool(self.failures_in(Audited(findings=self.findings)))

    def add(self, audited: Audited) -> list[str]:
        """Count it in, and return the messages that have not been shown yet."""
        self._programs += audited.programs
        self._functions.update(filter(None, [audited.function]))
        self._has_seen_arrays |= audited.takes_arrays
        self._opaque.update(audited.opaque)
        news = []
        for finding in filter(self._is_reported, audited.findings):
            earlier = self._findings.get(_key(finding))
            if earlier is None or (earlier.severity, finding.severity) == ("warning", "error"):
                self._findings[_key(finding)] = finding
                news.append(in_full(finding))
        if audited.fault and audited.fault not in self._faults:
            self._faults.append(audited.fault)
            news.append(str(audited.fault))
        if audited.obstacle and audited.obstacle not in self._obstacles:
            self._obstacles.append(audited.obstacle)
            news.append(names_unchecked(audited.obstacle))
        return news

    def failures_in(self, audited: Audited, folder: Path | None = None) -> list[str]:
        """A message for each thing in `audited` that fails the run, new or not."""
        strict = self._settings.strict
        findings = (x for x in audited.findings if strict or x.severity == "error")
        texts = [in_full(finding, folder) for finding in findings if self._is_reported(finding)]
        if strict and audited.fault:
            texts.append(str(audited.fault))
        if strict and audited.obstacle:
            texts.append(names_unchecked(audited.obstacle))
        return texts

    def texts(self, folder: Path) -> list[str]:
        """Every message of the run, with paths relative to `folder`."""
        findings = (in_full(finding, folder) for finding in self.findings)
        return [*findings, *map(str, self._faults), *map(names_unchecked, self._obstacles)]

    def summary(self, folder: Path | None = None) -> str:
        """Which functions were audited, and then the totals."""
        places = sorted((shown(x.file, folder), x.line, x.operation) for x in self._functions)
        names = [f"{name} ({file}:{line})" for file, line, name in places]
        if len(names) > _MOST_NAMED:
            names[_MOST_NAMED:] = [f"and {len(names) - _MOST_NAMED} more"]
        lines = [f"jreshape: traced {', '.join(names)}"] if names else []
        if self._programs and not self._has_seen_arrays:
            lines.append(f"jreshape: no program had an array argument. {EAGER_ADVICE}")
        return "\n".join([*lines, str(self)])

    def _is_reported(self, finding: Finding) -> bool:
        if self._settings.ignores(finding):
            return False
        if self._baseline and self._baseline.knows(finding):
            self._known.add(_key(finding))
            return False
        return True

    def __str__(self) -> str:
        if not (self._programs or self._findings or self._faults):
            cause = "nothing was jitted, so nothing was audited (0 programs)"
            return f"jreshape: {cause}. {EAGER_ADVICE}"
        notes = [
            f"{len(self._known)} in the baseline" * bool(self._known),
            f"{counted(len(self._opaque), 'operation')} not looked into" * bool(self._opaque),
            f"{counted(len(self._faults), 'program')} not audited" * bool(self._faults),
            "axis names not checked" * bool(self._obstacles),
        ]
        note = f" ({', '.join(filter(None, notes))})" * any(notes)
        programs = counted(self._programs, "program")
        return f"jreshape: audited {programs}{note}: {totals(self.findings)}"


def _key(finding: Finding) -> tuple[str, int, str]:
    return finding.file, finding.line, finding.rule
